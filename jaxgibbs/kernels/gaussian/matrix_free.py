"""The draw of a linearized block by conjugate gradients, for designs that are sparse or too wide to factorize.

The system is solved in units of the prior standard deviations, where its precision is at least I.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.gaussian.linearized import AffineFactors, BlockDraw, DrawStrategy
from jaxgibbs.linalg.gaussian import DEFAULT_OVERRELAXATION, draw_gaussian
from jaxgibbs.linalg.iterative import ConjugateGradientSolver, RowSystem, make_diagonal_preconditioner
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import normal
from jaxgibbs.random.keys import split_key, wrap_key_data

# Random vectors for the estimate of the precision's diagonal, whose relative error is then sqrt(2 / 64).
_PROBE_COUNT = 64


@pytree
class MatrixFreeStrategy(DrawStrategy):
    is_prior: tuple[bool, ...] = static()  # for each factor, whether it is a prior with one coordinate in each row
    information: np.ndarray  # from `estimate_information`; it affects only the preconditioner and the initial values

    def draw_position(self, key: Array, factors: AffineFactors, values: Values) -> BlockDraw:
        augmentation_key, noise_key = split_key(key, 2)
        position = factors.layout.flatten_values(values)
        system = factors.build_step_system(augmentation_key, values)
        prior_sds = _select_factors(system, list(self.is_prior)).apply_precision(jnp.ones_like(position)) ** -0.5
        standardized = system._replace(
            matvec=lambda step: system.matvec(prior_sds * step), rmatvec=lambda rows: prior_sds * system.rmatvec(rows)
        )
        step, is_accurate = draw_gaussian(
            standardized,
            ConjugateGradientSolver(make_diagonal_preconditioner(1 + self.information * prior_sds**2)),
            _draw_row_noise(noise_key, system),
            overrelaxation=0.0 if factors.is_gaussian else DEFAULT_OVERRELAXATION,
        )
        return BlockDraw(jnp.where(jnp.isfinite(step).all(), position + prior_sds * step, position), ~is_accurate)

    def draw_initial_positions(self, rng: np.random.Generator, chain_count: int) -> np.ndarray:
        """Draw coefficients so small that the predictors stay moderate, however many columns there are."""
        return rng.normal(size=(chain_count, len(self.information))) / np.sqrt(1 + self.information)


def _draw_row_noise(key: Array, system: RowSystem) -> list[Array]:
    keys = split_key(key, len(system.linear_term))
    return [normal(factor_key, rows.shape) for factor_key, rows in zip(keys, system.linear_term, strict=True)]


def _select_factors(system: RowSystem, is_selected: list[bool]) -> RowSystem:
    """Return the system with mean zero whose precision is that of the selected factors alone."""
    weights = [x if flag else jnp.zeros_like(x) for x, flag in zip(system.weights, is_selected, strict=True)]
    return system._replace(linear_term=[jnp.zeros_like(x) for x in system.linear_term], weights=weights)


@partial(jit_low_optimization, static_argnames="is_prior")
def estimate_information(factors: AffineFactors, values: Values, *, is_prior: tuple[bool, ...]) -> Array:
    """Estimate the diagonal of the precision without the priors, as the variance of random perturbations."""
    keys = split_key(wrap_key_data(np.zeros(2, np.uint32)), _PROBE_COUNT + 1)
    system = _select_factors(factors.build_step_system(keys[0], values), [not flag for flag in is_prior])
    return jax.lax.map(lambda key: system.perturb_linear_term(_draw_row_noise(key, system)) ** 2, keys[1:]).mean(0)
