"""Censored normal factors, as in the tobit model (Chib 1992), and truncated normal factors.

The auxiliary variable of a censored row is its unobserved value, given which the row is Gaussian.
"""

from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.distributions import LARGE_BOUND
from jaxgibbs.families.forms import FactorAnalysis, Quadratic, RowArray, reject_factor
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.weighted import UnaugmentedLikelihood, WeightedLikelihood, build_analysis
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.model.compound import CENSORED_TYPES, TRUNCATED_TYPES
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_log_cdf, compute_log_interval_probability, compute_quantile_between

_LOG_SQRT_TWO_PI = np.log(2 * np.pi).item() / 2
_NO_BOUND = 1e30  # replaces an infinite bound


def _standardize_bound(bound: Array, eta: Array, inverse_scale: Array) -> Array:
    """Return inverse_scale * (bound - eta). At an infinite bound, its derivative is 0 and not NaN."""
    is_infinite = jnp.abs(bound) >= LARGE_BOUND
    return jnp.where(
        is_infinite, jnp.sign(bound) * LARGE_BOUND, inverse_scale * (jnp.where(is_infinite, 0, bound) - eta)
    )


def _compute_log_probability(lower: Array, upper: Array, is_one_sided: bool) -> Array:
    if is_one_sided:
        return compute_log_cdf(jnp.minimum(upper, -lower))
    return compute_log_interval_probability(lower, upper)


def _is_one_sided(lower: Node, upper: Node, is_uncensored: Node | None = None) -> bool:
    """Return whether every row that needs an interval probability has an infinite bound, which halves the cost."""
    if lower.inputs or upper.inputs or (is_uncensored and is_uncensored.inputs):
        return False
    has_infinite_bound = (evaluate_constant(lower) <= -LARGE_BOUND) | (evaluate_constant(upper) >= LARGE_BOUND)
    return bool(np.all(has_infinite_bound | (evaluate_constant(is_uncensored) if is_uncensored else False)))


@pytree
class Censored(WeightedLikelihood):
    """A draw of N(eta, 1 / inverse_scale^2) lies in [lower, upper], or equals `lower` where `is_uncensored` is 1."""

    inverse_scale: RowArray
    lower: RowArray
    upper: RowArray
    is_uncensored: RowArray
    is_weighted: bool = static()
    is_one_sided: bool = static()

    augmentation = "truncated normal"
    is_log_concave = True

    def _standardize_bounds(self, eta: Array) -> list[Array]:
        return [_standardize_bound(bound, eta, self.inverse_scale) for bound in (self.lower, self.upper)]

    def compute_log_kernel(self, eta: Array) -> Array:
        lower, upper = self._standardize_bounds(eta)
        is_uncensored = self.is_uncensored > 0
        log_probability = _compute_log_probability(
            jnp.where(is_uncensored, 0, lower), jnp.where(is_uncensored, 1, upper), self.is_one_sided
        )
        return jnp.where(is_uncensored, -(lower**2) / 2, log_probability)

    def compute_log_normalizer(self) -> Array:
        return self.is_uncensored * (jnp.log(self.inverse_scale) - _LOG_SQRT_TWO_PI)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        lower, upper = self._standardize_bounds(eta)
        residual = jnp.where(
            self.is_uncensored > 0, lower, compute_quantile_between(uniform(key, eta.shape), lower, upper)
        )
        multiplier = self.weight * self.inverse_scale
        return Quadratic(
            multiplier * self.inverse_scale, self.mask_rows(multiplier * (self.inverse_scale * eta + residual))
        )

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return self.weight * self.inverse_scale**2

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.weight > 0) & (self.lower > -LARGE_BOUND), (self.weight > 0) & (self.upper < LARGE_BOUND)

    def prepare_augmentation(self, original_row_count: int) -> tuple[np.ndarray, Self] | str | None:
        return "it is weighted" if self.is_weighted else None


