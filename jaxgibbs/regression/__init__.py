"""Regression from a formula: a NumPyro model built from a data frame, and tables and figures of its posterior."""

from jaxgibbs.regression.fit import Fit
from jaxgibbs.regression.fitting import regress
from jaxgibbs.regression.regression import Regression

__all__ = ["Fit", "Regression", "regress"]
