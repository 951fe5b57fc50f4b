"""Detection of data that JAX would silently corrupt, by converting them to 32 bits or by dropping a NumPy mask."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.nodes import Node, find_all_ancestors

_MAX_ROUNDING_FRACTION = 0.01  # of a column's standard deviation, for the error of rounding it to float32
_FLOAT32_ROUNDING_ERROR = 2.0**-24  # relative to the magnitude of a value
_FLOAT64_NOISE = 1e-14  # A relative tolerance below this means that the column is constant up to rounding error.
_MAX_NESTING_DEPTH = 4  # of the containers that are searched for data


class _LossyConversion(NamedTuple):
    converted_column: np.ndarray
    description: str  # completes the error message "<site> depends on ..."


def check_conversions(outputs: dict[str, Node], data_sources: Any) -> None:
    """Raise ModelError if one of `outputs` depends on a lossy conversion of a column in `data_sources`.

    A column is reported only if its converted values occur in the graph, because the model may transform it first.
    """
    for column in _iterate_columns(data_sources):
        for conversion in _find_lossy_conversions(column):
            for name, output in outputs.items():
                if any(_contains_column(node, conversion.converted_column) for node in find_all_ancestors([output])):
                    raise ModelError(f"{name} depends on {conversion.description}.")


def _iterate_columns(source: Any, remaining_depth: int = _MAX_NESTING_DEPTH) -> Iterator[np.ndarray]:
    """Yield the columns of each 64-bit or masked numeric vector or matrix in `source`."""
    type_name = type(source).__name__  # Comparing names avoids the slow import of pandas.
    if isinstance(source, np.ndarray) or type_name == "Series":
        array = np.asanyarray(source)
        is_numeric_table = array.dtype.kind in "iuf" and array.ndim in (1, 2) and array.size > 1
        if is_numeric_table and (array.itemsize == 8 or np.ma.isMA(array)):
            yield from (column.copy() for column in array.reshape(len(array), -1).T)
    elif remaining_depth and (isinstance(source, dict | list | tuple) or type_name == "DataFrame"):
        items = source.values() if isinstance(source, dict) else source
        for item in [source[name] for name in source.columns] if type_name == "DataFrame" else items:
            yield from _iterate_columns(item, remaining_depth - 1)


def _find_lossy_conversions(column: np.ndarray) -> Iterator[_LossyConversion]:
    if np.ma.is_masked(column):
        description = "a NumPy masked array, whose mask JAX ignores. Use handlers.mask, or drop the rows"
        for dtype in np.float32, np.float64, np.int32, np.int64:
            yield _LossyConversion(np.ma.getdata(column).astype(dtype), description)
        return
    if column.dtype.itemsize < 8 or not np.isfinite(magnitude := np.abs(column).max()):
        return
    if column.dtype.kind != "f" and magnitude >= 2**31:
        description = f"integers up to {magnitude:.3g}, which overflow 32 bits. Convert them to floats"
        yield _LossyConversion(column.astype(np.int32), description)
    standard_deviation = np.std(column)
    tolerance = _MAX_ROUNDING_FRACTION * standard_deviation
    if _FLOAT32_ROUNDING_ERROR * magnitude > tolerance > _FLOAT64_NOISE * magnitude:
        rounded = column.astype(np.float32)
        if np.std(rounded - column) > tolerance:
            yield _LossyConversion(
                rounded,
                f"data near {magnitude:.3g} with a standard deviation of only {standard_deviation:.3g}, which float32 "
                "cannot represent. Center them, or call numpyro.enable_x64() first",
            )


def _contains_column(node: Node, column: np.ndarray) -> bool:
    if node.value is None or node.dtype != column.dtype or node.shape[:1] != column.shape:
        return False
    return bool((node.value.reshape(len(column), -1) == column[:, None]).all(0).any())
