"""The reduction of a linear regression with an unknown noise scale to p + 1 rows, where p counts its coefficients.

The QR factorization of the design X and the offset o gives |X x + o|^2 = |R x + c|^2 + RSS, where RSS is the residual
sum of squares. The first p rows are R x + c. The last row represents RSS, and its weight is the remaining row count.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.families.forms import GaussianForm
from jaxgibbs.graph.affine import analyze_affine
from jaxgibbs.graph.nodes import strip_broadcasts
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.factors import build_factor
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.limits import check_dense_size
from jaxgibbs.planner.terms import read_terms

# A regression with fewer rows than either limit gains too little from the reduction.
_MIN_ROW_COUNT = 128
_MIN_ROWS_PER_COLUMN = 4
_MIN_RELATIVE_RESIDUAL = 1e-6  # A smaller residual norm, relative to the outcome, counts as an exact fit.
_MIN_SINGULAR_VALUE = 1e-5  # of a design with normalized columns that counts as having full rank


def reduce_to_sufficient_rows(structure: Structure) -> Structure:
    """Return a structure with the same posterior and fewer rows. Its log-density differs by a constant."""
    factors = {name: _reduce_factor(structure, factor) or factor for name, factor in structure.factors.items()}
    return replace(structure, factors=factors)


def _reduce_factor(structure: Structure, factor: Factor) -> Factor | None:
    if factor.distribution_type is not dist.Normal or not factor.is_observed or factor.mask.inputs:
        return None
    form = families.analyze_factor(factor).form
    scale = strip_broadcasts(factor.parameters["scale"])
    if not isinstance(form, GaussianForm) or not scale.inputs or math.prod(scale.shape) != 1:
        return None
    sites = [site for site in structure.latents if site in form.predictor.inputs]
    priors = [structure.factors[site] for site in sites]
    layout = structure.make_layout(sites)
    # A model with group effects keeps its rows, because their sparsity makes the effects fast to draw.
    are_fixed_effects = all(structure.latents[x.name].is_real and x.inputs <= {x.name} for x in priors)
    min_row_count = max(_MIN_ROW_COUNT, _MIN_ROWS_PER_COLUMN * layout.size)
    if not are_fixed_effects or not layout.size or math.prod(factor.batch_shape) < min_row_count:
        return None
    if scale.inputs & set(sites) or analyze_affine(form.predictor, set(sites)).rejection_reason:
        return None
    try:
        check_dense_size(layout, [factor])
        terms = read_terms(layout, {factor: form}, compute_reference_values(structure))
    except UnsupportedBlockError:
        return None

    upper, total_weight = _factorize_rows(factor, terms, layout.size)
    residual_weight = total_weight - layout.size
    residual_norm = abs(upper[-1, -1])
    if residual_weight < 1 or residual_norm <= _MIN_RELATIVE_RESIDUAL * np.abs(upper[:, -1]).max():
        return None
    has_proper_priors = all(prior.inputs and prior.is_unmasked_and_unweighted for prior in priors)
    if not has_proper_priors and _is_nearly_singular(upper[:-1, :-1]):
        return None  # The check of propriety needs the original rows.
    residual_sd = residual_norm / residual_weight**0.5
    observations = np.r_[-upper[:-1, -1], residual_sd]
    weights = np.r_[np.ones(layout.size), residual_weight]

    def build_reduced_factor(values: dict[str, Array], scale: Array) -> Factor:
        scale = scale.reshape(())
        distribution = dist.Normal(upper[:, :-1] @ layout.flatten_values(values), scale, validate_args=False)
        reduced = build_factor(factor.name, distribution, observations, weights, True)
        # The last row's terms nearly cancel when scale is near residual_sd, so cancel them before applying the weight.
        excess = (residual_sd - scale) / scale
        log_ratio = jnp.where(excess > -0.5, jnp.log1p(jnp.maximum(excess, -0.5)), jnp.log(residual_sd / scale))
        last_row = residual_weight * (log_ratio - excess - excess**2 / 2)
        return replace(reduced, log_density=jnp.r_[reduced.log_density[:-1], last_row])  # type: ignore[arg-type, index]

    return trace_function(build_reduced_factor, {site: structure.latents[site].value for site in sites}, scale)


def _factorize_rows(factor: Factor, terms: list[AffineTerm], column_count: int) -> tuple[np.ndarray, float]:
    """Return R from the QR factorization of the weighted [design, offset], and the sum of the row weights."""
    all_weights = np.broadcast_to(evaluate_constant(factor.weight), factor.batch_shape).ravel()
    upper = np.zeros((column_count + 1, column_count + 1))
    total_weight = 0.0
    for term in terms:
        weights = all_weights[term.row_indices].astype(float)
        for rows, design in term.iterate_chunks():
            chunk = np.c_[design, term.offset[rows]] * weights[rows, None] ** 0.5
            upper = np.asarray(np.linalg.qr(np.r_[upper, chunk], "r"))
        total_weight += weights.sum()
    return upper, total_weight


def _is_nearly_singular(upper: np.ndarray) -> bool:
    normalized = upper / (np.linalg.norm(upper, axis=0) + 1e-300)
    return bool(np.linalg.svd(normalized, compute_uv=False)[-1] < _MIN_SINGULAR_VALUE)
