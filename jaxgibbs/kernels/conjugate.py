"""Exact draws of Gamma, InverseGamma, Beta and Dirichlet sites, for all elements in parallel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import xlog1py

from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import StatelessUpdate, Values
from jaxgibbs.model.censoring import constrain_positive, constrain_probability
from jaxgibbs.pytree import host_field, pytree, static
from jaxgibbs.random import log_gamma
from jaxgibbs.random.keys import split_key


@pytree
class ConjugateKernel(StatelessUpdate):
    """A draw of one site from its conjugate full conditional.

    Attributes:
        site: Name of the site.
        distribution_type: NumPyro class of the full conditional.
        statistics: Computes the sufficient statistics. For each element of the site, they are the sums of the
            exponents, the complement exponents and the rates of the `PowerForm`s that depend on it.
    """

    site: str = static()
    distribution_type: type = static()
    statistics: Program
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    title = "conjugate"

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def step(self, key: Array, values: Values, state: tuple[()]) -> tuple[Values, tuple[()]]:
        return values | {self.site: self.sample_site(key, values)}, state

    def get_kernel_fractions(self) -> dict[str, float]:
        return {"exact draw": 1.0}

    def build_conditional(self, values: Values) -> dist.Distribution:
        """Return the full conditional of the site, given the `values` of the other sites."""
        exponent, complement_exponent, rate = self.statistics(values)
        parameters = {
            dist.Gamma: (exponent + 1, rate),
            dist.InverseGamma: (exponent - 1, rate),
            dist.Beta: (exponent + 1, complement_exponent + 1),
            dist.Dirichlet: (exponent + 1,),
        }
        return self.distribution_type(*parameters[self.distribution_type], validate_args=False)

    def compute_unnormalized_log_density(self, statistics: Sequence[np.ndarray], value: np.ndarray) -> float:
        """Return the conditional log-density at `value`, up to a constant. This runs on the host."""
        exponent, complement_exponent, rate = statistics
        base = 1 / value if self.distribution_type is dist.InverseGamma else value
        return float(np.sum(exponent * np.log(base) + xlog1py(complement_exponent, -base) - rate * base))

    def sample_site(self, key: Array, values: Values) -> Array:
        """Draw from the full conditional. A draw beyond the floating-point range is censored.

        The draw is made on the log scale, because JAX's samplers underflow at small concentrations, and have
        rejection loops.
        """
        conditional = self.build_conditional(values)
        if isinstance(conditional, dist.Dirichlet):
            return constrain_positive(jax.nn.log_softmax(log_gamma(key, conditional.concentration)))
        if isinstance(conditional, dist.Beta):
            success_key, failure_key = split_key(key, 2)
            return constrain_probability(
                log_gamma(success_key, conditional.concentration1) - log_gamma(failure_key, conditional.concentration0)
            )
        assert isinstance(conditional, dist.Gamma | dist.InverseGamma)
        log_value = log_gamma(key, conditional.concentration) - jnp.log(conditional.rate)
        return constrain_positive(log_value if isinstance(conditional, dist.Gamma) else -log_value)
