"""Selection of the blocks of variables that Gibbs sampling draws jointly, with a test of irreducibility."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxgibbs.networks.tables import EVIDENCE_ROW, Table

_MAX_BLOCK_STATES = 32
# A variable joins a block if its mutual information with the members is at least this many nats. The threshold is
# lower around a variable whose deterministic constraints do not fit in one block.
_MIN_INFORMATION = 0.35
_MIN_UNBLOCKED_INFORMATION = 0.01


class Blocking(NamedTuple):
    """Overlapping blocks that cover the Gibbs variables.

    Attributes:
        blocks: The variables of each block.
        unblocked_variables: The variables that deterministic constraints link into a group too large for one block.
            If there are none, the support is a product over blocks, and one sweep can reach every state in it.
    """

    blocks: Sequence[tuple[int, ...]]
    unblocked_variables: set[int]


def find_connected_components(variables: Iterable[int], tables: Iterable[Table]) -> list[set[int]]:
    """Partition `variables` so that the scope of each table lies in one component."""
    components = DisjointSet(variables)
    for table in tables:
        first, *others = set(table.scope) - {EVIDENCE_ROW}
        for other in others:
            components.merge(first, other)
    return components.subsets()


def select_blocks(variables: Sequence[int], tables: Sequence[Table], cardinalities: Sequence[int]) -> Blocking:
    """Make a block of each constrained group, and grow one greedily around each variable by mutual information."""

    def fits_in_block(members: Iterable[int]) -> bool:
        return math.prod(cardinalities[variable] for variable in members) <= _MAX_BLOCK_STATES

    components = find_connected_components(variables, filter(_has_joint_constraint, tables))
    constrained_groups = [group for group in components if len(group) > 1]
    blocks = [frozenset(group) for group in constrained_groups if fits_in_block(group)]
    unblocked_variables = set[int]().union(*(group for group in constrained_groups if not fits_in_block(group)))
    information = _compute_mutual_information(tables)
    for variable in variables:
        block = {variable}
        scores = dict(information[variable])  # Each neighbor's total mutual information with the block's members.
        while candidates := [other for other in scores if other not in block and fits_in_block([*block, other])]:
            best = max(candidates, key=scores.__getitem__)
            if scores[best] < (_MIN_UNBLOCKED_INFORMATION if variable in unblocked_variables else _MIN_INFORMATION):
                break
            block.add(best)
            scores |= {other: scores.get(other, 0) + nats for other, nats in information[best].items()}
        if not any(block <= other for other in blocks if variable in other):
            blocks.append(frozenset(block))
    return Blocking([tuple(sorted(block)) for block in blocks], unblocked_variables)


def _has_joint_constraint(table: Table) -> bool:
    """Return whether the support of `table` is smaller than the product of its supports on single variables."""
    support = table.log_weights > -np.inf
    if support.all():
        return False
    axes = {axis for axis, variable in enumerate(table.scope) if variable != EVIDENCE_ROW}
    marginal_supports = [support.any(tuple(axes - {axis}), keepdims=True) for axis in axes]
    return bool(np.any(support != math.prod(marginal_supports)))


def _compute_mutual_information(tables: Iterable[Table]) -> dict[int, dict[int, float]]:
    """Return, for each pair of variables, the sum over `tables` of their mutual information under that table alone."""
    information: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for scope, log_weights, _ in tables:
        weights = np.exp(log_weights)
        if EVIDENCE_ROW in scope:
            weights = weights.sum(scope.index(EVIDENCE_ROW))
            scope = tuple(variable for variable in scope if variable != EVIDENCE_ROW)
        for i, j in itertools.combinations(range(len(scope)), 2):
            joint = weights.sum(tuple(set(range(len(scope))) - {i, j})) + 1e-300  # The offset avoids log(0).
            joint /= joint.sum()
            nats = np.sum(joint * (np.log(joint) - np.log(joint.sum(0)) - np.log(joint.sum(1))[:, None]))
            information[scope[i]][scope[j]] += nats
            information[scope[j]][scope[i]] += nats
    return information
