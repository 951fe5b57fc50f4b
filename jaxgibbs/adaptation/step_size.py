"""Step-size adaptation for HMC with a fixed integration time, where the number of steps determines their size."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

_MIN_ACCEPTANCE_RATE = 0.01  # A lower rate says only that the step size is far too large.


@dataclass(frozen=True)
class StepCountLimits:
    """Bounds on the number of integration steps, and on the factor by which one adaptation changes it."""

    min_count: int = 1
    max_count: int = 32
    max_decrease: float = 4.0
    max_increase: float = 2.0


def is_step_count_stable(previous_count: int, step_count: int) -> bool:
    """Return whether adaptation has converged. Too many steps only waste time, so any decrease passes."""
    return step_count <= 1.5 * previous_count


def compute_acceptance_rate(acceptance_probabilities: ArrayLike, is_hmc: np.ndarray) -> float | None:
    """Return the mean acceptance probability of the later HMC steps of a round, or None if it has none.

    Args:
        acceptance_probabilities: Array of shape [chain, sweep].
        is_hmc: Mask of shape [sweep].
    """
    sweeps = select_later_sweeps(is_hmc)
    return float(np.asarray(acceptance_probabilities)[:, sweeps].mean()) if len(sweeps) else None


def select_later_sweeps(mask: np.ndarray) -> np.ndarray:
    """Return the indices of the last two thirds of the masked sweeps. The first third may be transient."""
    sweeps = np.flatnonzero(mask)
    return sweeps[len(sweeps) // 3 :]


def select_step_count(step_count: int, acceptance_rate: float | None, overhead: float, limits: StepCountLimits) -> int:
    """Return the number of integration steps with the most predicted effective draws per unit of cost.

    The standard deviation s of the energy error is proportional to the squared step size, and the acceptance rate a is
    about 2 Phi(-s / 2) (Beskos et al. 2013). An independent proposal yields a / (2 - a) effective draws. For long
    trajectories, the optimum has an acceptance rate of about 0.8.

    Args:
        step_count: Current number of steps.
        acceptance_rate: Rate measured at `step_count`, or None to keep the count.
        overhead: Cost of a trajectory apart from its steps, in units of one step.
        limits: Bounds on the result.
    """
    if acceptance_rate is None:
        return step_count
    lowest = max(math.ceil(step_count / limits.max_decrease), limits.min_count)
    highest = min(math.ceil(step_count * limits.max_increase), limits.max_count)
    candidates = np.arange(min(lowest, highest), highest + 1)
    half_error = -ndtri(max(acceptance_rate, _MIN_ACCEPTANCE_RATE) / 2)
    predicted_rates = 2 * ndtr(-half_error * (step_count / candidates) ** 2)
    efficiencies = predicted_rates / (2 - predicted_rates) / (candidates + overhead)
    return int(candidates[np.argmax(efficiencies)])
