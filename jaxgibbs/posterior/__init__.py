"""The result of a run: its summary, predictions, model comparison and saved form."""

from jaxgibbs.posterior.posterior import Posterior

__all__ = ["Posterior"]
