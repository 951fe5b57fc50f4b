"""Uniform variates on the open interval (0, 1), from which every other variate is computed."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxgibbs.random.keys import get_key_data

Shape = Sequence[int]

# The constants of Threefry-2x32.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_SCHEDULE_PARITY = np.uint32(0x1BD11BDA)


def apply_threefry(key_data: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """Return the two halves of the Threefry-2x32 hash (Salmon et al. 2011) of the 64-bit counters (high, low).

    This is JAX's default generator, unrolled. On a CPU, JAX lowers its version to a loop that XLA cannot fuse. The
    unrolled version fuses with the surrounding arithmetic into one vectorized pass, at a sixth of the cost.
    """
    subkeys = key_data[0], key_data[1], key_data[0] ^ key_data[1] ^ _KEY_SCHEDULE_PARITY
    high = high + subkeys[0]
    low = low + subkeys[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high = lax.add(high, low)
            low = lax.bitwise_xor(high, lax.bitwise_or(low << rotation, low >> (32 - rotation)))
        high = high + subkeys[block % 3]
        low = low + (subkeys[(block + 1) % 3] + np.uint32(block))
    return high, low


def uniform(key: Array, shape: Shape = (), dtype: DTypeLike = float, stream: ArrayLike = 0) -> Array:
    """Sample uniform variates on the open interval (0, 1).

    Args:
        key: PRNG key of any implementation.
        shape: Shape of the result.
        dtype: float32 or float64. The default is JAX's default floating-point type.
        stream: Non-negative integer. One key gives an independent array for each value.

    Returns:
        The draws, which are never 0 or 1.

    Raises:
        ValueError: If `shape` has 2^32 or more elements.
    """
    if math.prod(shape) >= 2**32:
        raise ValueError(f"shape is {tuple(shape)}, but one key gives fewer than 2^32 draws. Split the key.")
    return _sample_uniform(
        get_key_data(key), jnp.asarray(stream).astype(np.uint32), tuple(shape), jax.dtypes.canonicalize_dtype(dtype)
    )


@jax.jit(static_argnames=("shape", "dtype"))
def _sample_uniform(key_data: Array, stream: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    counter = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    # A high counter of 0 would repeat the bits from which `jax.random.split` makes its keys.
    return convert_bits_to_uniform(*apply_threefry(key_data, jnp.full(shape, stream + 1), counter), dtype)


def convert_bits_to_uniform(high: Array, low: Array, dtype: DTypeLike) -> Array:
    """Map random bits to the midpoint of one of 2^23 equal subintervals of (0, 1), or of 2^52 in float64."""
    if dtype == np.float64:
        return ((high >> 12).astype(dtype) * 2.0**32 + low.astype(dtype) + 0.5) * 2.0**-52
    return ((high >> 9).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-23


def sample_uniform_streams(key: Array, stream_count: int, shape: Shape, dtype: DTypeLike) -> list[Array]:
    """Return `stream_count` independent arrays of uniform variates."""
    return [uniform(key, shape, dtype, stream) for stream in range(stream_count)]


def promote_parameters(shape: Shape | None, *parameters: ArrayLike) -> tuple[tuple[int, ...], list[Array]]:
    """Return the shape of a draw, and its parameters in a common floating-point type of at least 32 bits."""
    arrays = [jnp.asarray(parameter) for parameter in parameters]
    dtype = jnp.promote_types(jnp.result_type(float, *arrays), jnp.float32)
    if all(array.weak_type or not jnp.issubdtype(array.dtype, jnp.floating) for array in arrays):
        dtype = jnp.result_type(float)
    parameter_shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if shape is not None and np.broadcast_shapes(parameter_shape, tuple(shape)) != tuple(shape):
        raise ValueError(f"Parameters of shape {parameter_shape} do not broadcast to shape={tuple(shape)}.")
    return parameter_shape if shape is None else tuple(shape), [array.astype(dtype) for array in arrays]
