"""Normal factors. The predictor is value - loc, so priors, likelihoods and autoregressions are a single case."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxgibbs.families.forms import FactorAnalysis, GaussianForm, GaussianLikelihood, UnsupportedForm
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import find_row_weight_rejection, find_used_rows
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor


@register_analyzer(dist.Normal)
def analyze_normal(factor: Factor) -> FactorAnalysis:
    def compute_rows(value: Array, loc: Array, scale: Array, weight: Array) -> tuple[Array, Array]:
        residual = jnp.broadcast_to(value - loc, factor.batch_shape)
        return residual, jnp.broadcast_to(jnp.sqrt(weight) / scale, factor.batch_shape)

    predictor, inverse_scale = trace_function(
        compute_rows, factor.value, factor.parameters["loc"], factor.parameters["scale"], factor.weight
    )
    return FactorAnalysis(_build_form(factor, predictor, inverse_scale), factor.log_density)


@register_analyzer(dist.MultivariateNormal)
def analyze_multivariate_normal(factor: Factor) -> FactorAnalysis:
    def compute_rows(value: Array, loc: Array, scale_tril: Array, weight: Array) -> tuple[Array, Array]:
        shape = factor.batch_shape + scale_tril.shape[-1:]
        whiten = jnp.vectorize(lambda matrix, x: solve_triangular(matrix, x, lower=True), signature="(n,n),(n)->(n)")
        is_shared = scale_tril.size == shape[-1] ** 2
        whitened = whiten(scale_tril.reshape(scale_tril.shape[-2:]) if is_shared else scale_tril, value - loc)
        return jnp.broadcast_to(whitened, shape), jnp.broadcast_to(jnp.sqrt(weight)[..., None], shape)

    loc = factor.parameters["loc"]
    scale_tril = factor.parameters["scale_tril"]
    form = _build_form(factor, *trace_function(compute_rows, factor.value, loc, scale_tril, factor.weight))
    if isinstance(form, GaussianForm) and scale_tril.inputs:
        residual = trace_function(jnp.subtract, factor.value, loc)
        form = replace(form, covariance_inputs=scale_tril.inputs, unwhitened_residual=residual)
    return FactorAnalysis(form, factor.log_density)


def _build_form(factor: Factor, predictor: Node, inverse_scale: Node) -> GaussianForm | UnsupportedForm:
    if reason := find_row_weight_rejection(factor):
        return UnsupportedForm(reason)
    event_axes = (1,) * (len(predictor.shape) - len(factor.batch_shape))
    if factor.mask.inputs:
        inverse_scale = trace_function(
            lambda x, mask: x * mask.reshape(mask.shape + event_axes), inverse_scale, factor.mask
        )
    is_used = np.broadcast_to(find_used_rows(factor).reshape(factor.batch_shape + event_axes), predictor.shape)
    return GaussianForm(predictor, inverse_scale, GaussianLikelihood(is_used.ravel().astype(float)))
