"""The plans of hierarchies, and their posteriors compared with Gaussian algebra and quadrature over the scales."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.reparam import LocScaleReparam
from scipy import special, stats
from support import (
    assert_moments,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.planner import indexed_effects

RNG = np.random.default_rng(5)
ROW_COUNT = 240
X = np.c_[np.ones(ROW_COUNT), RNG.normal(50, 5, ROW_COUNT)]
W = RNG.normal(size=ROW_COUNT)
GROUP_IDS = np.minimum(RNG.geometric(0.04, ROW_COUNT), 69)  # unbalanced, and some groups are empty
CROSSED_IDS = RNG.integers(12, size=ROW_COUNT)
PARENT_IDS = np.arange(70) % 4
Y = (
    X @ [3, 0.2]
    + RNG.normal(0, 1.5, 70)[GROUP_IDS]
    + RNG.normal(0, 0.7, 12)[CROSSED_IDS]
    + RNG.normal(0, 0.8, ROW_COUNT)
)
MULTILEVEL = "multilevel block"


def sample_priors():
    beta = numpyro.sample("beta", dist.Normal(np.array([2.0, 0.1]), np.array([1.5, 0.5])))
    return beta, numpyro.sample("a", dist.HalfCauchy(2.0)), numpyro.sample("b", dist.Gamma(2.0, 3.0))


def sample_normal(name, loc, sd, shape):
    return numpyro.sample(name, dist.Normal(loc, sd).expand(shape))


def build_crossed_predictor():
    beta, a, b = sample_priors()
    return X @ beta + sample_normal("u", 0, a, [70])[GROUP_IDS] + sample_normal("v", 0, b, [12])[CROSSED_IDS]


def build_noncentered_predictor():
    beta, a, b = sample_priors()
    u = numpyro.deterministic("u", a * sample_normal("z", 0, 1, [70]))
    return X @ beta + u[GROUP_IDS] + sample_normal("w", 0, 2, [12])[CROSSED_IDS] * b / 2


def build_nested_predictor():
    beta, a, b = sample_priors()
    return X[:, 1] * beta[1] + sample_normal("u", sample_normal("v", beta[0], b, [4])[PARENT_IDS], a, [70])[GROUP_IDS]


def build_reparameterized_predictor(centered):
    with numpyro.handlers.reparam(config=dict.fromkeys("uv", LocScaleReparam(centered))):
        return build_nested_predictor()


def build_slopes_predictor():
    beta, a, b = sample_priors()
    u = sample_normal("u", 0, jnp.stack([a, b]), [70, 2])
    return X @ beta + jnp.einsum("ij,ij->i", u[GROUP_IDS], np.c_[np.ones(ROW_COUNT), W])


def build_dense_predictor():
    beta, a, b = sample_priors()
    return (
        X @ beta
        + np.eye(70)[GROUP_IDS] @ sample_normal("u", 0, a, [70])
        + np.eye(12)[CROSSED_IDS] @ sample_normal("z", 0, 1, [12]) * b
    )


def define_unknown_noise():
    beta, a, b = sample_priors()
    numpyro.sample("y", dist.Normal(X @ beta + sample_normal("u", 0, a, [70])[GROUP_IDS], b), obs=Y)


def compute_exact_moments(second_design, noise_sd):
    """Return the means and sds of (beta, a, b), for y ~ N(X m, X S X' + a^2 U U' + b^2 V V' + noise_sd^2 I)."""
    first_design = np.eye(70)[GROUP_IDS]
    prior_covariance = np.diag([1.5, 0.5]) ** 2
    residual = Y - X @ [2, 0.1]
    base_covariance = X @ prior_covariance @ X.T + noise_sd**2 * np.eye(ROW_COUNT)
    first_gram = first_design @ first_design.T
    second_gram = second_design @ second_design.T
    rows = []
    for a in np.linspace(0.8, 3, 30):
        # This basis whitens the covariance at b = 0.3, and diagonalizes it for every b.
        eigenvalues, eigenvectors = np.linalg.eigh(base_covariance + a**2 * first_gram + 0.3**2 * second_gram)
        whitening = eigenvectors / np.sqrt(eigenvalues)
        second_eigenvalues, rotation = np.linalg.eigh(whitening.T @ second_gram @ whitening)
        r = residual @ whitening @ rotation
        x = (whitening @ rotation).T @ X @ prior_covariance
        for b in np.arange(0.005, 4, 0.01):
            variances = 1 + (b**2 - 0.3**2) * second_eigenvalues
            if variances.min() > 0:
                log_mass = -(np.log(eigenvalues).sum() + np.log(variances).sum() + (r**2 / variances).sum()) / 2
                log_mass += stats.halfcauchy.logpdf(a, scale=2) + np.log(b) - 3 * b
                mean = np.r_[[2, 0.1] + (r / variances) @ x, a, b]
                variance = np.r_[np.diag(prior_covariance) - (1 / variances) @ x**2, 0, 0]
                rows.append([log_mass, *mean, *(mean**2 + variance)])
    rows = np.array(rows)
    moments = np.average(rows[:, 1:], axis=0, weights=np.exp(rows[:, 0] - rows[:, 0].max()))
    return moments[:4], np.sqrt(moments[4:] - moments[:4] ** 2)


def make_model(predictor):
    return lambda: numpyro.sample("y", dist.Normal(predictor(), 0.8), obs=Y)


CASES = {
    "crossed": (
        make_model(build_crossed_predictor),
        np.eye(12)[CROSSED_IDS],
        "u: 70 effects, eliminated; v: 12 effects, eliminated",
    ),
    "noncentered": (make_model(build_noncentered_predictor), np.eye(12)[CROSSED_IDS], "z: 70 effects, eliminated"),
    "reparameterized": (
        make_model(partial(build_reparameterized_predictor, 0.3)),
        np.eye(4)[PARENT_IDS[GROUP_IDS]],
        "u_decentered: 70 effects, eliminated",
    ),
    "nested": (
        make_model(build_nested_predictor),
        np.eye(4)[PARENT_IDS[GROUP_IDS]],
        "a: effects integrated out; b: interweaved",
    ),
    "slopes": (make_model(build_slopes_predictor), np.eye(70)[GROUP_IDS] * W[:, None], "u: 140 effects, eliminated"),
    "dense": (make_model(build_dense_predictor), np.eye(12)[CROSSED_IDS], "a: interweaved; b: interweaved"),
    "unknown noise": (define_unknown_noise, np.eye(ROW_COUNT), "sliced, given y"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", mark_slow_after(3, CASES))
def test_gaussian_hierarchy_matches_exact_moments(case):
    function, second_design, expected_text = CASES[case]
    plan = jg.plan(jg.Model(function), fallback=False)
    assert get_update_titles(plan)["a"] == MULTILEVEL and expected_text in str(plan)
    posterior = sample_posterior(plan, chains=32, draws=800)
    draws = np.concatenate([posterior["beta"], posterior["a"][..., None], posterior["b"][..., None]], axis=-1)
    assert_moments(draws, *compute_exact_moments(second_design, 0 if function is define_unknown_noise else 0.8))


@pytest.mark.thorough
def test_large_between_group_variance_is_accurate_in_float32():
    group = np.repeat(np.arange(20), 200)
    means = np.random.default_rng(0).normal(100, 30, 20)

    def define_model():
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 2000.0))
        numpyro.sample("y", dist.Normal(sample_normal("u", mu, variance**0.5, [20])[group], 0.1), obs=means[group])

    posterior = sample_posterior(jg.Model(define_model), chains=32, draws=500)
    variance = stats.invgamma(3 + 19 / 2, scale=2000 + 20 * means.var() / 2)
    assert_moments(posterior["variance"], variance.mean(), variance.std())
    assert_moments(posterior["mu"], means.mean(), (variance.mean() / 20) ** 0.5)
    assert_moments(posterior["u"][..., 3], means[3], 0.1 / 200**0.5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "predictor",
    [
        lambda z, s: (z * s)[GROUP_IDS] + z[0],
        lambda z, s: (s * (z.reshape(10, 7) @ (np.eye(7) - 1 / 7))).ravel()[GROUP_IDS],
        lambda z, s: ((z + 1) * s)[GROUP_IDS],
        lambda z, s: (z * s)[GROUP_IDS] + s,
        lambda z, s: jnp.clip(z * s, -9, 9)[GROUP_IDS],
        lambda z, s: (z * s)[GROUP_IDS] + (z * s**2)[CROSSED_IDS],
    ],
)
def test_invalid_noncentered_forms_are_not_hierarchies(predictor):
    def define_model():
        eta = predictor(sample_normal("z", 0, 1, [70]), numpyro.sample("s", dist.HalfNormal(1.0)))
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=Y > 13)

    assert set(get_update_titles(jg.plan(jg.Model(define_model))).values()) in ({"joint block"}, {"NUTS"})


