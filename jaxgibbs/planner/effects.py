"""Recognition of a random effect in any parameterization.

An effect is a site whose scale is inferred: u ~ N(loc, s), or z ~ N(0, 1) that is used only as z * s or z @ L.T. In
each case the graph is rewritten in terms of the deviation e = R z, where z is standardized and R is a small covariance
factor for each block of elements. One kernel then serves every parameterization.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.forms import Form, GaussianForm, GaussianLikelihood
from jaxgibbs.graph.dependencies import MAX_DEPENDENCY_COUNT
from jaxgibbs.graph.locations import absorb_location
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.power import absorb_matrix, absorb_scale
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.linalg import small
from jaxgibbs.model import Factor


class FactorGraph(NamedTuple):
    """The log-density is rewritten along with the predictor, so that the terms can still be validated against it."""

    predictor: Node
    log_density: Node


type FactorGraphs = dict[str, FactorGraph]


@dataclass(frozen=True)
class Effect:
    """In rewritten graphs, the site's input node stands for e, whose raveled elements are consecutive blocks."""

    covariance_factor: Node  # R: [block_size, block_size, block]
    noise: GaussianLikelihood  # the distribution of z: standard normal, or a scale mixture
    to_deviation: Node  # computes e from the site's value
    to_site: Node  # computes the site's value from e
    absorbed_sites: frozenset[str]  # the sites that R has absorbed from the likelihood's predictor

    @property
    def block_size(self) -> int:
        return self.covariance_factor.shape[0]


class EffectRewrite(NamedTuple):
    effect: Effect
    graphs: FactorGraphs  # of all factors except the effect's prior, in terms of e


def rewrite_as_effect(prior: Factor, form: Form, graphs: FactorGraphs, *, is_large: bool) -> EffectRewrite | None:
    """Return None unless the site of `prior` is an effect. With `is_large`, its scale may be constant."""
    if not isinstance(form, GaussianForm) or form.predictor.shape != prior.value.shape:
        return None
    if not prior.is_unmasked_and_unweighted or not math.prod(prior.value.shape):
        return None
    other_graphs = {name: graph for name, graph in graphs.items() if name != prior.name}
    rewrite = None
    if prior.distribution_type is dist.MultivariateNormal:
        rewrite = _rewrite_multivariate(prior, form.unit_likelihood, other_graphs)
    elif {"loc", "scale"} <= set(prior.parameters):
        rewrite = _rewrite_univariate(prior, form.unit_likelihood, other_graphs)
    return rewrite if rewrite and (rewrite.effect.covariance_factor.inputs or is_large) else None


def _invalidate_negative(scale: Array) -> Array:
    """Replace negative scales by NaN, as in NumPyro's density. The density of e alone would ignore their sign."""
    return jnp.where(scale >= 0, scale, jnp.nan)


def _rewrite_centered(prior: Factor, factor: Node, noise: GaussianLikelihood, graphs: FactorGraphs) -> EffectRewrite:
    to_site = trace_function(jnp.add, prior.parameters["loc"], prior.value)
    to_deviation = trace_function(jnp.subtract, prior.value, prior.parameters["loc"])
    effect = Effect(factor, noise, to_deviation, to_site, frozenset())
    return EffectRewrite(effect, substitute_nodes(graphs, {prior.value: to_site}))


def _rewrite_multivariate(prior: Factor, noise: GaussianLikelihood, graphs: FactorGraphs) -> EffectRewrite | None:
    size = prior.value.shape[-1]
    if size > MAX_DEPENDENCY_COUNT:
        return None

    def compute_factor(scale_tril: Array) -> Array:
        lower = jnp.where(np.eye(size, dtype=bool), _invalidate_negative(scale_tril), jnp.tril(scale_tril))
        return jnp.moveaxis(jnp.broadcast_to(lower, (*prior.value.shape, size)).reshape(-1, size, size), 0, -1)

    return _rewrite_centered(prior, trace_function(compute_factor, prior.parameters["scale_tril"]), noise, graphs)


def _rewrite_univariate(prior: Factor, noise: GaussianLikelihood, graphs: FactorGraphs) -> EffectRewrite:
    """Absorb a multiplier of site - loc into R, if there is one. Otherwise treat the site as centered."""
    loc = prior.parameters["loc"]
    scale = prior.parameters["scale"]

    def compute_factor(scale: Array, multiplier: Array | float = 1.0) -> Array:
        return jnp.broadcast_to(_invalidate_negative(scale) * jnp.abs(multiplier), prior.value.shape).reshape(1, 1, -1)

    is_zero_mean_normal = prior.distribution_type is dist.Normal and not (loc.inputs or evaluate_constant(loc).any())
    if is_zero_mean_normal and (absorbed := absorb_matrix(graphs, prior.value)):
        rewritten, matrices, block_elements = absorbed
        return EffectRewrite(_build_matrix_effect(prior, noise, matrices, block_elements), rewritten)
    if (shifted_graphs := absorb_location(graphs, prior.value, loc)) is not None:
        rewritten, multiplier = absorb_scale(shifted_graphs, prior.value)
        if multiplier:
            to_deviation = trace_function(lambda x, m, s: (x - m) * s, prior.value, loc, multiplier)
            to_site = trace_function(lambda e, m, s: e / s + m, prior.value, loc, multiplier)
            factor = trace_function(compute_factor, scale, multiplier)
            return EffectRewrite(Effect(factor, noise, to_deviation, to_site, multiplier.inputs), rewritten)
    return _rewrite_centered(prior, trace_function(compute_factor, scale), noise, graphs)


def _build_matrix_effect(
    prior: Factor, noise: GaussianLikelihood, matrices: Node, block_elements: np.ndarray
) -> Effect:
    """Build the effect of a site whose elements `block_elements[i]` are multiplied by `matrices[..., i]`."""

    def compute_factor(matrices: Array, scale: Array) -> Array:
        return matrices * jnp.broadcast_to(_invalidate_negative(scale), prior.value.shape).ravel()[block_elements.T]

    def compute_deviation(matrices: Array, value: Array) -> Array:
        blocks = small.matvec(list(matrices), list(value.ravel()[block_elements.T]))
        return small.join_blocks(blocks).reshape(value.shape)

    def compute_site(matrices: Array, deviation: Array) -> Array:
        blocks = small.solve(list(matrices), small.split_blocks(deviation.ravel(), len(matrices))).solution
        return small.join_blocks(blocks)[np.argsort(block_elements, None)].reshape(deviation.shape)

    to_deviation = trace_function(compute_deviation, matrices, prior.value)
    to_site = trace_function(compute_site, matrices, prior.value)
    factor = trace_function(compute_factor, matrices, prior.parameters["scale"])
    return Effect(factor, noise, to_deviation, to_site, matrices.inputs)
