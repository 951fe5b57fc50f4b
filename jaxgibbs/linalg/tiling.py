"""Tiles of rows, which bound the memory of a pass over a design, on the host and on the device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.padding import pad_rows

# The number of float32 values in a 512-bit vector.
_VECTOR_LENGTH = 16
_MIN_DIVISOR = 128


class RowTiling(NamedTuple):
    """Consecutive tiles of equal size. They may extend past the last row."""

    tile_count: int
    tile_size: int

    @classmethod
    def from_tile_size(cls, row_count: int, tile_size: int) -> Self:
        return cls(math.ceil(row_count / tile_size), tile_size)

    @classmethod
    def from_max_tile_size(cls, row_count: int, max_tile_size: int) -> Self:
        """Divide the rows evenly among the fewest tiles, and round the tile size up to whole vectors."""
        tile_count = math.ceil(row_count / max_tile_size)
        return cls(tile_count, _VECTOR_LENGTH * math.ceil(row_count / tile_count / _VECTOR_LENGTH))

    @classmethod
    def from_divisor(cls, row_count: int, max_tile_size: int) -> Self:
        """Divide the rows exactly among the fewest tiles, or use one tile if those would be very small."""
        sizes = range(min(max_tile_size, row_count), _MIN_DIVISOR - 1, -1)
        return cls.from_tile_size(row_count, next((size for size in sizes if not row_count % size), row_count))

    def iterate_slices(self) -> Iterator[slice]:
        return (slice(index * self.tile_size, (index + 1) * self.tile_size) for index in range(self.tile_count))

    def split_rows(self, rows: np.ndarray) -> np.ndarray:
        """Pad a vector with zeros, and reshape it to [tile, row]."""
        return pad_rows(rows, self.tile_count * self.tile_size).reshape(self)


def sum_tiles[Outputs: tuple[Array, ...]](
    function: Callable[..., Outputs],
    arguments: tuple[Any, ...],
    output_shapes: Sequence[tuple[int, ...]],
    shard_count: int,
) -> Outputs:
    """Sum `function` over tiles, on the device, in a loop that holds the intermediates of only one tile.

    Args:
        function: Maps one tile of `arguments` to a tuple of arrays.
        arguments: Pytrees whose leaves have tiles on the first axis.
        output_shapes: The shapes of the outputs of `function`.
        shard_count: The number of devices across which the tiles are sharded. Each device sums its tiles, and one
            collective adds the partial sums.
    """

    def add_tile(totals: tuple[Array, ...], tile: tuple[Any, ...]) -> tuple[tuple[Array, ...], None]:
        return jax.tree.map(jnp.add, totals, function(*tile)), None

    def sum_shard(tiles: tuple[Any, ...]) -> Any:
        return jax.lax.scan(add_tile, tuple(jnp.zeros(shape) for shape in output_shapes), tiles)[0]

    if shard_count == 1:
        return sum_shard(arguments)
    shards = jax.tree.map(lambda x: x.reshape(shard_count, -1, *x.shape[1:]), arguments)
    return jax.tree.map(lambda partial_sums: partial_sums.sum(0), jax.vmap(sum_shard)(shards))
