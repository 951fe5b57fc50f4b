"""Initial values for the hierarchies whose chains could not return from a random guess."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.multilevel.parameterization import Parameterization
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.random import normal, uniform
from jaxgibbs.random.keys import wrap_key_data

_CANDIDATE_COUNT = 128
# The half-widths of the candidates' ranges, in unconstrained coordinates.
_LOCAL_SCALE_RADIUS = 1.5
_GLOBAL_SCALE_RADIUS = 10.0
_FIRST_SCALE_STREAM = 3


@partial(jit_low_optimization, static_argnames="local_scale_names")
def draw_hierarchy_values(
    parameterization: Parameterization,
    target: HierarchyDensity,
    others: Values,
    effect_mode: Array | None,
    key_data: Array,
    fixed: Array,
    local_scale_names: frozenset[str],
) -> Values:
    """Return the initial values of all chains, with the chains on the first axis.

    Args:
        parameterization: The map from a position to the sites.
        target: The hierarchy.
        others: Reference values of all sites.
        effect_mode: The conditional mode of the effects, around which they start with scales near 1. With None, as
            under a shrinkage prior, they start from their prior with small scales.
        key_data: One key for each chain.
        fixed: The whitened fixed coefficients of each chain.
        local_scale_names: The unconstrained sites that are local scales.
    """

    def draw_single_chain(arguments: tuple[Array, Array]) -> Values:
        key = wrap_key_data(arguments[0])
        if effect_mode is None:
            scales = _draw_small_scales(key, target, others, local_scale_names)
        else:
            shapes = enumerate(target.prior.scales.layout.shapes, start=_FIRST_SCALE_STREAM)
            scales = {name: 2 * uniform(key, shape, stream=stream) - 1.5 for stream, (name, shape) in shapes}
        covariance = target.prior.evaluate_scales(scales, others)[1]
        effects = covariance.unwhiten_effects(normal(key, (target.effects.size,)))
        if effect_mode is not None:
            shrinkage = 1 / (1 + target.information * covariance.compute_sds() ** 2)
            effects = effect_mode * (1 - shrinkage) + effects * jnp.sqrt(shrinkage)
        return parameterization.compute_values(target, others, Position(arguments[1], effects, scales))

    return lax.map(draw_single_chain, (key_data, fixed))


def _draw_small_scales(key: Array, target: HierarchyDensity, others: Values, local_names: frozenset[str]) -> Values:
    """Return scales at which the effects add up to a few degrees of freedom.

    With many columns, scales near 1 would separate the outcomes, and a chain would take very long to return.
    """
    shapes = target.prior.scales.layout.shapes
    log_degrees_of_freedom = 1 + 3 * uniform(key, stream=1)

    def draw_candidate(index: Array) -> Values:
        """The candidates of one chain share their local scales."""
        scales = {}
        for stream, (name, shape) in enumerate(shapes, start=_FIRST_SCALE_STREAM):
            is_local = name in local_names
            draw = 2 * uniform(key, shape, stream=stream if is_local else stream + len(shapes) * index) - 1
            scales[name] = draw * (_LOCAL_SCALE_RADIUS if is_local else _GLOBAL_SCALE_RADIUS)
        return scales

    def score_candidate(index: Array) -> Array:
        _, covariance, log_priors = target.prior.evaluate_scales(draw_candidate(index), others)
        error = jnp.log(target.information @ covariance.compute_sds() ** 2) - log_degrees_of_freedom
        return jnp.nan_to_num(sum(term.sum() for term in log_priors) - 2 * error**2, nan=-jnp.inf)

    return draw_candidate(jnp.argmax(lax.map(score_candidate, jnp.arange(_CANDIDATE_COUNT))))