@pytree
class Truncated(UnaugmentedLikelihood):
    """The density at `value` of N(eta, 1 / inverse_scale^2) truncated to [lower, upper]."""

    inverse_scale: RowArray
    value: RowArray
    lower: RowArray
    upper: RowArray
    is_one_sided: bool = static()

    is_log_concave = True

    def compute_log_kernel(self, eta: Array) -> Array:
        lower, upper = (_standardize_bound(bound, eta, self.inverse_scale) for bound in (self.lower, self.upper))
        log_kernel = -((self.inverse_scale * (self.value - eta)) ** 2) / 2
        return log_kernel - _compute_log_probability(lower, upper, self.is_one_sided)

    def compute_log_normalizer(self) -> Array:
        is_inside = (self.lower <= self.value) & (self.value <= self.upper)
        return jnp.where(is_inside, jnp.log(self.inverse_scale) - _LOG_SQRT_TWO_PI, -jnp.inf)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return self.weight * self.inverse_scale**2

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight > 0, self.weight > 0


def build_censored_analysis(
    factor: Factor, loc: Node, inverse_scale: Node, lower: Node, upper: Node, is_uncensored: Node
) -> FactorAnalysis:
    """Return the analysis of a factor whose likelihood is `Censored`, with the predictor `loc` and these fields."""
    fields = {"inverse_scale": inverse_scale, "lower": lower, "upper": upper, "is_uncensored": is_uncensored}
    is_one_sided = _is_one_sided(lower, upper, is_uncensored)
    return build_analysis(
        factor, partial(Censored, is_weighted=factor.is_weighted, is_one_sided=is_one_sided), loc, fields
    )


@register_analyzer(*CENSORED_TYPES, *TRUNCATED_TYPES)
def analyze_bounded_normal(factor: Factor) -> FactorAnalysis:
    if not factor.inner_factors:
        return reject_factor(factor, f"{factor.distribution_type.__name__} has a Gaussian form only for a Normal")
    normal = factor.inner_factors[0]
    analyze = _analyze_truncated if factor.distribution_type in TRUNCATED_TYPES else _analyze_censored
    return analyze(factor, normal.parameters["loc"], trace_function(jnp.reciprocal, normal.parameters["scale"]))


def _analyze_truncated(factor: Factor, loc: Node, inverse_scale: Node) -> FactorAnalysis:
    def compute_bounds(parameters: dict[str, Array]) -> dict[str, Array]:
        return {
            "lower": jnp.maximum(parameters.get("low", -_NO_BOUND), -_NO_BOUND),
            "upper": jnp.minimum(parameters.get("high", _NO_BOUND), _NO_BOUND),
        }

    bounds = trace_function(compute_bounds, factor.parameters)
    build_likelihood = partial(Truncated, is_one_sided=_is_one_sided(bounds["lower"], bounds["upper"]))
    return build_analysis(
        factor, build_likelihood, loc, {"inverse_scale": inverse_scale, "value": factor.value} | bounds
    )


def _analyze_censored(factor: Factor, loc: Node, inverse_scale: Node) -> FactorAnalysis:
    is_interval = factor.distribution_type is dist.IntervalCensoredDistribution
    if is_interval:
        left, right = (factor.parameters[name] for name in ("left_censored", "right_censored"))
        if left.inputs or right.inputs or np.any(evaluate_constant(left) & evaluate_constant(right)):
            return reject_factor(factor, "a row is censored on both sides")

    def compute_fields(value: Array, parameters: dict[str, Array]) -> tuple[Array, Array, Array]:
        value = value.astype(float)
        if is_interval:
            lower = value[..., 0]
            upper = value[..., 1]
            is_left_censored = parameters["left_censored"]
            is_right_censored = parameters["right_censored"]
        else:
            lower = upper = value
            is_left_type = factor.distribution_type is dist.LeftCensoredDistribution
            is_left_censored = parameters["censored"] & is_left_type
            is_right_censored = parameters["censored"] & (not is_left_type)
        is_uncensored = ~is_left_censored & ~is_right_censored & jnp.isclose(lower, upper)
        return (
            jnp.where(is_left_censored, -_NO_BOUND, jnp.maximum(lower, -_NO_BOUND)),
            jnp.where(is_right_censored, _NO_BOUND, jnp.minimum(upper, _NO_BOUND)),
            is_uncensored,
        )

    lower, upper, is_uncensored = trace_function(compute_fields, factor.value, factor.parameters)
    return build_censored_analysis(factor, loc, inverse_scale, lower, upper, is_uncensored)
