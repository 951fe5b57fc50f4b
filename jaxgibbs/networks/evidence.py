"""Evidence, represented as a likelihood for each state of a node and each row of a batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.tables import EVIDENCE_ROW, FactorGraph, Table, compute_log_weights

if TYPE_CHECKING:
    import pandas as pd


class Evidence(NamedTuple):
    """One or more rows of evidence.

    Attributes:
        likelihoods: For each observed node, an array of shape [row, state].
        fixed_states: For each node that has exactly one possible state in every row, the index of that state by row.
        row_labels: The label of each row, for error messages. It is `[None]` unless the evidence is a batch.
    """

    likelihoods: dict[int, np.ndarray]
    fixed_states: dict[int, np.ndarray]
    row_labels: list[Hashable]

    @classmethod
    def from_likelihoods(
        cls, graph: FactorGraph, likelihoods: dict[int, np.ndarray], row_labels: list[Hashable]
    ) -> Evidence:
        fixed_states = {
            node: np.zeros(len(row_labels), int) for node, states in enumerate(graph.states) if len(states) == 1
        }
        fixed_states |= {node: rows.argmax(1) for node, rows in likelihoods.items() if ((rows > 0).sum(1) == 1).all()}
        return cls(likelihoods, fixed_states, row_labels)

    @property
    def row_count(self) -> int:
        return len(self.row_labels)

    def select_rows(self, row_indices: np.ndarray) -> Evidence:
        return Evidence(
            {node: rows[row_indices] for node, rows in self.likelihoods.items()},
            {node: rows[row_indices] for node, rows in self.fixed_states.items()},
            [self.row_labels[index] for index in row_indices],
        )

    def get_free_nodes(self, graph: FactorGraph) -> list[int]:
        """Return the nodes whose state the evidence does not fix."""
        return [node for node in range(len(graph.names)) if node not in self.fixed_states]

    def restrict_table(self, table: Table) -> Table:
        """Return `table` with each fixed node replaced by its state."""
        fixed_nodes = [node for node in table.scope if node in self.fixed_states]
        if not fixed_nodes:
            return table
        scope = tuple(node for node in table.scope if node not in self.fixed_states)
        log_weights = table.align_axes([*fixed_nodes, *scope])[tuple(self.fixed_states[node] for node in fixed_nodes)]
        return self._build_table(scope, log_weights, fixed_nodes)

    def condition_tables(self, tables: Iterable[Table]) -> list[Table]:
        """Return `tables` restricted to the fixed states, and a likelihood table for each other observed node."""
        likelihood_tables = [
            self._build_table((node,), compute_log_weights(rows), [node])
            for node, rows in self.likelihoods.items()
            if node not in self.fixed_states
        ]
        return [*map(self.restrict_table, tables), *likelihood_tables]

    def _build_table(self, scope: tuple[int, ...], log_weights: np.ndarray, evidence_nodes: list[int]) -> Table:
        """Axis 0 of `log_weights` is the row of evidence. It is dropped if there is only one row."""
        if self.row_count == 1:
            return Table(scope, log_weights[0], frozenset(evidence_nodes))
        return Table((EVIDENCE_ROW, *scope), log_weights, frozenset(evidence_nodes))

    def make_zero_probability_error(self, graph: FactorGraph, nodes: Iterable[int], row_index: int) -> ModelError:
        """Return the error for a row of probability 0. It names those of `nodes` whose evidence excludes a state."""
        causes = [node for node in nodes if node in self.likelihoods and not self.likelihoods[node][row_index].all()]
        if not causes:
            return ModelError("The network's tables give every joint state a weight of 0.")
        location = "" if self.row_labels[row_index] is None else f" in row {self.row_labels[row_index]!r}"
        return ModelError(
            f"The evidence{location} on {graph.format_names(causes)} is impossible: its probability is 0."
        )


class ParsedEvidence(NamedTuple):
    unique_rows: Evidence
    unique_row_indices: np.ndarray  # For each row of the input, its index in `unique_rows`.
    frame_index: pd.Index | None  # None unless the input is a data frame.


def parse_evidence(graph: FactorGraph, evidence: Any) -> ParsedEvidence:
    """Validate the `evidence` argument of a query: None, a mapping, a pandas Series, or a data frame."""
    if evidence is None or isinstance(evidence, Mapping):
        values = {graph.get_node_index(node): value for node, value in (evidence or {}).items()}
        likelihoods = {node: _parse_likelihood(graph, node, value)[None] for node, value in values.items()}
        return ParsedEvidence(Evidence.from_likelihoods(graph, likelihoods, [None]), np.zeros(1, int), None)
    import pandas as pd  # pandas is slow to import.

    if isinstance(evidence, pd.Series):
        return parse_evidence(graph, evidence.dropna().to_dict())
    if not hasattr(evidence, "columns") or not len(evidence):
        raise ModelError("evidence must be a dict, or a data frame with a column for each node and at least one row.")
    if len(set(evidence.columns)) < len(evidence.columns):
        raise ModelError("evidence has two columns with the same name.")
    frame_index = getattr(evidence, "index", pd.RangeIndex(len(evidence)))
    nodes = [graph.get_node_index(name) for name in evidence.columns]
    # Each column holds state indices, with -1 for a missing value. Column 0 is constant, so that there is always one.
    columns = [np.zeros(len(frame_index), int)]
    for node, name in zip(nodes, evidence.columns, strict=True):
        try:
            codes, unique_values = pd.factorize(np.fromiter(evidence[name], object))
        except TypeError:
            raise ModelError(f"In a data frame, the evidence on {name} must be states or missing values.") from None
        columns.append(np.array([*(_get_state_index(graph, node, value) for value in unique_values), -1])[codes])
    unique_rows, first_indices, unique_row_indices = np.unique(
        np.column_stack(columns), axis=0, return_index=True, return_inverse=True
    )
    likelihoods = {
        node: ((column[:, None] == np.arange(graph.cardinalities[node])) | (column[:, None] < 0)).astype(float)
        for node, column in zip(nodes, unique_rows.T[1:], strict=True)
        if column.max() >= 0
    }
    row_labels = frame_index[first_indices].tolist()
    return ParsedEvidence(Evidence.from_likelihoods(graph, likelihoods, row_labels), unique_row_indices, frame_index)


def _get_state_index(graph: FactorGraph, node: int, value: Any) -> int:
    """Look up a state by name, never by position.

    States from a file are strings, so 1 and 1.0 also match "1", and True matches "true".
    """
    states = graph.states[node]
    if isinstance(value, Hashable) and value in states:
        return states.index(value)
    is_integral_float = isinstance(value, float | np.floating) and float(value).is_integer()
    is_boolean = isinstance(value, bool | np.bool_)
    text = str(int(value) if is_integral_float else value)
    matches = [
        index
        for index, state in enumerate(states)
        if str(state) in (text, str(value)) or (is_boolean and str(state).title() == text)
    ]
    if len(matches) != 1:
        raise ModelError(f"{graph.names[node]} has no state {value!r}. Its states are {', '.join(map(repr, states))}.")
    return matches[0]


def _parse_likelihood(graph: FactorGraph, node: int, value: Any) -> np.ndarray:
    """Convert a state, or a likelihood as a sequence or a mapping by state, to a likelihood vector."""
    name = graph.names[node]
    cardinality = graph.cardinalities[node]
    if hasattr(value, "items"):  # A pandas Series is also read by its labels.
        weight_by_index = {_get_state_index(graph, node, state): weight for state, weight in value.items()}
        value = [weight_by_index[index] for index in sorted(weight_by_index)]
    elif not np.asarray(value, object).ndim or (isinstance(value, tuple) and value in graph.states[node]):
        return (np.arange(cardinality) == _get_state_index(graph, node, value)).astype(float)
    weights = np.array([x if isinstance(x, Real | np.bool_) else np.nan for x in np.asarray(value, object)], float)
    if weights.shape != (cardinality,) or not np.all((weights >= 0) & (weights < np.inf)):
        raise ModelError(
            f"Soft evidence on {name} needs a finite, non-negative likelihood for each of its {cardinality} states."
        )
    if not weights.any():
        raise ModelError(f"The evidence on {name} is impossible: every state has a likelihood of 0.")
    return weights
