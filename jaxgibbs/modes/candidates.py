"""Widely dispersed points from which to look for modes."""

from collections.abc import Mapping

import numpy as np

from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.modes.density import FROM_POSITION, FROM_PRIOR, FROM_VALUE, Arrays, BatchedDensity

_LOG_SCALE_RANGE = 8.0  # Random scales lie between exp(-8) and exp(8).
MAX_SMALL_SITE_SIZE = 64  # Larger sites are effects or local scales, which follow their hyperparameters.
_PRIOR_FRACTION = 0.3  # of the points, in which every site is drawn from its prior
_SOURCE_PROBABILITIES = {FROM_VALUE: 0.2, FROM_POSITION: 0.4, FROM_PRIOR: 0.4}  # for each site of the other points


def _sample_data(density: BatchedDensity, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return random observed values, each from a random observed site. A model with no data gives ones."""
    samples = []
    for factor in density.plan.structure.get_dependent_factors(density.sites):
        if factor.is_observed and not factor.value.inputs and (data := evaluate_constant(factor.value)).size:
            samples.append(data.flat[rng.integers(data.size, size=shape)].astype(float))
    if not samples:
        return np.ones(shape)
    chosen = np.take_along_axis(np.stack(samples), rng.integers(len(samples), size=(1, *shape)), 0)[0]
    return np.where(np.isfinite(chosen), chosen, 1)


def _draw_positions(density: BatchedDensity, rng: np.random.Generator, point_count: int) -> np.ndarray:
    """Return positions that ignore the priors: on the scale of the data, or over many orders of magnitude."""
    positions = rng.uniform(-2, 2, (point_count, density.dimension))
    for site, indices in density.get_coordinate_indices().items():
        if indices.size > MAX_SMALL_SITE_SIZE and not density.latents[site].is_real:
            continue
        shape = point_count, indices.size
        data = _sample_data(density, rng, shape)
        log_scales = rng.uniform(-_LOG_SCALE_RANGE, _LOG_SCALE_RANGE, (point_count, 1))
        if density.latents[site].is_real:
            choices = [data, np.exp(log_scales) * rng.normal(size=shape)]
        else:
            magnitudes = np.abs(data - rng.integers(2, size=(point_count, 1)) * _sample_data(density, rng, shape))
            log_magnitudes = np.log(np.where(magnitudes > 0, magnitudes, 1)) + rng.uniform(-2, 1, shape)
            choices = [log_magnitudes, log_scales + rng.uniform(-1, 1, shape)]
        positions[:, indices.ravel()] = np.where(rng.random((point_count, 1)) < 0.5, *choices)
    return positions


def draw_candidates(
    density: BatchedDensity, starts: Mapping[str, np.ndarray], rng: np.random.Generator, point_count: int
) -> tuple[np.ndarray, Arrays]:
    """Return positions and values in which each site comes from its prior, the data, or one of the default `starts`."""
    indices = rng.integers(len(starts[density.sites[0]]), size=point_count)
    values = {site: starts[site][indices] for site in density.sites}
    for site in density.conditioned:
        if density.latents[site].has_wide_range:
            values[site][point_count // 2 :] = density.latents[site].sample_dispersed_integers(
                rng, point_count - point_count // 2
            )
    shape = point_count, len(density.continuous)
    sources = rng.choice(list(_SOURCE_PROBABILITIES), shape, p=list(_SOURCE_PROBABILITIES.values()))
    sources[rng.random(point_count) < _PRIOR_FRACTION] = FROM_PRIOR
    positions, candidates = density.convert_points(
        _draw_positions(density, rng, point_count), values, sources, int(rng.integers(2**31))
    )
    is_invalid = ~np.isfinite(positions).all(1)
    if is_invalid.any():
        positions[is_invalid] = density.unconstrain_values({site: x[is_invalid] for site, x in values.items()})
        for site, x in candidates.items():
            x[is_invalid] = values[site][is_invalid]
    return positions, candidates
