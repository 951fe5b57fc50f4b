"""A set of chains, divided into groups that fit the cache and the memory limit and that run on threads or devices."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxgibbs.graph.program import Program
from jaxgibbs.host import get_core_count
from jaxgibbs.kernels import Update
from jaxgibbs.sampling.chain_counts import balance_group_size, choose_group_size
from jaxgibbs.sampling.collectors import Record, Selector
from jaxgibbs.sampling.devices import Devices
from jaxgibbs.sampling.resource_analysis import get_working_memory
from jaxgibbs.sampling.sweep import ChainState, SharedParameters, initialize_group, run_chunk

# Limits on the buffer that one call of the sampling loop fills on each device.
_MAX_CHUNK_LENGTH = 64  # draws
_MAX_CPU_CHUNK_BYTES = 2**24
_MAX_ACCELERATOR_CHUNK_BYTES = 2**27
_MAX_CHUNK_MEMORY_FRACTION = 1 / 32  # of the memory limit

# Groups stop shrinking when a smaller group still needs this fraction of the memory that the previous one needed.
_STALLED_MEMORY_FRACTION = 0.8


@dataclass(frozen=True, eq=False)
class ChainSet:
    """The chains of a run. It is immutable, so that a posterior can be extended more than once from the same state."""

    shared: SharedParameters
    devices: Devices
    chain_count: int
    group_size: int  # The last group is padded to this size with duplicate chains, whose draws are discarded.
    memory_limit_bytes: float  # for the working arrays on each device
    max_chunk_length: int = _MAX_CHUNK_LENGTH
    groups: tuple[ChainState, ...] = ()
    chunk_length: int = 1  # the capacity of the sampling loop's buffer, in draws
    thread_count: int = 1
    has_batched_lapack: bool = False  # If True, calls of the sampling loop must not run concurrently.
    record_shapes: Record | None = None  # the shapes and dtypes of the sampling loop's buffer
    sweeps_per_segment: float = 2.0  # It is set from measured times, and does not affect the draws.

    @classmethod
    def from_values(
        cls,
        updates: Sequence[Update],
        deterministics: Program,
        key_data: np.ndarray,
        values: Mapping[str, np.ndarray],
        devices: Devices,
        memory_limit_bytes: float | None = None,
        max_chunk_length: int = _MAX_CHUNK_LENGTH,
    ) -> Self:
        """Return chains that start at `values`.

        Args:
            updates: The updates of one sweep.
            deterministics: Computes the deterministic sites to record.
            key_data: One Threefry key. Each chain adds its index to the first word.
            values: The initial value of each latent site, as [chain, ...].
            devices: The devices that run the chains.
            memory_limit_bytes: The working memory on each device. The default depends on the devices.
            max_chunk_length: The maximum number of draws in one call of the sampling loop.
        """
        chain_count = len(next(iter(values.values())))
        chain_key_data = key_data + np.c_[np.arange(chain_count), np.zeros(chain_count)].astype(np.uint32)
        return cls(
            SharedParameters(tuple(updates), deterministics),
            devices,
            chain_count,
            choose_group_size(chain_count, updates, devices),
            memory_limit_bytes or devices.get_default_memory_limit(),
            max_chunk_length,
        )._initialize_groups(chain_key_data, values)

    @property
    def updates(self) -> tuple[Update, ...]:
        return self.shared.updates

    def replace_updates(self, updates: Sequence[Update], scan_probabilities: np.ndarray | None = None) -> Self:
        """Return these chains with other updates, for which the current states must be valid."""
        return replace(self, shared=SharedParameters(tuple(updates), self.shared.deterministics, scan_probabilities))

    def reinitialize_states(
        self,
        updates: Sequence[Update],
        values: Mapping[str, np.ndarray] | None = None,
        key_data: np.ndarray | None = None,
    ) -> Self:
        """Return chains with new states for `updates`. `values` and `key_data` default to each chain's current ones."""
        key_data = self.gather_state(lambda chain: chain.key_data) if key_data is None else key_data
        values = self.gather_values() if values is None else values
        return self.replace_updates(updates, self.shared.scan_probabilities)._initialize_groups(key_data, values)

    def replace_state(self, state: ChainState) -> Self:
        """Return these chains in `state`, which has the layout that `gather_state()` returns."""
        return replace(self, groups=tuple(self._split_into_groups(state)))

    def gather_state(self, select: Callable[[ChainState], Any] = lambda chain: chain) -> Any:
        """Return `select(state)` for all chains, as NumPy arrays with a leading chain axis."""
        parts = [self.devices.fetch_to_host(select(group)) for group in self.groups]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.chain_count], *parts)

    def gather_values(self) -> dict[str, np.ndarray]:
        """Return the current value of each latent site, as [chain, ...]."""
        return self.gather_state(lambda chain: chain.values)

    def count_failures(self) -> list[int]:
        """Return the number of failed steps of each update so far, summed over the chains."""
        counts = self.gather_state(
            lambda chain: {i: state.failures for i, state in enumerate(chain.states) if hasattr(state, "failures")}
        )
        return [int(np.sum(counts.get(index, 0))) for index in range(len(self.updates))]

    def allocate_buffer(self, selector: Selector, chain_count: int, draw_count: int) -> Any:
        """Return uninitialized host arrays for the output of `selector`, as [chain, draw, ...]."""
        assert self.record_shapes is not None
        shapes = selector(*self.record_shapes)
        return jax.tree.map(lambda x: np.empty((chain_count, draw_count, *x.shape[2:]), x.dtype), shapes)

    def trace_loop(self) -> jax.stages.Traced:
        """Trace the sampling loop for one group."""
        return self._call_with_loop_arguments(run_chunk.trace)

    def compile_loop(self) -> jax.stages.Compiled:
        """Compile the sampling loop for one group, or load it from a cache."""
        return self._call_with_loop_arguments(run_chunk.compile)

    def _call_with_loop_arguments[Result](self, method: Callable[..., Result]) -> Result:
        arguments = self.devices.put_shared(self.shared), self.groups[0], np.int32(0), np.int32(1)
        return method(*arguments, chunk_length=self.chunk_length, devices=self.devices)

    def _split_into_groups(self, tree: Any) -> Iterator[Any]:
        group_count = math.ceil(self.chain_count / self.group_size)
        for indices in np.resize(np.arange(self.chain_count), (group_count, self.group_size)):
            yield self.devices.put_chains(jax.tree.map(lambda x: np.asarray(x)[indices], tree))  # noqa: B023

    def _initialize_groups(
        self, key_data: np.ndarray, values: Mapping[str, np.ndarray], previous_memory_ratio: float = math.inf
    ) -> Self:
        """Initialize the groups, and shrink them while they exceed the memory limit and shrinking reduces the usage."""
        devices = self.devices
        shared = devices.put_shared(self.shared)
        groups = tuple(
            initialize_group(shared.updates, *arguments, devices=devices)
            for arguments in self._split_into_groups((key_data, values))
        )
        chains = replace(self, groups=groups, chunk_length=self._choose_chunk_length(groups[0]))
        (_, record_shapes), properties = chains._call_with_loop_arguments(run_chunk.get_info)
        has_batched_lapack = devices.is_cpu and properties.has_batched_lapack
        if has_batched_lapack and (fewer_devices := devices.select_one_per_process()) != devices:
            group_size = choose_group_size(self.chain_count, self.updates, fewer_devices)
            return replace(self, devices=fewer_devices, group_size=group_size)._initialize_groups(key_data, values)

        can_use_threads = devices.is_single_cpu and not has_batched_lapack
        thread_count = min(len(groups), get_core_count()) if can_use_threads else 1
        limit_bytes = self.memory_limit_bytes / thread_count
        may_exceed_limit = properties.memory_bound_bytes >= limit_bytes
        memory_ratio = get_working_memory(chains.compile_loop()) / limit_bytes if may_exceed_limit else 0.0
        chains_per_device = self.group_size / devices.chain_shard_count
        if 1 < memory_ratio < _STALLED_MEMORY_FRACTION * previous_memory_ratio and chains_per_device > 1:
            group_size = balance_group_size(self.chain_count, max(1, int(chains_per_device / memory_ratio)), devices)
            return replace(self, group_size=group_size)._initialize_groups(key_data, values, memory_ratio)
        return replace(
            chains, thread_count=thread_count, has_batched_lapack=has_batched_lapack, record_shapes=record_shapes
        )

    def _choose_chunk_length(self, group: ChainState) -> int:
        """Return the capacity of the buffer. The size of the state is an upper bound on the size of its history."""
        state_bytes = sum(x.nbytes for x in jax.tree.leaves(group))
        draw_bytes = state_bytes + self.group_size * self.shared.deterministics.result_bytes
        max_bytes = _MAX_CPU_CHUNK_BYTES if self.devices.is_cpu else _MAX_ACCELERATOR_CHUNK_BYTES
        chunk_bytes = int(min(max_bytes, _MAX_CHUNK_MEMORY_FRACTION * self.memory_limit_bytes))
        return max(1, min(self.max_chunk_length, chunk_bytes * self.devices.chain_shard_count // draw_bytes))
