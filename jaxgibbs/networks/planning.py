"""Construction of a query's update: prune the network, eliminate variables, and block and color the remainder."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgibbs.networks.blocks import Blocking, find_connected_components, select_blocks
from jaxgibbs.networks.elimination import (
    EliminationOrder,
    ZeroProbabilityError,
    eliminate_variables,
    find_elimination_order,
)
from jaxgibbs.networks.evidence import Evidence
from jaxgibbs.networks.packing import Draw, TableStore, pack_steps, round_up_size, schedule_draws
from jaxgibbs.networks.steps import PADDING_SLOT, ROW_SLOT
from jaxgibbs.networks.tables import EVIDENCE_ROW, FactorGraph, Table, merge_tables
from jaxgibbs.networks.update import NetworkUpdate
from jaxgibbs.padding import round_up_to_bucket

_MAX_MERGED_SIZE = 2**12  # The tables of a block are multiplied in advance, up to this number of entries.
_ZERO_PENALTY = 1000  # A state with a zero weight is at least this many nats below every feasible state.


class NetworkPlan(NamedTuple):
    """The update for a query, with the information that is needed to run it and to read its results.

    Attributes:
        update: The Markov kernel.
        slots: The slot of each sampled variable in an assignment.
        monitored_variables: The sampled targets, followed by the other Gibbs variables, which must also mix.
        target_count: The number of targets in `monitored_variables`.
        gibbs_variables: The variables that Gibbs sampling draws.
        gibbs_tables: The tables over `gibbs_variables`.
        unblocked_variables: The variables whose deterministic constraints do not fit in one block.
        log_table_range: Minus the lowest stored log weight, and at least 1.
        feasibility_threshold: A state has positive probability exactly if its log density is above this value.
        description: The text for `Answer.method`.
    """

    update: NetworkUpdate
    slots: dict[int, int]
    monitored_variables: list[int]
    target_count: int
    gibbs_variables: list[int]
    gibbs_tables: list[Table]
    unblocked_variables: set[int]
    log_table_range: float
    feasibility_threshold: float
    description: str


class PrunedNetwork(NamedTuple):
    """The part of a network that needs inference: the observed nodes and their ancestors, or all of a Markov network.

    Ancestral sampling draws the other nodes.
    """

    nodes: list[int]
    tables: list[Table]
    elimination_order: EliminationOrder


def _find_ancestors(nodes: Iterable[int], conditionals: Iterable[Table]) -> set[int]:
    """Return `nodes` and their ancestors. Each of `conditionals` is that of the last variable in its scope."""
    scopes = {table.scope[-1]: table.scope for table in conditionals}
    ancestors = set(nodes)
    pending = list(ancestors)
    while pending:
        parents = set(scopes.get(pending.pop(), ())) - ancestors
        ancestors |= parents
        pending += parents
    return ancestors


def prune_network(graph: FactorGraph, evidence: Evidence, max_table_size: int) -> PrunedNetwork:
    """Find the part of `graph` that needs inference given `evidence`, and an elimination order for it."""
    nodes = list(range(len(graph.names)))
    tables = list(graph.tables)
    if graph.topological_order is not None:
        nodes = sorted(_find_ancestors(evidence.likelihoods, graph.tables))
        tables = [graph.tables[node] for node in nodes]
    fixed_nodes = set(evidence.fixed_states)
    order = find_elimination_order(
        [set(table.scope) - fixed_nodes for table in tables],
        [node for node in nodes if node not in fixed_nodes],
        graph.cardinalities,
        max_table_size,
        has_zeros=any(table.has_zeros for table in tables),
    )
    return PrunedNetwork(nodes, tables, order)


def build_blocked_plan(
    graph: FactorGraph, pruned: PrunedNetwork, evidence: Evidence, targets: list[int], max_table_size: int
) -> NetworkPlan:
    """Plan the default algorithm: variable elimination, and blocked Gibbs sampling of the remaining variables."""
    eliminated = pruned.elimination_order.variables
    try:
        conditionals, tables = eliminate_variables(
            evidence.condition_tables(pruned.tables), eliminated, graph.cardinalities
        )
    except ZeroProbabilityError as error:
        raise evidence.make_zero_probability_error(graph, *error.args) from None
    barren_nodes = set(evidence.get_free_nodes(graph)) - set(pruned.nodes)
    conditionals += [
        evidence.restrict_table(graph.tables[node]) for node in graph.topological_order or () if node in barren_nodes
    ]

    required = _find_ancestors(targets, conditionals)
    # A component with zeros is sampled even if no target needs it, since only a draw proves its evidence feasible.
    required |= {variable for table in tables if table.has_zeros for variable in table.scope}
    components = find_connected_components(set(pruned.nodes) - set(evidence.fixed_states) - set(eliminated), tables)
    gibbs_variables = sorted(variable for component in components if component & required for variable in component)
    gibbs_tables = [table for table in tables if not set(gibbs_variables).isdisjoint(table.scope)]
    return assemble_plan(
        graph,
        targets,
        gibbs_variables,
        gibbs_tables,
        select_blocks(gibbs_variables, gibbs_tables, graph.cardinalities),
        max_merged_size=min(max_table_size, _MAX_MERGED_SIZE),
        ancestral_draws=[Draw(table.scope[-1:], [table]) for table in conditionals if table.scope[-1] in required],
    )


def assemble_plan(
    graph: FactorGraph,
    targets: list[int],
    gibbs_variables: list[int],
    gibbs_tables: list[Table],
    blocking: Blocking,
    *,
    max_merged_size: int,
    ancestral_draws: Sequence[Draw] = (),
    scan_probabilities: np.ndarray | None = None,
) -> NetworkPlan:
    """Pack the draws of a sweep into a `NetworkUpdate`.

    Args:
        graph: The network.
        targets: The nodes whose marginals are requested.
        gibbs_variables: The variables that Gibbs sampling draws.
        gibbs_tables: The tables over `gibbs_variables`.
        blocking: The blocks. If there are none, the variables are only updated singly, in their order.
        max_merged_size: The maximum number of entries in a precomputed product of tables.
        ancestral_draws: The exact draws that follow the Gibbs updates, in order.
        scan_probabilities: For a random scan, the probability of updating each of `gibbs_variables`.
    """
    cardinalities = graph.cardinalities
    blocks = blocking.blocks
    variables = [*gibbs_variables, *(draw.variables[0] for draw in ancestral_draws)]
    slots = {EVIDENCE_ROW: ROW_SLOT} | {variable: slot for slot, variable in enumerate(variables, PADDING_SLOT + 1)}

    # A zero weight is stored as a finite log weight, so that tempering can cross it. A feasible state has a log density
    # above log_zero / 2, and any other state has one of at most log_zero.
    ranges = [-float(table.log_weights.min(where=table.log_weights > -np.inf, initial=0)) for table in gibbs_tables]
    log_zero = -2 * (_ZERO_PENALTY + sum(ranges))
    log_store = TableStore(slots, 0, lambda log_weights: np.maximum(log_weights, log_zero))
    probability_store = TableStore(slots, 1, np.exp)
    tables_by_variable = defaultdict(list)
    for table in gibbs_tables:
        for variable in table.scope:
            tables_by_variable[variable].append(table)

    def build_draw(block: tuple[int, ...]) -> Draw:
        tables = list({id(table): table for variable in block for table in tables_by_variable[variable]}.values())
        tables = tables or [Table(block, np.zeros([cardinalities[variable] for variable in block]))]
        return Draw(block, merge_tables(tables, max_merged_size))

    block_steps = single_site_steps = ancestral_steps = log_density_lookups = scan_cdf = None
    draw_indices: dict[int, int] = {}
    single_site_draws: dict[tuple[int, ...], Draw] = {
        (variable,): build_draw((variable,)) for variable in gibbs_variables
    }
    if gibbs_variables:
        if scan_probabilities is None:
            steps = schedule_draws(list(single_site_draws.values()), preserve_order=not blocks)
        else:
            steps = [[draw] for draw in single_site_draws.values()]
        single_site_steps, draw_indices = pack_steps(steps, log_store, cardinalities, is_log_scale=True)
        if scan_probabilities is not None:
            # The last step and the padding get a value above 1, so that rounding errors never select the padding.
            scan_cdf = np.full(len(single_site_steps.slots), 2, jax.dtypes.canonicalize_dtype(float))
            scan_cdf[: len(steps) - 1] = np.cumsum(scan_probabilities)[:-1]
    if blocks:
        block_draws = [single_site_draws.get(block) or build_draw(block) for block in blocks]
        steps = schedule_draws(block_draws, preserve_order=False)
        block_steps, _ = pack_steps(steps, log_store, cardinalities, is_log_scale=True)
    if blocks and gibbs_tables:
        log_density_lookups = log_store.add_lookups(
            {(index,): (table, ()) for index, table in enumerate(gibbs_tables)}, (round_up_size(len(gibbs_tables)),)
        )
    if ancestral_draws:
        steps = schedule_draws(ancestral_draws, preserve_order=True)
        ancestral_steps, ancestral_indices = pack_steps(steps, probability_store, cardinalities, is_log_scale=False)
        offset = single_site_steps.slots[..., 0].size if single_site_steps else 0
        draw_indices |= {variable: offset + index for variable, index in ancestral_indices.items()}

    sampled_targets = [target for target in targets if target in draw_indices]
    monitored_variables = list(dict.fromkeys([*sampled_targets, *gibbs_variables]))
    locations = [[draw_indices[variable], slots[variable]] for variable in monitored_variables] or [[0, PADDING_SLOT]]
    padded_locations = np.resize(np.array(locations, np.int32), (get_padded_size(len(monitored_variables)), 2))
    update = NetworkUpdate(
        log_tables=log_store.build_array(),
        probability_tables=probability_store.build_array(),
        block_steps=block_steps,
        single_site_steps=single_site_steps,
        ancestral_steps=ancestral_steps,
        log_density_lookups=log_density_lookups,
        inverse_temperatures=None,
        tempering_period=np.int32(1),
        scan_cdf=scan_cdf,
        marginal_indices=padded_locations[:, 0],
        monitored_slots=padded_locations[:, 1],
        sweeps_per_step=np.int32(1),
        gibbs_slot_count=get_padded_size(PADDING_SLOT + 1 + len(gibbs_variables)),
        max_cardinality=max((cardinalities[variable] for variable in variables), default=1),
    )
    description = f"{len(ancestral_draws):,} of {len(variables):,} nodes drawn exactly"
    return NetworkPlan(
        update=update,
        slots=slots,
        monitored_variables=monitored_variables,
        target_count=len(sampled_targets),
        gibbs_variables=gibbs_variables,
        gibbs_tables=gibbs_tables,
        unblocked_variables=blocking.unblocked_variables,
        log_table_range=-log_zero if any(table.has_zeros for table in gibbs_tables) else max([1.0, *ranges]),
        feasibility_threshold=0.75 * log_zero,
        description=description + (f", the rest in {len(blocks):,} Gibbs blocks" if gibbs_variables else ""),
    )


def get_padded_size(size: int) -> int:
    """Round `size` up like `round_up_size`, but with less padding."""
    return round_up_to_bucket(size, buckets_per_doubling=2, min_spacing=8)
