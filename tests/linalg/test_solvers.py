"""`draw_gaussian` with each solver. A draw is affine in the noise, so its exact moments can be computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

from jaxgibbs.linalg import iterative, schur, solvers
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gaussian import draw_gaussian


class Case(NamedTuple):
    system: Any
    solver: Callable
    reshape_noise: Callable  # converts a vector of `noise_size` variates to the solver's format
    noise_size: int
    expected: CanonicalGaussian  # of the raveled solution


def make_direct_case(size, is_diagonal):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2 * size, size))
    precision = np.sum(design**2, 0) if is_diagonal else design.T @ design
    linear_term = rng.normal(size=size)
    system = CanonicalGaussian(jnp.asarray(linear_term), jnp.asarray(precision))
    expected = CanonicalGaussian(linear_term, np.diag(precision) if is_diagonal else precision)
    return Case(system, solvers.solve_direct, lambda noise: noise, size, expected)


def combine_blocks(linear_terms, precisions):
    """Combine Gaussians of shape [block, ...], with the coordinates ordered as a raveled [coordinate, block] array."""
    order = np.arange(linear_terms.size).reshape(linear_terms.shape).T.ravel()
    return CanonicalGaussian(linear_terms.T.ravel(), linalg.block_diag(*precisions)[np.ix_(order, order)])


def unroll_blocks(array):
    return list(jnp.moveaxis(jnp.asarray(array), 0, -1))


def make_block_diagonal_case():
    rng = np.random.default_rng(0)
    designs = rng.normal(size=(3, 5, 2))
    linear_terms = rng.normal(size=(3, 2))
    system = CanonicalGaussian(unroll_blocks(linear_terms), unroll_blocks(designs.mT @ designs))
    expected = combine_blocks(linear_terms, designs.mT @ designs)
    return Case(system, solvers.solve_block_diagonal, lambda noise: noise.reshape(2, 3), 6, expected)


def make_schur_case():
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(3, 2, 2))
    prior_factors = np.tril(rng.uniform(0.5, 2, (3, 2, 2)))
    residuals = rng.normal(size=(3, 2))
    system = schur.EffectSystem(*map(unroll_blocks, (residuals, loadings, prior_factors)))
    precisions = loadings.mT @ loadings + np.linalg.inv(prior_factors @ prior_factors.mT)
    expected = combine_blocks(np.matvec(loadings.mT, residuals), precisions)
    return Case(system, schur.solve_effects, lambda noise: noise.reshape(2, 3), 6, expected)


def make_iterative_case(uses_woodbury):
    """Three rows and five columns, with a standard normal prior."""
    rng = np.random.default_rng(0)
    design = jnp.asarray(rng.normal(size=(3, 5)))
    weights = jnp.asarray(rng.uniform(1, 3, 3))
    row_terms = jnp.asarray(rng.normal(size=3))
    system = iterative.RowSystem(
        [jnp.zeros(5), row_terms],
        [jnp.ones(5), weights],
        lambda x: [x, design @ x],
        lambda rows: rows[0] + rows[1] @ design,
    )
    information = weights @ design**2
    if uses_woodbury:
        preconditioner = iterative.make_woodbury_preconditioner(design.T, weights, jnp.ones(5), information)
    else:
        preconditioner = iterative.make_diagonal_preconditioner(1 + information)
    expected = CanonicalGaussian(row_terms @ design, np.eye(5) + design.T * weights @ design)
    return Case(system, iterative.ConjugateGradientSolver(preconditioner), lambda x: [x[:5], x[5:]], 8, expected)


CASES = {
    "diagonal": lambda: make_direct_case(3, is_diagonal=True),
    "dense, by elimination": lambda: make_direct_case(3, is_diagonal=False),
    "dense, by LAPACK": lambda: make_direct_case(30, is_diagonal=False),
    "block-diagonal": make_block_diagonal_case,
    "Schur complement": make_schur_case,
    "diagonal preconditioner": lambda: make_iterative_case(uses_woodbury=False),
    "Woodbury preconditioner": lambda: make_iterative_case(uses_woodbury=True),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_overrelaxed_draw_has_exact_conditional_moments(name):
    case = CASES[name]()
    coefficient = 0.7
    position = 0.4

    def draw_position(noise):
        return draw_gaussian(case.system, case.solver, case.reshape_noise(noise), position, coefficient)

    noises = np.r_[np.zeros((1, case.noise_size)), np.eye(case.noise_size)]
    draws, is_accurate = jax.jit(jax.vmap(draw_position))(noises)
    draws = np.reshape(draws, (len(noises), -1))
    covariance = np.linalg.inv(case.expected.precision)
    mean = covariance @ case.expected.linear_term
    noise_map = draws[1:] - draws[0]
    tolerance = 3e-3 if isinstance(case.solver, iterative.ConjugateGradientSolver) else 1e-5
    assert np.all(is_accurate)
    np.testing.assert_allclose(draws[0], mean - coefficient * (position - mean), atol=tolerance)
    np.testing.assert_allclose(noise_map.T @ noise_map, (1 - coefficient**2) * covariance, atol=tolerance)


def test_recover_noise_inverts_solve_effects():
    system = make_schur_case().system
    noise = jnp.arange(-3.0, 3.0).reshape(2, 3)
    np.testing.assert_allclose(system.recover_noise(schur.solve_effects(system, noise).position), noise, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("solver", [solvers.solve_dense, solvers.solve_block_diagonal])
def test_nearly_singular_precision_is_reported(solver):
    system = CanonicalGaussian(jnp.ones(2), jnp.array([[1, 1], [1, 1 + 1e-6]]))
    assert not draw_gaussian(system, solver, jnp.zeros(2)).is_accurate
