"""Zero-inflated counts. Given an indicator for each row, they are a Bernoulli factor and a masked count factor."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.analysis import analyze_factor
from jaxgibbs.families.compound import Expansion, build_auxiliary_prior, mask_inner_factor
from jaxgibbs.families.forms import FactorAnalysis, UnsupportedForm
from jaxgibbs.families.logit import compute_logistic_log_likelihood
from jaxgibbs.families.registry import register_analyzer, register_expander
from jaxgibbs.families.rows import apply_row_weights
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor, Latent
from jaxgibbs.model.compound import ZERO_INFLATED_TYPES
from jaxgibbs.random._categorical import reduce_logsumexp


def _compute_log_density(parameters: dict[str, Array], value: Array, count_log_density: Array) -> Array:
    if "gate_logits" in parameters:
        log_gate = compute_logistic_log_likelihood(1.0, 0.0, parameters["gate_logits"])
        log_complement = compute_logistic_log_likelihood(0.0, 1.0, parameters["gate_logits"])
    else:
        log_gate = jnp.log(parameters["gate"])
        log_complement = jnp.log1p(-parameters["gate"])
    zero_log_density = reduce_logsumexp(jnp.stack(jnp.broadcast_arrays(log_gate, log_complement + count_log_density)))
    return jnp.where(value == 0, zero_log_density, log_complement + count_log_density)


@register_analyzer(*ZERO_INFLATED_TYPES)
def analyze_zero_inflated(factor: Factor) -> FactorAnalysis:
    """Return the log-density with the indicators summed out."""
    (count_factor,) = factor.inner_factors
    count_analysis = analyze_factor(count_factor)
    form = UnsupportedForm("its inflated zeros are summed out")
    unweighted = trace_function(_compute_log_density, factor.parameters, factor.value, count_analysis.log_density)
    log_density = apply_row_weights(factor, unweighted)
    is_gamma_poisson = issubclass(count_factor.distribution_type, dist.GammaPoisson)
    if not (count_analysis.terms and factor.is_unmasked_and_unweighted and is_gamma_poisson):
        return FactorAnalysis(form, log_density)
    # The log-normalizer is 0 at a count of 0, so it can stay outside the mixture.
    log_kernel, *log_normalizers = count_analysis.terms
    log_kernel = trace_function(_compute_log_density, factor.parameters, factor.value, log_kernel)
    return FactorAnalysis(form, log_density, (log_kernel, *log_normalizers))


@register_expander(*ZERO_INFLATED_TYPES)
def expand_zero_inflated(factor: Factor) -> Expansion:
    """Add an indicator of a structural zero. Its upper bound is 0 in the rows with a positive count."""
    upper_bound = trace_function(
        lambda value, mask: jnp.broadcast_to((value == 0) & mask, factor.batch_shape).astype(int),
        factor.value,
        factor.mask,
    )
    indicator = Latent.make_auxiliary(f"{factor.name} (inflated)", factor.batch_shape, upper_bound)
    gate = {"logits" if key == "gate_logits" else "probs": x for key, x in factor.parameters.items() if "gate" in key}
    is_count = trace_function(lambda is_structural, mask: (is_structural == 0) & mask, indicator.value, factor.mask)
    prior = build_auxiliary_prior(indicator, dist.Bernoulli, gate, factor.mask)
    return Expansion(indicator, [prior, mask_inner_factor(factor.inner_factors[0], factor.name, is_count)])
