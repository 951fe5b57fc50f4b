"""Rows whose logit or log-rate is infinite."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_expit, log_ndtr
from support import (
    assert_moments,
    build_scalar_model,
    compute_grid_moments,
    get_update_titles,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.graph.infinities import find_infinite_elements
from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.tracing import trace_function

IS_ELIGIBLE = np.array([True, False, True, True, False, True])
OFFSET = np.where(IS_ELIGIBLE, 0, -np.inf)
Y = np.array([1, 0, 1, 0, 0, 1])
GRID = np.linspace(-8, 8, 2001)


def fill_ineligible_rows(eta, fill_value=-jnp.inf):
    return jnp.where(IS_ELIGIBLE, eta, fill_value)


def compute_logit_log_likelihood(b):
    return 3 * log_expit(b) + log_expit(-b)


def assert_posterior(plan, log_likelihood):
    (mean,), (sd,) = compute_grid_moments(lambda b: log_likelihood(b) - b**2 / 2, GRID)
    assert_moments(sample_posterior(plan, chains=16, draws=1000)["b"], mean, sd)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("likelihood", "y", "log_likelihood", "title"),
    mark_slow_after(
        5,
        [
            (
                lambda b: dist.Bernoulli(logits=fill_ineligible_rows(b)),
                Y,
                compute_logit_log_likelihood,
                "Gaussian block",
            ),
            (lambda b: dist.Bernoulli(logits=b + OFFSET), Y, compute_logit_log_likelihood, "Gaussian block"),
            (
                lambda b: dist.Bernoulli(jax.nn.sigmoid(fill_ineligible_rows(-b, jnp.inf))),
                1 - Y,
                compute_logit_log_likelihood,
                "Gaussian block",
            ),
            (
                lambda b: dist.Poisson(jnp.exp(fill_ineligible_rows(b))),
                Y,
                lambda b: 3 * b - 4 * np.exp(b),
                "Gaussian block",
            ),
            (
                lambda b: dist.Bernoulli(logits=fill_ineligible_rows(jnp.sinh(b))),
                Y,
                lambda b: compute_logit_log_likelihood(np.sinh(b)),
                "slice",
            ),
            (
                lambda b: jg.Probit(fill_ineligible_rows(b)),
                Y,
                lambda b: 3 * log_ndtr(b) + log_ndtr(-b),
                "Gaussian block",
            ),
            (
                lambda b: dist.NegativeBinomialLogits(2.0, b + OFFSET),
                Y,
                lambda b: 3 * log_expit(b) + 8 * log_expit(-b),
                "Gaussian block",
            ),
        ],
    ),
)
def test_certain_rows_do_not_change_the_posterior(likelihood, y, log_likelihood, title):
    plan = jg.plan(build_scalar_model(likelihood, y=y))
    assert get_update_titles(plan) == {"b": title}
    assert_posterior(plan, log_likelihood)


@pytest.mark.thorough
def test_a_discrete_site_may_select_an_infinite_logit():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        is_occupied = numpyro.sample("z", dist.Bernoulli(0.7).expand([len(Y)]))
        numpyro.sample("y", dist.Bernoulli(logits=jnp.where(is_occupied, b, -jnp.inf)), obs=Y)

    assert_posterior(jg.plan(jg.Model(define_model)), lambda b: 3 * log_expit(b) + 3 * np.log1p(-0.7 * expit(b)))


@pytest.mark.parametrize(
    "likelihood",
    [lambda b: dist.Bernoulli(logits=fill_ineligible_rows(b)), lambda b: dist.Poisson(jnp.exp(b + OFFSET))],
)
def test_an_impossible_row_is_rejected(likelihood):
    with pytest.raises(jg.ModelError, match=r"predictor of y is NaN or infinite .* impossible"):
        jg.plan(build_scalar_model(likelihood, y=np.ones(6, int)))


STEPS = [
    fill_ineligible_rows,
    lambda x: x + OFFSET[::-1],
    lambda x: x.at[2].set(-jnp.inf),
    lambda x: x.at[np.array([0, 1, 9, 3, 4, 5])].get(mode="fill", fill_value=-np.inf),
    lambda x: 2 * x[::-1] + 1,
    lambda x: jnp.where(IS_ELIGIBLE[::-1], x, 0.0),
    lambda x: jnp.concatenate([x[1:], jnp.ones(1)]),
]


@pytest.mark.thorough
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.sampled_from([1, -1]))
def test_find_infinite_elements_matches_evaluation(steps, sign):
    def apply_steps(x):
        x = jnp.tanh(x)
        for step in steps:
            x = step(x)
        return sign * x

    values = np.asarray(apply_steps(jnp.arange(6.0)))
    elements = find_infinite_elements(trace_function(apply_steps, make_input("x", (6,), np.dtype(np.float32))))
    np.testing.assert_array_equal(elements, np.where(np.isinf(values), values, 0))
