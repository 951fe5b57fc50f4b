"""The log-density of a group of continuous sites, with the sites that have exact draws integrated out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxgibbs.graph.chains_last import sum_chains_last
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.kernels.slice import sum_differences
from jaxgibbs.model.transforms import SiteBijection
from jaxgibbs.pytree import pytree
from jaxgibbs.random.keys import fold_in

_MAX_BASELINE = 1e6  # A row of larger magnitude at the center is far from its typical value.


@pytree
class MarginalDensity:
    """A density on the vector of unconstrained coordinates.

    Attributes:
        bijection: The map from that vector to the continuous sites.
        terms: The log-densities that read no site of `summed`.
        chains_last_terms: More of those, which are faster with the chains on the last axis.
        summed: The exact updates whose sites are integrated out.
    """

    bijection: SiteBijection
    terms: Program
    chains_last_terms: Program | None
    summed: tuple[Update, ...]

    def evaluate_rows(self, position: Array, values: Values) -> tuple[list[Array], Values]:
        """Return all log-density terms except `chains_last_terms`, starting with `terms`, and the sites' values."""
        unconstrained = self.bijection.layout.unflatten_vector(position)
        site_values, log_jacobians = self.bijection.constrain_sites(unconstrained, values)
        values = values | site_values
        evidence = [term for update in self.summed for term in update.compute_log_evidence(values)]
        return [*self.terms(values), *log_jacobians, *evidence], site_values

    def redraw_summed(self, key: Array, values: Values) -> Values:
        """Draw the sites that are integrated out, given the others."""
        for index, update in enumerate(self.summed):
            update_key = fold_in(key, index)
            values, _ = update.step(update_key, values, update.init(update_key, values))
        return values

    def build_log_density(self, center: Array, values: Values) -> Callable[[Array], Array]:
        """Return the log-density relative to `center`. Each row is differenced first, so that float32 can sum many."""
        rows, center_values = self.evaluate_rows(center, values)
        baselines, chains_last_baselines = jax.tree.map(
            lambda x: jnp.where(jnp.abs(x) < _MAX_BASELINE, x, 0),
            (rows, self.chains_last_terms and self.chains_last_terms(center_values)),
        )

        def compute_log_density(position: Array) -> Array:
            rows, site_values = self.evaluate_rows(position, values)
            total = sum_differences(rows, baselines)
            if self.chains_last_terms:
                total += sum_chains_last(self.chains_last_terms, chains_last_baselines, site_values)
            return total

        return compute_log_density
