"""Detection of results that depend on a censored value, which represents all values beyond a floating-point limit."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxgibbs import families
from jaxgibbs.graph.program import build_program
from jaxgibbs.model import Structure
from jaxgibbs.model.censoring import move_from_boundaries
from jaxgibbs.posterior.simulation import evaluate_program_batch, thin_draws

_CHECKED_DRAW_COUNT = 256
_TOLERANCE = 0.05  # in log-density, or in standard deviations of a deterministic site


def estimate_distorted_fractions(structure: Structure, draws: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Estimate how often moving a censored value off its limit changes a site that depends on it.

    Args:
        structure: The model.
        draws: The stored sites, as [chain, draw, ...]. A site that depends on an unstored site is not checked.

    Returns:
        A mapping from the description of each distortion to the fraction of draws that it affects.
    """
    censored_sites = [site for site, latent in structure.latents.items() if latent.is_near_boundary and site in draws]
    if not censored_sites:
        return {}
    subsample = thin_draws({site: x for site, x in draws.items() if site in structure.latents}, _CHECKED_DRAW_COUNT)
    values = {site: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for site, x in subsample.items()}
    values = {site: x.astype(structure.latents[site].value.dtype) for site, x in values.items()}
    fractions = {}
    for site in censored_sites:
        shifted = move_from_boundaries(structure.factors[site], values[site])
        if np.array_equal(shifted, values[site]):
            continue
        densities = {
            x.name: families.analyze_factor(x).log_density
            for x in structure.get_dependent_factors([site])
            if x.name != site
        }
        nodes = {name: node for name, node in structure.deterministics.items() if name in draws} | densities
        program = build_program({name: x for name, x in nodes.items() if site in x.inputs and x.inputs <= set(values)})
        original, perturbed = (
            jax.device_get(evaluate_program_batch(program, x)) for x in (values, values | {site: shifted})
        )
        for name, x in original.items():
            with np.errstate(all="ignore"):
                x = x.reshape(len(x), -1).astype(float)
                changes = np.abs(perturbed[name].reshape(x.shape) - x) / (1 if name in densities else x.std(0))
            if fraction := float(np.mean(np.any(changes > _TOLERANCE, 1))):
                fractions[f"draws of {site} at a floating-point limit that distort {name}"] = fraction
    return fractions
