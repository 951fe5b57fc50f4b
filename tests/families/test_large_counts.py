"""Log-densities and posteriors in float32 where counts or concentrations are large."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import assert_moments, build_scalar_model, compute_grid_moments, sample_posterior

import jaxgibbs as jg
from jaxgibbs import families
from jaxgibbs.graph.program import build_program

N = 10**7
PROBABILITIES = np.array([0.2, 0.3, 0.5])
CLASS_COUNTS = np.array([2_001_000, 2_998_000, 5_001_000])
# By name: the distribution given a site b near 1, the value, and the reference log-density.
CASES = {
    "Poisson": (lambda b: dist.Poisson(N * b), N + 3000, lambda y, b: stats.poisson.logpmf(y, N * b)),
    "Poisson at 0": (
        lambda b: dist.Poisson(b * np.array([3, N])),
        [0, N],
        lambda y, b: stats.poisson.logpmf(y, [3 * b, N * b]),
    ),
    "BinomialProbs": (lambda b: dist.Binomial(N, b / 4), 2_501_000, lambda y, b: stats.binom.logpmf(y, N, b / 4)),
    "probabilities of 0 and 1": (
        lambda b: dist.Binomial(N, jnp.array([0 * b, b / 4, 1 + 0 * b])),
        [0, 2_501_000, N],
        lambda y, b: stats.binom.logpmf(y, N, [0, b / 4, 1]),
    ),
    "few failures": (
        lambda b: dist.Binomial(100 * N, logits=20 * b),
        100 * N - 3,
        lambda y, b: stats.binom.logpmf(100 * N - y, 100 * N, special.expit(-20 * b)),
    ),
    "BinomialLogits": (
        lambda b: dist.Binomial(N, logits=b),
        7_311_000,
        lambda y, b: stats.binom.logpmf(y, N, special.expit(b)),
    ),
    "Probit": (lambda b: jg.Probit(b, N), 8_414_000, lambda y, b: stats.binom.logpmf(y, N, special.ndtr(b))),
    "MultinomialProbs": (
        lambda b: dist.Multinomial(N, jnp.array([b / 5, 0.5 - b / 5, 0.5])),
        CLASS_COUNTS,
        lambda y, b: stats.multinomial.logpmf(y, N, [b / 5, 0.5 - b / 5, 0.5]),
    ),
    "MultinomialLogits": (
        lambda b: dist.Multinomial(N, logits=b * np.log(PROBABILITIES)),
        CLASS_COUNTS,
        lambda y, b: stats.multinomial.logpmf(y, N, special.softmax(b * np.log(PROBABILITIES))),
    ),
    "NegativeBinomial2": (
        lambda b: dist.NegativeBinomial2(N * b, 1e6),
        N + 9000,
        lambda y, b: stats.nbinom.logpmf(y, 1e6, 1 / (1 + 10 * b)),
    ),
    "log link": (
        lambda b: dist.NegativeBinomial2(N * jnp.exp(b - 1), 1e6),
        N + 9000,
        lambda y, b: stats.nbinom.logpmf(y, 1e6, 1 / (1 + 10 * np.exp(b - 1))),
    ),
    "log link at several counts": (
        lambda b: dist.NegativeBinomial2(np.array([2, 3, 900, N, 1e-30]) * jnp.exp(b - 1), 7.5),
        [0, 1, 2000, N // 3, 0],
        lambda y, b: stats.nbinom.logpmf(y, 7.5, 1 / (1 + np.array([2, 3, 900, N, 1e-30]) * np.exp(b - 1) / 7.5)),
    ),
    "Poisson limit": (lambda b: dist.NegativeBinomial2(3 * b, 1e30), 4, lambda y, b: stats.poisson.logpmf(y, 3 * b)),
    "NegativeBinomialProbs": (
        lambda b: dist.NegativeBinomialProbs(1e6, b / 2),
        1_001_000,
        lambda y, b: stats.nbinom.logpmf(y, 1e6, 1 - b / 2),
    ),
    "ZeroInflatedPoisson": (
        lambda b: dist.ZeroInflatedPoisson(0.25, N * b),
        N + 3000,
        lambda y, b: np.log(0.75) + stats.poisson.logpmf(y, N * b),
    ),
    "BetaBinomial": (
        lambda b: dist.BetaBinomial(3 * b, 7.0, N),
        2_501_000,
        lambda y, b: stats.betabinom.logpmf(y, N, 3 * b, 7),
    ),
    "concentrated BetaBinomial": (
        lambda b: dist.BetaBinomial(1e6 * b, 3e6, 20),
        [0, 4, 20],
        lambda y, b: stats.betabinom.logpmf(y, 20, 1e6 * b, 3e6),
    ),
    "DirichletMultinomial": (
        lambda b: dist.DirichletMultinomial(40 * b * PROBABILITIES, N),
        CLASS_COUNTS,
        lambda y, b: stats.dirichlet_multinomial.logpmf(y, 40 * b * PROBABILITIES, N),
    ),
    "Gamma": (lambda b: dist.Gamma(N * b, N), 1 + 2**-12, lambda y, b: stats.gamma.logpdf(y, N * b, scale=1 / N)),
    "small Gamma": (
        lambda b: dist.Gamma(b / 64, 1e-9),
        2.0**-120,
        lambda y, b: stats.gamma.logpdf(y, b / 64, scale=1e9),
    ),
    "Chi2": (lambda b: dist.Chi2(N * b), N + 4096.0, lambda y, b: stats.chi2.logpdf(y, N * b)),
    "InverseGamma": (
        lambda b: dist.InverseGamma(N * b, N),
        1 + 2**-12,
        lambda y, b: stats.invgamma.logpdf(y, N * b, scale=N),
    ),
    "Beta": (lambda b: dist.Beta(N * b, 3 * N), 0.25, lambda y, b: stats.beta.logpdf(y, N * b, 3 * N)),
    "BetaProportion": (
        lambda b: dist.BetaProportion(0.25, N * b),
        0.25,
        lambda y, b: stats.beta.logpdf(y, N * b / 4, 0.75 * N * b),
    ),
    "Dirichlet": (
        lambda b: dist.Dirichlet(N * b * PROBABILITIES),
        PROBABILITIES,
        lambda y, b: stats.dirichlet.logpdf(y, N * b * PROBABILITIES),
    ),
    "StudentT": (
        lambda b: dist.StudentT(b * np.array([1, 5, N]), 1, 2),
        [3.0] * 3,
        lambda y, b: stats.t.logpdf(y, b * np.array([1, 5, N]), 1, 2),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_log_density_and_gradient_match_float64(name):
    build_distribution, value, reference = CASES[name]
    value = np.asarray(value)
    factor = build_scalar_model(build_distribution, y=value).read_structure().factors["y"]
    log_density = build_program(families.analyze_factor(factor).log_density)
    evaluate = jax.jit(jax.value_and_grad(lambda b: log_density({"b": b}).sum()))
    for b in 1.0, 1 + 2**-12:
        actual, derivative = evaluate(b)
        assert actual == pytest.approx(np.sum(reference(value, b)), abs=3e-3)
        expected_derivative = np.sum(reference(value, b + 1e-4) - reference(value, b - 1e-4)) / 2e-4
        assert derivative == pytest.approx(expected_derivative, rel=0.01, abs=5)


def test_masked_rows_with_nan_do_not_reach_the_gradient():
    model = build_scalar_model(lambda b: dist.Gamma(b, 2.0).mask(np.array([True, False])), y=np.array([0.5, np.nan]))
    log_density = build_program(families.analyze_factor(model.read_structure().factors["y"]).log_density)
    value, derivative = jax.value_and_grad(lambda b: log_density({"b": b}).sum())(3.0)
    assert value == pytest.approx(stats.gamma.logpdf(0.5, 3, scale=0.5), abs=1e-5)
    assert derivative == pytest.approx(-special.digamma(3), abs=1e-4)


def test_slice_update_of_a_poisson_rate_near_a_million():
    counts = np.random.default_rng(0).poisson(1e6, 50)
    posterior = sample_posterior(build_scalar_model(dist.Poisson, dist.LogNormal(13.0, 3.0), counts), draws=400)
    assert_moments(posterior["b"], counts.mean(), counts.sum() ** 0.5 / 50)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_hierarchy_with_a_hundred_million_trials_per_row(link):
    trials = 10 * N
    inverse_link = special.expit if link == "logit" else special.ndtr
    rng = np.random.default_rng(0)
    successes = rng.binomial(trials, inverse_link(rng.normal(0, 0.5, 12)))

    def define_model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("sd", dist.HalfNormal(1))).expand([12]))
        outcome = dist.Binomial(trials, logits=u) if link == "logit" else jg.Probit(u, trials)
        numpyro.sample("y", outcome, obs=successes)

    draws = sample_posterior(jg.Model(define_model), draws=1000)["u"][..., 0]
    grid = np.median(draws) + np.linspace(-2e-3, 2e-3, 2001)
    (mean,), (sd,) = compute_grid_moments(lambda u: stats.binom.logpmf(successes[0], trials, inverse_link(u)), grid)
    assert_moments(draws, mean, sd)
