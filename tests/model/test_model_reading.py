"""The posterior is exact for valid NumPyro models with unusual sites, indices, derivatives or arguments."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.contrib.control_flow import scan
from scipy import sparse
from support import assert_moments, get_update_titles, sample_posterior

import jaxgibbs as jg
from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.power import find_monomial_degree
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.tracing import trace_function

X = np.array([[1, -2.0], [1, -1], [1, 0.5], [1, 1], [1, 2]])
OUTCOME = np.array([-1.0, 0.3, 0.4, 2.0, 1.5])
COUNTS = np.array([3, 0, 2, 5, 4])
INDICES = np.array([0, 1, 9, 1, 4])
VECTOR = make_input("x", (3,), np.dtype(np.float32))


def build_regression(compute_mean):
    def define_model():
        b = numpyro.sample("b", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(compute_mean(b), 1.0), obs=OUTCOME)

    return jg.Model(define_model)


def assert_exact_regression(compute_mean, design, offset=0.0):
    conditional = jg.plan(build_regression(compute_mean), fallback=False).conditional("b", {})
    precision = np.eye(2) + design.T @ design
    np.testing.assert_allclose(conditional.precision_matrix, precision, rtol=1e-4, atol=1e-5)
    expected_mean = np.linalg.solve(precision, design.T @ (OUTCOME - offset))
    np.testing.assert_allclose(conditional.mean, expected_mean, rtol=1e-4, atol=1e-5)


def attach_jvp(function, rule):
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvp(lambda primals, tangents: rule(*primals, *tangents))
    return wrapped


def attach_exact_vjp(function):
    wrapped = jax.custom_vjp(lambda x: function(x))
    wrapped.defvjp(lambda x: (function(x), x), lambda x, cotangent: jax.vjp(function, x)[1](cotangent))
    return wrapped


@pytest.mark.parametrize(
    "identity",
    [
        lambda x: optax.scale_gradient(x, 0.1),
        lambda x: jax.lax.stop_gradient(x),
        jax.jit(lambda x: 2 * jax.lax.stop_gradient(x / 2)),
        attach_jvp(lambda x: x, lambda x, tangent: (x + 1, -tangent)),
        attach_exact_vjp(lambda x: x),
    ],
)
def test_exact_updates_ignore_derivative_rules(identity):
    assert_exact_regression(lambda b: identity(X @ b), X)

    def define_model():
        numpyro.sample("y", dist.Poisson(identity(numpyro.sample("rate", dist.Gamma(2.0, 1.0)))), obs=COUNTS)

    conditional = jg.plan(jg.Model(define_model), fallback=False).conditional("rate", {})
    assert (conditional.concentration, conditional.rate) == pytest.approx((16, 6))


def test_monomial_proof_rejects_a_rule_that_is_wrong_only_far_from_the_origin():
    root = attach_jvp(jnp.sqrt, lambda x, tangent: (jnp.sqrt(x), tangent * jnp.where(x > 50, 1, 0.5 / jnp.sqrt(x))))
    assert find_monomial_degree(trace_function(root, VECTOR), "x") is None


@pytest.mark.parametrize(
    "function",
    [
        attach_jvp(jnp.tanh, lambda x, tangent: (jnp.tanh(x), -3 * tangent)),
        attach_jvp(jnp.tanh, lambda x, tangent: (x, tangent / jnp.cosh(x) ** 2)),
        attach_jvp(jnp.tanh, lambda x, tangent: (jnp.where(x > 4, 7, jnp.tanh(x)), tangent / jnp.cosh(x) ** 2)),
        attach_exact_vjp(jnp.tanh),
        jax.custom_gradient(lambda x: (jnp.tanh(x), lambda cotangent: 0 * cotangent)),
        lambda x: x + jax.lax.stop_gradient(jnp.tanh(x) - x),
    ],
)
def test_a_nonlinear_function_has_the_value_and_gradient_of_its_primal(function):
    point = jnp.array([-0.7, 0.2, 5.0])
    program = build_program(trace_function(function, VECTOR))
    value, gradient = jax.value_and_grad(lambda x: program({"x": x}).sum())(point)
    assert value == pytest.approx(np.tanh(point).sum(), rel=1e-5)
    np.testing.assert_allclose(gradient, np.cosh(point) ** -2, atol=1e-5)


def test_custom_rule_that_avoids_nan_is_preserved():
    root = attach_jvp(jnp.sqrt, lambda x, tangent: (jnp.sqrt(x), tangent * jnp.where(x > 0, 0.5 / jnp.sqrt(x), 0)))
    program = build_program(trace_function(lambda x: root(x * np.array([0.0, 1, 4])).sum(), VECTOR))
    np.testing.assert_allclose(jax.grad(lambda x: program({"x": x}))(jnp.ones(3)), [0, 0.5, 1])


def test_stop_gradient_before_a_while_loop_is_preserved():
    def compute_root(x):
        constant = jax.lax.stop_gradient(x)
        root = jax.lax.while_loop(lambda r: (r * r - constant).max() > 1e-4, lambda r: (r + constant / r) / 2, constant)
        return ((root + x / root) / 2).sum()

    program = build_program(trace_function(compute_root, VECTOR))
    gradient = jax.grad(lambda x: program({"x": x}))(jnp.array([4.0, 16, 25]))
    np.testing.assert_allclose(gradient, [1 / 4, 1 / 8, 1 / 10], rtol=1e-4)


@pytest.mark.parametrize("is_merged_site_recorded", [False, True])
def test_names_alone_do_not_trigger_obs_mask_handling(is_merged_site_recorded):
    def define_model():
        missing = numpyro.sample("age_unobserved", dist.Normal(0.0, 1.0).mask(False))
        observed = numpyro.sample("age_observed", dist.Normal(0.0, 1.0).mask(False), obs=OUTCOME)
        age = jnp.append(observed, missing)
        age = numpyro.deterministic("age", age) if is_merged_site_recorded else age
        numpyro.sample("age_density", dist.Normal(1.0, 2.0), obs=age)

    conditional = jg.plan(jg.Model(define_model)).conditional("age_unobserved", {})
    assert (conditional.loc, conditional.scale) == pytest.approx((1, 2))


@pytest.mark.thorough
def test_obs_mask_is_supported_inside_a_scan_and_a_scope():
    is_observed = np.array([True, False, True, True, False])

    def define_model():
        mu = numpyro.sample("mu", dist.Normal())

        def step(carry, row):
            return carry, numpyro.sample("y", dist.Normal(mu, 1.0), obs=row[0], obs_mask=row[1])

        with numpyro.handlers.scope(prefix="inner"):
            scan(step, 0.0, (OUTCOME, is_observed))

    plan = jg.plan(jg.Model(define_model))
    assert get_update_titles(plan) == {"mu": "Gaussian block", "inner/y_unobserved": "predictive"}
    assert_moments(sample_posterior(plan, chains=16, draws=300)["mu"], OUTCOME[is_observed].sum() / 4, 0.5)


def test_a_deterministic_pytree_has_one_site_for_each_leaf():
    def define_model():
        b = numpyro.sample("b", dist.Normal().expand([2]))
        numpyro.deterministic("absent", None)
        numpyro.deterministic(
            "d", {"twice": 2 * b, "stacked": [b[1], b[0]], "nested": {"ragged": (b[0], b), "no": None}}
        )
        numpyro.deterministic("pair", namedtuple("Pair", "vector total")(b, b.sum()))
        numpyro.sample("y", dist.Normal(X @ b, 1.0), obs=OUTCOME)

    posterior = sample_posterior(jg.Model(define_model), chains=16, draws=300)
    b = posterior["b"]
    expected = {"d.twice": 2 * b, "d.stacked": b[..., ::-1], "d.nested.ragged.0": b[..., 0], "d.nested.ragged.1": b}
    expected |= {"pair.vector": b, "pair.total": b.sum(-1)}
    assert set(posterior.draws) == {"b", *expected}
    for name, values in expected.items():
        np.testing.assert_allclose(posterior[name], values, atol=1e-6)


@pytest.mark.parametrize(
    "get_multiplier",
    [
        lambda: numpyro.param("p", lambda key: 2.0),
        lambda: numpyro.param("p", 2.0, constraint=dist.constraints.positive),
        lambda: numpyro.param("p", lambda key: {"w": 2 + 0 * jax.random.normal(key)})["w"],
        lambda: 2 + 0 * jax.random.normal(numpyro.prng_key()),
    ],
)
def test_a_parameter_is_fixed_at_its_initial_value(get_multiplier):
    assert_exact_regression(lambda b: get_multiplier() * (X @ b), 2 * X)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda b: jnp.ones(5).at[INDICES].add(X @ b, mode="drop"),
        lambda b: jnp.ones(5).at[np.array([0, 7, 2, 3, 8])].set(X @ b, mode="drop"),
        jax.jit(lambda b: jax.ops.segment_sum(X @ b, INDICES - 1, 5, mode="drop")),
        lambda b: jnp.zeros(5).at[INDICES].add(X @ b, mode="clip"),
        lambda b: b.at[INDICES].get(mode="fill", fill_value=3.0),
        lambda b: jnp.where(INDICES < 2, jnp.take(b, INDICES, mode="fill"), 1.0),
        lambda b: jnp.take(b, INDICES, mode="clip"),
    ],
)
def test_an_explicit_mode_allows_indices_out_of_range(compute_mean):
    offset = np.asarray(compute_mean(jnp.zeros(2)))
    design = np.stack([compute_mean(unit) - offset for unit in jnp.eye(2)], axis=1)
    assert_exact_regression(compute_mean, design, offset)


def test_explicit_mode_applies_only_to_the_call_that_passes_it():
    def compute_mean(b):
        return jnp.zeros(5).at[INDICES].add(X @ b, mode="drop") + jnp.zeros(5).at[INDICES - 1].add(X @ b)

    with pytest.raises(jg.ModelError, match="y uses the index 8"):
        build_regression(compute_mean)


def test_a_fill_at_a_latent_index_is_not_clipped():
    index = make_input("z", (2,), np.dtype(np.int32))
    node = trace_function(lambda x, z: jnp.nan_to_num(x.at[z].get(mode="fill")), VECTOR, index)
    np.testing.assert_array_equal(build_program(node)({"x": jnp.ones(3), "z": jnp.array([1, 3])}), [1, 0])


def test_a_fill_value_is_not_a_power_of_the_site():
    node = trace_function(lambda x: x.at[INDICES].get(mode="fill", fill_value=2.0), VECTOR)
    assert find_monomial_degree(node, "x") is None
    assert find_monomial_degree(node, "x", allow_independent_elements=True) == 1


@pytest.mark.parametrize("sparse_type", [sparse.dok_array, sparse.dok_matrix])
def test_sparse_matrix_that_subclasses_dict_is_converted(sparse_type):
    def define_model(design):
        numpyro.sample("y", dist.Normal(design @ numpyro.sample("b", dist.Normal().expand([2])), 1.0), obs=OUTCOME)

    conditional = jg.plan(jg.Model(define_model, sparse_type(X)), fallback=False).conditional("b", {})
    np.testing.assert_allclose(conditional.precision_matrix, np.eye(2) + X.T @ X, rtol=1e-4)
