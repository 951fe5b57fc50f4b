"""Limits on the size of a block with a dense design."""

import math
from collections.abc import Collection, Iterable

from jaxgibbs import host
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.graph.affine import SPARSE_PRODUCT
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import find_ancestors
from jaxgibbs.linalg.dense import MAX_DENSE_COLUMNS
from jaxgibbs.model import Factor

# A dense design may always have this many elements. That of a Gaussian block may have more, if the memory holds them.
_MAX_DENSE_ELEMENTS = 2**29
# The copies of one element: in the user's array, the graph, the term and the tiles, and on the device.
_BYTES_PER_ELEMENT = 24
# The largest sparse design that is converted to a dense one.
_MAX_DENSIFIED_ELEMENTS = 2**26
_MAX_ISOLATED_COLUMNS = 2048
_MAX_INDEXED_ENTRIES_PER_ROW = 8


def check_dense_size(layout: Layout, factors: Collection[Factor], column_count: int | None = None) -> None:
    """Raise UnsupportedBlockError if the dense design of `factors` is too large.

    Args:
        layout: The sites whose precision is factorized as one matrix.
        factors: The factors that give the rows.
        column_count: The total number of columns, for a multilevel or spike-and-slab block. Those blocks hold more
            copies of the design, so their limit does not grow with the memory.
    """
    max_elements = _MAX_DENSE_ELEMENTS
    if not column_count:
        max_elements = max(max_elements, host.get_total_memory() // _BYTES_PER_ELEMENT)
        column_count = layout.size
    row_count = _count_rows(factors)
    if row_count * column_count > max_elements or needs_matrix_free(layout, factors, column_count):
        raise UnsupportedBlockError(
            f"a dense block of {column_count:,} columns and {row_count:,} rows exceeds the size limit"
        )


def needs_matrix_free(layout: Layout, factors: Collection[Factor], column_count: int) -> bool:
    """Return whether `layout` is too large to factorize, or the design is sparse and too large to make dense."""
    if layout.size > get_max_dense_columns(layout.names, factors):
        return True
    return column_count * _count_rows(factors) > _MAX_DENSIFIED_ELEMENTS and has_sparse_design(factors)


def get_max_dense_columns(sites: Collection[str], factors: Collection[Factor]) -> int:
    """Return the largest block of `sites` to factorize.

    It is larger if one factorization serves every sweep, and the rows have so many entries that an iterative solver
    or the elimination of group effects would be slow.
    """
    row_count = _count_rows(factor for factor in factors if factor.is_observed)
    is_isolated = all(factor.inputs <= set(sites) for factor in factors)
    if not is_isolated or _count_wide_entries(factors) <= _MAX_INDEXED_ENTRIES_PER_ROW * row_count:
        return MAX_DENSE_COLUMNS
    return max(MAX_DENSE_COLUMNS, min(row_count, _MAX_ISOLATED_COLUMNS))


def _count_wide_entries(factors: Iterable[Factor]) -> int:
    """Return the stored entries of the matrices that multiply more than `MAX_DENSE_COLUMNS` latent values."""
    return sum(
        max(math.prod(x.shape) for x in node.operands if x.dtype.kind == "f")
        for node in find_ancestors(factor.log_density for factor in factors)
        if node.kind in ("dot_general", SPARSE_PRODUCT)
        if any(x.inputs and math.prod(x.shape) > MAX_DENSE_COLUMNS for x in node.operands)
    )


def has_sparse_design(factors: Iterable[Factor]) -> bool:
    return any(node.kind == SPARSE_PRODUCT for node in find_ancestors(factor.log_density for factor in factors))


def _count_rows(factors: Iterable[Factor]) -> int:
    return sum(math.prod(factor.batch_shape) for factor in factors)
