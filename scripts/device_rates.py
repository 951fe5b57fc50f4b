"""A device's measured bandwidth and matmul rate, and the fraction of each that a sweep achieves.

The cost of a sweep is a lower bound. Each pass over the data writes and reads one float for each chain and row, and
multiplies by the design matrix twice. An augmented pass also computes the Gram matrix, unless its weights are constant.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from reporting import time_call

from jaxgibbs.kernels.gaussian.block import GaussianBlock
from jaxgibbs.sampling.stages import Stage

_COPY_COUNT = 8


class DeviceRates(NamedTuple):
    bytes_per_second: float
    flops_per_second: float  # This is at the full float32 precision that jaxgibbs uses.


def measure_device_rates():
    def measure_seconds(function, x):
        return min(time_call(lambda: function(x).block_until_ready()).seconds for _ in range(5))

    dimension = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((dimension, dimension))
    buffer = jnp.tile(matrix, (4, 1))
    copy_repeatedly = jax.jit(lambda x: jax.lax.fori_loop(0, _COPY_COUNT, lambda _, x: x + 1, x))
    square_matrix = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return DeviceRates(
        bytes_per_second=2 * _COPY_COUNT * buffer.nbytes / measure_seconds(copy_repeatedly, buffer),
        flops_per_second=2 * dimension**3 / measure_seconds(square_matrix, matrix),
    )


def _estimate_sweep_cost(update):
    """Return the bytes and the flops of one sweep of one chain."""
    augmented_fraction = update.get_kernel_fractions().get("augmented", 0)
    gram_count = augmented_fraction
    if isinstance(update, GaussianBlock):
        tiles = (update.whitened.gibbs_terms or update.whitened.hmc_terms)[0].tiles
        row_count = tiles.base_predictor.size
        column_count = tiles.design.shape[-1]
        num_integration_steps = int(update.step_count)
        gram_count *= not tiles.likelihood.has_constant_precision
    else:
        column_count, row_count = update.target.arrays.matrix.dense.shape
        num_integration_steps = int(update.hmc.step_count) if update.hmc else 0
    pass_count = augmented_fraction + (1 - augmented_fraction) * num_integration_steps
    return 8 * row_count * pass_count, row_count * column_count * (4 * pass_count + gram_count * (column_count + 1))


def measure_sweep_rate(posterior, duration_seconds):
    """Return the sweeps per second of all chains together, with no draws copied to the host."""
    chains = posterior.resume.chains
    sweep_count = 8
    seconds = 0
    while seconds < duration_seconds / 4:
        sweep_count *= 4
        seconds = time_call(Stage(chains, 1, lambda *_: {}, thin=sweep_count).run).seconds
    return chains.chain_count * sweep_count / seconds


def compute_utilization(posterior, sweeps_per_second, rates):
    """Return the fractions of the bandwidth and of the matmul rate in `rates` that `sweeps_per_second` achieves."""
    chains = posterior.resume.chains
    sweep_rate = sweeps_per_second / len(chains.devices.members)
    return [sweep_rate * cost / rate for cost, rate in zip(_estimate_sweep_cost(chains.updates[0]), rates, strict=True)]
