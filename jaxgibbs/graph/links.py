"""The proof that a probability is the logistic CDF, the normal CDF or the softmax of another node.

Reference expressions are traced with the installed JAX and matched structurally, because the jaxpr of a library
function is not stable across releases. Shifts and scales outside the match are tracked exactly, so `1 - sigmoid(x)`
and `0.5 + 0.5 * erf(x)` are links, and `0.5 * sigmoid(x)` is not.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special

from jaxgibbs.graph.affine import COPY_PRIMITIVES
from jaxgibbs.graph.nodes import Node, find_ancestors, make_input, make_result
from jaxgibbs.graph.program import fold_constants
from jaxgibbs.graph.selects import has_fill_value
from jaxgibbs.graph.tracing import trace_function


class Link(NamedTuple):
    """The name of a link, "logit" or "probit", and the node that its inverse maps to the probability."""

    name: str
    predictor: Node


class _ReferenceExpression(NamedTuple):
    """A function for which function(x) = inverse_link(predictor_scale * x)."""

    link_name: str
    predictor_scale: float
    function: Callable[[Array], Array]


class _AffineDecomposition(NamedTuple):
    """A node as shift + scale * core, rearranged by the copy primitives in `rearrangements`, outermost first."""

    shift: float
    scale: float
    core: Node
    rearrangements: list[Node]


_REFERENCE_EXPRESSIONS = [
    _ReferenceExpression("logit", 1, jax.nn.sigmoid),
    _ReferenceExpression("logit", 1, special.expit),
    _ReferenceExpression("logit", -1, lambda x: 1 / (1 + jnp.exp(x))),
    _ReferenceExpression("logit", -1, lambda x: jnp.reciprocal(1 + jnp.exp(x))),
    _ReferenceExpression("logit", -1, lambda x: (1 + jnp.exp(x)) ** -1),
    _ReferenceExpression("logit", -1, lambda x: (1 + jnp.exp(x)) ** -1.0),
    _ReferenceExpression("logit", 1, lambda x: jnp.exp(x) / (1 + jnp.exp(x))),
    _ReferenceExpression("logit", 2, lambda x: (1 + jnp.tanh(x)) / 2),
    _ReferenceExpression("logit", -1, lambda x: jnp.exp(-jax.nn.softplus(x))),
    _ReferenceExpression("probit", 1, special.ndtr),
    _ReferenceExpression("probit", math.sqrt(2), lambda x: (1 + special.erf(x)) / 2),
    _ReferenceExpression("probit", -math.sqrt(2), lambda x: special.erfc(x) / 2),
    _ReferenceExpression("probit", 1, lambda x: jnp.exp(special.log_ndtr(x))),
]
_COMMUTATIVE_PRIMITIVES = {"add", "mul", "max", "min"}


def find_link(probability: Node) -> Link | None:
    """Return the link and the predictor from which `probability` is computed, or None if no reference matches."""
    fold_constants(find_ancestors([probability], inline=True))
    target = _decompose_affine(probability)
    for reference, template in zip(_REFERENCE_EXPRESSIONS, _trace_templates(target.core.dtype), strict=True):
        bindings: dict[Node, Node] = {}
        if not _match_pattern(template.core, target.core, bindings):
            continue
        scale = target.scale / template.scale
        # Both CDFs are symmetric, so 1 - F(x) = F(-x).
        if (target.shift - scale * template.shift, scale) in ((0, 1), (1, -1)):
            (argument,) = (node for pattern, node in bindings.items() if pattern.kind == "input")
            return Link(reference.link_name, _build_predictor(argument, reference.predictor_scale * scale, target))
    return None


def find_softmax(probabilities: Node) -> Node | None:
    """Return the logits x if `probabilities` is exp(x) divided by its sum over the last axis, and otherwise None."""
    node = probabilities.inlined_body or probabilities
    if node.kind != "div" or node.operands[0].kind != "exp" or node.operands[0].shape != node.shape:
        return None
    numerator, denominator = node.operands
    while denominator.kind in ("broadcast_in_dim", "reshape") and denominator.shape[:-1] == node.shape[:-1]:
        leading_axes = tuple(range(len(denominator.operands[0].shape)))
        if tuple(denominator.params.get("broadcast_dimensions", ())) not in (leading_axes, ()):
            return None
        denominator = denominator.operands[0]
    is_sum = denominator.kind == "reduce_sum" and tuple(denominator.params["axes"]) == (len(node.shape) - 1,)
    fold_constants(find_ancestors([node], inline=True))
    if not is_sum or not _is_same_computation(denominator.operands[0], numerator):
        return None
    logits = numerator.operands[0]
    if logits.kind == "sub" and logits.operands[1].shape[-1:] in ((), (1,)) and logits.operands[0].shape == node.shape:
        return logits.operands[0]  # A value that is subtracted from every class, such as the maximum, cancels.
    return logits


def copies_first_operand(node: Node) -> bool:
    """Return whether every element of `node` is an element of its first operand, and that operand is not constant."""
    sources = node.operands[COPY_PRIMITIVES[node.kind]] if node.kind in COPY_PRIMITIVES else ()
    return (
        bool(sources) and sources == node.operands[:1] and bool(sources[0].inputs) and not has_fill_value(node.params)
    )


def rearrange_like(rearrangement: Node, node: Node) -> Node:
    """Return the result of the operation of `rearrangement` with `node` as its first operand."""
    assert rearrangement.operation
    operation = replace(rearrangement.operation, operands=(node, *rearrangement.operands[1:]))
    return make_result(operation, rearrangement.shape, rearrangement.dtype, rearrangement.output_index)


def _build_predictor(argument: Node, scale: float, target: _AffineDecomposition) -> Node:
    """Return scale * argument, rearranged as `target` is. A link is elementwise, so it commutes with rearrangements."""
    predictor = trace_function(lambda x: jnp.broadcast_to(x if scale == 1 else scale * x, target.core.shape), argument)
    for rearrangement in reversed(target.rearrangements):
        predictor = rearrange_like(rearrangement, predictor)
    return predictor


@cache
def _trace_templates(dtype: np.dtype) -> list[_AffineDecomposition]:
    """Return the graph of each reference expression for a scalar input of `dtype`."""
    roots = trace_function(
        lambda x: [reference.function(x) for reference in _REFERENCE_EXPRESSIONS], make_input("x", (), dtype)
    )
    fold_constants(find_ancestors(roots, inline=True))
    return [_decompose_affine(root) for root in roots]


def _get_uniform_value(node: Node) -> float | None:
    """Return the value of a folded constant whose elements are all equal, and otherwise None."""
    if node.inputs or not node.value.size:
        return None
    value = node.value.flat[0]
    return float(value) if np.array_equal(node.value, np.broadcast_to(value, node.shape), equal_nan=True) else None


def _decompose_affine(node: Node) -> _AffineDecomposition:
    """Strip the outermost rearrangements, scalar shifts and scalar scales from `node`."""
    shift = 0.0
    scale = 1.0
    rearrangements = []
    while True:
        latent_operands = [operand for operand in node.operands if operand.inputs]
        if node.inlined_body:
            node = node.inlined_body
        elif len(latent_operands) != 1 or not node.inputs:
            break
        elif copies_first_operand(node):
            rearrangements.append(node)
            node = latent_operands[0]
        elif latent_operands[0].shape == node.shape and (coefficients := _get_shift_and_scale(node)):
            shift += scale * coefficients[0]
            scale *= coefficients[1]
            node = latent_operands[0]
        else:
            break
    return _AffineDecomposition(shift, scale, node, rearrangements)


def _get_shift_and_scale(node: Node) -> tuple[float, float] | None:
    """Return the scalars for which `node` is shift + scale * x in its one latent operand x, or None."""
    if node.kind == "neg":
        return 0, -1
    if node.kind not in ("add", "sub", "mul", "div"):
        return None
    is_constant_first = not node.operands[0].inputs
    constant = _get_uniform_value(node.operands[0 if is_constant_first else 1])
    if constant is None:
        return None
    if node.kind == "div":
        return None if is_constant_first or constant == 0 else (0, 1 / constant)
    if node.kind == "sub":
        return (constant, -1) if is_constant_first else (-constant, 1)
    return (constant, 1) if node.kind == "add" else (0, constant)


def _match_pattern(pattern: Node, node: Node, bindings: dict[Node, Node]) -> bool:
    """Return whether `node` is computed as `pattern` is, and add the matched pairs of nodes to `bindings`.

    The pattern's input matches any node, provided that it is the same computation at every occurrence.
    """
    while pattern.inlined_body and pattern.inputs:
        pattern = pattern.inlined_body
    if pattern.kind == "input":
        return _is_same_computation(bindings.setdefault(pattern, node), node)
    while node.inlined_body and node.inputs:
        node = node.inlined_body
    if bindings.get(pattern) is node:
        return True
    if pattern.kind != node.kind or pattern.dtype != node.dtype:
        return False
    if pattern.kind == "constant":
        return repr(_get_uniform_value(pattern)) == repr(_get_uniform_value(node))  # With `repr`, NaN equals NaN.
    if pattern.params != node.params or len(pattern.operands) != len(node.operands):
        return False
    for operands in [node.operands, node.operands[::-1]] if node.kind in _COMMUTATIVE_PRIMITIVES else [node.operands]:
        trial_bindings = dict(bindings)
        if all(_match_pattern(*pair, trial_bindings) for pair in zip(pattern.operands, operands, strict=True)):
            bindings.update(trial_bindings)
            bindings[pattern] = node
            return True
    return False


def _is_same_computation(first: Node, second: Node) -> bool:
    """Return whether two nodes are structurally equal, as the two `X @ b` in exp(X @ b) / (1 + exp(X @ b)) are."""
    pending = [(first, second)]
    visited = set()
    while pending:
        a, b = pending.pop()
        if a is b or (a, b) in visited:
            continue
        visited.add((a, b))
        if (a.kind, a.shape, a.dtype, a.inputs) != (b.kind, b.shape, b.dtype, b.inputs):
            return False
        if a.kind == "constant":
            if not np.array_equal(a.value, b.value):
                return False
        elif a.inlined_body and b.inlined_body:
            pending.append((a.inlined_body, b.inlined_body))
        elif (a.params, a.output_index, len(a.operands)) == (b.params, b.output_index, len(b.operands)):
            pending.extend(zip(a.operands, b.operands, strict=True))
        else:
            return False
    return True
