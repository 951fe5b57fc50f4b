"""The public variates, in float32, against closed forms."""

import exact_polya_gamma as exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special, stats

import jaxgibbs as jg
from jaxgibbs.graph.tracing import iterate_equations
from jaxgibbs.random import _normal, _polya_gamma, _uniform, keys

KEY = jax.random.key(3)
DRAW_COUNT = 400_000


def assert_mean(draws, expected, relative_tolerance=3e-6):
    draws = np.asarray(draws, float)
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / len(draws) ** 0.5 + relative_tolerance * abs(expected)


@pytest.mark.thorough
@pytest.mark.parametrize("c", [0, 1e-8, 3, -3, 200, 1e4])
@pytest.mark.parametrize("b", [0.01, 0.1, 1, 1.5, 2.7, 7.9, 50, 1e4])
def test_polya_gamma_mean_variance_and_laplace_transform(b, c):
    x = np.asarray(jg.random.polya_gamma(KEY, float(b), float(c), (DRAW_COUNT,)), float)
    assert x.min() > 0
    assert_mean(x, exact.compute_mean(b, c))
    assert_mean((x - exact.compute_mean(b, c)) ** 2, exact.compute_variance(b, c))
    for t in np.array([0.3, 3]) / exact.compute_mean(b, c):
        assert_mean(np.exp(-t * x), np.exp(exact.compute_log_laplace_transform(b, c, t)), relative_tolerance=1e-5)


def test_the_closed_forms_give_the_known_moments():
    assert (exact.compute_mean(1, 3), exact.compute_variance(1, 3)) == pytest.approx((0.150858, 0.0117424), rel=1e-5)


@pytest.mark.thorough
def test_polya_gamma_at_the_edges_of_its_domain():
    x = jg.random.polya_gamma(
        KEY, np.array([0, -1, np.nan, 1, 1, 1e-30, 1e9]), np.array([2, 2, 2, np.nan, np.inf, 0, 1e30])
    )
    assert x[0] == 0
    assert np.isnan(x[1:4]).all()
    assert np.isfinite(x[4:]).all() and (x[4:] > 0).all()


@pytest.mark.thorough
def test_integers_give_the_same_draws_as_floats():
    c = np.arange(-3, 4)
    np.testing.assert_array_equal(jg.random.polya_gamma(KEY, 2, c), jg.random.polya_gamma(KEY, 2.0, c.astype(float)))


@pytest.mark.thorough
def test_a_polya_gamma_draw_does_not_depend_on_other_elements_of_b():
    alone, mixed = (float(jg.random.polya_gamma(KEY, np.array([1.0, other]), 2.0)[0]) for other in (1.0, 0.3))
    assert alone == pytest.approx(mixed, rel=1e-5)


@pytest.mark.thorough
def test_the_smallest_and_largest_uniforms_give_finite_positive_draws():
    bits = jnp.array([0, 2**32 - 1], jnp.uint32)
    u = _uniform.convert_bits_to_uniform(bits, bits, np.float32)[:, None]
    assert u.min() > 0 and u.max() < 1
    z = _normal.compute_normal_quantile(u)
    c = jnp.array([0, 3, 200, 1e4])
    small = _polya_gamma.compute_small_shape_variate(z, u[::-1], u, u, jnp.float32(0.01), c)
    unit = _polya_gamma.compute_unit_shape_quantile(z, c)
    large = _polya_gamma.compute_large_shape_quantile(z, jnp.float32(2.7), c)
    for x in small, unit, large:
        assert np.isfinite(x).all() and (x > 0).all()


@pytest.mark.thorough
def test_unrolled_threefry_matches_jax():
    key_data = jax.random.key_data(KEY)
    counters = jax.random.bits(KEY, (2, 50))
    np.testing.assert_array_equal(
        _uniform.apply_threefry(key_data, *counters), threefry_2x32(key_data, counters.ravel()).reshape(2, -1)
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("bound", "mean"), [(4, 4.22561), (5.5, 5.67141), (8, 8.12137), (14, 14.07072), (40, 40.02497)]
)
def test_far_normal_tails(bound, mean, sign):
    x = sign * jg.random.truncated_normal(KEY, *sorted([sign * float(bound), sign * np.inf]), (DRAW_COUNT,))
    assert x.min() >= bound
    assert_mean(x, mean, relative_tolerance=1e-6)


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        (-np.inf, np.inf),
        (-1, 2),
        (0.5, 0.6),
        (-40.1, -40),
        (9, 9.5),
        (1e-8, 2e-8),
        (-0.004, 0.004),
        (20, 20.009),
        (-3, 50),
    ],
)
def test_two_sided_truncated_normal(lower, upper):
    lower = np.float32(lower)
    upper = np.float32(upper)
    x = np.asarray(jg.random.truncated_normal(KEY, lower, upper, (DRAW_COUNT,)), float)
    assert lower <= x.min() and x.max() <= upper
    distribution = (
        stats.uniform(lower, upper - lower) if upper - lower < 1e-6 else stats.truncnorm(float(lower), float(upper))
    )
    assert stats.kstest(x[:50_000], distribution.cdf).pvalue > 1e-3


