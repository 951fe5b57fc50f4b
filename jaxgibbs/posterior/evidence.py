"""The log marginal likelihood, by bridge sampling (Meng and Wong 1996) with the error of Frühwirth-Schnatter (2004)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular
from scipy.special import expit, logsumexp

from jaxgibbs import families
from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.diagnostics.stored_draws import MIN_DRAW_COUNT, compute_mcse_mean
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.model import Structure
from jaxgibbs.model.censoring import move_from_boundaries
from jaxgibbs.model.transforms import SiteBijection, build_bijection
from jaxgibbs.posterior.simulation import map_draws_to_array

_MIN_FIT_DRAWS = 100  # Fitting the Gaussian proposal needs this many draws in total,
_MIN_FIT_DRAWS_PER_DIMENSION = 10  # and this many for each dimension.
_MAX_CENSORED_FRACTION = 0.002  # of the draws that may be at a floating-point limit
_MAX_STANDARD_ERROR = 0.5  # A larger estimate of the error is itself unreliable.
_MAX_ITERATIONS = 1000
_ITERATION_TOLERANCE = 1e-8


class Evidence(NamedTuple):
    """An estimate of the log marginal likelihood.

    Attributes:
        estimate: The natural logarithm of the marginal likelihood.
        error: The standard error of `estimate`.
    """

    estimate: float
    error: float


def estimate_log_evidence(structure: Structure, draws: Mapping[str, np.ndarray], rng: np.random.Generator) -> Evidence:
    """Fit a Gaussian proposal to the first half of each chain, and bridge from it to the second half.

    The latent sites must be continuous, with a normalized prior.
    """
    _check_uncensored(structure, draws)
    bijection = build_bijection(structure, structure.latents)
    log_densities = build_program(families.get_log_density_terms(structure.factors.values()))
    positions = map_draws_to_array(lambda values: _unconstrain_batch(bijection, values), draws, bijection.layout.size)
    chain_count, draw_count, dimension = positions.shape
    half_length = draw_count // 2
    min_fit_draws = max(_MIN_FIT_DRAWS, _MIN_FIT_DRAWS_PER_DIMENSION * dimension)
    if chain_count * half_length < min_fit_draws or half_length < MIN_DRAW_COUNT:
        raise ModelError(
            f"The marginal likelihood needs {2 * min_fit_draws:,} draws in total and {2 * MIN_DRAW_COUNT} per chain, "
            f"but there are {chain_count:,} chains of {draw_count:,} draws. Call extend()."
        )
    fit_draws = positions[:, :half_length].reshape(-1, dimension).astype(float)
    mean = fit_draws.mean(0)
    cholesky_factor = np.linalg.cholesky(np.atleast_2d(np.cov(fit_draws.T)))
    log_determinant = np.log(np.diag(cholesky_factor)).sum()
    row_count = sum(math.prod(factor.batch_shape) for factor in structure.factors.values())

    def compute_log_ratios(points: np.ndarray) -> np.ndarray:
        """Return log(unnormalized posterior / proposal) at `points` [chain, draw, dimension], flattened."""
        log_joint = map_draws_to_array(
            lambda batch: _evaluate_log_joint(bijection, log_densities, batch["points"]), {"points": points}, row_count
        )
        whitened = solve_triangular(cholesky_factor, (points.reshape(-1, dimension) - mean).T, lower=True)
        log_proposal = -np.square(whitened).sum(0) / 2 - log_determinant - dimension * np.log(2 * np.pi) / 2
        return np.nan_to_num(log_joint.ravel(), nan=-np.inf) - log_proposal

    posterior_draws = positions[:, half_length:]
    proposal_draws = (mean + rng.normal(size=posterior_draws.shape) @ cholesky_factor.T).astype(positions.dtype)
    return _solve_bridge_equation(compute_log_ratios(posterior_draws), compute_log_ratios(proposal_draws), chain_count)


def _check_uncensored(structure: Structure, draws: Mapping[str, np.ndarray]) -> None:
    for site in structure.latents:
        is_censored = move_from_boundaries(structure.factors[site], draws[site]) != draws[site]
        if np.mean(is_censored.reshape(*is_censored.shape[:2], -1).any(2)) > _MAX_CENSORED_FRACTION:
            raise ModelError(
                f"Many draws of {site} are at a floating-point limit, so the marginal likelihood cannot be estimated. "
                "Give its prior a larger concentration, or integrate it out."
            )


def _solve_bridge_equation(posterior_ratios: np.ndarray, proposal_ratios: np.ndarray, chain_count: int) -> Evidence:
    """Iterate the optimal bridge estimator, given the log-ratios at equally many posterior and proposal draws."""
    estimate = float(np.median(posterior_ratios))
    for _ in range(_MAX_ITERATIONS):
        log_numerator = logsumexp(-np.logaddexp(0, estimate - proposal_ratios))
        log_denominator = logsumexp(-np.logaddexp(0, posterior_ratios - estimate))
        estimate += log_numerator - log_denominator
        if abs(log_numerator - log_denominator) < _ITERATION_TOLERANCE:
            break
    numerator_terms = expit(proposal_ratios - estimate)
    denominator_terms = expit(estimate - posterior_ratios)
    # The proposal draws are independent, and the posterior draws are autocorrelated.
    numerator_error = numerator_terms.std() / len(numerator_terms) ** 0.5
    denominator_error = compute_mcse_mean(denominator_terms.reshape(1, chain_count, -1))[0]
    error = np.hypot(numerator_error / numerator_terms.mean(), denominator_error / denominator_terms.mean())
    if not error < _MAX_STANDARD_ERROR:
        raise ModelError("The posterior is too far from a Gaussian for its marginal likelihood to be estimated.")
    return Evidence(float(estimate), float(error))


@jit_low_optimization
def _unconstrain_batch(bijection: SiteBijection, values: dict[str, Array]) -> Array:
    return jax.vmap(bijection.unconstrain_values)(values)


@jit_low_optimization
def _evaluate_log_joint(bijection: SiteBijection, log_densities: Program, positions: Array) -> Array:
    def evaluate_position(position: Array) -> Array:
        values, log_jacobian = bijection.constrain_vector(position, {})
        return sum((terms.sum() for terms in log_densities(values)), log_jacobian)

    return jax.vmap(evaluate_position)(positions)
