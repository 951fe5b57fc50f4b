"""Selecting the latent sites that a prediction draws from their priors.

The draws of a site with an element for each row belong to the fitted rows, so they are invalid for other rows even if
the shapes are equal. A site is of this kind if its shape changes when the rows of the new arguments are repeated.
"""

import inspect
import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from scipy.sparse import issparse

from jaxgibbs.errors import ModelError
from jaxgibbs.model import Model, Structure
from jaxgibbs.model.copying import map_arrays
from jaxgibbs.model.sites import Site
from jaxgibbs.posterior.fitted_model import FittedModel
from jaxgibbs.posterior.simulation import trace_sites
from jaxgibbs.posterior.site_draws import find_obs_mask_sites

Shapes = dict[str, tuple[int, ...]]


def add_descendants(structure: Structure, sites: Collection[str], reuse: Collection[str]) -> frozenset[str]:
    """Return `sites` and their descendants outside `reuse`, whose fitted draws would not match the new parents."""
    resampled = set(sites)
    for name in structure.latents:
        if name not in reuse and structure.factors[name].inputs & resampled:
            resampled.add(name)
    return frozenset(resampled)


def select_resampled_sites(
    fitted_model: FittedModel, args: tuple[Any, ...], kwargs: dict[str, Any], resample: list[str], reuse: list[str]
) -> frozenset[str]:
    """Return the latent sites to resample, or raise ModelError if another has no draws for the new rows."""
    structure = fitted_model.structure
    unobserved, observed = _trace_site_shapes(fitted_model.model, args, kwargs)
    outcomes = observed | {name: shape for name, shape in unobserved.items() if name not in structure.latents}
    outcome_row_counts = {shape[0] for shape in outcomes.values() if shape}
    row_counts = _find_changed_row_counts(fitted_model.model, args, kwargs, outcome_row_counts)
    imputed = [f"{name}_unobserved" for name in find_obs_mask_sites(unobserved | observed)] if row_counts else []
    resampled = add_descendants(structure, {*resample, *imputed} - {*reuse}, reuse)

    shapes = {name: shape for name, shape in unobserved.items() if name in structure.latents and name not in resampled}
    resized = [name for name, shape in shapes.items() if math.prod(shape) != math.prod(structure.shapes[name])]
    if resized and not _extends_scan(fitted_model, args, kwargs, resampled, resized):
        name = resized[0]
        raise ModelError(
            f"{name} was drawn with the shape {structure.shapes[name]}, but these arguments give it {shapes[name]}. "
            f"If its elements belong to new units, pass resample={[*resample, *resized]!r}."
        )
    candidates = {name: shape for name, shape in shapes.items() if shape and name not in (*reuse, *resized)}
    row_latents: set[str] = set()
    for row_count in row_counts if candidates else ():
        row_latents |= _find_row_latents(fitted_model.model, args, kwargs, candidates, row_count)
    if names := [name for name in candidates if name in row_latents]:
        raise ModelError(
            f"The draws of {', '.join(names)} belong to the fitted rows, but the arguments hold other data. Pass "
            f"resample={[*resample, *names]!r} for new units, or reuse={[*reuse, *names]!r} for the fitted units."
        )
    return resampled


def _extends_scan(
    fitted_model: FittedModel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    resampled: frozenset[str],
    resized: list[str],
) -> bool:
    """Return whether NumPyro's `scan` continues the fitted draws of every `resized` site, as in a forecast."""

    def trace_values(values: dict[str, Array]) -> dict[str, Array]:
        sites = trace_sites(partial(fitted_model.model.call_with_arguments, args, kwargs), values, jax.random.key(0))
        return {name: sites[name]["value"] for name in resized}

    latents = fitted_model.structure.latents
    fitted_shapes = {name: jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for name, x in latents.items()}
    try:
        extended = jax.eval_shape(trace_values, {name: x for name, x in fitted_shapes.items() if name not in resampled})
    except ModelError:
        return False
    return all(extended[name].size > fitted_shapes[name].size for name in resized)


