"""Counts, ordered, categorical, censored and quantile outcomes, against SciPy's densities and quadrature."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from support import (
    assert_moments,
    build_scalar_model,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs import families
from jaxgibbs.distributions import MultivariateProbit, OrderedProbit
from jaxgibbs.families.negative_binomial import compute_log_coefficient
from jaxgibbs.graph.program import build_program

X = np.array([-1.0, 0.3, 1.2, 2.0])
COUNTS = np.array([0, 1, 5, 0])
LEVELS = np.array([0, 2, 1, 2])
MEASUREMENTS = np.array([0.5, 0.5, 1.7, 3.1])
INTERVALS = np.array([[-np.inf, 0.5], [0.2, 0.9], [1.7, 1.7], [2.0, np.inf]])


class Family(NamedTuple):
    """A test case. Both functions take the predictor `eta` and a positive parameter `s`."""

    build_distribution: Callable
    data: np.ndarray
    compute_reference: Callable  # each row's log-density, by SciPy or a closed form


def compute_ordinal_log_density(cdf, eta, s):
    cutpoints = [-np.inf, 0.4, 0.4 + s, np.inf]
    return np.log(np.choose(LEVELS, [cdf(upper - eta) - cdf(lower - eta) for lower, upper in pairwise(cutpoints)]))


def compute_quantile_log_density(residual, s, tau):
    return np.log(tau * (1 - tau) / s) - residual * (tau - (residual < 0)) / s


def compute_inflated_log_density(gate, log_pmf):
    return np.log(gate * (COUNTS == 0) + (1 - gate) * np.exp(log_pmf))


def build_class_logits(eta):
    return jnp.stack([0 * eta, eta, 0.5 + 0 * eta], -1)


def compute_softmax_log_density(eta, s):
    return np.choose(LEVELS, [0, eta, 0.5]) - np.log(1 + np.exp(eta) + np.exp(0.5))


FAMILIES = {
    "NegativeBinomial2": Family(
        lambda eta, s: dist.NegativeBinomial2(MEASUREMENTS * jnp.exp(eta), s),
        COUNTS,
        lambda eta, s: stats.nbinom.logpmf(COUNTS, s, s / (s + MEASUREMENTS * np.exp(eta))),
    ),
    "NegativeBinomialLogits": Family(
        lambda eta, s: dist.NegativeBinomialLogits(s, eta),
        COUNTS,
        lambda eta, s: stats.nbinom.logpmf(COUNTS, s, special.expit(-eta)),
    ),
    "NegativeBinomialProbs": Family(
        lambda eta, s: dist.NegativeBinomialProbs(s * MEASUREMENTS, jax.nn.sigmoid(eta)),
        COUNTS,
        lambda eta, s: stats.nbinom.logpmf(COUNTS, s * MEASUREMENTS, special.expit(-eta)),
    ),
    "GammaPoisson": Family(
        lambda eta, s: dist.GammaPoisson(1 / s, jnp.exp(-eta) / s),
        COUNTS,
        lambda eta, s: stats.nbinom.logpmf(COUNTS, 1 / s, 1 / (1 + s * np.exp(eta))),
    ),
    "Poisson": Family(
        lambda eta, s: dist.Poisson(jnp.exp(eta) * s / MEASUREMENTS),
        COUNTS,
        lambda eta, s: stats.poisson.logpmf(COUNTS, np.exp(eta) * s / MEASUREMENTS),
    ),
    "ZeroInflatedPoisson": Family(
        lambda eta, s: dist.ZeroInflatedPoisson(jax.nn.sigmoid(s - 2), jnp.exp(eta)),
        COUNTS,
        lambda eta, s: compute_inflated_log_density(special.expit(s - 2), stats.poisson.logpmf(COUNTS, np.exp(eta))),
    ),
    "ZeroInflatedNegativeBinomial2": Family(
        lambda eta, s: dist.ZeroInflatedNegativeBinomial2(jnp.exp(eta), s, gate=0.3),
        COUNTS,
        lambda eta, s: compute_inflated_log_density(0.3, stats.nbinom.logpmf(COUNTS, s, s / (s + np.exp(eta)))),
    ),
    "OrderedLogistic": Family(
        lambda eta, s: dist.OrderedLogistic(eta, jnp.array([0.4, 0.4 + s])),
        LEVELS,
        lambda eta, s: compute_ordinal_log_density(special.expit, eta, s),
    ),
    "OrderedProbit": Family(
        lambda eta, s: OrderedProbit(eta, jnp.array([0.4, 0.4 + s])),
        LEVELS,
        lambda eta, s: compute_ordinal_log_density(special.ndtr, eta, s),
    ),
    "CategoricalLogits": Family(
        lambda eta, s: dist.Categorical(logits=build_class_logits(eta)), LEVELS, compute_softmax_log_density
    ),
    "CategoricalProbs": Family(
        lambda eta, s: dist.Categorical(jax.nn.softmax(build_class_logits(eta))), LEVELS, compute_softmax_log_density
    ),
    "MultinomialLogits": Family(
        lambda eta, s: dist.Multinomial(3, logits=build_class_logits(eta)),
        2 * np.eye(3, dtype=int)[LEVELS] + np.eye(3, dtype=int)[LEVELS[::-1]],
        lambda eta, s: (
            2 * compute_softmax_log_density(eta, s)
            + compute_softmax_log_density(eta[..., ::-1], s)[..., ::-1]
            + np.log(3)
        ),
    ),
    "LeftCensored": Family(
        lambda eta, s: dist.LeftCensoredDistribution(dist.Normal(eta, s), MEASUREMENTS < 1),
        MEASUREMENTS,
        lambda eta, s: np.where(
            MEASUREMENTS < 1, stats.norm.logcdf(MEASUREMENTS, eta, s), stats.norm.logpdf(MEASUREMENTS, eta, s)
        ),
    ),
    "RightCensored": Family(
        lambda eta, s: dist.RightCensoredDistribution(dist.Normal(eta, s), MEASUREMENTS > 1),
        MEASUREMENTS,
        lambda eta, s: np.where(
            MEASUREMENTS > 1, stats.norm.logsf(MEASUREMENTS, eta, s), stats.norm.logpdf(MEASUREMENTS, eta, s)
        ),
    ),
    "IntervalCensored": Family(
        lambda eta, s: dist.IntervalCensoredDistribution(dist.Normal(eta, s), X == -1, X == 2),
        INTERVALS,
        lambda eta, s: np.where(
            X == 1.2,
            stats.norm.logpdf(1.7, eta, s),
            np.log(stats.norm.cdf(INTERVALS[:, 1], eta, s) - stats.norm.cdf(INTERVALS[:, 0], eta, s) + 1e-300),
        ),
    ),
    "TruncatedNormal": Family(
        lambda eta, s: dist.TruncatedNormal(eta, s, low=0.2, high=4.0),
        MEASUREMENTS,
        lambda eta, s: stats.truncnorm.logpdf(MEASUREMENTS, (0.2 - eta) / s, (4 - eta) / s, eta, s),
    ),
    "AsymmetricLaplaceQuantile": Family(
        lambda eta, s: dist.AsymmetricLaplaceQuantile(eta, s, 0.8),
        MEASUREMENTS,
        lambda eta, s: compute_quantile_log_density(MEASUREMENTS - eta, s, 0.8),
    ),
    "AsymmetricLaplace": Family(
        lambda eta, s: dist.AsymmetricLaplace(eta, s, 0.6),
        MEASUREMENTS,
        lambda eta, s: stats.laplace_asymmetric.logpdf(MEASUREMENTS, 0.6, eta, s),
    ),
}


def build_regression(name, mask=True, weight=1.0):
    family = FAMILIES[name]

    def define_model():
        b = numpyro.sample("b", dist.Normal(0.4, 0.8))
        s = numpyro.sample("s", dist.Weibull(1.6, 3.0))
        with numpyro.handlers.mask(mask=mask), numpyro.handlers.scale(scale=weight):
            numpyro.sample("y", family.build_distribution(b * X + 0.3, s), obs=family.data)

    return jg.Model(define_model)


@np.errstate(all="ignore")
def compute_exact_moments(name, weights=1.0):
    def compute_log_density(b, s):
        log_prior = stats.norm.logpdf(b, 0.4, 0.8) + stats.weibull_min.logpdf(s, 3, scale=1.6)
        log_likelihoods = FAMILIES[name].compute_reference(b[..., None] * X + 0.3, s[..., None])
        return np.nan_to_num(log_prior + np.sum(log_likelihoods * weights, -1), nan=-np.inf)

    return compute_grid_moments(compute_log_density, np.linspace(-4, 5, 400), np.linspace(0.01, 5, 300))


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_the_stable_density_and_its_terms_match_scipy(name):
    factor = build_regression(name).read_structure().factors["y"]
    program = build_program((families.analyze_factor(factor).log_density, families.get_log_density_terms([factor])))
    log_density, terms = program({"b": jnp.float32(0.7), "s": jnp.float32(1.3)})
    expected = FAMILIES[name].compute_reference(0.7 * X + 0.3, 1.3)
    np.testing.assert_allclose(log_density, expected, rtol=2e-5, atol=2e-5)
    assert sum(term.sum() for term in terms) == pytest.approx(expected.sum(), rel=2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_the_posterior_matches_quadrature(name):
    posterior = sample_posterior(jg.plan(build_regression(name), fallback=False), draws=1000)
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *compute_exact_moments(name))


@pytest.mark.parametrize(
    "name", ["NegativeBinomial2", "OrderedLogistic", "CategoricalLogits", "LeftCensored", "AsymmetricLaplace"]
)
@pytest.mark.slow
def test_gibbs_sweeps_alone_respect_weights_and_masks(name):
    mask = np.array([True, False, True, True])
    weight = np.array([2.5, 1.0, 0.3, 1.0])
    plan = jg.plan(build_regression(name, mask, weight), fallback=False)
    posterior = sample_posterior(plan, moves="gibbs", draws=1000)
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *compute_exact_moments(name, mask * weight))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("likelihood", "reason", "moments"),
    [
        (lambda b: dist.NegativeBinomialLogits(2.7, b), "Polya-Gamma", (-0.2429, 0.4827)),
        (lambda b: dist.NegativeBinomial2(jnp.exp(b), 2.7), "Polya-Gamma", (0.5157, 0.4902)),
        (lambda b: dist.Poisson(jnp.exp(b)), "marginal move only", (0.5238, 0.4036)),
    ],
)
def test_counts_with_known_answers(likelihood, reason, moments):
    plan = jg.plan(build_scalar_model(likelihood, y=np.array([0, 1, 5])))
    assert f"b   Gaussian block   y: {reason}" in str(plan)
    assert_moments(sample_posterior(plan, draws=500)["b"], *moments)


def test_poisson_chains_leave_a_start_where_the_density_is_steep():
    posterior = sample_posterior(
        build_scalar_model(lambda b: dist.Poisson(jnp.exp(b)), dist.Normal(0.0, 10.0), np.zeros(50, int)), draws=3000
    )
    (mean,), (sd,) = compute_grid_moments(lambda b: -50 * np.exp(b) - b**2 / 200, np.linspace(-70, 5, 9000))
    assert_moments(posterior["b"], mean, sd)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "build_distribution", [lambda b: dist.Poisson(jnp.exp(b)), lambda b: dist.NegativeBinomial2(jnp.exp(b), 1e4)]
)
def test_counts_in_the_millions_keep_their_precision(build_distribution):
    y = np.random.default_rng(0).poisson(3e6, 40)
    sd = np.sqrt((1 / y.mean() + 1e-4 * (type(build_distribution(0.0)) is not dist.Poisson)) / len(y))
    posterior = sample_posterior(build_scalar_model(build_distribution, dist.Normal(10.0, 20.0), y), draws=500)
    assert_moments(posterior["b"], np.log(y.mean()), sd, reference_error=5e-7)


@pytest.mark.slow
def test_random_slopes_on_large_counts_match_the_laplace_approximation():
    """Chains start hundreds of standard deviations away. The counts almost determine the effects and their prior."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(140), 8)
    design = np.c_[np.ones(len(group)), rng.normal(1, 1, len(group))]
    effects = rng.normal([6, 0.3], 0.3, (140, 2))
    y = rng.poisson(np.exp((design * effects[group]).sum(1)))

    def define_model():
        sd = numpyro.sample("sd", dist.HalfNormal().expand([2]))
        scale_tril = sd[:, None] * numpyro.sample("L", dist.LKJCholesky(2))
        u = numpyro.sample("u", dist.MultivariateNormal(np.zeros(2), scale_tril=scale_tril).expand([140]))
        coefficients = numpyro.sample("b", dist.Normal(3.0, 5.0).expand([2])) + u
        numpyro.deterministic("first", coefficients[0])
        numpyro.sample("y", dist.Poisson(jnp.exp((design * coefficients[group]).sum(1))), obs=y)

    # The reference is the Laplace approximation for the first group, by Newton's method.
    rows = design[:8]
    mode = np.linalg.lstsq(rows, np.log(y[:8]))[0]
    prior_precision = np.linalg.inv(np.cov(effects.T))
    for _ in range(10):
        covariance = np.linalg.inv(rows.T * np.exp(rows @ mode) @ rows + prior_precision)
        mode += covariance @ (rows.T @ (y[:8] - np.exp(rows @ mode)) + prior_precision @ (effects.mean(0) - mode))
    posterior = sample_posterior(jg.Model(define_model), draws=500)
    sd = np.sqrt(np.diag(covariance))
    assert_moments(posterior["first"], mode, sd, reference_error=sd / 50)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 10**8), st.floats(-4, 7))
