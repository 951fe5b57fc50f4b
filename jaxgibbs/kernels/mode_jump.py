"""An independence Metropolis-Hastings move between the modes of a posterior."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.kernels.joint.density import MarginalDensity
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import normal, uniform
from jaxgibbs.random.keys import split_key

MAX_JUMP_DIMENSION = 64  # In more dimensions, modes are neither found by optimization nor connected by a jump.


@pytree
class StudentMixture:
    """A mixture of multivariate Student-t distributions. Each array has the components on its first axis."""

    degrees_of_freedom: int = static()
    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray  # of the scale matrices
    inverse_roots: np.ndarray
    log_determinants: np.ndarray  # of the roots

    def sample(self, key: Array) -> Array:
        dimension = self.means.shape[1]
        noise = normal(key, (dimension + self.degrees_of_freedom,))
        standard = noise[:dimension] * jax.lax.rsqrt(jnp.mean(noise[dimension:] ** 2))
        index = jnp.sum(uniform(key, stream=1) > jnp.cumsum(self.weights)[:-1])
        return jnp.asarray(self.means)[index] + jnp.asarray(self.roots)[index] @ standard

    def compute_log_density(self, position: Array) -> Array:
        """Return the log-density, up to a constant."""
        squares = jnp.sum(jnp.einsum("kij,kj->ki", self.inverse_roots, position - self.means) ** 2, axis=1)
        exponent = (self.degrees_of_freedom + len(position)) / 2
        log_kernels = -exponent * jnp.log1p(squares / self.degrees_of_freedom)
        return jax.nn.logsumexp(jnp.log(self.weights) - self.log_determinants + log_kernels)


@pytree
class ModeJump(StatelessUpdate):
    """Proposes all the continuous sites from a mixture with one component for each mode, with labels summed out.

    It runs first in a sweep. The updates that own its sites then recompute their states.
    """

    site_names: tuple[str, ...] = static()
    marginal: MarginalDensity
    proposal: StudentMixture

    title = "mode jump"
    cost_per_step = 0

    @property
    def sites(self) -> tuple[str, ...]:
        return self.site_names

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        proposal_key, acceptance_key, label_key = split_key(key, 3)
        positions = jnp.stack([self.marginal.bijection.unconstrain_values(values), self.proposal.sample(proposal_key)])
        rows, site_values = jax.vmap(self.marginal.evaluate_rows, (0, None))(positions, values)
        log_proposals = jax.vmap(self.proposal.compute_log_density)(positions)
        log_ratio = sum((jnp.sum(x[1] - x[0]) for x in rows), log_proposals[0] - log_proposals[1])
        is_accepted = jnp.isfinite(log_ratio) & (jnp.log(uniform(acceptance_key)) < log_ratio)
        values = values | {site: jnp.where(is_accepted, x[1], values[site]) for site, x in site_values.items()}
        return self.marginal.redraw_summed(label_key, values), state
