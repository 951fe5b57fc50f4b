"""Gaussian approximations of modes, their masses, and the move that proposes from their mixture."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from jaxgibbs.kernels.mode_jump import ModeJump, StudentMixture
from jaxgibbs.modes.density import BatchedDensity

NEGLIGIBLE_LOG_MASS = 10.0  # A mode this far below another has under 0.005% of the mass.
_MAX_LAPLACE_PASSES = 30
# The Laplace approximation is refined until its whitened curvatures lie between these.
_MIN_CURVATURE = 0.1
_MAX_CURVATURE = 10
_IMPORTANCE_SAMPLE_COUNT = 512  # for each mode, in each pass
_REFIT_COUNT = 2  # passes of importance sampling that refit the proposals, before the last one
_MIN_PROPOSAL_WEIGHT = 0.01  # is divided equally among the modes, so that the jump proposes each of them


class Mode(NamedTuple):
    """The approximation N(mean, F F^T) of a mode in unconstrained coordinates, where F is `covariance_factor`."""

    mean: np.ndarray
    covariance_factor: np.ndarray
    log_mass: float

    def compute_squared_distances(self, positions: np.ndarray) -> np.ndarray:
        return np.sum(np.linalg.solve(self.covariance_factor, (positions - self.mean).T) ** 2, 0)

    @property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.covariance_factor)[1])

    @property
    def log_volume(self) -> float:
        return len(self.mean) * math.log(2 * math.pi) / 2 + self.log_determinant

    @property
    def peak_log_density(self) -> float:
        return self.log_mass - self.log_volume


@np.errstate(all="ignore")
def fit_laplace(density: BatchedDensity, position: np.ndarray, log_density: float, scales: np.ndarray) -> Mode | None:
    """Return the Laplace approximation at a position, or None unless that is near a local maximum.

    The Hessian is taken by differences over about one standard deviation, so kinks and rounding are smoothed out.
    `scales` is a first guess at the standard deviations.
    """
    covariance_factor = np.diag(scales)
    for _ in range(_MAX_LAPLACE_PASSES):
        probes = np.concatenate([position + covariance_factor.T, position - covariance_factor.T])
        log_densities, gradients = density.evaluate_positions(probes)
        above, below = np.split(log_densities - log_density, 2)
        if np.max([above, below]) > 1:
            return None
        curvatures = -(above + below)
        is_well_scaled = np.all((curvatures > _MIN_CURVATURE) & (curvatures < _MAX_CURVATURE))
        if not is_well_scaled or not np.isfinite(gradients).all():
            multipliers = np.clip(np.maximum(curvatures, 0) ** -0.5, 0.03, 10)
            covariance_factor = covariance_factor * np.where(np.isfinite(curvatures), multipliers, 0.25)
            continue
        hessian = -np.subtract(*np.split(gradients, 2)) @ covariance_factor / 2
        hessian = (hessian + hessian.T) / 2
        np.fill_diagonal(hessian, curvatures)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        covariance_factor = covariance_factor @ eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-4))
        if eigenvalues[0] > _MIN_CURVATURE:
            mode = Mode(position, covariance_factor, 0.0)
            return mode._replace(log_mass=float(log_density) + mode.log_volume)
    return None


def fit_gaussian(positions: np.ndarray, weights: np.ndarray | None = None) -> Mode:
    """Return the Gaussian with the moments of these positions, shrunk toward its diagonal. Its log mass is -inf."""
    weights = np.full(len(positions), 1 / len(positions)) if weights is None else weights
    mean = weights @ positions
    covariance = (positions - mean).T * weights @ (positions - mean)
    scales = np.sqrt(np.diag(covariance)) + 1e-30
    shrinkage = 1e-9 + (len(mean) * (weights @ weights)) ** 4
    covariance_factor = np.linalg.cholesky(covariance / scales / scales[:, None] + shrinkage * np.eye(len(mean)))
    return Mode(mean, scales[:, None] * covariance_factor, -np.inf)


def _get_degrees_of_freedom(dimension: int) -> int:
    return max(4, dimension)


def _compute_student_log_density(mode: Mode, positions: np.ndarray) -> np.ndarray:
    dimension = len(mode.mean)
    df = _get_degrees_of_freedom(dimension)
    normalizer = gammaln((df + dimension) / 2) - gammaln(df / 2) - dimension * math.log(df * math.pi) / 2
    log_kernel = -(df + dimension) / 2 * np.log1p(mode.compute_squared_distances(positions) / df)
    return normalizer - mode.log_determinant + log_kernel


class MassEstimates(NamedTuple):
    modes: list[Mode]
    efficiencies: np.ndarray  # the effective fraction of each mode's importance samples


@np.errstate(all="ignore")
def estimate_mode_masses(density: BatchedDensity, modes: Sequence[Mode], rng: np.random.Generator) -> MassEstimates:
    """Estimate each mode's mass by importance sampling, and refit its Gaussian to the weighted samples.

    Each sample is weighted against the sum of all the proposals, so no mass is counted for two modes.
    """
    modes = list(modes)
    efficiencies = np.zeros(len(modes))
    df = _get_degrees_of_freedom(density.dimension)
    shape = _IMPORTANCE_SAMPLE_COUNT, density.dimension
    for refit_index in range(_REFIT_COUNT + 1):
        proposals = list(modes)
        for index, mode in enumerate(proposals):
            standard = rng.normal(size=shape) / np.sqrt(rng.chisquare(df, (shape[0], 1)) / df)
            positions = mode.mean + standard @ mode.covariance_factor.T
            log_proposal = logsumexp([_compute_student_log_density(other, positions) for other in proposals], 0)
            log_weights = density.evaluate_positions(positions).log_density - log_proposal
            weights = softmax(log_weights)
            efficiencies[index] = np.nan_to_num(1 / (weights @ weights) / len(weights))
            if refit_index < _REFIT_COUNT and efficiencies[index] * len(weights) > 10 * density.dimension + 20:
                mode = fit_gaussian(positions, weights)
            modes[index] = mode._replace(log_mass=float(logsumexp(log_weights)) - math.log(len(weights)))
    return MassEstimates(modes, efficiencies)


def get_mode_probabilities(modes: Sequence[Mode]) -> np.ndarray:
    return softmax([mode.log_mass for mode in modes])


def build_mode_jump(density: BatchedDensity, modes: Sequence[Mode]) -> ModeJump:
    """Return the independence kernel whose proposal has one Student-t component for each mode."""
    weights = get_mode_probabilities(modes) + _MIN_PROPOSAL_WEIGHT / len(modes)
    covariance_factors = np.stack([mode.covariance_factor for mode in modes])
    means = [mode.mean for mode in modes]
    arrays = (
        weights / weights.sum(),
        means,
        covariance_factors,
        np.linalg.inv(covariance_factors),
        [mode.log_determinant for mode in modes],
    )
    df = _get_degrees_of_freedom(density.dimension)
    proposal = StudentMixture(df, *(np.asarray(x, density.dtype) for x in arrays))
    return ModeJump(density.sites, density.build_marginal(), proposal)
