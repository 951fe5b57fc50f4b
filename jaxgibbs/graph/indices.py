"""Detection of constant indices that are out of bounds, which JAX would silently clamp or drop."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from jaxgibbs.graph.nodes import Node, find_all_ancestors
from jaxgibbs.graph.program import fold_constants


class OutOfBoundsIndex(NamedTuple):
    """The index `value`, used on an axis of `array` that has `size` entries."""

    value: int
    size: int
    array: Node


class _IndexedAxis(NamedTuple):
    axis: int
    slice_size: int
    start_indices: np.ndarray


def find_constant_index_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return the ancestors of `roots` that read or write at constant indices and have no explicit `mode`."""
    return [
        node
        for node in find_all_ancestors(roots)
        if _assumes_valid_indices(node) and not any(operand.inputs for operand in get_index_operands(node))
    ]


def get_index_operands(node: Node) -> tuple[Node, ...]:
    return node.operands[1:] if _get_primitive_name(node) == "dynamic_slice" else node.operands[1:2]


def find_out_of_bounds_index(root: Node) -> OutOfBoundsIndex | None:
    """Return the first constant index that is out of bounds in the computation of `root`, or None."""
    nodes = find_constant_index_nodes([root])
    fold_constants(operand for node in nodes for operand in get_index_operands(node))
    for node in nodes:
        array = node.operands[0]
        for axis, slice_size, indices in _iterate_indexed_axes(node):
            axis_size = array.shape[axis]
            if indices.size and indices.max() > axis_size - slice_size:
                return OutOfBoundsIndex(int(indices.max()), axis_size, array)
            if indices.size and indices.min() < 0:
                # Indexing has already added the axis size to a negative index, but segment_sum has not.
                wraparound = 0 if _get_primitive_name(node) == "scatter-add" else axis_size
                return OutOfBoundsIndex(int(indices.min()) - wraparound, axis_size, array)
    return None


def _get_primitive_name(node: Node) -> str:
    """Unlike `Node.kind`, this names the primitive of a constant too."""
    return node.operation.primitive.name if node.operation else ""


def _assumes_valid_indices(node: Node) -> bool:
    if node.operation and node.operation.allows_out_of_bounds:
        return False
    name = _get_primitive_name(node)
    mode = node.params.get("mode")
    if name == "gather":
        fill_value = node.params["fill_value"]
        fills_nan = mode == GatherScatterMode.FILL_OR_DROP and fill_value is not None and bool(np.isnan(fill_value))
        return fills_nan or mode == GatherScatterMode.PROMISE_IN_BOUNDS
    is_unclipped_scatter = name in ("scatter", "scatter-add") and mode != GatherScatterMode.CLIP
    # Constants are exempt, because functions of jax.numpy rely on dropped and clamped indices to compute them.
    return bool(node.inputs) and (is_unclipped_scatter or name == "dynamic_slice")


def _iterate_indexed_axes(node: Node) -> Iterator[_IndexedAxis]:
    name = _get_primitive_name(node)
    if name == "dynamic_slice":
        for axis, start in enumerate(get_index_operands(node)):
            yield _IndexedAxis(axis, node.params["slice_sizes"][axis], start.value)
        return
    dimensions = node.params["dimension_numbers"]
    axes = dimensions.start_index_map if name == "gather" else dimensions.scatter_dims_to_operand_dims
    for column, axis in enumerate(axes):
        slice_size = node.params["slice_sizes"][axis] if name == "gather" else 1
        yield _IndexedAxis(axis, slice_size, node.operands[1].value[..., column])
