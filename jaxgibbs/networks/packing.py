"""Packing of draws into steps of one shape, so that the compiled program does not grow with the network."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxgibbs.networks.steps import PADDING_SLOT, PackedSteps, TableLookups
from jaxgibbs.networks.tables import Table
from jaxgibbs.padding import round_up_to_bucket

# The fixed cost of a step, in units of the cost of one table lookup.
_CPU_STEP_OVERHEAD = 1.5
_ACCELERATOR_STEP_OVERHEAD = 100
_STEP_WIDTHS = (4, 16, 64, 256)  # The candidate numbers of draws in a step.
_LOOKUP_SLACK = 1.15  # A step has capacity for this multiple of the mean number of lookups of its draws.
# Small networks are padded to these sizes, so that they share one compiled program.
_MIN_STEP_COUNT = 8
_MIN_STORE_SIZE = 2**14


class Draw(NamedTuple):
    """A joint draw of `variables` from the product of `tables`, conditional on the other variables in their scopes."""

    variables: tuple[int, ...]
    tables: list[Table]


def round_up_size(size: int, minimum: int = 1) -> int:
    """Round `size` up to one of a few values, so that similar queries share a compiled program."""
    return max(minimum, size if size < 4 else round_up_to_bucket(size, buckets_per_doubling=1))


class TableStore:
    """A builder of one flat array that holds many tables.

    Args:
        slots: The slot of each variable in an assignment.
        neutral_value: The value at index 0, which padding lookups read.
        transform: Converts a table's log weights to the stored values.
    """

    def __init__(
        self, slots: Mapping[int, int], neutral_value: float, transform: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.slots = slots
        self._transform = transform
        self._segments = [np.array([neutral_value])]
        self._size = 1
        self._offsets: dict[int, tuple[int, Table]] = {}  # By id. The reference to the table keeps its id unique.

    def _add_table(self, table: Table) -> int:
        """Append `table` unless it is already stored, and return its offset."""
        if id(table) not in self._offsets:
            self._offsets[id(table)] = self._size, table
            self._segments.append(self._transform(table.log_weights).ravel())
            self._size += table.log_weights.size
        return self._offsets[id(table)][0]

    def build_array(self) -> np.ndarray:
        array = np.zeros(round_up_size(self._size, _MIN_STORE_SIZE), jax.dtypes.canonicalize_dtype(float))
        np.concatenate(self._segments, out=array[: self._size])
        return array

    def add_lookups(
        self, reads: Mapping[tuple[int, ...], tuple[Table, tuple[int, ...]]], shape: tuple[int, ...]
    ) -> TableLookups:
        """Store the tables in `reads`, and return their lookups.

        Args:
            reads: Maps an index into `shape` to a table and the variables that are drawn from it. The lookup conditions
                on the table's other variables.
            shape: The padded shape of the lookups.
        """
        arity = max(1, *(len(set(table.scope) - set(drawn)) for table, drawn in reads.values()))
        if arity > 3:
            arity += arity % 2
        lookups = TableLookups(np.zeros(shape, np.int32), *np.zeros((2, *shape, arity), np.int32))
        for index, (table, drawn) in reads.items():
            lookups.offsets[index] = self._add_table(table)
            strides = {variable: stride for variable, stride in _get_strides(table).items() if variable not in drawn}
            lookups.slots[index][: len(strides)] = [self.slots[variable] for variable in strides]
            lookups.strides[index][: len(strides)] = list(strides.values())
        return lookups


def _get_strides(table: Table) -> dict[int, int]:
    return {variable: math.prod(table.log_weights.shape[axis + 1 :]) for axis, variable in enumerate(table.scope)}


def schedule_draws(draws: Sequence[Draw], *, preserve_order: bool) -> list[list[Draw]]:
    """Group `draws` into steps of conditionally independent draws, at the step width with the lowest estimated cost.

    The steps are a graph coloring. With `preserve_order`, two draws that depend on each other keep their order.
    """
    overhead = _CPU_STEP_OVERHEAD if jax.default_backend() == "cpu" else _ACCELERATOR_STEP_OVERHEAD
    scopes = [{variable for table in draw.tables for variable in table.scope} | set(draw.variables) for draw in draws]
    lookup_counts = [len(draw.tables) for draw in draws]
    slack = 1 if max(lookup_counts) == 1 else _LOOKUP_SLACK
    candidates = []
    for width in _STEP_WIDTHS[: max(1, math.ceil(math.log(len(draws), 4)) - 1)]:
        max_lookups = max(*lookup_counts, math.ceil(width * np.mean(lookup_counts) * slack))
        steps = _schedule_first_fit(draws, scopes, width, max_lookups, preserve_order)
        candidates.append((len(steps) * (overhead + max_lookups), steps))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _schedule_first_fit(
    draws: Sequence[Draw], scopes: list[set[int]], width: int, max_lookups: int, preserve_order: bool
) -> list[list[Draw]]:
    """Put each draw in the first step that has capacity for it and no read or write conflict with it."""
    steps: list[list[Draw]] = []
    lookup_counts: list[int] = []
    writing_steps: dict[int, set[int]] = defaultdict(set)
    reading_steps: dict[int, set[int]] = defaultdict(set)
    first_open_index = 0
    for draw, scope in zip(draws, scopes, strict=True):
        conflicts = set[int]().union(
            *(writing_steps[variable] for variable in scope), *(reading_steps[variable] for variable in draw.variables)
        )
        index = max(first_open_index, max(conflicts, default=-1) + 1) if preserve_order else first_open_index
        while index < len(steps) and (
            index in conflicts or len(steps[index]) == width or lookup_counts[index] + len(draw.tables) > max_lookups
        ):
            index += 1
        if index == len(steps):
            steps.append([])
            lookup_counts.append(0)
        steps[index].append(draw)
        lookup_counts[index] += len(draw.tables)
        first_open_index += index == first_open_index and len(steps[index]) == width
        for variable in scope:
            (writing_steps if variable in draw.variables else reading_steps)[variable].add(index)
    return steps


def pack_steps(
    steps: list[list[Draw]], store: TableStore, cardinalities: Sequence[int], *, is_log_scale: bool
) -> tuple[PackedSteps, dict[int, int]]:
    """Convert `steps` to padded arrays, and add their tables to `store`.

    Returns:
        The packed steps, and a dict from the first variable of each draw to the draw's flat [step, draw] index.
    """
    draws = [draw for step in steps for draw in step]
    step_count = round_up_size(len(steps), _MIN_STEP_COUNT)
    width = round_up_size(max(map(len, steps)))
    needs_incidence = any(len(draw.tables) != 1 for draw in draws)
    max_lookups = max(sum(len(draw.tables) for draw in step) for step in steps)
    lookup_count = max_lookups + max_lookups % 2 if needs_incidence else width
    state_count = max(math.prod(cardinalities[variable] for variable in draw.variables) for draw in draws)
    member_count = max(len(draw.variables) for draw in draws)

    slots = np.full((step_count, width, member_count), PADDING_SLOT, np.int32)
    radices = np.ones((step_count, width, member_count + 1), np.int32)
    state_offsets = np.zeros((step_count, state_count, lookup_count), np.int32)
    incidence = np.zeros((step_count, width, lookup_count), np.float32)
    reads: dict[tuple[int, ...], tuple[Table, tuple[int, ...]]] = {}
    flat_indices = {}
    for step_index, step in enumerate(steps):
        lookup_index = 0
        for draw_index, (variables, tables) in enumerate(step):
            shape = [cardinalities[variable] for variable in variables]
            slots[step_index, draw_index, : len(shape)] = [store.slots[variable] for variable in variables]
            radices[step_index, draw_index, : len(shape)] = [math.prod(shape[i:]) for i in range(len(shape))]
            flat_indices[variables[0]] = step_index * width + draw_index
            member_states = np.indices(shape).reshape(len(shape), -1)
            for table in tables:
                strides = _get_strides(table)
                offsets = np.dot([strides.get(variable, 0) for variable in variables], member_states)
                state_offsets[step_index, : len(offsets), lookup_index] = offsets
                incidence[step_index, draw_index, lookup_index] = 1
                reads[step_index, lookup_index] = table, variables
                lookup_index += 1
    packed_steps = PackedSteps(
        step_count=np.int32(len(steps)),
        lookups=store.add_lookups(reads, (step_count, lookup_count)),
        state_offsets=state_offsets,
        incidence=incidence if needs_incidence else None,
        slots=slots,
        radices=radices,
        is_log_scale=is_log_scale,
    )
    return packed_steps, flat_indices
