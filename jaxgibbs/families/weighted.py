"""The base classes for most families: a likelihood with row weights, whose other parameters may be latent."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import AugmentedForm, FactorAnalysis, Likelihood, Quadratic, RowArray, UnsupportedForm
from jaxgibbs.families.rows import find_row_weight_rejection
from jaxgibbs.graph.nodes import Node, depends_only_on_integers
from jaxgibbs.graph.program import fold_constants
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree


@pytree
class WeightedLikelihood(Likelihood):
    """A likelihood whose log-density in each row is weight * (log_kernel(eta) + log_normalizer).

    A masked row has the weight 0. The derivative comes from automatic differentiation.
    """

    weight: RowArray

    @abstractmethod
    def compute_log_kernel(self, eta: Array) -> Array:
        """Return the terms of the unweighted log-density that depend on `eta`."""

    def compute_log_normalizer(self) -> Array | float:
        """Return the remaining terms of the unweighted log-density."""
        return 0.0

    def mask_rows(self, x: Array) -> Array:
        """Return `x` with 0 in the rows of weight 0, where it may be NaN."""
        return jnp.where(self.weight > 0, x, 0)

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        log_kernel, derivative = jax.jvp(self.compute_log_kernel, (eta,), (jnp.ones_like(eta),))
        return self.mask_rows(self.weight * log_kernel), self.mask_rows(self.weight * derivative)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        return self._drop_zero_rows(groups, self.weight)


class UnaugmentedLikelihood(WeightedLikelihood):
    """A likelihood that no auxiliary variable makes Gaussian. Its blocks use only Metropolis-corrected proposals."""

    augmentation = "none"

    def augment(self, key: Array, eta: Array) -> Quadratic:
        raise NotImplementedError

    def prepare_augmentation(self, original_row_count: int) -> str:
        return "it has no exact augmentation"


def build_analysis(
    factor: Factor,
    build_likelihood: Callable[..., WeightedLikelihood],
    predictor: Node,
    fields: dict[str, Node],
    *,
    has_separate_normalizer: bool = False,
) -> FactorAnalysis:
    """Return the analysis of a factor whose density is a `WeightedLikelihood`.

    This function handles broadcasting, masks, weights, and fields that depend on latent sites.

    Args:
        factor: The factor to analyze.
        build_likelihood: The likelihood's class, with any static fields bound. It is called with `weight` and `fields`.
        predictor: The node whose value is `eta`.
        fields: The likelihood's array fields other than `weight`, by name. They broadcast to the batch shape.
        has_separate_normalizer: If True, the result's `terms` hold only the log-kernel, and the caller must add a
            cheaper sum of the log-normalizers with `add_term`.
    """
    weight = trace_function(lambda weight, mask: jnp.where(mask, weight, 0), factor.weight, factor.mask)
    broadcast_rows = partial(jax.tree.map, lambda x: jnp.broadcast_to(x, factor.batch_shape).astype(float))
    predictor, fields, weight = trace_function(broadcast_rows, (predictor, fields, weight))
    fold_constants([weight, *fields.values()])
    is_used = np.ones(factor.batch_shape, bool) if weight.inputs else weight.value > 0

    def fill_masked_rows(node: Node) -> Node:
        """Replace the constants in masked rows, which may be invalid, with 1."""
        if node.inputs:
            return node
        return Node(node.shape, node.dtype, value=np.where(is_used & ~np.isnan(node.value), node.value, 1))

    fields = {name: fill_masked_rows(node) for name, node in fields.items()} | {"weight": weight}

    def compute_log_density_and_kernel(eta: Array, fields: dict[str, Array]) -> tuple[Array, Array]:
        likelihood = build_likelihood(**fields)
        log_kernel = likelihood.compute_log_kernel(eta if is_used.all() else jnp.where(is_used, eta, 0))
        results = log_kernel + likelihood.compute_log_normalizer(), log_kernel
        if factor.is_unmasked_and_unweighted:
            return results
        return jax.tree.map(lambda x: likelihood.mask_rows(likelihood.weight * x), results)

    log_density, log_kernel = trace_function(compute_log_density_and_kernel, predictor, fields)
    terms = (log_kernel,) if has_separate_normalizer else None
    if reason := find_row_weight_rejection(factor):
        return FactorAnalysis(UnsupportedForm(reason), log_density, terms)
    if not (predictor.inputs or factor.is_observed) or not depends_only_on_integers(factor.value):
        reason = f"{factor.distribution_type.__name__} has a Gaussian form only for the location of data"
        return FactorAnalysis(UnsupportedForm(reason), log_density, terms)
    latent_fields = {name: node for name, node in fields.items() if node.inputs}
    # `is_used` is the placeholder for a latent field.
    arrays = {name: (is_used if node.inputs else node.value).ravel().astype(float) for name, node in fields.items()}
    return FactorAnalysis(AugmentedForm(predictor, build_likelihood(**arrays), latent_fields), log_density, terms)
