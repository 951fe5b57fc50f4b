"""Frozen dataclasses that are registered as JAX pytrees."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` class that is a compile-time constant instead of a leaf.

    Its value must be hashable, and changing it causes recompilation.

    Args:
        **options: Keyword arguments for `dataclasses.field`, such as `default`.

    Returns:
        The field specification, to assign in the class body.
    """
    return dataclasses.field(metadata={"role": "static"}, **options)


def host_field(default: Any = None) -> Any:
    """Declare a field of a `pytree` class that flattening drops, so that it equals `default` in compiled code."""
    return dataclasses.field(default=default, repr=False, metadata={"role": "host"})


@dataclass_transform(frozen_default=True, field_specifiers=(static, host_field))
def pytree[T](cls: type[T]) -> type[T]:
    """Turn a class into a frozen dataclass that can be passed to compiled JAX functions.

    Args:
        cls: A class with annotated fields. Each is a pytree of arrays, unless it is declared with `static()`.

    Returns:
        The class, registered as a pytree. Its instances compare by identity.
    """
    frozen_class: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    roles = {field.name: field.metadata.get("role") for field in dataclasses.fields(frozen_class)}
    return jax.tree_util.register_dataclass(
        frozen_class,
        data_fields=[name for name, role in roles.items() if role is None],
        meta_fields=[name for name, role in roles.items() if role == "static"],
        drop_fields=[name for name, role in roles.items() if role == "host"],
    )
