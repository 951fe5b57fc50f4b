"""Multimodal and improper posteriors under default settings, against quadrature and closed forms."""

import differential_test
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.infer import MCMC
from scipy import special, stats
from support import (
    assert_moments,
    build_scalar_model,
    compute_grid_moments,
    fit_regression,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.kernels.mode_jump import StudentMixture
from jaxgibbs.modes.clusters import EvaluatedChains, cluster_chains
from jaxgibbs.modes.density import BatchedDensity
from jaxgibbs.modes.symmetry import classify_chains
from jaxgibbs.modes.tracker import ModeTracker
from jaxgibbs.sampling.initial_values import draw_initial_values

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))
OUTCOME = (RNG.logistic(X @ [1, -1]) > 0).astype(int)
TWO_CLUSTERS = np.r_[RNG.normal(0, 1, 20), RNG.normal(30, 1, 20)]
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


def build_location_model(data=TWO_CLUSTERS):
    return build_scalar_model(lambda b: dist.StudentT(4, b, 1), dist.Normal(0.0, 50.0), data)


def compute_location_moments(data=TWO_CLUSTERS):
    def compute_log_density(b):
        return stats.norm.logpdf(b, 0, 50) + stats.t.logpdf(data[:, None], 4, b).sum(0)

    (mean,), (sd,) = compute_grid_moments(compute_log_density, np.linspace(-40, 40, 16001))
    return mean, sd


def build_regression(prior, likelihood):
    return jg.Model(lambda: sample("y", likelihood(X @ sample("b", prior.expand([2]))), obs=OUTCOME))


def build_logit(eta):
    return dist.Bernoulli(logits=eta)


@pytest.mark.parametrize(
    ("prior", "likelihood", "is_proved"),
    [
        (dist.Normal(0, 2), build_logit, True),
        (dist.Laplace(0, 2), jg.Probit, True),
        (dist.HalfNormal(2), lambda eta: dist.Poisson(jnp.exp(eta)), True),
        (dist.Gamma(2, 1), lambda eta: dist.Laplace(eta, 1), True),
        (dist.Gamma(0.5, 1), build_logit, False),
        (dist.Cauchy(0, 2), build_logit, False),
        (dist.Normal(0, 2), lambda eta: dist.StudentT(4, eta, 1), False),
        (dist.Normal(0, 2), lambda eta: dist.Normal(eta**2, 1), False),
        (dist.Normal(0, 2), lambda eta: dist.Normal(eta, sample("sd", dist.HalfNormal(1))), False),
    ],
)
def test_only_log_concave_models_skip_the_search(prior, likelihood, is_proved):
    assert (not jg.plan(build_regression(prior, likelihood)).possibly_multimodal_sites) == is_proved


@pytest.mark.thorough
def test_student_regression_rejects_leverage_points():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=60), rng.normal(10, 0.3, 6)]
    y = np.r_[2 * x[:60], np.zeros(6)] + rng.normal(0, 0.3, 66)
    # The reference is quadrature under the default priors. The mode near the least-squares slope has a mass of 6e-5.
    fit = fit_regression("y ~ x", pd.DataFrame({"x": x, "y": y}), "student").extend(2000, progress=False)
    assert np.median(fit["x"]) == pytest.approx(1.98, abs=0.005)


@pytest.mark.thorough
def test_two_modes_get_their_masses_and_extend_continues():
    posterior = sample_posterior(build_location_model()).extend(100, progress=False)
    assert "mode jump" in posterior.moves["b"]
    assert_moments(posterior["b"], *compute_location_moments(), errors=4)


@pytest.mark.thorough
def test_one_chain_visits_both_modes():
    assert_moments(sample_posterior(build_location_model(), chains=1, draws=40_000)["b"], *compute_location_moments())


@pytest.mark.thorough
def test_numpyro_kernel_visits_both_modes():
    mcmc = MCMC(jg.AutoGibbs(build_location_model().function), num_warmup=10, num_samples=40_000, progress_bar=False)
    mcmc.run(jax.random.key(0), TWO_CLUSTERS)
    assert_moments(mcmc.get_samples(group_by_chain=True)["b"], *compute_location_moments())


@pytest.mark.thorough
def test_modes_are_named_where_the_user_composes_the_sweep():
    model = build_location_model(np.r_[TWO_CLUSTERS[:20], 31 - TWO_CLUSTERS[:20]])
    plan = jg.plan(model, scan="random")
    with pytest.warns(jg.ConvergenceWarning, match=r"2 separate regions.*b = 30\.\d+ \+- 0\.\d+ \(\d+ of 16 chains\)"):
        sample_posterior(plan, chains=16, warmup=80, draws=100)


def define_ridge_or_peak():
    z = sample("z", dist.Bernoulli(0.99))
    w = sample("w", dist.Normal(0, jnp.where(z, 10.0, 0.1)).expand([12]))
    sample("y", dist.Normal(w.sum(), 0.1), obs=0.0)


