"""Initial states of Gibbs chains: most are uniformly random, and some greedily maximize the tables.

Random initial states all fall into the widest basin, so they would agree even if a narrow mode held most of the mass.
A chain that starts in such a mode stays there, and the convergence diagnostics detect the disagreement.
"""

from collections.abc import Sequence

import numpy as np

from jaxgibbs.networks.tables import EVIDENCE_ROW, Table

_CHAINS_PER_GREEDY_CHAIN = 16  # Each greedy heuristic initializes one chain in this many.


def sample_initial_states(
    variables: Sequence[int],
    tables: Sequence[Table],
    cardinalities: Sequence[int],
    row_count: int,
    chain_count: int,
    rng: np.random.Generator,
) -> dict[int, np.ndarray]:
    """Return each variable's initial state in each chain. Chain c has the row of evidence `c % row_count`."""
    initial_states = {variable: rng.integers(cardinalities[variable], size=chain_count) for variable in variables}
    shuffled = [tables[index] for index in rng.permutation(len(tables)).tolist()]
    table_orders = [
        sorted(shuffled, key=lambda table: -len(table.scope)),
        sorted(shuffled, key=lambda table: np.median(table.log_weights) - table.log_weights.max()),
        shuffled,
    ]
    group_size = chain_count // row_count // _CHAINS_PER_GREEDY_CHAIN * row_count
    for group_index, ordered_tables in enumerate(table_orders):
        chain_indices = group_index * group_size + np.arange(group_size)
        for variable, states in _maximize_greedily(ordered_tables, chain_indices % row_count).items():
            initial_states[variable][chain_indices] = states
    return initial_states


def _maximize_greedily(tables: Sequence[Table], row_indices: np.ndarray) -> dict[int, np.ndarray]:
    """Visit `tables` in order, and set each one's unassigned variables to its argmax given the assigned ones."""
    states = {EVIDENCE_ROW: row_indices}
    for table in tables:
        assigned = [variable for variable in table.scope if variable in states]
        if unassigned := [variable for variable in table.scope if variable not in states]:
            log_weights = table.align_axes([*assigned, *unassigned])
            argmax_table = log_weights.reshape(*log_weights.shape[: len(assigned)], -1).argmax(-1)
            argmax = np.broadcast_to(argmax_table[tuple(states[variable] for variable in assigned)], row_indices.shape)
            states |= zip(unassigned, np.unravel_index(argmax, log_weights.shape[len(assigned) :]), strict=True)
    del states[EVIDENCE_ROW]
    return states
