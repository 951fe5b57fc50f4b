"""Moves along one orbit of a group of transformations, which speed up a Gaussian block that has no HMC kernel.

Augmentation is slowest along the vector of the coefficients itself, if events are rare or the classes are nearly
separated. Both moves are Metropolis-Hastings steps in about that direction.
"""

from collections.abc import Sequence
from functools import reduce
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import GaussianLikelihood
from jaxgibbs.families.logit import Logit
from jaxgibbs.families.probit import Probit
from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.kernels.gaussian.target import GaussianTarget
from jaxgibbs.kernels.gaussian.terms import AffineTerm, WeightedTerm, sum_quadratics
from jaxgibbs.kernels.gaussian.tiles import Tile, TiledTerm, has_large_log_densities
from jaxgibbs.kernels.gaussian.whitening import expand_log_density, round_to_device_precision
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.tiling import sum_tiles
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random._normal import compute_normal_quantile
from jaxgibbs.random.keys import split_key

_SCALE_OVERRELAXATION = 0.95
# A move adds 30% to 60% to the cost of a sweep, and speeds up one direction. It is used if the largest eigenvalue of
# the Gibbs precision, in whitened coordinates, is this many times the second largest.
_MIN_EIGENVALUE_RATIO = 2.0
# Over-relaxation makes the draws nearly independent in a direction with this eigenvalue, so a lower one gains nothing.
_INDEPENDENT_EIGENVALUE = 2.0

type GroupMove = ScaleMove | ShiftMove


@pytree
class ScaleMove:
    """Parameter expansion for a probit term (Liu and Wu 1999).

    The move multiplies the latent utilities z, and the distance of the position u from `pivot`, by one factor g > 0.
    That keeps the signs of z, so their joint density with u stays Gaussian along the orbit.

    Attributes:
        pivot: The conditional mean of u at z = 0. Without offsets and prior means, the coefficients are 0 there.
        prior: The density of u under the block's Gaussian terms.
        gram: Z^T Z, for the whitened design Z of the probit term.
        pivot_linear_term: Z^T r, where r is the predictor at `pivot`.
        pivot_squared_norm: r^T r.
        utility_count: The number of utilities.
        term_index: The index of the probit term among the augmented terms.
    """

    pivot: np.ndarray
    prior: CanonicalGaussian
    gram: np.ndarray
    pivot_linear_term: np.ndarray
    pivot_squared_norm: np.ndarray
    utility_count: np.ndarray
    term_index: int = static()

    description: ClassVar[str] = "a scale move (parameter expansion)"

    @classmethod
    def from_target(cls, target: GaussianTarget, prior: CanonicalGaussian, term_index: int) -> Self:
        assert target.augmented_terms
        term = target.augmented_terms[term_index]
        moments = _compute_mean_moments(target, term)
        pivot = np.linalg.lstsq(prior.precision + moments.precision, prior.linear_term - moments.linear_term)[0]
        pivot = round_to_device_precision(pivot)
        predictor = term.compute_predictor(target.whitening.center + target.whitening.basis @ pivot)
        weights = term.likelihood.compute_mean_precision(predictor)  # 1 in a row that has a utility, and otherwise 0
        arrays = (
            pivot,
            prior,
            moments.precision,
            moments.linear_term + moments.precision @ pivot,
            np.asarray(weights @ predictor**2),
            np.asarray(weights.sum(), float),
        )
        return cls(*convert_to_device_dtype(arrays), term_index=term_index)

    def augment_and_step(
        self, key: Array, term: TiledTerm, others: Sequence[CanonicalGaussian], position: Array, uniforms: Array
    ) -> tuple[Array, CanonicalGaussian]:
        """Draw the utilities given `position`, and rescale both.

        Args:
            key: PRNG key of the utilities.
            term: The probit term.
            others: The block's other augmented terms, given their auxiliary variables.
            position: The current value of u.
            uniforms: Two uniform variates.

        Returns:
            The new position, and what `term.augment` returns for the new utilities with `linear_term_only`.
        """

        def augment_tile(tile: Tile, tile_key: Array) -> tuple[Array, Array, Array]:
            eta = tile.base_predictor + tile.compute_predictor_change(position)
            weights, utilities = tile.likelihood.augment(tile_key, eta)  # Both are 0 in a padded row.
            # Only matrix products read the residuals. For an elementwise operation, XLA would generate them again.
            residuals = utilities - weights * eta
            pivot_predictor = tile.base_predictor + tile.compute_predictor_change(jnp.asarray(self.pivot))
            # Subtracting the expectation in each tile keeps the sum of the order sqrt(rows).
            excess = residuals @ residuals - weights @ tile.ones
            return residuals @ tile.design, residuals @ pivot_predictor, excess

        arguments = term.tiles, split_key(key, len(term.tiles.base_predictor))
        gradient, cross_product, excess = sum_tiles(augment_tile, arguments, [position.shape, (), ()], term.shard_count)

        # The move adds (g - 1) (residuals + r) to the residuals, and (g - 1) radius to the position.
        prior = reduce(CanonicalGaussian.add_terms, others, self.prior)
        radius = position - self.pivot
        prior_gradient = prior.linear_term - prior.precision @ position
        slope = len(position) - excess - cross_product + prior_gradient @ radius
        curvature = self.utility_count + excess + 2 * cross_product + self.pivot_squared_norm
        curvature += radius @ prior.precision @ radius
        change = _sample_scale_change(self.utility_count + len(position), slope, curvature, uniforms)
        position += change * radius
        gradient += change * (gradient + self.pivot_linear_term)
        return position, CanonicalGaussian(gradient + self.gram @ position, jnp.zeros(()))


