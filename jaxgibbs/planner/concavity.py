"""Proofs that a connected group of sites is unimodal, so that it needs no search for other modes."""

from collections.abc import Iterable

import numpy as np
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.distributions import OrderedProbit
from jaxgibbs.families.forms import ConstantForm, SupportedForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.conjugate import ConjugateKernel
from jaxgibbs.model import Factor, Structure

# Distributions that are log-concave in their value, if the named parameters are at least 1.
_CONCAVE_IN_VALUE: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([dist.HalfNormal, dist.Exponential, dist.Uniform, dist.Logistic, dist.Gumbel], ()),
    dist.Gamma: ("concentration",),
    dist.Weibull: ("concentration",),
    dist.Dirichlet: ("concentration",),
    dist.Beta: ("concentration1", "concentration0"),
}


def find_possibly_multimodal_sites(structure: Structure, updates: Iterable[Update]) -> tuple[str, ...]:
    """Return the sites of each connected group that is not log-concave, drawn exactly, or wholly discrete.

    The initial values of discrete sites cover their whole range, so those chains are already dispersed.
    """
    exact_groups = [list(update.sites) for update in updates if isinstance(update, ConjugateKernel)]
    sites: set[str] = set()
    for group in structure.find_connected_components(structure.latents):
        is_discrete = [structure.latents[site].is_discrete for site in group]
        if group in exact_groups or all(is_discrete):
            continue
        if any(is_discrete) or not all(_is_log_concave(factor) for factor in structure.get_dependent_factors(group)):
            sites.update(group)
    return tuple(site for site in structure.latents if site in sites)


def _is_affine(node: Node) -> bool:
    return not analyze_affine(node, node.inputs).rejection_reason


def _is_log_concave(factor: Factor) -> bool:
    """Return whether the factor is proved log-concave in the values of all the sites on which it depends."""
    form = families.analyze_factor(factor).form
    if isinstance(form, ConstantForm):
        return True
    if factor.mask.inputs or factor.weight.inputs:
        return False
    if factor.distribution_type in (dist.OrderedLogistic, OrderedProbit):  # Pratt (1981)
        return not factor.value.inputs and all(map(_is_affine, factor.parameters.values()))
    if isinstance(form, SupportedForm):
        return form.likelihood.is_log_concave and not form.parameter_inputs and _is_affine(form.unwhitened_predictor)
    if factor.distribution_type not in _CONCAVE_IN_VALUE or any(node.inputs for node in factor.parameters.values()):
        return False
    concentrations = [factor.parameters[name] for name in _CONCAVE_IN_VALUE[factor.distribution_type]]
    return all(np.all(evaluate_constant(x) >= 1) for x in concentrations) and _is_affine(factor.value)
