"""Stateless updates that run a traced function of a PRNG key and the values of the sites."""

import jax
import numpy as np
from jax import Array

from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.pytree import host_field, pytree, static

KEY_INPUT = make_input("(key)", (2,), np.dtype(np.uint32))  # the graph input that receives the PRNG key data


@pytree
class ConditionalKernel(StatelessUpdate):
    """A user-defined update. `sampler` maps the values of all sites and `KEY_INPUT` to new values of `site_names`."""

    site_names: tuple[str, ...] = static()
    sampler: Program
    reason: str = host_field(default="")

    title = "by hand"
    cost_per_step = 0

    @property
    def sites(self) -> tuple[str, ...]:
        return self.site_names

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        return values | self.sampler(values | {KEY_INPUT.name: jax.random.key_data(key)}), state


@pytree
class PredictiveKernel(ConditionalKernel):
    """A draw from the prior of a site on which no other factor depends."""

    title = "predictive"


@pytree
class ReparameterizationKernel(ConditionalKernel):
    """A deterministic map between a site and the auxiliary sites that replace it inside a joint block."""

    title = "reparameterization"
