"""The HMC transition with each of its integrators, on densities whose draws are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxgibbs.kernels.leapfrog import LeapfrogParameters, step_leapfrog_hmc
from jaxgibbs.kernels.split_hmc import make_unevaluated_state, step_split_hmc

RNG = np.random.default_rng(0)
GUMBEL_DRAWS = jnp.asarray(RNG.gumbel(size=(50_000, 2)))
NOISE = jnp.asarray(RNG.normal(size=GUMBEL_DRAWS.shape))
UNIFORMS = jnp.asarray(RNG.uniform(1e-6, 1, size=GUMBEL_DRAWS.shape))


def compute_gumbel_terms(position):
    return [-position - jnp.exp(-position)]


def run_split_hmc(compute_remainder, **options):
    def step_single_chain(position, noise, uniforms):
        start = make_unevaluated_state(position)
        return step_split_hmc(
            jax.value_and_grad(compute_remainder), start, noise, uniforms, is_evaluated=False, **options
        )

    return jax.jit(jax.vmap(step_single_chain))(GUMBEL_DRAWS, NOISE, UNIFORMS)


def assert_keeps_gumbel(result):
    assert 0.2 < result.is_accepted.mean() < 0.95
    assert stats.kstest(np.ravel(result.state.position), "gumbel_r").pvalue > 1e-3


@pytest.mark.parametrize("is_independent", [False, True])
def test_split_hmc_keeps_the_density(is_independent):
    def compute_remainder(position):
        return compute_gumbel_terms(position)[0].sum() + position @ position / 2

    assert_keeps_gumbel(run_split_hmc(compute_remainder, step_count=2, is_independent=is_independent))


def test_split_hmc_has_no_energy_error_for_a_linear_remainder():
    result = run_split_hmc(lambda position: 3 * position.sum(), step_count=3, is_independent=False)
    np.testing.assert_allclose(result.acceptance_probability, 1, atol=1e-3)


def test_leapfrog_hmc_keeps_the_density():
    parameters = LeapfrogParameters.from_scales(np.array([1.0, 0.5]), trajectory_length=3.0, step_size=1.0)
    compute_gradient = jax.grad(lambda position: compute_gumbel_terms(position)[0].sum())
    step = jax.vmap(lambda key, x: step_leapfrog_hmc(key, compute_gumbel_terms, compute_gradient, x, parameters))
    assert_keeps_gumbel(jax.jit(step)(jax.random.split(jax.random.key(0), len(GUMBEL_DRAWS)), GUMBEL_DRAWS))
