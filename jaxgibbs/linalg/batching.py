"""Custom `vmap` rules, for functions that are written for one chain."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def mark_unbatched(value: Array) -> Array:
    """Return `value`, which must be equal in all chains, without a batch axis.

    Under `vmap`, a `cond` on the result runs only one branch, and a loop bounded by it keeps a scalar condition.
    """
    return value


@mark_unbatched.def_vmap
def _take_first_chain(chain_count: int, is_batched: list[bool], value: Array) -> tuple[Array, bool]:
    return mark_unbatched(value[0] if is_batched[0] else value), False


def batch_sequentially_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` call `function` once for each chain on a CPU. Other back ends batch it as usual.

    jaxlib's batched LAPACK calls wait on XLA's thread pool, and deadlock when two or more run at once.
    """
    sequential = jax.custom_batching.sequential_vmap(function)
    return lambda *args: (sequential if jax.default_backend() == "cpu" else function)(*args)


def batch_on_last_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert `function(shared, *arrays)`, whose arrays have chains on the last axis, to a function of one chain.

    `vmap` puts chains on the first axis, where a gather of rows copies one scalar at a time. With chains on the last
    axis it copies whole vectors. An array that is not batched gets a last axis of length 1. `shared` is passed as it
    is, and must not be batched.
    """

    @custom_vmap
    def call_single_chain(shared: Any, *arrays: Any) -> Any:
        return jax.tree.map(lambda x: x[..., 0], function(shared, *jax.tree.map(lambda x: x[..., None], arrays)))

    @call_single_chain.def_vmap
    def call_all_chains(chain_count: int, is_batched: list[Any], shared: Any, *arrays: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(is_batched[0])):
            raise NotImplementedError("Chains that run together must share their data.")
        inputs = jax.tree.map(
            lambda x, has_chains: jnp.moveaxis(x, 0, -1) if has_chains else x[..., None], arrays, tuple(is_batched[1:])
        )
        outputs = function(shared, *inputs)
        is_output_batched = jax.tree.map(lambda x: x.shape[-1] == chain_count, outputs)
        outputs = jax.tree.map(
            lambda x, has_chains: jnp.moveaxis(x, -1, 0) if has_chains else x[..., 0], outputs, is_output_batched
        )
        return outputs, is_output_batched

    return call_single_chain


def prevent_fusion[Tree](tree: Tree) -> Tree:
    """Make XLA store the arrays of `tree` on a CPU, instead of computing them inside each loop that reads them."""
    return jax.lax.optimization_barrier(tree) if jax.default_backend() == "cpu" else tree


def map_elements(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply an elementwise `function` to pytrees whose leaves broadcast together, as one loop over their elements.

    On a CPU, XLA would fuse the function into a loop over rows and a short loop over chains, which it vectorizes badly.
    """
    shape = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(arguments)))
    arguments = prevent_fusion(jax.tree.map(lambda x: jnp.broadcast_to(x, shape), arguments))
    results = prevent_fusion(function(*jax.tree.map(jnp.ravel, arguments)))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, math.prod(shape)).reshape(shape), results)
