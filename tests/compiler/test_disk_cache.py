"""The disk cache: a later process compiles nothing, and no state of the directory changes a result."""

import json
import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import build_scalar_model, sample_posterior

import jaxgibbs as jg
from jaxgibbs.compiler import disk_cache, fingerprints, jit_low_optimization
from jaxgibbs.families.logit import Logit
from jaxgibbs.families.probit import Probit
from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.program import build_program, run_program
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives

ETA = np.array([-1.0, 0.5])
LOGIT = Logit(np.ones(2), np.zeros(2))
LOGIT_LOG_DENSITIES = -np.log1p(np.exp(-ETA))

FIT_SCRIPT = """
import hashlib, json, sys
import jax, numpy as np, numpyro, numpyro.distributions as dist
import jaxgibbs as jg

def define_model(X, y):
    numpyro.sample("y", dist.Bernoulli(logits=X @ numpyro.sample("beta", dist.Normal().expand([3]))), obs=y)

names = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **metadata: event.endswith("backend_compile_duration") and names.append(metadata["fun_name"])
)
rng = np.random.default_rng(0)
X = rng.normal(size=(int(sys.argv[1]), 3))
posterior = jg.sample(jg.Model(define_model, X, rng.logistic(X[:, 0]) > 0), seed=0, progress=False)
print(json.dumps([names, hashlib.sha256(posterior["beta"].tobytes()).hexdigest()]))
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch, compilations):
    directory = tmp_path / "cache"
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(directory))
    monkeypatch.delenv(disk_cache.DISABLE_VARIABLE)
    jax.clear_caches()
    return directory


def list_entries(directory):
    return sorted(directory.glob("*/*"))


def evaluate_after_restart(likelihood=LOGIT):
    jax.clear_caches()
    return compute_derivatives(likelihood, ETA)[0]


def start_fit(row_count, **environment):
    command = [sys.executable, "-c", FIT_SCRIPT, str(row_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


def wait_for_fit(process):
    """Return the names of the programs that the process compiled, and the hash of its draws."""
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.thorough
@pytest.mark.parametrize("flags", ["", "--xla_force_host_platform_device_count=2"])
def test_a_later_process_compiles_nothing_and_makes_the_same_draws(cache_directory, flags):
    concurrent_processes = [start_fit(500, XLA_FLAGS=flags) for _ in range(2)]
    (first_names, first_hash), (_, second_hash) = map(wait_for_fit, concurrent_processes)
    assert first_names and first_hash == second_hash
    assert wait_for_fit(start_fit(500, XLA_FLAGS=flags)) == [[], first_hash]
    assert "jit(run_chunk)" not in wait_for_fit(start_fit(507, XLA_FLAGS=flags))[0]


@pytest.mark.thorough
def test_the_persistent_cache_of_jax_does_not_corrupt_an_entry(cache_directory, tmp_path):
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    _, expected_hash = wait_for_fit(start_fit(500, JAXGIBBS_DISABLE_CACHE="1", **environment))
    assert [wait_for_fit(start_fit(500, **environment))[1] for _ in range(2)] == [expected_hash] * 2


def test_a_hit_compiles_nothing(cache_directory, compilations):
    evaluate_after_restart()
    np.testing.assert_allclose(evaluate_after_restart(), LOGIT_LOG_DENSITIES, rtol=1e-6)
    assert len(compilations) == len(list_entries(cache_directory)) == 1
    assert cache_directory.stat().st_mode & 0o777 == 0o700


def test_the_results_of_a_loaded_program_have_ordinary_types(cache_directory, compilations):
    program = build_program(make_input("x", (3,), np.dtype(np.float32)))
    for _ in range(2):
        jax.clear_caches()
        result = run_program(program, {"x": np.ones(3, np.float32)})
    assert len(compilations) == 1
    assert jax.typeof(result) == jax.typeof(np.ones(3, np.float32))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
        lambda content: b"not an entry",
    ],
)
def test_a_damaged_entry_is_replaced(cache_directory, compilations, damage):
    evaluate_after_restart()
    (entry,) = list_entries(cache_directory)
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_allclose(evaluate_after_restart(), LOGIT_LOG_DENSITIES, rtol=1e-6)
    assert len(compilations) == 2


def test_an_entry_under_the_name_of_another_is_ignored(cache_directory):
    evaluate_after_restart()
    (logit_entry,) = list_entries(cache_directory)
    evaluate_after_restart(Probit(np.ones(2), np.zeros(2)))
    (probit_entry,) = set(list_entries(cache_directory)) - {logit_entry}
    probit_entry.replace(logit_entry)
    np.testing.assert_allclose(evaluate_after_restart(), LOGIT_LOG_DENSITIES, rtol=1e-6)


@pytest.mark.parametrize("cause", ["disabled", "writable by others", "not a directory"])
def test_an_unusable_cache_costs_only_a_compilation(cache_directory, compilations, monkeypatch, cause):
    if cause == "not a directory":
        cache_directory.write_text("")
    else:
        evaluate_after_restart()
        compilations.clear()
        monkeypatch.setenv(disk_cache.DISABLE_VARIABLE, str(int(cause == "disabled")))
        cache_directory.chmod(0o700 if cause == "disabled" else 0o777)
    np.testing.assert_allclose(evaluate_after_restart(), LOGIT_LOG_DENSITIES, rtol=1e-6)
    assert len(compilations) == 1


def test_the_default_directory_follows_xdg_cache_home(cache_directory, monkeypatch, tmp_path):
    monkeypatch.delenv(disk_cache.DIRECTORY_VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk_cache.write_entry("ab", b"content")
    assert disk_cache.read_entry("ab") == b"content"
    assert len(list_entries(tmp_path / "jaxgibbs")) == 1


def test_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 16 * 2500)
    content = np.random.default_rng(0).bytes(1000)
    for age, key in enumerate(["a1", "a2"]):
        disk_cache.write_entry(key, content)
        os.utime(list_entries(cache_directory)[-1], (age, age))
    disk_cache.read_entry("a1")
    disk_cache.write_entry("a3", content)
    assert [disk_cache.read_entry(key) for key in ("a1", "a2", "a3")] == [content, None, content]


def test_the_key_depends_on_the_code_and_the_configuration(cache_directory, compilations, monkeypatch):
    evaluate_after_restart()
    with jax.enable_x64():
        np.testing.assert_allclose(evaluate_after_restart(), LOGIT_LOG_DENSITIES, rtol=1e-12)
    monkeypatch.setattr(fingerprints, "_describe_environment", lambda: "another release")
    evaluate_after_restart()
    assert len(compilations) == 3


def test_code_from_outside_the_libraries_is_not_stored(cache_directory):
    def apply_function(x, *, function):
        return function(x)

    assert fingerprints.compute_fingerprint((compute_derivatives, Logit, 1.0))
    for value in apply_function, list_entries, partial(jnp.add, 1), np.ones(3), jax.extend.core.Primitive("custom"):
        assert fingerprints.compute_fingerprint((compute_derivatives, value)) is None
    assert jit_low_optimization(apply_function, static_argnames="function")(2.0, function=jnp.square) == 4
    assert not list_entries(cache_directory)


@pytest.mark.thorough
def test_an_edited_model_or_conditional_never_loads_a_stale_program(cache_directory):
    def sample_after_restart(target):
        jax.clear_caches()
        return sample_posterior(target, chains=8, draws=300)["b"].mean()

    for mean in 1.0, 5.0:  # Round numbers are compiled into the program.

        def define_model(mean=mean):
            numpyro.factor("f", -((numpyro.sample("b", dist.Normal(0.0, 100.0)) - mean) ** 4))

        assert sample_after_restart(jg.Model(define_model)) == pytest.approx(mean, abs=0.1)
        model = build_scalar_model()
        update = jg.updates.conditional(model, "b", lambda key, _, mean=mean: mean + jax.random.normal(key))
        assert sample_after_restart(jg.plan(model, use=[update])) == pytest.approx(mean, abs=0.1)


@pytest.mark.thorough
def test_entries_hold_none_of_the_data(cache_directory):
    x = np.float32([0.123456, 7.654321, -3.141592, 2.718281])
    sample_posterior(build_scalar_model(lambda b: dist.Bernoulli(logits=b * x), dist.Normal(0.0, x[1])))
    contents = [disk_cache.read_entry(entry.stem) for entry in list_entries(cache_directory)]
    assert contents and not any(value.tobytes() in content for value in x for content in contents)


def test_a_program_with_a_high_level_jax_primitive_has_a_key():
    """The correlation matrices of NumPyro call `jnp.nonzero`, which JAX traces to one such primitive."""

    def compute_key(size):
        node, _ = trace_function(lambda x: jnp.nonzero(x, size=size), make_input("x", (3, 3), np.dtype(np.float32)))
        return fingerprints.compute_fingerprint(jax.tree.structure(build_program(node)))

    assert compute_key(2) == compute_key(2) is not None
    assert compute_key(2) != compute_key(3)
