"""The exceptions, the warning, and helpers for their messages."""

import numpy as np


class ModelError(ValueError):
    """Raised when a model, its data or an argument is invalid. The message names the cause."""


class ConvergenceWarning(UserWarning):
    """Issued when a run ends before its chains pass the convergence checks."""


def validate_integer(name: str, value: object, minimum: int, *, allow_none: bool = True) -> None:
    """Raise ModelError unless `value`, the argument `name`, is an integer of at least `minimum`."""
    if value is None and allow_none:
        return
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ModelError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def describe_failure(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


class UnsupportedBlockError(Exception):
    """A proposed block cannot be built. The message gives the reason, and the planner tries other kernels."""
