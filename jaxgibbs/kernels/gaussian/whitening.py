"""Coordinates in which a block's posterior is close to N(0, I), computed on the host in float64.

A Gibbs draw has no accept step, so rounding errors bias it. In whitened coordinates float32 is sufficient, however the
columns are scaled or correlated.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.families.forms import GaussianLikelihood
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives
from jaxgibbs.kernels.gaussian.terms import AffineTerm, WeightedTerm, sum_quadratics
from jaxgibbs.linalg.dense import CanonicalGaussian, compute_whitening_matrix, triangularize_factor

_MAX_NEWTON_STEPS = 100
_MAX_STEP_HALVINGS = 60
# Newton's method has converged when its squared whitened step, and the condition number of its change of basis, are
# below these values.
_STEP_TOLERANCE = 1e-3
_MAX_BASIS_CONDITION = 2
_MIN_TALL_ROWS = 2**17
_SUBSAMPLE_ROWS = 2**15
_TALL_STEP_TOLERANCE = 1.0  # The density is nearly quadratic, so the last step leaves a far smaller error.


class WhiteningTransform(NamedTuple):
    """The map x = center + basis @ u, from whitened coordinates u to the block's flattened sites x."""

    center: np.ndarray
    basis: np.ndarray


def round_to_device_precision(array: np.ndarray) -> np.ndarray:
    """Round to the device's float type, and return float64.

    If a transform were rounded only after the design had been whitened with it, every draw would share the error.
    """
    return array.astype(jnp.result_type(float)).astype(float)


def invert_basis(basis: np.ndarray) -> np.ndarray:
    """Invert a matrix whose rows may differ in scale by many orders of magnitude."""
    row_norms = np.linalg.norm(basis, axis=1)
    return np.linalg.inv(basis / row_norms[:, None]) / row_norms


def expand_log_density(terms: Sequence[AffineTerm], transform: WhiteningTransform) -> CanonicalGaussian:
    """Return the second-order expansion of the terms' log-density in u, around u = 0."""
    parts = [
        WeightedTerm(term, *compute_derivatives(term.likelihood, term.compute_predictor(transform.center))[1:])
        for term in terms
    ]
    return sum_quadratics(parts, transform.basis)


def fit_laplace(terms: Sequence[AffineTerm], transform: WhiteningTransform) -> WhiteningTransform:
    """Find the Laplace approximation by Newton's method from `transform`. Each step uses the last step's basis."""
    tolerance = _TALL_STEP_TOLERANCE if any(map(_is_tall, terms)) else _STEP_TOLERANCE
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, precision = expand_log_density(terms, transform)
        basis_change = compute_whitening_matrix(precision)
        step = basis_change.T @ gradient
        basis = transform.basis @ basis_change
        direction = basis @ step
        step_size = _search_step_size(terms, transform.center, direction, step @ step)
        transform = WhiteningTransform(transform.center + step_size * direction, basis)
        if not len(step) or (step @ step < tolerance and _is_nearly_isotropic(precision)):
            break
    return WhiteningTransform(round_to_device_precision(transform.center), transform.basis)


def _is_nearly_isotropic(precision: np.ndarray) -> bool:
    eigenvalues = np.linalg.eigvalsh(precision)
    return bool(eigenvalues[-1] < _MAX_BASIS_CONDITION**2 * eigenvalues[0])


def fit_initial_laplace(terms: Sequence[AffineTerm], size: int) -> WhiteningTransform:
    """Find the Laplace approximation. On tall data, a fit to a subset of the rows saves most of Newton's steps."""
    transform = WhiteningTransform(np.zeros(size), np.eye(size))
    priors = [x for x in terms if not _is_tall(x) and isinstance(x.likelihood, GaussianLikelihood)]
    # Under a flat prior, the posterior given a subset could be improper.
    if any(map(_is_tall, terms)) and np.any([term.design.any(0) for term in priors], axis=0).all():
        transform = fit_laplace([_subsample_rows(term) if _is_tall(term) else term for term in terms], transform)
    return fit_laplace(terms, transform)


def _is_tall(term: AffineTerm) -> bool:
    return len(term.design) > _MIN_TALL_ROWS


def _subsample_rows(term: AffineTerm) -> AffineTerm:
    rows = np.sort(np.random.default_rng(0).choice(len(term.design), _SUBSAMPLE_ROWS, replace=False))
    return term.select_rows(rows, jax.tree.map(lambda x: x[rows], term.likelihood))


def _search_step_size(
    terms: Sequence[AffineTerm], position: np.ndarray, direction: np.ndarray, initial_derivative: float
) -> float:
    """Halve the step size until the directional derivative exceeds -initial_derivative / 2.

    The test uses derivatives because differences of float32 log-densities would be lost to rounding.
    """
    predictors = [term.compute_predictor(np.stack([position, direction])) for term in terms]
    lines = [(x.likelihood, eta, change - x.offset) for x, (eta, change) in zip(terms, predictors, strict=True)]
    for step_size in 0.5 ** np.arange(_MAX_STEP_HALVINGS):
        derivative = sum(
            compute_derivatives(likelihood, eta + step_size * change)[1] @ change for likelihood, eta, change in lines
        )
        if derivative > -initial_derivative / 2:
            return step_size
    return 0.0


def compute_decorrelating_basis(terms: Sequence[AffineTerm], transform: WhiteningTransform) -> np.ndarray:
    """Extend a transform of the terms' leading columns, so that those are uncorrelated with the other columns.

    Returns B, where the leading coefficients are center + B @ (u, other coefficients). They then compensate for each
    change of the other coefficients.
    """
    center, basis = transform
    leading_count = len(center)
    leading_terms = [replace(term, design=term.design[:, :leading_count]) for term in terms]
    cross_precision = np.zeros(())
    for term, leading_term in zip(terms, leading_terms, strict=True):
        curvature = compute_derivatives(term.likelihood, leading_term.compute_predictor(center))[2]
        cross_precision = cross_precision + sum(
            (chunk[:, :leading_count] @ basis).T * curvature[rows] @ chunk[:, leading_count:]
            for rows, chunk in term.iterate_chunks()
        )
    regression = np.linalg.solve(expand_log_density(leading_terms, transform).precision, cross_precision)
    return round_to_device_precision(np.c_[basis, -basis @ regression])


def align_with_priors(terms: Sequence[AffineTerm], transform: WhiteningTransform) -> WhiteningTransform:
    """Change the basis so that each prior with a sampled precision involves only as many coordinates of u as of x.

    Such a precision can grow by many orders of magnitude. A Cholesky factorization stays accurate only if that growth
    is confined to some rows and columns.
    """
    priors = [
        term
        for term in terms
        if term.fields_program and isinstance(term.likelihood, GaussianLikelihood) and not term.factor.is_observed
    ]
    if not priors:
        return transform
    is_affected = np.any([term.design.any(0) for term in priors], axis=0)
    # Rotate u so that the affected coordinates of x depend only on the same coordinates of u.
    order = np.r_[np.flatnonzero(is_affected), np.flatnonzero(~is_affected)]
    basis = np.zeros_like(transform.basis)
    basis[np.ix_(order, order)] = triangularize_factor(transform.basis[order])
    # If the precisions differ, they may grow separately, so make that part of the basis diagonal.
    if len(priors) > 1 or np.ptp(compute_derivatives(priors[0].likelihood, priors[0].offset)[2]) > 0:
        inverse = invert_basis(basis[np.ix_(is_affected, is_affected)])
        basis[:, is_affected] = basis[:, is_affected] @ (inverse / np.linalg.norm(inverse, axis=0))
    return WhiteningTransform(transform.center, basis)
