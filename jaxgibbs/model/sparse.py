"""Conversion of SciPy sparse matrices among a model's arguments to a format that JAX can multiply."""

from typing import Any

import numpy as np
from scipy.sparse import issparse


def convert_sparse_matrices(argument: Any) -> Any:
    """Return `argument` with each SciPy sparse matrix converted to BCOO, including those in lists, tuples and dicts."""
    if issparse(argument):  # This is tested first, because a DOK matrix is also a dict.
        from jax.experimental.sparse import BCOO  # It is slow to import, and rarely needed.

        matrix = argument.tocoo()
        data_and_indices: Any = matrix.data.astype(float), np.stack(matrix.coords, 1)
        return BCOO(data_and_indices, shape=argument.shape)
    if not _contains_sparse_matrix(argument):
        return argument
    if isinstance(argument, dict):
        return {name: convert_sparse_matrices(x) for name, x in argument.items()}
    return getattr(type(argument), "_make", type(argument))(map(convert_sparse_matrices, argument))


def _contains_sparse_matrix(argument: Any) -> bool:
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list | tuple) else ()
    return issparse(argument) or any(map(_contains_sparse_matrix, items))
