"""Padding of data-dependent lengths to a few bucket sizes, so that a fit to similar data reuses compiled programs."""

import math

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT_BYTES = 64


def round_up_to_bucket(length: int, buckets_per_doubling: int = 8, min_spacing: int = 1) -> int:
    """Return the smallest positive bucket size that is at least `length`.

    Args:
        length: The length to round up.
        buckets_per_doubling: The number of evenly spaced bucket sizes between consecutive powers of 2.
        min_spacing: The minimum difference between consecutive bucket sizes.
    """
    next_power_of_two = 1 << max(int(length) - 1, 0).bit_length()
    spacing = max(min_spacing, next_power_of_two // (2 * buckets_per_doubling))
    return max(1, -(-int(length) // spacing)) * spacing


def make_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros at an address that lets JAX use the array on a CPU without copying it."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def pad_rows(array: np.ndarray, row_count: int, fill_value: float = 0) -> np.ndarray:
    """Return a copy of `array` whose first axis is extended to `row_count` with `fill_value`."""
    result = make_aligned_zeros((row_count, *array.shape[1:]), array.dtype)
    result[len(array) :] = fill_value
    result[: len(array)] = array
    return result
