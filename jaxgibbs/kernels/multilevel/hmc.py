"""HMC on a whole hierarchy, with the auxiliary variables integrated out.

Each effect is standardized by its approximate conditional standard deviation, (1 / sd^2 + information)^(-1/2). That is
the non-centered parameterization where the prior is narrower than the likelihood, and the centered one where it is
wider, so neither funnel forms.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.hmc import select_tree
from jaxgibbs.kernels.leapfrog import LeapfrogParameters, step_leapfrog_hmc
from jaxgibbs.kernels.multilevel.preconditioner import NestedPreconditioner
from jaxgibbs.kernels.multilevel.prior import EffectCovariance, compute_standard_log_density
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.linalg import small


class StandardizedPosition(NamedTuple):
    """The coordinates in which HMC runs."""

    fixed: Array
    effects: list[small.Vector]  # for each site
    scales: Values


class HierarchyHMCResult(NamedTuple):
    position: Position
    gradient: StandardizedPosition
    acceptance_probability: Array


# From a site's index and its approximate conditional (lower, shift), to its effects. With z as the effects in units of
# their prior, lower^T z + shift is about standard normal given the sites in which this one is nested.
type _SiteVisitor = Callable[[int, small.Matrix, small.Vector], Array]


def step_hierarchy_hmc(
    key: Array,
    parameters: LeapfrogParameters[StandardizedPosition],
    target: HierarchyDensity,
    preconditioner: NestedPreconditioner | None,
    others: Values,
    position: Position,
    iteration: Array,
) -> HierarchyHMCResult:
    """Run one trajectory from `position`, given the values `others` of the sites outside the hierarchy."""
    origin = target.compute_predictor(position.fixed, position.effects)

    def compute_terms(standardized: StandardizedPosition) -> list[Array]:
        (fixed, effects, _), values, terms = _unstandardize_position(target, preconditioner, others, standardized)
        likelihood = target.compute_log_likelihood(target.compute_predictor(fixed, effects), values, origin)
        return [likelihood, *target.compute_fixed_log_prior(fixed, effects), *terms]

    @jax.grad
    def compute_gradient(standardized: StandardizedPosition) -> Array:
        (fixed, effects, _), values, terms = _unstandardize_position(target, preconditioner, others, standardized)
        terms += [target.linearize_log_likelihood(fixed, effects, values)]
        return sum(map(jnp.sum, terms + target.compute_fixed_log_prior(fixed, effects)), jnp.zeros(()))

    start = _standardize_position(target, preconditioner, others, position)
    result = step_leapfrog_hmc(key, compute_terms, compute_gradient, start, parameters, iteration)
    state, acceptance_probability, is_accepted = result
    proposal, _, _ = _unstandardize_position(target, preconditioner, others, state.position)
    return HierarchyHMCResult(select_tree(is_accepted, proposal, position), state.gradient, acceptance_probability)


def _standardize_position(
    target: HierarchyDensity, preconditioner: NestedPreconditioner | None, others: Values, position: Position
) -> StandardizedPosition:
    covariance = target.prior.evaluate_scales(position.scales, others)[1]
    fixed = position.fixed if preconditioner is None else preconditioner.inverse_fixed_root @ position.fixed
    sites = list(covariance.iterate_sites(position.effects))
    standardized: dict[int, small.Vector] = {}

    def standardize_site(index: int, lower: small.Matrix, shift: small.Vector) -> Array:
        factor, effects = sites[index]
        noise = small.solve(list(factor), small.split_blocks(effects, len(factor)))[0]
        scaled = small.matvec(small.transpose_matrix(lower), noise)
        standardized[index] = [x + offset for x, offset in zip(scaled, shift, strict=True)]
        return effects

    _visit_sites(target, preconditioner, fixed, covariance, standardize_site)
    effects = _rescale_wide_directions(preconditioner, [standardized[index] for index in range(len(sites))], -1)
    return StandardizedPosition(fixed, effects, position.scales)


def _rescale_wide_directions(
    preconditioner: NestedPreconditioner | None, effects: list[small.Vector], exponent: int
) -> list[small.Vector]:
    directions = preconditioner.wide_directions if preconditioner else None
    return directions.rescale_effects(effects, exponent) if directions else effects


def _unstandardize_position(
    target: HierarchyDensity, preconditioner: NestedPreconditioner | None, others: Values, point: StandardizedPosition
) -> tuple[Position, Values, list[Array]]:
    """Return the position, the values of the scales, and the log-priors of scales and effects with their Jacobians."""
    values, covariance, terms = target.prior.evaluate_scales(point.scales, others)
    standardized = _rescale_wide_directions(preconditioner, point.effects, 1)

    def unstandardize_site(index: int, lower: small.Matrix, shift: small.Vector) -> Array:
        centered = [x - offset for x, offset in zip(standardized[index], shift, strict=True)]
        noise = small.solve_lower_transposed(lower, centered)
        distribution = target.prior.noise_distributions[index]
        terms.extend(compute_standard_log_density(distribution, x) - jnp.log(lower[i][i]) for i, x in enumerate(noise))
        return small.join_blocks(small.matvec(list(covariance.factors[index]), noise))

    fixed = point.fixed if preconditioner is None else preconditioner.fixed_root @ point.fixed
    effects = _visit_sites(target, preconditioner, point.fixed, covariance, unstandardize_site)
    return Position(fixed, effects, point.scales), values, terms


def _visit_sites(
    target: HierarchyDensity,
    preconditioner: NestedPreconditioner | None,
    fixed: Array,
    covariance: EffectCovariance,
    visit_site: _SiteVisitor,
) -> Array:
    """Call `visit_site` on each site, outer ones first, and return all the effects that it gives."""
    effects = {}
    if preconditioner is None:
        for index, (factor, root_information) in enumerate(covariance.iterate_sites(jnp.sqrt(target.information))):
            weights = small.split_blocks(root_information, len(factor))
            columns = small.transpose_matrix(list(factor))
            scaled: small.Matrix = [
                [x * weight for x, weight in zip(column, weights, strict=True)] for column in columns
            ]
            effects[index] = visit_site(index, small.cholesky_update_identity(scaled), [0.0] * len(factor))
        return jnp.concatenate(list(effects.values()))

    likelihoods = preconditioner.compute_site_likelihoods(fixed, covariance)
    totals: dict[int, small.Vector] = {}  # of each site's effects and those in which they are nested
    for index, nesting, outer_groups in preconditioner.list_outer_first():
        root, residual = likelihoods[index]
        outer = dict(zip(nesting.matching_columns, totals[nesting.outer], strict=True)) if nesting else {}
        offsets = [outer[column][outer_groups] if column in outer else 0.0 for column in range(len(root))]
        residual = [x + y for x, y in zip(residual, small.matvec(small.transpose_matrix(root), offsets), strict=True)]
        scaled = small.multiply_matrices(small.transpose_matrix(list(covariance.factors[index])), root)
        lower = small.cholesky_update_identity(scaled)
        effects[index] = visit_site(index, lower, small.solve_lower(lower, small.matvec(scaled, residual)))
        totals[index] = [x + y for x, y in zip(small.split_blocks(effects[index], len(root)), offsets, strict=True)]
    return jnp.concatenate([effects[index] for index in sorted(effects)])
