"""The rule for discrete elements that form Markov chains."""

import numpy as np
from scipy import sparse

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.graph.components import build_adjacency_matrix, compute_row_segment_ids
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.kernels.discrete.ffbs import FFBSKernel
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.planner.markov_blanket import MarkovBlanket, collapse_constant

_MAX_STATE_COUNT = 64  # of one element; a step costs the square of this
_MAX_ENUMERATED_STATES = 8  # A chain with at most this many joint states is enumerated instead.
_COST_PER_TRANSITION = 4  # for each pair of states, in the units of `Update.cost_per_step`


def build_ffbs_kernel(blanket: MarkovBlanket) -> FFBSKernel:
    """Return a forward-filtering backward-sampling update, if the dependency graph is a union of paths."""
    names = ", ".join(blanket.layout.names)
    element_count = blanket.layout.size
    max_joint_states = blanket.count_joint_states(blanket.component_ids).max()
    if np.bincount(blanket.component_ids).max() <= 2 or max_joint_states <= _MAX_ENUMERATED_STATES:
        raise UnsupportedBlockError(f"{names}: the connected elements are few enough to enumerate")
    arities = [(table >= 0).sum(1).max() for table in blanket.dependencies]
    if max(arities) > 2:
        raise UnsupportedBlockError(f"{names}: a row depends on more than two elements")
    state_count = int(blanket.radices[0])
    if np.ptp(blanket.radices) or state_count > _MAX_STATE_COUNT:
        raise UnsupportedBlockError(f"{names}: the elements need equal numbers of states, at most {_MAX_STATE_COUNT}")
    paths = _find_paths(build_adjacency_matrix(blanket.dependencies, element_count))
    if sum(map(len, paths)) < element_count:
        raise UnsupportedBlockError(f"{names}: the dependency graph has a cycle or a branch")
    grid = _pack_paths(paths, element_count)
    grid_indices = np.argsort(grid, None)[:element_count]

    def collect_terms(*, is_pairwise: bool) -> tuple[Program, tuple[Segments, ...]]:
        indices = [i for i, arity in enumerate(arities) if (arity == 2) == is_pairwise]
        # The grid index increases with time, so a row's largest index belongs to its later element.
        row_indices = [np.maximum(compute_row_segment_ids(blanket.dependencies[i], grid_indices), 0) for i in indices]
        segments = tuple(Segments.from_ids(grid.ravel()[x], element_count) for x in row_indices)
        return build_program([blanket.terms[i] for i in indices]), segments

    unary_terms, unary_segments = collect_terms(is_pairwise=False)
    pairwise_terms, pairwise_segments = collect_terms(is_pairwise=True)
    step_count, column_count = grid.shape
    description = f"{state_count} states, {len(paths):,} of up to {step_count:,} steps"
    return FFBSKernel(
        layout=blanket.layout,
        unary_terms=unary_terms,
        pairwise_terms=pairwise_terms,
        unary_segments=unary_segments,
        pairwise_segments=pairwise_segments,
        low=collapse_constant(blanket.low),
        is_odd=grid_indices // column_count % 2 == 1,
        grid=grid,
        grid_indices=grid_indices,
        state_count=state_count,
        row_count=blanket.row_count,
        latents=blanket.latents,
        reason=f"forward filtering, backward sampling; {description}",
        cost_per_step=state_count**2 * (blanket.row_count + _COST_PER_TRANSITION * element_count),
    )


def _find_paths(adjacency: sparse.csr_array) -> list[list[int]]:
    """Return the vertices of each component that is a path, in order. Return none if any degree exceeds 2."""
    degrees = np.diff(adjacency.indptr)
    if degrees.max() > 2:
        return []
    is_visited = np.zeros(len(degrees), bool)
    paths = []
    for endpoint in np.flatnonzero(degrees < 2):
        path = []
        frontier = [endpoint]
        while frontier := [x for x in frontier if not is_visited[x]]:
            vertex = frontier[0]
            is_visited[vertex] = True
            path.append(int(vertex))
            frontier = list(adjacency.indices[adjacency.indptr[vertex] : adjacency.indptr[vertex + 1]])
        if path:
            paths.append(path)
    return paths


def _pack_paths(paths: list[list[int]], padding: int) -> np.ndarray:
    """Return a [time, column] grid as long as the longest path, whose columns hold the paths end to end."""
    length = max(map(len, paths))
    columns: list[list[int]] = [[]]
    for path in sorted(paths, key=len, reverse=True):
        if len(columns[-1]) + len(path) > length:
            columns.append([])
        columns[-1] += path
    return np.array([column + [padding] * (length - len(column)) for column in columns], np.int32).T
