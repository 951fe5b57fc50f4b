"""Recognition of the logit, probit, log and softmax links."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from graph.example_functions import INDICES, MATRIX, VECTOR, compose_functions, trace_on_vectors
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import special, stats

from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.exponentials import decompose_exponential
from jaxgibbs.graph.links import find_link, find_softmax
from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.tracing import trace_function

LINKS = [
    ("logit", jax.nn.sigmoid),
    ("logit", special.expit),
    ("logit", jax.jit(jax.lax.logistic)),
    ("logit", stats.logistic.cdf),
    ("logit", lambda x: 1 / (1 + jnp.exp(-x))),
    ("logit", lambda x: 1.0 / (jnp.exp(-x) + 1.0)),
    ("logit", lambda x: (1 + jnp.exp(-x)) ** -1),
    ("logit", lambda x: jnp.exp(x) / (1 + jnp.exp(x))),
    ("logit", lambda x: jnp.exp(MATRIX @ x + 1) / (jnp.exp(MATRIX @ x + 1) + 1)),
    ("logit", lambda x: 1 - jax.nn.sigmoid(x)),
    ("logit", lambda x: 0.5 + 0.5 * jnp.tanh(x / 2)),
    ("logit", lambda x: jnp.exp(jax.nn.log_sigmoid(x))),
    ("logit", lambda x: jax.nn.sigmoid(x)[INDICES]),
    ("logit", lambda x: jax.nn.sigmoid(x[:, None]).squeeze()),
    ("logit", lambda x: dist.Logistic(0.0, 1.0).cdf(x)),
    ("probit", special.ndtr),
    ("probit", stats.norm.cdf),
    ("probit", stats.norm.sf),
    ("probit", lambda x: stats.norm.cdf(x, 1.0, 2.0)),
    ("probit", lambda x: dist.Normal(0.0, 1.0).cdf(x)),
    ("probit", lambda x: 1 - dist.Normal(x, 1.0).cdf(0.0)),
    ("probit", lambda x: 0.5 * (1 + special.erf(x / math.sqrt(2)))),
    ("probit", lambda x: special.erf(x / jnp.sqrt(2.0)) / 2 + 0.5),
    ("probit", lambda x: 0.5 * special.erfc(-x / math.sqrt(2))),
    ("probit", lambda x: 1 - special.erfc(x) / 2),
    ("probit", lambda x: jnp.exp(special.log_ndtr(x))),
]
NOT_LINKS = [
    lambda x: x,
    lambda x: 0.5 * jax.nn.sigmoid(x),
    lambda x: 0.01 + 0.98 * special.ndtr(x),
    lambda x: jnp.clip(jax.nn.sigmoid(x), 1e-6, 1 - 1e-6),
    lambda x: jax.nn.sigmoid(x) ** 2,
    lambda x: jax.nn.sigmoid(x) * np.array([1, 1, 1, 0.5]),
    lambda x: 1 / (2 + jnp.exp(-x)),
    lambda x: 1 / (np.array([1, 1, 1, 2.0]) + jnp.exp(-x)),
    lambda x: jnp.exp(x) / (1 + jnp.exp(-x)),
    lambda x: jnp.exp(MATRIX @ x) / (1 + jnp.exp(MATRIX.T @ x)),
    lambda x: 1 - jnp.exp(-jnp.exp(x)),
    lambda x: special.erf(x),
    lambda x: jnp.where(VECTOR > 0, jax.nn.sigmoid(x), 0.5),
    lambda x: jnp.pad(jax.nn.sigmoid(x[:3]), (0, 1)),
    lambda x: jax.nn.sigmoid(x).at[np.array([0, 1, 2, 9])].get(mode="fill", fill_value=0.5),
    lambda x: jnp.cumsum(jax.nn.sigmoid(x)),
]
INVERSE_LINKS = {"logit": special.expit, "probit": special.ndtr}


def assert_link_matches_function(link, function):
    x = jnp.array([0.3, -1.2, 0.05, 0.8])
    np.testing.assert_allclose(
        INVERSE_LINKS[link.name](build_program(link.predictor)({"x": x})), function(x), atol=2e-6
    )


@pytest.mark.parametrize(("name", "function"), LINKS)
def test_link_expressions_are_recognized(name, function):
    link = find_link(trace_on_vectors(function))
    assert link and link.name == name
    assert analyze_affine(link.predictor, {"x"}).rejection_reason is None
    assert_link_matches_function(link, function)


@pytest.mark.parametrize("function", NOT_LINKS)
def test_similar_expressions_are_not_links(function):
    assert find_link(trace_on_vectors(function)) is None


WRAPPERS = [
    lambda p: 1 - p,
    lambda p: 2 * p,
    lambda p: p / 2,
    lambda p: p + 0.5,
    lambda p: p - 0.5,
    lambda p: p[INDICES],
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(LINKS), st.lists(st.sampled_from(WRAPPERS), max_size=4))
def test_link_is_recognized_only_if_wrappers_preserve_the_unit_interval(link_case, wrappers):
    function = compose_functions([link_case[1], *wrappers])
    endpoints = {float(compose_functions(wrappers)(np.full(4, end))[0]) for end in (0.0, 1.0)}
    link = find_link(trace_on_vectors(function))
    assert (link is not None) == (endpoints == {0, 1})
    if link:
        assert_link_matches_function(link, function)


@pytest.mark.parametrize(
    ("function", "is_link"),
    [
        (lambda x: 3 * jnp.exp(x)[::-1] / np.array([1.0, 2, 4]), True),
        (lambda x: jnp.exp(x) * jnp.exp(x[0]) / jnp.exp(2 * x[1]), True),
        (lambda x: jnp.exp(x) + 1, False),
        (lambda x: jnp.exp(x).cumsum(), False),
        (lambda x: jnp.pad(jnp.exp(x), 1), False),
    ],
)
def test_decompose_exponential_preserves_the_value(function, is_link):
    x = jnp.array([0.3, -1.0, 2.0])
    decomposition = decompose_exponential(trace_function(function, make_input("x", x.shape, x.dtype)))
    assert (decomposition.exponent is not None) == is_link
    exponent, multiplier = build_program(decomposition)({"x": x})
    value = (1 if multiplier is None else multiplier) * (1 if exponent is None else jnp.exp(exponent))
    np.testing.assert_allclose(value, function(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "is_softmax"),
    [
        (jax.nn.softmax, True),
        (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)[:, None], True),
        (lambda x: jax.nn.softmax(x, 0), False),
        (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1), False),
        (lambda x: jnp.exp(x) / jnp.exp(2 * x).sum(-1, keepdims=True), False),
    ],
)
def test_find_softmax_requires_normalization_over_the_last_axis(function, is_softmax):
    x = make_input("x", (3, 3), np.dtype(np.float32))
    assert find_softmax(trace_function(function, x)) is (x if is_softmax else None)
