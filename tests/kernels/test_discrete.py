"""Tests of the updates of discrete latent sites, against exact enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import workloads
from arviz_stats.base import array_stats
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats
from support import assert_moments, compute_grid_moments, sample_posterior

import jaxgibbs as jg
from jaxgibbs.kernels import spike_slab


def assert_means(draws, expected):
    x = np.moveaxis(np.asarray(draws, float), (0, 1), (-2, -1))
    error = np.nan_to_num(array_stats.mcse(x))
    assert np.all(error < 0.01 * (1 + x.std((-2, -1))))
    assert np.all(np.abs(x.mean((-2, -1)) - expected) < 4.5 * error + 3e-4)


def compute_exact_means(function, radices):
    """Return each site's mean under NumPyro's density. `radices` maps a site to its shape and number of values."""
    sizes = [int(np.prod(shape)) for shape, _ in radices.values()]
    ranges = [range(radix) for size, (_, radix) in zip(sizes, radices.values(), strict=True) for _ in range(size)]
    states = np.split(np.array(list(itertools.product(*ranges))), np.cumsum(sizes)[:-1], axis=1)
    values = {site: x.reshape(-1, *shape) for x, (site, (shape, _)) in zip(states, radices.items(), strict=True)}
    log_masses = jax.jit(jax.vmap(lambda values: log_density(function, (), {}, values)[0]))(values)
    return {site: np.average(x, 0, special.softmax(np.asarray(log_masses, float))) for site, x in values.items()}


def assert_matches_enumeration(function, radices, expected_reason):
    plan = jg.plan(jg.Model(function), fallback=False)
    assert expected_reason in str(plan)
    posterior = sample_posterior(plan, chains=64, draws=1000)
    for site, mean in compute_exact_means(function, radices).items():
        assert_means(posterior[site], mean)
    return posterior


def test_a_site_without_data_is_drawn_from_its_prior():
    posterior = sample_posterior(jg.Model(lambda: numpyro.sample("k", dist.DiscreteUniform(3, 5))))
    table = posterior.probabilities("k")
    assert list(table.columns) == [3, 4, 5]
    np.testing.assert_allclose(table.loc["k"], 1 / 3, atol=0.02)


def test_the_sprinkler_network():
    def define_model():
        cloudy = numpyro.sample("cloudy", dist.Bernoulli(0.5))
        sprinkler = numpyro.sample("sprinkler", dist.Bernoulli(jnp.where(cloudy, 0.1, 0.5)), obs=1)
        rain = numpyro.sample("rain", dist.Bernoulli(jnp.array([0.2, 0.8])[cloudy]))
        numpyro.sample("wet", dist.Bernoulli(jnp.array([[0, 0.9], [0.9, 0.99]])[sprinkler, rain]), obs=1)

    assert_means(
        assert_matches_enumeration(define_model, {"cloudy": ((), 2), "rain": ((), 2)}, "4 joint states")["rain"], 0.3204
    )


def test_a_deterministic_copy_is_updated_jointly_with_its_parent():
    def define_model():
        a = numpyro.sample("a", dist.Bernoulli(0.7))
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Bernoulli(1.0 * a))), obs=0.5)

    posterior = sample_posterior(jg.Model(define_model), chains=8, draws=2000)
    np.testing.assert_array_equal(posterior["a"], posterior["b"])
    np.testing.assert_allclose(posterior["a"].mean(1), 0.7, atol=0.05)


def test_impossible_evidence_raises_and_a_constant_site_converges():
    def define_model(observations):
        a = numpyro.sample("a", dist.Bernoulli(0.7))
        numpyro.sample("b", dist.Bernoulli(1.0 * a), obs=1)
        numpyro.sample("c", dist.Categorical(jnp.eye(2)[a]), obs=observations)

    assert sample_posterior(jg.Model(define_model, 1))["a"].all()
    with pytest.raises(jg.ModelError, match=r"The density of [bc] is zero"):
        sample_posterior(jg.Model(define_model, 0))


@pytest.mark.thorough
def test_a_network_in_a_plate_is_drawn_for_all_rows_in_parallel():
    def define_model():
        with numpyro.plate("rows", 3):
            a = numpyro.sample("a", dist.Bernoulli(0.3))
            b = numpyro.sample("b", dist.Categorical(np.array([0.5, 0.2, 0.3])))
            either = numpyro.sample("either", dist.Bernoulli(1.0 * (a + b > 0)))
            numpyro.sample("y", dist.Normal(either + 0.5 * b, 0.8), obs=np.array([0.1, 1.0, 2.2]))

    assert_matches_enumeration(
        define_model, {"a": ((3,), 2), "b": ((3,), 3), "either": ((3,), 2)}, "12 joint states, 3 in parallel"
    )


def make_ring_model(constrained_count):
    def define_model():
        spins = numpyro.sample("spins", dist.Bernoulli(np.linspace(0.2, 0.7, 15)))
        numpyro.factor("coupling", 0.8 * (spins == jnp.roll(spins, 1)))
        numpyro.factor("ties", jnp.where(spins[: constrained_count - 1] == spins[1:constrained_count], 0, -jnp.inf))

    return define_model


@pytest.mark.thorough
def test_a_ring_is_colored_and_its_constrained_elements_are_blocked():
    assert_matches_enumeration(make_ring_model(3), {"spins": ((15,), 2)}, "8 joint states, in 3 colors")


def test_too_many_constrained_elements_raise():
    with pytest.raises(jg.ModelError, match="Zero probabilities link 14 elements of spins"):
        jg.plan(jg.Model(make_ring_model(14)))


def test_a_row_that_depends_on_every_element():
    def define_model():
        indicators = numpyro.sample("flags", dist.Bernoulli(0.3).expand([13]))
        numpyro.sample("y", dist.Normal(indicators @ np.linspace(-1, 2, 13), 1.5), obs=5.0)

    assert_matches_enumeration(define_model, {"flags": ((13,), 2)}, "2 states, in 13 colors")


TRANSITION = jnp.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.4, 0.0, 0.6]])
MEANS = jnp.array([-1.0, 0.5, 2.0])
SERIES = np.array([-0.8, 0.1, 1.9, 2.4, -1.2, 0.7])


def step(previous, observation):
    state = numpyro.sample("state", dist.Categorical(TRANSITION[previous]))
    numpyro.sample("y", dist.Normal(MEANS[state], 1.1), obs=observation)
    return state, None


@pytest.mark.thorough
def test_a_hidden_markov_model_written_with_scan():
    def define_model():
        scan(step, numpyro.sample("first", dist.Categorical(np.array([0.5, 0.2, 0.3]))), SERIES)

    assert_matches_enumeration(
        define_model,
        {"first": ((), 3), "state": ((6,), 3)},
        "forward filtering, backward sampling; 3 states, 1 of up to 7",
    )


@pytest.mark.thorough
def test_hidden_markov_models_of_different_lengths_written_as_loops():
    def define_model():
        for name, series in {"a": SERIES[:4], "b": SERIES[3:]}.items():
            state = 1
            for time, observation in enumerate(series):
                with numpyro.handlers.scope(prefix=f"{name}{time}"):
                    state, _ = step(state, observation)

    assert_matches_enumeration(
        define_model, {f"{name}/state": ((), 3) for name in ("a0", "a1", "a2", "a3", "b0", "b1", "b2")}, "hidden Markov"
    )


@pytest.mark.thorough
def test_series_of_one_site_are_packed_into_shared_columns():
    is_series_start = np.array([1, 0, 0, 0, 1, 0, 1, 1, 0], bool)

    def define_model():
        states = numpyro.sample("states", dist.Bernoulli(0.4).expand([9]))
        numpyro.factor(
            "moves", jnp.where(is_series_start[1:], 0, jnp.array([[0.3, -1.0], [0.2, 1.1]])[states[:-1], states[1:]])
        )
        numpyro.sample("y", dist.Normal(states), obs=np.sin(np.arange(9)))

    assert_matches_enumeration(define_model, {"states": ((9,), 2)}, "hidden Markov")


@pytest.mark.thorough
def test_an_unbounded_count():
    observations = np.array([[3, 40], [5, 52]])

    def define_model():
        total = numpyro.sample("total", dist.Poisson(np.array([6.0, 80.0])))
        numpyro.sample("y", dist.Binomial(total, 0.6).expand([2, 2]), obs=observations)

    plan = jg.plan(jg.Model(define_model), fallback=False)
    totals = np.arange(300)[:, None]
    assert "windows of 16 values, 2 in parallel" in str(plan)
    mass = special.softmax(
        stats.poisson.logpmf(totals, [6, 80]) + sum(stats.binom.logpmf(y, totals, 0.6) for y in observations), 0
    )
    mean = (mass * totals).sum(0)
    assert_moments(sample_posterior(plan, draws=600)["total"], mean, np.sqrt((mass * (totals - mean) ** 2).sum(0)))


@pytest.mark.thorough
@pytest.mark.parametrize(("subdivision_count", "expected_reason"), [(1, "112 states"), (12, "windows of 64 values")])
def test_the_change_point_of_the_coal_mining_disasters(subdivision_count, expected_reason):
    function, (y,) = workloads.WORKLOADS["coal_change"]()
    y = np.random.default_rng(0).multinomial(y, np.ones(subdivision_count) / subdivision_count).ravel()
    plan = jg.plan(jg.Model(function, y), fallback=False)
    years = np.arange(len(y))
    assert expected_reason in str(plan)
    counts_before = np.cumsum(y) - y
    gamma_posteriors = (counts_before + 1, years + 0.5), (y.sum() - counts_before + 1, len(y) - years + 0.5)
    mass = special.softmax(sum(special.gammaln(shape) - shape * np.log(rate) for shape, rate in gamma_posteriors))
    posterior = sample_posterior(plan, chains=32, draws=800)
    assert_moments(posterior["change"], mass @ years, np.sqrt(mass @ (years - mass @ years) ** 2))
    assert_means(posterior["rate"], [mass @ (shape / rate) for shape, rate in gamma_posteriors])


SPIKE_SLAB_PARAMETERIZATIONS = {
    "product": lambda indicators: (
        indicators * numpyro.sample("beta", dist.Normal(0.0, 0.7).expand(indicators.shape)),
        0.0,
    ),
    "where": lambda indicators: (
        jnp.where(indicators, 0.7 * numpyro.sample("beta", dist.Normal().expand(indicators.shape)), 0),
        0.0,
    ),
    "two scales": lambda indicators: (
        numpyro.sample("beta", dist.Normal(0.0, jnp.array([0.03, 0.7])[indicators])),
        0.03,
    ),
}


@pytest.mark.parametrize(("parameterization", "max_batch_size"), [("product", 24), ("where", 4), ("two scales", 4)])
@pytest.mark.slow
def test_inclusion_probabilities_on_the_crime_data(parameterization, max_batch_size, monkeypatch):
    monkeypatch.setattr(spike_slab, "_MAX_BATCH_SIZE", max_batch_size)
    X, y = workloads.WORKLOADS["crime_selection"]()[1]
    X = X[:, :10] + np.float32(3)
    y = y + 2
    inclusion_probabilities = np.linspace(0.2, 0.6, 10)
    spike_sds = []

    def define_model():
        beta, spike_sd = SPIKE_SLAB_PARAMETERIZATIONS[parameterization](
            numpyro.sample("included", dist.Bernoulli(inclusion_probabilities))
        )
        spike_sds.append(spike_sd)
        eta = numpyro.sample("intercept", dist.Normal(1.0, 5.0)) + X @ numpyro.deterministic("effect", beta)
        numpyro.sample("y", dist.Normal(eta, 0.6), obs=y)

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert "spike and slab   included: beta integrated out" in str(plan)
    states = np.array(list(itertools.product([0, 1], repeat=10)))
    variances = np.where(states, 0.7, spike_sds[0]) ** 2
    covariances = np.einsum("ij,sj,kj->sik", X, variances, X, dtype=float) + 25 + 0.36 * np.eye(len(y))
    solutions = np.linalg.solve(covariances, y - 1.0)
    mass = special.softmax(
        stats.bernoulli.logpmf(states, inclusion_probabilities).sum(1)
        - (solutions @ (y - 1.0) + np.linalg.slogdet(covariances)[1]) / 2
    )
    posterior = sample_posterior(plan, chains=64, draws=1500)
    assert_means(posterior["included"], mass @ states)
    assert_means(posterior["effect"], mass @ (variances * (solutions @ X)))
    np.testing.assert_allclose(posterior.probabilities("included")[1], posterior["included"].mean((0, 1)))


def define_symmetric_mixture(y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 3.0).expand([2]))
    assignment = numpyro.sample("label", dist.Bernoulli(0.5).expand([len(y)]))
    numpyro.sample("y", dist.Normal(mu[assignment], 0.5), obs=y)


@pytest.mark.thorough
def test_label_switching_is_reported_and_sorted_means_are_correct():
    y = np.r_[np.linspace(-3, -2, 10), np.linspace(2, 4, 20)]
    with pytest.warns(jg.ConvergenceWarning, match="label switching: the chains disagree on which component of mu"):
        posterior = sample_posterior(jg.Model(define_symmetric_mixture, y))
    assert posterior.warmup + posterior.draw_count < 1000
    precision = 1 / 9 + np.array([10, 20]) / 0.25
    assert_moments(np.sort(posterior["mu"]), np.array([-25, 60]) / 0.25 / precision, precision**-0.5)


def test_a_class_that_can_be_empty_needs_a_proper_prior():
    def define_model():
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (2,), ()))
        numpyro.sample("y", dist.Normal(mu[numpyro.sample("label", dist.Bernoulli(0.5).expand([6]))]), obs=SERIES)

    with pytest.raises(jg.ModelError, match=r"improper: mu\[1\] has a flat prior, and its class can be empty"):
        jg.plan(jg.Model(define_model))


def test_an_assignment_that_can_index_out_of_bounds_raises():
    def define_model():
        mu = numpyro.sample("mu", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(mu[numpyro.sample("label", dist.Categorical(np.ones((6, 3)) / 3))]), obs=SERIES)

    with pytest.raises(jg.ModelError, match="y uses the index 2, but mu has 2 entries"):
        jg.Model(define_model)


def test_a_latent_multinomial_raises():
    def define_model():
        numpyro.sample("y", dist.Normal(numpyro.sample("n", dist.Multinomial(5, np.ones(6) / 6))), obs=SERIES)

    with pytest.raises(jg.ModelError, match="The elements of n must add up"):
        jg.plan(jg.Model(define_model))


def test_a_binary_site_with_an_unbounded_site():
    def define_model():
        z = numpyro.sample("z", dist.Categorical(np.array([0.7, 0.3])))
        n = numpyro.sample("n", dist.Poisson(3.0))
        numpyro.sample("y", dist.Normal(n + 2 * z), obs=5.0)

    assert_matches_enumeration(define_model, {"z": ((), 2), "n": ((), 40)}, "windows of 16 values, in 2 colors")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "distribution",
    [dist.Exponential(1.0), dist.NegativeBinomialLogits(2.0, 0.3), dist.Categorical(logits=np.arange(3.0))],
)
def test_an_observation_that_depends_on_a_site_stays_in_its_support(distribution):
    def define_model():
        numpyro.sample("rest", distribution, obs=4 - numpyro.sample("k", dist.Binomial(6, 0.5)))

    k = np.array([x for x in range(7) if distribution.support(4 - x)])
    mass = special.softmax(stats.binom.logpmf(k, 6, 0.5) + np.asarray(distribution.log_prob(4 - k), float))
    assert_means(sample_posterior(jg.Model(define_model), draws=200)["k"], mass @ k)


@pytest.mark.thorough
def test_a_large_latent_trial_count():
    def define_model():
        b = numpyro.sample("b", dist.Normal(-2.2, 0.1))
        n = numpyro.sample("n", dist.Binomial(5000, 0.8))
        numpyro.sample("y", dist.Binomial(n, logits=b), obs=400)

    def compute_log_density(b):
        return stats.binom.logpmf(400, 5000, 0.8 * special.expit(b)) + stats.norm.logpdf(b, -2.2, 0.1)

    (mean,), (sd,) = compute_grid_moments(compute_log_density, np.linspace(-2.6, -1.8, 400))
    assert_moments(sample_posterior(jg.Model(define_model), chains=64, draws=800)["b"], mean, sd)


@pytest.mark.slow
def test_discrete_updates_use_the_current_cutpoints():
    y = np.array([0, 2, 1, 2, 2, 0])

    def define_model():
        cuts = numpyro.sample(
            "cuts", dist.TransformedDistribution(dist.Normal().expand([1]), dist.transforms.OrderedTransform())
        )
        numpyro.sample(
            "y", dist.OrderedLogistic(2.0 * numpyro.sample("z", dist.Bernoulli(0.5).expand([6])), cuts), obs=y // 2
        )

    def compute_log_density(cut):
        exceedance_probability = (special.expit(-cut) + special.expit(2 - cut)) / 2
        return 3 * np.log(exceedance_probability * (1 - exceedance_probability)) - cut**2 / 2

    assert_moments(
        sample_posterior(jg.Model(define_model), draws=400)["cuts"],
        *compute_grid_moments(compute_log_density, np.linspace(-5, 5, 200)),
    )


@pytest.mark.thorough
def test_no_row_is_assigned_to_a_component_whose_support_excludes_it():
    y = np.array([-2, -1.5, -1, -0.5, 0.3, 0.8, 2, 3])

    def define_model():
        w = numpyro.sample("w", dist.Dirichlet(np.ones(2)))
        mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
        components = [dist.Normal(mu), dist.Exponential(1.0)]
        numpyro.sample("y", dist.MixtureGeneral(dist.Categorical(w), components, support=dist.constraints.real), obs=y)

    def compute_log_density(w, mu):
        return sum(np.log(w * stats.norm.pdf(x, mu) + (1 - w) * stats.expon.pdf(x)) for x in y) - mu**2 / 8

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), moves="gibbs", draws=500)
    expected = compute_grid_moments(compute_log_density, np.linspace(0.0025, 0.9975, 200), np.linspace(-5, 4, 200))
    assert_moments(np.stack([posterior["w"][..., 0], posterior["mu"]], -1), *expected)


def test_zero_rates_constrain_their_indicators():
    def define_model():
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([14]))
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Poisson((z == jnp.roll(z, 1)) * jnp.exp(b)), obs=np.ones(14, int))

    with pytest.raises(jg.ModelError, match="Zero probabilities link 14 elements"):
        jg.plan(jg.Model(define_model))


@pytest.mark.thorough
def test_an_empty_site_and_a_childless_site_under_a_random_scan():
    def define_model():
        numpyro.sample("k", dist.DiscreteUniform(0, 3))
        empty = numpyro.sample("none", dist.Bernoulli(0.5).expand([0]))
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) + empty.sum()), obs=1.0)

    posterior = sample_posterior(jg.plan(jg.Model(define_model), scan="random"), draws=800)
    assert_means(posterior["k"], 1.5)
    assert_moments(posterior["b"], 0.5, 0.5**0.5)


@pytest.mark.thorough
def test_rates_with_a_site_each_are_conjugate():
    def define_model():
        early, late = (numpyro.sample(name, dist.Gamma(2.0, 1.5)) for name in ("early", "late"))
        rate = jnp.where(np.arange(4) < numpyro.sample("change", dist.DiscreteUniform(0, 3)), early, 2 * late)
        numpyro.sample("y", dist.Poisson(rate), obs=np.array([3, 1, 4, 2]))

    plan = jg.plan(jg.Model(define_model))
    log_masses = [stats.poisson.logpmf([3, 1, 4, 2], np.where(np.arange(4) < k, 0.7, 3.0)).sum() for k in range(4)]
    np.testing.assert_allclose(
        plan.conditional("change", {"early": 0.7, "late": 1.5}).probs, special.softmax(log_masses), rtol=1e-4
    )
    late = plan.conditional("late", {"early": 0.7, "change": 1})
    assert (late.concentration, late.rate) == pytest.approx((9, 7.5))
