"""The interface to ArviZ: conversion to a DataTree, leave-one-out estimates, and model comparison."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.posterior.observations import check_comparable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from arviz_stats import ELPDData

DEFAULT_LOO_DRAW_COUNT = 2000
_RESERVED_NAMES = "chain", "draw", "", "."
_NEGLIGIBLE_LOG_RATIO = 0.1  # Importance ratios whose logarithms span less than this count as equal.


def sanitize_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to one that is valid in ArviZ and netCDF.

    `/` becomes `_`, and a name that is reserved or would become a duplicate gets a trailing `_`.
    """
    names = list(names)
    sanitized = {name: name for name in names if name not in _RESERVED_NAMES and "/" not in name}
    for name in (name for name in names if name not in sanitized):
        candidate = name.replace("/", "_")
        while candidate in (*_RESERVED_NAMES, *sanitized.values()):
            candidate += "_"
        sanitized[name] = candidate
    return {name: sanitized[name] for name in names}


def build_data_tree(
    groups: Mapping[str, Mapping[str, np.ndarray]], axes: Mapping[str, tuple[str, Sequence[Any]]] | None = None
) -> xr.DataTree:
    """Convert arrays [chain, draw, ...] to a DataTree, in which no dimension has the name of a variable.

    Args:
        groups: The arrays of each group, by name.
        axes: For some arrays, the name and the labels of the first axis after chain and draw.
    """
    from arviz_base import from_dict  # slow to import, and not needed to sample

    variables = {name: x for arrays in groups.values() for name, x in arrays.items()}
    names = sanitize_names(variables)
    used_names = set(names.values())
    dims: dict[str, list[str]] = {names[name]: [] for name in variables}
    coords = {}
    for name, x in variables.items():
        for axis in range(x.ndim - 2):
            labeled_axis = axes.get(name) if axes and not axis else None
            dimension = labeled_axis[0] if labeled_axis else f"{names[name]}_dim_{axis}"
            while dimension in used_names:
                dimension += "_"
            used_names.add(dimension)
            dims[names[name]].append(dimension)
            if labeled_axis:
                coords[dimension] = labeled_axis[1]
    renamed = {group: {names[name]: x for name, x in arrays.items()} for group, arrays in groups.items()}
    with lock_numpyro_state(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found chain dimension to be longer")
        return from_dict(renamed, dims=dims, coords=coords)


def estimate_loo(log_likelihood: np.ndarray, has_discrete_parent: np.ndarray) -> ELPDData:
    """Return ArviZ's PSIS-LOO estimate, with no Pareto k left undefined.

    ArviZ gives NaN, and no warning, where the largest importance ratios are tied. That is harmless if all the ratios
    are nearly equal, unless a discrete site may have values that the observation excludes from every draw.

    Args:
        log_likelihood: The terms, as [chain, draw, observation].
        has_discrete_parent: For each observation, whether its term is conditional on a discrete latent site.
    """
    import arviz_stats

    terms = log_likelihood.astype(float)
    tree = build_data_tree({"posterior": {"total": terms.sum(-1)}, "log_likelihood": {"y": terms}})
    with lock_numpyro_state(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input contains infinite or NA values, is constant")
        result = arviz_stats.loo(tree, pointwise=True, reff=None if np.ptp(terms.sum(-1)) else 1.0)
    is_undefined = np.isnan(result.pareto_k.values)
    is_reliable = (np.ptp(terms, (0, 1)) < _NEGLIGIBLE_LOG_RATIO) & ~has_discrete_parent
    result.pareto_k = result.pareto_k.where(~is_undefined, np.where(is_reliable, 0, np.inf))
    if unreliable_count := int(np.sum(is_undefined & ~is_reliable)):
        result.warning = True
        warnings.warn(
            f"The importance ratios of {unreliable_count:,} observations are tied, so their leave-one-out estimates "
            "are unreliable and their Pareto k is inf. Sum the discrete sites out, or refit without each observation.",
            stacklevel=3,
        )
    return result


def compare(fits: Mapping[str, Any], *, site: Sequence[str] | str | None = None) -> pd.DataFrame:
    """Rank fits or posteriors of the same observations by ArviZ's leave-one-out estimate.

    Args:
        fits: Two or more `Fit` or `Posterior` objects, by name.
        site: The observed site of each `Posterior`, as for `Posterior.loo`. A `Fit` has only one.

    Returns:
        ArviZ's comparison table, with the best fit first.

    Raises:
        ModelError: If `fits` is not a mapping of two or more fits, or `loo` fails for one of them. Also if the fits
            differ in their rows, in the values or the scale of the outcome, or in whether the likelihood is a
            probability or a density.
    """
    import arviz_stats

    if not isinstance(fits, Mapping) or len(fits) < 2 or not all(hasattr(x, "get_observations") for x in fits.values()):
        raise ModelError('compare takes a dict of two or more fits, such as {"small": first, "large": second}.')
    options = {name: {} if hasattr(fit, "regression") else {"site": site} for name, fit in fits.items()}
    check_comparable({name: fit.get_observations(**options[name]) for name, fit in fits.items()})
    return arviz_stats.compare({name: fit.loo(**options[name]) for name, fit in fits.items()})
