"""The densities of the gamma, beta and Dirichlet conjugate pairs, each written as powers of one argument."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.forms import PowerForm
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor

# Each function takes the value and the named parameters, and returns every way to write the density as a PowerForm.
_FORM_BUILDERS: dict[type, Callable[..., list[PowerForm]]] = {
    dist.Gamma: lambda x, concentration, rate: [
        PowerForm(x, concentration - 1, rate=rate),
        PowerForm(rate, concentration, rate=x),
    ],
    dist.InverseGamma: lambda x, concentration, rate: [
        PowerForm(1 / x, concentration + 1, rate=rate),
        PowerForm(rate, concentration, rate=1 / x),
    ],
    dist.Exponential: lambda x, rate: [PowerForm(x, 0, rate=rate), PowerForm(rate, 1, rate=x)],
    dist.Poisson: lambda x, rate: [PowerForm(rate, x, rate=1)],
    dist.Normal: lambda x, loc, scale: [PowerForm(scale**-2, 0.5, rate=(x - loc) ** 2 / 2)],
    dist.Beta: lambda x, concentration1, concentration0: [PowerForm(x, concentration1 - 1, concentration0 - 1)],
    dist.BernoulliProbs: lambda x, probs: [PowerForm(probs, x, 1 - x)],
    dist.BinomialProbs: lambda x, probs, total_count: [PowerForm(probs, x, total_count - x)],
    dist.NegativeBinomialProbs: lambda x, probs, total_count: [PowerForm(probs, x, total_count)],
    dist.Dirichlet: lambda x, concentration: [PowerForm(x, concentration - 1)],
    dist.CategoricalProbs: lambda x, probs: [PowerForm(probs, jax.nn.one_hot(x.astype(int), probs.shape[-1]))],
    dist.MultinomialProbs: lambda x, probs, total_count=None: [PowerForm(probs, x)],
}
_TYPES_WITH_CATEGORY_AXIS = dist.Dirichlet, dist.CategoricalProbs, dist.MultinomialProbs


def has_power_forms(factor: Factor) -> bool:
    """Return whether the factor's distribution can take part in a gamma, beta or Dirichlet conjugate pair."""
    return factor.distribution_type in _FORM_BUILDERS


def build_power_forms(factor: Factor) -> list[PowerForm]:
    """Return each way to write the factor as a `PowerForm`, whose fields are nodes of one shape.

    The coefficients include the factor's weights. In a masked row they are 0, and the base may be invalid.
    """
    if not has_power_forms(factor):
        return []

    def compute_forms(value: Array, parameters: dict[str, Array], mask: Array, weight: Array) -> list[PowerForm]:
        build_forms = _FORM_BUILDERS[factor.distribution_type]
        forms = build_forms(value.astype(float), **{name: x.astype(float) for name, x in parameters.items()})
        shape = factor.batch_shape
        if factor.distribution_type in _TYPES_WITH_CATEGORY_AXIS:
            shape = (*shape, forms[0].base.shape[-1])
            mask = mask[..., None]
            weight = weight[..., None]

        def apply_weight(coefficient: Array) -> Array:
            return jnp.broadcast_to(jnp.where(mask, weight * coefficient, 0.0), shape)

        return [PowerForm(jnp.broadcast_to(form.base, shape), *jax.tree.map(apply_weight, form[1:])) for form in forms]

    return trace_function(compute_forms, factor.value, factor.parameters, factor.mask, factor.weight)
