"""Time jaxgibbs and its peers on the same models, each in a fresh process.

    python scripts/benchmark.py                       # the models, then the variates
    python scripts/benchmark.py pima_logit variates --samplers jaxgibbs nuts-dense

Each sampler runs twice: with an empty compilation cache, and in a later process that finds that cache. The script
reports the seconds from the call to convergence (R-hat below 1.01 and ESS above 1,000) in both, the peak memory of
the first, and the worst parameter's min(bulk, tail) ESS per second after warm-up.
"""

import argparse
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from reporting import create_parser, get_peak_memory_gb, print_header, print_row, time_call
from samplers import SAMPLERS

DENSE = "nuts-dense"
DIAGONAL = "nuts-diagonal"
HMC = "blackjax-hmc"
DISCRETE = "discrete-hmc-gibbs"
GIBBS = "jaxgibbs-gibbs"
# The samplers that run after jaxgibbs on each workload, unless --samplers is given.
DEFAULT_PEERS = {
    **dict.fromkeys(["pima_logit", "pima_probit", "credit_logit", "credit_probit"], (GIBBS, DENSE, HMC)),
    "default_logit": (GIBBS, DENSE, HMC),
    "caravan_logit": (HMC,),
    "flights_logit": (DENSE,),
    **dict.fromkeys(["verbagg", "contraception", "verbagg_irt"], (DIAGONAL, HMC)),
    **dict.fromkeys(["insteval", "immunisation", "long_delays", "ticks_poisson"], (DIAGONAL,)),
    **dict.fromkeys(["alzheimer_horseshoe", "speech_horseshoe"], (HMC,)),
    **dict.fromkeys(["visits_negbin", "visits_poisson", "visits_inflated", "seizures_negbin"], (DENSE,)),
    **dict.fromkeys(["seizures_poisson", "poverty_ordinal", "wine_ordinal", "vote_softmax"], (DENSE, HMC)),
    **dict.fromkeys(["poverty_probit", "glass_softmax", "hours_tobit", "hours_truncated"], (DENSE,)),
    **dict.fromkeys(["wages_quantile", "diamonds_linear", "diamonds_student", "faithful_summed"], (DENSE,)),
    **dict.fromkeys(["opinion_factor", "pima_missing"], (DIAGONAL,)),
    "wheeze_probit": (),
    **dict.fromkeys(["faithful_mixture", "verbagg_classes", "geyser_markov", "coal_change"], (DISCRETE,)),
    **dict.fromkeys(["crime_selection", "alzheimer_selection"], (DISCRETE,)),
    **dict.fromkeys(["nested_binomial", "crossed_slopes", "arabidopsis_negbin", "ideal_points"], (DIAGONAL,)),
    **dict.fromkeys(["melanoma_horseshoe", "grants_ridge", "grants_sparse"], (DIAGONAL,)),
    **dict.fromkeys(["dense_logit", "tall_logit"], ()),
    **({"tennis": (DIAGONAL,)} if "JAXGIBBS_REFERENCE_DATA" in os.environ else {}),
}
COLUMNS = ["workload", "sampler", "first fit, s", "x best peer", "later process, s", "x best peer", "x cached peer"]
COLUMNS += ["ESS/s", "x best peer", "peak GB"]
MIN_ESS = 1000
MAX_RHAT = 1.01
MAX_DIAGNOSED_DRAWS = 40_000
MAX_ARVIZ_PARAMETERS = 100


class Measurement(NamedTuple):
    """The result of one process."""

    seconds: float  # from the call to convergence, or until the sampler stopped
    is_converged: bool
    peak_memory_gb: float
    ess_per_second: float  # NaN if it was not measured

    def format_seconds(self):
        return f"{'' if self.is_converged else 'over '}{self.seconds:.1f}"


