"""Finite mixtures whose component assignments the model has summed out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.analysis import analyze_factor
from jaxgibbs.families.compound import Expansion, build_auxiliary_prior, mask_inner_factor
from jaxgibbs.families.forms import FactorAnalysis, UnsupportedForm
from jaxgibbs.families.registry import register_analyzer, register_expander
from jaxgibbs.families.rows import apply_row_weights
from jaxgibbs.graph.nodes import make_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor, Latent
from jaxgibbs.model.compound import MIXTURE_TYPES
from jaxgibbs.random._categorical import reduce_logsumexp


@register_analyzer(dist.MixtureSameFamily)
def analyze_mixture(factor: Factor) -> FactorAnalysis:
    """Return the log-density with the assignments summed out."""
    mixing, components = factor.inner_factors

    def sum_components(parameters: dict[str, Array], log_densities: Array) -> Array:
        has_logits = mixing.distribution_type is dist.CategoricalLogits
        log_weights = jax.nn.log_softmax(parameters["logits"] if has_logits else jnp.log(parameters["probs"]))
        log_densities = log_densities.sum(tuple(range(len(factor.batch_shape) + 1, log_densities.ndim)))
        terms = [log_densities[..., index] + log_weights[..., index] for index in range(log_weights.shape[-1])]
        return reduce_logsumexp(jnp.stack(terms))

    log_density = trace_function(sum_components, mixing.parameters, analyze_factor(components).log_density)
    return FactorAnalysis(UnsupportedForm("its labels are summed out"), apply_row_weights(factor, log_density))


@register_expander(*MIXTURE_TYPES)
def expand_mixture(factor: Factor) -> Expansion:
    """Add an assignment for each row.

    Each component becomes a factor on all the rows, masked by the assignments, so that its design stays constant.
    """
    mixing, *components = factor.inner_factors
    parameter_name = "logits" if mixing.distribution_type is dist.CategoricalLogits else "probs"
    mixing_weights = mixing.parameters[parameter_name]
    component_count = mixing_weights.shape[-1]
    upper_bound = make_constant(component_count - 1, jnp.result_type(int))
    assignment = Latent.make_auxiliary(f"{factor.name} (label)", factor.batch_shape, upper_bound)
    factors = [build_auxiliary_prior(assignment, dist.Categorical, {parameter_name: mixing_weights}, factor.mask)]
    is_stacked = factor.distribution_type is dist.MixtureSameFamily  # One factor then holds every component.

    def compute_mask(index: int, rank: int, assignments: Array, mask: Array) -> Array:
        if is_stacked:
            assignments = assignments[..., None]
            mask = mask[..., None]
        is_assigned = (assignments == (np.arange(component_count) if is_stacked else index)) & mask
        return is_assigned.reshape(is_assigned.shape + (1,) * (rank - len(factor.batch_shape) - is_stacked))

    for index, component in enumerate(components):
        name = factor.name if is_stacked else f"{factor.name} (component {index})"
        mask = trace_function(partial(compute_mask, index, len(component.batch_shape)), assignment.value, factor.mask)
        factors.append(mask_inner_factor(component, name, mask))
    return Expansion(assignment, factors)
