"""Tests of the updates that the planner chooses, the reasons that it gives, and `Plan.conditional`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.special import ndtr
from numpyro.contrib.control_flow import scan
from support import Y, build_scalar_model, get_update_titles

import jaxgibbs as jg
from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families import binomial
from jaxgibbs.graph.links import Link
from jaxgibbs.graph.program import build_program
from jaxgibbs.planner.cutpoints import reparameterize_cutpoints
from jaxgibbs.planner.markov_blanket import MarkovBlanket
from jaxgibbs.planner.rules.conjugate import build_conjugate_kernel
from jaxgibbs.planner.rules.ffbs import build_ffbs_kernel
from jaxgibbs.planner.rules.wishart import build_wishart_kernel

X = np.array([[1, -2.0], [1, -1], [1, 1], [1, 2]])
GROUP = np.array([0, 1, 1, 2])


def define_hierarchy(y=Y):
    beta = numpyro.sample("beta", dist.Normal(0.5, 2.5).expand([2]))
    sd = numpyro.sample("sd", dist.HalfNormal(1.0))
    u = numpyro.sample("u", dist.Normal(0.0, sd).expand([3]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta + u[GROUP]), obs=y)


def test_a_plan_prints_each_block_with_its_update_and_reason():
    template = "b   Gaussian block   y: {}; alternated with a marginal move (HMC)"
    assert str(jg.plan(build_scalar_model())) == template.format("Polya-Gamma")
    assert str(jg.plan(build_scalar_model(lambda b: dist.Bernoulli(ndtr(b))))) == template.format("Albert-Chib")


def test_sites_of_one_affine_predictor_form_one_block():
    def define_model():
        intercept = numpyro.sample("intercept", dist.ImproperUniform(dist.constraints.real, (), ()))
        first = numpyro.sample("first", dist.MultivariateNormal(jnp.ones(2), jnp.array([[2.0, 1], [1, 3]])))
        with numpyro.plate("columns", 2), numpyro.plate("groups", 3):
            slopes = numpyro.sample("slopes", dist.Normal(first, 0.7))
        compute_slope_term = jax.jit(lambda slopes: jnp.einsum("ij,ij->i", X, slopes[GROUP]))
        with numpyro.plate("rows", 4):
            eta = intercept + X @ first + compute_slope_term(slopes) + np.arange(4)
            numpyro.sample("y", dist.Binomial(3, probs=1 / (1 + jnp.exp(-eta))), obs=Y)

    assert (
        str(jg.plan(jg.Model(define_model), fallback=False))
        == "intercept, first, slopes   Gaussian block   y: Polya-Gamma; alternated with a marginal move (HMC)"
    )


@pytest.mark.parametrize(
    ("likelihood", "reason"),
    [
        (lambda b: dist.Bernoulli(0.5 * jax.nn.sigmoid(b)), "y: its probability is not a logistic or normal CDF"),
        (lambda b: dist.Bernoulli(logits=jnp.clip(b, -50, 50)), "y: b reaches it through m.., which is not affine"),
        (lambda b: dist.Normal(b, jnp.exp(b)), "y: its scale depends on b"),
        (lambda b: dist.Normal(b, 1.0).mask(b > -9), "y: its mask or weight depends on b"),
        (lambda b: dist.TruncatedCauchy(b, 1.0, low=-3.0), "y: LeftTruncatedDistribution has a Gaussian form only"),
        (lambda b: dist.Poisson(jax.nn.softplus(b)), "y: its rate has no log link"),
        (lambda b: type("Mine", (dist.Normal,), {})(b, 1.0), "y: Mine has no Gaussian form"),
    ],
)
def test_an_unsupported_likelihood_falls_back_with_a_reason(likelihood, reason):
    model = build_scalar_model(likelihood)
    assert get_update_titles(jg.plan(model)) == {"b": "slice"}
    with pytest.raises(jg.ModelError, match=rf"b has no Gibbs update \({reason}"):
        jg.plan(model, fallback=False)


def sample_scale():
    return numpyro.sample("scale", dist.HalfNormal(1.0))


def define_smoothing():
    def step(level, observation):
        numpyro.sample("y", dist.Normal(level, 1.0), obs=observation)
        return 0.7 * level + 0.3 * observation, None

    scan(step, numpyro.sample("start", dist.Normal()), Y * 1.0)


def define_gaussian_process():
    covariance = sample_scale() * np.exp(-np.abs(X[:, 1:] - X[:, 1])) + np.eye(4)
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(4), covariance), obs=Y * 1.0)


def define_random_walk():
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.GaussianRandomWalk(sample_scale(), 4))), obs=Y)


def define_nonlinear_regression():
    numpyro.sample("y", dist.Normal(jnp.tanh(numpyro.sample("b", dist.Normal())), sample_scale()), obs=Y)


def define_product_with_nonlinear_term():
    effects = sample_scale() * numpyro.sample("z", dist.Normal().expand([4]))
    numpyro.sample("y", dist.Normal(effects + jnp.sin(numpyro.sample("b", dist.Normal()))), obs=Y)


def define_rate_with_two_children():
    rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    numpyro.sample("y", dist.Poisson(rate), obs=Y)
    numpyro.sample("w", dist.Gumbel(rate), obs=1.0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (define_smoothing, "y: start reaches it through a scan whose carry depends on both itself and a latent site"),
        (define_gaussian_process, "y: its covariance matrix depends on scale"),
        (define_random_walk, "level: GaussianRandomWalk has no Gaussian form"),
        (
            define_nonlinear_regression,
            "y: b reaches it through tanh, which is not affine; scale: it shares the factor y with b, which falls back",
        ),
        (define_product_with_nonlinear_term, "y: b reaches it through sin, which is not affine"),
        (define_rate_with_two_children, "w: Gumbel has no Gaussian form"),
        (
            lambda: numpyro.sample("y", dist.Poisson(sample_scale()), obs=Y),
            "scale: its HalfNormal prior is not conjugate to y",
        ),
    ],
)
def test_a_reason_names_the_factor_that_blocks_the_update(function, expected):
    assert [update.reason for update in jg.plan(jg.Model(function)).updates] == [expected]


@pytest.mark.parametrize(
    ("build_kernel", "prior", "expected"),
    [
        (build_conjugate_kernel, dist.Normal(), "b: its prior is not a Gamma"),
        (build_conjugate_kernel, dist.Gamma(2.0), "y: it is not conjugate to the prior of b"),
        (build_wishart_kernel, dist.Gamma(2.0), "b: its prior is not an unmasked, unweighted Wishart"),
        (
            lambda structure, site: build_ffbs_kernel(MarkovBlanket.from_sites(structure, [site])),
            dist.Bernoulli(0.5),
            "b: the connected elements are few enough to enumerate",
        ),
    ],
)
def test_a_rule_rejects_with_a_reason(build_kernel, prior, expected):
    with pytest.raises(UnsupportedBlockError, match=expected):
        build_kernel(build_scalar_model(dist.Normal, prior).read_structure(), "b")


@pytest.mark.parametrize("cutpoint_count", [1, 3])
@pytest.mark.parametrize("support_name", ["ordered_vector", "positive_ordered_vector", "real_vector"])
def test_flat_cutpoints_get_a_location_only_if_their_sole_constraint_is_the_ordering(support_name, cutpoint_count):
    prior = dist.ImproperUniform(getattr(dist.constraints, support_name), (), (cutpoint_count,))
    model = build_scalar_model(lambda b: dist.OrderedLogistic(0.0, b), prior, np.arange(cutpoint_count + 1))
    expected = ["b[0]"] if support_name == "ordered_vector" else []
    assert reparameterize_cutpoints(model.read_structure(), ["b"]).location_sites == expected


def test_a_latent_weight_is_in_the_markov_blanket():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        with numpyro.handlers.scale(scale=jax.nn.sigmoid(b)):
            numpyro.sample("y", dist.Normal(0.0, 1.0), obs=3.0)

    assert get_update_titles(jg.plan(jg.Model(define_model))) == {"b": "slice"}


def test_a_factor_keeps_a_site_out_of_the_block():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("c", dist.Normal(b))
        numpyro.factor("penalty", -jnp.abs(b))

    assert get_update_titles(jg.plan(jg.Model(define_model))) == {"b": "slice", "c": "predictive"}


def test_sites_that_share_no_factor_get_separate_blocks():
    def define_model():
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("a", dist.Normal())), obs=Y)
        numpyro.sample("z", dist.Normal(numpyro.sample("b", dist.Normal())), obs=2.0)

    assert [update.sites for update in jg.plan(jg.Model(define_model)).updates] == [("a",), ("b",)]


def test_a_form_that_contradicts_the_density_is_rejected(monkeypatch):
    monkeypatch.setattr(binomial, "_find_binomial_link", lambda factor: Link("probit", factor.parameters["logits"]))
    assert "y: its density is not what its form implies" in str(jg.plan(build_scalar_model()))


def test_other_sites_are_planned_given_a_user_update():
    model = jg.Model(define_hierarchy)
    plan = jg.plan(model, use=[jg.updates.nuts(model, "sd"), jg.updates.nuts(model, "beta")], fallback=False)
    assert get_update_titles(plan) == {"u": "Gaussian block", "sd": "NUTS", "beta": "NUTS"}
    with pytest.raises(jg.ModelError, match="sigma is not a latent site"):
        jg.updates.nuts(model, "sigma")
    with pytest.raises(jg.ModelError, match="sd has two updates"):
        jg.plan(model, use=[jg.updates.nuts(model, "sd")] * 2)


def test_probit_with_fractional_weights_says_that_it_has_no_augmentation():
    model = numpyro.handlers.scale(build_scalar_model(jg.Probit).function, 0.5)
    assert "marginal move only" in str(jg.plan(jg.Model(model, Y)))


def test_a_recognized_link_gets_its_stable_density():
    structure = build_scalar_model(lambda b: dist.Bernoulli(jax.nn.sigmoid(b)), y=np.array([1])).read_structure()
    density = build_program(families.analyze_factor(structure.factors["y"]).log_density)
    assert density({"b": jnp.float32(-60)})[0] == pytest.approx(-60)


def test_the_conditional_of_a_scalar():
    plan = jg.plan(build_scalar_model(lambda b: dist.Normal(np.arange(3) * b, 1.0), y=np.array([1.0, 1, 3])))
    conditional = plan.conditional("b", {})
    assert type(conditional) is dist.Normal
    assert (conditional.loc, conditional.scale) == pytest.approx((1.1667, 0.4082), abs=1e-4)


def test_the_conditional_of_a_vector_given_the_rest():
    def define_model():
        beta = numpyro.sample("beta", dist.Normal(np.array([1.0, -2]), np.array([0.5, 3])))
        shift = numpyro.sample("shift", dist.Normal())
        sigma = numpyro.sample("sigma", dist.Weibull(1.0, 2.0))
        numpyro.sample("y", dist.Normal(X @ beta + GROUP * shift, sigma), obs=Y * 2.0)

    plan = jg.plan(jg.Model(define_model))
    conditional = plan.conditional("beta", {"shift": 0.4, "sigma": 1.7})
    precision = np.diag([4, 1 / 9]) + X.T @ X / 1.7**2
    mean = np.linalg.solve(precision, [4, -2 / 9] + X.T @ (2 * Y - 0.4 * GROUP) / 1.7**2)
    np.testing.assert_allclose(conditional.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(conditional.precision_matrix, precision, rtol=1e-5, atol=1e-6)
    with pytest.raises(jg.ModelError, match="needs a value for sigma"):
        plan.conditional("beta", {"shift": 0.4})
    with pytest.raises(jg.ModelError, match="sigma has no closed-form conditional"):
        plan.conditional("sigma", {"shift": 0.4, "beta": np.zeros(2)})


@pytest.mark.thorough
def test_an_augmented_conditional_needs_a_seed_and_then_averages_to_the_known_precision():
    plan = jg.plan(build_scalar_model(prior=dist.Normal(2.0, 3.0)))
    with pytest.raises(jg.ModelError, match="Pass seed="):
        plan.conditional("b", {"b": 3.0})
    conditionals = [plan.conditional("b", {"b": 3.0}, seed=seed) for seed in range(300)]
    precisions = np.array([float(c.scale) ** -2 for c in conditionals])
    assert precisions.mean() == pytest.approx(1 / 9 + 4 * 0.150858, abs=4 * (4 * 0.0117424 / 300) ** 0.5)
    np.testing.assert_allclose([c.loc for c in conditionals] * precisions, 2 / 9 + 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("likelihood", "curvature"), [(lambda b: dist.Bernoulli(logits=b), 1 / 4), (jg.Probit, 2 / np.pi)]
)
def test_the_laplace_approximation_is_correct_when_the_mode_is_exactly_zero(likelihood, curvature):
    (block,) = jg.plan(build_scalar_model(likelihood, dist.Normal(0.0, 100.0), np.array([0, 1, 0, 1]))).updates
    assert abs(block.target.whitening.basis.item()) == pytest.approx((4 * curvature + 1e-4) ** -0.5, rel=1e-4)
