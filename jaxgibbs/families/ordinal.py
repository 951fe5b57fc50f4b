"""Ordinal outcomes, in which the predictor plus logistic or normal noise lies between two cutpoints l and u.

With the logistic CDF F, F(u - eta) - F(l - eta) = F(u - eta) F(eta - l) (1 - exp(l - u)). That is one success at the
log-odds eta - l and one failure at the log-odds eta - u, each with its own Polya-Gamma variable.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.distributions import LARGE_BOUND, OrderedProbit, get_category_bounds
from jaxgibbs.families.censored import build_censored_analysis
from jaxgibbs.families.forms import FactorAnalysis, Quadratic, RowArray
from jaxgibbs.families.logit import Logit, compute_logistic_log_likelihood
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import collect_inputs, evaluate_rows
from jaxgibbs.families.weighted import WeightedLikelihood, build_analysis
from jaxgibbs.graph.nodes import make_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random._polya_gamma import ShapeRange
from jaxgibbs.random.keys import split_key


@pytree
class OrderedLogit(WeightedLikelihood):
    """The probability of the category between two cutpoints. The first has no `lower`, and the last has no `upper`."""

    lower: RowArray
    upper: RowArray
    has_lower: RowArray
    has_upper: RowArray
    shape_range: ShapeRange = static()  # contains the weights

    augmentation = "Polya-Gamma"
    is_log_concave = True

    @property
    def _logits(self) -> tuple[Logit, Logit]:
        """The success at the lower cutpoint, and the failure at the upper one."""
        zero = 0 * self.weight
        success = Logit(self.weight * self.has_lower, zero, self.shape_range)
        return success, Logit(zero, self.weight * self.has_upper, self.shape_range)

    def compute_log_kernel(self, eta: Array) -> Array:
        log_success = compute_logistic_log_likelihood(self.has_lower, 0.0, eta - self.lower)
        return log_success + compute_logistic_log_likelihood(0.0, self.has_upper, eta - self.upper)

    def compute_log_normalizer(self) -> Array:
        is_interior = self.has_lower * self.has_upper > 0
        return jnp.where(is_interior, _compute_log_gap_factor(jnp.where(is_interior, self.upper - self.lower, 1)), 0)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        quadratics = [
            logit.augment(subkey, eta - cutpoint).absorb_offset(-cutpoint)
            for logit, subkey, cutpoint in zip(self._logits, split_key(key, 2), (self.lower, self.upper), strict=True)
        ]
        return jax.tree.map(jnp.add, *quadratics)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        success, failure = self._logits
        return success.compute_mean_precision(eta - self.lower) + failure.compute_mean_precision(eta - self.upper)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight * self.has_lower > 0, self.weight * self.has_upper > 0


def _compute_log_gap_factor(gap: Array) -> Array:
    """Return log(1 - exp(-gap))."""
    return jnp.log(-jnp.expm1(-gap))


@register_analyzer(OrderedProbit)
def analyze_ordered_probit(factor: Factor) -> FactorAnalysis:
    """Analyze the factor as a unit normal that is censored between the cutpoints."""
    eta = factor.parameters["predictor"]
    lower, upper = trace_function(
        partial(get_category_bounds, outer_bound=LARGE_BOUND), factor.parameters["cutpoints"], factor.value
    )
    return build_censored_analysis(factor, eta, make_constant(1, eta.dtype), lower, upper, make_constant(False, bool))


@register_analyzer(dist.OrderedLogistic)
def analyze_ordered_logit(factor: Factor) -> FactorAnalysis:
    cutpoints = factor.parameters["cutpoints"]
    cutpoint_count = cutpoints.shape[-1]
    lower, upper = trace_function(partial(get_category_bounds, outer_bound=0.0), cutpoints, factor.value)
    has_lower, has_upper = trace_function(lambda value: (value > 0, value < cutpoint_count), factor.value)
    # With shared cutpoints and constant data, the normalizer is evaluated once for each category.
    has_latent_data = collect_inputs([factor.value, factor.mask, factor.weight])
    has_separate_normalizer = np.prod(cutpoints.shape) == cutpoint_count and not has_latent_data
    analysis = build_analysis(
        factor,
        partial(OrderedLogit, shape_range=ShapeRange.ANY if factor.is_weighted else ShapeRange.UNIT),
        factor.parameters["predictor"],
        {"lower": lower, "upper": upper, "has_lower": has_lower, "has_upper": has_upper},
        has_separate_normalizer=has_separate_normalizer,
    )
    if not has_separate_normalizer or cutpoint_count == 1:
        return analysis
    interior_weights = compute_category_weights(factor)[1:-1]
    return analysis.add_term(
        trace_function(lambda x: interior_weights * _compute_log_gap_factor(jnp.diff(x.ravel())), cutpoints)
    )


def compute_category_weights(factor: Factor) -> np.ndarray:
    """Return the total weight of the unmasked rows in each category of an ordinal factor with constant data."""
    value, mask, weight = (evaluate_rows(factor, node) for node in (factor.value, factor.mask, factor.weight))
    return np.bincount(value[mask].astype(int), weight[mask], factor.parameters["cutpoints"].shape[-1] + 1)
