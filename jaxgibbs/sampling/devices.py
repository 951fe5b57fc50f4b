"""Placement of chains and data on one device, or sharded across the devices of one or more processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxgibbs.errors import ModelError
from jaxgibbs.kernels.gaussian.tiles import TiledTerm
from jaxgibbs.pytree import pytree, static

ShardMode = Literal["auto", "chains", "rows"]

_MESH_AXIS = "devices"
_MIN_SHARDED_LENGTH = 1024  # A shorter axis indexes parameters more often than rows of data.
_MAX_REPLICATED_DATA_FRACTION = 0.4  # of an accelerator's memory, above which shard="auto" shards the rows
_WORKING_MEMORY_FRACTION = 0.25  # of an accelerator's memory
_CPU_WORKING_BYTES = 2**30  # It is a constant, so that the draws for a seed do not depend on the free memory.


@pytree
class _PaddedArray:
    """An array that is zero-padded along `axis` to a multiple of the device count."""

    array: Array
    axis: int = static()
    unpadded_length: int = static()


@dataclass(frozen=True)
class Devices:
    """The devices of a run.

    Each member runs a shard of the chains on all the rows or, if `is_row_sharded`, all the chains on a shard of the
    rows. With several processes, the leader is process 0.
    """

    members: tuple[Any, ...]  # of `jax.Device`, which is not valid as a type
    is_row_sharded: bool = False

    @classmethod
    def from_options(cls, requested: Sequence[Any] | None, shard: ShardMode, data: Any) -> Self:
        """Resolve the options `devices` and `shard`. With shard="auto", the size of the pytree `data` decides."""
        members = tuple(
            requested or ([get_default_device()] if jax.config.values["jax_default_device"] else jax.devices())
        )
        process_indices = {device.process_index for device in members}
        if process_indices not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ModelError("devices must belong to this process alone, or include a device of every process.")
        if shard == "auto" and len(members) > 1:
            data_bytes = sum({id(x): getattr(x, "nbytes", 0) for x in jax.tree.leaves(data)}.values())
            capacity = cls(members)._get_memory_capacity() or math.inf
            return cls(members, data_bytes > _MAX_REPLICATED_DATA_FRACTION * capacity)
        return cls(members, shard == "rows" and len(members) > 1)

    @classmethod
    def select_local(cls, data: Any = ()) -> Self:
        """Return the default devices among those of this process."""
        return cls.from_options(None if jax.process_count() == 1 else jax.local_devices(), "auto", data)

    def select_one_per_process(self) -> Self:
        """Return only the first member of each process."""
        members = tuple({device.process_index: device for device in reversed(self.members)}.values())[::-1]
        return type(self)(members, self.is_row_sharded and len(members) > 1)

    @property
    def is_cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def is_single_cpu(self) -> bool:
        """Whether there is one CPU device, whose cores are then shared by groups of chains on host threads."""
        return self.is_cpu and len(self.members) == 1

    @property
    def chain_shard_count(self) -> int:
        """The number of shards into which a group of chains is split."""
        return 1 if self.is_row_sharded else len(self.members)

    @cached_property
    def is_multiprocess(self) -> bool:
        return len({device.process_index for device in self.members}) > 1

    @property
    def is_leader(self) -> bool:
        return not self.is_multiprocess or jax.process_index() == 0

    def get_default_memory_limit(self) -> int:
        """Return the default limit on the working memory of each device, in bytes."""
        capacity = self._get_memory_capacity()
        return int(_WORKING_MEMORY_FRACTION * capacity) if capacity else _CPU_WORKING_BYTES

    def _get_memory_capacity(self) -> int | None:
        """Return the memory of the leader's first device in bytes, or None if the device does not report it."""
        device = next(device for device in self.members if device.process_index == jax.process_index())
        return int(self.broadcast_from_leader(float((device.memory_stats() or {}).get("bytes_limit", 0)))) or None

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.members), (_MESH_AXIS,))

    def _get_sharding(self, axis: int | None = None) -> Any:
        """Return the sharding along `axis`, or the replicated one for None. For a single device, return the device."""
        if len(self.members) == 1:
            return self.members[0]
        return NamedSharding(self._mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _MESH_AXIS))

    def _put_tree(self, tree: Any, axis: int | None = None) -> Any:
        """Transfer a pytree to the devices. An array that occurs several times in it is transferred once."""
        leaves_by_id = {id(x): x for x in jax.tree.leaves(tree)}
        sharding = self._get_sharding(axis)
        if self.is_multiprocess:  # `device_put` would send every array to every process, to compare them.
            arrays = [
                jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)
                for x in leaves_by_id.values()
            ]
        else:
            arrays = jax.device_put(list(leaves_by_id.values()), sharding)
        arrays_by_id = dict(zip(leaves_by_id, arrays, strict=True))
        return jax.tree.map(lambda x: arrays_by_id[id(x)], tree)

    def put_chains[T](self, tree: T) -> T:
        """Transfer a pytree whose arrays have a leading chain axis to the devices."""
        return self._put_tree(tree, None if self.is_row_sharded else 0)

    def put_shared[T](self, tree: T) -> T:
        """Transfer a pytree that all chains read to the devices.

        With row sharding, each large array is sharded along its longest axis, and XLA inserts the collectives.
        """
        if not self.is_row_sharded:
            return self._put_tree(tree)
        shard_count = len(self.members)
        sharded_arrays: dict[tuple[int, int], Array] = {}  # by the id of the original array and the axis

        def shard_array(x: np.ndarray, axis: int = 0) -> Array:
            if (id(x), axis) not in sharded_arrays:
                padding = [(0, -length % shard_count * (i == axis)) for i, length in enumerate(x.shape)]
                sharded_arrays[id(x), axis] = self._put_tree(np.pad(x, padding) if any(padding[axis]) else x, axis)
            return sharded_arrays[id(x), axis]

        def put_leaf(x: Any) -> Any:
            if isinstance(x, TiledTerm) and len(x.tiles.base_predictor) >= shard_count:
                return x.shard_rows(shard_count, shard_array, self.put_shared)
            if isinstance(x, TiledTerm):
                return jax.tree.map(put_leaf, x)
            if max(np.shape(x), default=0) < _MIN_SHARDED_LENGTH:
                return self._put_tree(x)
            axis = int(np.argmax(x.shape))
            return _PaddedArray(shard_array(x, axis), axis, x.shape[axis])

        return jax.tree.map(put_leaf, tree, is_leaf=lambda x: isinstance(x, TiledTerm))

    def run_sharded[Shared, Chains, Result](
        self, function: Callable[[Shared, Chains], Result], shared: Shared, chains: Chains
    ) -> Result:
        """Call `function(shared, chains)` under `jit`. Every array that it returns must have a leading chain axis."""
        if len(self.members) == 1:
            return function(shared, chains)
        if not self.is_row_sharded:
            by_chain = PartitionSpec(_MESH_AXIS)
            return jax.shard_map(
                function, mesh=self._mesh, in_specs=(PartitionSpec(), by_chain), out_specs=by_chain, check_vma=False
            )(shared, chains)
        unpadded = jax.tree.map(
            lambda x: (
                lax.slice_in_dim(x.array, 0, x.unpadded_length, axis=x.axis) if isinstance(x, _PaddedArray) else x
            ),
            shared,
            is_leaf=lambda x: isinstance(x, _PaddedArray),
        )
        return lax.with_sharding_constraint(function(unpadded, chains), self._get_sharding())

    def fetch_to_host(self, tree: Any) -> Any:
        """Return a pytree of arrays with a leading chain axis as complete NumPy arrays, in every process."""
        if self.is_multiprocess and not self.is_row_sharded:
            return multihost_utils.process_allgather(tree, tiled=True)
        return jax.tree.map(np.asarray, tree)

    def broadcast_from_leader(self, value: float) -> float:
        """Return the leader's `value`, so that all processes branch identically on elapsed time or free memory."""
        return float(multihost_utils.broadcast_one_to_all(np.float32(value))) if self.is_multiprocess else value

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return the leader's `content`."""
        if not self.is_multiprocess:
            return content
        radix = 2**30  # The length is sent as two digits, since it may overflow int32.
        high, low = multihost_utils.broadcast_one_to_all(np.array(divmod(len(content), radix), np.int32))
        byte_count = int(high) * radix + int(low)
        buffer = np.frombuffer(content, np.uint8) if self.is_leader else np.zeros(byte_count, np.uint8)
        return multihost_utils.broadcast_one_to_all(buffer).astype(np.uint8).tobytes() if byte_count else b""

    def is_equal_across_processes(self, digest: bytes) -> bool:
        """Return whether every process passed the same `digest`."""
        digests = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
        return bool((digests == digests[0]).all())


def get_default_device() -> Any:
    """Return the device that `jax.default_device` selects, or else the first local device."""
    setting = jax.config.values["jax_default_device"]
    return jax.local_devices(backend=setting)[0] if isinstance(setting, str | None) else setting
