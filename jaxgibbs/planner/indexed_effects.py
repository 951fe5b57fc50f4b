"""Recognition of the effects that enter a predictor by indexing, and of those that share a grouping factor."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.graph.dependencies import MAX_DEPENDENCY_COUNT, compute_dependency_pattern
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.kernels.multilevel.groupings import IndexedEffect
from jaxgibbs.planner.effects import Effect

# A grouping with at most this many levels gets dense columns.
_MAX_ALWAYS_DENSE_LEVELS = 8
# So does one with at most this many levels if a finer grouping is nested in it: updated separately, they mix slowly.
_MAX_NESTING_DENSE_LEVELS = 64
# A grouping counts as nested if more than this fraction of the rows are in their group's most common parent.
_MIN_NESTED_FRACTION = 0.7
# A site cannot be eliminated if a row reads it through several indices. It gets dense columns up to this design size.
_MAX_OVERLAPPING_DENSE_ELEMENTS = 2**20


def find_groupings(
    predictor: Node, effects: Mapping[str, Effect], values: Mapping[str, np.ndarray]
) -> list[list[IndexedEffect]]:
    """Return the groupings to eliminate, largest first. Each is a list of terms, such as an intercept and slopes."""
    site_groupings = [
        terms for site, effect in effects.items() for terms in _split_site(predictor, site, effect.block_size, values)
    ]
    site_groupings.sort(key=lambda terms: -len(terms[0].element_indices))
    first_terms = [terms[0] for terms in site_groupings]
    dense_sites = {term.site for term in first_terms if _prefers_dense_columns(term, first_terms)}
    groupings: list[list[IndexedEffect]] = []
    for terms in (terms for terms in site_groupings if terms[0].site not in dense_sites):
        for grouping in groupings:
            if _have_same_groups(grouping[0], terms[0]) and len(grouping) + len(terms) <= MAX_DEPENDENCY_COUNT:
                grouping.extend(terms)
                break
        else:
            groupings.append(terms)
    return groupings


def _have_same_groups(first: IndexedEffect, second: IndexedEffect) -> bool:
    has_same_levels = len(first.element_indices) == len(second.element_indices)
    return has_same_levels and np.array_equal(first.group_ids, second.group_ids)


def _prefers_dense_columns(term: IndexedEffect, all_terms: list[IndexedEffect]) -> bool:
    level_count = len(term.element_indices)
    if not _MAX_ALWAYS_DENSE_LEVELS < level_count <= _MAX_NESTING_DENSE_LEVELS:
        return level_count <= _MAX_ALWAYS_DENSE_LEVELS
    for fine_ids in (other.group_ids for other in all_terms if len(other.element_indices) > level_count):
        counts = np.bincount(fine_ids * level_count + term.group_ids, minlength=(fine_ids.max() + 1) * level_count)
        if counts.reshape(-1, level_count).max(1).sum() > _MIN_NESTED_FRACTION * len(fine_ids):
            return True
    return False


def _split_site(
    predictor: Node, site: str, block_size: int, values: Mapping[str, np.ndarray]
) -> list[list[IndexedEffect]]:
    """Split a site into lists of terms that share their groups. The result is empty if the site is not indexed."""
    value = values[site]
    pattern = compute_dependency_pattern(predictor, site) if value.size > _MAX_ALWAYS_DENSE_LEVELS else None
    if pattern is None:
        return []
    pattern = pattern.reshape(-1, pattern.shape[-1])  # [row, dependency]: indices of elements, or -1
    indices = np.arange(value.size)
    program = build_program(predictor)

    def differentiate_along(mask: np.ndarray) -> np.ndarray:
        tangent = mask.reshape(value.shape).astype(value.dtype)
        return np.asarray(_differentiate_predictor(program, dict(values), {site: tangent}), float).ravel()

    def build_term(element_indices: np.ndarray, group_ids: np.ndarray) -> IndexedEffect:
        return IndexedEffect(site, element_indices, group_ids, differentiate_along(np.isin(indices, element_indices)))

    # Candidate arrangements of the elements as [term, group]: by blocks, or else along either axis of a matrix.
    tables = [indices.reshape(-1, block_size).T]
    if block_size == 1 and value.ndim > 1:
        tables = [indices.reshape(-1, value.shape[-1]).T, indices.reshape(value.shape[0], -1), *tables]
    unpadded = np.where(pattern < 0, np.maximum(pattern[:, :1], 0), pattern)
    for table in (table for table in tables if len(table) <= MAX_DEPENDENCY_COUNT):
        row_groups = np.argsort(table, None)[unpadded] % table.shape[1]
        if not np.ptp(row_groups, axis=1).any():
            return [[build_term(element_indices, row_groups[:, 0]) for element_indices in table]]

    # The site may also be a concatenation of groupings, one for each column of the pattern.
    grouping_ids = np.zeros(value.size, int)
    for index, column in enumerate(pattern.T):
        grouping_ids[column[column >= 0]] = index
    if block_size > 1:
        return []
    if any(np.any(grouping_ids[x[x >= 0]] != index) for index, x in enumerate(pattern.T)):
        if len(pattern) * value.size <= _MAX_OVERLAPPING_DENSE_ELEMENTS:
            return []
        coefficients = _compute_overlapping_coefficients(pattern, value.size, differentiate_along)
        return [[IndexedEffect(site, indices, *term)] for term in zip(unpadded.T, coefficients.T, strict=True)]
    parts = [np.flatnonzero(grouping_ids == index) for index in range(pattern.shape[1])]
    return [
        [build_term(element_indices, np.searchsorted(element_indices, np.maximum(column, element_indices[0])))]
        for element_indices, column in zip(parts, pattern.T, strict=True)
    ]


def _compute_overlapping_coefficients(
    pattern: np.ndarray, element_count: int, differentiate_along: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the coefficient of each entry of `pattern`, where an element may occur in several of its columns.

    The derivative along a random subset of the elements gives the coefficient in each row that reads only one of them.
    """
    rng = np.random.default_rng(0)
    coefficients = np.zeros(pattern.shape)
    is_pending = pattern >= 0
    while is_pending.any():
        mask = rng.random(element_count) < 1 / pattern.shape[1]
        is_selected = mask[pattern] & (pattern >= 0)
        rows, columns = np.nonzero(is_pending & is_selected & (is_selected.sum(1, keepdims=True) == 1))
        coefficients[rows, columns] = differentiate_along(mask)[rows]
        is_pending[rows, columns] = False
    return coefficients


def find_overlapping_site(groupings: list[list[IndexedEffect]]) -> str | None:
    """Return a site with an element in several groupings, as in `skill[winner] - skill[loser]`, if there is one."""
    terms = [term for grouping in groupings for term in grouping]
    for site in dict.fromkeys(term.site for term in terms):
        if np.bincount(np.concatenate([term.element_indices for term in terms if term.site == site])).max() > 1:
            return site
    return None


@jit_low_optimization
def _differentiate_predictor(program: Program, values: dict[str, Array], tangents: dict[str, Array]) -> Array:
    """Return the derivative of an affine predictor along `tangents`, which also serve as the point of evaluation."""
    return jax.jvp(lambda sites: program(values | sites), (tangents,), (tangents,))[1]
