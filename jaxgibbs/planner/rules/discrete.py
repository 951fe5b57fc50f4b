"""The choice between the rules for discrete sites."""

import math
from collections.abc import Mapping

import numpy as np

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.custom import PredictiveKernel
from jaxgibbs.kernels.discrete.base import DiscreteKernel
from jaxgibbs.model import Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.markov_blanket import MarkovBlanket
from jaxgibbs.planner.rules.enumeration import build_enumeration_kernel
from jaxgibbs.planner.rules.ffbs import build_ffbs_kernel


def build_discrete_kernels(structure: Structure, sites: list[str]) -> list[Update]:
    """Return an update for each connected group of the discrete `sites`, and a no-op for each site of size 0."""
    empty_sites = {x: structure.latents[x].value for x in sites if not math.prod(structure.latents[x].value.shape)}
    groups = structure.find_connected_components(site for site in sites if site not in empty_sites)
    reference_values = compute_reference_values(structure) if groups else {}
    return [
        *(PredictiveKernel((x,), build_program({x: value}), "it has no elements") for x, value in empty_sites.items()),
        *(build_discrete_kernel(structure, group, reference_values) for group in groups),
    ]


def build_discrete_kernel(
    structure: Structure, sites: list[str], reference_values: Mapping[str, np.ndarray]
) -> DiscreteKernel:
    """Return the update of one connected group of discrete sites."""
    blanket = MarkovBlanket.from_sites(structure, sites)
    try:
        return build_ffbs_kernel(blanket)
    except UnsupportedBlockError:
        return build_enumeration_kernel(blanket, reference_values)