def test_the_negative_binomial_coefficient_does_not_cancel(count, exponent):
    shape = float(np.float32(10**exponent))
    expected = -special.betaln(shape, count + 1.0) - np.log(count + shape)
    assert compute_log_coefficient(jnp.float32(count), jnp.float32(shape)) == pytest.approx(
        expected, rel=3e-6, abs=3e-5
    )


def build_ordinal_model(prior, y):
    def define_model():
        numpyro.sample("y", dist.OrderedLogistic(0.5 * X[: len(y)], numpyro.sample("cuts", prior)), obs=y)

    return jg.Model(define_model)


ORDERED_PRIOR = dist.TransformedDistribution(
    dist.Normal(np.array([0.5, -0.3]), 1.2), dist.transforms.OrderedTransform()
)
FLAT_PRIOR = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))


@pytest.mark.slow
def test_cutpoints_of_an_empty_category_match_quadrature():
    def compute_log_density(first, log_gap):
        second = first + np.exp(log_gap)
        log_likelihood = special.log_expit(first - 0.5 * X[0]) + special.log_expit(0.5 * X[1] - second)
        return log_likelihood + stats.norm.logpdf(first, 0.5, 1.2) + stats.norm.logpdf(log_gap, -0.3, 1.2)

    plan = jg.plan(build_ordinal_model(ORDERED_PRIOR, np.array([0, 2])), fallback=False)
    assert "cuts[0]   Gaussian block" in str(plan)
    cuts = sample_posterior(plan, draws=1000)["cuts"].astype(float)
    expected = compute_grid_moments(compute_log_density, np.linspace(-6, 6, 300), np.linspace(-8, 4, 300))
    assert_moments(np.stack([cuts[..., 0], np.log(cuts[..., 1] - cuts[..., 0])], -1), *expected)


