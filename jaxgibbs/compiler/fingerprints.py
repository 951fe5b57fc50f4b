"""Keys that identify a compiled program across processes, without tracing its function.

A program is determined by the function, its static arguments, the types of its array arguments, the code of the
libraries, JAX's configuration and the hardware. Code from outside the libraries has no version, so a call that refers
to any has no key.
"""

import dataclasses
import functools
import hashlib
import os
import sys
from enum import Enum
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jax.core import ShapedArray
from jax.experimental import sparse
from jax.experimental.hijax import HiPrim
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding, is_single_device_sharding
from jax.tree_util import PyTreeDef
from jaxlib.xla_client import get_topology_for_devices

_VERSIONED_PACKAGES = "jax", "jaxlib", "numpy", "numpyro", "optax", "scipy"
_LIBRARY_PACKAGES = {"builtins", "jaxgibbs", *_VERSIONED_PACKAGES}
_UNEXPORTED_PRIMITIVE_NAMES = {
    *("call_hi_primitive", "empty", "geqrf", "platform_index", "random_poisson", "random_unwrap", "random_wrap")
}
_LIBRARY_PRIMITIVE_NAMES = {
    value.name
    for module in (jax.extend.core.primitives, jax.lax, jax.lax.linalg, sparse)
    for value in vars(module).values()
    if isinstance(value, jax.extend.core.Primitive)
} | _UNEXPORTED_PRIMITIVE_NAMES
# The `repr` of these types is complete, and equal in every process.
_REPR_TYPES = frozenset([type(None), bool, int, float, complex, str, bytes, range, slice])
_REPR_BASE_CLASSES = np.dtype, np.generic, ShapedArray, jax.ShapeDtypeStruct, AbstractMesh
_REPR_CLASS_NAMES = {"jax._src.named_sharding.UnspecifiedValue"}  # JAX does not export these classes.


class _UnversionedCodeError(Exception):
    """A value refers to code, or has a type, that a key cannot identify."""


def compute_fingerprint(signature: Any) -> str | None:
    """Return a hexadecimal key for `signature` in the current environment, or None if it cannot have one."""
    try:
        description = _describe_environment(), os.environ.get("XLA_FLAGS"), _describe_value(signature)
    except _UnversionedCodeError:
        return None
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _hash_package_files() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".json"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_PACKAGE_DIGEST = _hash_package_files()  # It is computed on import, since an edit after that changes no loaded code.


@functools.cache
def _describe_environment() -> tuple[Any, ...]:
    devices = jax.local_devices()
    # The topology includes the instruction set of a CPU, and the model of a GPU.
    hardware = get_topology_for_devices(devices).fingerprint(), devices[0].client.platform_version
    host = get_topology_for_devices(jax.local_devices(backend="cpu")) if devices[0].platform != "cpu" else None
    return sys.version, _PACKAGE_DIGEST, *map(version, _VERSIONED_PACKAGES), hardware, host and host.fingerprint()


def _describe_value(value: Any) -> Any:
    """Return nested tuples of values whose `repr` identifies `value`."""
    kind = type(value)
    if kind in _REPR_TYPES:
        return value
    if isinstance(value, type | FunctionType):
        return _get_library_name(value)
    if isinstance(value, PyTreeDef):
        return "tree", _describe_value(value.node_data()), *map(_describe_value, value.children())
    if isinstance(value, jax.extend.core.Primitive) and value.name in _LIBRARY_PRIMITIVE_NAMES:
        return "primitive", value.name
    if isinstance(value, jax.Device):
        return "device", value.platform, value.id
    if isinstance(value, NamedSharding):
        return repr(value), _describe_value(value.mesh)
    if isinstance(value, Mesh):
        return repr(value), None if value.empty else value.device_ids.tolist()
    if isinstance(value, _REPR_BASE_CLASSES) or (isinstance(value, Sharding) and is_single_device_sharding(value)):
        return repr(value)
    name = _get_library_name(kind)
    if isinstance(value, Enum):
        return name, value.name
    if isinstance(value, tuple | list):
        return name, *map(_describe_value, value)
    if isinstance(value, frozenset):
        return name, *sorted(repr(_describe_value(element)) for element in value)
    if dataclasses.is_dataclass(value):
        return name, *(_describe_value(getattr(value, x.name)) for x in dataclasses.fields(value) if x.compare)
    if isinstance(value, HiPrim):  # such as `jnp.nonzero`
        return name, _describe_value((value.in_avals, tuple(value.params.items())))
    if name in _REPR_CLASS_NAMES:
        return repr(value)
    raise _UnversionedCodeError(f"{name}: {value}")


def _get_library_name(definition: type | FunctionType) -> str:
    """Return the qualified name of a top-level class or function of a library."""
    if str(definition.__module__).partition(".")[0] not in _LIBRARY_PACKAGES or "<" in definition.__qualname__:
        raise _UnversionedCodeError(definition.__qualname__)
    return f"{definition.__module__}.{definition.__qualname__}"
