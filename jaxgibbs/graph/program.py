"""Evaluation of nodes: as a program whose data are pytree leaves, and by constant folding."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.tree_util import PyTreeDef

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.nodes import Node, Operation, find_ancestors
from jaxgibbs.graph.numpy_primitives import evaluate_in_numpy
from jaxgibbs.graph.selects import gather_by_select, is_small_gather
from jaxgibbs.graph.tracing import bind_primitive, compute_cache_key
from jaxgibbs.pytree import pytree, static

# A scalar with so few significant digits, or outside this range of magnitudes, is assumed not to come from the data.
_MAX_INLINED_DIGITS = 2
_DATA_MAGNITUDE_RANGE = 1e-30, 1e30


class _ResultIndex(NamedTuple):
    """A reference to one result of an instruction."""

    instruction: int
    output: int


@dataclass(frozen=True)
class PrimitiveCall:
    """An instruction that applies a primitive to the results of earlier instructions.

    Attributes:
        primitive: The JAX primitive.
        params: Its parameters.
        cache_key: Represents `params` in comparisons and hashes.
        operands: The results that the primitive is applied to.
        select_shape: The result shape of a gather that `gather_by_select` evaluates, and otherwise None.
    """

    primitive: Primitive
    params: dict[str, Any] = field(compare=False)
    cache_key: Hashable
    operands: tuple[_ResultIndex, ...]
    select_shape: tuple[int, ...] | None

    def __call__(self, operands: list[Array]) -> Sequence[Array]:
        if self.select_shape is None:
            return bind_primitive(self.primitive, self.params, operands)
        return [gather_by_select(operands[0], operands[1], self.params, self.select_shape)]


class _InlinedScalar(NamedTuple):
    """A scalar that is compiled into the program, so that XLA can simplify the operations on it."""

    content: bytes
    dtype: np.dtype


class _PackedScalar(NamedTuple):
    """A scalar that may come from the data, by its index in `Program.scalars`. Changing it needs no recompilation."""

    scalar_index: int


# A string loads the input with that name, and an integer loads that element of `Program.data`.
type _Instruction = PrimitiveCall | _InlinedScalar | _PackedScalar | str | int


@pytree
class Program:
    """A function from named inputs to a pytree of arrays. Programs that differ only in data share a compilation.

    Attributes:
        data: The constant arrays.
        scalars: The constant floating-point scalars that are not inlined, or None if there are none.
        instructions: The instructions, in order of execution.
        outputs: The results that are the leaves of the returned pytree.
        output_treedef: The structure of that pytree.
        result_bytes: The total size of its leaves.
    """

    data: tuple[np.ndarray | Array, ...]
    scalars: np.ndarray | None
    instructions: tuple[_Instruction, ...] = static()
    outputs: tuple[_ResultIndex, ...] = static()
    output_treedef: PyTreeDef = static()
    result_bytes: int = static()

    def __call__(
        self,
        inputs: Mapping[str, Any],
        evaluate_call: Callable[[PrimitiveCall, list[Any]], Sequence[Any]] = PrimitiveCall.__call__,
    ) -> Any:
        """Evaluate the program at `inputs`. Pass `evaluate_call` to interpret it over values other than arrays."""
        results: list[Sequence[Any]] = []
        for instruction in self.instructions:
            if isinstance(instruction, PrimitiveCall):
                results.append(evaluate_call(instruction, [results[i][j] for i, j in instruction.operands]))
            elif isinstance(instruction, _InlinedScalar):
                results.append([np.frombuffer(instruction.content, instruction.dtype).reshape(())])
            elif isinstance(instruction, _PackedScalar):
                assert self.scalars is not None
                results.append([self.scalars[instruction.scalar_index]])
            else:
                results.append([inputs[instruction] if isinstance(instruction, str) else self.data[instruction]])
        return self.output_treedef.unflatten([results[i][j] for i, j in self.outputs])


def build_program(outputs: Any) -> Program:
    """Return the program that computes a pytree of nodes, with its constants folded."""
    nodes = find_ancestors(jax.tree.leaves(outputs))
    fold_constants(nodes)
    return _assemble_program(nodes, outputs)


def fold_constants(nodes: Iterable[Node]) -> None:
    """Set the `value` of each constant in `nodes`, in NumPy where possible and with at most one compilation."""
    pending = [node for node in nodes if not node.inputs and node.value is None]
    numpy_values: dict[Node, np.ndarray | None] = {}
    for node in find_ancestors(pending, into_constants=True):
        numpy_values[node] = node.value
        if node.value is None and node.operation:
            operands = [numpy_values[operand] for operand in node.operands]
            name = node.operation.primitive.name
            numpy_values[node] = evaluate_in_numpy(name, node.params, operands, node.shape, node.dtype)
    for node in pending:
        if numpy_values[node] is not None:  # Another thread may have folded the node meanwhile.
            node.value = numpy_values[node]
    if pending := [node for node in pending if node.value is None]:
        values = run_program(_assemble_program(find_ancestors(pending, into_constants=True), pending), {})
        for node, value in zip(pending, values, strict=True):
            node.value = value if jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key) else np.asarray(value)


def evaluate_constant(node: Node) -> np.ndarray:
    """Return the value of a node that depends on no input."""
    fold_constants([node])
    return node.value


@jit_low_optimization
def run_program(programs: Any, inputs: Mapping[str, Array]) -> Any:
    """Compile and evaluate a program, or each program in a pytree, at `inputs`."""
    return jax.tree.map(lambda program: program(inputs), programs, is_leaf=lambda x: isinstance(x, Program))


def _should_inline(scalar: np.ndarray) -> bool:
    low, high = _DATA_MAGNITUDE_RANGE
    return not low < abs(scalar) < high or scalar.dtype.type(f"{float(scalar):.{_MAX_INLINED_DIGITS}g}") == scalar


def _build_call(node: Node, operands: tuple[_ResultIndex, ...]) -> PrimitiveCall:
    assert node.operation
    is_latent_gather = node.kind == "gather" and node.operands[1].inputs and not node.operation.allows_out_of_bounds
    select_shape = node.shape if is_latent_gather and is_small_gather(node.operands[0].shape, node.params) else None
    return PrimitiveCall(node.operation.primitive, node.params, compute_cache_key(node.params), operands, select_shape)


def _assemble_program(nodes: list[Node], outputs: Any) -> Program:
    """Return the program for the pytree `outputs`, whose ancestors are `nodes` in topological order."""
    data: list[np.ndarray | Array] = []
    scalars: list[np.ndarray] = []
    instructions: list[_Instruction] = []
    instruction_indices: dict[Operation, int] = {}
    result_indices: dict[Node, _ResultIndex] = {}
    for node in nodes:
        if node.operation and node.value is None:
            if node.operation not in instruction_indices:
                instruction_indices[node.operation] = len(instructions)
                instructions.append(_build_call(node, tuple(result_indices[operand] for operand in node.operands)))
            result_indices[node] = _ResultIndex(instruction_indices[node.operation], node.output_index)
            continue
        result_indices[node] = _ResultIndex(len(instructions), 0)
        if node.inputs:
            instructions.append(node.name)
        elif not node.shape and node.dtype == jax.dtypes.canonicalize_dtype(float) and not _should_inline(node.value):
            instructions.append(_PackedScalar(len(scalars)))
            scalars.append(node.value)
        elif not node.shape and isinstance(node.value, np.ndarray):
            instructions.append(_InlinedScalar(node.value.tobytes(), node.dtype))
        else:
            instructions.append(len(data))
            data.append(node.value)
    leaves, output_treedef = jax.tree.flatten(outputs)
    return Program(
        data=tuple(data),
        scalars=np.array(scalars) if scalars else None,
        instructions=tuple(instructions),
        outputs=tuple(result_indices[node] for node in leaves),
        output_treedef=output_treedef,
        result_bytes=sum(math.prod(node.shape) * node.dtype.itemsize for node in leaves),
    )
