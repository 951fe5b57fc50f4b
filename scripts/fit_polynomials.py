"""Regenerate jaxgibbs/random/polynomials.json: python scripts/fit_polynomials.py

Each fit is a weighted least-squares fit to an exact CDF. The error of a quantile is weighted by the normal density,
which makes it a Kolmogorov distance, and additional rows penalize the error of the mean.
tests/random/test_variate_accuracy.py checks the results at other points.
"""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import exact_polya_gamma as exact
import jax
import mpmath
import numpy as np
from scipy import special, stats

from jaxgibbs.random import _normal as normal
from jaxgibbs.random import _polya_gamma as pg

OUTPUT_PATH = Path(normal.__file__).with_name("polynomials.json")
SCORES = np.linspace(-7, 7, 71)


def make_chebyshev_nodes(node_count):
    """Return Chebyshev nodes on (0, 1)."""
    return (1 + np.cos(np.pi * (np.arange(node_count) + 0.5) / node_count)) / 2


def make_tilts(tilt_count):
    """Return values of c for which sqrt(pi / sqrt(pi^2 + c^2)) is at Chebyshev nodes."""
    return np.pi * np.sqrt(make_chebyshev_nodes(tilt_count) ** -4 - 1)


class Basis:
    """Monomials up to a weighted total degree, times `multiplier`, on the bounding box of the points `variables`."""

    def __init__(self, variables, degrees, multiplier=1.0):
        self.box = [[float(np.min(x)), float(np.max(x))] for x in variables]
        normalized = [
            (2 * np.asarray(x) - low - high) / (high - low) for x, (low, high) in zip(variables, self.box, strict=True)
        ]
        candidates = itertools.product(*(range(degree + 1) for degree in degrees))
        self.powers = np.array([powers for powers in candidates if np.sum(np.divide(powers, degrees)) <= 1 + 1e-9])
        monomials = np.prod([x[:, None] ** powers for x, powers in zip(normalized, self.powers.T, strict=True)], axis=0)
        self.columns = monomials * np.reshape(multiplier, (-1, 1))

    def serialize_fit(self, coefficients):
        """Return the JSON record of a fit, with one level of nested lists for each variable."""

        def nest_coefficients(mask, axis):
            if axis == len(self.box):
                return float(coefficients[mask].item())
            powers = self.powers[:, axis]
            return [nest_coefficients(mask & (powers == power), axis + 1) for power in range(powers[mask].max() + 1)]

        return {"box": self.box, "coefficients": nest_coefficients(np.ones(len(self.powers), bool), 0)}


def fit_bases(bases, target, weight, distribution_indices=None, mean_sensitivity=None, ridge=1e-6):
    """Fit a sum of polynomials by weighted least squares, and return the JSON record of each by name.

    Args:
        bases: The `Basis` of each polynomial, by name.
        target: The value to fit at each point.
        weight: The weight of each point's residual.
        distribution_indices: If given, the distribution to which each point belongs. Each gets a penalty on its mean.
        mean_sensitivity: The derivative of that distribution's relative mean with respect to each point's residual,
            times the weight of the penalty.
        ridge: The weight of the penalty on the coefficients.
    """
    columns = np.hstack([basis.columns for basis in bases.values()] + [target[:, None]])
    blocks = [columns * weight[:, None], ridge * np.eye(columns.shape[1])[:-1]]
    if distribution_indices is not None:
        masks = (distribution_indices == index for index in np.unique(distribution_indices))
        blocks.append([mean_sensitivity[mask] @ columns[mask] for mask in masks])
    system = np.vstack(blocks)
    solution = np.linalg.lstsq(system[:, :-1], system[:, -1], rcond=0)[0]
    parts = np.split(solution, np.cumsum([len(basis.powers) for basis in bases.values()]))
    return {name: basis.serialize_fit(part) for (name, basis), part in zip(bases.items(), parts, strict=False)}


def compute_kolmogorov_weight(z):
    """Return a weight that is slightly flatter than the normal density, to limit relative errors in the tails."""
    return stats.norm.pdf(z) ** 0.9


class ScoreTable(NamedTuple):
    """One entry for each point of each distribution."""

    distribution_index: np.ndarray
    b: np.ndarray
    c: np.ndarray
    uncorrected_score: np.ndarray
    exact_score: np.ndarray
    mean_sensitivity: np.ndarray  # the derivative of the mean with respect to the uncorrected score at this point


def tabulate_scores(parameters, grid, compute_quantile, compute_cdf, compute_score):
    """Return the exact scores of the quantiles at the uncorrected scores `grid`, for each (b, c) in `parameters`."""
    tables = []
    for index, (b, c) in enumerate(parameters):
        x = np.asarray(compute_quantile(grid, b, c))
        probability = np.clip(compute_cdf(b, c, x), 1e-12, 1 - 1e-12)
        z = compute_score(probability)
        mean_sensitivity = np.gradient(x, grid) * np.gradient(probability)
        table = np.stack(np.broadcast_arrays(index, b, c, grid, z, mean_sensitivity), axis=1)
        tables.append(table[np.abs(z) < normal.MAX_FITTED_SCORE])
    return ScoreTable(*np.vstack(tables).T)


