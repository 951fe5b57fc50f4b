"""Evaluation of the sum of a program's outputs with the chain axis last.

`vmap` puts the chain axis first, and then spends most of the time of `u[group]` and of its derivative on transposes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.graph.dependencies import ELEMENTWISE_PRIMITIVES
from jaxgibbs.graph.nodes import Node, find_ancestors
from jaxgibbs.graph.program import PrimitiveCall, Program
from jaxgibbs.linalg.batching import batch_on_last_axis

_MIN_ROW_COUNT = 64  # With fewer rows, a term costs too little for the axis order to matter.
_MAX_DENSE_ROW_COUNT = 1024  # With more rows, the row axis fills the SIMD registers by itself.


@dataclass(frozen=True)
class _Batched:
    """An array whose last axis indexes the chains."""

    array: Array


def prefers_chains_last(term: Node) -> bool:
    """Return whether `term` gathers many rows, or has too few rows to vectorize well along the row axis."""
    nodes = find_ancestors([term])
    if any(node.kind == "dot_general" and all(operand.inputs for operand in node.operands) for node in nodes):
        return False  # A separate matrix product for each chain is faster with the chain axis first.
    gathers = (node for node in nodes if node.kind == "gather" and not node.operands[1].inputs)
    has_long_gather = any(node.shape[:1] >= (_MIN_ROW_COUNT,) for node in gathers)
    return has_long_gather or _MIN_ROW_COUNT <= math.prod(term.shape) <= _MAX_DENSE_ROW_COUNT


def _evaluate_batched_call(call: PrimitiveCall, operands: list[Array | _Batched]) -> Sequence[Array | _Batched]:
    """Evaluate `call` as `vmap` would, but keep the chain axis last."""
    are_batched = [isinstance(operand, _Batched) for operand in operands]
    arrays = [operand.array if isinstance(operand, _Batched) else operand for operand in operands]
    if not any(are_batched):
        return call(arrays)
    name = call.primitive.name
    chain_count = arrays[are_batched.index(True)].shape[-1]
    if name == "gather" and not are_batched[1] and not call.params["dimension_numbers"].operand_batching_dims:
        dimensions = call.params["dimension_numbers"]
        chain_axis = len(dimensions.offset_dims) + arrays[1].ndim - 1
        params: dict[str, Any] = call.params | {
            "dimension_numbers": dimensions._replace(offset_dims=(*dimensions.offset_dims, chain_axis)),
            "slice_sizes": (*call.params["slice_sizes"], chain_count),
        }
        return [_Batched(lax.gather(arrays[0], arrays[1], **params))]
    if name in ELEMENTWISE_PRIMITIVES or name == "custom_jvp_call":
        # `vmap` leaves the batch axis last only if every operand that is not a scalar has it.
        for index, array in enumerate(arrays):
            if not are_batched[index] and jnp.ndim(array) > 0:
                arrays[index] = jnp.broadcast_to(array[..., None], (*array.shape, chain_count))
                are_batched[index] = True
    if name in ELEMENTWISE_PRIMITIVES:
        shape = jnp.broadcast_shapes(*map(jnp.shape, arrays))
        return [_Batched(x) for x in call([jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in arrays])]
    in_axes = tuple(-1 if is_batched else None for is_batched in are_batched)
    return [_Batched(x) for x in jax.vmap(lambda *arguments: call(list(arguments)), in_axes, -1)(*arrays)]


@jax.custom_vjp
def sum_chains_last(program: Program, baselines: Sequence[Array], inputs: Mapping[str, Array]) -> Array:
    """Return the sum of the outputs of `program` for one chain. Under `vmap`, the chain axis is evaluated last.

    Args:
        program: A program that returns a list of arrays.
        baselines: For each output, an array that is subtracted from it before summation.
        inputs: The inputs of the program. The result is differentiable with respect to these only.
    """
    return _compute_sum_and_gradient((program, baselines), inputs)[0]


sum_chains_last.defvjp(
    lambda program, baselines, inputs: _compute_sum_and_gradient((program, baselines), inputs),
    lambda gradient, cotangent: (None, None, jax.tree.map(lambda x: cotangent * x, gradient)),
)


@batch_on_last_axis
def _compute_sum_and_gradient(
    unbatched: tuple[Program, Sequence[Array]], inputs: Mapping[str, Array]
) -> tuple[Array, Mapping[str, Array]]:
    program, baselines = unbatched
    chain_count = max(x.shape[-1] for x in inputs.values())

    def compute_sums(inputs: Mapping[str, Array]) -> Array:
        outputs = program({name: _Batched(x) for name, x in inputs.items()}, _evaluate_batched_call)
        differences = [
            output.array - baseline[..., None]
            for output, baseline in zip(outputs, baselines, strict=True)
            if isinstance(output, _Batched)
        ]
        output_sums = (jnp.ones(x.size // chain_count) @ x.reshape(-1, chain_count) for x in differences)
        return sum(output_sums, jnp.zeros(chain_count))

    broadcast_inputs = {name: jnp.broadcast_to(x, (*x.shape[:-1], chain_count)) for name, x in inputs.items()}
    sums, pullback = jax.vjp(compute_sums, broadcast_inputs)
    return sums, pullback(jnp.ones(chain_count))[0]
