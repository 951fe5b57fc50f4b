"""The CPU cores and the memory that are available on the host."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from jaxgibbs.errors import ModelError

_MAX_COPY_THREADS = 8  # Memory bandwidth limits the speedup from more threads.
_MIN_CHUNK_BYTES = 2**23  # A smaller chunk does not justify a thread.
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, ...]  # in memory.stat. The kernel reclaims this memory before it enforces the limit.


_CGROUP_V1 = _CgroupLayout(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupLayout("memory.max", "memory.current", ("active_file", "inactive_file"))


def get_core_count() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def get_copy_thread_count() -> int:
    """Return the number of threads for memory-bound work, such as copying draws."""
    return min(get_core_count(), _MAX_COPY_THREADS)


def map_row_chunks[T](function: Callable[[slice], T], array: np.ndarray) -> list[T]:
    """Call `function` on slices that partition the first axis of `array`, in parallel if the array is large."""
    chunk_count = min(get_copy_thread_count(), len(array), array.nbytes // _MIN_CHUNK_BYTES)
    if chunk_count < 2:
        return [function(slice(None))]
    boundaries = [len(array) * index // chunk_count for index in range(chunk_count + 1)]
    with ThreadPoolExecutor(chunk_count) as pool:
        return list(pool.map(function, map(slice, boundaries[:-1], boundaries[1:], strict=True)))


def get_total_memory() -> int:
    """Return the bytes of physical memory, or the limit of the process's cgroup if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_cgroup_memory())])


def get_draw_memory_limit() -> float:
    """Return the bytes that draws may use: half of the memory that is free on the host and under any cgroup limit."""
    unused = (max(0, limit - usage) for limit, usage in _read_cgroup_memory())
    return min([psutil.virtual_memory().available, *unused]) / 2


def _read_cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield the limit and the unreclaimable usage, in bytes, of the process's cgroup and of each ancestor.

    A container may mount its own cgroup as the root, so directories that do not exist are skipped.
    """
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for directory in (_CGROUP_ROOT / controllers / x for x in (group, *group.parents)):
            try:
                limit = int((directory / layout.limit_file).read_text())
                usage = int((directory / layout.usage_file).read_text())
                statistics = dict(x.split() for x in (directory / "memory.stat").read_text().splitlines())
            except OSError, ValueError:  # The limit "max" means that there is none.
                continue
            yield limit, usage - sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)


def check_draw_memory(description: str, required_bytes: float, hint: str = "Use a smaller value of draws=") -> None:
    """Raise ModelError if `required_bytes` exceeds `get_draw_memory_limit()`.

    Args:
        description: What needs the memory. It is the subject of the error message.
        required_bytes: The memory that it needs.
        hint: The last sentence of the message, without a period.
    """
    limit_bytes = get_draw_memory_limit()
    if required_bytes > limit_bytes:
        raise ModelError(
            f"{description} would need {required_bytes / 1e9:,.1f} GB, but the limit for draws is "
            f"{limit_bytes / 1e9:,.1f} GB (half the free memory). {hint}."
        )
