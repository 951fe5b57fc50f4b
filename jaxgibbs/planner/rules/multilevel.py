"""The rule that builds the multilevel block of a recognized hierarchy."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import GaussianForm, GaussianLikelihood
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform
from jaxgibbs.kernels.multilevel.block import MultilevelBlock
from jaxgibbs.kernels.multilevel.design import HostDesign
from jaxgibbs.kernels.multilevel.gibbs import GibbsSweep, ScaleStages
from jaxgibbs.kernels.multilevel.local_scales import LocalScaleMoves, build_matchings
from jaxgibbs.kernels.multilevel.parameterization import Parameterization
from jaxgibbs.kernels.multilevel.prior import EffectPrior
from jaxgibbs.kernels.multilevel.target import HierarchyDensity
from jaxgibbs.kernels.multilevel.tuning import compute_covariance_factors, fit_compensation_steps
from jaxgibbs.kernels.slice import INITIAL_SLICE_WIDTH
from jaxgibbs.linalg.solvers import SolverKind
from jaxgibbs.model import Structure
from jaxgibbs.model.transforms import build_bijection
from jaxgibbs.planner.elementwise import build_elementwise_density
from jaxgibbs.planner.hierarchies import Hierarchy
from jaxgibbs.planner.indexed_effects import find_groupings, find_overlapping_site
from jaxgibbs.planner.limits import check_dense_size
from jaxgibbs.planner.propriety import check_propriety
from jaxgibbs.planner.terms import read_terms

_SINGULARITY_PROBE_COUNT = 8
_MIN_SINGULAR_VALUE = 1e-5
_PRIORS_PEAKED_AT_ZERO = {dist.Exponential, dist.HalfCauchy, dist.HalfNormal}


def build_multilevel_block(
    structure: Structure, hierarchy: Hierarchy, values: Mapping[str, np.ndarray]
) -> MultilevelBlock:
    """Return the update of `hierarchy`, tuned at the reference values `values`.

    Raises:
        UnsupportedBlockError: The design is too large, or a non-centered effect has a singular multiplier.
    """
    design = read_design(hierarchy, values)
    effects = [hierarchy.effects[site] for site in design.effect_layout.names]
    prior = EffectPrior(
        build_bijection(replace(structure, latents=hierarchy.scales), hierarchy.scales),
        build_program([families.analyze_factor(factor).log_density for factor in hierarchy.scale_prior_factors]),
        build_program([effect.covariance_factor for effect in effects]),
        tuple(None if type(effect.noise) is GaussianLikelihood else effect.noise for effect in effects),
    )
    _check_multipliers(prior, hierarchy, design, values)
    term = design.likelihood_term
    information = np.zeros(design.effect_layout.size)
    has_large_log_densities = term.likelihood.has_large_log_densities
    target = HierarchyDensity(
        design.build_device_design(), prior, design.effect_layout, information, has_large_log_densities
    )
    stages, scale_notes = _assign_scale_stages(hierarchy, design, prior)
    ones = np.ones(prior.scales.layout.size, jnp.result_type(float))
    knots = np.outer(ones, [-1, 0, 1]).astype(ones.dtype)
    gibbs = GibbsSweep(stages, tuple(hierarchy.local_scales.values()), INITIAL_SLICE_WIDTH * ones, knots)
    moves = _build_local_scale_moves(hierarchy, target)
    sites = {*hierarchy.fixed_sites, *hierarchy.effects, *hierarchy.scales}
    return MultilevelBlock(
        is_shrinkage=_is_shrinkage(hierarchy, design),
        is_augmented=not design.unaugmented_reason,
        has_censored_scales=any(latent.is_near_boundary for latent in hierarchy.scales.values()),
        parameterization=Parameterization(
            tuple(site for site in structure.latents if site in sites),
            design.fixed_layout,
            {site: build_program(effect.to_deviation) for site, effect in hierarchy.effects.items()},
            {site: build_program(effect.to_site) for site, effect in hierarchy.effects.items()},
        ),
        target=target,
        gibbs=gibbs,
        local_scale_moves=fit_compensation_steps(moves, target, gibbs, values) if moves else None,
        design=design,
        reference_values=dict(values),
        funnel_sites=tuple(site for site in hierarchy.effects if _has_funnel(structure, hierarchy, site)),
        reason=_describe_block(hierarchy, design, scale_notes),
        cost_per_step=4 * len(term.design) + term.design.size // 8,
    ).initialize_tuning()


def _has_funnel(structure: Structure, hierarchy: Hierarchy, site: str) -> bool:
    """Return whether the effects are centered, and no prior keeps their scales away from 0."""
    prior_types = {structure.factors[scale].distribution_type for scale in hierarchy.get_scale_sites(site)}
    prior_types -= {dist.LKJ, dist.LKJCholesky}
    return not hierarchy.effects[site].absorbed_sites and bool(prior_types) and prior_types <= _PRIORS_PEAKED_AT_ZERO


def _is_shrinkage(hierarchy: Hierarchy, design: HostDesign) -> bool:
    return bool(hierarchy.local_scales) or design.solver != SolverKind.CHOLESKY


def _check_multipliers(
    prior: EffectPrior, hierarchy: Hierarchy, design: HostDesign, values: Mapping[str, np.ndarray]
) -> None:
    """Reject a non-centered site whose multiplier is singular, since its effects would not determine it."""
    if not any(effect.absorbed_sites for effect in hierarchy.effects.values()):
        return
    steps = np.random.default_rng(0).uniform(-1, 1, (_SINGULARITY_PROBE_COUNT, prior.scales.layout.size))
    site_factors = compute_covariance_factors(prior, dict(values), steps.astype(jnp.result_type(float)))
    for site, factors in zip(design.effect_layout.names, site_factors, strict=True):
        if hierarchy.effects[site].absorbed_sites and _is_singular(np.moveaxis(np.asarray(factors, float), -1, 1)):
            raise UnsupportedBlockError(f"{site}: its multiplier is singular")


def _is_singular(matrices: np.ndarray) -> bool:
    """Return whether elimination without pivoting would meet a negligible pivot in any of these matrices."""
    matrices = matrices[np.isfinite(matrices).all((-2, -1))]
    for axis in -1, -2:
        matrices = matrices / np.maximum(np.abs(matrices).max(axis, keepdims=True), 1e-300)
    minors = (matrices[:, :size, :size] for size in range(1, matrices.shape[-1] + 1))
    return any(np.any(np.linalg.svd(minor, compute_uv=False) < _MIN_SINGULAR_VALUE) for minor in minors)


def _assign_scale_stages(
    hierarchy: Hierarchy, design: HostDesign, prior: EffectPrior
) -> tuple[ScaleStages, dict[str, str]]:
    """Return the stage of the Gibbs sweep at which each scale moves, and a note on each scale site for the plan."""
    layout = prior.scales.layout
    indices = dict(zip(prior.scales.sites, layout.unflatten_vector(np.arange(layout.size)).values(), strict=True))
    form = next(iter(hierarchy.forms.values()))
    noise_sites = set(indices) & (form.inverse_scale.inputs if isinstance(form, GaussianForm) else set())
    global_sites = set(indices) - noise_sites - set(hierarchy.local_scales)
    grouping_sites = [
        global_sites & set().union(*(hierarchy.get_scale_sites(slot.site) for slot in slots))
        for slots in design.groupings
    ]
    dense_sites = global_sites.difference(*grouping_sites)

    def get_coordinates(sites: set[str]) -> tuple[int, ...]:
        return tuple(int(index) for site in indices if site in sites for index in indices[site].ravel())

    are_shared = tuple(
        sum(math.prod(shape) for site, shape in design.effect_layout.shapes if hierarchy.get_scale_sites(site) & sites)
        > sum(len(slot.element_indices) for slot in slots if hierarchy.get_scale_sites(slot.site) & sites)
        for sites, slots in zip(grouping_sites, design.groupings, strict=True)
    )
    notes = dict.fromkeys(indices, "effects integrated out") | dict.fromkeys(dense_sites, "interweaved")
    notes |= dict.fromkeys(noise_sites, "sliced") | dict.fromkeys(hierarchy.local_scales, "local scales")
    grouping_coordinates = tuple(map(get_coordinates, grouping_sites))
    return ScaleStages(
        get_coordinates(noise_sites), grouping_coordinates, are_shared, get_coordinates(dense_sites)
    ), notes


def _build_local_scale_moves(hierarchy: Hierarchy, target: HierarchyDensity) -> LocalScaleMoves | None:
    """Return the moves for the first dense site whose element i is the only effect with element i of a local scale."""
    start_index = 0
    for site_index, site in enumerate(target.effects.names):
        factor = hierarchy.effects[site].covariance_factor
        effect_count = factor.shape[0] * factor.shape[2]
        columns = target.arrays.matrix.dense[target.arrays.fixed_count + start_index :][:effect_count]
        for scale_site in (name for name in hierarchy.local_scales if name in factor.inputs and len(columns)):
            latent = hierarchy.scales[scale_site]
            pattern = compute_dependency_pattern(factor, scale_site)
            reader_count = sum(scale_site in effect.covariance_factor.inputs for effect in hierarchy.effects.values())
            identity = np.arange(math.prod(latent.unconstrained.shape))
            if reader_count == 1 and pattern is not None and np.array_equal(pattern.ravel(), identity):
                priors = [prior for prior in hierarchy.scale_prior_factors if scale_site in prior.inputs]
                density = build_elementwise_density(latent, [families.analyze_factor(x).log_density for x in priors])
                assert density
                return LocalScaleMoves(site_index, start_index, density, None, *build_matchings(columns))
        start_index += effect_count
    return None


def _describe_block(hierarchy: Hierarchy, design: HostDesign, scale_notes: Mapping[str, str]) -> str:
    if design.unaugmented_reason:
        return f"{design.likelihood_term.factor.name}: marginal move only, as {design.unaugmented_reason}"
    terms = [design.likelihood_term, *design.prior_terms]
    notes = [f"{term.factor.name}: {term.likelihood.augmentation}" for term in terms if not term.is_gaussian]
    for site, effect in hierarchy.effects.items():
        if type(effect.noise) is not GaussianLikelihood:
            notes.append(f"{site}: {effect.noise.augmentation}")
    shapes = dict(design.effect_layout.shapes)
    for site in dict.fromkeys(slot.site for slots in design.groupings for slot in slots):
        kind = "correlated effects" if hierarchy.effects[site].block_size > 1 else "effects"
        notes.append(f"{site}: {math.prod(shapes[site]):,} {kind}, eliminated")
    if _is_shrinkage(hierarchy, design):
        notes.append(f"{design.likelihood_term.design.shape[1]:,} columns, by {design.solver}")
    return "; ".join(notes + [f"{site}: {note}" for site, note in scale_notes.items()]) or "conjugate"


def read_design(hierarchy: Hierarchy, values: Mapping[str, np.ndarray]) -> HostDesign:
    """Extract the design of `hierarchy` at the reference `values`.

    Raises:
        UnsupportedBlockError: If the dense part is too large, or a factor cannot be represented.
        ModelError: If the posterior of the fixed coefficients is improper.
    """

    def make_layout(sites: list[str]) -> Layout:
        return Layout(tuple((site, values[site].shape) for site in sites))

    factor, form = next(iter(hierarchy.forms.items()))
    groupings = find_groupings(form.predictor, hierarchy.effects, values)
    indexed_sites = {term.site for grouping in groupings for term in grouping}
    dense_sites = [site for site in hierarchy.effects if site not in indexed_sites]
    effect_sites = dense_sites + [site for site in hierarchy.effects if site in indexed_sites]
    fixed_layout = make_layout(hierarchy.fixed_sites)
    dense_layout = make_layout(hierarchy.fixed_sites + dense_sites)
    check_dense_size(fixed_layout, hierarchy.forms, dense_layout.size)
    terms = read_terms(dense_layout, hierarchy.forms, values)
    if not terms or terms[0].factor is not factor:
        raise UnsupportedBlockError(f"{factor.name}: it has no rows")
    prepared = terms[0].likelihood.prepare_augmentation(math.prod(factor.batch_shape))
    if overlapping_site := find_overlapping_site(groupings):
        prepared = f"a row reads several elements of {overlapping_site}"
    design = HostDesign(
        fixed_layout,
        make_layout(effect_sites),
        [hierarchy.effects[site].block_size for site in effect_sites],
        groupings,
        terms[0].select_rows(*prepared) if isinstance(prepared, tuple) else terms[0],
        terms[1:],
        WhiteningTransform(np.zeros(fixed_layout.size), np.eye(fixed_layout.size)),
        prepared if isinstance(prepared, str) else None,
    )
    check_propriety(design.get_fixed_terms(), fixed_layout)  # The effects have proper priors.
    return design.refit_transform(values)
