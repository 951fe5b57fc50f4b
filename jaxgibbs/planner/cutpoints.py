"""A reparameterization of ordinal cutpoints as a location (the first cutpoint) and offsets from it.

The location acts as an intercept, so it is drawn in the block of the regression coefficients, with the offsets fixed.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.distributions import OrderedProbit
from jaxgibbs.errors import ModelError
from jaxgibbs.families.ordinal import compute_category_weights
from jaxgibbs.graph.power import is_copy
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.custom import ReparameterizationKernel
from jaxgibbs.kernels.slice import SliceKernel
from jaxgibbs.model import Factor, Latent, Structure
from jaxgibbs.planner.rules.slice import build_slice_kernel


@dataclass
class CutpointReparameterization:
    """A model in which auxiliary sites replace the cutpoints.

    Attributes:
        structure: The reparameterized model.
        sites: The cutpoint sites that are replaced.
        location_sites: The auxiliary site that holds the first cutpoint of each.
        auxiliary_sites: The locations and the offsets.
        split_updates: Compute the auxiliary sites from the cutpoints.
        merge_updates: Compute the cutpoints from the auxiliary sites.
    """

    structure: Structure
    sites: list[str] = field(default_factory=list)
    location_sites: list[str] = field(default_factory=list)
    auxiliary_sites: list[Latent] = field(default_factory=list)
    split_updates: list[Update] = field(default_factory=list)
    merge_updates: list[Update] = field(default_factory=list)


def reparameterize_cutpoints(structure: Structure, sites: list[str]) -> CutpointReparameterization:
    """Replace each of `sites` that has an ordered prior and is used only as the cutpoints of observed outcomes.

    Raises:
        ModelError: If cutpoints have a flat prior and the first or last category is empty.
    """
    result = CutpointReparameterization(structure)
    for site in sites:
        prior = result.structure.factors[site]
        children = [factor for factor in result.structure.get_dependent_factors([site]) if factor is not prior]
        if len(prior.value.shape) != 1 or not children or not all(_uses_as_cutpoints(x, site) for x in children):
            continue
        is_flat = _is_flat_and_ordered(prior)
        if is_flat:
            _validate_end_categories(site, children)
        if is_flat or _is_transformed_and_ordered(prior):
            _replace_site(result, site, prior, children)
    return result


def build_cutpoint_kernel(structure: Structure, site: str) -> SliceKernel:
    """Return a slice sampling update of each cutpoint between its neighbors.

    It uses the cutpoints themselves, which are less correlated than their unconstrained coordinates, the log-gaps.
    """
    latent = structure.latents[site]
    ordering_term = trace_function(lambda x: jnp.where(jnp.all(jnp.diff(x) > 0), 0, -jnp.inf), latent.unconstrained)
    untransformed = replace(
        latent, constrained=latent.unconstrained, log_jacobian=ordering_term, unconstrained_from_value=latent.value
    )
    structure = replace(structure, latents=structure.latents | {site: untransformed})
    return build_slice_kernel(structure, site, "parameter", "sliced, in turn", allow_coordinatewise=True)


def _uses_as_cutpoints(factor: Factor, site: str) -> bool:
    if factor.distribution_type not in (dist.OrderedLogistic, OrderedProbit) or not factor.is_observed:
        return False
    cutpoints = factor.parameters["cutpoints"]
    return (
        cutpoints.inputs == {site}
        and is_copy(cutpoints, site)
        and site not in factor.parameters["predictor"].inputs
        and not any(node.inputs for node in (factor.value, factor.mask, factor.weight))
    )


def _is_flat_and_ordered(prior: Factor) -> bool:
    """Return whether the density is constant, and its support check is the same program as `ordered_vector`."""
    if prior.inputs:
        return False
    checks = (
        prior.constraint_checks["value"].is_satisfied,
        trace_function(dist.constraints.ordered_vector, prior.value),
    )
    actual, expected = (jax.tree.structure(build_program(check)) for check in checks)
    return actual == expected  # type: ignore[operator]


def _is_transformed_and_ordered(prior: Factor) -> bool:
    """Return whether the prior is the ordering transform of independent scalars with constant parameters."""
    return (
        prior.distribution_type is dist.TransformedDistribution
        and bool(prior.inner_factors)  # Only the ordering transform is unwrapped into an inner factor.
        and prior.inputs == {prior.name}
        and prior.is_unmasked_and_unweighted
        and prior.inner_factors[0].batch_shape == prior.value.shape
    )


def _validate_end_categories(site: str, children: list[Factor]) -> None:
    for index, ordinal in (0, "first"), (-1, "last"):
        if not any(compute_category_weights(child)[index] for child in children):
            raise ModelError(
                f"The posterior is improper: {site} has a flat prior, and the {ordinal} category of "
                f"{children[0].name} is empty. Give {site} a proper prior, or drop the category."
            )


def _replace_site(result: CutpointReparameterization, site: str, prior: Factor, children: list[Factor]) -> None:
    structure = result.structure
    value = structure.latents[site].value
    location = Latent.make_auxiliary(f"{site}[0]", ())
    offsets = Latent.make_auxiliary(f"{site} (gaps)", value.shape)
    # The offsets are never sampled. This map only spreads their reference values apart.
    offsets = replace(offsets, constrained=trace_function(lambda x: x + np.arange(len(x)), offsets.unconstrained))
    merged = trace_function(jnp.add, location.value, offsets.value)
    factors = {name: factor for name, factor in structure.factors.items() if factor is not prior}
    for child in children:
        parameters = {
            "predictor": trace_function(jnp.subtract, child.parameters["predictor"], location.value),
            "cutpoints": substitute_nodes(child.parameters["cutpoints"], {value: offsets.value}),
        }
        log_density = substitute_nodes(child.log_density, {value: merged})
        factors[child.name] = replace(child, parameters=parameters, log_density=log_density)
    factors[location.name] = _build_location_prior(prior, location)

    latents = {name: latent for name, latent in structure.latents.items() if name != site}
    latents |= {location.name: location, offsets.name: offsets}
    split = trace_function(lambda x: {location.name: x[0], offsets.name: x - x[0]}, value)
    result.structure = replace(structure, latents=latents, factors=factors)
    result.sites.append(site)
    result.location_sites.append(location.name)
    result.auxiliary_sites += [location, offsets]
    result.split_updates.append(ReparameterizationKernel((location.name, offsets.name), build_program(split)))
    result.merge_updates.append(ReparameterizationKernel((site,), build_program({site: merged})))


def _build_location_prior(prior: Factor, location: Latent) -> Factor:
    """Return the prior of the first cutpoint, which the ordering transform leaves unchanged."""
    if not prior.inputs:
        return replace(prior, name=location.name, value=location.value)
    (base,) = prior.inner_factors

    def take_first_row(parameters: dict[str, Array], log_density: Array) -> tuple[dict[str, Array], Array]:
        return {name: jnp.broadcast_to(x, base.batch_shape)[0] for name, x in parameters.items()}, log_density[0]

    broadcast_location = trace_function(lambda x: jnp.broadcast_to(x, base.batch_shape), location.value)
    rows = substitute_nodes(base.log_density, {base.value: broadcast_location})
    parameters, log_density = trace_function(take_first_row, base.parameters, rows)
    return replace(
        base, name=location.name, batch_shape=(), value=location.value, parameters=parameters, log_density=log_density
    )
