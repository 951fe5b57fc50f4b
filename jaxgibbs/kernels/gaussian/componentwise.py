"""The draw of a linearized block that has many small independent components, such as each person's factor scores."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.gaussian.linearized import AffineFactors, BlockDraw, DrawStrategy, materialize_designs
from jaxgibbs.linalg import small
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gaussian import draw_gaussian
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.linalg.solvers import solve_block_diagonal
from jaxgibbs.pytree import pytree
from jaxgibbs.random import normal
from jaxgibbs.random.keys import wrap_key_data


class _ComponentSolution(NamedTuple):
    draw: BlockDraw
    precision: small.Matrix


@pytree
class ComponentStrategy(DrawStrategy):
    """Draws all components at once. They are independent given the other sites, so the precision is block-diagonal.

    A coordinate's rank is its index within its component. Components are padded to the size of the largest.
    """

    directions: np.ndarray  # [rank, coordinate]: 1 for the coordinates of each rank
    gather_indices: np.ndarray | None  # of each coordinate in a raveled [rank, component] array; None is the identity
    is_padding: np.ndarray  # [rank, component]
    row_components: tuple[Segments, ...]  # for each factor
    log_densities: Program | None  # of all factors, if they are all Gaussian

    @property
    def is_exact(self) -> bool:
        return self.log_densities is not None

    def draw_position(self, key: Array, factors: AffineFactors, values: Values) -> BlockDraw:
        return self._solve_components(factors, values, normal(key, self.is_padding.shape), key).draw

    def compute_log_evidence(self, factors: AffineFactors, values: Values) -> list[Array]:
        """Return the log-density at the mode, minus half the log-determinant of the precision.

        The log-density is stationary at the mode, so its gradient needs no derivative of the mode.
        """
        assert self.log_densities
        origin = values | factors.layout.unflatten_vector(jnp.zeros(factors.layout.size))
        draw, precision = self._solve_components(factors, origin, 0.0, wrap_key_data(np.zeros(2, np.uint32)))
        mode = factors.layout.unflatten_vector(lax.stop_gradient(draw.position))
        return [*self.log_densities(values | mode), -jnp.log(small.stack_diagonal(small.compute_cholesky(precision)))]

    def _solve_components(
        self, factors: AffineFactors, values: Values, noise: Array | float, augmentation_key: Array
    ) -> _ComponentSolution:
        ranks = range(len(self.directions))
        precision = [[self.is_padding[i] * (i == j) for j in ranks] for i in ranks]
        linear_term = [jnp.zeros(()) for _ in ranks]
        all_rows = materialize_designs(factors.build_step_system(augmentation_key, values), self.directions)
        for rows, components in zip(all_rows, self.row_components, strict=True):
            for i in ranks:
                linear_term[i] += components.sum_rows(rows.design[i] * rows.linear_term)
                for j in range(i + 1):
                    products = rows.design[i] * rows.design[j] * rows.weights
                    precision[i][j] = precision[i][j] + components.sum_rows(products)
        step, is_accurate = draw_gaussian(CanonicalGaussian(linear_term, precision), solve_block_diagonal, noise)
        step = jnp.where(jnp.isfinite(step).all(0), step, 0).ravel()
        step = step if self.gather_indices is None else step[self.gather_indices]
        return _ComponentSolution(BlockDraw(factors.layout.flatten_values(values) + step, ~is_accurate), precision)
