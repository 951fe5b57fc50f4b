"""The rule that combines the Gibbs updates of a connected group of sites into a joint block."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxgibbs import families
from jaxgibbs.adaptation.cost import estimate_joint_costs, estimate_update_cost
from jaxgibbs.adaptation.schedule import SchedulePolicy
from jaxgibbs.graph.chains_last import prefers_chains_last
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.base import Update
from jaxgibbs.kernels.discrete.base import DiscreteKernel
from jaxgibbs.kernels.expansion import ExpansionKernel
from jaxgibbs.kernels.joint.block import JointBlock
from jaxgibbs.kernels.joint.density import MarginalDensity
from jaxgibbs.kernels.joint.hmc import INITIAL_SCHEDULE, JointHMC
from jaxgibbs.kernels.joint.roots import MAX_DENSE_DIMENSION
from jaxgibbs.kernels.multilevel.block import MultilevelBlock
from jaxgibbs.kernels.spike_slab import SpikeSlabKernel
from jaxgibbs.kernels.truncated_normal import TruncatedNormalKernel
from jaxgibbs.model import Latent, Structure
from jaxgibbs.model.censoring import get_boundary_barriers
from jaxgibbs.model.transforms import SiteBijection, build_bijection

_MAX_HIERARCHY_DIMENSION = 256  # Beyond this, a hierarchy's collapsed Gibbs sweep alone is more efficient.
_MIN_ARROWHEAD_DIMENSION = 32
_MIN_SLOW_SCALE_COST = 1e6  # Below this, a whole run spends less on the scales than HMC takes to compile.
# Beside a hierarchy, Gibbs gets about as much time as HMC, which is slow where a scale is near 0.
_HIERARCHY_POLICY = SchedulePolicy(tolerance=0.4)


def is_joint_block_faster(structure: Structure, block: MultilevelBlock) -> bool:
    """Return whether a hierarchy is small, and has so many scales that updating them one at a time is slow."""
    is_small = structure.make_layout(block.sites).size <= _MAX_HIERARCHY_DIMENSION
    return is_small and block.scale_update_cost > max(_MIN_SLOW_SCALE_COST, _estimate_total_cost([block]))


def build_joint_block(
    structure: Structure, sites: list[str], auxiliaries: Sequence[Latent], parts: Sequence[Update]
) -> JointBlock | None:
    """Return the block, or None if it would have no HMC kernel, auxiliary site or parameter expansion.

    Args:
        structure: The model without the auxiliary sites.
        sites: The connected group.
        auxiliaries: Sites that exist only inside the block.
        parts: The Gibbs updates of `sites` and `auxiliaries`, in order.
    """
    hmc = _build_hmc(structure, sites, parts)
    if hmc is None and not auxiliaries and not any(isinstance(part, ExpansionKernel) for part in parts):
        return None
    return JointBlock(
        tuple(sites),
        tuple((latent.name, jax.ShapeDtypeStruct(latent.value.shape, latent.value.dtype)) for latent in auxiliaries),
        tuple(part.restrict_kernels("gibbs") if hmc else part for part in parts),
        hmc,
        INITIAL_SCHEDULE,
        reason="a marginal move, and in turn:" if hmc else "in turn:",
    )


def _build_hmc(structure: Structure, sites: list[str], parts: Sequence[Update]) -> JointHMC | None:
    """Return None if a site outside the group changes its density, or if a part mixes better alone."""
    factors = structure.get_dependent_factors(sites)
    site_updates = [part for part in parts if part.sites[0] in sites]
    summed: list[Update] = [part for part in site_updates if isinstance(part, DiscreteKernel)]
    hierarchies = [part for part in parts if isinstance(part, MultilevelBlock)]
    if any(isinstance(part, SpikeSlabKernel | TruncatedNormalKernel) for part in parts):
        return None
    if any(part.is_shrinkage for part in hierarchies):
        return None
    if any(factor.inputs - set(sites) for factor in factors) or not all(part.is_exact for part in summed):
        return None
    if not summed and len(site_updates) == len(parts) and (exact := [part for part in parts if part.is_exact]):
        summed = [max(exact, key=lambda part: structure.make_layout(part.sites).size)]
    summed_sites = {site for part in summed for site in part.sites}
    continuous_sites = [site for site in sites if site not in summed_sites]
    if not continuous_sites:
        return None
    bijection = build_bijection(structure, continuous_sites)
    dimension = bijection.layout.size
    if (summed and dimension > MAX_DENSE_DIMENSION) or (hierarchies and dimension > _MAX_HIERARCHY_DIMENSION):
        return None

    terms = families.get_log_density_terms(factor for factor in factors if not factor.inputs & summed_sites)
    chains_last_terms = [term for term in terms if prefers_chains_last(term)]
    other_terms = [term for term in terms if term not in chains_last_terms]
    density = MarginalDensity(
        bijection,
        build_program(other_terms + get_boundary_barriers(structure, continuous_sites)),
        build_program(chains_last_terms) if chains_last_terms else None,
        tuple(summed),
    )
    dense_indices = None if summed else _find_dense_indices(structure, bijection, terms)
    dense_count = dimension if dense_indices is None else len(dense_indices)
    costs = estimate_joint_costs(
        gibbs=_estimate_total_cost(parts) + sum(part.scale_update_cost for part in hierarchies),
        marginalization=_estimate_total_cost(summed),
        row_count=sum(math.prod(term.shape) for term in terms),
        root_entry_count=min(dimension, MAX_DENSE_DIMENSION) * min(dense_count, MAX_DENSE_DIMENSION),
    )
    return JointHMC.from_density(density, dense_indices, costs, _HIERARCHY_POLICY if hierarchies else SchedulePolicy())


def _find_dense_indices(structure: Structure, bijection: SiteBijection, terms: Sequence[Node]) -> np.ndarray | None:
    """If one site has most of the coordinates, and they are independent given the others, return those others."""
    all_indices = np.arange(bijection.layout.size, dtype=np.int32)
    for site, indices in zip(bijection.sites, bijection.layout.unflatten_vector(all_indices).values(), strict=True):
        if indices.size > max(_MIN_ARROWHEAD_DIMENSION, 2 * len(all_indices) / 3) and structure.latents[site].is_real:
            patterns = (compute_dependency_pattern(term, site) for term in terms if site in term.inputs)
            if all(pattern is not None and pattern.shape[-1] == 1 for pattern in patterns):
                return np.setdiff1d(all_indices, indices)
    return None


def _estimate_total_cost(updates: Sequence[Update]) -> float:
    return sum(estimate_update_cost(update.cost_per_step or 0, is_exact=update.is_exact) for update in updates)
