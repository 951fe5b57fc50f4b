"""Real data, against answers computed elsewhere."""

import jax
import large_workloads
import numpy as np
import numpyro
import numpyro.distributions as dist
import outcome_workloads
import pandas as pd
import pytest
import workloads
from arviz_stats.base import array_stats
from jax.scipy.special import ndtr
from numpyro.infer import MCMC, NUTS
from support import assert_moments, load_reference, sample_posterior

import jaxgibbs as jg


def load_german_credit():
    frame = pd.read_csv(load_reference("german_numeric.csv"))
    X = frame.drop(columns="bad").to_numpy(float)
    return np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))], frame.bad.to_numpy()


@pytest.mark.thorough
@pytest.mark.parametrize("moves", ["auto", "gibbs"])
@pytest.mark.parametrize("link", ["logistic", "probit"])
def test_german_credit(link, moves):
    (X, y) = load_german_credit()
    published = load_reference(f"references/german_{link}.json")

    def define_model():
        eta = X @ numpyro.sample("beta", dist.Normal(0.0, 1.0).expand([25]))
        likelihood = dist.Bernoulli(logits=eta) if link == "logistic" else dist.Bernoulli(ndtr(eta))
        numpyro.sample("y", likelihood, obs=y)

    table = sample_posterior(
        jg.plan(jg.Model(define_model), fallback=False), moves=moves, chains=64, draws=2000
    ).summary()
    assert np.all(np.abs(table["mean"] - published["mean"]) < 4 * np.hypot(table.mcse_mean, published["mcse_mean"]))
    np.testing.assert_allclose(table.sd, published["sd"], rtol=0.02)


@pytest.mark.slow
def test_german_sparse_logit():
    (X, y) = load_german_credit()
    published = load_reference("references/german_sparse_logistic.json")

    def define_model():
        beta = numpyro.sample("global_scale", dist.Gamma(0.5, 0.5))
        with numpyro.plate("features", 25):
            beta *= numpyro.sample("local_scales", dist.Gamma(0.5, 0.5)) * numpyro.sample(
                "unscaled_weights", dist.Normal()
            )
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)

    posterior = sample_posterior(jg.plan(jg.Model(define_model), fallback=False), chains=32, draws=3000)
    for site, x in posterior.draws.items():
        mean, sd, error = (np.reshape(published[f"{site}_{part}"], x.shape[2:]) for part in ("mean", "sd", "mcse_mean"))
        assert_moments(x, mean, sd, reference_error=error, errors=4)


def test_endometrial_is_improper_under_a_flat_prior():
    frame = pd.read_csv(load_reference("endometrial.csv"))

    def define_model():
        beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (4,), ()))
        eta = beta[0] + frame[["NV", "PI", "EH"]].to_numpy() @ beta[1:]
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=frame.HG.to_numpy())

    with pytest.raises(jg.ModelError, match=r"improper: beta\[1\]"):
        jg.plan(jg.Model(define_model))


def assert_agrees_with_nuts(model, args, draws, reference_model=None, **options):
    with jax.enable_x64():
        mcmc = MCMC(NUTS(reference_model or model, **options), num_warmup=1000, num_samples=draws, progress_bar=False)
        mcmc.run(jax.random.key(0), *jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args))
        expected_draws = {site: np.asarray(x) for site, x in mcmc.get_samples().items()}
    posterior = sample_posterior(jg.plan(jg.Model(model, *args), fallback=False))
    longer = posterior.extend(4 * posterior.draw_count, progress=False)
    for site, x in expected_draws.items():
        # Bounded, since a horseshoe's scales have no moments. A correlation matrix has constant entries.
        center = np.ravel(np.median(x, 0))
        scale = np.ravel(np.ptp(np.quantile(x, [0.1, 0.9], axis=0), axis=0))
        varying = np.flatnonzero(scale > 1e-9)[:100]
        actual, x = (
            np.tanh((y.reshape(*y.shape[:2], -1) - center)[..., varying] / scale[varying])
            for y in (longer[site], x[None])
        )
        standardized = np.moveaxis((x - x.mean(1)) / x.std(1), -1, 0)
        error = np.maximum(array_stats.mcse(standardized), array_stats.mcse(standardized**2 / 2))
        assert_moments(actual, x[0].mean(0), x[0].std(0), reference_error=error * x[0].std(0))


