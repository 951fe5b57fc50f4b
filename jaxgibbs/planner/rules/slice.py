"""The rule for scales and other parameters with any prior, which are slice sampled."""

import math
from collections.abc import Mapping

import numpy as np

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import Form, GaussianForm, SupportedForm
from jaxgibbs.families.powers import has_power_forms
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.slice import INITIAL_SLICE_WIDTH, MAX_SHRINK_COUNT, SliceKernel
from jaxgibbs.model import Factor, Structure
from jaxgibbs.planner.elementwise import build_elementwise_density

_MAX_COORDINATEWISE_ELEMENTS = 32  # A coordinate-wise update evaluates the whole density for each element.
_MEAN_EVALUATION_COUNT = 4  # of the density in one slice draw, for the cost estimate


def build_parameter_kernel(
    structure: Structure, forms: Mapping[str, Form], site: str, *, is_in_joint_block: bool, has_discrete_sites: bool
) -> SliceKernel:
    """Return a slice sampling update of a scale of Gaussian forms or, in a joint block, of any supported parameter.

    Args:
        structure: The model.
        forms: The form of each factor, by name.
        site: A continuous site.
        is_in_joint_block: Whether the update will be part of a joint block.
        has_discrete_sites: Whether the site's group has discrete sites. Its children may then have power forms too.
    """

    def is_scaled_by_site(child: Factor) -> bool:
        return isinstance(form := forms[child.name], GaussianForm) and site not in form.predictor.inputs

    def is_supported_child(child: Factor) -> bool:
        if isinstance(form := forms[child.name], SupportedForm):
            return not analyze_affine(form.unwhitened_predictor, {site}).rejection_reason
        return has_discrete_sites and has_power_forms(child)

    children = [factor for factor in structure.get_dependent_factors([site]) if factor.name != site]
    reason = f"sliced, given {', '.join(child.name for child in children)}"
    if children and all(map(is_scaled_by_site, children)):
        return build_slice_kernel(structure, site, "scale", reason, allow_coordinatewise=is_in_joint_block)
    if children and is_in_joint_block and all(map(is_supported_child, children)):
        return build_slice_kernel(structure, site, "parameter", reason, allow_coordinatewise=True)
    raise UnsupportedBlockError(f"{site}: it is neither a scale nor a supported parameter in a joint block")


def build_slice_kernel(
    structure: Structure, site: str, title: str, reason: str, *, allow_coordinatewise: bool = False
) -> SliceKernel:
    """Return a slice sampling update of `site`, if its elements are proved conditionally independent.

    With `allow_coordinatewise`, a small site with dependent elements is accepted too. `title` and `reason` are the
    text that the plan prints.
    """
    latent = structure.latents[site]
    if latent.constrained.inputs != latent.unconstrained.inputs:
        raise UnsupportedBlockError(f"{site}: its support depends on another site")
    factors = structure.get_dependent_factors([site])
    terms = families.get_log_density_terms(factors)
    element_count = math.prod(latent.unconstrained.shape)
    density = build_elementwise_density(latent, terms)
    is_coordinatewise = density is None and allow_coordinatewise and 0 < element_count <= _MAX_COORDINATEWISE_ELEMENTS
    if is_coordinatewise:
        density = build_elementwise_density(latent, terms, is_single_element=True)
    if density is None:
        raise UnsupportedBlockError(f"{site}: its elements are not independent given the other sites")
    row_count = sum(math.prod(factor.batch_shape) for factor in factors)
    return SliceKernel(
        site=site,
        title=title,
        unconstrain=build_program(latent.unconstrained_from_value),
        constrain=build_program(latent.constrained),
        density=density,
        width=np.full(latent.unconstrained.shape, INITIAL_SLICE_WIDTH, latent.unconstrained.dtype),
        max_shrink_count=np.array(MAX_SHRINK_COUNT, np.int32),
        is_coordinatewise=is_coordinatewise,
        is_near_boundary=build_program(latent.is_near_boundary) if latent.is_near_boundary else None,
        reason=reason,
        cost_per_step=(element_count if is_coordinatewise else 1) * _MEAN_EVALUATION_COUNT * row_count,
    )