@pytest.mark.slow
def test_a_wide_mode_of_low_density_keeps_its_mass():
    probability = special.expit(np.log(99) + np.log(0.13 / 1200.01) / 2)
    assert_moments(
        sample_posterior(jg.Model(define_ridge_or_peak), draws=500)["z"],
        probability,
        (probability * (1 - probability)) ** 0.5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("group_count", [12, 100])
def test_each_of_many_locations_finds_its_larger_cluster(group_count):
    rng = np.random.default_rng(1)
    data = rng.normal(size=(group_count, 15))
    data[::3, 6:] += 25  # In these groups the larger cluster is the one far from the prior mean.

    def define_model():
        mu = sample("mu", dist.Normal(0, 20).expand([group_count]))
        sample("y", dist.StudentT(4, mu[:, None], 1), obs=data)

    medians = np.median(sample_posterior(jg.Model(define_model))["mu"], (0, 1))
    np.testing.assert_allclose(medians, 25 * (np.arange(group_count) % 3 == 0), atol=1.5)


@pytest.mark.slow
@pytest.mark.parametrize("group_count", [10, 100])
def test_a_hierarchy_absorbs_a_conflicting_prior_in_its_scale(group_count):
    rng = np.random.default_rng(2)
    groups = np.arange(8 * group_count) % group_count
    data = rng.normal(1000 + rng.normal(size=group_count)[groups])

    def define_model():
        mu = sample("mu", dist.Normal(0, 10))
        u = sample("u", dist.Normal(0, sample("tau", dist.HalfCauchy(5))).expand([group_count]))
        sample("y", dist.Normal(mu + u[groups], sample("sigma", dist.HalfCauchy(5))), obs=data)

    # Given tau near 1000 the group means are known, so mu has the model of a normal sample with an unknown scale.
    def compute_log_density(mu, tau):
        return (
            stats.norm.logpdf(mu, 0, 10)
            + stats.cauchy.logpdf(tau, 0, 5)
            + group_count * stats.norm.logpdf(data.mean(), mu, tau)
        )

    means, sds = compute_grid_moments(compute_log_density, np.linspace(-50, 70, 241), np.linspace(300, 5000, 471))
    assert_moments(sample_posterior(jg.Model(define_model), draws=2000)["mu"], means[0], sds[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_second_peak_is_named_beside_many_other_parameters(seed):
    times = np.linspace(0, 100, 201)
    spectrum = 3 * np.exp(-((times - 3) ** 2) / 2) + 3 * np.exp(-((times - 70) ** 2) / 2)

    def define_model():
        curve = jnp.exp(-((times - sample("mu", dist.Normal(50, 40))) ** 2) / 2)
        sample("y", dist.Normal(sample("height", dist.HalfNormal(5)) * curve, 0.3), obs=spectrum)
        sample("w", dist.StudentT(4, sample("u", dist.Normal().expand([70])), 1), obs=np.zeros(70))

    with pytest.warns(jg.ConvergenceWarning, match="2 separate regions"):
        draws = sample_posterior(jg.Model(define_model), seed=seed, warmup=320, draws=200)["mu"]
    assert set(np.round(draws.mean(1))) == {3, 70}


@pytest.mark.thorough
@pytest.mark.parametrize("seed", mark_slow_after(1, [1, 3]))
def test_a_spike_inside_a_wide_mode_gets_its_mass(seed):
    prior = dist.MixtureSameFamily(dist.Categorical(np.array([0.01, 0.99])), dist.Normal(0.0, np.array([1e-6, 100.0])))
    probability = special.expit(-np.log(99) + stats.norm.logpdf(1) - stats.norm.logpdf(1, 0, 100))
    draws = sample_posterior(build_scalar_model(lambda b: dist.Normal(b, 1), prior, np.ones(1)), seed=seed)["b"]
    assert_moments(np.abs(draws) < 1e-5, probability, (probability * (1 - probability)) ** 0.5)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["poisson", "logit"])
def test_the_shoulder_of_a_narrow_cauchy_prior_gets_its_mass(family):
    x = np.tile([0.0, 1.0], 20)
    y = np.r_[np.tile([1, 0], 7), np.tile([2, 1], 5), np.tile([0, 1], 2), np.tile([2, 0], 6)]

    def build_likelihood(eta):
        return dist.Poisson(jnp.exp(eta)) if family == "poisson" else dist.Binomial(3, logits=eta)

    def define_model():
        eta = sample("a", dist.Normal(0, 2)) + sample("b", dist.Cauchy(0, 1e-3)) * x
        sample("y", build_likelihood(eta), obs=y)

    a, t = np.meshgrid(np.linspace(-3, 2, 101), np.linspace(-9, 9, 901))
    b = 1e-3 * np.sinh(t)  # The Cauchy density of b is proportional to 1 / cosh(t) in t.
    log_likelihood = np.asarray(build_likelihood(a[..., None] + b[..., None] * x).log_prob(y), float).sum(-1)
    mass = np.exp(log_likelihood - a**2 / 8) / np.cosh(t)
    probability = np.average(np.abs(b) > 0.1, weights=mass)
    assert 0.05 < probability < 0.95
    draws = sample_posterior(jg.Model(define_model))["b"]
    assert_moments(np.abs(draws) > 0.1, probability, (probability * (1 - probability)) ** 0.5)


@pytest.mark.slow
def test_modes_that_are_not_permutations_are_named_beside_label_switching():
    noise = np.random.default_rng(0).normal(size=20)
    data = np.r_[noise - 6, noise[:10], -noise[:10], 6.02 - noise]

    def define_model():
        components = dist.Normal(sample("mu", dist.Normal(0, 10).expand([2])), 1.0)
        sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), components), obs=data)

    with pytest.warns(jg.ConvergenceWarning, match="One cause is label switching.* in 2 separate regions"):
        sample_posterior(jg.Model(define_model))