@pytest.mark.parametrize("name", ["pima_logit", "pima_probit"])
@pytest.mark.slow
def test_pima_agrees_with_nuts_in_float64(name):
    assert_agrees_with_nuts(*workloads.WORKLOADS[name](), 20_000, dense_mass=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["credit_logit", "credit_probit", "default_logit", "caravan_logit", "flights_logit"])
def test_larger_data_agree_with_nuts_in_float64(name):
    assert_agrees_with_nuts(*workloads.WORKLOADS[name](), 4000, dense_mass=True)


def simulate_matches(player_count=200, match_count=6000):
    rng = np.random.default_rng(0)
    first, second = rng.choice(player_count, (2, match_count), p=rng.dirichlet(np.ones(player_count)))
    skill = rng.normal(0, 0.8, player_count)
    has_first_won = rng.logistic(skill[first] - skill[second]) > 0
    return np.where(has_first_won, first, second), np.where(has_first_won, second, first), player_count


LARGE_CASES = {
    "bradley_terry": lambda: (large_workloads.define_bradley_terry_model, simulate_matches()),
    "tall_logit": lambda: (workloads.define_logit_model, large_workloads.simulate_dense_logit(60_000, 8)),
    "nested_binomial": workloads.WORKLOADS["nested_binomial"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_workloads_agree_with_nuts_in_float64(name):
    model, args = LARGE_CASES[name]()
    assert_agrees_with_nuts(model, args, 2000, target_accept_prob=0.9)


OUTCOMES = [name for name in workloads.OUTCOME_WORKLOADS if name != "wheeze_probit" and not name.startswith("large")]


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTCOMES)
def test_other_outcomes_agree_with_nuts_in_float64(name):
    is_large = name in ("verbagg_irt", "opinion_factor", "pima_missing", "seizures_poisson", "seizures_negbin")
    start = {"init_strategy": numpyro.infer.init_to_mean} if name == "opinion_factor" else {}
    draws = 2000 if name in ("visits_negbin", "visits_inflated", "verbagg_irt", "opinion_factor") else 6000
    assert_agrees_with_nuts(*workloads.WORKLOADS[name](), draws, dense_mass=not is_large, **start)


@pytest.mark.slow
def test_a_multivariate_probit_agrees_with_nuts_on_its_orthant_probabilities():
    function, (X, y) = workloads.WORKLOADS["wheeze_probit"]()
    rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)

    def model_of_patterns(X, y):
        lower = numpyro.sample("corr", dist.LKJCholesky(4, 2.0))
        distribution = jg.distributions.MultivariateProbit(rows[:, :2] @ workloads.sample_coefficients(2, 4), lower)
        numpyro.factor("y", counts @ distribution.log_prob(rows[:, 2:].astype(int)))

    assert_agrees_with_nuts(function, (X, y), 2000, reference_model=model_of_patterns, dense_mass=True)


@pytest.mark.slow
def test_mixture_labels_agree_with_nuts_on_the_summed_mixture():
    reference_model, args = workloads.WORKLOADS["faithful_summed"]()
    assert_agrees_with_nuts(workloads.WORKLOADS["faithful_mixture"]()[0], args, 10_000, reference_model=reference_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [outcome_workloads.define_poisson_model, outcome_workloads.define_negative_binomial_model]
)
def test_roaches_agree_with_nuts_in_float64(function):
    frame = pd.read_csv(load_reference("roaches.csv"))
    X = np.c_[np.ones(len(frame)), frame.roach1, frame.treatment, frame.senior]
    assert_agrees_with_nuts(function, (X, frame.y.values, np.log(frame.exposure2.values)), 6000, dense_mass=True)


