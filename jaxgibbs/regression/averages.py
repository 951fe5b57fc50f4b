"""Weighted averages of the predicted mean: contrasts between settings of the predictors, and poststratification."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxgibbs.errors import ModelError
from jaxgibbs.random.keys import Seed
from jaxgibbs.regression import frames
from jaxgibbs.regression.new_rows import encode_new_rows
from jaxgibbs.regression.predictors import check_predictor, compute_row_fractions
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.simulation import predict_batches
from jaxgibbs.regression.spec import Draws

type Setting = Mapping[str, Any]  # for some predictors: a value, one value for each row, or a function of the column


def compute_contrast(
    regression: Regression, draws: Draws, first: Setting, second: Setting, seed: Seed = 0
) -> np.ndarray:
    """Return the mean under `first` less the mean under `second`, averaged over observations, as [draw, 1, ...]."""
    frame = pd.concat([_apply_setting(regression, setting) for setting in (first, second)], ignore_index=True)
    fractions = compute_row_fractions(regression)
    return _sum_means(regression, draws, frame, np.r_[fractions, -fractions], np.zeros(len(frame), int), seed)


def compute_stratum_means(
    regression: Regression, draws: Draws, table: pd.DataFrame, weights: str, by: list[str], seed: Seed
) -> tuple[np.ndarray, pd.Index]:
    """Average the predicted mean over the rows of a census `table`, within each combination of the columns `by`.

    Returns:
        The averages as [draw, stratum, ...], and the labels of the strata. A stratum whose `weights` sum to 0 has NaN.
    """
    row_weights = frames.select_columns(table, [weights, *by])[weights]
    frames.check_weights(row_weights)
    strata = table.groupby(by, observed=True, dropna=False) if by else None
    stratum_indices = np.zeros(len(table), int) if strata is None else strata.ngroup().to_numpy()
    totals = np.bincount(stratum_indices, row_weights)
    fractions = row_weights.to_numpy() / np.where(totals > 0, totals, np.nan)[stratum_indices]
    labels = pd.Index(["all"]) if strata is None else strata.size().index
    return _sum_means(regression, draws, table, fractions, stratum_indices, seed), labels


def _apply_setting(regression: Regression, setting: Setting) -> pd.DataFrame:
    """Return the fitted rows, with the predictors in `setting` replaced."""
    if not isinstance(setting, Mapping):
        raise ModelError(f'A setting must be a dict, such as {{"x": 1.0}}, not a {type(setting).__name__}.')
    data = regression.data
    for name, value in setting.items():
        check_predictor(regression, name)
        if np.shape(value) not in ((), (len(data),)):
            raise ModelError(f"Set {name} to one value, or to a function of its column.")
    return data.assign(**{name: value(data[name]) if callable(value) else value for name, value in setting.items()})


def _sum_means(
    regression: Regression, draws: Draws, frame: pd.DataFrame, weights: np.ndarray, segment_ids: np.ndarray, seed: Seed
) -> np.ndarray:
    """Return the weighted sum of the predicted means of the rows in each segment, as [draw, segment, ...]."""
    encoded = encode_new_rows(regression, frame, "mean")
    if len(encoded.row_indices) < len(frame) or not len(frame):
        raise ModelError(f"An average needs rows, with a value in each of {', '.join(regression.predictors)}.")
    weight_matrix = sparse.csc_array((weights, (segment_ids, np.arange(len(frame)))))
    total = np.zeros(())
    for row_slice, batch in predict_batches(regression.spec, draws, "mean", encoded, seed):
        means = np.moveaxis(batch, 1, 0).astype(float)
        total = total + (weight_matrix[:, row_slice] @ means.reshape(len(means), -1)).reshape(-1, *means.shape[1:])
    return np.moveaxis(total, 0, 1)
