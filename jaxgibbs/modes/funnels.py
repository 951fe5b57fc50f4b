"""The necks of a centered hierarchy's funnels, where its density grows without bound but has no mass."""

from typing import NamedTuple

import numpy as np

from jaxgibbs.kernels.multilevel.block import MultilevelBlock
from jaxgibbs.modes.density import BatchedDensity, iterate_parts

_MIN_EFFECT_COUNT = 6
_MAX_NECK_WIDTH = 0.02  # in standard errors of the best-observed effect


class Funnel(NamedTuple):
    """The coordinates of some effects that share a scale, and the spread below which the data cannot resolve them."""

    indices: np.ndarray
    min_spread: float

    def is_in_neck(self, positions: np.ndarray) -> np.ndarray:
        return positions[:, self.indices].std(1) < self.min_spread


def find_funnels(density: BatchedDensity) -> list[Funnel]:
    """Return a funnel for each column of each site of effects that has one."""
    coordinates = density.get_coordinate_indices()
    funnels = []
    for block in (x for x in iterate_parts(density.plan.updates) if isinstance(x, MultilevelBlock)):
        site_information = block.target.effects.unflatten_vector(block.target.information)
        for (site, information), block_size in zip(site_information.items(), block.design.block_sizes, strict=True):
            if site not in block.funnel_sites or site not in coordinates:
                continue
            columns = (x.reshape(-1, block_size).T for x in (coordinates[site], information))
            for indices, column_information in zip(*columns, strict=True):
                if len(indices) >= _MIN_EFFECT_COUNT and column_information.any():
                    funnels.append(Funnel(indices, _MAX_NECK_WIDTH / column_information.max() ** 0.5))
    return funnels
