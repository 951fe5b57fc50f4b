"""An `AffineTerm` on the device, in whitened coordinates u. Tiles keep memory from growing as chains x rows."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import Likelihood, replace_fields
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gram import compute_column_products, compute_tile_gram, unpack_symmetric
from jaxgibbs.linalg.sparse import SparseTile
from jaxgibbs.linalg.tiling import RowTiling, sum_tiles
from jaxgibbs.padding import make_aligned_zeros, round_up_to_bucket
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random.keys import split_key

# Limits on one tile: its rows, the elements of its design if it is dense or sparse, and its column products.
_MAX_TILE_ROWS = 4096
_MAX_TILE_ELEMENTS = 2**19
_MAX_TILE_NONZEROS = 2**14
_MAX_TILE_PRODUCTS = 2**21
# A design up to this size is also stored transposed. With few chains, a CPU then computes the predictor faster.
_MAX_TRANSPOSED_ELEMENTS = 2**20
# The limit on column products does not shrink a tile below this many rows.
_MIN_PRODUCT_TILE_ROWS = 256
_MAX_SPARSE_MAGNITUDE = 300  # of the terms of one row's predictor, which may cancel
# If a row's log-density is larger in magnitude, float32 rounds its differences too coarsely.
_LARGE_LOG_DENSITY = 256
# For such a row, the derivative is integrated over changes of the predictor up to this size.
_MAX_INTEGRATED_CHANGE = 0.05


class Tile(NamedTuple):
    """The arrays of one tile, or of all tiles stacked on a first axis."""

    design: Any  # [row, column], or a `SparseTile`
    base_predictor: Any  # at u = 0
    likelihood: Likelihood
    anchors: tuple[Any, ...]  # the first 0, 1 or 3 rows of `compute_derivatives` at `base_predictor`
    products: Any  # each row's products of two columns, then of each column and `base_predictor`; or None
    ones: Any  # On a CPU, XLA computes a dot product with these faster than a sum.
    transposed_design: Any  # [column, row], or None
    offset_change: Any = None  # the change of the predictor that is due to the other sites

    def compute_predictor_change(self, u: Array) -> Array:
        """Return the predictor at `u`, minus `base_predictor`."""
        change = self.design @ u if self.transposed_design is None else u @ self.transposed_design
        return change if self.offset_change is None else change + self.offset_change


@pytree
class TiledTerm:
    """`row_indices`, `offset` and the programs are those of the `AffineTerm`, if it depends on other sites.

    Whitening would fill a sparse design, so its tiles multiply basis @ u. Such a term cannot be augmented.
    """

    tiles: Tile
    row_indices: np.ndarray | None
    offset: Any
    offset_program: Program | None
    fields_program: Program | None
    bases: tuple[np.ndarray, np.ndarray] | None = None  # the basis and its transpose, if the design is sparse
    shard_count: int = static(default=1)

    def shard_rows(self, shard_count: int, shard_array: Callable[[Any], Any], put_tree: Callable[[Any], Any]) -> Self:
        """Return a copy whose tiles are sharded across `shard_count` devices.

        Args:
            shard_count: The number of devices.
            shard_array: Pads axis 0 of an array with zeros to a multiple of `shard_count`, and shards it.
            put_tree: Transfers the programs and the bases to the devices.
        """
        tiles, offset = jax.tree.map(shard_array, (self.tiles, self.offset))
        if self.bases:
            tiles = tiles._replace(design=replace(tiles.design, is_sharded=True))
        row_indices = None if self.row_indices is None else shard_array(np.resize(self.row_indices, offset.shape))
        offset_program, fields_program, bases = put_tree((self.offset_program, self.fields_program, self.bases))
        return type(self)(tiles, row_indices, offset, offset_program, fields_program, bases, shard_count)

    def bind_values(self, values: Values) -> Self:
        """Return the term at these values of the other sites. The block's sites must be zero in `values`."""
        tiles = self.tiles
        if self.offset_program:
            tiles = tiles._replace(offset_change=jnp.ravel(self.offset_program(values))[self.row_indices] - self.offset)
        if self.fields_program:
            fields = {name: jnp.ravel(rows)[self.row_indices] for name, rows in self.fields_program(values).items()}
            tiles = tiles._replace(likelihood=replace_fields(tiles.likelihood, fields))
        return replace(self, tiles=tiles)

    def compute_log_density_and_gradient(self, u: Array) -> tuple[Array, Array]:
        """Return the log-density relative to u = 0, and its gradient.

        The difference is taken for each row before the sum, so float32 represents it for any number of rows.
        """
        x = u @ self.bases[1] if self.bases else u

        def evaluate_tile(tile: Tile) -> tuple[Array, Array]:
            change = tile.compute_predictor_change(x)
            log_density, derivative = tile.likelihood.compute_log_density_and_derivative(tile.base_predictor + change)
            difference = log_density - tile.anchors[0]
            if len(tile.anchors) > 1:  # Integrate the derivative, with an error of the order change^4.
                _, base_derivative, base_curvature = tile.anchors
                integral = change * ((2 * base_derivative + derivative) / 3 - change * base_curvature / 6)
                difference = jnp.where(jnp.abs(change) < _MAX_INTEGRATED_CHANGE, integral, difference)
            return difference @ tile.ones, derivative @ tile.design

        value, gradient = sum_tiles(evaluate_tile, (self.tiles,), [(), u.shape], self.shard_count)
        return value, gradient @ self.bases[0] if self.bases else gradient

    def augment(self, key: Array, u: Array, *, linear_term_only: bool = False) -> CanonicalGaussian:
        """Draw the auxiliary variables given `u`, and return the density of u given them.

        With `linear_term_only`, for a likelihood whose precision is constant, the result has a precision of 0.
        """
        column_count = len(u)

        def augment_tile(tile: Tile, tile_key: Array) -> tuple[Array, Array]:
            eta = tile.base_predictor + tile.compute_predictor_change(u)
            weights, row_terms = tile.likelihood.augment(tile_key, eta)
            if tile.products is not None and tile.offset_change is None:
                product_sums = weights @ tile.products
                return row_terms @ tile.design - product_sums[-column_count:], product_sums
            offset = tile.base_predictor if tile.offset_change is None else tile.base_predictor + tile.offset_change
            linear_term = (row_terms - weights * offset) @ tile.design
            if linear_term_only:
                return linear_term, jnp.zeros(())
            if tile.products is None:
                return linear_term, compute_tile_gram(weights, tile.design)
            return linear_term, weights @ tile.products

        gram_shape = (column_count,) * 2 if self.tiles.products is None else self.tiles.products.shape[-1:]
        arguments = self.tiles, split_key(key, len(self.tiles.base_predictor))
        output_shapes = [u.shape, () if linear_term_only else gram_shape]
        linear_term, gram = sum_tiles(augment_tile, arguments, output_shapes, self.shard_count)
        return CanonicalGaussian(linear_term, unpack_symmetric(gram, column_count) if gram.ndim == 1 else gram)


