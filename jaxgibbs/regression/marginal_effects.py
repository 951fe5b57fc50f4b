"""Average marginal effects over the observations of a fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.averages import compute_contrast
from jaxgibbs.regression.design_derivatives import DesignFunction
from jaxgibbs.regression.messages import format_level
from jaxgibbs.regression.predictors import check_predictor, compute_row_fractions, is_discrete_predictor
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.simulation import encode_fitted_rows, predict_batches
from jaxgibbs.regression.spec import Draws


def compute_marginal_effects(
    regression: Regression, draws: Draws, names: Sequence[str] | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the label and the draws, as [draw, 1, ...], of each effect of the predictors `names`, by default all.

    Raises:
        ModelError: If a name is not a predictor, or a predictor has both a slope and a jump, or an infinite slope.
    """
    for name in names or dict.fromkeys(name for name, _ in regression.parsed.term_roles):
        check_predictor(regression, name)
        levels = regression.data[name].drop_duplicates().sort_values()
        if len(levels) < 2:
            continue
        function = DesignFunction(regression, name)
        if not is_discrete_predictor(regression, name) and (levels := function.find_step_levels()) is None:
            yield name, _compute_average_derivative(function, draws)
            continue
        reference, *other_levels = levels
        for level in other_levels:
            label = f"{name}: {format_level(level)} - {format_level(reference)}"
            yield label, compute_contrast(regression, draws, {name: level}, {name: reference})


def _compute_average_derivative(function: DesignFunction, draws: Draws) -> np.ndarray:
    """Differentiate the mean automatically along the design's derivative, because float32 differences would cancel."""
    if (jump := function.find_jump()) is not None:
        raise ModelError(
            f"The formula has both a slope in {function.name} and a jump at {function.name} = {jump:g}, so no single "
            f"number is its effect. {function.describe_remedy()}"
        )
    regression = function.regression
    tangents = function.split_columns(function.compute_derivative())
    batches = predict_batches(regression.spec, draws, "mean", encode_fitted_rows(regression.rows), tangents=tangents)
    fractions = compute_row_fractions(regression)
    total = np.sum([np.tensordot(batch, fractions[row_slice], (1, 0)) for row_slice, batch in batches], axis=0)
    return total[:, None]
