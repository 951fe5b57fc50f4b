"""The multivariate probit, whose outcomes are the signs of normal utilities (Chib and Greenberg 1998)."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.distributions import MultivariateProbit
from jaxgibbs.families.compound import Expansion, build_auxiliary_prior
from jaxgibbs.families.forms import FactorAnalysis
from jaxgibbs.families.normal import analyze_multivariate_normal
from jaxgibbs.families.registry import register_analyzer, register_expander
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.linalg.primitives import solve_lower
from jaxgibbs.model import Factor, Latent


class Utility(dist.MultivariateNormal):
    """The distribution of the utilities. It is well conditioned, so its density can use their scatter matrix."""


@register_expander(MultivariateProbit)
def expand_multivariate_probit(factor: Factor) -> Expansion:
    """Add the utilities. No factor constrains their signs, because their truncated normal kernel preserves them."""
    shape = (*factor.batch_shape, factor.parameters["loc"].shape[-1])
    utilities = Latent.make_auxiliary(f"{factor.name} (utilities)", shape)
    prior = build_auxiliary_prior(utilities, Utility, factor.parameters, factor.mask)
    return Expansion(utilities, [replace(prior, name=factor.name, is_observed=True)])


@register_analyzer(Utility)
def analyze_utilities(factor: Factor) -> FactorAnalysis:
    """Analyze a multivariate normal. If all rows share a covariance, `terms` uses the scatter matrix."""
    analysis = analyze_multivariate_normal(factor)
    scale_tril = factor.parameters["scale_tril"]
    dimension = scale_tril.shape[-1]
    if np.prod(scale_tril.shape) > dimension**2:
        return analysis

    def sum_rows(value: Array, loc: Array, scale_tril: Array, mask: Array) -> Array:
        mask = jnp.broadcast_to(mask, factor.batch_shape)
        scale_tril = scale_tril.reshape(dimension, dimension)
        residuals = jnp.where(mask[..., None], value - loc, 0).reshape(-1, dimension)
        inverse = solve_lower(scale_tril, jnp.eye(dimension))
        quadratic = (inverse.T @ inverse * (residuals.T @ residuals)).sum(0)
        return -quadratic / 2 - mask.sum() * jnp.log(jnp.diag(scale_tril))

    return analysis.add_term(trace_function(sum_rows, factor.value, factor.parameters["loc"], scale_tril, factor.mask))
