"""The direct solvers of `draw_gaussian`, for a `CanonicalGaussian`."""

from enum import StrEnum

import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.linalg import small
from jaxgibbs.linalg.dense import MAX_ROUNDING_ERROR, CanonicalGaussian, estimate_rounding_error, solve_cholesky
from jaxgibbs.linalg.gaussian import GaussianDraw


class SolverKind(StrEnum):
    """The solvers for a dense design. Each value is the text that a plan prints."""

    CHOLESKY = "Cholesky"
    WOODBURY = "the n x n form"  # conjugate gradients, preconditioned by a factorization of rows x rows
    CONJUGATE_GRADIENTS = "conjugate gradients"  # with a diagonal preconditioner


def solve_diagonal(system: CanonicalGaussian, noise: Array) -> GaussianDraw:
    """Solve a system whose `precision` holds only the diagonal."""
    return GaussianDraw(system.linear_term / system.precision + noise * lax.rsqrt(system.precision), jnp.bool_(True))


def solve_dense(system: CanonicalGaussian, noise: Array) -> GaussianDraw:
    """Solve a system whose `precision` is a matrix, by one Cholesky factorization."""
    solution, rounding_error = solve_cholesky(system.precision, system.linear_term, noise)
    return GaussianDraw(solution, rounding_error < MAX_ROUNDING_ERROR)


def solve_direct(system: CanonicalGaussian, noise: Array) -> GaussianDraw:
    """Call `solve_diagonal` if `precision` is a vector, and `solve_dense` if it is a matrix."""
    return (solve_diagonal if system.precision.ndim == 1 else solve_dense)(system, noise)


def solve_block_diagonal(system: CanonicalGaussian, noise: Array | float) -> GaussianDraw:
    """Solve many small independent systems, stored as a `small.Vector` and the lower triangle of a `small.Matrix`.

    `noise` and the solution have the shape [coordinate, block].
    """
    lower = small.compute_cholesky(system.precision)
    whitened = jnp.stack(list(small.solve_lower(lower, system.linear_term))) + noise
    solution = jnp.stack(list(small.solve_lower_transposed(lower, list(whitened))))
    rounding_error = estimate_rounding_error(small.stack_diagonal(system.precision), small.stack_diagonal(lower))
    return GaussianDraw(solution, rounding_error < MAX_ROUNDING_ERROR)
