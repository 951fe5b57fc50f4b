"""The derivatives of a likelihood's rows, evaluated for host code."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.families.forms import GaussianLikelihood, Likelihood
from jaxgibbs.linalg.tiling import RowTiling
from jaxgibbs.padding import pad_rows, round_up_to_bucket

# Tile sizes are powers of 2 in this range, so that few shapes are compiled and the device's memory is bounded.
_MIN_TILE_SIZE = 256
_MAX_TILE_SIZE = 2**18


def compute_derivatives(likelihood: Likelihood, eta: np.ndarray) -> np.ndarray:
    """Return the log-density, the derivative and the curvature of each row at the predictor `eta`, as [3, row].

    The curvature is the negative second derivative, clipped at 0. For a likelihood that is not smoothly concave, the
    mean precision of its augmentation replaces it.
    """
    if type(likelihood) is GaussianLikelihood:
        precision = np.square(likelihood.inverse_scale)
        return np.stack([-precision * eta**2 / 2, -precision * eta, precision])
    # The classes of a softmax must stay in one tile.
    tile_size = min(len(eta), _MAX_TILE_SIZE) if likelihood.class_count == 1 else len(eta)
    tile_size = round_up_to_bucket(tile_size, buckets_per_doubling=1, min_spacing=_MIN_TILE_SIZE)
    result = np.empty((3, len(eta)))
    for rows in RowTiling.from_tile_size(len(eta), tile_size).iterate_slices():
        tile = jax.tree.map(lambda x, rows=rows: pad_rows(np.asarray(x)[rows], tile_size), (likelihood, eta))
        result[:, rows] = np.asarray(_differentiate_tile(*tile))[:, : len(eta) - rows.start]
    result[2] = np.maximum(result[2], 0) if likelihood.is_smoothly_concave else likelihood.compute_mean_precision(eta)
    return result


@jit_low_optimization
def _differentiate_tile(likelihood: Likelihood, eta: Array) -> Array:
    primals, tangents = jax.jvp(likelihood.compute_log_density_and_derivative, (eta,), (jnp.ones_like(eta),))
    return jnp.stack([*primals, -tangents[1]])
