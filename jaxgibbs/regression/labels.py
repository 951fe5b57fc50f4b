"""Checks that a column of text holds the labels of a factor, and not numbers, empty cells or misspelled labels."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from enum import Enum, auto

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.messages import emit_warning

MAX_CODE_COUNT = 20  # distinct numbers that a column of text may hold and still be taken for a factor
_MIN_FIXED_CODE_WIDTH = 4  # integers of one width are identifiers if they have at least this many digits
_MAX_LISTED_VARIANT_COUNT = 4

_UNFORMATTED_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# With separators, a currency, a percent sign, padding, or the brackets and minus signs of accounting.
_FORMATTED_NUMBER = re.compile(r"[\s'(+\-\u2212$€£¥₹]*[.,]?\d([\d,.'\u2019]|\s(?=\d{3}))*([eE][+-]?\d+)?[\s)%$€£¥₹-]*")
_OPEN_RANGE = re.compile(r"[<>≤≥]=?\s*\d+|\d+\s*\+|\d+\s*([-\u2013]|to|or)\s*(\d+|more|less|fewer)")
_LEADING_ZERO = re.compile(r"0\d+")
_QUANTITY = re.compile(r"[+-]?\d[\d,.]*\s*(?P<unit>[^\d\s.,+]\D{0,9})")
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0_]+[!?]|N/A|NV|#+)|Err:\d+")
_MISSING_MARKER = re.compile(r"[?.*_\-\u2013\u2014]+|n[./]?[ad]\.?|nan|<na>|nat|null|missing|\\n", re.IGNORECASE)


class Role(Enum):
    """How a formula uses a column."""

    NUMBER = auto()  # in arithmetic
    TERM = auto()  # on its own, so its type decides between a number and a factor
    DECLARED_FACTOR = auto()  # in C()
    COMPARED_LABEL = auto()  # beside == or !=
    GROUPING = auto()


def check_text_column(column: pd.Series, roles: Collection[Role]) -> None:
    """Check a column of text that the user has not made categorical.

    Args:
        column: The text as a named categorical Series, indexed by row position.
        roles: How the formula uses the column.

    Raises:
        ModelError: If it holds numbers, empty cells or spreadsheet errors, or two variants of one label.
    """
    name = str(column.name)
    levels = column.cat.categories.tolist()
    if Role.NUMBER in roles:
        return  # Evaluating the expression raises an error that names the value.
    declaration = f"pass the column as pd.Categorical{f', or write C({_quote_name(name)})' * (Role.TERM in roles)}"
    if Role.TERM in roles and (reason := _find_numeric_evidence(column)):
        raise ModelError(
            f"{name} is text, but {reason} Convert it to numbers, for example with the na_values, thousands or decimal"
            f" option of read_csv. If it is a factor, {declaration}."
        )
    if {Role.TERM, Role.GROUPING} & set(roles) and (marker := _find_missing_label(levels)) is not None:
        raise ModelError(
            f"{name} holds {_locate_value(column, marker)}, which marks a missing value. Replace it with None, for"
            f" example with the na_values option of read_csv. If it is a level, {declaration}."
        )
    if variants := _find_label_variants(levels):
        message = (
            f"{name} has the levels {' and '.join(map(_format_label, variants[:_MAX_LISTED_VARIANT_COUNT]))},"
            " which differ only in case, spaces, a final period or Unicode form."
            " Merge them, for example with .str.strip().str.lower()."
            " If they are distinct, pass the column as pd.Categorical."
        )
        if set(roles) != {Role.DECLARED_FACTOR}:
            raise ModelError(message)
        emit_warning(message)
    if Role.TERM in roles and len(levels) > MAX_CODE_COUNT and _has_unformatted_integers(levels):
        emit_warning(
            f"{name} holds {len(levels):,} distinct integers as text, so it is a factor. For a slope, convert it with"
            f" pd.to_numeric. To confirm the factor, {declaration}."
        )


def check_new_labels(name: str, new_labels: Iterable[object], fitted_labels: Collection[object]) -> None:
    """Check the unseen values of a grouping column, which would otherwise become new groups.

    Args:
        name: The column's name.
        new_labels: The values that were not fitted.
        fitted_labels: The distinct values that were fitted.

    Raises:
        ModelError: If a new value marks a missing value, or is a variant of a fitted or a new one.
    """
    variants = {_normalize_id(label): label for label in fitted_labels}
    is_case_sensitive = len(variants) < len(fitted_labels)
    is_numeric = all(_UNFORMATTED_NUMBER.fullmatch(key) for key in variants)
    for label in new_labels:
        if isinstance(label, str) and (
            _is_empty_or_error(label) or (is_numeric and _MISSING_MARKER.fullmatch(label.strip()))
        ):
            raise ModelError(
                f"{name} holds {label!r}, which marks a missing value. Replace it with None, or name a new group."
            )
        other = variants.setdefault(_normalize_id(label), label)
        if other != label and not is_case_sensitive:
            raise ModelError(
                f"{name} holds {_format_label(label)}, which differs from its level {_format_label(other)}"
                " only in case, spaces or format. Use one spelling, or another name for a new group."
            )


def describe_non_numeric(column: pd.Series) -> str:
    """Return the end of a sentence that says why the categorical `column` is not numeric, and the remedy."""
    levels = column.cat.remove_unused_categories().cat.categories
    for level in levels:
        if isinstance(level, str) and not _UNFORMATTED_NUMBER.fullmatch(level):
            return f"it holds {level!r}. Convert the column to numbers, with None for missing values."
    return "it holds text or categories. Convert it with pd.to_numeric."


def _find_label_variants(levels: Iterable[str]) -> list[str]:
    """Return the first set of `levels` that are equal once normalized, or an empty list."""
    variants: dict[str, list[str]] = {}
    for level in levels:
        variants.setdefault(_normalize_label(level), []).append(level)
    return next((group for group in variants.values() if len(group) > 1), [])


def _find_numeric_evidence(column: pd.Series) -> str | None:
    """Return the reason to doubt that this text is a factor, as the end of a sentence, or None."""
    counts = column.value_counts(sort=False).to_dict()
    row_count = sum(counts.values())
    numbers = [level for level in counts if _FORMATTED_NUMBER.fullmatch(level)]
    non_numbers = [level for level in counts if not _FORMATTED_NUMBER.fullmatch(level)]
    text_levels = [level for level in non_numbers if not _is_missing_marker(level)]
    has_many_levels = len(counts) > MAX_CODE_COUNT
    has_few_repeats = len(counts) > row_count / 2
    is_mostly_numeric = len(numbers) > len(text_levels) or sum(counts[level] for level in numbers) > row_count / 2
    if is_mostly_numeric and not _has_fixed_width_codes(numbers, text_levels):
        has_few_codes = len(numbers) <= MAX_CODE_COUNT and all(level.strip().isdigit() for level in numbers)
        # Beside a few integer codes, a range such as "3+" or a recurring word such as "other" is one more label.
        suspects = [
            level
            for level in non_numbers
            if _is_missing_marker(level) or not (has_few_codes and (counts[level] > 1 or _OPEN_RANGE.fullmatch(level)))
        ]
        suspects += [level for level in numbers if not _UNFORMATTED_NUMBER.fullmatch(level)]
        if suspects:
            return f"it holds numbers, with {_locate_value(column, suspects[0])}."
        has_fractions = not all(level.lstrip("+-").isdigit() for level in numbers)
        if (has_many_levels and not _has_unformatted_integers(numbers)) or (has_fractions and has_few_repeats):
            return f"it holds {len(numbers):,} distinct numbers, such as {numbers[0]!r}."
    if not has_many_levels:
        return None
    units = {match and match["unit"] for match in map(_QUANTITY.fullmatch, text_levels)}
    if len(text_levels) > MAX_CODE_COUNT and len(units) == 1 and None not in units:
        return f"it holds numbers with a unit, such as {text_levels[0]!r}."
    if has_few_repeats and not any(map(_LEADING_ZERO.fullmatch, numbers)):
        return f"it has {len(counts):,} distinct values in {row_count:,} rows, such as {next(iter(counts))!r}."
    return None


def _has_fixed_width_codes(numbers: list[str], text_levels: list[str]) -> bool:
    """Return whether the levels are identifiers such as postcodes: digits of one width, or with leading zeros."""
    if not numbers or not all(level.isdigit() for level in numbers):
        return False
    has_one_width = len({len(level) for level in numbers}) == 1 and len(numbers[0]) >= _MIN_FIXED_CODE_WIDTH
    is_alphanumeric = all(re.fullmatch(r"(?=.*\d)[A-Z\d][A-Z\d -]{3,}", level) for level in text_levels)
    return any(map(_LEADING_ZERO.fullmatch, numbers)) or (has_one_width and is_alphanumeric)


def _has_unformatted_integers(levels: list[str]) -> bool:
    return all(level.isdigit() for level in levels) and not _has_fixed_width_codes(levels, [])


def _find_missing_label(levels: list[str]) -> str | None:
    """Return a level that marks a missing value. Among text labels, only empty cells and errors count, not "NA"."""
    markers = [level for level in levels if _is_missing_marker(level)]
    labels = set(levels) - set(markers)
    if markers and labels and all(_UNFORMATTED_NUMBER.fullmatch(x) or x.lower() in ("true", "false") for x in labels):
        return markers[0]
    return next(filter(_is_empty_or_error, markers), None)


def _is_empty_or_error(level: str) -> bool:
    return not level.strip() or bool(_SPREADSHEET_ERROR.fullmatch(level.strip()))


def _is_missing_marker(level: str) -> bool:
    return _is_empty_or_error(level) or bool(_MISSING_MARKER.fullmatch(level.strip()))


def _normalize_label(level: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", level).lower().split())
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text)).strip()
    return text.removesuffix(".") or text


def _format_label(label: object) -> str:
    """Return the `repr` of `label`, with escapes if it would look like another Unicode form of the same text."""
    return repr(label) if unicodedata.is_normalized("NFC", str(label)) else ascii(label)


def _normalize_id(label: object) -> str:
    """Normalize a label so that "007", "7" and 7.0 are equal, as they are after a CSV reader has parsed them."""
    text = _normalize_label(str(label))
    match = re.fullmatch(r"0*(\d+)(\.0*)?", text)
    return match[1] if match else text


def _locate_value(column: pd.Series, value: str) -> str:
    return f"{value!r} in row {np.argmax(column == value)} (counting from 0)"


def _quote_name(name: str) -> str:
    return name if name.replace(".", "_").isidentifier() else f"`{name}`"
