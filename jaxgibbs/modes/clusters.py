"""Grouping chains by the region that they occupy, and bounding the mass of each region from its draws."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxgibbs.modes.density import Arrays, BatchedDensity

MIN_DRAW_COUNT = 16  # in each chain
MIN_SWAP_GAIN = 3.0  # in log-density, for one coordinate to count as better than another
_EVALUATED_DRAW_COUNT = 32  # in each chain
_MAX_LOG_WIDTH_RATIO = math.log(5)  # between the geometric mean widths of two linked chains
_LOG_2_PI_E = math.log(2 * math.pi * math.e)
# Outside these limits, a second moment is approximated by its diagonal.
_MAX_FULL_COVARIANCE_DIMENSION = 256
_MIN_DRAWS_PER_DIMENSION = 10
# Half the mean squared jump over the variance is about 3 / draw_count for a random walk, and 1 for independent draws.
_RANDOM_WALK_RATIO = 10
_UNRESOLVED_LOG_WIDTH = math.log(1000)  # how much wider a coordinate may be than a chain that has not crossed it shows
_TREND_EXTRAPOLATION = 5  # A log-density may increase further by this multiple of its increase between half-chains.
_MAX_SWAP_COUNT = 256  # evaluations in `evaluate_swaps`


def flatten_sites(draws: Mapping[str, np.ndarray], sites: list[str]) -> np.ndarray:
    """Return the draws of these sites as [chain, draw, element]."""
    return np.concatenate([draws[site].reshape(*draws[site].shape[:2], -1) for site in sites], axis=2)


class Ranges(NamedTuple):
    """The central 80% of each chain's draws, extended by twice its width at both ends, as [chain, element]."""

    lower: np.ndarray
    median: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_draws(cls, x: np.ndarray) -> Ranges:
        draw_count = x.shape[1]
        ordered = np.sort(x, axis=1)
        lower, median, upper = (ordered[:, draw_count * tenths // 10].astype(float) for tenths in (1, 5, 9))
        return cls(3 * lower - 2 * upper, median, 3 * upper - 2 * lower)

    def contain_values(self, chains: int | np.ndarray, x: np.ndarray) -> np.ndarray:
        return (self.lower[chains] <= x) & (x <= self.upper[chains])

    def find_disjoint(self, first: int, others: np.ndarray) -> np.ndarray:
        """Return a mask, as [other, element], that is true unless each chain's range contains the other's median.

        Mere overlap is not enough, because a diffuse chain would then link the narrow modes that it passes through.
        """
        return ~(self.contain_values(first, self.median[others]) & self.contain_values(others, self.median[first]))


@np.errstate(all="ignore")
def cluster_chains(x: np.ndarray) -> list[np.ndarray]:
    """Return the chains of each separate region, largest first, from draws of shape [chain, draw, element].

    Two chains are linked if their ranges are not disjoint in any element, and have about the same volume.
    """
    ranges = Ranges.from_draws(x)
    widths = np.ptp(x, axis=1).astype(float)
    is_varying = np.any(widths > 0, 0)
    log_widths = np.log(widths[:, is_varying] + 1e-300).sum(1) / max(is_varying.sum(), 1)
    remaining = np.arange(len(x))
    clusters = []
    while len(remaining):
        members = [int(remaining[0])]
        remaining = remaining[1:]
        for member in members:  # The list grows as chains are linked.
            is_linked = ~ranges.find_disjoint(member, remaining).any(1)
            is_linked &= np.abs(log_widths[remaining] - log_widths[member]) < _MAX_LOG_WIDTH_RATIO
            members += remaining[is_linked].tolist()
            remaining = remaining[~is_linked]
        clusters.append(np.sort(members))
    return sorted(clusters, key=lambda members: -len(members))


class MassBounds(NamedTuple):
    """Bounds on the logarithm of a region's unnormalized mass, and an estimate of it."""

    lower: float
    upper: float
    estimate: float
    is_stationary: bool


def _compute_log_determinant(x: np.ndarray) -> float:
    """Return the log-determinant of the second moment of `x`, of shape [draw, coordinate].

    With few draws, only the diagonal is used, which gives an upper bound.
    """
    draw_count, dimension = x.shape
    scales = np.sqrt(np.mean(x**2, 0)) + 1e-150
    total = 2 * np.log(scales).sum()
    if dimension <= min(_MAX_FULL_COVARIANCE_DIMENSION, draw_count / _MIN_DRAWS_PER_DIMENSION):
        correlation = (x / scales).T @ (x / scales) / draw_count
        total += np.linalg.slogdet(correlation + 1e-6 * np.eye(dimension))[1]
    return float(total)


class EvaluatedChains:
    """Evenly spaced draws of some chains, with their positions, log-densities and gradients as [chain, draw, ...]."""

    def __init__(self, density: BatchedDensity, draws: Mapping[str, np.ndarray]) -> None:
        chain_count, draw_count = draws[density.sites[0]].shape[:2]
        indices = np.unique(np.linspace(0, draw_count - 1, _EVALUATED_DRAW_COUNT).astype(int))
        self.density = density
        self.values = {site: draws[site][:, indices] for site in density.sites}
        shape = chain_count, len(indices)
        flat = {site: x.reshape(math.prod(shape), *x.shape[2:]) for site, x in self.values.items()}
        positions = density.unconstrain_values(flat)
        log_densities, gradients = density.evaluate_positions(positions, flat)
        self.positions = positions.reshape(*shape, -1)
        self.gradients = gradients.reshape(*shape, -1)
        self.log_densities = log_densities.reshape(shape)

    def get_last_values(self, chains: np.ndarray) -> Arrays:
        return {site: x[chains, -1] for site, x in self.values.items()}

    @np.errstate(all="ignore")
    def bound_mass(self, chains: np.ndarray) -> MassBounds:
        """Bound log Z = E[log p] + entropy for the region of these chains.

        The entropy is at most that of a Gaussian with the same covariance, and at least that of one with the same
        Fisher information (Stam 1959). The upper bound also allows for coordinates that the chains have not crossed,
        for a log-density that is still rising, and for one chain that lies higher than the others.
        """
        positions = self.positions[chains]
        gradients = self.gradients[chains]
        log_densities = self.log_densities[chains]
        if not all(np.isfinite(x).all() for x in (positions, gradients, log_densities)):
            return MassBounds(-np.inf, np.inf, -np.inf, False)
        _, draw_count, dimension = positions.shape
        baseline = log_densities.mean() + dimension * _LOG_2_PI_E / 2
        noise = float(np.diff(log_densities).std())
        first_half, second_half = np.array_split(log_densities, 2, axis=1)
        trend = second_half.mean() - first_half.mean()

        deviations = (positions - positions.mean((0, 1))).reshape(-1, dimension)
        jump_ratios = np.mean(np.diff(positions, axis=1) ** 2, (0, 1)) / (2 * np.mean(deviations**2, 0))
        is_resolved = jump_ratios > _RANDOM_WALK_RATIO / draw_count
        lower = baseline - _compute_log_determinant(gradients.reshape(-1, dimension)) / 2
        upper = baseline + _compute_log_determinant(deviations) / 2
        estimate = (lower + upper) / 2 if lower < upper else upper
        lower = min(lower, upper)
        if not is_resolved.all():  # Correlations cannot be trusted either, and a frozen coordinate shows no width.
            widths = np.fmax(deviations.std(0), np.median(self.positions.std(1), 0))
            widths = np.where(is_resolved, deviations.std(0), np.where(widths > 0, widths, np.inf))
            upper = baseline + np.log(widths).sum() + _UNRESOLVED_LOG_WIDTH * np.sum(~is_resolved)
        for site in self.density.conditioned:  # An integer's entropy is below that of itself plus a uniform variate.
            upper += np.sum(_LOG_2_PI_E + np.log(self.values[site][chains].var((0, 1)) + 1 / 12)) / 2
        upper += log_densities.mean(1).max() - log_densities.mean() + noise + _TREND_EXTRAPOLATION * max(trend, 0)
        return MassBounds(lower - noise, upper, estimate, bool(abs(trend) < 1 + 2 * noise))

    @np.errstate(all="ignore")
    def evaluate_swaps(self, base: int, donors: np.ndarray) -> Swaps:
        """Replace single coordinates of chain `base`'s last draw with the donors', where their ranges are disjoint."""
        is_disjoint = Ranges.from_draws(self.positions).find_disjoint(base, donors)
        donor_indices, coordinates = np.nonzero(is_disjoint)
        # One donor for each coordinate comes first.
        first_indices = np.unique(coordinates, return_index=True)[1]
        order = np.r_[first_indices, np.setdiff1d(np.arange(len(coordinates)), first_indices)][:_MAX_SWAP_COUNT]
        coordinates = coordinates[order]
        replacements = np.median(self.positions[donors[donor_indices[order]], :, coordinates], axis=1)
        positions = np.tile(self.positions[base, -1], (len(order) + 1, 1))
        positions[np.arange(len(order)), coordinates] = replacements
        log_densities = self.density.evaluate_positions(
            positions, self.get_last_values(np.full(len(positions), base))
        ).log_density
        return Swaps(coordinates, replacements, log_densities[:-1] - log_densities[-1])


class Swaps(NamedTuple):
    """Replacements of single coordinates, and the change in log-density that each makes."""

    coordinates: np.ndarray
    replacements: np.ndarray
    gains: np.ndarray
