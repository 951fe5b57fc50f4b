"""Detection of deterministic constraints: rows that have probability 0 at some joint states of discrete elements.

Updating such elements one at a time could confine a chain to one part of the support.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.planner.markov_blanket import MarkovBlanket

_CLAMPED_LOG_ZERO = -15.9  # NumPyro's clamped log-probability of an impossible outcome can be this high.
# The number of random states that are evaluated is `_TOTAL_PROBE_SIZE` divided by the number of elements, clipped.
_TOTAL_PROBE_SIZE = 2**25
_MIN_PROBE_COUNT = 64
_MAX_PROBE_COUNT = 4096


def find_constraint_rows(
    blanket: MarkovBlanket, low: np.ndarray, high: np.ndarray, values: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    """Return a mask for each term: whether each flattened row has probability 0 at any of many random states.

    The states lie between `low` and `high`. In a quarter of them every element is at one of those bounds. `values`
    holds the other sites.
    """
    element_count = blanket.layout.size
    probe_count = int(np.clip(_TOTAL_PROBE_SIZE // element_count, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
    corner_count = probe_count // 4
    rng = np.random.default_rng(0)
    probes = rng.integers(low, high + 1, (probe_count, element_count))
    is_low = rng.random((corner_count, 1)) < rng.random((corner_count, element_count))
    probes[:corner_count] = np.where(is_low, low, high)
    terms = build_program(blanket.terms)
    minima = jax.device_get(_compute_row_minima(terms, blanket.layout, probes.astype(jnp.result_type(int)), values))
    thresholds = [_CLAMPED_LOG_ZERO if is_clamped else -np.inf for is_clamped in blanket.is_clamped]
    return [~(x.ravel() > threshold) for x, threshold in zip(minima, thresholds, strict=True)]


@jit_low_optimization
def _compute_row_minima(terms: Program, layout: Layout, probes: Array, values: dict[str, Array]) -> list[Array]:
    def update_minima(minima: list[Array], probe: Array) -> tuple[list[Array], None]:
        return jax.tree.map(jnp.minimum, minima, terms(values | layout.unflatten_vector(probe))), None

    return jax.lax.scan(update_minima, [jnp.zeros(x.shape) for x in jax.eval_shape(terms, values)], probes)[0]
