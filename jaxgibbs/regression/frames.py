"""Conversion of a user's data frame to validated columns of floats and categoricals."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.labels import Role, check_text_column, describe_non_numeric
from jaxgibbs.regression.messages import build_unknown_name_error

if TYPE_CHECKING:
    import polars as pl

type FrameLike = pd.DataFrame | pl.DataFrame | dict[str, Any]
type _ColumnValues = np.ndarray | pd.api.extensions.ExtensionArray

MAX_EXACT_INTEGER = 2**53  # in float64
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_MAX_ROUNDING_ERROR = 1e-6  # of a column of long integers that is used as numbers, as a fraction of its range
_TOTAL_TOLERANCE = 1e-4  # relative, for totals that a spreadsheet computed before it rounded the values
# A sum of fewer nonzero values may be a coincidence: in one column, and in all the columns that match.
_MIN_ADDEND_COUNT = 4
_MIN_TOTAL_ADDEND_COUNT = 12
_MAX_LISTED_COLUMN_COUNT = 5
_MAX_HEADER_ROW_COUNT = 20  # of the rows that are searched for a misplaced header


def as_frame(data: FrameLike) -> pd.DataFrame:
    """Convert a polars frame, a dict of columns, or a dict of scalars that describes one row, to a pandas frame.

    Raises:
        ModelError: If `data` has another type, or its columns differ in length.
    """
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, dict):
        if len({len(x) for x in data.values() if np.ndim(x)}) > 1:
            raise ModelError("The columns in the dict differ in length.")
        if not any(np.ndim(x) for x in data.values()):
            return pd.DataFrame([data])
        return pd.DataFrame({name: _convert_list(x) if isinstance(x, list | tuple) else x for name, x in data.items()})
    if type(data).__module__.startswith("polars") and hasattr(data, "get_columns"):
        return pd.DataFrame({column.name: _convert_polars_column(column) for column in data.get_columns()})
    raise ModelError(f"Expected a pandas or polars DataFrame, not {type(data).__name__}.")


def _convert_list(values: Sequence[object]) -> Sequence[object] | np.ndarray:
    """Keep integers exact beside a None, where pandas would convert them to floats."""
    has_integers = pd.api.types.infer_dtype(values, skipna=True) == "integer"
    return np.array(values, object) if has_integers and pd.isna(list(values)).any() else values


def _convert_polars_column(column: Any) -> _ColumnValues:
    type_name = type(column.dtype).__name__
    if type_name == "Enum":
        return pd.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True)
    if type_name == "Categorical":
        return pd.Categorical(column.to_list())
    # `to_numpy` rounds integers beside a null, has no 128-bit integers, and gives a matrix for nested types.
    is_inexact = column.dtype.is_integer() and (column.has_nulls() or type_name.endswith("128"))
    if is_inexact or column.dtype.is_nested():
        return np.fromiter(column.to_list(), object, len(column))
    return column.to_numpy()


def check_column_names(frame: pd.DataFrame, names: Iterable[object]) -> None:
    """Check that columns exist.

    Args:
        frame: The user's frame.
        names: The names that the formula or an option refers to.

    Raises:
        ModelError: If a name is not that of exactly one column.
    """
    if isinstance(frame.columns, pd.MultiIndex):
        raise ModelError("The frame's columns have several levels. Give each column one name.")
    duplicates = set(frame.columns[frame.columns.duplicated()])
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"Expected the name of a column as a string, not the {type(name).__name__} {name!r}.")
        if name not in frame.columns:
            raise ModelError(
                f"{build_unknown_name_error(name, frame.columns, 'column')}{_diagnose_header(frame, name)}"
            )
        if name in duplicates:
            raise ModelError(f"Two columns are named {name}.")


def _diagnose_header(frame: pd.DataFrame, name: str) -> str:
    """Return a sentence on where the missing column `name` is, or an empty string."""
    if name in frame.index.names:
        return f" {name} is in the index: call reset_index()."
    for header in map(str, frame.columns):
        for separator in ";\t|,":
            if name in (field.strip(' "') for field in header.split(separator)) and separator in header:
                return f" The file's separator seems to be {separator!r}: pass it to read_csv."
    if (frame.head(_MAX_HEADER_ROW_COUNT).reset_index(allow_duplicates=True).astype(str) == name).any(axis=None):
        return " The header seems to be below the file's first line: skip the lines above it in read_csv."
    return ""


def select_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Return the columns `names`, indexed by position. Integers that float64 would round become categories."""
    check_column_names(frame, names)
    numeric = _convert_numeric_columns(frame[list(names)])
    columns = {name: numeric[name] if name in numeric else _convert_column(name, frame[name]) for name in names}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)))


