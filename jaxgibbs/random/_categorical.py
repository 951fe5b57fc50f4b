"""Reductions and categorical draws over a few categories, for many variables at once. Categories are on axis 0."""

import itertools
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

# Up to this many categories, a reduction is unrolled: XLA fuses elementwise operations, but not a reduction.
_MAX_UNROLLED_CATEGORIES = 12


def reduce_max(logits: Array) -> Array:
    """Return the maximum over axis 0."""
    return logits.max(0) if len(logits) > _MAX_UNROLLED_CATEGORIES else reduce(jnp.maximum, logits)


def reduce_logsumexp(logits: Array) -> Array:
    """Return log(sum(exp(logits))) over axis 0."""
    maximum = lax.stop_gradient(reduce_max(logits))
    if len(logits) > _MAX_UNROLLED_CATEGORIES:
        return maximum + jnp.log(jnp.exp(logits - maximum).sum(0))
    return maximum + jnp.log(sum(jnp.exp(row - maximum) for row in logits))


def select_category(weights: Array, fraction: Array) -> tuple[Array, Array]:
    """Invert the categorical CDF, and return the category index and the total weight.

    The weights are summed sequentially, so a category of weight 0 adds exactly 0 and is never selected.

    Args:
        weights: Unnormalized probabilities, of shape [category, ...].
        fraction: Uniform variates in (0, 1), of shape [...].
    """
    if len(weights) > _MAX_UNROLLED_CATEGORIES:
        total, cumulative = lax.scan(lambda total, row: (total + row, total + row), jnp.zeros_like(fraction), weights)
        return jnp.sum(cumulative < fraction * total, 0, jnp.int32), total
    *partial_sums, total = itertools.accumulate(weights)
    is_passed = ((partial_sum < fraction * total).astype(jnp.int32) for partial_sum in partial_sums)
    return sum(is_passed, jnp.zeros(total.shape, jnp.int32)), total
