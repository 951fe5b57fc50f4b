"""Parameter expansion of products of sites."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special
from support import assert_moments, sample_posterior

import jaxgibbs as jg
from jaxgibbs.kernels.expansion import ExpansionKernel, Reflection, Rescaling, Translation

PARTY = np.array([-1.0, 1.0, 0.5])
VOTES = np.array([[0, 1], [1, 0], [1, 0]])
PREDICTORS = {
    "intercept": lambda theta, slope, difficulty: theta[:, None] * slope + difficulty,
    "threshold": lambda theta, slope, difficulty: slope * (theta[:, None] - difficulty),
}


def make_model(form, party=PARTY):
    def define_model(y=None):
        theta = numpyro.sample("theta", dist.Normal(party, 1.0))
        slope = numpyro.sample("slope", dist.Normal(0.0, 1.5).expand([2]))
        difficulty = numpyro.sample("difficulty", dist.Normal(0.0, 1.0).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=PREDICTORS[form](theta, slope, difficulty)), obs=y)

    return jg.Model(define_model, VOTES)


def find_expansion(model):
    (block,) = jg.plan(model).updates
    (kernel,) = (part for part in block.parts if isinstance(part, ExpansionKernel))
    return kernel


def test_the_planner_finds_the_transformations_of_a_product_with_an_intercept():
    assert set(find_expansion(make_model("intercept")).transformations) == {
        Reflection(("theta", "slope")),
        Rescaling((("theta", 1), ("slope", -1))),
        Translation("theta", "difficulty", -1, "slope"),
    }


def test_a_symmetry_of_the_posterior_is_not_a_move():
    transformations = find_expansion(make_model("threshold", party=np.zeros(3))).transformations
    assert set(transformations) == {
        Rescaling((("difficulty", 1), ("theta", 1), ("slope", -1))),
        Translation("theta", "difficulty", 1, None),
    }


def sample_exact_posterior(form, draw_count):
    """Return independent draws, by rejection from the prior."""
    rng = np.random.default_rng(0)
    shapes = {"theta": (PARTY, 1.0), "slope": (np.zeros(2), 1.5), "difficulty": (np.zeros(2), 1.0)}
    draws = {site: rng.normal(mean, sd, (draw_count, len(mean))) for site, (mean, sd) in shapes.items()}
    eta = np.asarray(jax.vmap(PREDICTORS[form])(*draws.values()))
    is_accepted = rng.random(draw_count) < special.expit((2 * VOTES - 1) * eta).prod((1, 2))
    return {site: x[is_accepted].astype(np.float32) for site, x in draws.items()}


def compute_largest_drift(kernel, draws):
    """Return the largest z-score of the change that one step makes to the mean of a coordinate or of its square."""
    keys = jax.random.split(jax.random.key(0), len(draws["theta"]))
    moved, _ = jax.jit(jax.vmap(lambda key, values: kernel.step(key, values, ())))(keys, draws)
    changes = np.hstack([np.asarray(moved[site]) ** power - x**power for site, x in draws.items() for power in (1, 2)])
    assert np.all(np.mean(changes != 0, axis=0) > 0.5)
    return np.max(np.abs(changes.mean(0)) / changes.std(0)) * len(changes) ** 0.5


@pytest.mark.thorough
@pytest.mark.parametrize("form", PREDICTORS)
def test_the_kernel_keeps_the_posterior_even_if_the_likelihood_is_not_invariant(form):
    kernel = find_expansion(make_model(form))
    draws = sample_exact_posterior(form, 1_000_000)
    assert compute_largest_drift(kernel, draws) < 4
    others = Reflection(("slope",)), Rescaling((("theta", 1),)), Translation("theta", "difficulty", -1, None)
    assert compute_largest_drift(replace(kernel, transformations=kernel.transformations + others), draws) < 4


@pytest.mark.thorough
def test_a_missing_jacobian_is_detected(monkeypatch):
    monkeypatch.setattr(Rescaling, "compute_log_jacobian", lambda self, values, step: 0 * step)
    kernel = find_expansion(make_model("intercept"))
    assert compute_largest_drift(kernel, sample_exact_posterior("intercept", 1_000_000)) > 8


@pytest.mark.thorough
def test_a_run_with_expansion_matches_exact_draws():
    posterior = sample_posterior(make_model("intercept"), chains=32, draws=1000, moves="gibbs")
    for site, x in sample_exact_posterior("intercept", 2_000_000).items():
        assert_moments(posterior[site], x.mean(0), x.std(0), x.std(0) / len(x) ** 0.5)
