"""Chromatic Gibbs sampling of discrete blocks. A block is one element, or a few whose joint states are enumerated.

No row of the density depends on two blocks of the same color. One evaluation with all blocks of a color in state k
therefore gives the conditional log-probability of state k for each of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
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

SPACING_BASE = 4  # The spacing of the values in a window is a power of this.


class MixedRadixCode(NamedTuple):
    """The decoding of one site: when its block is in state k, an element equals low + k // stride % radix.

    Each field has the shape of the site, or is a scalar. If every block has one element, `stride` and `radix` are None.
    """

    low: np.ndarray
    stride: np.ndarray | None
    radix: np.ndarray | None


class ColorClass(NamedTuple):
    """The blocks of one color.

    Attributes:
        block_indices: For each site, the block of each element, or -1 for an element of another color. None means that
            element i is block i.
        state_counts: Number of states of each block.
        segments: For each term of the density, the block on which each row depends.
    """

    block_indices: dict[str, np.ndarray | None]
    state_counts: np.ndarray
    segments: tuple[Segments, ...]


@pytree
class EnumerationKernel(DiscreteKernel):
    """A Gibbs update of each color in sequence.

    If there are too many states to enumerate, every block is one element. Its candidates are then a window of evenly
    spaced values, with a random spacing, in which the current value has a uniformly random index.

    Attributes:
        terms: Computes the row-wise log-densities of the Markov blanket.
        codes: The decoding of the block states, for each site.
        colors: The color classes, stacked along a leading axis.
        candidate_count: Number of states that are evaluated for each block.
        spacing_count: A window's spacing is `SPACING_BASE` to a power below this. It is 0 if all states are enumerated.
        row_count: Total number of rows in `terms`.
    """

    terms: Program
    codes: dict[str, MixedRadixCode]
    colors: ColorClass
    candidate_count: int = static()
    spacing_count: int = static()
    row_count: int = static()

    title = "discrete"

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return self._color_count == 1 and not self.spacing_count

    @property
    def _color_count(self) -> int:
        return len(self.colors.state_counts)

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        def update_color(site_values: Values, indexed_color: tuple[Array, ColorClass]) -> tuple[Values, None]:
            color_index, color = indexed_color
            selection_uniform, offset_uniform, spacing_uniform = (
                uniform(key, color.state_counts.shape, stream=3 * color_index + i) for i in range(3)
            )
            # The exponent is 0 with probability 1/2, and is otherwise uniform.
            exponent = jnp.maximum(jnp.floor((2 * spacing_uniform - 1) * self.spacing_count), 0).astype(int)
            spacing = SPACING_BASE**exponent

            def get_states(candidate: Index) -> Index:
                if not self.spacing_count:
                    return candidate
                return (candidate - (offset_uniform * self.candidate_count).astype(int)) * spacing

            logits = self._compute_color_logits(values | site_values, color, get_states)
            selected, _ = select_category(jnp.exp(logits - reduce_max(logits)), selection_uniform)
            return self._assign_states(site_values, color, get_states(selected)), None

        indexed_colors = (jnp.arange(self._color_count), self.colors)
        site_values, _ = lax.scan(update_color, {site: values[site] for site in self.sites}, indexed_colors)
        return values | site_values, state

    def compute_logits(self, values: Values) -> Array:
        """Return the unnormalized conditional log-probabilities, as [state, block]. It requires `is_exact`."""
        return self._compute_color_logits(values, jax.tree.map(lambda x: x[0], self.colors), lambda state: state)

    def compute_log_evidence(self, values: Values) -> list[Array]:
        return [reduce_logsumexp(self.compute_logits(values))]

    def _compute_color_logits(self, values: Values, color: ColorClass, get_states: Callable[[Index], Index]) -> Array:
        logits = evaluate_candidates(
            self.terms,
            color.segments,
            lambda candidate: self._assign_states(values, color, get_states(candidate)),
            self.candidate_count,
            self.row_count,
        )
        return jnp.where(jnp.arange(self.candidate_count)[:, None] < color.state_counts, logits, -jnp.inf)

    def _assign_states(self, values: Values, color: ColorClass, states: Index) -> Values:
        """Return `values` with the blocks of `color` in `states`, which is a scalar or has one entry for each block.

        With windows, a state is an offset from the element's current value.
        """
        new_values = {}
        for site, (low, stride, radix) in self.codes.items():
            old = values[site]
            blocks = color.block_indices[site]
            state = states
            if isinstance(states, Array) and states.ndim:
                state = states.reshape(old.shape) if blocks is None else states[blocks]
            new = (
                old + state
                if self.spacing_count
                else low + (state if stride is None or radix is None else state // stride % radix)
            )
            new = jnp.broadcast_to(new, old.shape).astype(old.dtype)
            new_values[site] = new if blocks is None or self._color_count == 1 else jnp.where(blocks < 0, old, new)
        return values | new_values