def compute_worst_diagnostics(draws, max_draws=MAX_DIAGNOSED_DRAWS):
    """Return the minimum ESS and the maximum R-hat over the parameters, by ArviZ.

    For more than `max_draws` draws in all, the ESS is extrapolated from a subset of the chains.
    """
    from arviz_stats.base import array_stats

    parameters = np.concatenate([x.reshape(*x.shape[:2], -1) for x in draws.values()], axis=2).transpose(2, 0, 1)
    _, chain_count, draw_count = parameters.shape
    subset_size = int(min(chain_count, max(4, max_draws / draw_count)))
    # Constant parameters are skipped, such as the diagonal of a correlation matrix or a nearly certain assignment.
    subset = parameters[np.ptp(parameters[:, :subset_size], axis=(1, 2)) > 0, :subset_size]
    if len(subset) > MAX_ARVIZ_PARAMETERS:  # ArviZ would take minutes, so the batched diagnostics preselect the worst.
        from jaxgibbs.diagnostics.stored_draws import compute_diagnostics

        diagnostics = compute_diagnostics(subset)
        lowest_ess = np.argsort(np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail))[:10]
        subset = subset[np.r_[lowest_ess, np.argsort(diagnostics.r_hat)[-10:]]]
    subset = subset.astype(float)
    ess = min(array_stats.ess(subset).min(), array_stats.ess(subset, method="tail", prob=(0.05, 0.95)).min())
    return ess * chain_count / subset_size, np.nanmax(array_stats.rhat(subset))


def has_converged(draws):
    ess, rhat = compute_worst_diagnostics(draws, max_draws=np.inf)
    return bool(ess > MIN_ESS and rhat < MAX_RHAT)


