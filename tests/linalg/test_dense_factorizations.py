"""Dense Cholesky factorizations and triangular solves, against NumPy and LAPACK."""

import itertools

import jax
import numpy as np
import pytest

from jaxgibbs.linalg import dense
from jaxgibbs.linalg.primitives import evaluate_unrolled


@pytest.mark.thorough
@pytest.mark.parametrize("dimension", [1, 7, 16, 17])
def test_gaussian_draws_match_numpy(dimension):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(3, dimension, dimension + 4)) * np.geomspace(0.1, 50, dimension)[:, None]
    linear_term, noise = rng.normal(size=(2, 3, dimension))
    precision = factors @ factors.mT
    expected = np.linalg.inv(np.linalg.cholesky(precision)).mT
    np.testing.assert_allclose(jax.vmap(dense.compute_covariance_factor)(precision), expected, rtol=1e-3, atol=1e-5)
    mean = np.linalg.solve(precision, linear_term[..., None]) + expected @ noise[..., None]
    np.testing.assert_allclose(
        jax.vmap(dense.solve_cholesky)(precision, linear_term, noise)[0], mean[..., 0], rtol=1e-3, atol=1e-4
    )


@pytest.mark.thorough
@pytest.mark.parametrize("dimension", [1, 3])
def test_unrolled_factorizations_match_lapack(dimension):
    rng = np.random.default_rng(0)
    a, b = (
        rng.normal(size=(2, dimension, dimension)).astype(np.float32) + 3 * np.eye(dimension, dtype=np.float32)
        for _ in range(2)
    )
    np.testing.assert_allclose(evaluate_unrolled("cholesky", {}, [a @ a.mT]), np.linalg.cholesky(a @ a.mT), rtol=1e-5)
    for flags in itertools.product([False, True], repeat=4):
        params = dict(zip(["left_side", "lower", "transpose_a", "unit_diagonal"], flags, strict=True))
        expected = jax.lax.linalg.triangular_solve(a, b, **params)
        np.testing.assert_allclose(
            evaluate_unrolled("triangular_solve", params, [a, b]), expected, rtol=1e-4, atol=1e-6
        )
