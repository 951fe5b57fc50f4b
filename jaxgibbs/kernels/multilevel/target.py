"""The density of a hierarchy on the device, which its Gibbs kernel and its HMC kernel both keep."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.families.forms import GaussianLikelihood, Likelihood
from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.multilevel.design import DeviceDesign
from jaxgibbs.kernels.multilevel.prior import EffectCovariance, EffectPrior, compute_effect_log_density
from jaxgibbs.linalg.design import compute_chain_predictor, sum_row_gradients
from jaxgibbs.pytree import pytree, static

_MAX_INTEGRATED_CHANGE = 0.05


class Position(NamedTuple):
    fixed: Array  # the whitened fixed coefficients
    effects: Array  # the deviations of all effects from their prior means
    scales: Values  # the unconstrained sites on which the effects' covariance depends


@pytree
class HierarchyDensity:
    arrays: DeviceDesign
    prior: EffectPrior
    effects: Layout
    information: np.ndarray  # the likelihood's approximate precision for each effect, given all the others
    has_large_log_densities: bool = static()

    def compute_predictor(self, fixed: Array, effects: Array) -> Array:
        return compute_chain_predictor(self.arrays.matrix, self.arrays.join_dense(fixed, effects), effects)

    def compute_log_likelihood(self, eta: Array, values: Values, origin: Array) -> Array:
        """Return each row's log-density, up to a constant that depends only on `origin`, the initial predictor."""
        if self.has_large_log_densities:
            return _compute_log_density_change(self.arrays.bind_likelihood(values), eta, origin)
        return self._compute_row_log_densities(eta, values)

    def linearize_log_likelihood(self, fixed: Array, effects: Array, values: Values) -> Array:
        """Return terms whose sum has the gradient of the log-likelihood. Their values are arbitrary."""
        arrays = self.arrays
        if not arrays.matrix.sparse_indices:
            return self._compute_row_log_densities(self.compute_predictor(fixed, effects), values)
        coefficients = arrays.join_dense(fixed, effects), effects
        likelihood, constants = lax.stop_gradient((arrays.bind_likelihood(values), coefficients))
        gradients = sum_row_gradients(
            _differentiate_rows, arrays.matrix, likelihood, *constants, is_elementwise=likelihood.class_count == 1
        )
        total = sum(gradient @ x for gradient, x in zip(gradients, coefficients, strict=True))
        if self._has_noise_scale:
            total += self._compute_row_log_densities(compute_chain_predictor(arrays.matrix, *constants), values).sum()
        return jnp.asarray(total)

    @property
    def _has_noise_scale(self) -> bool:
        return self.arrays.latent_fields is not None and isinstance(self.arrays.likelihood, GaussianLikelihood)

    def _compute_row_log_densities(self, eta: Array, values: Values) -> Array:
        arrays = self.arrays
        if not (arrays.latent_fields and self._has_noise_scale):
            return _compute_log_density(arrays.bind_likelihood(values), eta)
        inverse_scale = arrays.latent_fields(values)["inverse_scale"]
        log_normalizer = arrays.latent_fields.row_weights * jnp.log(jnp.where(inverse_scale == 0, 1, inverse_scale))
        return _compute_log_density(arrays.likelihood, inverse_scale * eta) + log_normalizer

    def compute_fixed_log_prior(self, fixed: Array, effects: Array) -> list[Array]:
        dense = self.arrays.join_dense(fixed, effects)
        priors = self.arrays.fixed_priors
        return [_compute_log_density(prior.likelihood, dense @ prior.design + prior.base_predictor) for prior in priors]

    def compute_effects_log_prior(self, covariance: EffectCovariance, effects: Array) -> list[Array]:
        sites = zip(self.prior.noise_distributions, covariance.iterate_sites(effects), strict=True)
        return [compute_effect_log_density(factor, noise, site_effects) for noise, (factor, site_effects) in sites]


def _compute_log_density_change(likelihood: Likelihood, eta: Array, origin: Array) -> Array:
    """Integrate the derivative from `origin` to a nearby `eta` by Simpson's rule, which subtracts no large values."""
    origin_value, origin_derivative = likelihood.compute_log_density_and_derivative(origin)
    _, middle_derivative = likelihood.compute_log_density_and_derivative((origin + eta) / 2)
    _, derivative = likelihood.compute_log_density_and_derivative(eta)
    integral = (eta - origin) * (origin_derivative + 4 * middle_derivative + derivative) / 6
    difference = _compute_log_density(likelihood, eta) - origin_value
    return jnp.where(jnp.abs(eta - origin) < _MAX_INTEGRATED_CHANGE, integral, difference)


def _differentiate_rows(likelihood: Likelihood, eta: Array) -> Array:
    return likelihood.compute_log_density_and_derivative(eta)[1]


@jax.custom_jvp
def _compute_log_density(likelihood: Likelihood, eta: Array) -> Array:
    return likelihood.compute_log_density_and_derivative(eta)[0]


@_compute_log_density.defjvp
def _compute_log_density_jvp(
    primals: tuple[Likelihood, Array], tangents: tuple[Likelihood, Array]
) -> tuple[Array, Array]:
    """Use the family's own derivative, which is cheaper and more accurate than automatic differentiation."""
    likelihood, eta = primals
    value, derivative = likelihood.compute_log_density_and_derivative(eta)
    return value, derivative * tangents[1]
