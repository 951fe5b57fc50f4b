"""Sites other than sample sites: parameters with random initial values, and deterministic pytrees."""

import zlib
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxgibbs.errors import ModelError

Site = dict[str, Any]


class SiteDefaults(Messenger):
    """Give a `numpyro.param` with a callable initial value one key in every run, and allow a deterministic None."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "param" and not msg["args"]:
            msg["fn"] = handlers.seed(msg["fn"], zlib.crc32(msg["name"].encode()) >> 1)
        if msg["type"] == "deterministic" and msg["value"] is None:  # NumPyro calls `fn` for a site with no value.
            msg.update(fn=lambda: None, args=(), kwargs={})


def select_array_sites(trace: dict[str, Site]) -> dict[str, Site]:
    """Return the sample and deterministic sites of a trace, with one deterministic site for each leaf of a pytree.

    The leaf `value["a"][0]` of the site `d` is named `d.a.0`. None has no leaves, and a list or tuple that stacks
    into one array is one leaf.

    Raises:
        ModelError: If the name of a leaf is already taken.
    """
    sites = {}
    for name, site in trace.items():
        if site["type"] == "sample":
            sites[name] = site
        elif site["type"] == "deterministic":
            for path, leaf in jax.tree.leaves_with_path(site["value"], is_leaf=_is_stackable):
                leaf_name = f"{name}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else name
                if path and (leaf_name in trace or leaf_name in sites):
                    raise ModelError(f"An element of the deterministic site {name} has the duplicate name {leaf_name}.")
                sites[leaf_name] = site | {"name": leaf_name, "value": leaf}
    return sites


def _is_stackable(value: Any) -> bool:
    return isinstance(value, list | tuple) and _get_stacked_shape(value) is not None


def _get_stacked_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of nested lists and tuples as one array, or None if they are ragged or hold other nodes."""
    if not isinstance(value, list | tuple):
        return np.shape(value) if jax.tree_util.all_leaves([value]) else None
    shapes = {_get_stacked_shape(element) for element in value} or {()}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(value), *shape)
