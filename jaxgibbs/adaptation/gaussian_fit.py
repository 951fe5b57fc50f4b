"""Fitting the Gaussian of split HMC to warm-up draws and gradients, when chains may be in different modes.

The fit affects only the tuning, never the stationary distribution.
"""

from typing import NamedTuple

import numpy as np

from jaxgibbs.adaptation.mass_matrix import estimate_covariance_root

_NEGLIGIBLE_LOG_MASS = 10.0
_MIN_OUTLIER_DRAW_COUNT = 12  # in each chain, before any chain can count as an outlier
_MIN_DRAW_COUNT = 4
_MIN_DRAWS_PER_COORDINATE = 8  # for a fit to a subset of the chains
_SUBSET_FRACTIONS = 0.75, 0.35, 0.1
_MAX_UNIMODAL_MISFIT = 0.3  # Above this, subsets of the chains are tried.
_MIN_SUBSET_IMPROVEMENT = 3.0  # factor by which a subset must lower the misfit
_MAX_NEWTON_MISFIT = 0.5
_MAX_NEWTON_STEP = 3.0  # in standard deviations, as a root mean square


class GaussianFit(NamedTuple):
    """A Gaussian in the coordinates of the draws."""

    chain_indices: np.ndarray  # of the chains that it describes
    mean: np.ndarray
    root: np.ndarray  # of the covariance. A vector is a diagonal matrix.
    singular_values: np.ndarray  # of the root
    misfit: float  # mean square of the whitened draws plus their gradients, which is 0 for a Gaussian posterior


def fit_gaussian(
    draws: np.ndarray, gradients: np.ndarray, log_densities: np.ndarray, *, is_diagonal: bool
) -> GaussianFit | None:
    """Fit all chains, or those nearest to the best chain if the others appear to be in other modes.

    Args:
        draws: Array of shape [chain, draw, coordinate].
        gradients: Gradients of the log-density at the draws.
        log_densities: Array of shape [chain, draw].
        is_diagonal: Whether to fit a diagonal covariance.

    Returns:
        The fit, or None if too few draws are usable.
    """
    _, draw_count, dimension = draws.shape
    is_typical = log_densities.sum(1) > draw_count * _find_outlier_threshold(gradients, log_densities)
    chain_indices = np.flatnonzero(np.isfinite(gradients).all((1, 2)) & is_typical)
    if len(chain_indices) * draw_count < _MIN_DRAW_COUNT:
        return None
    best_index = chain_indices[np.argmax(log_densities[chain_indices].mean(1))]
    offsets = draws[chain_indices].mean(1) - draws[best_index].mean(0)
    inverse_scales = np.median(np.abs(gradients[chain_indices]), (0, 1))
    chain_indices = chain_indices[np.argsort(np.abs(offsets * inverse_scales).sum(1))]
    fit = _fit_chains(chain_indices, draws, gradients, is_diagonal)
    for fraction in _SUBSET_FRACTIONS:
        subset = chain_indices[: int(fraction * len(chain_indices))]
        if fit.misfit > _MAX_UNIMODAL_MISFIT and len(subset) * draw_count >= _MIN_DRAWS_PER_COORDINATE * dimension:
            subset_fit = _fit_chains(subset, draws, gradients, is_diagonal)
            fit = subset_fit if subset_fit.misfit < fit.misfit / _MIN_SUBSET_IMPROVEMENT else fit
    return fit


def _fit_chains(chain_indices: np.ndarray, draws: np.ndarray, gradients: np.ndarray, is_diagonal: bool) -> GaussianFit:
    dimension = draws.shape[-1]
    draws = draws[chain_indices].reshape(-1, dimension)
    gradients = gradients[chain_indices].reshape(-1, dimension)
    identity = np.ones(dimension) if is_diagonal else np.eye(dimension)
    root, singular_values = estimate_covariance_root(identity, draws, gradients)
    multiply = np.multiply if is_diagonal else np.matmul
    inverse = 1 / root if is_diagonal else np.linalg.inv(root)
    whitened_gradients = multiply(gradients, root)
    mean_gradient = whitened_gradients.mean(0)
    residuals = multiply(draws - draws.mean(0), inverse.T) + whitened_gradients - mean_gradient
    misfit = float(np.mean(residuals**2))
    mean = draws.mean(0)
    if misfit < _MAX_NEWTON_MISFIT:  # The draws look Gaussian, so take a damped Newton step toward the mode.
        step_length = float(np.sqrt(np.mean(mean_gradient**2)))
        mean += multiply(mean_gradient / max(1, step_length / _MAX_NEWTON_STEP), root.T)
    return GaussianFit(chain_indices, mean, root, singular_values, misfit)


def _find_outlier_threshold(gradients: np.ndarray, log_densities: np.ndarray) -> float:
    """Return the mean log-density below which a chain is left out of the fit, or -inf.

    Such chains lie far below several others, have stopped climbing, and do not make up the difference in volume.
    """
    chain_count, draw_count = log_densities.shape
    if draw_count < _MIN_OUTLIER_DRAW_COUNT or not (np.isfinite(log_densities).all() and np.isfinite(gradients).all()):
        return -np.inf
    levels = log_densities.mean(1)
    trends = log_densities[:, draw_count // 2 :].mean(1) - log_densities[:, : draw_count // 2].mean(1)
    log_masses = levels - np.log(gradients.std(1) + 1e-300).sum(1)
    order = np.argsort(-levels)
    for upper_count in range(max(2, chain_count // 32), chain_count):
        upper, lower = np.split(order, [upper_count])
        gap = levels[upper].min() - levels[lower].max()
        mass_gap = np.median(log_masses[upper]) - log_masses[lower].max()
        if min(gap, mass_gap) > _NEGLIGIBLE_LOG_MASS and np.median(trends[lower]) < gap / 5:
            return float(levels[upper].min() - gap / 2)
    return -np.inf
