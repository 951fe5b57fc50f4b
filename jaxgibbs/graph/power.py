"""Proofs about products: that a node is a monomial a * x^k, and that nodes depend on z only through z * s.

The second proof detects a non-centered parameterization. Such nodes are invariant under (z, s) -> (z / c, s * c), and
can be rewritten as functions of the product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.graph.affine import COPY_PRIMITIVES, analyze_affine
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.nodes import Node, find_ancestors, make_constant, make_input, strip_broadcasts
from jaxgibbs.graph.program import build_program, evaluate_constant, fold_constants, run_program
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.selects import has_fill_value
from jaxgibbs.graph.tracing import trace_function

# Primitives that are linear, with no offset, in one operand. For "div" that operand must be the numerator.
_HOMOGENEOUS_PRIMITIVES = {
    *("mul", "div", "dot_general", "reduce_sum"),
    *("transpose", "reshape", "squeeze", "broadcast_in_dim"),
}


class _ScaledLinear(NamedTuple):
    """The expression linear * scale^exponent, where `linear` is linear in z and commutes with the scaling."""

    linear: Node
    scale: Node
    exponent: int


class MatrixAbsorption[Tree](NamedTuple):
    """The result of `absorb_matrix`.

    Attributes:
        roots: The rewritten roots, in which the input z represents the concatenated matrix-vector products.
        matrices: The matrices, of shape [row, column, block].
        block_indices: The flat indices into the original z of each block, of shape [block, column].
    """

    roots: Tree
    matrices: Node
    block_indices: np.ndarray


def absorb_scale[Tree](roots: Tree, z: Node) -> tuple[Tree, Node | None]:
    """Rewrite a pytree of nodes that depends on the input `z` only through z * s.

    Returns:
        The rewritten roots, in which `z` represents z * s, and s. If there is no such s, `roots` and None.
    """
    total_scale = None
    while result := _absorb_innermost_scale(roots, z):
        roots, scale = result
        total_scale = scale if total_scale is None else trace_function(jnp.multiply, total_scale, scale)
    return roots, total_scale


def _absorb_innermost_scale[Tree](roots: Tree, z: Node) -> tuple[Tree, Node] | None:
    scaled_z = make_input(f"{z.name} (scaled)", z.shape, z.dtype)
    scales = set()
    replacements = {}
    for node in find_ancestors(jax.tree.leaves(roots)):
        if product := _match_scaled_linear(node, z):
            scales.add((product.scale, product.exponent))
            scaled_linear = substitute_nodes(product.linear, {z: scaled_z})
            replacements[node] = trace_function(lambda x, shape=node.shape: jnp.broadcast_to(x, shape), scaled_linear)
    if len(scales) != 1:
        return None
    rewritten = substitute_nodes(roots, replacements)
    if any(z.name in node.inputs for node in jax.tree.leaves(rewritten)):
        return None
    ((scale, exponent),) = scales
    scale = trace_function(lambda s: jnp.broadcast_to(s.reshape(()) if s.size == 1 else s, z.shape) ** exponent, scale)
    return substitute_nodes(rewritten, {scaled_z: z}), scale


def _match_scaled_linear(node: Node, z: Node) -> _ScaledLinear | None:
    if node.kind == "select_n" and len(node.operands) == 3 and z.name not in node.operands[0].inputs:
        # where(indicator, linear, 0) equals linear * indicator.
        indicator, default, linear = node.operands
        if default.inputs or not indicator.inputs or evaluate_constant(default).any() or not _is_diagonal(linear, z):
            return None
        return _ScaledLinear(linear, trace_function(lambda x: x.astype(z.dtype), indicator), 1)
    if node.kind not in ("mul", "div"):
        return None
    exponent = 1 if node.kind == "mul" else -1
    for linear, scale in [node.operands, node.operands[::-1]] if node.kind == "mul" else [node.operands]:
        if linear.inputs != z.inputs or not scale.inputs or z.name in scale.inputs:
            continue
        unbroadcast_scale = strip_broadcasts(scale)
        if math.prod(unbroadcast_scale.shape) == 1 and _is_linear(linear, z):
            return _ScaledLinear(linear, unbroadcast_scale, exponent)
        if node.shape == z.shape and _is_diagonal(linear, z):
            return _ScaledLinear(linear, scale, exponent)
    return None


def _is_diagonal(node: Node, z: Node) -> bool:
    """Return whether `node` is `z` multiplied or divided elementwise by constants."""
    while node.kind in ("mul", "div") and node.shape == z.shape and node.inputs == z.inputs:
        left, right = node.operands
        if right.inputs and (left.inputs or node.kind == "div"):
            return False
        node = left if left.inputs else right
    return node is z


def _is_linear(node: Node, z: Node) -> bool:
    """Return whether `node` is affine in `z` with an offset of zero."""
    if node is z:
        return True
    return not analyze_affine(node, z.inputs).rejection_reason and not np.any(
        run_program(build_program(node), {z.name: np.zeros(z.shape, z.dtype)})
    )


def absorb_matrix[Tree](roots: Tree, z: Node) -> MatrixAbsorption[Tree] | None:
    """Rewrite a pytree of nodes that depends on `z` only through a small matrix times each block of it, as in z @ L.T.

    Returns:
        The rewritten roots with the matrices and the blocks, or None if the roots do not have that form.
    """
    product = _find_matrix_product(jax.tree.leaves(roots), z)
    pattern = compute_dependency_pattern(product, z.name) if product else None
    if product is None or pattern is None or pattern.shape[-1] == 1:
        return None
    block_indices, block_ids = np.unique(pattern.reshape(-1, pattern.shape[-1])[:, ::-1], axis=0, return_inverse=True)
    is_partition = np.array_equal(np.sort(block_indices, None), np.arange(len(block_ids)))
    if not is_partition or np.ptp(np.bincount(block_ids)):
        return None
    output_indices = np.argsort(block_ids, kind="stable").reshape(block_indices.shape)
    scaled_z = make_input(f"{z.name} (scaled)", z.shape, z.dtype)
    replacement = trace_function(lambda x: x.ravel()[np.argsort(output_indices, None)].reshape(product.shape), scaled_z)
    rewritten = substitute_nodes(roots, {product: replacement})
    if any(z.name in node.inputs for node in jax.tree.leaves(rewritten)):
        return None
    # Setting every block of z to the j-th unit vector gives the j-th column of every matrix.
    unit_vectors = [np.isin(np.arange(block_indices.size), indices).reshape(z.shape) for indices in block_indices.T]
    columns = [substitute_nodes(product, {z: make_constant(vector, z.dtype)}) for vector in unit_vectors]
    matrices = trace_function(lambda columns: jnp.stack([x.ravel()[output_indices.T] for x in columns], 1), columns)
    return MatrixAbsorption(substitute_nodes(rewritten, {scaled_z: z}), matrices, block_indices)


def _find_matrix_product(roots: list[Node], z: Node) -> Node | None:
    """Return an ancestor of `roots` that has the size of `z` and is linear in it, with latent coefficients."""
    linear_nodes = {z}
    products = []
    for node in find_ancestors(roots):
        z_operands = [operand for operand in node.operands if z.name in operand.inputs]
        if node.kind not in _HOMOGENEOUS_PRIMITIVES or len(z_operands) != 1 or z_operands[0] not in linear_nodes:
            continue
        if node.kind != "div" or z_operands[0] is node.operands[0]:
            linear_nodes.add(node)
            if math.prod(node.shape) == math.prod(z.shape) and node.inputs != z.inputs:
                products.append(node)
    # Select the first product that includes every latent coefficient. A later one may also be multiplied by data.
    return next((x for x in products if _find_latent_products(x, z) == _find_latent_products(products[-1], z)), None)


def _find_latent_products(root: Node, z: Node) -> set[Node]:
    """Return the nodes on the paths from `z` to `root` that have an operand which depends on other inputs only."""
    return {
        node
        for node in find_ancestors([root])
        if z.name in node.inputs and any(x.inputs and z.name not in x.inputs for x in node.operands)
    }


def find_monomial_degree(root: Node, input_name: str, *, allow_independent_elements: bool = False) -> float | None:
    """Return k if every element of `root` is a * x^k for one element x of an input, and otherwise None.

    The coefficient a must not depend on that input. Which element x is may depend on other inputs.

    Args:
        root: The node to analyze.
        input_name: The name of the input.
        allow_independent_elements: Whether some elements of `root` may be independent of the input.
    """
    nodes = find_ancestors([root], inline=True)
    fold_constants(nodes)
    degrees: dict[Node, float] = {}
    if any(node.kind in ("mul", "div") and all(input_name in x.inputs for x in node.operands) for node in nodes):
        # Degrees add only if both factors are powers of the same element.
        allow_independent_elements = False
        pattern = compute_dependency_pattern(root, input_name)
        if pattern is None or pattern.shape[-1] > 1:
            return None
    for node in nodes:
        if input_name not in node.inputs or node.kind == "input":
            degrees[node] = int(input_name in node.inputs)
            continue
        degree = _propagate_degree(node, [degrees[x] for x in node.operands], input_name, allow_independent_elements)
        if degree is None:
            return None
        degrees[node] = degree
    return degrees[root]


def _propagate_degree(
    node: Node, operand_degrees: list[float], input_name: str, allow_independent_elements: bool
) -> float | None:
    """Return the degree of `node`. A call with a custom derivative has none, because callers differentiate the node."""
    if node.kind in COPY_PRIMITIVES:
        sources = node.operands[COPY_PRIMITIVES[node.kind]]
        if any(input_name in operand.inputs for operand in node.operands if operand not in sources):
            return None
        source_degrees = operand_degrees[COPY_PRIMITIVES[node.kind]] + ([0] if has_fill_value(node.params) else [])
        distinct_degrees = {degree for degree in source_degrees if degree or not allow_independent_elements} or {0}
        return distinct_degrees.pop() if len(distinct_degrees) == 1 else None
    if node.kind in ("mul", "div"):
        return operand_degrees[0] + (operand_degrees[1] if node.kind == "mul" else -operand_degrees[1])
    if node.kind == "pow" and not node.operands[1].inputs and np.ptp(node.operands[1].value) == 0:
        return operand_degrees[0] * float(node.operands[1].value.flat[0])
    exponent = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "integer_pow": node.params.get("y")}.get(node.kind)
    return None if exponent is None else operand_degrees[0] * exponent


def is_copy(root: Node, input_name: str, *, allow_independent_elements: bool = False) -> bool:
    """Return whether every element of `root` is an element of the input. See `find_monomial_degree` for the option."""
    dependents = (node for node in find_ancestors([root], inline=True) if input_name in node.inputs)
    degree = find_monomial_degree(root, input_name, allow_independent_elements=allow_independent_elements)
    return degree == 1 and all(node.kind in COPY_PRIMITIVES or node.kind == "input" for node in dependents)
