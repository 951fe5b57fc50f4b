"""Running a network's chains until they have mixed, and then until the marginals reach the requested tolerance."""

import math
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs.diagnostics.convergence import RHAT_LIMIT
from jaxgibbs.graph.program import build_program
from jaxgibbs.networks import tempering
from jaxgibbs.networks.accumulator import MarginalAccumulator
from jaxgibbs.networks.planning import NetworkPlan, get_padded_size
from jaxgibbs.networks.steps import PADDING_SLOT, ROW_SLOT
from jaxgibbs.networks.update import NetworkUpdate
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.stages import Stage

# Thresholds on `MarginalAccumulator.compute_between_chain_fraction`. R-hat is about 1 plus half of that fraction.
_MAX_WARMUP_FRACTION = 0.1  # Warm-up can end below this.
_MAX_CONVERGED_FRACTION = 2 * (RHAT_LIMIT - 1)  # Sampling can end below this.
_STUCK_FRACTION = 0.5  # Above this, more sweeps without tempering are unlikely to help.

# Warm-up runs in rounds of doubling length. These are numbers of sweeps in one round.
_FIRST_ROUND_SWEEPS = 16
_STUCK_ROUND_SWEEPS = 256  # From this length, chains that are stuck switch to tempering.
_MAX_STALLED_ROUND_SWEEPS = 512  # the limit for tempering that finds no feasible state, or leaves some chains stuck
_MAX_SLOW_ROUND_SWEEPS = 1024  # the limit without tempering, and for tempering with too few round trips
MAX_ROUND_SWEEPS = 2**13

_MIN_ROUND_TRIPS = 3  # Tempering must average this many round trips per chain in one round.
_LENGTH_MARGIN = 1.15  # Sampling aims beyond the predicted length, so that one extension usually suffices.
_MAX_LENGTH_GROWTH = 100  # One extension adds at most this multiple of the current length.
_MAX_BUFFER_BYTES = 2**26  # for the draws of one stage


