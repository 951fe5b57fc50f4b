"""Sampling after warm-up, and the construction and extension of a posterior."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxgibbs import host, planner
from jaxgibbs.diagnostics.running_statistics import PILOT_DRAW_COUNT, RunningStatistics
from jaxgibbs.errors import ModelError, validate_integer
from jaxgibbs.model import Model
from jaxgibbs.modes.tracker import ModeTracker
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import Posterior
from jaxgibbs.posterior.fitted_model import FittedModel
from jaxgibbs.posterior.identity import hash_arrays
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.collectors import select_sites
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.distortion import estimate_distorted_fractions
from jaxgibbs.sampling.progress import ProgressCallback, create_progress_bar
from jaxgibbs.sampling.stages import Stage, StageStore
from jaxgibbs.sampling.storage import Storage
from jaxgibbs.sampling.warmup import initialize_chains, run_warmup

_MIN_PILOT_DRAWS_PER_CHAIN = 4


class RunResult(NamedTuple):
    posterior: Posterior
    is_interrupted: bool  # by Ctrl-C


@dataclass(frozen=True, eq=False)
class Run:
    """Chains that have finished warm-up. A posterior holds the run at its last draw, and `extend` calls it."""

    plan: Plan
    storage: Storage
    chains: ChainSet
    warmup_sweep_count: int
    moves: str
    tracker: ModeTracker

    def __call__(self, previous: Posterior, draw_count: int, show_progress: bool) -> RunResult:
        validate_integer("draws", draw_count, 1, allow_none=False)
        self.storage.check_memory(self.chains.chain_count, previous.draw_count + draw_count)
        with create_progress_bar("sampling", draw_count * self.storage.thin, show_progress) as progress_bar:
            return self.append_draws(previous, int(draw_count), progress_bar.update)

    def append_draws(
        self,
        previous: Posterior | None,
        draw_count: int,
        report_progress: ProgressCallback,
        store: StageStore | None = None,
    ) -> RunResult:
        """Return a posterior with the draws of `previous`, if any, followed by `draw_count` new draws in each chain.

        After Ctrl-C, return the draws so far. If there are none, the KeyboardInterrupt propagates.
        """
        selector = select_sites(self.storage.stored_sites)
        previous_count = previous.draw_count if previous else 0
        draws = self.chains.allocate_buffer(selector, self.chains.chain_count, previous_count + draw_count)
        for site, x in previous.draws.items() if previous else ():
            draws[site] = _copy_to_longer_array(x, draws[site])
        new_draws = {site: x[:, previous_count:] for site, x in draws.items()}
        with jax.enable_x64(self.plan.x64):
            stage = Stage(
                self.chains,
                draw_count,
                selector,
                thin=self.storage.thin,
                statistics=previous.running_statistics if previous else self._initialize_statistics(),
                store=store,
                buffer=new_draws,
            )
            try:
                stage.run(report_progress)
            except KeyboardInterrupt:
                if not (previous or stage.progress.draw_count):
                    raise
        chains, completed_count, statistics = stage.progress
        self._check_for_nan({site: x[:, :completed_count] for site, x in new_draws.items()})
        self._check_for_nan({site: x.minimum for site, x in statistics.items()})
        draws = {site: draws[site][:, : previous_count + completed_count] for site in self.storage.stored_sites}
        posterior = self._build_posterior(chains, draws, statistics, previous.failures if previous else {})
        return RunResult(posterior, is_interrupted=completed_count < draw_count)

    def _initialize_statistics(self) -> dict[str, RunningStatistics]:
        """Return empty running statistics, scaled to the draws of a pilot run that does not advance these chains."""
        if not (sites := self.storage.summarized_sites):
            return {}
        draw_count = max(_MIN_PILOT_DRAWS_PER_CHAIN, math.ceil(PILOT_DRAW_COUNT / self.chains.chain_count))
        pilot_draws = Stage(self.chains, draw_count, select_sites(sites)).run().outputs
        self._check_for_nan(pilot_draws)
        return {site: RunningStatistics.from_pilot_draws(pilot_draws[site]) for site in sites}

    def _check_for_nan(self, arrays: Mapping[str, np.ndarray]) -> None:
        for site, x in arrays.items():
            if _has_nan(x):
                is_latent = site in self.plan.structure.latents
                hint = "Try numpyro.enable_x64()" if is_latent else "The model computes it as NaN"
                raise ModelError(f"Some draws of {site} are NaN. {hint}.")

    def _build_posterior(
        self,
        chains: ChainSet,
        draws: dict[str, np.ndarray],
        statistics: Mapping[str, RunningStatistics],
        previous_failures: Mapping[str, int],
    ) -> Posterior:
        structure = self.plan.structure
        failures = Counter(previous_failures)
        kernel_fractions: dict[str, dict[str, float]] = {}
        new_failure_counts = np.subtract(chains.count_failures(), self.chains.count_failures()).tolist()
        for update, failure_count in zip(chains.updates, new_failure_counts, strict=True):
            block_name = ", ".join(update.sites)
            kernel_fractions.setdefault(block_name, {}).update(update.get_kernel_fractions())
            if failure_count > 0:
                failures[f"{update.failure_description} in {block_name}"] += failure_count
        with jax.enable_x64(self.plan.x64):
            distorted_fractions = estimate_distorted_fractions(structure, draws)
        for description, fraction in distorted_fractions.items():
            total_draw_count = math.prod(next(iter(draws.values())).shape[:2])
            failures[description] = round(fraction * total_draw_count * self.storage.thin)
        # A discrete site, or a matrix with structural constraints, can have elements that are legitimately constant.
        constrained_sites = {
            site
            for site, x in structure.latents.items()
            if x.is_discrete or len(x.unconstrained.shape) < len(x.value.shape)
        }
        return Posterior(
            draws,
            latents=tuple(structure.latents),
            warmup=self.warmup_sweep_count,
            moves=kernel_fractions,
            failures=dict(failures),
            may_be_constant=frozenset(structure.deterministics) | constrained_sites,
            resume=replace(self, chains=chains),
            moves_option=self.moves,
            fitted_model=FittedModel.from_model_or_plan(self.plan),
            thin=self.storage.thin,
            running_statistics=statistics,
            diagnose_chains=self.tracker.diagnose_chains,
        )


def _copy_to_longer_array(draws: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Return an array shaped like `template` that starts with `draws`, whose dtype may be wider if they were loaded."""
    result = np.empty(template.shape, np.result_type(draws, template))
    host.map_row_chunks(lambda chains: np.copyto(result[chains, : draws.shape[1]], draws[chains]), result)
    return result


