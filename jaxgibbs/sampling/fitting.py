"""`sample`: warm-up, followed by sampling until convergence or until the requested number of draws."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import planner
from jaxgibbs.diagnostics.convergence import INTERRUPTED_REPORT, ConvergenceReport, get_initial_draw_count
from jaxgibbs.errors import ModelError
from jaxgibbs.model import Model
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import Posterior, identity
from jaxgibbs.posterior.files import PathLike
from jaxgibbs.random.keys import Seed, get_seed_data
from jaxgibbs.sampling.chain_counts import choose_chain_count
from jaxgibbs.sampling.checkpoints import Checkpoint, StageFiles
from jaxgibbs.sampling.devices import Devices, ShardMode
from jaxgibbs.sampling.options import Moves, Options, SiteNames
from jaxgibbs.sampling.progress import create_progress_bar
from jaxgibbs.sampling.run import Run
from jaxgibbs.sampling.storage import Storage
from jaxgibbs.sampling.warmup import initialize_chains, run_warmup

MAX_DRAWS = 20_000  # in each chain, if `draws` is not set

# An unconverged run is extended to its estimated required length times this margin.
_LENGTH_MARGIN = 1.2
_GROWTH_RANGE = 0.3, 3  # of one extension, as a multiple of the current length
_MIN_TRUNCATED_GROWTH = 0.1  # If a limit truncates an extension to less than this multiple, the run ends.


class FitResult(NamedTuple):
    posterior: Posterior
    report: ConvergenceReport


def sample(
    model: Model | Plan,
    *,
    seed: Seed,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    moves: Moves = "auto",
    progress: bool = True,
    thin: int = 1,
    keep: SiteNames = None,
    summarise: SiteNames = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60,
    devices: Sequence[jax.Device] | None = None,
    shard: ShardMode = "auto",
    memory: float | None = None,
) -> Posterior:
    """Sample from the posterior of a model.

    A run that ends before it has converged issues a `ConvergenceWarning`. Ctrl-C after the first draw returns the draws
    so far, also with a `ConvergenceWarning`.

    Args:
        model: A model, which is planned with the default options, or a plan from `plan`.
        seed: An int or a JAX PRNG key.
        chains: The number of chains. The default depends on the devices and on the size of the data. On a CPU it
            is smaller if `draws` is not set, since few chains converge sooner.
        warmup: The number of warm-up sweeps. By default, warm-up continues until the tuning has converged and the
            chains have mixed, for at most 2,560 sweeps.
        draws: The number of draws in each chain. By default, sampling continues until every parameter has an R-hat
            below 1.01 and an ESS above 1,000, for at most 20,000 draws.
        moves: With "auto", blocks may alternate Gibbs updates with HMC on the marginal density. With "gibbs", a block
            that has a Gibbs update uses only that update.
        progress: Whether to show a progress bar.
        thin: The number of sweeps between consecutive draws.
        keep: The sites whose draws are stored. The default is all sites. The others are reduced to running statistics.
        summarise: Deterministic sites of over 2,000 elements that need running statistics. Such a site is otherwise
            dropped if `keep` omits it.
        checkpoint: A directory in which the run saves its progress. Repeating the call resumes a killed run.
        checkpoint_every: The interval between saves, in seconds.
        devices: The JAX devices to use. The default is the device that `jax.default_device` sets, or else all devices.
        shard: Whether several devices divide the "chains" or the "rows" of the data. With "auto", they divide the rows
            only if the data would take over 40% of an accelerator's memory.
        memory: The limit on the working memory of each device, in bytes. The default is 1 GiB on a CPU, and a quarter
            of the memory of an accelerator.

    Returns:
        The posterior.

    Raises:
        ModelError: If an option or the model is invalid, the draws would not fit in host memory, a draw is NaN, or the
            checkpoint is corrupt or belongs to another run.
    """
    options = Options(
        chains=chains,
        warmup=warmup,
        draws=draws,
        moves=moves,
        progress=progress,
        thin=thin,
        keep=keep,
        summarise=summarise,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        devices=devices,
        shard=shard,
        memory=memory,
    )
    posterior, report = fit_model(model, get_seed_data(seed), options)
    posterior.emit_warnings(report)
    return posterior


def fit_model(model: Model | Plan, seed_data: np.ndarray, options: Options) -> FitResult:
    """Run warm-up and sampling, and return the posterior with its convergence report. This issues no warning."""
    plan = model if isinstance(model, Plan) else planner.plan(model)
    storage = Storage.from_options(plan.structure, options)
    devices = Devices.from_options(options.devices, options.shard, plan.updates)
    checkpoint = None
    if options.checkpoint:
        checkpoint = Checkpoint(Path(options.checkpoint).expanduser(), options.checkpoint_every, devices)
    chain_count = int(
        options.chains
        or (checkpoint and checkpoint.read_chain_count())  # The default depends on the machine and on the release.
        or choose_chain_count(plan, devices, storage.stored_sites, is_length_adaptive=options.draws is None)
    )
    settings = _get_settings(plan, storage, seed_data, options)
    if devices.is_multiprocess:
        _check_processes_match(devices, plan, settings | {"draws": options.draws})
    draw_count = int(options.draws or get_initial_draw_count(chain_count))
    storage.check_memory(chain_count, draw_count)

    with jax.enable_x64(plan.x64):
        rng = np.random.default_rng(seed_data)
        chains = initialize_chains(
            plan, rng, chain_count, options.moves, devices, storage.recorded_sites, memory_limit_bytes=options.memory
        )
        if checkpoint:
            first_chain_values = {site: x[0] for site, x in chains.gather_values().items()}
            checkpoint.open_run(settings | {"chains": chain_count}, plan, first_chain_values)
        chains, sweep_count, tracker = run_warmup(plan, chains, rng, options.warmup, checkpoint, options.progress)
    run = Run(plan, storage, chains, sweep_count, options.moves, tracker)
    return _run_sampling(run, draw_count, options, checkpoint)


def _get_settings(plan: Plan, storage: Storage, seed_data: np.ndarray, options: Options) -> dict[str, Any]:
    """Return the options that determine the draws, as a checkpoint's header stores them."""
    return {
        "seed": seed_data.tolist(),
        "chains": None if options.chains is None else int(options.chains),
        "warmup": None if options.warmup is None else int(options.warmup),
        "thin": storage.thin,
        "draws": "given" if options.draws else None,
        "moves": options.moves,
        "x64": bool(plan.x64),
        "scan": None if plan.scan_probabilities is None else plan.scan_probabilities.tolist(),
        "keep": storage.stored_sites,
        "summarise": storage.summarized_sites,
    }


