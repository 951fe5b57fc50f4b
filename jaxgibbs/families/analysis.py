"""The entry points that dispatch a factor to its family, and the corrections that apply to every family."""

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxgibbs.families import registry
from jaxgibbs.families.compound import Expansion
from jaxgibbs.families.forms import AugmentedForm, ConstantForm, FactorAnalysis, UnsupportedForm, reject_factor
from jaxgibbs.families.large_counts import stabilize_log_density
from jaxgibbs.graph.infinities import find_infinite_elements
from jaxgibbs.graph.nodes import Node, make_constant
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.model.censoring import censor_log_density

_ANALYSIS_CACHE: WeakKeyDictionary[Factor, FactorAnalysis] = WeakKeyDictionary()


def analyze_factor(factor: Factor) -> FactorAnalysis:
    """Find the form of a factor, and a numerically stable expression for its log-density.

    Args:
        factor: One sample site's term of the joint density.

    Returns:
        The analysis, which is cached. Its form is an `UnsupportedForm` if no family recognizes the factor.

    Raises:
        ModelError: If a family finds that the data are impossible, such as a positive count with no exposure.
    """
    if factor not in _ANALYSIS_CACHE:
        analysis = stabilize_log_density(factor, _analyze_without_certain_rows(factor))
        analysis = replace(analysis, log_density=censor_log_density(factor, analysis.log_density))
        _ANALYSIS_CACHE[factor] = _enforce_support(factor, analysis)
    return _ANALYSIS_CACHE[factor]


def get_log_density_terms(factors: Iterable[Factor]) -> list[Node]:
    """Return the cheapest stable expression for the joint log-density of some factors.

    Args:
        factors: The factors to include.

    Returns:
        Nodes of any shapes, whose elements sum to that log-density.
    """
    return [term for analysis in map(analyze_factor, factors) for term in analysis.terms or [analysis.log_density]]


def expand_factor(factor: Factor) -> Expansion | None:
    """Rewrite a compound factor, such as a mixture, as simpler factors and an auxiliary site.

    Args:
        factor: One sample site's term of the joint density.

    Returns:
        The expansion. None unless the factor is compound and observed, with a constant value, a constant mask, and
        weights of 0 or 1.
    """
    if factor.distribution_type not in registry.EXPANDERS or not factor.is_observed or factor.is_weighted:
        return None
    if factor.value.inputs or factor.mask.inputs:
        return None
    mask = trace_function(lambda mask, weight: mask & (weight > 0), factor.mask, factor.weight)
    return registry.EXPANDERS[factor.distribution_type](replace(factor, mask=mask))


def _dispatch_to_family(factor: Factor) -> FactorAnalysis:
    if not factor.inputs:
        return FactorAnalysis(ConstantForm(), factor.log_density)
    analyzers = (registry.BUILT_IN_ANALYZERS | registry.CUSTOM_ANALYZERS).get(factor.distribution_type, [])
    if analyses := [analysis for analyze in analyzers if (analysis := analyze(factor))]:
        return min(analyses, key=lambda analysis: isinstance(analysis.form, UnsupportedForm))
    name = "numpyro.factor" if factor.distribution_type is dist.Unit else factor.distribution_type.__name__
    return reject_factor(factor, f"{name} has no Gaussian form")


def _analyze_without_certain_rows(factor: Factor) -> FactorAnalysis:
    """Analyze the factor, masking the rows whose predictor is always infinite and gives them the probability 1."""
    analysis = _dispatch_to_family(factor)
    form = analysis.form
    if not isinstance(form, AugmentedForm) or form.latent_fields or form.likelihood.class_count > 1:
        return analysis
    infinities = find_infinite_elements(form.predictor)
    if infinities is None or not infinities.any():
        return analysis
    decays_below, decays_above = (mask.reshape(infinities.shape) for mask in form.likelihood.get_tail_decay_masks())
    is_uncertain = make_constant((infinities == 0) | np.where(infinities < 0, decays_below, decays_above), bool)
    analysis = _dispatch_to_family(replace(factor, mask=trace_function(jnp.logical_and, factor.mask, is_uncertain)))
    assert isinstance(analysis.form, AugmentedForm)
    predictor = trace_function(lambda is_used, eta: jnp.where(is_used, eta, 0), is_uncertain, form.predictor)
    return replace(analysis, form=replace(analysis.form, predictor=predictor))


def _enforce_support(factor: Factor, analysis: FactorAnalysis) -> FactorAnalysis:
    """Give the log-density -inf to an observed value outside the support.

    The validation of data cannot reject such a value if the value or its mask depends on a latent site.
    """
    check = factor.constraint_checks["value"]
    if not factor.is_observed or check.allows_any_real:
        return analysis
    is_always_masked = not factor.mask.inputs and ~evaluate_constant(factor.mask)
    if not check.is_satisfied.inputs and (evaluate_constant(check.is_satisfied) | is_always_masked).all():
        return analysis
    is_outside = trace_function(
        lambda is_inside, mask: jnp.broadcast_to(mask & ~is_inside, factor.batch_shape), check.is_satisfied, factor.mask
    )
    log_density = trace_function(
        lambda log_density, is_outside: jnp.where(is_outside, -jnp.inf, log_density), analysis.log_density, is_outside
    )
    return replace(analysis, log_density=log_density, terms=None)
