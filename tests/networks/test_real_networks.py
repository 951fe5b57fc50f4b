"""Networks of the bnlearn repository, compared with pyAgrum's junction tree."""

import numpy as np
import pytest
from network_workloads import (
    NETWORK_NAMES,
    compute_errors,
    compute_exact_marginals,
    compute_small_budget,
    load_example_network,
    sample_leaf_evidence,
    select_targets,
)
from support import mark_slow_after

OTHER_NETWORK_NAMES = ["andes", "barley", "hailfinder", "mildew", "munin1", "pathfinder", "sachs", "water"]


def assert_marginals_match_exact(name, seed):
    network = load_example_network(name)
    evidence = sample_leaf_evidence(network, seed)
    targets = select_targets(name, network, evidence)
    expected = compute_exact_marginals(network, evidence, targets)
    for options in {}, {"budget": compute_small_budget(network, evidence)}:
        errors, standard_errors = compute_errors(network.query(targets, evidence, seed=seed, **options), expected)
        assert errors.max() < 0.005
        assert standard_errors.max() <= 0.001
        assert np.all(errors <= 5 * standard_errors + 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("name", mark_slow_after(4, NETWORK_NAMES[:-1]))
def test_marginals_match_exact_with_default_and_small_budget(name):
    assert_marginals_match_exact(name, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ["link", *OTHER_NETWORK_NAMES])
def test_marginals_of_larger_networks_match_exact(name, seed):
    assert_marginals_match_exact(name, seed)


@pytest.mark.thorough
@pytest.mark.parametrize("budget", [2**24, 16])
def test_standard_errors_are_calibrated(budget):
    network = load_example_network("hepar2")
    evidence = sample_leaf_evidence(network)
    expected = compute_exact_marginals(network, evidence)
    answers = [network.query(evidence=evidence, seed=seed, budget=budget, precision=0.005) for seed in range(20)]
    errors, standard_errors = np.concatenate([compute_errors(answer, expected) for answer in answers], axis=1)
    assert 0.85 < np.sqrt(np.mean(np.square(errors / standard_errors)[standard_errors > 3e-4])) < 1.15
