"""Design matrices on the device. They are stored transposed, with rows on the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.linalg.batching import batch_on_last_axis, map_elements
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gram import compute_chain_grams, compute_column_products
from jaxgibbs.linalg.tiling import RowTiling

_MAX_CPU_TILE_ELEMENTS = 2**15  # rows x chains


class WeightedRows(NamedTuple):
    """One chain's log-density sum(linear_term eta - weights eta^2 / 2), where eta = x @ design."""

    design: Array  # [column, row]
    weights: Array
    linear_term: Array

    def compute_row_gradients(self, x: Array) -> Array:
        """Return the derivative of the log-density with respect to each row's eta."""
        return self.linear_term - self.weights * (x @ self.design)

    def compute_quadratic(self) -> CanonicalGaussian:
        """Return the density as a function of x."""
        return CanonicalGaussian(self.design @ self.linear_term, self.design * self.weights @ self.design.T)


class MixedDesign(NamedTuple):
    """The predictor x @ dense + base_predictor + sum_k sparse_values[k] * effects[sparse_indices[k]].

    The methods take NumPy or JAX arrays that have chains on the last axis.
    """

    dense: Any  # [column, row]
    products: Any  # [pair, row]: the products of two dense columns, or None
    base_predictor: Any
    sparse_indices: list[Any]  # for each indexed term, the index of each row's effect
    sparse_values: list[Any]  # for each indexed term, the coefficient of each row's effect

    def compute_offset(self, effects: Any, excluded_terms: range = range(0)) -> Any:
        """Return the predictor without the dense columns and without the indexed terms in `excluded_terms`."""
        parts = enumerate(zip(self.sparse_indices, self.sparse_values, strict=True))
        terms = (values[:, None] * effects[indices] for k, (indices, values) in parts if k not in excluded_terms)
        return sum(terms, self.base_predictor[:, None])

    def compute_predictors(self, x: Any, effects: Any) -> Any:
        return self.dense.T @ x + self.compute_offset(effects)

    def compute_quadratic(self, weights: Array, linear_term: Array) -> CanonicalGaussian:
        """As `WeightedRows.compute_quadratic` of the dense columns, for all chains."""
        return CanonicalGaussian(self.dense @ linear_term, compute_chain_grams(weights, self.dense, self.products))

    def convert_for_device(self, *, store_products: bool) -> MixedDesign:
        """Return contiguous host arrays of the device's types. The column products are stored only if they fit."""

        def convert_array(array: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(array, np.int32 if array.dtype.kind == "i" else jnp.result_type(float))

        products = compute_column_products(self.dense.T) if store_products else None
        return jax.tree.map(convert_array, self._replace(products=None if products is None else products.T))


def compute_chain_predictor(design: MixedDesign, x: Array, effects: Array) -> Array:
    """Return the predictor of one chain. With indexed terms, only `sum_row_gradients` gives derivatives."""
    if not design.sparse_indices:
        return x @ design.dense + design.base_predictor
    return batch_on_last_axis(MixedDesign.compute_predictors)(design, x, effects)


def sum_row_gradients[Fields](
    differentiate_rows: Callable[[Fields, Array], Array],
    design: MixedDesign,
    fields: Fields,
    x: Array,
    effects: Array,
    *,
    is_elementwise: bool,
) -> tuple[Array, Array]:
    """Return one chain's gradient of a sum over the rows, with respect to `x` and to `effects`.

    Each tile of rows is gathered, differentiated and scattered while it is in the cache.

    Args:
        differentiate_rows: Maps the fields and the predictors of some rows to the derivative of each row's term.
        design: Gives the predictors.
        fields: A pytree whose leaves have one element for each row.
        x: The coefficients of the dense columns.
        effects: The coefficients of the indexed terms.
        is_elementwise: Whether each derivative depends only on its own row. If not, as under a softmax, each call of
            `differentiate_rows` gets all the rows of one chain.
    """

    @batch_on_last_axis
    def sum_all_chains(design: MixedDesign, fields: Fields, x: Array, effects: Array) -> tuple[Array, Array]:
        row_count = len(design.base_predictor)
        chain_count = max(leaf.shape[-1] for leaf in jax.tree.leaves((fields, x, effects)))
        is_tiled = is_elementwise and jax.default_backend() == "cpu"
        max_tile_size = _MAX_CPU_TILE_ELEMENTS // chain_count if is_tiled else row_count
        tile_count, tile_size = RowTiling.from_divisor(row_count, max_tile_size)

        def add_tile(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            select_rows = partial(lax.dynamic_slice_in_dim, start_index=index * tile_size, slice_size=tile_size)
            tile = jax.tree.map(partial(select_rows, axis=-1), design._replace(products=None))
            inputs = jax.tree.map(select_rows, fields), tile.compute_predictors(x, effects)
            if is_elementwise:
                derivatives = map_elements(differentiate_rows, *inputs)
            else:
                inputs = jax.tree.map(lambda rows: jnp.broadcast_to(rows, (tile_size, chain_count)), inputs)
                derivatives = jax.vmap(differentiate_rows, -1, -1)(*inputs)
            x_gradient, effect_gradient = totals
            for indices, values in zip(tile.sparse_indices, tile.sparse_values, strict=True):
                effect_gradient = effect_gradient.at[indices].add(values[:, None] * derivatives)
            return x_gradient + tile.dense @ derivatives, effect_gradient

        zeros = jnp.zeros((len(x), chain_count)), jnp.zeros((len(effects), chain_count))
        return lax.fori_loop(0, tile_count, add_tile, zeros)

    return sum_all_chains(design, fields, x, effects)