def _trace_site_shapes(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Shapes, Shapes]:
    """Return the shapes of the unobserved and of the observed sample sites under these arguments.

    Raises:
        ModelError: If the model raises an exception.
    """
    unobserved: Shapes = {}
    observed: Shapes = {}

    def make_placeholder(site: Site) -> Any:  # An improper prior has no sampler.
        if site["type"] != "sample" or site["is_observed"]:
            return None
        dtype = int if site["fn"].support.is_discrete else float
        return jnp.zeros(site["fn"].shape(site["kwargs"].get("sample_shape", ())), dtype)

    def record_shapes() -> None:
        call = handlers.substitute(lambda: model.call_with_arguments(args, kwargs), substitute_fn=make_placeholder)
        for name, site in trace_sites(call, {}, jax.random.key(0)).items():
            if site["type"] == "sample":
                (observed if site["is_observed"] else unobserved)[name] = np.shape(site["value"])

    jax.eval_shape(record_shapes)
    return unobserved, observed


def _find_changed_row_counts(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], outcome_row_counts: Collection[int]
) -> set[int]:
    """Return the row count of each array in the arguments that differs from those of `model`.

    An array's rows are along an axis whose length is in `outcome_row_counts`. Without such an axis, an array of the
    fitted shape is a table of groups, whose rows are along axis 0.
    """
    fitted_arguments = _bind_arguments(model, model.args, model.kwargs)
    row_counts = set()
    for name, argument in _bind_arguments(model, args, kwargs).items():
        fitted_arrays = _collect_arrays(fitted_arguments.get(name))
        for array in _collect_arrays(argument):
            shape = np.shape(array)
            same_shape = [x for x in fitted_arrays if np.shape(x) == shape]
            if any(_are_equal(array, x) for x in same_shape):
                continue
            if lengths := [length for length in shape if length in outcome_row_counts]:
                row_counts.add(lengths[0])
            elif same_shape and shape:
                row_counts.add(shape[0])
    return row_counts


def _find_row_latents(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Shapes, row_count: int
) -> set[str]:
    """Return the sites among `shapes` that have elements for the rows of the arrays with `row_count` rows."""

    def repeat_rows(array: Any) -> Any:
        if row_count not in (shape := np.shape(array)):
            return array
        indices = np.tile(np.arange(row_count), 2)
        rows = array.tocsr() if issparse(array) else np.asarray(array) if isinstance(array, list) else array
        return getattr(rows, "iloc", rows)[(slice(None),) * shape.index(row_count) + (indices,)]

    try:
        repeated_shapes, _ = _trace_site_shapes(model, *map_arrays(repeat_rows, (args, kwargs)))
    except ValueError, TypeError, IndexError, NotImplementedError:
        # The row count is fixed elsewhere, so compare the shapes instead. A random walk has row_count - 1 increments.
        return {name for name, shape in shapes.items() if row_count > 1 and {row_count, row_count - 1} & {*shape} - {1}}
    return {name for name, shape in shapes.items() if repeated_shapes.get(name, shape) != shape}


def _bind_arguments(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
    bound = inspect.signature(model.function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _collect_arrays(argument: Any) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, argument)
    return arrays


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if issparse(first) and issparse(second):
        return not (first != second).nnz
    if hasattr(first, "equals") and type(first) is type(second):
        return first.equals(second)
    first_array = np.asarray(first.todense() if hasattr(first, "todense") else first)
    second_array = np.asarray(second.todense() if hasattr(second, "todense") else second)
    if first_array.dtype.kind in "biuf" and second_array.dtype.kind in "biuf":
        dtype = jnp.result_type(float)
        return np.array_equal(first_array.astype(dtype), second_array.astype(dtype), equal_nan=True)
    return np.array_equal(first_array, second_array)
