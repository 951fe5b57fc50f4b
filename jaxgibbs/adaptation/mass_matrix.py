"""Estimates of a posterior's covariance from warm-up draws and gradients, which serve as inverse mass matrices."""

from typing import NamedTuple

import numpy as np

_MEAN_ABSOLUTE_NORMAL = 0.8  # E|z| for a standard normal z


class CovarianceEstimate(NamedTuple):
    root: np.ndarray  # a square root of the covariance. A vector is a diagonal matrix.
    singular_values: np.ndarray  # of the map from the previous root to this one


def estimate_covariance_root(root: np.ndarray, draws: np.ndarray, gradients: np.ndarray) -> CovarianceEstimate:
    """Return coordinates in which the draws and the gradients have equal covariance.

    These coordinates whiten a Gaussian posterior exactly, even if the draws are not yet stationary.

    Args:
        root: The current root. The result is diagonal if this is a vector.
        draws: Array of shape [draw, coordinate], in the coordinates of `root`.
        gradients: Gradients of the log-density at the draws, in the same coordinates.
    """
    draws = draws - draws.mean(0)
    with np.errstate(all="ignore"):
        scales = np.sqrt(draws.std(0) / gradients.std(0))
    scales = _replace_invalid(scales, 1)
    if root.ndim == 1 or not np.isfinite(gradients).all():
        return CovarianceEstimate(root * scales, scales)
    with np.errstate(all="ignore"):
        correlation_root = _compute_geometric_mean_root(draws / scales, (gradients - gradients.mean(0)) * scales)
    if not np.isfinite(correlation_root).all():  # A chain far in a tail can have gradients near the largest float.
        return CovarianceEstimate(root * scales, scales)
    singular_values = np.linalg.svd(scales[:, None] * correlation_root, compute_uv=False)
    return CovarianceEstimate(root * scales @ correlation_root, singular_values)


def estimate_conditional_scales(gradients: np.ndarray, previous_scales: np.ndarray) -> np.ndarray:
    """Return each coordinate's standard deviation given all the others, from gradients of shape [draw, ...]."""
    with np.errstate(all="ignore"):
        scales = _MEAN_ABSOLUTE_NORMAL / np.abs(gradients).mean(0)
    return _replace_invalid(scales, previous_scales)


def _replace_invalid(scales: np.ndarray, default: np.ndarray | float) -> np.ndarray:
    return np.where(np.isfinite(scales) & (scales > 0), scales, default)


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.maximum(eigenvalues, 1e-300) ** exponent @ eigenvectors.T


def _compute_geometric_mean_root(draws: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return the square root of the geometric mean of Cov(draws) and Cov(gradients)^-1, shrunk toward the identity."""
    draw_count, dimension = draws.shape
    scales = np.sqrt(np.maximum(draws.std(0) * gradients.std(0), 1e-30))
    ridge = np.diag(scales**2) * (1e-7 + (dimension / draw_count) ** 2)
    covariance = draws.T @ draws / draw_count + ridge
    precision = gradients.T @ gradients / draw_count + ridge
    root = _compute_matrix_power(precision, 0.5)
    inverse_root = _compute_matrix_power(precision, -0.5)
    geometric_mean = inverse_root @ _compute_matrix_power(root @ covariance @ root, 0.5) @ inverse_root
    return _compute_matrix_power(geometric_mean, 0.5)
