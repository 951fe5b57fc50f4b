"""Time `jg.regress` and Bambi from the call to a converged summary, each in a fresh process.

    python scripts/benchmark_regress.py                       # the ten held-out workloads
    python scripts/benchmark_regress.py wells verbagg wages --samplers jaxgibbs bambi-pymc --phases

A summary has converged if each of its rows has an R-hat below 1.01 and a bulk and tail ESS above 1,000, by ArviZ. The
effects of single groups are not rows of it. Each library uses its own default priors. Each sampler runs with an empty
compilation cache, and then in a later process that finds that cache. Imports are not timed, and only the time of
jaxgibbs includes diagnostics and the summary.

bambi-nutpie runs 2 chains on 2 cores, with 500 tuning steps. Bambi cannot extend a fit, so an untimed process first
finds the fewest draws with which these chains converge, and the timed processes repeat them with the same seed.
bambi-pymc runs PyMC's NUTS with 4 chains of 1,000 tuning steps and 1,000 draws, whether or not they converge.
"""

import argparse
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

from benchmark import Measurement, format_speedup, has_converged
from formula_workloads import BAMBI_FAMILIES, HELD_OUT_WORKLOADS, WORKLOADS
from reporting import create_parser, get_peak_memory_gb, print_header, print_row, time_call
from samplers import SAMPLERS as MODEL_SAMPLERS
from samplers import WARMUP_STEPS

JAXGIBBS = "jaxgibbs"
NUTPIE = "bambi-nutpie"
PYMC = "bambi-pymc"
# The arguments of `bambi.Model.fit`. The search replaces nutpie's `draws`, and starts from this value.
BAMBI_OPTIONS = {
    NUTPIE: {"inference_method": "nutpie", "chains": 2, "tune": WARMUP_STEPS, "draws": 2000},
    PYMC: {"inference_method": "pymc", "chains": 4, "tune": 1000, "draws": 1000},
}
# The modules that are imported before the timing starts. The peers run first, since later rows are compared with them.
SAMPLER_MODULES = {
    NUTPIE: ("bambi", "numba", "nutpie"),
    PYMC: ("bambi", "numba"),
    JAXGIBBS: ("jaxgibbs.regression",),
}
CORE_COUNT = 2
MIN_DRAW_COUNT = 250
DRAW_COUNT_GROWTH = 1.1  # between two lengths that the search diagnoses
MAX_FIT_GROWTH = 4  # between the lengths of two fits of the search
COLUMNS = ["workload", "sampler", "draws per chain", "first fit, s", "x best peer", "later process, s", "x best peer"]
COLUMNS += ["x cached peer", "peak GB"]
PHASES = "design", "sampling", "summary", "predict", "log-likelihood"


def fit_jaxgibbs(workload, frame):
    """Run the steps of `jg.regress` and summarize. Return the fit, and the seconds of the first three `PHASES`."""
    import jaxgibbs as jg

    warnings.simplefilter("ignore", jg.ConvergenceWarning)
    regression, design_seconds = time_call(jg.Regression, workload.formula, frame, workload.family)
    posterior, sampling_seconds = time_call(lambda: jg.sample(regression.model, seed=0, progress=False))
    fit = jg.Fit(regression, posterior)
    return fit, [design_seconds, sampling_seconds, time_call(fit.summary).seconds]


def fit_bambi(workload, frame, sampler, draw_count):
    """Return the draws of all parameters but the group effects, as {name: [chain, draw, ...]}."""
    import bambi

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore", FutureWarning)
    model = bambi.Model(workload.formula, frame, **BAMBI_FAMILIES[workload.family])
    options = BAMBI_OPTIONS[sampler] | {"draws": draw_count, "cores": CORE_COUNT, "random_seed": 0}
    posterior = model.fit(**options, progressbar=False, compute_convergence_checks=False).posterior
    return {
        name: variable.to_numpy()
        for name, variable in posterior.data_vars.items()
        if not any(dimension.endswith("__factor_dim") for dimension in variable.dims)
    }


def search_draw_count(run_fit, initial_draw_count, timeout):
    """Return the fewest draws per chain with which a sampler converges, to within `DRAW_COUNT_GROWTH`.

    Args:
        run_fit: Maps a number of draws per chain to {name: [chain, draw, ...]}. A longer fit extends a shorter one.
        initial_draw_count: The length of the first fit.
        timeout: If a fit takes this many seconds and has not converged, its length is returned.
    """
    fit_length = initial_draw_count
    draw_count = MIN_DRAW_COUNT
    while True:
        draws, seconds = time_call(run_fit, fit_length)
        while draw_count <= fit_length:
            if has_converged({name: x[:, :draw_count] for name, x in draws.items()}):
                return draw_count
            draw_count = round(draw_count * DRAW_COUNT_GROWTH)
        if seconds >= timeout:
            return fit_length
        fit_length = round(fit_length * min(MAX_FIT_GROWTH, 1.5 * timeout / seconds))


