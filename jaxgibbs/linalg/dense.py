"""Gaussians in canonical form, and factorizations of dense precision matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from scipy.linalg import lapack

from jaxgibbs.linalg.batching import batch_on_last_axis, batch_sequentially_on_cpu

# The largest matrix that a Gaussian block factorizes.
MAX_DENSE_COLUMNS = 1024
# A draw counts as failed if rounding changes a conditional variance by more than this fraction.
MAX_ROUNDING_ERROR = 0.02
# Up to this size on a CPU, one loop over all chains is faster than one LAPACK call for each chain.
_MAX_LOOP_SIZE = 26
# XLA does not vectorize that loop over fewer chains, which makes it about five times slower.
_MIN_VECTORIZED_CHAINS = 64
# From this size, the host prefers a Cholesky factorization with no smaller pivot to an eigendecomposition.
_MIN_HOST_CHOLESKY_SIZE = 128
_MIN_HOST_PIVOT = 1e-4


class CanonicalGaussian(NamedTuple):
    """The unnormalized density exp(linear_term . x - x . precision x / 2).

    The fields are NumPy or JAX arrays, or scalars that broadcast. Each solver states which precisions it accepts.
    """

    linear_term: Any
    precision: Any

    def add_terms(self, other: CanonicalGaussian) -> CanonicalGaussian:
        """Return the product of the two densities."""
        return CanonicalGaussian(self.linear_term + other.linear_term, self.precision + other.precision)

    def subtract_terms(self, other: CanonicalGaussian) -> CanonicalGaussian:
        """Return this density divided by `other`."""
        return CanonicalGaussian(self.linear_term - other.linear_term, self.precision - other.precision)


def solve_cholesky(precision: Array, linear_term: Array, noise: Array) -> tuple[Array, Array]:
    """Return precision^-1 linear_term + L^-T noise, where precision = L L^T, and its `estimate_rounding_error`."""
    solve = _solve_by_elimination if _prefers_loop(precision) else _solve_by_lapack
    solution, pivots = solve(None, precision, linear_term, noise)
    return solution, estimate_rounding_error(jnp.diag(precision), pivots)


def estimate_rounding_error(diagonal: Array, pivots: Array) -> Array:
    """Estimate the largest relative error of a squared pivot, from the diagonals of a precision and its factor L."""
    return jnp.max(diagonal / pivots**2) * jnp.finfo(pivots.dtype).eps


def compute_covariance_factor(precision: Array) -> Array:
    """Return L^-T, where precision = L L^T. It maps standard normal noise to noise with this precision."""
    invert = batch_on_last_axis(_invert_factor_by_elimination) if _prefers_loop(precision) else _invert_factor_by_lapack
    return invert(None, precision).T


def _prefers_loop(precision: Array) -> bool:
    return 0 < len(precision) <= _MAX_LOOP_SIZE and jax.default_backend() == "cpu"


@batch_sequentially_on_cpu
def _solve_by_lapack(_: None, precision: Array, linear_term: Array, noise: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(precision, symmetrize_input=False)
    whitened = solve_triangular(lower, linear_term, lower=True) + noise
    return solve_triangular(lower, whitened, lower=True, trans=1), jnp.diag(lower)


@batch_sequentially_on_cpu
def _invert_factor_by_lapack(_: None, precision: Array) -> Array:
    lower = lax.linalg.cholesky(precision, symmetrize_input=False)
    return solve_triangular(lower, jnp.eye(len(lower)), lower=True, trans=1).T


@batch_on_last_axis
def _solve_by_elimination(_: None, precision: Array, linear_term: Array, noise: Array) -> tuple[Array, Array]:
    inverse = _invert_factor_by_elimination(None, precision)
    whitened = jnp.sum(inverse * linear_term, 1) + noise
    return jnp.sum(inverse * whitened[:, None], 0), 1 / jnp.diagonal(inverse).T


def _invert_factor_by_elimination(_: None, precision: Array) -> Array:
    """Return L^-1, of shape [row, column, chain]. It is stored in the triangle that the elimination sets to zero."""
    size, chain_count = precision.shape[1:]
    if _MIN_VECTORIZED_CHAINS // 4 <= chain_count < _MIN_VECTORIZED_CHAINS and size > 4:
        padded = jnp.pad(precision, [(0, 0), (0, 0), (0, _MIN_VECTORIZED_CHAINS - chain_count)], constant_values=1)
        return _invert_factor_by_elimination(None, padded)[..., :chain_count]
    indices = jnp.arange(size)[:, None]

    def eliminate_column(j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        """Apply the rank-one update of column j - 1, and compute the two vectors of the update of column j.

        If one iteration did both for the same column, XLA would recompute the vectors for each entry of the matrix.
        """
        matrix, mask, column, row = carry
        matrix = mask * matrix - column[:, None] * row
        j = jnp.minimum(j, size - 1)
        row = jnp.where(indices == j, 1, matrix[j]) * lax.rsqrt(matrix[j, j])
        mask = jnp.where((indices[:, None] == j) | ((indices[:, None] > j) & (indices == j)), 0.0, 1.0)
        return matrix, mask.astype(row.dtype), jnp.where(indices > j, row, jnp.where(indices == j, -1, 0)), row

    initial = precision, jnp.ones_like(precision[..., :1]), *[jnp.zeros_like(precision[0])] * 2
    return jnp.where(indices[:, None] >= indices, lax.fori_loop(0, size + 1, eliminate_column, initial)[0], 0)


def compute_whitening_matrix(precision: np.ndarray) -> np.ndarray:
    """Return W with W^T precision W = I, on the host. Eigenvalues are floored, so W is finite for a singular matrix."""
    scale = 1 / np.sqrt(np.maximum(np.diag(precision), 1e-300))
    correlation = precision * scale * scale[:, None]
    if len(scale) >= _MIN_HOST_CHOLESKY_SIZE:
        upper, status = lapack.dpotrf(correlation)
        if not status and np.diag(upper).min() > _MIN_HOST_PIVOT:
            return scale[:, None] * lapack.dtrtri(upper)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    return scale[:, None] * eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-14))


def triangularize_factor(factor: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of `factor @ factor.T`, on the host, by QR: forming the product would lose digits."""
    lower = np.linalg.qr(factor.T).R.T
    return lower * np.sign(np.diag(lower))
