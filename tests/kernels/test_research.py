"""Tests of the extension interface: user conditionals, `Density`, registered families, scans and `assert_invariant`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import SCALAR_LOGIT_MOMENTS, assert_moments, build_scalar_model, get_update_titles, sample_posterior

import jaxgibbs as jg
from jaxgibbs.updates import conditional

COUNTS = np.array([0, 1, 5])


def define_normal_hierarchy(y):
    a = numpyro.sample("a", dist.Normal(1.0, 2.0))
    numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal(a, 1.0).expand([2])), 1.0), obs=y)


def make_b_conditional(y, sd=0.5**0.5):
    return lambda key, values: dist.Normal((values["a"] + y) / 2, sd)


@pytest.mark.thorough
def test_a_user_conditional_copies_its_data_and_other_sites_are_planned():
    y = np.array([3.0, -1.0])
    model = jg.Model(define_normal_hierarchy, y)
    plan = jg.plan(model, use=[conditional(model, "b", make_b_conditional(y))], fallback=False)
    y[:] = 100
    assert get_update_titles(plan) == {"a": "Gaussian block", "b": "by hand"}
    assert_moments(sample_posterior(plan, draws=400)["a"], 1, 0.8**0.5)


@pytest.mark.thorough
def test_a_distribution_of_scalars_gives_independent_elements():
    target = jg.Density({"x": np.zeros(2)})
    x = sample_posterior(jg.plan(target, use=[conditional(target, "x", lambda key, values: dist.Gamma(3.0, 2.0))]))["x"]
    assert abs(np.corrcoef(x.reshape(-1, 2).T)[0, 1]) < 0.05


@pytest.mark.thorough
def test_conditionals_alone_with_a_discrete_variable():
    """In this example of Casella and George (1992), the marginal of x is beta-binomial."""
    target = jg.Density({"x": 3, "p": 0.5})
    updates = [
        conditional(target, "x", lambda key, values: dist.Binomial(16, values["p"])),
        conditional(target, "p", lambda key, values: jax.random.beta(key, values["x"] + 2, 20 - values["x"])),
    ]
    x = sample_posterior(jg.plan(target, use=updates), chains=32, draws=2000)["x"]
    assert x.dtype.kind == "i"
    assert_moments(x, stats.betabinom.mean(16, 2, 4), stats.betabinom.std(16, 2, 4))


@pytest.mark.thorough
def test_sites_of_a_density_without_conditionals_fall_back():
    def compute_log_density(values):
        return 6 * jnp.log(values["s"]) - 2 * values["s"] - values["s"] * ((values["x"] - 3) ** 2).sum() / 2

    target = jg.Density(
        lambda key: {"s": jax.random.exponential(key), "x": jnp.zeros(2)},
        compute_log_density,
        {"s": dist.constraints.positive},
    )
    assert set(get_update_titles(jg.plan(target)).values()) == {"NUTS"}
    plan = jg.plan(target, use=[conditional(target, "x", lambda key, values: dist.Normal(3, values["s"] ** -0.5))])
    assert get_update_titles(plan)["s"] == "slice"
    assert_moments(sample_posterior(plan, draws=400)["s"], 3, 6**0.5 / 2)


@pytest.mark.thorough
def test_a_user_conditional_of_a_discrete_site():
    def define_model():
        k = numpyro.sample("k", dist.Bernoulli(0.3))
        mu = numpyro.sample("mu", dist.Normal(1.0, 2.0))
        numpyro.sample("y", dist.Normal(mu + 2 * k, 1.0), obs=4.0)

    def build_k_conditional(key, values):
        return dist.Bernoulli(logits=np.log(3 / 7) + 2 * (3 - values["mu"]))

    model = jg.Model(define_model)
    plan = jg.plan(model, use=[conditional(model, "k", build_k_conditional)], fallback=False)
    probability = 1 / (1 + 7 / 3 * np.exp(-0.8))
    assert_moments(sample_posterior(plan, draws=600)["k"], probability, (probability * (1 - probability)) ** 0.5)


@pytest.mark.parametrize(
    ("sites", "function", "message"),
    [
        ("c", None, "c is not a latent site. The model has a, b"),
        ("b", lambda key, values: jnp.zeros(3), r"shape \(3,\), but the site has \(2,\)"),
        ("a", lambda key, values: dist.Normal(values["b"]), r"shape \(2,\), but the site has \(\)"),
        ("a", lambda key, values: values["y"], "conditional of a failed with KeyError: 'y'"),
        ("a", lambda values: 0.0, "failed with TypeError"),
        ("a", lambda key, values: None, "returned NoneType"),
        (["a", "b"], lambda key, values: {"a": 0.0}, "a dict with a draw for each"),
    ],
)
def test_an_invalid_conditional_raises(sites, function, message):
    with pytest.raises(jg.ModelError, match=message):
        conditional(jg.Model(define_normal_hierarchy, np.zeros(2)), sites, function)


def test_an_invalid_density_raises():
    with pytest.raises(jg.ModelError, match="x needs a conditional"):
        jg.plan(jg.Density({"x": 0.0}))
    with pytest.raises(jg.ModelError, match="log_density is zero or NaN"):
        sample_posterior(jg.Density({"x": -1.0}, lambda values: jnp.log(values["x"])))
    with pytest.raises(jg.ModelError, match="density of s is zero"):
        sample_posterior(jg.Density({"s": 0.0}, lambda values: -values["s"], {"s": dist.constraints.positive}))
    with pytest.raises(jg.ModelError, match="s has a support but no starting value"):
        jg.Density({"x": 0.0}, supports={"s": dist.constraints.positive})


class Counts(dist.NegativeBinomialLogits):
    pass


def augment_counts(key, eta, value, total_count):
    return jg.random.polya_gamma(key, value + total_count, eta), (value - total_count) / 2


jg.families.register(Counts, predictor="logits", augment=augment_counts, name="my counts")


@pytest.mark.thorough
@pytest.mark.parametrize("moves", ["auto", "gibbs"])
def test_a_registered_family(moves):
    plan = jg.plan(build_scalar_model(lambda b: Counts(2.7, b), y=COUNTS), fallback=False)
    assert "y: my counts" in str(plan)
    assert_moments(sample_posterior(plan, moves=moves, draws=300)["b"], -0.2429, 0.4827)


@pytest.mark.thorough
def test_a_registered_family_in_a_hierarchy():
    def define_model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("s", dist.Weibull(1.0, 3.0))).expand([9]))
        numpyro.sample("y", Counts(2.7, u[np.array([0, 0, 4])] - 0.2), obs=COUNTS)

    plan = jg.plan(jg.Model(define_model), fallback=False)
    assert "y: my counts; u: 9 effects, eliminated" in str(plan)
    jg.testing.assert_invariant(plan, draws=10_000)


def test_a_registered_family_with_another_latent_parameter_falls_back():
    def define_model():
        size = numpyro.sample("size", dist.Gamma(2.0))
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", Counts(size, b), obs=COUNTS)

    assert "with only logits unknown" in str(jg.plan(jg.Model(define_model)))
    with pytest.raises(jg.ModelError, match="has no parameter mean"):
        jg.families.register(Counts, predictor="mean", augment=augment_counts, name="")


@pytest.mark.thorough
def test_a_random_scan_selects_one_update_with_the_given_probabilities():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Bernoulli(logits=b), obs=np.array([1, 1, 1, 0]))
        numpyro.sample("s", dist.Gamma(3.0, 2.0))

    posterior = sample_posterior(
        jg.plan(jg.Model(define_model), scan={"b": 3, "s": 1}), moves="gibbs", chains=16, draws=4000
    )
    b, s = (np.diff(posterior[site]) != 0 for site in "bs")
    assert (b != s).mean() > 0.999 and abs(b.mean() - 0.75) < 0.025
    assert_moments(posterior["b"], *SCALAR_LOGIT_MOMENTS)
    assert_moments(posterior["s"], 1.5, 0.75**0.5)
    for scan in {"b": 1}, {"b": 1, "s": 0}, {"b": 1, "s": 1, "t": 1}, "shuffled":
        with pytest.raises(jg.ModelError, match=r"scan|t is not"):
            jg.plan(jg.Model(define_model), scan=scan)


@pytest.mark.slow
def test_assert_invariant_accepts_correct_updates_and_rejects_incorrect_ones():
    y = np.array([3.0, -1.0])
    model = jg.Model(define_normal_hierarchy, y)
    jg.testing.assert_invariant(model, conditional(model, "b", make_b_conditional(y)))
    for function, message in [
        (make_b_conditional(y, sd=0.75), r"does not keep the posterior: b\["),
        (lambda key, values: values["b"], "never moved b"),
        (lambda key, values: jnp.log(values["b"]), "made b NaN"),
    ]:
        with pytest.raises(AssertionError, match=message):
            jg.testing.assert_invariant(model, conditional(model, "b", function))
    with pytest.raises(jg.ModelError, match="Too few prior draws"):
        jg.testing.assert_invariant(jg.Model(define_normal_hierarchy, y + 40))
    with pytest.raises(jg.ModelError, match="proper priors"):
        jg.testing.assert_invariant(build_scalar_model(prior=dist.ImproperUniform(dist.constraints.real, (), ())))


@pytest.mark.thorough
def test_a_user_update_class_is_tested_on_exact_draws():
    @jg.updates.pytree
    class RandomWalk(jg.updates.Update):
        step_size: float
        title = "random walk"
        sites = ("x",)

        def init(self, key, values):
            return ()

        def step(self, key, values, state):
            proposal_key, acceptance_key = jax.random.split(key)
            proposal = values["x"] + self.step_size * jax.random.normal(proposal_key)
            is_accepted = jax.random.exponential(acceptance_key) > (proposal**2 - values["x"] ** 2) / 2
            return {"x": jnp.where(is_accepted, proposal, values["x"])}, state

    target = jg.Density({"x": 0.0})
    exact = np.random.default_rng(0).normal(size=20_000)
    jg.testing.assert_invariant(target, RandomWalk(2.0), exact={"x": exact})
    with pytest.raises(AssertionError, match="does not keep"):
        jg.testing.assert_invariant(target, RandomWalk(2.0), exact={"x": 1.1 * exact})
    assert_moments(sample_posterior(jg.plan(target, use=[RandomWalk(2.4)]), draws=2000)["x"], 0, 1)
