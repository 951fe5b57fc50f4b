"""Gamma variates by inversion of the CDF, with no rejection loop."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.random._normal import MAX_FITTED_SCORE, compute_normal_quantile
from jaxgibbs.random._polynomials import evaluate_polynomial
from jaxgibbs.random._uniform import Shape, promote_parameters, sample_uniform_streams


def compute_log_ratio(z: Array, a: Array) -> Array:
    """Return log(x / a), where x is the quantile Phi(z) of Gamma(a, 1) and a >= 1.

    It is s z + s^2 P(z, s), for the scale s = 1 / sqrt(a) and a fitted polynomial P.
    """
    scale = lax.rsqrt(a)
    return scale * (z + scale * evaluate_polynomial("gamma", jnp.clip(z, -MAX_FITTED_SCORE, MAX_FITTED_SCORE), scale))


@jax.jit(static_argnames="shape")
def _sample_scale_and_log_ratio(key: Array, a: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return a draw x as (scale, log(x / scale)). For a < 1, it uses Gamma(a) = Gamma(a + 1) U^(1 / a)."""
    score_uniform, boost_uniform = sample_uniform_streams(key, 2, shape, a.dtype)
    boosted_a = jnp.where(a < 1, a + 1, a)
    log_ratio = compute_log_ratio(compute_normal_quantile(score_uniform), boosted_a)
    log_ratio += jnp.where(a < 1, jnp.log(boost_uniform) / a, 0)
    return boosted_a, jnp.where(a > 0, log_ratio, jnp.nan)


def log_gamma(key: Array, a: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample the logarithm of Gamma(a, 1) variates, which is finite even where the variates would underflow.

    Args:
        key: PRNG key of any implementation.
        a: Positive shape parameter.
        shape: Shape of the result. The default is the shape of `a`.

    Returns:
        The draws, with NaN where `a <= 0`.

    Raises:
        ValueError: If `a` does not broadcast to `shape`.
    """
    shape, (a,) = promote_parameters(shape, a)
    scale, log_ratio = _sample_scale_and_log_ratio(key, a, shape)
    return jnp.log(scale) + log_ratio


def gamma(key: Array, a: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample Gamma(a, 1) variates.

    Args:
        key: PRNG key of any implementation.
        a: Positive shape parameter.
        shape: Shape of the result. The default is the shape of `a`.

    Returns:
        The draws, with NaN where `a <= 0`. A draw that would underflow is the smallest positive normal float.

    Raises:
        ValueError: If `a` does not broadcast to `shape`.
    """
    shape, (a,) = promote_parameters(shape, a)
    scale, log_ratio = _sample_scale_and_log_ratio(key, a, shape)
    return jnp.maximum(scale * jnp.exp(log_ratio), jnp.finfo(a.dtype).tiny)
