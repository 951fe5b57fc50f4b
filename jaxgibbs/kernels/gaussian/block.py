"""The Gaussian block: a Gibbs draw given auxiliary variables, alternated with split HMC on the marginal density."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.cost import get_split_overhead
from jaxgibbs.adaptation.schedule import Schedule, SchedulePolicy, make_schedule
from jaxgibbs.adaptation.step_size import compute_acceptance_rate, is_step_count_stable, select_step_count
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
from jaxgibbs.kernels.gaussian.group_moves import GroupMove, ScaleMove, ShiftMove, select_group_move
from jaxgibbs.kernels.gaussian.target import GaussianTarget, WhitenedTarget
from jaxgibbs.kernels.gaussian.tiles import TiledTerm
from jaxgibbs.kernels.hmc import IntegratorState
from jaxgibbs.kernels.split_hmc import STEP_COUNT_LIMITS, Remainder, make_unevaluated_state, step_split_hmc
from jaxgibbs.linalg.dense import CanonicalGaussian, compute_covariance_factor
from jaxgibbs.linalg.gaussian import draw_gaussian
from jaxgibbs.linalg.solvers import solve_direct
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_normal_quantile
from jaxgibbs.random.keys import fold_in

_POLICY = SchedulePolicy()
_INITIAL_STEP_COUNT = 2
# A rare HMC trajectory reaches the far tails, where the subsampled move rejects.
_SUBSAMPLING_SCHEDULE = make_schedule(511, 1)
_MIN_SUBSAMPLING_ACCEPTANCE_RATE = 0.4

type _State = AlternationState[IntegratorState[Array]]
type _History = AlternationHistory[Array | None]  # the position, if there is a schedule to select


@pytree
class GaussianBlock(Alternation[IntegratorState[Array]]):
    """Sites that every factor reads through an affine predictor. The chain runs in whitened coordinates.

    If a likelihood has no augmentation or a slow one, independence proposals take the Gibbs steps of the schedule. On
    tall data they read only a subsample of the rows. With `moves="gibbs"`, a group move may precede each Gibbs draw.
    """

    whitened: WhitenedTarget
    schedule: Schedule
    step_count: np.ndarray
    target: GaussianTarget = host_field()
    reason: str = host_field("")
    cost_per_step: int | None = host_field()
    gibbs_target: GaussianTarget | None = host_field(default=None)  # for moves="gibbs", if `target` omits augmentation
    group_move: GroupMove | None = None  # only with moves="gibbs"

    title = "Gaussian block"
    failure_description = "failed factorisations"

    @classmethod
    def from_target(cls, target: GaussianTarget) -> Self:
        if target.may_omit_gibbs:
            block = cls.from_target(replace(target, augmented_terms=None))
            if block.whitened.subsampling or target.has_large_gram:
                return replace(block, gibbs_target=target)
        whitened = target.build_whitened_target()
        schedule = _POLICY.make_warmup_schedule(target.estimate_costs().estimate_kernel_costs(_INITIAL_STEP_COUNT))
        row_count = sum(len(term.design) for term in target.terms)
        step_count = np.array(_INITIAL_STEP_COUNT, np.int32)
        schedule = _SUBSAMPLING_SCHEDULE if whitened.subsampling else schedule
        return cls(whitened, schedule, step_count, target, target.reason, row_count)

    @property
    def sites(self) -> tuple[str, ...]:
        return self.whitened.layout.names

    @property
    def has_gibbs(self) -> bool:
        return self.whitened.gibbs_terms is not None or self.whitened.subsampling is not None

    @property
    def has_hmc(self) -> bool:
        return self.whitened.hmc_terms is not None

    @property
    def other_moves(self) -> str:  # type: ignore[override]
        group_move = select_group_move(self.gibbs_target or self.target)
        suffix = f'; moves="gibbs" adds {group_move.description}' if group_move else ""
        if self.whitened.gibbs_terms is None:
            moves = f"HMC and {'subsampled ' if self.whitened.subsampling else ''}independence proposals"
            return (
                f'at this size only with moves="gibbs", and otherwise {moves}{suffix}' if self.gibbs_target else moves
            )
        return f"alternated with a marginal move (HMC){suffix}" if self.has_hmc else ""

    @property
    def gibbs_label(self) -> str:
        if self.whitened.subsampling:
            return "subsampled"
        return "augmented" if self.whitened.gibbs_terms else "exact draw"

    def init_inner(self, key: Array, values: Values) -> IntegratorState[Array]:
        return make_unevaluated_state(self.whitened.whiten_values(values))

    def step(self, key: Array, values: Values, state: _State) -> tuple[Values, _State]:
        target = self.whitened
        dimension = target.layout.size
        others = values | target.layout.unflatten_vector(jnp.zeros(dimension))
        # Both kernels use these variates, so that the program holds one copy of the generator.
        uniforms = uniform(key, (dimension + 2,), stream=8)
        noise = compute_normal_quantile(uniforms[:dimension])
        gaussians = [
            term.bind_values(others).augment(fold_in(key, index), state.inner.position)
            for index, term in enumerate(target.conditioned_terms)
        ]
        _, next_state = self.alternate_kernels(
            state,
            lambda: self._step_gibbs(key, state.inner.position, others, gaussians, noise, uniforms),
            lambda: self._step_hmc(state, others, gaussians, noise, uniforms[dimension:]),
        )
        return values | target.unwhiten_position(next_state.inner.position), next_state

    def _step_gibbs(
        self,
        key: Array,
        position: Array,
        others: Values,
        gaussians: list[CanonicalGaussian],
        noise: Array,
        uniforms: Array,
    ) -> Transition[IntegratorState[Array]]:
        target = self.whitened
        if target.subsampling:
            return self._step_subsampled(key, position, others, noise)
        terms = [term.bind_values(others) for term in target.gibbs_terms or ()]
        keys = [fold_in(key, len(gaussians) + index) for index in range(len(terms))]
        move = self.group_move
        if isinstance(move, ShiftMove):
            position = move.step(terms, target.gibbs_constant, position, uniforms[-2:])
        augmented = [
            term.augment(keys[index], position, linear_term_only=term.tiles.likelihood.has_constant_precision)
            for index, term in enumerate(terms)
            if not (isinstance(move, ScaleMove) and index == move.term_index)
        ]
        if isinstance(move, ScaleMove):
            index = move.term_index
            position, scaled = move.augment_and_step(keys[index], terms[index], augmented, position, uniforms[-2:])
            augmented.append(scaled)
        conditional = reduce(CanonicalGaussian.add_terms, augmented + gaussians, target.gibbs_constant)
        draw = draw_gaussian(conditional, solve_direct, noise, position, target.overrelaxation).position
        is_finite = jnp.isfinite(draw).all()
        return Transition(make_unevaluated_state(jnp.where(is_finite, draw, position)), make_gibbs_info(~is_finite))

    def _step_subsampled(
        self, key: Array, position: Array, others: Values, noise: Array
    ) -> Transition[IntegratorState[Array]]:
        assert self.whitened.subsampling and self.whitened.hmc_terms
        *short_terms, tall_term = self.whitened.hmc_terms
        compute_remainder = self._build_remainder(short_terms, others)
        position, is_accepted = self.whitened.subsampling.step(
            key, tall_term.tiles, lambda u: compute_remainder(u)[0], position, noise
        )
        info = make_gibbs_info()._replace(acceptance_probability=is_accepted.astype(position.dtype))
        return Transition(make_unevaluated_state(position), info)

    def _step_hmc(
        self, state: _State, others: Values, gaussians: list[CanonicalGaussian], noise: Array, uniforms: Array
    ) -> Transition[IntegratorState[Array]]:
        compute_remainder = self._build_remainder(self.whitened.hmc_terms or (), others)
        is_independent = self.is_gibbs_scheduled(state) & (not self.has_gibbs)
        run_trajectory = partial(
            step_split_hmc, noise=noise, uniforms=uniforms, step_count=self.step_count, is_independent=is_independent
        )
        if self.whitened.hmc_reference is None:
            result = run_trajectory(compute_remainder, state.inner, is_evaluated=state.was_hmc)
            return Transition(result.state, make_hmc_info(result.acceptance_probability, is_independent))

        # The reference Gaussian differs in each step, so the trajectory runs in its standardized coordinates.
        reference = reduce(CanonicalGaussian.add_terms, gaussians, self.whitened.hmc_reference)
        root = compute_covariance_factor(reference.precision)
        mean = root @ (reference.linear_term @ root)

        def compute_standardized_remainder(standardized: Array) -> tuple[Array, Array]:
            value, gradient = compute_remainder(mean + root @ standardized)
            return value, gradient @ root

        position = state.inner.position
        start = make_unevaluated_state(reference.precision @ (position - mean) @ root)
        result = run_trajectory(compute_standardized_remainder, start, is_evaluated=False)
        position = jnp.where(result.is_accepted, mean + root @ result.state.position, position)
        info = make_hmc_info(result.acceptance_probability, is_independent)
        return Transition(make_unevaluated_state(position), info)

    def _build_remainder(self, hmc_terms: Sequence[TiledTerm], others: Values) -> Remainder:
        linear_term, precision = self.whitened.hmc_correction
        terms = [term.bind_values(others) for term in hmc_terms]

        def compute_remainder(position: Array) -> tuple[Array, Array]:
            gradient = linear_term - position @ precision
            value = (linear_term + gradient) @ position / 2
            for term in terms:
                term_value, term_gradient = term.compute_log_density_and_gradient(position)
                value += term_value
                gradient += term_gradient
            return value, gradient

        return compute_remainder

    def get_history(self, state: _State) -> _History:
        return AlternationHistory(state.inner.position if self.has_hmc else None, state.info)

    def restrict_kernels(self, moves: str) -> Self:
        if moves == "gibbs" and self.gibbs_target:
            block = self.from_target(replace(self.gibbs_target, has_hmc=False))
            return replace(block, reason=self.reason, group_move=select_group_move(block.target))
        if moves != "gibbs" or self.whitened.gibbs_terms is None or not self.has_hmc:
            return self
        # Only HMC reads the anchors. `adapt` would drop them, and the new structure would compile the sweep again.
        terms = tuple(replace(term, tiles=term.tiles._replace(anchors=())) for term in self.whitened.gibbs_terms or ())
        whitened = replace(self.whitened, gibbs_terms=terms, hmc_terms=None)
        target = replace(self.target, has_hmc=False)
        return replace(self, whitened=whitened, target=target, group_move=select_group_move(target))

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        center, basis = self.target.whitening
        # Subsampling applies only if the approximation is close, and it is slow to leave a far tail.
        overdispersion = 1 if self.whitened.subsampling else 1 + min(1, 4 / len(center) ** 0.5)
        noise = rng.normal(size=(chain_count, len(center)))
        return self.whitened.layout.unflatten_vector(center + overdispersion * noise @ basis.T)

    def _replace_target(self, target: GaussianTarget) -> Self:
        group_move = self.group_move and select_group_move(target)  # Its arrays are in whitened coordinates.
        return replace(self, whitened=target.build_whitened_target(), target=target, group_move=group_move)

    def recenter_tuning(self, values: Mapping[str, np.ndarray]) -> Self:
        center = np.concatenate([np.ravel(values[site]) for site in self.sites], dtype=float)
        target = replace(self.target, whitening=self.target.whitening._replace(center=center))
        return self._replace_target(target.refit_whitening(values))

    def _select_step_count(self, history: _History) -> int:
        rate = compute_acceptance_rate(history.info.acceptance_probability, history.info.get_sweep_mask(KernelKind.HMC))
        return select_step_count(int(self.step_count), rate, get_split_overhead(), STEP_COUNT_LIMITS)

    def _does_subsampling_suffice(self, history: _History) -> bool:
        """Return whether the subsampled move had the sweeps to itself, and every chain accepted it often."""
        if not self.whitened.subsampling or self.schedule.period != _SUBSAMPLING_SCHEDULE.period:
            return False
        rates = np.mean(history.info.acceptance_probability, axis=1)
        return bool(rates.min() > 0 and rates.mean() > _MIN_SUBSAMPLING_ACCEPTANCE_RATE)

    def adapt(self, history: _History, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        if self._does_subsampling_suffice(history):
            return self, True
        step_count = self._select_step_count(history)
        schedule = _POLICY.make_warmup_schedule(self.target.estimate_costs().estimate_kernel_costs(step_count))
        block = replace(self, schedule=schedule, step_count=np.array(step_count, np.int32))
        if not self.target.is_isolated:
            block = block._replace_target(self.target.refit_whitening(compute_medians(draws)))
        return block, is_step_count_stable(int(self.step_count), step_count)

    def freeze(self, history: _History | None) -> Self:
        if history is None or not self.has_hmc or self._does_subsampling_suffice(history):
            return self
        step_count = self._select_step_count(history)
        costs = self.target.estimate_costs().estimate_kernel_costs(step_count)
        positions = np.asarray(history.inner) @ self.target.whitening.basis.T
        is_hmc = history.info.get_sweep_mask(KernelKind.HMC)
        schedule = _POLICY.select_schedule(costs, positions, ~is_hmc, is_hmc, step_count / int(self.step_count))
        return replace(self, schedule=schedule, step_count=np.array(step_count, np.int32))