def _check_processes_match(devices: Devices, plan: Plan, settings: dict[str, Any]) -> None:
    # The updates are compared too, since hosts that round differently in planning would whiten the rows differently.
    description = np.array(f"{settings}{identity.hash_model(plan.structure)}")
    digest = identity.hash_arrays([description, *jax.tree.leaves(plan.updates)])
    if not devices.is_equal_across_processes(digest.encode()):
        raise ModelError(
            "The processes have different models, data, seeds or options. Pass the same arguments in each process, "
            "with all of the rows, or pass devices=jax.local_devices() to run independent fits."
        )


def _run_sampling(run: Run, draw_count: int, options: Options, checkpoint: Checkpoint | None) -> FitResult:
    """Make `draw_count` draws. If `options.draws` is None, then add draws until the run converges or hits a limit."""
    posterior = None
    is_length_adaptive = options.draws is None
    with create_progress_bar("sampling", draw_count * options.thin, options.progress) as progress_bar:
        try:
            for round_index in itertools.count():
                store = StageFiles(checkpoint, f"draws-{round_index}", run.chains) if checkpoint else None
                posterior, is_interrupted = run.append_draws(posterior, draw_count, progress_bar.update, store)
                if is_interrupted:
                    break
                assert isinstance(posterior.resume, Run)
                run = posterior.resume
                report = posterior.check_convergence(is_stopping_rule=is_length_adaptive)
                if report.problems:
                    run.tracker.check_tails(posterior.get_last_draws())
                draw_count = _choose_extension_length(run, posterior.draw_count, report) if is_length_adaptive else 0
                if not draw_count:
                    return FitResult(posterior, report)
                progress_bar.total += draw_count * options.thin
        except KeyboardInterrupt:
            if posterior is None:
                raise
    assert posterior
    return FitResult(posterior, INTERRUPTED_REPORT)


def _choose_extension_length(run: Run, current_length: int, report: ConvergenceReport) -> int:
    """Return the number of draws to add to each chain, or 0 to end the run."""
    if not report.problems or (report.diagnosis and report.diagnosis.is_symmetry):
        return 0
    local_limit = min(MAX_DRAWS, run.storage.get_max_draw_count(run.chains.chain_count))
    max_length = int(run.chains.devices.broadcast_from_leader(local_limit))
    growth = float(np.clip(_LENGTH_MARGIN * report.required_length_factor - 1, *_GROWTH_RANGE))
    draw_count = min(math.ceil(current_length * growth), max_length - current_length)
    return draw_count if draw_count / current_length >= _MIN_TRUNCATED_GROWTH else 0
