"""Random variates in pure JAX, with no loops. The samplers broadcast, and work under `jit` and `vmap`."""

from jaxgibbs.random._gamma import gamma, log_gamma
from jaxgibbs.random._inverse_gaussian import inverse_gaussian
from jaxgibbs.random._normal import normal, truncated_normal
from jaxgibbs.random._polya_gamma import polya_gamma
from jaxgibbs.random._uniform import uniform

__all__ = ["gamma", "inverse_gaussian", "log_gamma", "normal", "polya_gamma", "truncated_normal", "uniform"]
