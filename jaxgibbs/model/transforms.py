"""The bijection between the values of latent sites and an unconstrained vector."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.model.structure import Structure
from jaxgibbs.pytree import pytree, static


@pytree
class SiteBijection:
    """A bijection from an unconstrained vector to some latent sites. A site's support may depend on earlier sites.

    Attributes:
        sites: The names of the sites, in the model's order.
        layout: The layout of the vector, by the name of each site's `Latent.unconstrained` input.
        forward_programs: For each site, the program that returns its value and its log-Jacobian.
        inverse_program: The program that returns the unconstrained coordinates of every site.
    """

    sites: tuple[str, ...] = static()
    layout: Layout
    forward_programs: tuple[Program, ...]
    inverse_program: Program

    def constrain_vector(self, vector: Array, other_values: Mapping[str, Array]) -> tuple[dict[str, Array], Array]:
        """Return the sites' values and the total log-Jacobian. Their supports may depend on `other_values`."""
        values, log_jacobians = self.constrain_sites(self.layout.unflatten_vector(vector), other_values)
        return values, sum((terms.sum() for terms in log_jacobians), jnp.zeros(()))

    def constrain_sites(
        self, unconstrained_values: Mapping[str, Array], other_values: Mapping[str, Array]
    ) -> tuple[dict[str, Array], list[Array]]:
        """Return the sites' values and each site's log-Jacobian terms, from an unflattened vector."""
        inputs = {**other_values, **unconstrained_values}
        log_jacobians = []
        for site, program in zip(self.sites, self.forward_programs, strict=True):
            inputs[site], log_jacobian = program(inputs)
            log_jacobians.append(log_jacobian)
        return {site: inputs[site] for site in self.sites}, log_jacobians

    def unconstrain_values(self, values: Mapping[str, Array]) -> Array:
        return self.layout.flatten_values(self.inverse_program(values))


def build_bijection(structure: Structure, sites: Iterable[str]) -> SiteBijection:
    """Return the bijection for the latent `sites`. It orders them as the model does."""
    names = set(sites)
    latents = [latent for name, latent in structure.latents.items() if name in names]
    return SiteBijection(
        tuple(latent.name for latent in latents),
        Layout(tuple((latent.unconstrained.name, latent.unconstrained.shape) for latent in latents)),
        tuple(build_program((latent.constrained, latent.log_jacobian)) for latent in latents),
        build_program({latent.unconstrained.name: latent.unconstrained_from_value for latent in latents}),
    )


def compute_reference_values(structure: Structure, radius: float = 0.0) -> dict[str, np.ndarray]:
    """Return a reproducible value inside the support of every latent site.

    Unconstrained coordinates are uniform in [-radius, radius], and integer sites are random within their bounds.
    """
    latents = structure.latents
    if not radius and all(latent.is_real for latent in latents.values()):
        return {name: np.zeros(latent.value.shape, latent.value.dtype) for name, latent in latents.items()}
    bijection = build_bijection(structure, latents)
    rng = np.random.default_rng(0)
    values = jax.device_get(_constrain_vector(bijection, rng.uniform(-radius, radius, bijection.layout.size)))
    return values | {name: x.sample_initial_integers(rng, 1)[0] for name, x in latents.items() if x.bounds}


@jit_low_optimization
def _constrain_vector(bijection: SiteBijection, vector: Array) -> dict[str, Array]:
    return bijection.constrain_vector(vector, {})[0]
