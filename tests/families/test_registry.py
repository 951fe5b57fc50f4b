"""A new family is one file in jaxgibbs/families/, with no edit anywhere else."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import assert_moments, build_scalar_model, compute_grid_moments, get_update_titles, sample_posterior

import jaxgibbs as jg
from jaxgibbs import families
from jaxgibbs.families import registry

Y = np.array([1, 1, 0, 1, 0])


@pytest.fixture
def example_family(monkeypatch):
    """Add the directory example/ to the package for one test, and repeat the discovery of modules."""
    monkeypatch.setattr(registry, "BUILT_IN_ANALYZERS", dict(registry.BUILT_IN_ANALYZERS))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(Path(__file__).with_name("example"))])
    families._import_family_modules()
    yield
    del sys.modules["jaxgibbs.families.cloglog"], families.cloglog


def build_cloglog(eta):
    return dist.Bernoulli(-jnp.expm1(-jnp.exp(eta)))


def test_the_example_link_is_unsupported_without_its_file():
    assert get_update_titles(jg.plan(build_scalar_model(build_cloglog, y=Y))) == {"b": "slice"}


@pytest.mark.thorough
def test_a_new_family_gets_a_gaussian_block_and_matches_quadrature(example_family):
    plan = jg.plan(build_scalar_model(build_cloglog, y=Y))
    assert get_update_titles(plan) == {"b": "Gaussian block"}
    (mean,), (sd,) = compute_grid_moments(
        lambda b: 3 * np.log(-np.expm1(-np.exp(b))) - 2 * np.exp(b) - b**2 / 2, np.linspace(-6, 6, 1201)
    )
    assert_moments(sample_posterior(plan, draws=500)["b"], mean, sd)


def test_a_new_family_gets_a_multilevel_block(example_family):
    def define_model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("sd", dist.HalfNormal())).expand([12]))
        numpyro.sample("y", build_cloglog(numpyro.sample("b", dist.Normal()) + u[np.array([0, 3, 3, 7, 9])]), obs=Y)

    assert "multilevel block" in str(jg.plan(jg.Model(define_model), fallback=False))


def test_a_new_family_does_not_replace_another_link_of_its_class(example_family):
    assert "Polya-Gamma" in str(jg.plan(build_scalar_model(lambda b: dist.Bernoulli(jax.nn.sigmoid(b)), y=Y)))


def test_register_rejects_a_class_with_a_built_in_family():
    with pytest.raises(jg.ModelError, match="Poisson has a built-in family"):
        jg.families.register(dist.Poisson, predictor="rate", augment=lambda key, eta, value: (eta, eta), name="counts")
