"""The draw of a linearized block by dense Cholesky factorizations: one in total, or one for each class of a softmax."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.gaussian.linearized import AffineFactors, BlockDraw, DrawStrategy, materialize_designs
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.kernels.gaussian.whitening import WhiteningTransform, expand_log_density
from jaxgibbs.linalg.dense import CanonicalGaussian, compute_whitening_matrix, triangularize_factor
from jaxgibbs.linalg.gaussian import draw_gaussian
from jaxgibbs.linalg.solvers import solve_dense
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random import normal
from jaxgibbs.random.keys import fold_in


@pytree
class DenseStrategy(DrawStrategy):
    """Draws the coordinates of each class in sequence, in a whitening basis. Without a softmax there is one class."""

    bases: np.ndarray  # [class, direction, coordinate], padded with directions of zeros
    class_indices: np.ndarray
    laplace: WhiteningTransform = host_field()
    # Returns the block's terms at some values of the other sites, or None if they are too ill-conditioned to validate.
    # The field is None if the terms depend on no other site.
    evaluate_terms: Callable[[Mapping[str, np.ndarray]], list[AffineTerm] | None] | None = host_field()

    def draw_position(self, key: Array, factors: AffineFactors, values: Values) -> BlockDraw:
        def draw_class(carry: BlockDraw, inputs: tuple[Array, Array]) -> tuple[BlockDraw, None]:
            position, failure_count = carry
            basis, class_index = inputs
            class_key = fold_in(key, class_index)
            system = factors.build_step_system(
                class_key, values | factors.layout.unflatten_vector(position), class_index
            )
            conditional = CanonicalGaussian(jnp.zeros(len(basis)), jnp.diag(1.0 - basis.any(1)))  # 1 on the padding
            for rows in materialize_designs(system, basis):
                conditional = conditional.add_terms(rows.compute_quadratic())
            step, is_accurate = draw_gaussian(conditional, solve_dense, normal(class_key, (len(basis),)))
            position = jnp.where(jnp.isfinite(step).all(), position + step @ basis, position)
            return BlockDraw(position, failure_count + ~is_accurate), None

        initial = BlockDraw(factors.layout.flatten_values(values), jnp.int32(0))
        return lax.scan(draw_class, initial, (self.bases, self.class_indices))[0]  # type: ignore[arg-type]

    def draw_initial_positions(self, rng: np.random.Generator, chain_count: int) -> np.ndarray:
        """Draw from the Laplace approximation with doubled standard deviations."""
        center, basis = self.laplace
        return center + 2 * rng.normal(size=(chain_count, len(center))) @ basis.T

    def adapt(self, layout: Layout, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        """Whiten at the last draw of one chain. An average of draws might violate a matrix's constraint."""
        if self.evaluate_terms is None:
            return self, True
        values = {name: x[0, -1] for name, x in draws.items()}
        if (terms := self.evaluate_terms(values)) is None:
            return self, False
        position = np.asarray(layout.flatten_values(values), float)
        return replace(self, bases=compute_class_bases(terms, position, self.bases.any(1))), True


def compute_class_bases(terms: list[AffineTerm], position: np.ndarray, class_masks: np.ndarray) -> np.ndarray:
    """Whiten each class's coordinates at `position`. `class_masks` marks them, in the shape [class, coordinate].

    The bases are triangular, so that independent coordinates stay uncoupled however their scales change.
    """
    bases = np.zeros((len(class_masks), class_masks.sum(1).max(), len(position)), jnp.result_type(float))
    for basis, mask in zip(bases, class_masks, strict=True):
        factor = np.eye(len(mask))[:, mask]
        for _ in range(2):  # The second pass recovers the digits that the first Gram matrix loses.
            precision = expand_log_density(terms, WhiteningTransform(position, factor)).precision
            factor = factor @ compute_whitening_matrix(precision)
        basis[: mask.sum(), mask] = triangularize_factor(factor[mask]).T
    return bases
