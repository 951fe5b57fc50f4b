"""Recognition of hierarchies: the fixed coefficients and effects of one likelihood, and the scales of the effects."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.families.forms import ConstantForm, Form, GaussianForm, SupportedForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.nodes import Node, find_ancestors
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.multilevel.prior import compute_effect_log_density
from jaxgibbs.kernels.slice import ElementwiseDensity
from jaxgibbs.model import Factor, Latent, Structure
from jaxgibbs.planner.effects import Effect, FactorGraph, rewrite_as_effect
from jaxgibbs.planner.elementwise import build_elementwise_density
from jaxgibbs.planner.limits import get_max_dense_columns, has_sparse_design

# A global scale is slice-sampled one coordinate at a time, so its number of elements is limited.
_MAX_GLOBAL_SCALE_SIZE = 8
_MAX_GLOBAL_MATRIX_SIZE = 64
# Up to this size, a site with a constant prior stays in a Gaussian block even if it has more elements than rows.
_MAX_NARROW_SIZE = 128
# For these priors, the variable is a standard one times the named parameter to the given power.
_SCALE_PARAMETERS: dict[type, tuple[str, int]] = {
    dist.HalfCauchy: ("scale", 1),
    dist.HalfNormal: ("scale", 1),
    dist.InverseGamma: ("rate", 1),
    dist.Exponential: ("rate", -1),
    dist.Gamma: ("rate", -1),
}


@dataclass(frozen=True)
class Hierarchy:
    fixed_sites: list[str]
    effects: dict[str, Effect]
    # The likelihood, and then the priors of the fixed sites. The name of an effect stands for its deviation e.
    forms: dict[Factor, SupportedForm]
    scales: dict[str, Latent]
    # The scales whose elements are independent given the effects and the global scales, with their conditionals.
    local_scales: dict[str, ElementwiseDensity]
    scale_prior_factors: list[Factor]

    def get_scale_sites(self, site: str) -> set[str]:
        """Return the scales on which the covariance of the effect `site` depends, also through another scale."""
        direct = self.effects[site].covariance_factor.inputs & set(self.scales)
        return set(direct).union(*(self.scales[name].constrained.inputs for name in direct)) & set(self.scales)


class HierarchySearch(NamedTuple):
    hierarchies: list[Hierarchy]
    rejection_reasons: dict[str, str]  # for effects that are in no hierarchy


def find_hierarchies(structure: Structure, forms: Mapping[str, Form], sites: list[str]) -> HierarchySearch:
    """Find the hierarchies that consist of `sites`. Each has one likelihood, and shares no scale with another."""
    supported = {name: form for name, form in forms.items() if isinstance(form, SupportedForm)}
    graphs = {name: FactorGraph(x.predictor, structure.factors[name].log_density) for name, x in supported.items()}
    candidates = [site for site in sites if _is_coefficient(structure, forms, site)]
    multiplied_sites = _find_multiplied_sites([graph.predictor for graph in graphs.values()])
    all_effects: dict[str, Effect] = {}
    for site in reversed(candidates):  # A site's location can depend only on the sites before it.
        is_large = _is_large(structure, site)
        prior = structure.factors[site]
        # Testing every site would take quadratic time, since a rewrite traverses all the graphs.
        may_be_effect = is_large or prior.inputs != {site} or site in multiplied_sites
        if may_be_effect and (rewrite := rewrite_as_effect(prior, forms[site], graphs, is_large=is_large)):
            all_effects[site], graphs = rewrite

    hierarchies = []
    reasons: dict[str, str] = {}
    for name, (predictor, _) in graphs.items():
        coefficients = [site for site in candidates if site in predictor.inputs]
        effects = {site: all_effects[site] for site in coefficients if site in all_effects}
        fixed_sites = [site for site in coefficients if site not in all_effects]
        if not effects or predictor.inputs != set(coefficients) or not _is_affine(predictor):
            continue
        priors = [other for other in graphs if other != name and graphs[other].predictor.inputs & predictor.inputs]
        conflicts = [x for x in priors if not _is_fixed_prior(supported[x], graphs[x].predictor, fixed_sites)]
        # A factor also depends on any multiplier that was absorbed from it, which its rewritten graph does not show.
        dependents = structure.get_dependent_factors([*effects, *fixed_sites])
        conflicts += [factor.name for factor in dependents if factor.name not in {name, *priors, *effects}]
        if conflicts:
            factor_names = " and ".join(sorted([name, conflicts[0]]))
            reasons |= dict.fromkeys(effects, f"no hierarchy, as {factor_names} both depend on it")
            continue
        rewritten_forms = {}
        for factor_name in [name, *priors]:
            factor = replace(structure.factors[factor_name], log_density=graphs[factor_name].log_density)
            rewritten_forms[factor] = replace(supported[factor_name], predictor=graphs[factor_name].predictor)
        hierarchy = _build_hierarchy(structure, sites, fixed_sites, effects, rewritten_forms)
        if all(effect.absorbed_sites <= set(hierarchy.scales) - set(all_effects) for effect in effects.values()):
            hierarchies.append(hierarchy)
    scale_sites = [site for hierarchy in hierarchies for site in hierarchy.scales]
    return HierarchySearch([x for x in hierarchies if all(scale_sites.count(site) == 1 for site in x.scales)], reasons)


def _find_multiplied_sites(predictors: list[Node]) -> set[str]:
    """Return the sites that enter an operation, other than a sum or a concatenation, with two latent operands."""
    nodes = (node for node in find_ancestors(predictors) if node.kind not in ("add", "sub", "concatenate"))
    return set().union(*(node.inputs for node in nodes if sum(bool(x.inputs) for x in node.operands) > 1))


def _is_coefficient(structure: Structure, forms: Mapping[str, Form], site: str) -> bool:
    """Return whether `site` is unconstrained, and factors depend on it only through their predictors."""
    return structure.latents[site].is_real and all(
        isinstance(form := forms[factor.name], ConstantForm)
        or (isinstance(form, SupportedForm) and site not in form.parameter_inputs)
        for factor in structure.get_dependent_factors([site])
    )


def _is_large(structure: Structure, site: str) -> bool:
    """Return whether the site has a dense design for which an iterative solver is preferable to a Cholesky solver."""
    children = [factor for factor in structure.get_dependent_factors([site]) if factor.name != site]
    size = math.prod(structure.latents[site].value.shape)
    priors = [structure.factors.get(name) for factor in children for name in factor.inputs]
    fixed_sites = [x.name for x in priors if x and x.inputs <= {x.name} and structure.latents[x.name].is_real]
    if size > get_max_dense_columns(fixed_sites, children):
        return not has_sparse_design(children)
    return size > max(sum(math.prod(factor.batch_shape) for factor in children), _MAX_NARROW_SIZE)


def _is_affine(predictor: Node) -> bool:
    return not analyze_affine(predictor, predictor.inputs).rejection_reason


def _is_fixed_prior(form: Form, predictor: Node, fixed_sites: list[str]) -> bool:
    has_constant_scale = isinstance(form, GaussianForm) and not form.parameter_inputs
    return has_constant_scale and predictor.inputs <= set(fixed_sites) and _is_affine(predictor)


def _build_hierarchy(
    structure: Structure,
    sites: list[str],
    fixed_sites: list[str],
    effects: dict[str, Effect],
    forms: dict[Factor, SupportedForm],
) -> Hierarchy:
    """Add the scales: the `sites` that affect the block only through the effects' covariance or the noise's scale."""
    likelihood, form = next(iter(forms.items()))
    coefficients = {*fixed_sites, *effects}
    noise_sites = form.inverse_scale.inputs if isinstance(form, GaussianForm) else frozenset()
    covariance_sites = frozenset[str]().union(*(effect.covariance_factor.inputs for effect in effects.values()))

    def get_prior_factors(scale_sites: list[str]) -> list[Factor]:
        return [x for x in structure.get_dependent_factors(scale_sites) if x.name not in {likelihood.name, *effects}]

    candidates = {
        site: latent
        for site, latent in structure.latents.items()
        if site in sites
        and site not in coefficients | (form.parameter_inputs - noise_sites)
        and not latent.is_discrete
        and latent.constrained.inputs == latent.unconstrained.inputs
        and not any(site in other.constrained.inputs for other in structure.latents.values())
        and not any(factor.inputs & coefficients for factor in get_prior_factors([site]))
    }
    global_sites = {site for site, latent in candidates.items() if _is_small(latent)}
    scale_sites = global_sites & covariance_sites
    local_scales = {}
    for site in [site for site in candidates if site in covariance_sites - global_sites - noise_sites]:
        latent = _standardize_local_scale(candidates[site], structure.factors[site], global_sites)
        log_densities = [families.analyze_factor(factor).log_density for factor in get_prior_factors([site])]
        log_densities += [
            _trace_effect_log_density(effect, structure.latents[name].value)
            for name, effect in effects.items()
            if site in effect.covariance_factor.inputs
        ]
        if density := build_elementwise_density(latent, log_densities):
            candidates[site] = latent
            local_scales[site] = density
            # Under shrinkage the noise's scale is correlated with the global scale, so it joins the block.
            scale_sites |= {site} | (global_sites & (latent.constrained.inputs | noise_sites))
    scales = {site: latent for site, latent in candidates.items() if site in scale_sites}
    return Hierarchy(fixed_sites, effects, forms, scales, local_scales, get_prior_factors(list(scales)))


def _is_small(latent: Latent) -> bool:
    is_matrix = len(latent.value.shape) > len(latent.unconstrained.shape)
    return math.prod(latent.value.shape) <= (_MAX_GLOBAL_MATRIX_SIZE if is_matrix else _MAX_GLOBAL_SCALE_SIZE)


def _standardize_local_scale(latent: Latent, prior: Factor, global_sites: Set[str]) -> Latent:
    """For lam ~ HalfCauchy(tau), make log(lam / tau) the unconstrained value, so that a step of tau rescales lam."""
    name, power = _SCALE_PARAMETERS.get(prior.distribution_type, ("", 0))
    if name not in prior.parameters or not frozenset() < prior.parameters[name].inputs <= global_sites:
        return latent
    log_scale = trace_function(lambda parameter: power * jnp.log(parameter), prior.parameters[name])
    replacements = {latent.unconstrained: trace_function(jnp.add, latent.unconstrained, log_scale)}
    constrained, log_jacobian = substitute_nodes((latent.constrained, latent.log_jacobian), replacements)
    inverse = trace_function(jnp.subtract, latent.unconstrained_from_value, log_scale)
    return replace(latent, constrained=constrained, log_jacobian=log_jacobian, unconstrained_from_value=inverse)


def _trace_effect_log_density(effect: Effect, deviation: Node) -> Node:
    return trace_function(
        lambda factor, e: compute_effect_log_density(factor, effect.noise, e.ravel()),
        effect.covariance_factor,
        deviation,
    )
