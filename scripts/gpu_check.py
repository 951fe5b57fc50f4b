"""Check and time jaxgibbs on JAX's default device, offline.

    python scripts/gpu_check.py --prepare   # on any machine: stores the data, and float64 references from the CPU
    python scripts/gpu_check.py             # on the accelerator

The peers are BlackJAX's HMC and NUTS with the same number of chains. Their initial positions and mass matrix come from
the draws of jaxgibbs, HMC gets the best of several trajectory lengths, and none of this tuning is timed. The peers
leave their draws on the device. The ESS/s of jaxgibbs includes storing its draws on the host and checking their
convergence, while "sweeps alone" does not.

A row that raises an exception is reported as failed, and the check continues. The exit status is 0 only if every
workload ran and every row passed.
"""

import gzip
import pickle
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from device_rates import compute_utilization, measure_device_rates, measure_sweep_rate
from many_chain_peers import BATCH_SIZE, measure_ess_rate, measure_peers
from network_workloads import (
    NETWORK_NAMES,
    compute_errors,
    compute_exact_marginals,
    compute_small_budget,
    load_example_network,
    sample_leaf_evidence,
)
from reporting import create_parser, print_header, print_row, time_call

import jaxgibbs as jg

# The first chain count of each workload saturates a large GPU.
CHAIN_COUNTS = {
    "pima_logit": (16384, 64, 1024),
    "credit_logit": (4096, 64, 16384),
    "credit_probit": (4096,),
    "flights_logit": (512, 64, 16384),
    "verbagg": (2048, 64, 16384),
    "alzheimer_horseshoe": (4096, 64, 16384),
    "pigs": (16384, 64, 1024),
}
DEFAULT_CHAIN_COUNTS = 1024, 64
COLUMNS = ["workload", "chains", "largest error, s.e.", "cold, s", "ESS/s", "sweeps alone", "of bandwidth", "of matmul"]
COLUMNS += ["HMC", "NUTS", "ratio", "ratio, sweeps alone"]
MAX_Z_SCORE = 5.0
MAX_PEER_ELEMENTS = 2**29  # A peer holds a whole [chain, row] array in memory.


def print_result(name, chain_count, *cells):
    print_row(name, f"{chain_count:,}", *cells, *[""] * (len(COLUMNS) - 2 - len(cells)))


def fit_model(model, args, **options):
    return jg.sample(jg.Model(model, *args), seed=0, progress=False, **options)


def compute_moments(posterior, standardization):
    """Return two bounded moments of each element of each site, and their standard errors from the chain means.

    `standardization` gives the center and the scale of each site.
    """
    moments = {}
    for site, (center, scale) in standardization.items():
        bounded = np.tanh((posterior[site][:1024, :2000] - center) / (2 * scale))
        chain_means = np.stack([bounded.mean(1), (bounded**2).mean(1)], 1)
        moments[site] = chain_means.mean(0), chain_means.std(0, ddof=1) / len(chain_means) ** 0.5
    return moments


def build_case(name):
    """Return the inputs of a workload and its float64 reference values."""
    from workloads import WORKLOADS

    if name in NETWORK_NAMES:
        network = load_example_network(name)
        evidence = sample_leaf_evidence(network)
        return network, evidence, compute_exact_marginals(network, evidence)
    model, args = WORKLOADS[name]()
    with jax.enable_x64():
        copied_args = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args)
        posterior = fit_model(model, copied_args, chains=128)
        standardization = {site: (np.median(x, (0, 1)), np.std(x, (0, 1))) for site, x in posterior.draws.items()}
        return model, args, standardization, compute_moments(posterior, standardization)


def check_variates(draw_count=2**22):
    """Return the largest z-score of the sample mean of a random variate."""
    key = jax.random.key(0)
    cases = [
        (jg.random.polya_gamma(key, b, jnp.full(draw_count, c)), b * np.tanh(c / 2) / (2 * c))
        for b in (0.3, 1, 7.9)
        for c in (0.01, 3, 200)
    ]
    cases += [
        (jg.random.truncated_normal(key, jnp.full(draw_count, low), np.inf), mean)
        for low, mean in ((4, 4.225607), (14, 14.070718))
    ]
    cases += [(jg.random.gamma(key, jnp.full(draw_count, shape)), shape) for shape in (0.1, 2.5)]
    z_scores = []
    for device_draws, expected_mean in cases:
        draws = np.asarray(device_draws, float)
        z_scores.append((draws.mean() - expected_mean) / draws.std() * draw_count**0.5)
    return np.abs(z_scores).max()


