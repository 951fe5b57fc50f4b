"""Conversion of the left side of a formula to the observed data of a family."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.design import evaluate_numbers
from jaxgibbs.regression.expressions import Expression, is_declared_factor
from jaxgibbs.regression.families import FAMILIES, ResponseKind
from jaxgibbs.regression.formula import Formula
from jaxgibbs.regression.frames import is_categorical, select_columns
from jaxgibbs.regression.labels import describe_non_numeric
from jaxgibbs.regression.messages import format_level, format_truncated_list

_MAX_LEVEL_COUNT = 100
_MAX_LISTED_LEVEL_COUNT = 5
_MAX_TRIAL_COUNT = np.iinfo(np.int32).max


class Response(NamedTuple):
    """The observed outcomes.

    Attributes:
        values: Numbers or level indices, as [row]. A censored response is an interval, as [row, 2], and a multivariate
            one is [row, outcome].
        levels: The labels of a categorical response's levels, or the names of a multivariate response's columns.
        trials: The number of trials in each row, for binomial counts.
    """

    values: np.ndarray
    levels: list[str]
    trials: np.ndarray | None = None


def read_response(formula: Formula, family: str, frame: pd.DataFrame, options: Mapping[str, float]) -> Response:
    """Evaluate the response of `formula` in `frame`.

    Raises:
        ModelError: If the response is not in the support of the `family` with these `options`.
    """
    text = formula.response
    kind = FAMILIES[family].response_kind
    if len(formula.response_expressions) > 1:
        return _read_matrix_response(formula, kind, frame)
    expression = formula.response_expressions[0]
    if not expression.variables or kind is ResponseKind.MULTIVARIATE:
        requirement = "cbind(y1, y2, ...)" if kind is ResponseKind.MULTIVARIATE else "a column"
        raise ModelError(f"The family {family} needs {requirement}, not {text}.")
    column = expression.compute_values(frame)
    column = column.astype("category") if is_declared_factor(column) else pd.Series(column)
    if kind.is_categorical:
        return _read_categorical_response(text, kind, column)
    if is_categorical(column):
        raise ModelError(f"The family {family} needs numbers in {text}, but {describe_non_numeric(column)}")
    y = column.to_numpy(float)
    is_count = kind is ResponseKind.COUNT
    is_valid = np.isfinite(y) & (_is_count(y) if is_count else True)
    is_valid &= (y >= options.get("lower", -np.inf)) & (y <= options.get("upper", np.inf))
    if not is_valid.all():
        requirement = "a count" if is_count else "from lower= to upper=" if "lower" in options else "finite"
        raise ModelError(
            f"{text} is {y[~is_valid][0]:g} in row {frame.index[~is_valid][0]}, but it must be {requirement}."
        )
    return Response(np.c_[y, y] if kind is ResponseKind.CENSORED else y, [])


def read_trials(expression: Expression, frame: pd.DataFrame) -> np.ndarray:
    """Return the number of trials in each row of the user's `frame`, or raise ModelError if one is not a count."""
    trials = evaluate_numbers(expression, select_columns(frame, expression.variables))
    if not np.all(_is_count(trials) & (trials <= _MAX_TRIAL_COUNT)):
        raise ModelError(f"The trials, {expression}, must be a whole number in every row.")
    return trials.astype(np.int32)


def _is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values % 1 == 0)


def _read_matrix_response(formula: Formula, kind: ResponseKind, frame: pd.DataFrame) -> Response:
    """Read successes and failures, or the columns of a multivariate binary response."""
    matrix = np.column_stack([evaluate_numbers(expression, frame) for expression in formula.response_expressions])
    has_counts = _is_count(matrix).all() and matrix.sum(1).max() <= _MAX_TRIAL_COUNT
    if kind is ResponseKind.BINARY and matrix.shape[1] == 2 and has_counts:
        return Response(matrix[:, 0].astype(np.int32), [], matrix.sum(1).astype(np.int32))
    if kind is ResponseKind.MULTIVARIATE and has_counts and matrix.max() <= 1:
        return Response(matrix.astype(np.int32), [expression.text for expression in formula.response_expressions])
    raise ModelError(
        f"{formula.response} must be successes and failures, for logit or probit; or 0s and 1s, for"
        " multivariate_probit."
    )


def _read_categorical_response(text: str, kind: ResponseKind, column: pd.Series) -> Response:
    if kind is ResponseKind.ORDERED and is_categorical(column) and not column.cat.ordered:
        raise ModelError(
            f"{text} has no order. Make it pd.Categorical(..., categories=[lowest, ..., highest], ordered=True)."
        )
    is_binary = kind is ResponseKind.BINARY
    if not is_categorical(column):
        numbers = column.astype(float)
        column = pd.Series(pd.Categorical(numbers, [0.0, 1.0] if is_binary and numbers.isin([0, 1]).all() else None))
    if kind is ResponseKind.NOMINAL or (is_binary and len(column.cat.categories) > 2):
        column = column.cat.remove_unused_categories()
    levels = [format_level(level) for level in column.cat.categories]
    if not 2 <= len(levels) <= (2 if is_binary else _MAX_LEVEL_COUNT):
        raise ModelError(
            f"{text} has {len(levels):,} level{'s' * (len(levels) != 1)}"
            f" ({format_truncated_list(levels, _MAX_LISTED_LEVEL_COUNT)}),"
            f" but this family needs {2 if is_binary else f'2 to {_MAX_LEVEL_COUNT}'}."
        )
    return Response(column.cat.codes.to_numpy(np.int32), levels)
