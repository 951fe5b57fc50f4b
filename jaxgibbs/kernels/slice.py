"""Slice sampling (Neal 2003) of one site: in parallel if its elements are independent, and else coordinate-wise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.kernels.hmc import select_tree
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random import uniform

INITIAL_SLICE_WIDTH = 4.0  # in unconstrained coordinates
MAX_SHRINK_COUNT = 100
_WIDTH_PER_MEAN_JUMP = 10  # the target ratio of an interval's width to the mean absolute change in one step
# An interval that is too narrow limits the mean jump to about a quarter of its width, so the jumps underestimate the
# target. If the target is over `_WIDTH_TOLERANCE` times the width, the width is multiplied by `_WIDTH_GROWTH` instead.
_WIDTH_TOLERANCE = 2
_WIDTH_GROWTH = 30
# After adaptation, a coordinate-wise update uses a narrower interval and fewer proposals.
_FINAL_WIDTH_FACTOR = 0.6
_FINAL_SHRINK_COUNT = 3
_MAX_REFLECTION_DISTANCE = 6  # in units of the distance between knots

type LogRatioFn = Callable[[Array], Array]


class _ShrinkState(NamedTuple):
    shrink_count: ArrayLike
    left: Array
    right: Array
    point: Array
    is_accepted: Array


class _ReflectionState(NamedTuple):
    initial_terms: list[Array]
    point: Array  # the last one that was evaluated
    terms: list[Array]  # at `point`
    log_ratios: Array  # at 0, at the knots and at the proposal


def sample_slice(
    key: Array,
    log_ratio: LogRatioFn,
    position: Array,
    width: Array,
    stream: Array | int = 0,
    max_shrink_count: ArrayLike = MAX_SHRINK_COUNT,
) -> Array:
    """Return a slice sampling update of each element of `position`, made independently.

    An interval is positioned at random around each element and shrunk toward it. It is never stepped out, because
    under `vmap` every chain would wait for the longest search.

    Args:
        key: PRNG key.
        log_ratio: Maps a point to each element's log-density there, minus its log-density at `position`.
        position: Current value.
        width: Initial width of each interval.
        stream: Calls with the same `key` and different streams use independent random numbers.
        max_shrink_count: Number of rejected proposals after which an element keeps its value. At most the default.
    """
    first_stream = stream * (MAX_SHRINK_COUNT + 2)
    log_level = jnp.log(uniform(key, position.shape, stream=first_stream))
    left = position - width * uniform(key, position.shape, stream=first_stream + 1)

    def should_shrink(state: _ShrinkState) -> Array:
        return ~state.is_accepted.all() & jnp.less(state.shrink_count, max_shrink_count)

    def shrink_interval(state: _ShrinkState) -> _ShrinkState:
        fraction = uniform(key, position.shape, stream=first_stream + 2 + state.shrink_count)
        point = jnp.where(state.is_accepted, state.point, state.left + (state.right - state.left) * fraction)
        ratio = log_ratio(point)
        # In the far tails, rounding can make a density infinite. A chain would never leave such a point.
        is_in_slice = ((ratio > log_level) & (ratio < jnp.inf)) | (point == position)
        return _ShrinkState(
            state.shrink_count + 1,
            jnp.where(point < position, point, state.left),
            jnp.where(point < position, state.right, point),
            point,
            state.is_accepted | is_in_slice,
        )

    state = _ShrinkState(0, left, left + width, position, jnp.zeros(position.shape, bool))
    state = lax.while_loop(should_shrink, shrink_interval, state)
    return jnp.where(state.is_accepted, state.point, position)


def sum_differences(new_terms: Sequence[Array], old_terms: Sequence[Array]) -> Array:
    """Return the change of a log-density. Differencing its terms before the sum keeps float32 accurate."""
    return sum((jnp.sum(new - old) for new, old in zip(new_terms, old_terms, strict=True)), jnp.zeros(()))


def reflect_about_mode(
    key: Array, compute_terms: Callable[[Array], list[Array]], knots: Array, stream: Array | int
) -> tuple[Array, list[Array]]:
    """Make a Metropolis update of a scalar that is at 0, by proposing its reflection about an estimate of the mode.

    The estimate is the vertex of the parabola through the log-density at three evenly spaced `knots`, which must not
    depend on the scalar's value. Successive slice draws tend to be on the same side of the mode; with this update they
    mostly alternate. One loop evaluates all five points, so that the program holds one copy of `compute_terms`.

    Returns:
        The new value, and the terms that sum to the log-density there.
    """

    def evaluate_point(index: Array, state: _ReflectionState) -> _ReflectionState:
        _, low, middle, high, _ = state.log_ratios
        proposal = 2 * knots[1] + (knots[1] - knots[0]) * (high - low) / (2 * middle - low - high)
        point = jnp.where(index == 0, 0, jnp.where(index > len(knots), proposal, knots[index - 1]))
        terms = compute_terms(point)
        initial_terms = select_tree(index == 0, terms, state.initial_terms)
        log_ratios = state.log_ratios.at[index].set(sum_differences(terms, initial_terms))
        return _ReflectionState(initial_terms, point, terms, log_ratios)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_terms, knots[0]))
    state = lax.fori_loop(0, 5, evaluate_point, _ReflectionState(zeros, knots[0], zeros, jnp.zeros(5)))
    is_accepted = (state.log_ratios[-1] > jnp.log(uniform(key, stream=stream))) & (state.log_ratios[-1] < jnp.inf)
    # From a poor initial value, a longer jump could be accepted far into a tail, which takes many sweeps to leave.
    is_accepted &= jnp.abs(state.point) < _MAX_REFLECTION_DISTANCE * (knots[1] - knots[0])
    return jnp.where(is_accepted, state.point, 0), select_tree(is_accepted, state.terms, state.initial_terms)


@np.errstate(all="ignore")  # The chains of an improper posterior may have overflowed.
def adapt_slice_width(positions: np.ndarray, width: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return new interval widths, and whether `width` was already large enough.

    The widths are fitted to the jumps in the second half of `positions`, which has the shape [chain, sweep, ...].
    """
    recent = np.asarray(positions)[:, positions.shape[1] // 2 :]
    if recent.shape[1] < 2:
        return width, False
    target = _WIDTH_PER_MEAN_JUMP * np.abs(np.diff(recent, axis=1)).mean((0, 1))
    new_width = np.where(target > 0, target, width)
    new_width = np.where(target > _WIDTH_TOLERANCE * width, _WIDTH_GROWTH * width, new_width).astype(width.dtype)
    return new_width, bool(np.all(new_width <= _WIDTH_TOLERANCE * width))


@pytree
class ElementwiseDensity:
    """The log-density of a site whose unconstrained elements are independent, given the other sites.

    If `segments` have a single segment, the whole site counts as one element.

    Attributes:
        unconstrained_name: Name of the graph input that holds the unconstrained site.
        loop_invariants: Computes the intermediate values that do not depend on the site.
        terms: Computes the row-wise terms of the log-density.
        segments: For each term, the element on which each row depends.
    """

    unconstrained_name: str = static()
    loop_invariants: Program
    terms: Program
    segments: tuple[Segments, ...]

    def make_log_ratio(self, values: Values, position: Array) -> LogRatioFn:
        """Return a function from a point to each element's log-density there, minus its log-density at `position`."""
        inputs = values | self.loop_invariants(values)
        current_terms = self.terms(inputs | {self.unconstrained_name: position})

        def compute_log_ratio(point: Array) -> Array:
            # Subtracting before summing keeps float32 accurate for any number of rows.
            terms = zip(
                self.terms(inputs | {self.unconstrained_name: point}), current_terms, self.segments, strict=True
            )
            total = sum((segments.sum_rows(jnp.ravel(new - old)) for new, old, segments in terms), jnp.zeros(1))
            return total.reshape(position.shape if total.size == position.size else ())

        return compute_log_ratio


class SliceState(NamedTuple):
    position: Array  # in unconstrained coordinates


@pytree
class SliceKernel(Update):
    """A slice sampling update of one site, in unconstrained coordinates.

    Attributes:
        site: Name of the site.
        title: Name of the update in a printed plan.
        unconstrain: Maps the values of the sites to this site's unconstrained position.
        constrain: Maps the unconstrained position to the site's value.
        density: The site's conditional log-density.
        width: Interval width for each element.
        max_shrink_count: Limit on the proposals for each coordinate of a coordinate-wise update.
        is_coordinatewise: Whether the elements are updated sequentially, and not in parallel.
        is_near_boundary: For a site that may be censored, computes which elements are.
    """

    site: str = static()
    title: str = static()
    unconstrain: Program
    constrain: Program
    density: ElementwiseDensity
    width: np.ndarray
    max_shrink_count: np.ndarray
    is_coordinatewise: bool = static()
    is_near_boundary: Program | None
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    min_warmup_sweeps = 80

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def init(self, key: Array, values: Values) -> SliceState:
        return SliceState(self.unconstrain(values))

    def reinitialize_state(self, key: Array, values: Values, state: SliceState) -> SliceState:
        """Keep the position of a censored element, which its value does not determine and no other move changes."""
        new_state = self.init(key, values)
        if self.is_near_boundary is None:
            return new_state
        return SliceState(jnp.where(self.is_near_boundary(values), state.position, new_state.position))

    def step(self, key: Array, values: Values, state: SliceState) -> tuple[Values, SliceState]:
        width = jnp.asarray(self.width)

        def update_coordinate(index: Array, position: Array) -> Array:
            direction = jax.nn.one_hot(index, position.size).reshape(position.shape)
            log_ratio = self.density.make_log_ratio(values, position)
            distance = sample_slice(
                key,
                lambda distance: log_ratio(position + distance * direction),
                jnp.zeros(()),
                width.ravel()[index],
                index,
                self.max_shrink_count,
            )
            return position + distance * direction

        if self.is_coordinatewise:
            position = lax.fori_loop(0, state.position.size, update_coordinate, state.position)
        else:
            position = sample_slice(key, self.density.make_log_ratio(values, state.position), state.position, width)
        return values | {self.site: self.constrain({self.density.unconstrained_name: position})}, SliceState(position)

    def adapt(self, history: SliceState, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        width, is_converged = adapt_slice_width(np.asarray(history.position), self.width)
        return replace(self, width=width), is_converged

    def freeze(self, history: SliceState | None) -> Self:
        """Limit the proposals of a coordinate-wise update whose widths are adapted.

        Few chains then need more proposals, and under `vmap` all chains would wait for them.
        """
        if history is None or not self.is_coordinatewise:
            return self
        adapted_width, _ = adapt_slice_width(np.asarray(history.position), self.width)
        if not np.all(adapted_width > self.width / _WIDTH_TOLERANCE):
            return self
        max_shrink_count = np.array(_FINAL_SHRINK_COUNT, np.int32)
        return replace(self, width=self.width * _FINAL_WIDTH_FACTOR, max_shrink_count=max_shrink_count)
