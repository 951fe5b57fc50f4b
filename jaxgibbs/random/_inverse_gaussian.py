"""Inverse Gaussian variates, by the transformation with two roots of Michael, Schucany and Haas (1976)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgibbs.random._normal import compute_normal_quantile
from jaxgibbs.random._uniform import Shape, promote_parameters, sample_uniform_streams


def compute_first_passage_time(z: Array, u: Array, level: Array, drift: Array) -> Array:
    """Transform a normal `z` and a uniform `u` to the time at which Brownian motion with `drift` reaches `level`.

    That time is inverse Gaussian, with the mean level / drift and the concentration level^2. The roots of
    |drift x - level| = |z| sqrt(x) are (level / r)^2 and (r / drift)^2, with r = |z| / 2 + sqrt(z^2 / 4 + level drift),
    and `u` selects one. This form has no subtraction, so rounding cannot make a draw negative.
    """
    product = level * drift
    r = jnp.abs(z) / 2 + jnp.sqrt(z * z / 4 + product)
    return jnp.square(jnp.where(u * (r * r + product) <= r * r, level / r, r / drift))


def inverse_gaussian(key: Array, mean: ArrayLike, concentration: ArrayLike, shape: Shape | None = None) -> Array:
    """Sample inverse Gaussian variates, whose variance is mean^3 / concentration.

    Args:
        key: PRNG key of any implementation.
        mean: Positive mean. Infinity gives the Lévy distribution.
        concentration: Positive shape parameter, often written lambda.
        shape: Shape of the result. The default is the broadcast shape of the parameters.

    Returns:
        The draws, with NaN where a parameter is not positive.

    Raises:
        ValueError: If the parameters do not broadcast to `shape`.
    """
    shape, (mean, concentration) = promote_parameters(shape, mean, concentration)
    return _sample_inverse_gaussian(key, mean, concentration, shape)


@jax.jit(static_argnames="shape")
def _sample_inverse_gaussian(key: Array, mean: Array, concentration: Array, shape: tuple[int, ...]) -> Array:
    score_uniform, root_uniform = sample_uniform_streams(key, 2, shape, mean.dtype)
    level = jnp.sqrt(concentration)
    draws = compute_first_passage_time(compute_normal_quantile(score_uniform), root_uniform, level, level / mean)
    draws = jnp.clip(draws, jnp.finfo(mean.dtype).tiny, jnp.finfo(mean.dtype).max)
    return jnp.where((mean > 0) & (concentration > 0), draws, jnp.nan)
