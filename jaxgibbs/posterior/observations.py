"""Checking that the leave-one-out estimates of several fits predict the same observations in the same measure."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpyro.distributions as dist

from jaxgibbs.distributions import OrderedProbit
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.model import Factor
from jaxgibbs.posterior.fitted_model import FittedModel

if TYPE_CHECKING:
    import pandas as pd

_CATEGORICAL = dist.BernoulliLogits, dist.BernoulliProbs, dist.CategoricalLogits, dist.CategoricalProbs, OrderedProbit


class Observations(NamedTuple):
    """The observations of a leave-one-out estimate, in its order. Each array has one entry per observation."""

    values: np.ndarray  # [observation, element]; NaN where the data are masked or unknown
    is_probability: np.ndarray  # False where the likelihood is a density
    is_categorical: bool  # whether the values are arbitrary codes
    row_labels: np.ndarray
    source_row_count: int  # before rows were dropped or masked
    has_dropped_rows: bool
    predictors: pd.DataFrame | None = None  # None if they are not known


def collect_observations(fitted_model: FittedModel, frequencies: Mapping[Factor, np.ndarray]) -> Observations:
    """Return the observations of the factors, given the number of observations that each event represents."""
    parts = [_read_events(fitted_model, factor) for factor in frequencies]
    width = max(values.shape[1] for values, _ in parts)
    values = np.concatenate([np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=np.nan) for x, _ in parts])
    is_probability = np.concatenate([x for _, x in parts])
    counts = np.concatenate(list(frequencies.values()))
    rows = np.repeat(np.arange(len(counts)), counts)
    is_categorical = all(issubclass(factor.distribution_type, _CATEGORICAL) for factor in frequencies)
    return Observations(values[rows], is_probability[rows], is_categorical, rows, len(counts), not counts.all())


def _read_events(fitted_model: FittedModel, factor: Factor) -> tuple[np.ndarray, np.ndarray]:
    """Return the data as [event, element], and whether each event's likelihood is a probability."""
    metadata = fitted_model.sites[factor.name]
    event_count = math.prod(fitted_model.get_batch_shape(factor))
    is_probability = np.full(factor.batch_shape, metadata.is_discrete)
    if factor.value.inputs or factor.distribution_type is dist.Unit:
        return np.full((event_count, 1), np.nan), is_probability.reshape(event_count, -1).all(1)
    data = evaluate_constant(factor.value).astype(float)
    element_shape = (2,) if factor.distribution_type is dist.IntervalCensoredDistribution else metadata.base_event_shape
    data = np.broadcast_to(data, (*factor.batch_shape, *element_shape)).reshape(*factor.batch_shape, -1)
    flags = {
        name: evaluate_constant(x) > 0 for name, x in factor.parameters.items() if "censored" in name and not x.inputs
    }
    for is_censored in flags.values():
        is_probability |= is_censored
    if factor.distribution_type is dist.IntervalCensoredDistribution:
        lower = np.where(flags.get("left_censored", False), data[..., 1], data[..., 0])
        upper = np.where(flags.get("right_censored", False), lower, data[..., 1])
        is_probability |= lower != upper
        data = lower[..., None] if np.array_equal(lower, upper) else np.stack([lower, upper], -1)
    data = np.where(evaluate_constant(factor.mask)[..., None], data, np.nan)
    return data.reshape(event_count, -1), is_probability.reshape(event_count, -1).all(1)


def check_comparable(observations: Mapping[str, Observations]) -> None:
    """Raise ModelError unless all the named fits predict the same observations in the same measure."""
    for (first_name, first), (second_name, second) in combinations(observations.items(), 2):
        names = f"{first_name} and {second_name}"
        if len(first.values) != len(second.values):
            raise ModelError(
                f"{names} have {len(first.values):,} and {len(second.values):,} observations. Fit the same rows, "
                "aggregated in the same way."
            )
        has_equal_values = _have_equal_values(first, second)
        if not (has_equal_values and _are_distinct(first.values)) and _have_different_rows(first, second):
            raise ModelError(
                f"{names} were fitted to different rows, or to rows in another order. Drop the rows with a missing "
                "value in any of the models, and fit each to the remaining rows."
            )
        if not has_equal_values:
            raise ModelError(
                f"{names} have different values of the outcome, so their predictive densities are not comparable. "
                "Fit the same rows of the same outcome, on the same scale."
            )
        if different_count := np.sum(first.is_probability != second.is_probability):
            raise ModelError(
                f"For {different_count:,} observations, one of {names} has a probability and the other has a density, "
                "which are not comparable. Use families that are both discrete, both continuous, or equally censored."
            )


def _have_equal_values(first: Observations, second: Observations) -> bool:
    if np.isnan(first.values).all() or np.isnan(second.values).all():  # A `numpyro.factor` has no data to compare.
        return True
    if first.values.shape != second.values.shape:
        return False
    if np.allclose(first.values, second.values, rtol=2e-7, atol=0, equal_nan=True):
        return True
    if not (first.is_categorical or second.is_categorical) or not (first.is_probability & second.is_probability).all():
        return False
    # A one-to-one recoding of categories changes no probability.
    pairs = np.unique(np.stack([first.values.ravel(), second.values.ravel()], 1), axis=0)
    pairs = pairs[~np.isnan(pairs).all(1)]
    return len(pairs) == len(np.unique(pairs[:, 0])) == len(np.unique(pairs[:, 1]))


def _are_distinct(values: np.ndarray) -> bool:
    """Return whether all the observations differ, in which case their values identify their rows."""
    return not np.isnan(values).any() and len(np.unique(values, axis=0)) == len(values)


def _have_different_rows(first: Observations, second: Observations) -> bool:
    """Return whether the rows provably differ. Different labels do not suffice, since an index may have been reset."""
    if np.array_equal(first.row_labels.astype(str), second.row_labels.astype(str)):
        return False
    if first.source_row_count == second.source_row_count and first.has_dropped_rows and second.has_dropped_rows:
        return True
    if first.predictors is None or second.predictors is None:
        return False
    shared = first.predictors.columns.intersection(second.predictors.columns)
    # The codes are the same for a column that was rescaled or recoded.
    return any(
        not np.array_equal(first.predictors[x].factorize()[0], second.predictors[x].factorize()[0]) for x in shared
    )
