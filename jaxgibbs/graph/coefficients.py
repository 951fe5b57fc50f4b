"""The matrix and the offset of nodes that are proved affine in a vector of inputs."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import Node, find_ancestors
from jaxgibbs.graph.program import Program, build_program

_MAX_BATCH_ELEMENTS = 2**25  # bounds the largest array in one batch of directional derivatives


class AffineCoefficients(NamedTuple):
    """The coefficients in `node.ravel() == matrix @ x + offset`."""

    matrix: np.ndarray
    offset: np.ndarray


def compute_affine_coefficients(
    nodes: Sequence[Node], layout: Layout, other_values: Mapping[str, np.ndarray]
) -> list[AffineCoefficients]:
    """Return the coefficients of each node, by automatic differentiation.

    Args:
        nodes: Nodes that are affine in the vector x.
        layout: The layout of x.
        other_values: The values of the inputs that are not in `layout`.
    """
    program = build_program(list(nodes))
    node_sizes = [math.prod(node.shape) for node in nodes]
    row_count = sum(node_sizes)
    # With fewer rows than columns, reverse mode needs fewer passes than forward mode.
    use_reverse_mode = row_count < layout.size
    direction_count = max(min(row_count, layout.size), 1)
    max_array_size = max(1, layout.size, *node_sizes, *_list_batched_sizes(nodes))
    batch_count = math.ceil(direction_count / max(1, _MAX_BATCH_ELEMENTS // max_array_size))
    directions = np.arange(batch_count * math.ceil(direction_count / batch_count)).reshape(batch_count, -1)
    offset, derivatives = jax.device_get(
        _linearize_program(program, layout, directions, other_values, use_reverse_mode=use_reverse_mode)
    )
    derivatives = derivatives.reshape(directions.size, derivatives.shape[-1])
    matrix = derivatives[:row_count] if use_reverse_mode else derivatives[: layout.size].T
    split_indices = np.cumsum(node_sizes)[:-1]
    return list(map(AffineCoefficients, np.split(matrix, split_indices), np.split(offset, split_indices), strict=True))


def _list_batched_sizes(nodes: Sequence[Node]) -> list[int]:
    """Return the sizes of the arrays that may exist once for each direction. A dense product copies no operand."""
    dependents = [node for node in find_ancestors(nodes, inline=True) if node.inputs]
    operands = [operand for node in dependents if node.kind != "dot_general" for operand in node.operands]
    return [math.prod(node.shape) for node in dependents + operands]


@partial(jit_low_optimization, static_argnames="use_reverse_mode")
def _linearize_program(
    program: Program, layout: Layout, directions: Array, other_values: Mapping[str, Array], use_reverse_mode: bool
) -> tuple[Array, Array]:
    """Return the outputs at x = 0, and the row (in reverse mode) or column of the Jacobian for each direction."""

    def evaluate_outputs(x: Array) -> Array:
        outputs = program({**other_values, **layout.unflatten_vector(x)})
        return jnp.concatenate([jnp.ravel(output) for output in outputs])

    def compute_derivative(index: Array) -> Array:
        if use_reverse_mode:
            return jax.vjp(evaluate_outputs, origin)[1](jax.nn.one_hot(index, offset.size))[0]
        return jax.jvp(evaluate_outputs, (origin,), (jax.nn.one_hot(index, layout.size),))[1]

    origin = jnp.zeros(layout.size)
    offset = evaluate_outputs(origin)
    return offset, jax.lax.map(jax.vmap(compute_derivative), directions)
