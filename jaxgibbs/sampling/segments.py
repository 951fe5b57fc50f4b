"""Advancing all groups of chains in lockstep.

A segment is about half a second of sweeps. After each one all chains have the same length, so a run can be interrupted
or saved there.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from threading import Event, Lock
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgibbs import host
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.collectors import Selector
from jaxgibbs.sampling.progress import ProgressCallback
from jaxgibbs.sampling.sweep import ChainState, run_chunk

_SEGMENT_SECONDS = 0.5
_MIN_PINNED_BYTES = 2**15  # A smaller array is copied to the host directly.
_LAPACK_LOCK = Lock()  # serializes the batched LAPACK calls of runs that the user starts in several threads


class Segment(NamedTuple):
    chains: ChainSet  # at the end of the segment
    draw_count: int
    buffer: Any  # the selected outputs of these draws, as [chain, draw, ...]


def run_segments(
    chains: ChainSet,
    draw_count: int,
    thin: int,
    selector: Selector,
    get_buffer: Callable[[int], Any],
    report_progress: ProgressCallback,
) -> Iterator[Segment]:
    """Advance the chains, and yield each segment that ends at a draw.

    Args:
        chains: The initial chains.
        draw_count: The number of draws to make in each chain.
        thin: The number of sweeps between draws.
        selector: Selects the outputs to copy to the host.
        get_buffer: Given n, returns the host arrays to fill with the next n draws. If they are shorter than n, the
            segment is shortened to fit.
        report_progress: Called with the number of sweeps in each segment.
    """
    if not draw_count:
        return
    completed_sweeps = 0
    with (
        ThreadPoolExecutor(chains.thread_count) as group_pool,
        ThreadPoolExecutor(host.get_copy_thread_count()) as copy_pool,
    ):
        runner = _GroupRunner(chains, selector, group_pool, copy_pool)
        try:
            while completed_sweeps < draw_count * thin:
                # A segment holds several draws, or else some or all of the sweeps up to the next draw.
                stride = min(max(1, int(chains.sweeps_per_segment)), thin - completed_sweeps % thin)
                remaining_draws = draw_count - completed_sweeps // thin
                length = min(max(1, int(chains.sweeps_per_segment / thin)), remaining_draws) if stride == thin else 1
                buffer = get_buffer(length)
                length = min((x.shape[1] for x in jax.tree.leaves(buffer)), default=length)
                start_time = time.perf_counter()
                groups = runner.advance_groups(chains.groups, length, stride, buffer)
                elapsed_seconds = chains.devices.broadcast_from_leader(time.perf_counter() - start_time)
                sweep_count = length * stride
                chains = replace(
                    chains, groups=groups, sweeps_per_segment=sweep_count * _SEGMENT_SECONDS / elapsed_seconds
                )
                completed_sweeps += sweep_count
                report_progress(sweep_count)
                if not completed_sweeps % thin:
                    yield Segment(chains, length, buffer)
        finally:
            runner.stop_event.set()


class _GroupRunner:
    """Calls the sampling loop for each group, and copies its selected outputs to the host."""

    def __init__(self, chains: ChainSet, selector: Selector, group_pool: Executor, copy_pool: Executor) -> None:
        self.chains = chains
        self.selector = selector
        self.group_pool = group_pool
        self.copy_pool = copy_pool
        self.stop_event = Event()
        self.shared = chains.devices.put_shared(chains.shared)
        self.is_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64  # A new thread does not inherit this setting.
        self._run_chunk(chains.groups[0], 0, 1)  # This compiles the loop once, instead of once in each thread.

    def advance_groups(
        self, groups: Sequence[ChainState], draw_count: int, thin: int, buffer: Any
    ) -> tuple[ChainState, ...]:
        """Return the groups after `draw_count` more draws, and write the selected outputs to `buffer`."""
        group_size = self.chains.group_size
        chunk_length = self.chains.chunk_length
        # An accelerator produces draws faster than one core can store them, so threads copy them while it continues.
        # Multiple processes cannot do that, because they must fetch arrays in the same order.
        is_copy_asynchronous = not (self.chains.devices.is_cpu or self.chains.devices.is_multiprocess)
        pending_copies: list[Future[None]] = []

        def advance_group(index: int, group: ChainState) -> ChainState:
            for first_draw in range(0, draw_count, chunk_length):
                if self.stop_event.is_set():
                    break
                group, outputs = self._run_chunk(group, min(chunk_length, draw_count - first_draw), thin)
                region = np.s_[index * group_size : (index + 1) * group_size, first_draw : first_draw + chunk_length]
                if not is_copy_asynchronous:
                    self._copy_outputs(outputs, buffer, region)
                    continue
                pinned_outputs = jax.tree.map(self._pin_array, outputs)
                pending_copies.append(self.copy_pool.submit(self._copy_outputs, pinned_outputs, buffer, region))
                if len(pending_copies) > host.get_copy_thread_count():  # Each pending copy holds a chunk in memory.
                    pending_copies.pop(0).result()
            return jax.block_until_ready(group)

        new_groups = tuple(self.group_pool.map(advance_group, range(len(groups)), groups))
        for copy in pending_copies:
            copy.result()
        return new_groups

    def _run_chunk(self, group: ChainState, draw_count: int, thin: int) -> tuple[ChainState, Any]:
        chains = self.chains
        counts = np.int32(draw_count), np.int32(thin)
        with jax.enable_x64(self.is_x64), _LAPACK_LOCK if chains.has_batched_lapack else nullcontext():
            group, records = run_chunk(
                self.shared, group, *counts, chunk_length=chains.chunk_length, devices=chains.devices
            )
            if chains.has_batched_lapack:
                jax.block_until_ready(group)
            return group, self.selector(*records)

    def _pin_array(self, x: jax.Array) -> jax.Array:
        """Move a large array to pinned host memory, which a GPU writes many times faster and NumPy reads in place."""
        if x.nbytes < _MIN_PINNED_BYTES:
            return x
        with jax.enable_x64(self.is_x64):
            return jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))

    def _copy_outputs(self, outputs: Any, buffer: Any, region: tuple[slice, slice]) -> None:
        """Copy a chunk to `region` of the buffer, without the chains and draws that lie beyond the buffer."""
        with jax.enable_x64(self.is_x64):
            sources = jax.tree.leaves(self.chains.devices.fetch_to_host(outputs))
        for target, source in zip(jax.tree.leaves(buffer), sources, strict=True):
            view = target[region]
            view[...] = source[: len(view), : view.shape[1]]
