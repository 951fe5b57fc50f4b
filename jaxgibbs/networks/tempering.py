"""Parallel tempering with alternating even and odd swaps (Syed, Bouchard-Cote, Deligiannidis and Doucet 2022).

A zero weight is stored as a large finite penalty, so the hottest replica draws uniformly from all states and the chain
is irreducible. A replica that travels from the hottest to the coldest level carries a state that is independent of the
initial state.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.random import uniform

_INITIAL_REPLICA_COUNT = 8
_MAX_REPLICA_COUNT = 64
_REJECTION_OFFSET = 1e-3  # It keeps the cumulative barrier strictly increasing, so that it can be inverted.


class ReplicaState(NamedTuple):
    """The replicas of one chain, from the hottest to the coldest. The coldest is the chain itself.

    Attributes:
        assignments: The states of the Gibbs variables, as [slot, replica].
        is_regenerated: Whether each replica has visited the hottest level since its last visit to the coldest.
        round_trip_count: The number of regenerated replicas that have arrived at the coldest level.
        rejection_sums: For each pair of adjacent levels, the swap rejection probability summed over the sweeps.
        iteration: The number of swap rounds so far. Its parity selects the even or the odd pairs.
    """

    assignments: Array
    is_regenerated: Array
    round_trip_count: Array
    rejection_sums: Array
    iteration: Array


def swap_replicas(
    key: Array, replicas: ReplicaState, log_densities: Array, inverse_temperatures: Array
) -> ReplicaState:
    """Run one round of swaps. `replicas` and `log_densities` have the chains on an additional last axis."""
    log_acceptance = jnp.minimum(jnp.diff(inverse_temperatures)[:, None] * -jnp.diff(log_densities, axis=0), 0)
    is_proposed = (jnp.arange(len(log_acceptance))[:, None] + replicas.iteration) % 2 == 0
    is_accepted = is_proposed & (jnp.log(uniform(key, log_acceptance.shape)) < log_acceptance)
    swaps_with_colder = jnp.pad(is_accepted, ((0, 1), (0, 0)))
    swaps_with_hotter = jnp.pad(is_accepted, ((1, 0), (0, 0)))

    def apply_swaps(x: Array) -> Array:
        return jnp.where(swaps_with_colder, jnp.roll(x, -1, -2), jnp.where(swaps_with_hotter, jnp.roll(x, 1, -2), x))

    is_regenerated = apply_swaps(replicas.is_regenerated.at[0].set(True))
    return ReplicaState(
        assignments=apply_swaps(replicas.assignments),
        is_regenerated=is_regenerated.at[-1].set(False),
        round_trip_count=replicas.round_trip_count + is_regenerated[-1],
        rejection_sums=replicas.rejection_sums - jnp.expm1(log_acceptance),
        iteration=replicas.iteration + 1,
    )


def make_initial_ladder(log_table_range: float) -> np.ndarray:
    """Return 0 and geometrically spaced inverse temperatures, for log weights from `-log_table_range` to 0."""
    return np.r_[0, np.geomspace(min(0.5 / log_table_range, 0.1), 1, _INITIAL_REPLICA_COUNT - 1)]


def adapt_ladder(inverse_temperatures: np.ndarray, rejection_rates: np.ndarray) -> np.ndarray:
    """Return inverse temperatures with equal swap rejection rates, and enough of them that most swaps are accepted."""
    barrier = np.r_[0, np.cumsum(rejection_rates + _REJECTION_OFFSET)]
    required_count = 2 ** math.ceil(math.log2(2 * barrier[-1] + 1))
    replica_count = int(np.clip(required_count, len(inverse_temperatures), _MAX_REPLICA_COUNT))
    # The interpolation uses an arcsinh scale, which is linear near 0 and logarithmic elsewhere.
    scale = inverse_temperatures[1] / 2
    levels = np.interp(np.linspace(0, barrier[-1], replica_count), barrier, np.arcsinh(inverse_temperatures / scale))
    return np.r_[np.sinh(levels[:-1]) * scale, 1]
