"""The result of a query."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_NODES = 20


@dataclass(frozen=True, eq=False, repr=False)
class StateValues(Mapping):
    """A mapping from each node to a dict by state or, for a batch, to a DataFrame with one column for each state."""

    _states: dict[Hashable, tuple]
    _arrays: dict[Hashable, np.ndarray]  # [unique evidence row, state]
    _unique_row_indices: np.ndarray  # For each row of the user's evidence, its index among the unique rows.
    _frame_index: pd.Index | None  # None unless the evidence is a batch.

    def __getitem__(self, node: Hashable) -> Any:
        if node not in self._states:
            raise KeyError(f"{node} is not a target of this query.")
        if self._frame_index is None:
            return dict(zip(self._states[node], self._arrays[node][0].tolist(), strict=True))
        import pandas as pd  # pandas is slow to import.

        columns = pd.Index(self._states[node], tupleize_cols=False)
        return pd.DataFrame(self._arrays[node][self._unique_row_indices], self._frame_index, columns)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)


@dataclass(frozen=True, eq=False, repr=False)
class Answer(StateValues):
    """The posterior marginals that `Network.query` returns, as a mapping from each target node.

    `answer[node][state]` is a probability. For a batch of evidence, `answer[node]` is a DataFrame with the index of
    the evidence and one column for each state.

    Attributes:
        errors: The Monte Carlo standard errors, indexed like the probabilities: `answer.errors[node][state]`.
        chain_count: The number of chains that ran for each row of evidence. It can exceed the query's `chains`.
        sweeps: The number of sweeps after warm-up for each row of evidence, summed over the chains.
        method: A description of the algorithm, such as the number of nodes that were drawn exactly.
    """

    _state_indices: dict[Hashable, np.ndarray]  # The joint draws, as [unique evidence row, chain, draw].
    errors: StateValues
    chain_count: int
    sweeps: int
    method: str

    @cached_property
    def draws(self) -> pd.DataFrame:
        """The joint draws, with one categorical column for each target.

        The index levels are `chain` and `draw`, preceded by `row` for a batch of evidence.
        """
        import pandas as pd

        _, chain_count, draw_count = next(iter(self._state_indices.values()), np.zeros((0, 0, 0))).shape
        levels = {"chain": range(chain_count), "draw": range(draw_count)}
        if self._frame_index is not None:
            levels = {"row": self._frame_index.to_flat_index(), **levels}
        columns = {
            node: pd.Categorical.from_codes(
                indices[self._unique_row_indices].ravel(), pd.Index(self._states[node], tupleize_cols=False)
            )
            for node, indices in self._state_indices.items()
        }
        return pd.DataFrame(columns, pd.MultiIndex.from_product(list(levels.values()), names=list(levels)))

    def summary(self) -> pd.DataFrame:
        """Tabulate the marginals and their standard errors.

        Returns:
            A DataFrame with the columns `probability` and `error`. The index levels are `node` and `state`, preceded
            by `row` for a batch of evidence.
        """
        import pandas as pd

        labels = [(node, state) for node, states in self._states.items() for state in states]
        table = pd.DataFrame(labels * len(self._unique_row_indices), columns=["node", "state"])
        for column, arrays in ("probability", self._arrays), ("error", self.errors._arrays):
            table[column] = np.hstack(list(arrays.values()))[self._unique_row_indices].ravel() if labels else []
        if self._frame_index is not None:
            table.insert(0, "row", self._frame_index.to_flat_index().repeat(len(labels)))
        return table.set_index(list(table.columns[:-2]))

    def __repr__(self) -> str:
        max_error = max((errors.max() for errors in self.errors._arrays.values()), default=0)
        description = f"{self.method}; {self.sweeps:,} sweeps, largest error {max_error:.2g}"
        if self._frame_index is not None:
            return f"Answer for {len(self._frame_index):,} rows: {description}"
        lines = [f"Answer: {description}"]
        for node in list(self)[:_MAX_PRINTED_NODES]:
            lines.append(f"  {node}: " + ", ".join(f"{state} {value:.4f}" for state, value in self[node].items()))
        if len(self) > _MAX_PRINTED_NODES:
            lines.append(f"  and {len(self) - _MAX_PRINTED_NODES:,} more")
        return "\n".join(lines)
