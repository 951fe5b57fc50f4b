"""Device code that draws many variables of many chains at once from packed tables.

An assignment is an integer array of shape [slot, chain]. Each sampled variable has a slot, which holds its state index.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random._categorical import reduce_max, select_category

ROW_SLOT = 0  # This slot holds the index of the chain's row of evidence.
PADDING_SLOT = 1  # Draws that only pad a step write to this slot. The variables follow it.

PackedArray = np.ndarray | Array  # It is built on the host and then transferred to the device.


class TableLookups(NamedTuple):
    """Reads from the packed tables: lookup i reads index `offsets[i] + sum(strides[i] * assignment[slots[i]])`."""

    offsets: PackedArray
    slots: PackedArray
    strides: PackedArray

    def compute_indices(self, assignment: Array) -> Array:
        """Return the indices into the packed tables, as [lookup, chain]."""
        indices = jnp.asarray(self.offsets)[:, None]
        for slots, strides in zip(self.slots.T, self.strides.T, strict=True):
            indices = indices + strides[:, None] * gather_unchecked(assignment, slots)
        return indices


def gather_unchecked(array: PackedArray, indices: Array) -> Array:
    """Return `array[indices]`, for non-negative `indices` that are known to be in bounds."""
    return jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@pytree
class PackedSteps:
    """A sequence of steps, padded to one shape.

    A step makes several conditionally independent draws. Each draw samples the joint state of one or more variables,
    its members, from a product of tables.

    Attributes:
        step_count: The number of steps before padding.
        lookups: For each [step, lookup], the read of one table with all members of its draw in state 0.
        state_offsets: For each [step, joint state, lookup], the amount that this joint state adds to the index.
        incidence: For each [step, draw, lookup], 1 if the lookup belongs to the draw. It is None if draw i has only
            lookup i.
        slots: The slot of each [step, draw, member].
        radices: For each [step, draw, member], the number of joint states of this member and the later ones. The last
            axis ends with an extra 1.
        is_log_scale: Whether the tables hold log weights, rather than normalized probabilities.
    """

    step_count: np.int32 | Array
    lookups: TableLookups
    state_offsets: PackedArray
    incidence: PackedArray | None
    slots: PackedArray
    radices: PackedArray
    is_log_scale: bool = static()

    def allocate_sums(self, chain_count: int) -> Array:
        """Return zeros of shape [step, joint state, draw, chain], to accumulate each draw's probabilities."""
        return jnp.zeros((*self.state_offsets.shape[:2], self.slots.shape[1], chain_count))

    def run_steps(
        self,
        key: Array,
        tables: PackedArray,
        assignment: Array,
        probability_sums: Array | None = None,
        inverse_temperature: Array | float = 1.0,
        step_indices: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Run `step_count` steps, and return the updated `assignment` and `probability_sums`.

        Args:
            key: PRNG key.
            tables: The packed tables that `lookups` index.
            assignment: The current states, as [slot, chain].
            probability_sums: An array like that of `allocate_sums`, to which the conditional probabilities are added.
            inverse_temperature: The multiplier of the log weights, for all chains or for each.
            step_indices: The steps to run, for a random scan. By default they run in order.
        """

        def run_step(iteration: Array, carry: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            assignment, sums = carry
            step_index = iteration if step_indices is None else step_indices[iteration]
            lookups, state_offsets, incidence, slots, radices = jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, step_index, keepdims=False, allow_negative_indices=False),
                (self.lookups, self.state_offsets, self.incidence, self.slots, self.radices),
            )
            weights = gather_unchecked(tables, lookups.compute_indices(assignment) + state_offsets[..., None])
            is_valid_state = (jnp.arange(len(state_offsets))[:, None] < radices[:, 0])[..., None]
            if self.is_log_scale:
                if incidence is not None:
                    incidence = jnp.broadcast_to(incidence.astype(weights.dtype), (len(weights), *incidence.shape))
                    weights = incidence @ weights
                log_weights = jnp.where(is_valid_state, inverse_temperature * weights, -jnp.inf)
                weights = jnp.exp(log_weights - reduce_max(log_weights))
            weights = jnp.where(is_valid_state, weights, 0)
            joint_states, total_weight = select_category(weights, uniform(key, weights.shape[1:], stream=iteration))
            member_states = joint_states[:, None]
            if slots.shape[1] > 1:
                member_states = member_states % radices[:, :-1, None] // radices[:, 1:, None]
            assignment = assignment.at[slots].set(member_states, mode="promise_in_bounds", wrap_negative_indices=False)
            if sums is not None:
                previous_sums = lax.dynamic_index_in_dim(sums, step_index, keepdims=False)
                probabilities = weights / total_weight if self.is_log_scale else weights
                sums = lax.dynamic_update_index_in_dim(sums, previous_sums + probabilities, step_index, 0)
            return assignment, sums

        return lax.fori_loop(0, self.step_count, run_step, (assignment, probability_sums))
