"""The plans of local scales and wide designs, and their posteriors compared with quadrature and Gaussian algebra."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import linalg, stats
from support import (
    assert_moments,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg

SHRINKAGE = "shrinkage block"
RNG = np.random.default_rng(3)
# The columns are orthogonal, so the coefficients are independent given tau.
COLUMN_NORMS = np.linspace(1.5, 4, 12)
X = np.linalg.qr(RNG.normal(size=(30, 12)))[0] * COLUMN_NORMS
Y = X @ np.r_[4, -1.5, 0.8, np.zeros(9)] + 0.7 * RNG.normal(size=30)


def sample_vector(name, distribution, size=12):
    return numpyro.sample(name, distribution.expand([size]))


def regularize_sd(sd):
    return 2 * sd / jnp.sqrt(4 + sd**2)


def sample_noncentered(tau):
    return sample_vector("z", dist.Normal()) * sample_vector("lam", dist.HalfCauchy()) * tau


PARAMETERIZATIONS = {
    "noncentered": sample_noncentered,
    "centered": lambda tau: numpyro.sample("b", dist.Normal(0, tau * sample_vector("lam", dist.HalfCauchy()))),
    "nested": lambda tau: numpyro.sample("b", dist.Normal(0, sample_vector("lam", dist.HalfCauchy(tau)))),
    "two factors": lambda tau: (
        sample_vector("z", dist.Normal())
        * tau
        * sample_vector("r", dist.HalfNormal())
        * sample_vector("v", dist.InverseGamma(0.5, 0.5)) ** 0.5
    ),
    "regularized": lambda tau: (
        regularize_sd(tau * sample_vector("lam", dist.HalfCauchy())) * sample_vector("z", dist.Normal())
    ),
}


def define_horseshoe(parameterization):
    tau = numpyro.sample("tau", dist.HalfCauchy(0.3))
    numpyro.sample("y", dist.Normal(X @ numpyro.deterministic("beta", parameterization(tau)), 0.7), obs=Y)


def compute_exact_moments(transform_sd):
    """Return the means and sds of (log tau, beta), by quadrature over log tau and each log lam."""
    log_tau = np.linspace(-7, 3, 200)
    log_lam = np.linspace(-14, 14, 500)
    prior_variance = np.asarray(transform_sd(np.exp(log_tau[:, None] + log_lam)), float)[..., None] ** 2
    estimate = Y @ X / COLUMN_NORMS**2
    noise_variance = (0.7 / COLUMN_NORMS) ** 2
    mass = stats.norm.pdf(estimate, 0, np.sqrt(prior_variance + noise_variance)) / np.cosh(log_lam)[:, None]
    signal_fraction = prior_variance / (prior_variance + noise_variance)
    weight = mass.sum(1).prod(1) / np.cosh(log_tau - np.log(0.3))
    first_moments, second_moments = (
        np.average(np.c_[log_tau**power, (mass * x).sum(1) / mass.sum(1)], axis=0, weights=weight)
        for power, x in (
            (1, signal_fraction * estimate),
            (2, (signal_fraction * estimate) ** 2 + signal_fraction * noise_variance),
        )
    )
    return first_moments, np.sqrt(second_moments - first_moments**2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("parameterization", "moves"),
    mark_slow_after(1, [*((name, "auto") for name in PARAMETERIZATIONS), ("regularized", "gibbs")]),
)
def test_horseshoe_in_each_parameterization(parameterization, moves):
    plan = jg.plan(jg.Model(define_horseshoe, PARAMETERIZATIONS[parameterization]), fallback=False)
    assert set(get_update_titles(plan).values()) == {SHRINKAGE}
    posterior = sample_posterior(plan, moves=moves, chains=32, draws=2000)
    assert ("marginal" in str(posterior)) == (moves == "auto")
    draws = np.concatenate([np.log(posterior["tau"])[..., None], posterior["beta"]], axis=-1)
    assert_moments(draws, *compute_exact_moments(regularize_sd if parameterization == "regularized" else lambda sd: sd))


@pytest.mark.slow
def test_duplicate_columns_share_a_strong_signal_in_every_chain():
    design = np.c_[X[:, 1:], X[:, 5]]

    def define_model():
        beta = numpyro.deterministic("beta", sample_noncentered(0.001))
        numpyro.sample("y", dist.Normal(design @ beta, 0.1), obs=20 * X[:, 5])

    posterior = sample_posterior(jg.Model(define_model), chains=16, draws=2000)
    assert np.all(np.abs((posterior["beta"][..., 4] > 10).mean(1) - 0.5) < 0.1)


@pytest.mark.parametrize(
    ("row_count", "column_count", "solver"), [(20, 400, "the n x n form"), (500, 1100, "conjugate gradients")]
)
@pytest.mark.slow
def test_wide_regression_with_flat_intercept_and_badly_scaled_column(row_count, column_count, solver):
    rng = np.random.default_rng(0)
    design = rng.normal(1, 1, (row_count, column_count)) * np.r_[300, np.ones(column_count - 1)]
    y = 50 + design[:, :5].sum(1) / 10 + rng.normal(size=row_count)

    def define_model():
        a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample(
            "y", dist.Normal(a + design @ sample_vector("b", dist.Normal(0.02, 0.1), column_count), 0.8), obs=y
        )

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert solver in str(plan)
    posterior = sample_posterior(plan, moves="gibbs", chains=16, draws=200)
    full_design = np.c_[np.ones(row_count), design]
    covariance = linalg.inv(full_design.T @ full_design / 0.64 + np.diag(np.r_[0, np.full(column_count, 100.0)]))
    mean = covariance @ (full_design.T @ y / 0.64 + np.r_[0, np.full(column_count, 2.0)])
    contrasts = np.r_[np.eye(column_count + 1)[:6], full_design[:3]]
    draws = np.concatenate([posterior["a"][..., None], posterior["b"]], axis=-1) @ contrasts.T
    assert_moments(draws, contrasts @ mean, np.sqrt(np.diag(contrasts @ covariance @ contrasts.T)))
    assert not posterior.failures


@pytest.mark.slow
def test_wide_design_with_a_grouping():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(40, 1030))
    group = np.arange(40) % 10
    y = rng.normal(0, 2, 10)[group] + rng.normal(size=40)

    def define_model():
        u = sample_vector("u", dist.Normal(0, numpyro.sample("s", dist.Gamma(4.0, 2.0))), 10)
        numpyro.sample("y", dist.Normal(design @ sample_vector("b", dist.Normal(0, 0.03), 1030) + u[group], 0.8), obs=y)

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert "u: 10 effects, eliminated; 1,030 columns, by the n x n form" in str(plan)
    base_covariance = 0.03**2 * design @ design.T + 0.64 * np.eye(40)
    is_same_group = group == group[:, None]
    compute_log_density = np.vectorize(
        lambda s: (
            stats.multivariate_normal.logpdf(y, cov=base_covariance + s**2 * is_same_group) + 3 * np.log(s) - 2 * s
        )
    )
    assert_moments(
        sample_posterior(plan, chains=16, draws=700)["s"][..., None],
        *compute_grid_moments(compute_log_density, np.linspace(0.3, 7, 200)),
    )


@pytest.mark.parametrize(
    "coefficients",
    [
        lambda: sample_vector("z", dist.Normal()) * sample_vector("lam", dist.HalfCauchy()).cumsum(),
        lambda: sample_vector("z", dist.Normal()) * numpyro.sample("lam", dist.Dirichlet(np.ones(12))),
        lambda: sample_vector("z", dist.Normal()) * (sample_vector("lam", dist.HalfCauchy()) * (np.arange(12) > 0)),
    ],
)
def test_dependent_or_zero_local_scales_get_no_shrinkage_block(coefficients):
    plan = jg.plan(jg.Model(lambda: numpyro.sample("y", dist.Normal(X @ coefficients(), 0.7), obs=Y)))
    assert set(get_update_titles(plan).values()) == {"joint block"} and "conjugate, given lam" in str(plan)
