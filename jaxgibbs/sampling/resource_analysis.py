"""The working memory and the LAPACK calls of a traced sampling loop."""

import math
from typing import Any, NamedTuple

from jax.stages import Compiled, Traced

from jaxgibbs.graph.tracing import iterate_equations

_LAPACK_PRIMITIVES = {
    "cholesky",
    "triangular_solve",
    "lu",
    "eigh",
    "eig",
    "svd",
    "geqrf",
    "householder_product",
    "schur",
}

# An estimate of the loop's memory that needs no compilation assumes this many live float32 arrays of the largest size.
_MAX_LIVE_ARRAYS = 64
_ELEMENT_BYTES = 4


class LoopProperties(NamedTuple):
    has_batched_lapack: bool  # On a CPU, two concurrent calls of that kind deadlock.
    memory_bound_bytes: int  # a generous estimate, which needs no compilation


def analyze_loop(loop: Traced) -> LoopProperties:
    equations: list[Any] = list(iterate_equations(loop.jaxpr))
    max_array_size = max(math.prod(getattr(var.aval, "shape", ())) for x in equations for var in x.outvars)
    return LoopProperties(
        any(x.primitive.name in _LAPACK_PRIMITIVES and x.invars[0].aval.ndim > 2 for x in equations),
        _ELEMENT_BYTES * _MAX_LIVE_ARRAYS * max_array_size,
    )


def get_working_memory(loop: Compiled) -> int:
    """Return the bytes that one call of the loop needs on each device, apart from its arguments."""
    analysis: Any = loop.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes
