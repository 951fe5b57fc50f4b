"""Construction of a `Factor` from a sample site that is being traced."""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.model.compound import get_inner_distributions
from jaxgibbs.model.structure import ConstraintCheck, Factor

WRAPPER_TYPES = dist.MaskedDistribution, dist.ExpandedDistribution, dist.Independent
_NUMERIC_TYPES = Array, np.ndarray, np.generic, int, float

type SiteArray = Array | np.ndarray


class _UnwrappedDistribution(NamedTuple):
    """A distribution without its `WRAPPER_TYPES`, and their combined effect on its elements."""

    base: dist.Distribution
    batch_shape: tuple[int, ...]
    mask: SiteArray
    weight: SiteArray


def convert_to_array(site_name: str, value: Any) -> SiteArray:
    """Return `value` as one numeric array. Data remain NumPy arrays, so that validating them needs no compilation.

    Raises:
        ModelError: If `value` is not numeric, or is a NumPy masked array with masked elements.
    """
    if np.ma.is_masked(value):
        raise ModelError(
            f"{site_name} has a NumPy masked array, whose mask JAX ignores. Use handlers.mask or obs_mask."
        )
    if _contains_jax_array(value) and not isinstance(value, dict):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{site_name} has values of dtype {array.dtype}, but it must be one numeric array.")
    return array.astype(float) if array.dtype.kind in "iu" and np.abs(array).max(initial=0) >= 2**31 else array


def build_factor(
    name: str,
    distribution: dist.Distribution,
    value: Any,
    scale: ArrayLike | None,
    is_observed: bool,
    *,
    is_unmasked: bool = False,
) -> Factor:
    """Return the factor of a sample site. Call it inside `trace_function`, which converts its arrays to nodes.

    Args:
        name: The name of the site.
        distribution: Its distribution.
        value: Its observed or traced value.
        scale: The multiplier of its log-density, or None.
        is_observed: Whether it is observed.
        is_unmasked: Whether to ignore the mask of `distribution`.

    Raises:
        ModelError: If `value` has an invalid dtype or shape, or evaluating the density raises an exception.
    """
    value = convert_to_array(name, value)
    unwrapped = _unwrap_distribution(name, distribution, scale)
    if is_unmasked:
        unwrapped = unwrapped._replace(mask=np.asarray(True))
    base, _, mask, weight = unwrapped
    batch_shape = _compute_batch_shape(name, value, unwrapped)
    parameters = _get_parameters(name, base)
    checks = _build_constraint_checks(base, parameters, value)
    is_in_support: Any = checks["value"].is_satisfied
    log_density = _compute_log_density(name, base, value, mask, is_in_support)
    if scale is not None:
        log_density = jnp.where(weight == 0, 0, weight * log_density)
    inner_distributions = get_inner_distributions(base, value, mask, batch_shape)
    inner_factors = tuple(build_factor(name, *pair, None, is_observed) for pair in inner_distributions)
    arrays: Any = value, parameters, mask, weight, jnp.broadcast_to(log_density, batch_shape), checks, inner_factors
    return Factor(name, type(base), batch_shape, is_observed, *arrays)


