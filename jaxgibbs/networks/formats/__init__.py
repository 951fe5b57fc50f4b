"""Reading networks from files."""

import gzip
import importlib
import os
import zlib
from pathlib import Path

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.network import Network

MAX_FILE_BYTES = 2**28
# The module that parses each format.
_FORMATS = {"bif": "bif", "xmlbif": "xmlbif", "bifxml": "xmlbif", "xml": "xmlbif", "net": "hugin", "uai": "uai"}
_UAI_ORDERS = {"uai-standard": "standard", "uai-pyagrum": "pyagrum", "uai-pgmpy": "pgmpy"}


def read_network(path: str | os.PathLike, format: str | None = None) -> Network:
    """Read a network from a BIF, XMLBIF, Hugin NET or UAI file.

    Args:
        path: The path of the file. A name that ends in `.gz` is decompressed.
        format: "bif", "xmlbif", "net" or "uai". By default it comes from the file name. "uai-standard", "uai-pyagrum"
            and "uai-pgmpy" also state the order of the entries in a UAI file's conditional tables.

    Returns:
        The network.

    Raises:
        ModelError: If the file is invalid or ambiguous. The message gives the line and the cause.
    """
    path = Path(path)
    name = path.name.lower()
    format_name = (format or Path(name.removesuffix(".gz")).suffix).lower().lstrip(".")
    options = {"order": _UAI_ORDERS[format_name]} if format_name in _UAI_ORDERS else {}
    format_name = "uai" if options else format_name
    if format_name not in _FORMATS:
        raise ModelError(f'{path.name}: the format is unknown. Pass format="bif", "xmlbif", "net" or "uai".')
    try:
        with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ModelError(f"The content exceeds the limit of {MAX_FILE_BYTES:,} bytes.")
        # The parsers are imported on demand, since their libraries are slow to import.
        return importlib.import_module(f"{__name__}.{_FORMATS[format_name]}").parse_network(content, **options)
    except (ModelError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ModelError(f"{path.name}: {error}") from None
