"""Conversion of jaxprs to graph nodes, and evaluation of their primitives."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun, jaxprs_in_params, primitives
from jax.extend.linear_util import WrappedFun
from jaxlib.xla_client import Traceback

from jaxgibbs.compiler import use_highest_precision
from jaxgibbs.graph.call_sites import has_keyword_argument, is_called_by_user, is_library_file
from jaxgibbs.graph.custom_derivatives import attach_tangents, is_affine_call, is_rule_inconsistent
from jaxgibbs.graph.loops import Scan, vectorize_scan
from jaxgibbs.graph.nodes import Node, Operation, find_all_ancestors, make_constant, make_input, make_result
from jaxgibbs.linalg.primitives import evaluate_unrolled

_CALL_PRIMITIVES = {primitives.jit_p, primitives.closed_call_p, primitives.remat_p}
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_NOT_DIFFERENTIABLE = {"while", "pure_callback", "io_callback", "ffi_call"}  # in reverse mode
_OPAQUE_CONTROL_FLOW = {"cond": "a cond, whose branches are not analyzed", "while": "a while loop"}
_FILL_OR_DROP = jax.lax.GatherScatterMode.FILL_OR_DROP
_MAX_VECTORIZED_ELEMENTS = 2**24  # in one array. The purpose of a larger scan may be to save memory.


class _Context(NamedTuple):
    """The properties of the enclosing jaxprs that affect the conversion of an equation."""

    is_differentiable: bool = False
    tracebacks: tuple[Traceback | None, ...] = ()  # of the enclosing calls, innermost first


def trace_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a JAX function to pytrees of nodes, and return its result as a pytree of nodes."""
    operands, treedef = jax.tree.flatten(arguments)
    abstract_arguments = jax.tree.unflatten(treedef, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands])
    jaxpr, abstract_result = jax.make_jaxpr(use_highest_precision(function), return_shape=True)(*abstract_arguments)
    nodes = _convert_jaxpr(jaxpr, operands, _Context(_is_differentiable(jaxpr)))
    return jax.tree.unflatten(jax.tree.structure(abstract_result), nodes)


def bind_primitive(primitive: Primitive, params: dict[str, Any], operands: Sequence[Any]) -> Sequence[Array]:
    """Apply `primitive` to JAX or NumPy arrays, and return its results as a sequence."""
    if (result := evaluate_unrolled(primitive.name, params, operands)) is not None:
        return [result]
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    if primitive.name in _CUSTOM_DERIVATIVES and _has_user_rule(params):
        # Under differentiation JAX takes the values from the rule too, and they may differ from the function's.
        return attach_tangents(jaxpr_as_fun(params["call_jaxpr"])(*jax.lax.stop_gradient(operands)), list(results))
    return results if primitive.multiple_results else [results]


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation of `jaxpr`, including those inside loops and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner_jaxpr)


def compute_cache_key(value: Any) -> Hashable:
    """Return a key that is equal for structurally equal parameters of a primitive.

    Each trace creates new jaxprs and functions, which JAX compares by identity.
    """
    if isinstance(value, dict):
        # A user's rule may close over data that its primal function does not use, so it is compared by identity.
        has_user_rule = "call_jaxpr" in value and _has_user_rule(value)
        return tuple(value.items()) if has_user_rule else compute_cache_key(tuple(value.items()))
    if isinstance(value, tuple):
        return type(value), *map(compute_cache_key, value)
    if isinstance(value, WrappedFun):  # a custom derivative rule of a library
        return value.debug_info.func_src_info
    if not isinstance(value, Jaxpr) or value.consts:
        return value
    variables = [*value.invars, *(var for equation in value.eqns for var in equation.outvars)]
    variable_keys = {var: (index, var.aval) for index, var in enumerate(variables)}

    def compute_atom_keys(atoms: Sequence[Var | Literal]) -> tuple[Hashable, ...]:
        return tuple(
            (np.asarray(x.val).tobytes(), x.aval) if isinstance(x, Literal) else variable_keys[x] for x in atoms
        )

    equation_keys = ((x.primitive, compute_atom_keys(x.invars), compute_cache_key(x.params)) for x in value.eqns)
    return compute_atom_keys(value.invars), compute_atom_keys(value.outvars), *equation_keys


