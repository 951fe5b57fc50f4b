"""The order in which the rules are tried on one connected group of sites."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import AugmentedForm, GaussianForm, GaussianLikelihood, SupportedForm
from jaxgibbs.kernels import Update
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.hierarchies import find_hierarchies
from jaxgibbs.planner.reasons import find_fallback_reason
from jaxgibbs.planner.rules.affine_sites import find_multipliers, find_rejection_reason
from jaxgibbs.planner.rules.conjugate import build_conjugate_kernel
from jaxgibbs.planner.rules.gaussian import build_affine_block_kernel, get_supported_forms, partition_affine_blocks
from jaxgibbs.planner.rules.joint import is_joint_block_faster
from jaxgibbs.planner.rules.multilevel import build_multilevel_block
from jaxgibbs.planner.rules.slice import build_parameter_kernel, build_slice_kernel
from jaxgibbs.planner.rules.spike_slab import build_spike_slab_kernel
from jaxgibbs.planner.rules.wishart import build_wishart_kernel

CONJUGATE_RULES = (build_conjugate_kernel, build_wishart_kernel)  # No prior is accepted by more than one.
# From this many rows of a scale mixture, slice sampling its scale takes most of the time of a sweep.
_MIN_COUPLED_ROWS = 256


class BlockPlanner:
    """Applies the rules to the sites of one connected group. Discrete sites that no rule claims are left to the caller.

    Attributes:
        allow_joint_block: Whether the updates may become a joint block. If not, the coefficients of a Gaussian block
            must not depend on a continuous site that is still unplanned.
        updates: The updates so far, in sweep order.
        rejections: For each continuous site with no Gibbs update, the reason.
        is_coupled: Whether the updates depend on each other so strongly that a joint block is worth its compilation.
    """

    def __init__(self, structure: Structure, sites: list[str], *, allow_joint_block: bool) -> None:
        self.allow_joint_block = allow_joint_block
        self.updates: list[Update] = []
        self.rejections: dict[str, str] = {}
        self._structure = structure
        self._sites = sites
        self._forms = {name: families.analyze_factor(factor).form for name, factor in structure.factors.items()}
        self._multilevel_rejections: dict[str, str] = {}
        self._has_discrete_sites = any(structure.latents[site].is_discrete for site in sites)
        factors = structure.get_dependent_factors(sites)
        self.is_coupled = self._has_discrete_sites or any(map(self._is_coupling_factor, factors))

    def apply_rules(self) -> None:
        """Run the steps in order of preference. Each considers only the sites that the earlier ones left."""
        self._plan_spike_and_slab()
        self._plan_multilevel_blocks()
        self._plan_conjugate_sites()
        self._plan_gaussian_blocks()
        self._plan_scales_and_parameters()
        self._explain_rejections()
        self._plan_slice_fallbacks()

    @property
    def unplanned_continuous_sites(self) -> list[str]:
        return [site for site in self._unplanned_sites if not self._structure.latents[site].is_discrete]

    @property
    def unplanned_discrete_sites(self) -> list[str]:
        return [site for site in self._unplanned_sites if self._structure.latents[site].is_discrete]

    def _plan_spike_and_slab(self) -> None:
        for indicator in self.unplanned_discrete_sites:
            sites = self.unplanned_continuous_sites
            with suppress(UnsupportedBlockError):
                kernel = build_spike_slab_kernel(self._structure, self._forms, indicator, sites, self._reference_values)
                self.updates.append(kernel)

    def _plan_multilevel_blocks(self) -> None:
        hierarchies, self._multilevel_rejections = find_hierarchies(self._structure, self._forms, self._unplanned_sites)
        for hierarchy in hierarchies:
            with _record_rejection(self._multilevel_rejections, hierarchy.effects):
                block = build_multilevel_block(self._structure, hierarchy, self._reference_values)
                self.updates.append(block)
                self.is_coupled |= not block.is_augmented or is_joint_block_faster(self._structure, block)

    def _plan_conjugate_sites(self) -> None:
        for site in self.unplanned_continuous_sites:
            for build_kernel in CONJUGATE_RULES:
                with suppress(UnsupportedBlockError):
                    self.updates.append(build_kernel(self._structure, site))

    def _plan_gaussian_blocks(self) -> None:
        structure = self._structure
        sites = self.unplanned_continuous_sites
        allowed_multipliers = set(structure.latents) - (set() if self.allow_joint_block else set(sites))
        for site in sites:
            if reason := find_rejection_reason(structure, self._forms, site, allowed_multipliers):
                self.rejections[site] = reason
        for group in structure.find_connected_components(site for site in sites if site not in self.rejections):
            multipliers = {site: find_multipliers(structure, self._forms, site) for site in group}
            self.is_coupled |= any(others & set(sites) for others in multipliers.values())
            blocks = partition_affine_blocks(structure, self._forms, group) if any(multipliers.values()) else [group]
            for block in blocks:
                with _record_rejection(self.rejections, block):
                    self._add_gaussian_block(block, set().union(*(multipliers[site] for site in block)))

    def _plan_scales_and_parameters(self) -> None:
        is_joint = self._is_joint_block
        sites = self.unplanned_continuous_sites if is_joint else find_isolated_sites(self._structure, self.rejections)
        for site in sites:
            with suppress(UnsupportedBlockError):
                kernel = build_parameter_kernel(
                    self._structure,
                    self._forms,
                    site,
                    is_in_joint_block=is_joint,
                    has_discrete_sites=self._has_discrete_sites,
                )
                self.updates.append(kernel)

    def _explain_rejections(self) -> None:
        """Keep a rejection for each site that is still unplanned, with the reason that is most useful to a user."""
        sites = self.unplanned_continuous_sites
        reasons = {site: find_fallback_reason(self._structure, self._forms, site, set(sites)) for site in sites}
        self.rejections = {x: self._annotate_reason(reason or self.rejections[x], [x]) for x, reason in reasons.items()}

    def _plan_slice_fallbacks(self) -> None:
        """Beside discrete sites, prefer slice sampling to NUTS, which cannot join a joint block that sums them out."""
        if self.allow_joint_block and self._has_discrete_sites:
            for site, reason in self.rejections.items():
                with suppress(UnsupportedBlockError):
                    self.updates.append(
                        build_slice_kernel(self._structure, site, "slice", reason, allow_coordinatewise=True)
                    )

    def _add_gaussian_block(self, sites: list[str], multipliers: set[str]) -> None:
        forms = get_supported_forms(self._structure, self._forms, sites)
        if not self._is_joint_block:
            self._validate_shared_predictors(sites, forms)
        kernel = build_affine_block_kernel(self._structure, sites, forms, multipliers, self._reference_values)
        self.updates.append(replace(kernel, reason=self._annotate_reason(kernel.reason, sites)))

    def _validate_shared_predictors(self, sites: list[str], forms: Mapping[Factor, SupportedForm]) -> None:
        """Reject `sites` if they share the predictor of an observed site with a rejected site.

        Such sites are often strongly correlated, and then mix well only if they are updated jointly.
        """
        for factor, form in forms.items():
            if factor.is_observed and (others := form.unwhitened_predictor.inputs & set(self.rejections)):
                raise UnsupportedBlockError(f"{', '.join(sites)}: in one predictor with {min(others)}")

    def _annotate_reason(self, reason: str, sites: Iterable[str]) -> str:
        """Append to `reason` why any of `sites` are not the effects of a multilevel block."""
        notes = (self._multilevel_rejections[site] for site in sites if site in self._multilevel_rejections)
        return "; ".join(dict.fromkeys([reason, *notes]))

    def _is_coupling_factor(self, factor: Factor) -> bool:
        form = self._forms[factor.name]
        if not isinstance(form, SupportedForm):
            return False
        has_latent_parameters = bool(form.parameter_inputs & set(self._sites))
        if isinstance(form, AugmentedForm):
            return has_latent_parameters or form.likelihood.class_count > 1
        is_scale_mixture = isinstance(form, GaussianForm) and type(form.unit_likelihood) is not GaussianLikelihood
        is_large_outcome = factor.is_observed and math.prod(factor.batch_shape) >= _MIN_COUPLED_ROWS
        return is_scale_mixture and is_large_outcome and has_latent_parameters

    @property
    def _is_joint_block(self) -> bool:
        return self.is_coupled and self.allow_joint_block

    @property
    def _unplanned_sites(self) -> list[str]:
        planned = {site for update in self.updates for site in update.sites}
        return [site for site in self._sites if site not in planned]

    @cached_property
    def _reference_values(self) -> dict[str, np.ndarray]:
        return compute_reference_values(self._structure)


@contextmanager
def _record_rejection(rejections: dict[str, str], sites: Iterable[str]) -> Iterator[None]:
    """Catch a rule's rejection, and store its reason in `rejections` for each of `sites`."""
    try:
        yield
    except UnsupportedBlockError as error:
        rejections.update(dict.fromkeys(sites, str(error)))


def find_isolated_sites(structure: Structure, sites: Iterable[str]) -> list[str]:
    """Return the `sites` that share no factor with another one. The rest may be too correlated to update separately."""
    return [group[0] for group in structure.find_connected_components(sites) if len(group) == 1]
