"""Group terms, such as (1 + x | g), with the levels that the fitted rows contain."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.design import INTERCEPT, Design
from jaxgibbs.regression.formula import GroupTerm
from jaxgibbs.regression.frames import MAX_EXACT_INTEGER
from jaxgibbs.regression.labels import check_new_labels
from jaxgibbs.regression.messages import format_level
from jaxgibbs.regression.spec import GroupRows


@dataclass(frozen=True)
class Grouping:
    """A group term, bound to the fitted rows.

    Attributes:
        name: The factors joined by colons, followed by a number if an earlier group term has the same factors.
        factors: The columns whose combination identifies a level.
        levels: The fitted combinations, in sorted order.
        design: The design of the effects that vary by level.
        is_correlated: Whether the effects of one level are correlated.
    """

    name: str
    factors: list[str]
    levels: pd.MultiIndex
    design: Design
    is_correlated: bool

    @property
    def column_labels(self) -> list[str]:
        return [INTERCEPT] * self.design.has_intercept + self.design.labels

    @property
    def level_labels(self) -> list[str]:
        return [":".join(map(format_level, level)) for level in self.levels]

    def encode_rows(self, frame: pd.DataFrame) -> tuple[GroupRows, int]:
        """Return the model's inputs for `frame`, and the number of unseen levels, whose indices follow the fitted ones.

        Raises:
            ModelError: If an unseen level marks a missing value, or is a variant of another level.
        """
        ids = frame[self.factors].astype(object)
        for name, fitted in zip(self.factors, self.levels.levels, strict=True):
            if any(isinstance(x, float) and abs(x) >= MAX_EXACT_INTEGER for x in (fitted[0], fitted[-1])):
                # The fitted ids were rounded to floats, so new integers must be rounded to match them.
                ids[name] = pd.Series([float(x) if isinstance(x, int) else x for x in ids[name]], ids.index, object)
        row_levels = pd.MultiIndex.from_frame(ids)
        level_indices = self.levels.get_indexer(row_levels)
        is_new = level_indices < 0
        new_level_count = 0
        if is_new.any():
            for name, values, fitted in zip(self.factors, row_levels.levels, self.levels.levels, strict=True):
                check_new_labels(name, values[fitted.get_indexer(values) < 0], fitted)
            codes, new_levels = pd.factorize(row_levels[is_new])
            level_indices[is_new] = len(self.levels) + codes
            new_level_count = len(new_levels)
        columns = np.c_[np.ones((len(frame), int(self.design.has_intercept))), self.design.build_matrix(frame)]
        return GroupRows(level_indices.astype(np.int32), columns), new_level_count


def build_groupings(group_terms: Iterable[GroupTerm], frame: pd.DataFrame) -> list[Grouping]:
    """Bind each group term to the rows of `frame`.

    Raises:
        ModelError: If a group term has neither an intercept nor a slope.
    """
    groupings: list[Grouping] = []
    for term in group_terms:
        factors = list(term.factors)
        repeat_count = sum(other.factors == factors for other in groupings)
        name = ":".join(factors) + (f" {repeat_count + 1}" if repeat_count else "")
        design, _ = Design.from_terms(term.terms, frame)
        if not (design.has_intercept or design.labels):
            raise ModelError(f"The group term of {name} needs an intercept or a slope.")
        levels = pd.MultiIndex.from_frame(frame[factors].drop_duplicates().sort_values(factors).astype(object))
        groupings.append(Grouping(name, factors, levels, design, term.is_correlated))
    return groupings
