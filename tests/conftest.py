import os
from pathlib import Path

import jax
import pytest

from jaxgibbs.compiler import disk_cache

pytest.register_assert_rewrite("support")
os.environ.setdefault(disk_cache.DIRECTORY_VARIABLE, str(Path(__file__).parents[1] / "build" / "test-cache"))


@pytest.fixture(autouse=True)
def isolate_from_disk_cache(request):
    """A test that patches the library or counts compilations must neither read nor write shared programs."""
    with pytest.MonkeyPatch.context() as patch:
        if {"monkeypatch", "compilations"} & set(request.fixturenames):
            patch.setenv(disk_cache.DISABLE_VARIABLE, "1")
        yield


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """A process can map only so many compiled programs."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """The names of the functions that XLA compiles during a test."""
    names = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            names.append(metadata.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    jax.jit(lambda x: x + 1)(0.0)
    assert names, "JAX did not report the compilation of a new function"
    names.clear()
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)
