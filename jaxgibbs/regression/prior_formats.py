"""Conversion of a prior to text for display, and to and from JSON data for a saved fit."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from jaxgibbs import priors
from jaxgibbs.errors import ModelError
from jaxgibbs.model.factors import get_base_constraint

_SHRINKAGE_CLASSES = {cls.__name__: cls for cls in (priors.Horseshoe, priors.Lasso, priors.SpikeAndSlab)}


def is_flat(prior: object) -> bool:
    """Return whether `prior` is the improper uniform distribution on the real numbers."""
    return isinstance(prior, dist.ImproperUniform) and get_base_constraint(prior.support) is dist.constraints.real


def format_prior(prior: Any) -> str:
    """Return the text that a fit prints for a prior, or for one of a prior's arguments."""
    if isinstance(prior, priors.Shrinkage):
        return repr(prior)
    if is_flat(prior):
        return "flat"
    if isinstance(prior, dist.Distribution):
        return f"{type(prior).__name__}({', '.join(map(format_prior, _get_arguments(prior).values()))})"
    is_scalar = np.size(prior) == 1 and np.asarray(prior).dtype.kind in "fiu"
    return f"{float(np.ravel(prior)[0]):.3g}" if is_scalar else "..."


def encode_prior(prior: Any) -> Any:
    """Convert a prior, or one of a prior's arguments, to data that `json.dumps` accepts.

    Raises:
        ModelError: If the prior's class is not NumPyro's, or does not store its constructor's arguments.
    """
    if prior is None or is_flat(prior):
        return prior and "flat"
    class_name = type(prior).__name__
    if type(prior) in _SHRINKAGE_CLASSES.values():
        return {"class": class_name, **dataclasses.asdict(prior)}
    if isinstance(prior, int | float | np.generic | np.ndarray | jax.Array):
        return np.asarray(prior).tolist()
    is_numpyro_class = getattr(dist, class_name, None) is type(prior)
    if not is_numpyro_class or any(value is None for value in _get_arguments(prior).values()):
        raise ModelError(f"A prior with a {class_name} cannot be saved. Save fit.posterior instead.")
    return {"class": class_name} | {name: encode_prior(value) for name, value in _get_arguments(prior).items()}


def decode_prior(data: Any) -> Any:
    """Rebuild a prior from the result of `encode_prior`.

    Raises:
        ModelError: If `data` names a class that is not a NumPyro distribution.
    """
    if not isinstance(data, dict):
        return priors.flat if data == "flat" else np.array(data) if isinstance(data, list) else data
    arguments = {name: value for name, value in data.items() if name != "class"}
    if data["class"] in _SHRINKAGE_CLASSES:
        return _SHRINKAGE_CLASSES[data["class"]](**arguments)
    cls = getattr(dist, data["class"], None)
    if not (isinstance(cls, type) and issubclass(cls, dist.Distribution)):
        raise ModelError(f"NumPyro has no distribution {data['class']}.")
    return cls(**{name: decode_prior(value) for name, value in arguments.items()})


def _get_arguments(distribution: dist.Distribution) -> dict[str, Any]:
    """Return the attribute named after each parameter of the constructor, or None if there is no such attribute."""
    names = inspect.signature(type(distribution)).parameters
    return {name: getattr(distribution, name, None) for name in names if name != "validate_args"}
