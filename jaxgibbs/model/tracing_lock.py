"""Isolation of NumPyro's process-wide state (the handler stack and the validation flag) between threads."""

import contextlib
import sys
import threading
from collections import UserList
from collections.abc import Iterator
from typing import Any

import numpyro.primitives
from numpyro.distributions import Distribution

_LOCK = threading.RLock()


class _ThreadLocalStack(threading.local, UserList):
    """A handler stack with separate contents in each thread. The main thread keeps NumPyro's original list."""

    def __init__(self, main_stack: list[Any]) -> None:
        self.data = main_stack if threading.current_thread() is threading.main_thread() else []

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


class _ValidationOverride:
    """A descriptor for `Distribution._validate_args` that overrides the default in the creating thread only."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.thread_id = threading.get_ident()
        self.previous = vars(Distribution)["_validate_args"]

    def __get__(self, instance: Any, owner: type | None = None) -> bool:
        if threading.get_ident() == self.thread_id:
            return self.is_enabled
        return self.previous.__get__(instance) if isinstance(self.previous, _ValidationOverride) else self.previous


@contextlib.contextmanager
def lock_numpyro_state(*, validate: bool = False) -> Iterator[None]:
    """Hold the process-wide re-entrant lock for running a model function, and set validation for this thread.

    The lock serializes model functions, which may be stateful handler objects. Other threads keep their own
    validation setting, and this thread's is restored on exit.

    Args:
        validate: Whether distributions validate their arguments and values inside the context.
    """
    with _LOCK:
        override: Any = _ValidationOverride(validate)
        Distribution._validate_args = override
        try:
            yield
        finally:
            if vars(Distribution)["_validate_args"] is override:  # Otherwise `enable_validation` set a new default.
                Distribution._validate_args = override.previous


def _install_thread_local_stack() -> None:
    """Replace NumPyro's handler stack in each of its modules that has imported it.

    A lock is not sufficient: with one shared stack, the handlers of a thread that calls NumPyro directly would
    intercept the sites of a model that another thread is tracing.
    """
    shared_stack = numpyro.primitives._PYRO_STACK
    local_stack = _ThreadLocalStack(shared_stack)
    for name, module in sys.modules.copy().items():
        if name.startswith("numpyro.") and vars(module).get("_PYRO_STACK") is shared_stack:
            vars(module)["_PYRO_STACK"] = local_stack


# At import, since a thread that is inside a handler cannot switch stacks.
_install_thread_local_stack()
