"""The rule for a Wishart precision matrix or an inverse Wishart covariance matrix of multivariate normals."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.nodes import Node, make_constant
from jaxgibbs.graph.power import find_monomial_degree, is_copy
from jaxgibbs.graph.program import build_program, evaluate_constant
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.wishart import WishartKernel
from jaxgibbs.model import Factor, Structure
from jaxgibbs.planner.rules.conjugate import build_validated_kernel

# For each prior, the parameter of a multivariate normal child that must be a multiple of the site.
_PARAMETERS_BY_PRIOR: dict[type, str] = {dist.Wishart: "precision_matrix", dist.InverseWishart: "covariance_matrix"}


def build_wishart_kernel(structure: Structure, site: str) -> WishartKernel:
    """Return an exact update of `site`, if every child is a multivariate normal whose matrix is a multiple of it."""
    prior = structure.factors[site]
    value = structure.latents[site].value
    if (
        prior.distribution_type not in _PARAMETERS_BY_PRIOR
        or prior.batch_shape != value.shape[:-2]
        or not prior.is_unmasked_and_unweighted
    ):
        raise UnsupportedBlockError(f"{site}: its prior is not an unmasked, unweighted Wishart or InverseWishart")
    parameter_name = _PARAMETERS_BY_PRIOR[prior.distribution_type]
    children = [factor for factor in structure.get_dependent_factors([site]) if factor is not prior]
    for child in children:
        if not _is_conjugate(structure, child, value, parameter_name):
            raise UnsupportedBlockError(f"{child.name}: it is not conjugate to the prior of {site}")
    terms = [_trace_statistics(child, value, parameter_name) for child in children]

    def sum_statistics(concentration: Array, scale_tril: Array, terms: list[list[Array]]) -> tuple[Array, Array]:
        scale_tril = jnp.broadcast_to(scale_tril, value.shape)
        identity = jnp.broadcast_to(jnp.eye(value.shape[-1]), value.shape)
        is_precision = prior.distribution_type is dist.Wishart
        scatter = cho_solve((scale_tril, True), identity) if is_precision else scale_tril @ scale_tril.mT
        concentration = jnp.broadcast_to(concentration, prior.batch_shape).astype(float)
        return sum((term[0] for term in terms), concentration), sum((term[1] for term in terms), scatter)

    statistics = trace_function(
        sum_statistics, prior.parameters["concentration"], prior.parameters["scale_tril"], terms
    )
    return build_validated_kernel(WishartKernel, structure, site, prior.distribution_type, build_program(statistics))


def _get_other_arguments(factor: Factor) -> tuple[Node, ...]:
    return factor.value, factor.parameters["loc"], factor.mask, factor.weight


def _is_conjugate(structure: Structure, factor: Factor, value: Node, parameter_name: str) -> bool:
    """Return whether each row's matrix is a multiple of one matrix of the site, which a discrete site may select."""
    site = value.name
    matrix = factor.parameters.get(parameter_name)
    if factor.distribution_type is not dist.MultivariateNormal or matrix is None:
        return False
    if find_monomial_degree(matrix, site) != 1 or matrix.shape[-1] != value.shape[-1]:
        return False
    if any(site in node.inputs for node in _get_other_arguments(factor)):
        return False
    selectors = [structure.latents[name] for name in sorted(matrix.inputs - {site})]
    if selectors and not (is_copy(matrix, site) and all(latent.bounds for latent in selectors)):
        return False
    selector_values = {
        latent.value: make_constant(latent.sample_initial_integers(np.random.default_rng(0), 1)[0], latent.value.dtype)
        for latent in selectors
    }
    return _is_scalar_multiple(substitute_nodes(matrix, selector_values), value)


def _is_scalar_multiple(matrix: Node, value: Node) -> bool:
    """Return whether each matrix of the batch `matrix` is a scalar times one matrix of the batch `value`."""
    pattern = compute_dependency_pattern(matrix, value.name)
    if pattern is None or pattern.shape[-1] > 1:
        return False
    entry_count = value.shape[-1] ** 2
    matrix_indices, entry_indices = np.divmod(pattern.reshape(-1, entry_count), entry_count)
    at_ones = substitute_nodes(matrix, {value: make_constant(np.ones(value.shape), value.dtype)})
    multipliers = evaluate_constant(at_ones).reshape(-1, entry_count)
    is_permuted = (entry_indices != np.arange(entry_count)).any()
    return not (np.ptp(matrix_indices, axis=1).any() or np.ptp(multipliers, axis=1).any() or is_permuted)


def _trace_statistics(factor: Factor, value: Node, parameter_name: str) -> list[Node]:
    """Return one factor's weighted row count and scatter matrix, for each matrix of the site.

    With the site set to ones, the factor's matrices give each row's multiplier. With each matrix of the site filled
    with its own index, they give that multiplier times the index of the matrix that the row depends on.
    """
    dimension = value.shape[-1]
    matrix_count = math.prod(value.shape[:-2])
    indices = np.broadcast_to(np.arange(matrix_count).reshape(*value.shape[:-2], 1, 1), value.shape)
    probes = [
        substitute_nodes(factor.parameters[parameter_name], {value: make_constant(x, value.dtype)})
        for x in (np.ones(value.shape), indices)
    ]

    def compute_statistics(x: Array, loc: Array, mask: Array, weight: Array, probes: list[Array]) -> list[Array]:
        multiplier, scaled_index = (jnp.broadcast_to(probe[..., 0, 0], factor.batch_shape).ravel() for probe in probes)
        weight = jnp.broadcast_to(jnp.where(mask, weight, 0.0), factor.batch_shape).ravel()
        residual = jnp.broadcast_to(x - loc, (*factor.batch_shape, dimension)).reshape(-1, dimension)
        residual = jnp.where(weight[:, None] > 0, residual, 0)
        weighted = residual * (weight * multiplier ** (1 if parameter_name == "precision_matrix" else -1))[:, None]
        if matrix_count == 1:
            row_count = weight.sum()
            scatter = weighted.T @ residual
        else:
            segment_ids = jnp.round(scaled_index / multiplier).astype(int)
            row_count = jax.ops.segment_sum(weight, segment_ids, matrix_count)
            scatter = jax.ops.segment_sum(weighted[:, :, None] * residual[:, None], segment_ids, matrix_count)
        return [row_count.reshape(value.shape[:-2]), scatter.reshape(value.shape)]

    return trace_function(compute_statistics, *_get_other_arguments(factor), probes)
