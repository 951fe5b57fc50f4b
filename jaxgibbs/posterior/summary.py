"""Summary tables of draws. pandas is imported on use, because it is slow to import and sampling does not need it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxgibbs.diagnostics import stored_draws
from jaxgibbs.diagnostics.convergence import (
    SiteSamples,
    format_element_labels,
    get_sample_shape,
    should_use_nested_rhat,
)
from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd


def summarize_sites(sites: Mapping[str, SiteSamples], prob: float) -> pd.DataFrame:
    """Return the summary table, with a row for each element of each site."""
    import pandas as pd

    tables = [
        pd.DataFrame(_compute_columns(samples, prob), format_element_labels(name, get_sample_shape(samples)[2:]))
        for name, samples in sites.items()
    ]
    return pd.concat(tables)


def summarize_scalars(draws: Mapping[str, np.ndarray], prob: float) -> pd.DataFrame:
    """Return the summary table of scalars, each [chain, draw]. It is faster than `summarize_sites` for many."""
    import pandas as pd

    return pd.DataFrame(_compute_columns(np.stack(list(draws.values()), -1), prob), index=list(draws))


def tabulate_frequencies(site: str, draws: np.ndarray) -> pd.DataFrame:
    """Return the relative frequency of each value, in columns, for each element of a discrete site."""
    import pandas as pd

    if draws.dtype.kind == "f":
        raise ModelError(f"{site} is continuous, so it has no probabilities. Use summary().")
    flat = draws.reshape(draws.shape[0] * draws.shape[1], -1)
    frequencies = {value: np.mean(flat == value, 0) for value in np.unique(flat)}
    return pd.DataFrame(frequencies, index=format_element_labels(site, draws.shape[2:]))


def describe_draws(draws: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    """Return the mean, the standard deviation and the central interval of `draws` [draw, ...], by column name."""
    draw_count = len(draws)
    probabilities = _get_interval_probabilities(prob)
    ranks = np.multiply(list(probabilities.values()), draw_count - 1)

    def describe_batch(batch: np.ndarray) -> np.ndarray:
        sorted_draws = np.sort(batch[:, 0]).astype(float)  # NumPy's sort is faster than its partition.
        lower = sorted_draws[:, np.floor(ranks).astype(int)]
        upper = sorted_draws[:, np.ceil(ranks).astype(int)]
        quantiles = lower + ranks % 1 * (upper - lower)
        return np.stack([sorted_draws.mean(1), sorted_draws.std(1, ddof=min(1, draw_count - 1)), *quantiles.T])

    single_chain = draws.reshape(draw_count, 1, math.prod(draws.shape[1:])).T
    columns = stored_draws.map_parameter_batches(describe_batch, single_chain)
    return {name: x.reshape(draws.shape[1:]) for name, x in zip(["mean", "sd", *probabilities], columns, strict=True)}


def _get_interval_probabilities(prob: float) -> dict[str, float]:
    """Return the cumulative probabilities of the two bounds of the central interval, by column name."""
    if not (isinstance(prob, float | np.floating) and 0 < prob < 1):
        raise ModelError(f"prob must lie between 0 and 1, not {prob}.")
    return {f"{100 * probability:g}%": probability for probability in ((1 - prob) / 2, (1 + prob) / 2)}


def _compute_columns(samples: SiteSamples, prob: float) -> dict[str, np.ndarray]:
    chain_count, draw_count = get_sample_shape(samples)[:2]
    if isinstance(samples, RunningStatistics):
        columns = dict(zip(["mean", "sd"], samples.compute_moments(), strict=True))
        columns |= {name: samples.compute_quantile(x) for name, x in _get_interval_probabilities(prob).items()}
        columns |= {"mcse_mean": samples.compute_mcse_mean(), **samples.compute_diagnostics()._asdict()}
    else:
        draws = stored_draws.flatten_parameters(samples)
        columns = describe_draws(draws.reshape(len(draws), chain_count * draw_count).T, prob)
        columns |= {"mcse_mean": stored_draws.compute_mcse_mean(draws)}
        columns |= stored_draws.compute_diagnostics(draws)._asdict()
    if not should_use_nested_rhat(chain_count, draw_count):
        del columns["r_hat_nested"]
    return columns
