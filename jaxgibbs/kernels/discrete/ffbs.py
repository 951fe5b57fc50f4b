"""Forward filtering and backward sampling (Chib 1996), for discrete elements that form Markov chains.

Consecutive elements have opposite parity. One evaluation with all even elements in state j and all odd elements in
state k therefore gives one entry of every transition table.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.discrete.base import DiscreteKernel, Index, evaluate_candidates
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random._categorical import reduce_logsumexp, reduce_max, select_category


class _FilterResult(NamedTuple):
    final_log_probabilities: Array  # [state, column]
    previous_log_probabilities: Array  # [time, state, column]: the filtering distribution before each time step
    log_evidence_increments: Array  # [time, column]


@pytree
class FFBSKernel(DiscreteKernel):
    """An exact joint draw of one or more Markov chains.

    The sequences are packed end to end into the columns of a [time, column] grid, and the columns are filtered in
    parallel. A row of the density is assigned to the later of the elements on which it depends.

    Attributes:
        unary_terms: Computes the log-density terms whose rows depend on at most one element.
        pairwise_terms: Computes the terms whose rows depend on two consecutive elements.
        unary_segments: For each unary term, the element of each row.
        pairwise_segments: For each pairwise term, the element of each row.
        low: The value of each element in state 0.
        is_odd: Whether each element has an odd time index.
        grid: The element at each [time, column]. Padding has the index `layout.size`.
        grid_indices: The index of each element in the flattened grid.
        state_count: Number of states of every element.
        row_count: Total number of rows in the terms.
    """

    unary_terms: Program
    pairwise_terms: Program
    unary_segments: tuple[Segments, ...]
    pairwise_segments: tuple[Segments, ...]
    low: np.ndarray
    is_odd: np.ndarray
    grid: np.ndarray
    grid_indices: np.ndarray
    state_count: int = static()
    row_count: int = static()

    title = "hidden Markov"
    is_exact = True

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        log_potentials = self._compute_log_potentials(values)
        final_logits, previous_logits, _ = self._filter_forward(log_potentials)

        # Draw a predecessor for every state at every time in parallel, so that the backward loop only follows pointers.
        logits = jnp.moveaxis(previous_logits[:, :, None] + log_potentials, 1, 0)
        uniforms = jnp.broadcast_to(uniform(key, self.grid.shape)[:, None], logits.shape[1:])
        backpointers = _select_state(logits, uniforms)

        def follow_backpointer(current: Array, predecessors: Array) -> tuple[Array, Array]:
            return lax.select_n(current, *predecessors), current

        final_states = _select_state(final_logits, uniform(key, final_logits.shape[1:], stream=1))
        _, states = lax.scan(follow_backpointer, final_states, backpointers, reverse=True)
        return self._assign_states(values, states.ravel()[self.grid_indices]), state

    def compute_log_evidence(self, values: Values) -> list[Array]:
        return [self._filter_forward(self._compute_log_potentials(values)).log_evidence_increments]

    def _assign_states(self, values: Values, states: Array) -> Values:
        return values | self.layout.unflatten_vector((self.low + states).astype(values[self.sites[0]].dtype))

    def _compute_log_potentials(self, values: Values) -> Array:
        """Return the log-density of each transition, as [time, previous state, state, column]."""
        state_count = self.state_count

        def assign_by_parity(even_state: Index, odd_state: Index) -> Values:
            return self._assign_states(values, jnp.where(self.is_odd, odd_state, even_state))

        by_parity = evaluate_candidates(
            self.pairwise_terms,
            self.pairwise_segments,
            lambda pair: assign_by_parity(pair // state_count, pair % state_count),
            state_count**2,
            self.row_count,
        ).reshape(state_count, state_count, -1)
        tables = jnp.where(self.is_odd, by_parity, by_parity.swapaxes(0, 1))
        if self.unary_segments:
            tables += evaluate_candidates(
                self.unary_terms, self.unary_segments, lambda k: assign_by_parity(k, k), state_count, self.row_count
            )
        return jnp.moveaxis(jnp.pad(tables, ((0, 0), (0, 0), (0, 1)))[..., self.grid], 2, 0)

    def _filter_forward(self, log_potentials: Array) -> _FilterResult:
        def filter_step(previous: Array, log_potential: Array) -> tuple[Array, tuple[Array, Array]]:
            log_joint = reduce_logsumexp(previous[:, None] + log_potential)
            log_evidence = reduce_logsumexp(log_joint)
            return log_joint - log_evidence, (previous, log_evidence)

        initial = jnp.full(log_potentials.shape[2:], -jnp.log(self.state_count))
        final, history = lax.scan(filter_step, initial, log_potentials)
        return _FilterResult(final, *history)


def _select_state(logits: Array, uniforms: Array) -> Array:
    return select_category(jnp.exp(logits - reduce_max(logits)), uniforms)[0]
