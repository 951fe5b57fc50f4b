"""A jitted function that loads its programs from the disk cache. A hit skips tracing and lowering too."""

import copyreg
import functools
import pickle
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event, Lock
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.extend.backend import register_backend_cache
from jax.stages import Compiled, Traced

from jaxgibbs.compiler import disk_cache
from jaxgibbs.compiler.fingerprints import compute_fingerprint

_MAX_PROGRAMS_IN_MEMORY = 1024  # for each function

# JAX compares this singleton by identity, but does not preserve it in a pickle. The results of a loaded program would
# then have types that differ from those of all other arrays, and could not be the carry of a loop.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))

# XLA serializes a program that came from JAX's own persistent cache without its machine code. JAX does not say which
# programs those are, so after the first of them this process stores no more.
_has_used_jax_cache = Event()


def _record_jax_event(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _has_used_jax_cache.set()


jax.monitoring.register_event_listener(_record_jax_event)


class ProgramInfo(NamedTuple):
    """What is known of a program before it is compiled or loaded."""

    output_shapes: Any  # a pytree of `jax.ShapeDtypeStruct`
    analysis: Any  # the result of the function's `analyze_trace`


class _Entry(NamedTuple):
    """The content of a file of the disk cache."""

    info: ProgramInfo
    executable: bytes
    platform: str
    device_ids: list[int]


@dataclass
class _Program:
    """The program for one signature. Its fields are filled in as they are needed."""

    key: str | None  # in the disk cache, if the program can be stored there
    entry: _Entry | None = None  # until it is loaded
    info: ProgramInfo | None = None
    compiled: Compiled | None = None
    lock: Lock = field(default_factory=Lock)


class CachedJit:
    """Behaves as `jax.jit(function)`, except that static arguments must be passed by keyword.

    Args:
        function: The function to compile. It must read no global state other than JAX's configuration.
        compiler_options: XLA's options.
        static_argnames: As for `jax.jit`.
        analyze_trace: Computes a picklable property of each program, which is cached with it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        compiler_options: Mapping[str, Any],
        static_argnames: str | tuple[str, ...] = (),
        analyze_trace: Callable[[Traced], Any] = lambda _: None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._static_names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
        self._jitted = jax.jit(function, static_argnames=static_argnames, compiler_options=dict(compiler_options))
        self._analyze_trace = analyze_trace
        self._get_program = functools.lru_cache(_MAX_PROGRAMS_IN_MEMORY)(functools.partial(_find_program, function))
        register_backend_cache(self._get_program, "jaxgibbs programs")  # for `jax.clear_caches`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dynamic_kwargs = self._select_dynamic(kwargs)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, dynamic_kwargs)))
        if is_traced or jax.config.jax_disable_jit:
            return self._jitted(*args, **kwargs)
        return self.compile(*args, **kwargs)(*args, **dynamic_kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Traced:
        return self._jitted.trace(*args, **kwargs)

    def get_info(self, *args: Any, **kwargs: Any) -> ProgramInfo:
        """Return the properties of the program for these arguments, without compiling it."""
        program = self._get_program(self._compute_signature(args, kwargs))
        if program.info is None:
            traced = self.trace(*args, **kwargs)
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)
            program.info = ProgramInfo(shapes, self._analyze_trace(traced))
        return program.info

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        """Return the program for these arguments. It takes those that are not static."""
        program = self._get_program(self._compute_signature(args, kwargs))
        with program.lock:
            if program.entry:
                with suppress(Exception):  # XLA may reject an entry, for example after an update of a GPU's driver.
                    program.compiled = _load_executable(program.entry, (args, self._select_dynamic(kwargs)))
                program.entry = None
            if program.compiled is None:
                program.compiled = self.trace(*args, **kwargs).lower().compile()
                if program.key and disk_cache.is_enabled() and not _has_used_jax_cache.is_set():
                    _store_executable(program.key, self.get_info(*args, **kwargs), program.compiled)
            return program.compiled

    def _select_dynamic(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in kwargs.items() if name not in self._static_names}

    def _compute_signature(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        leaves, treedef = jax.tree.flatten((args, self._select_dynamic(kwargs)))
        shardings = tuple(x.sharding if isinstance(x, jax.Array) and x.committed else None for x in leaves)
        static_values = tuple(kwargs.get(name) for name in self._static_names)
        types = tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))
        return treedef, types, shardings, static_values, repr(jax.config.values)


def _find_program(function: Callable[..., Any], signature: Hashable) -> _Program:
    # The processes of one run must compile in lockstep, since XLA may communicate while it does.
    is_cacheable = disk_cache.is_enabled() and jax.process_count() == 1
    program = _Program(compute_fingerprint((function, signature)) if is_cacheable else None)
    if program.key and (content := disk_cache.read_entry(program.key)):
        program.entry = entry = pickle.loads(content)
        program.info = entry.info
    return program


def _load_executable(entry: _Entry, arguments: Any) -> Compiled:
    devices = {device.id: device for device in jax.devices(entry.platform)}
    return serialize_executable.deserialize_and_load(
        entry.executable,
        jax.tree.structure(arguments),
        jax.tree.structure(entry.info.output_shapes),
        entry.platform,
        [devices[device_id] for device_id in entry.device_ids],
    )


def _store_executable(key: str, info: ProgramInfo, compiled: Compiled) -> None:
    with suppress(Exception):  # Not every program can be serialized.
        executable: Any = compiled.runtime_executable()
        devices = executable.local_devices()
        content, _, _ = serialize_executable.serialize(compiled)
        disk_cache.write_entry(key, pickle.dumps(_Entry(info, content, devices[0].platform, [x.id for x in devices])))
