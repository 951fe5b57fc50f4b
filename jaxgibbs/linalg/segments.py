"""Segment sums. Regular patterns of segment IDs avoid the scatter, which is slow over many chains."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.pytree import pytree, static


@pytree
class Segments:
    """An assignment of rows to segments.

    A row whose ID is -1 is dropped, and a single ID applies to every row. If `segment_ids` is None, the rows are a
    raveled array of shape [repeat, segment_count, run_length].
    """

    segment_ids: Any
    segment_count: int = static()
    run_length: int = static(default=1)

    @classmethod
    def from_ids(cls, segment_ids: np.ndarray, segment_count: int) -> Self:
        """Store `segment_ids`, or only their pattern if it is regular."""
        segment_ids = np.ravel(segment_ids)
        run_length = int(np.argmax(np.r_[segment_ids, -1] != 0))
        if (
            run_length
            and not len(segment_ids) % (run_length * segment_count)
            and np.array_equal(segment_ids, np.arange(len(segment_ids)) // run_length % segment_count)
        ):
            return cls(None, segment_count, run_length)
        return cls(segment_ids.astype(np.int32), segment_count)

    def sum_rows(self, rows: Array) -> Array:
        """Sum the last axis of `rows` by segment."""
        batch_shape = rows.shape[:-1]
        if self.segment_ids is not None:
            rows = rows.sum(-1, keepdims=True) if len(self.segment_ids) == 1 else rows
            zeros = jnp.zeros((*batch_shape, self.segment_count), rows.dtype)
            return zeros.at[..., self.segment_ids].add(rows, mode="drop", wrap_negative_indices=False)
        if self.segment_count == 1:
            return (rows @ jnp.ones(rows.shape[-1]))[..., None]
        return rows.reshape(*batch_shape, -1, self.segment_count, self.run_length).sum((-3, -1))
