"""The HMC kernel of a joint block: split HMC around a Gaussian that warm-up fits to draws and gradients."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.cost import JOINT_OVERHEAD, BlockCosts
from jaxgibbs.adaptation.gaussian_fit import GaussianFit, fit_gaussian
from jaxgibbs.adaptation.schedule import KernelCosts, Schedule, SchedulePolicy, make_schedule, measure_efficiency
from jaxgibbs.adaptation.step_size import (
    compute_acceptance_rate,
    is_step_count_stable,
    select_later_sweeps,
    select_step_count,
)
from jaxgibbs.kernels.alternation import KernelInfo, KernelKind, Transition, make_hmc_info
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.hmc import IntegratorState
from jaxgibbs.kernels.joint import roots
from jaxgibbs.kernels.joint.density import MarginalDensity
from jaxgibbs.kernels.split_hmc import STEP_COUNT_LIMITS, make_unevaluated_state, step_split_hmc
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random import normal, uniform

INITIAL_SCHEDULE = make_schedule(1, 1)

_FIRST_FITTED_STEP_COUNT = 3
_MAX_LENGTH_MULTIPLIER = 8
# The periods of the independence proposals, in sweeps.
_WARMUP_INDEPENDENCE_PERIOD = 12
_FINAL_INDEPENDENCE_PERIOD = 120
# The fit has converged if no direction changes its scale by a larger log ratio, or after a round of this many sweeps.
_MAX_CONVERGED_LOG_CHANGE = 0.8
_MAX_ADAPTATION_SWEEPS = 160
_MIN_RETAINED_SCALE = 0.2  # A fit that shrinks further was so wide that its step count says nothing.
# Trajectories are lengthened if, over this many sweeps, they are accepted this often and still mix this slowly.
_MIN_LENGTHENING_SWEEPS = 80
_MIN_LENGTHENING_ACCEPTANCE_RATE = 0.55
_MAX_LENGTHENING_EFFICIENCY = 0.1
# HMC is dropped if more than this fraction of the chains accepts less often than this, as in another labeling.
_MAX_STUCK_FRACTION = 0.1
_STUCK_ACCEPTANCE_RATE = 0.02


@pytree
class JointHMC:
    """The chain runs on v, where the unconstrained position is center + root @ v."""

    density: MarginalDensity
    center: np.ndarray
    root: roots.Root
    inverse_root: roots.Root
    step_count: np.ndarray
    max_length_multiplier: np.ndarray
    independence_period: np.ndarray
    costs: BlockCosts = host_field()
    policy: SchedulePolicy = host_field()

    @classmethod
    def from_density(
        cls, density: MarginalDensity, dense_indices: np.ndarray | None, costs: BlockCosts, policy: SchedulePolicy
    ) -> Self:
        """Return an untuned kernel. With `dense_indices`, its root is an arrowhead matrix."""
        dimension = density.bijection.layout.size
        root = roots.make_identity(dimension, dense_indices)
        return cls(
            density,
            np.zeros(dimension, jnp.result_type(float)),
            root,
            root,
            step_count=np.array(1, np.int32),
            max_length_multiplier=np.array(1, np.int32),
            independence_period=np.array(_WARMUP_INDEPENDENCE_PERIOD, np.int32),
            costs=costs,
            policy=policy,
        )

    def unwhiten_position[Vectors: (Array, np.ndarray)](self, position: Vectors) -> Vectors:
        return roots.multiply_vectors(self.root, position) + self.center

    def init(self, values: Values) -> IntegratorState[Array]:
        offset = self.density.bijection.unconstrain_values(values) - self.center
        return make_unevaluated_state(roots.multiply_vectors(self.inverse_root, offset))

    def step(
        self, key: Array, values: Values, state: IntegratorState[Array], iteration: Array, is_evaluated: Array
    ) -> Transition[IntegratorState[Array]]:
        """Move the continuous sites, and then redraw the sites that are integrated out."""
        compute_log_density = self.density.build_log_density(jnp.asarray(self.center), values)

        def compute_remainder(position: Array) -> tuple[Array, Array]:
            value, gradient = jax.value_and_grad(lambda v: compute_log_density(self.unwhiten_position(v)) + v @ v / 2)(
                position
            )
            # A trajectory neither enters nor leaves a point whose density is NaN.
            return jnp.where(jnp.isfinite(value), value, jnp.nan), gradient

        is_independent = iteration % self.independence_period == 1
        # Strides of 7 through 11 phases vary the length, and share no factor with the independence period.
        phase = iteration % 11 * 7 % 11
        result = step_split_hmc(
            compute_remainder,
            state,
            normal(key, state.position.shape),
            uniform(key, (2,), stream=1),
            step_count=self.step_count,
            is_evaluated=is_evaluated,
            is_independent=is_independent,
            length_multiplier=1 + phase * self.max_length_multiplier // 11,
        )
        proposal, _ = self.density.bijection.constrain_vector(self.unwhiten_position(result.state.position), values)
        values = values | {site: jnp.where(result.is_accepted, x, values[site]) for site, x in proposal.items()}
        info = make_hmc_info(result.acceptance_probability, is_independent)
        return Transition(result.state, info, self.density.redraw_summed(key, values))

    def adapt(self, history: IntegratorState[Array], info: KernelInfo) -> tuple[Self, Schedule, bool]:
        """Return the retuned kernel, the next round's schedule, and whether the previous tuning had converged."""
        is_long_round = info.kind.shape[1] >= _MAX_ADAPTATION_SWEEPS
        fit = self._fit_gaussian(history, info)
        if fit is None:
            return replace(self, step_count=np.array(1, np.int32)), INITIAL_SCHEDULE, is_long_round
        is_fitted = is_long_round or np.abs(np.log(fit.singular_values)).max() < _MAX_CONVERGED_LOG_CHANGE
        step_count = max(int(self.step_count), _FIRST_FITTED_STEP_COUNT)
        multiplier = int(self.max_length_multiplier)
        if is_fitted:
            step_count = self._select_step_count(info, fit.chain_indices)
            multiplier = self._select_length_multiplier(history, info, fit.chain_indices)
        elif fit.singular_values.min() < _MIN_RETAINED_SCALE:
            step_count = _FIRST_FITTED_STEP_COUNT
        root, inverse_root = roots.compose_roots(self.root, fit.root, self.center.dtype)
        kernel = replace(
            self,
            center=self.unwhiten_position(fit.mean).astype(self.center.dtype),
            root=root,
            inverse_root=inverse_root,
            step_count=np.array(step_count, np.int32),
            max_length_multiplier=np.array(multiplier, np.int32),
        )
        is_stable = is_step_count_stable(int(self.step_count), step_count) and multiplier == self.max_length_multiplier
        return kernel, self.policy.make_warmup_schedule(kernel._estimate_costs()), bool(is_fitted and is_stable)

    def freeze(self, history: IntegratorState[Array], info: KernelInfo) -> tuple[Self, Schedule]:
        """Return the final kernel and the final schedule."""
        is_hmc = info.get_sweep_mask(KernelKind.HMC)
        step_count = self._select_step_count(info, slice(None))
        kernel = replace(
            self,
            step_count=np.array(step_count, np.int32),
            independence_period=np.array(_FINAL_INDEPENDENCE_PERIOD, np.int32),
        )
        acceptance_probabilities = np.asarray(info.acceptance_probability)[:, is_hmc]
        if not is_hmc.any() or np.mean(acceptance_probabilities.mean(1) < _STUCK_ACCEPTANCE_RATE) > _MAX_STUCK_FRACTION:
            return kernel, make_schedule(1, 0)
        return kernel, self.policy.select_schedule(
            kernel._estimate_costs(),
            self.unwhiten_position(np.asarray(history.position)),
            info.get_sweep_mask(KernelKind.GIBBS),
            is_hmc,
            step_count / int(self.step_count),
        )

    def _estimate_costs(self) -> KernelCosts:
        return self.costs.estimate_kernel_costs(int(self.step_count) * (1 + int(self.max_length_multiplier)) / 2)

    def _fit_gaussian(self, history: IntegratorState[Array], info: KernelInfo) -> GaussianFit | None:
        sweeps = select_later_sweeps(~info.get_sweep_mask(KernelKind.GIBBS))
        positions, remainders, gradients = (np.asarray(x)[:, sweeps].astype(float) for x in history)
        log_densities = remainders - np.sum(positions**2, axis=-1) / 2
        return fit_gaussian(positions, gradients - positions, log_densities, is_diagonal=roots.is_diagonal(self.root))

    def _select_step_count(self, info: KernelInfo, chain_indices: np.ndarray | slice) -> int:
        probabilities = np.asarray(info.acceptance_probability)[chain_indices]
        acceptance_rate = compute_acceptance_rate(probabilities, info.get_sweep_mask(KernelKind.HMC))
        return select_step_count(int(self.step_count), acceptance_rate, JOINT_OVERHEAD, STEP_COUNT_LIMITS)

    def _select_length_multiplier(
        self, history: IntegratorState[Array], info: KernelInfo, chain_indices: np.ndarray
    ) -> int:
        """Double the length if accepted trajectories still leave some coordinate about where it was."""
        multiplier = int(self.max_length_multiplier)
        is_hmc = info.get_sweep_mask(KernelKind.HMC)
        acceptance_rate = compute_acceptance_rate(np.asarray(info.acceptance_probability)[chain_indices], is_hmc)
        if len(is_hmc) < _MIN_LENGTHENING_SWEEPS or (acceptance_rate or 0) < _MIN_LENGTHENING_ACCEPTANCE_RATE:
            return multiplier
        positions = self.unwhiten_position(np.asarray(history.position)[chain_indices])
        is_slow = measure_efficiency(positions, is_hmc).min(initial=1) < _MAX_LENGTHENING_EFFICIENCY
        return min(2 * multiplier, _MAX_LENGTH_MULTIPLIER) if is_slow else multiplier
