"""The prior of the effects and of their scales, on the device.

The effects e of a site form blocks. Each block is R z, where R is its covariance factor, and the elements of z are
independent standard normal variates or scale mixtures of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgibbs.families.forms import GaussianLikelihood
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Values
from jaxgibbs.linalg import small
from jaxgibbs.model.transforms import SiteBijection
from jaxgibbs.pytree import pytree
from jaxgibbs.random.keys import fold_in


def compute_effect_log_density(factor: Array, distribution: GaussianLikelihood | None, effects: Array) -> Array:
    """Return one term for each of a site's `effects`. The terms sum to the log-density, up to a constant.

    `distribution` is that of z, where None is the standard normal.
    """
    z, pivots = map(small.join_blocks, small.solve(list(factor), small.split_blocks(effects, len(factor))))
    return compute_standard_log_density(distribution, z) - jnp.log(jnp.abs(pivots))


def compute_standard_log_density(distribution: GaussianLikelihood | None, z: Array) -> Array:
    """Return the log-density of each element of `z`, up to a constant. None is the standard normal."""
    return -(z**2) / 2 if distribution is None else distribution.compute_log_density_and_derivative(z)[0]


class EffectCovariance(NamedTuple):
    """The block-diagonal covariance factor R of all effects.

    The methods act on the last axis of an array, which may hold the effects of only the first sites.
    """

    factors: list[Array]  # for each site, of shape [block_size, block_size, block]

    def iterate_sites(self, effects: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the factor and the effects of each site that `effects` includes."""
        start = 0
        for factor in self.factors:
            stop = start + factor[0].size
            if stop <= effects.shape[-1]:
                yield factor, effects[..., start:stop]
            start = stop

    def unwhiten_effects(self, z: Array) -> Array:
        """Return R z."""
        return self._map_blocks(small.matvec, z)

    def whiten_effects(self, effects: Array) -> Array:
        """Return R^-1 e."""
        return self._map_blocks(lambda factor, block: small.solve(factor, block).solution, effects)

    def pull_back_gradient(self, gradient: Array) -> Array:
        """Return R^T gradient, which converts a gradient with respect to e into one with respect to z."""
        return self._map_blocks(lambda factor, block: small.matvec(small.transpose_matrix(factor), block), gradient)

    def compute_sds(self) -> Array:
        """Return the marginal standard deviation of each effect, for standard normal z."""
        sds = [[jnp.sqrt(small.compute_dot(row, row)) for row in factor] for factor in self.factors]
        return jnp.concatenate([small.join_blocks(site_sds) for site_sds in sds])

    def compute_log_density(self, effects: Array) -> Array:
        """Return the terms of `compute_effect_log_density`, for standard normal z."""
        sites = self.iterate_sites(effects)
        return jnp.concatenate([compute_effect_log_density(factor, None, part) for factor, part in sites])

    def _map_blocks(self, function: Callable[[small.Matrix, small.Vector], small.Vector], array: Array) -> Array:
        results = [
            small.join_blocks(function(list(factor), small.split_blocks(part, len(factor))))
            for factor, part in self.iterate_sites(array)
        ]
        return jnp.concatenate(results, axis=-1) if results else array


class ScaleEvaluation(NamedTuple):
    values: Values  # of the constrained scales, and of the sites outside the block
    covariance: EffectCovariance
    log_prior_terms: list[Array]  # of the unconstrained scales, with the log-Jacobians


@pytree
class EffectPrior:
    scales: SiteBijection
    scale_priors: Program
    covariance_factors: Program
    noise_distributions: tuple[GaussianLikelihood | None, ...]  # of each site's z; None is the standard normal

    def evaluate_scales(self, unconstrained: Values, other_values: Values) -> ScaleEvaluation:
        """Compute everything that depends on the unconstrained scales."""
        constrained, log_jacobians = self.scales.constrain_sites(unconstrained, other_values)
        values = other_values | constrained
        covariance = EffectCovariance(self.covariance_factors(values))
        return ScaleEvaluation(values, covariance, [*self.scale_priors(values), *log_jacobians])

    def draw_mixture_scales(self, key: Array, covariance: EffectCovariance, effects: Array) -> list[Array | float]:
        """Draw the scales of each site's scale mixture. The effects are Gaussian given their factor times these."""
        sites = enumerate(zip(self.noise_distributions, covariance.iterate_sites(effects), strict=True))
        return [
            1.0 if mixture is None else mixture.augment(fold_in(key, index), part / factor.ravel()).precision ** -0.5
            for index, (mixture, (factor, part)) in sites
        ]
