"""Inspection of the source location of a jaxpr equation, for information that its parameters do not record."""

import dis
import functools
import importlib.resources
import itertools
import os
from collections.abc import Sequence
from types import CodeType

from jaxlib.xla_client import Traceback

_LIBRARY_DIRECTORIES = tuple(f"{importlib.resources.files(name)}{os.sep}" for name in ("jax", "numpyro", "jaxgibbs"))


def is_library_file(path: str) -> bool:
    """Return whether `path` is in JAX, NumPyro or this package."""
    return path.startswith(_LIBRARY_DIRECTORIES)


def is_called_by_user(traceback: Traceback | None, function_name: str) -> bool:
    """Return whether the direct caller of `function_name` in a JAX traceback is outside the libraries."""
    frames = itertools.pairwise(traceback.frames if traceback else ())
    caller = next((outer for inner, outer in frames if inner.function_name == function_name), None)
    return caller is not None and not is_library_file(caller.file_name)


def has_keyword_argument(tracebacks: Sequence[Traceback | None], keyword: str) -> bool:
    """Return whether the innermost call in the user's code passes the argument `keyword` by name.

    Args:
        tracebacks: The JAX tracebacks of an equation and of the jitted calls around it, innermost first.
        keyword: The name of the argument.
    """
    for traceback in filter(None, tracebacks):
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if not is_library_file(code.co_filename):
                return keyword in _get_keyword_names(code, offset)
    return False


@functools.lru_cache(256)
def _get_keyword_names(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return the keyword names of the call instruction at the bytecode `offset`."""
    *_, previous, current = (x for x in dis.get_instructions(code) if x.offset <= offset)
    return previous.argval if current.opname == "CALL_KW" else ()
