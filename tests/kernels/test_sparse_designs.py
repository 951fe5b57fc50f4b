"""Blocks whose design has few entries in each row: wide regressions and paired comparisons."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import sparse, special
from support import assert_moments, compute_grid_moments, sample_posterior

import jaxgibbs as jg
from jaxgibbs.kernels.multilevel.wide_directions import find_wide_directions


@pytest.mark.thorough
def test_a_sparse_logit_of_over_1024_columns_matches_quadrature():
    """Each pair of coefficients has its own four rows, so the pairs are independent and have the same posterior."""
    block = np.array([[1.0, 1.0], [1.0, 0.5], [2.0, 1.5], [0.0, 1.0]])
    outcomes = np.array([1, 1, 0, 1])
    X = np.kron(np.eye(520), block)

    def define_model():
        beta = numpyro.sample("beta", dist.Normal(0.2, 1.0).expand([X.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=np.tile(outcomes, 520))

    def compute_log_density(a, b):
        eta = np.stack([a, b], -1) @ block.T
        return special.log_expit((2 * outcomes - 1) * eta).sum(-1) - ((a - 0.2) ** 2 + (b - 0.2) ** 2) / 2

    plan = jg.plan(jg.Model(define_model))
    assert plan.updates[0].whitened.hmc_terms[0].bases
    draws = sample_posterior(plan)["beta"]
    pairs = draws.reshape(*draws.shape[:2], 520, 2)
    mean, sd = compute_grid_moments(compute_log_density, *[np.linspace(-7, 7, 201)] * 2)
    scores = (pairs - mean) / sd
    # The mode is 0.03 sd from the mean, and these averages over all pairs have an error of about 0.001.
    np.testing.assert_allclose(scores.mean((0, 1, 2)), 0, atol=0.004)
    np.testing.assert_allclose(scores.std((0, 1, 2)), 1, atol=0.004)


def build_comparisons(player_count=40, match_count=600):
    pairs = np.random.default_rng(0).integers(player_count, size=(2, match_count))
    return pairs, np.eye(player_count)[pairs[0]] - np.eye(player_count)[pairs[1]]


def test_wide_directions_whiten_the_common_shift_of_paired_comparisons():
    _, design = build_comparisons()
    directions = find_wide_directions(sparse.csc_array(design), np.ones(600), np.ones(40), {0: np.arange(40)})
    precision = design.T @ design + np.eye(40)
    precision /= np.outer(*[np.diag(precision) ** 0.5] * 2)
    forward, inverse = (np.array([directions.rescale_effects([[x]], k)[0][0] for x in np.eye(40)]) for k in (1, -1))
    assert directions.is_needed
    assert np.linalg.cond(precision) > 30
    assert np.linalg.cond(forward @ precision @ forward.T) < 2
    np.testing.assert_allclose(forward @ inverse, np.eye(40), atol=1e-5)


def test_effects_that_share_no_row_need_no_wide_directions():
    design = sparse.csc_array(np.repeat(np.eye(40), 3, axis=0))
    assert find_wide_directions(design, np.ones(120), np.ones(40), {0: np.arange(40)}) is None


@pytest.mark.thorough
def test_paired_comparisons_with_an_unknown_noise_scale_match_quadrature(monkeypatch):
    monkeypatch.setattr("jaxgibbs.planner.indexed_effects._MAX_OVERLAPPING_DENSE_ELEMENTS", 0)
    pairs, design = build_comparisons()
    rng = np.random.default_rng(1)
    y = rng.normal(design @ rng.normal(size=40), 0.7)

    def define_model():
        sd = numpyro.sample("sd", dist.HalfNormal(1.0))
        noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        skill = sd * numpyro.sample("z", dist.Normal().expand([40]))
        numpyro.sample("y", dist.Normal(skill[pairs[0]] - skill[pairs[1]], noise), obs=y)

    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)

    def compute_log_density(sd, noise):
        variances = sd[..., None] ** 2 * eigenvalues + noise[..., None] ** 2
        return -(np.sum(np.log(variances) + (y @ eigenvectors) ** 2 / variances, -1) + sd**2 + noise**2) / 2

    plan = jg.plan(jg.Model(define_model))
    assert plan.updates[0].parts[0].preconditioner.wide_directions
    posterior = sample_posterior(plan, chains=32, draws=400, moves="gibbs")  # Only the multilevel block then runs.
    moments = compute_grid_moments(compute_log_density, np.linspace(0.4, 2.2, 91), np.linspace(0.55, 0.9, 71))
    assert_moments(np.stack([posterior["sd"], posterior["noise"]], -1), *moments)


def test_a_sparse_term_has_the_same_gradient_with_sharded_rows():
    rng = np.random.default_rng(0)
    X = sparse.random_array((8000, 130), density=0.02, rng=rng).toarray()

    def define_model():
        beta = numpyro.sample("beta", dist.Normal().expand([130]))
        numpyro.sample("y", dist.Poisson(jax.numpy.exp(X @ beta)), obs=np.arange(8000) % 3)

    (term,) = jg.plan(jg.Model(define_model)).updates[0].whitened.hmc_terms
    assert term.bases
    positions = rng.normal(size=(3, 130))
    evaluate = jax.jit(lambda term: jax.vmap(term.compute_log_density_and_gradient)(positions))
    for actual, expected in zip(evaluate(term.shard_rows(2, np.asarray, lambda x: x)), evaluate(term), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_gradient_of_a_softmax_with_indexed_effects_keeps_the_chains_separate():
    rng = np.random.default_rng(0)
    group_ids = rng.integers(150, size=900)
    y = rng.integers(3, size=900)

    def define_model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("s", dist.HalfNormal(1.0))).expand([150, 3]))
        numpyro.sample("y", dist.Categorical(logits=u[group_ids]), obs=y)

    (block,) = jg.plan(jg.Model(define_model)).updates
    effects = rng.normal(size=(64, 150, 3))
    compute_gradient = jax.grad(lambda x, target: target.linearize_log_likelihood(np.zeros(0), x.ravel(), {}).sum())
    residuals = np.eye(3)[y] - special.softmax(effects[:, group_ids], axis=-1)
    actual = jax.jit(jax.vmap(compute_gradient, (0, None)))(effects, block.target)
    np.testing.assert_allclose(actual, np.eye(150)[group_ids].T @ residuals, atol=1e-4)
