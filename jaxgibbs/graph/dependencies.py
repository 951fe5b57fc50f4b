"""Sparsity detection: which elements of an input each element of a node depends on.

A dependency pattern is an integer array [*node.shape, column] of flat indices into the input, padded with -1. Patterns
are propagated through one primitive at a time. That represents `u[group]` by one index for each row, and proves the
conditional independence that vectorized updates require.
"""

import math

import numpy as np

from jaxgibbs.graph.affine import COPY_PRIMITIVES
from jaxgibbs.graph.nodes import Node, Operation, find_ancestors, make_constant, make_result
from jaxgibbs.graph.program import evaluate_constant, fold_constants
from jaxgibbs.graph.selects import get_gather_batch_axes

MAX_DEPENDENCY_COUNT = 8  # for each element. A node with more dependencies is treated as dense.
ELEMENTWISE_PRIMITIVES = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "pow", "integer_pow", "square"),
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "atan", "erf", "erfc"),
    *("lgamma", "digamma", "clamp", "convert_element_type", "is_finite", "floor", "ceil", "round", "rem"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "stop_gradient", "select_n"),
}
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"}


def compute_dependency_pattern(root: Node, input_name: str) -> np.ndarray | None:
    """Return the dependency pattern of `root` on the input `input_name`.

    Returns:
        The pattern, with each element's indices in decreasing order. None if some element may depend on more than
        `MAX_DEPENDENCY_COUNT` elements of the input.
    """
    nodes = find_ancestors([root], inline=True)
    fold_constants(nodes)
    patterns: dict[Node, np.ndarray] = {}
    for node in nodes:
        if input_name not in node.inputs:
            patterns[node] = np.broadcast_to(np.int32(-1), (*node.shape, 1))
        elif node.inlined_body:
            patterns[node] = patterns[node.inlined_body]
        elif node.kind == "input":
            patterns[node] = np.arange(math.prod(node.shape), dtype=np.int32).reshape(*node.shape, 1)
        elif (pattern := _propagate_patterns(node, [patterns[operand] for operand in node.operands])) is None:
            return None
        else:
            patterns[node] = _remove_duplicates(pattern)
            if patterns[node].shape[-1] > MAX_DEPENDENCY_COUNT:
                return None
    return patterns[root]


def _remove_duplicates(pattern: np.ndarray) -> np.ndarray:
    """Return `pattern` with each element's distinct indices in decreasing order, in as few columns as possible."""
    if pattern.shape[-1] == 1:
        return pattern
    indices = np.sort(pattern, axis=-1)
    indices[..., :-1][indices[..., :-1] == indices[..., 1:]] = -1
    indices = np.sort(indices, axis=-1)[..., ::-1]
    return indices[..., : max(1, int((indices >= 0).sum(-1).max(initial=0)))]


