"""The design of a hierarchy, on the host and on the device.

Its dense coordinates x are the whitened fixed coefficients, followed by the effects that have dense columns. The other
effects enter the predictor through indexed terms, which are organized into groupings.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.cost import estimate_solver_costs
from jaxgibbs.families.forms import GaussianLikelihood, Likelihood, replace_fields
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program, evaluate_constant
from jaxgibbs.kernels.base import Values, convert_to_device_dtype
from jaxgibbs.kernels.gaussian import whitening
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform
from jaxgibbs.kernels.multilevel.groupings import (
    FactorIndex,
    Grouping,
    IndexedEffect,
    build_grouping,
    sort_into_segments,
)
from jaxgibbs.linalg.dense import MAX_DENSE_COLUMNS
from jaxgibbs.linalg.design import MixedDesign
from jaxgibbs.linalg.solvers import SolverKind
from jaxgibbs.pytree import pytree, static


class FixedPrior(NamedTuple):
    """A prior of the fixed coefficients, as the density likelihood(x @ design + base_predictor)."""

    design: Any
    base_predictor: Any
    likelihood: Likelihood


class LatentFields(NamedTuple):
    """Computes the fields of a likelihood that depend on latent sites, for the rows of a `DeviceDesign`."""

    program: Program
    row_indices: np.ndarray
    row_weights: np.ndarray  # of log(inverse_scale) in each row of a Gaussian likelihood; 0 for padding

    def __call__(self, values: Values) -> dict[str, Array]:
        return {name: jnp.ravel(rows)[self.row_indices] for name, rows in self.program(values).items()}


@pytree
class DeviceDesign:
    center: np.ndarray
    basis: np.ndarray  # The fixed coefficients are center + basis @ x.
    inverse_basis: np.ndarray  # of the columns of `basis` that multiply the whitened fixed coefficients
    fixed_priors: tuple[FixedPrior, ...]
    matrix: MixedDesign
    likelihood: Likelihood  # with an inverse scale of 1 if that is a latent field
    latent_fields: LatentFields | None
    groupings: tuple[Grouping, ...]
    solver: SolverKind = static()

    @property
    def fixed_count(self) -> int:
        return len(self.center)

    def join_dense(self, fixed: Array, effects: Array) -> Array:
        """Return x, from the whitened fixed coefficients and all effects."""
        return jnp.concatenate([fixed, effects[: self.basis.shape[1] - self.fixed_count]])

    def bind_likelihood(self, values: Values) -> Likelihood:
        """Return the likelihood with its latent fields evaluated at `values`."""
        if self.latent_fields is None:
            return self.likelihood
        return replace_fields(self.likelihood, self.latent_fields(values))


@dataclass(frozen=True, eq=False)
class HostDesign:
    """The terms have columns for the fixed coefficients, in the user's coordinates, and then for the dense effects."""

    fixed_layout: Layout
    effect_layout: Layout  # with the dense effects first
    block_sizes: list[int]  # for each site of effects
    groupings: list[list[IndexedEffect]]
    likelihood_term: AffineTerm
    prior_terms: list[AffineTerm]  # of the fixed coefficients
    transform: WhiteningTransform  # of the fixed coefficients
    unaugmented_reason: str | None  # why the block has no Gibbs sweep, if it has none

    @property
    def solver(self) -> SolverKind:
        row_count, column_count = self.likelihood_term.design.shape
        # Only a Cholesky factorization can draw x with a grouping's effects integrated out.
        if self.groupings and column_count <= MAX_DENSE_COLUMNS:
            return SolverKind.CHOLESKY
        costs = estimate_solver_costs(row_count, column_count)
        return min(costs, key=costs.__getitem__)

    def refit_transform(self, values: Mapping[str, np.ndarray]) -> Self:
        """Return the design with the fixed coefficients whitened at these values of the other sites."""
        shapes = self.fixed_layout.shapes + self.effect_layout.shapes
        zeros = {name: np.zeros(shape, jnp.result_type(float)) for name, shape in shapes}
        design = replace(self, likelihood_term=self.likelihood_term.bind_values({**values, **zeros}))
        if not self.fixed_layout.size:
            return design
        return replace(design, transform=whitening.fit_laplace(design.get_fixed_terms(), self.transform))

    def get_fixed_terms(self) -> list[AffineTerm]:
        """Return all terms with only the columns of the fixed coefficients."""
        terms = [self.likelihood_term, *self.prior_terms]
        return [replace(term, design=term.design[:, : self.fixed_layout.size]) for term in terms]

    def build_device_design(self) -> DeviceDesign:
        term = self.likelihood_term
        basis = whitening.compute_decorrelating_basis([term, *self.prior_terms], self.transform)
        if self.unaugmented_reason:  # The HMC preconditioner then decorrelates, for each value of the scales.
            basis[:, self.fixed_layout.size :] = 0
        segment_length = 1 if self.unaugmented_reason else None  # Only the Gibbs sweep needs segments.
        segments = [sort_into_segments(x[0].group_ids[term.row_indices], segment_length) for x in self.groupings]
        # The block's rows are in the order of the first grouping's segments, including their padding.
        row_order = segments[0].ravel() if segments else np.arange(len(term.design))
        is_row = row_order >= 0
        factor_rows = term.row_indices[row_order]

        def sort_rows(array: np.ndarray) -> np.ndarray:
            return (array[row_order].T * is_row).T

        dense, base_predictor = map(sort_rows, self._whiten_term(term, basis))
        indexed_terms = [indexed for grouping in self.groupings for indexed in grouping]
        matrix = MixedDesign(
            dense.T,
            None,
            base_predictor,
            [self._get_effect_indices(indexed)[indexed.group_ids[factor_rows]] for indexed in indexed_terms],
            [indexed.coefficients[factor_rows] * is_row for indexed in indexed_terms],
        )
        likelihood = jax.tree.map(sort_rows, term.likelihood)
        latent_fields = None
        if term.fields_program:
            weights = np.broadcast_to(evaluate_constant(term.factor.weight), term.factor.batch_shape).ravel()
            row_weights = convert_to_device_dtype(weights[factor_rows] * is_row)
            latent_fields = LatentFields(term.fields_program, factor_rows.astype(np.int32), row_weights)
            if isinstance(likelihood, GaussianLikelihood):
                likelihood = replace_fields(likelihood, {"inverse_scale": is_row})
        fixed_priors = []
        for prior in self.prior_terms:
            prior_design, prior_predictor = self._whiten_term(prior, basis)
            fixed_priors.append(FixedPrior(prior_design.T, prior_predictor, prior.likelihood))
        return DeviceDesign(
            convert_to_device_dtype(self.transform.center),
            convert_to_device_dtype(basis),
            convert_to_device_dtype(whitening.invert_basis(basis[:, : self.fixed_layout.size])),
            convert_to_device_dtype(tuple(fixed_priors)),
            matrix.convert_for_device(store_products=not self.groupings and self.solver == SolverKind.CHOLESKY),
            convert_to_device_dtype(likelihood),
            latent_fields,
            () if self.unaugmented_reason else self._build_groupings(matrix, row_order, segments),
            self.solver,
        )

    def _whiten_term(self, term: AffineTerm, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the term's design in the coordinates x, and its predictor at x = 0."""
        fixed_count = self.fixed_layout.size
        design = term.design[:, :fixed_count] @ basis
        design[:, fixed_count:] += term.design[:, fixed_count:]
        return design, term.design[:, :fixed_count] @ self.transform.center + term.offset

    def _build_groupings(
        self, matrix: MixedDesign, row_order: np.ndarray, segments: list[np.ndarray]
    ) -> tuple[Grouping, ...]:
        """`row_order` and `segments` index the rows of the likelihood term, and `matrix` has them in `row_order`."""
        inverse_order = np.zeros(len(self.likelihood_term.design), int)
        inverse_order[row_order[row_order >= 0]] = np.flatnonzero(row_order >= 0)
        if self.solver != SolverKind.CHOLESKY:  # The effects are then drawn given x, which only shifts the predictor.
            matrix = matrix._replace(dense=matrix.dense[:0])
        groupings = []
        term_indices = range(0)
        for terms, rows in zip(self.groupings, segments, strict=True):
            term_indices = range(term_indices.stop, term_indices.stop + len(terms))
            factor_indices = tuple(map(self._get_factor_index, terms))
            effect_indices = np.stack([self._get_effect_indices(term) for term in terms])
            matrix_rows = np.where(rows >= 0, inverse_order[rows], -1)
            groupings.append(build_grouping(term_indices, factor_indices, effect_indices, matrix_rows, matrix))
        return tuple(groupings)

    def _get_effect_indices(self, term: IndexedEffect) -> np.ndarray:
        """Return the index of each group's effect among all effects of the block."""
        indices = self.effect_layout.unflatten_vector(np.arange(self.effect_layout.size))
        return indices[term.site].ravel()[term.element_indices]

    def _get_factor_index(self, term: IndexedEffect) -> FactorIndex:
        site_index = self.effect_layout.names.index(term.site)
        block_size = self.block_sizes[site_index]
        block_indices, row_indices = np.divmod(term.element_indices, block_size)
        has_all_blocks = len(block_indices) * block_size == math.prod(self.effect_layout.shapes[site_index][1])
        return FactorIndex(site_index, int(row_indices[0]), None if has_all_blocks else block_indices.astype(np.int32))


class LikelihoodExpansion(NamedTuple):
    """Approximates each row's log-density by linear_term eta - curvature eta^2 / 2, for eta without the base."""

    curvature: np.ndarray
    linear_term: np.ndarray
    information: np.ndarray  # the diagonal of the resulting precision of the effects
    information_ratio: float  # the total precision given the auxiliary variables, over the total curvature


def expand_likelihood(
    design: DeviceDesign, likelihood: Likelihood, x: np.ndarray, effects: np.ndarray
) -> LikelihoodExpansion:
    """Expand `likelihood` to second order on the host, averaging over the draws on the last axis of `x`, `effects`."""
    matrix = design.matrix
    predictors = matrix.compute_predictors(x, effects).T
    mean_predictor = predictors.mean(0)
    weights = np.mean([likelihood.compute_mean_precision(eta) for eta in predictors], axis=0)
    if isinstance(likelihood, GaussianLikelihood):
        derivative = -weights * mean_predictor
        curvature = weights
    else:
        _, derivative, curvature = np.mean([compute_derivatives(likelihood, eta) for eta in predictors], axis=0)
    curvature = np.maximum(curvature, 0)
    effect_columns = matrix.dense[design.fixed_count :]
    information = np.zeros(len(effects))
    information[: len(effect_columns)] = effect_columns**2 @ curvature.astype(matrix.dense.dtype)
    for indices, coefficients in zip(matrix.sparse_indices, matrix.sparse_values, strict=True):
        information += np.bincount(indices, coefficients**2 * curvature, len(effects))
    linear_term = derivative + curvature * (mean_predictor - matrix.base_predictor)
    return LikelihoodExpansion(curvature, linear_term, information, float(weights.sum() / max(curvature.sum(), 1e-30)))
