"""Sites with mass closer to a boundary than float32 can represent, against closed forms with them integrated out."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import (
    assert_moments,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.model.transforms import build_bijection
from jaxgibbs.planner.rules.slice import build_slice_kernel

RNG = np.random.default_rng(0)
SUCCESSES = RNG.binomial(20, RNG.beta(1.0, 0.1, 60))
COUNTS = RNG.poisson(RNG.gamma(0.02, 100, 150))
CLASS_COUNTS = np.array([RNG.multinomial(30, RNG.dirichlet(np.full(5, 0.03))) for _ in range(40)])

# By name: the prior of x given a, the likelihood, the data, and their log-density with x integrated out.
CASES = {
    "beta": (
        lambda a: dist.Beta(1.0, a),
        lambda x: dist.Binomial(20, x),
        SUCCESSES,
        lambda a: stats.betabinom.logpmf(SUCCESSES[:, None], 20, 1.0, a),
    ),
    "gamma": (
        lambda a: dist.Gamma(a, 0.01),
        dist.Poisson,
        COUNTS,
        lambda a: stats.nbinom.logpmf(COUNTS[:, None], a, 0.01 / 1.01),
    ),
    "dirichlet": (
        lambda a: dist.Dirichlet(a * np.ones(5)),
        lambda x: dist.Multinomial(30, x),
        CLASS_COUNTS,
        lambda a: stats.dirichlet_multinomial.logpmf(CLASS_COUNTS[:, None], a[:, None] * np.ones(5), 30),
    ),
    "inverse gamma": (
        lambda a: dist.InverseGamma(a, 0.01),
        lambda x: dist.Poisson(1 / x),
        COUNTS,
        lambda a: stats.nbinom.logpmf(COUNTS[:, None], a, 0.01 / 1.01),
    ),
    "beta by slice sampling": (
        lambda a: dist.Beta(1.0, a),
        lambda x: dist.Binomial(20, x + 0 * x**2),
        SUCCESSES,
        lambda a: stats.betabinom.logpmf(SUCCESSES[:, None], 20, 1.0, a),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", mark_slow_after(2, CASES))
def test_latent_concentration_is_unbiased(name):
    build_prior, build_likelihood, data, log_likelihood = CASES[name]

    def define_model():
        a = numpyro.sample("a", dist.Exponential(1.0))
        x = numpyro.sample("x", build_prior(a).expand([len(data)]))
        numpyro.sample("y", build_likelihood(x), obs=data)

    model = jg.Model(define_model)
    plan = jg.plan(model, use=[build_slice(model, "x")] if name == "beta by slice sampling" else [])
    assert get_update_titles(plan)["x"] == ("slice" if name == "beta by slice sampling" else "conjugate")
    (mean,), (sd,) = compute_grid_moments(lambda a: log_likelihood(a).sum(0) - a, np.linspace(1e-4, 0.5, 5001))
    assert_moments(sample_posterior(plan, chains=32, warmup=1000, draws=6000, keep=["a"])["a"], mean, sd)


def build_slice(model, site):
    return build_slice_kernel(model.read_structure(), site, "slice", "requested")


@pytest.mark.thorough
@pytest.mark.parametrize("update", mark_slow_after(1, ["slice", "NUTS"]))
def test_fallback_weighs_both_ends_of_a_beta_equally(update):
    def define_model():
        p = numpyro.sample("p", dist.Beta(0.02, 0.02))
        numpyro.sample("y", dist.Normal((p - 0.5) ** 2, 10.0), obs=0.25)

    model = jg.Model(define_model)
    plan = jg.plan(model, use=[jg.updates.nuts(model, "p")] if update == "NUTS" else [])
    assert get_update_titles(plan) == {"p": update}
    draws = sample_posterior(plan, draws=3000)["p"]
    assert np.mean(draws > 0.5) == pytest.approx(0.5, abs=0.02)
    assert np.mean(draws > 1 - 1e-4) == pytest.approx(special.betainc(0.02, 0.02, 1e-4), abs=0.02)


@pytest.mark.slow
def test_a_partly_masked_prior_is_censored_in_its_other_rows():
    counts = np.r_[5, COUNTS]

    def define_model():
        prior = dist.Gamma(numpyro.sample("a", dist.Exponential(1.0)), 0.01).expand([len(counts)])
        numpyro.sample("y", dist.Poisson(numpyro.sample("x", prior.mask(np.arange(len(counts)) > 0))), obs=counts)

    (mean,), (sd,) = compute_grid_moments(lambda a: CASES["gamma"][3](a).sum(0) - a, np.linspace(1e-4, 0.5, 5001))
    assert_moments(
        sample_posterior(jg.Model(define_model), chains=32, warmup=1000, draws=6000, keep=["a"])["a"], mean, sd
    )


@pytest.mark.thorough
def test_a_hierarchy_inside_a_joint_block_preserves_the_mass_of_a_censored_scale():
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(10), 8)
    data = np.digitize(0.7 * rng.normal(size=10)[groups] + rng.logistic(size=80), [-1, 1])

    def define_model():
        sd = numpyro.sample("variance", dist.Gamma(0.01, 1.0)) ** 0.5
        effects = sd * numpyro.sample("z", dist.Normal().expand([10]))
        prior = dist.TransformedDistribution(dist.Normal(0, 2).expand([2]), dist.transforms.OrderedTransform())
        numpyro.sample("y", dist.OrderedLogistic(effects[groups], numpyro.sample("cuts", prior)), obs=data)

    # The likelihood is constant below 1e-6, so there the distribution function is that of the prior.
    draws = sample_posterior(jg.Model(define_model))["variance"]
    assert np.mean(draws < 1e-34) / np.mean(draws < 1e-6) == pytest.approx(1e-28**0.01, abs=0.025)


@pytest.mark.thorough
def test_results_that_a_censored_value_distorts_are_reported():
    def define_model(with_log_odds):
        p = numpyro.sample("p", dist.Beta(0.1, 0.1))
        numpyro.sample("y", dist.Binomial(10, p), obs=10)
        numpyro.deterministic("d", jax.scipy.special.logit(p) if with_log_odds else 3 * p)

    with pytest.raises(jg.ModelError, match="Many draws of p are at a floating-point limit"):
        sample_posterior(jg.Model(define_model, False)).log_evidence()
    with pytest.warns(jg.ConvergenceWarning, match="draws of p at a floating-point limit that distort d"):
        sample_posterior(jg.Model(define_model, True))


def test_simplex_map_matches_numpyro_and_inverts_at_small_values():
    structure = jg.Model(lambda: numpyro.sample("w", dist.Dirichlet(np.full(4, 0.1)))).read_structure()
    bijection = build_bijection(structure, ["w"])
    transform = dist.transforms.StickBreakingTransform()
    unconstrained = np.array([0.3, -1.2, 2.0], np.float32)
    values, log_jacobian = bijection.constrain_vector(unconstrained, {})
    np.testing.assert_allclose(values["w"], transform(unconstrained), rtol=1e-5)
    assert log_jacobian == pytest.approx(
        float(transform.log_abs_det_jacobian(unconstrained, transform(unconstrained))), rel=1e-5
    )
    unconstrained = np.array([30, -20, 25], np.float32)
    np.testing.assert_allclose(
        jax.device_get(bijection.unconstrain_values(bijection.constrain_vector(unconstrained, {})[0])),
        unconstrained,
        rtol=1e-5,
    )
