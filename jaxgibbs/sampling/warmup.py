"""Warm-up: rounds of doubling length, between which the updates adapt on the host."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxgibbs.compiler import use_cpu_device
from jaxgibbs.diagnostics.stored_draws import compute_unranked_rhat, flatten_parameters
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.base import Values
from jaxgibbs.modes.tracker import MAX_COMPARED_CHAINS, ModeTracker
from jaxgibbs.planner import Plan
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.checkpoints import Checkpoint, StageFiles
from jaxgibbs.sampling.collectors import Record
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.exploration import add_mode_jump, relocate_chains
from jaxgibbs.sampling.initial_values import draw_initial_values
from jaxgibbs.sampling.progress import create_progress_bar
from jaxgibbs.sampling.stages import Stage

MAX_WARMUP_SWEEPS = 2560
_FIRST_ROUND_SWEEPS = 10
_MIN_WARMUP_SWEEPS = 40  # three rounds
_MAX_RHAT = 1.1  # over the last round, for warm-up to end
# By chance, a few elements of a large site exceed that limit in a short round.
_MAX_OUTLIER_FRACTION = 0.02
_MAX_OUTLIER_RHAT = 1.25
_MIN_SYMMETRY_SWEEPS = 320  # From then on, warm-up also ends if the chains differ only by a symmetry of the model.


class WarmupResult(NamedTuple):
    chains: ChainSet  # with frozen tuning
    sweep_count: int
    tracker: ModeTracker


def initialize_chains(
    plan: Plan,
    rng: np.random.Generator,
    chain_count: int,
    moves: str,
    devices: Devices,
    recorded_sites: Collection[str],
    *,
    memory_limit_bytes: float | None = None,
    initial_values: dict[str, np.ndarray] | None = None,
) -> ChainSet:
    """Return chains that are ready for warm-up. They compute only the deterministic sites in `recorded_sites`."""
    updates = tuple(update.restrict_kernels(moves) for update in plan.updates)
    key_data = rng.integers(2**32, size=2, dtype=np.uint32)
    values = initial_values or draw_initial_values(plan, rng, chain_count)
    nodes = {site: node for site, node in plan.structure.deterministics.items() if site in recorded_sites}
    return ChainSet.from_values(updates, build_program(nodes), key_data, values, devices, memory_limit_bytes)


def run_warmup(
    plan: Plan,
    chains: ChainSet,
    rng: np.random.Generator,
    sweep_count: int | None = None,
    checkpoint: Checkpoint | None = None,
    show_progress: bool = False,
) -> WarmupResult:
    """Run `sweep_count` sweeps or, if it is None, rounds until the tuning has converged and the chains have mixed."""
    tracker = ModeTracker(plan, rng.spawn(1)[0], is_row_sharded=chains.devices.is_row_sharded)
    expected_sweeps = _get_min_sweep_count(chains) if sweep_count is None else sweep_count
    with create_progress_bar("warm-up", expected_sweeps, show_progress) as progress_bar:
        if sweep_count != 0:
            chains = relocate_chains(chains, tracker)
            chains.compile_loop()
            progress_bar.reset()  # The estimate of the remaining time then excludes the search and the compilation.
        return _run_rounds(chains, tracker, rng, sweep_count, checkpoint, progress_bar)


def _get_min_sweep_count(chains: ChainSet) -> int:
    return max(_MIN_WARMUP_SWEEPS, *(update.min_warmup_sweeps for update in chains.updates))


def _run_rounds(
    chains: ChainSet,
    tracker: ModeTracker,
    rng: np.random.Generator,
    sweep_count: int | None,
    checkpoint: Checkpoint | None,
    progress_bar: tqdm,
) -> WarmupResult:
    plan = tracker.plan
    min_sweeps = _get_min_sweep_count(chains)
    max_sweeps = MAX_WARMUP_SWEEPS if sweep_count is None else sweep_count
    stored_chain_count = min(chains.chain_count, MAX_COMPARED_CHAINS)
    completed_sweeps = 0
    is_adaptation_converged = False
    histories = [None] * len(chains.updates)

    def select_adaptation_inputs(values: Values, histories: tuple[Any, ...]) -> Record:
        return Record({site: values[site] for site in plan.structure.latents}, histories)

    while completed_sweeps < max_sweeps:
        round_length = max(completed_sweeps, _FIRST_ROUND_SWEEPS)
        if completed_sweeps + 2 * round_length > max_sweeps:  # The next round would be shorter, so it is merged.
            round_length = max_sweeps - completed_sweeps
        store = StageFiles(checkpoint, f"warmup-{completed_sweeps}", chains, is_warmup=True) if checkpoint else None
        stage = Stage(
            chains, round_length, select_adaptation_inputs, stored_chain_count=stored_chain_count, store=store
        )
        progress_bar.total = max(progress_bar.total, completed_sweeps + round_length)
        chains, (draws, histories) = stage.run(progress_bar.update)
        completed_sweeps += round_length
        if completed_sweeps == max_sweeps:
            break

        last_values = chains.gather_values()
        previous_jump = tracker.jump
        is_negligible = tracker.review_chains(draws, last_values)
        are_modes_unchanged = not is_negligible.any() and tracker.jump is previous_jump
        if sweep_count is None and completed_sweeps >= min_sweeps and are_modes_unchanged:
            if is_adaptation_converged and _have_chains_mixed(draws):
                break
            diagnosis = tracker.diagnose_chains(draws) if completed_sweeps >= _MIN_SYMMETRY_SWEEPS else None
            if diagnosis and diagnosis.is_symmetry:
                break

        with use_cpu_device():
            results = [update.adapt(history, draws) for update, history in zip(chains.updates, histories, strict=True)]
        is_adaptation_converged = are_modes_unchanged and all(is_converged for _, is_converged in results)
        updates = add_mode_jump([update for update, _ in results], tracker)
        chains = chains.reinitialize_states(updates, _replace_negligible_chains(last_values, is_negligible, rng))

    tracker.check_tails(chains.gather_values())
    frozen_updates = [update.freeze(history) for update, history in zip(chains.updates, histories, strict=True)]
    return WarmupResult(chains.replace_updates(frozen_updates, plan.scan_probabilities), completed_sweeps, tracker)


def _have_chains_mixed(draws: Mapping[str, np.ndarray]) -> bool:
    # The R-hat of a constant is NaN, which passes. The final convergence check decides whether a constant is valid.
    return not any(
        np.any(rhat > _MAX_OUTLIER_RHAT) or np.sum(rhat > _MAX_RHAT) > _MAX_OUTLIER_FRACTION * len(rhat)
        for rhat in (compute_unranked_rhat(flatten_parameters(x)) for x in draws.values())
    )


def _replace_negligible_chains(
    values: Mapping[str, np.ndarray], is_negligible: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return `values` with each chain that is in a region of negligible mass moved to a random other chain."""
    source_indices = np.arange(len(is_negligible))
    source_indices[is_negligible] = rng.choice(np.flatnonzero(~is_negligible), is_negligible.sum())
    return {site: x[source_indices] for site, x in values.items()}