def run_child_task(name, sampler, options):
    """Run in the child process. Return the result of the search, or of one timed fit, as a dictionary."""
    for module in SAMPLER_MODULES[sampler]:
        importlib.import_module(module)
    workload = WORKLOADS[name]
    frame = workload.load_frame()
    phase_seconds = []
    if sampler == JAXGIBBS:
        (fit, phase_seconds), seconds = time_call(fit_jaxgibbs, workload, frame)
        draws = fit.draws
    else:
        run_fit = partial(fit_bambi, workload, frame, sampler)
        draw_count = options.draw_count or BAMBI_OPTIONS[sampler]["draws"]
        if options.search:
            return {"draw_count": search_draw_count(run_fit, draw_count, options.peer_timeout)}
        draws, seconds = time_call(run_fit, draw_count)
    peak_memory_gb = get_peak_memory_gb()
    if sampler == JAXGIBBS and options.phases:
        phase_seconds += [time_call(fit.predict, frame).seconds, time_call(fit.log_likelihood).seconds]
    return {
        "measurement": Measurement(seconds, has_converged(draws), peak_memory_gb, float("nan")),
        "draw_count": next(iter(draws.values())).shape[1],
        "phase_seconds": phase_seconds,
    }


def get_cache_environment(sampler, cache_directory):
    """Return the environment variables that put the sampler's compilation caches in `cache_directory`."""
    if sampler == JAXGIBBS:
        return MODEL_SAMPLERS[JAXGIBBS].get_environment(cache_directory)
    return {"PYTENSOR_FLAGS": f"base_compiledir={cache_directory}", "NUMBA_CACHE_DIR": cache_directory}


def run_child_process(name, sampler, arguments, cache_directory, timeout):
    """Return the result of `run_child_task`, or None if its process fails or takes over `timeout` seconds."""
    command = [sys.executable, __file__, "--child", name, sampler, *arguments]
    environment = os.environ | get_cache_environment(sampler, cache_directory)
    try:
        output = subprocess.check_output(command, env=environment, timeout=timeout)
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        return None
    return json.loads(output.splitlines()[-1])


def run_twice(name, sampler, options):
    """Return the results of a first and a later process. A sampler that does not converge is not repeated."""
    run_process = partial(run_child_process, name, sampler, timeout=options.process_timeout)
    arguments = ["--phases"] if options.phases else []
    if sampler == NUTPIE:
        with tempfile.TemporaryDirectory() as directory:
            search = run_process(["--search", "--peer-timeout", str(options.peer_timeout)], directory)
        if search is None:
            return None, None
        arguments += ["--draw-count", str(search["draw_count"])]
    with tempfile.TemporaryDirectory() as directory:
        first = run_process(arguments, directory)
        is_converged = first and get_measurement(first).is_converged
        return first, run_process(arguments, directory) if is_converged else None


def get_measurement(result):
    return result and Measurement(*result["measurement"])


def benchmark_workload(name, options):
    """Print a row for each sampler, as soon as it has been measured."""
    first_peers = []
    later_peers = []
    for sampler in (x for x in SAMPLER_MODULES if x in options.samplers):
        results = run_twice(name, sampler, options)
        first, later = map(get_measurement, results)
        cells = ["", "no result"]
        if first:
            cells = [
                f"{results[0]['draw_count']:,}",
                first.format_seconds(),
                format_speedup(first, first_peers),
                later.format_seconds() if later else "",
                format_speedup(later, first_peers),
                format_speedup(later, later_peers),
                f"{first.peak_memory_gb:.2f}",
                *(f"{seconds:.2f}" for seconds in results[0]["phase_seconds"] if options.phases),
            ]
        print_row(name, sampler, *cells, *[""] * (len(get_columns(options)) - len(cells) - 2))
        first_peers.append(first)
        later_peers.append(later)


def get_columns(options):
    return [*COLUMNS, *PHASES] if options.phases else COLUMNS


def main(arguments=None):
    parser = create_parser(__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLER_MODULES, default=[NUTPIE, JAXGIBBS])
    parser.add_argument(
        "--phases", action="store_true", help="also time the phases and methods of jaxgibbs's first fit"
    )
    parser.add_argument("--peer-timeout", type=float, default=120, help="the seconds after which a fit ends the search")
    parser.add_argument("--process-timeout", type=float, default=1200, help="the time limit of a process, in seconds")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--search", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--draw-count", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.child:
        print(json.dumps(run_child_task(*options.child, options)))
        return
    print_header(*get_columns(options))
    for name in options.workloads or HELD_OUT_WORKLOADS:
        benchmark_workload(name, options)


if __name__ == "__main__":
    main()
