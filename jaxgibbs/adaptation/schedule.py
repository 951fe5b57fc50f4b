"""Dividing the sweeps of a block between its Gibbs kernel and its HMC kernel.

The schedule depends on measured autocorrelation and estimated cost, never on elapsed time, so that a seed reproduces.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_RUN_LENGTHS = np.unique(np.geomspace(1, 255, 25).round().astype(int))


class Schedule(NamedTuple):
    """The first `gibbs_count` sweeps of each period run the Gibbs kernel, and the others run HMC."""

    gibbs_count: np.ndarray
    period: np.ndarray

    @property
    def gibbs_fraction(self) -> float:
        return float(self.gibbs_count / self.period)


def make_schedule(gibbs_count: int, hmc_count: int) -> Schedule:
    return Schedule(np.array(gibbs_count, np.int32), np.array(gibbs_count + hmc_count, np.int32))


class KernelCosts(NamedTuple):
    """Estimated cost of one step of each kernel, and the further cost of each switch from Gibbs to HMC."""

    gibbs: float
    hmc: float
    switch: float = 0.0


@dataclass(frozen=True)
class SchedulePolicy:
    """How a kind of block weighs its two kernels.

    Attributes:
        warmup_hmc_counts: Range of the number of HMC steps for each Gibbs step in warm-up, which measures both.
        max_run_length: Maximum number of consecutive steps of one kernel.
        tolerance: Fraction of the best predicted efficiency that is given up for a more even schedule. Lag-one
            autocorrelation misses slow drifts and regions where HMC rejects, which the other kernel may cross.
        gibbs_weight: Factor on the measured efficiency of the Gibbs kernel. Over-relaxation lowers the lag-one
            autocorrelation by more than it helps the tails.
    """

    warmup_hmc_counts: tuple[int, int] = (2, 7)
    max_run_length: int = 255
    tolerance: float = 0.05
    gibbs_weight: float = 2 / 3

    def make_warmup_schedule(self, costs: KernelCosts) -> Schedule:
        """Return a schedule that spends about as much on one kernel as on the other."""
        return make_schedule(1, int(np.clip((costs.gibbs + costs.switch) / costs.hmc, *self.warmup_hmc_counts)))

    def select_schedule(
        self,
        costs: KernelCosts,
        positions: np.ndarray,
        is_gibbs: np.ndarray,
        is_hmc: np.ndarray,
        step_count_ratio: float = 1.0,
    ) -> Schedule:
        """Return the most even schedule whose worst coordinate has nearly the most effective draws per unit of cost.

        Args:
            costs: Cost of one step of each kernel.
            positions: The last round of warm-up, of shape [chain, sweep, coordinate].
            is_gibbs: Which of its sweeps ran the Gibbs kernel.
            is_hmc: Which of its sweeps ran HMC.
            step_count_ratio: The final number of integration steps over the number in that round.
        """
        if not (is_gibbs[1:].any() and is_hmc[1:].any()):
            return self.make_warmup_schedule(costs)
        gibbs_efficiency = self.gibbs_weight * measure_efficiency(positions, is_gibbs)
        hmc_efficiency = min(step_count_ratio, 1) ** 0.5 * measure_efficiency(positions, is_hmc)

        def predict_rate(gibbs_count: int, hmc_count: int) -> float:
            efficiency = gibbs_count * gibbs_efficiency + hmc_count * hmc_efficiency
            return efficiency.min(initial=np.inf) / (gibbs_count * costs.gibbs + hmc_count * costs.hmc + costs.switch)

        lengths = _RUN_LENGTHS[_RUN_LENGTHS <= self.max_run_length]  # noqa: SIM300
        rates = {counts: predict_rate(*counts) for length in lengths for counts in ((1, length), (length, 1))}
        min_rate = (1 - self.tolerance) * max(rates.values())
        return make_schedule(*next(counts for counts, rate in rates.items() if rate >= min_rate))


def measure_decorrelation(positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return 1 - rho, at most 1, for the lag-one autocorrelation rho of each non-constant coordinate under one kernel.

    Args:
        positions: Array of shape [chain, sweep, coordinate].
        mask: Which sweeps ran the kernel. At least one of those after the first must have.
    """
    variance = positions.var((0, 1), dtype=float)
    sweeps = np.flatnonzero(mask[1:])
    squared_jumps = np.square(positions[:, sweeps + 1] - positions[:, sweeps]).mean((0, 1), dtype=float)
    return np.minimum(squared_jumps[variance > 0] / (2 * variance[variance > 0]), 1)


def measure_efficiency(positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the effective draws per step, (1 - rho) / (1 + rho), with the arguments of `measure_decorrelation`."""
    decorrelation = measure_decorrelation(positions, mask)
    return decorrelation / (2 - decorrelation)
