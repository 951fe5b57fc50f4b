"""Distributions that NumPyro does not provide."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import gammaln, ndtr
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from jaxgibbs.random import normal
from jaxgibbs.random._normal import compute_log_cdf, compute_log_interval_probability, compute_quantile_below

__all__ = ["MultivariateProbit", "OrderedProbit", "Probit"]

# Replaces an infinite bound: a standard normal never reaches it, and its square is finite in float32.
LARGE_BOUND = 1e9
# The size and the multiplier of the Korobov lattice on which `MultivariateProbit.log_prob` integrates.
_LATTICE_SIZE = 512
_LATTICE_MULTIPLIER = 149


class Probit(dist.Distribution):
    """The number of successes in `total_count` trials, each with the probability Phi(predictor).

    Unlike that of `Bernoulli(probs=ndtr(predictor))`, its log-density is accurate far into both tails.

    Args:
        predictor: The linear predictor, on the scale of a standard normal.
        total_count: The number of trials.
        validate_args: Whether NumPyro validates the parameters and the values of `log_prob`.

    Raises:
        ValueError: If validation is enabled and a parameter violates its constraint.
    """

    arg_constraints: ClassVar = {"predictor": constraints.real, "total_count": constraints.nonnegative_integer}

    def __init__(self, predictor: ArrayLike, total_count: ArrayLike = 1, *, validate_args: bool | None = None) -> None:
        self.predictor, self.total_count = promote_shapes(predictor, total_count)
        batch_shape = lax.broadcast_shapes(jnp.shape(predictor), jnp.shape(total_count))
        super().__init__(batch_shape=batch_shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The integers from 0 to `total_count`."""
        return constraints.integer_interval(0, self.total_count)

    @property
    def probs(self) -> Array:
        """The success probability of one trial."""
        return ndtr(jnp.asarray(self.predictor, float))

    @property
    def mean(self) -> Array:
        """The expected number of successes."""
        return jnp.broadcast_to(self.total_count * self.probs, self.batch_shape)

    @property
    def variance(self) -> Array:
        """The variance of the number of successes."""
        return self.mean * ndtr(-jnp.asarray(self.predictor, float))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw from the distribution.

        Args:
            key: A JAX PRNG key.
            sample_shape: The leading shape of the independent draws.

        Returns:
            An array of shape `sample_shape + batch_shape + event_shape`.
        """
        return dist.BinomialProbs(self.probs, self.total_count).sample(key, sample_shape)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """Return the log-probability of `value`.

        Args:
            value: Numbers of successes.

        Returns:
            An array whose shape is the broadcast of `value` and `batch_shape`.
        """
        predictor = jnp.asarray(self.predictor, float)
        successes = jnp.asarray(value, float)
        failures = self.total_count - successes
        log_choose = gammaln(successes + failures + 1) - gammaln(successes + 1) - gammaln(failures + 1)
        return log_choose + successes * compute_log_cdf(predictor) + failures * compute_log_cdf(-predictor)


class OrderedProbit(dist.Distribution):
    """The number of `cutpoints` that a normal with the mean `predictor` and unit variance exceeds.

    It is NumPyro's `OrderedLogistic` with the probit link.

    Args:
        predictor: The mean of the latent normal.
        cutpoints: Increasing thresholds, on the last axis. K cutpoints define the categories 0 to K.
        validate_args: Whether NumPyro validates the parameters and the values of `log_prob`.

    Raises:
        ValueError: If validation is enabled and a parameter violates its constraint.
    """

    arg_constraints: ClassVar = {"predictor": constraints.real, "cutpoints": constraints.ordered_vector}

    def __init__(self, predictor: ArrayLike, cutpoints: ArrayLike, *, validate_args: bool | None = None) -> None:
        expanded, self.cutpoints = promote_shapes(jnp.expand_dims(predictor, -1), jnp.asarray(cutpoints, float))
        self.predictor = expanded[..., 0]
        batch_shape = lax.broadcast_shapes(self.predictor.shape, self.cutpoints.shape[:-1])
        super().__init__(batch_shape=batch_shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The integers from 0 to the number of cutpoints."""
        return constraints.integer_interval(0, self.cutpoints.shape[-1])

    @property
    def probs(self) -> Array:
        """The probability of each category, on the last axis."""
        return jnp.diff(ndtr(self.cutpoints - self.predictor[..., None]), prepend=0.0, append=1.0)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw from the distribution.

        Args:
            key: A JAX PRNG key.
            sample_shape: The leading shape of the independent draws.

        Returns:
            An array of shape `sample_shape + batch_shape + event_shape`.
        """
        utility = self.predictor + normal(key, sample_shape + self.batch_shape)
        return jnp.sum(utility[..., None] > self.cutpoints, -1)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """Return the log-probability of `value`.

        Args:
            value: Categories, counted from 0.

        Returns:
            An array whose shape is the broadcast of `value` and `batch_shape`.
        """
        lower, upper = get_category_bounds(self.cutpoints, jnp.asarray(value), LARGE_BOUND)
        return compute_log_interval_probability(lower - self.predictor, upper - self.predictor)


def get_category_bounds(cutpoints: Array, category: Array, outer_bound: float) -> tuple[Array, Array]:
    """Return the cutpoints below and above each `category`. The end categories extend to -/+ `far`."""
    cutpoint_count = cutpoints.shape[-1]

    def select_cutpoint(index: Array) -> Array:
        one_hot = jax.nn.one_hot(index, cutpoint_count)
        return one_hot @ cutpoints.ravel() if cutpoints.size == cutpoint_count else jnp.sum(one_hot * cutpoints, -1)

    category = category.astype(int)
    lower = select_cutpoint(category - 1) - outer_bound * (category == 0)
    return lower, select_cutpoint(category) + outer_bound * (category == cutpoint_count)


class MultivariateProbit(dist.Distribution):
    """The vector that indicates which elements of a multivariate normal are positive.

    jaxgibbs samples its posterior exactly. `log_prob` is an integral, which it approximates by the recursion of Geweke,
    Hajivassiliou and Keane on a fixed lattice. The error is about 0.001 for three outcomes and 0.01 for six.

    Args:
        loc: The mean of the latent normal, with outcomes on the last axis.
        scale_tril: The Cholesky factor of its covariance, which is usually a correlation matrix.
        validate_args: Whether NumPyro validates the parameters and the values of `log_prob`.

    Raises:
        ValueError: If validation is enabled and a parameter violates its constraint.
    """

    arg_constraints: ClassVar = {"loc": constraints.real_vector, "scale_tril": constraints.lower_cholesky}
    support = constraints.independent(constraints.boolean, 1)

    def __init__(self, loc: ArrayLike, scale_tril: ArrayLike, *, validate_args: bool | None = None) -> None:
        expanded, self.scale_tril = promote_shapes(jnp.expand_dims(loc, -1), jnp.asarray(scale_tril, float))
        self.loc = expanded[..., 0]
        shape = lax.broadcast_shapes(self.loc.shape, self.scale_tril.shape[:-1])
        super().__init__(batch_shape=shape[:-1], event_shape=shape[-1:], validate_args=validate_args)

    @property
    def mean(self) -> Array:
        """The marginal probability that each outcome is 1."""
        return jnp.broadcast_to(ndtr(self.loc / jnp.linalg.norm(self.scale_tril, axis=-1)), self.shape())

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw from the distribution.

        Args:
            key: A JAX PRNG key.
            sample_shape: The leading shape of the independent draws.

        Returns:
            An array of shape `sample_shape + batch_shape + event_shape`.
        """
        noise = normal(key, self.shape(sample_shape))
        return (self.loc + jnp.sum(self.scale_tril * noise[..., None, :], -1) > 0).astype(int)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        """Return the approximate log-probability of `value`.

        Args:
            value: Zeros and ones, with outcomes on the last axis.

        Returns:
            An array whose shape is the broadcast of the leading axes of `value` and `batch_shape`.
        """
        signs = 2 * jnp.asarray(value, float) - 1
        loc = jnp.broadcast_to(self.loc, self.shape())
        variates: list[Array] = []
        log_weights: Any = 0
        for j, uniforms in enumerate(_make_lattice(self.event_shape[0])):
            row = self.scale_tril[..., j, :, None]
            sign = signs[..., j, None]
            mean = loc[..., j, None] + sum(row[..., i, :] * variate for i, variate in enumerate(variates))
            bound = sign * mean / row[..., j, :]
            log_weights += compute_log_cdf(bound)
            variates.append(-sign * compute_quantile_below(jnp.asarray(uniforms), bound))
        return jax.nn.logsumexp(log_weights, -1) - np.log(log_weights.shape[-1])


def _make_lattice(dimension: int) -> np.ndarray:
    """Return a Korobov lattice after the tent transform, of shape [coordinate, point]."""
    generator = np.array([pow(_LATTICE_MULTIPLIER, j, _LATTICE_SIZE) for j in range(dimension)])
    points = (np.outer(generator, np.arange(_LATTICE_SIZE)) + 0.25) / _LATTICE_SIZE % 1
    return np.abs(2 * points - 1)
