"""Bernoulli and binomial factors with a logit or probit link, as weighted counts of successes and failures."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, xlogy

from jaxgibbs import distributions
from jaxgibbs.families import saddlepoint
from jaxgibbs.families.forms import AugmentedForm, FactorAnalysis, Form, UnsupportedForm
from jaxgibbs.families.large_counts import may_be_large
from jaxgibbs.families.logit import Logit, compute_logistic_log_likelihood
from jaxgibbs.families.probit import Probit
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import collect_inputs, evaluate_rows, find_row_weight_rejection, find_used_rows
from jaxgibbs.graph.links import Link, find_link
from jaxgibbs.graph.nodes import Node, depends_only_on_integers
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.random._normal import compute_log_cdf

_ONE_TRIAL = Node((), np.dtype(np.int32), value=np.array(1, np.int32))


class _BinomialData(NamedTuple):
    value: Node
    trials: Node
    mask: Node
    weight: Node


@register_analyzer(
    dist.BernoulliLogits, dist.BernoulliProbs, dist.BinomialLogits, dist.BinomialProbs, distributions.Probit
)
def analyze_binomial(factor: Factor) -> FactorAnalysis:
    link = _find_binomial_link(factor)
    data = _BinomialData(factor.value, factor.parameters.get("total_count", _ONE_TRIAL), factor.mask, factor.weight)
    has_large_counts = may_be_large(data.trials)

    def trace_log_density(compute_log_probability: Callable[[Array, Array, Array], Array], parameter: Node) -> Node:
        def compute_rows(parameter: Array, value: Array, trials: Array, mask: Array, weight: Array) -> Array:
            value = jnp.where(mask, value, 0)
            trials = jnp.where(mask, trials, 0)
            log_density = jnp.where(value <= trials, compute_log_probability(parameter, value, trials), -jnp.inf)
            return jnp.broadcast_to(jnp.where(mask & (weight > 0), weight * log_density, 0), factor.batch_shape)

        return trace_function(compute_rows, parameter, *data)

    if link is None:
        probs = factor.parameters["probs"]
        is_exact = depends_only_on_integers(probs) and not has_large_counts
        log_density = trace_log_density(_evaluate_without_clamping, probs) if is_exact else factor.log_density
        return FactorAnalysis(UnsupportedForm("its probability is not a logistic or normal CDF"), log_density)

    is_logit = link.name == "logit"
    evaluate = _evaluate_large_counts if has_large_counts else _evaluate_small_counts
    evaluate = _evaluate_one_trial if data.trials is _ONE_TRIAL else evaluate
    log_density = trace_log_density(partial(evaluate, is_logit=is_logit), link.predictor)
    return FactorAnalysis(_build_form(factor, link.predictor, data, is_logit=is_logit), log_density)


def _find_binomial_link(factor: Factor) -> Link | None:
    if factor.distribution_type is distributions.Probit:
        return Link("probit", factor.parameters["predictor"])
    if factor.distribution_type in (dist.BernoulliLogits, dist.BinomialLogits):
        return Link("logit", factor.parameters["logits"])
    return find_link(factor.parameters["probs"])


def _evaluate_one_trial(eta: Array, value: Array, trials: Array, *, is_logit: bool) -> Array:
    value = value.astype(float)
    if is_logit:
        return compute_logistic_log_likelihood(value, 1 - value, eta)
    return compute_log_cdf((2 * value - 1) * eta)


def _evaluate_small_counts(eta: Array, value: Array, trials: Array, *, is_logit: bool) -> Array:
    distribution_type = dist.BinomialLogits if is_logit else distributions.Probit
    return distribution_type(eta, trials, validate_args=False).log_prob(value)


def _evaluate_large_counts(eta: Array, value: Array, trials: Array, *, is_logit: bool) -> Array:
    compute_log_probability = jax.nn.log_sigmoid if is_logit else compute_log_cdf
    return saddlepoint.compute_binomial_log_density(
        value.astype(float), (trials - value).astype(float), compute_log_probability(eta), compute_log_probability(-eta)
    )


def _evaluate_without_clamping(probs: Array, value: Array, trials: Array) -> Array:
    """Return the exact log-density. NumPyro clamps `probs`, which makes an impossible outcome merely unlikely."""
    successes = value.astype(float)
    failures = (trials - value).astype(float)
    log_coefficient = gammaln(successes + failures + 1) - gammaln(successes + 1) - gammaln(failures + 1)
    return log_coefficient + xlogy(successes, probs) + xlogy(failures, 1.0 - probs)


def _build_form(factor: Factor, predictor: Node, data: _BinomialData, *, is_logit: bool) -> Form:
    if reason := find_row_weight_rejection(factor):
        return UnsupportedForm(reason)
    predictor = trace_function(lambda eta: jnp.broadcast_to(eta, factor.batch_shape), predictor)
    build_likelihood = Logit.from_counts if is_logit else Probit
    if not (latent_sites := collect_inputs(data)):
        value, trials, mask, weight = (evaluate_rows(factor, node).astype(float) for node in data)
        successes, failures = (np.where(mask, weight * count, 0) for count in (value, trials - value))
        return AugmentedForm(predictor, build_likelihood(successes, failures))

    is_bernoulli = data.trials is _ONE_TRIAL and not factor.is_weighted
    supports_latent_counts = is_logit or (is_bernoulli and not factor.mask.inputs)
    if not supports_latent_counts or not all(map(depends_only_on_integers, data)):
        return UnsupportedForm(f"its counts, mask or weight depend on {', '.join(sorted(latent_sites))}")

    def compute_counts(value: Array, trials: Array, mask: Array, weight: Array) -> dict[str, Array]:
        counts = {"successes": value.astype(float), "failures": jnp.maximum(trials - value.astype(float), 0)}
        return {
            name: jnp.broadcast_to(jnp.where(mask, weight * count, 0), factor.batch_shape)
            for name, count in counts.items()
        }

    # The placeholder counts select the Polya-Gamma sampler, and 0.5 selects the one for any shape.
    placeholder = find_used_rows(factor).ravel() * (1.0 if is_bernoulli else 0.5)
    return AugmentedForm(
        predictor, build_likelihood(placeholder, 0 * placeholder), trace_function(compute_counts, *data)
    )
