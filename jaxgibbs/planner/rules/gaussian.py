"""The rule that divides sites into Gaussian blocks, and selects the kernel of each block."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import Form, GaussianForm, SupportedForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.kernels.gaussian.block import GaussianBlock
from jaxgibbs.kernels.gaussian.linearized import LinearizedKernel
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.limits import needs_matrix_free
from jaxgibbs.planner.propriety import check_propriety
from jaxgibbs.planner.rules.gaussian_block import build_gaussian_block
from jaxgibbs.planner.rules.linearized import (
    build_direct_kernel,
    build_matrix_free_kernel,
    find_small_components,
    has_softmax,
)
from jaxgibbs.planner.terms import read_terms

# Sites are merged into a larger block than this only if it has small independent components.
_MAX_MERGED_SIZE = 128


def get_supported_forms(
    structure: Structure, forms: Mapping[str, Form], sites: list[str]
) -> dict[Factor, SupportedForm]:
    """Return the factors that depend on `sites` and have a Gaussian or augmented form."""
    return {
        factor: form
        for factor in structure.get_dependent_factors(sites)
        if isinstance(form := forms[factor.name], SupportedForm)
    }


def partition_affine_blocks(structure: Structure, forms: Mapping[str, Form], sites: Sequence[str]) -> list[list[str]]:
    """Divide sites that may multiply each other into blocks, each of which is affine given the others.

    A site joins the first block with which it is jointly affine, unless that would make the block slow to draw.
    """

    def is_valid_block(block: list[str]) -> bool:
        block_forms = get_supported_forms(structure, forms, block).values()
        if any(analyze_affine(form.unwhitened_predictor, set(block)).rejection_reason for form in block_forms):
            return False
        layout = structure.make_layout(block)
        return layout.size <= _MAX_MERGED_SIZE or find_small_components(layout, block_forms) is not None

    blocks: list[list[str]] = []
    for site in sites:
        if block := next((block for block in blocks if is_valid_block([*block, site])), None):
            block.append(site)
        else:
            blocks.append([site])
    return blocks


def build_affine_block_kernel(
    structure: Structure,
    sites: list[str],
    forms: Mapping[Factor, SupportedForm],
    multipliers: Set[str],
    values: Mapping[str, np.ndarray],
) -> GaussianBlock | LinearizedKernel:
    """Build the kernel of one block. Its design is stored if it is constant and not too large.

    Args:
        structure: The model.
        sites: The block's sites.
        forms: All factors that depend on them.
        multipliers: The sites on which their coefficients depend.
        values: Reference values of all sites.

    Raises:
        UnsupportedBlockError: If no Gaussian kernel applies.
        ModelError: If the posterior is improper.
    """
    layout = structure.make_layout(sites)
    covariance_inputs = [form.covariance_inputs for form in forms.values() if isinstance(form, GaussianForm)]
    conditioning_sites = set(multipliers).union(*covariance_inputs)
    if has_softmax(forms.values()):
        if multipliers:
            raise UnsupportedBlockError(
                f"{', '.join(sites)}: under a softmax, the coefficients depend on {min(multipliers)}"
            )
    elif not conditioning_sites:
        is_large = needs_matrix_free(layout, forms, layout.size)
        if is_large and (matrix_free_kernel := build_matrix_free_kernel(layout, forms, values)):
            return matrix_free_kernel
        return build_gaussian_block(layout, forms, values)

    values = compute_reference_values(structure, 1.0) if multipliers else values
    kernel = build_direct_kernel(layout, forms, conditioning_sites, values)
    # With a flat prior, the conditional must also be proper when all assignments select their first class.
    assignments = [structure.latents[site] for site in multipliers if structure.latents[site].bounds]
    if assignments and not all(structure.factors[site].inputs for site in sites):
        first_classes = {x.name: x.get_integer_bounds()[0].clip(0).astype(x.value.dtype) for x in assignments}
        zeros = {site: np.zeros_like(values[site]) for site in sites}
        terms = read_terms(layout, forms, {**values, **first_classes, **zeros})
        check_propriety(terms, layout, "its class can be empty")
    return kernel
