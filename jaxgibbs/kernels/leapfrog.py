"""HMC with the leapfrog integrator and a diagonal mass matrix, on a position that is any pytree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.adaptation.cost import LEAPFROG_OVERHEAD
from jaxgibbs.adaptation.step_size import StepCountLimits, select_step_count
from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.kernels.hmc import HMCResult, IntegratorState, step_hmc
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_normal_quantile

_INITIAL_STEP_SIZE = 0.12
_MAX_STEP_SIZE = 1.0
_MAX_STEP_COUNT = 96  # A trajectory that needs more steps is truncated.
_STEP_SIZE_JITTER = 0.35
# This fraction of the trajectories takes smaller steps, so that a chain can leave a region of high curvature.
_SMALL_STEP_PROBABILITY = 0.08
_SMALL_STEP_FACTOR = 1 / 3
_PHASE_COUNT = 13
_PHASE_STRIDE = 8
_LIMITS = StepCountLimits(max_count=2**18, max_decrease=1.7, max_increase=3.0)
# A step size far below the initial one was needed by chains that were far in a tail, so it may recover faster.
_RECOVERY_LIMITS = replace(_LIMITS, max_decrease=3.0)


@pytree
class LeapfrogParameters[Position]:
    """The tuning of the leapfrog integrator.

    Attributes:
        scales: Approximate standard deviation of each coordinate given all the others.
        step_size: In units of `scales`.
        step_count: Steps in the longest trajectory.
        min_length_fraction: The length of the shortest trajectory, as a fraction of the longest.
        trajectory_length: The length that `step_count` would have if it had no upper limit.
    """

    scales: Position
    step_size: np.ndarray
    step_count: np.ndarray
    min_length_fraction: np.ndarray
    trajectory_length: float = host_field(0.0)

    @classmethod
    def from_scales(
        cls,
        scales: Position,
        trajectory_length: float,
        step_size: float = _INITIAL_STEP_SIZE,
        min_length_fraction: float = 1.0,
    ) -> Self:
        """Return parameters with about this step size, adjusted to divide the trajectory length."""
        step_count = max(round(trajectory_length / step_size), 1)
        return cls(
            convert_to_device_dtype(scales),
            np.array(trajectory_length / step_count, jnp.result_type(float)),
            np.array(min(step_count, _MAX_STEP_COUNT), np.int32),
            np.array(min_length_fraction, jnp.result_type(float)),
            trajectory_length,
        )

    def adapt_step_size(self, acceptance_rate: float | None) -> Self:
        length = self.trajectory_length
        limits = _RECOVERY_LIMITS if self.step_size < _INITIAL_STEP_SIZE / 2 else _LIMITS
        limits = replace(limits, min_count=math.ceil(length / _MAX_STEP_SIZE))
        step_count = select_step_count(
            round(length / float(self.step_size)), acceptance_rate, LEAPFROG_OVERHEAD, limits
        )
        return self.from_scales(self.scales, length, length / step_count, float(self.min_length_fraction))


@dataclass(frozen=True)
class _LeapfrogSystem[Position]:
    compute_terms: Callable[[Position], Sequence[Array]]
    compute_gradient: Callable[[Position], Position]
    scales: Position
    step_size: Array

    def evaluate_position(self, position: Position) -> IntegratorState[Position]:
        return IntegratorState(position, None, self.compute_gradient(position))

    def update_momentum(self, momentum: Position, gradient: Position, is_active: Array) -> Position:
        return self._add_scaled(momentum, gradient, jnp.where(is_active, self.step_size / 2, 0))

    def update_position(self, position: Position, momentum: Position, is_active: Array) -> tuple[Position, Position]:
        return self._add_scaled(position, momentum, jnp.where(is_active, self.step_size, 0)), momentum

    def compute_log_acceptance_ratio(
        self,
        start: IntegratorState[Position],
        start_momentum: Position,
        end: IntegratorState[Position],
        end_momentum: Position,
    ) -> Array:
        """Sum the differences of the rows, which stays accurate in float32 for any number of rows."""
        # The loop over both ends makes the program hold one copy of the density.
        terms = lax.map(self.compute_terms, jax.tree.map(lambda *ends: jnp.stack(ends), start.position, end.position))
        momenta = zip(jax.tree.leaves(start_momentum), jax.tree.leaves(end_momentum), strict=True)
        differences = [new - old for old, new in terms] + [(old - new) * (old + new) / 2 for old, new in momenta]
        log_ratio = sum(map(jnp.sum, differences), jnp.zeros(()))
        return jnp.where(jnp.isfinite(log_ratio), log_ratio, jnp.nan)

    def _add_scaled(self, tree: Position, direction: Position, time: Array) -> Position:
        return jax.tree.map(lambda x, rate, scale: x + time * scale * rate, tree, direction, self.scales)


def step_leapfrog_hmc[Position](
    key: Array,
    compute_terms: Callable[[Position], Sequence[Array]],
    compute_gradient: Callable[[Position], Position],
    position: Position,
    parameters: LeapfrogParameters[Position],
    iteration: ArrayLike = 0,
) -> HMCResult[Position]:
    """Run one trajectory on the log-density that is the sum of all elements of `compute_terms(position)`.

    Its length varies with `iteration`, which is equal in all chains, so that no coordinate resonates with it.
    """
    leaves, treedef = jax.tree.flatten(position)
    noises = [compute_normal_quantile(uniform(key, x.shape, stream=index + 1)) for index, x in enumerate(leaves)]
    uniforms = uniform(key, (2,))
    is_small = uniforms[0] > 1 - _SMALL_STEP_PROBABILITY
    step_size = parameters.step_size * jnp.where(is_small, _SMALL_STEP_FACTOR, 1 - _STEP_SIZE_JITTER * uniforms[0])
    system = _LeapfrogSystem(compute_terms, compute_gradient, parameters.scales, step_size)
    start = IntegratorState(position, None, jax.tree.map(jnp.zeros_like, position))
    momentum = jax.tree.unflatten(treedef, noises)
    phase = jnp.asarray(iteration) % _PHASE_COUNT * _PHASE_STRIDE % _PHASE_COUNT / (_PHASE_COUNT - 1)
    step_count = jnp.ceil(parameters.step_count * (1 - phase * (1 - parameters.min_length_fraction)))
    return step_hmc(system, start, momentum, uniforms[1], step_count=step_count, is_evaluated=False)
