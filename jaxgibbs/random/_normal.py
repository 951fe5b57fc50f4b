"""The standard normal's CDF, quantile function and truncated variates, all accurate in the far tails."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxgibbs.random._polynomials import evaluate_polynomial
from jaxgibbs.random._uniform import Shape, promote_parameters, uniform

# The polynomial fits cover the normal scores that a float32 uniform can give. Beyond them, a correction is constant.
MAX_FITTED_SCORE = 5.5
_NARROW_WIDTH = 1e-2  # On a shorter interval, the density is approximated as exponential.
_MAX_BOUND = 1e15  # Bounds are clipped to this, so that their squares are finite in float32.


def compute_log_near_one(total: Array, excess: Array) -> Array:
    """Return log(total) for total = 1 + excess. It is accurate for a tiny `excess`, and cheaper than `log1p`."""
    series = excess * (1 - excess * (1 / 2 - excess / 3))
    return jnp.where(jnp.abs(excess) < jnp.finfo(total.dtype).eps ** 0.25 / 2, series, jnp.log(total))


def compute_tail_coordinate(x: Array) -> Array:
    """Map x >= 0 to the bounded variable of the tail probability's polynomial."""
    return 4 / (4 + x)


def compute_quantile_coordinate(w: Array) -> Array:
    """Map w = -log(4p(1 - p)) to the bounded variable of the quantile function's polynomial."""
    return lax.rsqrt(w + 6)


def _compute_scaled_tail(x: Array) -> Array:
    """Return Phi(-x) exp(x^2 / 2) for x >= 0, with no underflow or cancellation."""
    t = compute_tail_coordinate(x)
    return t * evaluate_polynomial(f"normal_tail_{x.dtype}", t)


class _FactoredCDF(NamedTuple):
    """Phi(x) = mantissa * exp(-exponent), and complement = 1 - Phi(x)."""

    mantissa: Array
    exponent: Array
    complement: Array


def _factor_cdf(x: Array) -> _FactoredCDF:
    is_positive = x > 0
    scaled_tail = _compute_scaled_tail(jnp.where(is_positive, x, -x))
    half_square = x * x / 2
    tail = scaled_tail * jnp.exp(-half_square)
    return _FactoredCDF(
        mantissa=jnp.where(is_positive, 1 - tail, scaled_tail),
        exponent=jnp.where(is_positive, 0, half_square),
        complement=jnp.where(is_positive, tail, 1 - tail),
    )


def compute_log_cdf_and_derivative(x: Array) -> tuple[Array, Array]:
    """Return log Phi(x) and its derivative phi(x) / Phi(x)."""
    cdf = _factor_cdf(x)
    scaled_density = jnp.where(x > 0, jnp.exp(-(x * x / 2)), 1) / math.sqrt(2 * math.pi)
    return compute_log_near_one(cdf.mantissa, -cdf.complement) - cdf.exponent, scaled_density / cdf.mantissa


@jax.custom_jvp
def compute_log_cdf(x: Array) -> Array:
    """Return log Phi(x), with derivatives that are finite in the far tail."""
    return compute_log_cdf_and_derivative(x)[0]


@compute_log_cdf.defjvp
def _compute_log_cdf_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, derivative = compute_log_cdf_and_derivative(*primals)
    return value, derivative * tangents[0]


def compute_log_interval_probability(lower: Array, upper: Array) -> Array:
    """Return log(Phi(upper) - Phi(lower)), for finite bounds."""
    is_mirrored = lower > -upper
    lower_log_cdf = compute_log_cdf(jnp.where(is_mirrored, -upper, lower))
    upper_log_cdf = compute_log_cdf(jnp.where(is_mirrored, -lower, upper))
    return upper_log_cdf + jnp.log(-jnp.expm1(lower_log_cdf - upper_log_cdf))


