"""The proof of a log link: that a node is a multiplier times the exponential of another node."""

from collections.abc import Callable, Set
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgibbs.graph.links import copies_first_operand, rearrange_like
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.tracing import trace_function


class Exponential(NamedTuple):
    """The expression multiplier * exp(exponent). None represents a multiplier of 1, or an exponent of 0."""

    exponent: Node | None
    multiplier: Node | None


def decompose_exponential(node: Node, multiplier_inputs: Set[str] = frozenset()) -> Exponential:
    """Write `node` as an `Exponential`. Factors that depend only on `multiplier_inputs` stay in the multiplier."""
    node = node.inlined_body or node
    if node.inputs <= multiplier_inputs:
        return Exponential(None, node)
    if node.kind == "exp":
        return Exponential(node.operands[0], None)
    result = None
    if copies_first_operand(node):
        source = decompose_exponential(node.operands[0], multiplier_inputs)
        result = Exponential(*(term and rearrange_like(node, term) for term in source))
    elif node.kind in ("mul", "div"):
        left, right = (decompose_exponential(operand, multiplier_inputs) for operand in node.operands)
        right = _take_reciprocal(right) if node.kind == "div" else right
        result = Exponential(
            _combine_terms(jnp.add, left.exponent, right.exponent, node.shape),
            _combine_terms(jnp.multiply, left.multiplier, right.multiplier, node.shape),
        )
    return result if result and result.exponent else Exponential(None, node)


def _take_reciprocal(expression: Exponential) -> Exponential:
    return Exponential(
        expression.exponent and trace_function(jnp.negative, expression.exponent),
        expression.multiplier and trace_function(jnp.reciprocal, expression.multiplier),
    )


def _combine_terms(
    combine: Callable[[Array, Array], Array], left: Node | None, right: Node | None, shape: tuple[int, ...]
) -> Node | None:
    """Return `combine(left, right)` broadcast to `shape`, where None is the identity element."""
    combined = trace_function(combine, left, right) if left and right else left or right
    return combined and trace_function(lambda x: jnp.broadcast_to(x, shape), combined)
