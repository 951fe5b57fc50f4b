"""The figures of a fit, drawn with matplotlib, which is an optional dependency."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.figure_data import EffectCurve, PredictiveCheck

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_TRACE_CHAIN_COUNT = 4
_MAX_TRACE_DRAW_COUNT = 1000
_CONTINUOUS_BIN_COUNT = 20
_MAX_INTEGER_BIN_COUNT = 30
_HISTOGRAM_QUANTILES = 0.01, 0.99  # values beyond these are counted in the first and the last bin
_LEVEL_SPACING = 0.08  # the horizontal distance between the error bars of two outcome levels


def draw_forest_plot(draws: Mapping[str, np.ndarray]) -> Figure:
    """Draw the median and the 50% and 95% intervals of each parameter."""
    figure, ((axes,),) = _create_subplots(1, 1, (6, 0.8 + 0.3 * len(draws)))
    quantiles = np.array([np.quantile(values, [0.025, 0.25, 0.5, 0.75, 0.975]) for values in draws.values()]).T
    positions = np.arange(len(draws))
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.hlines(positions, quantiles[0], quantiles[4], linewidth=1)
    axes.hlines(positions, quantiles[1], quantiles[3], linewidth=3.5)
    axes.plot(quantiles[2], positions, "o", markerfacecolor="white", markersize=4)
    axes.set_yticks(positions, list(map(_escape_label, draws)))
    axes.set(xlabel="median, with 50% and 95% intervals", ylim=(len(draws) - 0.5, -0.5))
    return figure


def draw_trace_plot(draws: Mapping[str, np.ndarray]) -> Figure:
    """Draw the first draws of the first chains of each parameter, in two columns of panels."""
    row_count = math.ceil(len(draws) / 2)
    figure, panels = _create_subplots(row_count, 2, (8, 0.3 + 1.6 * row_count))
    for axes, (name, values) in zip(panels.flat, draws.items(), strict=False):
        axes.plot(values[:_MAX_TRACE_CHAIN_COUNT, :_MAX_TRACE_DRAW_COUNT].T, linewidth=0.6, alpha=0.8)
        axes.set_title(_escape_label(name), fontsize="medium")
    panels[-1, -1].set_visible(len(draws) % 2 == 0)
    figure.supxlabel("draw", fontsize="medium")
    return figure


def draw_predictive_check(check: PredictiveCheck) -> Figure:
    """Draw the histogram of the observed outcomes, with the median and the 95% interval of each replicated count."""
    edges = _compute_bin_edges(check.observed, len(check.levels))
    centers = (edges[1:] + edges[:-1]) / 2
    observed_counts, *replicated_counts = (
        np.histogram(np.clip(outcomes, centers[0], centers[-1]), edges, weights=check.weights)[0]
        for outcomes in (check.observed, *check.replicated)
    )
    lower, median, upper = np.quantile(replicated_counts, [0.025, 0.5, 0.975], axis=0)
    figure, axes = _create_axes(check.name if check.levels else f"{check.name} (the end bars hold the tails)", "rows")
    axes.bar(centers, observed_counts, 0.9 * np.diff(edges), color="lightgrey", label="data")
    axes.errorbar(centers, median, [median - lower, upper - median], fmt="o", markersize=3, label="replicas, 95%")
    if check.levels:
        axes.set_xticks(centers, list(map(_escape_label, check.levels))[: len(centers)])
    axes.legend(frameon=False)
    return figure


def draw_effect_curve(curve: EffectCurve) -> Figure:
    """Draw the mean with its interval: a band for a continuous predictor, and error bars for a discrete one."""
    figure, axes = _create_axes(str(curve.grid.name), curve.label)
    statistics = curve.summary.columns.get_level_values(0).unique()
    means, _, lowers, uppers = (pd.DataFrame(curve.summary[name]) for name in statistics)
    for index, level in enumerate(means):
        mean, lower, upper = (table.iloc[:, index] for table in (means, lowers, uppers))
        if curve.is_discrete:
            positions = np.arange(len(curve.grid))
            errors = np.maximum([mean - lower, upper - mean], 0)
            axes.errorbar(positions + _LEVEL_SPACING * index, mean, errors, fmt="o", label=_escape_label(level))
            axes.set_xticks(positions, list(map(_escape_label, curve.grid)))
        else:
            axes.plot(curve.grid, mean, label=_escape_label(level))
            axes.fill_between(curve.grid, lower, upper, alpha=0.25)
    if means.shape[1] > 1:
        axes.legend(frameon=False)
    return figure


def _compute_bin_edges(outcomes: np.ndarray, level_count: int) -> np.ndarray:
    """Return bins of equal width. For integer outcomes, the edges lie halfway between integers."""
    lower, upper = np.quantile(outcomes, _HISTOGRAM_QUANTILES)
    if np.any(outcomes % 1):
        return np.histogram_bin_edges(outcomes, _CONTINUOUS_BIN_COUNT, (lower, upper))
    first = 0 if level_count else outcomes.min()
    last = level_count - 1 if level_count else upper
    width = max(1, np.ceil((last - first + 1) / _MAX_INTEGER_BIN_COUNT))
    return np.arange(first - 0.5, last + width, width)


def _create_subplots(row_count: int, column_count: int, size: tuple[float, float]) -> tuple[Figure, np.ndarray]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ModelError("Figures need matplotlib. Install it, or this package's plot extra.") from error
    return pyplot.subplots(row_count, column_count, figsize=size, layout="constrained", squeeze=False)


def _create_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, ((axes,),) = _create_subplots(1, 1, (6, 3.6))
    axes.set(xlabel=_escape_label(x_label), ylabel=_escape_label(y_label))
    return figure, axes


def _escape_label(label: object) -> str:
    """Escape dollar signs, because matplotlib parses the text between two of them as mathematics."""
    return str(label).replace("$", r"\$")
