"""Compare default runs on generated models with float64 quadrature. Each must match, warn or raise ModelError.

    python scripts/differential_test.py --count 320

The reference integrates NumPyro's own density on an adaptive grid, and node_fractions no code with jaxgibbs.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from enum import StrEnum
from typing import NamedTuple

import jax
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from generated_models import GENERATORS, generate_case
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import potential_energy
from scipy.integrate import cumulative_trapezoid
from scipy.special import softmax

import jaxgibbs as jg

NODE_COUNTS = {1: 4000, 2: 600, 3: 90}  # on each axis, by the number of parameters
PROBABILITIES = np.array([0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98])
QUADRATURE_TOLERANCE = 0.01  # of a cumulative probability
MAX_REFINEMENTS = 12
MAX_SPACING_GROWTH = 0.5  # the largest change in a cell's width for each unit of distance
MAX_NODE_MASS = 0.08  # A grid with a larger marginal probability at one node is refined.
NEGLIGIBLE_LOG_DENSITY = 25  # below the maximum
CASES_PER_CACHE_CLEAR = 40  # A process can map only a limited number of compiled programs.
MAX_STANDARD_ERRORS = 4.5


class Status(StrEnum):
    CORRECT = "right"
    WARNED = "warned"
    RAISED = "raised"
    INCORRECT = "wrong"


class Outcome(NamedTuple):
    status: Status
    detail: str


def build_first_grid(hints, node_count):
    """Return nodes at the hints, and at geometrically increasing distances on both sides of them."""
    offsets = np.geomspace(
        1e-5 if node_count > 100 else 0.02, 30 * (1 + np.ptp(hints)), max(2, node_count // (2 * len(hints)))
    )
    nodes = np.unique(np.add.outer(hints, np.r_[0, offsets, -offsets]))
    return np.interp(np.linspace(0, len(nodes) - 1, node_count), np.arange(len(nodes)), nodes)


def refine_grid(nodes, masses, profile):
    """Concentrate nodes where the marginal has mass, and keep some wherever the profile density is not negligible."""
    is_relevant = np.maximum(profile[:-1], profile[1:]) > profile.max() - NEGLIGIBLE_LOG_DENSITY
    node_fractions = np.sqrt(masses[:-1] + masses[1:])
    node_fractions = node_fractions / node_fractions.sum() + is_relevant / is_relevant.sum() / 4 + 1e-9
    spacings = np.diff(nodes) / node_fractions / len(nodes)

    # Adjacent cells must have similar widths, or a wide cell would multiply the density at its edge.
    fractions = np.geomspace(1e-6, 0.5, 24)
    points = (nodes[:-1, None] + np.diff(nodes)[:, None] * np.r_[fractions, 1 - fractions[-2::-1]]).ravel()
    spacings = np.repeat(spacings, len(points) // len(spacings))
    ramp = MAX_SPACING_GROWTH * points
    forward = np.minimum.accumulate(spacings - ramp) + ramp
    backward = np.minimum.accumulate((spacings + ramp)[::-1])[::-1] - ramp
    cumulative = cumulative_trapezoid(1 / np.minimum(forward, backward), points, initial=0)
    return np.interp(np.linspace(0, cumulative[-1], len(nodes)), cumulative, points)


def compute_quantiles(case):
    """Return each compared site's posterior quantiles at PROBABILITIES."""
    model = case.marginal_model or case.model
    sites = list(case.hints)
    with jax.enable_x64(), numpyro.validation_enabled(False):
        first_hints = {site: hints[0] for site, hints in case.hints.items()}
        trace = numpyro.handlers.trace(numpyro.handlers.substitute(model, first_hints)).get_trace()
        transforms = [biject_to(trace[site]["fn"].support) for site in sites]
        grids = []
        for site, transform in zip(sites, transforms, strict=True):
            hints = np.asarray(transform.inv(np.array(case.hints[site], float)))
            grids.append(build_first_grid(hints[np.isfinite(hints)], NODE_COUNTS[len(sites)]))

        @jax.jit
        def evaluate_points(points):
            return jax.lax.map(
                lambda x: -potential_energy(model, (), {}, dict(zip(sites, x, strict=True))), points, batch_size=2000
            )

        previous_quantiles = None
        for _ in range(MAX_REFINEMENTS):
            points = np.stack(np.meshgrid(*grids, indexing="ij"), -1)
            log_density = np.asarray(evaluate_points(points.reshape(-1, len(sites)))).reshape(points.shape[:-1])
            log_density = np.where(np.isfinite(log_density), log_density, -np.inf)
            masses = softmax(log_density + sum(np.meshgrid(*(np.log(np.gradient(x)) for x in grids), indexing="ij")))
            other_axes = [tuple(set(range(len(sites))) - {axis}) for axis in range(len(sites))]
            marginals = [masses.sum(axes) for axes in other_axes]
            cdfs = [np.cumsum(marginal) - marginal / 2 for marginal in marginals]
            quantiles = [np.interp(PROBABILITIES, cdf, grid) for cdf, grid in zip(cdfs, grids, strict=True)]
            is_resolved = max(marginal.max() for marginal in marginals) < MAX_NODE_MASS
            if is_resolved and previous_quantiles:
                changes = [np.interp(*x) - PROBABILITIES for x in zip(previous_quantiles, grids, cdfs, strict=True)]
                if np.abs(changes).max() < QUADRATURE_TOLERANCE / 2:
                    return {site: np.asarray(f(x)) for site, f, x in zip(sites, transforms, quantiles, strict=True)}
            previous_quantiles = quantiles
            grids = [
                refine_grid(x, y, log_density.max(axes))
                for x, y, axes in zip(grids, marginals, other_axes, strict=True)
            ]
    raise RuntimeError(f"The quadrature of '{case.description}' did not converge.")


def check_case(seed):
    """Sample the generated model `seed` with the default options, and compare its quantiles with quadrature."""
    case = generate_case(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            posterior = jg.sample(jg.Model(case.model), seed=seed, progress=False)
        except jg.ModelError as error:
            return Outcome(Status.RAISED, str(error))
    if messages := [str(x.message) for x in caught if x.category is jg.ConvergenceWarning]:
        return Outcome(Status.WARNED, messages[0])
    for site, quantiles in compute_quantiles(case).items():
        is_below = (posterior[site] <= quantiles[:, None, None]).astype(float)
        fractions = is_below.mean((1, 2))
        standard_errors = np.nan_to_num(array_stats.mcse(is_below))
        if np.any(np.abs(fractions - PROBABILITIES) > QUADRATURE_TOLERANCE + MAX_STANDARD_ERRORS * standard_errors):
            return Outcome(
                Status.INCORRECT, f"{site} is below its quantiles {quantiles} in {fractions.round(3)} of the draws"
            )
    return Outcome(Status.CORRECT, "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="the seeds to run, instead of a range")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=320, help="the number of seeds")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    counts = Counter()
    for index, seed in enumerate(sorted(seeds, key=lambda seed: seed % len(GENERATORS))):
        start_time = time.perf_counter()
        outcome = check_case(seed)
        counts[outcome.status] += 1
        seconds = time.perf_counter() - start_time
        print(
            f"{seed:4} {outcome.status:6} {seconds:4.0f} s  {generate_case(seed).description}. {outcome.detail}",
            flush=True,
        )
        if (index + 1) % CASES_PER_CACHE_CLEAR == 0:
            jax.clear_caches()
    print(", ".join(f"{counts[status]} {status}" for status in Status))
    sys.exit(counts[Status.INCORRECT] > 0)


if __name__ == "__main__":
    main()
