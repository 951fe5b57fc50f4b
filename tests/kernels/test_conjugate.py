"""Tests of conjugate updates against closed forms, and of scale mixtures against quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import Y, assert_moments, build_scalar_model, compute_grid_moments, get_update_titles, sample_posterior

import jaxgibbs as jg
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.planner.rules import conjugate, wishart

COUNTS = np.array([3, 0, 7, 2])
GROUP = np.array([0, 0, 2, 0])
EXPOSURE = np.array([0.5, 1, 2, 4])
REALS = np.array([0.3, 2.5, 1.2, 4.0])
MASK = np.array([True, True, False, True])
HALF_SUM_OF_SQUARES = np.sum((REALS - 1) ** 2) / 2

# Each case has the prior, the likelihood, the data and the expected posterior.
PAIRS = {
    "poisson": (dist.Gamma(2.0, 3.0), lambda x: dist.Poisson(EXPOSURE * x), COUNTS, dist.Gamma(14.0, 10.5)),
    "grouped and masked": (
        dist.Exponential(np.array([1.0, 2, 3])),
        lambda x: dist.Poisson(x[GROUP] * EXPOSURE).mask(MASK),
        COUNTS,
        dist.Gamma(np.array([6.0, 1, 1]), np.array([6.5, 2, 3])),
    ),
    "exponential": (dist.Gamma(2.0, 3.0), lambda x: dist.Exponential(x / 2), REALS, dist.Gamma(6.0, 7.0)),
    "gamma rate": (dist.Gamma(2.0, 3.0), lambda x: dist.Gamma(1.5, x), REALS, dist.Gamma(8.0, 11.0)),
    "precision": (
        dist.Gamma(2.0, 3.0),
        lambda x: dist.Normal(1, 1 / jnp.sqrt(x)),
        REALS,
        dist.Gamma(4.0, 3 + HALF_SUM_OF_SQUARES),
    ),
    "variance": (
        dist.InverseGamma(7.0, 3.0),
        lambda x: dist.Normal(1, 2 * x**0.5),
        REALS,
        dist.InverseGamma(9.0, 3 + HALF_SUM_OF_SQUARES / 4),
    ),
    "bernoulli": (dist.Beta(2.0, 0.5), dist.Bernoulli, Y, dist.Beta(5.0, 1.5)),
    "binomial": (
        dist.Beta(2.0, 0.5).expand([3]),
        lambda x: dist.Binomial(8, x[GROUP]),
        COUNTS,
        dist.Beta(np.array([7.0, 2, 9]), np.array([19.5, 0.5, 1.5])),
    ),
    "negative binomial": (
        dist.Beta(2.0, 0.5),
        lambda x: dist.NegativeBinomialProbs(2.5, x),
        COUNTS,
        dist.Beta(14.0, 10.5),
    ),
    "categorical": (
        dist.Dirichlet(np.array([1.0, 2, 0.5])).expand([3]),
        lambda x: dist.Categorical(x[GROUP]),
        np.array([2, 2, 0, 1]),
        dist.Dirichlet(np.array([[1, 3, 2.5], [1, 2, 0.5], [2, 2, 0.5]])),
    ),
    "multinomial": (
        dist.Dirichlet(np.full(3, 0.3)),
        lambda x: dist.Multinomial(50, x),
        np.array([0, 30, 20]),
        dist.Dirichlet(np.array([0.3, 30.3, 20.3])),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", PAIRS)
def test_conjugate_pair_matches_closed_form(case):
    prior, likelihood, y, expected = PAIRS[case]
    plan = jg.plan(build_scalar_model(likelihood, prior, y), fallback=False)
    conditional = plan.conditional("b", {})
    assert get_update_titles(plan) == {"b": "conjugate"} and type(conditional) is type(expected)
    np.testing.assert_allclose([conditional.mean, conditional.variance], [expected.mean, expected.variance], rtol=1e-5)
    assert_moments(sample_posterior(plan, draws=300)["b"], np.asarray(expected.mean), np.sqrt(expected.variance))


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (dist.Gamma(2.0, 3.0), lambda x: dist.Poisson(x + 1)),
        (dist.Gamma(2.0, 3.0), lambda x: dist.Poisson(x**2)),
        (dist.Gamma(2.0, 3.0), lambda x: dist.Normal(0, x)),
        (dist.Gamma(2.0, 3.0), lambda x: dist.Normal(x, x**-0.5)),
        (dist.Gamma(2.0, 3.0), lambda x: dist.Poisson(jnp.where(MASK, x, x**2))),
        (dist.Gamma(2.0, 3.0).expand([2]), lambda x: dist.Poisson(jnp.sqrt(x[0] * x[1]))),
        (dist.Beta(2.0, 3.0), lambda x: dist.Bernoulli(x / 2)),
        (dist.Beta(2.0, 3.0), dist.Poisson),
        (dist.Dirichlet(np.ones(3)), lambda x: dist.Bernoulli(x[0])),
    ],
)
def test_almost_conjugate_pair_is_rejected(prior, likelihood):
    assert get_update_titles(jg.plan(build_scalar_model(likelihood, prior)))["b"] != "conjugate"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prior", "likelihood", "module", "name"),
    [
        (dist.Gamma(2.0, 3.0), dist.Poisson, conjugate, "_trace_statistics"),
        (dist.Beta(2.0, 3.0), lambda x: dist.Binomial(5, x), conjugate, "_trace_statistics"),
        (
            dist.Wishart(4.0, np.eye(2)),
            lambda x: dist.MultivariateNormal(precision_matrix=x),
            wishart,
            "_trace_statistics",
        ),
    ],
)
def test_a_conditional_that_contradicts_the_density_is_not_used(monkeypatch, prior, likelihood, module, name):
    define_model = build_scalar_model(likelihood, prior, np.array([[1, 3], [2, 0]]))
    assert get_update_titles(jg.plan(define_model)) == {"b": "conjugate"}
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: trace_function(inflate_statistics, original(*arguments)))
    assert get_update_titles(jg.plan(define_model)) != {"b": "conjugate"}


def inflate_statistics(statistics):
    return [1.05 * x for x in statistics]


def test_a_sparse_dirichlet_without_data():
    draws = sample_posterior(jg.Model(lambda: numpyro.sample("p", dist.Dirichlet(np.full(3, 0.01)))), draws=300)["p"]
    np.testing.assert_allclose(draws.sum(-1), 1, rtol=1e-5)
    assert_moments(draws, np.full(3, 1 / 3), np.full(3, (2 / 9 / 1.03) ** 0.5))


@pytest.mark.thorough
def test_a_normal_with_a_conjugate_mean_and_precision():
    def define_model():
        precision = numpyro.sample("precision", dist.Gamma(4.0, 3.0))
        mean = numpyro.sample("mean", dist.Normal(1.0, (2 * precision) ** -0.5))
        numpyro.sample("y", dist.Normal(mean, precision**-0.5), obs=REALS)

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), draws=300)
    rate = 3 + 2 * REALS.var() + 2 / 3
    assert_moments(posterior["precision"], 6 / rate, 6**0.5 / rate)
    assert_moments(posterior["mean"], 10 / 6, (rate / 5 / 6) ** 0.5)


MIXTURES = {
    "student": (lambda loc, scale: dist.StudentT(4.0, loc, scale), lambda loc, scale: stats.t(4, loc, scale)),
    "cauchy": (dist.Cauchy, stats.cauchy),
    "laplace": (dist.Laplace, stats.laplace),
}


@pytest.mark.parametrize("moves", ["auto", "gibbs"])
@pytest.mark.parametrize("case", MIXTURES)
@pytest.mark.slow
def test_a_scale_mixture_as_prior_and_as_likelihood_with_unknown_scale(case, moves):
    build_distribution, build_reference = MIXTURES[case]

    def define_model():
        b = numpyro.sample("b", build_distribution(-0.5, 0.7))
        s = numpyro.sample("s", dist.Weibull(1.5, 3.0))
        numpyro.sample("y", dist.Bernoulli(logits=b), obs=Y)
        numpyro.sample("w", build_distribution(b * EXPOSURE, s).mask(MASK), obs=REALS)

    def compute_log_density(b, s):
        log_joint = build_reference(-0.5, 0.7).logpdf(b) + stats.weibull_min(3, scale=1.5).logpdf(s)
        log_joint += build_reference(b[..., None] * EXPOSURE, s[..., None]).logpdf(REALS)[..., MASK].sum(-1)
        return log_joint + 3 * special.log_expit(b) + special.log_expit(-b)

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert get_update_titles(plan) == {"b": "Gaussian block", "s": "scale"} and "scale mixture" in str(plan)
    posterior = sample_posterior(plan, moves=moves, draws=500)
    moments = compute_grid_moments(compute_log_density, np.linspace(-12, 12, 2400), np.linspace(0.01, 4.5, 300))
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *moments)