def measure_sampler(name, workload_path, sampling_seconds, peer_timeout):
    """Run in the child process. A peer's time excludes ArviZ's diagnostics, while that of jaxgibbs includes its own."""
    sampler = SAMPLERS[name]
    for module in sampler.modules:
        importlib.import_module(module)
    model, args = pickle.loads(Path(workload_path).read_bytes())
    (sample_draws, draws), elapsed_seconds = time_call(sampler.start_run, model, args)
    peak_memory_gb = get_peak_memory_gb()
    is_converged = not sampler.is_peer and has_converged(draws)
    draw_count = 0
    while sampler.is_peer and not is_converged and elapsed_seconds < peer_timeout:
        batch, seconds = time_call(sample_draws, max(25, draw_count // 2))
        draws = {site: np.concatenate([draws[site], x], axis=1) for site, x in batch.items()} if draws else batch
        elapsed_seconds += seconds
        draw_count = next(iter(draws.values())).shape[1]
        is_converged = has_converged(draws)
    ess_per_second = measure_ess_rate(sample_draws, sampling_seconds) if sampling_seconds else np.nan
    return Measurement(elapsed_seconds, is_converged, peak_memory_gb, ess_per_second)


def measure_ess_rate(sample_draws, sampling_seconds):
    sample_draws(1)  # This excludes any further compilation and warm-up.
    draw_count = 100
    draws, seconds = time_call(sample_draws, draw_count)
    while seconds < sampling_seconds / 2:
        draw_count = int(draw_count * min(sampling_seconds / seconds, 30))
        draws, seconds = time_call(sample_draws, draw_count)
    return float(compute_worst_diagnostics(draws)[0] / seconds)


def run_child_process(sampler, workload_path, sampling_seconds, options):
    """Return the sampler's `Measurement`, or None if its process fails or times out."""
    command = [sys.executable, __file__, "--child", sampler, str(workload_path)]
    command += ["--seconds", str(sampling_seconds), "--peer-timeout", str(options.peer_timeout)]
    environment = os.environ | SAMPLERS[sampler].get_environment(workload_path.parent / sampler)
    try:
        output = subprocess.check_output(command, env=environment, timeout=options.process_timeout)
    except subprocess.SubprocessError:
        return None
    return Measurement(**json.loads(output.splitlines()[-1]))


def run_twice(sampler, workload_path, options):
    """Return the measurements of a first and a later process. A sampler that does not converge is not repeated."""
    first = run_child_process(sampler, workload_path, options.seconds, options)
    return first, run_child_process(sampler, workload_path, 0, options) if first and first.is_converged else None


def format_speedup(measurement, peer_measurements):
    """Return how many times sooner than the best peer `measurement` converged, or a lower bound on that."""
    peers = list(filter(None, peer_measurements))
    if not (peers and measurement and measurement.is_converged):
        return ""
    best = min(peers, key=lambda peer: peer.seconds)
    return f"{'' if best.is_converged else 'over '}{best.seconds / measurement.seconds:.1f}"


def save_workload(name, path):
    """Pickle the workload to `path`, and return the samplers that do not support it."""
    from workloads import DISCRETE_WORKLOADS, WORKLOADS, define_logit_model

    model, args = WORKLOADS[name]()
    path.write_bytes(pickle.dumps((model, args)))
    unsupported = {DIAGONAL, DENSE, HMC} if name in DISCRETE_WORKLOADS else {DISCRETE}
    return unsupported if model is define_logit_model else unsupported | {"polyagamma"}


def benchmark_workload(name, options):
    # A worker loads the data, because a child process inherits the peak memory of this one.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as pool:
        path = Path(directory, "workload.pickle")
        unsupported = pool.submit(save_workload, name, path).result()
        samplers = options.samplers or ["jaxgibbs", *DEFAULT_PEERS.get(name, (DIAGONAL, DISCRETE))]
        results = {x: run_twice(x, path, options) for x in samplers if x not in unsupported}
    first_peers, later_peers = ([x[i] for key, x in results.items() if SAMPLERS[key].is_peer] for i in (0, 1))
    best_rate = max((peer.ess_per_second for peer in first_peers if peer), default=np.nan)
    for sampler, (first, later) in results.items():
        if first is None:
            print_row(name, sampler, "no result", *[""] * (len(COLUMNS) - 3))
            continue
        print_row(
            name,
            sampler,
            first.format_seconds(),
            format_speedup(first, first_peers),
            later.format_seconds() if later else "",
            format_speedup(later, first_peers),
            format_speedup(later, later_peers),
            f"{first.ess_per_second:,.0f}".replace("nan", ""),
            f"{first.ess_per_second / best_rate:.2f}".replace("nan", ""),
            f"{first.peak_memory_gb:.2f}",
        )


def benchmark_polya_gamma(draw_count=1_000_000):
    import jax
    from polyagamma import random_polyagamma

    import jaxgibbs as jg

    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    c = rng.normal(0, 2, draw_count)
    device_c = jax.numpy.asarray(c)

    def sample_with_jaxgibbs(b):
        return jg.random.polya_gamma(key, b, device_c).block_until_ready()

    def measure_nanoseconds(function, repeat_count):
        return min(time_call(function).seconds for _ in range(repeat_count)) / draw_count * 1e9

    print()
    print_header("b", "jaxgibbs, ns a draw", "polyagamma", "ratio")
    for b in 1.0, 2.5, 10.0, 0.3:
        jaxgibbs_ns = measure_nanoseconds(partial(sample_with_jaxgibbs, b), 5)  # The first call compiles.
        peer_ns = measure_nanoseconds(partial(random_polyagamma, b, c, random_state=rng), 4)
        print_row(f"{b:g}", f"{jaxgibbs_ns:.1f}", f"{peer_ns:.0f}", f"{peer_ns / jaxgibbs_ns:.0f}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=[*DEFAULT_PEERS, "variates"], help="names from workloads.py")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, help="replaces each workload's default samplers")
    parser.add_argument("--seconds", type=float, default=2.5, help="the sampling time for ESS per second, or 0")
    parser.add_argument(
        "--peer-timeout", "--patience", type=float, default=120, help="the seconds after which a peer stops sampling"
    )
    parser.add_argument("--process-timeout", type=float, default=1200, help="the time limit of a process, in seconds")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure_sampler(*options.child, options.seconds, options.peer_timeout)._asdict()))
        return
    print_header(*COLUMNS)
    for name in options.workloads:
        if name != "variates":
            benchmark_workload(name, options)
    if "variates" in options.workloads:  # This runs last, since it imports JAX into this process.
        benchmark_polya_gamma()


if __name__ == "__main__":
    main()
