"""Evaluating the density along the coordinate axes through a point.

This finds narrow basins, and the best combination of coordinates that are multimodal independently.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxgibbs.modes.density import BatchedDensity

_MAX_ROW_EVALUATIONS = 2**22  # rows x points, summed over all the lines through one point
_POINT_COUNT_RANGE = 8, 1024  # on each line


class Peaks(NamedTuple):
    """The local maxima on the lines, highest first. Log-densities are relative to the origin's."""

    positions: np.ndarray
    gains: np.ndarray
    valleys: np.ndarray  # the lowest log-density between the origin and each peak
    combination: np.ndarray  # the origin with each scanned coordinate at the highest point of its line


def get_scan_point_count(density: BatchedDensity, line_count: int) -> int:
    return int(np.clip(_MAX_ROW_EVALUATIONS // (density.row_count * max(line_count, 1)), *_POINT_COUNT_RANGE))


@np.errstate(invalid="ignore")
def scan_lines(
    density: BatchedDensity,
    origin: np.ndarray,
    coordinates: np.ndarray,
    donors: np.ndarray,
    values: Mapping[str, np.ndarray] | None = None,
) -> Peaks:
    """Replace each of the origin's `coordinates` in turn with that of each donor.

    Args:
        density: The posterior.
        origin: A position.
        coordinates: Indices in a position.
        donors: Positions, as [donor, coordinate].
        values: The conditioned sites at the origin, with a leading axis of length 1.
    """
    candidates: np.ndarray = np.concatenate([origin[None], donors])
    grids = np.sort(candidates[:, coordinates], axis=0).T
    repeated = values and {site: np.broadcast_to(x, (grids.shape[1], *x.shape[1:])) for site, x in values.items()}
    combination = origin.copy()
    peaks = []
    for coordinate, grid in zip(coordinates, grids, strict=True):
        points = np.tile(origin, (len(grid), 1))
        points[:, coordinate] = grid
        profile = density.evaluate_positions(points, repeated).log_density
        origin_index = int(np.searchsorted(grid, origin[coordinate]))
        profile = profile - profile[origin_index]
        combination[coordinate] = grid[profile.argmax()]
        padded = np.pad(profile, 1, constant_values=-np.inf)
        for index in np.flatnonzero((profile > padded[:-2]) & (profile >= padded[2:])).tolist():
            between = profile[min(index, origin_index) : max(index, origin_index) + 1]
            peaks.append((points[index], profile[index], between.min()))
    peaks.sort(key=lambda peak: -peak[1])
    positions, gains, valleys = (np.array([peak[field] for peak in peaks]) for field in range(3))
    return Peaks(positions.reshape(-1, len(origin)), gains, valleys, combination)