def test_an_empty_end_category_under_a_flat_prior_raises():
    assert get_update_titles(jg.plan(build_ordinal_model(FLAT_PRIOR, LEVELS), fallback=False)) == {
        "cuts": "joint block"
    }
    with pytest.raises(jg.ModelError, match="improper: cuts has a flat prior, and the last category of y is empty"):
        jg.plan(build_ordinal_model(FLAT_PRIOR, np.array([0, 1, 1])))


@pytest.mark.parametrize("y", [[0, 1, 1, 0], [2, 1, 1, 2]])
def test_an_empty_class_under_a_flat_prior_raises(y):
    def define_model():
        logits = numpyro.sample("logits", dist.ImproperUniform(dist.constraints.real, (2,), ()))
        numpyro.sample("y", dist.Categorical(logits=jnp.r_[0.0, logits]), obs=np.array(y))

    with pytest.raises(jg.ModelError, match=r"improper: logits\[.\] has a flat prior, .* or one never occurs"):
        jg.plan(jg.Model(define_model))


@pytest.mark.parametrize(
    ("build_distribution", "y"),
    [
        (lambda b: dist.Poisson(jnp.exp(b)), [1, -1]),
        (lambda b: dist.NegativeBinomial2(jnp.exp(b), 2.0), [1, 0.5]),
        (lambda b: dist.ZeroInflatedPoisson(0.2, jnp.exp(b)), [1, -2]),
        (lambda b: dist.OrderedLogistic(b, np.array([0.0, 1.0])), [1, 3]),
        (lambda b: OrderedProbit(b, np.array([0.0, 1.0])), [1, 3]),
        (lambda b: dist.Categorical(logits=jnp.stack([b, 0.0])), [1, 2]),
        (lambda b: dist.TruncatedNormal(b, 1.0, low=0.0), [1, -0.5]),
        (lambda b: dist.AsymmetricLaplaceQuantile(b, 1.0, 0.3), [1, np.nan]),
    ],
)
def test_a_value_outside_the_support_raises_with_its_index(build_distribution, y):
    with pytest.raises(jg.ModelError, match=r"y has the value .* at position \[1\], but it must be"):
        build_scalar_model(build_distribution, y=np.array(y))


