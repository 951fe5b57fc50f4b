"""The design as a function of one numeric predictor: its derivative, and its discontinuities.

Both are found numerically in float64, so they hold for every transform that a formula can contain.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.design import compute_total_offset
from jaxgibbs.regression.regression import Regression

_INITIAL_STEP = 1e-4  # in standard deviations of the predictor
_STEP_RATIO = 1e-2  # between successive steps
_MAX_STEP_COUNT = 16
_RELATIVE_TOLERANCE = 1e-3  # between the derivatives from two successive steps
_ABSOLUTE_TOLERANCE = 1e-6  # as a fraction of a column's range divided by the predictor's sd
_ROUNDING_ERROR = 16 * np.finfo(float).eps
_MAX_DERIVATIVE = 1e30  # a larger one may overflow float32

# Discontinuities are searched for on a grid of quantiles and frequent values of the predictor.
_QUANTILE_COUNT = 256
_FREQUENT_VALUE_COUNT = 32
_MAX_PROBE_ROW_COUNT = 64
_MIN_JUMP = 1e-3  # as a fraction of a column's range
_MAX_BISECTION_COUNT = 60
_PROBE_STEP = 1e-3  # as a fraction of the distance between grid points
_JUMP_DIGIT_COUNT = 12  # to which the location of a jump is rounded


@dataclass(frozen=True)
class DesignFunction:
    """Every column of the linear predictor as a function of the predictor `name`, with the others as fitted.

    The columns are those of X, the offset, and those of each grouping.
    """

    regression: Regression
    name: str

    @cached_property
    def values(self) -> np.ndarray:
        return self.regression.data[self.name].to_numpy(float)

    def evaluate_columns(
        self, row_indices: np.ndarray, values: np.ndarray | float, *, warn_if_aliased: bool = False
    ) -> np.ndarray:
        """Return the columns of the fitted rows at `row_indices`, with the predictor set to `values`."""
        frame = self.regression.data.iloc[row_indices].assign(**{self.name: values})
        designs = [self.regression.design, *(grouping.design for grouping in self.regression.groupings)]
        fixed, *groups = ((x if warn_if_aliased else replace(x, unreduced=None)).build_matrix(frame) for x in designs)
        return np.column_stack([fixed, compute_total_offset(self.regression.parsed.offsets, frame), *groups])

    def split_columns(self, columns: np.ndarray) -> list[np.ndarray]:
        """Split derivatives of the columns into those of X, of the offset, and of each grouping with its intercept."""
        groupings = self.regression.groupings
        widths = [len(self.regression.design.labels), 1, *(len(grouping.design.labels) for grouping in groupings)]
        fixed, offset, *groups = np.split(columns, np.cumsum(widths)[:-1], axis=1)
        padding = [((0, 0), (int(grouping.design.has_intercept), 0)) for grouping in groupings]
        return [fixed, offset[:, 0], *map(np.pad, groups, padding, strict=True)]

    @cached_property
    def is_linear(self) -> bool:
        """Whether the predictor occurs in no expression, but only on its own and in interactions."""
        parsed = self.regression.parsed
        texts = [
            text
            for terms in (parsed.terms, *(term.terms for term in parsed.group_terms))
            for text in terms.labels.values()
        ]
        is_in_term = any(self.name in text and text not in self.regression.data for text in texts)
        return not is_in_term and not any(self.name in offset.variables for offset in parsed.offsets)

    def compute_derivative(self) -> np.ndarray:
        """Return the derivative of each column in each fitted row. At a kink it is the mean of the two slopes.

        The step of each row shrinks until its differences converge. It never leaves the range of the data, outside
        which a transform may be undefined.

        Raises:
            ModelError: If a derivative is infinite.
        """
        row_indices = np.arange(len(self.values))
        sd = self.values.std()
        columns = self.evaluate_columns(row_indices, self.values[::-1], warn_if_aliased=True)
        if self.is_linear:
            return self.evaluate_columns(row_indices, 1.0) - self.evaluate_columns(row_indices, 0.0)
        absolute_tolerance = _ABSOLUTE_TOLERANCE * np.ptp(columns, axis=0) / sd
        derivative, _ = self._compute_differences(row_indices, _INITIAL_STEP * sd)
        is_pending = np.ones(derivative.shape, bool)
        for exponent in range(1, _MAX_STEP_COUNT):
            refined, rounding_error = self._compute_differences(row_indices, _INITIAL_STEP * sd * _STEP_RATIO**exponent)
            tolerance = _RELATIVE_TOLERANCE * np.abs(refined) + absolute_tolerance + rounding_error
            is_pending[row_indices] &= ~(np.abs(refined - derivative[row_indices]) <= tolerance)
            derivative[row_indices] = np.where(is_pending[row_indices], refined, derivative[row_indices])
            row_indices = row_indices[is_pending[row_indices].any(1)]
            if not len(row_indices):
                break
        is_infinite = (is_pending | ~(np.abs(derivative) < _MAX_DERIVATIVE)).any(1)
        if is_infinite.any():
            raise ModelError(
                f"The slope in {self.name} is infinite at {self.name} = {self.values[is_infinite][0]:g}, so it has no "
                f"average. {self.describe_remedy()}"
            )
        return derivative

    def _compute_differences(self, row_indices: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return central differences and a bound on their rounding error. Both are NaN if `step` rounds to 0."""
        high = np.minimum(self.values[row_indices] + step, self.values.max())
        low = np.maximum(self.values[row_indices] - step, self.values.min())
        above, below = np.split(self.evaluate_columns(np.r_[row_indices, row_indices], np.r_[high, low]), 2)
        width = np.where(high > low, high - low, np.nan)[:, None]
        return (above - below) / width, _ROUNDING_ERROR * np.maximum(np.abs(above), np.abs(below)) / width

    def describe_remedy(self) -> str:
        return (
            f"Use contrast, as in contrast({{{self.name!r}: lambda x: x + 1}}), and pass marginal_effects the names "
            "of the other predictors."
        )

    @cached_property
    def _grid(self) -> np.ndarray:
        """Observed values in increasing order: quantiles, and the most frequent ones."""
        values, counts = np.unique(self.values, return_counts=True)
        quantiles = np.linspace(0, len(values) - 1, _QUANTILE_COUNT).round().astype(int)
        return values[np.union1d(quantiles, np.argsort(-counts)[:_FREQUENT_VALUE_COUNT])]

    @cached_property
    def _probe_row_indices(self) -> np.ndarray:
        """For each column, the row in which it depends most on the predictor. An interaction is 0 in some rows."""
        row_indices = np.arange(len(self.values))
        fitted = self.evaluate_columns(row_indices, self.values)
        ends = (self.evaluate_columns(row_indices, value) for value in self._grid[[0, len(self._grid) // 2, -1]])
        changes = np.sum([np.abs(columns - fitted) for columns in ends], axis=0)
        return np.union1d(changes.argmax(0), [0])[:_MAX_PROBE_ROW_COUNT]

    def _evaluate_probes(self, values: np.ndarray) -> np.ndarray:
        """Return the columns as [value, probe row, column]."""
        row_indices = self._probe_row_indices
        return self.evaluate_columns(np.tile(row_indices, len(values)), np.repeat(values, len(row_indices))).reshape(
            len(values), len(row_indices), -1
        )

    def find_step_levels(self) -> np.ndarray | None:
        """If the columns are step functions of the predictor, return the lowest observed value of each step."""
        if self.is_linear:
            return None
        widths = np.diff(self._grid)
        interior = self._grid[:-1] + widths / np.pi  # An irrational fraction avoids jumps at round numbers.
        try:
            below, middle, above = (
                self._evaluate_probes(interior + x * widths) for x in (-_PROBE_STEP, 0, _PROBE_STEP)
            )
            if np.any((below != middle) & (middle != above)):  # A jump would be on one side only.
                return None
        except ModelError:  # C() has no level between the observed values.
            pass
        columns = self._evaluate_probes(self._grid).reshape(len(self._grid), -1)
        first_indices = np.sort(np.unique(columns, axis=0, return_index=True)[1])
        if len(first_indices) < 2:
            return None
        levels = self._grid[first_indices]
        # The grid may have skipped the lowest values of a step.
        for position, index in enumerate(first_indices[1:], 1):
            skipped = np.unique(self.values[(self.values > self._grid[index - 1]) & (self.values <= self._grid[index])])
            is_in_step = (self._evaluate_probes(skipped).reshape(len(skipped), -1) == columns[index]).all(1)
            levels[position] = skipped[is_in_step.argmax()]
        return levels

    def find_jump(self) -> float | None:
        """Return a value of the predictor, within the range of the data, at which a column is discontinuous."""
        if self.is_linear:
            return None
        columns = self._evaluate_probes(self._grid)
        ranges = np.ptp(columns, axis=0).max(0)
        scale = 1 / np.where(ranges > 0, ranges, np.inf)
        row_indices = np.tile(self._probe_row_indices, len(self._grid) - 1)
        # Each interval is bisected toward its larger change, which vanishes unless the interval holds a jump.
        ends = np.repeat(np.stack([self._grid[:-1], self._grid[1:]], 1), len(self._probe_row_indices), axis=0)
        end_columns = scale * np.stack([columns[:-1], columns[1:]], 2).reshape(len(row_indices), 2, -1)
        for _ in range(_MAX_BISECTION_COUNT):
            is_open = np.abs(end_columns[:, 1] - end_columns[:, 0]).max(1) > _MIN_JUMP
            if not is_open.any():
                return None
            row_indices = row_indices[is_open]
            ends = ends[is_open]
            end_columns = end_columns[is_open]
            geometric_mean = np.sign(ends[:, 0]) * np.sqrt(np.abs(ends)).prod(1)
            middle = np.where(np.sign(ends).prod(1) > 0, geometric_mean, ends.mean(1))
            middle_columns = scale * self.evaluate_columns(row_indices, middle)
            replaced = np.arange(len(row_indices)), np.abs(end_columns - middle_columns[:, None]).max(2).argmin(1)
            ends[replaced] = middle
            end_columns[replaced] = middle_columns
        decimal_count = _JUMP_DIGIT_COUNT - int(np.log10(np.abs(self._grid).max()))
        return float(np.round(ends[0].mean(), decimal_count)) + 0.0  # Adding 0 turns -0.0 into 0.0.
