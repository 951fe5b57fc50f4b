"""The latent utilities of a multivariate probit, one outcome at a time given the others (Chib and Greenberg 1998)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.linalg.primitives import solve_lower
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_quantile_below

_INITIAL_PASS_COUNT = 50  # Gibbs passes over the outcomes, which approximate an exact draw of the utilities


@pytree
class TruncatedNormalKernel(StatelessUpdate):
    """A coordinate-wise Gibbs update of multivariate normals, each truncated to an orthant.

    Attributes:
        site: Name of the auxiliary site that holds the utilities, of shape [..., outcome].
        parameters: Computes `loc` and `scale_tril` of the normals before truncation.
        signs: The sign of each utility: 1 where the outcome is 1, and -1 elsewhere.
    """

    site: str = static()
    parameters: Program
    signs: np.ndarray
    cost_per_step: int | None = host_field()

    title = "truncated normals"

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        return values | {self.site: self._run_passes(key, values, values[self.site], 1)}, state

    def sample_initial_utilities(self, key: Array, values: Values) -> Array:
        """Return an approximate draw of the utilities. There is no exact one, so a chain keeps them between sweeps."""
        return self._run_passes(key, values, jnp.asarray(self.signs), _INITIAL_PASS_COUNT)

    def _run_passes(self, key: Array, values: Values, utilities: Array, pass_count: int) -> Array:
        parameters = self.parameters(values)
        outcome_count = utilities.shape[-1]
        scale_tril = parameters["scale_tril"]
        inverse_tril = solve_lower(scale_tril, jnp.broadcast_to(jnp.eye(outcome_count), scale_tril.shape))
        loc = jnp.nan_to_num(jnp.broadcast_to(parameters["loc"], utilities.shape))
        precision, means, signs = (jnp.moveaxis(x, -1, 0) for x in (inverse_tril.mT @ inverse_tril, loc, self.signs))

        def update_outcome(iteration: Array, residuals: Array) -> Array:
            index = iteration % outcome_count
            precision_row = precision[index]
            sign = signs[index]
            sd = lax.rsqrt(precision_row[..., index])
            mean = residuals[index] - sum(precision_row[..., i] * residuals[i] for i in range(outcome_count)) * sd**2
            upper_bound = sign * (means[index] + mean) / sd
            noise = compute_quantile_below(uniform(key, sign.shape, stream=iteration), upper_bound)
            return lax.dynamic_update_index_in_dim(residuals, mean - sign * sd * noise, index, 0)

        residuals = lax.fori_loop(0, pass_count * outcome_count, update_outcome, jnp.moveaxis(utilities - loc, -1, 0))
        return loc + jnp.moveaxis(residuals, 0, -1)
