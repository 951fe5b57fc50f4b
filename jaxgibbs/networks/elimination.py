"""Variable elimination with a limit on the table size, on the host in float64.

Every variable whose table fits is summed out once, for all chains. Its conditional distribution given the variables
that are eliminated later is kept, so the eliminated variables can be drawn exactly in reverse order. Gibbs sampling
handles the remaining variables, whose dependence is much weaker after the elimination.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxgibbs.networks.tables import EVIDENCE_ROW, Table, compute_log_weights, multiply_tables

# If Gibbs sampling is needed anyway, tables above these sizes cost more time than they save.
_MAX_USEFUL_SIZE = 2**10
_MAX_USEFUL_SIZE_WITH_ZEROS = 2**16
# All tables together may have this multiple of `max_table_size` entries, or `_MIN_TOTAL_SIZE` if that is larger.
_TOTAL_SIZE_FACTOR = 4
_MIN_TOTAL_SIZE = 2**25

_MAX_ORDER_ATTEMPTS = 24
_FILL_JITTER = 0.6  # A randomized attempt multiplies each variable's fill-in by a factor from 1 to 1 plus this.
_SELECTION_COST = 2000  # Selecting one variable takes as long as summing this many table entries.
_MAX_REMAINDER = 80  # If more variables than this remain, no other order is likely to eliminate them all.


class ZeroProbabilityError(Exception):
    """A row of evidence has probability 0. The arguments are the observed nodes that caused it, and the row index."""


class EliminationOrder(NamedTuple):
    variables: list[int]
    table_sizes: list[int]  # The number of entries in each variable's table, for one row of evidence.
    remaining_count: int  # The number of free variables that are not eliminated.


def find_elimination_order(
    scopes: list[set[int]], variables: list[int], cardinalities: Sequence[int], max_table_size: int, has_zeros: bool
) -> EliminationOrder:
    """Return the best of several randomized min-fill orders of `variables`.

    The search continues while a better order could save more time than the search takes.
    """
    rng = np.random.default_rng(0)
    best = _find_min_fill_order(scopes, variables, cardinalities, max_table_size)
    for attempt in range(1, _MAX_ORDER_ATTEMPTS):
        is_cheaper_than_search = sum(best.table_sizes) < attempt * len(variables) * _SELECTION_COST
        if best.remaining_count > _MAX_REMAINDER or (best.remaining_count == 0 and is_cheaper_than_search):
            break
        fill_scales = 1 + _FILL_JITTER * rng.random(len(cardinalities))
        candidate = _find_min_fill_order(scopes, variables, cardinalities, max_table_size, fill_scales)
        best = min(best, candidate, key=lambda order: (order.remaining_count, sum(order.table_sizes)))
    max_useful_size = _MAX_USEFUL_SIZE_WITH_ZEROS if has_zeros else _MAX_USEFUL_SIZE
    # A small remainder with zeros may need tempering, which costs far more than any table.
    are_large_tables_useful = best.remaining_count <= (_MAX_REMAINDER if has_zeros else 0)
    if are_large_tables_useful or max_table_size <= max_useful_size:
        return best
    return _find_min_fill_order(scopes, variables, cardinalities, max_useful_size)


def _find_min_fill_order(
    scopes: list[set[int]],
    variables: list[int],
    cardinalities: Sequence[int],
    max_table_size: int,
    fill_scales: np.ndarray | None = None,
) -> EliminationOrder:
    """Repeatedly eliminate the variable that adds the fewest edges, among those whose table fits."""
    adjacency: dict[int, set[int]] = {variable: set() for variable in variables}
    for scope in scopes:
        for variable in scope:
            adjacency[variable] |= scope - {variable}

    def compute_priority(variable: int) -> tuple[float, int, int]:
        """Return the heap entry (fill-in, table size, variable)."""
        neighbors = adjacency[variable]
        table_size = cardinalities[variable] * math.prod(cardinalities[other] for other in neighbors)
        if table_size > max_table_size:
            return math.inf, table_size, variable
        fill = sum(len(neighbors - adjacency[other]) for other in neighbors) - len(neighbors)
        return fill if fill_scales is None else fill * fill_scales[variable], table_size, variable

    priorities = {variable: compute_priority(variable) for variable in variables}
    heap = sorted(priorities.values())
    table_sizes = {}  # By variable, in the order of elimination.
    capacity = max(_TOTAL_SIZE_FACTOR * max_table_size, _MIN_TOTAL_SIZE)
    while heap:
        fill, table_size, variable = entry = heapq.heappop(heap)
        if priorities.get(variable) != entry or fill == math.inf or table_size > capacity:
            continue
        table_sizes[variable] = table_size
        capacity -= table_size
        neighbors = adjacency.pop(variable)
        del priorities[variable]
        for other in neighbors:
            adjacency[other] = (adjacency[other] | neighbors) - {other, variable}
        for other in neighbors.union(*(adjacency[neighbor] for neighbor in neighbors)) if fill else neighbors:
            is_affected = other in neighbors or len(adjacency[other] & neighbors) > 1
            if is_affected and (priority := compute_priority(other)) != priorities[other]:
                priorities[other] = priority
                heapq.heappush(heap, priority)
    return EliminationOrder(list(table_sizes), list(table_sizes.values()), len(priorities))


def eliminate_variables(
    tables: Iterable[Table], order: Sequence[int], cardinalities: Sequence[int]
) -> tuple[list[Table], list[Table]]:
    """Sum the variables in `order` out of the product of `tables`, by bucket elimination.

    Returns:
        The conditional table of each eliminated variable, in sampling order and with that variable last in its scope;
        and the tables over the remaining variables, each scaled to a maximum weight of 1 in every row of evidence.

    Raises:
        ZeroProbabilityError: If a table is zero everywhere in some row of evidence.
    """
    bucket_indices = {variable: index for index, variable in enumerate(order)}
    buckets: dict[int, list[Table]] = defaultdict(list)

    def add_to_bucket(table: Table) -> None:
        axes = tuple(axis for axis, variable in enumerate(table.scope) if variable != EVIDENCE_ROW)
        maxima = table.log_weights.max(axes, keepdims=True)
        if maxima.min() == -np.inf:
            raise ZeroProbabilityError(table.evidence_nodes, int(maxima.argmin()))
        if axes:
            evidence_nodes = table.evidence_nodes if table.has_zeros else frozenset()
            bucket_index = min(bucket_indices.get(variable, len(order)) for variable in table.scope)
            buckets[bucket_index].append(Table(table.scope, table.log_weights - maxima, evidence_nodes))

    for table in tables:
        add_to_bucket(table)
    conditionals = []
    for index, variable in enumerate(order):
        bucket = buckets.pop(index, [Table((variable,), np.zeros(cardinalities[variable]))])
        (_, *others), log_weights, evidence_nodes = multiply_tables(bucket, leading_variable=variable)
        maxima = np.maximum(log_weights.max(0), np.finfo(float).min)
        log_sums = compute_log_weights(np.exp(log_weights - maxima).sum(0)) + maxima
        conditionals.append(Table((*others, variable), np.moveaxis(log_weights - np.maximum(log_sums, maxima), 0, -1)))
        add_to_bucket(Table(tuple(others), log_sums, evidence_nodes))
    return conditionals[::-1], buckets[len(order)]
