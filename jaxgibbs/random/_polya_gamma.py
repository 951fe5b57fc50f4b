"""Polya-Gamma variates (Polson, Scott and Windle 2013), with no loop and no table look-up.

PG(b, c) has the shape b and the tilt c. Write a = sqrt(pi^2 + c^2). The density decays as exp(-b^2 / 8x) at 0 and as
exp(-a^2 x / 2) at infinity, so w = a sqrt(x) - b / (2 sqrt(x)) has normal tails. For b >= 1, a fitted polynomial maps a
normal score z to w. For b < 1, the distribution is exactly that of an inverse Gaussian plus a Poisson number of jumps,
and a polynomial gives the quantile function of the sum of the jumps. docs/variates.md states the errors.
"""

import math
from enum import IntEnum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.random._inverse_gaussian import compute_first_passage_time
from jaxgibbs.random._normal import MAX_FITTED_SCORE, compute_normal_quantile
from jaxgibbs.random._polynomials import evaluate_polynomial
from jaxgibbs.random._uniform import Shape, promote_parameters, sample_uniform_streams, uniform

_MAX_TILT = 1e18  # Its square is finite in float32.


class ShapeRange(IntEnum):
    """The nonzero values of b that a sampler supports. A wider range evaluates more polynomials."""

    UNIT = 0
    AT_LEAST_ONE = 1
    ANY = 2


def compute_tilt_rate(c: Array) -> Array:
    """Return a = sqrt(pi^2 + c^2)."""
    return jnp.sqrt(math.pi**2 + c * c)


def compute_score_coordinates(z: Array, scale: Array, c: Array) -> tuple[Array, Array]:
    """Map the score `z` and the tilt `c` to bounded variables, in which the corrections are nearly polynomial."""
    v = jnp.clip(z, -MAX_FITTED_SCORE, MAX_FITTED_SCORE) * scale
    return v * lax.rsqrt(1.5 + v * v), lax.rsqrt(20 + c * c)


def compute_mean(b: Array, c: Array) -> Array:
    """Return the mean of PG(b, c)."""
    c = jnp.maximum(jnp.abs(c), 1e-4)
    return b * jnp.tanh(c / 2) / (2 * c)


def invert_warp(v: Array) -> Array:
    """Return the x > 0 that solves sqrt(x) - 1 / (2 sqrt(x)) = v."""
    return jnp.square((v + jnp.sqrt(v * v + 2)) / 2)


def compute_unit_shape_quantile(z: Array, c: Array) -> Array:
    """Return the quantile Phi(z) of PG(1, c)."""
    scale = lax.rsqrt(compute_tilt_rate(c))
    w = z + scale * evaluate_polynomial("polya_gamma_unit", *compute_score_coordinates(z, scale, c))
    return scale * scale * invert_warp(scale * w)


def compute_large_shape_quantile(z: Array, b: Array, c: Array) -> Array:
    """Return the quantile Phi(z) of PG(b, c) for b >= 1.

    The warp is centered on the mean, so that the corrections stay bounded as b grows.
    """
    scale = lax.rsqrt(b * compute_tilt_rate(c))
    coordinates = compute_score_coordinates(z, scale, c)
    scale_correction = evaluate_polynomial("polya_gamma_stretch", *coordinates)
    shift = evaluate_polynomial("polya_gamma_shift", *coordinates, 1 / b)
    return 2 * compute_mean(b, c) * invert_warp(scale * (z * (1 + scale_correction) + scale * shift))


def compute_jump_probability(b: Array, c: Array) -> Array:
    """Return the probability that PG(b, c) has at least one jump."""
    rate = math.pi**2 / (2 * (compute_tilt_rate(c) + jnp.abs(c))) - jnp.log1p(jnp.exp(-jnp.abs(c)))
    return -jnp.expm1(-b * rate)


