"""The internal representation of a network: a factor graph over numbered variables, with tables of log weights."""

import difflib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxgibbs.errors import ModelError

MAX_TABLE_SIZE = 2**26
_MAX_LISTED_NAMES = 8

# A pseudo-variable that is never sampled. Its value is the index of a chain's row in a batch of evidence.
EVIDENCE_ROW = -1


class Table(NamedTuple):
    """A factor.

    Attributes:
        scope: The indices of the variables that the factor depends on.
        log_weights: An array with one axis for each variable of `scope`.
        evidence_nodes: The observed nodes that caused its zero weights, for error messages.
    """

    scope: tuple[int, ...]
    log_weights: np.ndarray
    evidence_nodes: frozenset[int] = frozenset()

    @property
    def has_zeros(self) -> bool:
        return bool(self.log_weights.min() == -np.inf)

    def align_axes(self, scope: Sequence[int]) -> np.ndarray:
        """Return `log_weights` with one axis for each variable of `scope`, which is a superset of `self.scope`."""
        axis_order = sorted(range(len(self.scope)), key=lambda axis: scope.index(self.scope[axis]))
        cardinalities = dict(zip(self.scope, self.log_weights.shape, strict=True))
        return self.log_weights.transpose(axis_order).reshape([cardinalities.get(variable, 1) for variable in scope])


def multiply_tables(tables: Sequence[Table], leading_variable: int | None = None) -> Table:
    """Return the product of `tables`. Its scope starts with `leading_variable`, and is otherwise sorted."""
    variables = {variable for table in tables for variable in table.scope}
    scope = tuple(sorted(variables, key=lambda variable: (variable != leading_variable, variable)))
    smallest, *others = (table.align_axes(scope) for table in sorted(tables, key=lambda table: table.log_weights.size))
    return Table(scope, sum(others, smallest), frozenset[int]().union(*(table.evidence_nodes for table in tables)))


def merge_tables(tables: Sequence[Table], max_size: int) -> list[Table]:
    """Return fewer tables with the same product. A merge never increases a table's size beyond `max_size` entries."""
    groups: list[tuple[dict[int, int], list[Table]]] = []
    for table in sorted(tables, key=lambda table: -table.log_weights.size):
        table_axes = dict(zip(table.scope, table.log_weights.shape, strict=True))
        for group_axes, members in groups:
            if math.prod((group_axes | table_axes).values()) <= max(max_size, math.prod(group_axes.values())):
                group_axes |= table_axes
                members.append(table)
                break
        else:
            groups.append((table_axes, [table]))
    return [members[0] if len(members) == 1 else multiply_tables(members) for _, members in groups]


def compute_log_weights(weights: np.ndarray) -> np.ndarray:
    """Return `log(weights)`, with no warning for zeros."""
    with np.errstate(divide="ignore"):
        return np.log(weights)


def check_table_size(description: str, shape: Iterable[int]) -> None:
    """Raise ModelError if a table of this `shape` has more than `MAX_TABLE_SIZE` entries."""
    if (entry_count := math.prod(shape)) > MAX_TABLE_SIZE:
        raise ModelError(f"{description} has {entry_count:,} entries, but the limit is {MAX_TABLE_SIZE:,}.")


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """The nodes and the factors of a network.

    Attributes:
        names: The name of each node.
        states: The state names of each node.
        node_indices: The index of each node, by name.
        tables: The factors. In a Bayesian network, table i is the conditional distribution of node i, which is the
            last variable of its scope.
        topological_order: The node indices with parents before children, or None for a Markov network.
    """

    names: tuple[Hashable, ...]
    states: tuple[tuple[Hashable, ...], ...]
    node_indices: dict[Hashable, int]
    tables: tuple[Table, ...] = ()
    topological_order: tuple[int, ...] | None = None

    @cached_property
    def cardinalities(self) -> list[int]:
        return [len(states) for states in self.states]

    def get_node_index(self, node: object) -> int:
        """Return the index of the node named `node`, or raise ModelError with the closest existing name."""
        if not isinstance(node, Hashable) or node not in self.node_indices:
            matches = difflib.get_close_matches(str(node).lower(), [str(name).lower() for name in self.names], 1)
            hint = next((f" Did you mean {name!r}?" for name in self.names if str(name).lower() in matches), "")
            raise ModelError(f"The network has no node {node!r}.{hint}")
        return self.node_indices[node]

    def format_names(self, variables: Iterable[int]) -> str:
        """Return the names of `variables` as a comma-separated list, which is truncated if it is long."""
        names = [str(self.names[variable]) for variable in sorted(variables) if variable != EVIDENCE_ROW]
        omitted_count = len(names) - _MAX_LISTED_NAMES
        return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
