"""Negative binomial counts, in each of NumPyro's parameterizations.

Given the concentration r, a count y is equivalent to y successes and r failures with the log-odds log(mean / r), so
Polya-Gamma augmentation applies (Pillow and Scott 2012).
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families import saddlepoint
from jaxgibbs.families.forms import FactorAnalysis, Quadratic, RowArray, reject_factor
from jaxgibbs.families.large_counts import may_be_large
from jaxgibbs.families.logit import Logit, compute_logistic_log_likelihood
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import collect_inputs, evaluate_rows
from jaxgibbs.families.weighted import WeightedLikelihood, build_analysis
from jaxgibbs.graph.exponentials import decompose_exponential
from jaxgibbs.graph.links import find_link
from jaxgibbs.graph.nodes import Node, find_ancestors, make_constant, strip_broadcasts
from jaxgibbs.graph.program import fold_constants
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.padding import pad_rows, round_up_to_bucket
from jaxgibbs.pytree import pytree, static

_STIRLING_SHIFT = 4  # steps of Gamma(x + 1) = x Gamma(x), after which Stirling's series has an error below 4e-8
_MIN_BUCKET_SPACING = 32  # for the number of distinct counts


@pytree
class NegativeBinomial(WeightedLikelihood):
    """A negative binomial density with the log-odds eta + offset."""

    count: RowArray
    concentration: RowArray
    offset: RowArray
    has_large_counts: bool = static()

    augmentation = "Polya-Gamma"
    is_log_concave = True

    @property
    def _logit(self) -> Logit:
        return Logit(self.weight * self.count, self.weight * self.concentration)

    def compute_log_kernel(self, eta: Array) -> Array:
        evaluate = saddlepoint.compute_logistic_kernel if self.has_large_counts else compute_logistic_log_likelihood
        return evaluate(self.count, self.concentration, eta + self.offset)

    def compute_log_normalizer(self) -> Array:
        return _get_normalizer_function(self.has_large_counts)(self.count, self.concentration)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        return self._logit.augment(key, eta + self.offset).absorb_offset(self.offset)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return self._logit.compute_mean_precision(eta + self.offset)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self._logit.get_tail_decay_masks()


def _compute_stirling_remainder(x: Array) -> Array:
    return (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x


def compute_log_coefficient(count: Array, concentration: Array) -> Array:
    """Return log(Gamma(count + concentration) / Gamma(concentration) / count!), with no cancellation of large terms.

    It applies Stirling's series to a beta function with shifted arguments, and then undoes the shift.
    """
    a = concentration + _STIRLING_SHIFT
    b = count + 1 + _STIRLING_SHIFT
    total = count + concentration
    shifted = a * jnp.log1p(b / a) + b * jnp.log1p(a / b) + jnp.log(a / (a + b) * b / (2 * math.pi)) / 2
    shifted += _compute_stirling_remainder(a + b) - _compute_stirling_remainder(a) - _compute_stirling_remainder(b)
    ratios = [
        (concentration + i) / (total + i) * ((count + 1 + i) / (total + _STIRLING_SHIFT + i))
        for i in range(_STIRLING_SHIFT)
    ]
    correction = jnp.log(ratios[0] * ratios[1]) + jnp.log(ratios[2] * ratios[3] / (total + 2 * _STIRLING_SHIFT))
    return jnp.where(count > 0, shifted + correction, 0)


def _get_normalizer_function(has_large_counts: bool) -> Callable[[Array, Array], Array]:
    return saddlepoint.compute_negative_binomial_normalizer if has_large_counts else compute_log_coefficient


@register_analyzer(dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialLogits, dist.NegativeBinomialProbs)
def analyze_negative_binomial(factor: Factor) -> FactorAnalysis:
    concentration = factor.parameters.get("total_count") or factor.parameters["concentration"]
    log_odds = _decompose_log_odds(factor, concentration)
    if log_odds is None:
        return reject_factor(factor, "its mean has no log link")
    predictor, offset = log_odds
    shared_concentration = strip_broadcasts(concentration)
    data = factor.value, factor.mask, factor.weight
    # With one concentration and constant data, the normalizer is evaluated once for each distinct count.
    has_separate_normalizer = math.prod(shared_concentration.shape) == 1 and not collect_inputs(data)
    has_large_counts = may_be_large(factor.value)
    analysis = build_analysis(
        factor,
        partial(NegativeBinomial, has_large_counts=has_large_counts),
        predictor,
        {"count": factor.value, "concentration": concentration, "offset": offset},
        has_separate_normalizer=has_separate_normalizer,
    )
    if not has_separate_normalizer:
        return analysis
    value, mask, weight = (evaluate_rows(factor, node) for node in data)
    counts, count_indices = np.unique(value[mask].astype(float), return_inverse=True)
    padded_length = round_up_to_bucket(len(counts), min_spacing=_MIN_BUCKET_SPACING)
    counts, count_weights = (pad_rows(x, padded_length) for x in (counts, np.bincount(count_indices, weight[mask])))
    compute_normalizer = _get_normalizer_function(has_large_counts)
    return analysis.add_term(
        trace_function(
            lambda r: count_weights * compute_normalizer(jnp.asarray(counts), r.ravel()), shared_concentration
        )
    )


def _decompose_log_odds(factor: Factor, concentration: Node) -> tuple[Node, Node] | None:
    """Return the predictor and the offset whose sum is the log-odds, or None if the link is not recognized."""
    zero = make_constant(0, factor.log_density.dtype)
    if factor.distribution_type is dist.NegativeBinomialLogits:
        return factor.parameters["logits"], zero
    if factor.distribution_type is dist.NegativeBinomialProbs:
        link = find_link(factor.parameters["probs"])
        return (link.predictor, zero) if link and link.name == "logit" else None
    exponent, multiplier = decompose_exponential(factor.parameters["rate"], concentration.inputs)
    if exponent is None or (multiplier and _may_be_zero(multiplier)):
        return None
    predictor = trace_function(jnp.negative, exponent)
    return predictor, trace_function(lambda x: -jnp.log(x), multiplier) if multiplier else zero


def _may_be_zero(node: Node) -> bool:
    """Return whether `node` depends on a discrete site, or has a constant factor that is not finite and positive."""
    ancestors = find_ancestors([node])
    fold_constants(ancestors)
    if any(ancestor.kind == "input" and ancestor.dtype.kind == "i" for ancestor in ancestors):
        return True
    operands = [node, *(x for ancestor in ancestors if ancestor.kind in ("mul", "div") for x in ancestor.operands)]
    return not all(np.all(np.isfinite(x.value) & (x.value > 0)) for x in operands if not x.inputs)
