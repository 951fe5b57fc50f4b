"""Each chain's running estimate of a network's marginals, and the diagnostics of those estimates."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from jaxgibbs.diagnostics.moments import GroupMoments, compute_rhat, summarize_groups

_VARIANCE_OFFSET = 2e-3  # Added to a state's variance, so that very rare states cannot dominate R-hat.
_DRIFT_TEST_LEVEL = 0.02  # The probability that the drift test rejects any state of stationary chains.
_MIN_DRIFT_TEST_COUNT = 8  # The Bonferroni correction assumes at least this many tests.
_MIN_DRIFT = 1e-5  # A smaller change in a probability is rounding error.


@dataclass
class MarginalAccumulator:
    """Sums of conditional probabilities over sweeps. Chain c samples the evidence row c % row_count."""

    row_count: int
    sweep_count: int = 0
    sums: np.ndarray = field(default_factory=lambda: np.zeros(()))  # [chain, state, monitored variable]
    states: list[np.ndarray] = field(default_factory=list)  # the stored assignments, each as [chain, draw, slot]
    last_log_density: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [chain]
    earlier_sums: dict[int, np.ndarray] = field(default_factory=dict)  # earlier values of `sums`, by sweep count

    def _summarize_by_row(self, chain_values: np.ndarray) -> GroupMoments:
        shape = len(chain_values) // self.row_count, self.row_count, *chain_values.shape[1:]
        return summarize_groups(chain_values.reshape(shape))

    def summarize_chains(self) -> GroupMoments:
        """Return the moments of the chains' estimates of the marginals, as [row, state, variable]."""
        return self._summarize_by_row(self.sums / self.sweep_count)

    def compute_standard_errors(self) -> np.ndarray:
        """Return the standard error of each marginal probability, as [row, state, variable].

        The error is at least 1 / (total draw count), since a state that was never drawn may have that probability.
        """
        chains = self.summarize_chains()
        return np.hypot(chains.standard_error, 1 / (chains.group_count * self.sweep_count))

    @np.errstate(divide="ignore")
    def compute_between_chain_fraction(self) -> np.ndarray:
        """Return 1 - 1 / R-hat^2 for each variable, from the highest R-hat of the indicator of any of its states.

        This is the fraction of the indicator's variance that lies between chains. It is about the autocorrelation time
        divided by the sweep count, so it also predicts how long the run must be.
        """
        chains = self.summarize_chains()
        total_variance = chains.mean * (1 - chains.mean) + _VARIANCE_OFFSET
        rhat = compute_rhat(chains, np.maximum(total_variance - chains.between_variance, 0))
        return 1 - rhat.max((0, 1), initial=1) ** -2

    def detect_drift(self) -> np.ndarray:
        """Return whether each variable's marginal differs between the two halves of the run.

        R-hat misses a drift that all the chains share.
        """
        if not self.earlier_sums:
            return np.zeros(self.sums.shape[-1], bool)
        midpoint = min(self.earlier_sums, key=lambda sweep_count: abs(2 * sweep_count - self.sweep_count))
        first_sums = self.earlier_sums[midpoint]
        change = self._summarize_by_row(
            (self.sums - first_sums) / (self.sweep_count - midpoint) - first_sums / midpoint
        )
        test_count = max(int(np.count_nonzero(change.between_variance)), _MIN_DRIFT_TEST_COUNT)
        critical_value = -ndtri(_DRIFT_TEST_LEVEL / 2 / test_count)
        # Under the null hypothesis the mean change is 0, so the variance is taken about 0.
        null_error = np.sqrt((change.between_variance + change.mean**2) / change.group_count)
        return np.any(np.abs(change.mean) > critical_value * null_error + _MIN_DRIFT, axis=(0, 1))
