"""The interface of a transition kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Values = dict[str, Array]

_MEDIAN_SWEEP_COUNT = 8


class Update(ABC):
    """A Markov transition on some sites that leaves the posterior invariant.

    An update is a frozen pytree, written for one chain. An auxiliary variable is either local to one step or a site, so
    updates can run in any order. The state may hold the update's sites in other coordinates, and must be initialized
    again after another update has changed them. If the state has a field `failures`, it counts the steps that failed
    numerically, and a run reports them.

    Attributes:
        title: Name of the update in a printed plan.
        reason: Why the plan has this update.
        other_moves: The kernels that may also run with `moves="auto"` and that `reason` does not name.
    """

    title: str
    reason = ""
    other_moves = ""
    # The number of rows that one step reads, or None if that differs between chains. It sets the number of chains.
    cost_per_step: int | None = None
    failure_description = "failed steps"
    min_warmup_sweeps = 0
    is_exact = False  # whether a step is an independent draw, and `compute_log_evidence` exists

    @property
    @abstractmethod
    def sites(self) -> tuple[str, ...]:
        """The names of the sites that this update changes."""

    @abstractmethod
    def init(self, key: Array, values: Values) -> Any:
        """Create the state of one chain.

        Args:
            key: PRNG key.
            values: The current values of all latent sites.

        Returns:
            The state, which is any pytree.
        """

    @abstractmethod
    def step(self, key: Array, values: Values, state: Any) -> tuple[Values, Any]:
        """Make one transition.

        Args:
            key: PRNG key.
            values: The current values of all latent sites.
            state: The result of `init` or of the previous step.

        Returns:
            The new values of all sites, and the new state.
        """

    def compute_log_evidence(self, values: Values) -> list[Array]:
        """Integrate this update's sites out of the density. Only an update with `is_exact` implements this.

        Args:
            values: The values of all latent sites.

        Returns:
            Arrays whose elements sum to the marginal log-density of the update's Markov blanket.
        """
        raise NotImplementedError

    def reinitialize_state(self, key: Array, values: Values, state: Any) -> Any:
        """Create the state after another update has changed this update's sites.

        Args:
            key: PRNG key.
            values: The new values of all latent sites.
            state: The previous state.

        Returns:
            The result of `init`, with the previous count of failures.
        """
        new_state = self.init(key, values)
        return new_state._replace(failures=state.failures) if hasattr(state, "failures") else new_state

    def get_history(self, state: Any) -> Any:
        """Select what warm-up records after each sweep, for `adapt` and `freeze`.

        Args:
            state: The state after a sweep.

        Returns:
            By default, the whole state.
        """
        return state

    # The remaining methods run on the host, between calls of the compiled loop.

    def restrict_kernels(self, moves: str) -> Self:
        """Apply the `moves` option of `sample`.

        Args:
            moves: "auto" or "gibbs".

        Returns:
            This update with only the kernels that `moves` allows.
        """
        return self

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        """Draw dispersed initial values.

        Args:
            rng: Source of randomness.
            chain_count: Number of values to draw for each site.

        Returns:
            Arrays of shape [chain, ...], for the sites where this update does better than a random guess.
        """
        return {}

    def adapt(self, history: Any, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        """Retune after a round of warm-up.

        Args:
            history: This update's states during the round, with leaves of shape [chain, sweep, ...].
            draws: The values of all sites during the round, each of shape [chain, sweep, ...].

        Returns:
            The retuned update, and whether the previous tuning had already converged.
        """
        return self, True

    def recenter_tuning(self, values: Mapping[str, np.ndarray]) -> Self:
        """Fit the initial tuning to another mode.

        Args:
            values: A point near that mode.

        Returns:
            The retuned update.
        """
        return self

    def limit_step_cost(self) -> Self:
        """Return this update with a bounded cost for each step, for chains that start far from any mode."""
        return self

    def freeze(self, history: Any) -> Self:
        """Fix the tuning after the last round of warm-up. Existing states must stay valid.

        Args:
            history: As for `adapt`, or None if there was no warm-up.

        Returns:
            The update that makes the stored draws.
        """
        return self

    def get_kernel_fractions(self) -> dict[str, float]:
        """Return the fraction of the sweeps that each kind of kernel runs."""
        return {self.title: 1.0}


class StatelessUpdate(Update):
    """An update whose step depends only on the values of the sites."""

    def init(self, key: Array, values: Values) -> tuple[()]:
        return ()


def compute_medians(draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each site's elementwise median over the latest of the draws, which have the shape [chain, sweep, ...]."""
    return {
        name: (np.median(x[:, -_MEDIAN_SWEEP_COUNT:], axis=(0, 1)) if x.size else x[0, 0]).astype(x.dtype)
        for name, x in draws.items()
    }


def convert_to_device_dtype[Tree](tree: Tree) -> Tree:
    """Return a pytree of NumPy arrays in JAX's default floating-point type."""
    return jax.tree.map(lambda x: np.asarray(x, jnp.result_type(float)), tree)
