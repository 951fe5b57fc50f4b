"""Exact moments and CDFs of the Polya-Gamma distribution PG(b, c) in float64, by inverting Laplace transforms."""

import numpy as np

PERIOD_IN_SDS = 45  # The midpoint rule aliases the distribution with this period.
MIN_LOG_CHARACTERISTIC = -27  # The integral is truncated where the characteristic function's log-modulus is lower.
TALBOT_NODE_COUNT = 24


def compute_mean(b, c):
    c = max(abs(c), 1e-8)
    return b * np.tanh(c / 2) / (2 * c)


def compute_variance(b, c):
    c = abs(c)
    if c < 1e-2:
        return b * (1 / 24 - c**2 / 120)
    return b * (np.tanh(c / 2) - c / 2 * (1 - np.tanh(c / 2) ** 2)) / (2 * c**3)


def compute_log_laplace_transform(b, c, t):
    """Return log E exp(-t X) = b log(cosh(c / 2) / cosh(sqrt(c^2 / 4 + t / 2))). `t` may be complex."""
    c = abs(c)
    root = np.sqrt(c**2 + 2 * t)
    return b * (-t / (root + c) + np.log1p(np.exp(-c)) - np.log1p(np.exp(-root)))


def compute_cdf(b, c, x):
    """Return P(PG(b, c) <= x) for b >= 1, by the midpoint rule on the Gil-Pelaez integral (Davies 1973)."""
    mean = compute_mean(b, c)
    step = 2 * np.pi / (PERIOD_IN_SDS * np.sqrt(compute_variance(b, c)))
    term_count = 64
    while compute_log_laplace_transform(b, c, -1j * step * term_count).real > MIN_LOG_CHARACTERISTIC:
        term_count = int(1.3 * term_count)
    k = np.arange(term_count) + 0.5
    centered = np.exp(compute_log_laplace_transform(b, c, -1j * step * k) - 1j * step * k * mean)
    phase = np.multiply.outer(np.asarray(x) - mean, step * k)
    return 0.5 - (np.cos(phase) @ (centered.imag / k) - np.sin(phase) @ (centered.real / k)) / np.pi


def compute_jump_transform(c, t):
    """Return the Laplace transform of the intensity of the jumps that PG(1, c) adds to its inverse Gaussian part."""
    root = np.sqrt(c**2 + 2 * t)
    return np.pi**2 / (2 * (np.sqrt(np.pi**2 + root**2) + root)) - np.log1p(np.exp(-root))


def compute_jump_cdf(b, c, x):
    """Return the CDF of the sum of the jumps, given at least one, on Talbot's contour (Abate and Valko 2004)."""
    angle = np.arange(1, TALBOT_NODE_COUNT) * np.pi / TALBOT_NODE_COUNT
    cotangent = 1 / np.tan(angle)
    contour = np.r_[1, angle * (cotangent + 1j)]
    weight = np.r_[0.5, 1 + 1j * (angle + (angle * cotangent - 1) * cotangent)]
    t = np.multiply.outer(0.4 * TALBOT_NODE_COUNT / np.asarray(x), contour)
    transform = np.expm1(b * compute_jump_transform(c, t)) / np.expm1(b * compute_jump_transform(c, 0.0))
    return (np.exp(0.4 * TALBOT_NODE_COUNT * contour) * transform * weight / contour).real.sum(-1) / TALBOT_NODE_COUNT
