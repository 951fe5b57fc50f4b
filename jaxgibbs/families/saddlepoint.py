"""Log-densities in the saddle-point form of Loader (2000), which float32 evaluates accurately at any count.

The textbook formulas subtract terms of order count * log(count). Here a density is a kernel, which is 0 where the mean
equals the count, plus a normalizer of order log(count). Counts may be any non-negative real numbers, so the gamma, beta
and Dirichlet densities have the same form.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

LARGE_COUNT = 1000  # Up to this count, the textbook formulas are accurate to about 0.001 in float32.
_MIN_STIRLING_COUNT = 30  # Above this count, the normalizer uses Stirling's series.
_MAX_EXPONENT = 80.0  # Its exponential is finite in float32.


def _replace_zero(count: Array) -> Array:
    return jnp.where(count > 0, count, 1.0)


def compute_kernel_from_ratio(count: Array, log_ratio: Array, mean: Array) -> Array:
    """Return count * (1 + log_ratio) - mean, where log_ratio = log(mean / count), or -mean where count is 0."""
    is_small = jnp.abs(log_ratio) < jnp.finfo(log_ratio.dtype).eps ** (1 / 6)
    d = log_ratio
    series = -count * d * d * (1 / 2 + d * (1 / 6 + d * (1 / 24 + d / 120)))
    return jnp.where(count > 0, jnp.where(is_small, series, count * (1 + log_ratio) - mean), -mean)


def _compute_kernel(count: Array, mean: Array, log_mean: Array, excess: Array) -> Array:
    """Return the Poisson kernel, from excess = mean - count if `mean` is close to `count`.

    Otherwise it is computed from `log_mean`, because `mean` may have underflowed.
    """
    divisor = _replace_zero(count)
    is_close = (mean > divisor / 2) & (mean < 2 * divisor)
    close_log_ratio = jnp.log1p(jnp.where(is_close, excess, 0) / jnp.where(is_close, divisor, 1))
    far_log_ratio = jnp.where(count > 0, log_mean, 0) - jnp.log(divisor)
    return compute_kernel_from_ratio(count, jnp.where(is_close, close_log_ratio, far_log_ratio), mean)


def compute_poisson_normalizer(count: Array) -> Array:
    """Return count * log(count) - count - log(count!), the log-density of Poisson(count) at its mean."""
    large_count = jnp.maximum(count, _MIN_STIRLING_COUNT)
    small_count = _replace_zero(jnp.minimum(count, _MIN_STIRLING_COUNT + 1))
    stirling = -(math.log(2 * math.pi) + jnp.log(large_count)) / 2
    stirling -= (1 / 12 - (1 / large_count) ** 2 / 360) / large_count
    exact = small_count * jnp.log(small_count) - small_count - gammaln(small_count + 1)
    return jnp.where(count > _MIN_STIRLING_COUNT, stirling, jnp.where(count > 0, exact, 0))


def compute_poisson_log_density(count: Array, mean: Array, log_mean: Array) -> Array:
    """Return the Poisson log-density. The caller passes both the mean and its logarithm, each at full accuracy."""
    return _compute_kernel(count, mean, log_mean, mean - count) + compute_poisson_normalizer(count)


def compute_class_kernel(count: Array, total: Array, log_probability: Array) -> Array:
    """Return one class's term of the multinomial kernel, where `total` is the sum of the counts of all classes."""
    mean = total * jnp.exp(log_probability)
    return _compute_kernel(count, mean, jnp.log(_replace_zero(total)) + log_probability, mean - count)


def compute_binomial_kernel(successes: Array, failures: Array, log_success: Array, log_failure: Array) -> Array:
    """Return the binomial kernel, from the log-probabilities of a success and of a failure.

    The excesses of the two means over their counts have opposite signs, and the smaller mean gives them accurately.
    """
    total = successes + failures
    log_total = jnp.log(_replace_zero(total))
    success_mean = total * jnp.exp(log_success)
    failure_mean = total * jnp.exp(log_failure)
    excess = jnp.where(log_success < log_failure, success_mean - successes, failures - failure_mean)
    success_kernel = _compute_kernel(successes, success_mean, log_total + log_success, excess)
    return success_kernel + _compute_kernel(failures, failure_mean, log_total + log_failure, -excess)


def compute_logistic_kernel(successes: Array, failures: Array, log_odds: Array) -> Array:
    """Return `compute_binomial_kernel` from the log-odds, at a third of its cost. `failures` must be positive.

    With m the smaller count, n the total and d the log-odds of m's class less their observed value, the kernel is
    m d - n log(1 + (m / n) (e^d - 1)). With no successes, it is -n log(1 + e^d) at the log-odds d.
    """
    total = successes + failures
    is_mirrored = successes > failures
    smaller_count = jnp.minimum(successes, failures)
    d = jnp.where(is_mirrored, -1, 1) * (log_odds - jnp.log(jnp.where(successes > 0, successes / failures, 1)))
    bounded = jnp.where(d < _MAX_EXPONENT, d, _MAX_EXPONENT)
    change = jnp.where(successes > 0, smaller_count / total * jnp.expm1(bounded), jnp.exp(bounded))
    return smaller_count * d - total * (jnp.log1p(change) + (d - bounded))


def compute_binomial_normalizer(successes: Array, failures: Array) -> Array:
    """Return the binomial log-density minus `compute_binomial_kernel`."""
    normalizers = compute_poisson_normalizer(successes) + compute_poisson_normalizer(failures)
    return normalizers - compute_poisson_normalizer(successes + failures)


def compute_binomial_log_density(successes: Array, failures: Array, log_success: Array, log_failure: Array) -> Array:
    """Return the binomial log-density, from the log-probabilities of a success and of a failure."""
    kernel = compute_binomial_kernel(successes, failures, log_success, log_failure)
    return kernel + compute_binomial_normalizer(successes, failures)


def compute_multinomial_log_density(counts: Array, log_probabilities: Array) -> Array:
    """Return the multinomial log-density. Both arguments have the classes on their last axis."""
    total = counts.sum(-1)
    terms = compute_class_kernel(counts, total[..., None], log_probabilities) + compute_poisson_normalizer(counts)
    return terms.sum(-1) - compute_poisson_normalizer(total)


def compute_negative_binomial_normalizer(count: Array, concentration: Array) -> Array:
    """Return the log-density minus the binomial kernel with `count` successes and `concentration` failures."""
    return compute_binomial_normalizer(count, concentration) + jnp.log(concentration) - jnp.log(count + concentration)


def compute_negative_binomial_log_density(
    count: Array, concentration: Array, log_success: Array, log_failure: Array
) -> Array:
    """Return the log-probability of `count` successes before `concentration` failures."""
    kernel = compute_binomial_kernel(count, concentration, log_success, log_failure)
    return kernel + compute_negative_binomial_normalizer(count, concentration)
