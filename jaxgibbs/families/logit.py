"""The logit link, with Polya-Gamma augmentation (Polson, Scott and Windle 2013).

With s successes in n trials, exp(s eta) / (1 + exp(eta))^n is a mixture over omega ~ PG(n, 0) of
exp((s - n / 2) eta - omega eta^2 / 2), and omega given eta is PG(n, eta).
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgibbs.families.forms import Likelihood, Quadratic, RowArray
from jaxgibbs.families.saddlepoint import LARGE_COUNT
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random._normal import compute_log_near_one
from jaxgibbs.random._polya_gamma import ShapeRange, find_shape_range, sample_polya_gamma

_MAX_PREDICTOR = 1e30  # replaces infinity in a derivative that may be multiplied by 0
_MAX_THIRD_DERIVATIVE = 0.0963  # of one trial: sqrt(3) / 18, rounded up
_MIN_TILT = 1e-4  # avoids 0 / 0 in the mean of a Polya-Gamma variable


@pytree
class Logit(Likelihood):
    """The density sigmoid(eta)^successes * sigmoid(-eta)^failures, where the counts may be fractional."""

    successes: RowArray
    failures: RowArray
    shape_range: ShapeRange = static(default=ShapeRange.ANY)  # contains successes + failures

    augmentation = "Polya-Gamma"
    is_log_concave = True

    @classmethod
    def from_counts(cls, successes: np.ndarray, failures: np.ndarray) -> Self:
        """Return the likelihood with the cheapest Polya-Gamma sampler that supports these counts."""
        return cls(successes, failures, find_shape_range(successes + failures))

    @property
    def has_large_log_densities(self) -> bool:
        return bool(np.any(self.successes + self.failures > LARGE_COUNT))

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        odds = jnp.exp(jnp.where(eta > 0, -eta, eta))  # At 0, `abs` would differentiate as the other branch.
        trials = self.successes + self.failures
        tail_derivative = jnp.where(eta > 0, -self.failures, self.successes)
        derivative = tail_derivative + jnp.where(eta > 0, trials, -trials) * (odds / (1 + odds))
        return tail_derivative * eta - trials * compute_log_near_one(1 + odds, odds), derivative

    def augment(self, key: Array, eta: Array) -> Quadratic:
        trials = jnp.asarray(self.successes + self.failures)
        return Quadratic(sample_polya_gamma(key, trials, eta, eta.shape, self.shape_range), self.successes - trials / 2)

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        tilt = np.maximum(np.abs(eta), _MIN_TILT)
        return (self.successes + self.failures) * np.tanh(tilt / 2) / (2 * tilt)

    def bound_third_derivative(self) -> np.ndarray:
        return _MAX_THIRD_DERIVATIVE * (self.successes + self.failures)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        successes = np.bincount(groups, self.successes)
        failures = np.bincount(groups, self.failures)
        used_groups = np.flatnonzero(successes + failures)
        return used_groups, self.from_counts(successes[used_groups], failures[used_groups])

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.successes > 0, self.failures > 0


@jax.custom_jvp
def compute_logistic_log_likelihood(successes: ArrayLike, failures: ArrayLike, eta: Array) -> Array:
    """Return successes * log(sigmoid(eta)) + failures * log(sigmoid(-eta)), with cheap derivatives."""
    return _evaluate_at_any_predictor(successes, failures, eta)[0]


def _evaluate_at_any_predictor(successes: ArrayLike, failures: ArrayLike, eta: Array) -> tuple[Array, Array]:
    """Return the log-density and its derivative. At an infinite `eta`, the certain outcome has 0, not 0 * inf."""
    log_density, derivative = Logit(successes, failures).compute_log_density_and_derivative(eta)
    return jnp.where(jnp.isinf(eta) & jnp.isnan(log_density), 0, log_density), derivative


@compute_logistic_log_likelihood.defjvp
def _compute_logistic_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    log_density, derivative = _evaluate_at_any_predictor(*primals)
    finite_eta = jnp.clip(primals[2], -_MAX_PREDICTOR, _MAX_PREDICTOR)
    log_success, _ = Logit(1.0, 0.0).compute_log_density_and_derivative(finite_eta)
    log_failure, _ = Logit(0.0, 1.0).compute_log_density_and_derivative(finite_eta)
    return log_density, log_success * tangents[0] + log_failure * tangents[1] + derivative * tangents[2]
