"""One sweep of one chain, and the compiled loop that runs many sweeps of a group of chains."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.compiler import jit_low_optimization, jit_optimized
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.linalg.batching import mark_unbatched
from jaxgibbs.random import uniform
from jaxgibbs.random.keys import wrap_key_data
from jaxgibbs.sampling.collectors import Collector, Record
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.resource_analysis import analyze_loop


class ChainState(NamedTuple):
    """The state of one chain or, with a leading chain axis on every array, of a group of chains.

    Attributes:
        key_data: A Threefry key. Its first word identifies the chain, and its second counts the keys used so far.
            Incrementing a counter is cheaper than splitting, and makes the draws independent of the chunk boundaries.
        values: The value of each latent site.
        states: The state of each update.
    """

    key_data: Array
    values: Values
    states: tuple[Any, ...]


class SharedParameters(NamedTuple):
    """The arguments of the sampling loop that are the same for all chains."""

    updates: tuple[Update, ...]
    deterministics: Program  # computes the deterministic sites that are stored or summarized
    scan_probabilities: np.ndarray | None = None  # of each update in a random scan; None for a systematic scan


def initialize_chain(updates: Sequence[Update], key_data: Array, values: Values) -> ChainState:
    """Return the state of one chain at `values`."""
    states = []
    for update in updates:
        key_data = _increment_key(key_data)
        states.append(update.init(wrap_key_data(key_data), values))
    return ChainState(key_data, values, tuple(states))


def run_sweep(updates: Sequence[Update], chain: ChainState, scan_probabilities: np.ndarray | None = None) -> ChainState:
    """Apply every update to one chain in order, or one update that is selected with `scan_probabilities`.

    Under `vmap`, all chains share the selected index, since otherwise each chain would execute every update. This is
    valid because the index does not depend on their values.
    """
    key_data, values, states = chain
    if scan_probabilities is not None:
        key_data = _increment_key(key_data)
        selected_index = jnp.sum(mark_unbatched(uniform(wrap_key_data(key_data))) > jnp.cumsum(scan_probabilities)[:-1])
    new_states = []
    for index, (update, state) in enumerate(zip(updates, states, strict=True)):
        key_data = _increment_key(key_data)
        if any(set(update.sites) & set(earlier.sites) for earlier in updates[:index]):  # A mode jump shares its sites.
            state = update.reinitialize_state(wrap_key_data(key_data), values, state)
        step = partial(update.step, wrap_key_data(key_data))
        if scan_probabilities is None:
            values, state = step(values, state)
        else:
            values, state = lax.cond(selected_index == index, step, lambda *operands: operands, values, state)
        new_states.append(state)
    return ChainState(key_data, values, tuple(new_states))


def _increment_key(key_data: Array) -> Array:
    return key_data + np.array([0, 1], np.uint32)


@partial(jit_low_optimization, static_argnames="devices")
def initialize_group(updates: Sequence[Update], key_data: Array, values: Values, devices: Devices) -> ChainState:
    """Return the state of a group of chains. `key_data` and `values` have a leading chain axis."""
    return devices.run_sharded(
        lambda updates, shard: jax.vmap(partial(initialize_chain, updates))(*shard), updates, (key_data, values)
    )


@partial(jit_optimized, static_argnames=("chunk_length", "devices"), analyze_trace=analyze_loop)
def run_chunk(
    shared: SharedParameters, group: ChainState, draw_count: Array, thin: Array, chunk_length: int, devices: Devices
) -> tuple[ChainState, Record]:
    """Advance a group of chains by `draw_count` draws that are `thin` sweeps apart.

    Warm-up and sampling share this program, because the tuning parameters and both counts are run-time arguments.

    Returns:
        The new state, and a buffer with the axes [chain, chunk_length, ...] whose first `draw_count` draws are valid.
    """
    return devices.run_sharded(partial(_run_shard, chunk_length), (shared, draw_count, thin), group)


def _run_shard(
    chunk_length: int, arguments: tuple[SharedParameters, Array, Array], chains: ChainState
) -> tuple[ChainState, Record]:
    shared, draw_count, thin = arguments
    collector = Collector(shared.updates, shared.deterministics)
    sweep_chains = jax.vmap(partial(run_sweep, shared.updates, scan_probabilities=shared.scan_probabilities))

    def collect_draw(draw_index: Array, carry: tuple[ChainState, Record]) -> tuple[ChainState, Record]:
        chains, buffer = carry
        chains = lax.fori_loop(0, thin, lambda _, chains: sweep_chains(chains), chains)
        return chains, collector.update(buffer, draw_index, chains.values, chains.states)

    buffer = collector.init(chains.values, chains.states, chunk_length)
    return lax.fori_loop(0, draw_count, collect_draw, (chains, buffer))
