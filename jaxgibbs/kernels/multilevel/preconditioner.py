"""A preconditioner for the ridges of a hierarchy.

An intercept can rise while the effects of every group fall, and so can a group's effect while those of the groups
nested in it fall. The Gibbs sweep integrates the effects out. HMC without that sweep must follow the ridges itself. It
takes them from a Gaussian approximation of the likelihood, in which nested effects are eliminated innermost first.
"""

from functools import partial, reduce
from itertools import combinations
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, cg

from jaxgibbs.families.forms import Likelihood
from jaxgibbs.kernels.multilevel.design import LikelihoodExpansion, expand_likelihood
from jaxgibbs.kernels.multilevel.prior import EffectCovariance
from jaxgibbs.kernels.multilevel.target import HierarchyDensity
from jaxgibbs.kernels.multilevel.wide_directions import WideDirections, find_wide_directions
from jaxgibbs.linalg import small
from jaxgibbs.linalg.dense import compute_whitening_matrix, triangularize_factor
from jaxgibbs.pytree import pytree, static

_MAX_NEWTON_STEPS = 30
_MAX_PREDICTOR_CHANGE = 2.0  # in one Newton step
_JITTER = 1e-5  # It keeps the Cholesky factor of an empty group differentiable.
_RANK_TOLERANCE = 1e-10
_NESTING_TOLERANCE = 1e-3


class SiteLikelihood(NamedTuple):
    """With the sites nested in it integrated out, a block e has the log-likelihood -|root^T e + residual|^2 / 2."""

    root: small.Matrix
    residual: small.Vector


class Nesting(NamedTuple):
    """Each effect of the outer site acts as one of the inner site's does, on several of the inner groups."""

    inner: int
    outer: int
    matching_columns: tuple[int, ...]  # for each column of an outer block, the column of an inner one


@pytree
class NestedPreconditioner:
    """The fixed coefficients are fixed_root @ t.

    Attributes:
        information_roots: For each site in which no other is nested, an array [column, column, block].
        residuals: For the same sites, an array [column, (t, 1), block].
        nestings: The nested pairs of sites, innermost first.
        outer_groups: For each nesting, the outer group of every inner group.
        wide_directions: The correction of the indexed sites with no nesting or correlation, if they need one.
    """

    fixed_root: np.ndarray
    inverse_fixed_root: np.ndarray
    information_roots: dict[int, np.ndarray]
    residuals: dict[int, np.ndarray]
    nestings: tuple[Nesting, ...] = static()
    outer_groups: tuple[np.ndarray, ...]
    wide_directions: WideDirections | None

    def compute_site_likelihoods(self, fixed: Array, covariance: EffectCovariance) -> dict[int, SiteLikelihood]:
        """Return each site's approximate likelihood, given the fixed coefficients t."""
        likelihoods = {
            index: SiteLikelihood(list(root), [fixed @ x[:-1] + x[-1] for x in self.residuals[index]])
            for index, root in self.information_roots.items()
        }
        for (inner, outer, columns), outer_groups in zip(self.nestings, self.outer_groups, strict=True):
            root, residual = likelihoods[inner]
            sum_products = partial(_sum_products_by_group, outer_groups, covariance.factors[outer].shape[-1])
            scaled = small.multiply_matrices(small.transpose_matrix(root), list(covariance.factors[inner]))
            lower = small.cholesky_update_identity(scaled)
            rows = [small.solve_lower(lower, root[column]) for column in columns]
            residual = small.solve_lower(lower, residual)
            information = [[sum_products(first, second) for first in rows] for second in rows]
            jitter = [_JITTER * (_JITTER + row[i]) for i, row in enumerate(information)]
            root = small.compute_cholesky(small.add_diagonal(information, jitter))
            likelihoods[outer] = SiteLikelihood(
                root, small.solve_lower(root, [sum_products(x, residual) for x in rows])
            )
        return likelihoods

    def list_outer_first(self) -> list[tuple[int, Nesting | None, np.ndarray | None]]:
        """Return each site's index, its nesting in another site if it has one, and its outer groups there."""
        nested = [(x.inner, x, groups) for x, groups in zip(self.nestings, self.outer_groups, strict=True)]
        outermost = {*self.residuals, *(x.outer for x in self.nestings)} - {x.inner for x in self.nestings}
        return [*((index, None, None) for index in sorted(outermost)), *reversed(nested)]


