"""The fallback rule: NUTS on any continuous sites."""

from jaxgibbs import families
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.nuts import Nuts
from jaxgibbs.model import Model, Structure
from jaxgibbs.model.censoring import get_boundary_flag
from jaxgibbs.model.transforms import build_bijection


def nuts(model: Model, *sites: str) -> Nuts:
    """Build one NUTS update of several sites, for `plan(model, use=[...])`.

    Args:
        model: The model.
        *sites: Names of continuous latent sites.

    Returns:
        The update. Warm-up adapts its step size and its mass matrix.

    Raises:
        ModelError: A site is unknown or discrete, or the model has no log-density.
    """
    structure = model.read_structure()
    structure.validate_latent_names(sites)
    if discrete_sites := [site for site in sites if structure.latents[site].is_discrete]:
        raise ModelError(f"{discrete_sites[0]} is discrete, so NUTS cannot move it.")
    if not model.has_density:
        raise ModelError("NUTS needs a log-density.")
    return build_nuts(structure, sites, "requested")


def build_nuts(structure: Structure, sites: tuple[str, ...], reason: str) -> Nuts:
    log_densities = build_program(families.get_log_density_terms(structure.get_dependent_factors(sites)))
    flag = get_boundary_flag(structure, sites)
    return Nuts.from_density(
        build_bijection(structure, sites), log_densities, build_program(flag) if flag else None, reason
    )
