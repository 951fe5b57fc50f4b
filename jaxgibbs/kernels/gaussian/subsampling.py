"""An exact Metropolis-Hastings move for tall data that reads a few random rows (Cornish et al. 2019).

A row's log-density is its second-order expansion at u = 0 plus a remainder R(u). If its third derivative is at most M
and z is its whitened design row, then |R(u)| <= M |z|^3 |u|^3 / 6. A proposal v from N(0, I) must pass one Metropolis
test for everything except the remainders, and one for each row's remainder. The row tests fail at the events of a
Poisson process with the rates max(0, R(u) - R(v)). Thinning simulates it from a process with the bounding rates, whose
total is proportional to rows^(-1/2).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import Likelihood
from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives
from jaxgibbs.kernels.gaussian.tiles import Tile
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.padding import round_up_to_bucket
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform

MIN_ROW_COUNT = 2**15
_MAX_ROW_COUNT = 2**28
_MIN_ROWS_PER_EVENT = 32  # A random row costs about as much as this many consecutive ones.
_MAX_TOTAL_BOUND = 0.5  # of the sum of M |z|^3 / 6. The row tests pass with a probability of about exp(-sum) or more.
_RADIUS_MARGIN = 5  # The move connects the points up to this far beyond the typical radius, sqrt(dimension).
_EVENT_MARGIN = 8  # in standard deviations. More events than the capacity have a probability below 1e-13.
_HALF_BITS = 15  # The rows' integer weights sum to at most 2^(2 * _HALF_BITS).
_MAX_INTEGRATED_CHANGE = 0.5  # of the predictor. A remainder is otherwise large enough to compute by subtraction.
_GAUSS_NODES = 0.5 + 0.5 * np.sqrt(0.6) * np.array([-1, 0, 1])  # on [0, 1]
_GAUSS_WEIGHTS = np.array([5, 8, 5]) / 18


class SubsampledResult(NamedTuple):
    position: Array
    is_accepted: Array


@pytree
class SubsampledMove:
    """The move for one tall term.

    Attributes:
        expansion: The sum of the rows' second-order expansions.
        cumulative_weights: The cumulative sum of the rows' bounds M |z|^3 / 6, each rounded up to whole `weight_unit`s.
        weight_unit: See `cumulative_weights`.
        max_rate: A proposal with a greater total bounding rate is rejected. That rate is symmetric in u and v.
        event_capacity: The number of rows that one step reads.
    """

    expansion: CanonicalGaussian
    cumulative_weights: np.ndarray
    weight_unit: np.ndarray
    max_rate: np.ndarray
    event_capacity: int = static()

    @classmethod
    def from_tiles(cls, tiles: Tile) -> Self | None:
        """Return the move, or None if it does not apply or would not be much cheaper than a pass over the rows."""
        likelihood = jax.tree.map(np.ravel, tiles.likelihood)
        derivative_bounds = likelihood.bound_third_derivative()
        row_count = tiles.base_predictor.size
        if derivative_bounds is None or not MIN_ROW_COUNT <= row_count <= _MAX_ROW_COUNT:
            return None
        squared_norms = np.einsum("trc,trc->tr", tiles.design, tiles.design).ravel().astype(float)
        bounds = derivative_bounds * squared_norms**1.5 / 6
        weight_unit = bounds.sum() / (4**_HALF_BITS - row_count - 1)
        typical_radius = math.sqrt(tiles.design.shape[-1])
        max_radius = typical_radius + _RADIUS_MARGIN
        max_rate = weight_unit * 4**_HALF_BITS * (max_radius**3 + (typical_radius + 1) ** 3)
        capacity = round_up_to_bucket(math.ceil((math.sqrt(max_rate) + _EVENT_MARGIN / 2) ** 2), buckets_per_doubling=2)
        if not 0 < bounds.sum() < _MAX_TOTAL_BOUND or capacity * _MIN_ROWS_PER_EVENT > row_count:
            return None
        return cls(
            convert_to_device_dtype(_expand_tiles(tiles, likelihood)),
            np.cumsum(np.ceil(bounds / weight_unit), dtype=np.int32),
            *convert_to_device_dtype((weight_unit, max_rate)),
            capacity,
        )

    def step(
        self,
        key: Array,
        tiles: Tile,
        compute_other_log_weight: Callable[[Array], Array],
        position: Array,
        proposal: Array,
    ) -> SubsampledResult:
        """Accept or reject `proposal`, which is a draw from N(0, I).

        Args:
            key: PRNG key.
            tiles: The rows from which the move was built.
            compute_other_log_weight: Maps u to the log-density of all the other terms, plus |u|^2 / 2.
            position: The current u.
            proposal: The proposed u.
        """
        points = jnp.stack([position, proposal])
        linear_term, precision = self.expansion
        log_weights = jax.vmap(lambda u: compute_other_log_weight(u) + u @ (linear_term - precision @ u / 2))(points)
        rate_per_weight = self.weight_unit * jnp.sum(jnp.sum(points**2, axis=1) ** 1.5)
        total_rate = rate_per_weight * 4.0**_HALF_BITS

        uniforms = uniform(key, (4 * self.event_capacity + 1,), stream=9)
        gaps, thresholds, high_bits, low_bits = uniforms[1:].reshape(4, -1)
        high_bits, low_bits = (jnp.floor(x * 2**_HALF_BITS).astype(jnp.int32) for x in (high_bits, low_bits))
        cumulative_weights = jnp.asarray(self.cumulative_weights)
        targets = (high_bits << _HALF_BITS) + low_bits
        is_event = (jnp.cumsum(-jnp.log(gaps)) < total_rate) & (targets < cumulative_weights[-1])
        rows = jnp.where(is_event, jnp.searchsorted(cumulative_weights, targets, side="right"), 0)
        weights = cumulative_weights[rows] - jnp.where(rows > 0, cumulative_weights[rows - 1], 0)

        indices = jnp.divmod(rows, tiles.base_predictor.shape[1])
        design, eta, likelihood = jax.tree.map(
            lambda x: jnp.asarray(x)[indices], (tiles.design, tiles.base_predictor, tiles.likelihood)
        )
        old, new = jax.vmap(lambda u: compute_remainders(likelihood, eta, design @ u))(points)
        passes_rows = jnp.all(~is_event | (old - new <= thresholds * weights * rate_per_weight))
        passes_others = jnp.log(uniforms[0]) < log_weights[1] - log_weights[0]
        is_accepted = passes_rows & passes_others & (total_rate <= self.max_rate)
        return SubsampledResult(jnp.where(is_accepted, proposal, position), is_accepted)


def compute_remainders(likelihood: Likelihood, eta: Array, change: Array) -> Array:
    """Return each row's log-density at `eta + change`, minus its second-order expansion at `eta`.

    For a small change, subtraction would leave only rounding error, so the change of the curvature is integrated.
    """
    points = eta + np.r_[0, _GAUSS_NODES, 1][:, None].astype(eta.dtype) * change
    evaluate = jax.vmap(likelihood.compute_log_density_and_derivative)
    (values, slopes), (_, second_derivatives) = jax.jvp(evaluate, (points,), (jnp.ones_like(points),))
    kernel = (_GAUSS_WEIGHTS * (1 - _GAUSS_NODES))[:, None].astype(eta.dtype)
    integral = change**2 * jnp.sum(kernel * (second_derivatives[1:-1] - second_derivatives[0]), axis=0)
    difference = values[-1] - values[0] - change * (slopes[0] + change * second_derivatives[0] / 2)
    return jnp.where(jnp.abs(change) < _MAX_INTEGRATED_CHANGE, integral, difference)


def _expand_tiles(tiles: Tile, likelihood: Likelihood) -> CanonicalGaussian:
    """Sum the expansions in float64. The design is whitened, so its own precision suffices within a tile."""
    derivatives = compute_derivatives(likelihood, tiles.base_predictor.ravel())[1:].astype(tiles.design.dtype)
    size = tiles.design.shape[-1]
    total = CanonicalGaussian(np.zeros(size), np.zeros((size, size)))
    for design, slopes, curvatures in zip(tiles.design, *derivatives.reshape(2, len(tiles.design), -1), strict=True):
        total = total.add_terms(CanonicalGaussian(slopes @ design, design.T * curvatures @ design))
    return total