def _has_user_rule(params: dict[str, Any]) -> bool:
    """Return whether a custom derivative call, or one of its rules, is defined outside the libraries."""
    rules = [value for value in params.values() if isinstance(value, WrappedFun)]
    files = [x.debug_info.func_src_info.partition(" at ")[2] for x in (params["call_jaxpr"], *rules)]
    is_custom_gradient = Path(files[0]).name.startswith("custom_derivatives.py")  # It wraps the user's function.
    return is_custom_gradient or not all(map(is_library_file, files))


def _is_differentiable(jaxpr: Jaxpr) -> bool:
    return _NOT_DIFFERENTIABLE.isdisjoint(equation.primitive.name for equation in iterate_equations(jaxpr))


def _has_inconsistent_rule(equation: JaxprEqn, operands: list[Node]) -> bool:
    params = equation.params
    if not _has_user_rule(params) or not _is_differentiable(params["call_jaxpr"]):
        return False

    def call_with_rule(*arguments: Array) -> Sequence[Array]:
        return equation.primitive.bind(*arguments, **equation.primitive.get_bind_params(params))

    return is_rule_inconsistent(call_with_rule, jaxpr_as_fun(params["call_jaxpr"]), operands)


def _get_aval(atom: Var | Literal) -> ShapedArray:
    assert isinstance(atom.aval, ShapedArray)
    return atom.aval


def _convert_constant(value: Any, aval: ShapedArray) -> Node:
    # The array is copied, so that later in-place writes by the user cannot affect a plan.
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return Node(aval.shape, aval.dtype, value=value if is_key else np.array(value, aval.dtype))


def _convert_jaxpr(jaxpr: Jaxpr, operands: Sequence[Node], context: _Context) -> list[Node]:
    """Return the nodes for the results of `jaxpr` applied to `operands`."""
    nodes = dict(zip(jaxpr.invars, operands, strict=True))
    for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        nodes[var] = _convert_constant(value, _get_aval(var))

    def convert_atom(atom: Var | Literal) -> Node:
        return _convert_constant(atom.val, _get_aval(atom)) if isinstance(atom, Literal) else nodes[atom]

    for equation in jaxpr.eqns:
        results = _convert_equation(equation, [convert_atom(atom) for atom in equation.invars], context)
        nodes.update(zip(equation.outvars, results, strict=True))
    return [convert_atom(atom) for atom in jaxpr.outvars]


def _convert_equation(equation: JaxprEqn, operands: list[Node], context: _Context) -> list[Node]:
    name = equation.primitive.name
    params = equation.params
    tracebacks = (equation.source_info.traceback, *context.tracebacks)
    if equation.primitive in _CALL_PRIMITIVES:
        (callee,) = jaxprs_in_params(params)
        return _convert_jaxpr(callee, operands, context._replace(tracebacks=tracebacks))
    avals = [_get_aval(var) for var in equation.outvars]
    # Empty arrays are kept out of programs, because jaxlib 0.12 can fail to compile a custom call that is next to one.
    if avals and all(0 in aval.shape for aval in avals):
        return [make_constant(np.zeros(aval.shape), aval.dtype) for aval in avals]
    if name == "concatenate":
        operands = [operand for operand in operands if 0 not in operand.shape]
    if name == "convert_element_type" and params["new_dtype"] == operands[0].dtype:
        return operands
    # A user's `stop_gradient` only hides a dependence of the values, unless it guards a primitive with no derivative.
    if name == "stop_gradient" and context.is_differentiable and is_called_by_user(tracebacks[0], name):
        return operands
    is_platform_switch = params.get("branches_platforms") is not None  # JAX generates these, as in `jnp.diagonal`.
    opaque_description = None if is_platform_switch else _OPAQUE_CONTROL_FLOW.get(name)
    if name == "scan":
        function_or_reason = _vectorize_scan_equation(equation, operands)
        if not isinstance(function_or_reason, str):
            return trace_function(function_or_reason, *operands)
        opaque_description = function_or_reason
    if name == "dot_general" and _is_partly_latent_product(equation, *operands):
        return [trace_function(_multiply_column_blocks, operands[0].operands, operands[1])]
    if name in _CUSTOM_DERIVATIVES:
        return _convert_custom_derivative_call(equation, operands)
    # JAX records its default mode and an explicit mode="drop" or mode="fill" as the same parameter.
    allows_out_of_bounds = params.get("mode") is _FILL_OR_DROP and has_keyword_argument(tracebacks, "mode")
    operation = Operation(equation.primitive, params, tuple(operands), allows_out_of_bounds, opaque_description)
    return [make_result(operation, aval.shape, aval.dtype, index) for index, aval in enumerate(avals)]


