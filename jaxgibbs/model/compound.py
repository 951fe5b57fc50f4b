"""The inner distributions of compound distributions: truncated, censored, ordered, zero-inflated and mixture."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions.discrete import ZeroInflatedLogits, ZeroInflatedProbs

TRUNCATED_TYPES = dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution, dist.TwoSidedTruncatedDistribution
CENSORED_TYPES = dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution
ZERO_INFLATED_TYPES = ZeroInflatedProbs, ZeroInflatedLogits, dist.ZeroInflatedPoisson
MIXTURE_TYPES = dist.MixtureSameFamily, dist.MixtureGeneral


def get_inner_distributions(
    distribution: Any, value: ArrayLike, mask: ArrayLike, batch_shape: tuple[int, ...]
) -> list[tuple[dist.Distribution, Array]]:
    """Return each inner distribution of `distribution`, with the value at which to evaluate it.

    For a mixture, the mixing distribution is first. For a transformed distribution, the base distribution is returned
    only if the transform is `OrderedTransform`. For a truncated or censored one, it is returned only if it is normal.
    """
    distribution_type = type(distribution)
    if distribution_type in TRUNCATED_TYPES + CENSORED_TYPES and type(distribution.base_dist) is dist.Normal:
        return [(distribution.base_dist, jnp.zeros(batch_shape))]
    if distribution_type is dist.TransformedDistribution:
        is_ordered = [type(x) for x in distribution.transforms] == [dist.transforms.OrderedTransform]
        return [(distribution.base_dist, distribution.transforms[0].inv(value))] if is_ordered else []
    if distribution_type not in ZERO_INFLATED_TYPES + MIXTURE_TYPES:
        return []
    event_shape = tuple(distribution.event_shape)
    is_unmasked = jnp.reshape(mask, jnp.shape(mask) + (1,) * len(event_shape))
    value = jnp.broadcast_to(jnp.where(is_unmasked, value, jnp.ones_like(value)), batch_shape + event_shape)
    if distribution_type in ZERO_INFLATED_TYPES:
        return [(distribution.base_dist, value)]
    mixing = distribution.mixing_distribution, jnp.zeros(batch_shape, int)
    if distribution_type is dist.MixtureGeneral:
        return [mixing, *((component, value) for component in distribution.component_distributions)]
    component_shape = (*batch_shape, distribution.mixture_size, *event_shape)
    component_values = jnp.broadcast_to(jnp.expand_dims(value, len(batch_shape)), component_shape)
    return [mixing, (distribution.component_distribution, component_values)]
