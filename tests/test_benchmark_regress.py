"""The workloads and the control flow of scripts/benchmark_regress.py."""

import benchmark_regress
import numpy as np
import pytest
from benchmark import Measurement, has_converged
from formula_workloads import BAMBI_FAMILIES, WORKLOADS

import jaxgibbs as jg


@pytest.mark.thorough
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_builds_a_regression(name):
    workload = WORKLOADS[name]
    assert workload.family in BAMBI_FAMILIES
    jg.Regression(workload.formula, workload.load_frame(), workload.family)


def test_search_extends_the_fit_and_returns_a_converged_prefix():
    draws = np.random.default_rng(0).normal(size=(2, 2000))
    fit_lengths = []

    def run_fit(draw_count):
        fit_lengths.append(draw_count)
        return {"x": draws[:, :draw_count]}

    draw_count = benchmark_regress.search_draw_count(run_fit, 300, timeout=60)
    assert fit_lengths == [300, 1200]
    assert draw_count < 800
    assert has_converged(run_fit(draw_count))


def test_search_stops_at_the_timeout():
    separated_chains = np.random.default_rng(0).normal([[0], [5]], size=(2, 300))
    assert benchmark_regress.search_draw_count(lambda _: {"x": separated_chains}, 300, timeout=0) == 300


@pytest.mark.parametrize(
    ("peer_result", "expected_peer_row", "expected_speedups"),
    [
        ("converged", "| 700 | 20.0 |  | 20.0 |  |  | 1.00 |", "| 4.0 | 5.0 | 4.0 | 5.0 | 5.0 |"),
        ("unconverged", "| 700 | over 20.0 |  |  |  |  | 1.00 |", "| 4.0 | over 5.0 | 4.0 | over 5.0 |  |"),
        ("failed", "|  | no result |  |  |  |  |  |", "| 4.0 |  | 4.0 |  |  |"),
    ],
)
def test_rows_compare_with_the_peer(peer_result, expected_peer_row, expected_speedups, monkeypatch, capsys):
    cache_directories = []

    def run_child_process(name, sampler, arguments, cache_directory, timeout):
        is_peer = sampler != "jaxgibbs"
        if is_peer and peer_result == "failed":
            return None
        if is_peer:
            cache_directories.append(cache_directory)
            assert "--search" in arguments or arguments == ["--draw-count", "700"]
        measurement = Measurement(20 if is_peer else 4, not is_peer or peer_result == "converged", 1, np.nan)
        return {"measurement": measurement, "draw_count": 700, "phase_seconds": []}

    monkeypatch.setattr(benchmark_regress, "run_child_process", run_child_process)
    benchmark_regress.main(["birthweight"])
    peer_row, jaxgibbs_row = capsys.readouterr().out.splitlines()[2:]
    assert peer_row == f"| birthweight | bambi-nutpie {expected_peer_row}"
    assert expected_speedups in jaxgibbs_row
    if peer_result == "converged":
        search_directory, first_directory, later_directory = cache_directories
        assert search_directory != first_directory == later_directory
