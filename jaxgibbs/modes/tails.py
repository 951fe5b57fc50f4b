"""Raising an error for a posterior whose mass extends to the limits of floating point."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import numpyro.distributions as dist

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.kernels.gaussian.block import GaussianBlock
from jaxgibbs.model import Factor, Latent
from jaxgibbs.model.censoring import move_from_boundaries
from jaxgibbs.modes.density import BatchedDensity
from jaxgibbs.planner import Plan

_EXTREME_MAGNITUDE = 1e12  # A draw above this, or a constrained one below its reciprocal, is probed.
_MAX_PROBED_CHAINS = 128
_MAX_PROBED_COORDINATES = 64
_NEGLIGIBLE_LOG_DENSITY = 7.0  # below that of the draws
_MIN_DECAY_RATE = 0.5  # of the log-density, for each unit of the logarithm of the distance


def _is_improper(prior: Factor) -> bool:
    is_fully_counted = (
        prior.mask.inputs
        or prior.weight.inputs
        or np.all(evaluate_constant(prior.mask) & (evaluate_constant(prior.weight) > 0))
    )
    return prior.distribution_type is dist.ImproperUniform or not is_fully_counted


def _has_extreme_draws(latent: Latent, x: np.ndarray) -> bool:
    """Return whether the chains' last draws `x` are extreme, or tied, as happens where a bijection saturates."""
    if latent.is_near_boundary:
        return False
    if np.any(np.abs(x) > _EXTREME_MAGNITUDE):
        return True
    if latent.is_real or latent.unconstrained.shape != latent.value.shape:
        return False
    is_shared = any(np.any(np.sum(x == extreme, 0) > max(1, len(x) // 128)) for extreme in (x.min(0), x.max(0)))
    return is_shared or bool(np.any(np.abs(x) < 1 / _EXTREME_MAGNITUDE))


def check_tails(
    plan: Plan, values: Mapping[str, np.ndarray], get_density: Callable[[list[str]], BatchedDensity]
) -> None:
    """Probe the tails of each site that has an improper prior or extreme draws.

    Args:
        plan: The plan of the run, whose model must have a density.
        values: The last draw of each latent site, as [chain, ...].
        get_density: Returns a density that covers the given sites.

    Raises:
        ModelError: If the density does not decay before floating point overflows or saturates.
    """
    checked_blocks = [x for x in plan.updates if isinstance(x, GaussianBlock) and x.target.is_isolated]
    proved_proper = {site for block in checked_blocks for site in block.sites}
    sites = [
        site
        for site, latent in plan.reduced_structure.latents.items()
        if not (latent.is_discrete or site in proved_proper)
        and (_is_improper(plan.reduced_structure.factors[site]) or _has_extreme_draws(latent, values[site]))
    ]
    if not sites:
        return
    density = get_density(sites)
    values = {site: values[site][:_MAX_PROBED_CHAINS] for site in density.sites}
    positions = density.unconstrain_values(values)
    indices = density.get_coordinate_indices()
    coordinates = [(site, index, int(x)) for site in sites for index, x in np.ndenumerate(indices[site])]
    magnitudes = np.nan_to_num(np.abs(positions)).max(0).tolist()
    coordinates.sort(key=lambda entry: -magnitudes[entry[2]])
    for site, index, coordinate in coordinates[:_MAX_PROBED_COORDINATES]:
        for sign in 1, -1:
            if _has_nondecaying_tail(density, positions, values, site, coordinate, sign):
                raise ModelError(_describe_tail(plan, site, index, sign))


@np.errstate(all="ignore")
def _has_nondecaying_tail(
    density: BatchedDensity,
    positions: np.ndarray,
    values: Mapping[str, np.ndarray],
    site: str,
    coordinate: int,
    sign: int,
) -> bool:
    """Move one coordinate of the chain that is farthest out in this direction, up to the floating-point limit."""
    distances = sign * positions[:, coordinate]
    chain = int(np.nan_to_num(distances, nan=-np.inf, posinf=-np.inf).argmax())

    def evaluate_probes(coordinate_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-densities and the site's values."""
        probes = np.tile(positions[chain], (len(coordinate_values), 1))
        probes[:, coordinate] = sign * coordinate_values
        probe_values = {name: x[np.full(len(probes), chain)] for name, x in values.items()}
        log_densities = density.evaluate_positions(probes, probe_values).log_density
        return log_densities, density.constrain_positions(probes, probe_values)[site]

    # An exponential or a sigmoid has overflowed or saturated at these points. An ordered vector has both kinds.
    _, (near_value, far_value) = evaluate_probes(np.array([_EXTREME_MAGNITUDE, 2 * _EXTREME_MAGNITUDE]))
    is_linear = np.isfinite(far_value).all() and np.any(near_value != far_value)
    max_log_distance = math.log(np.finfo(density.dtype).max) - 4
    log_distances = np.r_[6:16:2, np.linspace(20, max_log_distance, 18)]
    probe_coordinates = np.exp(log_distances) if is_linear else log_distances
    log_densities, site_values = evaluate_probes(np.r_[distances[chain], probe_coordinates])
    if is_linear:  # The density of the logarithm of the distance.
        width = max(float(np.ptp(distances)), 1e-3 * abs(float(distances[chain])))
        log_densities += np.r_[np.log(width), log_distances]
    is_censored = move_from_boundaries(density.plan.reduced_structure.factors[site], site_values) != site_values
    if is_censored[-1].sum() > is_censored[1].sum():
        return False  # Censoring accounts for the mass beyond the limit.
    site_values = site_values[1:].reshape(len(probe_coordinates), -1)
    is_distinct = np.r_[True, np.any(site_values[1:] != site_values[:-1], 1)]
    valid = np.flatnonzero(np.isfinite(log_densities[1:]) & is_distinct)
    if len(valid) < 2:
        return False
    previous, last = valid[-2:]
    if distances[chain] > probe_coordinates[-1]:
        return True  # The chain is at the limit already, where rounding can distort the density.
    is_saturated = not is_distinct[last + 1 :].all()
    if not is_saturated and log_distances[last] < np.log(_EXTREME_MAGNITUDE):
        return False  # The model itself rules out what lies beyond.
    decrease = log_densities[1 + previous] - log_densities[1 + last]
    decay_rate = decrease / (log_distances[last] - log_distances[previous])
    return decay_rate < _MIN_DECAY_RATE and log_densities[1 + last] > log_densities[0] - _NEGLIGIBLE_LOG_DENSITY


def _describe_tail(plan: Plan, site: str, index: tuple[int, ...], sign: int) -> str:
    tail = f"its density does not decay as {site}{list(index) or ''} {'increases' if sign > 0 else 'decreases'}"
    if flat_sites := [
        name for name in plan.reduced_structure.latents if _is_improper(plan.reduced_structure.factors[name])
    ]:
        return (
            f"The posterior is improper: {tail}. Give {site if site in flat_sites else flat_sites[0]} a proper prior."
        )
    remedy = "Use a narrower prior" if plan.x64 else "Use a narrower prior, or call numpyro.enable_x64() first"
    return f"The posterior is improper, or too wide for floating point: {tail}. {remedy}."