def has_large_log_densities(term: AffineTerm, transform: WhiteningTransform) -> bool:
    """Return whether some row's log-density at the center is so large that `tile_term` needs 3 anchors."""
    log_densities = compute_derivatives(term.likelihood, term.compute_predictor(transform.center))[0]
    return bool(np.abs(log_densities).max() > _LARGE_LOG_DENSITY)


def can_keep_sparse(term: AffineTerm, transform: WhiteningTransform) -> bool:
    """Return whether the design is sparse, and float32 can compute its predictor from the unwhitened coordinates."""
    if term.sparse_design is None:
        return False
    return bool(np.max(abs(term.sparse_design) @ np.linalg.norm(transform.basis, axis=1)) < _MAX_SPARSE_MAGNITUDE)


def tile_term(
    term: AffineTerm,
    transform: WhiteningTransform,
    *,
    anchor_count: int = 0,
    store_products: bool = False,
    keep_sparse: bool = False,
) -> TiledTerm:
    """Whiten and tile a term.

    Args:
        term: The term on the host.
        transform: Defines the coordinates u.
        anchor_count: `compute_log_density_and_gradient` needs 1, or 3 if the term `has_large_log_densities`.
        store_products: Whether to store the column products, if there are not too many. They make `augment` faster.
        keep_sparse: Whether to store only the nonzero entries. See `can_keep_sparse`.
    """
    row_count, column_count = term.design.shape
    capacity = round_up_to_bucket(row_count, buckets_per_doubling=16)  # Data of a similar size reuse the program.
    max_tile_size = min(_MAX_TILE_ROWS, _MAX_TILE_ELEMENTS // column_count)
    if store_products:
        max_tile_size = min(max_tile_size, max(_MIN_PRODUCT_TILE_ROWS, 2 * _MAX_TILE_PRODUCTS // column_count**2))
    sparse_design = term.sparse_design if keep_sparse else None
    if sparse_design is not None:
        max_tile_size = min(_MAX_TILE_ROWS, _MAX_TILE_NONZEROS * row_count // (sparse_design.nnz + 1) + 1)
    tiling = RowTiling.from_max_tile_size(capacity, max_tile_size)
    dtype = jnp.result_type(float)

    def split_rows(rows: np.ndarray) -> np.ndarray:
        return tiling.split_rows(np.asarray(rows, dtype))

    design: Any
    bases = transposed_design = None
    if sparse_design is None:
        design = make_aligned_zeros((*tiling, column_count), dtype)
        for rows, chunk in term.iterate_products():
            design.reshape(-1, column_count)[:row_count][rows] = chunk @ transform.basis
        transposed_design = np.ascontiguousarray(design.mT) if design.size <= _MAX_TRANSPOSED_ELEMENTS else None
    else:
        design = SparseTile.stack_tiles(sparse_design, tiling)
        bases = np.ascontiguousarray(transform.basis, dtype), np.ascontiguousarray(transform.basis.T, dtype)
    eta = term.compute_predictor(transform.center)
    base_predictor = split_rows(eta)
    products = compute_column_products(design) if store_products else None
    if products is not None:
        products = np.concatenate([products, design * base_predictor[..., None]], axis=-1)
    if term.fields_program or not term.likelihood.is_smoothly_concave:
        anchor_count = min(anchor_count, 1)
    anchors = tuple(map(split_rows, compute_derivatives(term.likelihood, eta)[:anchor_count])) if anchor_count else ()
    likelihood = jax.tree.map(split_rows, term.likelihood)
    tiles = Tile(design, base_predictor, likelihood, anchors, products, np.ones_like(base_predictor), transposed_design)
    if not term.is_latent_dependent:
        return TiledTerm(tiles, None, None, None, None, bases)
    # The padding repeats rows of the term, because a masked row of the factor may contain NaN.
    row_indices = np.resize(term.row_indices, tiling).astype(np.int32)
    offset = np.resize(term.offset, tiling).astype(dtype)
    return TiledTerm(tiles, row_indices, offset, term.offset_program, term.fields_program, bases)
