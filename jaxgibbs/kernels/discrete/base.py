"""The base class of the discrete updates, and the evaluation of a Markov blanket at candidate values."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.model import Latent
from jaxgibbs.pytree import host_field, pytree

# A finite substitute for log(0), so that a chain in an impossible state moves to one with the fewest impossible rows.
_LOG_ZERO = -1e20
_MAX_UNROLLED_CANDIDATES = 4
_MAX_BATCH_ROWS = 2**14  # candidates times rows in one vectorized batch

type Index = Array | int


@pytree
class DiscreteKernel(StatelessUpdate):
    """A stateless Gibbs update of the discrete sites in `layout`."""

    layout: Layout
    _: KW_ONLY
    latents: tuple[Latent, ...] = host_field(())
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    @property
    def sites(self) -> tuple[str, ...]:
        return self.layout.names

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        return {latent.name: latent.sample_initial_integers(rng, chain_count) for latent in self.latents}

    def get_kernel_fractions(self) -> dict[str, float]:
        return {"exact draw": 1.0}


def evaluate_candidates(
    terms: Program,
    segments: tuple[Segments, ...],
    get_candidate: Callable[[Index], Values],
    candidate_count: int,
    row_count: int,
) -> Array:
    """Return the sum of the log-density rows in each segment, for each candidate, as [candidate, segment].

    Args:
        terms: Computes the row-wise terms of the log-density.
        segments: For each term, the segment of each row.
        get_candidate: Maps the index of a candidate to the values of all sites.
        candidate_count: Number of candidates.
        row_count: Total number of rows in the terms, which sets how many candidates are evaluated in one batch.
    """

    def evaluate_candidate(index: Index) -> Array:
        pairs = zip(terms(get_candidate(index)), segments, strict=True)
        return sum(ids.sum_rows(jnp.where(x > _LOG_ZERO, x, _LOG_ZERO).ravel()) for x, ids in pairs)  # type: ignore[return-value]

    if candidate_count <= _MAX_UNROLLED_CANDIDATES:
        return jnp.stack([evaluate_candidate(index) for index in range(candidate_count)])
    batch_count = math.ceil(candidate_count / max(1, _MAX_BATCH_ROWS // row_count))
    if batch_count == 1:
        return jax.vmap(evaluate_candidate)(jnp.arange(candidate_count))
    indices = np.resize(np.arange(candidate_count), (batch_count, math.ceil(candidate_count / batch_count)))
    return lax.map(jax.vmap(evaluate_candidate), indices).reshape(indices.size, -1)[:candidate_count]
