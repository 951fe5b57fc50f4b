"""NUTS within Gibbs (Hoffman and Gelman 2014), for sites that have no proved structure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import hmc_util

from jaxgibbs.adaptation.mass_matrix import estimate_covariance_root
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.model.transforms import SiteBijection
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random import normal
from jaxgibbs.random.keys import split_key

_TARGET_ACCEPTANCE_RATE = 0.85
_INITIAL_LOG_STEP_SIZE = -2
_MAX_DENSE_DIMENSION = 256
_MAX_TREE_DEPTH = 10
_MAX_EXPLORATION_TREE_DEPTH = 6
_MAX_BASELINE = 1e3
_MAX_CONVERGED_CONDITION_NUMBER = 10  # of the change of the mass matrix's root in one round
# Each chain adapts its step size after every step, since no Laplace approximation gives it a scale to start from.
_STEP_SIZE_OPTIMIZER = optax.adam(lambda count: 1 / (1 + count / 5), b1=0.0, b2=0.9)


class NutsHistory(NamedTuple):
    position: Array  # unconstrained
    gradient: Array  # of the potential energy, in whitened coordinates
    log_step_size: Array


class NutsState(NamedTuple):
    position: Array
    gradient: Array
    log_step_size: Array
    baselines: Array  # the recent mean row of each term
    optimizer_state: optax.OptState
    failures: Array


@pytree
class Nuts(Update):
    """Each trajectory runs on v, where the unconstrained position is its start plus root @ v.

    A vector `root` is a diagonal matrix.
    """

    bijection: SiteBijection
    log_densities: Program
    is_near_boundary: Program | None
    root: np.ndarray
    log_step_size: np.ndarray
    is_tuning: np.ndarray
    max_tree_depth: np.ndarray
    reason: str = host_field("")

    title = "NUTS"
    failure_description = "divergences"
    min_warmup_sweeps = 300

    @classmethod
    def from_density(
        cls, bijection: SiteBijection, log_densities: Program, is_near_boundary: Program | None, reason: str
    ) -> Self:
        """Return an untuned kernel."""
        dimension = bijection.layout.size
        dtype = jnp.result_type(float)
        return cls(
            bijection,
            log_densities,
            is_near_boundary,
            root=np.eye(dimension, dtype=dtype) if dimension <= _MAX_DENSE_DIMENSION else np.ones(dimension, dtype),
            log_step_size=np.array(_INITIAL_LOG_STEP_SIZE, dtype),
            is_tuning=np.array(True),
            max_tree_depth=np.array(_MAX_TREE_DEPTH, np.int32),
            reason=reason,
        )

    @property
    def sites(self) -> tuple[str, ...]:
        return self.bijection.sites

    def init(self, key: Array, values: Values) -> NutsState:
        position = self.bijection.unconstrain_values(values)
        log_step_size = jnp.asarray(self.log_step_size)
        baselines = jnp.zeros(len(self.log_densities.outputs))
        optimizer_state = _STEP_SIZE_OPTIMIZER.init(log_step_size)
        return NutsState(position, jnp.zeros_like(position), log_step_size, baselines, optimizer_state, jnp.int32(0))

    def reinitialize_state(self, key: Array, values: Values, state: NutsState) -> NutsState:
        """Keep the position of a censored value, which does not determine it and which no other update moves."""
        is_censored = self.is_near_boundary(values) if self.is_near_boundary else False
        position = jnp.where(is_censored, state.position, self.bijection.unconstrain_values(values))
        return state._replace(position=position)

    def limit_step_cost(self) -> Self:
        return replace(self, max_tree_depth=np.array(_MAX_EXPLORATION_TREE_DEPTH, np.int32))

    def step(self, key: Array, values: Values, state: NutsState) -> tuple[Values, NutsState]:
        def unwhiten_offset(offset: Array) -> Array:
            return state.position + (self.root * offset if self.root.ndim == 1 else self.root @ offset)

        def compute_potential(offset: Array) -> tuple[Array, Array]:
            site_values, log_jacobian = self.bijection.constrain_vector(unwhiten_offset(offset), values)
            terms = self.log_densities(values | site_values)
            # Rows are summed around their recent mean, or float32 would round the energy of many rows.
            total = sum(jnp.sum(term - baseline) for term, baseline in zip(terms, state.baselines, strict=True))
            return -(total + log_jacobian), jnp.array([jnp.sum(term) / max(term.size, 1) for term in terms])

        momentum_key, tree_key = split_key(key, 2)
        origin = jnp.zeros_like(state.position)
        (energy, baselines), gradient = jax.value_and_grad(compute_potential, has_aux=True)(origin)
        _, step_leapfrog = hmc_util.velocity_verlet(
            lambda x: compute_potential(x)[0], hmc_util.euclidean_kinetic_energy
        )
        log_step_size = jnp.where(self.is_tuning, state.log_step_size, self.log_step_size)
        tree = hmc_util.build_tree(
            step_leapfrog,
            hmc_util.euclidean_kinetic_energy,
            hmc_util.IntegratorState(origin, normal(momentum_key, origin.shape), energy, gradient),
            jnp.ones_like(origin),
            jnp.exp(log_step_size),
            tree_key,
            max_tree_depth=(self.max_tree_depth, _MAX_TREE_DEPTH),
        )

        acceptance_error = _TARGET_ACCEPTANCE_RATE - jnp.nan_to_num(tree.sum_accept_probs / tree.num_proposals)
        change, optimizer_state = _STEP_SIZE_OPTIMIZER.update(acceptance_error, state.optimizer_state)
        state = NutsState(
            position=unwhiten_offset(tree.z_proposal),
            gradient=tree.z_proposal_grad,
            log_step_size=log_step_size + change,
            baselines=jnp.where(jnp.abs(baselines) < _MAX_BASELINE, baselines, 0),
            optimizer_state=optimizer_state,
            failures=state.failures + tree.diverging,
        )
        return values | self.bijection.constrain_vector(state.position, values)[0], state

    def get_history(self, state: NutsState) -> NutsHistory:
        return NutsHistory(state.position, state.gradient, state.log_step_size)

    def adapt(self, history: NutsHistory, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        _, sweep_count, dimension = history.position.shape
        positions = np.asarray(history.position[:, sweep_count // 2 :], float).reshape(-1, dimension)
        gradients = np.asarray(history.gradient[:, sweep_count // 2 :], float).reshape(-1, dimension)
        positions = positions - positions.mean(0)
        root = self.root.astype(float)
        whitened = positions / root if root.ndim == 1 else np.linalg.solve(root, positions.T).T
        root, singular_values = estimate_covariance_root(root, whitened, gradients)
        # The previous step size suited the direction that was narrowest in the previous coordinates.
        log_step_size = min(_pool_log_step_sizes(history) - np.log(singular_values.min()), 0.0)
        kernel = replace(
            self, root=root.astype(self.root.dtype), log_step_size=np.array(log_step_size, self.root.dtype)
        )
        return kernel, singular_values.max() < _MAX_CONVERGED_CONDITION_NUMBER * singular_values.min()

    def freeze(self, history: NutsHistory | None) -> Self:
        log_step_size = self.log_step_size if history is None else _pool_log_step_sizes(history)
        return replace(self, log_step_size=np.array(log_step_size, self.root.dtype), is_tuning=np.array(False))


def _pool_log_step_sizes(history: NutsHistory) -> float:
    """Return the lower quartile over the chains, since a step that is too large for a region leaves it unexplored."""
    sweep_count = history.log_step_size.shape[1]
    return float(np.quantile(history.log_step_size[:, sweep_count // 2 :].mean(1), 0.25))
