"""Evaluating a function at each of many draws, in batches of bounded size."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro import handlers

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import ModelError, describe_failure, validate_integer
from jaxgibbs.graph.nodes import Node, find_all_ancestors, make_input
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.host import check_draw_memory
from jaxgibbs.model.sites import Site, SiteDefaults, select_array_sites
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.random.keys import get_key_data, wrap_key_data

Arrays = dict[str, np.ndarray]

MAX_BATCH_ELEMENTS = 2**22  # the approximate size of the intermediate arrays of one batch
_MIN_THINNED_CHAIN_LENGTH = 16  # Thinning drops chains rather than leave fewer draws in each.
MAX_CACHED_PROGRAMS = 32  # in memory. A program that draws variates takes about 60 of a process's memory mappings.
KEY_INPUT = "(key)"


class PredictiveProgram(NamedTuple):
    """A traced prediction whose constants are inputs, so that their values do not affect its compilation.

    Attributes:
        function: Maps `constants`, one draw of the latent sites and the key data `KEY_INPUT` to a dict of arrays.
        constants: The inputs that are the same for every draw.
        element_count: The total size of the results for one draw.
    """

    function: Program
    constants: Arrays
    element_count: int


def thin_draws(draws: Mapping[str, np.ndarray], max_draw_count: int | None) -> Arrays:
    """Return at most `max_draw_count` evenly spaced draws in total, from as many chains as possible. None keeps all."""
    chain_count, draw_count = next(iter(draws.values())).shape[:2]
    validate_integer("draws", max_draw_count, 1)
    if max_draw_count is None or max_draw_count >= chain_count * draw_count:
        return dict(draws)
    chain_count = min(chain_count, max(1, max_draw_count // _MIN_THINNED_CHAIN_LENGTH))
    thinned_length = min(draw_count, max_draw_count // chain_count)
    indices = np.arange(1, thinned_length + 1) * draw_count // thinned_length - 1
    return {name: x[:chain_count, indices] for name, x in draws.items()}


def map_draws(
    function: Callable[[Arrays, np.ndarray], Arrays], draws: Mapping[str, np.ndarray], elements_per_draw: int
) -> Arrays:
    """Call `function(values, draw_indices)` on batches of draws.

    All batches have the same size, so that they share one compilation. The last is padded with the first draws.

    Args:
        function: Maps arrays [batch, ...], and the flat indices of those draws, to a dict of arrays [batch, ...].
        draws: Arrays [chain, draw, ...].
        elements_per_draw: The approximate number of array elements that `function` creates for each draw.

    Returns:
        Each result of `function`, as [chain, draw, ...].

    Raises:
        ModelError: If a result would not fit in memory.
    """
    draw_shape = next(iter(draws.values())).shape[:2]
    draw_count = math.prod(draw_shape)
    flat = {name: x.reshape(draw_count, *x.shape[2:]) for name, x in draws.items()}
    max_batch_size = max(1, MAX_BATCH_ELEMENTS // max(elements_per_draw, 1))
    batch_size = math.ceil(draw_count / math.ceil(draw_count / max_batch_size))
    results: Arrays = {}
    for start in range(0, draw_count, batch_size):
        indices = np.arange(start, start + batch_size) % draw_count
        for name, batch in function({name: x[indices] for name, x in flat.items()}, indices).items():
            if name not in results:
                check_draw_memory(name, draw_count * batch.nbytes // batch_size)
                results[name] = np.empty((draw_count, *batch.shape[1:]), batch.dtype)
            results[name][start : start + batch_size] = np.asarray(batch)[: draw_count - start]
    return {name: x.reshape(*draw_shape, *x.shape[1:]) for name, x in results.items()}


def map_draws_to_array(
    function: Callable[[Arrays], np.ndarray], draws: Mapping[str, np.ndarray], elements_per_draw: int
) -> np.ndarray:
    """Apply `map_draws` to a function that returns one array and does not need the draw indices."""
    name = "The intermediate result"  # `check_draw_memory` reports this name.
    return map_draws(lambda values, _: {name: function(values)}, draws, elements_per_draw)[name]


def make_key_input() -> Node:
    """Return the input of a `PredictiveProgram` that holds the data of each draw's Threefry key."""
    return make_input(KEY_INPUT, (2,), np.dtype(np.uint32))


def build_predictive_program(outputs: dict[str, Node]) -> PredictiveProgram:
    """Return the program that computes `outputs`. It refers to no model code, so the disk cache can store it."""
    # Prediction needs no derivatives, and a custom derivative would make each trace a different program.
    while bodies := {node: node.inlined_body for node in find_all_ancestors(outputs.values()) if node.inlined_body}:
        outputs = substitute_nodes(outputs, bodies)
    constants = [node for node in find_all_ancestors(outputs.values()) if not node.operation and not node.inputs]
    inputs = {node: make_input(f"(constant {index})", node.shape, node.dtype) for index, node in enumerate(constants)}
    return PredictiveProgram(
        build_program(substitute_nodes(outputs, inputs)),
        {inputs[node].name: node.value for node in constants},
        sum(math.prod(node.shape) for node in outputs.values()),
    )


def simulate_draws(program: PredictiveProgram, draws: Mapping[str, np.ndarray], key: Array) -> Arrays:
    """Evaluate `program` at each draw, with a different key each time.

    Args:
        program: The prediction for one draw.
        draws: Arrays [chain, draw, ...], by site name.
        key: PRNG key.

    Returns:
        Each result of `program`, as [chain, draw, ...].
    """
    constants = jax.device_put(program.constants)
    leaves, treedef = jax.tree.flatten((program.function, constants, dict(draws)))
    simulate = _jit_simulation((treedef, *((x.shape, x.dtype) for x in leaves)))
    run_batch = functools.partial(simulate, program.function, constants, get_key_data(key))
    return map_draws(run_batch, draws, program.element_count + sum(x[0, 0].size for x in draws.values()))


@functools.lru_cache(MAX_CACHED_PROGRAMS)
def _jit_simulation(signature: Hashable) -> Callable[..., Arrays]:
    """Return a separate jitted function for each `signature`, so that eviction frees its executable."""
    return jit_low_optimization(_simulate_batch)


def _simulate_batch(
    function: Program, constants: dict[str, Array], key_data: Array, values: dict[str, Array], draw_indices: Array
) -> dict[str, Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(wrap_key_data(key_data), draw_indices)
    return jax.vmap(lambda inputs: function(constants | inputs))(values | {KEY_INPUT: jax.random.key_data(keys)})


def trace_sites(call: Callable[[], Any], values: Mapping[str, Array], key: Array) -> dict[str, Site]:
    """Run a model, and return its sample and deterministic sites.

    Args:
        call: The model, with its arguments bound.
        values: Values of unobserved sites. The other unobserved sites are drawn from their distributions.
        key: PRNG key.

    Raises:
        ModelError: If the model raises an exception.
    """

    def get_value(site: Site) -> Array | None:
        return values.get(site["name"]) if site["type"] == "sample" and not site["is_observed"] else None

    try:
        with lock_numpyro_state():
            seeded = handlers.seed(SiteDefaults(call), key)
            trace = handlers.trace(handlers.substitute(seeded, substitute_fn=get_value)).get_trace()
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"Drawing from the model failed with {describe_failure(error)}") from error
    return select_array_sites(trace)


@jit_low_optimization
def evaluate_program_batch(function: Program, values: Mapping[str, np.ndarray]) -> Any:
    """Return the outputs of `function` for each entry along the first axis of `values`."""
    return jax.vmap(function)(values)
