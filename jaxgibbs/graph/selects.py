"""Evaluation of a gather from a small table at latent indices, such as `mu[z]`, as a `select_n`.

A gather and its transpose copy one element at a time, whereas a select fuses with the surrounding arithmetic.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_CASE_COUNT = 16  # A select evaluates every case for every element.


def has_fill_value(params: Mapping[str, Any]) -> bool:
    """Return whether `params` are those of a gather that returns a value other than NaN for an index out of bounds."""
    fill_value = params.get("fill_value")
    return fill_value is not None and not np.isnan(fill_value)


def is_small_gather(table_shape: tuple[int, ...], params: Mapping[str, Any]) -> bool:
    """Return whether `gather_by_select` should evaluate the gather with `params`. It cannot apply a fill value."""
    return 0 < math.prod(_count_start_indices(table_shape, params)) <= _MAX_CASE_COUNT and not has_fill_value(params)


def get_gather_batch_axes(params: Mapping[str, Any], result_rank: int) -> list[int]:
    """Return the axes of a gather's result that correspond to axes of its indices."""
    return [axis for axis in range(result_rank) if axis not in params["dimension_numbers"].offset_dims]


def gather_by_select(table: Array, indices: Array, params: Mapping[str, Any], result_shape: tuple[int, ...]) -> Array:
    """Return `lax.gather(table, indices, **params)`, with indices that are out of bounds clipped."""
    dimensions = params["dimension_numbers"]
    start_counts = _count_start_indices(table.shape, params)
    batch_axes = get_gather_batch_axes(params, len(result_shape))
    batching_dims = dict(zip(dimensions.operand_batching_dims, dimensions.start_indices_batching_dims, strict=True))
    sizes = [table.shape[axis] if axis in batching_dims else size for axis, size in enumerate(params["slice_sizes"])]
    offset_axes = iter(dimensions.offset_dims)
    # The axis of the result for each axis of the table that is not collapsed.
    result_axes = [
        batch_axes[batching_dims[axis]] if axis in batching_dims else next(offset_axes)
        for axis in range(table.ndim)
        if axis not in dimensions.collapsed_slice_dims
    ]

    def build_case(start_indices: tuple[int, ...]) -> Array:
        starts = dict(zip(dimensions.start_index_map, start_indices, strict=True))
        window = table[tuple(slice(starts.get(axis, 0), starts.get(axis, 0) + size) for axis, size in enumerate(sizes))]
        permutation = sorted(range(len(result_axes)), key=result_axes.__getitem__)
        window = lax.squeeze(window, dimensions.collapsed_slice_dims).transpose(permutation)
        return lax.broadcast_in_dim(window, result_shape, sorted(result_axes))

    case_index: Array | int = 0
    for column, start_count in enumerate(start_counts):
        case_index = case_index * start_count + jnp.clip(indices[..., column].astype(jnp.int32), 0, start_count - 1)
    cases = [build_case(start_indices) for start_indices in itertools.product(*map(range, start_counts))]
    return lax.select_n(lax.broadcast_in_dim(case_index, result_shape, batch_axes), *cases)


def _count_start_indices(table_shape: tuple[int, ...], params: Mapping[str, Any]) -> list[int]:
    """Return the number of valid start indices along each indexed axis."""
    return [table_shape[axis] - params["slice_sizes"][axis] + 1 for axis in params["dimension_numbers"].start_index_map]
