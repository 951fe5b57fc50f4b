"""The asymmetric Laplace distribution, for quantile regression.

In the residual eta = loc - value, its log-density is -a |eta| + b eta: a Laplace scale mixture plus a linear term. This
is the mixture of Kozumi and Kobayashi (2011).
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.forms import FactorAnalysis, Quadratic, RowArray
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.scale_mixtures import Laplace
from jaxgibbs.families.weighted import WeightedLikelihood, build_analysis
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree


@pytree
class AsymmetricLaplace(WeightedLikelihood):
    """A density that decays exponentially, at `right_rate` for values above loc and at `left_rate` for those below."""

    right_rate: RowArray
    left_rate: RowArray

    augmentation = "Laplace scale mixture"
    is_log_concave = True
    is_smoothly_concave = False

    def compute_log_kernel(self, eta: Array) -> Array:
        return jnp.where(eta > 0, -self.left_rate, self.right_rate) * eta

    def compute_log_normalizer(self) -> Array:
        return -jnp.log(1 / self.right_rate + 1 / self.left_rate)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        symmetric = Laplace(self.weight * (self.right_rate + self.left_rate) / 2)
        return Quadratic(symmetric.augment(key, eta).precision, self.weight * (self.right_rate - self.left_rate) / 2)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        """Return the Fisher information, right_rate * left_rate, discounted in the rows that are far in a tail."""
        distance = -np.where(eta > 0, -self.left_rate, self.right_rate) * eta
        return self.weight * self.right_rate * self.left_rate / np.maximum(distance, 1)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight > 0, self.weight > 0


def _compute_rates(
    scale: Array, quantile: Array | None = None, asymmetry: Array | None = None, **_: Array
) -> dict[str, Array]:
    if quantile is not None:
        return {"right_rate": quantile / scale, "left_rate": (1 - quantile) / scale}
    assert asymmetry is not None
    return {"right_rate": asymmetry / scale, "left_rate": 1 / (asymmetry * scale)}


@register_analyzer(dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
def analyze_asymmetric_laplace(factor: Factor) -> FactorAnalysis:
    residual = trace_function(jnp.subtract, factor.parameters["loc"], factor.value)
    rates = trace_function(lambda parameters: _compute_rates(**parameters), factor.parameters)
    return build_analysis(factor, AsymmetricLaplace, residual, rates)
