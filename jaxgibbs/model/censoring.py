"""Latent sites whose prior may put mass closer to a boundary than floating point can represent.

Near a boundary, the gamma, inverse gamma, beta and Dirichlet densities are t^(a - 1) in the distance t. With a small
exponent a, much of the mass can lie below the smallest representable distance t0. A value at t0 therefore stands for
the whole interval (0, t0], as a censored observation does, and its density is the interval's mass divided by t0. A
clipped draw is then an exact draw, and the conditional of a latent exponent is unbiased.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.graph.nodes import Node, make_constant
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model.structure import Factor, Latent, Structure

# In unconstrained coordinates a censored value has an exponential tail. Any fixed rate is valid, and the exponent
# itself makes the density smooth. This rate is used where the exponent is latent.
_DEFAULT_TAIL_RATE = 0.1
_NEAR_BOUNDARY_RATIO = 16  # Within this multiple of t0, a round trip through unconstrained coordinates is inexact.


def _get_min_value() -> float:
    """Return t0 at zero. Its margin over the smallest normal float keeps the gradient of a * log(value) finite."""
    return float(jnp.finfo(jnp.result_type(float)).tiny) * 2**10


def _get_min_gap() -> float:
    """Return t0 at one: the distance from 1 to the next smaller float."""
    return float(jnp.finfo(jnp.result_type(float)).epsneg)


class Boundary(NamedTuple):
    """A boundary of a support at which values are censored."""

    compute_distance: Callable[[Any], Any]  # t from the value, and also the value from t
    get_min_distance: Callable[[], float]  # t0
    interval_ratio: float = 1.0  # of the censored interval's length to t0. Rounding to the nearest float widens it.

    def is_censored(self, value: Any, distance_ratio: float = 1) -> Any:
        """Return whether each element of `value` is within `distance_ratio` * t0 of the boundary."""
        return self.compute_distance(value) <= distance_ratio * self.get_min_distance()


_ZERO = Boundary(lambda value: value, _get_min_value)
_ONE = Boundary(lambda value: 1 - value, _get_min_gap, 1.5)
_INFINITY = Boundary(lambda value: 1 / value, _get_min_value)


def constrain_positive(log_value: Array) -> Array:
    """Return exp(log_value), clipped to [t0, 1 / t0]."""
    max_value = 1 / _get_min_value()
    return jnp.clip(jnp.exp(jnp.minimum(log_value, np.log(2 * max_value))), _get_min_value(), max_value)


def constrain_probability(log_odds: Array) -> Array:
    """Return the clipped sigmoid. Values near 1 are computed from their complement, so that they round correctly."""
    value = jax.nn.sigmoid(log_odds)
    # With `log_odds > 0` as the condition, XLA would recompute a draw of `log_odds` for each row that uses it.
    value = jnp.where(value > 0.5, 1 - jax.nn.sigmoid(-log_odds), value)
    return jnp.clip(value, _get_min_value(), 1 - _get_min_gap())


class _ConstrainedValue(NamedTuple):
    value: Array
    log_jacobian: Array  # at the censored value
    log_distances: dict[Boundary, Array]  # before censoring


def _map_positive(unconstrained: Array) -> _ConstrainedValue:
    value = constrain_positive(unconstrained)
    return _ConstrainedValue(value, jnp.log(value), {_ZERO: unconstrained, _INFINITY: -unconstrained})


def _map_probability(unconstrained: Array) -> _ConstrainedValue:
    value = constrain_probability(unconstrained)
    return _ConstrainedValue(value, jnp.log(value) + jnp.log1p(-value), {_ZERO: unconstrained, _ONE: -unconstrained})


def _get_stick_offsets(break_count: int) -> np.ndarray:
    return np.log(np.arange(break_count, 0, -1))


def _map_simplex(unconstrained: Array) -> _ConstrainedValue:
    """Apply NumPyro's stick-breaking transform in log space."""
    log_odds = unconstrained - _get_stick_offsets(unconstrained.shape[-1])
    zero = jnp.zeros((*unconstrained.shape[:-1], 1))
    log_remainders = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-log_odds), -1)], -1)
    log_value = log_remainders + jnp.concatenate([jax.nn.log_sigmoid(log_odds), zero], -1)
    value = constrain_positive(log_value)
    return _ConstrainedValue(value, jnp.log(value), {_ZERO: log_value})


def _unconstrain_simplex(value: Array) -> Array:
    remainders = jax.lax.cumsum(value[..., 1:], value.ndim - 1, reverse=True)
    return jnp.log(value[..., :-1]) - jnp.log(remainders) + _get_stick_offsets(value.shape[-1] - 1)


class _CensoredPrior(NamedTuple):
    map_to_support: Callable[[Array], _ConstrainedValue]
    get_exponents: Callable[[dict[str, Node]], dict[Boundary, Node]]  # from the parameters


_BETA = _CensoredPrior(
    _map_probability, lambda parameters: {_ZERO: parameters["concentration1"], _ONE: parameters["concentration0"]}
)
_CENSORED_PRIORS: dict[type, _CensoredPrior] = {
    dist.Gamma: _CensoredPrior(_map_positive, lambda parameters: {_ZERO: parameters["concentration"]}),
    dist.Chi2: _CensoredPrior(
        _map_positive, lambda parameters: {_ZERO: trace_function(lambda df: df / 2, parameters["df"])}
    ),
    dist.InverseGamma: _CensoredPrior(_map_positive, lambda parameters: {_INFINITY: parameters["concentration"]}),
    dist.Beta: _BETA,
    dist.BetaProportion: _BETA,
    dist.Dirichlet: _CensoredPrior(_map_simplex, lambda parameters: {_ZERO: parameters["concentration"]}),
}