def _merge_axes(pattern: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Return the pattern of a reduction over `axes`, by moving those axes into the column axis."""
    pattern = np.moveaxis(pattern, axes, range(-1 - len(axes), -1))
    return pattern.reshape(*pattern.shape[: -1 - len(axes)], math.prod(pattern.shape[-1 - len(axes) :]))


def _concatenate_patterns(patterns: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the union of `patterns`, each broadcast to a node of `shape`."""
    return np.concatenate([np.broadcast_to(pattern, (*shape, pattern.shape[-1])) for pattern in patterns], axis=-1)


def _propagate_patterns(node: Node, patterns: list[np.ndarray]) -> np.ndarray | None:
    """Return the pattern of `node` from the `patterns` of its operands, or None if it has too many columns."""
    if node.kind in COPY_PRIMITIVES:
        source_indices = range(len(patterns))[COPY_PRIMITIVES[node.kind]]
        if not any(operand.inputs for index, operand in enumerate(node.operands) if index not in source_indices):
            return _propagate_copy(node, patterns, source_indices)
    if node.kind == "gather":
        return _propagate_latent_gather(node, *patterns)
    if node.kind in ELEMENTWISE_PRIMITIVES:
        return _concatenate_patterns(patterns, node.shape)
    if node.kind in _REDUCTIONS:
        return _merge_axes(patterns[0], node.params["axes"])
    if node.kind in ("cholesky", "triangular_solve"):
        return _propagate_matrix_operation(node, patterns)
    if node.kind == "dot_general":
        return _propagate_dot_general(node, patterns)
    # For any other primitive, each element may depend on everything that the operands depend on.
    indices = np.unique(np.concatenate([[-1], *(np.unique(pattern) for pattern in patterns)])).astype(np.int32)
    if len(indices) > MAX_DEPENDENCY_COUNT + 1:
        return None
    return _concatenate_patterns([indices[:0:-1] if len(indices) > 1 else indices], node.shape)


def _propagate_latent_gather(node: Node, table_pattern: np.ndarray, index_pattern: np.ndarray) -> np.ndarray | None:
    """With latent indices, an element depends on its index and on every entry that the index could select."""
    indexed_axes = node.params["dimension_numbers"].start_index_map
    entry_pattern = _remove_duplicates(_merge_axes(table_pattern, indexed_axes))
    if entry_pattern.shape[-1] > MAX_DEPENDENCY_COUNT:
        return None
    offset_axes = tuple(set(range(len(node.shape))) - set(get_gather_batch_axes(node.params, len(node.shape))))
    patterns = [np.expand_dims(_remove_duplicates(_merge_axes(index_pattern, (index_pattern.ndim - 2,))), offset_axes)]
    if entry_pattern.max(initial=-1) >= 0:
        entry_pattern = _concatenate_patterns([np.expand_dims(entry_pattern, indexed_axes)], table_pattern.shape[:-1])
        patterns.append(_propagate_copy(node, [entry_pattern, index_pattern], range(1)))
    return _concatenate_patterns(patterns, node.shape)


def _propagate_copy(node: Node, patterns: list[np.ndarray], source_indices: range) -> np.ndarray:
    """Apply the primitive itself to each column of the patterns of the operands at `source_indices`.

    The indices are passed as float32. They are exact up to 2^24, and the planner's limits are lower.
    """

    def get_argument(index: int, column: int) -> Node:
        if index in source_indices:
            return make_constant(patterns[index][..., min(column, patterns[index].shape[-1] - 1)], np.float32)
        operand = node.operands[index]
        return make_constant(np.zeros(operand.shape), operand.dtype) if operand.inputs else operand

    assert node.operation
    params = node.params | ({"fill_value": -1.0} if node.params.get("fill_value") is not None else {})
    columns = []
    for column in range(max(patterns[index].shape[-1] for index in source_indices)):
        arguments = tuple(get_argument(index, column) for index in range(len(node.operands)))
        operation = Operation(node.operation.primitive, params, arguments)
        columns.append(evaluate_constant(make_result(operation, node.shape, np.dtype(np.float32), node.output_index)))
    return np.stack(columns, axis=-1).astype(np.int32)


def _propagate_matrix_operation(node: Node, patterns: list[np.ndarray]) -> np.ndarray | None:
    """Each matrix of a batch depends on all of the operands' matrices at the same batch index."""
    matrix_patterns = [_remove_duplicates(_merge_axes(x, (x.ndim - 3, x.ndim - 2))) for x in patterns]
    if max(pattern.shape[-1] for pattern in matrix_patterns) > MAX_DEPENDENCY_COUNT:
        return None
    return _concatenate_patterns([pattern[..., None, None, :] for pattern in matrix_patterns], node.shape)


def _propagate_dot_general(node: Node, patterns: list[np.ndarray]) -> np.ndarray | None:
    """The result's axes are the batch axes, the left operand's remaining axes, and then the right operand's."""
    contracted_axes, batch_axes = node.params["dimension_numbers"]
    batch_rank = len(batch_axes[0])
    result_patterns = []
    for side, pattern in enumerate(patterns):
        remaining_axes = [x for x in range(pattern.ndim - 1) if x not in (*batch_axes[side], *contracted_axes[side])]
        reduced_rank = batch_rank + len(remaining_axes)
        reduced = np.full((1,) * (reduced_rank + 1), -1, np.int32)
        if pattern.max(initial=-1) >= 0:
            transposed = pattern.transpose(*batch_axes[side], *remaining_axes, *contracted_axes[side], -1)
            reduced = _remove_duplicates(_merge_axes(transposed, tuple(range(reduced_rank, pattern.ndim - 1))))
        if reduced.shape[-1] > MAX_DEPENDENCY_COUNT:
            return None
        first_new_axis = reduced_rank if side == 0 else batch_rank
        new_axes = tuple(range(first_new_axis, first_new_axis + len(node.shape) - reduced_rank))
        result_patterns.append(np.expand_dims(reduced, new_axes))
    return _concatenate_patterns(result_patterns, node.shape)
