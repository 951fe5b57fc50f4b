"""The plan of one connected group of sites: a joint block if all have Gibbs updates, or else separate updates."""

from dataclasses import replace
from typing import NamedTuple

from jaxgibbs.distributions import MultivariateProbit
from jaxgibbs.errors import ModelError, UnsupportedBlockError
from jaxgibbs.families import expand_factor
from jaxgibbs.kernels import Update
from jaxgibbs.model import Latent, Structure
from jaxgibbs.planner.blocks import BlockPlanner
from jaxgibbs.planner.cutpoints import CutpointReparameterization, build_cutpoint_kernel, reparameterize_cutpoints
from jaxgibbs.planner.rules.discrete import build_discrete_kernels
from jaxgibbs.planner.rules.expansion import build_expansion_kernel
from jaxgibbs.planner.rules.joint import build_joint_block
from jaxgibbs.planner.rules.truncated_normal import build_truncated_normal_kernel


class GroupPlan(NamedTuple):
    updates: list[Update]
    rejections: dict[str, str]  # for each site that has no Gibbs update, the reason


class _AugmentedModel(NamedTuple):
    structure: Structure  # in which each compound outcome is replaced by simpler factors and an auxiliary site
    auxiliary_sites: list[Latent]
    utility_updates: list[Update]  # of the auxiliary sites that are continuous

    @property
    def discrete_auxiliary_names(self) -> list[str]:
        return [latent.name for latent in self.auxiliary_sites if latent.is_discrete]


def plan_group(structure: Structure, sites: list[str]) -> GroupPlan:
    """Return the updates of `sites`, in sweep order. A rejected site that has none of them needs a fallback."""
    augmented = _augment_compound_outcomes(structure, sites)
    cutpoints = reparameterize_cutpoints(augmented.structure, sites)
    block_sites = [site for site in sites if site not in cutpoints.sites]
    block_sites += cutpoints.location_sites + augmented.discrete_auxiliary_names
    planner = BlockPlanner(cutpoints.structure, block_sites, allow_joint_block=True)
    planner.is_coupled |= bool(augmented.auxiliary_sites or cutpoints.sites)
    planner.apply_rules()
    try:
        updates = _assemble_sweep(augmented, cutpoints, planner)
    except UnsupportedBlockError as error:
        if augmented.utility_updates:
            cause = "; ".join(planner.rejections.values()) or error
            raise ModelError(f"A MultivariateProbit needs Gibbs updates for all that it reads, but {cause}.") from None
        if planner.is_coupled:  # Strongly coupled updates would mix slowly beside a fallback.
            planner = _plan_without_joint_block(structure, sites, planner)
        updates = planner.updates + build_discrete_kernels(structure, planner.unplanned_discrete_sites)
        return GroupPlan(updates, planner.rejections)
    auxiliary_sites = augmented.auxiliary_sites + cutpoints.auxiliary_sites
    # HMC integrates out a site with an exact draw, and the directions of a product with it.
    if planner.is_coupled and not auxiliary_sites and not any(update.is_exact for update in updates):
        updates += filter(None, [build_expansion_kernel(structure, sites)])
    joint_block = build_joint_block(structure, sites, auxiliary_sites, updates) if planner.is_coupled else None
    return GroupPlan([joint_block] if joint_block else updates, planner.rejections)


def _augment_compound_outcomes(structure: Structure, sites: list[str]) -> _AugmentedModel:
    latents = dict(structure.latents)
    factors = dict(structure.factors)
    auxiliary_sites = []
    utility_updates: list[Update] = []
    for factor in structure.get_dependent_factors(sites):
        expansion = expand_factor(factor)
        if factor.distribution_type is MultivariateProbit:
            if expansion is None or factor.inputs - set(sites):
                raise ModelError(
                    f"{factor.name} is a MultivariateProbit, so it must be observed and unweighted, and must not "
                    "depend on a site that has an update in use=."
                )
            utility_updates.append(build_truncated_normal_kernel(factor, expansion.auxiliary_site))
        if expansion:
            del factors[factor.name]
            factors |= {part.name: part for part in expansion.factors}
            latents[expansion.auxiliary_site.name] = expansion.auxiliary_site
            auxiliary_sites.append(expansion.auxiliary_site)
    return _AugmentedModel(replace(structure, latents=latents, factors=factors), auxiliary_sites, utility_updates)


def _assemble_sweep(
    augmented: _AugmentedModel, cutpoints: CutpointReparameterization, planner: BlockPlanner
) -> list[Update]:
    """Return updates for all sites of the augmented model, or reject the group if a site has none.

    Auxiliary sites are drawn first. The model's discrete sites are drawn last, so that the first sweep of a mixture
    conditions on random assignments.
    """
    if unplanned := planner.unplanned_continuous_sites:
        raise UnsupportedBlockError(f"{unplanned[0]} has no Gibbs update")
    cutpoint_updates = [build_cutpoint_kernel(augmented.structure, site) for site in cutpoints.sites]
    discrete_updates = build_discrete_kernels(augmented.structure, planner.unplanned_discrete_sites)
    auxiliary_names = set(augmented.discrete_auxiliary_names)
    auxiliary_updates = [x for x in discrete_updates if x.is_exact and set(x.sites) <= auxiliary_names]
    # An auxiliary site that shares an update with a site of the model has no exact draw.
    if inexact := auxiliary_names.difference(*(update.sites for update in auxiliary_updates)):
        raise UnsupportedBlockError(f"the auxiliary site {min(inexact)} has no exact draw")
    return [
        *augmented.utility_updates,
        *auxiliary_updates,
        *cutpoints.split_updates,
        *planner.updates,
        *cutpoints.merge_updates,
        *cutpoint_updates,
        *(update for update in discrete_updates if update not in auxiliary_updates),
    ]


def _plan_without_joint_block(structure: Structure, sites: list[str], first_attempt: BlockPlanner) -> BlockPlanner:
    planner = BlockPlanner(structure, sites, allow_joint_block=False)
    planner.apply_rules()
    # Report the causes of the first attempt. The other sites had updates in it, so their rejections are consequences.
    if causes := {site: first_attempt.rejections[site] for site in first_attempt.unplanned_continuous_sites}:
        first_cause = next(iter(causes.values()))
        planner.rejections = {site: causes.get(site, first_cause) for site in planner.rejections}
    return planner
