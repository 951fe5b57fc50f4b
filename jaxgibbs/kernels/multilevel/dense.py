"""The conditional of a hierarchy's dense coordinates x, given the auxiliary variables.

x holds the whitened fixed coefficients, and then the dense effects. It is drawn with the effects in units of their
prior, where the precision is at least I and cannot overflow, however small a scale is.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgibbs.kernels.multilevel.prior import EffectCovariance
from jaxgibbs.linalg import iterative
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.design import WeightedRows
from jaxgibbs.linalg.gaussian import GaussianDraw, draw_gaussian
from jaxgibbs.linalg.solvers import SolverKind, solve_dense
from jaxgibbs.random import normal, uniform
from jaxgibbs.random._normal import compute_normal_quantile


def _map_effects(function: Callable[[Array], Array], x: Array, fixed_count: int) -> Array:
    return jnp.concatenate([x[..., :fixed_count], function(x[..., fixed_count:])], axis=-1)


class GramConditional(NamedTuple):
    """The likelihood and the fixed coefficients' priors as one quadratic in x, for a Cholesky factorization."""

    quadratic: CanonicalGaussian

    def draw_coordinates(
        self, key: Array, x: Array, covariance: EffectCovariance, fixed_count: int, overrelaxation: float
    ) -> GaussianDraw:
        """Over-relax `x`, whose first `fixed_count` elements are the fixed coefficients."""

        def pull_back(array: Array) -> Array:
            return _map_effects(covariance.pull_back_gradient, array, fixed_count)

        precision = pull_back(pull_back(self.quadratic.precision).T) + jnp.diag(jnp.arange(len(x)) >= fixed_count)
        system = CanonicalGaussian(pull_back(self.quadratic.linear_term), precision)
        z = _map_effects(covariance.whiten_effects, x, fixed_count)
        z, is_accurate = draw_gaussian(system, solve_dense, normal(key, x.shape), z, overrelaxation)
        return GaussianDraw(_map_effects(covariance.unwhiten_effects, z, fixed_count), is_accurate)

    def make_log_ratio(self, x: Array) -> Callable[[Array], Array]:
        """Return a function from a step away from `x` to terms that sum to the change of the quadratic."""
        gradient = self.quadratic.linear_term - self.quadratic.precision @ x
        return lambda step: step * (gradient - self.quadratic.precision @ step / 2)


class RowConditional(NamedTuple):
    """Has the methods of `GramConditional`, but uses conjugate gradients and forms no matrix of columns x columns."""

    terms: list[WeightedRows]  # the likelihood, and then the fixed coefficients' priors
    solver: SolverKind

    def draw_coordinates(
        self, key: Array, x: Array, covariance: EffectCovariance, fixed_count: int, overrelaxation: float
    ) -> GaussianDraw:
        z = _map_effects(covariance.whiten_effects, x, fixed_count)
        is_effect = (jnp.arange(len(x)) >= fixed_count).astype(x.dtype)

        # The effects' prior comes first in the stack of designs, as an identity matrix.
        def matvec(step: Array) -> list[Array]:
            unwhitened = _map_effects(covariance.unwhiten_effects, step, fixed_count)
            return [step, *(unwhitened @ term.design for term in self.terms)]

        def rmatvec(rows: list[Array]) -> Array:
            products = (term.design @ term_rows for term, term_rows in zip(self.terms, rows[1:], strict=True))
            return _map_effects(covariance.pull_back_gradient, sum(products, jnp.zeros_like(x)), fixed_count) + rows[0]

        gradients = [-z * is_effect, *(term.compute_row_gradients(x) for term in self.terms)]
        system = iterative.RowSystem(gradients, [is_effect, *(term.weights for term in self.terms)], matvec, rmatvec)
        solver = iterative.ConjugateGradientSolver(self._make_preconditioner(covariance, fixed_count))
        noise = [compute_normal_quantile(uniform(key, rows.shape, stream=i)) for i, rows in enumerate(gradients)]
        step, is_accurate = draw_gaussian(system, solver, noise, overrelaxation=overrelaxation)
        return GaussianDraw(_map_effects(covariance.unwhiten_effects, z + step, fixed_count), is_accurate)

    def make_log_ratio(self, x: Array) -> Callable[[Array], Array]:
        gradients = [term.compute_row_gradients(x) for term in self.terms]

        def compute_log_ratio(step: Array) -> Array:
            parts = zip(self.terms, gradients, [step @ term.design for term in self.terms], strict=True)
            return jnp.concatenate(
                [change * (gradient - term.weights * change / 2) for term, gradient, change in parts]
            )

        return compute_log_ratio

    def _make_preconditioner(self, covariance: EffectCovariance, fixed_count: int) -> iterative.Operator:
        design, weights, _ = self.terms[0]
        diagonal = sum((term.design**2 @ term.weights for term in self.terms), jnp.zeros(()))
        prior_sds = covariance.compute_sds()[: len(design) - fixed_count]
        information = diagonal[fixed_count:] * prior_sds**2
        if self.solver != SolverKind.WOODBURY:
            return iterative.make_diagonal_preconditioner(jnp.r_[diagonal[:fixed_count], 1 + information])
        precondition = iterative.make_woodbury_preconditioner(design[fixed_count:], weights, prior_sds, information)
        return lambda vector: jnp.r_[vector[:fixed_count] / diagonal[:fixed_count], precondition(vector[fixed_count:])]
