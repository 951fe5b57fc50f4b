"""Copying the data that a model function can read: its arguments, closure variables and global variables."""

import copy
import dis
import enum
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

_MAX_COPIED_BYTES = 2**26
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"jax", "jaxgibbs", "numpyro"}
_COPIED_LIBRARY_CLASSES = SimpleNamespace, Messenger, Distribution


def copy_inputs[T](inputs: T) -> T:
    """Return a copy of `inputs` that later assignments and in-place writes do not affect.

    An array of more than 64 MiB is shared and not copied, so that planning does not double a large data set.
    So are inputs that are nested beyond the recursion limit.
    """
    try:
        return map_arrays(_copy_array, inputs)
    except RecursionError:
        return inputs


def map_arrays[T](transform: Callable[[Any], Any], inputs: T) -> T:
    """Return a copy of `inputs` in which each array is replaced by `transform(array)`.

    Args:
        transform: Called with each array, data frame, sparse matrix and list of numbers.
        inputs: Any nesting of containers, user-defined objects and user-defined functions. Modules, classes and the
            other objects of libraries are shared with the copy.
    """
    return _ArrayMapper(transform).map_value(inputs)


def _copy_array(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array if array.nbytes > _MAX_COPIED_BYTES else array.copy(order="K")
    is_mutable = isinstance(array, list) or type(array).__module__.startswith(("pandas", "polars", "scipy", "xarray"))
    element_count = len(array) if isinstance(array, list) else getattr(array, "nnz", math.prod(array.shape))
    return copy.deepcopy(array) if is_mutable and 8 * element_count <= _MAX_COPIED_BYTES else array


def _is_array(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(element, int | float | np.number) for element in value)
    if isinstance(value, tuple | dict | np.generic) or _has_copyable_attributes(value):
        return False
    # The class is inspected first, since an instance's `__getattr__` may raise anything.
    is_array_like = hasattr(type(value), "__getitem__") and any(hasattr(type(value), x) for x in ("shape", "ndim"))
    return is_array_like and isinstance(getattr(value, "shape", None), tuple)


def _copy_shallow(value: Any) -> Any:
    try:
        return copy.copy(value)
    except Exception:  # An object that cannot be copied is shared, and must not fail the fit.
        return value


def _is_user_module(namespace: Mapping[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    return package not in _LIBRARY_PACKAGES and "-packages" not in str(namespace.get("__file__"))


def _has_copyable_attributes(value: Any) -> bool:
    if isinstance(value, type | enum.Enum) or not hasattr(value, "__dict__"):
        return False
    module = sys.modules.get(type(value).__module__)
    return isinstance(value, _COPIED_LIBRARY_CLASSES) or (module is not None and _is_user_module(vars(module)))


def _find_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)


class _ArrayMapper:
    """One traversal. `copies` maps the id of each visited object to its copy, which preserves aliases and cycles."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform
        self.copies: dict[int, Any] = {}

    def map_value(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if _is_array(value):
            return self.copies.setdefault(id(value), self.transform(value))
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self.map_value, value)) if _is_rebuildable_tuple(value) else value
        if isinstance(value, functools.partial):
            function = self.map_value(value.func)
            return functools.partial(function, *map(self.map_value, value.args), **self.map_value(value.keywords))
        if isinstance(value, MethodType):
            return MethodType(self.map_value(value.__func__), self.map_value(value.__self__))
        if isinstance(value, FunctionType):
            return self._map_function(value) if _is_user_module(value.__globals__) else value
        is_container = isinstance(value, list | dict)
        if not (is_container or _has_copyable_attributes(value)) or (result := _copy_shallow(value)) is value:
            return value
        self.copies[id(value)] = result
        if is_container:
            for key, element in value.items() if isinstance(value, dict) else enumerate(value):
                if (mapped := self.map_value(element)) is not element:
                    result[key] = mapped
        else:
            vars(result).update({name: self.map_value(attribute) for name, attribute in vars(value).items()})
        return result

    def _map_function(self, function: FunctionType) -> FunctionType:
        names = dict.fromkeys(_find_global_names(function.__code__))
        if names.keys() & {"globals", "eval", "exec"}:  # It can read any global variable.
            return function
        namespace = {name: value for name, value in function.__globals__.items() if name.startswith("__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        result = self.copies[id(function)] = FunctionType(function.__code__, namespace, function.__name__, None, cells)
        vars(result).update(vars(function))
        result.__defaults__ = self.map_value(function.__defaults__)
        result.__kwdefaults__ = self.map_value(function.__kwdefaults__)
        for name in names:
            if name in function.__globals__:
                namespace[name] = self.map_value(function.__globals__[name])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            try:
                contents = original.cell_contents
            except ValueError:  # The variable is not assigned yet.
                continue
            cell.cell_contents = self.map_value(contents)
        return result


def _is_rebuildable_tuple(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple or hasattr(value, "_make")
