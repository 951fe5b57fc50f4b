"""The rule for a Gaussian block whose design is constant."""

import math
from collections.abc import Mapping

import numpy as np

from jaxgibbs.families.forms import SupportedForm
from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.gaussian.block import GaussianBlock
from jaxgibbs.kernels.gaussian.target import GaussianTarget, has_heavy_tails
from jaxgibbs.kernels.gaussian.tiles import has_large_log_densities
from jaxgibbs.kernels.gaussian.whitening import fit_initial_laplace
from jaxgibbs.model import Factor
from jaxgibbs.planner.limits import check_dense_size
from jaxgibbs.planner.propriety import check_propriety
from jaxgibbs.planner.terms import read_terms


def build_gaussian_block(
    layout: Layout, forms: Mapping[Factor, SupportedForm], values: Mapping[str, np.ndarray]
) -> GaussianBlock:
    """Return the update for the target that `build_gaussian_target` builds from the same arguments."""
    return GaussianBlock.from_target(build_gaussian_target(layout, forms, values))


def build_gaussian_target(
    layout: Layout, forms: Mapping[Factor, SupportedForm], values: Mapping[str, np.ndarray]
) -> GaussianTarget:
    """Return the conditional density of sites that are proved to be jointly affine.

    Args:
        layout: The sites.
        forms: Every factor that reads them.
        values: Reference values of all sites, with zeros for those of the layout.

    Raises:
        UnsupportedBlockError: The block is too large, or a density differs from what its form implies.
        ModelError: The conditional is improper.
    """
    check_dense_size(layout, forms)
    terms = read_terms(layout, forms, values)
    check_propriety(terms, layout)
    whitening = fit_initial_laplace(terms, layout.size)

    non_gaussian_terms = [term for term in terms if not term.is_gaussian]
    augmented_terms = []
    notes = []
    for term in non_gaussian_terms:
        selection = term.likelihood.prepare_augmentation(math.prod(term.factor.batch_shape))
        if isinstance(selection, str):
            notes.append(f"{term.factor.name}: marginal move only, as {selection}")
        else:
            notes.append(f"{term.factor.name}: {term.likelihood.augmentation}")
            augmented_terms.append(term if selection is None else term.select_rows(*selection))
    has_gibbs = len(augmented_terms) == len(non_gaussian_terms)
    return GaussianTarget(
        layout,
        terms,
        augmented_terms if has_gibbs else None,
        whitening,
        has_large_log_densities=any(has_large_log_densities(term, whitening) for term in non_gaussian_terms),
        reason="; ".join(notes) or "conjugate",
        has_hmc=bool(non_gaussian_terms),
        draws_scales=not has_gibbs and has_heavy_tails(terms, whitening),  # A Gibbs kernel would draw them.
    ).rotate_whitening()
