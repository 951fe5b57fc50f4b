"""A NumPyro model as validated factors and latent sites."""

from jaxgibbs.model.density import Density
from jaxgibbs.model.model import Model
from jaxgibbs.model.structure import Factor, Latent, Structure

__all__ = ["Density", "Factor", "Latent", "Model", "Structure"]
