"""Execution of a plan: initial values, warm-up, the compiled sampling loop, sharding and checkpoints."""

from jaxgibbs.sampling.batches import sample_many
from jaxgibbs.sampling.fitting import sample
from jaxgibbs.sampling.numpyro_kernel import AutoGibbs

__all__ = ["AutoGibbs", "sample", "sample_many"]
