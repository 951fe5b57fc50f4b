"""Compilation options. Each applies to one jitted function, so no global JAX setting is changed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgibbs.compiler.cached_jit import CachedJit

# The newest JAX release on which the workarounds below were checked. A test fails on a newer one.
LAST_CHECKED_JAX_VERSION = (0, 12, 2)

_OPTIMIZED_OPTIONS: dict[str, int | str] = {
    # By default, XLA uses only half of the width of an AVX-512 register.
    "xla_cpu_prefer_vector_width": 512,
    # Groups of chains on host threads already use every core. If XLA also splits each kernel across threads, groups
    # that run concurrently give different draws from the same groups run sequentially.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
# XLA rejects an unknown option, and this one is experimental, so it is set only where it is known to exist.
if jax.__version_info__ <= LAST_CHECKED_JAX_VERSION:
    # In a long loop, XLA's YNNPACK kernels retain their scratch memory and are no faster than its other kernels.
    _OPTIMIZED_OPTIONS["xla_cpu_experimental_ynn_fusion_type"] = ""


def use_highest_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that it is traced with full-precision matrix products.

    NVIDIA GPUs default to TF32, and a Gibbs draw has no Metropolis test to correct the bias from its rounding.
    """

    @functools.wraps(function)
    def call_with_highest_precision(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call_with_highest_precision


@contextlib.contextmanager
def use_cpu_device() -> Iterator[None]:
    """Make the CPU the default device, unless `jax_platforms` excludes it.

    Planning and tuning process all rows at once, and an accelerator may have memory only for its shard of them.
    """
    platforms = jax.config.values["jax_platforms"]
    should_switch = jax.default_backend() != "cpu" and (not platforms or "cpu" in platforms)
    with jax.default_device(jax.local_devices(backend="cpu")[0]) if should_switch else contextlib.nullcontext():
        yield


def jit_low_optimization(function: Callable[..., Any], optimization_level: int = 1, **jit_options: Any) -> CachedJit:
    """Apply `jax.jit` with a short compilation time, for a function that is called only a few times.

    Args:
        function: The function to compile.
        optimization_level: XLA's back-end optimization level. Use 0 if the function makes no pass over the data.
        **jit_options: Keyword arguments for `CachedJit`.
    """
    compiler_options = {"xla_backend_optimization_level": optimization_level}
    return CachedJit(use_highest_precision(function), compiler_options, **jit_options)


def jit_optimized(function: Callable[..., Any], **jit_options: Any) -> CachedJit:
    """Apply `jax.jit` with the options for the sampling loop."""
    return CachedJit(use_highest_precision(function), _OPTIMIZED_OPTIONS, **jit_options)
