"""The joint block: a sequence of Gibbs updates, alternated with HMC on all their continuous sites.

Its Gibbs updates may read auxiliary sites, which exist only inside the block.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.schedule import Schedule
from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.kernels.alternation import (
    Alternation,
    AlternationHistory,
    AlternationState,
    KernelKind,
    Transition,
    make_gibbs_info,
)
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.kernels.custom import ReparameterizationKernel
from jaxgibbs.kernels.discrete.base import DiscreteKernel
from jaxgibbs.kernels.hmc import IntegratorState
from jaxgibbs.kernels.joint.hmc import JointHMC
from jaxgibbs.kernels.truncated_normal import TruncatedNormalKernel
from jaxgibbs.linalg.batching import mark_unbatched
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random.keys import fold_in, split_key, wrap_key_data

_MIN_HMC_WARMUP_SWEEPS = 80
_HMC_COST_DIVISOR = 8  # Most sweeps run HMC, which reads the rows once where the Gibbs updates read them many times.


class JointState(NamedTuple):
    part_states: tuple[Any, ...]
    persistent_values: Values  # of the auxiliary sites that have no exact draw
    hmc_state: IntegratorState[Array] | None


type _State = AlternationState[JointState]
type _History = AlternationHistory[JointState]


@pytree
class JointBlock(Alternation[JointState]):
    """The parts that change only auxiliary sites come first in `parts`."""

    site_names: tuple[str, ...] = static()
    auxiliary_types: tuple[tuple[str, jax.ShapeDtypeStruct], ...] = static()
    parts: tuple[Update, ...]
    hmc: JointHMC | None
    schedule: Schedule
    reason: str = host_field("")

    title = "joint block"
    failure_description = "draws that lost precision"
    has_gibbs = True
    gibbs_label = "Gibbs"

    @property
    def sites(self) -> tuple[str, ...]:
        return self.site_names

    @property
    def has_hmc(self) -> bool:
        return self.hmc is not None

    @property
    def cost_per_step(self) -> int:  # type: ignore[override]
        total = sum(part.cost_per_step or 0 for part in self.parts)
        return total // _HMC_COST_DIVISOR if self.hmc else total

    @property
    def min_warmup_sweeps(self) -> int:  # type: ignore[override]
        return max(_MIN_HMC_WARMUP_SWEEPS if self.hmc else 0, *(part.min_warmup_sweeps for part in self.parts))

    def _make_auxiliary_zeros(self) -> Values:
        return {name: jnp.zeros_like(array_type) for name, array_type in self.auxiliary_types}

    def draw_auxiliary_values(self, key: Array, values: Values) -> Values:
        """Return `values` together with a draw of the auxiliary sites given them."""
        values = values | self._make_auxiliary_zeros()
        for index, part in enumerate(self.parts):
            is_direct = isinstance(part, DiscreteKernel | TruncatedNormalKernel | ReparameterizationKernel)
            if not is_direct or set(part.sites) & set(self.sites):
                break
            if isinstance(part, TruncatedNormalKernel):
                values = values | {part.site: part.sample_initial_utilities(fold_in(key, index), values)}
            else:
                values, _ = part.step(fold_in(key, index), values, ())
        return values

    def init_inner(self, key: Array, values: Values) -> JointState:
        persistent_sites = [part.site for part in self.parts if isinstance(part, TruncatedNormalKernel)]
        values = self.draw_auxiliary_values(key, values) if persistent_sites else values | self._make_auxiliary_zeros()
        return JointState(
            tuple(part.init(key, values) for part in self.parts),
            {site: values[site] for site in persistent_sites},
            self.hmc.init(values) if self.hmc else None,
        )

    def reinitialize_inner(self, key: Array, values: Values, inner: JointState) -> JointState:
        """Reinitialize only the HMC state. Each part reinitializes its own when it next runs."""
        return inner._replace(hmc_state=self.hmc.init(values) if self.hmc else None)

    def step(self, key: Array, values: Values, state: _State) -> tuple[Values, _State]:
        all_values = values | self._make_auxiliary_zeros() | state.inner.persistent_values
        site_values, next_state = self.alternate_kernels(
            state,
            lambda: self._step_gibbs(key, all_values, state),
            lambda: self._step_hmc(key, all_values, state),
        )
        return values | site_values, next_state

    def _step_gibbs(self, key: Array, values: Values, state: _State) -> Transition[JointState]:
        part_states = []
        keys = split_key(key, len(self.parts))
        for part, part_state, part_key in zip(self.parts, state.inner.part_states, keys, strict=True):
            values, part_state = part.step(part_key, values, part.reinitialize_state(part_key, values, part_state))
            part_states.append(part_state)
        inner = JointState(
            tuple(part_states),
            {site: values[site] for site in state.inner.persistent_values},
            self.hmc.init(values) if self.hmc else None,
        )
        failure_count = sum(getattr(part_state, "failures", 0) for part_state in part_states) - state.failures
        return Transition(inner, make_gibbs_info(failure_count), {site: values[site] for site in self.sites})

    def _step_hmc(self, key: Array, values: Values, state: _State) -> Transition[JointState]:
        assert self.hmc and state.inner.hmc_state
        iteration = mark_unbatched(state.iteration)
        hmc_state, info, new_values = self.hmc.step(key, values, state.inner.hmc_state, iteration, state.was_hmc)
        assert new_values
        return Transition(state.inner._replace(hmc_state=hmc_state), info, {x: new_values[x] for x in self.sites})

    def get_history(self, state: _State) -> _History:
        pairs = zip(self.parts, state.inner.part_states, strict=True)
        histories = tuple(part.get_history(part_state) for part, part_state in pairs)
        return AlternationHistory(JointState(histories, {}, state.inner.hmc_state), state.info)

    def restrict_kernels(self, moves: str) -> Self:
        parts = tuple(part.restrict_kernels(moves) for part in self.parts)
        return replace(self, parts=parts, hmc=None if moves == "gibbs" else self.hmc)

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        draws = [part.draw_initial_values(rng, chain_count) for part in self.parts]
        return {site: x for part_draws in draws for site, x in part_draws.items() if site in self.sites}

    def adapt(self, history: _History, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        if self.auxiliary_types:
            values = jax.device_get(_draw_auxiliary_values(self, {name: x[0, -1] for name, x in draws.items()}))
            draws = {name: x[None, None] for name, x in values.items()} | dict(draws)
        pairs = zip(self.parts, _get_part_histories(history), strict=True)
        parts, are_converged = zip(*(part.adapt(part_history, draws) for part, part_history in pairs), strict=True)
        if not (self.hmc and history.inner.hmc_state):
            return replace(self, parts=parts), all(are_converged)
        hmc, schedule, is_converged = self.hmc.adapt(history.inner.hmc_state, history.info)
        return replace(self, parts=parts, hmc=hmc, schedule=schedule), is_converged and all(are_converged)

    def recenter_tuning(self, values: Mapping[str, np.ndarray]) -> Self:
        if self.auxiliary_types:
            return self
        return replace(self, parts=tuple(part.recenter_tuning(values) for part in self.parts))

    def freeze(self, history: _History | None) -> Self:
        histories = _get_part_histories(history) if history else [None] * len(self.parts)
        parts = tuple(part.freeze(part_history) for part, part_history in zip(self.parts, histories, strict=True))
        if not (self.hmc and history and history.inner.hmc_state):
            return replace(self, parts=parts)
        hmc, schedule = self.hmc.freeze(history.inner.hmc_state, history.info)
        return replace(self, parts=parts, hmc=hmc, schedule=schedule)


def _get_part_histories(history: _History) -> tuple[Any, ...]:
    """Return the histories of the parts over the sweeps in which they ran."""
    is_gibbs = history.info.get_sweep_mask(KernelKind.GIBBS)
    return jax.tree.map(lambda x: x[:, is_gibbs], history.inner.part_states)


@jit_low_optimization
def _draw_auxiliary_values(block: JointBlock, values: Values) -> Values:
    return block.draw_auxiliary_values(wrap_key_data(np.zeros(2, np.uint32)), values)
