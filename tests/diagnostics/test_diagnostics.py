"""The diagnostics of stored draws, running statistics and networks, and the stopping rule."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from jaxgibbs.diagnostics import stored_draws
from jaxgibbs.diagnostics.convergence import check_convergence
from jaxgibbs.diagnostics.moments import summarize_groups
from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.networks.accumulator import MarginalAccumulator


def simulate_parameters(chain_count, draw_count):
    """Return seven parameters with different kinds of dependence and tails, as [parameter, chain, draw]."""
    rng = np.random.default_rng(chain_count + draw_count)
    noise = rng.normal(size=(7, chain_count, draw_count))
    is_accepted = rng.random((chain_count, draw_count)) < 0.6
    last_accepted = np.maximum.accumulate(np.arange(draw_count) * is_accepted, axis=1)
    return np.stack(
        [
            noise[0],  # independent
            lfilter([1], [1, -0.9], noise[1]),  # positively autocorrelated
            lfilter([1], [1, 0.6], noise[2]),  # antithetic
            np.take_along_axis(noise[3], last_accepted, 1),  # with ties from rejected proposals
            1 / noise[4],  # heavy-tailed
            noise[5] + np.arange(chain_count)[:, None] % 16 / 4,  # with different means in different superchains
            noise[6] + 1e4,  # with a large mean
        ]
    )


def find_problems(draws, min_ess=1000, *, may_be_constant=False, check_all_elements=False):
    constant_sites = {"x"} if may_be_constant else set()
    return check_convergence({"x": draws}, constant_sites, min_ess, check_all_elements=check_all_elements).problems


@pytest.mark.parametrize(("chain_count", "draw_count"), [(2, 501), (4, 1000), (64, 4), (64, 7), (128, 30), (32, 100)])
def test_diagnostics_of_stored_draws_match_arviz(chain_count, draw_count):
    draws = simulate_parameters(chain_count, draw_count)
    actual = stored_draws.compute_diagnostics(draws)
    np.testing.assert_allclose(actual.ess_bulk, array_stats.ess(draws), rtol=1e-3)
    np.testing.assert_allclose(actual.ess_tail, array_stats.ess(draws, method="tail", prob=(0.05, 0.95)), rtol=1e-3)
    np.testing.assert_allclose(actual.r_hat, array_stats.rhat(draws), rtol=1e-4)
    np.testing.assert_allclose(stored_draws.compute_mcse_mean(draws), array_stats.mcse(draws), rtol=1e-3)
    if chain_count >= 32:
        expected = array_stats.rhat_nested(draws, stored_draws.get_superchain_ids(chain_count))
        np.testing.assert_allclose(actual.r_hat_nested, expected, rtol=1e-5)


def test_group_moments_weight_groups_by_size_and_ignore_empty_groups():
    groups = summarize_groups(np.array([1.0, 5.0, 99.0]), np.array([30, 10, 0]))
    assert groups == (2.0, 6.0, 2)
    assert groups.standard_error == pytest.approx(3**0.5)


def test_rhat_of_running_statistics_matches_arviz_on_the_transformed_draws():
    draws = np.moveaxis(simulate_parameters(4, 1024), 0, -1)
    statistics = RunningStatistics.from_pilot_draws(draws[:, :32]).add_draws(draws[:, :100]).add_draws(draws[:, 100:])
    bulk = np.moveaxis(np.arcsinh((draws - statistics.center) / statistics.scale), -1, 0)
    tail = np.square(bulk - bulk.mean((1, 2), keepdims=True))
    expected = np.maximum(array_stats.rhat(bulk, method="split"), array_stats.rhat(tail, method="split"))
    np.testing.assert_allclose(statistics.compute_diagnostics().r_hat, expected, rtol=1e-9)


@pytest.mark.parametrize(("probabilities", "expected"), [([0.5, 0.5], 0), ([0.4, 0.6], 0.02 / 0.252), ([0, 1], 1)])
def test_the_between_chain_fraction_of_a_network(probabilities, expected):
    sums = 10 * np.stack([probabilities, np.subtract(1, probabilities)], 1)[..., None]
    accumulator = MarginalAccumulator(row_count=1, sweep_count=10, sums=sums)
    np.testing.assert_allclose(accumulator.compute_between_chain_fraction(), [expected])


def test_constant_chains_pass_only_if_they_are_equal_and_the_site_may_be_constant():
    equal = np.ones((4, 600))
    unequal = np.arange(4.0)[:, None] + np.zeros(600)
    assert find_problems(equal, 400) == ["x (frozen)"]
    assert find_problems(equal, 400, may_be_constant=True) == []
    assert len(find_problems(unequal, 400, may_be_constant=True)) == 1


def test_the_report_on_a_long_run_names_only_unconverged_elements():
    problems = find_problems(np.moveaxis(simulate_parameters(8, 20_000), 0, -1), check_all_elements=True)
    assert [problem.split()[0] for problem in problems] == ["x[5]"]


@pytest.mark.parametrize("check_all_elements", [False, True])
def test_one_unconverged_element_of_a_large_site_is_reported(check_all_elements):
    draws = np.random.default_rng(0).normal(size=(8, 1000, 500))
    draws[0, :, 321] *= 3
    (problem,) = find_problems(draws, check_all_elements=check_all_elements)
    assert problem.startswith("x[321] ")


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda x: x, lambda x: 1e4 + x, lambda x: np.sinh(3 * x)])
@pytest.mark.parametrize("draw_count", [250, 700, 2300])
def test_a_run_passes_if_and_only_if_its_unthinned_rhat_is_under_the_limit(draw_count, transform):
    """Thinning lowers the R-hat of these chains, and the stopping rule must correct for that."""
    outcomes = set()
    for rhat_excess in np.linspace(0.006, 0.014, 9):
        autocorrelation = rhat_excess * draw_count / (2 + rhat_excess * draw_count)
        noise = np.random.default_rng(0).normal(size=(128, draw_count + 200))
        draws = lfilter([1], [1, -autocorrelation], noise)[:, 200:]
        draws = transform(draws / draws.std())
        is_converged = not find_problems(draws)
        assert is_converged == (array_stats.rhat(draws) < 1.01)
        outcomes.add(is_converged)
    assert outcomes == {True, False}
