"""The rules for a Gaussian block whose design is not stored: one for each strategy of `LinearizedKernel`."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import GaussianLikelihood, Likelihood, SupportedForm
from jaxgibbs.graph.components import (
    compute_ranks_within_groups,
    compute_row_dependencies,
    compute_row_segment_ids,
    label_connected_components,
)
from jaxgibbs.graph.dependencies import MAX_DEPENDENCY_COUNT
from jaxgibbs.graph.infinities import may_be_infinite
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.kernels.gaussian.componentwise import ComponentStrategy
from jaxgibbs.kernels.gaussian.dense import DenseStrategy, compute_class_bases
from jaxgibbs.kernels.gaussian.linearized import AffineFactors, LinearizedKernel
from jaxgibbs.kernels.gaussian.matrix_free import MatrixFreeStrategy, estimate_information
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform, fit_laplace
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.model import Factor
from jaxgibbs.planner.propriety import check_propriety
from jaxgibbs.planner.terms import read_terms

# Up to this many coordinates, one dense factorization is about as fast as many small ones.
_MAX_ALWAYS_DENSE_SIZE = 32
# Limits on a dense design that each chain computes in each sweep.
_MAX_DENSE_COLUMNS = 512
_MAX_DENSE_ELEMENTS = 2**23
# The cost of a draw by conjugate gradients, in passes over the rows.
_MATRIX_FREE_PASSES = 64


class Components(NamedTuple):
    component_ids: np.ndarray  # for each coordinate
    row_dependencies: list[np.ndarray]  # for each form


def find_small_components(layout: Layout, forms: Collection[SupportedForm]) -> Components | None:
    """Return the block's conditionally independent components, or None if one is too large to unroll."""
    dependencies = [compute_row_dependencies(form.predictor, layout) for form in forms]
    component_ids = label_connected_components(dependencies, layout.size)
    if has_softmax(forms) or np.bincount(component_ids).max() > MAX_DEPENDENCY_COUNT:
        return None
    return Components(component_ids, dependencies)


def has_softmax(forms: Iterable[SupportedForm]) -> bool:
    return any(form.likelihood.class_count > 1 for form in forms)


def build_direct_kernel(
    layout: Layout,
    forms: Mapping[Factor, SupportedForm],
    conditioning_sites: Iterable[str],
    values: Mapping[str, np.ndarray],
) -> LinearizedKernel:
    """Build a kernel that factorizes the precision, either by components or as a dense matrix.

    Args:
        layout: The block's sites.
        forms: The factors that depend on them.
        conditioning_sites: The sites on which the design depends, which the plan prints.
        values: Reference values, at which no entry of the design is zero by coincidence.

    Raises:
        UnsupportedBlockError: If a factor has no augmentation, or the design is too large.
        ModelError: If the posterior is improper.
    """
    factors = _build_factors(layout, forms)
    reason = ", given ".join(filter(None, [_describe_factors(factors, forms), ", ".join(sorted(conditioning_sites))]))
    if layout.size > _MAX_ALWAYS_DENSE_SIZE and (components := find_small_components(layout, forms.values())):
        return _build_component_kernel(factors, forms, components, reason)
    return _build_dense_kernel(factors, forms, values, reason)


def build_matrix_free_kernel(
    layout: Layout, forms: Mapping[Factor, SupportedForm], values: Mapping[str, np.ndarray]
) -> LinearizedKernel | None:
    """Return None if there is a softmax, or a coordinate has no independent Gaussian or scale-mixture prior."""
    is_prior = []
    has_prior = np.zeros(layout.size, bool)
    for factor, form in forms.items():
        is_candidate = factor.name in layout.names and factor.is_unmasked_and_unweighted
        is_candidate = is_candidate and isinstance(form.likelihood, GaussianLikelihood)
        if is_candidate and (dependencies := compute_row_dependencies(form.predictor, layout)).shape[1] == 1:
            has_prior[dependencies[dependencies >= 0]] = True
            is_prior.append(True)
        else:
            is_prior.append(False)
    if not has_prior.all() or has_softmax(forms.values()):
        return None
    factors = _build_factors(layout, forms)
    information = np.asarray(estimate_information(factors, dict(values), is_prior=tuple(is_prior)))
    reason = f"{_describe_factors(factors, forms)}; {layout.size:,} columns, by conjugate gradients"
    strategy = MatrixFreeStrategy(tuple(is_prior), information)
    return LinearizedKernel(factors, strategy, reason, _MATRIX_FREE_PASSES * factors.row_count)


def _build_factors(layout: Layout, forms: Mapping[Factor, SupportedForm]) -> AffineFactors:
    row_indices, likelihoods = zip(*(_prepare_rows(factor, form) for factor, form in forms.items()), strict=True)
    return AffineFactors(
        layout,
        build_program([form.predictor for form in forms.values()]),
        build_program([dict(form.latent_fields) for form in forms.values()]),
        convert_to_device_dtype(likelihoods),
        row_indices,
    )


