"""Exact draws of a Wishart precision matrix or an inverse Wishart covariance matrix."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.conjugate import ConjugateKernel
from jaxgibbs.linalg.primitives import compute_cholesky, solve_lower
from jaxgibbs.pytree import pytree
from jaxgibbs.random import gamma, normal
from jaxgibbs.random.keys import split_key


@pytree
class WishartKernel(ConjugateKernel):
    """A conjugate update whose `statistics` are the degrees of freedom and the scatter matrix, including the prior."""

    @property
    def _is_precision(self) -> bool:
        return self.distribution_type is dist.Wishart

    def build_conditional(self, values: Values) -> dist.Distribution:
        degrees_of_freedom, scatter = self.statistics(values)
        parameter_name = "rate_matrix" if self._is_precision else "scale_matrix"
        return self.distribution_type(degrees_of_freedom, **{parameter_name: scatter})

    def compute_unnormalized_log_density(self, statistics: Sequence[np.ndarray], value: np.ndarray) -> float:
        degrees_of_freedom, scatter = statistics
        precision = value if self._is_precision else np.linalg.inv(value)
        exponent = degrees_of_freedom - (value.shape[-1] + 1) * (1 if self._is_precision else -1)
        return float(np.sum(exponent * np.linalg.slogdet(precision)[1]) - np.sum(scatter * precision)) / 2

    def sample_site(self, key: Array, values: Values) -> Array:
        """Draw by the Bartlett decomposition: the precision is L^-T A A^T L^-1, where L L^T is the scatter matrix."""
        degrees_of_freedom, scatter = self.statistics(values)
        dimension = scatter.shape[-1]
        gamma_key, normal_key = split_key(key, 2)
        diagonal = jnp.sqrt(2 * gamma(gamma_key, (degrees_of_freedom[..., None] - jnp.arange(dimension)) / 2))
        bartlett_factor = jnp.tril(normal(normal_key, scatter.shape), -1) + diagonal[..., None] * jnp.eye(dimension)
        scatter_factor = compute_cholesky(scatter)
        if self._is_precision:
            matrix_factor = solve_lower(scatter_factor, bartlett_factor, transposed=True)
        else:
            matrix_factor = solve_lower(bartlett_factor, scatter_factor.mT).mT
        matrix = matrix_factor @ matrix_factor.mT
        return (matrix + matrix.mT) / 2
