"""Summary tables of a regression's parameters and predictions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.posterior.summary import describe_draws, summarize_scalars
from jaxgibbs.priors import SpikeAndSlab
from jaxgibbs.regression.families import FAMILIES
from jaxgibbs.regression.parameters import extract_coefficients, extract_group_effects
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.spec import Draws


def summarize_parameters(regression: Regression, draws: Draws, parameters: Draws, prob: float) -> pd.DataFrame:
    """Summarize the scalar `parameters`. Under a spike and slab, add the probability that each coefficient is not 0."""
    table = summarize_scalars(parameters, prob)
    if not isinstance(regression.prior, SpikeAndSlab):
        return table
    included = {name: float(np.mean(x != 0)) for name, x in extract_coefficients(regression, draws)}
    return table.assign(included=pd.Series(included)) if included else table


def summarize_group_effects(regression: Regression, draws: Draws, prob: float) -> pd.DataFrame:
    """Return a row for each effect and level, or raise ModelError if there is no group term."""
    if not regression.groupings:
        raise ModelError("The formula has no group term.")
    tables = {
        name: pd.DataFrame(describe_draws(values.reshape(-1, len(level_labels)), prob), level_labels)
        for name, values, level_labels in extract_group_effects(regression, draws)
    }
    return pd.concat(tables, names=["effect", "level"])


def summarize_odds_ratios(regression: Regression, draws: Draws, prob: float) -> pd.DataFrame:
    """Return a row for the exponential of each coefficient, or raise ModelError if that is not an odds ratio."""
    if not FAMILIES[regression.family].has_logit_link or not regression.design.labels:
        raise ModelError("Odds ratios need a predictor, and the family logit, ordered_logit or softmax.")
    coefficients = dict(extract_coefficients(regression, draws, include_intercept=False))
    ratios = np.exp(np.stack([values.ravel() for values in coefficients.values()], 1).astype(float))
    return pd.DataFrame({"median": np.median(ratios, 0), **describe_draws(ratios, prob)}, list(coefficients))


def summarize_predictions(
    regression: Regression, predictions: np.ndarray, prob: float, index: Sequence[str] | pd.Index | None = None
) -> pd.DataFrame:
    """Return the mean, the sd and the central interval of each row of `predictions`.

    `predictions` is [draw, row] or [draw, row, level]. In the second case, the columns are (statistic, level) pairs.
    """
    statistics = describe_draws(predictions, prob)
    if predictions.ndim == 2:
        return pd.DataFrame(statistics, index)
    levels = regression.response.levels[-predictions.shape[2] :]
    return pd.concat({name: pd.DataFrame(values, index, levels) for name, values in statistics.items()}, axis=1)


def format_number(value: float) -> str:
    """Format a table entry with four significant digits, or from 1,000 upward as an integer."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
