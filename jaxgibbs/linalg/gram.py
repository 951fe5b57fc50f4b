"""Weighted Gram matrices, X^T diag(w) X.

Given each row's products of two columns, one matrix product under `vmap` gives the Gram matrices of all chains.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

# Limits on the number of column products: stored for a whole design, and computed on the device for one tile.
_MAX_STORED_PRODUCTS = 2**25
_MAX_TILE_PRODUCTS = 2**22


def can_store_products(design: np.ndarray) -> bool:
    """Return whether all the column products of a design of shape [..., column] are few enough to store."""
    return design.size * (design.shape[-1] + 1) / 2 <= _MAX_STORED_PRODUCTS


def compute_column_products(design: np.ndarray) -> np.ndarray | None:
    """Return each row's products of two columns, in the order of `triu_indices`, or None if there are too many."""
    column_count = design.shape[-1]
    if not (design.size and can_store_products(design)):
        return None
    return np.concatenate([design[..., i : i + 1] * design[..., i:] for i in range(column_count)], axis=-1)


def unpack_symmetric(upper_triangle: Array, size: int) -> Array:
    """Return the symmetric matrix whose upper triangle lies along the first axis, in the order of `triu_indices`."""
    indices = np.zeros((size, size), np.int32)
    rows, columns = np.triu_indices(size)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return upper_triangle[indices]


def compute_tile_gram(weights: Array, design: Array) -> Array:
    """Return one chain's Gram matrix of a tile, of shape [row, column], whose column products are not stored."""
    column_count = design.shape[1]
    if design.size * (column_count + 1) / 2 > _MAX_TILE_PRODUCTS:
        return (design.T * weights) @ design
    first, second = np.triu_indices(column_count)
    return unpack_symmetric((design.T[first] * design.T[second]) @ weights, column_count)


def compute_chain_grams(weights: Array, design: Array, products: Array | None) -> Array:
    """Return the Gram matrices of all chains, of shape [column, column, chain].

    Args:
        weights: Of shape [row, chain].
        design: Of shape [column, row].
        products: The column products, of shape [pair, row], or None if they are not stored.
    """
    if products is None:
        return jnp.einsum("in,jn,nc->ijc", design, design, weights, optimize=[(0, 2), (0, 1)])
    return unpack_symmetric(products @ weights, len(design))
