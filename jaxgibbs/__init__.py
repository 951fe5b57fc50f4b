"""Gibbs sampling with automatic augmentation, for NumPyro models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxgibbs import distributions, families, priors, random, testing, updates
from jaxgibbs.distributions import Probit
from jaxgibbs.errors import ConvergenceWarning, ModelError
from jaxgibbs.model import Density, Model
from jaxgibbs.networks import Answer, Network, read_network
from jaxgibbs.planner import Plan, plan
from jaxgibbs.posterior import Posterior
from jaxgibbs.posterior.arviz_interface import compare
from jaxgibbs.sampling import AutoGibbs, sample, sample_many

if TYPE_CHECKING:
    from jaxgibbs.loading import load
    from jaxgibbs.regression import Fit, Regression, regress

# These import pandas and formulaic, which sampling a model does not wait for.
_LAZY = {"Fit": "regression", "Regression": "regression", "regress": "regression", "load": "loading"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxgibbs' has no attribute {name!r}")
    return getattr(import_module(f"jaxgibbs.{_LAZY[name]}"), name)


__all__ = [
    "Answer",
    "AutoGibbs",
    "ConvergenceWarning",
    "Density",
    "Fit",
    "Model",
    "ModelError",
    "Network",
    "Plan",
    "Posterior",
    "Probit",
    "Regression",
    "compare",
    "distributions",
    "families",
    "load",
    "plan",
    "priors",
    "random",
    "read_network",
    "regress",
    "sample",
    "sample_many",
    "testing",
    "updates",
]
