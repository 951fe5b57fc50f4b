"""The pointwise log-likelihood, with one term for each event of an observed site."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import build_program, evaluate_constant
from jaxgibbs.host import check_draw_memory
from jaxgibbs.model import Factor
from jaxgibbs.posterior.fitted_model import FittedModel, to_site_names
from jaxgibbs.posterior.marginalization import build_marginal_likelihood
from jaxgibbs.posterior.simulation import Arrays, evaluate_program_batch, map_draws


class LooTerms(NamedTuple):
    """The inputs of a leave-one-out estimate."""

    log_likelihood: np.ndarray  # [chain, draw, observation]
    has_discrete_parent: np.ndarray  # whether each observation's term is conditional on a discrete latent site


def select_factors(fitted_model: FittedModel, sites: Sequence[str] | str | None) -> dict[str, Factor]:
    """Return the factors of the observed `sites`, by default of those that hold data.

    A site with `obs_mask` can be named with or without the suffix `_observed`.

    Raises:
        ModelError: If a name is not that of an observed site, or no site is selected.
    """
    observed = {name: factor for name, factor in fitted_model.structure.factors.items() if factor.is_observed}
    if sites is None:
        factors = {
            name: x for name, x in observed.items() if not x.value.inputs and x.distribution_type is not dist.Unit
        }
        if not factors:
            raise ModelError("The model has no observed site, so it has no pointwise log-likelihood.")
        return factors
    available = f"The observed sites are {', '.join(observed)}." if observed else "The model has no observed site."
    factors = {}
    for name in to_site_names(sites):
        if (factor := observed.get(name) or observed.get(f"{name}_observed")) is None:
            raise ModelError(f"{name} is not an observed site. {available}")
        factors[name] = factor
    if not factors:
        raise ModelError(f"No site is named. {available}")
    return factors


def select_loo_factors(fitted_model: FittedModel, site: Sequence[str] | str | None) -> dict[Factor, np.ndarray]:
    """Return the factors to cross-validate, each with the number of observations that each event represents.

    Raises:
        ModelError: If `site` is None although several sites hold data, or the frequencies are not integers.
    """
    factors = select_factors(fitted_model, site)
    if site is None and len(factors) > 1:
        raise ModelError(
            f"The model has the observed sites {', '.join(factors)}. Pass the outcome as site=, such as "
            f"site={list(factors)[-1]!r}, or a list of sites to pool their observations."
        )
    frequencies = {factor: _get_frequencies(fitted_model, factor) for factor in factors.values()}
    if sum(x.sum() for x in frequencies.values()) < 2:
        raise ModelError(
            f"Leave-one-out needs two or more events, but {', '.join(factors)} has fewer. Declare independent rows "
            "with numpyro.plate, not with to_event."
        )
    return frequencies


def _get_frequencies(fitted_model: FittedModel, factor: Factor) -> np.ndarray:
    if factor.mask.inputs or factor.weight.inputs:
        raise ModelError(f"The mask or the weight of {factor.name} is latent, so its observations are not fixed.")
    weights = np.broadcast_to(
        np.where(evaluate_constant(factor.mask), evaluate_constant(factor.weight), 0), factor.batch_shape
    )
    weights = weights.reshape(math.prod(fitted_model.get_batch_shape(factor)), -1)
    frequencies = weights.max(1, initial=0)
    if np.any(frequencies % 1):
        raise ModelError(
            f"Leaving one observation out needs integer weights, but {factor.name} has the weight "
            f"{frequencies[frequencies % 1 > 0][0]:g}."
        )
    return frequencies.astype(int)


def compute_log_likelihood(
    fitted_model: FittedModel, factors: Mapping[str, Factor], draws: Mapping[str, np.ndarray]
) -> Arrays:
    """Return the masked and weighted log-density of each event of `factors`, as [chain, draw, *batch_shape]."""
    log_densities = build_program(
        {name: families.analyze_factor(factor).log_density for name, factor in factors.items()}
    )
    device_program = jax.device_put(log_densities)
    event_axes = {
        name: tuple(range(-fitted_model.sites[factor.name].reinterpreted_axis_count, 0))
        for name, factor in factors.items()
    }

    def evaluate_batch(values: Arrays, _: np.ndarray) -> Arrays:
        row_terms = evaluate_program_batch(device_program, values)
        return {name: np.asarray(row_terms[name]).sum(axes) for name, axes in event_axes.items()}

    return map_draws(evaluate_batch, draws, sum(math.prod(factor.batch_shape) for factor in factors.values()))


def compute_loo_terms(
    fitted_model: FittedModel, frequencies: Mapping[Factor, np.ndarray], draws: Mapping[str, np.ndarray]
) -> LooTerms:
    """Return one log-likelihood term for each observation, given the `frequencies` from `select_loo_factors`."""
    draw_shape = next(iter(draws.values())).shape[:2]
    observation_count = sum(int(x.sum()) for x in frequencies.values())
    check_draw_memory("The log-likelihood", 8 * math.prod(draw_shape) * observation_count)
    terms = []
    has_discrete_parent = []
    for factor, counts in frequencies.items():
        parents = {name for name in factor.inputs if fitted_model.structure.latents[name].is_discrete}
        if marginal := build_marginal_likelihood(fitted_model.structure, factor, len(counts)):
            parents.remove(marginal.site)
            events = marginal.compute_log_likelihood(draws)
        else:
            events = compute_log_likelihood(fitted_model, {factor.name: factor}, draws)[factor.name]
        unweighted = events.reshape(*draw_shape, -1) / np.maximum(counts, 1).astype(events.dtype)
        terms.append(np.repeat(unweighted, counts, -1))
        has_discrete_parent.append(np.full(counts.sum(), bool(parents)))
    return LooTerms(np.concatenate(terms, -1), np.concatenate(has_discrete_parent))
