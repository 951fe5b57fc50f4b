"""The Markov blanket of a connected group of discrete sites, which the rules for those sites analyze."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxgibbs import families
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.components import compute_row_dependencies, label_connected_components
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Latent, Structure

CHEAP_STATE_COUNT = 64  # A block with at most this many joint states is always enumerated in full.
_MAX_LOG_STATE_COUNT = 40  # State counts saturate at the exponential of this, which fits in an int64.
# NumPyro clamps the probabilities of these distributions, so an impossible outcome has a finite log-density.
_CLAMPED_TYPES = (dist.BernoulliProbs, dist.BinomialProbs, dist.CategoricalProbs, dist.MultinomialProbs)


@dataclass(frozen=True)
class MarkovBlanket:
    """The terms of the log-density that depend on some discrete sites.

    Attributes:
        latents: The discrete sites.
        layout: The order of their elements.
        terms: The row-wise log-densities.
        is_clamped: For each term, whether NumPyro may have clamped its probabilities.
        low: The minimum of each element.
        high: The maximum of each element.
    """

    latents: tuple[Latent, ...]
    layout: Layout
    terms: list[Node]
    is_clamped: list[bool]
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_sites(cls, structure: Structure, sites: list[str]) -> Self:
        """Raise ModelError unless the support of each element of `sites` is a range of integers."""
        latents = tuple(structure.latents[site] for site in sites)
        if unsupported := [latent.name for latent in latents if not latent.bounds]:
            raise ModelError(
                f"The elements of {unsupported[0]} must add up to a fixed total, which no built-in update supports. "
                "Pass a conditional for it in use=."
            )
        factors = structure.get_dependent_factors(sites)
        terms = [families.analyze_factor(factor).log_density for factor in factors]
        bounds = [latent.get_integer_bounds() for latent in latents]
        may_use_windows = any((high - low).max() >= CHEAP_STATE_COUNT for low, high in bounds)
        for latent, (low, high) in zip(latents, bounds, strict=True):
            if may_use_windows or np.ptp(high - low) or not factors:  # Candidates may then be out of bounds.
                terms.append(_trace_bounds_term(latent.value, low, high))
        is_clamped = [factor.distribution_type in _CLAMPED_TYPES for factor in factors]
        is_clamped += [False] * (len(terms) - len(factors))
        low, high = (np.concatenate([x.ravel() for x in arrays]) for arrays in zip(*bounds, strict=True))
        return cls(latents, structure.make_layout(sites), terms, is_clamped, low, high)

    @cached_property
    def dependencies(self) -> list[np.ndarray]:
        """For each term, the elements on which each row may depend, as [row, entry] padded with -1."""
        return [compute_row_dependencies(term, self.layout) for term in self.terms]

    @cached_property
    def component_ids(self) -> np.ndarray:
        """The connected component of each element, where a row connects the elements on which it depends."""
        return label_connected_components(self.dependencies, self.layout.size)

    @property
    def row_count(self) -> int:
        return sum(math.prod(term.shape) for term in self.terms)

    @property
    def radices(self) -> np.ndarray:
        """The number of candidate values of each element, which is the largest support size in its site."""
        support_sizes = self.layout.unflatten_vector(self.high - self.low + 1)
        return np.concatenate([np.full(x.size, x.max()) for x in support_sizes.values()])

    def count_joint_states(self, block_ids: np.ndarray) -> np.ndarray:
        """Return the number of joint states of each block, given the block of each element."""
        log_counts = np.bincount(block_ids, np.log(self.radices))
        return np.round(np.exp(np.minimum(log_counts, _MAX_LOG_STATE_COUNT))).astype(int)


def _trace_bounds_term(value: Node, low: np.ndarray, high: np.ndarray) -> Node:
    return trace_function(lambda x: jnp.where((low <= x) & (x <= high), 0, -jnp.inf), value)


def collapse_constant(array: np.ndarray) -> np.ndarray:
    """Return `array` as int32, and as a scalar if it is constant, so that XLA sees that all elements share a value."""
    return np.asarray(array if np.ptp(array) else array.flat[0], np.int32)
