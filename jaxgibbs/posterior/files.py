"""The saved form of a posterior: one netCDF file, which ArviZ opens. docs/files.md describes it."""

from __future__ import annotations

import json
import os
import stat
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgibbs.errors import ModelError, describe_failure

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 3
_HEADER_DEFAULTS = {"thin": 1, "streams": [], "fingerprints": None}  # for the keys that formats 1 and 2 lack
PathLike = str | os.PathLike[str]


class FileContents(NamedTuple):
    """The arguments of `write_netcdf`, as `read_netcdf` returns them."""

    header: dict[str, Any]
    tree: xr.DataTree
    arrays: dict[str, dict[str, np.ndarray]]


@contextmanager
def replace_atomically(path: Path, *, create_parents: bool = False) -> Iterator[Path]:
    """Yield a temporary path, whose file atomically replaces `path` once it is complete and on the disk.

    Args:
        path: The destination. A symbolic link is followed, and an existing file's mode and ownership are kept.
        create_parents: Whether to create the parent directories.

    Raises:
        ModelError: If a file operation fails. `path` is then unchanged, and no temporary file remains.
    """
    try:
        target = Path(os.path.realpath(path, strict=os.path.ALLOW_MISSING))
        if target.exists() and not target.is_file():
            raise ModelError(f"Cannot write {path}: it is not a regular file.")
        if create_parents:
            target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving") as directory:
            yield (temporary_path := Path(directory, "new"))
            with temporary_path.open("r+b") as file:
                if target.exists():
                    _copy_permissions(target.stat(), temporary_path)
                os.fsync(file)
            temporary_path.replace(target)
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror or error}.") from error


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    for owner, group in ((-1, original.st_gid), (original.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):  # Only root can change the owner, and only a member can assign the group.
            os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(original.st_mode))


def write_netcdf(
    path: PathLike, tree: xr.DataTree, header: Mapping[str, Any], arrays: Mapping[str, Mapping[str, np.ndarray]]
) -> None:
    """Write a netCDF file atomically.

    Args:
        path: The destination.
        tree: The groups that ArviZ reads.
        header: JSON-serializable metadata.
        arrays: Further arrays, by group and name. They are stored as v0, v1, ..., so any name is valid.

    Raises:
        ModelError: If the write fails. An existing file is then unchanged.
    """
    import xarray as xr

    tree = tree.copy()
    for group, group_arrays in arrays.items():
        variables = {
            f"v{index}": ([f"v{index}_{axis}" for axis in range(x.ndim)], x)
            for index, x in enumerate(group_arrays.values())
        }
        tree[group] = xr.Dataset(variables)
    tree.attrs = {
        "jaxgibbs_format": FORMAT_VERSION,
        "jaxgibbs": json.dumps(
            {**header, "names": {group: list(group_arrays) for group, group_arrays in arrays.items()}}
        ),
    }
    encoding = {
        node.path: {name: {"fletcher32": True} for name, x in node.data_vars.items() if x.size > 1}
        for node in tree.leaves
    }
    # HDF5 crashes the process when one of its own writes fails, so it writes only to memory.
    content = tree.to_netcdf(engine="h5netcdf", encoding=encoding)
    with replace_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(content)


def read_netcdf(path: PathLike) -> FileContents:
    """Read a file of any supported format version.

    Raises:
        ModelError: If the file is missing, corrupt, not saved by jaxgibbs, or of a newer format.
    """
    import xarray as xr

    if not Path(path).is_file():
        raise ModelError(f"There is no file {path}.")
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            version = tree.attrs.get("jaxgibbs_format")
            if version in range(1, FORMAT_VERSION + 1):
                header = json.loads(tree.attrs["jaxgibbs"])
                tree.load()
                arrays = {
                    group: {name: np.asarray(tree[group][f"v{index}"]) for index, name in enumerate(names)}
                    for group, names in header["names"].items()
                }
                if "sites" not in arrays:
                    header = _drop_overwritten_sites(path, header, tree)
                return FileContents(_HEADER_DEFAULTS | header, tree, arrays)
    except Exception as error:
        raise ModelError(f"{path} is corrupt, or is not a netCDF file ({describe_failure(error)}).") from error
    if version is None:
        raise ModelError(f"{path} was not saved by jaxgibbs.")
    raise ModelError(
        f"{path} has the format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade jaxgibbs."
    )


def _drop_overwritten_sites(path: PathLike, header: dict[str, Any], tree: xr.DataTree) -> dict[str, Any]:
    """Return the header without the sites whose draws a coordinate overwrote.

    Formats 1 and 2 wrote the coordinate `b_dim_0` of a vector `b` over the draws of a site with that name.
    """
    overwritten = [name for name, variable in header["sites"].items() if variable in tree["posterior"].coords]
    if not overwritten:
        return header
    warnings.warn(
        f"{path} does not hold the draws of {', '.join(overwritten)}, which a coordinate overwrote.", stacklevel=4
    )
    sites = {name: variable for name, variable in header["sites"].items() if name not in overwritten}
    return header | {"sites": sites, "latents": [name for name in header["latents"] if name not in overwritten]}
