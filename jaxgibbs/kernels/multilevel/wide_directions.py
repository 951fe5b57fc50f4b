"""A low-rank correction of the coordinates in which HMC moves a hierarchy's effects.

Each effect is standardized given all the others. If the rows link effects, as in paired comparisons or crossed
groupings, a few directions stay much wider than 1, such as a shift of all the effects that share many rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackError, eigsh

from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.linalg import small

_DIRECTION_COUNT = 8
_MIN_VARIANCE = 4.0  # of the widest direction, for a correction to be worth its cost
_MAX_VARIANCE = 1e4
_TOLERANCE = 1e-3  # of the eigenvalues
_MAX_RESTARTS = 300


class WideDirections(NamedTuple):
    """Orthonormal directions in the standardized effects of some sites, with their standard deviations."""

    vectors: dict[int, np.ndarray]  # for each of those sites, [direction, effect]
    sds: np.ndarray

    @property
    def is_needed(self) -> bool:
        return bool(self.sds.max() ** 2 > _MIN_VARIANCE)

    def rescale_effects(self, effects: list[small.Vector], exponent: int) -> list[small.Vector]:
        """Multiply the component of `effects` in each direction by its standard deviation to the power `exponent`."""
        components = sum(vectors @ effects[index][0] for index, vectors in self.vectors.items())
        changes = (self.sds**exponent - 1) * components
        return [[x[0] + changes @ self.vectors[i]] if i in self.vectors else x for i, x in enumerate(effects)]


def find_wide_directions(
    design: sparse.csc_array, curvature: np.ndarray, sds: np.ndarray, site_indices: dict[int, np.ndarray]
) -> WideDirections | None:
    """Return the widest directions of a Gaussian approximation, by Lanczos iteration, or None if it finds none.

    Args:
        design: The coefficient of every effect in each row.
        curvature: Of each row's log-density.
        sds: The prior standard deviation of every effect.
        site_indices: For each site to correct, the indices of its effects.
    """
    indices = np.concatenate([np.zeros(0, int), *site_indices.values()])
    if len(indices) <= _DIRECTION_COUNT:
        return None
    design = design[:, indices]
    precision = design.T * curvature @ design + sparse.diags_array(1 / sds[indices] ** 2)
    if precision.nnz == len(indices) or not np.isfinite(precision.data).all():
        return None
    scales = sparse.diags_array(precision.diagonal() ** -0.5)
    try:
        eigenvalues, vectors = eigsh(
            scales @ precision @ scales, _DIRECTION_COUNT, which="SA", tol=_TOLERANCE, maxiter=_MAX_RESTARTS, rng=0
        )
    except ArpackError:
        return None
    site_vectors = np.split(vectors.T, np.cumsum([len(x) for x in site_indices.values()])[:-1], axis=1)
    direction_sds = np.clip(eigenvalues, 1 / _MAX_VARIANCE, 1) ** -0.5
    return convert_to_device_dtype(WideDirections(dict(zip(site_indices, site_vectors, strict=True)), direction_sds))