def _sample_scale_change(dimension: Array | np.ndarray, slope: Array, curvature: Array, uniforms: Array) -> Array:
    """Take a Metropolis-Hastings step from g = 1, and return the new d = g - 1.

    The log-density of log(g) is dimension (log(g) - d) + slope d - curvature d^2 / 2. The proposal is over-relaxed
    around its Laplace approximation, which is the same from every point of the orbit.

    Args:
        dimension: The number of variables that g multiplies.
        slope: The derivative of the log-density at g = 1.
        curvature: The second derivative of the Gaussian energy with respect to g.
        uniforms: Two uniform variates.
    """
    # The mode solves curvature d^2 + linear_coefficient d = slope. This form of the root has no cancellation near 0.
    linear_coefficient = curvature + dimension - slope
    mode_change = 2 * slope / (linear_coefficient + jnp.sqrt(linear_coefficient**2 + 4 * curvature * slope))
    root_precision = jnp.sqrt(dimension + curvature * (1 + mode_change) ** 2)
    score = -jnp.log1p(mode_change) * root_precision
    noise = (1 - _SCALE_OVERRELAXATION**2) ** 0.5 * compute_normal_quantile(uniforms[0])
    proposed_score = noise - _SCALE_OVERRELAXATION * score
    log_scale = (proposed_score - score) / root_precision
    change = jnp.expm1(log_scale)
    log_density = dimension * (log_scale - change) + (slope - curvature * change / 2) * change
    is_accepted = jnp.log(uniforms[1]) < log_density + (proposed_score**2 - score**2) / 2  # False for NaN
    return jnp.where(is_accepted, change, 0)


@pytree
class ShiftMove:
    """A shift along the direction in which augmentation is slowest, with the auxiliary variables integrated out.

    Attributes:
        direction: A unit vector in whitened coordinates. The proposal draws that coordinate from N(0, 1).
    """

    direction: np.ndarray

    description: ClassVar[str] = "a shift along the slowest direction"

    def step(self, terms: Sequence[TiledTerm], prior: CanonicalGaussian, position: Array, uniforms: Array) -> Array:
        """Return the next position.

        Args:
            terms: The block's non-Gaussian terms.
            prior: The density of u under its Gaussian terms.
            position: The current value of u.
            uniforms: Two uniform variates.
        """
        coordinate = self.direction @ position
        proposed_coordinate = compute_normal_quantile(uniforms[0])
        distance = proposed_coordinate - coordinate
        shift = distance * self.direction

        def compare_tile(tile: Tile) -> tuple[Array]:
            eta = tile.base_predictor + tile.compute_predictor_change(position)
            current, _ = tile.likelihood.compute_log_density_and_derivative(eta)
            proposed_eta = eta + distance * (tile.design @ self.direction)
            proposed, _ = tile.likelihood.compute_log_density_and_derivative(proposed_eta)
            return ((proposed - current) @ tile.ones,)

        log_ratio = (proposed_coordinate**2 - coordinate**2) / 2
        log_ratio += (prior.linear_term - prior.precision @ (position + shift / 2)) @ shift
        for term in terms:
            log_ratio += sum_tiles(compare_tile, (term.tiles,), [()], term.shard_count)[0]
        return jnp.where(jnp.log(uniforms[1]) < log_ratio, position + shift, position)


def select_group_move(target: GaussianTarget) -> GroupMove | None:
    """Return the move that speeds up the Gibbs kernel of `target`, or None if neither applies or is worth its cost."""
    terms = target.augmented_terms
    if not terms or not target.is_isolated:
        return None
    # The other terms must be scale mixtures of normals, such as Student-t priors.
    outcomes = [term for term in terms if not isinstance(term.likelihood, GaussianLikelihood)]
    likelihood_types = [type(term.likelihood) for term in outcomes]
    is_probit = likelihood_types == [Probit]
    if not is_probit and set(likelihood_types) != {Logit}:
        return None
    prior = expand_log_density([term for term in target.terms if term.is_gaussian], target.whitening)
    precision = sum((_compute_mean_moments(target, term).precision for term in terms), prior.precision)
    eigenvalues, eigenvectors = np.linalg.eigh(precision)
    if eigenvalues[-1] < _MIN_EIGENVALUE_RATIO * eigenvalues[:-1].max(initial=_INDEPENDENT_EIGENVALUE):
        return None
    if is_probit:
        return ScaleMove.from_target(target, prior, terms.index(outcomes[0]))
    if any(has_large_log_densities(term, target.whitening) for term in terms):  # float32 would round their differences.
        return None
    return ShiftMove(convert_to_device_dtype(eigenvectors[:, -1]))


def _compute_mean_moments(target: GaussianTarget, term: AffineTerm) -> CanonicalGaussian:
    """Return Z^T W eta and Z^T W Z at the center, for the whitened design Z and the rows' expected precisions W."""
    eta = term.compute_predictor(target.whitening.center)
    weights = term.likelihood.compute_mean_precision(eta)
    return sum_quadratics([WeightedTerm(term, weights * eta, weights)], target.whitening.basis)
