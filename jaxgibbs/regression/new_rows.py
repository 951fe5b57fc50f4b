"""Encoding of a user's new rows with the types, the transforms and the levels of the fitted rows."""

from operator import itemgetter

import jax
import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression import frames
from jaxgibbs.regression.design import compute_total_offset
from jaxgibbs.regression.messages import build_unknown_name_error, format_level
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.responses import read_trials
from jaxgibbs.regression.simulation import EncodedRows, encode_fitted_rows
from jaxgibbs.regression.spec import PredictionKind, Rows

_PREDICTION_KINDS = "linear", "mean", "outcome"


def encode_new_rows(regression: Regression, data: frames.FrameLike | None, kind: PredictionKind) -> EncodedRows:
    """Encode the complete rows of `data`, or the fitted rows if `data` is None, for a prediction of this `kind`.

    Raises:
        ModelError: If `kind` is unknown, or a predictor is missing, has another type or has an unseen factor level.
    """
    if kind not in _PREDICTION_KINDS:
        raise build_unknown_name_error(kind, _PREDICTION_KINDS, "kind of prediction")
    fitted = encode_fitted_rows(regression.rows)
    if data is None:
        return fitted
    source = frames.as_frame(data)
    frame = frames.select_columns(source, regression.predictors).dropna()
    if not len(frame):
        return fitted._replace(rows=jax.tree.map(itemgetter(slice(1)), fitted.rows), row_indices=np.zeros(0, int))
    non_grouping_columns = regression.parsed.non_grouping_columns
    for name in regression.predictors:
        fitted_column = regression.data[name]
        if frames.has_long_ids(fitted_column) and not frames.is_categorical(frame[name]):
            frames.check_exact_ids(source[name])
        convert_column = _convert_to_levels if frames.is_categorical(fitted_column) else _convert_to_numbers
        frame[name] = convert_column(frame[name], fitted_column, is_grouping_only=name not in non_grouping_columns)
    X = regression.design.build_matrix(frame) - regression.column_centers
    offset = compute_total_offset(regression.parsed.offsets, frame)
    groups = [grouping.encode_rows(frame) for grouping in regression.groupings]
    trials_expression = regression.parsed.trials if kind == "outcome" else None
    trials = read_trials(trials_expression, source.iloc[frame.index]) if trials_expression else None
    rows = Rows(X, offset, [group_rows for group_rows, _ in groups], trials)
    return EncodedRows(rows, tuple(new_level_count for _, new_level_count in groups), frame.index.to_numpy())


def _convert_to_numbers(column: pd.Series, fitted: pd.Series, *, is_grouping_only: bool) -> pd.Series:
    """Convert a column that was fitted as numbers. In a grouping, other values are kept, as unseen levels."""
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    if is_grouping_only:
        rounded = numbers.astype(np.float32).astype(float)  # An id such as 0.1 may have been fitted in float32.
        numbers = numbers.where(numbers.isin(fitted) | ~rounded.isin(fitted) | (numbers % 1 == 0), rounded)
        return numbers.astype(object).where(numbers.notna(), column.astype(object))
    if numbers.isna().any():
        raise ModelError(f"{column.name} was fitted as numbers, but it now holds {column[numbers.isna()].iloc[0]!r}.")
    return numbers.astype(float)


def _convert_to_levels(column: pd.Series, fitted: pd.Series, *, is_grouping_only: bool) -> pd.Categorical | np.ndarray:
    """Match a column to the fitted levels by label. Only in a grouping may it have unseen levels."""
    fitted_levels = fitted.cat.categories
    is_retyped = column.dtype.kind == "f" and isinstance(fitted.iloc[0], str)
    if is_retyped and not column.map(format_level).isin(fitted_levels).any():
        raise ModelError(f"{column.name} was fitted as strings, but it now holds numbers that match none of them.")
    levels_by_label = {format_level(level): level for level in fitted_levels}
    if fitted_levels.dtype == bool:
        levels_by_label |= {str(int(level)): level for level in fitted_levels}
    factor = pd.Categorical(column).remove_unused_categories()
    levels = np.array([levels_by_label.get(format_level(level), level) for level in factor.categories], object)
    if is_grouping_only:
        return levels[factor.codes]
    for level in factor.categories:
        if level not in fitted_levels and format_level(level) not in levels_by_label:
            raise build_unknown_name_error(format_level(level), levels_by_label, f"fitted level of {column.name} named")
    return pd.Categorical(levels[factor.codes], fitted_levels)
