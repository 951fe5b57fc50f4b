"""The rule for Gamma, InverseGamma, Beta and Dirichlet sites whose children are all conjugate to the prior."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import PowerForm
from jaxgibbs.families.powers import build_power_forms
from jaxgibbs.graph.nodes import Node, find_ancestors
from jaxgibbs.graph.power import find_monomial_degree, is_copy
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.conjugate import ConjugateKernel
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.transforms import compute_reference_values


class _ConjugateFamily(NamedTuple):
    conditional_type: type
    degree: int  # The base of each factor's `PowerForm` must be a multiple of this power of the site.


_FAMILIES_BY_PRIOR: dict[type, _ConjugateFamily] = {
    dist.Gamma: _ConjugateFamily(dist.Gamma, 1),
    dist.Exponential: _ConjugateFamily(dist.Gamma, 1),
    dist.InverseGamma: _ConjugateFamily(dist.InverseGamma, -1),
    dist.Beta: _ConjugateFamily(dist.Beta, 1),
    dist.Dirichlet: _ConjugateFamily(dist.Dirichlet, 1),
}
# A conditional is compared with the model's density at points with these radii, in unconstrained coordinates.
_PROBE_RADII = (0.4, 1.0, 1.7)
_ABSOLUTE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-4


def build_conjugate_kernel(structure: Structure, site: str) -> ConjugateKernel:
    """Return an exact update of `site`, if every factor that depends on it is proved conjugate to its prior."""
    prior = structure.factors[site]
    factors = structure.get_dependent_factors([site])
    if prior.distribution_type not in _FAMILIES_BY_PRIOR or prior not in factors:
        raise UnsupportedBlockError(f"{site}: its prior is not a Gamma, InverseGamma, Beta or Dirichlet")
    family = _FAMILIES_BY_PRIOR[prior.distribution_type]
    value = structure.latents[site].value
    terms = [_trace_statistics(_find_conjugate_form(factor, site, family), value, family.degree) for factor in factors]
    statistics = trace_function(lambda terms: [sum(column) for column in zip(*terms, strict=True)], terms)
    return build_validated_kernel(ConjugateKernel, structure, site, family.conditional_type, build_program(statistics))


def build_validated_kernel[K: ConjugateKernel](
    kernel_type: type[K], structure: Structure, site: str, distribution_type: type, statistics: Program
) -> K:
    """Return a conjugate kernel, or reject it if the conditional of `statistics` contradicts the model's density."""
    factors = structure.get_dependent_factors([site])
    children = ", ".join(factor.name for factor in factors if factor.name != site)
    reason = distribution_type.__name__ + (f", given {children}" if children else "")
    row_count = sum(math.prod(factor.batch_shape) for factor in factors)
    kernel = kernel_type(site, distribution_type, statistics, reason, row_count)
    _validate_log_density(kernel, structure)
    return kernel


def _find_conjugate_form(factor: Factor, site: str, family: _ConjugateFamily) -> PowerForm:
    for form in build_power_forms(factor):
        if any(site in node.inputs for node in jax.tree.leaves(form._replace(base=None))):
            continue
        if family.conditional_type in (dist.Beta, dist.Dirichlet):
            is_conjugate = (
                is_copy(form.base, site, allow_independent_elements=True)
                and form.rate is None
                and (form.complement_exponent is None) == (family.conditional_type is dist.Dirichlet)
            )
        else:
            degree = find_monomial_degree(form.base, site, allow_independent_elements=True)
            is_conjugate = degree == family.degree and form.rate is not None
        if is_conjugate:
            return form
    raise UnsupportedBlockError(f"{factor.name}: it is not conjugate to the prior of {site}")


def _trace_statistics(form: PowerForm, value: Node, degree: int) -> list[Node]:
    """Return one factor's exponents, complement exponents and rates, summed for each element of the site.

    The base of each row is a * x^degree for one element x. At x = 1, its vector-Jacobian product therefore adds each
    row, times a * degree, to that element.
    """
    base = build_program(form.base)
    inputs = (node for node in find_ancestors([form.base]) if node.kind == "input")
    other_inputs = {node.name: node for node in inputs if node is not value}

    def compute_statistics(coefficients: PowerForm, other_values: Values) -> list[Array]:
        multiplier, pullback = jax.vjp(lambda x: base(other_values | {value.name: x}), jnp.ones(value.shape))

        def sum_by_element(rows: Array | None, divisor: Array | int) -> Array:
            if rows is None:
                return jnp.zeros(value.shape)
            return degree * pullback(jnp.where((rows == 0) | (multiplier == 0), 0, rows / divisor))[0]

        return [
            sum_by_element(coefficients.exponent, multiplier),
            sum_by_element(coefficients.complement_exponent, multiplier),
            sum_by_element(coefficients.rate, 1),
        ]

    return trace_function(compute_statistics, form._replace(base=None), other_inputs)


@np.errstate(all="ignore")
def _validate_log_density(kernel: ConjugateKernel, structure: Structure) -> None:
    """Reject the kernel unless its log-density differs from NumPyro's by a constant, at a few values of the site."""
    probes = [compute_reference_values(structure, radius) for radius in _PROBE_RADII]
    site_values = np.stack([probe[kernel.site] for probe in probes])
    densities = build_program([factor.log_density for factor in structure.get_dependent_factors(kernel.sites)])
    statistics, rows = jax.device_get(_evaluate_probes(kernel, densities, probes[0], site_values))
    expected = np.concatenate([x.reshape(len(probes), -1) for x in rows], axis=1, dtype=float)
    expected = expected[:, np.isfinite(expected).all(0)]  # Random discrete values can give a row probability 0.
    actual = np.array([kernel.compute_unnormalized_log_density(statistics, x.astype(float)) for x in site_values])
    tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * np.abs(expected).sum(1).max()
    if np.ptp(expected.sum(1) - actual) > tolerance:
        raise UnsupportedBlockError(f"{kernel.site}: its conjugate conditional contradicts the model's density")


@jit_low_optimization
def _evaluate_probes(
    kernel: ConjugateKernel, densities: Program, values: Values, site_values: Array
) -> tuple[list[Array], list[Array]]:
    return kernel.statistics(values), jax.lax.map(lambda x: densities(values | {kernel.site: x}), site_values)
