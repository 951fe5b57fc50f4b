"""Concurrent use of the library, and of NumPyro beside it."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from support import fit_regression, get_update_titles, make_survey, sample_posterior

import jaxgibbs as jg
from jaxgibbs.model.tracing_lock import lock_numpyro_state

TIMEOUT_SECONDS = 120


def is_validation_enabled():
    return dist.Normal(0.0, 1.0)._validate_args


def define_logit(site, X, y):
    coefficients = numpyro.sample(site, dist.Normal(0, 2.5).expand([3]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ coefficients), obs=y)


def build_logit_model(seed):
    rng = np.random.default_rng(seed)
    return jg.Model(define_logit, f"b{seed}", rng.normal(size=(50, 3)), rng.random(50) < 0.5)


@pytest.mark.thorough
def test_concurrent_plans_do_not_share_sites():
    was_enabled = is_validation_enabled()
    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(lambda seed: jg.plan(build_logit_model(seed)), range(12)))
    assert [get_update_titles(plan) for plan in plans] == [{f"b{seed}": "Gaussian block"} for seed in range(12)]
    assert is_validation_enabled() is was_enabled


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
def test_concurrent_fits_equal_sequential_fits():
    options = {"chains": 4, "warmup": 20, "draws": 20}
    shared_plan = jg.plan(build_logit_model(0))
    tasks = [
        lambda: sample_posterior(shared_plan, **options)["b0"],
        lambda: sample_posterior(shared_plan, seed=1, **options)["b0"],
        lambda: sample_posterior(build_logit_model(1), **options)["b1"],
        lambda: fit_regression("y ~ x + kind", make_survey(), **options).posterior["coefficients"],
        lambda: fit_regression("y ~ age + kind", make_survey(), **options).posterior["coefficients"],
    ]
    with ThreadPoolExecutor(len(tasks)) as pool:
        results = list(pool.map(lambda task: task(), tasks))
    for task, result in zip(tasks, results, strict=True):
        np.testing.assert_array_equal(result, task())


@pytest.mark.parametrize("default", [False, True])
def test_the_lock_is_reentrant_and_restores_validation(default):
    with numpyro.validation_enabled(default), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), lock_numpyro_state():
            with lock_numpyro_state(validate=True):
                assert is_validation_enabled() is True
                assert pool.submit(is_validation_enabled).result() is default
            assert is_validation_enabled() is False
            raise KeyError
        assert is_validation_enabled() is default


@pytest.mark.parametrize("is_reader_main_thread", [False, True])
def test_handlers_and_warnings_of_another_thread_are_independent_of_a_trace(is_reader_main_thread):
    """The user's thread runs inside its own handlers during every trace of the model."""
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def define_model():
        mu = numpyro.sample("mu", dist.Normal())
        barrier.wait()
        barrier.wait()
        scan(lambda carry, y: (carry, numpyro.sample("y", dist.Normal(mu), obs=y)), 0.0, np.ones(3))

    def read_model():
        try:
            return jg.Model(define_model).read_structure()
        finally:
            barrier.abort()

    def run_handlers():
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            handlers.trace() as trace,
            handlers.seed(rng_seed=0),
            handlers.scale(scale=3.0),
            contextlib.suppress(threading.BrokenBarrierError),
        ):
            while True:
                barrier.wait()
                numpyro.sample(f"draw {len(trace)}", dist.Normal())
                warnings.warn("from another thread", jg.ConvergenceWarning, stacklevel=1)
                barrier.wait()
        return list(trace), sum(warning.category is jg.ConvergenceWarning for warning in caught)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_handlers if is_reader_main_thread else read_model)
        structure = read_model() if is_reader_main_thread else None
        site_names, warning_count = future.result() if is_reader_main_thread else run_handlers()
        structure = structure or future.result()
    assert list(structure.factors) == ["mu", "y"]
    assert structure.factors["y"].is_unmasked_and_unweighted
    assert site_names == [f"draw {index}" for index in range(4)]
    assert warning_count == 4


def test_a_handler_around_the_call_still_applies():
    def define_model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())))

    with handlers.condition(data={"y": 1.0}):
        assert list(jg.Model(define_model).latent_shapes) == ["mu"]
