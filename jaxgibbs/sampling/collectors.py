"""What the compiled sampling loop records after each draw.

Warm-up and sampling share one compiled loop, so it records what either of them needs. A `Selector` then discards the
remainder before the transfer to the host.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values


class Record(NamedTuple):
    """The outputs of one draw. In a buffer of records, every array has the leading axes [chain, draw]."""

    values: Values  # of the latent sites, and of the deterministic sites that are stored or summarized
    histories: tuple[Any, ...]  # `Update.get_history(state)` for each update


# Maps the fields of a buffer of records to the pytree of those arrays that the host needs.
Selector = Callable[[Values, tuple[Any, ...]], Any]


def select_sites(sites: Collection[str]) -> Selector:
    """Return a selector of the values of `sites`."""
    return lambda values, _: {site: values[site] for site in sites}


class Collector(NamedTuple):
    """Writes the records of a batch of chains to a device buffer, inside the compiled loop."""

    updates: tuple[Update, ...]
    deterministics: Program

    def init(self, values: Values, states: tuple[Any, ...], capacity: int) -> Record:
        """Return a zero-filled buffer for `capacity` draws of the chains that have these values and states."""
        shapes = jax.eval_shape(jax.vmap(self._compute_record), values, states)
        return jax.tree.map(lambda x: jnp.zeros((len(x), capacity, *x.shape[1:]), x.dtype), shapes)

    def update(self, buffer: Record, draw_index: Array, values: Values, states: tuple[Any, ...]) -> Record:
        """Return `buffer` with the record of each chain written at `draw_index`."""
        record = jax.vmap(self._compute_record)(values, states)
        return jax.tree.map(lambda target, x: lax.dynamic_update_index_in_dim(target, x, draw_index, 1), buffer, record)

    def _compute_record(self, values: Values, states: tuple[Any, ...]) -> Record:
        histories = tuple(update.get_history(state) for update, state in zip(self.updates, states, strict=True))
        return Record(values | self.deterministics(values), histories)
