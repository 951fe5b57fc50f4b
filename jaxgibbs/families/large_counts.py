"""Replacements for NumPyro's log-densities where a count or a concentration may be too large for float32."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families import saddlepoint
from jaxgibbs.families.forms import FactorAnalysis
from jaxgibbs.families.rows import apply_row_weights
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor


def may_be_large(*nodes: Node) -> bool:
    """Return whether any node is latent, or has a value above `LARGE_COUNT`."""
    return any(node.inputs or np.any(evaluate_constant(node) > saddlepoint.LARGE_COUNT) for node in nodes)


def _compute_log(x: Array) -> Array:
    """Return log(x), with a gradient at x = 0 that is 0 and not NaN."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def _compute_log_complement(x: Array) -> Array:
    return jnp.where(x == 1, -jnp.inf, jnp.log1p(-jnp.where(x == 1, 0, x)))


def _evaluate_poisson(value: Array, rate: Array) -> Array:
    return saddlepoint.compute_poisson_log_density(value, rate, _compute_log(rate))


def _evaluate_binomial(value: Array, failures: Array, probs: Array, **_: Array) -> Array:
    probs = jnp.clip(probs, 0, 1)
    log_probabilities = _compute_log(probs), _compute_log_complement(probs)
    return jnp.where(
        failures >= 0, saddlepoint.compute_binomial_log_density(value, failures, *log_probabilities), -jnp.inf
    )


def _evaluate_multinomial(value: Array, probs: Array | None = None, **parameters: Array) -> Array:
    log_probabilities = jax.nn.log_softmax(parameters["logits"]) if probs is None else _compute_log(probs)
    return saddlepoint.compute_multinomial_log_density(value, log_probabilities)


def _evaluate_gamma_poisson(value: Array, concentration: Array, rate: Array, **_: Array) -> Array:
    log_probabilities = -jnp.log1p(rate), -jnp.log1p(1 / rate)
    return saddlepoint.compute_negative_binomial_log_density(value, concentration, *log_probabilities)


def _evaluate_negative_binomial(value: Array, total_count: Array, probs: Array) -> Array:
    return saddlepoint.compute_negative_binomial_log_density(
        value, total_count, _compute_log(probs), _compute_log_complement(probs)
    )


def _evaluate_dirichlet_multinomial(value: Array, concentration: Array, **_: Array) -> Array:
    """Evaluate it as negative binomial counts that share an arbitrary probability, conditioned on their sum."""
    total = value.sum(-1, keepdims=True)
    total_concentration = concentration.sum(-1, keepdims=True)
    odds = jnp.maximum(total, 1) / total_concentration
    log_probabilities = -jnp.log1p(1 / odds), -jnp.log1p(odds)
    log_joint = saddlepoint.compute_negative_binomial_log_density(value, concentration, *log_probabilities).sum(-1)
    log_marginal = saddlepoint.compute_negative_binomial_log_density(total, total_concentration, *log_probabilities)
    return log_joint - log_marginal[..., 0]


def _stack_classes(first: Array, second: Array) -> Array:
    return jnp.stack(jnp.broadcast_arrays(first, second), -1)


def _evaluate_beta_binomial(
    value: Array, failures: Array, concentration1: Array, concentration0: Array, **_: Array
) -> Array:
    log_density = _evaluate_dirichlet_multinomial(
        _stack_classes(value, failures), _stack_classes(concentration1, concentration0)
    )
    return jnp.where(failures >= 0, log_density, -jnp.inf)


def _evaluate_gamma(value: Array, concentration: Array, rate: Array) -> Array:
    log_value = jnp.log(value)
    poisson = saddlepoint.compute_poisson_log_density(concentration, rate * value, jnp.log(rate) + log_value)
    return poisson + jnp.log(concentration) - log_value


def _evaluate_inverse_gamma(value: Array, concentration: Array, rate: Array) -> Array:
    log_value = jnp.log(value)
    poisson = saddlepoint.compute_poisson_log_density(concentration, rate / value, jnp.log(rate) - log_value)
    return poisson + jnp.log(concentration) - log_value


def _evaluate_dirichlet_from_logs(log_value: Array, concentration: Array) -> Array:
    multinomial = saddlepoint.compute_multinomial_log_density(concentration, log_value)
    return multinomial + (jnp.log(concentration) - log_value).sum(-1) - jnp.log(concentration.sum(-1))


def _evaluate_dirichlet(value: Array, concentration: Array) -> Array:
    return _evaluate_dirichlet_from_logs(jnp.log(value), concentration)


