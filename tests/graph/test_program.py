"""Tracing a function to nodes, and evaluating them as a program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.example_functions import (
    AFFINE_FUNCTIONS,
    MATRIX,
    NONLINEAR_FUNCTIONS,
    VECTOR,
    compose_functions,
    trace_on_vectors,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgibbs.graph.chains_last import sum_chains_last
from jaxgibbs.graph.nodes import find_ancestors, make_constant, make_input
from jaxgibbs.graph.program import build_program, evaluate_constant
from jaxgibbs.graph.tracing import trace_function


@pytest.mark.thorough
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*AFFINE_FUNCTIONS, *NONLINEAR_FUNCTIONS]), min_size=1, max_size=3))
def test_constant_folding_matches_jax(steps):
    x = np.random.default_rng(0).normal(size=4).astype(np.float32)
    actual = evaluate_constant(trace_function(compose_functions(steps), make_constant(x, x.dtype)))
    np.testing.assert_allclose(actual, compose_functions(steps)(jnp.asarray(x)), rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.sampled_from([*AFFINE_FUNCTIONS, jnp.tanh, jax.nn.softplus, lambda x: x * x[0]]), min_size=1, max_size=3
    )
)
def test_sum_chains_last_matches_vmap_in_value_and_gradient(steps):
    def compute_rows(x):
        return jnp.stack([compose_functions(steps)(x), x**2], 1)[np.array([0, 2, 2, 1, 0])] * np.arange(5.0)[:, None]

    program = build_program([trace_on_vectors(compute_rows, "x")])
    x = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    actual = jax.vmap(jax.value_and_grad(lambda x: sum_chains_last(program, [jnp.ones((5, 2))], {"x": x})))(x)
    expected = jax.vmap(jax.value_and_grad(lambda x: jnp.sum(compute_rows(x) - 1)))(x)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3), actual, expected)


def test_design_with_latent_columns_is_not_concatenated():
    def compute_predictor(x, s):
        return (
            jnp.c_[MATRIX[:, :1], jnp.exp(x), MATRIX[:, 1:2], x**2] @ s
            + jnp.c_[MATRIX[:, :2], jnp.stack([x, -x], 1)] @ s
        )

    node = trace_on_vectors(compute_predictor, "x", "s")
    assert all(part.shape != (4, 4) for part in find_ancestors([node]))
    np.testing.assert_allclose(
        build_program(node)({"x": VECTOR, "s": MATRIX[0]}), compute_predictor(VECTOR, MATRIX[0]), rtol=1e-5
    )


def test_program_preserves_custom_derivatives():
    function = build_program(trace_on_vectors(lambda x: jnp.logaddexp(x, 0.0).sum()))
    np.testing.assert_allclose(jax.grad(lambda x: function({"x": x}))(jnp.zeros(4)), 0.5)


@pytest.mark.thorough
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.booleans(), st.booleans(), st.integers(1, 5))
def test_scan_is_vectorized_only_without_a_recurrent_latent_carry(reverse, is_recurrent, length):
    def run_scan(x):
        def step(carry, value):
            counter, last, second_last = carry
            next_carry = counter + 1, value + (last / 2 if is_recurrent else counter), last
            return next_carry, (second_last * counter - last, value)

        return jax.lax.scan(step, (2.0, 0.5, x[0]), x, reverse=reverse)

    x = jnp.sin(jnp.arange(1.0, length + 1))
    nodes = trace_function(run_scan, make_input("x", x.shape, x.dtype))
    assert any(node.kind == "scan" for node in find_ancestors(jax.tree.leaves(nodes))) == is_recurrent
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), build_program(nodes)({"x": x}), run_scan(x))
