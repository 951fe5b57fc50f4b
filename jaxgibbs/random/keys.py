"""Conversion of seeds to PRNG keys, and loop-free derivation of keys from a key."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.errors import ModelError

Seed = int | np.integer | Array | np.ndarray
_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)  # odd, so invertible modulo 2^32


def get_seed_data(seed: Seed) -> np.ndarray:
    """Return a seed as a uint32 array. An integer and the legacy or typed key made from it give the same array.

    Raises:
        ModelError: If `seed` is neither an integer of at most 64 bits nor a single key.
    """
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    array = np.asarray(seed)
    if array.dtype.kind in "iu" and array.ndim == 0:
        return np.array(divmod(int(array) % 2**64, 2**32), np.uint32)
    if array.dtype != np.uint32 or array.shape not in ((2,), (4,)):
        raise ModelError(f"seed must be an int of at most 64 bits or one JAX key, not {seed!r}.")
    return array


def wrap_key_data(key_data: Array | np.ndarray) -> Array:
    """Return the Threefry keys for a uint32 array of shape [..., 2]."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")  # type: ignore[arg-type]


def get_key_data(key: Array) -> Array:
    """Return the two uint32 values of a Threefry key, or draw two from a key of another implementation."""
    key_data = jax.random.key_data(key)
    return key_data if key_data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def fold_in(key: Array, index: Array | int) -> Array:
    """Derive a key from `key` and `index`. It replaces `jax.random.fold_in`, which compiles to a loop on a CPU.

    Threefry gives independent bits for any two distinct keys (Salmon et al. 2011), so no hash is needed. The map is
    affine and bijective for each `index`, and the maps of two indices do not commute.
    """
    first, second = get_key_data(key)
    counter = jnp.asarray(index).astype(np.uint32) + 1
    first += second * _MULTIPLIERS[0] + counter * _MULTIPLIERS[1]
    return wrap_key_data(jnp.stack([first, second + first * _MULTIPLIERS[2] + counter * _MULTIPLIERS[3]]))


def split_key(key: Array, key_count: int) -> Array:
    """Derive `key_count` keys from `key`. It replaces `jax.random.split`, as `fold_in` replaces its namesake."""
    return jax.vmap(fold_in, (None, 0))(key, jnp.arange(key_count))


def make_key(seed: Seed) -> Array:
    """Return the Threefry key for a user's seed, hashed by NumPy's `SeedSequence`."""
    return wrap_key_data(np.random.SeedSequence(get_seed_data(seed)).generate_state(2))
