"""Execution of a query: plan it, run its chains, and check and collect the results."""

import math
import warnings
from collections.abc import Hashable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs.errors import ConvergenceWarning, ModelError, validate_integer
from jaxgibbs.host import check_draw_memory
from jaxgibbs.networks.accumulator import MarginalAccumulator
from jaxgibbs.networks.answer import Answer, StateValues
from jaxgibbs.networks.evidence import Evidence, parse_evidence
from jaxgibbs.networks.initial_states import sample_initial_states
from jaxgibbs.networks.planning import NetworkPlan, PrunedNetwork, build_blocked_plan, prune_network
from jaxgibbs.networks.sampler import MAX_ROUND_SWEEPS, NetworkSampler
from jaxgibbs.networks.single_site import Scan, build_single_site_plan, parse_scan
from jaxgibbs.networks.tables import MAX_TABLE_SIZE, FactorGraph
from jaxgibbs.random.keys import Seed, get_seed_data
from jaxgibbs.sampling.chain_counts import MAX_CHAINS

_MIN_TOLERANCE = 1e-5

# Fewer chains could neither estimate their standard errors nor find every mode, so `chains` only selects from them.
_MIN_CHAINS_PER_ROW = 32
_MIN_CPU_CHAINS = 512
_MIN_ACCELERATOR_CHAINS = 8192
# A batch of evidence runs in chunks with at most this many rows, and this many table entries in all.
_MAX_CHUNK_ROWS = 256
_MAX_CHUNK_ENTRIES = MAX_TABLE_SIZE // 4

# An indicator's variance is at most 1/4, so this number of independent draws over tolerance^2 always suffices.
_DRAW_COUNT_FACTOR = 0.4
_SWEEP_LIMIT_FACTOR = 4  # Sampling stops at this multiple of that length, or of the longest warm-up round.

# Single-site marginals are compared with this many sweeps of the default algorithm. A difference of more than
# `_MAX_REFERENCE_Z_SCORE` standard errors plus `_MIN_TOLERANCE` replaces the reported error.
_REFERENCE_SWEEPS = 32
_MAX_REFERENCE_Z_SCORE = 4.5
# With `draws` of at least `_MIN_DIAGNOSED_SWEEPS`, single-site chains cause a warning if more than this fraction of the
# variance lies between chains.
_MAX_BETWEEN_CHAIN_FRACTION = 0.5
_MIN_DIAGNOSED_SWEEPS = 20


class QueryOptions(NamedTuple):
    """The arguments `precision`, `chains`, `draws`, `budget` and `scan` of `Network.query`."""

    tolerance: float
    chain_count: int | None
    draw_count: int | None
    max_table_size: int
    scan: Scan | None

    def validate_values(self) -> None:
        validate_integer("chains", self.chain_count, 1)
        validate_integer("draws", self.draw_count, 1)
        validate_integer("budget", self.max_table_size, 1, allow_none=False)
        if self.max_table_size > MAX_TABLE_SIZE or (self.chain_count or 0) > MAX_CHAINS:
            raise ModelError(f"budget must be at most {MAX_TABLE_SIZE:,}, and chains at most {MAX_CHAINS:,}.")
        if not isinstance(self.tolerance, Real) or not _MIN_TOLERANCE <= self.tolerance < 1:
            raise ModelError(f"precision must be at least {_MIN_TOLERANCE:g} and below 1, not {self.tolerance!r}.")


class _Estimates(NamedTuple):
    """The results for one chunk of evidence, by target node."""

    marginals: dict[int, np.ndarray]  # [row, state]
    errors: dict[int, np.ndarray]  # [row, state]
    draws: dict[int, np.ndarray]  # [row, chain, draw]
    sweeps_per_chain: int
    method: str