def get_base_constraint(constraint: Constraint) -> Constraint:
    """Return `constraint` without its `constraints.independent` wrappers."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def _unwrap_distribution(name: str, distribution: Any, scale: ArrayLike | None) -> _UnwrappedDistribution:
    batch_shape = tuple(distribution.batch_shape)
    mask: SiteArray = np.asarray(True)
    weight = convert_to_array(name, 1.0 if scale is None else scale)
    while type(distribution) in WRAPPER_TYPES:
        if type(distribution) is dist.MaskedDistribution:
            mask = convert_to_array(name, distribution._mask) & mask
        elif type(distribution) is dist.Independent:
            new_axes = tuple(distribution.event_shape[: distribution.reinterpreted_batch_ndims])
            batch_shape += new_axes
            mask, weight = (x.reshape(x.shape + (1,) * len(new_axes)) if x.shape else x for x in (mask, weight))
        distribution = distribution.base_dist
    return _UnwrappedDistribution(distribution, batch_shape, mask, weight)


def _compute_batch_shape(name: str, value: SiteArray, unwrapped: _UnwrappedDistribution) -> tuple[int, ...]:
    """Return the shape of the log-density, or raise ModelError if the shape of `value` does not match it."""
    event_shape = tuple(unwrapped.base.event_shape)
    value_batch_shape = value.shape[: max(value.ndim - len(event_shape), 0)]
    mismatch = f"{name} has the shape {value.shape}, but its distribution has {unwrapped.batch_shape + event_shape}"
    try:
        batch_shape = np.broadcast_shapes(
            value_batch_shape, unwrapped.batch_shape, unwrapped.mask.shape, unwrapped.weight.shape
        )
        np.broadcast_shapes(value.shape, batch_shape + event_shape)
    except ValueError:
        raise ModelError(f"{mismatch}.") from None
    if 1 < math.prod(value_batch_shape) < math.prod(batch_shape):
        repeat_count = math.prod(batch_shape) // math.prod(value_batch_shape)
        raise ModelError(f"{mismatch}, so each value would count {repeat_count} times. Give both the same shape.")
    return batch_shape


def _get_parameters(name: str, base: Any) -> dict[str, SiteArray]:
    """Return the numeric parameters that `base` stores. Lazily computed ones are omitted."""
    attributes = vars(base.base_dist if type(base) in (dist.Wishart, dist.InverseWishart) else base)
    keys = [key for key in base.arg_constraints if isinstance(attributes.get(key), _NUMERIC_TYPES)]
    if type(base) is dist.NegativeBinomial2:  # It stores the rate instead of the mean.
        keys.append("rate")
    if type(base) is dist.BetaProportion:
        keys.extend(dist.Beta.arg_constraints)
    return {key: convert_to_array(name, attributes[key]) for key in keys}


def _build_constraint_checks(
    base: Any, parameters: dict[str, SiteArray], value: SiteArray
) -> dict[str, ConstraintCheck]:
    constrained_arrays = {
        key: (constraint, parameters[key])
        for key, constraint in base.arg_constraints.items()
        if key in parameters and not constraints.is_dependent(constraint)
    }
    constrained_arrays["value"] = base.support, value
    if type(base) is dist.IntervalCensoredDistribution:
        # The censored end of an interval may have any value, so it is replaced by the other end.
        is_censored = jnp.stack(jnp.broadcast_arrays(base.left_censored, base.right_censored), -1)
        endpoints = jnp.where(is_censored, value[..., ::-1], value)
        constrained_arrays["value"] = constraints.independent(base.support, 1), endpoints
    with np.errstate(invalid="ignore"):
        return {
            key: ConstraintCheck(
                description=_describe_constraint(constraint),
                is_satisfied=constraint(jnp.asarray(array) if _contains_jax_array(constraint) else array),
                allows_any_real=get_base_constraint(constraint) is constraints.real,
            )
            for key, (constraint, array) in constrained_arrays.items()
        }


def _compute_log_density(name: str, base: Any, value: SiteArray, mask: SiteArray, is_in_support: SiteArray) -> Array:
    """Return the masked log-density of each row, which is -inf outside a support whose bounds are traced."""
    distribution = copy.copy(base)
    distribution._validate_args = False  # The support of `base` is enforced below, only if its bounds can change.
    distribution = distribution.mask(jnp.asarray(mask) if isinstance(mask, Array) or mask.shape else bool(mask))
    argument = value.astype(np.int32) if value.dtype == bool else value
    is_outside_support = not isinstance(is_in_support, Array) and not np.all(is_in_support)
    if is_outside_support or type(base) is dist.MixtureGeneral:
        # Inner distributions warn about a concrete value outside their support, but not about a traced one.
        argument = jnp.asarray(argument)
    try:
        log_density = distribution.log_prob(argument)
    except Exception as error:
        raise ModelError(f"The density of {name} failed with {describe_failure(error)}") from error
    if _contains_jax_array(base.support):  # The bounds may depend on other sites, and NumPyro's densities ignore them.
        return jnp.where(is_in_support | ~mask, log_density, -jnp.inf)
    return log_density


def _contains_jax_array(tree: Any) -> bool:
    return any(isinstance(leaf, Array) for leaf in jax.tree.leaves(tree))


def _describe_constraint(constraint: Constraint) -> str:
    constraint = get_base_constraint(constraint)
    if isinstance(constraint, constraints.integer_interval):
        return "an integer from 0 to the number of trials, or to the last category"
    if constraint is constraints.boolean:
        return "0 or 1"
    if constraint is constraints.real:
        return "a finite number"
    if constraint is constraints.positive:
        return "positive"
    has_scalar_bounds = all(np.ndim(leaf) == 0 and not isinstance(leaf, Array) for leaf in jax.tree.leaves(constraint))
    return f"in {constraint}" if has_scalar_bounds else "within its bounds"
