"""A grouping factor with many levels, stored so that a Schur complement can eliminate its effects.

The rows are sorted by group and divided into segments of equal length, so that sums by group are batched matrix
products. On the host, each group's columns V are factorized as Q T with orthonormal Q, and the dense design is split
as W + Q M, into its variation within groups and its group means. In terms of these matrices the Schur complement has no
large cancellation, so float32 is sufficient.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.kernels.multilevel.prior import EffectCovariance
from jaxgibbs.linalg import small
from jaxgibbs.linalg.batching import batch_on_last_axis
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.design import MixedDesign
from jaxgibbs.linalg.schur import GroupedLikelihood
from jaxgibbs.padding import round_up_to_bucket
from jaxgibbs.pytree import pytree, static

# An eigenvalue of V^T V counts as zero below this fraction of the group's largest.
_RANK_TOLERANCE = 1e-14
# The candidate lengths of a segment, and the fixed cost of one segment in rows.
_SEGMENT_LENGTHS = (1, 2, 4, 8, 12, 16, 24, 32, 64)
_SEGMENT_OVERHEAD = 6


class IndexedEffect(NamedTuple):
    """A term that adds coefficients[i] * site.ravel()[element_indices[group_ids[i]]] to row i of a predictor."""

    site: str
    element_indices: np.ndarray
    group_ids: np.ndarray
    coefficients: np.ndarray


@pytree
class FactorIndex:
    """The location of an indexed term's effects in `EffectCovariance.factors`."""

    site_index: int = static()
    row_index: int = static()  # within a block
    block_indices: np.ndarray | None  # of each group, or None if the groups are all of the site's blocks


@pytree
class Grouping:
    """The indexed terms that share one grouping factor, such as an intercept and its slopes."""

    term_indices: range = static()  # among the indexed terms of `matrix`
    factor_indices: tuple[FactorIndex, ...]
    effect_indices: np.ndarray  # [term, group]: among all effects of the block
    row_order: np.ndarray | None  # sorts the block's rows into this grouping's segments; None if they are sorted
    matrix: MixedDesign  # in that order, with W as its dense part
    segment_groups: np.ndarray
    basis: np.ndarray  # Q: [segment, term, row]
    basis_products: np.ndarray  # [segment, product, row]: each column of Q, times those of W and of Q
    loading: np.ndarray  # T: [term, term, group]
    group_means: np.ndarray  # M: [term, dense column, group]
    is_null_column: np.ndarray  # [term, group]: 1 where V is rank-deficient and the column of Q is zero

    def get_prior_factor(self, covariance: EffectCovariance) -> small.Matrix:
        """Return the covariance factor of each group's effects."""

        def get_entry(row: FactorIndex, column: FactorIndex) -> Any:
            if row is not column and (row.site_index != column.site_index or row.row_index == column.row_index):
                return 0.0
            entries = covariance.factors[row.site_index][row.row_index, column.row_index]
            return entries if row.block_indices is None else entries[row.block_indices]

        return [[get_entry(row, column) for column in self.factor_indices] for row in self.factor_indices]

    def reduce_rows(self, weights: Array, linear_term: Array, effects: Array) -> GroupedLikelihood:
        """Sum the rows' log-densities linear_term eta - weights eta^2 / 2, given the other groupings' `effects`."""
        within_groups, product_sums, linear_sums = _sum_segments(self, weights, linear_term, effects)
        column_count = len(within_groups.linear_term)
        basis_gram = [list(row[column_count:]) for row in product_sums]
        lower = small.compute_cholesky(small.add_diagonal(basis_gram, list(self.is_null_column)))
        cross_terms = small.solve_lower(lower, [row[:column_count] for row in product_sums])
        outcomes = small.solve_lower(lower, list(linear_sums))
        for cross, outcome in zip(cross_terms, outcomes, strict=True):
            within_groups = within_groups.subtract_terms(CanonicalGaussian(cross @ outcome, cross @ cross.T))
        upper = small.transpose_matrix(lower)
        means = small.matvec(upper, list(self.group_means))
        design = [cross + mean for cross, mean in zip(cross_terms, means, strict=True)]
        return GroupedLikelihood(within_groups, small.multiply_matrices(upper, list(self.loading)), design, outcomes)


class _SegmentSums(NamedTuple):
    quadratic: CanonicalGaussian  # in the coefficients of W
    product_sums: Array  # Q^T diag(weights) (W, Q) for each group
    linear_sums: Array  # Q^T linear_term for each group


