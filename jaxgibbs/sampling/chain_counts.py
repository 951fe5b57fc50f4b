"""The default number of chains, and the number of chains in each group."""

import math
from collections.abc import Collection, Sequence

from jaxgibbs.host import get_core_count
from jaxgibbs.kernels import Update
from jaxgibbs.planner import Plan
from jaxgibbs.sampling.devices import Devices

MAX_CHAINS = 2**20

# Targets for the number of chains times the cost of a sweep, which is in rows of data.
_ACCELERATOR_TOTAL_COST = 2**26  # saturates one accelerator
_CPU_TOTAL_COST = 2**18  # amortizes the fixed overhead of a sweep
_CPU_GROUP_COST = 2**16  # fits the cache
_CPU_OVERHEAD_COST = 2**12  # takes no longer than the fixed overhead of a sweep

_MIN_ADAPTIVE_CHAINS = 16  # Fewer chains would leave SIMD lanes empty, and share each pass over the data less.

_MAX_DRAW_BYTES = 2**23  # of one draw of all chains, with the default number of chains
_ACCELERATOR_GROUP_SIZE = 16384  # on each device
_VARIABLE_COST_GROUP_SIZE = 16  # on a CPU. It is small because a group waits for its slowest chain.


def choose_chain_count(
    plan: Plan, devices: Devices, stored_sites: Collection[str], *, is_length_adaptive: bool = False
) -> int:
    """Return just enough chains to saturate the devices, since every additional chain needs its own warm-up.

    A run that stops at convergence gets fewer chains on a CPU. R-hat needs an ESS of over 100 in each chain, so beyond
    about 10 chains the work grows with their number.
    """
    cost = _get_sweep_cost(plan.updates)
    if not devices.is_cpu:
        target = _ACCELERATOR_TOTAL_COST / cost if cost else 1
        chain_count = devices.chain_shard_count * _round_to_power_of_two(target, minimum=64, maximum=4096)
    elif cost is None:
        chain_count = _round_to_power_of_two(2 * get_core_count(), minimum=8, maximum=32)
    elif is_length_adaptive:
        chain_count = _round_to_power_of_two(_CPU_OVERHEAD_COST / cost, minimum=_MIN_ADAPTIVE_CHAINS, maximum=128)
    else:
        min_chain_count = _round_to_power_of_two(16 * get_core_count(), minimum=32, maximum=64)
        chain_count = _round_to_power_of_two(_CPU_TOTAL_COST / cost, minimum=min_chain_count, maximum=128)
    draw_bytes = plan.structure.count_bytes({*plan.structure.latents, *stored_sites})
    max_chain_count = _round_to_power_of_two(_MAX_DRAW_BYTES / max(draw_bytes, 1), minimum=4, maximum=MAX_CHAINS)
    return int(devices.broadcast_from_leader(min(chain_count, max_chain_count)))


def choose_group_size(chain_count: int, updates: Sequence[Update], devices: Devices) -> int:
    """Return the number of chains that one call of the sampling loop advances, before any memory limit applies."""
    if not devices.is_cpu:
        max_size = _ACCELERATOR_GROUP_SIZE
    elif cost := _get_sweep_cost(updates):
        max_size = _round_to_power_of_two(_CPU_GROUP_COST / cost, minimum=64, maximum=256)
    else:
        max_size = _VARIABLE_COST_GROUP_SIZE
    return balance_group_size(chain_count, max_size, devices)


def balance_group_size(chain_count: int, max_chains_per_device: int, devices: Devices) -> int:
    """Return a group size that gives every core or device an equal number of chains."""
    worker_count = get_core_count() if devices.is_single_cpu else devices.chain_shard_count
    calls_per_worker = math.ceil(chain_count / max_chains_per_device / worker_count)
    return devices.chain_shard_count * math.ceil(chain_count / (worker_count * calls_per_worker))


def _get_sweep_cost(updates: Sequence[Update]) -> int | None:
    """Return the cost of one sweep of one chain, or None if it varies between chains."""
    costs = [update.cost_per_step for update in updates]
    return None if None in costs else max(1, sum(filter(None, costs)))


def _round_to_power_of_two(value: float, *, minimum: int, maximum: int) -> int:
    return max(minimum, min(maximum, 2 ** round(math.log2(value))))
