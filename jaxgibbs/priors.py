"""Priors that `regress` accepts in addition to NumPyro's distributions.

`flat` is the improper uniform prior. The shrinkage priors apply to the coefficients of standardized columns.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.errors import ModelError

__all__ = ["Horseshoe", "Lasso", "SpikeAndSlab", "flat"]

flat = dist.ImproperUniform(dist.constraints.real, (), ())
"""The improper uniform prior on the real line."""


@dataclass(frozen=True)
class Shrinkage:
    """The base class of the shrinkage priors.

    Args:
        controls: The terms that are not penalized and keep their default priors.

    Raises:
        ModelError: If another argument is not a positive, finite number.
    """

    _: KW_ONLY
    controls: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "controls", (self.controls,) if isinstance(self.controls, str) else tuple(self.controls)
        )
        for name, value in vars(self).items():
            if name != "controls" and not (isinstance(value, Real) and 0 < float(value) < float("inf")):
                raise ModelError(f"{name} must be a positive number, not {value!r}.")

    def sample(self, coefficient_count: int, observation_count: float, noise_scale: float) -> Array:
        """Declare the NumPyro sites of this prior. The model that `regress` builds calls this method.

        Args:
            coefficient_count: The number of penalized coefficients.
            observation_count: The number of observations, or the sum of their frequency weights.
            noise_scale: The approximate standard deviation of one observation, on the scale of the linear predictor.

        Returns:
            The coefficients, of shape [coefficient_count].
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Horseshoe(Shrinkage):
    """The regularized horseshoe prior (Piironen and Vehtari 2017).

    Args:
        expected: The expected number of nonzero coefficients, which sets the prior of the global scale. It is capped
            at half of the number of coefficients.
        slab: The prior standard deviation of a coefficient that is not shrunk.
        controls: The terms that are not penalized and keep their default priors.

    Raises:
        ModelError: If `expected` or `slab` is not a positive, finite number.
    """

    expected: float = 5
    slab: float = 2.5

    def sample(self, coefficient_count: int, observation_count: float, noise_scale: float) -> Array:
        nonzero_count = min(self.expected, coefficient_count / 2)
        odds = nonzero_count / (coefficient_count - nonzero_count)
        global_scale = numpyro.sample("global scale", dist.HalfCauchy(odds * noise_scale / observation_count**0.5))
        scale = global_scale * numpyro.sample("local scale", dist.HalfCauchy().expand([coefficient_count]))
        standardized = numpyro.sample("standard", dist.Normal().expand([coefficient_count]))
        return standardized * (scale / jnp.sqrt(1 + (scale / self.slab) ** 2))


@dataclass(frozen=True)
class Lasso(Shrinkage):
    """The Bayesian lasso: Laplace priors with a shared, half-Cauchy scale (Park and Casella 2008).

    Args:
        scale: The scale of the half-Cauchy prior.
        controls: The terms that are not penalized and keep their default priors.

    Raises:
        ModelError: If `scale` is not a positive, finite number.
    """

    scale: float = 0.5

    def sample(self, coefficient_count: int, observation_count: float, noise_scale: float) -> Array:
        global_scale = numpyro.sample("global scale", dist.HalfCauchy(self.scale))
        return numpyro.sample("penalised", dist.Laplace(0.0, global_scale).expand([coefficient_count]))


@dataclass(frozen=True)
class SpikeAndSlab(Shrinkage):
    """A prior under which each coefficient is either exactly zero or normally distributed.

    Args:
        expected: The expected number of nonzero coefficients. It is capped at half of the number of coefficients.
        slab: The prior standard deviation of a nonzero coefficient.
        controls: The terms that are not penalized and keep their default priors.

    Raises:
        ModelError: If `expected` or `slab` is not a positive, finite number.
    """

    expected: float = 5
    slab: float = 1.0

    def sample(self, coefficient_count: int, observation_count: float, noise_scale: float) -> Array:
        inclusion_probability = min(self.expected / coefficient_count, 0.5)
        is_included = numpyro.sample("included", dist.Bernoulli(inclusion_probability).expand([coefficient_count]))
        return is_included * numpyro.sample("slab", dist.Normal(0.0, self.slab).expand([coefficient_count]))
