"""The multilevel block: the collapsed Gibbs sweep of a hierarchy, alternated with HMC where that sweep mixes slowly."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.cost import estimate_multilevel_costs, estimate_scale_costs, estimate_solver_costs
from jaxgibbs.adaptation.schedule import KernelCosts, Schedule, SchedulePolicy, make_schedule, measure_decorrelation
from jaxgibbs.adaptation.step_size import compute_acceptance_rate
from jaxgibbs.families.forms import Likelihood, replace_fields
from jaxgibbs.graph.program import run_program
from jaxgibbs.kernels.alternation import (
    Alternation,
    AlternationHistory,
    AlternationState,
    KernelKind,
    Transition,
    make_gibbs_info,
    make_hmc_info,
)
from jaxgibbs.kernels.base import Values, compute_medians
from jaxgibbs.kernels.hmc import select_tree
from jaxgibbs.kernels.multilevel import tuning
from jaxgibbs.kernels.multilevel.design import HostDesign, expand_likelihood
from jaxgibbs.kernels.multilevel.gibbs import GibbsSweep
from jaxgibbs.kernels.multilevel.hmc import StandardizedPosition, step_hierarchy_hmc
from jaxgibbs.kernels.multilevel.initial_values import draw_hierarchy_values
from jaxgibbs.kernels.multilevel.local_scales import LocalScaleMoves
from jaxgibbs.kernels.multilevel.parameterization import Parameterization
from jaxgibbs.kernels.multilevel.preconditioner import NestedPreconditioner, build_preconditioner, find_conditional_mode
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.linalg.batching import mark_unbatched
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random.keys import fold_in

_POLICY = SchedulePolicy(warmup_hmc_counts=(1, 4), max_run_length=32, tolerance=0.12, gibbs_weight=1.0)
# HMC is worth compiling once the auxiliary variables overstate the likelihood's information by this factor, or once
# 1 - autocorrelation is this small over a round of this many sweeps.
_MAX_GIBBS_INFORMATION_RATIO = 2.0
_MIN_GIBBS_DECORRELATION = 0.12
_MIN_MEASURED_SWEEPS = 20
_INFORMATION_DRAW_COUNT = 8
_MAX_CONVERGED_SCALE_CHANGE = 1.2  # in the logarithm of any HMC scale
_MIN_CONVERGED_ACCEPTANCE_RATE = 0.5


class MultilevelState(NamedTuple):
    position: Position
    gradient: StandardizedPosition | None  # after the last HMC step, for the mass matrix


type _State = AlternationState[MultilevelState]
type _History = AlternationHistory[MultilevelState]


@pytree
class MultilevelBlock(Alternation[MultilevelState]):
    """Fixed coefficients, effects and the scales of those effects.

    Attributes:
        is_shrinkage: Whether the effects have local scales or are too many for a Cholesky factorization.
        is_augmented: Whether the likelihood has an augmentation. If not, HMC is the only kernel.
        local_scale_moves: Further proposals for effects that each have a local scale.
        hmc: The tuning of HMC, or None while the Gibbs sweep suffices.
        preconditioner: The coordinates of HMC, if it is the only kernel.
        effect_mode: The conditional mode around which the effects start, if HMC is the only kernel.
        funnel_sites: The sites of effects whose density grows without bound as their scale goes to 0.
    """

    is_shrinkage: bool = static()
    is_augmented: bool = static()
    has_censored_scales: bool = static()
    parameterization: Parameterization
    target: HierarchyDensity
    gibbs: GibbsSweep
    local_scale_moves: LocalScaleMoves | None
    hmc: tuning.HMCParameters | None = None
    preconditioner: NestedPreconditioner | None = None
    schedule: Schedule = make_schedule(1, 1)
    design: HostDesign = host_field(default=None)
    reference_values: dict[str, np.ndarray] = host_field(default=None)
    effect_mode: np.ndarray | None = host_field(default=None)
    funnel_sites: tuple[str, ...] = host_field(default=())
    reason: str = host_field(default="")
    cost_per_step: int | None = host_field(default=None)
    may_use_hmc: bool = host_field(default=True)

    failure_description = "draws that lost precision"

    @property
    def title(self) -> str:  # type: ignore[override]
        return "shrinkage block" if self.is_shrinkage else "multilevel block"

    @property
    def min_warmup_sweeps(self) -> int:  # type: ignore[override]
        return 160 if self.hmc else 80

    @property
    def sites(self) -> tuple[str, ...]:
        return self.parameterization.sites

    @property
    def has_gibbs(self) -> bool:
        return self.is_augmented

    @property
    def has_hmc(self) -> bool:
        return self.hmc is not None

    @property
    def other_moves(self) -> str:  # type: ignore[override]
        if self.has_hmc:
            return "alternated with a marginal move (HMC)" if self.has_gibbs else "HMC"
        may_add_hmc = self.may_use_hmc and not self.design.likelihood_term.is_gaussian
        return "a marginal move (HMC) if this mixes slowly" if may_add_hmc else ""

    @property
    def scale_update_cost(self) -> float:
        """The cost of the Gibbs sweep's updates of the global scales, which `cost_per_step` leaves out."""
        stages = self.gibbs.stages
        indices = [*stages.noise, *chain(*stages.groupings), *stages.dense, *stages.dense]
        return estimate_scale_costs(len(indices), len(set(indices))) if self.is_augmented else 0.0

    @property
    def gibbs_label(self) -> str:
        return "exact draw" if self.design.likelihood_term.is_gaussian else "augmented"

    def init_inner(self, key: Array, values: Values) -> MultilevelState:
        gradient = jax.tree.map(jnp.zeros_like, self.hmc.scales) if self.hmc else None
        return MultilevelState(self.parameterization.compute_position(self.target, values), gradient)

    def reinitialize_inner(self, key: Array, values: Values, inner: MultilevelState) -> MultilevelState:
        """A censored value does not determine a scale's position, so each unchanged scale keeps its position."""
        position, gradient = self.init_inner(key, values)
        if self.has_censored_scales:
            prior = self.target.prior
            old_scales = inner.position.scales
            round_trip = prior.scales.inverse_program(prior.evaluate_scales(old_scales, values)[0])
            scales = {
                name: jnp.where(round_trip[name] == x, old_scales[name], x) for name, x in position.scales.items()
            }
            position = position._replace(scales=scales)
        return MultilevelState(position, gradient)

    def step(self, key: Array, values: Values, state: _State) -> tuple[Values, _State]:
        _, next_state = self.alternate_kernels(
            state, lambda: self._step_gibbs(key, values, state.inner), lambda: self._step_hmc(key, values, state)
        )
        return self.parameterization.compute_values(self.target, values, next_state.inner.position), next_state

    def _step_gibbs(self, key: Array, values: Values, inner: MultilevelState) -> Transition[MultilevelState]:
        draw, is_accurate = self.gibbs(key, self.target, self.local_scale_moves, values, inner.position)
        is_finite = jnp.isfinite(draw.fixed).all() & jnp.isfinite(draw.effects).all()
        position = select_tree(is_finite, draw, inner.position)
        return Transition(inner._replace(position=position), make_gibbs_info(~(is_accurate & is_finite)))

    def _step_hmc(self, key: Array, values: Values, state: _State) -> Transition[MultilevelState]:
        assert self.hmc
        iteration = mark_unbatched(state.iteration)
        result = step_hierarchy_hmc(
            key, self.hmc, self.target, self.preconditioner, values, state.inner.position, iteration
        )
        position = result.position
        moves = self.local_scale_moves
        if moves and self.target.prior.noise_distributions[moves.site_index] is None:
            position = moves.propose_jumps(fold_in(key, 1), self.target, values, position)
        return Transition(MultilevelState(position, result.gradient), make_hmc_info(result.acceptance_probability))

    def get_history(self, state: _State) -> _History:
        return AlternationHistory(state.inner, state.info)

    def restrict_kernels(self, moves: str) -> Self:
        return replace(self, hmc=None, may_use_hmc=False) if moves == "gibbs" and self.is_augmented else self

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        center, basis = self.design.transform
        fixed = 2 * rng.normal(size=(chain_count, len(center)))
        if self.is_augmented and not self.is_shrinkage:
            return self.parameterization.fixed_layout.unflatten_vector(center + fixed @ basis.T)
        values = draw_hierarchy_values(
            self.parameterization,
            self.target,
            self.reference_values,
            self.effect_mode,
            rng.integers(2**32, size=(chain_count, 2), dtype=np.uint32),
            fixed,
            local_scale_names=frozenset(density.unconstrained_name for density in self.gibbs.local_scales),
        )
        return {site: np.asarray(values[site]) for site in self.sites}

    def _bind_likelihood(self, values: Mapping[str, np.ndarray]) -> Likelihood:
        """Return the likelihood on the host, with the fields that read other sites at `values`."""
        arrays = self.target.arrays
        if (latent_fields := arrays.latent_fields) is None:
            return arrays.likelihood
        fields = jax.device_get(run_program(latent_fields.program, values))
        is_used = latent_fields.row_weights > 0
        rows = {name: np.ravel(x)[latent_fields.row_indices] * is_used for name, x in fields.items()}
        return replace_fields(arrays.likelihood, rows)

    def initialize_tuning(self) -> Self:
        """Tune at the reference values. HMC alone starts near the effects' mode, since the tails may be too steep."""
        dtype = jnp.result_type(float)
        values = self.reference_values
        block = self
        effects = np.zeros(self.design.effect_layout.size, dtype)
        if not (self.is_augmented or self.is_shrinkage):
            sds = tuning.compute_effect_sds(self.target.prior, values)
            effects = find_conditional_mode(self.target, self._bind_likelihood(values), sds).astype(dtype)
            block = replace(self, effect_mode=effects)
        return block._refit_information(np.zeros((1, self.design.fixed_layout.size), dtype), effects[None], values)

    def _refit_information(
        self, fixed: np.ndarray, effects: np.ndarray, values: Mapping[str, np.ndarray], *, is_slow: bool = False
    ) -> Self:
        """Average the likelihood's information over draws of shape [draw, ...], and add HMC if it is needed."""
        arrays = self.target.arrays
        dense = np.c_[fixed, effects[:, : arrays.basis.shape[1] - arrays.fixed_count]]
        expansion = expand_likelihood(arrays, self._bind_likelihood(values), dense.T, effects.T)
        # Correlated columns can replace each other, so less is known of each than its own curvature says.
        target = replace(self.target, information=(expansion.information / 2).astype(effects.dtype))
        block = replace(self, target=target)
        is_slow |= expansion.information_ratio > _MAX_GIBBS_INFORMATION_RATIO
        if (is_slow or self.is_shrinkage or not self.is_augmented) and self.may_use_hmc and not self.hmc:
            block = replace(block, hmc=tuning.make_initial_hmc(self.design, target, self.gibbs))
        if self.is_augmented:
            return block
        sds = tuning.compute_effect_sds(target.prior, values)
        preconditioner = build_preconditioner(target, expansion, sds, self.design.block_sizes, self.preconditioner)
        return replace(block, preconditioner=preconditioner)

    def adapt(self, history: _History, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        medians = compute_medians(draws)
        is_gibbs = history.info.get_sweep_mask(KernelKind.GIBBS)
        gibbs, is_converged = tuning.adapt_gibbs_sweep(self.gibbs, self.target, history.inner.position, is_gibbs)
        block = replace(self, gibbs=gibbs)
        if self.hmc:
            hmc, is_hmc_converged = self._adapt_hmc(self.hmc, history)
            is_converged = is_hmc_converged and (is_converged or not self.is_augmented)
            block = replace(block, hmc=hmc)
        if self.local_scale_moves:
            moves = tuning.fit_compensation_steps(self.local_scale_moves, self.target, self.gibbs, medians)
            block = replace(block, local_scale_moves=moves)
        fixed, effects, _ = jax.tree.map(lambda x: x[:_INFORMATION_DRAW_COUNT, -1], history.inner.position)
        block = block._refit_information(fixed, effects, medians, is_slow=self._is_gibbs_slow(history, is_gibbs))
        if self.target.arrays.latent_fields:
            design = self.design.refit_transform(medians)
            block = replace(block, design=design, target=replace(block.target, arrays=design.build_device_design()))
        if block.hmc:
            block = replace(block, schedule=_POLICY.make_warmup_schedule(block._estimate_costs(block.hmc)))
        return block, is_converged and self.has_hmc == block.has_hmc

    def _adapt_hmc(self, previous: tuning.HMCParameters, history: _History) -> tuple[tuning.HMCParameters, bool]:
        assert history.inner.gradient
        is_hmc = history.info.get_sweep_mask(KernelKind.HMC)
        acceptance_rate = compute_acceptance_rate(history.info.acceptance_probability, is_hmc)
        if acceptance_rate is None:
            return previous, False
        hmc = tuning.adapt_hmc_scales(previous, history.inner.gradient, is_hmc).adapt_step_size(acceptance_rate)
        if not self.is_augmented:
            hmc = tuning.floor_hmc_scales(hmc, self.target.effects.size)
        is_accepting = acceptance_rate > _MIN_CONVERGED_ACCEPTANCE_RATE
        change = tuning.measure_scale_change(previous, hmc) if is_accepting else np.inf
        is_converged = change < _MAX_CONVERGED_SCALE_CHANGE
        if is_converged and not (self.is_augmented and self.is_shrinkage):
            positions = tuning.flatten_history(history.inner.position, self.target)
            hmc = tuning.adapt_trajectory_length(hmc, positions, has_gibbs=self.is_augmented)
        return hmc, is_converged

    def _is_gibbs_slow(self, history: _History, is_gibbs: np.ndarray) -> bool:
        if self.hmc or self.design.likelihood_term.is_gaussian or len(is_gibbs) < _MIN_MEASURED_SWEEPS:
            return False
        decorrelation = measure_decorrelation(tuning.flatten_history(history.inner.position, self.target), is_gibbs)
        return bool(decorrelation.min(initial=1) < _MIN_GIBBS_DECORRELATION)

    def freeze(self, history: _History | None) -> Self:
        if history is None or not self.hmc:
            return self
        is_hmc = history.info.get_sweep_mask(KernelKind.HMC)
        hmc = self.hmc.adapt_step_size(compute_acceptance_rate(history.info.acceptance_probability, is_hmc))
        positions = tuning.flatten_history(history.inner.position, self.target)
        if not self.is_augmented:
            return replace(self, hmc=tuning.adapt_trajectory_length(hmc, positions, has_gibbs=False))
        schedule = _POLICY.select_schedule(self._estimate_costs(hmc), positions, ~is_hmc, is_hmc)
        return replace(self, hmc=hmc, schedule=schedule)

    def _estimate_costs(self, hmc: tuning.HMCParameters) -> KernelCosts:
        arrays = self.target.arrays
        column_count, row_count = arrays.matrix.dense.shape
        costs = estimate_multilevel_costs(
            row_count,
            column_count,
            slot_count=len(arrays.matrix.sparse_indices),
            effect_count=self.target.effects.size,
            solver_cost=estimate_solver_costs(row_count, column_count)[arrays.solver] * max(1, len(arrays.groupings)),
            swap_counts=self.local_scale_moves.proposal_counts if self.local_scale_moves else None,
        )
        return costs.estimate_kernel_costs(int(hmc.step_count) * (1 + float(hmc.min_length_fraction)) / 2)
