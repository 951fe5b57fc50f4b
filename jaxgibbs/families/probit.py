"""The probit link, with the truncated normal augmentation of Albert and Chib (1993).

Phi(eta) is the probability that z ~ N(eta, 1) is positive. Given z, the likelihood of a trial is
exp(z eta - eta^2 / 2).
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import Likelihood, Quadratic, RowArray
from jaxgibbs.families.saddlepoint import LARGE_COUNT
from jaxgibbs.pytree import pytree
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_log_cdf_and_derivative, compute_quantile_below

# Each trial needs its own auxiliary variable. If both limits are exceeded, the block uses HMC alone.
_MAX_TOTAL_TRIALS = 2000
_MAX_TRIALS_PER_ROW = 10
_MAX_THIRD_DERIVATIVE = 0.296  # of log Phi, rounded up


@pytree
class Probit(Likelihood):
    """The density Phi(eta)^successes * Phi(-eta)^failures.

    Evaluation requires each row to have only successes or only failures, as it does after `pool_rows`. `augment` also
    requires one trial in each row, as after `prepare_augmentation`.
    """

    successes: RowArray
    failures: RowArray

    augmentation = "Albert-Chib"
    is_log_concave = True
    has_constant_precision = True

    @property
    def has_large_log_densities(self) -> bool:
        return bool(np.any(self.successes + self.failures > LARGE_COUNT))

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        signed_count = jnp.asarray(self.successes - self.failures)
        log_cdf, derivative = compute_log_cdf_and_derivative(jnp.sign(signed_count) * eta)
        return jnp.abs(signed_count) * log_cdf, signed_count * derivative

    def augment(self, key: Array, eta: Array) -> Quadratic:
        sign = jnp.asarray(self.successes - self.failures)
        return Quadratic(
            jnp.abs(sign), sign * (sign * eta - compute_quantile_below(uniform(key, eta.shape), sign * eta))
        )

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return self.successes + self.failures

    def bound_third_derivative(self) -> np.ndarray:
        return _MAX_THIRD_DERIVATIVE * (self.successes + self.failures)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        successes = np.bincount(groups, self.successes)
        failures = np.bincount(groups, self.failures)
        success_groups = np.flatnonzero(successes)
        failure_groups = np.flatnonzero(failures)
        return np.r_[success_groups, failure_groups], type(self)(
            np.r_[successes[success_groups], 0 * failure_groups], np.r_[0 * success_groups, failures[failure_groups]]
        )

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.successes > 0, self.failures > 0

    def prepare_augmentation(self, original_row_count: int) -> tuple[np.ndarray, Self] | str | None:
        trials = self.successes + self.failures
        if np.all(trials == 1):
            return None
        if np.any(trials % 1):
            return "its weights are not whole numbers"
        if trials.sum() > max(_MAX_TOTAL_TRIALS, _MAX_TRIALS_PER_ROW * original_row_count):
            return "it has too many trials for a latent each"
        row_indices = np.repeat(np.arange(len(trials)), trials.astype(int))
        return row_indices, type(self)(np.sign(self.successes[row_indices]), np.sign(self.failures[row_indices]))
