"""Checking that a model's prior integrates to 1, without which it has no marginal likelihood."""

from collections.abc import Collection, Mapping

import numpy as np
import numpyro.distributions as dist

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.rewriting import substitute_nodes
from jaxgibbs.kernels.custom import KEY_INPUT
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.compound import MIXTURE_TYPES
from jaxgibbs.posterior.fitted_model import FittedModel
from jaxgibbs.posterior.simulation import evaluate_program_batch, map_draws_to_array

# The quadrature points are a fitted draw plus these offsets, in unconstrained space. They span 1e-8 to 5e6.
_QUADRATURE_OFFSETS = 1e-6 * np.sinh(np.linspace(-30, 30, 6001))
_MASS_TOLERANCE = 0.02
_MIN_TRUNCATED_DENSITY = 1e-6  # A density that endpoints above this value was cut off by overflow, and did not decay.


def check_normalized_prior(
    fitted_model: FittedModel, values: Mapping[str, np.ndarray], likelihood_factors: Collection[str]
) -> None:
    """Raise ModelError unless every latent site is continuous and the joint prior is normalized.

    Args:
        fitted_model: The model.
        values: One draw of the latent sites.
        likelihood_factors: Sites without data, such as those of `numpyro.factor`, that are part of the likelihood.
    """
    structure = fitted_model.structure
    for name, latent in structure.latents.items():
        factor = structure.factors[name]
        if latent.is_discrete:
            raise ModelError(f"The marginal likelihood needs continuous sites, but {name} is discrete. Sum it out.")
        if issubclass(factor.distribution_type, dist.ImproperUniform):
            raise ModelError(f"{name} has an improper prior, so the marginal likelihood is not defined.")
        if not factor.is_unmasked_and_unweighted:
            raise ModelError(
                f"The prior of {name} is masked or scaled, so it is not normalized and the marginal likelihood is not "
                "defined."
            )
        if not _is_library_density(factor) and not _is_normalized(fitted_model, factor, values):
            raise ModelError(f"The prior of {name} does not integrate to 1, so the marginal likelihood is not defined.")
    _check_factor_sites(structure, likelihood_factors)


def _check_factor_sites(structure: Structure, likelihood_factors: Collection[str]) -> None:
    observed = [factor for factor in structure.factors.values() if factor.is_observed]
    if unknown := set(likelihood_factors) - {factor.name for factor in observed}:
        raise ModelError(f"likelihood_factors names {min(unknown)}, which is not a factor or an observed site.")
    observed = [factor for factor in observed if factor.inputs]
    without_data = [factor.name for factor in observed if factor.distribution_type is dist.Unit or factor.value.inputs]
    if len(observed) > 1 and (unclassified := [name for name in without_data if name not in likelihood_factors]):
        raise ModelError(
            f"The term {unclassified[0]} holds no data. As part of the prior it would leave the prior unnormalized, "
            f"and the marginal likelihood undefined. If it is part of the likelihood, pass "
            f"likelihood_factors={without_data!r}."
        )


def _is_library_density(factor: Factor) -> bool:
    """Return whether the class guarantees normalization. A transform's base distribution may be of any class."""
    if factor.distribution_type in MIXTURE_TYPES:
        return all(part.is_unmasked_and_unweighted and _is_library_density(part) for part in factor.inner_factors)
    is_library_class = factor.distribution_type.__module__.startswith(("numpyro.", "jaxgibbs."))
    return is_library_class and factor.distribution_type not in (dist.TransformedDistribution, dist.ImproperUniform)


def _is_normalized(fitted_model: FittedModel, factor: Factor, values: Mapping[str, np.ndarray]) -> bool:
    """Integrate a density of scalars by quadrature. A density of vectors is accepted if it has a sampler."""
    latent = fitted_model.structure.latents[factor.name]
    has_sampler = fitted_model.model.trace_prior_draw(fitted_model.structure, factor.name, KEY_INPUT) is not None
    is_scalar = factor.batch_shape == latent.value.shape == latent.unconstrained.shape == latent.log_jacobian.shape
    pattern = compute_dependency_pattern(factor.log_density, factor.name) if is_scalar else None
    if pattern is None or pattern.shape[-1] > 1:
        return has_sampler
    log_prior = substitute_nodes(factor.log_density, {latent.value: latent.constrained})
    integrand = build_program((log_prior, latent.log_jacobian))
    single_draw = {name: x[None] for name, x in values.items()}
    center = np.asarray(evaluate_program_batch(build_program(latent.unconstrained_from_value), single_draw))[0]
    points = np.add.outer(_QUADRATURE_OFFSETS, center).astype(center.dtype)
    inputs = {
        name: np.broadcast_to(x, (1, len(points), *x.shape)) for name, x in values.items() if name in factor.inputs
    }
    inputs[latent.unconstrained.name] = points[None]
    log_density = map_draws_to_array(lambda x: np.add(*evaluate_program_batch(integrand, x)), inputs, center.size)[0]
    density = np.exp(np.nan_to_num(log_density.astype(float), nan=-np.inf, posinf=-np.inf))
    mass = np.trapezoid(density, points.astype(float), axis=0)
    if np.all(np.abs(mass - 1) < _MASS_TOLERANCE):
        return True
    # A heavy tail may have mass beyond the range of floating-point numbers.
    is_positive = density > 0
    endpoints = np.stack([is_positive.argmax(0), len(points) - 1 - is_positive[::-1].argmax(0)])
    has_truncated_tail = np.take_along_axis(density, endpoints, 0).max(0) > _MIN_TRUNCATED_DENSITY
    return has_sampler and bool(np.all((np.abs(mass - 1) < _MASS_TOLERANCE) | ((mass < 1) & has_truncated_tail)))
