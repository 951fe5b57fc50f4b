"""Custom derivative rules, which may disagree with the function's values.

The posterior is defined by the values. A rule therefore never reaches an exact update: the proofs reject every call
that keeps its rule. A rule that is kept only affects Metropolis-corrected proposals.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.affine import is_affine_in_operand
from jaxgibbs.graph.nodes import Node, depends_only_on_integers

_RELATIVE_TOLERANCE = 1e-2  # relative to the largest element of the automatic derivative
_MIN_REFERENCE_MAGNITUDE = 1e-3  # keeps the tolerance positive where that derivative is zero
_TEST_INTERVALS = (0.1, 0.9), (-3.0, 3.0)  # The first is inside the domain of most functions.

type Function = Callable[..., Sequence[Array]]


def is_affine_call(body: Node, operands: Sequence[Node]) -> bool:
    """Return whether a call's result `body` is affine in a continuous latent operand, and so needs no custom rule."""
    return any(
        _is_latent_float(operand)
        and is_affine_in_operand(body, operand, operands)
        and not depends_only_on_integers(operand)
        for operand in operands
    )


def is_rule_inconsistent(call: Function, body: Function, operands: Sequence[Node]) -> bool:
    """Return whether a custom rule differs from automatic differentiation at a test point where the latter is finite.

    A consistent rule is kept, since it may be finite where the automatic derivative is NaN.

    Args:
        call: The function with its custom rule.
        body: The same function without the rule. It must be differentiable in reverse mode.
        operands: The nodes that the function is applied to.
    """
    latent_indices = [index for index, operand in enumerate(operands) if _is_latent_float(operand)]
    if not latent_indices or any(jnp.issubdtype(operand.dtype, jax.dtypes.prng_key) for operand in operands):
        return False

    def compute_value_and_vjp(function: Function, arguments: list[Array]) -> list[Array]:
        def compute_float_results(latents: dict[int, Array]) -> list[Array]:
            results = function(*(latents.get(index, argument) for index, argument in enumerate(arguments)))
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.floating)]

        results, pullback = jax.vjp(compute_float_results, {index: arguments[index] for index in latent_indices})
        cotangents = [jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape) for x in results]
        return [*results, *pullback(cotangents)[0].values()]

    evaluate_both = jit_low_optimization(
        lambda arguments: (compute_value_and_vjp(call, arguments), compute_value_and_vjp(body, arguments))
    )
    rng = np.random.default_rng(0)
    for low, high in _TEST_INTERVALS:
        arguments = [
            x.value if x.value is not None else rng.uniform(low, high, x.shape).astype(x.dtype) for x in operands
        ]
        for actual, expected in zip(*jax.device_get(evaluate_both(arguments)), strict=True):
            is_finite = np.isfinite(expected)
            tolerance = _RELATIVE_TOLERANCE * np.abs(expected[is_finite]).max(initial=_MIN_REFERENCE_MAGNITUDE)
            if not np.all(np.abs(actual[is_finite] - expected[is_finite]) <= tolerance):
                return True
    return False


def _is_latent_float(node: Node) -> bool:
    return bool(node.inputs) and jnp.issubdtype(node.dtype, jnp.floating)


@jax.custom_jvp
def attach_tangents(values: list[Array], tangent_sources: list[Array]) -> list[Array]:
    """Return `values`, with the derivatives of `tangent_sources`."""
    return values


@attach_tangents.defjvp
def _select_tangents(
    primals: tuple[list[Array], list[Array]], tangents: tuple[list[Array], list[Array]]
) -> tuple[list[Array], list[Array]]:
    return attach_tangents(*primals), tangents[1]
