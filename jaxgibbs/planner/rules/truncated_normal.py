"""The rule for the latent utilities of a multivariate probit."""

import numpy as np

from jaxgibbs.graph.program import build_program, evaluate_constant
from jaxgibbs.kernels.truncated_normal import TruncatedNormalKernel
from jaxgibbs.model import Factor, Latent

_COST_PER_UTILITY = 3  # in the units of `Update.cost_per_step`


def build_truncated_normal_kernel(factor: Factor, utilities: Latent) -> TruncatedNormalKernel:
    """Return the update of `utilities`, the auxiliary site of the observed MultivariateProbit `factor`."""
    signs = np.where(evaluate_constant(factor.value) == 1, 1, -1)
    signs = np.broadcast_to(signs, utilities.value.shape).astype(utilities.value.dtype)
    parameters = build_program(factor.parameters)
    return TruncatedNormalKernel(utilities.name, parameters, signs, _COST_PER_UTILITY * signs.size)
