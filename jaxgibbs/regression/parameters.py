"""Conversion of the draws of a regression's sites to parameters with the user's names and the data's units."""

import re
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from jaxgibbs.regression.design import INTERCEPT
from jaxgibbs.regression.groupings import Grouping
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.spec import Draws

type NamedDraws = Iterator[tuple[str, np.ndarray]]  # each scalar parameter's name, and its draws as [chain, draw]


class GroupEffect(NamedTuple):
    """One effect of a group term, such as its intercept."""

    name: str
    values: np.ndarray  # [chain, draw, level]
    level_labels: list[str]


def extract_coefficients(regression: Regression, draws: Draws, *, include_intercept: bool = True) -> NamedDraws:
    """Yield the intercept and the coefficients of each linear predictor."""
    for prefix, output in zip(_get_prefixes(regression), np.ndindex(regression.spec.output_shape), strict=True):
        if include_intercept and "intercept" in draws:
            yield prefix + INTERCEPT, (draws["intercept"] - _compute_centering_shift(regression, draws))[..., *output]
        for index, label in enumerate(regression.design.labels):
            name = prefix + (f"`{label}`" if label == INTERCEPT else label)
            yield name, draws["coefficients"][:, :, index][..., *output]


def extract_auxiliary_parameters(regression: Regression, draws: Draws) -> NamedDraws:
    """Yield the family's parameters, and then the sds and the correlations of each group term."""
    levels = regression.response.levels
    for name in regression.spec.parameter_priors:
        if name == "cutpoints":
            for index, (below, above) in enumerate(pairwise(levels)):
                yield f"{below} | {above}", draws[name][..., index] + _compute_centering_shift(regression, draws)
        elif name == "correlation":
            yield from ((f"cor({pair})", values) for pair, values in _compute_correlations(draws[name], levels))
        else:
            yield regression.design.get_parameter_label(name), draws[name]
    for prefix, grouping, site in _find_effect_sites(regression):
        for index, label in enumerate(grouping.column_labels):
            yield f"{prefix}sd({label} | {grouping.name})", draws[f"sd of {site}"][..., index]
        if (cholesky_factor := draws.get(f"correlation of {site}")) is not None:
            for pair, values in _compute_correlations(cholesky_factor, grouping.column_labels):
                yield f"{prefix}cor({pair} | {grouping.name})", values


def extract_group_effects(regression: Regression, draws: Draws) -> list[GroupEffect]:
    """Return every effect of every group term."""
    return [
        GroupEffect(f"{prefix}{label} | {grouping.name}", draws[site][..., index], grouping.level_labels)
        for prefix, grouping, site in _find_effect_sites(regression)
        for index, label in enumerate(grouping.column_labels)
    ]


def replace_site_names(regression: Regression, message: str) -> str:
    """Replace each element of a coefficient site in an error `message`, such as b[2], with its column's label."""
    for block in regression.spec.coefficient_blocks:
        for element, column in enumerate(block.column_indices if block.site else ()):
            replacement = regression.design.labels[column].replace("\\", r"\\")
            message = re.sub(rf"(?<= ){re.escape(block.site)}\[{element}(, \d+)?\]", replacement, message)
    return message


def _get_prefixes(regression: Regression) -> list[str]:
    """Return the prefix of the parameter names of each linear predictor."""
    shape = regression.spec.output_shape
    return [f"{level}: " for level in regression.response.levels[-shape[0] :]] if shape else [""]


def _find_effect_sites(regression: Regression) -> Iterator[tuple[str, Grouping, str]]:
    """Yield the name prefix, the grouping and the site of the effects, for each linear predictor and group term."""
    for index, prefix in enumerate(_get_prefixes(regression)):
        for grouping in regression.groupings:
            yield prefix, grouping, regression.spec.get_effect_sites(grouping.name)[index]


def _compute_centering_shift(regression: Regression, draws: Draws) -> np.ndarray:
    """Return the amount by which centering the columns of X has increased the intercept."""
    if "coefficients" not in draws:
        return np.zeros(next(iter(draws.values())).shape[:2] + regression.spec.output_shape)
    return np.tensordot(draws["coefficients"].astype(float), regression.column_centers, (2, 0))


def _compute_correlations(cholesky_factor: np.ndarray, labels: list[str]) -> NamedDraws:
    for i, j in combinations(range(len(labels)), 2):
        yield f"{labels[i]}, {labels[j]}", (cholesky_factor[..., i, :] * cholesky_factor[..., j, :]).sum(-1)
