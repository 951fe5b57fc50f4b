"""The nodes of a computation graph, and traversals over them."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import Primitive
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

_creation_counter = itertools.count()


@dataclass(eq=False, repr=False)
class Operation:
    """One JAX primitive applied to nodes. Its results are the nodes that refer to it.

    Attributes:
        primitive: The JAX primitive.
        params: The parameters of the primitive.
        operands: The nodes that it is applied to.
        allows_out_of_bounds: Whether the user passed `mode` to make a gather fill, or a scatter drop.
        opaque_description: For control flow whose body the analyses cannot inspect, a description for the plan.
    """

    primitive: Primitive
    params: dict[str, Any]
    operands: tuple[Node, ...]
    allows_out_of_bounds: bool = False
    opaque_description: str | None = None


@dataclass(eq=False, repr=False)
class Node:
    """An array in the graph: a named input, a constant, or a result of an operation.

    Attributes:
        shape: The shape of the array.
        dtype: Its NumPy dtype, or a JAX PRNG key dtype.
        inputs: The names of the inputs that it depends on. A constant has none.
        operation: The operation that computes it, if any.
        output_index: Its index among the results of `operation`.
        value: The value of a constant once it has been folded, and otherwise None.
        inlined_body: For a nonlinear call with a custom derivative, the same result computed by the call's body.
            Programs evaluate the call, and the analyses inspect the body.
        creation_index: Increases with each new node, so sorting by it gives a topological order.
    """

    shape: tuple[int, ...]
    dtype: Any
    inputs: frozenset[str] = frozenset()
    operation: Operation | None = None
    output_index: int = 0
    value: Any = None
    inlined_body: Node | None = None
    creation_index: int = field(default_factory=_creation_counter.__next__)

    @property
    def kind(self) -> str:
        """The name of the primitive, or "input" or "constant"."""
        if not self.inputs:
            return "constant"
        return self.operation.primitive.name if self.operation else "input"

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.operation.operands if self.operation else ()

    @property
    def params(self) -> dict[str, Any]:
        return self.operation.params if self.operation else {}

    @property
    def name(self) -> str:
        """The name of an input node."""
        (name,) = self.inputs
        return name


def make_input(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Node:
    return Node(shape, dtype, frozenset([name]))


def make_constant(value: ArrayLike, dtype: DTypeLike) -> Node:
    array = np.array(value, dtype)
    return Node(array.shape, array.dtype, value=array)


def make_result(operation: Operation, shape: tuple[int, ...], dtype: DTypeLike, output_index: int = 0) -> Node:
    inputs = frozenset[str]().union(*(operand.inputs for operand in operation.operands))
    return Node(shape, dtype, inputs, operation, output_index)


def strip_broadcasts(node: Node) -> Node:
    """Return the node from which `node` is computed by broadcasts and reshapes alone."""
    while node.kind in ("broadcast_in_dim", "reshape"):
        node = node.operands[0]
    return node


def depends_only_on_integers(node: Node) -> bool:
    """Return whether every input that `node` depends on has a signed integer dtype."""
    return all(ancestor.dtype.kind == "i" for ancestor in find_ancestors([node]) if ancestor.kind == "input")


def find_ancestors(roots: Iterable[Node], *, inline: bool = False, into_constants: bool = False) -> list[Node]:
    """Return `roots` and the nodes that they are computed from, in topological order.

    Args:
        roots: The nodes to start from.
        inline: Whether to traverse the body of a call with a custom derivative instead of the call's operands.
        into_constants: Whether to traverse the operands of constants that have not been folded yet.
    """

    def get_parents(node: Node) -> Iterable[Node]:
        if not node.inputs and not (into_constants and node.value is None):
            return ()
        return (node.inlined_body,) if inline and node.inlined_body else node.operands

    return _traverse_graph(roots, get_parents)


def find_nodes_between(root: Node, boundary: Iterable[Node]) -> list[Node]:
    """Return the ancestors of `root` in topological order, without traversing past `boundary` or into constants."""
    boundary_nodes = set(boundary)
    return _traverse_graph([root], lambda node: node.operands if node.inputs and node not in boundary_nodes else ())


def find_all_ancestors(roots: Iterable[Node]) -> list[Node]:
    """Return `find_ancestors(roots)` plus the inlined bodies of calls and the operands of folded constants."""
    return _traverse_graph(
        roots, lambda node: (*node.operands, node.inlined_body) if node.inlined_body else node.operands
    )


def _traverse_graph(roots: Iterable[Node], get_parents: Callable[[Node], Iterable[Node]]) -> list[Node]:
    visited = set(roots)
    pending = list(visited)
    while pending:
        unvisited_parents = set(get_parents(pending.pop())) - visited
        pending.extend(unvisited_parents)
        visited |= unvisited_parents
    return sorted(visited, key=lambda node: node.creation_index)
