"""Moving the initial values to the regions of high posterior mass, unless the posterior is proved to be unimodal."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from jaxgibbs.compiler import use_cpu_device
from jaxgibbs.diagnostics.stored_draws import SUPERCHAIN_COUNT, get_superchain_ids
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.mode_jump import ModeJump
from jaxgibbs.modes.candidates import draw_candidates
from jaxgibbs.modes.density import Arrays
from jaxgibbs.modes.explorers import select_starts
from jaxgibbs.modes.tracker import ModeTracker
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.collectors import select_sites
from jaxgibbs.sampling.stages import Stage

# The explorers are the chains of a short preliminary run with the untuned updates.
_EXPLORER_COUNT_RANGE = 24, 64
_BURN_IN_SWEEP_COUNT = 20
_STORED_SWEEP_COUNT = 16


def add_mode_jump(updates: Sequence[Update], tracker: ModeTracker) -> list[Update]:
    """Return the updates, preceded by the tracker's current mode jump if it has one, and without any earlier jump."""
    return [*filter(None, [tracker.jump]), *(update for update in updates if not isinstance(update, ModeJump))]


def relocate_chains(chains: ChainSet, tracker: ModeTracker) -> ChainSet:
    """Return the chains at initial values that cover the modes, with a mode jump if there are several modes.

    The search uses optimization, followed by a short run of the untuned updates from dispersed points.
    """
    if tracker.density is None:
        return chains
    default_starts = {site: x[:SUPERCHAIN_COUNT] for site, x in chains.gather_values().items()}
    explorer_count = int(np.clip(chains.chain_count, *_EXPLORER_COUNT_RANGE))
    reference_count = explorer_count // 4  # These explorers begin at the initial values of the main run.
    with ThreadPoolExecutor(1) as pool:
        compilation = pool.submit(_compile_loop, chains, tracker.plan.x64)
        starts = tracker.search_modes(default_starts)
        positions, candidates = draw_candidates(
            tracker.density, default_starts, tracker.rng, explorer_count - reference_count
        )
        tracker.density.evaluate_positions(positions, candidates)  # This compiles it concurrently with the loop.
        compilation.result()

    start_count = min(chains.chain_count, SUPERCHAIN_COUNT)
    updates = add_mode_jump(chains.updates, tracker)
    if tracker.local_maximum_count > 1:
        with use_cpu_device():
            updates = [update.recenter_tuning({site: x[0] for site, x in starts.items()}) for update in updates]
    explorer_starts = {site: x[np.arange(explorer_count) % start_count] for site, x in starts.items()}
    # The default starts that the search has replaced may still lead to mass that is not at a local maximum.
    retained_starts = {site: default_starts[site][: reference_count // 2] for site in candidates}
    candidates = _replace_starts(candidates, retained_starts, 0)
    explorer_starts = _replace_starts(explorer_starts, candidates, reference_count)
    draws = _run_explorers(chains, updates, explorer_starts, tracker.rng)
    # The search has already scanned the lines through each mode that it found.
    scan_rng = None if tracker.local_maximum_count else tracker.rng
    new_starts = select_starts(tracker.density, draws, reference_count, start_count, scan_rng)
    starts = _replace_starts(starts, new_starts, start_count - len(next(iter(new_starts.values()))))
    return chains.reinitialize_states(
        updates, {site: x[get_superchain_ids(chains.chain_count)] for site, x in starts.items()}
    )


def _compile_loop(chains: ChainSet, is_x64: bool) -> None:
    with jax.enable_x64(is_x64):  # A new thread does not inherit this setting.
        chains.compile_loop()


def _run_explorers(chains: ChainSet, updates: list[Update], starts: Arrays, rng: np.random.Generator) -> Arrays:
    """Return the explorers' draws after burn-in. They use the main run's group size, and so its compiled loop."""
    explorer_count = len(next(iter(starts.values())))
    key_data = rng.integers(2**32, size=(explorer_count, 2), dtype=np.uint32)
    explorers = replace(chains, chain_count=explorer_count).reinitialize_states(
        [update.limit_step_cost() for update in updates], starts, key_data
    )
    draws = Stage(explorers, _BURN_IN_SWEEP_COUNT + _STORED_SWEEP_COUNT, select_sites(starts)).run().outputs
    return {site: x[:, _BURN_IN_SWEEP_COUNT:] for site, x in draws.items()}


def _replace_starts(starts: Arrays, replacements: Arrays, first_index: int) -> Arrays:
    """Return `starts`, whose arrays are [start, ...], with `replacements` written from `first_index` on."""
    copies = {site: starts[site].copy() for site in replacements}
    for site, x in replacements.items():
        copies[site][first_index : first_index + len(x)] = x
    return starts | copies
