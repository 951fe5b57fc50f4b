"""The builder of user-defined conditional updates."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.custom import KEY_INPUT, ConditionalKernel
from jaxgibbs.model import Model
from jaxgibbs.random.keys import wrap_key_data


def conditional(
    model: Model, sites: str | Sequence[str], function: Callable[[Array, Values], object]
) -> ConditionalKernel:
    """Build an update for `plan(model, use=[...])` from a user-defined conditional.

    The function is traced immediately, for one chain, and the arrays that it refers to are copied.

    Args:
        model: A `Model` or a `Density`.
        sites: The name of the latent site to update, or the names of several to update jointly.
        function: Called as `function(key, values)`, where `values` maps every latent site to its current value.
            For one site, it returns that site's conditional as a NumPyro distribution, or a draw from it. For several
            sites, it returns a dict of draws. Any transition that leaves the conditional invariant is valid.

    Returns:
        The update.

    Raises:
        ModelError: If a name in `sites` is not a latent site, if `function` raises an exception, or if its result has
            the wrong type or shape.
    """
    structure = model.read_structure()
    names = (sites,) if isinstance(sites, str) else tuple(sites)
    structure.validate_latent_names(names)
    subject = f"The conditional of {', '.join(names)}"

    def sample_sites(key_data: Array, values: Values) -> Values:
        function_key, distribution_key = jax.random.split(wrap_key_data(key_data))
        try:
            result = function(function_key, dict(values))
        except Exception as error:
            raise ModelError(f"{subject} failed with {describe_failure(error)}") from error
        if len(names) == 1 and isinstance(result, dist.Distribution):
            result = _sample_broadcast(result, distribution_key, names[0], values[names[0]].shape)
        if len(names) == 1 and not isinstance(result, dict):
            result = {names[0]: result}
        if not isinstance(result, dict) or set(result) != set(names):
            raise ModelError(f"{subject} must return a dict with a draw for each of those sites.")
        return {name: _validate_draw(result[name], name, values[name]) for name in names}

    inputs = {name: latent.value for name, latent in structure.latents.items()}
    return ConditionalKernel(names, build_program(trace_function(sample_sites, KEY_INPUT, inputs)))


def _sample_broadcast(distribution: dist.Distribution, key: Array, site: str, shape: tuple[int, ...]) -> Array:
    """Draw an array of `shape`, with independent elements along the axes that `distribution` is broadcast over."""
    try:
        distribution = distribution.expand(shape[: len(shape) - distribution.event_dim])
    except ValueError:
        raise ModelError(
            f"The conditional of {site} has the shape {distribution.shape()}, but the site has {shape}."
        ) from None
    return distribution.sample(key)


def _validate_draw(draw: object, site: str, current: Array) -> Array:
    """Return `draw` with the dtype of the site's `current` value, after checking its type and shape."""
    subject = f"The conditional of {site}"
    if not isinstance(draw, jax.Array | np.ndarray | np.generic | int | float):
        raise ModelError(f"{subject} returned {type(draw).__name__}, which is not an array.")
    if jnp.shape(draw) != current.shape:
        raise ModelError(f"{subject} has the shape {jnp.shape(draw)}, but the site has {current.shape}.")
    if jnp.issubdtype(jnp.result_type(draw), jnp.floating) and not jnp.issubdtype(current.dtype, jnp.floating):
        raise ModelError(f"{subject} returned floats, but the site has an integer dtype.")
    return jnp.asarray(draw, current.dtype)