def check_model(name, case, chain_count, device_rates, sampling_seconds):
    """Print the row of a model, and return the largest z-score of a moment."""
    model, args, standardization, expected_moments = case
    posterior, cold_seconds = time_call(fit_model, model, args, chains=chain_count, draws=BATCH_SIZE)
    extended = posterior

    def sample_batches(draw_count):
        nonlocal extended
        extended = posterior.extend(draw_count, progress=False)
        return [{site: x[:, posterior.draw_count :] for site, x in extended.draws.items()}]

    ess_rate = measure_ess_rate(sample_batches, sampling_seconds)
    z_scores = []
    for site, (mean, error) in compute_moments(extended, standardization).items():
        expected_mean, expected_error = expected_moments[site]
        z_scores.append(np.max(np.abs(mean - expected_mean) / np.hypot(error, expected_error)))
    max_z_score = np.max(z_scores)
    peer_rates = {}
    if chain_count * len(args[-1]) <= MAX_PEER_ELEMENTS:
        peer_rates = measure_peers(model, args, extended, chain_count, sampling_seconds)
    sweeps_per_second = measure_sweep_rate(posterior, sampling_seconds)
    rates = ess_rate.per_second, ess_rate.per_draw * sweeps_per_second
    print_result(
        name,
        chain_count,
        f"{max_z_score:.1f}",
        f"{cold_seconds:.1f}",
        *(f"{rate:,.0f}" for rate in rates),
        *(f"{fraction:.1%}" for fraction in compute_utilization(posterior, sweeps_per_second, device_rates)),
        *(f"{peer_rates[peer]:,.0f}" if peer in peer_rates else "" for peer in ("HMC", "NUTS")),
        *(f"{rate / max(peer_rates.values()):.1f}" for rate in rates if peer_rates),
    )
    return max_z_score


def check_network(name, case, chain_count, device_rates):
    """Print the row of a network, with a budget that leaves work for Gibbs sampling, and return its largest z-score."""
    network, evidence, exact_marginals = case
    budget = compute_small_budget(network, evidence)
    run_query = partial(network.query, evidence=evidence, seed=0, budget=budget, chains=chain_count)
    cold_seconds = time_call(run_query).seconds
    answer, seconds = time_call(run_query)
    errors, standard_errors = compute_errors(answer, exact_marginals)
    max_z_score = np.max(errors / standard_errors)
    # The ESS of a probability p is p (1 - p) / standard_error^2. Probabilities within 0.01 of 0 or 1 are skipped.
    p = np.concatenate(list(exact_marginals.values()))
    ess = np.min((p * (1 - p) / standard_errors**2)[np.abs(p - 0.5) < 0.49])
    bytes_per_second = 8 * answer.sweeps * len(exact_marginals) / seconds  # A sweep reads and writes each node once.
    print_result(
        name,
        answer.chain_count,  # A query has a minimum number of chains, which can exceed `chain_count`.
        f"{max_z_score:.1f}",
        f"{cold_seconds:.1f}",
        f"{ess / seconds:,.0f}",
        "",
        f"{bytes_per_second / device_rates.bytes_per_second:.1%}",
    )
    return max_z_score


def check_workload(name, chain_count, device_rates, options):
    """Print one row, and return whether it passed."""
    try:
        case = pickle.loads(gzip.decompress((options.directory / name).read_bytes()))
        if name in NETWORK_NAMES:
            return check_network(name, case, chain_count, device_rates) < MAX_Z_SCORE
        return check_model(name, case, chain_count, device_rates, options.seconds) < MAX_Z_SCORE
    except Exception as error:
        traceback.print_exc()
        print_result(name, chain_count, f"failed: {type(error).__name__}")
        return False


def main(argv=None):
    """Return the exit status."""
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(CHAIN_COUNTS), help="names of models or networks")
    parser.add_argument("--prepare", action="store_true", help="store the cases instead of running the check")
    parser.add_argument("--directory", type=Path, default=Path("build/gpu-check"), help="the location of the cases")
    parser.add_argument("--chains", type=int, nargs="+", help="replaces each workload's default chain counts")
    parser.add_argument("--seconds", type=float, default=1, help="the sampling time for ESS per second")
    parser.add_argument("--minutes", type=float, default=7.5, help="skip rows that would end after this time")
    options = parser.parse_args(argv)
    start_time = time.time()
    warnings.simplefilter("ignore", jg.ConvergenceWarning)
    if options.prepare:
        options.directory.mkdir(parents=True, exist_ok=True)
        for name in options.workloads:
            (options.directory / name).write_bytes(gzip.compress(pickle.dumps(build_case(name)), 3))
        return 0

    variate_z_score = check_variates()
    rates = measure_device_rates()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}. Variates: largest error {variate_z_score:.1f} s.e.")
    print(f"Measured: {rates.bytes_per_second / 1e9:,.0f} GB/s, {rates.flops_per_second / 1e9:,.0f} float32 GFLOP/s.\n")
    print_header(*COLUMNS)

    # Every workload runs once before any workload runs with its next chain count.
    schedule = [
        (round_index, name, chain_count)
        for name in options.workloads
        for round_index, chain_count in enumerate(options.chains or CHAIN_COUNTS.get(name, DEFAULT_CHAIN_COUNTS))
    ]
    failures = [] if variate_z_score < MAX_Z_SCORE else ["variates"]
    durations = {}
    for _, name, chain_count in sorted(schedule, key=lambda entry: entry[0]):
        if time.time() - start_time + durations.get(name, 0) > 60 * options.minutes:
            print_result(name, chain_count, "out of time")
            continue
        has_passed, durations[name] = time_call(check_workload, name, chain_count, rates, options)
        if not has_passed:
            failures.append(name)
    skipped = [name for name in options.workloads if name not in durations]
    problems = [f"FAILED: {', '.join(dict.fromkeys(failures))}."] if failures else []
    problems += [f"Not run: {', '.join(skipped)}."] if skipped else []
    print(f"\n{' '.join(problems) or 'Passed.'} The check took {time.time() - start_time:.0f} s.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