def test_truncated_normal_at_the_edges_of_its_domain():
    x = jg.random.truncated_normal(KEY, np.array([2, 1e30, 1, np.nan]), np.array([2, np.inf, 0, 1]))
    np.testing.assert_array_equal(x, np.array([2, 1e30, np.nan, np.nan], np.float32))


@pytest.mark.parametrize("a", [0.001, 0.01, 0.5, 1, 2.3, 400])
def test_gamma(a):
    log_x = np.asarray(jg.random.log_gamma(KEY, float(a), (DRAW_COUNT,)), float)
    assert_mean(log_x, special.digamma(a))
    assert stats.kstest(log_x, stats.loggamma(a).cdf).pvalue > 1e-3
    x = jg.random.gamma(KEY, float(a), (DRAW_COUNT,))
    assert x.min() > 0
    assert_mean(x, a)


def test_a_sparse_dirichlet_from_log_gammas_is_on_the_simplex():
    x = jax.nn.softmax(jg.random.log_gamma(KEY, 0.01, (DRAW_COUNT, 3)))
    np.testing.assert_allclose(x.sum(1), 1, rtol=1e-5)
    assert_mean(x[:, 0], 1 / 3)


@pytest.mark.parametrize(("mean", "concentration"), [(1e6, 1), (2.5, 0.3), (0.01, 40), (np.inf, 2)])
def test_inverse_gaussian(mean, concentration):
    x = np.asarray(jg.random.inverse_gaussian(KEY, float(mean), float(concentration), (DRAW_COUNT,)), float)
    assert x.min() > 0 and np.isfinite(x).all()
    distribution = (
        stats.levy(scale=concentration) if mean == np.inf else stats.invgauss(mean / concentration, scale=concentration)
    )
    assert stats.kstest(x, distribution.cdf).pvalue > 1e-3


SAMPLERS = [
    jg.random.polya_gamma,
    jg.random.truncated_normal,
    jg.random.inverse_gaussian,
    lambda k, a, b: jg.random.gamma(k, a * b),
]


@pytest.mark.thorough
@pytest.mark.parametrize("sample", SAMPLERS)
def test_variates_broadcast_and_transform_with_no_loop_or_callback(sample):
    first = jnp.array([[0.5], [1.0]])
    second = jnp.array([2.0, 3.0, 4.0])
    keys = jax.random.split(KEY, 5)
    batch = jax.jit(jax.vmap(lambda key: sample(key, first, second)))(keys)
    assert batch.shape == (5, 2, 3) and len(np.unique(batch)) == batch.size
    np.testing.assert_allclose(batch[2], sample(keys[2], first, second), rtol=1e-5)
    names = {equation.primitive.name for equation in iterate_equations(jax.make_jaxpr(sample)(KEY, first, second))}
    assert not [name for name in names if name in ("while", "scan") or "callback" in name]


@pytest.mark.thorough
@pytest.mark.parametrize("key", [jax.random.PRNGKey(3), jax.random.key(3, impl="rbg")], ids=["legacy", "rbg"])
def test_other_key_implementations_are_accepted(key):
    assert_mean(jg.random.polya_gamma(key, 1.0, 3.0, (DRAW_COUNT,)), 0.150858)


@pytest.mark.thorough
@pytest.mark.parametrize("sample", SAMPLERS)
def test_double_precision(sample):
    single = sample(KEY, np.full(1000, 0.7), 3.0)
    with jax.enable_x64():
        double = sample(KEY, np.full(1000, 0.7), 3.0)
        assert (single.dtype, double.dtype) == (np.float32, np.float64)
        assert sample(KEY, np.full(2, 0.7, np.float32), 3.0).dtype == np.float32
    np.testing.assert_allclose(single, np.asarray(double), rtol=1e-3)


@pytest.mark.thorough
def test_split_keys_are_distinct_and_their_draws_uncorrelated():
    """The root keys are those of adjacent chains and sweeps, and each is split twice."""
    levels = [
        keys.wrap_key_data(np.stack(np.meshgrid(np.arange(32), np.arange(128)), -1).reshape(-1, 2).astype(np.uint32))
    ]
    for _ in range(2):
        levels.append(jax.vmap(lambda key: keys.split_key(key, 8))(levels[-1]).ravel())
    key_data = np.concatenate([jax.random.key_data(level) for level in levels])
    assert len(np.unique(key_data, axis=0)) == len(key_data)
    draws = np.hstack([jax.vmap(jg.random.normal)(level).reshape(4096, -1) for level in levels])
    assert np.abs(np.corrcoef(draws.T) - np.eye(73)).max() < 4.5 / 64