def _has_nan(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and any(host.map_row_chunks(lambda rows: np.isnan(x[rows].min(initial=0)), x))


@dataclass(frozen=True)
class LoadedRun:
    """Extends a posterior that was loaded from a file.

    A file holds no tuning parameters, so a new warm-up estimates them. The chains then restart from their last saved
    draws.
    """

    target: Model | Plan | None

    def __call__(self, previous: Posterior, draw_count: int, show_progress: bool) -> RunResult:
        assert self.target
        plan = self.target if isinstance(self.target, Plan) else planner.plan(self.target)
        latents = plan.structure.latents
        last_values = {site: x.astype(latents[site].value.dtype) for site, x in previous.get_last_draws().items()}
        rng = np.random.default_rng(int(hash_arrays([previous.draw_count, *last_values.values()]), 16))
        storage = Storage(plan.structure, list(previous.draws), list(previous.running_statistics), previous.thin)
        moves = previous.moves_option
        with jax.enable_x64(plan.x64):
            devices = Devices.select_local(plan.updates)
            chains = initialize_chains(
                plan, rng, previous.chain_count, moves, devices, storage.recorded_sites, initial_values=last_values
            )
            chains, _, tracker = run_warmup(plan, chains, rng, show_progress=show_progress)
            chains = chains.reinitialize_states(chains.updates, last_values)
        return Run(plan, storage, chains, previous.warmup, moves, tracker)(previous, draw_count, show_progress)