@pytest.mark.thorough
def test_unobserved_groups_share_the_hyperparameters():
    def define_model():
        mu = numpyro.sample("mu", dist.Normal(1.0, 2.0))
        precision = numpyro.sample("precision", dist.Gamma(6.0, 2.0))
        sample_normal("new", mu, precision**-0.5, [5])
        numpyro.sample("y", dist.Normal(sample_normal("u", mu, precision**-0.5, [2]), 1e3), obs=np.zeros(2))

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), draws=500)
    assert_moments(posterior["precision"], 3, 1.5**0.5)
    assert_moments(posterior["new"][..., 0], 1, 4.4**0.5)


def test_multiplier_with_hierarchical_prior_is_not_absorbed():
    def define_model():
        z = sample_normal("z", 0, 1, [70])
        log_sd = numpyro.sample("log_sd", dist.Normal(-1.0, numpyro.sample("log_sd_scale", dist.HalfNormal(1.0))))
        numpyro.sample("y", dist.Bernoulli(logits=(z * jnp.exp(log_sd))[GROUP_IDS]), obs=Y > 13)

    assert get_update_titles(jg.plan(jg.Model(define_model)))["z"] == "NUTS"


@pytest.mark.thorough
@pytest.mark.parametrize("is_centered", [True, False])
def test_second_likelihood_prevents_hierarchy_and_enters_posterior(is_centered):
    def define_model():
        s = numpyro.sample("s", dist.Gamma(4.0, 4.0))
        u = sample_normal("u", 0, s, [12]) if is_centered else s * sample_normal("u", 0, 1, [12])
        numpyro.sample("y", dist.Normal(u, 1.0), obs=W[:12])
        numpyro.sample("w", dist.Normal(u, 1.0), obs=W[12:24] + W[:12])

    plan = jg.plan(jg.Model(define_model))
    assert get_update_titles(plan)["u"] == ("Gaussian block" if is_centered else "joint block")
    assert "w and y both depend on it" in str(plan)

    def compute_log_density(s):
        return (
            stats.norm.logpdf(W[:12, None] + W[12:24, None] / 2, 0, np.sqrt(s**2 + 0.5)).sum(0) + 3 * np.log(s) - 4 * s
        )

    assert_moments(
        sample_posterior(plan, draws=1500)["s"][..., None],
        *compute_grid_moments(compute_log_density, np.linspace(0.01, 4, 400)),
    )


