"""Serialization of a regression. A file stores the formula and the columns, and loading rebuilds the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxgibbs.errors import ModelError
from jaxgibbs.regression.frames import is_categorical
from jaxgibbs.regression.indexes import decode_index, encode_index
from jaxgibbs.regression.legacy import LegacyRegression
from jaxgibbs.regression.prior_formats import decode_prior, encode_prior
from jaxgibbs.regression.regression import Regression


class _SavedRegression(Regression):
    _checks_input = False


_CLASSES_BY_VERSION = {cls.parser_version: cls for cls in (LegacyRegression, _SavedRegression)}


def encode_regression(regression: Regression) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a header that `json.dumps` accepts, and the fitted columns, with each factor as its integer codes."""
    data = regression.data
    factors = {name: data[name].cat for name in data if is_categorical(data[name])}
    header = {
        "formula": regression.formula,
        "parser_version": regression.parser_version,
        "columns": regression.column_names,
        "family": regression.family,
        "weights": regression.weights_column,
        "prior": encode_prior(regression.prior),
        "priors": {name: encode_prior(prior) for name, prior in regression.priors.items()},
        "options": regression.options,
        "levels": {name: encode_index(column.categories) for name, column in factors.items()},
        "ordered": [name for name, column in factors.items() if column.ordered],
        "index": encode_index(regression.index),
        "given_rows": regression.source_row_count,
        "incomplete": regression.incomplete_row_count,
    }
    return header, {name: (factors[name].codes if name in factors else data[name]).to_numpy() for name in data}


def _decode_labels(labels: list[Any] | Mapping[str, Any]) -> pd.Index:
    """Read an encoded index, or the list of labels that a file with no `parser_version` holds."""
    return pd.Index(labels) if isinstance(labels, list) else decode_index(labels)


def decode_regression(header: Mapping[str, Any], columns: Mapping[str, np.ndarray]) -> Regression:
    """Rebuild a regression from the results of `encode_regression`, with the parser that it was fitted with.

    Raises:
        ModelError: If the parser version is unknown, or the formula or a prior is invalid.
    """
    version = header.get("parser_version", LegacyRegression.parser_version)
    if version not in _CLASSES_BY_VERSION:
        raise ModelError(f"The fit's formula has the parser version {version}, which is unknown. Upgrade jaxgibbs.")
    factors = {
        name: pd.Categorical.from_codes(columns[name], _decode_labels(levels), name in header["ordered"])
        for name, levels in header["levels"].items()
    }
    regression = _CLASSES_BY_VERSION[version](
        header["formula"],
        pd.DataFrame({**columns, **factors}).reindex(columns=header.get("columns", list(columns))),
        header["family"],
        weights=header["weights"],
        prior=decode_prior(header["prior"]),
        priors={name: decode_prior(prior) for name, prior in header["priors"].items()},
        **header["options"],
    )
    regression.source_row_count = header["given_rows"]
    regression.incomplete_row_count = header["incomplete"]
    regression.index = _decode_labels(header["index"])
    return regression
