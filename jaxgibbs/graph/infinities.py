"""Propagation of infinite constants through a graph, as in `where(eligible, eta, -inf)` or `eta + log(0)`."""

import numpy as np

from jaxgibbs.graph.affine import COPY_PRIMITIVES, analyze_affine
from jaxgibbs.graph.nodes import Node, depends_only_on_integers, find_ancestors, make_constant, make_input
from jaxgibbs.graph.program import evaluate_constant, fold_constants
from jaxgibbs.graph.rewriting import substitute_nodes

_PROPAGATING_PRIMITIVES = {*COPY_PRIMITIVES, "add", "sub", "neg", "mul", "div", "convert_element_type", "scatter-add"}
_LOGARITHMS = {"log", "log1p"}  # Applied to a discrete site, these give either a finite value or -inf.


def find_infinite_elements(root: Node) -> np.ndarray | None:
    """Return an array of the root's shape, with its infinite elements and 0 for the others.

    Returns:
        The array, or None if the latent inputs may determine which elements are infinite.
    """
    nodes = find_ancestors([root])
    fold_constants(nodes)
    affected: set[Node] = set()
    for node in nodes:
        is_source = node.kind in _LOGARITHMS and depends_only_on_integers(node)
        is_source |= node.kind == "gather" and node.params["fill_value"] in (-np.inf, np.inf)
        is_propagating = node.kind in _PROPAGATING_PRIMITIVES
        if is_source or (is_propagating and any(x in affected or _is_infinite(x) for x in node.operands)):
            affected.add(node)
    if root not in affected:
        return _keep_infinities(root.value) if _is_infinite(root) else np.broadcast_to(0.0, root.shape)

    finite_operands = {x for node in affected for x in node.operands if x.inputs and x not in affected}
    variables = {node: make_input(str(node.creation_index), node.shape, node.dtype) for node in finite_operands}
    rewritten = substitute_nodes(root, variables)
    if analyze_affine(rewritten, rewritten.inputs).rejection_reason:
        return None
    zeros = {node: make_constant(np.zeros(node.shape), node.dtype) for node in variables.values()}
    return _keep_infinities(evaluate_constant(substitute_nodes(rewritten, zeros)))


def may_be_infinite(root: Node) -> bool:
    """Return whether an infinite constant can reach any element of the node."""
    elements = find_infinite_elements(root)
    return elements is None or bool(elements.any())


def _is_infinite(node: Node) -> bool:
    return not node.inputs and isinstance(node.value, np.ndarray) and bool(np.isinf(node.value).any())


def _keep_infinities(values: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(values), values, 0)
