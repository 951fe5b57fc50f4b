"""Warnings, errors and formatting that the modules of this package share."""

import difflib
import warnings
from collections.abc import Iterable, Sequence

from jaxgibbs.errors import ModelError

_MIN_SUGGESTION_SIMILARITY = 0.5  # difflib's ratio between a misspelled name and the name that an error suggests
_MAX_LISTED_NAME_COUNT = 12


def emit_warning(message: str) -> None:
    """Emit `message` as a UserWarning, attributed to the first caller outside jaxgibbs."""
    warnings.warn(message, skip_file_prefixes=(__file__.rpartition("regression")[0],), stacklevel=2)


def build_unknown_name_error(name: object, valid_names: Iterable[object], category: str) -> ModelError:
    """Return an error that suggests the valid name closest to `name`, or else lists the valid names.

    Args:
        name: The name that the user passed.
        valid_names: The names that exist.
        category: What the name should refer to, such as "column".
    """
    text = str(name)
    candidates = [str(candidate) for candidate in valid_names]
    matches = (
        [candidate for candidate in candidates if candidate.strip() == text.strip()]
        or difflib.get_close_matches(text, candidates, 1, _MIN_SUGGESTION_SIMILARITY)
        or [candidate for candidate in candidates if candidate.lower() == text.lower()]
    )
    if matches:
        match = matches[0]
        hint = f"Did you mean {match if match == match.strip() and match.isprintable() else repr(match)}?"
    else:
        hint = f"There are {format_truncated_list(candidates, _MAX_LISTED_NAME_COUNT)}."
    return ModelError(f"There is no {category} {name}. {hint}")


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` with commas, and append an ellipsis if there are more."""
    return ", ".join(names[:max_count]) + (", ..." if len(names) > max_count else "")


def format_level(level: object) -> str:
    """Return the label of a factor's level. A float with an integer value has no decimal point."""
    return str(int(level)) if isinstance(level, float) and level.is_integer() else str(level)
