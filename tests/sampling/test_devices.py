"""Sharding of chains and rows across devices and processes, compared with the posterior on one device."""

import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import device_worker
import numpy as np
import pytest
from support import assert_moments, sample_posterior

import jaxgibbs as jg


@cache
def sample_with_one_device(name):
    return sample_posterior(device_worker.build_models()[name], seed=1, chains=16, draws=600)


def assert_same_posterior(draws, name):
    expected = sample_with_one_device(name)
    for site, x in draws.items():
        table = expected.summary(site)
        shape = x.shape[2:]
        assert_moments(
            x,
            *(table[column].to_numpy().reshape(shape) for column in ("mean", "sd")),
            (table.sd / table.ess_tail**0.5).to_numpy().reshape(shape),
        )
    assert len(np.unique(draws["beta"][:, -1, 0])) == len(draws["beta"])


def run_workers(output_directory, *argument_lists):
    """Run one worker process for each list of arguments, and return their results."""
    output_paths = [output_directory / f"process{index}" for index in range(len(argument_lists))]
    with ExitStack() as stack:
        processes = []
        for path, arguments in zip(output_paths, argument_lists, strict=True):
            processes.append(subprocess.Popen([sys.executable, device_worker.__file__, path, *map(str, arguments)]))
            stack.callback(processes[-1].kill)
        assert not any(process.wait(timeout=600) for process in processes)
    return [pickle.loads(path.read_bytes()) for path in output_paths]


def assert_sharded(result, shard, device_count, replicated_fraction=0.05):
    """Check the sharding. At most `replicated_fraction` of the data is in short arrays, which are not sharded."""
    if shard == "chains":
        assert result["chains_per_device"] == -(-16 // device_count) and "all-reduce" not in result["hlo_text"]
    else:
        assert result["data_fraction"] < replicated_fraction + 1 / device_count and "all-reduce" in result["hlo_text"]


@pytest.mark.thorough
def test_sharding_across_three_devices(tmp_path):
    (results,) = run_workers(tmp_path, [3])
    assert len(results) == 5
    for (name, shard), result in results.items():
        assert_same_posterior(result["draws"], name)
        assert_sharded(result, shard, 3, replicated_fraction=0.2 if name == "multilevel" else 0.05)
    assert "all-gather" not in results["logit", "rows"]["hlo_text"]


@pytest.mark.thorough
def test_sharding_across_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    first, second = run_workers(tmp_path, [1, port, 0], [1, port, 1])
    for shard in "chains", "rows":
        np.testing.assert_array_equal(first["logit", shard]["draws"]["beta"], second["logit", shard]["draws"]["beta"])
        assert_same_posterior(first["logit", shard]["draws"], "logit")
        assert_sharded(second["logit", shard], shard, 2)
    assert "different models, data, seeds" in first["mismatch_error"] == second["mismatch_error"]
    assert not list(tmp_path.glob("process1.*"))


@pytest.mark.thorough
def test_chains_run_in_groups_that_fit_the_memory_limit():
    plan = jg.plan(device_worker.build_models()["multilevel"])
    posterior = sample_posterior(plan, chains=128, draws=150, memory=2**20)
    chains = posterior.resume.chains
    analysis = chains.trace_loop().lower().compile().memory_analysis()
    assert chains.thread_count * (analysis.temp_size_in_bytes + analysis.output_size_in_bytes) <= 2**20
    assert len(chains.groups) > 4
    assert_same_posterior(posterior.draws, "multilevel")
