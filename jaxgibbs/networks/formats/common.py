"""Code that the file parsers share: text decoding, syntax errors, and a network builder that tracks line numbers."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import charset_normalizer
import lark
import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.network import Network, check_states, normalize_table
from jaxgibbs.networks.tables import check_table_size

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


@contextmanager
def add_line_to_errors(line_number: int | None) -> Iterator[None]:
    """Prefix the message of a ModelError with `line_number`, unless it already has one."""
    try:
        yield
    except ModelError as error:
        raise ModelError(str(error) if str(error).startswith("line ") else f"line {line_number}: {error}") from None


@cache
def _build_parser(grammar: str) -> lark.Lark:
    return lark.Lark(grammar, parser="lalr", maybe_placeholders=False)


def decode_text(content: bytes) -> str:
    """Return the text in the first of `_ENCODINGS` in which `content` is valid, with its line ends as newlines."""
    # The library's own ranking is statistical, and prefers Windows-1252 for some short UTF-8 files.
    matches = charset_normalizer.from_bytes(
        content, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False, enable_fallback=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match)[:2]:
        raise ModelError("line 1: The text is not UTF-8, UTF-16 with a byte order mark, or Windows-1252.")
    return re.sub(r"\r\n?", "\n", str(match))


def parse_text(grammar: str, text: str) -> list[Any]:
    """Return the children of the root of the parse tree, or raise ModelError with the line of the syntax error."""
    try:
        return _build_parser(grammar).parse(text).children
    except lark.UnexpectedInput as error:
        excerpt = text[error.pos_in_stream or 0 :].partition("\n")[0][:30]
        is_end = not text.strip() or getattr(getattr(error, "token", None), "type", "") == "$END"
        cause = "The file ends too soon." if is_end else f"Cannot read {excerpt!r}."
        raise ModelError(f"line {max(error.line or 1, 1)}: {cause}") from None


def parse_numbers(text: str) -> np.ndarray:
    try:
        return np.array(text.split(), float)
    except ValueError as error:
        raise ModelError(f"Expected numbers, but {error}.") from None


def reshape_table(values: np.ndarray, shape: Sequence[int], description: str) -> np.ndarray:
    if values.size != math.prod(shape):
        raise ModelError(f"{description} has {values.size:,} numbers, but needs {math.prod(shape):,}.")
    return values.reshape(shape)


class NetworkBuilder:
    """A builder of a Bayesian network that validates each node and table as it is added, so that errors have a line."""

    def __init__(self) -> None:
        self.states: dict[str, list[str]] = {}
        self._line_numbers: dict[str, int | None] = {}
        self._tables: dict[str, np.ndarray] = {}
        self._parents: dict[str, Sequence[str]] = {}

    def add_node(self, node: str, states: list[str], line_number: int | None) -> None:
        with add_line_to_errors(line_number):
            if node in self.states:
                raise ModelError(f"{node} is declared twice.")
            check_states(node, states)
        self.states[node] = states
        self._line_numbers[node] = line_number

    def get_shape(self, node: str, parents: Sequence[str]) -> tuple[int, ...]:
        """Return the shape of the table of `node`, after checking that the nodes exist and that it is not too large."""
        if undeclared := [name for name in [node, *parents] if name not in self.states]:
            raise ModelError(f"{undeclared[0]} is not declared.")
        shape = tuple(len(self.states[name]) for name in [*parents, node])
        check_table_size(f"The table of {node}", shape)
        return shape

    def add_table(self, node: str, parents: Sequence[str], values: np.ndarray) -> None:
        """Add the conditional table of `node`. In `values`, the node varies fastest and the first parent slowest."""
        if node in self._tables:
            raise ModelError(f"{node} has two tables.")
        table = reshape_table(values, self.get_shape(node, parents), f"The table of {node}")
        self._tables[node] = normalize_table(self.states, [*parents, node], table)
        self._parents[node] = parents

    def build_network(self) -> Network:
        if missing := [node for node in self.states if node not in self._tables]:
            raise ModelError(f"line {self._line_numbers[missing[0]]}: {missing[0]} has no table.")
        return Network(self.states, self._tables, self._parents)
