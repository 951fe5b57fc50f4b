"""Parameter expansion: moves along the directions in which a product of sites leaves the likelihood unchanged.

In `ability * slope + difficulty`, the abilities can grow while the slopes shrink, or shift while the difficulties
compensate. Only the priors restrain those directions, so updates of one factor given the other cross them slowly. Each
direction is a group of transformations, and its element is drawn with the group's Jacobian (Liu and Sabatti 2000).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.kernels.hmc import select_tree
from jaxgibbs.kernels.slice import MAX_SHRINK_COUNT, sample_slice, sum_differences
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random.keys import fold_in

_SLICE_WIDTH = 2.0  # in the logarithm of a scale, or in standard deviations of the shifted site's elements


class Rescaling(NamedTuple):
    """Multiplies each site by exp(exponent * step)."""

    exponents: tuple[tuple[str, int], ...]

    @property
    def sites(self) -> list[str]:
        return [site for site, _ in self.exponents]

    def transform_sites(self, values: Mapping[str, Any], step: Any) -> dict[str, Any]:
        return {site: values[site] * math.e ** (exponent * step) for site, exponent in self.exponents}

    def compute_log_jacobian(self, values: Values, step: Array) -> Array:
        return step * sum(exponent * values[site].size for site, exponent in self.exponents)


class Translation(NamedTuple):
    """Adds a shift to `site`, and `sign` times the shift to `compensator`, multiplied by `coefficient` if it is set."""

    site: str
    compensator: str
    sign: int
    coefficient: str | None

    @property
    def sites(self) -> list[str]:
        return [self.site, self.compensator]

    def transform_sites(self, values: Mapping[str, Any], step: Any) -> dict[str, Any]:
        shift = step * values[self.site].std()  # No translation changes this unit.
        change = self.sign * shift * (values[self.coefficient] if self.coefficient else 1)
        return {self.site: values[self.site] + shift, self.compensator: values[self.compensator] + change}

    def compute_log_jacobian(self, values: Values, step: Array) -> Array:
        return jnp.zeros(())


class Reflection(NamedTuple):
    """Negates the sites. It has no step, so it is a plain Metropolis proposal."""

    sites: tuple[str, ...]

    def transform_sites(self, values: Mapping[str, Any], step: Any) -> dict[str, Any]:
        return {site: -values[site] for site in self.sites}

    def compute_log_jacobian(self, values: Values, step: Array) -> Array:
        return jnp.zeros(())


type Transformation = Rescaling | Translation | Reflection


@pytree
class ExpansionKernel(StatelessUpdate):
    """Slice-samples each transformation under the priors alone, and corrects for the likelihood by a Metropolis test.

    The test accepts if the likelihood is invariant, and keeps the update exact if it is not.
    """

    transformations: tuple[Transformation, ...] = static()
    log_priors: Program
    log_likelihoods: Program
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    title = "parameter expansion"

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(site for x in self.transformations for site in x.sites))

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        def move_along(index: Array, moved: Values) -> Values:
            current = values | moved
            initial_priors = self.log_priors(current)

            def transform_values(step: Array) -> tuple[Values, Array]:
                results = [
                    (moved | x.transform_sites(current, step), x.compute_log_jacobian(current, step))
                    for x in self.transformations
                ]
                return jax.tree.map(lambda *cases: lax.select_n(index, *cases), *results)

            def compute_prior_ratio(step: Array) -> Array:
                proposal, log_jacobian = transform_values(step)
                return sum_differences(self.log_priors(current | proposal), initial_priors) + log_jacobian

            is_reflection = jnp.array([isinstance(x, Reflection) for x in self.transformations])[index]
            shrink_count = jnp.where(is_reflection, 0, MAX_SHRINK_COUNT)
            step = sample_slice(key, compute_prior_ratio, jnp.zeros(()), jnp.asarray(_SLICE_WIDTH), index, shrink_count)
            proposal, _ = transform_values(step)
            log_ratio = sum_differences(self.log_likelihoods(current | proposal), self.log_likelihoods(current))
            log_ratio += jnp.where(is_reflection, compute_prior_ratio(step), 0)
            return select_tree(jnp.log(uniform(fold_in(key, 1), stream=index)) < log_ratio, proposal, moved)

        initial = {site: values[site] for site in self.sites}
        return values | lax.fori_loop(jnp.int32(0), jnp.int32(len(self.transformations)), move_along, initial), state
