"""One predictive draw of each site of a model, with flags for draws whose parameters are invalid."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.model.sites import Site
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.posterior.simulation import Arrays, trace_sites
from jaxgibbs.random.keys import wrap_key_data

_INVALID_SUFFIX = " (has invalid parameters)"
_INVALID_MASKED_SUFFIX = " (masked elements with invalid parameters)"
_BOUNDARY_TOLERANCE = 1e-6  # A rate of 0, or a probability that rounds to just over 1, is valid.
_MAX_FINITE_VALUE = 1e30  # An infinite parameter, such as a logit, is tested as this value.


def find_obs_mask_sites(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the names that `obs_mask` split into the sample sites NAME_observed and NAME_unobserved."""
    names = [name.removesuffix("_unobserved") for name in shapes if name.endswith("_unobserved")]
    return [name for name in names if shapes.get(f"{name}_observed") == shapes[f"{name}_unobserved"]]


def draw_sites(call: Callable[[], Any], values: dict[str, Array], key_data: Array) -> dict[str, Array]:
    """Return the deterministic sites, a draw of each sample site not in `values`, and flags for invalid draws."""
    model_key, outcome_key = jax.random.split(wrap_key_data(key_data))
    sites = trace_sites(call, values, model_key)
    outputs: dict[str, Array] = {}
    for (name, site), key in zip(sites.items(), jax.random.split(outcome_key, len(sites)), strict=True):
        if site["type"] == "deterministic":
            outputs[name] = jnp.asarray(site["value"])
        elif site["is_observed"] or name not in values:
            outputs |= _draw_site(site, key)
    # The deterministic site of obs_mask holds the data themselves.
    for name in find_obs_mask_sites({name: jnp.shape(x["value"]) for name, x in sites.items() if "fn" in x}):
        for suffix in ("", _INVALID_MASKED_SUFFIX) if name in sites and sites[name]["type"] == "deterministic" else ():
            if (draw := outputs.get(f"{name}_observed{suffix}")) is not None:
                outputs[name + suffix] = draw
    return outputs


def _draw_site(site: Site, key: Array) -> dict[str, Array]:
    name = site["name"]
    distribution = site["fn"]
    draw = site["value"]
    if site["is_observed"]:
        if distribution.event_shape == (0,) or isinstance(distribution, dist.Unit):
            return {}
        value_batch_shape = np.shape(draw)[: np.ndim(draw) - distribution.event_dim]
        try:
            with lock_numpyro_state():
                draw = distribution.expand(np.broadcast_shapes(distribution.batch_shape, value_batch_shape)).sample(key)
        except Exception as error:
            raise ModelError(f"Drawing {name} failed with {describe_failure(error)}") from error
    is_invalid, mask = _find_invalid_elements(distribution, draw)
    outputs = {name: draw, name + _INVALID_SUFFIX: jnp.any(is_invalid & mask)}
    return outputs if mask is True else outputs | {name + _INVALID_MASKED_SUFFIX: is_invalid & ~mask}


def _find_invalid_elements(distribution: dist.Distribution | None, draw: Array) -> tuple[Array, Array | bool]:
    """Return which elements of `draw` are not NaN although their parameters are invalid, and the site's mask.

    A sampler gives no sign of an invalid parameter: Bernoulli draws 0 for a logit of NaN.
    """
    is_valid = jnp.ones(jnp.shape(draw), bool)
    mask: Array | bool = True
    while isinstance(distribution, dist.Distribution):
        event_axes = (..., *[None] * distribution.event_dim)
        if isinstance(distribution, dist.MaskedDistribution):
            mask &= jnp.asarray(distribution._mask)[event_axes]
        for name, constraint in distribution.arg_constraints.items():
            value = vars(distribution).get(name)
            if isinstance(value, jax.Array | np.ndarray | float) and not dist.constraints.is_dependent(constraint):
                is_satisfied = _is_valid_parameter(constraint, value)[event_axes]
                sizes = zip(is_satisfied.shape[::-1], is_valid.shape[::-1], strict=False)
                if is_satisfied.ndim <= is_valid.ndim and all(size in (1, draw_size) for size, draw_size in sizes):
                    is_valid &= is_satisfied
        distribution = vars(distribution).get("base_dist")
    return ~is_valid & ~jnp.isnan(draw), mask


def _is_valid_parameter(constraint: dist.constraints.Constraint, value: Array | np.ndarray | float) -> Array:
    if constraint.event_dim or constraint.is_discrete:
        return ~jnp.isnan(value).any(tuple(range(-min(constraint.event_dim, jnp.ndim(value)), 0)))
    finite = jnp.clip(value, -_MAX_FINITE_VALUE, _MAX_FINITE_VALUE)
    return constraint(finite + _BOUNDARY_TOLERANCE) | constraint(finite - _BOUNDARY_TOLERANCE)


def handle_invalid_draws(results: Arrays) -> Arrays:
    """Raise ModelError for an invalid draw that is not masked. A masked one becomes NaN."""
    draws = {name: x for name, x in results.items() if not name.endswith((_INVALID_SUFFIX, _INVALID_MASKED_SUFFIX))}
    for name in draws:
        if np.any(results.get(name + _INVALID_SUFFIX, False)):
            raise ModelError(
                f"The distribution of {name} has a parameter that is NaN or out of range. Check the arguments of "
                "predict for missing values."
            )
        if np.any(is_invalid := results.get(name + _INVALID_MASKED_SUFFIX, False)):
            draws[name] = np.where(is_invalid, np.float32(np.nan), draws[name])
    return draws
