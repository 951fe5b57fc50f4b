"""An example of a complete family: Bernoulli outcomes with the complementary log-log link, sampled by HMC.

Copying this file into jaxgibbs/families/ adds the family. test_registry.py loads it in the same way.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.forms import FactorAnalysis, RowArray
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.weighted import UnaugmentedLikelihood, build_analysis
from jaxgibbs.graph.nodes import Node
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree


@pytree
class ComplementaryLogLog(UnaugmentedLikelihood):
    """A Bernoulli density with the probability 1 - exp(-exp(eta))."""

    value: RowArray

    is_log_concave = True

    def compute_log_kernel(self, eta: Array) -> Array:
        rate = jnp.exp(eta)
        return jnp.where(self.value > 0, jnp.log(-jnp.expm1(-rate)), -rate)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        """Return the Fisher information."""
        rate = np.exp(np.clip(eta, -30, 5))
        return self.weight * rate**2 / np.expm1(rate)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weight * self.value > 0, self.weight * (1 - self.value) > 0


def _find_predictor(node: Node) -> Node | None:
    """Return `eta` if `node` is -expm1(-exp(eta))."""
    for primitive in "neg", "expm1", "neg", "exp":
        if node.kind != primitive:
            return None
        (node,) = node.operands
    return node


@register_analyzer(dist.BernoulliProbs)
def analyze_complementary_log_log(factor: Factor) -> FactorAnalysis | None:
    eta = _find_predictor(factor.parameters["probs"])
    return eta and build_analysis(factor, ComplementaryLogLog, eta, {"value": factor.value})
