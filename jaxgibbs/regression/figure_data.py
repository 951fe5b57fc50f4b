"""The predictions behind the figures of a fit: replicated outcomes, and the mean along one predictor."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxgibbs.random.keys import Seed
from jaxgibbs.regression.new_rows import encode_new_rows
from jaxgibbs.regression.prediction import collect_predictions
from jaxgibbs.regression.predictors import check_predictor, compute_row_fractions, is_discrete_predictor
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.simulation import predict_batches
from jaxgibbs.regression.spec import Draws
from jaxgibbs.regression.tables import summarize_predictions

_GRID_POINT_COUNT = 100


class PredictiveCheck(NamedTuple):
    """Observed and replicated outcomes. A multivariate outcome is reduced to its number of events."""

    name: str
    observed: np.ndarray  # [observation]
    replicated: np.ndarray  # [draw, observation]
    weights: np.ndarray  # [observation]
    levels: list[str]  # empty for a numeric outcome


class EffectCurve(NamedTuple):
    """The predicted mean as a function of one predictor."""

    grid: pd.Series  # values of the predictor, with its name
    summary: pd.DataFrame  # a row for each value in `grid`
    label: str  # of the predicted quantity
    is_discrete: bool


def simulate_predictive_check(regression: Regression, draws: Draws, seed: Seed) -> PredictiveCheck:
    """Replicate the fitted outcomes. If the weights are integers, a row with the weight w is drawn w times."""
    weights = regression.weights
    repeat_counts = np.ones(len(weights), int) if np.any(weights % 1) else weights.astype(int)
    row_indices = np.repeat(np.arange(len(weights)), repeat_counts)
    replicated = collect_predictions(regression, draws, regression.data.iloc[row_indices], "outcome", seed)
    observed = regression.response.values[row_indices].reshape(len(row_indices), -1)
    is_multivariate = replicated.ndim == 3
    return PredictiveCheck(
        name=regression.parsed.response,
        observed=observed.sum(-1) if is_multivariate else observed[:, 0],
        replicated=replicated.sum(-1) if is_multivariate else replicated,
        weights=(weights / repeat_counts)[row_indices],
        levels=[] if is_multivariate else regression.response.levels,
    )


def compute_effect_curve(regression: Regression, draws: Draws, predictor: str, prob: float) -> EffectCurve:
    """Predict the mean along `predictor`, with the other predictors at their medians or modes.

    The effects of the group terms whose factors do not include `predictor` are set to 0.
    """
    check_predictor(regression, predictor)
    is_discrete = is_discrete_predictor(regression, predictor)
    values = regression.data[predictor].drop_duplicates().sort_values()
    grid = pd.DataFrame(
        {name: _compute_reference_value(regression, name) for name in regression.predictors}
        | {predictor: values.to_numpy() if is_discrete else np.linspace(values.min(), values.max(), _GRID_POINT_COUNT)}
    )
    zero_effects = {
        site: 0 * draws[site]
        for grouping in regression.groupings
        if predictor not in grouping.factors
        for site in regression.spec.get_effect_sites(grouping.name)
    }
    encoded = encode_new_rows(regression, grid, "mean")
    batches = predict_batches(regression.spec, {**draws, **zero_effects}, "mean", encoded)
    means = np.concatenate([batch for _, batch in batches], axis=1)
    response = regression.parsed.response
    if levels := regression.response.levels:
        label = f"P({response} = {levels[1]})" if means.ndim == 2 else f"P({response})"
    else:
        label = f"mean of {response}"
    return EffectCurve(grid[predictor], summarize_predictions(regression, means, prob), label, is_discrete)


def _compute_reference_value(regression: Regression, predictor: str) -> object:
    """Return the mode of a discrete predictor, or the median of a continuous one, over the observations."""
    column = regression.data[predictor]
    fractions = compute_row_fractions(regression)
    if is_discrete_predictor(regression, predictor):
        return pd.Series(fractions, column.index).groupby(column, observed=True).sum().idxmax()
    return np.quantile(column, 0.5, weights=fractions, method="inverted_cdf")
