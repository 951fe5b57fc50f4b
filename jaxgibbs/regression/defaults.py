"""The default priors of a regression, which follow the scale of the data as rstanarm's do.

A saved fit is rebuilt with these defaults, so changing one changes the model behind existing files.
"""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from scipy.special import logit, ndtri

from jaxgibbs.regression.families import ResponseKind

COEFFICIENT_SD = 2.5  # of the normal prior on a standardized coefficient, on the intercept and on the first cutpoint
LKJ_CONCENTRATION = 2.0
_LOG_GAP_SD = 1.5  # of the normal prior on the logarithm of the gap between adjacent cutpoints
_PSEUDOCOUNT = 0.5  # keeps the log mean count finite if every count is 0
_MIN_RELATIVE_SD = 1e-12  # a column is constant if its sd is at most this fraction of its root mean square


class Standardization(NamedTuple):
    """The center and the scale of each column of a matrix."""

    centers: np.ndarray
    scales: np.ndarray


class ResponseScale(NamedTuple):
    """The center and the scale of the linear predictor that the response suggests."""

    center: float
    scale: float


def compute_standardization(columns: np.ndarray, weights: np.ndarray, *, is_centered: bool = True) -> Standardization:
    """Return the weighted mean and sd of each column.

    If `is_centered` is false, the centers are 0. The scale of an uncentered or constant column is its root mean square,
    or 1 if that is 0.
    """
    means = weights @ columns / weights.sum()
    sds, rms = (np.sqrt(weights @ np.square(columns - center) / weights.sum()) for center in (means, 0))
    scales = np.where(is_centered & (sds > _MIN_RELATIVE_SD * rms), sds, np.where(rms > 0, rms, 1))
    return Standardization(means * is_centered, scales)


def compute_response_scale(kind: ResponseKind, y: np.ndarray, weights: np.ndarray, offset: np.ndarray) -> ResponseScale:
    """Return the mean and sd of a numeric response, the log mean of a count and 1, or else 0 and 1.

    The center excludes the offset.
    """
    if kind in (ResponseKind.REAL, ResponseKind.CENSORED):
        mean, sd = compute_standardization(y.reshape(len(weights), -1)[:, 0], weights)
        return ResponseScale(float(mean) - float(np.average(offset, weights=weights)), float(sd))
    if kind is ResponseKind.COUNT:
        return ResponseScale(float(np.log((weights @ y + _PSEUDOCOUNT) / (weights @ np.exp(offset)))), 1.0)
    return ResponseScale(0.0, 1.0)


def build_parameter_prior(name: str, response_scale: float) -> dist.Distribution:
    """Return the default prior of the family parameter `name`."""
    return {
        "sigma": dist.Exponential(1 / response_scale),
        "shape": dist.Gamma(2.0, 0.1),
        "inflation": dist.Beta(1.0, 1.0),
    }[name]


def build_cutpoint_prior(cutpoint_count: int, has_logit_link: bool, note: str) -> tuple[dist.Distribution, str]:
    """Return a wide prior around the cutpoints that make the categories equally likely, and its description.

    `note` qualifies the prior of the first cutpoint in the description.
    """
    centers = (logit if has_logit_link else ndtri)(np.arange(1, cutpoint_count + 1) / (cutpoint_count + 1))
    unconstrained = dist.Normal(
        np.r_[centers[0], np.log(np.diff(centers))], np.r_[COEFFICIENT_SD, np.full(cutpoint_count - 1, _LOG_GAP_SD)]
    )
    description = f"the first Normal({centers[0]:.3g}, {COEFFICIENT_SD}){note}; log-normal gaps, with sd {_LOG_GAP_SD}"
    return dist.TransformedDistribution(unconstrained, dist.transforms.OrderedTransform()), description


def is_prior_dominant(residual: float, total_weight: float) -> bool:
    """Return whether the default prior is narrower than the likelihood along a column's residual.

    Args:
        residual: The fraction of the column that earlier columns do not span.
        total_weight: The number of observations.
    """
    return COEFFICIENT_SD * residual * total_weight**0.5 < 1