@pytest.mark.slow
def test_the_warning_names_the_modes_of_an_unbounded_count():
    data = np.r_[np.full(12, 5.0), np.full(12, 9000.0)]
    with pytest.warns(jg.ConvergenceWarning, match=r"2 separate regions.*b = 9000 \+-"):
        sample_posterior(
            build_scalar_model(lambda b: dist.StudentT(3, b, 2), dist.Geometric(1e-4), data), warmup=640, draws=200
        )


@pytest.mark.thorough
def test_a_flat_ordered_vector_of_large_values_is_proper():
    prior = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
    draws = sample_posterior(
        build_scalar_model(lambda b: dist.Normal(b, 3), prior, np.array([100.0, 200.0])), draws=1500
    )["b"]
    assert_moments(draws, [100, 200], [3, 3])


def build_model_and_jump():
    """Return a location model with two modes, and the jump fitted to it."""
    model = build_scalar_model(lambda b: dist.Cauchy(b, 0.5), dist.Normal(1.0, 4.0), np.array([-3.0, 4.0]))
    plan = jg.plan(model)
    rng = np.random.default_rng(0)
    tracker = ModeTracker(plan, rng)
    tracker.search_modes(draw_initial_values(plan, rng, 16))
    return model, tracker.jump


@pytest.mark.thorough
def test_the_jump_keeps_the_posterior_and_a_broken_one_does_not(monkeypatch):
    model, jump = build_model_and_jump()
    jg.testing.assert_invariant(model, jump)
    monkeypatch.setattr(StudentMixture, "compute_log_density", lambda self, position: 0.0 * position.sum())
    with pytest.raises(AssertionError, match="does not keep"):
        jg.testing.assert_invariant(model, jump)


def test_mass_bounds_enclose_the_mass_of_each_component():
    weights = np.array([0.999, 0.001])
    scales = np.array([0.1, 30.0])
    centers = np.array([0.0, 1000.0])

    def define_model():
        components = dist.Normal(centers[:, None], scales[:, None]).expand([2, 3]).to_event(1)
        sample("w", dist.MixtureSameFamily(dist.Categorical(weights), components))

    draws = (
        np.random.default_rng(0).normal(size=(2, 4, 64, 3)) * scales[:, None, None, None] + centers[:, None, None, None]
    )
    draws = draws.reshape(8, 64, 3).astype(np.float32)
    groups = cluster_chains(draws)
    assert [list(group) for group in groups] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    chains = EvaluatedChains(BatchedDensity(jg.plan(jg.Model(define_model)), ["w"]), {"w": draws})
    for group, weight in zip(groups, weights, strict=True):
        bounds = chains.bound_mass(group)
        assert np.log(weight) - 3 < bounds.lower < np.log(weight) < bounds.upper < np.log(weight) + 3


def define_mixture(prior_means):
    weights = sample("weights", dist.Dirichlet(np.ones(2)))
    components = dist.Normal(
        sample("mu", dist.Normal(np.array(prior_means), 20)), sample("sd", dist.HalfNormal(2).expand([2]))
    )
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=TWO_CLUSTERS)


def define_separate_components(prior_means):
    weight = sample("weight", dist.Beta(2, 2))
    locations = jnp.stack(
        [sample(name, dist.Normal(x, 20)) for name, x in zip(["left", "right"], prior_means, strict=True)]
    )
    sample(
        "y",
        dist.MixtureSameFamily(dist.Categorical(jnp.stack([weight, 1 - weight])), dist.Normal(locations)),
        obs=TWO_CLUSTERS,
    )