def fit_normal_tail():
    fits = {}
    t = make_chebyshev_nodes(200)
    distance = 4 / t - 4
    mpmath.mp.dps = 40
    scaled_tail = np.array([float(mpmath.ncdf(-x) * mpmath.exp(mpmath.mpf(x) ** 2 / 2)) for x in distance])
    for dtype, degree in ("float32", 10), ("float64", 22):
        basis = Basis([normal.compute_tail_coordinate(distance)], [degree])
        fits |= fit_bases({f"normal_tail_{dtype}": basis}, scaled_tail / t, t / scaled_tail, ridge=0)
    return fits


def fit_normal_quantile():
    """Fit the quantile of p in the variables x = 2p - 1 and w = -log(4p(1 - p))."""
    w = 6 / make_chebyshev_nodes(400) ** 2 - 6
    x = np.sqrt(-np.expm1(-w))
    z = -special.ndtri_exp(-w - np.log(2 + 2 * x))
    basis = Basis([normal.compute_quantile_coordinate(w)], [22])
    return fit_bases({"normal_quantile": basis}, z / x / np.sqrt(w + 6), (1 + w / 16) ** -0.25, ridge=0)


def fit_gamma():
    grids = np.meshgrid(np.linspace(-1, 1, 81) * normal.MAX_FITTED_SCORE, make_chebyshev_nodes(24) * 0.999 + 0.001)
    z, scale = (grid.ravel() for grid in grids)
    a = scale**-2
    x = np.where(z < 0, special.gammaincinv(a, special.ndtr(z)), special.gammainccinv(a, special.ndtr(-z)))
    shift = np.log(x / a) / scale - z
    return fit_bases({"gamma": Basis([z, scale], [14, 14], scale)}, shift, stats.norm.pdf(z) ** 0.5, ridge=1e-8)


def fit_unit_shape_polya_gamma():
    def compute_quantile(w, b, c):
        return pg.invert_warp(w / np.sqrt(pg.compute_tilt_rate(c))) / pg.compute_tilt_rate(c)

    parameters = [(1, c) for c in make_tilts(60)]
    table = tabulate_scores(parameters, SCORES, compute_quantile, exact.compute_cdf, special.ndtri)
    z = table.exact_score
    scale = np.asarray(pg.compute_tilt_rate(table.c)) ** -0.5
    return fit_bases(
        {"polya_gamma_unit": Basis(pg.compute_score_coordinates(z, scale, table.c), [10, 11], scale)},
        table.uncorrected_score - z,
        compute_kolmogorov_weight(z),
        table.distribution_index,
        20 * table.mean_sensitivity / np.asarray(pg.compute_mean(table.b, table.c)),
    )


def fit_large_shape_polya_gamma():
    def compute_quantile(w, b, c):
        return 2 * pg.compute_mean(b, c) * pg.invert_warp(w / np.sqrt(b * pg.compute_tilt_rate(c)))

    parameters = itertools.product(make_chebyshev_nodes(12) ** -2, make_tilts(36))
    table = tabulate_scores(parameters, SCORES, compute_quantile, exact.compute_cdf, special.ndtri)
    z = table.exact_score
    scale = np.asarray(table.b * pg.compute_tilt_rate(table.c)) ** -0.5
    coordinates = pg.compute_score_coordinates(z, scale, table.c)
    return fit_bases(
        {
            "polya_gamma_stretch": Basis(coordinates, [8, 13], z),
            "polya_gamma_shift": Basis([*coordinates, 1 / table.b], [9, 13, 5], scale),
        },
        table.uncorrected_score - z,
        compute_kolmogorov_weight(z),
        table.distribution_index,
        100 * table.mean_sensitivity / np.asarray(pg.compute_mean(table.b, table.c)),
    )


def fit_polya_gamma_jumps():
    table = tabulate_scores(
        itertools.product(make_chebyshev_nodes(8), make_tilts(48)),
        np.linspace(0.03, 9, 100),
        lambda w, b, c: (w / pg.compute_tilt_rate(c)) ** 2,
        exact.compute_jump_cdf,
        lambda probability: -special.ndtri((1 - probability) / 2),
    )
    h = table.exact_score
    probability_per_shape = np.asarray(pg.compute_jump_probability(table.b, table.c) / table.b)
    return fit_bases(
        {"polya_gamma_jumps": Basis(pg.compute_jump_coordinates(h, table.b, table.c), [13, 12, 4], h)},
        table.uncorrected_score,
        2 * compute_kolmogorov_weight(h) * probability_per_shape,
        table.distribution_index,
        100 * table.mean_sensitivity * probability_per_shape / np.asarray(pg.compute_mean(1, table.c)),
    )


def main():
    jax.config.update("jax_enable_x64", True)
    fits = fit_normal_tail() | fit_normal_quantile() | fit_gamma()
    fits |= fit_unit_shape_polya_gamma() | fit_large_shape_polya_gamma() | fit_polya_gamma_jumps()
    OUTPUT_PATH.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(fit)}' for name, fit in fits.items()) + "\n}\n")


if __name__ == "__main__":
    main()
