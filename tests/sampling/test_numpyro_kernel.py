"""AutoGibbs inside NumPyro's MCMC."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_base import from_numpyro
from numpyro.infer import MCMC
from support import SCALAR_LOGIT_MOMENTS, Y, assert_moments

import jaxgibbs as jg
from jaxgibbs.compiler import disk_cache
from jaxgibbs.sampling.numpyro_kernel import _advance_key


def logit_model(y):
    b = numpyro.sample("b", dist.Normal(0.0, 1.0))
    numpyro.deterministic("twice", 2 * b)
    numpyro.sample("y", dist.Bernoulli(logits=b), obs=y)


def check_chain_method(method):
    mcmc = MCMC(
        jg.AutoGibbs(logit_model),
        num_warmup=50,
        num_samples=3000,
        num_chains=2,
        chain_method=method,
        progress_bar=False,
    )
    y = Y.copy()
    mcmc.run(jax.random.key(0), y)
    draws = from_numpyro(mcmc).posterior
    assert_moments(draws["b"].values, *SCALAR_LOGIT_MOMENTS)
    np.testing.assert_allclose(draws["twice"], 2 * draws["b"])
    assert abs(np.corrcoef(draws["b"])[0, 1]) < 0.1

    y[:] = 1 - y
    mcmc.run(jax.random.PRNGKey(1), y)
    assert_moments(mcmc.get_samples(group_by_chain=True)["b"], -SCALAR_LOGIT_MOMENTS[0], SCALAR_LOGIT_MOMENTS[1])


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["sequential", "vectorized"])
def test_chain_methods(method):
    check_chain_method(method)


@pytest.mark.thorough
def test_parallel_chains():
    code = (
        "import jax; from sampling.test_numpyro_kernel import check_chain_method;"
        "assert jax.device_count() == 2; check_chain_method('parallel')"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey, lambda x: jax.random.key(x, impl="rbg")])
def test_a_sweep_advances_a_key_of_any_type(make_key):
    key = make_key(0)
    second_key, first_key_data = _advance_key(key)
    _, second_key_data = _advance_key(second_key)
    assert (second_key.shape, second_key.dtype) == (key.shape, key.dtype)
    assert len({*first_key_data.tolist(), *second_key_data.tolist()}) == 4


@pytest.mark.thorough
def test_init_loads_its_programs_from_the_disk_cache(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path))
    monkeypatch.delenv(disk_cache.DISABLE_VARIABLE)
    key = jax.random.key(0)
    initial_values = []
    for _ in range(2):
        jax.clear_caches()
        compilations.clear()
        initial_values.append(jg.AutoGibbs(logit_model).init(key, 0, None, (Y,), {}).z["b"])
    assert not compilations
    assert initial_values[0] == initial_values[1]


@pytest.mark.thorough
def test_a_fallback_plan_starts_at_init_params_and_resumes():
    def weibull_model():
        numpyro.sample("s", dist.Weibull(2.0, 2.0))

    mcmc = MCMC(jg.AutoGibbs(weibull_model), num_warmup=20, num_samples=12_000, progress_bar=False)
    assert mcmc.sampler.init(jax.random.key(0), 0, {"s": np.log(3.0)}, (), {}).z["s"] == pytest.approx(3)
    mcmc.warmup(jax.random.key(0))
    mcmc.run(jax.random.key(1))
    assert_moments(mcmc.get_samples(group_by_chain=True)["s"], np.pi**0.5, (4 - np.pi) ** 0.5)


@pytest.mark.thorough
def test_as_a_block_of_numpyros_gibbs():
    def define_mixed_type_model():
        k = numpyro.sample("k", dist.Bernoulli(0.3))
        shift = numpyro.sample("shift", dist.Normal(0.0, 1.0))
        mu = numpyro.sample("mu", dist.Normal(1.0, 3**0.5))
        numpyro.sample("y", dist.Normal(mu + shift + 2 * k, 1.0), obs=4.0)

    blocks = [
        (jg.AutoGibbs(define_mixed_type_model), ["mu"]),
        (numpyro.infer.DiscreteGibbs(define_mixed_type_model), ["k"]),
        (numpyro.infer.NUTS(define_mixed_type_model), None),
    ]
    mcmc = MCMC(numpyro.infer.Gibbs(blocks), num_warmup=300, num_samples=30_000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    k_probability = 1 / (1 + 7 / 3 * np.exp(-0.8))
    mean = 1 + 0.6 * (3 - 2 * k_probability)
    variance = 1.2 + 1.2**2 * k_probability * (1 - k_probability)
    assert_moments(mcmc.get_samples(group_by_chain=True)["mu"], mean, variance**0.5)
