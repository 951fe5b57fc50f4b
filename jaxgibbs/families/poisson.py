"""Poisson counts with a log link.

As eta increases, the density decays faster than any Gaussian, so it is not a mixture of Gaussians.
"""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.errors import ModelError
from jaxgibbs.families import saddlepoint
from jaxgibbs.families.forms import FactorAnalysis, RowArray, reject_factor
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import collect_inputs
from jaxgibbs.families.weighted import UnaugmentedLikelihood, build_analysis
from jaxgibbs.graph.exponentials import decompose_exponential
from jaxgibbs.graph.nodes import make_constant
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree

_MIN_EXPOSURE = 1e-37  # replaces an exposure of 0, so that the offset is finite
_MAX_LOG_RATIO = 60  # keeps the mean precision finite in float32


@pytree
class Poisson(UnaugmentedLikelihood):
    """A Poisson density, with eta + offset = log(mean / max(count, 1)).

    Call that sum d. The log-kernel of a positive count is count * (1 + d - e^d), which is accurate in float32 at any
    count.
    """

    count: RowArray
    offset: RowArray

    is_log_concave = True

    def compute_log_kernel(self, eta: Array) -> Array:
        log_ratio = eta + self.offset
        mean = jnp.maximum(self.count, 1) * jnp.exp(log_ratio)
        return saddlepoint.compute_kernel_from_ratio(self.count, log_ratio, mean)

    def compute_log_normalizer(self) -> Array:
        is_impossible = (self.count > 0) & (self.offset < math.log(2 * _MIN_EXPOSURE))
        return jnp.where(is_impossible, -jnp.inf, saddlepoint.compute_poisson_normalizer(self.count))

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        ratio = np.exp(np.minimum(eta + self.offset, _MAX_LOG_RATIO))
        return self.weight * np.maximum(self.count, 1) * ratio

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight * self.count > 0, self.weight > 0


def _compute_offset(exposure: Array, count: Array) -> Array:
    return jnp.log(jnp.where(exposure == 0, _MIN_EXPOSURE, exposure)) - jnp.log(jnp.maximum(count, 1))


@register_analyzer(dist.Poisson)
def analyze_poisson(factor: Factor) -> FactorAnalysis:
    eta, exposure = decompose_exponential(factor.parameters["rate"])
    if eta is None:
        return reject_factor(factor, "its rate has no log link")
    offset = trace_function(_compute_offset, exposure or make_constant(1, eta.dtype), factor.value)
    if exposure and not collect_inputs([exposure, factor.value, factor.mask]):
        min_exposure = np.where(evaluate_constant(factor.value) > 0, _MIN_EXPOSURE, 0)
        if np.any((evaluate_constant(exposure) < min_exposure) & evaluate_constant(factor.mask)):
            raise ModelError(f"{factor.name} has an exposure that is negative, or zero where the count is not.")
    return build_analysis(factor, Poisson, eta, {"count": factor.value, "offset": offset})
