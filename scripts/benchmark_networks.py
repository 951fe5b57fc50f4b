"""Time network queries in jaxgibbs and in pyAgrum.

    python scripts/benchmark_networks.py                 # everything
    python scripts/benchmark_networks.py alarm updates

Each query has evidence on up to 25 leaves. A sampler's work is increased until the largest error of a marginal is at
most 0.01 in two runs of three, and the median time of those runs is reported. Compilation is timed separately.
"""

import multiprocessing
import os
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pyagrum
from network_workloads import (
    NETWORK_NAMES,
    build_ising_grid,
    compute_errors,
    compute_exact_marginals,
    compute_small_budget,
    convert_to_pyagrum,
    load_example_network,
    run_pyagrum_engine,
    sample_leaf_evidence,
    select_targets,
)
from reporting import TimedResult, create_parser, print_header, print_row, time_call

import jaxgibbs as jg

SAMPLERS = ["Weighted", "Importance", "Gibbs"]
HYBRIDS = [f"Loopy{sampler}" for sampler in SAMPLERS]  # These start from the result of loopy belief propagation.
TARGET_ERROR = 0.01
MEMORY_LIMIT_BYTES = 10 * 2**30
PROCESS_TIMEOUT_SECONDS = 120


class TimeToTarget(NamedTuple):
    seconds: float  # It is infinite if the error stays above `TARGET_ERROR`.
    error: float


def set_resource_limits(timeout_seconds):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.alarm(timeout_seconds)


