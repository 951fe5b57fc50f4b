"""Small posteriors that are known by quadrature or in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import expit, ndtr
from numpyro.contrib.control_flow import scan
from scipy import special, stats
from support import (
    SCALAR_LOGIT_MOMENTS,
    SCALAR_PROBIT_MOMENTS,
    Y,
    assert_moments,
    build_scalar_model,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.kernels.slice import sample_slice

BLOCK = "Gaussian block"
MASK = np.array([True, True, True, False])
COUNTS = np.array([0, 1, 5])
LONG = {"chains": 16, "draws": 5000}
with_each_moves_option = pytest.mark.parametrize("moves", ["auto", "gibbs"])


def build_weighted_model(likelihood, weight):
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        with numpyro.handlers.scale(scale=weight):
            numpyro.sample("y", likelihood(b), obs=Y)

    return jg.Model(define_model)


def build_logit(b):
    return dist.Bernoulli(logits=b)


GIBBS_CASES = {
    "logits": (lambda: build_scalar_model(), SCALAR_LOGIT_MOMENTS),
    "sigmoid": (lambda: build_scalar_model(lambda b: dist.Bernoulli(jax.nn.sigmoid(b))), SCALAR_LOGIT_MOMENTS),
    "expit": (lambda: build_scalar_model(lambda b: dist.Bernoulli(expit(b))), SCALAR_LOGIT_MOMENTS),
    "written out": (lambda: build_scalar_model(lambda b: dist.Bernoulli(1 / (1 + jnp.exp(-b)))), SCALAR_LOGIT_MOMENTS),
    "binomial": (lambda: build_scalar_model(lambda b: dist.Binomial(1, logits=b)), SCALAR_LOGIT_MOMENTS),
    "no trials": (
        lambda: build_scalar_model(lambda b: dist.Binomial(np.array([3, 0, 1]), logits=b), y=np.array([3, 0, 0])),
        SCALAR_LOGIT_MOMENTS,
    ),
    "probit": (lambda: build_scalar_model(lambda b: dist.Bernoulli(ndtr(b))), SCALAR_PROBIT_MOMENTS),
    "probit trials": (lambda: build_scalar_model(lambda b: jg.Probit(b, 4), y=np.array(3)), SCALAR_PROBIT_MOMENTS),
    "shifted prior": (lambda: build_scalar_model(lambda b: build_logit(-b), dist.Normal(2.0, 3.0)), (-0.8926, 1.1229)),
    "cauchy": (lambda: build_scalar_model(prior=dist.Cauchy(0.0, 2.5)), (1.0656, 1.1479)),
    "masked 0": (lambda: build_scalar_model(lambda b: build_logit(b).mask(MASK)), (0.9229, 0.8004)),
    "masked NaN": (
        lambda: build_scalar_model(lambda b: build_logit(b).mask(MASK), y=np.array([1, 1, 1, np.nan])),
        (0.9229, 0.8004),
    ),
    "masked NaN in x": (
        lambda: build_scalar_model(lambda b: build_logit(b * np.array([1, 1, 1, np.nan])).mask(MASK)),
        (0.9229, 0.8004),
    ),
    "weighted": (lambda: build_weighted_model(build_logit, 2), (0.7204, 0.6149)),
    "far probit": (
        lambda: build_scalar_model(lambda b: dist.Bernoulli(ndtr(b - 14)), dist.Normal(0.0, 0.1), np.array([1])),
        (0.1393, 0.0995),
    ),
    "normal": (
        lambda: build_scalar_model(lambda b: dist.Normal(np.arange(3) * b), y=np.array([1.0, 1, 3])),
        (1.1667, 0.4082),
    ),
    "reordered": (
        lambda: build_scalar_model(lambda b: dist.Normal(np.array([2, 0, 1]) * b), y=np.array([3.0, 1, 1])),
        (1.1667, 0.4082),
    ),
}
FALLBACK_CASES = {
    "half sigmoid": (lambda: build_scalar_model(lambda b: dist.Bernoulli(0.5 * jax.nn.sigmoid(b))), (0.8313, 0.8031)),
    "relu": (lambda: build_scalar_model(lambda b: dist.Normal(jnp.maximum(b, 0)), y=np.array(1.0)), (0.1224, 0.9612)),
    "scale too": (lambda: build_scalar_model(lambda b: dist.Normal(b, jnp.exp(b)), y=np.array(1.0)), (0.3942, 0.5140)),
}


@pytest.mark.thorough
@with_each_moves_option
@pytest.mark.parametrize("case", GIBBS_CASES)
def test_gibbs_cases(case, moves):
    model, moments = GIBBS_CASES[case]
    assert_moments(sample_posterior(jg.plan(model(), fallback=False), moves=moves, **LONG)["b"], *moments)


@pytest.mark.thorough
@pytest.mark.parametrize("case", FALLBACK_CASES)
def test_cases_with_no_gaussian_form(case):
    model, moments = FALLBACK_CASES[case]
    plan = jg.plan(model())
    assert get_update_titles(plan) == {"b": "slice"}
    assert_moments(sample_posterior(plan, **LONG)["b"], *moments)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "case", mark_slow_after(2, ["far probit", "masked NaN", "masked NaN in x", "weighted", "scale too"])
)
def test_nuts_sees_the_same_model(case):
    model, moments = (GIBBS_CASES | FALLBACK_CASES)[case]
    model = model()
    assert_moments(sample_posterior(jg.plan(model, use=[jg.updates.nuts(model, "b")]), **LONG)["b"], *moments)


@pytest.mark.thorough
@with_each_moves_option
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_fractional_weights(link, moves):
    weight = np.array([0.3, 0.05, 0.2, 0.15])
    log_cdf = special.log_expit if link == "logit" else special.log_ndtr
    (mean,), (sd,) = compute_grid_moments(
        lambda b: 0.55 * log_cdf(b) + 0.15 * log_cdf(-b) - b**2 / 2, np.linspace(-9, 9, 999)
    )
    assert_moments(
        sample_posterior(
            build_weighted_model(build_logit if link == "logit" else jg.Probit, weight), moves=moves, **LONG
        )["b"],
        mean,
        sd,
    )


def test_one_success_in_ten_thousand_with_defaults():
    posterior = sample_posterior(build_scalar_model(prior=dist.Normal(0.0, 10.0), y=np.arange(10_000) == 77))
    assert posterior.moves["b"]["marginal"] > 0.5
    assert_moments(posterior.extend(300, progress=False)["b"], -9.630, 1.183)


@pytest.mark.thorough
@with_each_moves_option
def test_separated_data_under_a_proper_prior(moves):
    model = build_scalar_model(
        lambda b: build_logit(np.array([-2, -1, 1, 2]) * b), dist.Normal(0.0, 10.0), np.array([0, 0, 1, 1])
    )
    assert_moments(sample_posterior(model, moves=moves, chains=16, draws=10_000)["b"], 8.840, 5.850)


@pytest.mark.thorough
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_a_billion_trials(link):
    trials = 10**9
    successes = 3 * 10**8
    likelihood = {"logit": lambda b: dist.Binomial(trials, logits=b), "probit": lambda b: jg.Probit(b, trials)}[link]
    mean = special.logit(0.3) if link == "logit" else special.ndtri(0.3)
    sd = (0.21 / trials) ** 0.5 / (0.21 if link == "logit" else stats.norm.pdf(mean))
    assert_moments(sample_posterior(build_scalar_model(likelihood, y=np.array(successes)), **LONG)["b"], mean, sd)


@pytest.mark.parametrize(("link", "mean", "sd"), [("logit", -17.434, 0.607), ("probit", -5.446, 0.110)])
def test_three_successes_in_a_hundred_million_trials(link, mean, sd):
    likelihood = {"logit": lambda b: dist.Binomial(10**8, logits=b), "probit": lambda b: jg.Probit(b, 10**8)}[link]
    assert_moments(
        sample_posterior(build_scalar_model(likelihood, dist.Normal(0.0, 10.0), np.array(3)), **LONG)["b"],
        mean,
        sd,
        0.001,
    )


def test_the_support_of_an_inner_distribution_holds():
    def build_shifted_exponential(b):
        return dist.TransformedDistribution(dist.Exponential(1.0), dist.transforms.AffineTransform(b, 1.0))

    expected = stats.truncnorm(-np.inf, -1, loc=3)
    assert_moments(
        sample_posterior(build_scalar_model(build_shifted_exponential, y=np.array([2, 3, 4.5])), **LONG)["b"],
        expected.mean(),
        expected.std(),
    )


@pytest.mark.thorough
def test_a_masked_nan_in_the_first_row_beside_a_latent_scale():
    y = np.array([np.nan, 1.0, 2.5, 0.5])

    def define_model():
        b = numpyro.sample("b", dist.Normal(1.0, 2.0))
        s = numpyro.sample("s", dist.Uniform(0.5, 2.0))
        numpyro.sample("y", dist.Normal(b, s * np.arange(4), validate_args=False).mask(~np.isnan(y)), obs=y)

    def log_density(b, s):
        return stats.norm(b[..., None], s[..., None] * [1, 2, 3]).logpdf(y[1:]).sum(-1) + stats.norm(1, 2).logpdf(b)

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), **LONG)
    moments = compute_grid_moments(log_density, np.linspace(-9, 11, 400), np.arange(0.5025, 2, 0.005))
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *moments)


def regression_model(X, y, scale):
    numpyro.sample("y", build_logit(X @ numpyro.sample("beta", dist.Normal(0.0, scale).expand([X.shape[1]]))), obs=y)


@pytest.mark.thorough
@with_each_moves_option
@pytest.mark.parametrize("scale", [100.0, 1e7])
def test_a_column_far_from_zero(scale, moves):
    x = 1e6 + np.arange(10)
    y = np.array([0, 0, 1, 0, 0, 1, 0, 1, 1, 1])

    def log_density(level, intercept):
        slope = (level - intercept) / x.mean()
        eta = intercept[..., None] + slope[..., None] * x
        return special.log_expit((2 * y - 1) * eta).sum(-1) - (intercept**2 + slope**2) / 2 / scale**2

    means, sds = compute_grid_moments(
        log_density, np.linspace(-8, 8, 301), np.linspace(-1, 1, 1001) * min(7 * scale, 6e6)
    )
    beta = sample_posterior(jg.Model(regression_model, np.c_[np.ones(10), x], y, scale), moves=moves, **LONG)[
        "beta"
    ].astype(float)
    assert_moments(np.stack([beta[..., 0] + beta[..., 1] * x.mean(), beta[..., 0]], -1), means, sds)


@pytest.mark.thorough
@with_each_moves_option
def test_an_intercept_with_both_dummies(moves):
    group = np.arange(10_000) % 2
    y = np.arange(10_000) // 2 < np.where(group, 3500, 1000)
    beta = sample_posterior(
        jg.Model(regression_model, np.c_[np.ones(10_000), 1 - group, group], y, 100.0), moves=moves, **LONG
    )["beta"]
    a = np.array([1000, 3500])
    b = np.array([4000, 1500])
    levels = special.digamma(a) - special.digamma(b)
    sds = np.sqrt(special.polygamma(1, a) + special.polygamma(1, b))
    assert_moments(beta[..., :1] + beta[..., 1:], levels, sds)
    assert_moments(beta[..., 0], levels.sum() / 3, 100 / 3**0.5)


@pytest.mark.thorough
@with_each_moves_option
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_two_correlated_coefficients_over_many_tiles_of_rows(link, moves):
    rng = np.random.default_rng(1)
    x = rng.normal(3, 2, 9000)
    y = rng.random(9000) < special.expit(0.4 * x - 1)
    prior = stats.multivariate_normal([0.1, 0.2], [[0.004, 0.0005], [0.0005, 0.001]])

    def define_model():
        beta = numpyro.sample("beta", dist.MultivariateNormal(prior.mean, prior.cov))
        numpyro.sample("y", (build_logit if link == "logit" else jg.Probit)(beta[0] + beta[1] * x), obs=y)

    draws = sample_posterior(jg.Model(define_model), moves=moves, chains=16, draws=1000)["beta"]
    log_cdf = special.log_expit if link == "logit" else special.log_ndtr

    def log_density(a, b):
        return log_cdf((2 * y - 1) * (a[..., None] + b[..., None] * x)).sum(-1) + prior.logpdf(np.stack([a, b], -1))

    axes = draws.mean((0, 1))[:, None] + draws.std((0, 1))[:, None] * np.linspace(-7, 7, 41)
    assert_moments(draws, *compute_grid_moments(log_density, *axes.astype(float)))


@pytest.mark.slow
@with_each_moves_option
def test_a_block_whose_offset_and_prior_scale_are_latent(moves):
    def define_model():
        s = numpyro.sample("s", dist.Weibull(1.5, 4.0))
        b = numpyro.sample("b", dist.Normal(1 - s**2 / 3, s))
        numpyro.sample("y", build_logit(np.array([1, 2, -1, 3]) * b + jnp.sin(2 * s)), obs=Y)
        numpyro.sample("z", jg.Probit(b - s, 3), obs=1)

    def log_density(s, b):
        eta = np.array([1, 2, -1, 3]) * b[..., None] + np.sin(2 * s)[..., None]
        likelihood = (
            special.log_expit((2 * Y - 1) * eta).sum(-1) + special.log_ndtr(b - s) + 2 * special.log_ndtr(s - b)
        )
        return likelihood + stats.weibull_min(4, scale=1.5).logpdf(s) + stats.norm(1 - s**2 / 3, s).logpdf(b)

    plan = jg.plan(jg.Model(define_model), use=[jg.updates.nuts(jg.Model(define_model), "s")])
    assert get_update_titles(plan)["b"] == BLOCK
    posterior = sample_posterior(plan, moves=moves, **LONG)
    moments = compute_grid_moments(log_density, np.linspace(0.01, 4, 400), np.linspace(-8, 8, 800))
    assert_moments(np.stack([posterior["s"], posterior["b"]], -1), *moments)


def test_a_slice_finds_a_posterior_far_from_its_start():
    assert_moments(
        sample_posterior(jg.Model(lambda: numpyro.sample("b", dist.Gumbel(-3e5, 50.0))), draws=300)["b"],
        -3e5 + 28.861,
        64.127,
    )


@pytest.mark.thorough
def test_bounds_that_depend_on_another_site():
    def define_model():
        top = numpyro.sample("top", dist.Gamma(6.0, 2.0))
        numpyro.sample("x", dist.Uniform(0.0, top))

    posterior = sample_posterior(jg.Model(define_model), **LONG)
    assert (posterior["x"] <= posterior["top"]).all()
    assert_moments(posterior["x"], 1.5, (10.5 / 3 - 1.5**2) ** 0.5)


def test_an_autoregression_written_with_scan():
    def define_model(y):
        def step(previous, y):
            x = numpyro.sample("x", dist.Normal(0.8 * previous + 1, 0.5))
            numpyro.sample("y", dist.Normal(x, 2.0), obs=y)
            return x, None

        scan(step, 0.0, y)

    y = np.array([3.0, -1, 4])
    difference = (np.eye(3) - 0.8 * np.eye(3, k=-1)) / 0.5
    covariance = np.linalg.inv(difference.T @ difference + np.eye(3) / 4)
    mean = covariance @ (difference.T @ np.full(3, 2.0) + y / 4)
    assert_moments(
        sample_posterior(jg.Model(define_model, jnp.asarray(y)), **LONG)["x"], mean, np.sqrt(np.diag(covariance))
    )


def test_obs_mask_imputes():
    def define_model():
        b = numpyro.sample("b", dist.Normal(1.0, 2.0))
        with numpyro.plate("rows", 2):
            numpyro.sample("y", dist.Normal(b, 2.0), obs=np.array([3.0, np.nan]), obs_mask=np.array([True, False]))

    posterior = sample_posterior(jg.Model(define_model), **LONG)
    assert_moments(posterior["b"], 2, 2**0.5)
    assert_moments(posterior["y"][..., 1], 2, 6**0.5)


def test_a_correlation_matrix_has_structural_constants():
    posterior = sample_posterior(jg.Model(lambda: numpyro.sample("L", dist.LKJCholesky(2, 3.0))), **LONG)
    assert_moments(posterior["L"][..., 1, 0], 0, 7**-0.5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
def test_extreme_priors_give_finite_draws():
    def define_model():
        numpyro.sample("p", dist.Dirichlet(jnp.full(3, 0.01)))
        precision = numpyro.sample("precision", dist.Gamma(0.001, 0.001))
        numpyro.sample("y", dist.Normal(0.0, precision**-0.5), obs=np.array([1.0, -2, 0.5]))

    posterior = sample_posterior(jg.Model(define_model), chains=4, warmup=100, draws=100)
    assert np.isfinite(posterior["precision"]).all() and posterior["p"].min() >= 0
    np.testing.assert_allclose(posterior["p"].sum(-1), 1, rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "moves"), [("shifted prior", "auto"), ("probit", "gibbs"), ("cauchy", "auto"), ("relu", "auto")]
)
def test_double_precision(case, moves):
    model, moments = (GIBBS_CASES | FALLBACK_CASES)[case]
    model = model()
    with jax.enable_x64():
        posterior = sample_posterior(jg.Model(model.function, model.args[0].copy()), moves=moves, **LONG)
    posterior = posterior.extend(100, progress=False)
    assert posterior["b"].dtype == np.float64
    assert_moments(posterior["b"], *moments)


def test_a_slice_does_not_enter_where_rounding_makes_the_density_infinite():
    density = lambda x: dist.InverseGamma(0.5, 0.5).log_prob(jnp.exp(x)) + x  # noqa: E731
    moved = sample_slice(jax.random.key(0), lambda x: density(x) - density(0.0), jnp.zeros(1000), 200.0)
    assert moved.min() > -5
