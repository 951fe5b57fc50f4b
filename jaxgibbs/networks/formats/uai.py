"""The format of the UAI inference competitions. Nodes and states are numbered from 0."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from lark import Token

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.formats.common import NUMBER, decode_text, parse_numbers, parse_text, reshape_table
from jaxgibbs.networks.network import ROW_SUM_TOLERANCE, Network
from jaxgibbs.networks.tables import check_table_size

_GRAMMAR = rf"""
start: KIND LINE*
KIND: "BAYES"i | "MARKOV"i
LINE: /(?:{NUMBER}(?![\w.+-])[ \t]*)+/
%ignore /\s+|#[^\n]*/
"""


# For each writer of BAYES files: the axes of a table with a scope of this length, from the slowest to the fastest.
_AXIS_ORDERS: dict[str, Callable[[int], list[int]]] = {
    "standard": lambda rank: list(range(rank)),
    "pyagrum": lambda rank: [*reversed(range(rank - 1)), rank - 1],
    "pgmpy": lambda rank: list(reversed(range(rank))),
}
_HEADER_LINE_COUNT = 3  # These lines hold the node count, the cardinalities and the table count.
_ROUNDING_TOLERANCE = 1e-6


class _NumberReader:
    """A cursor over the numbers of a file, which ignores line breaks but can report the current line."""

    def __init__(self, lines: list[Token]) -> None:
        rows = [parse_numbers(line) for line in lines]
        self._values = np.concatenate([[], *rows])
        self._line_ends = list(accumulate(map(len, rows)))
        self._position = 0

    @property
    def remaining_count(self) -> int:
        return len(self._values) - self._position

    @property
    def line_index(self) -> int:
        """The index in `lines` of the line that holds the last number that was read."""
        return min(bisect_right(self._line_ends, self._position - 1), len(self._line_ends) - 1)

    def read_numbers(self, count: int) -> np.ndarray:
        self._position += count
        if self.remaining_count < 0:
            raise ModelError(f"The file ends {-self.remaining_count:,} numbers too soon.")
        return self._values[self._position - count : self._position]

    def read_integers(self, count: int, start: int = 0, stop: float = np.inf) -> list[int]:
        """Read `count` numbers, each of which must be an integer from `start` to below `stop`."""
        values = self.read_numbers(count)
        if (is_invalid := (values % 1 != 0) | (values < start) | (values >= stop)).any():
            raise ModelError(f"Expected an integer in [{start}, {stop}), not {values[is_invalid][0]:g}.")
        return [int(value) for value in values]

    def read_count(self) -> int:
        return self.read_integers(1)[0]


def parse_network(content: bytes, order: str | None = None) -> Network:
    """Parse a UAI file whose conditional tables are in `order`, a key of `_AXIS_ORDERS`, or unambiguously standard."""
    text = decode_text(content)
    preamble, *lines = parse_text(_GRAMMAR, text)
    is_bayesian = preamble.upper() == "BAYES"
    reader = _NumberReader(lines)
    tables = []
    try:
        cardinalities = reader.read_integers(reader.read_count(), start=1)
        check_table_size("The list of states", [sum(cardinalities)])
        node_count = len(cardinalities)
        scopes = [reader.read_integers(reader.read_count(), stop=node_count) for _ in range(reader.read_count())]
        for index, scope in enumerate(scopes):
            shape = [cardinalities[node] for node in scope]
            check_table_size(f"Table {index}", shape)
            table = reshape_table(reader.read_numbers(reader.read_count()), shape, f"Table {index}")
            if table.min() < 0:
                raise ModelError(f"Table {index} has a negative entry.")
            if is_bayesian and not scope:
                raise ModelError(f"Table {index} has no node.")
            if is_bayesian:
                table = _reorder_table(table, order or "standard")
                _check_row_sums(index, table, order)
            tables.append(table)
        if is_bayesian and sorted(scope[-1] for scope in scopes) != list(range(node_count)):
            raise ModelError("In a BAYES file, each node must be the last of exactly one scope.")
        if reader.remaining_count:
            reader.read_numbers(1)  # The error then names the line of the first extra number.
            raise ModelError("There are numbers after the last table.")
    except ModelError as error:
        raise ModelError(f"line {(lines[reader.line_index] if lines else preamble).line}: {error}") from None

    states = {node: range(cardinality) for node, cardinality in enumerate(cardinalities)}
    if not is_bayesian:
        return Network.markov(states, zip(scopes, tables, strict=True))
    if order is None:
        _check_order_is_standard(tables, lines, text)
    conditionals = {scope[-1]: table for scope, table in zip(scopes, tables, strict=True)}
    return Network(states, conditionals, {scope[-1]: scope[:-1] for scope in scopes})


def _reorder_table(table: np.ndarray, order: str) -> np.ndarray:
    """Return the table that the same sequence of entries denotes in `order`."""
    axes = _AXIS_ORDERS[order](table.ndim)
    return table.reshape([table.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())


def _compute_row_sum_error(tables: list[np.ndarray]) -> float:
    return max((np.abs(table.sum(-1) - 1).max() for table in tables), default=0.0)


def _check_row_sums(table_index: int, table: np.ndarray, order: str | None) -> None:
    if _compute_row_sum_error([table]) <= ROW_SUM_TOLERANCE:
        return
    hint = "The last node of a scope must vary fastest, and a file of other weights must begin with MARKOV."
    if order is None and _compute_row_sum_error([_reorder_table(table, "pgmpy")]) <= ROW_SUM_TOLERANCE:
        hint += ' If pgmpy wrote the file, pass format="uai-pgmpy".'
    raise ModelError(f"A row of table {table_index} does not sum to 1. {hint}")


def _check_order_is_standard(tables: list[np.ndarray], lines: list[Any], text: str) -> None:
    """Raise ModelError if the file looks like the output of a writer whose order gives different tables."""
    scope_lines = lines[_HEADER_LINE_COUNT : _HEADER_LINE_COUNT + len(tables)]
    text_lines = text.split("\n")
    standard_error = _compute_row_sum_error(tables)
    pgmpy_error = _compute_row_sum_error([_reorder_table(table, "pgmpy") for table in tables])
    has_pgmpy_layout = len(lines) == _HEADER_LINE_COUNT + 3 * len(tables) and "#" not in text
    if len(scope_lines) == len(tables) and all("#" in text_lines[line.line - 1] for line in scope_lines):
        order = "pyagrum"
        cause = "Each scope has a comment, as pyAgrum writes it, and pyAgrum lets the first parent vary fastest"
    elif pgmpy_error < _ROUNDING_TOLERANCE and (standard_error >= _ROUNDING_TOLERANCE or has_pgmpy_layout):
        order = "pgmpy"
        cause = "The rows also sum to 1 if the first node of a scope varies fastest, as pgmpy writes it"
    else:
        return
    if not all(np.array_equal(table, _reorder_table(table, order)) for table in tables):
        raise ModelError(
            f"line {lines[0].line}: The order of the table entries is ambiguous. {cause}. "
            f'Pass format="uai-{order}" or format="uai-standard".'
        )
