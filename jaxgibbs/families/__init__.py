"""Families analyze factors. Each likelihood or prior is one module, which registers the distributions that it handles.

Every module in this package is imported here, so a new family needs no entry anywhere else.
"""

import importlib
import pkgutil

from jaxgibbs.families.analysis import analyze_factor, expand_factor, get_log_density_terms
from jaxgibbs.families.custom import register

__all__ = ["analyze_factor", "expand_factor", "get_log_density_terms", "register"]


def _import_family_modules() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")


_import_family_modules()