def run_query(
    graph: FactorGraph, target_names: Sequence[Hashable], raw_evidence: Any, seed: Seed, options: QueryOptions
) -> Answer:
    """Implement `Network.query`."""
    options.validate_values()
    rng = np.random.default_rng(get_seed_data(seed))
    targets = list(dict.fromkeys(map(graph.get_node_index, target_names)))
    evidence, unique_row_indices, frame_index = parse_evidence(graph, raw_evidence)
    if options.scan is not None:
        parse_scan(graph, evidence.get_free_nodes(graph), options.scan)  # An invalid scan fails before any sampling.
    pruned = prune_network(graph, evidence, options.max_table_size)

    row_entries = sum(pruned.elimination_order.table_sizes) + sum(table.log_weights.size for table in graph.tables)
    max_chunk_size = max(1, min(_MAX_CHUNK_ROWS, _MAX_CHUNK_ENTRIES // max(row_entries, 1)))
    chunk_count = math.ceil(evidence.row_count / max_chunk_size)
    chunk_size = math.ceil(evidence.row_count / chunk_count)
    min_total_chains = _MIN_CPU_CHAINS if jax.default_backend() == "cpu" else _MIN_ACCELERATOR_CHAINS
    chain_count = max(_MIN_CHAINS_PER_ROW, options.chain_count or 0, min_total_chains // chunk_size)
    if options.draw_count:
        required_bytes = len(unique_row_indices) * chain_count * options.draw_count * 2 * len(graph.names)
        description = f"{chain_count:,} chains of {options.draw_count:,} draws"
        check_draw_memory(description, required_bytes, "Reduce chains= or draws=")
    # Chunks of equal size share a compiled program, so the last one repeats some rows.
    chunks = [
        _sample_chunk(graph, pruned, evidence.select_rows(row_indices), targets, chain_count, rng, options)
        for row_indices in np.arange(chunk_count * chunk_size).reshape(chunk_count, chunk_size) % evidence.row_count
    ]

    def concatenate_chunks(arrays: list[dict[int, np.ndarray]], index: Any = ...) -> dict[Hashable, np.ndarray]:
        return {graph.names[node]: np.concatenate([by_node[node][index] for by_node in arrays]) for node in targets}

    draw_count = min((draws.shape[-1] for chunk in chunks for draws in chunk.draws.values()), default=0)
    states = {graph.names[node]: graph.states[node] for node in targets}
    errors = concatenate_chunks([chunk.errors for chunk in chunks])
    return Answer(
        states,
        concatenate_chunks([chunk.marginals for chunk in chunks]),
        unique_row_indices,
        frame_index,
        concatenate_chunks([chunk.draws for chunk in chunks], np.s_[:, : options.chain_count, :draw_count]),
        errors=StateValues(states, errors, unique_row_indices, frame_index),
        chain_count=chain_count,
        sweeps=chain_count * max(chunk.sweeps_per_chain for chunk in chunks),
        method=chunks[0].method,
    )


def _sample_chunk(
    graph: FactorGraph,
    pruned: PrunedNetwork,
    evidence: Evidence,
    targets: list[int],
    chains_per_row: int,
    rng: np.random.Generator,
    options: QueryOptions,
) -> _Estimates:
    """Estimate the marginals of `targets` for every row of `evidence`, in one run."""
    row_count = evidence.row_count
    chain_count = chains_per_row * row_count
    is_single_site = options.scan is not None

    def create_sampler(plan: NetworkPlan, initial_states: dict[int, np.ndarray]) -> NetworkSampler:
        key_data = rng.integers(2**32, size=2, dtype=np.uint32)
        return NetworkSampler(plan, row_count, key_data, initial_states, chain_count)

    free_nodes = evidence.get_free_nodes(graph)
    plan = build_blocked_plan(
        graph, pruned, evidence, free_nodes if is_single_site else targets, options.max_table_size
    )
    initial_states = sample_initial_states(
        plan.gibbs_variables, plan.gibbs_tables, graph.cardinalities, row_count, chain_count, rng
    )
    sampler = create_sampler(plan, initial_states)
    if plan.gibbs_variables and (failed_round := sampler.run_warmup()):
        raise _make_convergence_error(graph, evidence, sampler, failed_round)
    reference = None
    if options.scan is not None and free_nodes:
        # Single-site chains start at posterior draws. Those are feasible, and they keep the pooled estimate unbiased
        # even if every chain is stuck.
        accumulator = sampler.run_steps(MarginalAccumulator(row_count), 1, _REFERENCE_SWEEPS)
        reference = _collect_estimates(graph, evidence, sampler, accumulator, targets)
        initial_states = {node: accumulator.states[0][:, 0, plan.slots[node]] for node in free_nodes}
        plan = build_single_site_plan(graph, evidence, targets, options.scan)
        sampler = create_sampler(plan, initial_states)

    if options.draw_count or not plan.target_count:
        accumulator = sampler.run_steps(MarginalAccumulator(row_count), options.draw_count or 1, 1)
    else:
        independent_sweeps = math.ceil(_DRAW_COUNT_FACTOR / options.tolerance**2 / chains_per_row)
        max_round_sweeps = MAX_ROUND_SWEEPS * int(sampler.kernel.tempering_period)
        max_sweeps = _SWEEP_LIMIT_FACTOR * max(max_round_sweeps, independent_sweeps)
        accumulator = sampler.sample_to_tolerance(options.tolerance, max_sweeps)
        if plan.gibbs_variables and not is_single_site and sampler.find_unconverged_nodes(accumulator):
            raise _make_convergence_error(graph, evidence, sampler, accumulator)
    estimates = _collect_estimates(graph, evidence, sampler, accumulator, targets)
    if reference:
        # Single-site chains cannot detect a rare state that none of them reaches, but the reference run can.
        for node, errors in estimates.errors.items():
            difference = np.abs(estimates.marginals[node] - reference.marginals[node])
            limit = _MAX_REFERENCE_Z_SCORE * np.hypot(errors, reference.errors[node]) + _MIN_TOLERANCE
            estimates.errors[node] = np.where(difference > limit, difference, errors)
    _warn_if_unconverged(graph, sampler, accumulator, estimates.errors, options)
    return estimates


def _collect_estimates(
    graph: FactorGraph,
    evidence: Evidence,
    sampler: NetworkSampler,
    accumulator: MarginalAccumulator,
    targets: list[int],
) -> _Estimates:
    plan = sampler.plan
    ladder = sampler.kernel.inverse_temperatures
    method = plan.description + ("" if ladder is None else f", tempered with {len(ladder)} replicas")
    assignments = np.concatenate(accumulator.states, axis=1)
    # The result has the shape [row, chain, draw, slot].
    assignments = assignments.reshape(-1, evidence.row_count, *assignments.shape[1:]).swapaxes(0, 1)
    means = accumulator.summarize_chains()[0]
    standard_errors = accumulator.compute_standard_errors()
    columns = {node: index for index, node in enumerate(plan.monitored_variables)}
    estimates = _Estimates({}, {}, {}, accumulator.sweep_count, method)
    for node in targets:
        cardinality = graph.cardinalities[node]
        if node in evidence.fixed_states:
            states = evidence.fixed_states[node].astype(np.min_scalar_type(cardinality))
            estimates.marginals[node] = (states[:, None] == np.arange(cardinality)).astype(float)
            estimates.errors[node] = np.zeros((evidence.row_count, cardinality))
            estimates.draws[node] = np.broadcast_to(states[:, None, None], assignments.shape[:3])
        else:
            mean = means[:, :cardinality, columns[node]]
            estimates.marginals[node] = mean / mean.sum(1, keepdims=True)
            estimates.errors[node] = standard_errors[:, :cardinality, columns[node]]
            estimates.draws[node] = assignments[..., plan.slots[node]]
    return estimates


def _warn_if_unconverged(
    graph: FactorGraph,
    sampler: NetworkSampler,
    accumulator: MarginalAccumulator,
    errors: dict[int, np.ndarray],
    options: QueryOptions,
) -> None:
    plan = sampler.plan
    unconverged = []
    if not options.draw_count:
        unconverged = [node for node, node_errors in errors.items() if node_errors.max() > options.tolerance]
        if plan.gibbs_variables and plan.target_count:
            unconverged += sampler.find_unconverged_nodes(accumulator)
    elif options.scan is not None and accumulator.sweep_count >= _MIN_DIAGNOSED_SWEEPS:
        is_stuck = accumulator.compute_between_chain_fraction() > _MAX_BETWEEN_CHAIN_FRACTION
        unconverged = [plan.monitored_variables[index] for index in np.flatnonzero(is_stuck)]
    if unconverged:
        hint = "" if options.scan is None else " Zeros in the tables can trap single-site chains: omit scan=."
        warnings.warn(
            f"After {accumulator.sweep_count:,} sweeps, the chains still disagree on "
            f"{graph.format_names(set(unconverged))}. The standard errors include this disagreement.{hint}",
            ConvergenceWarning,
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


def _make_convergence_error(
    graph: FactorGraph, evidence: Evidence, sampler: NetworkSampler, accumulator: MarginalAccumulator
) -> ModelError:
    """Return the error for chains that did not mix, or that found no feasible state for some row of evidence."""
    plan = sampler.plan
    is_row_feasible = sampler.has_positive_probability(accumulator).any(0)
    if is_row_feasible.all():
        nodes = sampler.find_unconverged_nodes(accumulator) or plan.unblocked_variables or plan.gibbs_variables
        cause = f"the chains do not mix over {graph.format_names(nodes)}, even with tempering"
    elif plan.unblocked_variables:
        names = graph.format_names(plan.unblocked_variables)
        cause = f"no state of {names} with positive probability was found, so the evidence may be impossible"
    else:  # The blocks cover every constraint, so they would have found a feasible state if there were one.
        observed = {node for table in plan.gibbs_tables if table.has_zeros for node in table.evidence_nodes}
        return evidence.make_zero_probability_error(graph, observed, int(is_row_feasible.argmin()))
    return ModelError(f"The query did not converge: {cause}. A larger budget= eliminates more nodes exactly.")
