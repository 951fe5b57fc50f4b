"""Spike-and-slab indicators, drawn with the coefficients integrated out (George and McCulloch 1997).

A switched coefficient is normal, with a standard deviation that depends on its indicator. It is treated as the sum of a
spike component, which is always present and may be zero, and a slab component, which one value of the indicator
activates. Given the auxiliary variables, the fixed coefficients and the spike components are integrated out by a Schur
complement. The sweep operator (Goodnight 1979) then gives the log-odds of flipping an indicator from one pivot. Many
columns are updated in batches of correlated ones, each batch given the others.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.kernels.gaussian.tiles import TiledTerm
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform
from jaxgibbs.linalg.batching import batch_on_last_axis, mark_unbatched
from jaxgibbs.linalg.dense import CanonicalGaussian, compute_covariance_factor
from jaxgibbs.linalg.gaussian import draw_gaussian
from jaxgibbs.linalg.solvers import solve_dense
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random import normal, uniform
from jaxgibbs.random.keys import fold_in

_MAX_BATCH_SIZE = 24  # switched columns that are integrated out jointly; a batch costs the cube of its size
_INITIAL_INCLUDED_COUNT = 5  # the expected number of indicators that start at 1


class SpikeSlabPrior[T](NamedTuple):
    """The prior under each value of the indicators. Each field has the shape [indicator value, column].

    Attributes:
        scale: Standard deviation of the switched site.
        multiplier: The coefficient in the predictor is this times the switched site.
        log_probability: Prior log-probability of the indicator's value.
    """

    scale: T
    multiplier: T
    log_probability: T


class SpikeSlabState(NamedTuple):
    failures: Array


class _AugmentedRows(NamedTuple):
    transposed_design: Array  # [column, row]
    precision: Array
    derivative: Array  # of each row's augmented log-density with respect to its predictor


class _BatchState(NamedTuple):
    coefficients: Array  # in whitened coordinates, in which the switched ones are unchanged
    indicators: Array
    standardized: Array  # each switched coefficient divided by its prior standard deviation
    derivative: Array  # as in `_AugmentedRows`, at `coefficients`
    failures: Array


@pytree
class SpikeSlabKernel(Update):
    """A collapsed Gibbs update of the indicators, the switched site and the fixed coefficients.

    Attributes:
        indicator: Name of the binary site.
        layout: The fixed sites, which are always included, followed by the switched site.
        prior: Computes the `SpikeSlabPrior`.
        terms: The likelihoods and the priors of the fixed sites, in whitened coordinates.
        column_orders: Permutations of the switched columns, of which each step uses one to form its batches.
        has_spike_variance: Whether any coefficient has a nonzero variance under both values of its indicator.
        whitening: Maps whitened coordinates to the coefficients.
        inverse_basis: Inverse of `whitening.basis`.
    """

    indicator: str = static()
    layout: Layout
    prior: Program
    terms: tuple[TiledTerm, ...]
    column_orders: np.ndarray
    has_spike_variance: bool = static()
    whitening: WhiteningTransform
    inverse_basis: np.ndarray
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    title = "spike and slab"
    failure_description = "draws that lost precision"

    @property
    def sites(self) -> tuple[str, ...]:
        return (*self.layout.names, self.indicator)

    def init(self, key: Array, values: Values) -> SpikeSlabState:
        return SpikeSlabState(jnp.int32(0))

    def step(self, key: Array, values: Values, state: SpikeSlabState) -> tuple[Values, SpikeSlabState]:
        prior = self.prior(values)
        indicators = values[self.indicator].ravel()
        fixed_count = self.layout.size - len(indicators)
        multipliers = _select_by_indicator(prior.multiplier, indicators)
        position = self.layout.flatten_values(values).at[fixed_count:].multiply(multipliers)
        coefficients = self.inverse_basis @ (position - self.whitening.center)
        rows = self._augment_rows(key, values, coefficients)

        def update_batch(carry: _BatchState, indexed_batch: tuple[Array, Array]) -> tuple[_BatchState, None]:
            key_index, batch = indexed_batch
            return self._update_batch(fold_in(key, key_index), prior, rows, batch, carry), None

        batches = self._draw_batches(key)
        result = _BatchState(coefficients, indicators, jnp.zeros(len(indicators)), rows.derivative, state.failures)
        result, _ = lax.scan(update_batch, result, (len(self.terms) + jnp.arange(len(batches)), batches))

        switched_site = self.layout.names[-1]
        switched = _select_by_indicator(prior.scale, result.indicators) * result.standardized
        draws = self.layout.unflatten_vector(self.whitening.center + self.whitening.basis @ result.coefficients)
        draws[switched_site] = switched.reshape(values[switched_site].shape)
        draws[self.indicator] = result.indicators.reshape(values[self.indicator].shape)
        is_finite = jnp.isfinite(result.coefficients).all()
        draws = {name: jnp.where(is_finite, draw, values[name]) for name, draw in draws.items()}
        return values | draws, SpikeSlabState(result.failures)

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        """Start with few columns included, because many could perfectly separate binary outcomes."""
        site, shape = self.layout.shapes[-1]
        initial_values = self.layout.unflatten_vector(np.tile(self.whitening.center, (chain_count, 1)))
        inclusion_probability = min(0.5, _INITIAL_INCLUDED_COUNT / math.prod(shape))
        return initial_values | {self.indicator: rng.random(initial_values[site].shape) < inclusion_probability}

    def get_kernel_fractions(self) -> dict[str, float]:
        return {"collapsed": 1.0}

    def _augment_rows(self, key: Array, values: Values, coefficients: Array) -> _AugmentedRows:
        """Draw the auxiliary variables, and return the concatenated Gaussian rows of all terms."""
        other_values = values | self.layout.unflatten_vector(jnp.zeros(len(coefficients)))
        term_rows = []
        for index, term in enumerate(self.terms):
            tiles = term.bind_values(other_values).tiles
            predictor = tiles.base_predictor + tiles.compute_predictor_change(coefficients)
            precision, linear_term = tiles.likelihood.augment(fold_in(key, index), predictor)
            design = tiles.design.reshape(-1, len(coefficients))
            term_rows.append((design.T, precision.ravel(), jnp.ravel(linear_term - precision * predictor)))
        return _AugmentedRows(*(jnp.concatenate(arrays, -1) for arrays in zip(*term_rows, strict=True)))

    def _draw_batches(self, key: Array) -> Array:
        """Return the switched columns of each batch, from a random rotation of a random order that all chains share."""
        order_count, column_count = self.column_orders.shape
        batch_count = math.ceil(column_count / _MAX_BATCH_SIZE)
        uniforms = mark_unbatched(uniform(key, (2,), stream=1))
        order_index, rotation = (uniforms * np.array([order_count, column_count])).astype(int)
        order = jnp.roll(jnp.asarray(self.column_orders)[order_index], rotation)
        return jnp.resize(order, (batch_count, math.ceil(column_count / batch_count)))

    def _update_batch(
        self, key: Array, prior: SpikeSlabPrior[Array], rows: _AugmentedRows, batch: Array, state: _BatchState
    ) -> _BatchState:
        """Draw the indicators of `batch`, and then its coefficients jointly with the fixed ones."""
        fixed_count = self.layout.size - len(state.indicators)
        columns = jnp.r_[jnp.arange(fixed_count), fixed_count + batch]
        design = rows.transposed_design[columns]
        prior_sds = (prior.scale * prior.multiplier)[:, batch]
        gram = (design * rows.precision) @ design.T
        likelihood = CanonicalGaussian(design @ state.derivative + gram @ state.coefficients[columns], gram)
        prior_log_odds = prior.log_probability[1, batch] - prior.log_probability[0, batch]
        indicators = _sample_indicators(
            key, likelihood, prior_sds, prior_log_odds, state.indicators[batch], self.has_spike_variance
        )
        scales, conditional = _standardize_columns(likelihood, _select_by_indicator(prior_sds, indicators))
        standardized, is_accurate = draw_gaussian(conditional, solve_dense, normal(key, columns.shape))
        coefficients = scales * standardized
        return _BatchState(
            coefficients=state.coefficients.at[columns].set(coefficients),
            indicators=state.indicators.at[batch].set(indicators),
            standardized=state.standardized.at[batch].set(standardized[fixed_count:]),
            derivative=state.derivative - rows.precision * ((coefficients - state.coefficients[columns]) @ design),
            failures=state.failures + ~is_accurate,
        )


def _select_by_indicator(table: Array, indicators: Array) -> Array:
    return jnp.where(indicators == 1, table[1], table[0])


def _standardize_columns(likelihood: CanonicalGaussian, prior_sds: Array) -> tuple[Array, CanonicalGaussian]:
    """Write the last coefficients as `prior_sds` times standard normals.

    Returns:
        The scale of every column, and the product of `likelihood` and those standard normal priors.
    """
    column_count = len(likelihood.precision)
    fixed_count = column_count - len(prior_sds)
    scales = jnp.r_[jnp.ones(fixed_count), prior_sds]
    precision = scales[:, None] * likelihood.precision * scales + np.diag(np.arange(column_count) >= fixed_count)
    return scales, CanonicalGaussian(scales * likelihood.linear_term, precision)


def _sample_indicators(
    key: Array,
    likelihood: CanonicalGaussian,
    prior_sds: Array,
    prior_log_odds: Array,
    indicators: Array,
    has_spike_variance: bool,
) -> Array:
    """Return a Gibbs update of `indicators`, with all the coefficients of `likelihood` integrated out."""
    linear_term, gram = likelihood
    batch_size = len(indicators)
    fixed_count = len(gram) - batch_size
    variances = prior_sds**2
    is_slab_at_one = variances[1] >= variances[0]
    slab_sds = jnp.sqrt(jnp.abs(variances[1] - variances[0]))
    slab_precision = jnp.eye(batch_size) + slab_sds[:, None] * gram[fixed_count:, fixed_count:] * slab_sds
    slab_linear_term = slab_sds * linear_term[fixed_count:]
    if has_spike_variance or fixed_count:  # Integrate out the components that are always present.
        present = slice(None if has_spike_variance else fixed_count)
        spike_sds = jnp.sqrt(variances.min(0))[: batch_size * has_spike_variance]
        scales, system = _standardize_columns(
            CanonicalGaussian(linear_term[present], gram[present, present]), spike_sds
        )
        covariance_factor = compute_covariance_factor(system.precision)
        cross_term = (slab_sds[:, None] * gram[fixed_count:, present] * scales) @ covariance_factor
        slab_precision -= cross_term @ cross_term.T
        slab_linear_term -= cross_term @ (system.linear_term @ covariance_factor)
    is_active = _apply_sweep_operator(
        None,
        slab_precision,
        slab_linear_term,
        jnp.where(is_slab_at_one, prior_log_odds, -prior_log_odds),
        (indicators == 1) == is_slab_at_one,
        uniform(key, (batch_size,), stream=1),
    )
    return (is_active == is_slab_at_one).astype(indicators.dtype)


class _SweepState(NamedTuple):
    """The swept system. The last sweep is pending: it multiplies `matrix` by the mask and subtracts a rank-1 term."""

    matrix: Array
    pending_mask: Array
    pending_column: Array
    pending_row: Array
    vector: Array
    is_flipped: Array


@batch_on_last_axis
def _apply_sweep_operator(
    _: None, precision: Array, linear_term: Array, prior_log_odds: Array, is_active: Array, uniforms: Array
) -> Array:
    """Return which slab components are active after a Gibbs scan. Every array has chains on its last axis.

    Each indicator is drawn with the next one summed out, so that two correlated columns can be exchanged in one step.
    """
    batch_size = len(linear_term)
    thresholds = jnp.log(uniforms / (1 - uniforms))

    def compute_flip_log_odds(pivot: Array, entry: Array, index: Array) -> Array:
        """An active column has been swept, so its pivot is negative."""
        prior_term = jnp.where(is_active[index], -prior_log_odds[index], prior_log_odds[index])
        return (entry**2 / pivot - jnp.log(jnp.abs(pivot))) / 2 + prior_term

    def visit_column(iteration: Array, state: _SweepState) -> _SweepState:
        """The first pass over the columns sweeps the active ones, and the second draws the flips.

        A sweep is applied to the matrix in the next iteration. In this one, XLA would recompute the two vectors of the
        rank-1 term for each entry of the matrix.
        """
        j = iteration % batch_size
        k = jnp.minimum(j + 1, batch_size - 1)
        vector = state.vector
        matrix = state.pending_mask[:, None] * state.pending_mask * state.matrix
        matrix -= state.pending_column[:, None] * state.pending_row
        row = matrix[j]
        pivot = row[j]
        ratio = row[k] / pivot
        next_if_unchanged = compute_flip_log_odds(matrix[k, k], vector[k], k)
        next_if_flipped = compute_flip_log_odds(matrix[k, k] - ratio * row[k], vector[k] - ratio * vector[j], k)
        next_term = jnp.where(k > j, jax.nn.softplus(next_if_flipped) - jax.nn.softplus(next_if_unchanged), 0)
        log_odds = compute_flip_log_odds(pivot, vector[j], j) + next_term
        should_sweep = jnp.where(iteration < batch_size, is_active[j], log_odds > thresholds[j])

        is_pivot = jnp.arange(batch_size)[:, None] == j
        mask = jnp.where(is_pivot & should_sweep, 0.0, 1.0)
        column = jnp.where(is_pivot, -jnp.sign(pivot), row)
        scaled_row = jnp.where(should_sweep, column / pivot, 0)
        is_flipped = jnp.where(is_pivot, should_sweep, state.is_flipped)
        return _SweepState(matrix, mask, column, scaled_row, mask * vector - vector[j] * scaled_row, is_flipped)

    zeros = jnp.zeros_like(thresholds)
    is_flipped = jnp.broadcast_to(is_active, zeros.shape)
    state = _SweepState(precision + zeros, zeros + 1, zeros, zeros, linear_term + zeros, is_flipped)
    return is_active ^ lax.fori_loop(0, 2 * batch_size, visit_column, state).is_flipped