def define_product(prior_means):
    sample("y", dist.Normal(sample("a", dist.Normal(prior_means[1], 5)) * sample("b", dist.Normal(0, 5)), 1), obs=9.0)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("define_model", "centers", "expected"),
    [
        (
            define_mixture,
            {"weights": [[0.5, 0.5]] * 2, "mu": [[0, 30], [30, 0]], "sd": [[1, 1], [1, 1]]},
            "label switching",
        ),
        (define_separate_components, {"weight": [0.45, 0.55], "left": [0, 30], "right": [30, 0]}, "label switching"),
        (define_product, {"a": [3, -3], "b": [3, -3]}, "sign switching"),
    ],
)
def test_a_symmetry_is_claimed_only_where_the_density_is_invariant(define_model, centers, expected):
    rng = np.random.default_rng(0)
    draws = {site: np.array(x)[:, None] + rng.normal(0, 0.05, (2, 16, *np.shape(x)[1:])) for site, x in centers.items()}
    if "weights" in draws:
        draws["weights"] /= draws["weights"].sum(-1, keepdims=True)

    def find_symmetry(prior_means):
        return classify_chains(BatchedDensity(jg.plan(jg.Model(define_model, prior_means)), list(draws)), draws)[0]

    assert expected in find_symmetry([0.0, 0.0]).describe_cause()
    assert find_symmetry([0.0, 1.0]) is None


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("likelihood", "prior", "data"),
    mark_slow_after(
        2,
        [
            (lambda b: dist.Normal(0, b), FLAT_POSITIVE, np.ones(1)),
            (build_logit, FLAT_POSITIVE, np.ones(5)),
            (lambda b: dist.Normal(jnp.tanh(b), 1), FLAT, np.ones(3)),
            (lambda b: dist.NegativeBinomial2(3.0, b), FLAT_POSITIVE, np.array([2, 3, 4, 1, 5])),
            (lambda b: dist.Poisson(b), dist.Gamma(1.0, 1.0).mask(False), np.zeros(0, int)),
        ],
    ),
)
def test_an_improper_posterior_raises(likelihood, prior, data):
    with pytest.raises(jg.ModelError, match="improper: its density does not decay as b increases"):
        sample_posterior(build_scalar_model(likelihood, prior, data))


def test_a_flat_scale_with_enough_data_is_proper_at_any_magnitude():
    data = 1e14 * np.array([1.0, -2.0, 0.5, 1.5, -1.0, 0.3])
    draws = sample_posterior(build_scalar_model(lambda b: dist.Normal(0, b), FLAT_POSITIVE, data))["b"].astype(float)
    assert_moments(np.sum(data**2) / draws**2, 5, 10**0.5)  # It is chi-squared with 5 degrees of freedom.


@pytest.mark.slow
def test_mass_beyond_float32_raises():
    with pytest.raises(jg.ModelError, match="too wide for floating point"):
        sample_posterior(
            build_scalar_model(lambda b: dist.Normal(jnp.tanh(b), 1), dist.LogNormal(0.0, 200.0), np.ones(1))
        )


@pytest.mark.slow
def test_a_density_with_no_reverse_mode_derivative_is_searched():
    def compute_log_density(values):
        x = jax.lax.while_loop(
            lambda carry: carry[1] < 1, lambda carry: (carry[0] + 1, carry[1] + 1), (values["x"], 0)
        )[0]
        return jnp.logaddexp(-((x - 1) ** 2) / 2, np.log(3) - (x - 41) ** 2 / 2)

    draws = sample_posterior(jg.Density({"x": 0.0}, compute_log_density))["x"]
    assert_moments(draws, 30, (1 + 40**2 * 3 / 16) ** 0.5)


@pytest.mark.thorough
def test_mixture_weights_are_normalized_as_numpyro_does():
    def define_model():
        mixing = dist.Categorical(probs=sample("w", dist.Gamma(2.0, 1.0).expand([2])), validate_args=False)
        sample("y", dist.MixtureSameFamily(mixing, dist.Normal(np.array([0.0, 30.0]), 1.0)), obs=TWO_CLUSTERS)

    total = sample_posterior(jg.Model(define_model))["w"].sum(-1)
    assert_moments(total, 4, 2)  # The sum is independent of the proportions.


def test_categorical_probabilities_that_do_not_sum_to_one_raise():
    with pytest.raises(jg.ModelError, match="probs of y do not sum to 1"):
        jg.plan(build_scalar_model(lambda b: dist.Categorical(probs=b), dist.Gamma(2.0, 1.0).expand([2])))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", mark_slow_after(4, range(16)))
def test_generated_models_match_quadrature(seed):
    outcome = differential_test.check_case(seed)
    assert outcome.status is not differential_test.Status.INCORRECT, outcome.detail
    # NUTS diverges on the curved ridge of model 12.
    assert outcome.status is differential_test.Status.CORRECT or seed == 12, outcome.detail
