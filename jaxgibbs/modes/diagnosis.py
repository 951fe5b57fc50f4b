"""Explaining, in a warning, why chains disagree."""

from collections.abc import Mapping

import numpy as np

from jaxgibbs.diagnostics.convergence import Diagnosis, format_element_labels
from jaxgibbs.diagnostics.stored_draws import compute_unranked_rhat, flatten_parameters
from jaxgibbs.modes.clusters import cluster_chains, flatten_sites
from jaxgibbs.modes.density import BatchedDensity
from jaxgibbs.modes.symmetry import classify_chains

_MAX_NAMED_REGIONS = 6
_MAX_REGION_RHAT = 2.0  # among the chains of the largest region
_MIN_NAMED_SEPARATION = 4  # in standard deviations


def diagnose_regions(
    draws: Mapping[str, np.ndarray], sites: list[str], density: BatchedDensity | None
) -> Diagnosis | None:
    """Return the symmetry and the separate regions that keep these chains apart, or None if they share one region.

    Args:
        draws: The draws of each site, as [chain, draw, ...].
        sites: The sites that define a region.
        density: If a symmetry can be the cause, the density of the sites in `draws`.
    """
    groups = cluster_chains(flatten_sites(draws, sites))
    if len(groups) == 1:
        return None
    representatives = np.array([group[0] for group in groups])
    symmetry = None
    if density:
        symmetry, classes = classify_chains(density, {site: x[representatives] for site, x in draws.items()})
        if symmetry and len(classes) == 1:
            return Diagnosis(f"{symmetry.describe_cause()} {symmetry.describe_remedy()}", True)
        if symmetry:
            groups = [np.concatenate([groups[index] for index in members]) for members in classes]
            representatives = np.array([group[0] for group in groups])
    largest_region = flatten_parameters(flatten_sites({site: draws[site][groups[0]] for site in sites}, sites))
    if symmetry is None and np.any(compute_unranked_rhat(largest_region) > _MAX_REGION_RHAT):
        return None  # Chains that mix this slowly can be far apart with no barrier between them.
    notes = [f"{len(group)} of {len(draws[sites[0]])} chains" for group in groups]
    regions = name_regions({site: x[representatives] for site, x in draws.items()}, sites, notes)
    subject = f"{symmetry.describe_cause('One')} Apart from that, the chains" if symmetry else "The chains"
    message = f"{subject} are in {len(groups)} separate regions, which may be modes: {regions}."
    return Diagnosis(f"{message} The fraction of chains in a region is not its probability.", symmetry is not None)


def name_regions(draws: Mapping[str, np.ndarray], sites: list[str], notes: list[str]) -> str:
    """Name each region, given as one chain of `draws`, by the parameters that best tell the regions apart."""
    x = flatten_sites(draws, sites)[:_MAX_NAMED_REGIONS].astype(float)
    names = [name for site in sites for name in format_element_labels(site, draws[site].shape[2:])]
    centers = np.median(x, 1)
    widths = x.std(1)
    separations = np.ptp(centers, axis=0) / (widths.min(0) + 1e-30)
    element_count = 2 if np.count_nonzero(separations > _MIN_NAMED_SEPARATION) > 1 else 1
    elements = sorted((-separations).argsort()[:element_count])
    descriptions = [
        ", ".join(f"{names[element]} = {center[element]:.4g} +- {width[element]:.2g}" for element in elements)
        for center, width in zip(centers, widths, strict=True)
    ]
    listed = "; ".join(f"{text} ({note})" for text, note in zip(descriptions, notes, strict=False))
    return listed + "; and others" * (len(notes) > len(descriptions))
