"""Running sums that summarize a site whose draws are not stored.

A draw x is standardized to z = (x - center) / scale, with a center and a scale from a pilot run, and is transformed to
t = asinh(z). The mean and the standard deviation come from z, and the quantiles from a histogram of t. ESS and R-hat
also come from t, which is robust to heavy tails, by an analysis of variance over batches of consecutive draws.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from jaxgibbs.diagnostics.moments import GroupMoments, compute_ess, compute_rhat, summarize_groups
from jaxgibbs.diagnostics.stored_draws import MIN_DRAW_COUNT, SUPERCHAIN_COUNT, Diagnostics

PILOT_DRAW_COUNT = 128  # over all chains

# The histogram covers t in [-_HISTOGRAM_LIMIT, _HISTOGRAM_LIMIT]. Its middle bin has zero width, and counts the draws
# that equal the center, such as those of a point mass. Saved files depend on these values.
_HISTOGRAM_LIMIT = 8.0
_BINS_PER_SIDE = 128
_BIN_COUNT = 2 * _BINS_PER_SIDE + 1
_BIN_EDGES = np.r_[
    np.linspace(-_HISTOGRAM_LIMIT, 0, _BINS_PER_SIDE + 1), np.linspace(0, _HISTOGRAM_LIMIT, _BINS_PER_SIDE + 1)
]
_MAX_MAGNITUDE = 1e100  # z is clipped to this, so that its square is finite.
_MAX_CHAIN_GROUP_COUNT = 128  # This bounds the memory of a run with many chains.
_MIN_CELL_COUNT = 64  # The batch-means estimates need about this many cells.
_MAX_CHUNK_ELEMENTS = 2**17  # A chunk of this size fits in a core's cache.
_MIN_RELATIVE_VARIANCE = 1e-10  # A smaller fraction of the mean square is rounding error.
# The names of the fields in saved files, in the order of the fields.
_SAVED_FIELD_NAMES = "last", "length", "centre", "scale", "cells", "totals", "counts", "least", "greatest"


class RunningStatistics(NamedTuple):
    """The running sums of one site. Except in `last_draw`, the last axis indexes the site's flattened elements.

    Chain c belongs to the chain group c % chain_group_count. A cell holds one batch of consecutive draws of one chain
    group. Saved files and checkpoints depend on the order of the fields.
    """

    last_draw: np.ndarray  # [chain, *site_shape]
    draw_count: int  # in each chain
    center: np.ndarray
    scale: np.ndarray
    cell_sums: np.ndarray  # the sums of z, t and t^2, as [3, batch, chain group, element]
    total_sums: np.ndarray  # the sums of z^2, t^3 and t^4, as [3, element]
    histogram: np.ndarray  # [bin, element]
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def from_pilot_draws(cls, pilot: np.ndarray) -> Self:
        """Return empty statistics, with a center and a scale estimated from `pilot` [chain, draw, ...]."""
        draws = pilot.reshape(pilot.shape[0] * pilot.shape[1], -1).astype(float)
        is_finite = np.isfinite(draws)
        fill_value = np.max(draws, 0, where=is_finite, initial=-_MAX_MAGNITUDE) * is_finite.any(0)
        draws = np.where(is_finite, draws, fill_value)
        # For a Gaussian, the outer quantiles are one standard deviation from the median.
        lower, center, upper = np.quantile(draws, [0.16, 0.5, 0.84], axis=0, method="nearest")
        fallback_scale = np.where(np.ptp(draws, 0) > 0, draws.std(0), 1e-3 * np.abs(center))
        scale = np.where(upper > lower, (upper - lower) / 2, fallback_scale)
        return cls(
            last_draw=pilot[:, -1],
            draw_count=0,
            center=center,
            scale=np.where(scale > 0, scale, 1) if pilot.dtype.kind == "f" else np.maximum(scale, 1),
            cell_sums=np.zeros((3, *_get_cell_shape(len(pilot)), len(center))),
            total_sums=np.zeros((3, len(center))),
            histogram=np.zeros((_BIN_COUNT, len(center))),
            minimum=np.full(len(center), np.inf),
            maximum=np.full(len(center), -np.inf),
        )

    @classmethod
    def from_arrays(cls, fields: Iterable[np.ndarray | int]) -> Self:
        """Rebuild the statistics from the saved arrays of their fields, in order."""
        last_draw, draw_count, *arrays = map(np.asarray, fields)
        return cls(last_draw, int(draw_count), *arrays)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields as arrays, by the names that they have in saved files."""
        return dict(zip(_SAVED_FIELD_NAMES, map(np.asarray, self), strict=True))

    @staticmethod
    def estimate_bytes(chain_count: int, element_count: int) -> int:
        """Return the memory that the statistics of a site with `element_count` elements take."""
        return 8 * element_count * (3 * math.prod(_get_cell_shape(chain_count)) + _BIN_COUNT + chain_count)

    def _get_batch_length(self, draw_count: int) -> int:
        """Return the smallest power of 2 for which the batches hold `draw_count` draws of each chain."""
        return 1 << (max(1, math.ceil(draw_count / self.cell_sums.shape[1])) - 1).bit_length()

    def add_draws(self, draws: np.ndarray) -> Self:
        """Return new statistics that include `draws` [chain, draw, ...]."""
        chain_count, new_draw_count = draws.shape[:2]
        _, batch_count, group_count, element_count = self.cell_sums.shape
        flat = draws.reshape(chain_count, new_draw_count, element_count)
        draw_count = self.draw_count + new_draw_count

        # When the batch length grows, adjacent batches are merged.
        batch_length = self._get_batch_length(draw_count)
        merge_factor = batch_length // self._get_batch_length(self.draw_count)
        merged = np.add.reduceat(self.cell_sums, np.arange(0, batch_count, merge_factor), axis=1)
        cell_sums = np.pad(merged, [(0, 0), (0, batch_count - merged.shape[1]), (0, 0), (0, 0)])
        total_sums = self.total_sums.copy()
        histogram = self.histogram.copy()

        draw_indices = np.arange(self.draw_count, draw_count)
        batch_indices, batch_starts = np.unique(draw_indices // batch_length, return_index=True)
        chain_padding = [(0, -chain_count % group_count), (0, 0), (0, 0)]
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // (chain_count * new_draw_count))
        for chunk in (slice(start, start + chunk_size) for start in range(0, element_count, chunk_size)):
            z = np.clip((flat[..., chunk] - self.center[chunk]) / self.scale[chunk], -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
            t = np.arcsinh(z)
            t_squared = t * t
            for sums, values in zip(cell_sums, (z, t, t_squared), strict=True):
                chain_sums = np.pad(np.add.reduceat(values, batch_starts, axis=1), chain_padding)
                group_sums = chain_sums.reshape(-1, group_count, *chain_sums.shape[1:]).sum(0)
                sums[batch_indices, :, chunk] += group_sums.swapaxes(0, 1)
            products = (z, z), (t_squared, t), (t_squared, t_squared)
            total_sums[:, chunk] += [np.einsum("cde,cde->e", *factors) for factors in products]
            histogram[:, chunk] += _compute_histogram(t)
        return self._replace(
            last_draw=draws[:, -1].copy(),
            draw_count=draw_count,
            cell_sums=cell_sums,
            total_sums=total_sums,
            histogram=histogram,
            minimum=np.minimum(self.minimum, flat.min((0, 1))),
            maximum=np.maximum(self.maximum, flat.max((0, 1))),
        )

    @property
    def chain_count(self) -> int:
        return len(self.last_draw)

    @property
    def is_constant(self) -> np.ndarray:
        return self.minimum == self.maximum

    @property
    def _cell_sizes(self) -> np.ndarray:
        """The number of draws in each cell, as [batch, chain group, 1]."""
        _, batch_count, group_count, _ = self.cell_sums.shape
        batch_length = self._get_batch_length(self.draw_count)
        filled_lengths = np.clip(self.draw_count - batch_length * np.arange(batch_count), 0, batch_length)
        return np.outer(filled_lengths, np.bincount(np.arange(self.chain_count) % group_count))[..., None]

    @property
    def _infinite_sum(self) -> np.ndarray:
        """The sum of the infinite draws: 0 if there are none, and NaN if they have both signs."""
        with np.errstate(invalid="ignore"):
            return np.sum([np.where(np.isinf(x), x, 0) for x in (self.minimum, self.maximum)], axis=0)

    def _rescale_deviation(self, deviation: np.ndarray) -> np.ndarray:
        """Convert a standard deviation of z to the units of the site. It is NaN if any draw is infinite."""
        return np.where(self._infinite_sum == 0, self.scale * deviation * ~self.is_constant, np.nan)

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of each element."""
        total_count = self.chain_count * self.draw_count
        z_sum = self.cell_sums[0].sum((0, 1))
        variance = (self.total_sums[0] - z_sum**2 / total_count) / max(total_count - 1, 1)
        mean = self.center + self.scale * z_sum / total_count + self._infinite_sum
        return mean, self._rescale_deviation(np.sqrt(np.maximum(variance, 0)))

    def compute_quantile(self, probability: float) -> np.ndarray:
        """Interpolate a quantile of each element in the histogram. It is NaN if it falls in an outermost bin."""
        cumulative_counts = np.cumsum(self.histogram, 0)
        rank = probability * cumulative_counts[-1]
        bins = np.argmax(cumulative_counts >= rank, 0)
        elements = np.arange(len(self.center))
        fraction_above = (cumulative_counts[bins, elements] - rank) / self.histogram[bins, elements]
        t = _BIN_EDGES[bins + 1] - fraction_above * np.diff(_BIN_EDGES)[bins]
        quantile = self.center + self.scale * np.sinh(t)
        quantile = quantile if self.last_draw.dtype.kind == "f" else np.round(quantile)
        is_resolved = ((bins > 0) & (bins < _BIN_COUNT - 1)) | self.is_constant
        return np.where(is_resolved, np.clip(quantile, self.minimum, self.maximum), np.nan)

    def compute_mcse_mean(self) -> np.ndarray:
        """Return the batch-means standard error of each element's mean."""
        if self.draw_count < MIN_DRAW_COUNT:
            return np.full(len(self.center), np.nan)
        return self._rescale_deviation(_summarize_cells(self.cell_sums[0], self._cell_sizes).standard_error)

    @np.errstate(all="ignore")
    def compute_diagnostics(self) -> Diagnostics:
        """Return ESS and R-hat. The bulk statistic is t, and the tail statistic is (t - mean(t))^2."""
        if self.draw_count < MIN_DRAW_COUNT:
            return Diagnostics(*np.full((4, len(self.center)), np.nan))
        _, t_sums, t_squared_sums = self.cell_sums
        _, cube_sum, fourth_power_sum = self.total_sums
        sizes = self._cell_sizes
        total_count = sizes.sum()
        mean = t_sums.sum((0, 1)) / total_count
        square_sum = t_squared_sums.sum((0, 1))
        folded_sums = t_squared_sums - 2 * mean * t_sums + mean**2 * sizes
        folded_square_sum = fourth_power_sum - 4 * mean * cube_sum + 6 * mean**2 * square_sum
        folded_square_sum -= 3 * total_count * mean**4
        ess_bulk, *bulk_rhats = _analyze_variance(t_sums, square_sum, sizes)
        ess_tail, *tail_rhats = _analyze_variance(folded_sums, folded_square_sum, sizes)
        # Folding a parameter with two values can give a constant. Its diagnostics are NaN, and are ignored.
        ess_tail = np.where(np.isnan(ess_tail), ess_bulk, ess_tail)
        return Diagnostics(*np.where(self.is_constant, np.nan, [ess_bulk, ess_tail, *np.fmax(bulk_rhats, tail_rhats)]))


def _get_cell_shape(chain_count: int) -> tuple[int, int]:
    """Return the numbers of batches and of chain groups. Merging leaves over half of the batches in use."""
    return 2 * max(2, math.ceil(_MIN_CELL_COUNT / chain_count)), min(chain_count, _MAX_CHAIN_GROUP_COUNT)


def _compute_histogram(t: np.ndarray) -> np.ndarray:
    """Return the counts [bin, element] of `t` [chain, draw, element]."""
    element_count = t.shape[-1]
    offsets = np.fmin(np.ceil(np.abs(t) * (_BINS_PER_SIDE / _HISTOGRAM_LIMIT)), _BINS_PER_SIDE)
    indices = (_BINS_PER_SIDE + np.copysign(offsets, t)).astype(int) * element_count + np.arange(element_count)
    return np.bincount(indices.ravel(), minlength=_BIN_COUNT * element_count).reshape(_BIN_COUNT, element_count)


def _summarize_cells(sums: np.ndarray, sizes: np.ndarray) -> GroupMoments:
    means = sums / np.maximum(sizes, 1)
    return summarize_groups(means.reshape(sizes.size, sums.shape[-1]), sizes.ravel())


def _sum_superchains(cells: np.ndarray) -> np.ndarray:
    """Sum an array [batch, chain group, element] to [1, superchain, element]."""
    padded = np.pad(cells.sum(0), [(0, -cells.shape[1] % SUPERCHAIN_COUNT), (0, 0)])
    return padded.reshape(len(padded) // SUPERCHAIN_COUNT, SUPERCHAIN_COUNT, cells.shape[2]).sum(0, keepdims=True)


def _analyze_variance(sums: np.ndarray, square_sum: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the ESS, the split R-hat and the nested R-hat of a statistic, as [3, element].

    Args:
        sums: The sum of the statistic in each cell, as [batch, chain group, element].
        square_sum: The sum of its square over all cells.
        sizes: The number of draws in each cell, as [batch, chain group, 1].
    """
    total_count = sizes.sum()
    total_squares = square_sum - sums.sum((0, 1)) ** 2 / total_count
    total_squares = np.where(total_squares > _MIN_RELATIVE_VARIANCE * square_sum, total_squares, np.nan)

    def compute_group_rhat(group_sums: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
        groups = _summarize_cells(group_sums, group_sizes)
        group_size = total_count / groups.group_count
        between_squares = (groups.group_count - 1) * group_size * groups.between_variance
        within_variance = np.maximum(total_squares - between_squares, 0) / (total_count - groups.group_count)
        return compute_rhat(groups, within_variance, group_size)

    autocorrelation_time = (total_count * _summarize_cells(sums, sizes).standard_error) ** 2 / total_squares
    half_starts = [0, int(np.count_nonzero(sizes[:, 0])) // 2]
    split_rhat = compute_group_rhat(np.add.reduceat(sums, half_starts), np.add.reduceat(sizes, half_starts))
    nested_rhat = compute_group_rhat(_sum_superchains(sums), _sum_superchains(sizes))
    return np.stack([compute_ess(total_count, autocorrelation_time), split_rhat, nested_rhat])
