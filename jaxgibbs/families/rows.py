"""Helpers for the rows of a factor, which are the elements of its batch shape, and for their masks and weights."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from jaxgibbs.graph.nodes import Node, depends_only_on_integers
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor


def collect_inputs(nodes: Iterable[Node]) -> frozenset[str]:
    """Return the names of the latent sites on which any of `nodes` depends."""
    return frozenset[str]().union(*(node.inputs for node in nodes))


def evaluate_rows(factor: Factor, node: Node) -> np.ndarray:
    """Return the value of a constant `node` as a flat array, with one element for each row of `factor`."""
    return np.broadcast_to(evaluate_constant(node), factor.batch_shape).ravel()


def find_used_rows(factor: Factor) -> np.ndarray:
    """Return a mask, of the batch shape, of the rows that can contribute. The factor's weight must be constant."""
    may_be_unmasked = bool(factor.mask.inputs) or evaluate_constant(factor.mask)
    return np.broadcast_to(may_be_unmasked & (evaluate_constant(factor.weight) > 0), factor.batch_shape)


def find_row_weight_rejection(factor: Factor) -> str | None:
    """Return why no form can represent the factor's mask and weight, or None if one can.

    A mask that depends only on discrete sites is supported, as a latent field of the likelihood.
    """
    sites = factor.weight.inputs | (frozenset() if depends_only_on_integers(factor.mask) else factor.mask.inputs)
    return f"its mask or weight depends on {', '.join(sorted(sites))}" if sites else None


def apply_row_weights(factor: Factor, log_density: Node) -> Node:
    """Return `log_density` times the factor's weight, with 0 in the masked rows."""
    if factor.is_unmasked_and_unweighted:
        return log_density
    return trace_function(
        lambda x, mask, weight: jnp.where(mask & (weight > 0), weight * x, 0), log_density, factor.mask, factor.weight
    )