def _convert_custom_derivative_call(equation: JaxprEqn, operands: list[Node]) -> list[Node]:
    """Return each result as the call's body where the rule is unnecessary or wrong, and otherwise as the call."""
    bodies = _convert_jaxpr(equation.params["call_jaxpr"], operands, _Context())
    are_affine = [is_affine_call(body, operands) for body in bodies]
    if all(are_affine) or _has_inconsistent_rule(equation, operands):
        return bodies
    operation = Operation(equation.primitive, equation.params, tuple(operands))
    calls = [make_result(operation, body.shape, body.dtype, index) for index, body in enumerate(bodies)]
    for call, body in zip(calls, bodies, strict=True):
        call.inlined_body = body
    return [body if is_affine else call for call, body, is_affine in zip(calls, bodies, are_affine, strict=True)]


def _is_partly_latent_product(equation: JaxprEqn, matrix: Node, vector: Node) -> bool:
    """Return whether `equation` is `c_[X, x] @ b`, where b and some but not all of the column blocks are latent.

    Concatenating such a matrix would copy its constant columns for each chain.
    """
    return (
        equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
        and (len(matrix.shape), len(vector.shape)) == (2, 1)
        and matrix.dtype == vector.dtype == _get_aval(equation.outvars[0]).dtype
        and bool(vector.inputs)
        and matrix.kind == "concatenate"
        and matrix.params["dimension"] == 1
        and not all(block.inputs for block in matrix.operands)
    )


def _multiply_column_blocks(blocks: Sequence[Array], vector: Array) -> Array:
    """Return `concatenate(blocks, 1) @ vector` without concatenating."""
    stops = np.cumsum([block.shape[1] for block in blocks])
    products = (
        block[:, 0] * vector[stop - 1] if block.shape[1] == 1 else block @ vector[stop - block.shape[1] : stop]
        for block, stop in zip(blocks, stops.tolist(), strict=True)
    )
    return functools.reduce(operator.add, products)


def _vectorize_scan_equation(equation: JaxprEqn, operands: list[Node]) -> Callable[..., list[Array]] | str:
    """Return a vectorized function equal to the scan, or a description of the scan that says why there is none.

    JAX records which operands are constants, carries and slices in a private type, so the shapes identify them here.
    """
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    latent_indices = {index for index, operand in enumerate(operands) if operand.inputs}
    avals = body.in_avals
    if not latent_indices or not length or len(avals) != len(operands):
        return "a scan"
    arguments = [make_input(str(index), aval.shape, aval.dtype) for index, aval in enumerate(avals)]
    results = _convert_jaxpr(body, arguments, _Context())
    max_size = max((math.prod(node.shape) for node in find_all_ancestors(results) if node.operation), default=1)
    if len(results) != len(equation.outvars) or length * max_size > _MAX_VECTORIZED_ELEMENTS:
        return "a scan that is too large to vectorize"
    carries = [node for node, var in zip(results, equation.outvars, strict=True) if node.shape == _get_aval(var).shape]
    unsliced_count = sum(aval.shape == operand.shape for aval, operand in zip(avals, operands, strict=True))
    dependencies = [set(map(int, node.inputs)) for node in carries]
    scan = Scan(jaxpr_as_fun(body), unsliced_count - len(carries), dependencies, length, equation.params["reverse"])
    return vectorize_scan(scan, latent_indices) or "a scan whose carry depends on both itself and a latent site"
