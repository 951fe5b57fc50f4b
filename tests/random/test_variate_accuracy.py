"""The stated errors of the fitted variates, computed against exact distribution functions before rounding."""

import exact_polya_gamma as exact
import jax
import mpmath
import numpy as np
import pytest
from scipy import special, stats

from jaxgibbs.random import _gamma as gamma
from jaxgibbs.random import _normal as normal
from jaxgibbs.random import _polya_gamma as pg

TILTS = np.r_[0, 1e-8, np.linspace(0.1, 30, 61), np.geomspace(33, 1e6, 14), 200, 1e4]
SCORES = np.linspace(-8, 8, 321)
SCORE_WEIGHTS = stats.norm.pdf(SCORES) * (SCORES[1] - SCORES[0])


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def compute_quantile_errors(b, quantiles):
    """Return the largest Kolmogorov distance and relative error of the mean, over `TILTS`."""
    assert (np.diff(quantiles) > 0).all()
    pairs = list(zip(TILTS, quantiles, strict=True))
    distance = max(
        np.abs(exact.compute_cdf(b, c, x[40:-40:2]) - special.ndtr(SCORES[40:-40:2])).max() for c, x in pairs
    )
    return distance, max(abs(SCORE_WEIGHTS @ x / exact.compute_mean(b, c) - 1) for c, x in pairs)


@pytest.mark.parametrize(("b", "c"), [(1, 0), (1, 3), (2.7, 0.5), (7.9, 20)])
def test_the_exact_cdf_agrees_with_the_alternating_series(b, c):
    x = exact.compute_mean(b, c) * np.array([0.3, 0.8, 1, 1.4, 3])
    n = np.arange(60)[:, None]
    level = n + b / 2
    first_passage = np.exp(-c * level) * special.ndtr((c * x - level) / np.sqrt(x))
    first_passage += np.exp(c * level + special.log_ndtr(-(c * x + level) / np.sqrt(x)))
    series = (2 * np.cosh(c / 2)) ** b * ((-1) ** n * special.binom(n + b - 1, n) * first_passage).sum(0)
    np.testing.assert_allclose(exact.compute_cdf(b, c, x), series, atol=1e-9)


@pytest.mark.parametrize(("b", "c"), [(0.01, 0.0), (0.4, 3.0), (0.9, 40.0)])
def test_an_inverse_gaussian_and_the_exact_jumps_make_a_polya_gamma(b, c):
    a = np.hypot(np.pi, c)
    nodes, weights = np.polynomial.legendre.leggauss(200)
    root = (nodes + 1) * 4 / a
    jump_probability = float(pg.compute_jump_probability(b, c))
    for t in a * a * np.array([0.1, 1, 5]):
        jumps = 1 - t * np.sum(
            weights * 8 / a * root * np.exp(-t * root**2) * (1 - exact.compute_jump_cdf(b, c, root**2))
        )
        first_passage = np.exp(b / 2 * (a - np.sqrt(a * a + 2 * t)))
        expected = (np.cosh(c / 2) / np.cosh(np.sqrt(c * c / 4 + t / 2))) ** b
        assert first_passage * (1 - jump_probability + jump_probability * jumps) == pytest.approx(expected, rel=1e-8)


def test_polya_gamma_accuracy_at_unit_shape():
    distance, mean_error = compute_quantile_errors(
        1, np.asarray(pg.compute_unit_shape_quantile(SCORES.copy(), TILTS[:, None].copy()))
    )
    assert distance < 1e-5
    assert mean_error < 2e-6


@pytest.mark.parametrize("b", [1.0001, 1.1, 1.5, 2, 2.7, 4, 7.9, 17, 50, 400, 1e4, 1e6])
def test_polya_gamma_accuracy_at_large_shapes(b):
    distance, mean_error = compute_quantile_errors(
        b, np.asarray(pg.compute_large_shape_quantile(SCORES.copy(), b, TILTS[:, None].copy()))
    )
    assert distance < 1e-4
    assert mean_error < 2e-6


@pytest.mark.parametrize("b", [1e-4, 0.01, 0.1, 0.33, 0.5, 0.8, 0.9999])
def test_polya_gamma_accuracy_at_small_shapes(b):
    """The inverse Gaussian part is exact, and adding it cannot increase a Kolmogorov distance."""
    h = SCORES[161:].copy()  # half-normal scores
    score_weights = 2 * SCORE_WEIGHTS[161:]
    jumps = np.asarray(pg.compute_jump_quantile(h, b, TILTS[:, None].copy()))
    jump_probabilities = np.asarray(pg.compute_jump_probability(b, TILTS.copy()))
    assert (np.diff(jumps) > 0).all()
    for c, x, jump_probability in zip(TILTS, jumps, jump_probabilities, strict=True):
        assert jump_probability * np.abs(exact.compute_jump_cdf(b, c, x) - (2 * special.ndtr(h) - 1)).max() < 1e-4
        assert (
            abs((b / (2 * np.hypot(np.pi, c)) + jump_probability * score_weights @ x) / exact.compute_mean(b, c) - 1)
            < 2e-6
        )


@pytest.mark.parametrize("a", [1, 1.01, 1.5, 2, 3.7, 10, 88, 1e3, 1e5, 1e8])
def test_gamma_accuracy(a):
    x = a * np.exp(np.asarray(gamma.compute_log_ratio(SCORES.copy(), float(a))))
    assert (np.diff(x) > 0).all()
    assert np.abs(special.gammainc(a, x) - special.ndtr(SCORES)).max() < 2e-6
    assert abs(SCORE_WEIGHTS @ x / a - 1) < 2e-6


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
def test_normal_log_cdf_and_its_derivative(dtype, tolerance):
    x = np.r_[-np.geomspace(1e-3, 1e4, 200), np.linspace(0, 9, 50)].astype(dtype)
    value, derivative = jax.vmap(jax.value_and_grad(normal.compute_log_cdf))(x)
    with mpmath.workdps(40):
        expected = np.array([[mpmath.log(mpmath.ncdf(v)), mpmath.npdf(v) / mpmath.ncdf(v)] for v in x.tolist()], float)
    np.testing.assert_allclose(np.c_[value, derivative], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-11)])
@pytest.mark.parametrize("upper", [50, 6, 1, 0, -0.3, -4, -9.3, -14, -40, -1000])
def test_truncated_normal_quantiles(dtype, tolerance, upper):
    u = np.r_[2.0**-24, np.linspace(0.001, 0.999, 199), 1 - 2.0**-24].astype(dtype)
    expected = special.ndtri_exp(np.log(u.astype(float)) + special.log_ndtr(upper))
    np.testing.assert_allclose(
        normal.compute_quantile_below(u, np.asarray(upper, dtype)), expected, tolerance, tolerance
    )
