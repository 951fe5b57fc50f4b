"""JAX's `cholesky` and `triangular_solve` primitives, unrolled for small matrices.

Over many chains the unrolled form is much faster than LAPACK or cuSOLVER, and it avoids the deadlock that
`batch_sequentially_on_cpu` describes.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.linalg import small

# The number of equations grows with the cube of the size.
_MAX_UNROLLED_SIZE = 8


def compute_cholesky(matrix: Array) -> Array:
    unrolled = evaluate_unrolled("cholesky", {}, [matrix])
    return lax.linalg.cholesky(matrix) if unrolled is None else unrolled


def solve_lower(lower: Array, right_side: Array, *, transposed: bool = False) -> Array:
    """Return L^-1 B, or L^-T B if `transposed`, for lower triangular matrices L and matrices B."""
    params = {"left_side": True, "lower": True, "transpose_a": transposed, "unit_diagonal": False}
    unrolled = evaluate_unrolled("triangular_solve", params, [lower, right_side])
    return lax.linalg.triangular_solve(lower, right_side, **params) if unrolled is None else unrolled


def evaluate_unrolled(name: str, params: dict[str, Any], operands: Sequence[Array]) -> Array | None:
    """Evaluate the primitive called `name` in unrolled form, or return None if it has none for these operands."""
    if name not in ("cholesky", "triangular_solve") or not 0 < operands[0].shape[-1] <= _MAX_UNROLLED_SIZE:
        return None
    if not jnp.issubdtype(operands[0].dtype, jnp.floating):
        return None
    size = operands[0].shape[-1]
    matrix: small.Matrix = [[operands[0][..., i, j] for j in range(size)] for i in range(size)]
    if name == "cholesky":
        return jnp.stack([jnp.stack(jnp.broadcast_arrays(*row), -1) for row in small.compute_cholesky(matrix)], -2)

    # X A = B is solved as A^T X^T = B^T.
    is_left = params["left_side"]
    right_side = operands[1] if is_left else operands[1].mT
    matrix = [
        [1.0 if i == j and params["unit_diagonal"] else x[..., None] for j, x in enumerate(row)]
        for i, row in enumerate(matrix)
    ]
    is_forward = params["lower"] == (params["transpose_a"] != is_left)
    solve = small.solve_lower if is_forward else small.solve_lower_transposed
    lower = matrix if params["lower"] else small.transpose_matrix(matrix)
    return jnp.stack(list(solve(lower, [right_side[..., i, :] for i in range(size)])), -2 if is_left else -1)
