"""A sparse design on the device, as the coordinates and the values of its nonzero entries."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxgibbs.linalg.batching import batch_on_last_axis, prevent_fusion
from jaxgibbs.linalg.tiling import RowTiling
from jaxgibbs.padding import pad_rows, round_up_to_bucket
from jaxgibbs.pytree import pytree, static


@pytree
class SparseTile:
    """One tile of a design, which multiplies a chain's vector from either side. Padding entries have the value 0."""

    row_indices: Any
    column_indices: Any
    values: Any
    shape: tuple[int, int] = static()
    is_sharded: bool = static(default=False)  # If so, `vmap` also runs over the tiles of the devices.

    @classmethod
    def stack_tiles(cls, design: sparse.csr_array, tiling: RowTiling) -> Self:
        """Return all tiles of `design`, stacked on a first axis."""
        tiles = [design[rows].tocoo() for rows in tiling.iterate_slices()]
        capacity = round_up_to_bucket(max(tile.nnz for tile in tiles))
        float_type = jnp.result_type(float)
        entries = [(x.row.astype(np.int32), x.col.astype(np.int32), x.data.astype(float_type)) for x in tiles]
        rows, columns, values = jax.tree.map(lambda *parts: np.stack([pad_rows(x, capacity) for x in parts]), *entries)
        return cls(rows, columns, values, (tiling.tile_size, design.shape[1]))

    def __matmul__(self, x: Array) -> Array:
        return x @ replace(
            self, row_indices=self.column_indices, column_indices=self.row_indices, shape=self.shape[::-1]
        )

    def __rmatmul__(self, rows: Array) -> Array:
        if self.is_sharded:
            return _multiply_from_left(self, rows[:, None])[:, 0]
        return batch_on_last_axis(_multiply_from_left)(self, rows)


def _multiply_from_left(tile: SparseTile, rows: Array) -> Array:
    gathered = prevent_fusion(prevent_fusion(rows)[tile.row_indices])  # Each index then copies one whole vector.
    return jax.ops.segment_sum(tile.values[:, None] * gathered, tile.column_indices, tile.shape[1])