def _convert_numeric_columns(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert the NumPy columns that float64 holds exactly, all at once, since pandas is slow to access each."""
    numeric = frame.loc[:, [isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes]]
    columns = numeric.to_numpy(float).T
    is_long = (np.abs(columns) >= MAX_EXACT_INTEGER).any(1)
    return {name: columns[index] for index, name in enumerate(numeric.columns) if not is_long[index]}


def _convert_column(name: str, column: pd.Series) -> _ColumnValues:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if kind == "string":
        return pd.Categorical(column.to_numpy(object, na_value=None))
    if kind not in ("boolean", "integer", "integer-na", "floating", "mixed-integer-float", "decimal", "empty"):
        texts = [value for value in column if isinstance(value, str)] if column.dtype == object else []
        texts.sort(key=lambda text: text.replace(".", "", 1).lstrip("-").isdigit())
        example = f", such as {texts[0]!r}" if texts else ""
        raise ModelError(f"The column {name} holds {kind} values{example}. Convert it to numbers or to strings.")
    values = column.to_numpy(float, na_value=np.nan)
    is_long = kind.startswith("integer") and np.nanmax(np.abs(values), initial=0) >= MAX_EXACT_INTEGER
    return pd.Categorical(column) if is_long else values


def read_columns(frame: pd.DataFrame, roles: Mapping[str, Collection[Role]]) -> pd.DataFrame:
    """Read the columns of a regression, and check that each suits its use.

    Args:
        frame: The user's frame.
        roles: How the formula uses each column.

    Returns:
        The columns in `roles`, as floats and categoricals, indexed by position.

    Raises:
        ModelError: If a column is missing, has an unsupported type, or would be misread.
    """
    result = select_columns(frame, roles)
    declared_factors = find_categorical_dtypes(frame)
    factors = find_categorical_dtypes(result)
    for name, column_roles in roles.items():
        is_number = Role.NUMBER in column_roles or Role.TERM in column_roles
        is_id = Role.GROUPING in column_roles or Role.DECLARED_FACTOR in column_roles
        if name in declared_factors:
            continue
        if name not in factors:
            if is_id and not is_number:
                check_exact_ids(frame[name])
        elif pd.api.types.is_string_dtype(factors[name].categories):
            check_text_column(result[name], column_roles)
        elif is_number:
            result[name] = _round_integers(result[name], is_id=is_id or Role.COMPARED_LABEL in column_roles)
    _check_total_rows(result)
    return result


def _check_total_rows(frame: pd.DataFrame) -> None:
    """Raise ModelError if a complete first or last row holds the sums of the others, as a spreadsheet's totals do."""
    numeric = frame.select_dtypes(float)
    values = numeric.to_numpy(float)
    for row in (len(frame) - 1, 0) if len(frame) > _MIN_ADDEND_COUNT else ():
        if frame.iloc[row].isna().any():
            continue
        totals = values[row]
        others = np.nan_to_num(np.delete(values, row, 0), copy=False, nan=0, posinf=0, neginf=0)
        counts = np.count_nonzero(others, 0)
        is_largest = (counts >= _MIN_ADDEND_COUNT) & (np.abs(others).max(0) < np.abs(totals)) & np.isfinite(totals)
        with np.errstate(over="ignore", invalid="ignore"):
            is_total = is_largest & (np.abs(others.sum(0) - totals) <= _TOTAL_TOLERANCE * np.abs(totals))
        addend_counts = dict(zip(numeric.columns[is_total], counts[is_total], strict=True))
        if sum(addend_counts.values()) >= _MIN_TOTAL_ADDEND_COUNT:
            raise ModelError(
                f"Row {row} (counting from 0) holds the sum of the other rows in"
                f" {', '.join(list(addend_counts)[:_MAX_LISTED_COLUMN_COUNT])}."
                " Remove it if it is a row of totals. If it is an observation, move it between two other rows."
            )


def has_long_ids(column: pd.Series) -> bool:
    """Return whether a column that has been read holds integer levels that float64 would round."""
    levels = column.cat.categories if is_categorical(column) else ()
    return any(isinstance(level, int | np.integer) and abs(int(level)) >= MAX_EXACT_INTEGER for level in levels)


def check_exact_ids(column: pd.Series) -> None:
    """Check a numeric column that identifies groups or levels.

    Args:
        column: The named column, in the user's dtype.

    Raises:
        ModelError: If it holds floats so large that distinct integers may have been rounded to one value.
    """
    limit = _MAX_EXACT_FLOAT32_INTEGER if str(column.dtype).lower() == "float32" else MAX_EXACT_INTEGER
    largest = np.nanmax(np.abs(column.to_numpy(float, na_value=np.nan)), initial=0)
    if not pd.api.types.is_integer_dtype(column) and limit <= largest < np.inf:
        raise ModelError(
            f"{column.name} holds ids as floats, up to {largest:g}, so distinct ids may have been rounded to one."
            ' Read the column with dtype="Int64" or dtype=str. If the values are exact, pass it as pd.Categorical.'
        )


def _round_integers(column: pd.Series, *, is_id: bool) -> np.ndarray:
    """Convert categories of long integers, such as timestamps in nanoseconds, to floats."""
    integers = column.cat.categories.tolist()
    floats = [float(integer) for integer in integers]
    error = max(abs(integer - int(rounded)) for integer, rounded in zip(integers, floats, strict=True))
    is_merged = len(set(floats)) < len(integers)
    if (is_id and is_merged) or 0 < _MAX_ROUNDING_ERROR * (max(integers) - min(integers)) < error:
        raise ModelError(
            f"{column.name} holds integers such as {integers[-1]}, whose differences floats cannot hold. For a number,"
            " subtract its minimum in the frame. For a factor, use it only in C() or as a grouping."
        )
    return np.array([*floats, np.nan])[column.cat.codes]


def is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def find_categorical_dtypes(frame: pd.DataFrame) -> dict[Any, pd.CategoricalDtype]:
    """Return the dtype of each categorical column, by name."""
    return {name: dtype for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}


def check_weights(column: pd.Series) -> None:
    """Raise ModelError unless `column` holds finite, nonnegative numbers."""
    requirement = f"The weights in {column.name} must be finite numbers that are not negative"
    if is_categorical(column):
        raise ModelError(f"{requirement}, but {describe_non_numeric(column)}")
    if not (np.isfinite(column) & (column >= 0)).all():
        raise ModelError(f"{requirement}.")
