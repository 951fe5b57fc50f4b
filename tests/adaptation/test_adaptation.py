"""Step counts, schedules and mass matrices, against cases whose optimum is known."""

import numpy as np
import pytest
from scipy import special

from jaxgibbs.adaptation.cost import estimate_joint_costs
from jaxgibbs.adaptation.gaussian_fit import fit_gaussian
from jaxgibbs.adaptation.mass_matrix import estimate_conditional_scales, estimate_covariance_root
from jaxgibbs.adaptation.schedule import KernelCosts, SchedulePolicy, measure_efficiency
from jaxgibbs.adaptation.step_size import StepCountLimits, select_step_count

COVARIANCE = np.array([[4.0, 1.8], [1.8, 1.0]])
IS_GIBBS = np.arange(400) % 2 == 0


def simulate_chains(gibbs_correlations, hmc_correlations):
    """Return standard normal chains whose lag-one autocorrelations depend on the kernel of each sweep."""
    positions = np.random.default_rng(0).normal(size=(64, len(IS_GIBBS), len(gibbs_correlations)))
    for sweep in range(1, len(IS_GIBBS)):
        correlations = np.array(gibbs_correlations if IS_GIBBS[sweep] else hmc_correlations)
        positions[:, sweep] = (
            correlations * positions[:, sweep - 1] + np.sqrt(1 - correlations**2) * positions[:, sweep]
        )
    return positions


@pytest.mark.parametrize("step_count", [1, 20, 1000])
def test_the_step_count_converges_to_an_acceptance_rate_near_the_optimum(step_count):
    def compute_rate(step_count):
        return 2 * special.ndtr(-400 / step_count**2)

    for _ in range(8):
        step_count = select_step_count(step_count, compute_rate(step_count), 3.0, StepCountLimits(max_count=4096))
    assert 0.72 < compute_rate(step_count) < 0.82


@pytest.mark.parametrize(("acceptance_rate", "expected"), [(None, 12), (0.0, 20), (1.0, 4)])
def test_the_step_count_respects_its_limits(acceptance_rate, expected):
    assert select_step_count(12, acceptance_rate, 0.3, StepCountLimits(min_count=4, max_count=20)) == expected


def test_the_efficiency_of_each_kernel_is_measured_separately():
    positions = simulate_chains([0.9, 0.5], [0.0, -0.5])
    np.testing.assert_allclose(measure_efficiency(positions, IS_GIBBS), [0.1 / 1.9, 0.5 / 1.5], rtol=0.08)
    np.testing.assert_allclose(measure_efficiency(positions, ~IS_GIBBS), 1, rtol=0.08)


@pytest.mark.parametrize(
    ("gibbs_correlations", "hmc_correlations", "fraction_range"),
    [([0.999], [0.0], (0.02, 0.06)), ([0.0], [0.999], (0.94, 0.98)), ([0.0, 0.999], [0.999, 0.0], (0.45, 0.7))],
)
def test_the_schedule_favors_the_better_kernel_and_keeps_both(gibbs_correlations, hmc_correlations, fraction_range):
    positions = simulate_chains(gibbs_correlations, hmc_correlations)
    schedule = SchedulePolicy().select_schedule(KernelCosts(1, 1), positions, IS_GIBBS, ~IS_GIBBS)
    assert fraction_range[0] < schedule.gibbs_fraction < fraction_range[1]


def test_the_covariance_of_a_gaussian_is_recovered_from_draws_that_are_not_stationary():
    draws = np.random.default_rng(0).uniform(50, 51, (2000, 2))
    root, _ = estimate_covariance_root(np.eye(2), draws, -draws @ np.linalg.inv(COVARIANCE))
    np.testing.assert_allclose(root @ root.T, COVARIANCE, rtol=1e-3)


def test_conditional_scales_are_recovered_from_gradients():
    precision = np.linalg.inv(COVARIANCE)
    gradients = np.random.default_rng(0).multivariate_normal(np.zeros(2), precision, 20_000)
    np.testing.assert_allclose(
        estimate_conditional_scales(gradients, np.ones(2)), np.diag(precision) ** -0.5, rtol=0.02
    )


def test_the_gaussian_fit_leaves_out_chains_in_a_negligible_mode():
    offsets = np.random.default_rng(0).multivariate_normal(np.zeros(2), COVARIANCE, (32, 50))
    gradients = -offsets @ np.linalg.inv(COVARIANCE)
    is_outlier = np.arange(32) < 4
    log_densities = np.sum(offsets * gradients, -1) / 2 - 100 * is_outlier[:, None]
    fit = fit_gaussian(offsets + [1, 2] + 50 * is_outlier[:, None, None], gradients, log_densities, is_diagonal=False)
    assert sorted(fit.chain_indices) == list(range(4, 32))
    np.testing.assert_allclose(fit.mean, [1, 2], atol=1e-3)
    np.testing.assert_allclose(fit.root @ fit.root.T, COVARIANCE, rtol=1e-3)


def test_cheap_gibbs_steps_dominate_beside_an_expensive_marginalization():
    """Both kernels give independent draws, and a gradient costs about four Gibbs sweeps."""
    costs = estimate_joint_costs(gibbs=21_000, marginalization=20_000, row_count=4, root_entry_count=4)
    positions = np.random.default_rng(0).normal(size=(32, 40, 2))
    is_gibbs = np.arange(40) % 2 == 0
    schedule = SchedulePolicy().select_schedule(costs.estimate_kernel_costs(1), positions, is_gibbs, ~is_gibbs)
    assert schedule.gibbs_fraction > 0.95