def _sum_products_by_group(groups: np.ndarray, group_count: int, first: small.Vector, second: small.Vector) -> Array:
    return jax.ops.segment_sum(small.compute_dot(first, second), groups, group_count)


def build_preconditioner(
    target: HierarchyDensity,
    expansion: LikelihoodExpansion,
    sds: np.ndarray,
    block_sizes: list[int],
    previous: NestedPreconditioner | None,
) -> NestedPreconditioner:
    """Return the preconditioner for this quadratic expansion of each row and these prior sds of the effects.

    It has the structure of `previous`, if that is given, so that the sweep is not compiled again.
    """
    design = _build_effect_design(target)
    fixed_root, coefficients = _eliminate_effects(target, expansion, design, 1 / sds**2)
    flat_indices = target.effects.unflatten_vector(np.arange(len(sds))).values()
    site_indices = [x.reshape(-1, block_size) for x, block_size in zip(flat_indices, block_sizes, strict=True)]
    site_designs = [[design[:, column] for column in indices.T] for indices in site_indices]
    nestings = _find_nestings(site_designs)
    totals = [coefficients[indices] for indices in site_indices]
    for (inner, outer, matching_columns), outer_groups in reversed(nestings.items()):
        totals[inner][:, matching_columns] += totals[outer][outer_groups]

    roots = {}
    residuals = {}
    for index in set(range(len(site_indices))) - {nesting.outer for nesting in nestings}:
        indices = site_indices[index]
        columns = site_designs[index]
        information = np.array([[expansion.curvature @ (a * b) for a in columns] for b in columns]).T
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        scales = np.sqrt(np.where(eigenvalues > _RANK_TOLERANCE * eigenvalues[:, -1:], eigenvalues, 0))[..., None]
        gradients = eigenvectors.mT @ (information @ totals[index] + coefficients[indices] / sds[indices, None] ** 2)
        roots[index] = np.moveaxis(eigenvectors * scales.mT, 0, -1)
        residuals[index] = np.moveaxis(gradients / np.where(scales > 0, scales, np.inf), 0, -1)
    fixed_root, roots, residuals = jax.tree.map(
        lambda x: np.ascontiguousarray(x, jnp.result_type(float)), (fixed_root, roots, residuals)
    )
    directions = None
    if previous is None or previous.wide_directions:
        inner_sites = {nesting.inner for nesting in nestings}
        dense_count = target.arrays.basis.shape[1] - target.arrays.fixed_count
        sites = {i: site_indices[i].ravel() for i in sorted(roots) if block_sizes[i] == 1 and i not in inner_sites}
        sites = {i: indices for i, indices in sites.items() if indices[0] >= dense_count}
        directions = find_wide_directions(design, expansion.curvature, sds, sites)
        directions = directions if directions and (previous or directions.is_needed) else None
    return NestedPreconditioner(
        fixed_root, np.linalg.inv(fixed_root), roots, residuals, tuple(nestings), tuple(nestings.values()), directions
    )