def get_censored_exponents(factor: Factor) -> dict[Boundary, Node]:
    """Return the exponent at each boundary, if `factor` is a prior with an exponent that may be below 1."""
    if factor.distribution_type not in _CENSORED_PRIORS or factor.is_observed or factor.value.kind != "input":
        return {}
    exponents = _CENSORED_PRIORS[factor.distribution_type].get_exponents(factor.parameters)
    may_be_small = any(node.inputs or np.any(evaluate_constant(node) < 1) for node in exponents.values())
    if not may_be_small:
        return {}
    if factor.is_unmasked_and_unweighted:
        return exponents

    def weight_exponent(exponent: Array, mask: Array, weight: Array) -> Array:
        weight = jnp.where(mask, weight, 0)
        return 1 + (weight[..., None] if factor.distribution_type is dist.Dirichlet else weight) * (exponent - 1)

    return {
        boundary: trace_function(weight_exponent, x, factor.mask, factor.weight) for boundary, x in exponents.items()
    }


def move_from_boundaries(prior: Factor, values: np.ndarray) -> np.ndarray:
    """Return the NumPy `values` of a site, with each censored element moved slightly into the support."""
    for boundary in get_censored_exponents(prior):
        inner_value = boundary.compute_distance(_NEAR_BOUNDARY_RATIO * boundary.get_min_distance())
        values = np.where(boundary.is_censored(values), inner_value, values)
    return values


def censor_log_density(factor: Factor, log_density: Node) -> Node:
    """Add to a prior's log-density the log-ratio of each censored interval's mean density to that at its end."""
    exponents = get_censored_exponents(factor)
    if not exponents:
        return log_density

    def add_corrections(log_density: Array, value: Array, exponent_values: list[Array]) -> Array:
        for boundary, exponent in zip(exponents, exponent_values, strict=True):
            correction = exponent * np.log(boundary.interval_ratio) - jnp.log(exponent)
            corrections = jnp.where(boundary.is_censored(value), correction, 0)
            log_density += corrections.sum(-1) if factor.distribution_type is dist.Dirichlet else corrections
        return log_density

    return trace_function(add_corrections, log_density, factor.value, list(exponents.values()))


def _censor_latent(latent: Latent, prior: Factor) -> Latent:
    exponents = get_censored_exponents(prior)
    if not exponents:
        return latent
    default_rate = make_constant(_DEFAULT_TAIL_RATE, latent.unconstrained.dtype)

    def map_to_support(unconstrained: Array, rates: list[Array]) -> tuple[Array, Array]:
        value, log_jacobian, log_distances = _CENSORED_PRIORS[prior.distribution_type].map_to_support(unconstrained)
        for boundary, rate in zip(exponents, rates, strict=True):
            excess = log_distances[boundary] - np.log(boundary.interval_ratio * boundary.get_min_distance())
            log_jacobian += jnp.where(boundary.is_censored(value), jnp.log(rate) + rate * excess, 0)
        for boundary in [boundary for boundary in log_distances if boundary not in exponents]:
            log_jacobian += jnp.where(boundary.is_censored(value), -jnp.inf, 0)  # The density would be flat there.
        return value, log_jacobian

    def is_near_boundary(value: Array) -> Any:
        return jnp.stack([boundary.is_censored(value, _NEAR_BOUNDARY_RATIO).any() for boundary in exponents]).any()

    rates = [default_rate if node.inputs else node for node in exponents.values()]
    constrained, log_jacobian = trace_function(map_to_support, latent.unconstrained, rates)
    return replace(
        latent,
        constrained=constrained,
        log_jacobian=log_jacobian,
        unconstrained_from_value=trace_function(_unconstrain_simplex, latent.value)
        if prior.distribution_type is dist.Dirichlet
        else latent.unconstrained_from_value,
        is_near_boundary=trace_function(is_near_boundary, latent.value),
    )


def censor_latents(structure: Structure) -> Structure:
    """Give each censored site a map from unconstrained coordinates that is consistent with `censor_log_density`."""
    latents = {name: _censor_latent(latent, structure.factors[name]) for name, latent in structure.latents.items()}
    return replace(structure, latents=latents)


def get_boundary_flag(structure: Structure, sites: Iterable[str]) -> Node | None:
    """Return a node for whether any of `sites` is near a censored boundary, or None if none is censored."""
    flags = [flag for site in sites if (flag := structure.latents[site].is_near_boundary)]
    return trace_function(lambda flags: jnp.stack(flags).any(), flags) if flags else None


def get_boundary_barriers(structure: Structure, sites: Iterable[str]) -> list[Node]:
    """Return log-density terms that are -inf where one of `sites` is near a censored boundary.

    A move that recomputes its unconstrained position from the values must neither enter nor leave such a point.
    """
    flag = get_boundary_flag(structure, sites)
    return [trace_function(lambda is_near: jnp.where(is_near, -jnp.inf, 0.0), flag)] if flag else []
