"""The map between the user's sites, centered or not, and the position on which a hierarchy's kernels run."""

import jax.numpy as jnp

from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.pytree import pytree, static


@pytree
class Parameterization:
    sites: tuple[str, ...] = static()  # in the model's order
    fixed_layout: Layout
    to_deviations: dict[str, Program]  # for each effect site
    to_sites: dict[str, Program]

    def compute_position(self, target: HierarchyDensity, values: Values) -> Position:
        arrays = target.arrays
        effects = target.effects.flatten_values({site: program(values) for site, program in self.to_deviations.items()})
        offset = arrays.center + arrays.basis @ arrays.join_dense(jnp.zeros(arrays.fixed_count), effects)
        fixed = arrays.inverse_basis @ (self.fixed_layout.flatten_values(values) - offset)
        return Position(fixed, effects, target.prior.scales.inverse_program(values))

    def compute_values(self, target: HierarchyDensity, others: Values, position: Position) -> Values:
        """Return `others` with the hierarchy's sites at `position`."""
        arrays = target.arrays
        values = target.prior.evaluate_scales(position.scales, others)[0]
        fixed = arrays.center + arrays.basis @ arrays.join_dense(position.fixed, position.effects)
        values |= self.fixed_layout.unflatten_vector(fixed)
        deviations = target.effects.unflatten_vector(position.effects)
        for site in filter(deviations.__contains__, self.sites):  # A site's prior mean may read the sites before it.
            values[site] = self.to_sites[site](values | {site: deviations[site]})
        return values