@batch_on_last_axis
def _sum_segments(grouping: Grouping, weights: Array, linear_term: Array, effects: Array) -> _SegmentSums:
    if grouping.row_order is not None:
        weights = weights[grouping.row_order]
        linear_term = linear_term[grouping.row_order]
    segment_count, term_count, segment_length = grouping.basis.shape
    linear_term -= weights * grouping.matrix.compute_offset(effects, excluded_terms=grouping.term_indices)

    def sum_by_group(columns: np.ndarray, rows: Array) -> Array:
        segment_sums = columns @ rows.reshape(segment_count, segment_length, -1)
        group_count = grouping.effect_indices.shape[1]
        group_sums = jax.ops.segment_sum(segment_sums, grouping.segment_groups, group_count, indices_are_sorted=True)
        return group_sums.swapaxes(0, 1)

    product_sums = sum_by_group(grouping.basis_products, weights)
    linear_sums = sum_by_group(grouping.basis, linear_term)
    quadratic = grouping.matrix.compute_quadratic(weights, linear_term)
    return _SegmentSums(quadratic, product_sums.reshape(term_count, -1, *product_sums.shape[1:]), linear_sums)


def sort_into_segments(group_ids: np.ndarray, length: int | None = None) -> np.ndarray:
    """Return row indices of shape [segment, length], where each segment lies within one group and -1 is padding."""
    group_sizes = np.bincount(group_ids)
    length = length or min(_SEGMENT_LENGTHS, key=lambda x: np.ceil(group_sizes / x).sum() * (x + _SEGMENT_OVERHEAD))
    padded_starts = np.r_[0, np.cumsum(np.ceil(group_sizes / length).astype(int))] * length
    padding_before = padded_starts - np.r_[0, np.cumsum(group_sizes)]
    order = np.argsort(group_ids, kind="stable")
    row_indices = np.full(round_up_to_bucket(padded_starts[-1] // length, buckets_per_doubling=16) * length, -1)
    row_indices[np.arange(len(order)) + padding_before[group_ids[order]]] = order
    return row_indices.reshape(-1, length)


def build_grouping(
    term_indices: range,
    factor_indices: tuple[FactorIndex, ...],
    effect_indices: np.ndarray,
    segments: np.ndarray,
    matrix: MixedDesign,
) -> Grouping:
    """Factorize each group's columns on the host. The first three arguments become the fields of the same names.

    `matrix` is the block's design in float64, and `segments` indexes its rows as `sort_into_segments` does.
    """
    row_order = np.maximum(segments.ravel(), 0)
    is_row = segments.ravel() >= 0
    group_count = effect_indices.shape[1]
    dense = (matrix.dense.T[row_order] * is_row[:, None]).reshape(*segments.shape, len(matrix.dense))
    matrix = jax.tree.map(lambda x: x[row_order] * is_row, matrix._replace(dense=None))
    first_effects = matrix.sparse_indices[term_indices[0]].reshape(segments.shape)[:, 0]
    # Segments of padding come last, and join the last group so that the group IDs stay sorted.
    segment_groups = np.where(segments[:, 0] >= 0, np.searchsorted(effect_indices[0], first_effects), group_count - 1)
    columns = np.stack([matrix.sparse_values[k] for k in term_indices], -1).reshape(*segments.shape, len(term_indices))

    def compute_group_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        products = np.zeros((group_count, first.shape[2], second.shape[2]))
        np.add.at(products, segment_groups, first.swapaxes(1, 2) @ second)
        return products

    def convert_array(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array, jnp.result_type(float))

    eigenvalues, eigenvectors = np.linalg.eigh(compute_group_products(columns, columns))
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[:, -1:]
    inverse_norms = is_nonzero / np.sqrt(np.where(is_nonzero, eigenvalues, 1))
    basis = columns @ (eigenvectors * inverse_norms[:, None])[segment_groups]
    group_means = compute_group_products(basis, dense)
    within_groups = dense - basis @ group_means[segment_groups]
    basis_products = basis[..., None] * np.concatenate([within_groups, basis], axis=2)[:, :, None]
    matrix = matrix._replace(dense=within_groups.reshape(len(row_order), dense.shape[2]).T)
    return Grouping(
        term_indices,
        factor_indices,
        effect_indices.astype(np.int32),
        row_order.astype(np.int32) if term_indices[0] else None,  # The block's rows are in the first grouping's order.
        matrix.convert_for_device(store_products=True),
        segment_groups.astype(np.int32),
        convert_array(basis.swapaxes(1, 2)),
        convert_array(basis_products.reshape(*segments.shape, -1).swapaxes(1, 2)),
        convert_array(np.moveaxis(compute_group_products(basis, columns), 0, -1)),
        convert_array(np.moveaxis(group_means, 0, -1)),
        convert_array(~is_nonzero.T),
    )
