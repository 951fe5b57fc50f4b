"""The extension interface: user-defined updates for `plan(model, use=[...])`."""

from jaxgibbs.kernels.base import Update
from jaxgibbs.planner.rules.custom import conditional
from jaxgibbs.planner.rules.nuts import nuts
from jaxgibbs.pytree import pytree, static

__all__ = ["Update", "conditional", "nuts", "pytree", "static"]
