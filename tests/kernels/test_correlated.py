"""Correlated effects and Wishart matrices, compared with quadrature of the exact marginal and with closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import (
    assert_moments,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg

RNG = np.random.default_rng(2)
GROUP_COUNT = 14
# Two groups are empty, and three do not identify a slope.
GROUP_IDS = np.r_[np.repeat(np.arange(9), 5), 9, 10, 11, 11]
V = np.c_[np.ones(len(GROUP_IDS)), np.r_[RNG.normal(3, 1, len(GROUP_IDS) - 2), 2, 2]]
EFFECTS = RNG.multivariate_normal([1, 0.5], [[2, -0.8], [-0.8, 0.6]], GROUP_COUNT)
Y = (V * EFFECTS[GROUP_IDS]).sum(1) + RNG.normal(0, 0.5, len(GROUP_IDS))


def sample_standard(*shape):
    return numpyro.sample("z", dist.Normal().expand(shape))


def sample_centered(mu, **covariance):
    return numpyro.sample("u", dist.MultivariateNormal(mu, **covariance).expand([GROUP_COUNT]))


PARAMETERIZATIONS = {
    "scale_tril": lambda mu, sd, L: sample_centered(mu, scale_tril=sd[:, None] * L),
    "covariance": lambda mu, sd, L: sample_centered(mu, covariance_matrix=jnp.outer(sd, sd) * (L @ L.T)),
    "z @ L.T * sd": lambda mu, sd, L: mu + sample_standard(GROUP_COUNT, 2) @ L.T * sd,
    "diag(sd) @ L @ z": lambda mu, sd, L: (jnp.diag(sd) @ L @ sample_standard(2, GROUP_COUNT)).T + mu,
    "einsum": lambda mu, sd, L: mu + jnp.einsum("i,ij,gj->gi", sd, L, sample_standard(GROUP_COUNT, 2)),
}


def define_slopes(parameterization):
    mu = numpyro.sample("mu", dist.Normal(0.5, 2).expand([2]))
    sd = numpyro.sample("sd", dist.Gamma(3.0, 3.0).expand([2]))
    u = numpyro.deterministic("effects", parameterization(mu, sd, numpyro.sample("L", dist.LKJCholesky(2, 2.0))))
    numpyro.sample("y", dist.Normal((u[GROUP_IDS] * V).sum(1), 0.5), obs=Y)


@pytest.fixture(scope="module")
def exact_moments():
    is_same_group = GROUP_IDS[:, None] == GROUP_IDS
    base_covariance = 4 * V @ V.T + 0.25 * np.eye(len(Y))

    @np.vectorize
    def compute_log_density(a, b, rho):
        lower = np.linalg.cholesky(
            base_covariance + V @ [[a * a, a * b * rho], [a * b * rho, b * b]] @ V.T * is_same_group
        )
        z = np.linalg.solve(lower, Y - V.sum(1) / 2)
        return -z @ z / 2 - np.log(np.diag(lower)).sum() + 2 * np.log(a * b) - 3 * (a + b) + np.log1p(-(rho**2))

    return compute_grid_moments(
        compute_log_density, np.arange(0.05, 4, 0.1), np.arange(0.04, 2.2, 0.08), np.arange(-0.98, 1, 0.04)
    )


@pytest.mark.thorough
@pytest.mark.parametrize("parameterization", mark_slow_after(1, PARAMETERIZATIONS))
def test_correlated_slopes_in_each_parameterization(parameterization, exact_moments):
    plan = jg.plan(jg.Model(define_slopes, PARAMETERIZATIONS[parameterization]), fallback=False)
    assert len(plan.updates) == 1 and "28 correlated effects, eliminated" in str(plan)
    if parameterization != "einsum":
        posterior = sample_posterior(plan, chains=32, draws=1000)
        assert_moments(np.concatenate([posterior["sd"], posterior["L"][..., 1, :1]], axis=-1), *exact_moments)
        residuals = (posterior["effects"][..., GROUP_IDS, :] * V).sum(-1) - Y
        assert 0.4 < residuals.std() < 0.6


def test_noncentered_site_that_is_also_used_directly_is_not_a_hierarchy():
    def reuse_standard_site(mu, sd, L):
        z = sample_standard(GROUP_COUNT, 2)
        return mu + z @ L.T * sd + z

    assert set(get_update_titles(jg.plan(jg.Model(define_slopes, reuse_standard_site))).values()) == {"joint block"}


PSI = np.array([[2.0, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 3]])
DATA = RNG.normal([100, -2, 0], [3, 1, 2], (12, 3))


@pytest.mark.thorough
@pytest.mark.parametrize("is_inverse", [False, True])
def test_normal_wishart_model_matches_closed_form(is_inverse):
    def define_model():
        if is_inverse:
            matrix = numpyro.sample("matrix", dist.InverseWishart(6.0, PSI))
        else:
            matrix = numpyro.sample("matrix", dist.Wishart(6.0, rate_matrix=PSI))
        name = "covariance_matrix" if is_inverse else "precision_matrix"
        mu = numpyro.sample(
            "mu", dist.MultivariateNormal(np.array([98.0, 0, 1]), **{name: matrix * (2 if is_inverse else 0.5)})
        )
        with numpyro.handlers.mask(mask=np.arange(13) < 12):
            numpyro.sample("y", dist.MultivariateNormal(mu, **{name: matrix}), obs=np.r_[DATA, np.zeros((1, 3))])

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert get_update_titles(plan) == {"matrix": "conjugate", "mu": "Gaussian block"}
    posterior = sample_posterior(plan, chains=32, draws=500)
    mean_difference = DATA.mean(0) - [98, 0, 1]
    posterior_scale = PSI + 11 * np.cov(DATA.T) + 6 / 12.5 * np.outer(mean_difference, mean_difference)
    expected = (
        stats.invwishart(18, posterior_scale) if is_inverse else stats.wishart(18, np.linalg.inv(posterior_scale))
    )
    assert_moments(posterior["matrix"], expected.mean(), np.sqrt(expected.var()))
    assert_moments(
        posterior["mu"], DATA.mean(0) - mean_difference * 0.5 / 12.5, np.sqrt(np.diag(posterior_scale) / 14 / 12.5)
    )

    conditional = plan.conditional("matrix", {"mu": DATA.mean(0)})
    assert (
        type(conditional) is (dist.InverseWishart if is_inverse else dist.Wishart) and conditional.concentration == 19
    )
    mean = plan.conditional("mu", {"matrix": PSI})
    np.testing.assert_allclose(mean.covariance_matrix, (PSI if is_inverse else np.linalg.inv(PSI)) / 12.5, atol=1e-5)


@pytest.mark.thorough
def test_each_class_has_a_conjugate_covariance():
    class_ids = np.array([0, 1, 1, 0, 1, 1, 1, 0, 1, 1, 0, 1])

    def define_model():
        matrices = numpyro.sample("matrices", dist.InverseWishart(20.0, PSI).expand([3]))
        numpyro.sample("y", dist.MultivariateNormal(DATA.mean(0), matrices[class_ids]), obs=DATA)

    draws = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), chains=32, draws=500)["matrices"]
    for k in range(3):
        residuals = (DATA - DATA.mean(0))[class_ids == k]
        expected = stats.invwishart(20 + len(residuals), PSI + residuals.T @ residuals)
        assert_moments(draws[:, :, k], expected.mean(), np.sqrt(expected.var()))


@pytest.mark.parametrize(
    "transform", [lambda S: S + np.eye(3), lambda S: S * PSI, lambda S: S[::-1, ::-1], lambda S: S @ S]
)
def test_transformed_wishart_matrix_falls_back_to_nuts(transform):
    def define_model():
        covariance = transform(numpyro.sample("S", dist.InverseWishart(6.0, PSI)))
        numpyro.sample("y", dist.MultivariateNormal(DATA.mean(0), covariance), obs=DATA)

    assert get_update_titles(jg.plan(jg.Model(define_model))) == {"S": "NUTS"}
