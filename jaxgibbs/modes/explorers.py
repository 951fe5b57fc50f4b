"""Choosing starts from a short run of dispersed chains, in the regions that the default starts would miss."""

from collections.abc import Mapping

import numpy as np

from jaxgibbs.modes.candidates import MAX_SMALL_SITE_SIZE, draw_candidates
from jaxgibbs.modes.clusters import MIN_SWAP_GAIN, EvaluatedChains, cluster_chains, flatten_sites
from jaxgibbs.modes.density import Arrays, BatchedDensity
from jaxgibbs.modes.gaussians import NEGLIGIBLE_LOG_MASS
from jaxgibbs.modes.scans import get_scan_point_count, scan_lines

_MAX_SWAP_LOSS = 7.0  # in log-density, for a replaced coordinate that still counts as about as good
_MIN_VALLEY_DEPTH = 5.0  # in log-density. The updates cross a shallower valley by themselves.
_MAX_PEAK_COUNT = 4  # starts that the scans may add


def select_starts(
    density: BatchedDensity,
    draws: Mapping[str, np.ndarray],
    known_count: int,
    start_count: int,
    scan_rng: np.random.Generator | None,
) -> Arrays:
    """Return starts for the regions with mass that the run's initial values do not reach, as [start, ...].

    Args:
        density: The posterior.
        draws: The later draws of the short run, as [chain, draw, ...].
        known_count: The number of leading chains in `draws` that began at the run's initial values.
        start_count: How many starts the run has. At most half of them are replaced.
        scan_rng: If given, the lines through the best known region are scanned as well.
    """
    groups = cluster_chains(flatten_sites(draws, density.located_sites))
    chains = EvaluatedChains(density, draws)
    bounds = [chains.bound_mass(group) for group in groups]
    known = [index for index, group in enumerate(groups) if group[0] < known_count]
    new = [index for index in range(len(groups)) if index not in known]
    best = max(known, key=lambda index: bounds[index].estimate)

    def has_mass(index: int) -> bool:
        """Allow no margin to a non-stationary chain, which may still be moving toward a known region."""
        margin = NEGLIGIBLE_LOG_MASS if bounds[index].is_stationary else 0
        return bounds[index].estimate > bounds[best].estimate - margin

    selected = sorted(filter(has_mass, new), key=lambda index: -bounds[index].estimate)
    members = [groups[index][member] for member in range(2) for index in selected if member < len(groups[index])]
    new_starts = chains.get_last_values(np.array(members, int))

    base = int(groups[best][0])
    positions = _recombine_coordinates(chains, base, np.array([groups[index][0] for index in new], int))
    if scan_rng:
        positions += _scan_small_sites(chains, base, scan_rng)
    parts = [new_starts]
    is_better = bool(selected) and bounds[selected[0]].estimate > bounds[best].estimate
    if positions:
        values = chains.get_last_values(np.full(len(positions), base))
        is_valid = np.isfinite(density.evaluate_positions(np.array(positions), values).log_density)
        recombined_starts = {
            site: x[is_valid] for site, x in density.constrain_positions(np.array(positions), values).items()
        }
        parts = [new_starts, recombined_starts] if is_better and start_count == 1 else [recombined_starts, new_starts]
    max_start_count = max(start_count // 2, is_better)
    return {site: np.concatenate([part[site] for part in parts])[:max_start_count] for site in new_starts}


def _recombine_coordinates(chains: EvaluatedChains, base: int, donors: np.ndarray) -> list[np.ndarray]:
    """Return chain `base`'s last draw with the donors' better coordinates, and with those about as good as well."""
    swaps = chains.evaluate_swaps(base, donors)
    positions = []
    for min_gain in MIN_SWAP_GAIN, -_MAX_SWAP_LOSS:
        if order := [index for index in np.argsort(swaps.gains) if swaps.gains[index] > min_gain]:
            positions.append(chains.positions[base, -1].copy())
            positions[-1][swaps.coordinates[order]] = swaps.replacements[order]
    return positions


def _scan_small_sites(chains: EvaluatedChains, base: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the other peaks on the lines through chain `base`'s last draw, along the small sites' coordinates."""
    density = chains.density
    site_indices = sorted(density.get_coordinate_indices().values(), key=np.size)
    small_indices = [x.ravel() for x in site_indices if x.size <= MAX_SMALL_SITE_SIZE]
    if not small_indices:
        return []
    coordinates = np.concatenate(small_indices)[:MAX_SMALL_SITE_SIZE]
    values = chains.get_last_values(np.array([base]))
    donors, _ = draw_candidates(density, values, rng, get_scan_point_count(density, len(coordinates)))
    peaks = scan_lines(density, chains.positions[base, -1], coordinates, donors, values)
    is_separate = peaks.valleys < np.minimum(peaks.gains, 0) - _MIN_VALLEY_DEPTH
    is_selected = (peaks.gains > NEGLIGIBLE_LOG_MASS) | (is_separate & (peaks.gains > -NEGLIGIBLE_LOG_MASS))
    return list(peaks.positions[is_selected][:_MAX_PEAK_COUNT])