def _invert_cdf(x: Array, w: Array) -> Array:
    """Return the quantile of p from x = 2p - 1 and w = -log(4p(1 - p)), the variables of Giles (2012)."""
    z = x * evaluate_polynomial("normal_quantile", compute_quantile_coordinate(w)) * jnp.sqrt(w + 6)
    if z.dtype == jnp.float64:  # One Newton step on the smaller tail squares the error of the fit.
        log_cdf, derivative = compute_log_cdf_and_derivative(-jnp.abs(z))
        z = z + jnp.sign(z) * (log_cdf + w + jnp.log(2 + 2 * jnp.abs(x))) / derivative
    return z


def compute_normal_quantile(u: Array) -> Array:
    """Return the quantile `u` of the standard normal."""
    return _invert_cdf(2 * u - 1, -jnp.log(4 * u * (1 - u)))


def compute_quantile_below(u: Array, upper: Array) -> Array:
    """Return the quantile `u` of a standard normal that is truncated to (-inf, upper]."""
    cdf = _factor_cdf(upper)
    survival = (1 - u) + u * cdf.complement
    return jnp.minimum(_invert_cdf(1 - 2 * survival, cdf.exponent - jnp.log(4 * u * cdf.mantissa * survival)), upper)


def compute_quantile_between(u: Array, lower: Array, upper: Array) -> Array:
    """Return the quantile `u` of a standard normal that is truncated to [lower, upper].

    An interval with a positive midpoint is mirrored for accuracy, and the result is then the quantile 1 - u.
    """
    is_mirrored = lower > -upper
    low = jnp.where(is_mirrored, -upper, lower)
    high = jnp.where(is_mirrored, -lower, upper)
    finite_low = jnp.clip(low, -_MAX_BOUND, _MAX_BOUND)
    finite_high = jnp.clip(high, -_MAX_BOUND, _MAX_BOUND)

    width = finite_high - finite_low
    midpoint = (finite_high + finite_low) / 2
    exponent = jnp.where(finite_high > 0, -finite_low * finite_low / 2, width * midpoint)
    cdf_ratio = _factor_cdf(finite_low).mantissa / _factor_cdf(finite_high).mantissa * jnp.exp(exponent)
    probability = jnp.minimum(cdf_ratio + u * (1 - cdf_ratio), 1 - jnp.finfo(u.dtype).epsneg)
    wide_quantile = compute_quantile_below(probability, finite_high)

    # On a narrow interval the two CDF values cancel, but the density is exponential to O(width^2).
    rate = jnp.maximum(-midpoint, 1e-12)
    narrow_quantile = finite_high + jnp.log1p((1 - u) * jnp.expm1(-rate * width)) / rate

    quantile = jnp.clip(jnp.where(width < _NARROW_WIDTH, narrow_quantile, wide_quantile), low, high)
    return jnp.where(lower <= upper, jnp.where(is_mirrored, -quantile, quantile), jnp.nan)


def normal(key: Array, shape: Shape = (), dtype: DTypeLike = float) -> Array:
    """Sample standard normal variates.

    Args:
        key: PRNG key of any implementation.
        shape: Shape of the result.
        dtype: float32 or float64. The default is JAX's default floating-point type.

    Returns:
        The draws.

    Raises:
        ValueError: If `shape` has 2^32 or more elements.
    """
    return compute_normal_quantile(uniform(key, shape, dtype))


def truncated_normal(key: Array, lower: ArrayLike, upper: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample standard normal variates that are truncated to [lower, upper].

    Args:
        key: PRNG key of any implementation.
        lower: Lower bound, which may be -inf.
        upper: Upper bound, which may be inf.
        shape: Shape of the result. The default is the broadcast shape of the bounds.

    Returns:
        The draws, with NaN where `lower > upper`.

    Raises:
        ValueError: If the bounds do not broadcast to `shape`.
    """
    shape, (lower, upper) = promote_parameters(shape, lower, upper)
    return _sample_truncated_normal(key, lower, upper, shape)


@jax.jit(static_argnames="shape")
def _sample_truncated_normal(key: Array, lower: Array, upper: Array, shape: tuple[int, ...]) -> Array:
    return compute_quantile_between(uniform(key, shape, lower.dtype), lower, upper)