@pytest.mark.slow
def test_seeds_agree_with_nuts_in_float64():
    frame = pd.read_csv(load_reference("seeds.csv"))

    def define_model(X, total, y):
        beta = numpyro.sample("beta", dist.Normal(0.0, 1000.0).expand([4]))
        sd = numpyro.deterministic("sd", numpyro.sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5)
        plates = sd * numpyro.sample("z", dist.Normal().expand([21]))
        numpyro.sample("y", dist.Binomial(total, logits=X @ beta + plates), obs=y)

    X = np.c_[np.ones(21), frame.x1, frame.x2, frame.x1 * frame.x2]
    assert_agrees_with_nuts(
        define_model, (X, frame.total.values, frame.germinated.values), 20_000, target_accept_prob=0.95
    )


@pytest.mark.slow
def test_radon_agrees_with_nuts_in_float64():
    frame = pd.read_csv(load_reference("radon.csv"))

    def define_model(X, county, y):
        beta = numpyro.sample("beta", dist.Normal(0.0, 5.0).expand([3]))
        sd = numpyro.sample("sd", dist.HalfNormal().expand([2]))
        u = numpyro.sample("z", dist.Normal().expand([85, 2])) @ numpyro.sample("L", dist.LKJCholesky(2, 2.0)).T * sd
        eta = X @ beta + (u[county] * X[:, :2]).sum(-1)
        numpyro.sample("y", dist.Normal(eta, numpyro.sample("sigma", dist.Exponential())), obs=y)

    X = np.c_[np.ones(len(frame)), frame.floor, frame.log_uranium]
    assert_agrees_with_nuts(define_model, (X, pd.factorize(frame.county)[0], frame.log_radon.values), 4000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "draws"), [("immunisation", 6000), ("contraception", 40_000), ("alzheimer_horseshoe", 6000)]
)
def test_hierarchies_agree_with_nuts_in_float64(name, draws):
    assert_agrees_with_nuts(*workloads.WORKLOADS[name](), draws, target_accept_prob=0.9)


@pytest.mark.slow
def test_the_regularized_horseshoe_on_ovarian_agrees_with_nuts_in_float64():
    frame = pd.read_csv(load_reference("ovarian.csv"))

    def define_model(X, y):
        tau = numpyro.sample("tau", dist.HalfCauchy(0.002))
        slab = numpyro.sample("slab", dist.InverseGamma(4.0, 25.0))
        with numpyro.plate("genes", X.shape[1]):
            sd = tau * numpyro.sample("lam", dist.HalfCauchy())
            z = numpyro.sample("z", dist.Normal())
        eta = numpyro.sample("intercept", dist.Normal(0.0, 5.0)) + X @ (z * sd * (slab / (slab + sd**2)) ** 0.5)
        numpyro.sample("y", dist.Bernoulli(logits=numpyro.deterministic("eta", eta)), obs=y)

    assert_agrees_with_nuts(
        define_model,
        (workloads.build_design_matrix(frame.drop(columns="y"), False), frame.y.values),
        3000,
        target_accept_prob=0.95,
    )


@pytest.mark.slow
def test_election88_agrees_with_nuts_in_float64():
    frame = pd.read_csv(load_reference("election88.csv"))
    sizes = {name: int(frame[name].max()) for name in ("age", "edu", "age_edu", "state", "region_full")}

    def define_model(X, groups, y):
        eta = X @ numpyro.sample("beta", dist.Normal(0.0, 2.5).expand([5]))
        for name, size in sizes.items():
            z = numpyro.sample(name, dist.Normal().expand([size]))
            eta += numpyro.sample(f"sd_{name}", dist.HalfNormal(0.5)) * z[groups[name]]
        numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)

    X = np.c_[np.ones(len(frame)), frame.black, frame.female, frame.black * frame.female, frame.v_prev_full]
    groups = {name: frame[name].to_numpy() - 1 for name in sizes}
    assert_agrees_with_nuts(define_model, (X, groups, frame.y.values), 2000, dense_mass=True)
