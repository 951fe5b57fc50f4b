"""Joint-distribution tests of further outcome families, discrete updates and joint blocks, with mutation controls."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import jaxgibbs as jg
from jaxgibbs.distributions import MultivariateProbit, OrderedProbit
from jaxgibbs.families import censored, negative_binomial, ordinal, poisson, quantile, softmax
from jaxgibbs.kernels import spike_slab, truncated_normal
from jaxgibbs.kernels.discrete import enumeration, ffbs
from jaxgibbs.kernels.gaussian import componentwise

X = np.array([[1, -0.7], [1, 1.6]])
COUNTS = np.array([0, 2])
CATEGORIES = np.array([1, 2])
POSITIVE_VALUES = np.array([0.3, 1.4])


def sample_predictor(is_multilevel=False):
    eta = X @ numpyro.sample("beta", dist.Normal(np.array([0.5, -0.3]), np.array([1.2, 0.8])))
    if is_multilevel:
        sd = numpyro.sample("sd", dist.Weibull(0.9, 3.0))
        eta += numpyro.sample("u", dist.Normal(0.0, sd).expand([9]))[np.array([4, 4])]
    return eta


def sample_nested_predictor():
    """Return the predictor of two rows in different inner groups of one outer group."""
    inner = numpyro.sample("inner", dist.Normal(0.0, sample_positive("inner_sd") / 2).expand([18]))
    outer = numpyro.sample("outer", dist.Normal(0.0, sample_positive("outer_sd") / 2).expand([9]))
    return sample_predictor() + inner[np.array([8, 9])] + outer[np.array([4, 4])]


def sample_varying_slope_predictor():
    scale_tril = sample_positive("s") / 2 * numpyro.sample("corr", dist.LKJCholesky(2, 3.0))
    effects = numpyro.sample("u", dist.MultivariateNormal(np.zeros(2), scale_tril=scale_tril).expand([9]))
    outer = numpyro.sample("outer", dist.Normal(0.0, sample_positive("outer_sd") / 2).expand([2]))
    return sample_predictor() + (effects[np.array([4, 4])] * X / 2).sum(-1) + outer[np.array([1, 1])] / 2


def sample_positive(name="s"):
    return numpyro.sample(name, dist.Weibull(1.3, 2.0))


def sample_cutpoints(cutpoint_count=3):
    unordered = dist.Normal(np.array([-0.6, 0.2, -0.2])[:cutpoint_count], 0.9)
    return numpyro.sample("cuts", dist.TransformedDistribution(unordered, dist.transforms.OrderedTransform()))


def make_model(build_likelihood, y):
    return lambda: numpyro.sample("y", build_likelihood(), obs=y)


def build_softmax(is_multilevel=False):
    logits = X @ numpyro.sample("beta", dist.Normal(0.4, 1.5).expand([2, 2]))
    if is_multilevel:
        logits += (numpyro.sample("z", dist.Normal().expand([9, 2])) * sample_positive())[np.array([4, 4])]
    return dist.Categorical(logits=jnp.pad(logits, ((0, 0), (1, 0))))


def build_mixture():
    mu = numpyro.sample("mu", dist.Normal(POSITIVE_VALUES, 1.2))
    precision = numpyro.sample("precision", dist.Gamma(3.0, 2 * POSITIVE_VALUES))
    assignment = numpyro.sample(
        "label", dist.Categorical(numpyro.sample("weights", dist.Dirichlet(POSITIVE_VALUES + 1))).expand([2])
    )
    return dist.Normal(mu[assignment], precision[assignment] ** -0.5)


def build_multivariate_mixture():
    precision = numpyro.sample("precision", dist.Wishart(5.0, jnp.array([[0.3, 0.1], [0.1, 0.2]])).expand([2]))
    mu = numpyro.sample("mu", dist.Normal(X, 0.8))
    assignment = numpyro.sample("label", dist.Bernoulli(0.4).expand([2]))
    return dist.MultivariateNormal(mu[assignment], precision_matrix=precision[assignment])


def build_marginalized_mixture():
    weights = dist.Categorical(numpyro.sample("weights", dist.Dirichlet(POSITIVE_VALUES + 1)))
    return dist.MixtureSameFamily(
        weights, dist.Normal(X * numpyro.sample("b", dist.Normal(POSITIVE_VALUES, 1.2)), sample_positive())
    )


def build_general_mixture():
    weights = dist.Categorical(logits=jnp.stack([0.0, numpyro.sample("a", dist.Normal(0.3))]))
    return dist.MixtureGeneral(
        weights, [dist.Normal(numpyro.sample("b", dist.Normal(0.5)), 0.8), dist.StudentT(4.0, 1.0, sample_positive())]
    )


def define_hidden_markov_model():
    transition = numpyro.sample("transition", dist.Dirichlet(X**2 + 0.5))
    rate = numpyro.sample("rate", dist.Gamma(2 * POSITIVE_VALUES + 1))

    def step(previous, observation):
        state = numpyro.sample("state", dist.Categorical(transition[previous]))
        numpyro.sample("y", dist.Poisson(rate[state]), obs=observation)
        return state, None

    scan(step, 1, np.array([0, 2, 1, 1]))


def build_spike_and_slab(is_product):
    indicators = numpyro.sample("flags", dist.Bernoulli(numpyro.sample("share", dist.Beta(2.0, 3.0))).expand([3]))
    beta = numpyro.sample(
        "beta", dist.Normal(0.0, 3.0 if is_product else jnp.where(indicators, 0.4, 3 * sample_positive())).expand([3])
    )
    eta = np.array([[1, 0.9, -0.3], [-1, -1.2, 1.0]]) @ (indicators * beta if is_product else beta)
    return dist.Bernoulli(logits=eta + numpyro.sample("intercept", dist.StudentT(8.0, 0.5, 1.0)))


def build_item_response():
    ability = numpyro.sample("ability", dist.Normal(0.3, 1.2).expand([20, 2]))
    discrimination = numpyro.sample("slope", dist.Normal(1.0, 0.8).expand([2, 2]))
    return dist.Bernoulli(logits=(ability[np.array([0, 0, 1])] * discrimination[np.array([0, 1, 1])]).sum(-1))


def scale_argument(owner, name, multiplier, argument_index):
    """Return a mutation that multiplies one positional argument of the function `owner.name`."""

    def apply_mutation(monkeypatch):
        original = getattr(owner, name)

        def call_mutated(*args, **options):
            return original(
                *args[:argument_index], multiplier * args[argument_index], *args[argument_index + 1 :], **options
            )

        monkeypatch.setattr(owner, name, call_mutated)

    return apply_mutation


def square_weights(module):
    """Return a mutation that squares the weights of the categorical draws in `module`."""

    def apply_mutation(monkeypatch):
        original = module.select_category
        monkeypatch.setattr(module, "select_category", lambda weights, uniforms: original(weights**2, uniforms))

    return apply_mutation


def build_negative_binomial(is_multilevel=False):
    return dist.NegativeBinomial2(jnp.exp(sample_predictor(is_multilevel)), sample_positive())


def build_multivariate_probit():
    return MultivariateProbit(
        sample_predictor()[:, None] * POSITIVE_VALUES, numpyro.sample("corr", dist.LKJCholesky(2, 1.5))
    )


NEGATIVE_BINOMIAL_MUTATION = scale_argument(negative_binomial.NegativeBinomial, "augment", 4.0, 2)
POISSON_MUTATION = scale_argument(poisson.Poisson, "compute_log_density_and_derivative", 0.8, 1)
ORDERED_LOGIT_MUTATION = scale_argument(ordinal.OrderedLogit, "augment", 4.0, 2)
CENSORED_MUTATION = scale_argument(censored.Censored, "augment", 0.3, 2)
SPIKE_SLAB_MUTATION = scale_argument(spike_slab, "_apply_sweep_operator", 0.7, 2)
# Each case has a model, and a mutation that makes one of its updates incorrect.
CASES = {
    "negative binomial": (make_model(build_negative_binomial, COUNTS), NEGATIVE_BINOMIAL_MUTATION),
    "Poisson": (make_model(lambda: dist.Poisson(jnp.exp(sample_predictor())), COUNTS), POISSON_MUTATION),
    "zero-inflated": (
        make_model(
            lambda: dist.ZeroInflatedDistribution(
                build_negative_binomial(), gate_logits=numpyro.sample("gate", dist.Normal(-0.5))
            ),
            COUNTS,
        ),
        scale_argument(enumeration, "select_category", 0.5, 1),
    ),
    "ordered logit": (
        make_model(lambda: dist.OrderedLogistic(sample_predictor(), sample_cutpoints()), CATEGORIES),
        ORDERED_LOGIT_MUTATION,
    ),
    "ordered probit": (
        make_model(lambda: OrderedProbit(sample_predictor(), sample_cutpoints(2)), CATEGORIES),
        CENSORED_MUTATION,
    ),
    "softmax": (make_model(build_softmax, CATEGORIES), scale_argument(softmax.Softmax, "augment_class", 0.5, 2)),
    "multivariate probit": (
        make_model(build_multivariate_probit, np.array([[1, 1], [0, 1]])),
        scale_argument(truncated_normal, "compute_quantile_below", 0.5, 1),
    ),
    "tobit": (
        make_model(
            lambda: dist.LeftCensoredDistribution(
                dist.Normal(sample_predictor(), sample_positive()), POSITIVE_VALUES < 1
            ),
            POSITIVE_VALUES,
        ),
        CENSORED_MUTATION,
    ),
    "truncated": (
        make_model(lambda: dist.TruncatedNormal(sample_predictor(), 0.5 + sample_positive(), low=0.0), POSITIVE_VALUES),
        scale_argument(censored.Truncated, "compute_log_density_and_derivative", 0.7, 1),
    ),
    "quantile": (
        make_model(
            lambda: dist.AsymmetricLaplaceQuantile(sample_predictor(), 0.3 + sample_positive(), 0.7), POSITIVE_VALUES
        ),
        scale_argument(quantile.AsymmetricLaplace, "augment", 3.0, 2),
    ),
    "mixture": (make_model(build_mixture, POSITIVE_VALUES), square_weights(enumeration)),
    "multivariate mixture": (make_model(build_multivariate_mixture, X + 0.3), square_weights(enumeration)),
    "marginalized mixture": (make_model(build_marginalized_mixture, POSITIVE_VALUES), square_weights(enumeration)),
    "general mixture": (make_model(build_general_mixture, POSITIVE_VALUES), square_weights(enumeration)),
    "hidden Markov": (define_hidden_markov_model, square_weights(ffbs)),
    "spike and slab": (make_model(lambda: build_spike_and_slab(True), np.array([1, 0])), SPIKE_SLAB_MUTATION),
    "two slabs": (make_model(lambda: build_spike_and_slab(False), np.array([1, 0])), SPIKE_SLAB_MUTATION),
    "item response": (
        make_model(build_item_response, np.array([1, 0, 1])),
        scale_argument(componentwise.ComponentStrategy, "_solve_components", 1.1, 3),
    ),
    "multilevel negative binomial": (
        make_model(lambda: build_negative_binomial(True), COUNTS),
        NEGATIVE_BINOMIAL_MUTATION,
    ),
    "multilevel Poisson": (make_model(lambda: dist.Poisson(jnp.exp(sample_predictor(True))), COUNTS), POISSON_MUTATION),
    "nested Poisson": (make_model(lambda: dist.Poisson(jnp.exp(sample_nested_predictor())), COUNTS), POISSON_MUTATION),
    "Poisson with slopes": (
        make_model(lambda: dist.Poisson(jnp.exp(sample_varying_slope_predictor())), COUNTS),
        POISSON_MUTATION,
    ),
    "multilevel ordered logit": (
        make_model(lambda: dist.OrderedLogistic(sample_predictor(True), sample_cutpoints()), CATEGORIES),
        ORDERED_LOGIT_MUTATION,
    ),
    "multilevel softmax": (
        make_model(lambda: build_softmax(True), CATEGORIES),
        scale_argument(softmax.Softmax, "compute_log_density_and_derivative", 0.7, 1),
    ),
}


def assert_plan_is_invariant(plan):
    # Five sweeps include Gibbs sweeps, an independence proposal and an HMC trajectory.
    jg.testing.assert_invariant(plan, draws=30_000, sweeps=5)


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_plan_preserves_joint_distribution(case):
    model, _ = CASES[case]
    assert_plan_is_invariant(jg.plan(jg.Model(model), fallback=False))


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_mutated_plan_does_not_preserve_joint_distribution(case, monkeypatch):
    model, apply_mutation = CASES[case]
    plan = jg.plan(jg.Model(model), fallback=False)
    apply_mutation(monkeypatch)
    with pytest.raises(AssertionError, match="does not keep the posterior"):
        assert_plan_is_invariant(plan)
