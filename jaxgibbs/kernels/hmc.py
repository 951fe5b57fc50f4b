"""The HMC transition: integrate a Hamiltonian system for a number of steps, then accept or reject.

All chains take the same number of steps, so that under `vmap` each gradient is one matrix product for all of them.
`leapfrog.py` and `split_hmc.py` define the two systems.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


class IntegratorState[Position](NamedTuple):
    """A position, with the value and the gradient of the part of the log-density that is integrated numerically."""

    position: Position
    log_density: Array | None  # None if the system computes energy differences from the positions
    gradient: Position


class HMCResult[Position](NamedTuple):
    state: IntegratorState[Position]
    acceptance_probability: Array
    is_accepted: Array


class HamiltonianSystem[Position](Protocol):
    """A target with a symmetric splitting integrator. Where `is_active` is false, an update is the identity."""

    def evaluate_position(self, position: Position) -> IntegratorState[Position]: ...

    def update_momentum(self, momentum: Position, gradient: Position, is_active: Array) -> Position:
        """Apply half a step of the gradient."""

    def update_position(self, position: Position, momentum: Position, is_active: Array) -> tuple[Position, Position]:
        """Return the position and the momentum after one step of the flow that is solved exactly."""

    def compute_log_acceptance_ratio(
        self,
        start: IntegratorState[Position],
        start_momentum: Position,
        end: IntegratorState[Position],
        end_momentum: Position,
    ) -> Array:
        """Return the energy at the start minus the energy at the end. NaN rejects."""


type _Carry[Position] = tuple[IntegratorState[Position], IntegratorState[Position], Position]


def step_hmc[Position](
    system: HamiltonianSystem[Position],
    start: IntegratorState[Position],
    momentum: Position,
    uniform: Array,
    *,
    step_count: ArrayLike,
    is_evaluated: ArrayLike,
) -> HMCResult[Position]:
    """Run one trajectory and its Metropolis test.

    Each step begins and ends with a momentum update. With position updates there, a chain far in a tail would reject
    every trajectory toward the mode.

    Args:
        system: The target and its integrator.
        start: The current state.
        momentum: A fresh draw of the momentum.
        uniform: A uniform variate for the Metropolis test.
        step_count: Number of integration steps, equal in all chains.
        is_evaluated: Whether the log-density and the gradient of `start` are up to date, equal in all chains.
    """

    def integrate_step(index: Array, carry: _Carry[Position]) -> _Carry[Position]:
        start, state, momentum = carry
        # Iteration 0 only evaluates the start, so that the compiled program holds one copy of the density.
        is_active = index > 0
        momentum = system.update_momentum(momentum, state.gradient, is_active)
        position, momentum = system.update_position(state.position, momentum, is_active)
        state = system.evaluate_position(position)
        start = select_tree(is_active, start, state)._replace(position=start.position)
        return start, state, system.update_momentum(momentum, state.gradient, is_active)

    first_index = jnp.asarray(is_evaluated, jnp.int32)
    stop_index = jnp.asarray(step_count, jnp.int32) + 1
    start, end, end_momentum = lax.fori_loop(first_index, stop_index, integrate_step, (start, start, momentum))
    log_ratio = system.compute_log_acceptance_ratio(start, momentum, end, end_momentum)
    acceptance_probability = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    is_accepted = uniform < acceptance_probability
    return HMCResult(select_tree(is_accepted, end, start), acceptance_probability, is_accepted)


def select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), on_true, on_false)
