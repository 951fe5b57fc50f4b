"""The rule for a spike-and-slab prior, in any of its parameterizations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import Form, GaussianForm, SupportedForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import Node, make_constant
from jaxgibbs.graph.power import absorb_scale
from jaxgibbs.graph.program import build_program, evaluate_constant, run_program
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.kernels.gaussian.tiles import tile_term
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform, compute_decorrelating_basis, fit_laplace
from jaxgibbs.kernels.spike_slab import SpikeSlabKernel, SpikeSlabPrior
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.limits import check_dense_size
from jaxgibbs.planner.propriety import check_propriety
from jaxgibbs.planner.rules.affine_sites import find_rejection_reason
from jaxgibbs.planner.rules.gaussian import get_supported_forms
from jaxgibbs.planner.terms import read_terms

_MAX_FIXED_COEFFICIENTS = 64  # They are factorized again in every batch.
_MAX_CLUSTERED_COLUMNS = 4096  # Clustering needs the distance between every two columns.
_COLUMN_ORDER_COUNT = 8
_MIN_DISTANCE_JITTER = 0.7  # Each order multiplies the distances by uniform factors between this and 1.
# The cost of a step for each row, in the units of `Update.cost_per_step`, is the base plus 1 for so many columns.
_BASE_ROW_COST = 2
_COLUMNS_PER_COST_UNIT = 12


class _SwitchedSite(NamedTuple):
    name: str
    children: dict[Factor, SupportedForm]  # rewritten so that the site's name stands for multiplier times the site
    prior: SpikeSlabPrior[Node]


def build_spike_slab_kernel(
    structure: Structure,
    forms: Mapping[str, Form],
    indicator: str,
    continuous_sites: list[str],
    reference_values: Mapping[str, np.ndarray],
) -> SpikeSlabKernel:
    """Return a collapsed update, if element i of `indicator` only scales element i of a normal site with mean 0.

    Args:
        structure: The model.
        forms: The form of each factor, by name.
        indicator: A discrete site.
        continuous_sites: The sites that have no update yet, from which the switched and the fixed sites are taken.
        reference_values: A point in the support of all sites.
    """
    latent = structure.latents[indicator]
    if not latent.bounds or any(np.any(x != end) for x, end in zip(latent.get_integer_bounds(), (0, 1), strict=True)):
        raise UnsupportedBlockError(f"{indicator}: it is not binary")
    matches = (_match_switched_site(structure, forms, indicator, site) for site in continuous_sites)
    switched = next(filter(None, matches), None)
    if switched is None:
        raise UnsupportedBlockError(f"{indicator}: it does not scale a normal site elementwise")

    fixed_sites = _select_fixed_sites(structure, forms, switched, continuous_sites)
    fixed_layout = structure.make_layout(fixed_sites)
    layout = structure.make_layout([*fixed_sites, switched.name])
    child_names = {factor.name for factor in switched.children}
    fixed_forms = get_supported_forms(structure, forms, fixed_sites)
    block_forms = switched.children | {x: form for x, form in fixed_forms.items() if x.name not in child_names}
    for factor, form in block_forms.items():
        if (isinstance(form, GaussianForm) and form.unwhitened_residual) or form.likelihood.class_count > 1:
            raise UnsupportedBlockError(f"{factor.name}: its design matrix changes between sweeps")
    check_dense_size(fixed_layout, block_forms, layout.size)
    terms = _read_augmented_terms(layout, block_forms, reference_values)

    whitening = _fit_whitening(terms, layout, fixed_layout)
    tiled_terms = tuple(tile_term(term, whitening) for term in terms)
    design = np.concatenate([term.tiles.design.reshape(-1, layout.size) for term in tiled_terms])
    prior = build_program(switched.prior)
    generic_prior = run_program(prior, compute_reference_values(structure, 1.0))
    augmentations = [f"{term.factor.name}: {term.likelihood.augmentation}" for term in terms if not term.is_gaussian]
    dtype = jnp.result_type(float)
    return SpikeSlabKernel(
        indicator=indicator,
        layout=layout,
        prior=prior,
        terms=tiled_terms,
        column_orders=_compute_column_orders(design[:, fixed_layout.size :]),
        has_spike_variance=bool(np.any(np.min(np.abs(generic_prior.scale * generic_prior.multiplier), 0))),
        whitening=jax.tree.map(lambda x: x.astype(dtype), whitening),
        inverse_basis=np.linalg.inv(whitening.basis).astype(dtype),
        reason="; ".join([*augmentations, f"{indicator}: {switched.name} integrated out"]),
        cost_per_step=sum(len(x.design) for x in terms) * (_BASE_ROW_COST + layout.size // _COLUMNS_PER_COST_UNIT),
    )


def _match_switched_site(
    structure: Structure, forms: Mapping[str, Form], indicator: str, site: str
) -> _SwitchedSite | None:
    """Return `site` as a switched site, or None unless `indicator` affects only its scale or its multiplier."""
    indicator_value = structure.latents[indicator].value
    indicator_prior = structure.factors[indicator]
    prior = structure.factors[site]
    if not _is_centered_normal(prior, indicator_value.shape) or site in indicator_prior.inputs:
        return None
    children = {x: form for x, form in get_supported_forms(structure, forms, [site]).items() if x is not prior}
    if not children or {*structure.get_dependent_factors([site, indicator])} - {*children, prior, indicator_prior}:
        return None
    graphs, multiplier = absorb_scale([(form.predictor, x.log_density) for x, form in children.items()], prior.value)
    children = {
        replace(factor, log_density=log_density): replace(form, predictor=predictor)
        for (factor, form), (predictor, log_density) in zip(children.items(), graphs, strict=True)
    }
    for form in children.values():
        analysis = analyze_affine(form.predictor, {site})
        if analysis.rejection_reason or analysis.coefficient_inputs or {site, indicator} & form.parameter_inputs:
            return None
        if indicator in form.predictor.inputs or form.likelihood.class_count > 1:
            return None

    current_prior = trace_function(
        lambda *fields: SpikeSlabPrior(*(jnp.broadcast_to(x, indicator_value.shape).ravel() for x in fields)),
        prior.parameters["scale"],
        multiplier or make_constant(1, prior.value.dtype),
        families.analyze_factor(indicator_prior).log_density,
    )
    if indicator not in current_prior.scale.inputs | current_prior.multiplier.inputs:
        return None
    if not all(_is_elementwise(node, indicator) for node in current_prior):
        return None
    constants = [make_constant(np.full(indicator_value.shape, x), indicator_value.dtype) for x in (0, 1)]
    priors = [substitute_nodes(current_prior, {indicator_value: constant}) for constant in constants]
    return _SwitchedSite(site, children, trace_function(lambda x: jax.tree.map(lambda *y: jnp.stack(y), *x), priors))


def _is_centered_normal(prior: Factor, shape: tuple[int, ...]) -> bool:
    return (
        prior.distribution_type is dist.Normal
        and prior.is_unmasked_and_unweighted
        and prior.batch_shape == prior.value.shape == shape
        and not prior.parameters["loc"].inputs
        and not evaluate_constant(prior.parameters["loc"]).any()
    )


def _is_elementwise(node: Node, site: str) -> bool:
    """Return whether element i of `node` depends on no element of `site` other than element i."""
    pattern = compute_dependency_pattern(node, site)
    return pattern is not None and bool(np.all((pattern < 0) | (pattern == np.arange(len(pattern))[:, None])))


def _select_fixed_sites(
    structure: Structure, forms: Mapping[str, Form], switched: _SwitchedSite, continuous_sites: list[str]
) -> list[str]:
    """Return the other sites of the predictors that can be integrated out together with the switched site."""
    predictor_inputs = frozenset[str]().union(*(form.predictor.inputs for form in switched.children.values()))
    candidates = predictor_inputs.difference({switched.name}, *(node.inputs for node in switched.prior))
    fixed_sites: list[str] = []
    for site in continuous_sites:
        is_eligible = site in candidates and not find_rejection_reason(structure, forms, site)
        if is_eligible and structure.make_layout([*fixed_sites, site]).size <= _MAX_FIXED_COEFFICIENTS:
            fixed_sites.append(site)
    return fixed_sites


def _read_augmented_terms(
    layout: Layout, forms: Mapping[Factor, SupportedForm], reference_values: Mapping[str, np.ndarray]
) -> list[AffineTerm]:
    """Return the terms of `forms` on the rows that their augmentations need. Reject a term that has no augmentation."""
    zeros = layout.unflatten_vector(np.zeros(layout.size, jnp.result_type(float)))
    terms = []
    for term in read_terms(layout, forms, {**reference_values, **zeros}):
        rows = term.likelihood.prepare_augmentation(math.prod(term.factor.batch_shape))
        if isinstance(rows, str):
            raise UnsupportedBlockError(rows)
        terms.append(term if rows is None else term.select_rows(*rows))
    return terms


def _fit_whitening(terms: Sequence[AffineTerm], layout: Layout, fixed_layout: Layout) -> WhiteningTransform:
    """Whiten the fixed coefficients and decorrelate them from the switched ones, which keep their coordinates."""
    center = np.zeros(layout.size)
    basis = np.eye(layout.size)
    if fixed_layout.names:
        fixed_count = fixed_layout.size
        fixed_terms = [replace(term, design=term.design[:, :fixed_count]) for term in terms]
        check_propriety(fixed_terms, fixed_layout)
        laplace = fit_laplace(fixed_terms, WhiteningTransform(np.zeros(fixed_count), np.eye(fixed_count)))
        center[:fixed_count] = laplace.center
        basis[:fixed_count] = compute_decorrelating_basis(terms, laplace)
    return WhiteningTransform(center, basis)


def _compute_column_orders(design: np.ndarray) -> np.ndarray:
    """Return random permutations of the columns of `design`, in which correlated columns tend to be adjacent."""
    from scipy.cluster.hierarchy import leaves_list, linkage  # This import is slow, and few models need it.

    rng = np.random.default_rng(0)
    column_count = design.shape[1]
    if not 2 < column_count <= _MAX_CLUSTERED_COLUMNS:
        return np.stack([rng.permutation(column_count) for _ in range(_COLUMN_ORDER_COUNT)])
    gram = design.T @ design
    norms = np.sqrt(np.diag(gram)) + 1e-30
    distances = np.maximum(1 - np.abs(gram / norms / norms[:, None]), 0)[np.triu_indices(column_count, 1)]
    jitters = (rng.uniform(_MIN_DISTANCE_JITTER, 1, len(distances)) for _ in range(_COLUMN_ORDER_COUNT))
    return np.stack([leaves_list(linkage(distances * jitter, "average")) for jitter in jitters])