def compute_jump_coordinates(h: Array, b: Array, c: Array) -> tuple[Array, Array, Array]:
    """Map the half-normal score `h` and the parameters to the bounded variables of the jumps' polynomial."""
    scale = 1 / compute_tilt_rate(c)
    v = jnp.minimum(h, MAX_FITTED_SCORE) * scale
    return v * lax.rsqrt(0.1 + v * v), scale, b


def compute_jump_quantile(h: Array, b: Array, c: Array) -> Array:
    """Return the quantile 2 Phi(h) - 1 of the sum of the jumps, given that there is at least one."""
    correction = evaluate_polynomial("polya_gamma_jumps", *compute_jump_coordinates(h, b, c))
    return jnp.square(h * correction / compute_tilt_rate(c))


def compute_small_shape_variate(
    z: Array, root_uniform: Array, jump_uniform: Array, size_uniform: Array, b: Array, c: Array
) -> Array:
    """Transform a normal score and three uniform variates to a PG(b, c) variate, for b <= 1."""
    jump_sum = compute_jump_quantile(-compute_normal_quantile(size_uniform / 2), b, c)
    inverse_gaussian = compute_first_passage_time(z, root_uniform, b / 2, compute_tilt_rate(c))
    return inverse_gaussian + jnp.where(jump_uniform < compute_jump_probability(b, c), jump_sum, 0)


def find_shape_range(b: np.ndarray) -> ShapeRange:
    """Return the narrowest range that contains every positive element of `b`."""
    positive = b[b > 0]
    return ShapeRange(int(np.any(positive != 1)) + int(np.any(positive < 1)))


def sample_polya_gamma(key: Array, b: Array, c: Array, shape: tuple[int, ...], shape_range: ShapeRange) -> Array:
    """Sample an array of shape `shape` from PG(b, c), where each element of `b` is 0 or in `shape_range`."""
    c = jnp.clip(c, -_MAX_TILT, _MAX_TILT)
    z = compute_normal_quantile(uniform(key, shape, c.dtype))
    omega = compute_unit_shape_quantile(z, c)
    if shape_range != ShapeRange.UNIT:
        omega = jnp.where(b == 1, omega, compute_large_shape_quantile(z, jnp.maximum(b, 1), c))
    if shape_range == ShapeRange.ANY:
        _, root_uniform, jump_uniform, size_uniform = sample_uniform_streams(key, 4, shape, c.dtype)
        small_omega = compute_small_shape_variate(z, root_uniform, jump_uniform, size_uniform, jnp.minimum(b, 1), c)
        omega = jnp.where(b < 1, jnp.maximum(small_omega, jnp.finfo(c.dtype).tiny), omega)
    return jnp.where(b > 0, omega, jnp.where(b == 0, 0, jnp.nan))


def polya_gamma(key: Array, b: ArrayLike, c: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample Pólya-Gamma variates, PG(b, c).

    Args:
        key: PRNG key of any implementation.
        b: Shape parameter: any real number that is not negative.
        c: Tilt parameter: any real number.
        shape: Shape of the result. The default is the broadcast shape of the parameters.

    Returns:
        The draws, with 0 where `b` is 0, and NaN where `b` is negative or NaN.

    Raises:
        ValueError: If the parameters do not broadcast to `shape`.
    """
    shape, (b, c) = promote_parameters(shape, b, c)
    return _dispatch_on_shape_range(key, b, c, shape)


@jax.jit(static_argnames="shape")
def _dispatch_on_shape_range(key: Array, b: Array, c: Array, shape: tuple[int, ...]) -> Array:
    """Select the cheapest sampler for `b` at run time, as `find_shape_range` does on the host."""
    range_index = jnp.any((b > 0) & (b != 1)).astype(int) + jnp.any((b > 0) & (b < 1))
    samplers = [partial(sample_polya_gamma, shape=shape, shape_range=shape_range) for shape_range in ShapeRange]
    return lax.switch(range_index, samplers, key, b, c)
