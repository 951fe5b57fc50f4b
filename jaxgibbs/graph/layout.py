"""The arrangement of several sites in one vector."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.pytree import pytree, static


@pytree
class Layout:
    """The names and shapes of arrays that are raveled and concatenated into one vector, in that order."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...] = static()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shapes)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    def flatten_values(self, values: Mapping[str, Array]) -> Array:
        return jnp.concatenate([jnp.ravel(values[name]) for name in self.names] or [jnp.zeros(0)])

    def unflatten_vector(self, vector: Array | np.ndarray) -> dict[str, Any]:
        """Split the last axis of `vector` into named arrays of the same type. Leading axes are batch axes."""
        values = {}
        start = 0
        for name, shape in self.shapes:
            stop = start + math.prod(shape)
            values[name] = vector[..., start:stop].reshape(vector.shape[:-1] + shape)
            start = stop
        return values
