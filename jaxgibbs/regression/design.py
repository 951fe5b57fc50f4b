"""Design matrices. A design stores its transforms and factor levels, so that new rows are encoded like fitted ones."""

import re
from dataclasses import dataclass, replace
from typing import Self

import formulaic
import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.expressions import Expression, TransformState, is_declared_factor, report_failures
from jaxgibbs.regression.formula import Terms
from jaxgibbs.regression.frames import find_categorical_dtypes
from jaxgibbs.regression.labels import describe_non_numeric
from jaxgibbs.regression.messages import build_unknown_name_error, emit_warning, format_level
from jaxgibbs.regression.rank import Dependence

INTERCEPT = "Intercept"
_MAX_INDICATOR_ELEMENT_COUNT = 2**29  # levels times rows of one factor, which is 4 GiB in float64


@dataclass(frozen=True)
class Design:
    """The mapping from rows of a frame to a design matrix. The matrix has no column for the intercept.

    Attributes:
        terms: The terms that formulaic encodes.
        numeric_columns: The frame's column for each of the other terms.
        transform_state: What each stateful transform learned from the fitted rows.
        factor_dtypes: The categories and the order of each categorical column.
        formulaic_spec: formulaic's encoding of `terms`.
        has_intercept: Whether the terms include an intercept.
        labels: The name of each column.
        column_terms: The name of the term to which each column belongs.
        column_indices: The index of each column among those of formulaic's matrix, followed by `numeric_columns`.
        reference_levels: The reference level of each factor with treatment coding.
        empty_terms: The terms that have no column, such as a factor with one level.
        unreduced: If aliased columns were dropped, the design that had them, and their relation to the others.
    """

    terms: Terms
    numeric_columns: list[str]
    transform_state: TransformState
    factor_dtypes: dict[str, pd.CategoricalDtype]
    formulaic_spec: formulaic.ModelSpec
    has_intercept: bool
    labels: list[str]
    column_terms: list[str]
    column_indices: np.ndarray
    reference_levels: dict[str, str]
    empty_terms: list[str]
    unreduced: tuple[Design, Dependence] | None = None

    @classmethod
    def from_terms(cls, terms: Terms, frame: pd.DataFrame) -> tuple[Self, np.ndarray]:
        """Learn the transforms and the levels from `frame`, and return the design with its matrix for those rows.

        Raises:
            ModelError: If a factor has too many levels, two columns have the same name, or a value is not finite.
        """
        state: TransformState = {}
        encoded_terms, numeric_columns = terms.split_numeric_columns(frame)
        values = encoded_terms.evaluate_factors(frame, state)
        for name, value in values.items():
            if name in terms.labels:
                _check_level_count(terms.labels[name], value, len(frame))
        with report_failures("Building the design"):
            matrix = formulaic.model_matrix(encoded_terms.formula, frame[[]], context=values, na_action="ignore")
            spec = matrix.model_spec
            column_names = [*spec.column_names, *map(str, numeric_columns)]
            numeric_indices = {term: [index] for index, term in enumerate(numeric_columns, len(spec.column_names))}
            unordered_indices = spec.term_indices | numeric_indices
            term_indices = {term: unordered_indices[term] for term in terms.formula}
        factor_pattern = terms.compile_factor_pattern()

        def format_label(name: object) -> str:
            """Convert a name of formulaic's, such as _f0_[T.2.0], to the user's notation, such as C(x)[2]."""
            text = re.sub(r"\[(-?\d+)\.0\]", r"[\1]", str(name).replace("[T.", "["))
            return factor_pattern.sub(lambda match: terms.labels.get(match[0], match[0]), text)

        column_terms = {
            index: format_label(term) for term, indices in term_indices.items() for index in indices if str(term) != "1"
        }
        labels = [format_label(column_names[index]) for index in column_terms]
        if len(set(labels)) < len(labels):
            raise ModelError(f"Two columns of the design are named {max(labels, key=labels.count)}. Rename one.")
        all_names = ":".join(spec.column_names)
        dtypes = find_categorical_dtypes(frame)
        design = cls(
            terms=encoded_terms,
            numeric_columns=list(numeric_columns.values()),
            transform_state=state,
            factor_dtypes={name: dtypes[name] for name, _ in encoded_terms.find_roles() if name in dtypes},
            formulaic_spec=spec,
            has_intercept=len(labels) < len(column_names),
            labels=labels,
            column_terms=list(column_terms.values()),
            column_indices=np.array(list(column_terms), int),
            reference_levels={
                format_label(factor): format_level(
                    next(level for level in coding["categories"] if f"{factor}[T.{level}]" not in all_names)
                )
                for factor, (_, coding) in spec.encoder_state.items()
                if f"{factor}[T." in all_names
            },
            empty_terms=[format_label(term) for term, indices in term_indices.items() if not indices],
        )
        return design, design._extract_columns(matrix, frame)

    def build_matrix(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the matrix for the rows of `frame`, and warn if they need a column that was dropped as aliased.

        Raises:
            ModelError: If a factor declared with C() has a level that was not fitted, or a value is not finite.
        """
        values = self.terms.evaluate_factors(frame.astype(self.factor_dtypes), self.transform_state)
        for name, (_, coding) in self.formulaic_spec.encoder_state.items():
            if is_declared_factor(values.get(name)):
                for level in set(values[name].unique()) - set(coding["categories"]):
                    category = f"fitted level of {self.terms.labels[name]} named"
                    fitted_levels = map(format_level, coding["categories"])
                    raise build_unknown_name_error(format_level(level), fitted_levels, category)
        with report_failures("Building the design for the new rows"):
            matrix = self.formulaic_spec.get_model_matrix(frame[[]], context=values)
            columns = self._extract_columns(matrix, frame)
        if self.unreduced:
            design, dependence = self.unreduced
            for index in dependence.find_violations(design._gather_columns(matrix, frame))[:1]:
                emit_warning(
                    f"{design.labels[index]} was dropped because it was constant or spanned by other columns, but in"
                    " the new rows it is not. The fit cannot estimate its effect, and the result takes that as 0."
                )
        return columns

    def select_columns(self, indices: np.ndarray, dependence: Dependence | None = None) -> Self:
        """Return a design with only the columns at `indices`. It warns about new rows that violate `dependence`."""
        return replace(
            self,
            labels=[self.labels[index] for index in indices],
            column_terms=[self.column_terms[index] for index in indices],
            column_indices=self.column_indices[indices],
            unreduced=(self, dependence) if dependence else None,
        )

    def get_parameter_label(self, name: str) -> str:
        """Return the label of the family parameter `name`, with a suffix if a term or a column has the same name."""
        return f"{name} (family)" if name in self.labels + self.column_terms else name

    def _extract_columns(self, matrix: pd.DataFrame, frame: pd.DataFrame) -> np.ndarray:
        return _require_finite(self._gather_columns(matrix, frame), self.labels, frame)

    def _gather_columns(self, matrix: pd.DataFrame, frame: pd.DataFrame) -> np.ndarray:
        """Return the design matrix, given formulaic's `matrix` for the rows of `frame`."""
        encoded = matrix.to_numpy(float).reshape(len(frame), matrix.shape[1])  # An empty matrix may have no rows.
        return np.hstack([encoded, frame[self.numeric_columns].to_numpy(float)])[:, self.column_indices]


def compute_total_offset(offsets: list[Expression], frame: pd.DataFrame) -> np.ndarray:
    """Return the sum of the `offsets` in each row of `frame`."""
    columns = np.reshape([evaluate_numbers(offset, frame) for offset in offsets], (len(offsets), len(frame))).T
    return _require_finite(columns, [f"offset({offset})" for offset in offsets], frame).sum(1)


def evaluate_numbers(expression: Expression, frame: pd.DataFrame) -> np.ndarray:
    """Return the value of `expression` in each row as a float, or raise ModelError if it is not numeric."""
    value = expression.compute_values(frame)
    if isinstance(value, pd.Series) and value.dtype == "category" and not is_declared_factor(value):
        raise ModelError(f"{expression} must be a number in each row, but {describe_non_numeric(value)}")
    if is_declared_factor(value) or np.asarray(value).dtype.kind not in "biuf":
        raise ModelError(f"{expression} must be a number in each row.")
    return np.zeros(len(frame)) + np.asarray(value)


def _check_level_count(label: str, values: object, row_count: int) -> None:
    if isinstance(values, pd.Series) and (is_declared_factor(values) or values.dtype == "category"):
        level_count = values.nunique()
        if level_count * row_count > _MAX_INDICATOR_ELEMENT_COUNT:
            raise ModelError(f"{label} has {level_count:,} levels. Use the column as a grouping, as in (1 | g).")


def _require_finite(columns: np.ndarray, labels: list[str], frame: pd.DataFrame) -> np.ndarray:
    """Return `columns`, or raise ModelError with the label and the row of the first value that is not finite."""
    if not np.isfinite(columns).all():
        row, column = np.argwhere(~np.isfinite(columns))[0]
        raise ModelError(f"{labels[column]} is {columns[row, column]} in row {frame.index[row]} (counting from 0).")
    return columns
