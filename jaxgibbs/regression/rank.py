"""Detection of the columns of a design matrix that are aliased, or nearly so."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg

# These three are fractions of a column's norm, after centering if there is an intercept.
_MIN_GRAM_RESIDUAL = 1e-2  # below this, the Gram matrix has lost too many digits, and QR decides
_MAX_ROUNDED_RESIDUAL = 3e-5  # the most that the rounding of stored data is taken to explain
_QR_ERROR = 1e-12
# These three are relative errors of single values.
_CONSTANT_COLUMN_ERROR = 1e-13
_FLOAT64_ERROR = 1e-14
_ROUNDED_ERROR = 1e-6

_NEW_ROW_ERROR_FACTOR = 10  # how far a new row may exceed the largest fitted deviation from a linear relation
# A column with a number of significant digits in this range is taken to have been rounded in a file.
_MIN_ROUNDED_DIGIT_COUNT = 6
_MAX_ROUNDED_DIGIT_COUNT = 12
_ROUNDING_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class Dependence:
    """The linear relation between the aliased columns and the others, which held in the fitted rows.

    Attributes:
        aliased: The indices of the aliased columns.
        basis: The indices of the columns that span them.
        means: The center of every column.
        coefficients: Of shape [basis, aliased].
        tolerances: For each aliased column, the deviation from the relation that rounding explains.
    """

    aliased: np.ndarray
    basis: np.ndarray
    means: np.ndarray
    coefficients: np.ndarray
    tolerances: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, has_intercept: bool, basis: np.ndarray, aliased: np.ndarray) -> Self:
        """Regress the columns `aliased` of `matrix` on the columns `basis`."""
        means = matrix.mean(0) * has_intercept
        columns = matrix[:, basis] - means[basis]
        targets = matrix[:, aliased] - means[aliased]
        norms = np.linalg.norm(columns, axis=0)
        coefficients = np.linalg.lstsq(columns / norms, targets, rcond=_QR_ERROR)[0] / norms[:, None]
        errors = np.abs(targets - columns @ coefficients).max(0)
        tolerances = _NEW_ROW_ERROR_FACTOR * errors + _QR_ERROR * np.abs(matrix[:, aliased]).max(0)
        return cls(aliased, basis, means, coefficients, tolerances)

    def find_violations(self, matrix: np.ndarray) -> np.ndarray:
        """Return the indices of the aliased columns that break the relation in some row of `matrix`."""
        columns = matrix[:, self.basis] - self.means[self.basis]
        errors = np.abs(matrix[:, self.aliased] - self.means[self.aliased] - columns @ self.coefficients)
        tolerances = self.tolerances + _ROUNDED_ERROR * np.abs(columns) @ np.abs(self.coefficients)
        return self.aliased[(errors > tolerances).any(0)]


def find_varying_columns(matrix: np.ndarray, has_intercept: bool) -> np.ndarray:
    """Return a mask of the columns of `matrix` that are not constant, or, with no intercept, not zero."""
    columns = matrix - matrix[:1] if has_intercept else matrix
    return np.abs(columns).max(0, initial=0) > _CONSTANT_COLUMN_ERROR * np.abs(matrix).max(0, initial=0)


def compute_residuals(matrix: np.ndarray, has_intercept: bool, is_stored: np.ndarray) -> np.ndarray:
    """Measure how far each column is from the span of the earlier ones.

    Args:
        matrix: Varying columns, of shape [row, column].
        has_intercept: Whether the span includes a constant.
        is_stored: Which columns come straight from the frame, and so may have been rounded in a file.

    Returns:
        The norm of each column's residual, as a fraction of the column's. It is 0 if rounding errors explain it.
    """
    means = matrix.mean(0) * has_intercept
    columns = matrix - means
    norms = np.linalg.norm(columns, axis=0)
    columns /= norms
    max_rank = len(matrix) - has_intercept
    if matrix.shape[1] <= max_rank:
        with suppress(np.linalg.LinAlgError):  # If the Gram matrix is singular, some column is aliased.
            residuals = np.diag(np.linalg.cholesky(columns.T @ columns))
            if (residuals > _MIN_GRAM_RESIDUAL).all():
                return residuals
    magnitudes = np.hypot(1, means * np.sqrt(len(matrix)) / norms)
    exact_errors = _QR_ERROR + _FLOAT64_ERROR * magnitudes

    @functools.cache
    def compute_rounding_error(index: int) -> float:
        return _ROUNDED_ERROR * magnitudes[index] if is_stored[index] and _is_rounded(matrix[:, index]) else 0.0

    upper_factor = np.linalg.qr(columns, mode="r")
    return _orthogonalize_columns(upper_factor, exact_errors, compute_rounding_error, is_stored, max_rank)


def _orthogonalize_columns(
    columns: np.ndarray,
    exact_errors: np.ndarray,
    compute_rounding_error: Callable[[int], float],
    is_stored: np.ndarray,
    max_rank: int,
) -> np.ndarray:
    """Run Gram-Schmidt, and skip a column whose residual is within the errors of the columns that express it."""
    dimension, column_count = columns.shape
    basis = np.zeros((dimension, dimension))
    upper_factor = np.zeros((dimension, dimension))
    residuals = np.zeros(column_count)
    basis_indices: list[int] = []
    for index, column in enumerate(columns.T):
        rank = len(basis_indices)
        if rank == max_rank:
            break
        projection = basis[:rank] @ column
        residual = column - projection @ basis[:rank]
        residual -= (basis[:rank] @ residual) @ basis[:rank]
        norm = np.linalg.norm(residual)
        if norm < _MIN_GRAM_RESIDUAL:
            coefficients = np.abs(np.r_[linalg.solve_triangular(upper_factor[:rank, :rank], projection), 1])
            indices = [*basis_indices, index]
            error = coefficients @ exact_errors[indices]
            if norm > error and is_stored[index]:
                error += min(coefficients @ [compute_rounding_error(i) for i in indices], _MAX_ROUNDED_RESIDUAL)
            if norm <= error:
                continue
        basis[rank] = residual / norm
        upper_factor[: rank + 1, rank] = np.r_[projection, norm]
        residuals[index] = norm
        basis_indices.append(index)
    return residuals


def _is_rounded(column: np.ndarray) -> bool:
    """Return whether the values look computed and then rounded, to float32 or to between 6 and 12 digits."""
    sample = column[:: max(1, len(column) // _ROUNDING_SAMPLE_SIZE)]

    def has_digit_count(digit_count: int) -> bool:
        return np.allclose([float(f"{value:.{digit_count}g}") for value in sample], sample, rtol=1e-15, atol=0)

    if (sample % 1 == 0).all() or has_digit_count(_MIN_ROUNDED_DIGIT_COUNT - 1):
        return False
    return has_digit_count(_MAX_ROUNDED_DIGIT_COUNT) or bool((sample.astype(np.float32) == sample).all())
