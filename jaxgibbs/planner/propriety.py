"""Detection of posteriors that are improper because of flat priors.

A log-concave density is integrable unless it stays bounded away from zero along some ray.
"""

from dataclasses import replace

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.families.forms import GaussianLikelihood
from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.gaussian.terms import AffineTerm, WeightedTerm, sum_quadratics
from jaxgibbs.linalg.dense import compute_whitening_matrix

# The linear program starts with about this many rows as constraints, and adds at most as many in each round.
_CONSTRAINTS_PER_ROUND = 1000
# Its tolerances, for rows of unit length: a smaller objective counts as 0, and a smaller violation is ignored.
_MIN_OBJECTIVE = 1e-6
_MAX_VIOLATION = 1e-7


def check_propriety(terms: list[AffineTerm], layout: Layout, cause: str = "the data do not identify it") -> None:
    """Raise ModelError if the product of `terms` is not integrable over the sites in `layout`.

    `cause` is the explanation in the message if there is a direction that changes no predictor.
    """
    if _is_identified_by_priors(terms, layout.size):
        return
    contrasts = [term.likelihood.build_contrasts(term.design) for term in terms]
    terms = [
        replace(term, design=design, likelihood=likelihood)
        for term, (design, likelihood) in zip(terms, contrasts, strict=True)
    ]
    direction = _find_flat_direction(terms, layout.size)
    if direction is None:
        direction = _find_separating_direction(terms, layout.size)
        cause = "the outcomes are separated along it, or one never occurs"
    if direction is not None:
        magnitudes = np.max([np.full(layout.size, 1e-30), *(term.column_magnitudes for term in terms)], axis=0)
        contributions = layout.unflatten_vector(np.abs(direction) * magnitudes)
        site = max(contributions, key=lambda name: contributions[name].max(initial=0))
        index = [int(i) for i in np.unravel_index(contributions[site].argmax(), contributions[site].shape)]
        raise ModelError(
            f"The posterior is improper: {site}{index or ''} has a flat prior, and {cause}. Give it a proper prior."
        )


def _is_identified_by_priors(terms: list[AffineTerm], column_count: int) -> bool:
    """Test a fast sufficient condition: the Gaussian rows contain a triangular system, up to permutations."""
    patterns = [term.design != 0 for term in terms if isinstance(term.likelihood, GaussianLikelihood)]
    pattern = np.vstack([np.zeros((0, column_count), bool), *patterns])
    is_identified = np.zeros(column_count, bool)
    while True:
        extended = pattern[(pattern & ~is_identified).sum(1) == 1].any(0) | is_identified
        if extended.all() or (extended == is_identified).all():
            return bool(extended.all())
        is_identified = extended


def _compute_gram(terms: list[AffineTerm], basis: np.ndarray) -> np.ndarray:
    return sum_quadratics([WeightedTerm(term, *np.ones((2, len(term.design)))) for term in terms], basis).precision


def _find_flat_direction(terms: list[AffineTerm], column_count: int) -> np.ndarray | None:
    """Return a direction that changes no predictor by more than the rounding error of the design, if there is one."""
    gram = _compute_gram(terms, np.eye(column_count))
    column_norms = np.sqrt(np.diag(gram))
    if not column_norms.all():
        return (column_norms == 0).astype(float)
    basis = compute_whitening_matrix(gram)
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_gram(terms, basis))
    directions = basis @ eigenvectors
    relative_changes = np.sqrt(np.maximum(eigenvalues, 0)) / np.linalg.norm(directions * column_norms[:, None], axis=0)
    rounding_error = max(2 * np.finfo(terms[0].design.dtype).eps, 1e-12)
    return directions[:, relative_changes.argmin()] if relative_changes.min() < rounding_error else None


def _find_separating_direction(terms: list[AffineTerm], column_count: int) -> np.ndarray | None:
    """Return a direction in which no row's density decays, by a linear program with constraint generation."""
    from scipy.optimize import linprog  # This import is slow and rarely needed.

    basis = compute_whitening_matrix(_compute_gram(terms, np.eye(column_count)))
    parts = []
    for term in terms:
        decays_below, decays_above = term.likelihood.get_tail_decay_masks()
        parts += [term.design[decays_below] @ basis, -term.design[decays_above] @ basis]
    constraints = np.vstack(parts)
    constraints /= np.maximum(np.linalg.norm(constraints, axis=1, keepdims=True), 1e-300)
    active = np.arange(0, len(constraints), max(1, len(constraints) // _CONSTRAINTS_PER_ROUND))
    while True:
        result = linprog(-constraints.sum(0), A_ub=-constraints[active], b_ub=np.zeros(len(active)), bounds=(-1, 1))
        if np.abs(result.x).max() < 0.5 or -result.fun < _MIN_OBJECTIVE:  # An optimal ray would reach a bound.
            return None
        margins = constraints @ result.x
        violated = np.setdiff1d(np.flatnonzero(margins < -_MAX_VIOLATION), active)
        if not len(violated):
            return basis @ result.x
        active = np.r_[active, violated[np.argsort(margins[violated])[:_CONSTRAINTS_PER_ROUND]]]
