"""The general rule for discrete sites: partition their elements into blocks, and color the blocks."""

import math
from collections.abc import Mapping

import jax
import numpy as np
from scipy import sparse

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.components import (
    build_adjacency_matrix,
    compute_ranks_within_groups,
    compute_row_segment_ids,
    label_connected_components,
)
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.rewriting import distribute_over_select
from jaxgibbs.kernels.discrete.enumeration import SPACING_BASE, ColorClass, EnumerationKernel, MixedRadixCode
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.model.structure import UNBOUNDED
from jaxgibbs.planner.constraints import find_constraint_rows
from jaxgibbs.planner.markov_blanket import CHEAP_STATE_COUNT, MarkovBlanket, collapse_constant

# A block has up to this many joint states if constraints require it, or if states times rows is within the next limit.
_MAX_STATE_COUNT = 4096
_MAX_OPTIONAL_EVALUATIONS = 2**20
_MAX_SEGMENT_IDS = 2**26  # colors times rows, since each color stores the block of every row
# The number of candidates for an element whose support is too large to enumerate.
_WINDOW_SIZE = 64
_UNBOUNDED_WINDOW_SIZE = 16
_UNBOUNDED_SPACING_COUNT = 5


def build_enumeration_kernel(blanket: MarkovBlanket, reference_values: Mapping[str, np.ndarray]) -> EnumerationKernel:
    """Return a chromatic Gibbs update of the sites of `blanket`.

    Raises:
        ModelError: If constraints require too large a block, or if the blocks need too many colors.
    """
    layout = blanket.layout
    block_ids = _partition_elements(blanket, reference_values)
    state_counts = blanket.count_joint_states(block_ids)
    block_count = len(state_counts)
    has_joint_blocks = block_count < layout.size
    candidate_count = int(state_counts.max())
    spacing_count = 0
    description = f"{candidate_count:,} {'joint ' * has_joint_blocks}states"
    if has_joint_blocks and candidate_count > _MAX_STATE_COUNT:
        raise ModelError(
            f"Zero probabilities link {np.bincount(block_ids).max():,} elements of {', '.join(layout.names)}, with "
            f"over {_MAX_STATE_COUNT:,} joint states. Updating them one at a time could miss some states. "
            "Use jg.Network, or marginalize a site."
        )
    if not has_joint_blocks and not _is_enumeration_cheap(blanket) and candidate_count > CHEAP_STATE_COUNT:
        is_unbounded = candidate_count >= UNBOUNDED / 2
        covering_count = math.ceil(math.log(candidate_count / _WINDOW_SIZE, SPACING_BASE)) + 1
        spacing_count = _UNBOUNDED_SPACING_COUNT if is_unbounded else covering_count
        candidate_count = _UNBOUNDED_WINDOW_SIZE if is_unbounded else _WINDOW_SIZE
        state_counts = np.full(block_count, _WINDOW_SIZE)
        description = f"windows of {candidate_count} values"

    color_classes = _build_color_classes(blanket, block_ids, state_counts)
    color_count = len(color_classes)
    if block_count > 1:
        description += f", {block_count:,} in parallel" if color_count == 1 else f", in {color_count:,} colors"
    # A change point then needs each segment's log-densities once, and not once for every candidate.
    terms = [distribute_over_select(x, set(layout.names)) if candidate_count > 2 else x for x in blanket.terms]
    return EnumerationKernel(
        layout=layout,
        terms=build_program(terms),
        codes=_build_codes(blanket, block_ids),
        colors=jax.tree.map(lambda *x: np.stack(x), *color_classes),
        candidate_count=candidate_count,
        spacing_count=spacing_count,
        row_count=blanket.row_count,
        latents=blanket.latents,
        reason=description,
        cost_per_step=color_count * candidate_count * blanket.row_count,
    )


def _is_enumeration_cheap(blanket: MarkovBlanket) -> bool:
    """Return whether every connected component has few enough joint states to be one block."""
    state_count = blanket.count_joint_states(blanket.component_ids).max()
    has_few_rows = state_count <= _MAX_STATE_COUNT and state_count * blanket.row_count <= _MAX_OPTIONAL_EVALUATIONS
    return state_count <= CHEAP_STATE_COUNT or has_few_rows


