"""Missing data and sites that multiply each other, compared with quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import SCALAR_LOGIT_MOMENTS, assert_moments, compute_grid_moments, get_update_titles, sample_posterior

import jaxgibbs as jg
from jaxgibbs.kernels.joint import roots

GRID = np.linspace(-5, 5, 120)


@pytest.mark.thorough
def test_missing_outcomes_are_predicted_without_changing_the_posterior():
    def define_model(y):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Bernoulli(logits=b), obs=y, obs_mask=~np.isnan(y))

    plan = jg.plan(jg.Model(define_model, np.array([1, np.nan, 1, 1, 0])), fallback=False)
    assert get_update_titles(plan) == {"b": "Gaussian block", "y_unobserved": "predictive"}
    posterior = sample_posterior(plan, draws=500)
    assert_moments(posterior["b"], *SCALAR_LOGIT_MOMENTS)
    probability = np.average(
        special.expit(GRID), weights=np.exp(-(GRID**2) / 2) * special.expit(GRID) ** 3 * special.expit(-GRID)
    )
    np.testing.assert_allclose(posterior["y"].mean((0, 1)), [1, probability, 1, 1, 0], atol=0.01)


@pytest.mark.slow
def test_random_scan_keeps_a_missing_outcome_in_the_model():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Bernoulli(logits=b), obs=np.array([1, 1, 1, 0]))
        numpyro.sample("next", dist.Bernoulli(logits=b))

    plan = jg.plan(jg.Model(define_model), scan="random", fallback=False)
    assert "predictive" not in str(plan)
    assert_moments(sample_posterior(plan, draws=500)["b"], *SCALAR_LOGIT_MOMENTS)


@pytest.mark.thorough
@pytest.mark.parametrize("moves", ["auto", "gibbs"])
def test_missing_covariate_matches_quadrature(moves):
    x = np.array([1.2, np.nan, -0.4, 2.0])
    y = np.array([1, 1, 0, 1])

    def define_model():
        mu = numpyro.sample("mu", dist.Normal(0.3, 1.0))
        b = numpyro.sample("b", dist.Normal(0.8, 1.2))
        with numpyro.plate("rows", 4):
            imputed = numpyro.sample("x", dist.Normal(mu, 0.9), obs=x, obs_mask=~np.isnan(x))
            numpyro.sample("y", dist.Bernoulli(logits=b * imputed - 0.5), obs=y)

    def compute_log_density(mu, b, missing):
        columns = [missing if np.isnan(value) else value for value in x]
        rows = (
            stats.norm.logpdf(c, mu, 0.9) + special.log_expit((2 * k - 1) * (b * c - 0.5))
            for c, k in zip(columns, y, strict=True)
        )
        return sum(rows) + stats.norm.logpdf(mu, 0.3) + stats.norm.logpdf(b, 0.8, 1.2)

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), moves=moves, draws=800)
    draws = np.stack([posterior["mu"], posterior["b"], posterior["x"][..., 1]], -1)
    assert_moments(draws, *compute_grid_moments(compute_log_density, GRID, GRID + 1.5, GRID + 1))


@pytest.mark.slow
def test_missing_binary_covariate_matches_quadrature():
    def define_model():
        b = numpyro.sample("b", dist.Normal(0.8, 1.2))
        x = jnp.r_[1, 0, numpyro.sample("x", dist.Bernoulli(0.3).expand([2]))]
        numpyro.sample("y", dist.Poisson(jnp.exp(b * x)), obs=np.array([3, 1, 4, 0]))

    def compute_log_density(b):
        rows = (np.log(0.3 * stats.poisson.pmf(y, np.exp(b)) + 0.7 * stats.poisson.pmf(y, 1)) for y in (4, 0))
        return sum(rows) + stats.poisson.logpmf(3, np.exp(b)) + stats.norm.logpdf(b, 0.8, 1.2)

    (mean,), (sd,) = compute_grid_moments(compute_log_density, GRID)
    assert_moments(sample_posterior(jg.plan(jg.Model(define_model), fallback=False), draws=500)["b"], mean, sd)


def define_factor_model(y, first_prior):
    loadings = jnp.r_[numpyro.sample("first", first_prior)[None], numpyro.sample("second", dist.Normal(0.0, 0.7))[None]]
    scores = numpyro.sample("scores", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Normal(scores[:, None] * loadings + 0.4, np.array([0.6, 0.9])), obs=y)


OBSERVATIONS = np.random.default_rng(0).multivariate_normal([0.4, 0.4], [[1.8, -0.9], [-0.9, 1.4]], 60)


@pytest.mark.thorough
@pytest.mark.parametrize("moves", ["auto", "gibbs"])
def test_factor_model_matches_quadrature(moves):
    def compute_log_density(a, b):
        (p, q), (_, r) = (OBSERVATIONS - 0.4).T @ (OBSERVATIONS - 0.4)
        first_variance = a**2 + 0.36
        second_variance = b**2 + 0.81
        covariance = a * b
        determinant = first_variance * second_variance - covariance**2
        quadratic = (second_variance * p - 2 * covariance * q + first_variance * r) / determinant
        return -quadratic / 2 - 30 * np.log(determinant) + stats.lognorm.logpdf(a, 0.5) + stats.norm.logpdf(b, 0, 0.7)

    plan = jg.plan(jg.Model(define_factor_model, OBSERVATIONS, dist.LogNormal(0.0, 0.5)), fallback=False)
    assert "conjugate, given first, second; 60 sets" in str(plan)
    posterior = sample_posterior(plan, moves=moves, draws=1200)
    expected = compute_grid_moments(compute_log_density, np.linspace(0.05, 3, 200), np.linspace(-3, 2, 200))
    assert_moments(np.stack([posterior["first"], posterior["second"]], -1), *expected)


@pytest.mark.slow
def test_sign_switching_is_reported():
    with pytest.warns(jg.ConvergenceWarning, match="sign switching"):
        sample_posterior(jg.Model(define_factor_model, OBSERVATIONS, dist.Normal()))


def test_multiplier_of_a_fallback_site_joins_nuts():
    def define_model():
        a = numpyro.sample("a", dist.Normal(0.5))
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(a * jnp.tanh(b)), obs=0.3)

    assert get_update_titles(jg.plan(jg.Model(define_model))) == {"a": "NUTS", "b": "NUTS"}


def test_arrowhead_factor_represents_conditionally_independent_coordinates():
    rng = np.random.default_rng(0)
    dense_indices = np.array([1, 5])
    factor = np.diag(rng.uniform(0.5, 3, 7))
    factor[:, dense_indices] = rng.normal(size=(7, 2))
    rotated = factor @ np.linalg.qr(rng.normal(size=(7, 7)))[0]
    arrowhead, inverse = roots.compose_roots(roots.make_identity(7, dense_indices), rotated, float)
    columns = roots.multiply_vectors(arrowhead, np.eye(7))
    np.testing.assert_allclose(columns.T @ columns, factor @ factor.T, atol=1e-10)
    np.testing.assert_allclose(roots.multiply_vectors(inverse, columns), np.eye(7), atol=1e-10)
