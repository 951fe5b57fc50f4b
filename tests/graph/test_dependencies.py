"""Dependency patterns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph.example_functions import AFFINE_FUNCTIONS, INDICES, MATRIX, VECTOR, compose_functions, trace_on_vectors
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.tracing import trace_function


@pytest.mark.thorough
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*AFFINE_FUNCTIONS, jnp.tanh, lambda x: x * x[::-1]]), min_size=1, max_size=3))
def test_dependency_pattern_covers_every_nonzero_derivative(steps):
    pattern = compute_dependency_pattern(trace_on_vectors(compose_functions(steps)), "x")
    if pattern is not None:
        for row, column in np.argwhere(jax.jacfwd(compose_functions(steps))(jnp.array([0.1, -0.2, 0.05, 0.3]))):
            assert column in pattern[row]


def test_dependency_pattern_of_a_gather_has_one_index_per_row():
    np.testing.assert_array_equal(
        compute_dependency_pattern(trace_on_vectors(lambda x: jnp.exp(x)[INDICES] * VECTOR + 1), "x"), INDICES[:, None]
    )
    pairs = compute_dependency_pattern(
        trace_on_vectors(lambda x: jnp.einsum("ij,ij->i", x.reshape(2, 2)[INDICES // 2], MATRIX[:, :2])), "x"
    )
    np.testing.assert_array_equal(pairs, INDICES[:, None] // 2 * 2 + [1, 0])


@pytest.mark.thorough
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(range(6)), st.integers(0, 2**31 - 1))
def test_gather_at_latent_indices_has_correct_value_and_dependencies(case_index, seed):
    function = [
        lambda table, z: table[z],
        lambda table, z: table[:, z],
        lambda table, z: table[z[:-1], z[1:]],
        lambda table, z: table[z.reshape(2, 2), 1:, 0],
        lambda table, z: jnp.take_along_axis(table[z, 0], z[::-1, None] % 2, -1),
        lambda table, z: jax.vmap(lambda row, i: row[i], (1, 0))(table, z[:3]),
    ][case_index]
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(3, 3, 2)).astype(np.float32)
    z = rng.integers(3, size=4, dtype=np.int32)
    node = trace_function(function, make_input("table", table.shape, table.dtype), make_input("z", z.shape, z.dtype))
    result = np.asarray(function(jnp.asarray(table), z))
    np.testing.assert_array_equal(build_program(node)({"table": jnp.asarray(table), "z": jnp.asarray(z)}), result)
    pattern = compute_dependency_pattern(node, "z")
    assert pattern.shape[-1] <= 2
    for i in range(4):
        is_changed = function(jnp.asarray(table), (z + (np.arange(4) == i)) % 3) != result
        assert np.all((pattern == i).any(-1) | ~is_changed)
