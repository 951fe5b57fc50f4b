"""Square roots of a covariance matrix in three forms: dense, diagonal (stored as a vector) and arrowhead."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike

from jaxgibbs.kernels.gaussian.whitening import invert_basis
from jaxgibbs.linalg.dense import triangularize_factor

MAX_DENSE_DIMENSION = 1024


class ArrowheadMatrix(NamedTuple):
    """A diagonal matrix plus a few dense columns, for coordinates that are independent given a few others."""

    dense_indices: np.ndarray
    dense_columns: np.ndarray  # transposed
    diagonal: np.ndarray

    @classmethod
    def from_dense(cls, matrix: np.ndarray, dense_indices: np.ndarray) -> Self:
        diagonal = np.diag(matrix).copy()
        diagonal[dense_indices] = 0
        return cls(dense_indices, np.ascontiguousarray(matrix[:, dense_indices].T), diagonal)


type Root = np.ndarray | ArrowheadMatrix


def make_identity(dimension: int, dense_indices: np.ndarray | None) -> Root:
    """Return the identity: diagonal if it is too large to be dense, and an arrowhead if `dense_indices` is given."""
    if dimension > MAX_DENSE_DIMENSION:
        return np.ones(dimension, jnp.result_type(float))
    matrix = np.eye(dimension, dtype=jnp.result_type(float))
    return matrix if dense_indices is None else ArrowheadMatrix.from_dense(matrix, dense_indices)


def is_diagonal(root: Root) -> bool:
    return not isinstance(root, ArrowheadMatrix) and root.ndim == 1


def multiply_vectors[Vectors: (Array, np.ndarray)](root: Root, vectors: Vectors) -> Vectors:
    """Multiply each vector on the last axis by `root`."""
    if isinstance(root, ArrowheadMatrix):
        return vectors * root.diagonal + vectors[..., root.dense_indices] @ root.dense_columns
    return vectors * root if root.ndim == 1 else vectors @ root.T


def compose_roots(root: Root, factor: np.ndarray, dtype: DTypeLike) -> tuple[Root, Root]:
    """Return a root of the same form whose covariance approximates that of root @ factor, and its inverse."""
    matrix = multiply_vectors(root, factor.T).T
    if is_diagonal(root):
        return matrix.astype(dtype), 1 / matrix.astype(dtype)
    if isinstance(root, ArrowheadMatrix):
        matrix = _project_to_arrowhead(matrix, root.dense_indices)
    matrix = matrix.astype(dtype)
    inverse = invert_basis(matrix.astype(float)).astype(dtype)
    if isinstance(root, ArrowheadMatrix):
        indices = root.dense_indices
        return ArrowheadMatrix.from_dense(matrix, indices), ArrowheadMatrix.from_dense(inverse, indices)
    return matrix, inverse


def _project_to_arrowhead(root: np.ndarray, dense_indices: np.ndarray) -> np.ndarray:
    """Return a root that keeps every variance, and the covariances with the coordinates at `dense_indices`."""
    dense_count = len(dense_indices)
    other_indices = np.setdiff1d(np.arange(len(root)), dense_indices)
    order = np.concatenate([dense_indices, other_indices])
    lower = triangularize_factor(root[order])
    projection = np.zeros_like(root)
    projection[order[:, None], dense_indices] = lower[:, :dense_count]
    projection[other_indices, other_indices] = np.linalg.norm(lower[dense_count:, dense_count:], axis=1)
    return projection