def _prepare_rows(factor: Factor, form: SupportedForm) -> tuple[np.ndarray | None, Likelihood]:
    """Return the indices of the rows to augment, or None for all rows, and the likelihood of those rows."""
    if may_be_infinite(form.predictor):
        raise UnsupportedBlockError(f"{factor.name}: its predictor may be infinite")
    all_indices = np.arange(np.prod(form.predictor.shape, dtype=int))
    row_indices, likelihood = form.likelihood.pool_rows(all_indices)
    prepared = likelihood.prepare_augmentation(len(all_indices)) if likelihood.class_count == 1 else None
    if isinstance(prepared, str):
        raise UnsupportedBlockError(f"{factor.name}: {prepared}")
    if prepared:
        selected, likelihood = prepared
        row_indices = row_indices[selected]
    return None if np.array_equal(row_indices, all_indices) else row_indices, likelihood


def _describe_factors(factors: AffineFactors, forms: Mapping[Factor, SupportedForm]) -> str:
    augmentations = [
        f"{factor.name}: {likelihood.augmentation}"
        for factor, likelihood in zip(forms, factors.likelihoods, strict=True)
        if type(likelihood) is not GaussianLikelihood
    ]
    return "; ".join(augmentations) or "conjugate"


def _build_component_kernel(
    factors: AffineFactors, forms: Mapping[Factor, SupportedForm], components: Components, reason: str
) -> LinearizedKernel:
    component_ids, row_dependencies = components
    component_count = int(component_ids.max()) + 1
    ranks = compute_ranks_within_groups(component_ids)
    directions = ranks == np.arange(ranks.max() + 1)[:, None]
    gather_indices = ranks * component_count + component_ids
    is_padding = np.bincount(gather_indices, minlength=len(directions) * component_count) == 0
    row_dependencies = [
        table if row_indices is None or len(table) == 1 else table[row_indices]
        for table, row_indices in zip(row_dependencies, factors.row_indices, strict=True)
    ]
    strategy = ComponentStrategy(
        directions.astype(jnp.result_type(float)),
        None if np.array_equal(gather_indices, np.arange(is_padding.size)) else gather_indices,
        is_padding.reshape(-1, component_count).astype(jnp.result_type(float)),
        tuple(Segments.from_ids(compute_row_segment_ids(x, component_ids), component_count) for x in row_dependencies),
        build_program([factor.log_density for factor in forms]) if factors.is_gaussian else None,
    )
    cost = 4 * factors.row_count * len(directions)
    return LinearizedKernel(factors, strategy, f"{reason}; {component_count:,} sets", cost)


def _build_dense_kernel(
    factors: AffineFactors, forms: Mapping[Factor, SupportedForm], values: Mapping[str, np.ndarray], reason: str
) -> LinearizedKernel:
    layout = factors.layout
    if layout.size > _MAX_DENSE_COLUMNS or layout.size * factors.row_count > _MAX_DENSE_ELEMENTS:
        raise UnsupportedBlockError(
            f"{', '.join(layout.names)}: a latent-dependent design of {layout.size:,} columns and "
            f"{factors.row_count:,} rows exceeds the size limit"
        )
    zeros = layout.unflatten_vector(np.zeros(layout.size, jnp.result_type(float)))

    def evaluate_terms(draw: Mapping[str, np.ndarray]) -> list[AffineTerm] | None:
        with suppress(UnsupportedBlockError):
            return read_terms(layout, forms, {**draw, **zeros})
        return None

    terms = read_terms(layout, forms, {**values, **zeros})
    check_propriety(terms, layout)
    class_masks = _assign_coordinates_to_classes(terms, layout)
    class_indices = np.flatnonzero(class_masks.any(1)).astype(np.int32)
    laplace = fit_laplace(terms, WhiteningTransform(np.zeros(layout.size), np.eye(layout.size)))
    bases = compute_class_bases(terms, laplace.center, class_masks[class_indices])
    is_isolated = all(factor.inputs <= set(layout.names) for factor in forms)
    strategy = DenseStrategy(bases, class_indices, laplace, None if is_isolated else evaluate_terms)
    cost = factors.row_count * (2 + bases.shape[1] // 2) * len(class_indices)
    return LinearizedKernel(factors, strategy, reason, cost)


def _assign_coordinates_to_classes(terms: list[AffineTerm], layout: Layout) -> np.ndarray:
    """Return a mask of shape [class, coordinate]. Coordinates that are in no softmax join the first nonempty class."""
    masks = np.zeros((max(term.likelihood.class_count for term in terms), layout.size), bool)
    for term in (term for term in terms if term.likelihood.class_count > 1):
        if term.likelihood.class_count != len(masks):
            raise UnsupportedBlockError(f"{term.factor.name}: another softmax has more classes")
        masks |= term.design.reshape(-1, *masks.shape).any(0)
    if (masks.sum(0) > 1).any():
        raise UnsupportedBlockError(f"{', '.join(layout.names)}: classes share a coefficient")
    masks[np.argmax(masks.any(1))] |= ~masks.any(0)
    return masks
