"""The log-likelihood for leave-one-out, with a discrete site that has an element for each unit summed out.

Importance sampling cannot recover a value of such a site that an observation excludes: one detection proves that a
location is occupied in every draw. With z summed out, the term of the observation i in the unit u is

    p(y_i | y_-i, theta) = sum_z p(z_u = z, y_u | theta) / sum_z p(z_u = z, y_u without y_i | theta).
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxgibbs import families
from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.model import Factor, Structure
from jaxgibbs.posterior.simulation import map_draws_to_array
from jaxgibbs.pytree import pytree, static

_MAX_VALUE_COUNT = 256  # The densities are evaluated once for each value of an element.


@pytree
class MarginalLikelihood:
    """The terms of the factor `outcome`, with the latent `site` summed out."""

    site: str = static()
    outcome: str = static()
    log_densities: Program  # of every factor that depends on `site`
    row_units: dict[str, Array]  # for each row of each factor, the flat index of its element of `site`, or -1
    event_units: Array  # the same for each event of `outcome`
    candidates: Array  # [value, *site_shape]
    is_in_support: Array  # [value, element]

    def compute_log_likelihood(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the log-likelihood as [chain, draw, event]."""
        element_count = len(self.candidates) * sum(units.size for units in self.row_units.values())
        on_device = jax.device_put(self)
        return map_draws_to_array(lambda values: _evaluate_batch(on_device, values), draws, element_count)


def build_marginal_likelihood(structure: Structure, outcome: Factor, event_count: int) -> MarginalLikelihood | None:
    """Sum out the largest discrete parent of `outcome` whose elements are conditionally independent, if any."""
    latents = [x for name, x in structure.latents.items() if name in outcome.inputs and x.bounds]
    for latent in () if outcome.is_weighted else sorted(latents, key=lambda x: -math.prod(x.value.shape)):
        lower, upper = latent.get_integer_bounds()
        if not lower.size or (upper - lower).max() >= _MAX_VALUE_COUNT:
            continue
        factors = structure.get_dependent_factors([latent.name])
        patterns = {factor.name: compute_dependency_pattern(factor.log_density, latent.name) for factor in factors}
        row_units = {name: x.ravel() for name, x in patterns.items() if x is not None and x.shape[-1] == 1}
        if len(row_units) < len(factors):
            continue
        units = row_units[outcome.name].reshape(event_count, -1)
        if np.any(units != units[:, :1]):
            continue
        values = np.add.outer(np.arange((upper - lower).max() + 1), lower)
        arrays = row_units, units[:, 0], np.minimum(values, upper).astype(latent.value.dtype)
        log_densities = build_program({factor.name: families.analyze_factor(factor).log_density for factor in factors})
        is_in_support = (values <= upper).reshape(len(values), -1)
        return MarginalLikelihood(latent.name, outcome.name, log_densities, *jax.device_put((*arrays, is_in_support)))
    return None


@jit_low_optimization
def _evaluate_batch(marginal: MarginalLikelihood, values: dict[str, Array]) -> Array:
    return jax.vmap(lambda x: _evaluate_draw(marginal, x))(values)


def _evaluate_draw(marginal: MarginalLikelihood, values: dict[str, Array]) -> Array:
    unit_count = marginal.is_in_support.shape[1]
    event_count = len(marginal.event_units)

    def evaluate_candidate(candidate: Array, is_in_support: Array) -> tuple[Array, Array, Array]:
        """Return each event's log-density, and the log-density of its unit with and without that event."""
        rows = marginal.log_densities(values | {marginal.site: candidate})
        # Terms of -inf are counted separately, since they cannot be subtracted from a sum.
        terms = {name: jnp.stack([jnp.where(x > -jnp.inf, x, 0), ~(x > -jnp.inf)], -1) for name, x in rows.items()}
        unit_terms = jnp.stack([jnp.zeros(unit_count), ~is_in_support], -1)
        for name, units in marginal.row_units.items():
            unit_terms += jax.ops.segment_sum(terms[name].reshape(-1, 2), units, unit_count)
        event_terms = terms[marginal.outcome].reshape(event_count, -1, 2).sum(1)
        with_event = unit_terms[marginal.event_units]
        return _merge_terms(event_terms), _merge_terms(with_event), _merge_terms(with_event - event_terms)

    conditional, with_event, without_event = jax.vmap(evaluate_candidate)(marginal.candidates, marginal.is_in_support)
    return jnp.where(marginal.event_units < 0, conditional[0], logsumexp(with_event, 0) - logsumexp(without_event, 0))


def _merge_terms(terms: Array) -> Array:
    """Convert pairs of a finite sum and a count of -inf terms to log-densities."""
    return jnp.where(terms[..., 1] > 0, -jnp.inf, terms[..., 0])
