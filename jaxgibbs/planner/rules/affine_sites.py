"""The test of whether a site can join a Gaussian block.

Every predictor must be affine in the site. If the coefficients depend on no latent site other than a covariance, the
predictor is then jointly affine in any set of such sites.
"""

from collections.abc import Mapping, Set

from jaxgibbs.families.forms import ConstantForm, Form, UnsupportedForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.model import Structure
from jaxgibbs.planner.rules.gaussian import get_supported_forms


def find_rejection_reason(
    structure: Structure, forms: Mapping[str, Form], site: str, conditioning_sites: Set[str] = frozenset()
) -> str | None:
    """Return why `site` cannot join a Gaussian block, or None. Its coefficients may depend on `conditioning_sites`."""
    for factor in structure.get_dependent_factors([site]):
        if reason := _find_form_rejection(forms[factor.name], site, conditioning_sites):
            return f"{factor.name}: {reason}"
    return None if structure.latents[site].is_real else f"{site}: its support is bounded"


def _find_form_rejection(form: Form, site: str, conditioning_sites: Set[str]) -> str | None:
    if isinstance(form, UnsupportedForm):
        return form.reason
    if isinstance(form, ConstantForm):
        return None
    if site in form.parameter_inputs:
        return f"its scale depends on {site}"
    analysis = analyze_affine(form.unwhitened_predictor, {site})
    if analysis.rejection_reason:
        return f"{site} reaches it through {analysis.rejection_reason}, which is not affine"
    if other_sites := analysis.coefficient_inputs - conditioning_sites:
        return f"the coefficient of {site} depends on {', '.join(sorted(other_sites))}"
    return None


def find_multipliers(structure: Structure, forms: Mapping[str, Form], site: str) -> frozenset[str]:
    """Return the sites on which the coefficients of `site` depend."""
    predictors = [form.unwhitened_predictor for form in get_supported_forms(structure, forms, [site]).values()]
    return frozenset[str]().union(*(analyze_affine(predictor, {site}).coefficient_inputs for predictor in predictors))