def _partition_elements(blanket: MarkovBlanket, reference_values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the block of each element: its connected component if that is cheap, or else the smallest valid block."""
    if _is_enumeration_cheap(blanket):
        return blanket.component_ids
    if np.bincount(blanket.component_ids).max() == 1:
        return np.arange(blanket.layout.size)
    # Search for constraints in a finite range near 0.
    origin = np.clip(0, blanket.low, blanket.high)
    low = np.maximum(blanket.low, origin - _WINDOW_SIZE)
    high = np.minimum(blanket.high, origin + _MAX_STATE_COUNT)
    masks = find_constraint_rows(blanket, low, high, reference_values)
    constraints = [
        table[mask if len(table) > 1 else [mask.any()]] for table, mask in zip(blanket.dependencies, masks, strict=True)
    ]
    return label_connected_components(constraints, blanket.layout.size)


def _build_color_classes(blanket: MarkovBlanket, block_ids: np.ndarray, state_counts: np.ndarray) -> list[ColorClass]:
    layout = blanket.layout
    block_count = len(state_counts)
    tables = [np.r_[block_ids, -1][table] for table in blanket.dependencies]
    are_independent = all(((table == table.max(1, keepdims=True)) | (table < 0)).all() for table in tables)
    colors = (
        np.zeros(block_count, int) if are_independent else _color_graph(build_adjacency_matrix(tables, block_count))
    )
    color_count = colors.max() + 1
    if color_count * sum(map(len, tables)) > _MAX_SEGMENT_IDS:
        raise ModelError(
            f"The elements of {', '.join(layout.names)} need {color_count:,} sequential updates in each sweep, which "
            "is too many. Pass a conditional for them in use=."
        )
    class_size = int(np.bincount(colors).max())
    ranks = compute_ranks_within_groups(colors)

    def build_color_class(color: int) -> ColorClass:
        is_member = colors == color
        element_blocks = np.where(is_member, ranks, -1)[block_ids]
        block_indices = layout.unflatten_vector(element_blocks)
        padded_counts = np.ones(class_size, np.int32)
        padded_counts[: is_member.sum()] = state_counts[is_member]
        row_blocks = [compute_row_segment_ids(table, element_blocks) for table in blanket.dependencies]
        if color_count > 1:
            segments = tuple(Segments(x.astype(np.int32), class_size) for x in row_blocks)
            return ColorClass(block_indices, padded_counts, segments)
        identity = np.arange(class_size)
        block_indices = {site: None if np.array_equal(x.ravel(), identity) else x for site, x in block_indices.items()}
        # A row that depends on no element joins block 0, because it is still part of the evidence.
        segments = tuple(Segments.from_ids(np.maximum(x, 0), class_size) for x in row_blocks)
        return ColorClass(block_indices, padded_counts, segments)

    return [build_color_class(color) for color in range(color_count)]


def _color_graph(adjacency: sparse.csr_array) -> np.ndarray:
    """Return a greedy coloring of the vertices."""
    colors = np.full(adjacency.shape[0], -1)
    for vertex, (start, stop) in enumerate(zip(adjacency.indptr, adjacency.indptr[1:], strict=False)):
        neighbor_colors = set(colors[adjacency.indices[start:stop]].tolist())
        colors[vertex] = next(color for color in range(len(neighbor_colors) + 1) if color not in neighbor_colors)
    return colors


def _build_codes(blanket: MarkovBlanket, block_ids: np.ndarray) -> dict[str, MixedRadixCode]:
    """Return the code of each site. The first element of a block is its least significant digit."""
    radices = blanket.radices
    digit_indices = compute_ranks_within_groups(block_ids)
    strides = np.ones(len(block_ids), int)
    block_strides = np.ones(block_ids.max() + 1, int)
    for digit_index in range(digit_indices.max() + 1):
        is_digit = digit_indices == digit_index
        strides[is_digit] = block_strides[block_ids[is_digit]]
        block_strides[block_ids[is_digit]] *= radices[is_digit]
    fields = [blanket.layout.unflatten_vector(x) for x in (blanket.low, strides, radices)]
    codes = {site: MixedRadixCode(*(collapse_constant(x[site]) for x in fields)) for site in blanket.layout.names}
    return codes if digit_indices.any() else {site: MixedRadixCode(x.low, None, None) for site, x in codes.items()}
