"""The solver of `draw_gaussian` for many columns: conjugate gradients on a perturbed system.

The method is that of Nishimura and Suchard (2023). It needs only products with the design.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg

from jaxgibbs.linalg.batching import batch_sequentially_on_cpu
from jaxgibbs.linalg.gaussian import GaussianDraw

type Operator = Callable[[Array], Array]

# If the precision is at least I, the norm of the residual bounds the error of the whole draw, in posterior standard
# deviations. The iteration stops at the tolerance, and a draw above the maximum counts as failed.
_RESIDUAL_TOLERANCE = 3e-3
_MAX_RESIDUAL = 0.1
_MAX_ITERATIONS = 2000
# A larger diagonal entry of A^T A would make float32 lose the identity in I + A A^T.
_MAX_COLUMN_INFORMATION = 1e4


class RowSystem(NamedTuple):
    """The Gaussian with the precision A^T diag(weights) A and the canonical linear term A^T linear_term.

    A is a stack of designs, which include the prior's. Each list has one vector of rows for each design.
    """

    linear_term: list[Array]
    weights: list[Array]
    matvec: Callable[[Array], list[Array]]  # multiplies by A
    rmatvec: Callable[[list[Array]], Array]  # multiplies by A^T

    def apply_precision(self, vector: Array) -> Array:
        return self.rmatvec([weights * rows for weights, rows in zip(self.weights, self.matvec(vector), strict=True)])

    def perturb_linear_term(self, noise: list[Array]) -> Array:
        """Return the canonical linear term plus a perturbation, whose covariance is the precision for N(0, I) noise."""
        parts = zip(self.linear_term, self.weights, noise, strict=True)
        return self.rmatvec([linear_term + jnp.sqrt(weights) * variates for linear_term, weights, variates in parts])


class ConjugateGradientSolver(NamedTuple):
    """Solves a `RowSystem` whose precision is at least I. The noise has one variate for each row."""

    preconditioner: Operator  # approximates the inverse of the precision

    def __call__(self, system: RowSystem, noise: list[Array]) -> GaussianDraw:
        right_side = system.perturb_linear_term(noise)
        solution, _ = cg(
            system.apply_precision,
            right_side,
            tol=0.0,
            atol=_RESIDUAL_TOLERANCE,
            maxiter=_MAX_ITERATIONS,
            M=self.preconditioner,
        )
        residual = right_side - system.apply_precision(solution)
        return GaussianDraw(solution, residual @ self.preconditioner(residual) < _MAX_RESIDUAL**2)


def make_diagonal_preconditioner(diagonal: Array) -> Operator:
    """Return the Jacobi preconditioner of a precision with approximately this `diagonal`."""
    return lambda vector: vector / diagonal


def make_woodbury_preconditioner(design: Array, weights: Array, prior_sds: Array, information: Array) -> Operator:
    """Approximate (I + A^T A)^-1 by Woodbury's identity, which factorizes a matrix of rows x rows.

    This is the form of Bhattacharya, Chakraborty and Mallick (2016), with A = diag(weights)^(1/2) X diag(prior_sds).

    Args:
        design: The transpose of X, of shape [column, row].
        weights: The precision of each row.
        prior_sds: The prior standard deviation of each coefficient.
        information: The diagonal of A^T A. Columns where it is too large for float32 are scaled down, and the
            iterations correct the difference.
    """
    damping = lax.rsqrt(jnp.maximum(information / _MAX_COLUMN_INFORMATION, 1))
    row_scales = jnp.sqrt(weights)
    column_scales = prior_sds * damping
    inverse_factor = _invert_row_factor(design, row_scales, column_scales)

    def apply_inverse(vector: Array) -> Array:
        rows = inverse_factor @ (row_scales * ((column_scales * damping * vector) @ design))
        return damping * (damping * vector - column_scales * (design @ (row_scales * (rows @ inverse_factor))))

    return apply_inverse


@batch_sequentially_on_cpu
def _invert_row_factor(design: Array, row_scales: Array, column_scales: Array) -> Array:
    """Return the inverse of the Cholesky factor of I + A A^T."""
    scaled = design * column_scales[:, None]
    identity = jnp.eye(len(row_scales))
    matrix = identity + scaled.T @ scaled * row_scales * row_scales[:, None]
    return solve_triangular(lax.linalg.cholesky(matrix, symmetrize_input=False), identity, lower=True)
