"""A block's factors on the host, as design matrices with one likelihood value for each row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse

from jaxgibbs.families.forms import (
    GaussianLikelihood,
    Likelihood,
    replace_fields,
)
from jaxgibbs.graph.program import Program, run_program
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.tiling import RowTiling
from jaxgibbs.model import Factor

# The host converts a design to float64 in chunks of this many elements, or of this many rows if that is more.
_CHUNK_ELEMENTS = 2**17
_MIN_CHUNK_ROWS = 2048
# A design with this many columns, and at most this fraction of nonzero entries, is multiplied as a sparse matrix.
_MIN_SPARSE_COLUMNS = 128
_MAX_SPARSE_DENSITY = 0.03
_MAX_CANCELLATION = 1e6  # The relative error of a whitened Gram matrix is about this times that of float64.


@dataclass(frozen=True, eq=False)
class AffineTerm:
    """The density likelihood(design @ x + offset) of a block's coordinates x.

    The offset and some fields of the likelihood may depend on sites outside the block. `offset_program` and
    `fields_program` then compute them for all rows of the factor, from which `row_indices` selects this term's.
    """

    factor: Factor
    design: np.ndarray  # [row, column]
    offset: np.ndarray
    likelihood: Likelihood
    row_indices: np.ndarray
    offset_program: Program | None
    fields_program: Program | None

    @property
    def is_gaussian(self) -> bool:
        return type(self.likelihood) is GaussianLikelihood

    @property
    def is_latent_dependent(self) -> bool:
        """Whether the term depends on a latent site outside the block."""
        return self.offset_program is not None or self.fields_program is not None

    @cached_property
    def column_magnitudes(self) -> np.ndarray:
        """The largest absolute value in each column of the design."""
        return np.maximum(self.design.max(0), -self.design.min(0))

    @cached_property
    def sparse_design(self) -> sparse.csr_array | None:
        """The design in float64, if it is wide and mostly zero."""
        is_wide = self.design.shape[1] >= _MIN_SPARSE_COLUMNS
        is_sparse = is_wide and np.count_nonzero(self.design) <= _MAX_SPARSE_DENSITY * self.design.size
        return sparse.csr_array(self.design).astype(float) if is_sparse else None

    def select_rows(self, rows: np.ndarray, likelihood: Likelihood) -> Self:
        """Return the term with the given `rows` of the design, and `likelihood` for those rows."""
        return replace(
            self,
            design=self.design[rows],
            offset=self.offset[rows],
            likelihood=likelihood,
            row_indices=self.row_indices[rows],
        )

    def bind_values(self, values: Mapping[str, Any]) -> Self:
        """Return the term at these values of the other sites. The block's sites must be zero in `values`."""
        if not self.is_latent_dependent:
            return self
        offset, fields = jax.tree.map(
            lambda rows: np.asarray(rows, float).ravel()[self.row_indices],
            run_program((self.offset_program, self.fields_program), values),
        )
        offset = self.offset if offset is None else offset
        return replace(self, offset=offset, likelihood=replace_fields(self.likelihood, fields or {}))

    def iterate_chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of rows, each with its part of the design in float64."""
        row_count, column_count = self.design.shape
        tiling = RowTiling.from_tile_size(row_count, max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // max(column_count, 1)))
        return ((rows, self.design[rows].astype(float)) for rows in tiling.iterate_slices())

    def compute_predictor(self, x: np.ndarray) -> np.ndarray:
        """Return the predictor at each point of `x`, from [..., column] to [..., row], in one pass."""
        return np.concatenate([x @ design.T for _, design in self.iterate_products()], axis=-1) + self.offset

    def iterate_products(self) -> Iterator[tuple[slice, Any]]:
        """As `iterate_chunks`, for matrix products. A sparse design is one SciPy array."""
        return self.iterate_chunks() if self.sparse_design is None else iter([(slice(None), self.sparse_design)])


class WeightedTerm(NamedTuple):
    """The quadratic sum(gradients d - weights d^2 / 2) in the change d of a term's predictor, with `weights` >= 0."""

    term: AffineTerm
    gradients: np.ndarray
    weights: np.ndarray


def sum_quadratics(parts: Sequence[WeightedTerm], basis: np.ndarray) -> CanonicalGaussian:
    """Return the sum of `parts` as a function of u, where the coordinates change by basis @ u.

    The basis is applied after the sums over the rows, unless that would lose too many digits.
    """
    linear_term, gram = _sum_rows(parts, lambda design: design, len(basis))
    precision = basis.T @ gram @ basis
    magnitudes = np.square(np.sqrt(np.diag(gram)) @ np.abs(basis))
    if np.all(magnitudes < _MAX_CANCELLATION * np.maximum(np.diag(precision), 1)):
        return CanonicalGaussian(linear_term @ basis, precision)
    return _sum_rows(parts, lambda design: design @ basis, basis.shape[1])


def _sum_rows(parts: Sequence[WeightedTerm], transform: Callable[[Any], Any], size: int) -> CanonicalGaussian:
    linear_term = np.zeros(size)
    gram = np.zeros((size, size))
    for term, gradients, weights in parts:
        for rows, chunk in term.iterate_products():
            design = transform(chunk)
            scaled = design * np.sqrt(weights[rows, None])
            linear_term += gradients[rows] @ design
            gram += scaled.T @ scaled  # BLAS computes only one triangle of this product.
    return CanonicalGaussian(linear_term, gram)
