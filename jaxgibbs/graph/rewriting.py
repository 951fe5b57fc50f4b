"""Graph transformations: substitution of nodes, and hoisting of loop-invariant subgraphs."""

from collections.abc import Mapping, Set
from dataclasses import replace

import jax

from jaxgibbs.graph.dependencies import ELEMENTWISE_PRIMITIVES
from jaxgibbs.graph.nodes import Node, Operation, find_all_ancestors, find_ancestors, make_input, make_result
from jaxgibbs.graph.tracing import trace_function


def substitute_nodes[Tree](roots: Tree, replacements: Mapping[Node, Node]) -> Tree:
    """Return a copy of the pytree of nodes `roots` in which each key of `replacements` is replaced by its value."""
    new_nodes = dict(replacements)
    new_operations: dict[Operation, Operation] = {}
    for node in find_all_ancestors(jax.tree.leaves(roots)):
        if node.operation and node not in new_nodes and any(operand in new_nodes for operand in node.operands):
            operands = tuple(new_nodes.get(operand, operand) for operand in node.operands)
            operation = new_operations.setdefault(node.operation, replace(node.operation, operands=operands))
            new_nodes[node] = make_result(operation, node.shape, node.dtype, node.output_index)
            new_nodes[node].inlined_body = node.inlined_body and new_nodes.get(node.inlined_body, node.inlined_body)
    return jax.tree.map(lambda node: new_nodes.get(node, node), roots)


def hoist_invariants[Tree](roots: Tree, varying_inputs: Set[str]) -> tuple[dict[str, Node], Tree]:
    """Extract the maximal subgraphs of `roots` that are not constant and do not depend on `varying_inputs`.

    Returns:
        The subgraphs by name, and a copy of `roots` in which each is replaced by an input with that name.
    """
    invariant_operands = [
        operand
        for node in find_all_ancestors(jax.tree.leaves(roots))
        if node.inputs & varying_inputs
        for operand in node.operands
        if operand.inputs and not operand.inputs & varying_inputs
    ]
    invariants = {f"part {index}": node for index, node in enumerate(dict.fromkeys(invariant_operands))}
    inputs = {node: make_input(name, node.shape, node.dtype) for name, node in invariants.items()}
    return invariants, substitute_nodes(roots, inputs)


def distribute_over_select(root: Node, varying_inputs: Set[str]) -> Node:
    """Rewrite f(where(c, a, b)) as where(c, f(a), f(b)), so that f(a) and f(b) can be hoisted.

    `root` is returned unchanged unless f is elementwise and only c depends on `varying_inputs`.
    """
    nodes = [node for node in find_ancestors([root], inline=True) if node.inputs & varying_inputs]
    select = next((node for node in nodes if node.kind == "select_n" and node.shape == root.shape), None)
    if select is None or select is root:
        return root
    later_nodes = set(nodes) - set(find_ancestors([select], inline=True))
    if not all(x.shape == root.shape and (x.inlined_body or x.kind in ELEMENTWISE_PRIMITIVES) for x in later_nodes):
        return root
    condition, *cases = select.operands
    results = [substitute_nodes(root, {select: case}) for case in cases]
    if any(result.inputs & varying_inputs for result in results):
        return root
    return trace_function(jax.lax.select_n, condition, *results)
