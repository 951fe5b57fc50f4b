"""A private, size-limited directory of compiled programs. docs/scale.md describes it for users.

Each entry is a file with a checksum, so it needs no lock: a reader treats a partial, interleaved or damaged file as a
miss. Any failure of the file system also costs only a compilation.
"""

import gzip
import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

DIRECTORY_VARIABLE = "JAXGIBBS_CACHE_DIR"
DISABLE_VARIABLE = "JAXGIBBS_DISABLE_CACHE"
MAX_CACHE_BYTES = 2**30

# The first hexadecimal digit of a key selects a subdirectory, so that eviction lists only a part of the entries.
_SHARD_COUNT = 16
_SUFFIX = ".jaxgibbs"


def is_enabled() -> bool:
    return os.environ.get(DISABLE_VARIABLE, "") in ("", "0")


def read_entry(key: str) -> bytes | None:
    """Return the content that was stored for the hexadecimal `key`, or None."""
    with suppress(OSError, EOFError, zlib.error):
        path = _prepare_entry_path(key)
        stored_key, _, content = gzip.decompress(path.read_bytes()).partition(b"\n")
        with suppress(OSError):  # A read-only cache can still be read.
            os.utime(path)
        return content if stored_key == key.encode() else None
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store `content`, and then evict the least recently used entries that exceed the size limit."""
    with suppress(OSError):
        path = _prepare_entry_path(key)
        path.write_bytes(gzip.compress(key.encode() + b"\n" + content, compresslevel=1))
        statuses = {entry: entry.stat() for entry in path.parent.glob(f"*{_SUFFIX}")}
        total_bytes = 0
        for entry in sorted(statuses, key=lambda entry: -statuses[entry].st_mtime_ns):
            total_bytes += statuses[entry].st_size
            if total_bytes > MAX_CACHE_BYTES / _SHARD_COUNT:
                entry.unlink(missing_ok=True)


def _prepare_entry_path(key: str) -> Path:
    """Create the directories of an entry, and return its path.

    Raises:
        OSError: If they cannot be created, or if another user could put a program in them. Loading an entry runs code.
    """
    root = Path(os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_cache_dir("jaxgibbs")).expanduser()
    for directory in root, root / key[0]:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            raise PermissionError(f"Other users can write to {directory}.")
    return root / key[0] / f"{key}{_SUFFIX}"