@pytest.mark.thorough
@pytest.mark.parametrize("prior", ["effects", "horseshoe"])
@pytest.mark.parametrize(
    "name",
    mark_slow_after(
        1, ["Poisson", "NegativeBinomial2", "ZeroInflatedPoisson", "OrderedProbit", "CategoricalLogits", "LeftCensored"]
    ),
)
def test_a_family_is_planned_as_a_multilevel_or_shrinkage_block(name, prior):
    build_distribution, y, _ = FAMILIES[name]

    def define_model():
        sd = numpyro.sample("sd", dist.HalfNormal())
        s = numpyro.sample("s", dist.Weibull(1.6, 3.0))
        local = numpyro.sample("local", dist.HalfCauchy().expand([12])) if prior == "horseshoe" else 1.0
        u = numpyro.sample("z", dist.Normal().expand([12])) * sd * local
        eta = np.sin(np.arange(48)).reshape(4, 12) @ u if prior == "horseshoe" else u[np.array([0, 3, 3, 7])]
        numpyro.sample("y", build_distribution(eta + numpyro.sample("b", dist.Normal()), s), obs=y)

    assert ("shrinkage block" if prior == "horseshoe" else "multilevel block") in str(
        jg.plan(jg.Model(define_model), fallback=False)
    )


@pytest.mark.thorough
def test_the_multivariate_probit_density_is_the_orthant_probability():
    rng = np.random.default_rng(0)
    for dimension, tolerance in (1, 1e-5), (3, 1e-3), (6, 1e-2):
        loc = rng.normal(size=dimension)
        y = rng.integers(2, size=dimension)
        covariance = 0.5 * np.eye(dimension) + 0.6 ** np.abs(np.subtract.outer(*[np.arange(dimension)] * 2))
        sign = 2 * y - 1
        expected = stats.multivariate_normal(cov=covariance * np.outer(sign, sign), seed=0, abseps=1e-8).logcdf(
            sign * loc
        )
        assert MultivariateProbit(loc, np.linalg.cholesky(covariance)).log_prob(y) == pytest.approx(
            expected, abs=tolerance
        )


