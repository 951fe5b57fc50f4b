"""Helpers for compound distributions, which factorize into simple ones given an auxiliary site."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor, Latent
from jaxgibbs.model.factors import build_factor


class Expansion(NamedTuple):
    """Factors that replace a compound one. Integrating `auxiliary_site` out of them gives the original factor."""

    auxiliary_site: Latent
    factors: list[Factor]


def build_auxiliary_prior(
    site: Latent, build_distribution: Callable[..., dist.Distribution], parameters: dict[str, Node], mask: Node
) -> Factor:
    """Return the factor that gives `site` the distribution `build_distribution(**parameters)` in the unmasked rows."""

    def trace_factor(value: Array, parameters: dict[str, Array], mask: Array) -> Factor:
        return build_factor(
            site.name, build_distribution(**parameters, validate_args=False).mask(mask), value, None, False
        )

    return trace_function(trace_factor, site.value, parameters, mask)


def mask_inner_factor(inner_factor: Factor, name: str, is_active: Node) -> Factor:
    """Return a copy of `inner_factor`, called `name`, that contributes only in the rows where `is_active` is true."""
    mask, log_density = trace_function(
        lambda is_active, mask, log_density: (is_active & mask, jnp.where(is_active, log_density, 0)),
        is_active,
        inner_factor.mask,
        inner_factor.log_density,
    )
    return replace(inner_factor, name=name, mask=mask, log_density=log_density)
