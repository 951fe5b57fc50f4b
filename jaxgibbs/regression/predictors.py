"""Properties of a regression's predictors and rows that effects and contrasts depend on."""

import numpy as np

from jaxgibbs.regression.frames import is_categorical
from jaxgibbs.regression.labels import Role
from jaxgibbs.regression.messages import build_unknown_name_error
from jaxgibbs.regression.regression import Regression


def check_predictor(regression: Regression, name: str) -> None:
    """Raise ModelError if the right side of the formula does not read the column `name`."""
    if name not in regression.predictors:
        raise build_unknown_name_error(name, regression.predictors, "predictor")


def is_discrete_predictor(regression: Regression, name: str) -> bool:
    """Return whether a predictor is a factor, holds only 0 and 1, is only a grouping, or stands alone in C()."""
    column = regression.data[name]
    return (
        is_categorical(column)
        or column.isin([0, 1]).all()
        or name not in regression.parsed.non_grouping_columns
        or (name, Role.DECLARED_FACTOR) in regression.parsed.term_roles
    )


def compute_row_fractions(regression: Regression) -> np.ndarray:
    """Return each row's fraction of the observations. A row counts as its weight times its number of trials."""
    trials = regression.response.trials
    counts = regression.weights * (1 if trials is None else trials)
    return counts / counts.sum()
