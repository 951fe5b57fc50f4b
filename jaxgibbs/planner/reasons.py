"""The reason that a plan prints for a site with no Gibbs update."""

from collections.abc import Mapping, Set

from jaxgibbs.families.forms import Form, GaussianForm, SupportedForm, UnsupportedForm
from jaxgibbs.families.powers import build_power_forms
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.nodes import find_ancestors
from jaxgibbs.graph.power import find_monomial_degree
from jaxgibbs.model import Factor, Structure


def find_fallback_reason(
    structure: Structure, forms: Mapping[str, Form], site: str, fallback_sites: Set[str]
) -> str | None:
    """Return why `site` has no Gibbs update, or None if the Gaussian rule's rejection is the cause.

    Scale and parameter updates accept any prior, so the site's children are examined before its prior.

    Args:
        structure: The model.
        forms: The form of each factor, by name.
        site: A continuous site with no Gibbs update.
        fallback_sites: All such sites of its group.
    """
    prior = structure.factors[site]
    children = [factor for factor in structure.get_dependent_factors([site]) if factor is not prior]
    for factor in [*children, prior]:
        if control_flow := _describe_opaque_control_flow(factor, site):
            return f"{factor.name}: {site} reaches it through {control_flow}"
    is_real = structure.latents[site].is_real
    is_location = any(
        isinstance(form := forms[x.name], SupportedForm) and site in form.unwhitened_predictor.inputs for x in children
    )
    nonconjugate = [child for child in children if is_real or not _has_power_form(child, site)]
    for child in nonconjugate:
        if reason := _describe_unsupported_dependence(forms[child.name], site):
            return f"{child.name}: {reason}"
    if not all(isinstance(forms[child.name], SupportedForm) for child in children):
        child = (nonconjugate or children)[0]
        return f"{site}: its {prior.distribution_type.__name__} prior is not conjugate to {child.name}"
    if not children or is_location:
        return None
    for factor in [*children, prior]:
        if others := factor.inputs & fallback_sites - {site}:
            return f"{site}: it shares the factor {factor.name} with {min(others)}, which falls back"
    return f"{site}: its elements are not independent given the other sites"


def _describe_opaque_control_flow(factor: Factor, site: str) -> str | None:
    """Describe a control-flow primitive between `site` and `factor` that the analyses cannot inspect, if there is one.

    Every output of such a primitive appears to depend on the site, so any other reason could be false.
    """
    arguments = [x for part in (factor, *factor.inner_factors) for x in (part.value, *part.parameters.values())]
    operations = (node.operation for node in find_ancestors(arguments) if site in node.inputs)
    return next((x.opaque_description for x in operations if x and x.opaque_description), None)


def _describe_unsupported_dependence(form: Form, site: str) -> str | None:
    if isinstance(form, UnsupportedForm):
        return form.reason
    if isinstance(form, SupportedForm) and (
        primitive := analyze_affine(form.unwhitened_predictor, {site}).rejection_reason
    ):
        return f"{site} reaches it through {primitive}, which is not affine"
    if isinstance(form, GaussianForm) and site in form.covariance_inputs:
        return f"its covariance matrix depends on {site}"
    return None


def _has_power_form(factor: Factor, site: str) -> bool:
    """Return whether some prior of the site is conjugate to this factor."""
    return any(
        find_monomial_degree(form.base, site, allow_independent_elements=True) in (1, -1)
        and not any(x and site in x.inputs for x in form[1:])
        for form in build_power_forms(factor)
    )
