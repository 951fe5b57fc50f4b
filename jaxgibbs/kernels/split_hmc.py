"""Split HMC (Shahbaba, Lan, Johnson and Neal 2014), for a density that is close to a standard normal.

The log-density is -|v|^2 / 2 plus a remainder r(v). The Gaussian part of Hamilton's equations is a rotation of the
position and the momentum, which is exact. The gradient of r updates the momentum between rotations, with the weight
tan(angle / 2), for which a linear r has no energy error.

A chain far in a tail, where r is steep, would reject every trajectory. An independence proposal from a Student-t
distribution lets it return. That proposal is a special case of the same integrator, so it compiles no second density.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.adaptation.step_size import StepCountLimits
from jaxgibbs.kernels.hmc import HMCResult, IntegratorState, step_hmc

STEP_COUNT_LIMITS = StepCountLimits()
# Near pi / 2, the proposal is independent of the start. The jitter keeps chains out of regions of high curvature.
_MIN_INTEGRATION_TIME = 1.35
_MAX_INTEGRATION_TIME = 2.05

type Remainder = Callable[[Array], tuple[Array, Array]]  # the value and the gradient of r


@dataclass(frozen=True)
class _SplitSystem:
    compute_remainder: Remainder
    angle: Array
    is_independent: Array  # If so, a step swaps the position and a momentum that has 2 degrees of freedom.

    def evaluate_position(self, position: Array) -> IntegratorState[Array]:
        return IntegratorState(position, *self.compute_remainder(position))

    def update_momentum(self, momentum: Array, gradient: Array, is_active: Array) -> Array:
        weight = jnp.sin(self.angle) / (1 + jnp.cos(self.angle))
        return momentum + jnp.where(is_active & ~self.is_independent, weight * gradient, 0)

    def update_position(self, position: Array, momentum: Array, is_active: Array) -> tuple[Array, Array]:
        cosine = jnp.where(is_active, jnp.where(self.is_independent, 0, jnp.cos(self.angle)), 1)
        sine = jnp.where(is_active, jnp.where(self.is_independent, 1, jnp.sin(self.angle)), 0)
        return cosine * position + sine * momentum, cosine * momentum - sine * position

    def compute_log_acceptance_ratio(
        self, start: IntegratorState[Array], start_momentum: Array, end: IntegratorState[Array], end_momentum: Array
    ) -> Array:
        return self._compute_energy(start, start_momentum) - self._compute_energy(end, end_momentum)

    def _compute_energy(self, state: IntegratorState[Array], momentum: Array) -> Array:
        assert state.log_density is not None
        half_square = jnp.sum(momentum**2) / 2
        kinetic = jnp.where(self.is_independent, (1 + len(momentum) / 2) * jnp.log1p(half_square), half_square)
        return jnp.sum(state.position**2) / 2 - state.log_density + kinetic


def step_split_hmc(
    compute_remainder: Remainder,
    start: IntegratorState[Array],
    noise: Array,
    uniforms: Array,
    *,
    step_count: ArrayLike,
    is_evaluated: ArrayLike,
    is_independent: ArrayLike,
    length_multiplier: ArrayLike = 1,
) -> HMCResult[Array]:
    """Run one trajectory of about a quarter of a period, or one independence proposal.

    Args:
        compute_remainder: Returns the value and the gradient of r.
        start: The current position, with r and its gradient there if `is_evaluated`.
        noise: Standard normal variates in the shape of the position.
        uniforms: Two uniform variates.
        step_count: Integration steps in a quarter of a period.
        is_evaluated: See `step_hmc`.
        is_independent: Whether to make an independence proposal instead of a trajectory.
        length_multiplier: Integer factor on the length of the trajectory.
    """
    integration_time = _MIN_INTEGRATION_TIME + (_MAX_INTEGRATION_TIME - _MIN_INTEGRATION_TIME) * uniforms[0]
    system = _SplitSystem(compute_remainder, integration_time / step_count, jnp.asarray(is_independent))
    momentum = noise * jnp.where(is_independent, lax.rsqrt(-jnp.log(uniforms[0])), 1)
    total_step_count = jnp.where(is_independent, 1, jnp.multiply(step_count, length_multiplier))
    return step_hmc(system, start, momentum, uniforms[1], step_count=total_step_count, is_evaluated=is_evaluated)


def make_unevaluated_state(position: Array) -> IntegratorState[Array]:
    return IntegratorState(position, jnp.zeros((), position.dtype), jnp.zeros_like(position))
