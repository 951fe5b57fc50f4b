"""The proof that a node is an affine function of some inputs.

The proof inspects the primal computation, one primitive at a time. Derivatives are not sufficient: the Hessian of
`relu` is zero wherever it exists.
"""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import jax.numpy as jnp

from jaxgibbs.graph.nodes import Node, find_ancestors, find_nodes_between

_ALL = slice(None)
SPARSE_PRODUCT = "bcoo_dot_general"  # Its operands are the stored entries, their indices and a dense array.

# Primitives that only copy elements, with the operands that they copy from. Their other operands are indices.
COPY_PRIMITIVES = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev", "tile", "copy"], _ALL),
    **dict.fromkeys(["concatenate", "stack", "pad", "split", "unstack", "name", "sharding_constraint"], _ALL),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
# Primitives with the operands in which they are jointly linear.
_LINEAR_PRIMITIVES = {
    **COPY_PRIMITIVES,
    **dict.fromkeys(["add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum"], _ALL),
    "scatter-add": slice(0, 3, 2),
    "scatter-sub": slice(0, 3, 2),
    "div": slice(1),
    "triangular_solve": slice(1, 2),
    SPARSE_PRODUCT: slice(2, 3),
}
_BILINEAR_PRIMITIVES = {"mul", "dot_general", "conv_general_dilated"}


class AffineAnalysis(NamedTuple):
    """The result of `analyze_affine`.

    Attributes:
        rejection_reason: The name of the first primitive that is not affine, or None if the proof succeeded.
        coefficient_inputs: The inputs outside the block that the matrix B depends on.
    """

    rejection_reason: str | None = None
    coefficient_inputs: frozenset[str] = frozenset()


def analyze_affine(root: Node, block: Set[str]) -> AffineAnalysis:
    """Try to prove that `root` is a + B x, where x is the inputs named in `block` and a and B do not depend on x."""

    def depends_on_block(node: Node) -> bool:
        return not node.inputs.isdisjoint(block)

    coefficient_inputs: set[str] = set()
    # A call with a custom derivative is rejected. Its body is visited first, so a nonlinear primitive there is named.
    for node in find_ancestors([root], inline=True):
        if node.kind == "input" or not depends_on_block(node):
            continue
        coefficient_operands = _find_coefficient_operands(node, depends_on_block)
        if coefficient_operands is None:
            return AffineAnalysis(node.kind)
        coefficient_inputs.update(*(operand.inputs for operand in coefficient_operands))
    return AffineAnalysis(None, frozenset(coefficient_inputs))


def is_affine_in_operand(body: Node, operand: Node, operands: Sequence[Node]) -> bool:
    """Return whether `body`, a function of `operands`, depends on `operand` and is proved affine in it."""
    dependents = {operand}
    for node in find_nodes_between(body, operands):
        if node not in operands and not dependents.isdisjoint(node.operands):
            if _find_coefficient_operands(node, dependents.__contains__) is None:
                return False
            dependents.add(node)
    return body in dependents


def _find_coefficient_operands(node: Node, is_variable: Callable[[Node], bool]) -> list[Node] | None:
    """Return the operands that set the node's coefficients, or None if it is not affine in the variable operands."""
    linear_indices = _find_linear_operand_indices(node, is_variable)
    if linear_indices is None:
        return None
    coefficient_operands = [operand for index, operand in enumerate(node.operands) if index not in linear_indices]
    return None if any(map(is_variable, coefficient_operands)) else coefficient_operands


def _find_linear_operand_indices(node: Node, is_variable: Callable[[Node], bool]) -> range | None:
    indices = range(len(node.operands))
    if node.kind in _BILINEAR_PRIMITIVES:
        return indices[:1] if is_variable(node.operands[0]) else indices[1:]
    if node.kind == "integer_pow":
        return indices if node.params["y"] == 1 else None
    if node.kind == "convert_element_type":
        return indices if node.dtype in (jnp.float32, jnp.float64) else None
    return indices[_LINEAR_PRIMITIVES[node.kind]] if node.kind in _LINEAR_PRIMITIVES else None