@pytest.mark.thorough
def test_probit_distributions_sample_from_their_densities():
    key = jax.random.key(0)
    distribution = OrderedProbit(0.3, np.array([-0.5, 1.0]))
    np.testing.assert_allclose(np.bincount(distribution.sample(key, (100_000,))) / 1e5, distribution.probs, atol=0.006)
    np.testing.assert_allclose(np.exp(distribution.log_prob(np.arange(3))), distribution.probs, rtol=1e-5)
    distribution = MultivariateProbit(np.array([0.4, -0.2]), np.array([[1, 0], [-0.6, 0.8]]))
    draws = distribution.sample(key, (100_000,))
    assert np.mean(draws.all(1)) == pytest.approx(np.exp(distribution.log_prob(np.ones(2))), abs=0.005)
    np.testing.assert_allclose(draws.mean(0), distribution.mean, atol=0.006)


def test_a_multivariate_probit_without_gibbs_updates_raises():
    def define_model():
        b = numpyro.sample("b", dist.Normal().expand([2]))
        numpyro.sample("y", MultivariateProbit(jnp.sin(b), np.eye(2)), obs=np.array([1, 0]))

    with pytest.raises(jg.ModelError, match="MultivariateProbit needs Gibbs updates for all that it reads"):
        jg.plan(jg.Model(define_model))


@pytest.mark.thorough
def test_positive_cutpoints_stay_positive():
    prior = dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (2,))
    assert (
        sample_posterior(jg.plan(build_ordinal_model(prior, np.array([0, 2, 2, 1])), fallback=False))["cuts"].min() > 0
    )


@pytest.mark.thorough
def test_a_choice_model_whose_classes_share_a_coefficient_and_are_not_all_offered():
    prices = np.array([[1.0, 2.0, 0.5], [0.3, 1.0, 2.0]])
    is_offered = np.array([[True, True, False], [True] * 3])
    model = build_scalar_model(
        lambda b: dist.Categorical(logits=jnp.where(is_offered, b * prices, -jnp.inf)), y=np.array([1, 2])
    )

    def compute_log_density(b):
        log_probabilities = special.log_softmax(np.where(is_offered, b[:, None, None] * prices, -np.inf), -1)
        return log_probabilities[:, 0, 1] + log_probabilities[:, 1, 2] - b**2 / 2

    (mean,), (sd,) = compute_grid_moments(compute_log_density, np.linspace(-5, 6, 300))
    assert_moments(sample_posterior(jg.plan(model, fallback=False), draws=400)["b"], mean, sd)


def test_a_positive_count_with_zero_exposure_raises():
    with pytest.raises(jg.ModelError, match="zero where the count is not"):
        jg.plan(build_scalar_model(lambda b: dist.Poisson(np.array([1.0, 0.0]) * jnp.exp(b)), y=np.array([0, 2])))
