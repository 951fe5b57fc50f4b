"""The state of one run's mode search, which selects initial values, chains to restart, and diagnoses."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgibbs.diagnostics.convergence import Diagnosis
from jaxgibbs.kernels.mode_jump import MAX_JUMP_DIMENSION, ModeJump
from jaxgibbs.kernels.truncated_normal import TruncatedNormalKernel
from jaxgibbs.modes import clusters, gaussians, search
from jaxgibbs.modes.clusters import EvaluatedChains, MassBounds, cluster_chains, flatten_sites
from jaxgibbs.modes.density import Arrays, BatchedDensity, iterate_parts
from jaxgibbs.modes.diagnosis import diagnose_regions, name_regions
from jaxgibbs.modes.gaussians import NEGLIGIBLE_LOG_MASS, Mode
from jaxgibbs.modes.symmetry import classify_chains
from jaxgibbs.modes.tails import check_tails
from jaxgibbs.planner import Plan

MAX_COMPARED_CHAINS = 128  # Only this many chains are clustered.
_MAX_DIAGNOSED_DRAWS = 400  # from the end of each chain
_MAX_SYMMETRY_MODES = 8  # that are tested for a symmetry
_START_OVERDISPERSION = 1.5  # multiplies the scale of a mode's Gaussian
_MAX_START_DEFICIT = 50  # in log-density below the only mode, for a default start with few coordinates
_MIN_START_PROBABILITY = 1e-3  # A less probable mode gets no chain, which without jumps could never leave it.
# A jump is fitted to draws only within these limits. The efficiency is that of importance sampling.
_MIN_JUMP_DRAW_COUNT = 40
_MAX_JUMP_CLUSTERS = 4
_MIN_JUMP_EFFICIENCY = 0.05


class ModeTracker:
    """Holds the density, the modes found so far, and the move between them."""

    def __init__(self, plan: Plan, rng: np.random.Generator, *, is_row_sharded: bool = False) -> None:
        self.plan = plan
        self.rng = rng
        self.modes: list[Mode] = []
        self.local_maximum_count = 0
        self.jump: ModeJump | None = None
        self._sample_seed = rng.integers(2**63)  # A diagnosis must not depend on how many came before it.
        self._is_row_sharded = is_row_sharded
        # A multivariate probit has no exact density.
        self._has_density = plan.model.has_density and not any(
            isinstance(x, TruncatedNormalKernel) for x in iterate_parts(plan.updates)
        )
        self._may_jump = plan.may_jump_between_modes
        self.density: BatchedDensity | None = None
        if self._has_density and plan.possibly_multimodal_sites:
            density = BatchedDensity(plan, plan.possibly_multimodal_sites, is_row_sharded=is_row_sharded)
            self.density = density if density.dimension else None

    def check_tails(self, values: Mapping[str, np.ndarray]) -> None:
        """Raise ModelError if chains that ended at `values`, given as [chain, ...], show an improper posterior."""

        def get_density(sites: list[str]) -> BatchedDensity:
            if self.density and set(sites) <= set(self.density.sites):
                return self.density
            return BatchedDensity(
                self.plan, list(self.plan.reduced_structure.latents), is_row_sharded=self._is_row_sharded
            )

        if self._has_density:
            check_tails(self.plan, values, get_density)

    def search_modes(self, starts: Arrays) -> Arrays:
        """Search by optimization, and return starts that cover the modes with mass. Both are [start, ...]."""
        density = self.density
        assert density
        if density.conditioned or density.dimension > MAX_JUMP_DIMENSION:
            return starts
        result = search.search_modes(density, starts, self.rng, self._are_symmetric)
        self.modes = result.modes
        self.local_maximum_count = result.local_maximum_count
        self._may_jump &= result.is_complete
        if not self.modes:
            return starts
        if len(self.modes) > 1 and self._may_jump and not self._are_symmetric(self.modes):
            self._set_jump(self.modes)
        keeps_default: np.ndarray = np.zeros(len(starts[density.sites[0]]), bool)
        if result.local_maximum_count == 1:  # Default starts of a comparable density may lie in a funnel or on a ridge.
            positions = np.concatenate([self.modes[0].mean[None], density.unconstrain_values(starts)[1:]])
            log_densities = density.evaluate_positions(positions).log_density
            keeps_default[1:] = log_densities[1:] > log_densities[0] - _MAX_START_DEFICIT * (1 + density.dimension / 10)
        samples = self._sample_modes(self._allocate_starts(len(keeps_default)), _START_OVERDISPERSION)
        return starts | {site: np.where(keeps_default, starts[site].T, x.T).T for site, x in samples.items()}

    def _allocate_starts(self, start_count: int) -> list[Mode]:
        """Return the mode of each start: one for each mode with enough mass, then in proportion to the masses."""
        probabilities = gaussians.get_mode_probabilities(self.modes)
        indices = np.flatnonzero(probabilities > _MIN_START_PROBABILITY)[:start_count]
        extra_indices = self.rng.choice(
            indices, start_count - len(indices), p=probabilities[indices] / probabilities[indices].sum()
        )
        return [self.modes[index] for index in [*indices, *extra_indices]]

    def _sample_modes(self, modes: Sequence[Mode], scale: float) -> Arrays:
        """Return one draw from each of these Gaussians, or its mean where the density at the draw is zero."""
        assert self.density
        means = np.array([mode.mean for mode in modes])
        noise = np.asarray(np.random.default_rng(self._sample_seed).normal(size=means.shape))
        positions = means + scale * np.array([mode.covariance_factor @ x for mode, x in zip(modes, noise, strict=True)])
        is_valid = np.isfinite(self.density.evaluate_positions(positions).log_density)
        return self.density.constrain_positions(np.where(is_valid[:, None], positions, means))

    def _sample_chains(self, modes: Sequence[Mode]) -> Arrays:
        """Return draws of each mode's Gaussian as if it were a chain, as [mode, draw, ...]."""
        draws = self._sample_modes([mode for mode in modes for _ in range(clusters.MIN_DRAW_COUNT)], 1.0)
        return {site: x.reshape(len(modes), clusters.MIN_DRAW_COUNT, *x.shape[1:]) for site, x in draws.items()}

    def _are_symmetric(self, modes: Sequence[Mode]) -> bool:
        assert self.density
        return len(modes) > 1 and _prevents_jumps(self.density, self._sample_chains(modes[:_MAX_SYMMETRY_MODES]))

    def _set_jump(self, modes: list[Mode]) -> None:
        assert self.density
        self.modes = modes
        self.jump = gaussians.build_mode_jump(self.density, modes)

    def review_chains(self, draws: Mapping[str, np.ndarray], last_values: Mapping[str, np.ndarray]) -> np.ndarray:
        """After a round of warm-up, return which chains lie in a region of negligible mass, and update `jump`.

        Args:
            draws: The round's draws of the first chains, as [chain, draw, ...].
            last_values: The last draw of every chain, as [chain, ...].
        """
        is_negligible: np.ndarray = np.zeros(len(last_values[next(iter(last_values))]), bool)
        draw_count = next(iter(draws.values())).shape[1]
        if self.density is None or draw_count < clusters.MIN_DRAW_COUNT:
            return is_negligible
        draws = {site: x[:, -max(draw_count // 2, clusters.MIN_DRAW_COUNT) :] for site, x in draws.items()}
        groups = cluster_chains(flatten_sites(draws, self.density.located_sites))
        if len(groups) == 1:
            return is_negligible
        chains = EvaluatedChains(self.density, draws)
        bounds = [chains.bound_mass(group) for group in groups]
        best = int(np.argmax([bound.lower for bound in bounds]))
        threshold = bounds[best].lower - NEGLIGIBLE_LOG_MASS
        low_mass_groups = [group for group, bound in zip(groups, bounds, strict=True) if bound.upper < threshold]
        low_mass_chains = np.array([group[0] for group in low_mass_groups], int)
        # A low-mass region that improves a coordinate of the best one shows that the best mode has not been found.
        if len(low_mass_chains) and not np.any(
            chains.evaluate_swaps(groups[best][0], low_mass_chains).gains > clusters.MIN_SWAP_GAIN
        ):
            is_negligible[np.concatenate(low_mass_groups)] = True
            self._classify_other_chains(chains, is_negligible, last_values)
        elif not len(low_mass_chains) and draw_count // 2 >= _MIN_JUMP_DRAW_COUNT:
            self._fit_jump(chains, groups, bounds)
        return is_negligible

    def _classify_other_chains(
        self, chains: EvaluatedChains, is_negligible: np.ndarray, last_values: Mapping[str, np.ndarray]
    ) -> None:
        """Mark each chain without a history whose log-density is that of a negligible chain, and of no other."""
        tracked_count = len(chains.log_densities)
        if len(is_negligible) > tracked_count:
            values = {site: x[tracked_count:] for site, x in last_values.items()}
            positions = chains.density.unconstrain_values(values)
            log_densities = chains.density.evaluate_positions(positions, values).log_density
            ranges = clusters.Ranges.from_draws(chains.log_densities[..., None])
            is_inside = ranges.contain_values(np.arange(tracked_count), log_densities)
            is_marked = is_negligible[:tracked_count]
            is_negligible[tracked_count:] = is_inside[is_marked].any(0) & ~is_inside[~is_marked].any(0)

    def _fit_jump(self, chains: EvaluatedChains, groups: list[np.ndarray], bounds: list[MassBounds]) -> None:
        """Set the jump between a few regions, if Gaussians fitted to their draws approximate them well enough."""
        density = chains.density
        is_feasible = self._may_jump and not density.conditioned
        if not is_feasible or len(groups) > _MAX_JUMP_CLUSTERS or not all(bound.is_stationary for bound in bounds):
            return
        representatives = np.array([group[0] for group in groups])
        if _prevents_jumps(density, {site: x[representatives] for site, x in chains.values.items()}):
            return
        modes = [gaussians.fit_gaussian(chains.positions[group].reshape(-1, density.dimension)) for group in groups]
        estimates = gaussians.estimate_mode_masses(density, modes, self.rng)
        if np.all(estimates.efficiencies > _MIN_JUMP_EFFICIENCY):
            self._set_jump([*estimates.modes, *(self.modes if self.jump else [])])

    def diagnose_chains(self, draws: Mapping[str, np.ndarray]) -> Diagnosis | None:
        """Return why these chains disagree, if they occupy separate regions. `draws` may omit sites."""
        draws = {site: x[:MAX_COMPARED_CHAINS, -_MAX_DIAGNOSED_DRAWS:] for site, x in draws.items()}
        shape = next((x.shape[:2] for x in draws.values()), (0, 0))
        if shape[1] < clusters.MIN_DRAW_COUNT:
            return None
        density = self.density
        if density and set(density.continuous + density.conditioned) <= set(draws):
            labels = {site: np.zeros(shape + x.value.shape, x.value.dtype) for site, x in density.latents.items()}
            # With a jump, the chains move between the images of any symmetry.
            if diagnosis := diagnose_regions(labels | draws, density.continuous, None if self.jump else density):
                return diagnosis
            if len(self.modes) > 1:
                probabilities = gaussians.get_mode_probabilities(self.modes)
                notes = [f"about {probability:.1%} of the mass" for probability in probabilities]
                names = name_regions(self._sample_chains(self.modes), density.continuous, notes)
                return Diagnosis(f"The posterior has several modes: {names}.", False)
        count_sites = [
            site
            for site, latent in self.plan.reduced_structure.latents.items()
            if site in draws and latent.has_wide_range
        ]
        return diagnose_regions(draws, count_sites, None) if count_sites else None


def _prevents_jumps(density: BatchedDensity, draws: Mapping[str, np.ndarray]) -> bool:
    """Return whether the chains differ by a permutation or a product's signs. Jumps would then average components."""
    symmetry, _ = classify_chains(density, draws)
    return symmetry is not None and (symmetry.is_permutation or len(symmetry.sites) > 1)
