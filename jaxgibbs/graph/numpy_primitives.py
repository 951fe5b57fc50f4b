"""NumPy implementations of common JAX primitives.

Tracing a model folds many small constants, and XLA would compile a separate program for each of them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import gammaln

_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "is_finite": np.isfinite, "log": np.log, "lgamma": gammaln},
    "reshape": np.ravel,
    "squeeze": np.ravel,
}


def evaluate_in_numpy(
    name: str, params: Mapping[str, Any], operands: Sequence[Any], shape: tuple[int, ...], dtype: DTypeLike
) -> np.ndarray | None:
    """Return the result of the primitive `name`, which has `shape` and `dtype`, or None if it needs XLA."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in operands):
        return None
    if name == "reshape" and params["dimensions"] is not None:
        return None
    with np.errstate(all="ignore"):
        if name in _NUMPY_FUNCTIONS:
            result = _NUMPY_FUNCTIONS[name](*operands)
        elif name == "select_n" and operands[0].dtype == bool:
            result = np.where(operands[0], operands[-1], operands[1])
        elif name == "div" and operands[0].dtype.kind == "f":
            result = np.divide(*operands)
        elif name == "convert_element_type" and (operands[0].dtype.kind != "f" or np.dtype(dtype).kind == "f"):
            result = operands[0]
        elif name == "broadcast_in_dim" and np.all(np.diff(params["broadcast_dimensions"]) > 0):
            new_axes = tuple(set(range(len(shape))) - set(params["broadcast_dimensions"]))
            result = np.broadcast_to(np.expand_dims(operands[0], new_axes), shape)
        else:
            return None
        return np.asarray(result).astype(dtype, order="C", copy=False).reshape(shape)
