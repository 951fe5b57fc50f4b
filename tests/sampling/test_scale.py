"""Sparse designs, many rows, and many data sets."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse, special
from support import (
    SCALAR_LOGIT_MOMENTS,
    Y,
    assert_moments,
    build_scalar_model,
    compute_grid_moments,
    fit_regression,
    make_survey,
    mark_slow_after,
    sample_posterior,
)
from workloads import WORKLOADS

import jaxgibbs as jg
from jaxgibbs.linalg import gram
from jaxgibbs.sampling import batches

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")


def define_logit_model(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0.5, 2.0).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


@pytest.mark.thorough
@pytest.mark.parametrize("to_sparse", [sparse.csr_matrix, sparse.csc_array, sparse.lil_array, BCOO.fromdense])
def test_a_sparse_design_gives_the_draws_of_the_dense_one(to_sparse):
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(200, 5)) * (rng.random((200, 5)) < 0.5)
    y = rng.integers(2, size=200)
    posterior, expected = (
        sample_posterior(jg.Model(define_logit_model, design, y), chains=16, draws=200) for design in (to_sparse(X), X)
    )
    np.testing.assert_array_equal(posterior["beta"], expected["beta"])
    np.testing.assert_array_equal(posterior.predict(to_sparse(X[:7]))["y"], expected.predict(X[:7])["y"])


def test_a_sparse_design_with_nan_is_rejected():
    with pytest.raises(jg.ModelError, match=r"y depends on data .* that hold nan"):
        jg.Model(define_logit_model, sparse.csr_array([[1.0, 0], [0, np.nan]]), np.array([0, 1]))


@pytest.mark.thorough
def test_a_wide_sparse_linear_model_has_its_closed_form():
    def define_linear_model(X, y):
        beta = numpyro.sample("beta", dist.Normal(0.5, np.linspace(1, 3, 1100)))
        numpyro.sample("y", dist.Normal(X @ beta + numpyro.sample("a", dist.Normal(2.0, 5.0)), 0.7), obs=y)

    rng = np.random.default_rng(0)
    X = sparse.random_array((1500, 1100), density=0.003, rng=rng)
    y = rng.normal(3, 2, 1500)
    plan = jg.plan(jg.Model(define_linear_model, X, y))
    assert "1,101 columns, by conjugate gradients" in str(plan)
    design = np.c_[X.toarray(), np.ones(1500)]
    prior_precision = np.r_[np.linspace(1, 3, 1100), 5] ** -2
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.diag(prior_precision))
    mean = covariance @ (design.T @ y / 0.49 + prior_precision * np.r_[np.full(1100, 0.5), 2])
    posterior = sample_posterior(plan, chains=16, warmup=2, draws=300)
    draws = np.concatenate([posterior["beta"], posterior["a"][..., None]], 2)
    assert_moments(draws[..., ::-20], mean[::-20], np.sqrt(np.diag(covariance))[::-20])
    assert not posterior.failures


@pytest.mark.thorough
def test_a_wide_sparse_logit_is_never_densified():
    """Each column is nonzero in four rows that no other column uses, so quadrature gives its posterior."""
    column_count = 20_000
    X = sparse.kron(sparse.eye_array(column_count), np.array([[1.0], [1.0], [2.0], [-1.0]]))
    with pytest.warns(jg.ConvergenceWarning):
        posterior = sample_posterior(
            jg.Model(define_logit_model, X, np.tile(Y, column_count)), chains=2, warmup=40, draws=4
        )
    chains = posterior.resume.chains
    b = np.linspace(-10, 15, 2001)
    assert sum(x.nbytes for x in jax.tree.leaves(chains.shared)) < 100 * X.nnz
    mean, sd = compute_grid_moments(
        lambda b: 3 * special.log_expit(b) + special.log_expit(2 * b) - (b - 0.5) ** 2 / 8, b
    )
    assert_moments(posterior["beta"][:, -1], mean[0], sd[0])


@pytest.mark.thorough
@ignore_convergence_warning
def test_recomputed_column_products_give_the_same_draws(monkeypatch):
    rng = np.random.default_rng(0)
    model = jg.Model(define_logit_model, rng.normal(1, 2, (5000, 3)), rng.integers(2, size=5000))
    expected = sample_posterior(model, moves="gibbs", chains=16, warmup=10, draws=100)["beta"]
    monkeypatch.setattr(gram, "_MAX_STORED_PRODUCTS", 0)
    np.testing.assert_allclose(
        sample_posterior(model, moves="gibbs", chains=16, warmup=10, draws=100)["beta"], expected, atol=2e-4
    )


@pytest.mark.thorough
@pytest.mark.parametrize("noise", ["sd", "precision"])
def test_a_linear_regression_runs_on_sufficient_statistics(noise):
    def define_linear_model(x, y, weights):
        b = numpyro.sample("b", dist.Normal(2.0, 0.05))
        s = numpyro.sample("s", dist.HalfNormal(0.5) if noise == "sd" else dist.Gamma(40.0, 20.0))
        with numpyro.handlers.scale(scale=weights), numpyro.handlers.mask(mask=~np.isnan(y)):
            numpyro.sample("y", dist.Normal(b * x + 1, s if noise == "sd" else s**-0.5), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, 150)
    weights = rng.uniform(0, 2, 150)
    y = np.where(np.arange(150) % 9 == 0, np.nan, rng.normal(1.5 * x + 1, 3))

    def log_density(b, s):
        sd, log_prior = (s, -2 * s**2) if noise == "sd" else (s**-0.5, 39 * np.log(s) - 20 * s)
        log_likelihoods = weights * (-np.log(sd[..., None]) - ((y - 1 - b[..., None] * x) / sd[..., None]) ** 2 / 2)
        return np.nansum(log_likelihoods, -1) + log_prior - (b - 2) ** 2 / 0.005

    posterior = sample_posterior(jg.Model(define_linear_model, x, y, weights))
    assert max(leaf.size for leaf in jax.tree.leaves(posterior.resume.chains.shared)) < 100
    expected = compute_grid_moments(log_density, np.linspace(1.5, 2.3, 200), np.linspace(0.05, 5, 900))
    assert_moments(np.stack([posterior["b"], posterior["s"]], -1), *expected)


@pytest.mark.parametrize("make_collinear_column", [lambda x: 1.8 * x + 32, lambda x: x])
def test_an_improper_linear_regression_with_many_rows_is_rejected(make_collinear_column):
    def define_linear_model(X, y):
        b = numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        numpyro.sample("y", dist.Normal(X @ b, numpyro.sample("s", dist.HalfNormal(1.0))), obs=y)

    x, y = np.random.default_rng(0).normal(size=(2, 400))
    with pytest.raises(jg.ModelError, match="improper"):
        jg.plan(jg.Model(define_linear_model, np.c_[np.ones(400), x, make_collinear_column(x)], y))


@pytest.mark.thorough
def test_a_noise_scale_with_millions_of_effective_rows():
    def define_linear_model(y):
        likelihood = dist.Normal(
            numpyro.sample("mu", dist.Normal(0.0, 10.0)), numpyro.sample("s", dist.HalfNormal(50.0))
        )
        with numpyro.handlers.scale(scale=1e5):
            numpyro.sample("y", likelihood, obs=y)

    y = np.random.default_rng(0).normal(3, 37, 200).astype(np.float32).astype(float)
    assert_moments(sample_posterior(jg.Model(define_linear_model, y))["s"], y.std(), y.std() / (2 * 2e7) ** 0.5)


@pytest.mark.thorough
@ignore_convergence_warning
def test_no_array_of_chains_by_rows_is_allocated():
    rng = np.random.default_rng(0)
    model = jg.Model(define_logit_model, rng.normal(size=(200_000, 2)), rng.integers(2, size=200_000))
    chains = sample_posterior(model, chains=64, warmup=0, draws=1).resume.chains
    predictor_bytes = 200_000 * chains.group_size * 4
    assert chains.trace_loop().lower().compile().memory_analysis().temp_size_in_bytes < predictor_bytes / 4


@pytest.mark.thorough
@ignore_convergence_warning
@pytest.mark.parametrize(
    "name",
    mark_slow_after(
        2,
        [
            "pima_probit",
            "hours_tobit",
            "verbagg",
            "seizures_negbin",
            "wine_ordinal",
            "geyser_markov",
            "crime_selection",
        ],
    ),
)
def test_a_refit_on_other_outcomes_compiles_nothing(name, compilations):
    function, (*covariates, y) = WORKLOADS[name]()
    for outcomes in y, np.r_[y[:-9], y[:9]]:
        compilations.clear()
        sample_posterior(jg.Model(function, *covariates, outcomes), chains=8, warmup=20, draws=4)
    assert not compilations


@pytest.mark.thorough
@ignore_convergence_warning
def test_a_refit_whose_groups_and_default_priors_change_compiles_nothing(compilations):
    for data in (
        make_survey(),
        make_survey().assign(income=lambda frame: frame.income**1.01, town=lambda frame: np.roll(frame.town, 1)),
    ):
        compilations.clear()
        fit_regression("income ~ x + (1 | town)", data, "gaussian", chains=8, warmup=20, draws=4)
    assert not compilations


@pytest.mark.thorough
def test_data_inside_a_custom_derivative_are_never_stale():
    def define_model(y):
        @jax.custom_jvp
        def log_likelihood(x):
            return -jnp.sum((y - x) ** 2) / 2

        log_likelihood.defjvp(lambda x, tangents: (log_likelihood(*x), (y - x[0]) @ tangents[0]))
        numpyro.factor("y", log_likelihood(numpyro.sample("x", dist.Normal(0.0, 1.0).expand([2]))))

    for y in np.array([[1.0, 2.0], [-4.0, -6.0]]):
        assert_moments(sample_posterior(jg.Model(define_model, y), draws=1000)["x"], y / 2, 0.5**0.5)


@pytest.mark.thorough
def test_folds_of_a_cross_validation_share_one_compilation(compilations):
    def define_masked_model(y, mask):
        b = numpyro.sample("b", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Bernoulli(logits=b * jnp.ones(4)).mask(mask), obs=y)

    def generate_folds():
        for held_out_index in range(4):
            yield jg.Model(define_masked_model, Y, np.arange(4) != held_out_index)
            if not held_out_index:
                compilations.clear()

    posteriors = jg.sample_many(generate_folds(), seed=0, progress=False)
    assert not compilations and len(posteriors) == 4
    assert_moments(posteriors[3]["b"], 0.9229, 0.8004)
    expected = compute_grid_moments(lambda b: b + 3 * special.log_expit(-b) + b - b**2 / 2, np.linspace(-8, 8, 801))
    for posterior in posteriors[:3]:
        assert_moments(posterior["b"], *np.ravel(expected))
    assert abs(np.corrcoef(*(x["b"][:, :100].ravel() for x in posteriors[:2]))[0, 1]) < 0.05


def test_sample_many_names_the_data_set_and_keeps_finished_fits(tmp_path, monkeypatch):
    with pytest.warns(jg.ConvergenceWarning, match=r"Data set \d: Not converged"):
        first, resumed = (
            jg.sample_many([build_scalar_model(), build_scalar_model()], seed=0, draws=2, checkpoint=tmp_path)
            for _ in range(2)
        )
    np.testing.assert_array_equal(first[1]["b"], resumed[1]["b"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    with pytest.raises(jg.ModelError, match="Data set 1: y has the value 2") as exception_info:
        jg.sample_many((build_scalar_model(y=y) for y in (Y, Y + 1)), seed=0)
    assert_moments(exception_info.value.finished[0]["b"], *SCALAR_LOGIT_MOMENTS)

    def fit_or_interrupt(model, *arguments, fit_model=batches.fit_model):
        if model is None:
            raise KeyboardInterrupt
        return fit_model(model, *arguments)

    monkeypatch.setattr(batches, "fit_model", fit_or_interrupt)
    with pytest.warns(jg.ConvergenceWarning, match="Interrupted, with 1 data set"):
        assert len(jg.sample_many([build_scalar_model(), None, build_scalar_model()], seed=0)) == 1