@pytest.mark.thorough
@pytest.mark.parametrize("moves", ["auto", "gibbs"])
def test_rare_events_use_hmc_and_match_quadrature(moves):
    events = np.array([0, 1, 0, 4, 2, 0, 0, 7, 1, 0, 3, 1])

    def define_model():
        b = numpyro.sample("b", dist.Normal(-3.0, 2.0))
        s = numpyro.sample("s", dist.Gamma(3.0, 3.0))
        numpyro.sample("y", dist.Binomial(100, logits=sample_normal("u", b, s, [12])), obs=events)

    def compute_log_density(b, s):
        z, weights = np.polynomial.hermite_e.hermegauss(60)
        probability = special.expit(b[..., None] + s[..., None] * z)
        evidence = sum(np.log(stats.binom.pmf(count, 100, probability) @ weights) for count in events)
        return evidence - (b + 3) ** 2 / 8 + 2 * np.log(s) - 3 * s

    posterior = sample_posterior(jg.Model(define_model), moves=moves, chains=32, draws=4000)
    assert ("marginal" in str(posterior)) == (moves == "auto")
    expected = compute_grid_moments(compute_log_density, np.linspace(-8, -2, 50), np.linspace(0.02, 4, 60))
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *expected)


@pytest.mark.thorough
def test_coefficient_that_is_also_a_multiplier_keeps_both_likelihoods():
    def define_model():
        b = numpyro.sample("b", dist.Normal(0.5, 1.0))
        s = numpyro.sample("s", dist.Gamma(6.0, 6.0))
        numpyro.sample("y", dist.Normal(b * W[:12] + sample_normal("u", 0, s, [12])), obs=W[12:24] * 1.5 + W[:12])
        numpyro.sample("w", dist.Normal(b * sample_normal("z", 0, 1, [20])), obs=W[24:44] * 1.5)

    def compute_log_density(b, s):
        y_terms = stats.norm.logpdf(W[12:24] * 1.5 + W[:12], b[..., None] * W[:12], np.sqrt(1 + s[..., None] ** 2))
        w_terms = stats.norm.logpdf(W[24:44] * 1.5, 0, np.sqrt(1 + b[..., None] ** 2))
        return y_terms.sum(-1) + w_terms.sum(-1) - (b - 0.5) ** 2 / 2 + 5 * np.log(s) - 6 * s

    posterior = sample_posterior(jg.Model(define_model), chains=32, draws=1500)
    expected = compute_grid_moments(compute_log_density, np.linspace(-3, 4, 200), np.arange(0.01, 4, 0.02))
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *expected)


@pytest.mark.thorough
def test_scale_with_real_prior_stays_positive():
    def define_model():
        numpyro.sample(
            "y", dist.Normal(sample_normal("u", 0, numpyro.sample("s", dist.Normal(0.5, 1.0)), [12])), obs=W[:12]
        )

    def compute_log_density(s):
        return stats.norm.logpdf(W[:12, None], 0, np.sqrt(s**2 + 1)).sum(0) - (s - 0.5) ** 2 / 2

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), draws=400)
    assert_moments(posterior["s"][..., None], *compute_grid_moments(compute_log_density, np.arange(0.005, 4, 0.01)))


