"""The fitted polynomials that the variates use. scripts/fit_polynomials.py writes their coefficients."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from jax import Array


@cache
def _load_fits() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("polynomials.json").read_bytes())


def _evaluate_horner(coefficients: Any, variables: list[Array]) -> Any:
    """Apply Horner's rule recursively. `coefficients` has one level of nested lists for each variable."""
    if not variables:
        return coefficients
    total = _evaluate_horner(coefficients[-1], variables[1:])
    for coefficient in reversed(coefficients[:-1]):
        total = total * variables[0] + _evaluate_horner(coefficient, variables[1:])
    return total


def evaluate_polynomial(name: str, *variables: Array) -> Array:
    """Evaluate the fit called `name`, after mapping each variable from its fitted interval to [-1, 1]."""
    fit = _load_fits()[name]
    pairs = zip(variables, fit["box"], strict=True)
    normalized = [x * (2 / (high - low)) - (high + low) / (high - low) for x, (low, high) in pairs]
    return _evaluate_horner(fit["coefficients"], normalized)