def time_in_subprocess(function, *args, timeout_seconds=PROCESS_TIMEOUT_SECONDS):
    """Like `time_call`, but the value is the exception if the call fails or exceeds the memory or the time limit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_resource_limits, (timeout_seconds,)) as pool:
        future = pool.submit(time_call, function, *args)
        exception, seconds = time_call(future.exception)
        return TimedResult(exception, seconds) if exception else future.result()


def run_pyagrum_sampler(sampler, model, network, evidence, seconds):
    """Sample for `seconds` with the other stopping rules disabled, and return the engine and its marginals."""
    engine = getattr(pyagrum, f"{sampler}Sampling")(model)
    engine.setEpsilon(1e-300)
    engine.setMinEpsilonRate(1e-300)
    engine.setMaxIter(2**31 - 1)
    engine.setMaxTime(seconds)
    engine.setPeriodSize(10)
    return engine, run_pyagrum_engine(engine, network, evidence)


def measure_time_to_target(measure_error, settings):
    """Try `measure_error(setting, seed)` for each of `settings`, until the median error is at most `TARGET_ERROR`."""
    for setting in settings:
        results = [time_call(measure_error, setting, 0)]
        if results[0].value < 3 * TARGET_ERROR:
            results += [time_call(measure_error, setting, seed) for seed in (1, 2)]
        error, seconds = np.median(results, axis=0)
        if error <= TARGET_ERROR:
            return TimeToTarget(seconds, error)
    return TimeToTarget(np.inf, error)


def measure_peer(sampler, network, evidence, exact_marginals, durations):
    model = convert_to_pyagrum(network)

    def measure_error(seconds, _):
        _, marginals = run_pyagrum_sampler(sampler, model, network, evidence, seconds)
        return np.nan_to_num(np.max([np.abs(marginals[node] - x).max() for node, x in exact_marginals.items()]), nan=1)

    return measure_time_to_target(measure_error, durations)


def measure_fastest_peer(samplers, network, evidence, exact_marginals, max_seconds):
    """Each sampler runs in a separate process, since some never stop if the evidence is unlikely."""

    def measure_in_subprocess(sampler, durations, timeout_seconds):
        args = sampler, network, evidence, exact_marginals, durations
        result = time_in_subprocess(measure_peer, *args, timeout_seconds=int(timeout_seconds)).value
        return TimeToTarget(np.inf, np.inf) if isinstance(result, Exception) else result

    longest_runs = {sampler: measure_in_subprocess(sampler, [max_seconds], 6 + 2 * max_seconds) for sampler in samplers}
    durations = max_seconds / 2.0 ** np.arange(11, -1, -1)
    shorter_runs = [
        measure_in_subprocess(sampler, durations, PROCESS_TIMEOUT_SECONDS)
        for sampler in samplers
        if longest_runs[sampler].seconds < np.inf
    ]
    return min([*longest_runs.values(), *shorter_runs])


def time_second_call(function, **kwargs):
    """Time a call of `function` that follows an identical one, so that compilation is excluded."""
    function(**kwargs)
    return time_call(function, **kwargs)


def benchmark_network(name, peer_timeout):
    network = load_example_network(name)
    evidence = sample_leaf_evidence(network)
    targets = select_targets(name, network, evidence)
    exact_marginals, exact_seconds = time_in_subprocess(compute_exact_marginals, network, evidence, targets)

    def measure_error(seed=0, **options):
        errors, _ = compute_errors(network.query(targets, evidence, seed=seed, **options), exact_marginals)
        return errors.max()

    jax.clear_caches()
    cold_seconds = time_call(measure_error).seconds
    default_error, warm_seconds = time_call(measure_error)
    tolerances = TARGET_ERROR / 2 ** np.arange(0, 5, 0.5)
    seconds, _ = measure_time_to_target(lambda tolerance, seed: measure_error(seed, precision=tolerance), tolerances)
    gibbs_error, gibbs_seconds = time_second_call(measure_error, budget=compute_small_budget(network, evidence))
    speedups = []
    for samplers in SAMPLERS, HYBRIDS:
        peer = measure_fastest_peer(samplers, network, evidence, exact_marginals, peer_timeout)
        lower_bound = f"over {peer_timeout / seconds:.0f} ({peer.error:.2f})"
        speedups.append(f"{peer.seconds / seconds:.3g}" if peer.seconds < np.inf else lower_bound)
    print_row(
        name,
        f"{seconds:.3f}",
        *speedups,
        f"{cold_seconds - warm_seconds:.1f}",
        f"{exact_seconds:.3f}",
        f"{warm_seconds:.2f} ({default_error:.4f})",
        f"{gibbs_seconds:.2f} ({gibbs_error:.4f})",
    )


def benchmark_single_site_updates():
    network = load_example_network("hepar2")
    evidence = sample_leaf_evidence(network)
    (engine, _), seconds = time_call(run_pyagrum_sampler, "Gibbs", convert_to_pyagrum(network), network, evidence, 3)
    peer_rate = (engine.nbrIterations() + engine.burnIn()) * engine.nbrDrawnVar() / seconds
    answer, seconds = time_second_call(network.query, evidence=evidence, seed=0, scan="systematic")
    rate = answer.sweeps * (len(network.states) - len(evidence)) / seconds
    print(f"\nSingle-site updates/s on hepar2: {rate:,.0f}; pyAgrum {peer_rate:,.0f}; ratio {rate / peer_rate:.0f}")


def compute_exact_marginals_serially(network, evidence):
    pyagrum.setNumberOfThreads(1)  # With more threads, pyAgrum hangs when it runs out of memory.
    return compute_exact_marginals(network, evidence)


def benchmark_large_grid():
    network = build_ising_grid(40)
    answer, seconds = time_call(network.query, seed=0)
    print(f"\n40 x 40 grid in {seconds:.1f} s. {repr(answer).splitlines()[0]}")
    result, seconds = time_in_subprocess(compute_exact_marginals_serially, network, {})
    outcome = repr(result) if isinstance(result, Exception) else "an answer"
    print(f"pyAgrum's exact inference, within {MEMORY_LIMIT_BYTES / 2**30:.0f} GB: {outcome}, after {seconds:.0f} s")


def benchmark_compilation():
    for node_count in 10, 100, 1000:
        rng = np.random.default_rng(0)
        parents = {node: rng.permutation(node)[:2].tolist() for node in range(node_count)}
        tables = {node: rng.dirichlet([1, 1], (2,) * len(parents[node])) for node in parents}
        network = jg.Network(dict.fromkeys(parents, (0, 1)), tables, parents)
        run_query = partial(network.query, seed=0, draws=1, scan="systematic")
        jax.clear_caches()
        cold_seconds = time_call(run_query).seconds
        print(f"Compilation for {node_count:,} nodes: {cold_seconds - time_call(run_query).seconds:.1f} s")


def main():
    os.environ["JAXGIBBS_DISABLE_CACHE"] = "1"  # Compilation is among the measurements.
    extras = {
        "updates": benchmark_single_site_updates,
        "grid": benchmark_large_grid,
        "compilation": benchmark_compilation,
    }
    parser = create_parser(__doc__)
    parser.add_argument(
        "cases", nargs="*", default=[*NETWORK_NAMES, *extras], help=f"pgmpy's example networks, or {', '.join(extras)}"
    )
    parser.add_argument("--patience", dest="peer_timeout", type=float, default=2, help="a peer's timeout, in seconds")
    options = parser.parse_args()
    print_header(
        "network",
        "to 0.01, s",
        "x samplers",
        "x hybrids",
        "compiling, s",
        "exact, s",
        "defaults, s (error)",
        "small budget, s (error)",
    )
    for case in options.cases:
        if case in extras:
            extras[case]()
        else:
            benchmark_network(case, options.peer_timeout)


if __name__ == "__main__":
    main()
