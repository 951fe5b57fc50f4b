"""Elimination of group effects from a Gaussian by a Schur complement, and their solver for `draw_gaussian`.

The effects e of each group have the prior N(0, R R^T), where R is `prior_factor`. Vectors and matrices are those of
`small`, with groups on the last axis of every entry.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgibbs.linalg import small
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gaussian import GaussianDraw


class GroupedLikelihood(NamedTuple):
    """A Gaussian likelihood of dense coefficients x and group effects e.

    It is `within_groups`, a function of x alone, times exp(-|loading e + design x - outcome|^2 / 2) for each group.
    """

    within_groups: CanonicalGaussian
    loading: small.Matrix
    design: small.Vector  # of arrays of shape [coefficient, group]
    outcome: small.Vector

    def compute_schur_complement(self, prior_factor: small.Matrix) -> CanonicalGaussian:
        """Return the likelihood of x with the effects integrated out."""
        lower = small.cholesky_update_identity(small.multiply_matrices(self.loading, prior_factor))
        designs = small.solve_lower(lower, self.design)
        total = self.within_groups
        for design, outcome in zip(designs, small.solve_lower(lower, self.outcome), strict=True):
            total = total.add_terms(CanonicalGaussian(design @ outcome, design @ design.T))
        return total

    def build_effect_system(self, coefficients: Array, prior_factor: small.Matrix) -> EffectSystem:
        """Return the conditional of the effects at x = `coefficients`."""
        residual = [outcome - coefficients @ design for outcome, design in zip(self.outcome, self.design, strict=True)]
        return EffectSystem(residual, self.loading, prior_factor)


class EffectSystem(NamedTuple):
    """The prior of each group's effects e, times exp(-|loading e - linear_term|^2 / 2)."""

    linear_term: small.Vector
    loading: small.Matrix
    prior_factor: small.Matrix

    def compute_log_evidence(self) -> Array:
        """Return each group's log-likelihood with its effects integrated out, up to a constant."""
        lower = small.cholesky_update_identity(small.multiply_matrices(self.loading, self.prior_factor))
        whitened = small.solve_lower(lower, self.linear_term)
        return -small.compute_dot(whitened, whitened) / 2 - sum(jnp.log(row[i]) for i, row in enumerate(lower))

    def recover_noise(self, effects: Array) -> Array:
        """Return the noise that `solve_effects` maps to `effects`. Both have the shape [coordinate, group]."""
        mean, lower = _factorize_system(self)
        whitened = small.solve(self.prior_factor, list(effects)).solution
        deviation = [x - center for x, center in zip(whitened, mean, strict=True)]
        return jnp.stack(list(small.matvec(small.transpose_matrix(lower), deviation)))


def solve_effects(system: EffectSystem, noise: Array) -> GaussianDraw:
    """Solve for the effects of all groups, of shape [coordinate, group]. Givens rotations keep every pivot accurate."""
    mean, lower = _factorize_system(system)
    deviation = small.solve_lower_transposed(lower, list(noise))
    effects = small.matvec(system.prior_factor, [center + x for center, x in zip(mean, deviation, strict=True)])
    return GaussianDraw(jnp.stack(list(effects)), jnp.bool_(True))


def _factorize_system(system: EffectSystem) -> tuple[small.Vector, small.Matrix]:
    """Return the mean of R^-1 e, and the Cholesky factor of its precision."""
    loading = small.multiply_matrices(system.loading, system.prior_factor)
    outcome_factor = small.cholesky_update_identity(loading)
    transposed = small.transpose_matrix(loading)
    weighted = small.solve_lower_transposed(outcome_factor, small.solve_lower(outcome_factor, system.linear_term))
    return small.matvec(transposed, weighted), small.cholesky_update_identity(transposed)