def _eliminate_effects(
    target: HierarchyDensity, expansion: LikelihoodExpansion, design: sparse.csc_array, prior_precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the root of the fixed coefficients' marginal covariance, and B with -B @ (t, 1) as the effects' mean."""
    fixed_count = target.arrays.fixed_count
    fixed_design = target.arrays.matrix.dense[:fixed_count].T.astype(float)
    right_sides = np.c_[expansion.curvature[:, None] * fixed_design, -expansion.linear_term]
    solution = _solve_effects(design, expansion, prior_precision, right_sides)
    coefficients = solution[:, :-1]

    residual_design = fixed_design - design @ coefficients
    precision = residual_design.T * expansion.curvature @ residual_design
    precision += coefficients.T * prior_precision @ coefficients
    for prior in target.arrays.fixed_priors:
        weights = prior.likelihood.compute_mean_precision(prior.base_predictor)
        precision += prior.design[:fixed_count] * weights @ prior.design[:fixed_count].T
    root = triangularize_factor(compute_whitening_matrix(precision)) if fixed_count else precision
    return root, np.c_[coefficients @ root, solution[:, -1]]


def find_conditional_mode(target: HierarchyDensity, likelihood: Likelihood, sds: np.ndarray) -> np.ndarray:
    """Return the approximate mode of the effects, with the fixed coefficients at their center, by Newton's method."""
    arrays = target.arrays
    design = _build_effect_design(target)
    effects = np.zeros(len(sds))
    for _ in range(_MAX_NEWTON_STEPS):
        dense = np.concatenate([np.zeros(arrays.fixed_count), effects])[: arrays.basis.shape[1]]
        draws = (x[:, None].astype(arrays.basis.dtype) for x in (dense, effects))
        expansion = expand_likelihood(arrays, likelihood, *draws)
        solution = _solve_effects(design, expansion, 1 / sds**2, expansion.linear_term[:, None])[:, 0]
        step = np.nan_to_num(solution - effects)
        predictor_change = design @ step
        effects += step / max(1, np.abs(predictor_change).max() / _MAX_PREDICTOR_CHANGE)
        if np.max(expansion.curvature * predictor_change**2) < 1:
            break
    return effects


def _solve_effects(
    design: sparse.csc_array, expansion: LikelihoodExpansion, prior_precision: np.ndarray, right_sides: np.ndarray
) -> np.ndarray:
    """Return the inverse of the effects' conditional precision, times design^T @ right_sides."""
    precision = aslinearoperator(design.T * expansion.curvature) @ aslinearoperator(design)
    precision += aslinearoperator(sparse.diags_array(prior_precision))
    jacobi = sparse.diags_array(1 / (expansion.information + prior_precision))
    return np.stack([cg(precision, x, rtol=1e-5, maxiter=300, M=jacobi)[0] for x in right_sides.T @ design], 1)


def _build_effect_design(target: HierarchyDensity) -> sparse.csc_array:
    """Return the coefficient of every effect, dense or indexed, in each row's predictor."""
    matrix = target.arrays.matrix
    dense = sparse.coo_array(matrix.dense[target.arrays.fixed_count :].T)
    row_indices = np.arange(len(matrix.base_predictor))
    values = np.concatenate([dense.data, *matrix.sparse_values], dtype=float)
    rows = np.concatenate([dense.row, *(row_indices for _ in matrix.sparse_indices)])
    columns = np.concatenate([dense.col, *matrix.sparse_indices])
    return sparse.csc_array((values, (rows, columns)), shape=(len(row_indices), target.effects.size))


def _find_nestings(site_designs: list[list[sparse.csc_array]]) -> dict[Nesting, np.ndarray]:
    """Return the nestings and their outer groups. A site is inner in at most one of them, and outer in at most one.

    Args:
        site_designs: For each site and each column of its blocks, the design of shape [row, group].
    """
    order = sorted(range(len(site_designs)), key=lambda i: (-site_designs[i][0].shape[1], -len(site_designs[i])))
    nestings: dict[Nesting, np.ndarray] = {}
    for inner, outer in combinations(order, 2):
        if any(inner == nesting.inner or outer == nesting.outer for nesting in nestings):
            continue
        overlaps = reduce(add, map(abs, site_designs[inner])).T @ reduce(add, map(abs, site_designs[outer]))
        outer_groups = overlaps.argmax(axis=1).astype(np.int32)
        membership = sparse.eye_array(overlaps.shape[1], format="csr")[outer_groups]
        pooled_designs = [design @ membership for design in site_designs[inner]]
        errors = np.array([[abs(x - design).sum() for x in pooled_designs] for design in site_designs[outer]])
        tolerances = [_NESTING_TOLERANCE * abs(design).sum() for design in site_designs[outer]]
        matching_columns = tuple(errors.argmin(1).tolist())
        if np.all(errors.min(1) <= tolerances) and len(set(matching_columns)) == len(matching_columns):
            nestings[Nesting(inner, outer, matching_columns)] = outer_groups
    return nestings