@pytest.mark.thorough
def test_student_t_effects_are_eliminated():
    outcomes = np.r_[W[:11], 9.0]

    def define_model():
        u = numpyro.sample("u", dist.StudentT(3.0, 0.3, numpyro.sample("s", dist.Gamma(3.0, 3.0))).expand([12]))
        numpyro.sample("y", dist.Normal(u, 0.7), obs=outcomes)

    def compute_log_density(s):
        u = np.linspace(-15, 15, 6001)
        evidence = stats.t.pdf(u, 3, 0.3, s[:, None]) @ stats.norm.pdf(outcomes, u[:, None], 0.7)
        return np.log(evidence).sum(1) + 2 * np.log(s) - 3 * s

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert "u: Student-t scale mixture; u: 12 effects, eliminated" in str(plan)
    assert_moments(
        sample_posterior(plan, draws=400)["s"][..., None],
        *compute_grid_moments(compute_log_density, np.linspace(0.02, 4, 200)),
    )


@pytest.mark.thorough
def test_site_sharing_a_predictor_with_a_fallback_site_joins_nuts():
    def define_model():
        a = numpyro.sample("a", dist.Normal(0, 1000))
        b = numpyro.sample("b", dist.Gumbel(0, 2.5))
        numpyro.sample("y", dist.Normal(a + b * (X[:, 1] + 2000), 1.0), obs=Y)

    plan = jg.plan(jg.Model(define_model))
    assert get_update_titles(plan) == {"a": "NUTS", "b": "NUTS"} and "a: in one predictor with b" in str(plan)
    assert sample_posterior(plan).draw_count < 2000


@pytest.mark.thorough
def test_only_independent_elements_are_slice_sampled():
    def define_model(predictor):
        rate = numpyro.sample("rate", dist.LogNormal(np.array([0.5, -1, 2]), 0.7))
        numpyro.sample("y", dist.LogNormal(jnp.log(predictor(rate)), 0.7), obs=np.exp([1.0, 2, 0, 3]))

    plan = jg.plan(jg.Model(define_model, lambda rate: rate[np.array([0, 0, 1, 0])]))
    assert get_update_titles(plan) == {"rate": "slice"}
    assert_moments(
        np.log(sample_posterior(plan, draws=300)["rate"]), np.array([6.5 / 4, -0.5, 2]), 0.7 / np.sqrt([4, 2, 1])
    )
    assert get_update_titles(jg.plan(jg.Model(define_model, lambda rate: rate[0] + rate[1]))) == {"rate": "NUTS"}


@pytest.mark.parametrize("centered", [0, 0.0, None, np.float32(0.8)])
def test_a_latent_location_is_recognized_at_any_degree_of_centering(centered):
    plan = jg.plan(jg.Model(make_model(partial(build_reparameterized_predictor, centered))), fallback=False)
    assert set(get_update_titles(plan).values()) == {MULTILEVEL}


def test_a_difference_from_another_location_is_not_absorbed():
    def build_predictor():
        beta, a, _ = sample_priors()
        return (a * (sample_normal("u", 0.5 * beta[0], 1, [70]) - 0.4 * beta[0]))[GROUP_IDS]

    assert get_update_titles(jg.plan(jg.Model(make_model(build_predictor))))["u"] != MULTILEVEL


@pytest.mark.thorough
def test_overlapping_indices_match_exact_moments(monkeypatch):
    """The rows have three weighted indices, of which some coincide."""
    monkeypatch.setattr(indexed_effects, "_MAX_OVERLAPPING_DENSE_ELEMENTS", 0)
    ids = np.random.default_rng(0).integers(12, size=(2, ROW_COUNT))

    def build_predictor():
        beta, a, b = sample_priors()
        v = b * sample_normal("z", 0, 1, [12])
        return X @ beta + sample_normal("u", 0, a, [70])[GROUP_IDS] + v[CROSSED_IDS] - v[ids[0]] / 2 + W * v[ids[1]]

    plan = jg.plan(jg.Model(make_model(build_predictor)), fallback=False)
    assert "a row reads several elements of z" in str(plan)
    posterior = sample_posterior(plan, chains=32, draws=600)
    draws = np.concatenate([posterior["beta"], posterior["a"][..., None], posterior["b"][..., None]], axis=-1)
    columns = np.eye(12)
    design = columns[CROSSED_IDS] - columns[ids[0]] / 2 + W[:, None] * columns[ids[1]]
    assert_moments(draws, *compute_exact_moments(design, 0.8))
