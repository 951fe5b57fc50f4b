"""The search for a posterior's local maxima by optimization, for models with few continuous parameters."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxgibbs.modes.candidates import draw_candidates
from jaxgibbs.modes.density import BatchedDensity, Subsamples
from jaxgibbs.modes.gaussians import NEGLIGIBLE_LOG_MASS, Mode, estimate_mode_masses, fit_laplace
from jaxgibbs.modes.optimizer import Optima, maximize_density
from jaxgibbs.modes.scans import get_scan_point_count, scan_lines

MAX_MODE_COUNT = 32
_START_BUDGET = 2**20  # The budget is in rows x starts x the square root of the dimension.
_START_COUNT_RANGE = (16, 96)
_MAX_POLISH_COUNT = 3  # restarts of BFGS from one Laplace approximation
_POLISH_INFLATION = 25  # multiplies the covariance with which BFGS restarts
_SAME_LOG_DENSITY = 0.02  # Optima whose log-densities are closer than this count as equal.
_MAX_FAILED_FITS = 12  # of Laplace approximations, for each batch of optima
_SAME_MODE_SQUARED_DISTANCE = 4.0  # the Mahalanobis distance, squared, within which a point belongs to a mode
_LAPLACE_ERROR = 20.0  # allowed for, in log mass, before a mode is dropped without importance sampling
_MAX_SYMMETRIC_SCAN_COUNT = 2  # modes that are scanned if the best ones are images of each other


class SearchResult(NamedTuple):
    modes: list[Mode]  # those with non-negligible mass, by decreasing mass
    local_maximum_count: int
    is_complete: bool  # whether the lines through each of `modes` have been scanned for more


def _is_outside(mode: Mode, positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
    """Return which positions are far from `mode`, or higher than its peak, as a spike inside a wide mode is."""
    is_far = mode.compute_squared_distances(positions) > _SAME_MODE_SQUARED_DISTANCE
    return is_far | (log_densities > mode.peak_log_density + 1)


class _ModeSearch:
    def __init__(self, density: BatchedDensity, starts: Mapping[str, np.ndarray], rng: np.random.Generator) -> None:
        self.density = density
        self.rng = rng
        self.modes: list[Mode] = []
        self.start_count = int(np.clip(_START_BUDGET / density.row_count / density.dimension**0.5, *_START_COUNT_RANGE))
        if (whole_batches := self.start_count // density.batch_size * density.batch_size) >= _START_COUNT_RANGE[0]:
            self.start_count = whole_batches  # A partly filled batch costs as much as a full one.
        point_count = get_scan_point_count(density, density.dimension)
        self.default_positions = density.unconstrain_values(starts)[: self.start_count // 4]
        self.candidates, _ = draw_candidates(density, starts, rng, max(point_count, self.start_count))
        self.scan_candidates = self.candidates[:point_count]
        self.scales = np.subtract(*np.quantile(self.candidates, [0.85, 0.15], axis=0)) / 2 + 1e-6
        self.max_iterations = 100 + 8 * density.dimension

    def optimize_candidates(self) -> None:
        """Optimize from the default starts and the candidates. Half of those first fit a random subset of the rows.

        A small subset is often free of outliers, and its fit then leads to the mode that rejects them (Rousseeuw 1984).
        """
        dimension = self.density.dimension
        covariance = np.diag(self.scales**2)
        candidates = self.candidates[: self.start_count - len(self.default_positions)].copy()
        subsampled_count = len(candidates) // 2
        key_data = self.rng.integers(2**32, size=(subsampled_count, 2), dtype=np.uint32)
        subsamples = Subsamples(key_data, (dimension + 1) * self.rng.uniform(1, 3, subsampled_count))
        fits = maximize_density(
            self.density, candidates[:subsampled_count], covariance, self.scales, self.max_iterations // 2, subsamples
        )
        # A few rows cannot keep a fit out of a funnel, so such a start is used as it was drawn.
        is_fitted = np.isfinite(fits.log_densities)
        candidates[:subsampled_count][is_fitted] = fits.positions[is_fitted]
        starts = np.concatenate([self.default_positions, candidates])
        self._optimize_starts(starts, covariance)

    def scan_mode(self, mode: Mode) -> None:
        """Optimize from the other peaks on the coordinate axes through a mode."""
        shape = len(self.scan_candidates) // 4, self.density.dimension
        distances = self.rng.choice([-1, 1], shape) * 10 ** self.rng.uniform(0.5, 4, shape)
        neighbors = mode.mean + np.linalg.norm(mode.covariance_factor, axis=1) * distances
        known_means = [other.mean for other in self.get_dominant_modes(np.inf)[: 2 * MAX_MODE_COUNT]]
        donors = np.concatenate([self.scan_candidates, neighbors, known_means])
        peaks = scan_lines(self.density, mode.mean, np.arange(self.density.dimension), donors)
        starts = np.concatenate([peaks.combination[None], peaks.positions])
        log_densities = mode.peak_log_density + np.r_[peaks.gains.max(initial=0), peaks.gains]
        starts = starts[self._is_new(starts, log_densities)][: self.start_count // 3]
        if len(starts):
            self._optimize_starts(starts, mode.covariance_factor @ mode.covariance_factor.T)

    def _optimize_starts(self, starts: np.ndarray, covariance: np.ndarray) -> None:
        """Run BFGS twice, because a steep region can collapse its covariance and stop it early."""
        optima = maximize_density(self.density, starts, covariance, self.scales, self.max_iterations)
        pending = optima.positions[
            np.isfinite(optima.log_densities) & self._is_new(optima.positions, optima.log_densities)
        ]
        if len(pending):
            self._add_modes(
                maximize_density(self.density, pending, np.diag(self.scales**2), self.scales, self.max_iterations)
            )

    def _fit_mode(self, position: np.ndarray, log_density: float, scales: np.ndarray) -> Mode | None:
        """Return the Laplace approximation at a position from which a search with that Hessian gains nothing more.

        A point on the crest of a curved ridge looks like a maximum along every straight line.
        """
        for _ in range(_MAX_POLISH_COUNT):
            mode = fit_laplace(self.density, position, log_density, scales)
            if mode is None:
                return None
            covariance = _POLISH_INFLATION * mode.covariance_factor @ mode.covariance_factor.T
            polished = maximize_density(self.density, position[None], covariance, self.scales, self.max_iterations)
            if not np.isfinite(polished.log_densities[0]):  # The search entered a funnel's neck.
                return None
            if polished.log_densities[0] < log_density + _SAME_LOG_DENSITY:
                return mode
            position = polished.positions[0]
            log_density = polished.log_densities[0]
        return None

    def _is_new(self, positions: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
        is_new: np.ndarray = np.ones(len(positions), bool)
        for mode in self.modes:
            is_new &= _is_outside(mode, positions, log_densities)
        return is_new

    @np.errstate(all="ignore")
    def _add_modes(self, optima: Optima) -> None:
        """Fit the new optima that could have mass. Those that several starts reached come first."""
        log_densities = optima.log_densities
        is_repeated = np.sum(np.abs(log_densities[:, None] - log_densities) < _SAME_LOG_DENSITY, 1) > 1
        order = np.lexsort([-log_densities, ~is_repeated])
        is_pending = np.isfinite(log_densities) & self._is_new(optima.positions, optima.log_densities)
        failure_count = 0
        for index in order:
            if not is_pending[index] or failure_count == _MAX_FAILED_FITS:
                continue
            position = optima.positions[index]
            max_widths: np.ndarray = 10 * np.maximum(self.scales, np.abs(position))
            max_log_mass = log_densities[index] + np.log(max_widths).sum()
            if len(self.modes) > 1 and max_log_mass < max(x.log_mass for x in self.modes) - NEGLIGIBLE_LOG_MASS:
                continue
            scales = np.fmin(np.sqrt(np.diag(optima.covariances[index])), self.scales)
            mode = self._fit_mode(position, log_densities[index], scales)
            if mode and self._is_new(mode.mean[None], np.array([mode.peak_log_density]))[0]:
                self.modes.append(mode)
                is_pending &= _is_outside(mode, optima.positions, log_densities)
            else:
                failure_count += 1
                is_pending &= np.abs(log_densities - log_densities[index]) > _SAME_LOG_DENSITY

    def get_dominant_modes(self, margin: float) -> list[Mode]:
        """Return the modes whose Laplace log mass is within `margin` of the greatest, by decreasing mass."""
        modes = sorted(self.modes, key=lambda mode: -mode.log_mass)
        return [mode for mode in modes if mode.log_mass > modes[0].log_mass - margin]


def search_modes(
    density: BatchedDensity,
    starts: Mapping[str, np.ndarray],
    rng: np.random.Generator,
    is_symmetric: Callable[[list[Mode]], bool],
) -> SearchResult:
    """Find the local maxima of a density with no conditioned sites, and estimate their masses.

    Args:
        density: The posterior, with at most MAX_JUMP_DIMENSION coordinates.
        starts: The default starting values, as [start, ...].
        rng: The generator for the candidates and the importance samples.
        is_symmetric: Returns whether some modes are images of each other. If so, the search skips the other images.
    """
    search = _ModeSearch(density, starts, rng)
    search.optimize_candidates()
    max_scan_count = _MAX_SYMMETRIC_SCAN_COUNT if is_symmetric(search.get_dominant_modes(1)) else MAX_MODE_COUNT
    scanned: set[int] = set()
    while True:
        unscanned = [mode for mode in search.get_dominant_modes(NEGLIGIBLE_LOG_MASS) if id(mode) not in scanned]
        if not unscanned or len(scanned) == max_scan_count:
            break
        scanned.add(id(unscanned[0]))
        search.scan_mode(unscanned[0])

    modes = search.get_dominant_modes(NEGLIGIBLE_LOG_MASS + _LAPLACE_ERROR)[: 2 * MAX_MODE_COUNT]
    if len(modes) > 1 and not unscanned:
        refitted_modes = estimate_mode_masses(density, modes, rng).modes
        threshold = max(mode.log_mass for mode in refitted_modes) - NEGLIGIBLE_LOG_MASS
        pairs = zip(modes, refitted_modes, strict=True)
        modes = [mode for laplace, mode in pairs if max(laplace.log_mass, mode.log_mass) > threshold] or modes
    return SearchResult(sorted(modes, key=lambda mode: -mode.log_mass), len(search.modes), not unscanned)
