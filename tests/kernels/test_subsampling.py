"""The subsampled move for tall data, and the other blocks whose size changes their kernels."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import ndtr
from scipy import special, stats
from support import assert_moments, compute_grid_moments, sample_posterior

import jaxgibbs as jg
from jaxgibbs.families.logit import Logit
from jaxgibbs.families.probit import Probit
from jaxgibbs.kernels.gaussian import subsampling
from jaxgibbs.linalg import gram

ROW_COUNT = 40_000
LOG_DENSITIES = {Logit: lambda x: -mpmath.log1p(mpmath.exp(-x)), Probit: lambda x: mpmath.log(mpmath.ncdf(x))}


@pytest.mark.parametrize("family", LOG_DENSITIES)
def test_the_bound_on_the_third_derivative_holds_and_is_tight(family):
    largest = max(abs(mpmath.diff(LOG_DENSITIES[family], x, 3)) for x in np.linspace(-8, 8, 161))
    assert largest < family(np.ones(1), np.zeros(1)).bound_third_derivative()[0] < 1.01 * largest


@pytest.mark.parametrize("family", LOG_DENSITIES)
def test_remainders_are_accurate_in_float32(family):
    eta, change = (x.ravel() for x in np.meshgrid([-6.0, -1.0, 0.0, 0.5, 3.0], [-4.0, -0.4, 1e-3, 0.03, 0.7]))

    @mpmath.workdps(40)
    def compute_remainder(x, step):
        expansion = mpmath.polyval(mpmath.taylor(LOG_DENSITIES[family], x, 2), step, asc=True)
        return float(LOG_DENSITIES[family](mpmath.mpf(x) + step) - expansion)

    expected = np.array(list(map(compute_remainder, eta, change, strict=True)))
    likelihood = family(jnp.ones(len(eta)), jnp.zeros(len(eta)))
    actual = jax.jit(subsampling.compute_remainders)(likelihood, jnp.asarray(eta), jnp.asarray(change))
    assert np.all(np.abs(actual - expected) < 5e-5 * change**2)


def build_rare_event_case():
    """Return a model with 150 events, whose posterior mean is 0.04 sd from its mode, and its moments."""
    offset = np.random.default_rng(0).normal(0, 0.3, ROW_COUNT)
    y = np.arange(ROW_COUNT) < 150

    def define_model():
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("b", dist.Normal(0.0, 10.0)) + offset), obs=y)

    def compute_log_density(b):
        return stats.norm(0, 10).logpdf(b) + special.log_expit((2 * y - 1) * (b[:, None] + offset)).sum(1)

    return jg.Model(define_model), compute_grid_moments(compute_log_density, np.linspace(-6.3, -5, 80))


def test_the_move_corrects_the_laplace_approximation():
    model, moments = build_rare_event_case()
    posterior = sample_posterior(model, chains=128, draws=500)
    assert posterior.moves["b"]["subsampled"] > 0.99
    assert_moments(posterior["b"][..., None], *moments)


@pytest.mark.thorough
def test_the_posterior_is_wrong_without_the_tests_of_the_rows(monkeypatch):
    monkeypatch.setattr(subsampling, "compute_remainders", lambda likelihood, eta, change: 0 * change)
    model, moments = build_rare_event_case()
    jax.clear_caches()
    posterior = sample_posterior(model, chains=128, draws=500)
    jax.clear_caches()
    with pytest.raises(AssertionError, match="the mean is off"):
        assert_moments(posterior["b"][..., None], *moments)


@pytest.mark.thorough
@pytest.mark.parametrize(("moves", "kernel"), [("auto", "subsampled"), ("gibbs", "augmented")])
def test_a_probit_with_a_heavy_tailed_prior_and_a_mask_matches_quadrature(moves, kernel):
    rng = np.random.default_rng(1)
    x = rng.standard_t(5, ROW_COUNT)
    y = rng.normal(0.3 * x - 1) > 0
    mask = np.arange(ROW_COUNT) % 10 > 0

    def define_model():
        b = numpyro.sample("b", dist.StudentT(3.0, jnp.array([-0.97, 0.27]), 0.03))
        numpyro.sample("y", dist.Bernoulli(ndtr(b[0] + b[1] * x)).mask(mask), obs=y)

    def compute_log_density(intercept, slope):
        pairs = zip(intercept.ravel(), slope.ravel(), strict=True)
        log_likelihood = [special.log_ndtr((2 * y - 1) * (a + b * x))[mask].sum() for a, b in pairs]
        log_prior = stats.t(3, -0.97, 0.03).logpdf(intercept) + stats.t(3, 0.27, 0.03).logpdf(slope)
        return log_prior + np.reshape(log_likelihood, intercept.shape)

    posterior = sample_posterior(jg.Model(define_model), chains=16, draws=600, moves=moves)
    assert posterior.moves["b"][kernel] > 0.99
    moments = compute_grid_moments(compute_log_density, np.linspace(-1.06, -0.94, 25), np.linspace(0.25, 0.35, 25))
    assert_moments(posterior["b"], *moments)


def test_a_rare_column_prevents_subsampling():
    rng = np.random.default_rng(2)
    X = np.c_[rng.normal(size=ROW_COUNT), np.arange(ROW_COUNT) < 3]

    def define_model():
        eta = X @ numpyro.sample("b", dist.Normal(0.0, 5.0).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=np.arange(ROW_COUNT) % 7 < 3)

    assert str(jg.plan(jg.Model(define_model))).endswith("y: Polya-Gamma; alternated with a marginal move (HMC)")


@pytest.mark.thorough
@pytest.mark.parametrize(("moves", "kernel"), [("auto", "marginal"), ("gibbs", "augmented")])
def test_a_block_with_a_large_gram_matrix_augments_only_on_request(monkeypatch, moves, kernel):
    monkeypatch.setattr(gram, "_MAX_STORED_PRODUCTS", 0)
    x = np.array([0.5, -1.0, 2.0, 1.5, -0.2])
    y = np.array([1, 0, 1, 0, 1])

    def define_model():
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("b", dist.Normal(0.0, 2.0)) * x), obs=y)

    def compute_log_density(b):
        return stats.norm(0, 2).logpdf(b) + special.log_expit((2 * y - 1) * b[:, None] * x).sum(1)

    posterior = sample_posterior(jg.Model(define_model), moves=moves, draws=300)
    assert posterior.moves == {"b": {kernel: 1.0}}
    assert_moments(posterior["b"][..., None], *compute_grid_moments(compute_log_density, np.linspace(-9, 9, 400)))
