"""A proof that nodes depend on an input z only through z - location, as they do under `LocScaleReparam`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.graph.nodes import Node, find_ancestors, make_constant, make_input
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function


def absorb_location[Tree](roots: Tree, z: Node, location: Node) -> Tree | None:
    """Rewrite a pytree of nodes so that the input `z` represents z - location.

    Returns:
        The rewritten roots, or None unless they depend on `z` only through that difference.
    """
    deviation = make_input(f"{z.name} (deviation)", z.shape, z.dtype)
    differences = [
        node
        for node in find_ancestors(jax.tree.leaves(roots))
        if node.kind == "sub" and node.operands[0] is z and node.shape == z.shape
        if z.name not in node.operands[1].inputs and _are_equal_multiples(node.operands[1], location)
    ]
    rewritten = substitute_nodes(roots, dict.fromkeys(differences, deviation))
    is_location_zero = not location.inputs and not evaluate_constant(location).any()
    if not is_location_zero and any(z.name in node.inputs for node in jax.tree.leaves(rewritten)):
        return None
    return substitute_nodes(rewritten, {deviation: z})


def _are_equal_multiples(first: Node, second: Node) -> bool:
    """Return whether two nodes are equal, if each is a constant multiple of a broadcast node.

    Their difference is affine in those nodes, so it is identically zero if it is zero at a random point.
    """
    rng = np.random.default_rng(0)
    bases = dict.fromkeys(base for base in map(_strip_constant_factors, (first, second)) if base.inputs)
    random_values = {base: make_constant(rng.uniform(1, 2, base.shape), base.dtype) for base in bases}
    difference = trace_function(jnp.subtract, *substitute_nodes((first, second), random_values))
    return all(base.dtype.kind == "f" for base in bases) and not evaluate_constant(difference).any()


def _strip_constant_factors(node: Node) -> Node:
    while node.kind in ("mul", "broadcast_in_dim", "reshape"):
        latent_operands = [operand for operand in node.operands if operand.inputs]
        if len(latent_operands) > 1:
            break
        (node,) = latent_operands
    return node
