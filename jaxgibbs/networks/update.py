"""The sweep of a network as one `Update`, so that it runs on the same sampling loop as every model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.linalg.batching import batch_on_last_axis
from jaxgibbs.networks.steps import PackedArray, PackedSteps, TableLookups, gather_unchecked
from jaxgibbs.networks.tempering import ReplicaState, swap_replicas
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random.keys import fold_in, split_key, wrap_key_data

NetworkState = ReplicaState | tuple[()]  # It is empty without tempering.


@pytree
class NetworkUpdate(Update):
    """An update whose step is `sweeps_per_step` sweeps over a network.

    A sweep draws the blocks, with or without tempering; then each Gibbs variable singly; and then the other variables
    by ancestral sampling. Any of the three phases may be absent. A step returns three sites: the final `assignment`,
    its `log_density`, and the `marginals` of the monitored variables, averaged over the sweeps.

    Attributes:
        log_tables: The packed log weights that Gibbs sampling reads.
        probability_tables: The packed conditional probabilities that ancestral sampling reads.
        block_steps: The joint draws of the blocks.
        single_site_steps: The draws of single Gibbs variables.
        ancestral_steps: The draws of the eliminated and the pruned variables.
        log_density_lookups: One lookup for each table over the Gibbs variables.
        inverse_temperatures: The tempering ladder, or None.
        tempering_period: One sweep in this many updates all replicas. The others update only the coldest.
        scan_cdf: For a random scan, the cumulative selection probabilities of `single_site_steps`.
        marginal_indices: The index of each monitored variable among the flattened draws of `single_site_steps` and
            `ancestral_steps`.
        monitored_slots: The slot of each monitored variable.
        sweeps_per_step: The number of sweeps in one step.
        gibbs_slot_count: The number of leading slots that a replica holds. They include every Gibbs variable.
        max_cardinality: The largest number of states of a sampled variable.
    """

    log_tables: PackedArray
    probability_tables: PackedArray
    block_steps: PackedSteps | None
    single_site_steps: PackedSteps | None
    ancestral_steps: PackedSteps | None
    log_density_lookups: TableLookups | None
    inverse_temperatures: Array | None
    tempering_period: np.int32 | Array
    scan_cdf: PackedArray | None
    marginal_indices: PackedArray
    monitored_slots: PackedArray
    sweeps_per_step: np.int32 | Array
    gibbs_slot_count: int = static()
    max_cardinality: int = static()

    title = "network"
    sites = ("assignment", "marginals", "log_density")
    cost_per_step = 1

    def init(self, key: Array, values: Values) -> NetworkState:
        if self.inverse_temperatures is None:
            return ()
        replica_count = len(self.inverse_temperatures)
        return ReplicaState(
            assignments=jnp.repeat(values["assignment"][: self.gibbs_slot_count, None], replica_count, 1),
            is_regenerated=jnp.zeros(replica_count, bool),
            round_trip_count=jnp.int32(0),
            rejection_sums=jnp.zeros(replica_count - 1),
            iteration=jnp.int32(0),
        )

    def step(self, key: Array, values: Values, state: NetworkState) -> tuple[Values, NetworkState]:
        run_sweeps = batch_on_last_axis(NetworkUpdate._run_sweeps)
        return run_sweeps(self, jax.random.key_data(key), values["assignment"], state)

    def _run_sweeps(self, key_data: Array, assignment: Array, state: NetworkState) -> tuple[Values, NetworkState]:
        """Run one step of all chains, which are on the last axis of each argument."""
        chain_count = assignment.shape[1]
        all_phases = (self.single_site_steps, self.log_tables), (self.ancestral_steps, self.probability_tables)
        phases = [(steps, tables) for steps, tables in all_phases if steps]

        def run_sweep(sweep_index: Array, carry: tuple[Array, NetworkState, list]) -> tuple[Array, NetworkState, list]:
            assignment, state, sums = carry
            # The key of the first chain serves all chains, since each draw has a distinct counter.
            keys = split_key(fold_in(wrap_key_data(key_data[:, 0]), sweep_index), 5)
            if self.inverse_temperatures is not None:
                is_tempered = sweep_index % self.tempering_period == 0
                operands = keys[0], keys[1], assignment, state
                assignment, state = lax.cond(is_tempered, self._update_replicas, self._update_blocks, *operands)
            elif self.block_steps:
                assignment, _ = self._update_blocks(keys[0], keys[1], assignment, state)
            if self.scan_cdf is not None:
                # A random scan visits a node a random number of times, so it counts states instead of probabilities.
                assert self.single_site_steps
                indices = jnp.sum(uniform(keys[1], (len(self.scan_cdf), 1)) > self.scan_cdf, axis=1)
                assignment, _ = self.single_site_steps.run_steps(
                    keys[2], self.log_tables, assignment, step_indices=indices
                )
                indicators = assignment[self.monitored_slots] == jnp.arange(self.max_cardinality)[:, None, None]
                return assignment, state, [sums[0] + indicators]
            for index, (steps, tables) in enumerate(phases):
                assignment, sums[index] = steps.run_steps(keys[2 + index], tables, assignment, sums[index])
            return assignment, state, sums

        is_rao_blackwellized = bool(phases) and self.scan_cdf is None
        if is_rao_blackwellized:
            sums = [steps.allocate_sums(chain_count) for steps, _ in phases]
        else:
            sums = [jnp.zeros((self.max_cardinality, len(self.marginal_indices), chain_count))]
        assignment, state, sums = lax.fori_loop(0, self.sweeps_per_step, run_sweep, (assignment, state, sums))
        marginal_sums = self._gather_marginal_sums(sums) if is_rao_blackwellized else sums[0]
        values = {
            "assignment": assignment,
            "marginals": marginal_sums / self.sweeps_per_step,
            "log_density": self._compute_log_density(assignment),
        }
        return values, state

    def _gather_marginal_sums(self, phase_sums: list[Array]) -> Array:
        """Convert the [step, state, draw, chain] sums of each phase to one [state, monitored variable, chain] array."""
        padded = [jnp.pad(x, ((0, 0), (0, self.max_cardinality - x.shape[1]), (0, 0), (0, 0))) for x in phase_sums]
        flattened = [x.swapaxes(0, 1).reshape(self.max_cardinality, -1, x.shape[-1]) for x in padded]
        return jnp.concatenate(flattened, 1)[:, self.marginal_indices]

    def _compute_log_density(self, assignment: Array) -> Array:
        """Return the unnormalized log density of the Gibbs variables in each chain."""
        if self.log_density_lookups is None:
            return jnp.zeros(assignment.shape[1])
        return gather_unchecked(self.log_tables, self.log_density_lookups.compute_indices(assignment)).sum(0)

    def _update_blocks(
        self, key: Array, _: Array, assignment: Array, state: NetworkState
    ) -> tuple[Array, NetworkState]:
        """Draw every block of the coldest replica. The signature matches that of `_update_replicas`."""
        assert self.block_steps
        return self.block_steps.run_steps(key, self.log_tables, assignment)[0], state

    def _update_replicas(
        self, key: Array, swap_key: Array, assignment: Array, replicas: ReplicaState
    ) -> tuple[Array, ReplicaState]:
        """Draw every block of every replica, and then swap adjacent replicas."""
        assert self.block_steps and self.inverse_temperatures is not None
        assignments = replicas.assignments.at[:, -1].set(assignment[: self.gibbs_slot_count])
        flat_assignments, _ = self.block_steps.run_steps(
            key,
            self.log_tables,
            assignments.reshape(len(assignments), -1),
            inverse_temperature=jnp.repeat(self.inverse_temperatures, assignment.shape[1]),
        )
        log_densities = self._compute_log_density(flat_assignments).reshape(assignments.shape[1:])
        replicas = replicas._replace(assignments=flat_assignments.reshape(assignments.shape))
        replicas = swap_replicas(swap_key, replicas, log_densities, self.inverse_temperatures)
        return assignment.at[: self.gibbs_slot_count].set(replicas.assignments[:, -1]), replicas
