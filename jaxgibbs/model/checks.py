"""Validation of a model's data before sampling. Each error names the site and the cause."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.affine import SPARSE_PRODUCT
from jaxgibbs.graph.indices import find_constant_index_nodes, find_out_of_bounds_index, get_index_operands
from jaxgibbs.graph.nodes import Node, find_ancestors, make_constant
from jaxgibbs.graph.program import Program, build_program, fold_constants
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.model.conversions import check_conversions
from jaxgibbs.model.structure import UNBOUNDED, Factor, Structure
from jaxgibbs.model.transforms import SiteBijection, build_bijection

_PRODUCT_PRIMITIVES = "mul", "dot_general", SPARSE_PRODUCT
# The standard deviation of each random test point. Near the origin, a valid density is unlikely to overflow.
_TEST_POINT_SCALES = 0.1 ** np.array([0, 0, 0, 1, 1, 1, 2, 2])


def validate_structure(structure: Structure, data_sources: Any) -> None:
    """Raise ModelError if the data violate a constraint, index out of bounds, are not finite, or need 64 bits.

    Args:
        structure: The traced model. Non-finite data that a mask excludes are replaced by zero, in place.
        data_sources: The objects from which the model function may have taken data, in nested containers.
    """
    outputs = {name: factor.log_density for name, factor in structure.factors.items()} | structure.deterministics
    factor_nodes = [node for factor in structure.factors.values() for node in _get_checked_nodes(factor)]
    indices = [operand for node in find_constant_index_nodes(outputs.values()) for operand in get_index_operands(node)]
    nodes = find_ancestors(outputs.values(), inline=True)
    fold_constants([*nodes, *factor_nodes, *indices])

    for factor in structure.factors.values():
        _check_constraints(factor)
    for name, node in outputs.items():
        _check_indices(name, node)
    _check_latent_indices(structure, outputs)
    _check_nonfinite_data(structure, outputs, nodes)
    check_conversions(outputs, data_sources)


def _get_checked_nodes(factor: Factor) -> list[Node]:
    results = [check.is_satisfied for check in factor.constraint_checks.values()]
    return [factor.value, factor.mask, factor.weight, *factor.parameters.values(), *results]


def _locate_first_violation(is_invalid: np.ndarray) -> tuple[tuple[int, ...], str]:
    """Return the index of the first true element, and the phrase for it in an error message."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(is_invalid), is_invalid.shape))
    return index, f" at position {list(index)}" if index else ""


def _check_constraints(factor: Factor) -> None:
    if factor.mask.inputs:
        return
    weight = factor.weight.value
    if weight is not None and not np.all(~factor.mask.value | ((weight >= 0) & np.isfinite(weight))):
        raise ModelError(f"{factor.name} has a weight that is negative, NaN or infinite.")
    for key, check in factor.constraint_checks.items():
        if check.is_satisfied.inputs or check.is_satisfied.value.all():
            continue
        is_invalid = ~check.is_satisfied.value & factor.mask.value
        if not is_invalid.any():
            continue
        index, location = _locate_first_violation(is_invalid)
        data = (factor.value if key == "value" else factor.parameters[key]).value
        if data.ndim > check.is_satisfied.value.ndim:  # The constraint applies to a vector or a matrix.
            raise ModelError(f"{factor.name} has a {key}{location}, but it must be {check.description}.")
        value = np.broadcast_to(data, is_invalid.shape)[index]
        hint = " Mask or drop the rows with missing values." if np.isnan(value) else ""
        raise ModelError(f"{factor.name} has the {key} {value:g}{location}, but it must be {check.description}.{hint}")


def _check_indices(site_name: str, node: Node) -> None:
    if index := find_out_of_bounds_index(node):
        array_name = " and ".join(sorted(index.array.inputs)) or "the array"
        hint = " If the ids start at 1, subtract 1." if index.value == index.size else ""
        raise ModelError(
            f"{site_name} uses the index {index.value}, but {array_name} has {index.size} entries "
            f"(0 to {index.size - 1}).{hint}"
        )


def _check_latent_indices(structure: Structure, outputs: dict[str, Node]) -> None:
    """Check that no discrete site indexes past the end of an array when it is at its upper bound."""
    upper_bounds = {
        latent.value: make_constant(upper_bound, latent.value.dtype)
        for latent in structure.latents.values()
        if latent.bounds and (upper_bound := latent.get_integer_bounds()[1]).max(initial=0) < UNBOUNDED
    }
    for name, node in substitute_nodes(outputs, upper_bounds).items() if upper_bounds else ():
        _check_indices(name, node)


def _find_nonfinite_operands(nodes: list[Node]) -> dict[Node, np.ndarray]:
    """Return a mask of the invalid elements of each constant array operand. Infinity is invalid only in a product."""
    masks = {}
    for node in nodes:
        for operand in node.operands if node.kind in ("add", "sub", "div", *_PRODUCT_PRIMITIVES) else ():
            if not operand.inputs and operand.shape:
                is_invalid = (
                    ~np.isfinite(operand.value) if node.kind in _PRODUCT_PRIMITIVES else np.isnan(operand.value)
                )
                if is_invalid.any():
                    masks[operand] = is_invalid
    return masks


def _check_nonfinite_data(structure: Structure, outputs: dict[str, Node], nodes: list[Node]) -> None:
    """Raise ModelError if NaN or infinity in the data affects an output.

    Values that a mask excludes are set to zero in place, because they would still propagate into gradients.
    """
    invalid_masks = _find_nonfinite_operands(nodes)
    if not invalid_masks:
        return
    original_values = {node: node.value for node in invalid_masks}
    bijection = build_bijection(structure, structure.latents)
    noise = np.random.default_rng(0).normal(size=(len(_TEST_POINT_SCALES), bijection.layout.size))
    points = noise * _TEST_POINT_SCALES[:, None]
    results = []
    for fill_value in np.nan, 0:
        for node, is_invalid in invalid_masks.items():
            node.value = np.where(is_invalid, fill_value, original_values[node]).astype(node.dtype)
        results.append(jax.device_get(_evaluate_at_points(build_program(outputs), bijection, points)))
    for name, output in outputs.items():
        with_nan, with_zero = (result[name] for result in results)
        if np.array_equal(with_nan, with_zero, equal_nan=True) and np.isfinite(with_zero).any(0).all():
            continue
        if source := next((node for node in find_ancestors([output], inline=True) if node in invalid_masks), None):
            index, location = _locate_first_violation(invalid_masks[source])
            raise ModelError(
                f"{name} depends on data of the shape {source.shape} that hold {original_values[source][index]}"
                f"{location}. Drop, mask or impute the rows with NaN or inf."
            )


@jit_low_optimization
def _evaluate_at_points(program: Program, bijection: SiteBijection, points: Array) -> dict[str, Array]:
    """Evaluate `program` at each row of `points`, which are in unconstrained coordinates."""
    return jax.lax.map(lambda point: program(bijection.constrain_vector(point, {})[0]), points)
