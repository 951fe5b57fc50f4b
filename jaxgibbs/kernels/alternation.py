"""Alternation of a Gibbs kernel and an HMC kernel that keep the same density."""

from abc import abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgibbs.adaptation.schedule import Schedule
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.linalg.batching import mark_unbatched


class KernelKind(IntEnum):
    GIBBS = 0
    HMC = 1
    INDEPENDENCE = 2


class KernelInfo(NamedTuple):
    """What one step did."""

    kind: Array  # a `KernelKind`, equal in all chains
    acceptance_probability: Array
    failure_count: Array

    def get_sweep_mask(self, kind: KernelKind) -> np.ndarray:
        """Return which sweeps of a history of shape [chain, sweep] ran this kind of kernel."""
        return np.asarray(self.kind[0] == kind)


def make_gibbs_info(failure_count: ArrayLike = 0) -> KernelInfo:
    return KernelInfo(jnp.int32(KernelKind.GIBBS.value), jnp.ones(()), jnp.asarray(failure_count, jnp.int32))


def make_hmc_info(acceptance_probability: Array, is_independent: ArrayLike = False) -> KernelInfo:
    kind = jnp.where(is_independent, KernelKind.INDEPENDENCE.value, KernelKind.HMC.value)
    return KernelInfo(kind.astype(jnp.int32), acceptance_probability, jnp.int32(0))


class Transition[Inner](NamedTuple):
    """The result of one step of either kernel."""

    inner: Inner
    info: KernelInfo
    values: Values | None = None  # of the block's sites, if `inner` does not determine them


class AlternationState[Inner](NamedTuple):
    inner: Inner  # the state that the two kernels share
    info: KernelInfo  # of the last step
    iteration: Array
    failures: Array

    @property
    def was_hmc(self) -> Array:
        """Whether the last step left an evaluated gradient in `inner`."""
        return mark_unbatched(self.info.kind) != KernelKind.GIBBS.value


class AlternationHistory[Recorded](NamedTuple):
    """What warm-up records of an `AlternationState`."""

    inner: Recorded
    info: KernelInfo


class Alternation[Inner](Update):
    """An update that runs its Gibbs kernel or its HMC kernel in each sweep, as `schedule` says. It may lack either.

    All chains follow one schedule, so that under `vmap` only the scheduled kernel runs.
    """

    schedule: Schedule

    @property
    @abstractmethod
    def has_gibbs(self) -> bool: ...

    @property
    @abstractmethod
    def has_hmc(self) -> bool: ...

    @property
    @abstractmethod
    def gibbs_label(self) -> str:
        """The name of the Gibbs kernel in `Posterior.moves`."""

    @abstractmethod
    def init_inner(self, key: Array, values: Values) -> Inner:
        """Return the shared state for a chain at `values`."""

    def init(self, key: Array, values: Values) -> AlternationState[Inner]:
        return AlternationState(self.init_inner(key, values), make_gibbs_info(), jnp.int32(0), jnp.int32(0))

    def reinitialize_inner(self, key: Array, values: Values, inner: Inner) -> Inner:
        """Return the shared state after another update has changed this update's sites."""
        return self.init_inner(key, values)

    def reinitialize_state(self, key: Array, values: Values, state: AlternationState[Inner]) -> AlternationState[Inner]:
        return state._replace(inner=self.reinitialize_inner(key, values, state.inner), info=make_gibbs_info())

    def is_gibbs_scheduled(self, state: AlternationState[Inner]) -> Array:
        return mark_unbatched(state.iteration) % self.schedule.period < self.schedule.gibbs_count

    def alternate_kernels(
        self,
        state: AlternationState[Inner],
        step_gibbs: Callable[[], Transition[Inner]],
        step_hmc: Callable[[], Transition[Inner]],
    ) -> tuple[Values, AlternationState[Inner]]:
        """Run the scheduled kernel, and return the values that it reports and the next state."""
        if self.has_gibbs and self.has_hmc:
            inner, info, values = lax.cond(self.is_gibbs_scheduled(state), step_gibbs, step_hmc)
        else:
            inner, info, values = step_gibbs() if self.has_gibbs else step_hmc()
        return values or {}, AlternationState(inner, info, state.iteration + 1, state.failures + info.failure_count)

    def get_kernel_fractions(self) -> dict[str, float]:
        gibbs_fraction = self.schedule.gibbs_fraction if self.has_gibbs and self.has_hmc else float(self.has_gibbs)
        fractions = {self.gibbs_label: gibbs_fraction, "marginal": 1 - gibbs_fraction}
        return {label: fraction for label, fraction in fractions.items() if fraction}