def _evaluate_beta(value: Array, concentration1: Array, concentration0: Array, **_: Array) -> Array:
    return _evaluate_dirichlet_from_logs(
        _stack_classes(jnp.log(value), jnp.log1p(-value)), _stack_classes(concentration1, concentration0)
    )


def _evaluate_student_t(value: Array, df: Array, loc: Array, scale: Array) -> Array:
    half_df = df / 2
    normalizer = saddlepoint.compute_poisson_normalizer(half_df) - saddlepoint.compute_poisson_normalizer(half_df + 0.5)
    normalizer += (half_df - 0.5) * jnp.log1p(1 / df) - (1 + math.log(2 * math.pi)) / 2
    return normalizer - jnp.log(scale) - (half_df + 0.5) * jnp.log1p(((value - loc) / scale) ** 2 / df)


class _StableDensity(NamedTuple):
    function: Callable[..., Array]  # takes `value` and the distribution's parameters as keywords
    count_names: tuple[str, ...]  # the arguments whose magnitude causes cancellation in NumPyro's formula


_STABLE_DENSITIES: dict[type, _StableDensity] = {
    dist.Poisson: _StableDensity(_evaluate_poisson, ("value",)),
    dist.BinomialProbs: _StableDensity(_evaluate_binomial, ("total_count",)),
    dist.MultinomialProbs: _StableDensity(_evaluate_multinomial, ("value",)),
    dist.MultinomialLogits: _StableDensity(_evaluate_multinomial, ("value",)),
    dist.GammaPoisson: _StableDensity(_evaluate_gamma_poisson, ("value", "concentration")),
    dist.NegativeBinomial2: _StableDensity(_evaluate_gamma_poisson, ("value", "concentration")),
    dist.NegativeBinomialProbs: _StableDensity(_evaluate_negative_binomial, ("value", "total_count")),
    dist.BetaBinomial: _StableDensity(_evaluate_beta_binomial, ("total_count", "concentration1", "concentration0")),
    dist.DirichletMultinomial: _StableDensity(_evaluate_dirichlet_multinomial, ("value", "concentration")),
    dist.Gamma: _StableDensity(_evaluate_gamma, ("concentration",)),
    dist.Chi2: _StableDensity(lambda value, df: _evaluate_gamma(value, df / 2, jnp.asarray(0.5)), ("df",)),
    dist.InverseGamma: _StableDensity(_evaluate_inverse_gamma, ("concentration",)),
    dist.Beta: _StableDensity(_evaluate_beta, ("concentration1", "concentration0")),
    dist.BetaProportion: _StableDensity(_evaluate_beta, ("concentration",)),
    dist.Dirichlet: _StableDensity(_evaluate_dirichlet, ("concentration",)),
    dist.StudentT: _StableDensity(_evaluate_student_t, ("df",)),
}
_TYPES_WITH_CLASS_AXIS = dist.MultinomialProbs, dist.MultinomialLogits, dist.DirichletMultinomial, dist.Dirichlet


def stabilize_log_density(factor: Factor, analysis: FactorAnalysis) -> FactorAnalysis:
    """Replace NumPyro's log-density in `analysis`, unless the family has done so or the counts are small."""
    stable_density = _STABLE_DENSITIES.get(factor.distribution_type)
    arguments = {"value": factor.value, **factor.parameters}
    if stable_density is None or analysis.log_density is not factor.log_density:
        return analysis
    if not may_be_large(*(arguments[name] for name in stable_density.count_names)):
        return analysis

    def compute_rows(arguments: dict[str, Array], mask: Array) -> Array:
        if factor.distribution_type in (dist.BinomialProbs, dist.BetaBinomial):  # Subtract before rounding to floats.
            arguments["failures"] = jnp.where(mask, arguments["total_count"] - arguments["value"], 0)
        arguments = {name: x.astype(float) for name, x in arguments.items()}
        if not factor.is_unmasked_and_unweighted:  # A masked value may be NaN, which would reach the gradient.
            event_axes = (1,) * (factor.distribution_type in _TYPES_WITH_CLASS_AXIS)
            arguments["value"] = jnp.where(mask.reshape(mask.shape + event_axes), arguments["value"], 0.5)
        return jnp.broadcast_to(stable_density.function(**arguments), factor.batch_shape)

    log_density = trace_function(compute_rows, arguments, factor.mask)
    return replace(analysis, log_density=apply_row_weights(factor, log_density))
