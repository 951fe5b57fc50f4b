"""The proof that a node is affine, and its coefficients."""

import jax.numpy as jnp
import numpy as np
import pytest
from graph.example_functions import (
    AFFINE_FUNCTIONS,
    FUNCTIONS_WITH_WRONG_DERIVATIVES,
    MATRIX,
    NONLINEAR_FUNCTIONS,
    compose_functions,
    trace_on_vectors,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.coefficients import compute_affine_coefficients
from jaxgibbs.graph.layout import Layout


def assert_affine(function):
    node = trace_on_vectors(function)
    assert analyze_affine(node, {"x"}) == (None, frozenset())
    ((matrix, offset),) = compute_affine_coefficients([node], Layout((("x", (4,)),)), {})
    x = np.array([30.0, -4.0, 0.1, -70.0], np.float32)
    np.testing.assert_allclose(matrix @ x + offset, function(jnp.asarray(x)), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("function", AFFINE_FUNCTIONS + FUNCTIONS_WITH_WRONG_DERIVATIVES)
def test_affine_functions_are_proved_affine(function):
    assert_affine(function)


@pytest.mark.parametrize("function", NONLINEAR_FUNCTIONS)
def test_nonlinear_functions_are_rejected(function):
    assert analyze_affine(trace_on_vectors(function), {"x"}).rejection_reason


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(AFFINE_FUNCTIONS + FUNCTIONS_WITH_WRONG_DERIVATIVES), min_size=2, max_size=4))
def test_affine_compositions_are_proved_with_correct_coefficients(steps):
    assert_affine(compose_functions(steps))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(AFFINE_FUNCTIONS), max_size=4), st.sampled_from(NONLINEAR_FUNCTIONS), st.integers(0, 4))
def test_composition_with_one_nonlinear_step_is_rejected(steps, nonlinear_step, index):
    assert analyze_affine(
        trace_on_vectors(compose_functions([*steps[:index], nonlinear_step, *steps[index:]])), {"x"}
    ).rejection_reason


def test_product_is_affine_in_one_factor_but_not_jointly():
    node = trace_on_vectors(lambda x, s: MATRIX @ (x * jnp.exp(s)) + jnp.sin(s), "x", "s")
    assert analyze_affine(node, {"x"}) == (None, {"s"})
    assert analyze_affine(node, {"x", "s"}).rejection_reason
    assert analyze_affine(trace_on_vectors(lambda x, s: x + jnp.sin(s), "x", "s"), {"x"}) == (None, frozenset())


def test_deep_graph_does_not_exceed_the_recursion_limit():
    node = trace_on_vectors(compose_functions([lambda x: x + 1.0] * 3000))
    assert analyze_affine(node, {"x"}).rejection_reason is None