class NetworkSampler:
    """The chains of one query, which its methods advance in place."""

    def __init__(
        self,
        plan: NetworkPlan,
        row_count: int,
        key_data: np.ndarray,
        initial_states: dict[int, np.ndarray],
        chain_count: int,
    ) -> None:
        """Initialize the chains.

        Args:
            plan: The kernel and the layout of its variables.
            row_count: The number of evidence rows. Chain c samples the row c % row_count.
            key_data: The raw data of a PRNG key.
            initial_states: For some variables, the initial state in each chain.
            chain_count: The number of chains over all rows.
        """
        kernel = plan.update
        dtype = jnp.result_type(float)
        assignment = np.zeros((chain_count, get_padded_size(PADDING_SLOT + len(plan.slots))), np.int32)
        assignment[:, ROW_SLOT] = np.arange(chain_count) % row_count
        for variable, states in initial_states.items():
            assignment[:, plan.slots[variable]] = states
        values = {
            "assignment": assignment,
            "marginals": np.zeros((chain_count, kernel.max_cardinality, len(kernel.marginal_indices)), dtype),
            "log_density": np.zeros(chain_count, dtype),
        }
        self.plan = plan
        self._row_count = row_count
        self._warmup_sweep_count = 0
        self._steps_per_stage = max(1, _MAX_BUFFER_BYTES // sum(array.nbytes for array in values.values()))
        self._chains = ChainSet.from_values(
            [jax.device_put(kernel)], build_program({}), key_data, values, Devices.select_local(), max_chunk_length=1
        )

    @property
    def kernel(self) -> NetworkUpdate:
        return cast(NetworkUpdate, self._chains.updates[0])

    def run_steps(self, accumulator: MarginalAccumulator, step_count: int, sweeps_per_step: int) -> MarginalAccumulator:
        """Add `step_count` steps to `accumulator`, and return it. Each step stores one assignment."""
        chains = self._chains.replace_updates([replace(self.kernel, sweeps_per_step=np.int32(sweeps_per_step))])
        for start in range(0, step_count, self._steps_per_stage):
            stage = Stage(chains, min(self._steps_per_stage, step_count - start), lambda values, _: values)
            chains, draws = stage.run()
            marginals = draws["marginals"][..., : len(self.plan.monitored_variables)]
            accumulator.sums = accumulator.sums + sweeps_per_step * marginals.sum(1, dtype=float)
            accumulator.states.append(draws["assignment"].astype(np.min_scalar_type(self.kernel.max_cardinality)))
            accumulator.last_log_density = draws["log_density"][:, -1]
        self._chains = chains
        accumulator.sweep_count += step_count * sweeps_per_step
        return accumulator

    def _run_sweeps(self, accumulator: MarginalAccumulator, sweep_count: int) -> MarginalAccumulator:
        """Run the sweeps in two steps, and record the sums before each for the drift test."""
        for _ in range(2):
            if accumulator.sweep_count and self.plan.gibbs_variables:
                accumulator.earlier_sums[accumulator.sweep_count] = accumulator.sums
            self.run_steps(accumulator, 1, math.ceil(sweep_count / 2))
        return accumulator

    def _run_warmup_round(self, sweep_count: int) -> MarginalAccumulator:
        self._warmup_sweep_count += sweep_count
        return self._run_sweeps(MarginalAccumulator(self._row_count), sweep_count)

    def run_warmup(self) -> MarginalAccumulator | None:
        """Run until the chains have mixed, with parallel tempering if they need it.

        Returns:
            None on success. Otherwise, the accumulator of the last round, in which the chains had not mixed.
        """
        if not self.plan.unblocked_variables:
            sweep_count = _FIRST_ROUND_SWEEPS
            self._run_warmup_round(sweep_count)
            while (sweep_count := 2 * sweep_count) <= _MAX_SLOW_ROUND_SWEEPS:
                accumulator = self._run_warmup_round(sweep_count)
                if not self.has_positive_probability(accumulator).all():
                    return accumulator  # The block updates would have found a feasible state if one existed.
                if _has_mixed(accumulator):
                    return None
                is_stuck = np.any(accumulator.compute_between_chain_fraction() > _STUCK_FRACTION)
                if is_stuck and sweep_count >= _STUCK_ROUND_SWEEPS:
                    break
        return self._run_tempered_warmup()

    def _run_tempered_warmup(self) -> MarginalAccumulator | None:
        """Adapt the temperature ladder in rounds of doubling length. The result is that of `run_warmup`."""
        ladder = tempering.make_initial_ladder(self.plan.log_table_range)
        sweep_count = _FIRST_ROUND_SWEEPS
        while True:
            self._set_ladder(ladder)
            before = self._gather_replicas()
            accumulator = self._run_warmup_round(sweep_count)
            after = self._gather_replicas()
            new_round_trips = (after.round_trip_count - before.round_trip_count).reshape(-1, self._row_count)
            mean_round_trips = new_round_trips.mean(0).min()  # of the slowest row
            has_enough_round_trips = mean_round_trips >= _MIN_ROUND_TRIPS
            stuck_chain_count = np.sum(after.round_trip_count == 0)
            is_feasible = self.has_positive_probability(accumulator)
            if is_feasible.all() and has_enough_round_trips and not stuck_chain_count and _has_mixed(accumulator):
                # The replicas mix. With this period, tempered sweeps take about two thirds of the remaining work.
                period = np.int32(len(ladder) // 2)
                self._chains = self._chains.replace_updates([replace(self.kernel, tempering_period=period)])
                return None
            has_stalled_chains = has_enough_round_trips and 0 < stuck_chain_count == np.sum(
                before.round_trip_count == 0
            )
            if has_stalled_chains or not is_feasible.any(0).all():
                max_sweep_count = _MAX_STALLED_ROUND_SWEEPS
            elif mean_round_trips * MAX_ROUND_SWEEPS < _MIN_ROUND_TRIPS * sweep_count / 4:
                # Round trips are proportional to sweeps, so even the longest round would make far too few.
                max_sweep_count = _MAX_SLOW_ROUND_SWEEPS
            else:
                max_sweep_count = MAX_ROUND_SWEEPS
            if sweep_count >= max_sweep_count:
                return accumulator
            rejection_rates = (after.rejection_sums - before.rejection_sums).mean(0) / sweep_count
            ladder = tempering.adapt_ladder(ladder, np.asarray(rejection_rates))
            sweep_count *= 2

    def _set_ladder(self, ladder: np.ndarray) -> None:
        """Set the inverse temperatures. If their number changes, restart the replicas and warm them up."""
        previous = self.kernel.inverse_temperatures
        kernel = replace(self.kernel, inverse_temperatures=jax.device_put(ladder.astype(jnp.result_type(float))))
        if previous is None or len(previous) != len(ladder):
            self._chains = self._chains.reinitialize_states([kernel])
            self._run_warmup_round(_FIRST_ROUND_SWEEPS + 2 * len(ladder))
        else:
            self._chains = self._chains.replace_updates([kernel])

    def _gather_replicas(self) -> tempering.ReplicaState:
        return self._chains.gather_state(lambda chain: chain.states[0])

    def has_positive_probability(self, accumulator: MarginalAccumulator) -> np.ndarray:
        """Return whether each chain ended in a state of positive probability, as [chain, row]."""
        return (accumulator.last_log_density > self.plan.feasibility_threshold).reshape(-1, self._row_count)

    def sample_to_tolerance(self, tolerance: float, max_sweep_count: int) -> MarginalAccumulator:
        """Sample until the targets' standard errors are within `tolerance`, for at most `max_sweep_count` sweeps.

        If the draws are not independent, R-hat must also be within its limit. If the chains then show drift, the sweeps
        so far are discarded and sampling starts again.
        """
        accumulator = MarginalAccumulator(self._row_count)
        next_sweep_count = max(_FIRST_ROUND_SWEEPS, self._warmup_sweep_count // 2)
        while True:
            sweep_count = self._run_sweeps(accumulator, next_sweep_count).sweep_count
            max_error = accumulator.compute_standard_errors()[..., : self.plan.target_count].max(initial=0)
            length_factor = (max_error / tolerance) ** 2
            if self.plan.gibbs_variables:
                max_fraction = accumulator.compute_between_chain_fraction().max(initial=0)
                length_factor = max(length_factor, max_fraction / _MAX_CONVERGED_FRACTION)
            growth = min(_LENGTH_MARGIN * length_factor - 1, _MAX_LENGTH_GROWTH)
            next_sweep_count = min(math.ceil(sweep_count * growth), max_sweep_count - sweep_count)
            if length_factor <= 1 and accumulator.detect_drift().any() and 2 * sweep_count <= max_sweep_count:
                accumulator = MarginalAccumulator(self._row_count)
                next_sweep_count = sweep_count
                max_sweep_count -= sweep_count
            elif length_factor <= 1 or next_sweep_count <= 0:
                return accumulator

    def find_unconverged_nodes(self, accumulator: MarginalAccumulator) -> list[int]:
        """Return the monitored variables whose R-hat is over its limit, or whose marginals drift."""
        has_high_rhat = accumulator.compute_between_chain_fraction() > _MAX_CONVERGED_FRACTION
        indices = np.flatnonzero(has_high_rhat | accumulator.detect_drift())
        return [self.plan.monitored_variables[index] for index in indices]


def _has_mixed(accumulator: MarginalAccumulator) -> bool:
    has_low_rhat = np.all(accumulator.compute_between_chain_fraction() < _MAX_WARMUP_FRACTION)
    return bool(has_low_rhat and not accumulator.detect_drift().any())
