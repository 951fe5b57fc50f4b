"""Categorical and multinomial outcomes with a softmax link.

Given the logits of the other classes, one class is a logistic regression whose offset is minus their log-sum-exp. So
Polya-Gamma augmentation applies to one class at a time (Holmes and Held 2006).
"""

import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, xlogy

from jaxgibbs.families import saddlepoint
from jaxgibbs.families.forms import (
    AugmentedForm,
    FactorAnalysis,
    Likelihood,
    Quadratic,
    RowArray,
    UnsupportedForm,
    reject_factor,
)
from jaxgibbs.families.large_counts import may_be_large
from jaxgibbs.families.logit import Logit
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import collect_inputs
from jaxgibbs.graph.links import find_softmax
from jaxgibbs.graph.nodes import Node, depends_only_on_integers, make_constant
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random._categorical import reduce_logsumexp
from jaxgibbs.random._polya_gamma import ShapeRange, find_shape_range

_CATEGORICAL_TYPES = dist.CategoricalLogits, dist.CategoricalProbs
_UNUSED_LOGIT = -1e30  # gives a masked or padded row the probability 0


@pytree
class Softmax(Likelihood):
    """A multinomial density, with one row for each class of each observation.

    The rows of an observation are consecutive. Only the log-density and the mean precision accept another order.
    """

    count: RowArray
    total_count: RowArray  # over the classes of the row's observation
    observation_index: RowArray
    observation_count: int = static()
    class_count: int = static()
    shape_range: ShapeRange = static()  # contains `total_count`
    has_large_counts: bool = static()

    augmentation = "Polya-Gamma, a class at a time"
    is_log_concave = True
    is_smoothly_concave = False  # Its Hessian is not diagonal.

    def _compute_log_probabilities(self, eta: Array) -> Array:
        segment_ids = jnp.asarray(self.observation_index).astype(int)
        logits = jnp.where(self.total_count > 0, eta, _UNUSED_LOGIT)
        logits -= jax.ops.segment_max(logits, segment_ids, self.observation_count)[segment_ids]
        return logits - jnp.log(jax.ops.segment_sum(jnp.exp(logits), segment_ids, self.observation_count))[segment_ids]

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        log_probabilities = jnp.vectorize(self._compute_log_probabilities, signature="(n)->(n)")(eta)
        log_density = (
            saddlepoint.compute_class_kernel(self.count, self.total_count, log_probabilities)
            if self.has_large_counts
            else self.count * log_probabilities
        )
        return log_density, self.count - self.total_count * jnp.exp(log_probabilities)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        raise NotImplementedError

    def augment_class(self, key: Array, logits: Array, class_index: Array) -> Quadratic:
        """Augment the rows of one class, given all the `logits`, of shape [observation, class]."""
        count, total_count = (jnp.reshape(x, logits.shape)[:, class_index] for x in (self.count, self.total_count))
        log_others = reduce_logsumexp(jnp.where(jnp.arange(self.class_count) == class_index, -jnp.inf, logits).T)
        logit = Logit(count, total_count - count, self.shape_range)
        return logit.augment(key, logits[:, class_index] - log_others).absorb_offset(-log_others)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        """Return the diagonal of the negative Hessian."""
        segment_ids = self.observation_index.astype(int)
        logits = np.where(self.total_count > 0, eta, _UNUSED_LOGIT)
        max_logits = np.full(self.observation_count, -np.inf)
        np.maximum.at(max_logits, segment_ids, logits)
        odds = np.exp(logits - max_logits[segment_ids])
        probabilities = odds / np.bincount(segment_ids, odds)[segment_ids]
        return self.total_count * probabilities * (1 - probabilities)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        return self._drop_zero_rows(groups, self.total_count)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.count > 0, self.count < self.total_count

    def build_contrasts(self, design: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        """Return one logistic success for each observed class against each class of the same observation."""
        observed_rows = np.flatnonzero(self.count)
        observation_designs = design.reshape(-1, self.class_count, design.shape[1])[observed_rows // self.class_count]
        contrasts = (design[observed_rows, None] - observation_designs).reshape(-1, design.shape[1])
        return contrasts, Logit.from_counts(np.ones(len(contrasts)), np.zeros(len(contrasts)))

    def prepare_augmentation(self, original_row_count: int) -> str:
        return "its classes cannot be augmented together"


@register_analyzer(*_CATEGORICAL_TYPES, dist.MultinomialLogits, dist.MultinomialProbs)
def analyze_softmax(factor: Factor) -> FactorAnalysis:
    parameter = factor.parameters.get("logits") or factor.parameters["probs"]
    logits = parameter if "logits" in factor.parameters else find_softmax(parameter)
    class_count = parameter.shape[-1]
    shape = (*factor.batch_shape, class_count)
    is_categorical = factor.distribution_type in _CATEGORICAL_TYPES
    has_large_counts = not is_categorical and may_be_large(factor.value)
    data = factor.value, factor.mask, factor.weight

    def compute_counts(value: Array, mask: Array, weight: Array) -> tuple[Array, Array]:
        """Return the weighted counts, of shape [class, ...], and the weighted log multinomial coefficient."""
        counts = jax.nn.one_hot(value.astype(int), class_count) if is_categorical else value.astype(float)
        counts = jnp.broadcast_to(jnp.where(mask[..., None], counts, 0), shape)
        log_coefficient = jnp.zeros(()) if is_categorical else gammaln(counts.sum(-1) + 1) - gammaln(counts + 1).sum(-1)
        return jnp.moveaxis(counts * weight[..., None], -1, 0), weight * log_coefficient

    def move_classes_first(x: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(x, shape), -1, 0)

    def evaluate_logits(logits: Array, counts: Array, log_coefficient: Array) -> Array:
        log_probabilities = move_classes_first(logits)
        log_probabilities -= reduce_logsumexp(log_probabilities)
        terms = (jnp.where(count > 0, count * x, 0) for count, x in zip(counts, log_probabilities, strict=True))
        return sum(terms, log_coefficient)

    def evaluate_probabilities(probs: Array, counts: Array, log_coefficient: Array) -> Array:
        """Return the exact log-density. NumPyro clamps `probs`, which makes an impossible class merely unlikely."""
        return xlogy(counts, move_classes_first(probs)).sum(0) + log_coefficient

    if logits is None:
        log_density = factor.log_density
        if depends_only_on_integers(parameter) and not has_large_counts:
            log_density = trace_function(evaluate_probabilities, parameter, *trace_function(compute_counts, *data))
        return FactorAnalysis(UnsupportedForm("its probabilities are not a softmax"), log_density)
    if latent_sites := collect_inputs([factor.mask, factor.weight] if is_categorical else data):
        return reject_factor(factor, f"its counts, mask or weight depend on {', '.join(sorted(latent_sites))}")

    counts, log_coefficient = trace_function(compute_counts, *data)
    form = _build_form(factor, logits, trace_function(lambda x: jnp.moveaxis(x, 0, -1), counts), has_large_counts)
    if has_large_counts:  # `stabilize_log_density` then replaces NumPyro's density.
        return FactorAnalysis(form, factor.log_density)
    return FactorAnalysis(form, trace_function(evaluate_logits, logits, counts, log_coefficient))


def _build_form(factor: Factor, logits: Node, counts: Node, has_large_counts: bool) -> AugmentedForm:
    """Return the form for `counts` of shape [..., class]. If the class is latent, class 0 is its placeholder."""
    class_count = counts.shape[-1]
    observation_count = math.prod(factor.batch_shape)
    placeholders = (
        {factor.value: make_constant(np.zeros(factor.value.shape), factor.value.dtype)} if counts.inputs else {}
    )
    count_table = evaluate_constant(substitute_nodes(counts, placeholders)).reshape(-1, class_count).astype(float)
    total_count = np.repeat(count_table.sum(1), class_count)
    likelihood = Softmax(
        count=count_table.ravel(),
        total_count=total_count,
        observation_index=np.repeat(np.arange(observation_count, dtype=float), class_count),
        observation_count=observation_count,
        class_count=class_count,
        shape_range=find_shape_range(total_count),
        has_large_counts=has_large_counts,
    )
    predictor = trace_function(partial(jnp.broadcast_to, shape=(*factor.batch_shape, class_count)), logits)
    return AugmentedForm(predictor, likelihood, {"count": counts} if counts.inputs else {})
