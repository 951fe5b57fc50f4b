"""Extraction of the affine terms of a block from its factors, validated against their log-densities."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import ModelError, UnsupportedBlockError
from jaxgibbs.families.forms import (
    AugmentedForm,
    GaussianForm,
    GaussianLikelihood,
    SupportedForm,
)
from jaxgibbs.graph.coefficients import compute_affine_coefficients
from jaxgibbs.graph.infinities import may_be_infinite
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program, build_program, fold_constants
from jaxgibbs.kernels.gaussian.derivatives import compute_derivatives
from jaxgibbs.kernels.gaussian.terms import AffineTerm
from jaxgibbs.model import Factor

# The number of random points at which the terms are compared with NumPyro's log-density, and the relative tolerance.
_PROBE_COUNT = 3
_LOG_DENSITY_TOLERANCE = 1e-3
# NumPyro clamps probabilities, so rows of a non-Gaussian likelihood are compared only within these bounds.
_MAX_COMPARED_PREDICTOR = 3
_MIN_COMPARED_LOG_DENSITY = -7


def read_terms(
    layout: Layout, forms: Mapping[Factor, SupportedForm], values: Mapping[str, np.ndarray]
) -> list[AffineTerm]:
    """Extract the term of each factor that has rows, and validate it against the factor's log-density.

    Args:
        layout: The block's sites.
        forms: The factors that depend on them.
        values: Reference values of all sites, with zeros for the block's.

    Raises:
        UnsupportedBlockError: If a factor cannot be represented as a term.
        ModelError: If a constant predictor is not finite.
    """
    if not forms:
        return []
    fold_constants(form.inverse_scale for form in forms.values() if isinstance(form, GaussianForm))
    coefficients = compute_affine_coefficients([form.predictor for form in forms.values()], layout, values)
    terms = [
        _build_term(factor, form, design, offset, layout, values)
        for (factor, form), (design, offset) in zip(forms.items(), coefficients, strict=True)
    ]
    terms = [term for term in terms if len(term.design)]
    if terms:
        _validate_log_densities(terms, layout, values)
    return [_pool_equal_rows(term) for term in terms]


def _build_term(
    factor: Factor,
    form: SupportedForm,
    design: np.ndarray,
    offset: np.ndarray,
    layout: Layout,
    values: Mapping[str, np.ndarray],
) -> AffineTerm:
    offset_program = build_program(form.predictor) if form.predictor.inputs - set(layout.names) else None
    rows, likelihood = form.likelihood.pool_rows(np.arange(len(design)))
    fields_program = build_program(dict(form.latent_fields)) if form.latent_fields else None
    design = design if np.array_equal(rows, np.arange(len(design))) else design[rows]
    term = AffineTerm(factor, design, offset[rows].astype(float), likelihood, rows, offset_program, fields_program)
    if likelihood.class_count > 1 and np.isneginf(term.offset).any():
        raise UnsupportedBlockError(f"{factor.name}: some classes have a logit of -inf")
    if (offset_program or (form.latent_fields and isinstance(form, AugmentedForm))) and may_be_infinite(form.predictor):
        raise UnsupportedBlockError(f"{factor.name}: its predictor may be infinite")
    if not (np.isfinite(design.sum(0, dtype=float)).all() and (offset_program or np.isfinite(term.offset).all())):
        raise ModelError(
            f"The predictor of {factor.name} is NaN or infinite in a row whose value it makes impossible. "
            "Look for log(0) or a division by 0."
        )
    term = term.bind_values(values)
    if not all(np.isfinite(rows).all() for rows in [term.offset, *jax.tree.leaves(term.likelihood)]):
        raise UnsupportedBlockError(f"{factor.name}: it is singular where the other sites are 0 or 1")
    return term


def _pool_equal_rows(term: AffineTerm) -> AffineTerm:
    """Merge rows with the same predictor into one row of counts, if that at least halves the number of rows."""
    if isinstance(term.likelihood, GaussianLikelihood) or term.is_latent_dependent or term.likelihood.class_count > 1:
        return term
    row_count, column_count = term.design.shape
    projection = np.random.default_rng(0).normal(size=column_count) / (term.column_magnitudes + 1e-30)

    def hash_rows(term: AffineTerm) -> np.ndarray:
        # This sum gives equal results for equal rows, which a BLAS product does not guarantee.
        return term.offset + np.concatenate([(design * projection).sum(1) for _, design in term.iterate_chunks()])

    # If half of the rows were duplicates, a sample of this size would contain about 50 equal pairs.
    sample = np.random.default_rng(0).choice(row_count, min(row_count, 10 * math.isqrt(row_count)), replace=False)
    if len(np.unique(hash_rows(term.select_rows(sample, term.likelihood)))) == len(sample):
        return term
    _, first_rows, group_ids = np.unique(hash_rows(term), return_index=True, return_inverse=True)
    representatives = first_rows[group_ids]
    if (
        2 * len(first_rows) > row_count
        or any((term.design[representatives[rows]] != design).any() for rows, design in term.iterate_chunks())
        or (term.offset[representatives] != term.offset).any()
    ):
        return term
    pooled_groups, likelihood = term.likelihood.pool_rows(group_ids)
    return term.select_rows(first_rows[pooled_groups], likelihood)


def _validate_log_densities(terms: list[AffineTerm], layout: Layout, values: Mapping[str, np.ndarray]) -> None:
    """Raise UnsupportedBlockError unless each term's log-density equals NumPyro's up to a constant for each row."""
    magnitudes = np.max([term.column_magnitudes for term in terms], axis=0)
    points = np.random.default_rng(0).normal(size=(_PROBE_COUNT, layout.size))
    points = (points / np.maximum(magnitudes, 1) / max(layout.size, 1) ** 0.5).astype(jnp.result_type(float))
    program = build_program([term.factor.log_density for term in terms])
    log_densities = jax.device_get(_evaluate_log_densities(program, layout, points, values))
    for term, expected in zip(terms, log_densities, strict=True):
        if not _matches_log_density(term, points, expected.reshape(_PROBE_COUNT, -1)):
            raise UnsupportedBlockError(f"{term.factor.name}: its density is not what its form implies")


@np.errstate(invalid="ignore")
def _matches_log_density(term: AffineTerm, points: np.ndarray, expected: np.ndarray) -> bool:
    """Compare the term with the factor's log-density at `points`. `expected` has the shape [point, event]."""
    is_multivariate = len(term.factor.value.shape) > 0 and "scale_tril" in term.factor.parameters
    event_size = term.factor.parameters["scale_tril"].shape[-1] if is_multivariate else term.likelihood.class_count

    def sum_events(rows: np.ndarray) -> np.ndarray:
        return np.bincount(term.row_indices // event_size, rows, expected.shape[1])

    eta = term.compute_predictor(points)
    actual = np.stack([sum_events(compute_derivatives(term.likelihood, x)[0]) for x in eta])
    is_compared = sum_events((np.abs(eta) > _MAX_COMPARED_PREDICTOR).any(0) & (not term.is_gaussian)) == 0
    is_compared &= (expected > _MIN_COMPARED_LOG_DENSITY).all(0) | isinstance(term.likelihood, GaussianLikelihood)
    magnitude = 1 + np.abs(actual).max(0) + np.abs(expected).max(0)
    if not term.is_gaussian:  # The rounding error of a row of counts grows with its number of trials.
        magnitude += sum_events(np.abs(term.likelihood.compute_mean_precision(eta[0])))
    return not np.any((np.ptp(expected - actual, axis=0) > _LOG_DENSITY_TOLERANCE * magnitude) & is_compared)


@jit_low_optimization
def _evaluate_log_densities(
    program: Program, layout: Layout, points: Array, values: Mapping[str, Array]
) -> list[Array]:
    return jax.vmap(lambda point: program({**values, **layout.unflatten_vector(point)}))(points)
