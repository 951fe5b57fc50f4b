"""Linear algebra on large batches of very small matrices, unrolled entry by entry.

A vector is a sequence of arrays, and a matrix is a sequence of rows, so each scalar operation is one elementwise
operation over the whole batch. LAPACK would need one call for each matrix. An entry may also be a Python float.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

type Vector = Sequence[Any] | Array
type Matrix = Sequence[Vector]


class Elimination(NamedTuple):
    solution: Vector
    pivots: Vector  # whose product is the determinant


def compute_dot(first: Vector, second: Vector) -> Any:
    return sum(a * b for a, b in zip(first, second, strict=True))


def transpose_matrix(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def matvec(matrix: Matrix, vector: Vector) -> Vector:
    return [compute_dot(row, vector) for row in matrix]


def multiply_matrices(first: Matrix, second: Matrix) -> Matrix:
    return [matvec(transpose_matrix(second), row) for row in first]


def add_diagonal(matrix: Matrix, diagonal: Vector) -> Matrix:
    return [[x + diagonal[i] if i == j else x for j, x in enumerate(row)] for i, row in enumerate(matrix)]


def stack_diagonal(matrix: Matrix) -> Array:
    return jnp.stack([row[i] for i, row in enumerate(matrix)])


def compute_cholesky(matrix: Matrix) -> Matrix:
    """Return the Cholesky factor of a symmetric matrix, of which only the lower triangle is read."""
    lower: list[list[Any]] = [[0.0] * len(matrix) for _ in matrix]
    for i, row in enumerate(matrix):
        for j in range(i + 1):
            remainder = row[j] - compute_dot(lower[i][:j], lower[j][:j])
            lower[i][j] = jnp.sqrt(remainder) if i == j else remainder / lower[j][j]
    return lower


def cholesky_update_identity(matrix: Matrix) -> Matrix:
    """Return the Cholesky factor of I + M M^T, by Givens rotations. Forming the sum could lose I to rounding."""
    lower: list[list[Any]] = [[float(i == j) for j in range(len(matrix))] for i in range(len(matrix))]
    for column in map(list, transpose_matrix(matrix)):
        for j in range(len(lower)):
            norm = jnp.sqrt(lower[j][j] ** 2 + column[j] ** 2)
            cos = lower[j][j] / norm
            sin = column[j] / norm
            lower[j][j] = norm
            for i in range(j + 1, len(lower)):
                entry = lower[i][j]
                lower[i][j] = cos * entry + sin * column[i]
                column[i] = cos * column[i] - sin * entry
    return lower


def solve_lower(lower: Matrix, vector: Vector) -> Vector:
    """Return L^-1 v, by forward substitution."""
    solution: list[Any] = []
    for i, row in enumerate(lower):
        solution.append((vector[i] - compute_dot(row[:i], solution)) / row[i])
    return solution


def solve_lower_transposed(lower: Matrix, vector: Vector) -> Vector:
    """Return L^-T v, by back substitution."""
    return solve_lower([row[::-1] for row in transpose_matrix(lower)[::-1]], vector[::-1])[::-1]


def solve(matrix: Matrix, vector: Vector) -> Elimination:
    """Return M^-1 v by Gaussian elimination without pivoting, which is stable for triangular and definite matrices."""
    (pivot, *pivot_row), *other_rows = matrix
    if not other_rows:
        return Elimination([vector[0] / pivot], [pivot])
    ratios = [row[0] / pivot for row in other_rows]
    solution, pivots = solve(
        [
            [x - ratio * above for x, above in zip(row[1:], pivot_row, strict=True)]
            for row, ratio in zip(other_rows, ratios, strict=True)
        ],
        [x - ratio * vector[0] for x, ratio in zip(vector[1:], ratios, strict=True)],
    )
    return Elimination([(vector[0] - compute_dot(pivot_row, solution)) / pivot, *solution], [pivot, *pivots])


def split_blocks(flat: Any, dimension: int) -> Vector:
    """Convert consecutive blocks of `dimension` elements, along the last axis, to one vector batched over blocks."""
    return [flat] if dimension == 1 else [flat[..., i::dimension] for i in range(dimension)]


def join_blocks(vector: Vector) -> Any:
    """Invert `split_blocks`."""
    return vector[0] if len(vector) == 1 else jnp.stack(vector, -1).reshape(*vector[0].shape[:-1], -1)
