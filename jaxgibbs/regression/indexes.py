"""Conversion of a pandas index to and from JSON data, with its type, dtype, names, time zone and frequency."""

import datetime
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

# The labels of an object index that are saved as text, with their parsers.
_TEXT_TYPES: dict[type, Callable[[str], Any]] = {
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    Decimal: Decimal,
    UUID: UUID,
}
_PARSERS = {cls.__name__: parser for cls, parser in _TEXT_TYPES.items()}


def encode_index(index: pd.Index) -> dict[str, Any]:
    """Convert an index to data that `json.dumps` accepts.

    Args:
        index: Any pandas index. A label of a class that pandas does not know is saved as its `str`.

    Returns:
        The input of `decode_index`.
    """
    return {"names": [_encode_label(name) for name in index.names], **_encode_values(index)}


def decode_index(data: Mapping[str, Any]) -> pd.Index:
    """Rebuild an index.

    Args:
        data: The result of `encode_index`.

    Returns:
        An index equal to the encoded one.
    """
    index = _decode_values(data)
    index.names = [_decode_label(name) for name in data["names"]]
    return index


def _encode_values(index: pd.Index) -> dict[str, Any]:
    match index:
        case pd.RangeIndex():
            return {"type": "range", "values": [index.start, index.stop, index.step]}
        case pd.MultiIndex():
            levels = [encode_index(level) for level in index.levels]
            return {"type": "multi", "levels": levels, "values": [codes.tolist() for codes in index.codes]}
        case pd.CategoricalIndex():
            return {
                "type": "categorical",
                "levels": encode_index(index.categories),
                "ordered": index.ordered,
                "values": index.codes.tolist(),
            }
        case pd.IntervalIndex():
            bounds = [encode_index(index.left), encode_index(index.right)]
            return {"type": "interval", "closed": index.closed, "values": bounds}
        case pd.PeriodIndex():
            return {"type": "period", "frequency": index.freqstr, "values": index.asi8.tolist()}
        case pd.DatetimeIndex() | pd.TimedeltaIndex():
            return {
                "type": "time",
                "dtype": f"{index.dtype.kind}8[{index.unit}]",
                "zone": _encode_zone(getattr(index, "tz", None)),
                "frequency": _encode_frequency(index),
                "values": index.asi8.tolist(),
            }
    return {"type": "plain", "dtype": str(index.dtype), "values": [_encode_label(label) for label in index.tolist()]}


def _decode_values(data: Mapping[str, Any]) -> pd.Index:
    values = data["values"]
    match data["type"]:
        case "range":
            return pd.RangeIndex(*values)
        case "multi":
            return pd.MultiIndex([decode_index(level) for level in data["levels"]], values)
        case "categorical":
            return pd.CategoricalIndex(pd.Categorical.from_codes(values, decode_index(data["levels"]), data["ordered"]))
        case "interval":
            return pd.IntervalIndex.from_arrays(*map(decode_index, values), closed=data["closed"])
        case "period":
            return pd.PeriodIndex.from_ordinals(values, freq=data["frequency"])
        case "time":
            index = pd.Index(np.array(values, np.int64).view(data["dtype"]))
            if data["zone"] is not None:
                index = index.tz_localize("UTC").tz_convert(_decode_zone(data["zone"]))
            return type(index)(index, freq=data["frequency"])
    return pd.Index([_decode_label(label) for label in values], dtype=data["dtype"], tupleize_cols=False)


def _encode_zone(zone: datetime.tzinfo | None) -> str | float | None:
    """Return the name of a time zone, or else its offset in seconds. A zone with neither is saved as UTC."""
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or (zone.utcoffset(None) or datetime.timedelta()).total_seconds()


def _decode_zone(zone: str | float) -> str | datetime.tzinfo:
    return zone if isinstance(zone, str) else datetime.timezone(datetime.timedelta(seconds=zone))


def _encode_frequency(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> str | None:
    """Return the name of the frequency, unless it does not rebuild the index, as with custom holidays."""
    try:
        type(index)(index.copy(), freq=index.freqstr)
    except ValueError:
        return None
    return index.freqstr


def _encode_label(label: object) -> Any:
    if label is pd.NA:
        return {"type": "missing"}
    if isinstance(label, tuple):
        return {"type": "tuple", "value": [_encode_label(item) for item in label]}
    if isinstance(label, datetime.datetime | datetime.timedelta | np.datetime64 | pd.Period | pd.Interval):
        return {"type": "scalar", "value": encode_index(pd.Index([label]))}
    if type(label) in _TEXT_TYPES:
        return {"type": type(label).__name__, "value": str(label)}
    if isinstance(label, bytes):
        return {"type": "bytes", "value": label.hex()}
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float | None) else str(label)


def _decode_label(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    match data["type"]:
        case "missing":
            return pd.NA
        case "tuple":
            return tuple(_decode_label(item) for item in data["value"])
        case "scalar":
            return decode_index(data["value"])[0]
        case "bytes":
            return bytes.fromhex(data["value"])
    return _PARSERS[data["type"]](data["value"])
