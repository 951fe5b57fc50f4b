"""Dispersed initial values at which every log-density is finite."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs import families
from jaxgibbs.compiler import jit_low_optimization, use_cpu_device
from jaxgibbs.diagnostics.stored_draws import get_superchain_ids
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.kernels.custom import PredictiveKernel
from jaxgibbs.kernels.discrete.base import DiscreteKernel
from jaxgibbs.kernels.joint.block import JointBlock
from jaxgibbs.kernels.truncated_normal import TruncatedNormalKernel
from jaxgibbs.model import Density, Structure
from jaxgibbs.model.transforms import SiteBijection, build_bijection
from jaxgibbs.planner import Plan
from jaxgibbs.sampling.sweep import ChainState, initialize_chain, run_sweep

_MAX_ATTEMPTS = 200
_MAX_REPAIR_SWEEPS = 30  # in each attempt

# Unconstrained values are uniform within a radius of the origin. Attempts alternate between a radius that shrinks and
# one that grows, and both change by their factor once in each period.
_INITIAL_RADIUS = 2
_SHRINK_FACTOR = 0.5
_GROWTH_FACTOR = 1.1
_RADIUS_PERIOD = 4


class _RepairState(NamedTuple):
    chain: ChainState
    is_finite: dict[str, Array]  # for each factor
    sweep_count: Array


@use_cpu_device()
def draw_initial_values(plan: Plan, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
    """Return the value of each latent site, as [chain, ...]. A superchain shares one, as nested R-hat requires."""
    superchain_ids = get_superchain_ids(chain_count)
    point_count = int(superchain_ids.max()) + 1
    values = _propose_values(plan, rng, point_count)
    latents = plan.structure.latents
    if len(values) < len(latents) or isinstance(plan.model, Density) or any(x.is_discrete for x in latents.values()):
        values = _find_valid_values(plan, rng, point_count, values)
    return {site: x[superchain_ids] for site, x in values.items()}


def _propose_values(plan: Plan, rng: np.random.Generator, point_count: int) -> dict[str, np.ndarray]:
    """Return values for those sites for which an update or the model has a better proposal than a uniform one."""
    latents = plan.structure.latents
    proposals = [update.draw_initial_values(rng, point_count) for update in plan.updates]
    # The mode search skips groups of sites that are all discrete, so their initial values must be dispersed here.
    dispersed_integers = {
        site: latents[site].sample_dispersed_integers(rng, point_count)
        for site, latent in plan.reduced_structure.latents.items()
        if latent.has_wide_range and site not in plan.possibly_multimodal_sites
    }
    proposals += [dispersed_integers, plan.model.sample_initial_values(rng, point_count)]
    return {site: np.array(x, latents[site].value.dtype) for values in proposals for site, x in values.items()}


def _find_valid_values(
    plan: Plan, rng: np.random.Generator, point_count: int, proposed: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Complete `proposed` with uniform unconstrained values, and redraw each point until its log-density is finite."""
    structure = plan.structure
    bijection = build_bijection(structure, structure.latents)
    log_densities = build_program(
        {name: families.analyze_factor(factor).log_density for name, factor in structure.factors.items()}
    )
    repair_updates = _select_repair_updates(plan.updates, structure)
    positions = np.zeros((point_count, bijection.layout.size))
    key_data = np.zeros((point_count, 2), np.uint32)
    is_valid = np.zeros(point_count, bool)
    for attempt in range(_MAX_ATTEMPTS):
        radius = _INITIAL_RADIUS * (_SHRINK_FACTOR if attempt % 2 else _GROWTH_FACTOR) ** (attempt // _RADIUS_PERIOD)
        positions[~is_valid] = rng.uniform(-radius, radius, positions.shape)[~is_valid]
        for site, x in _propose_values(plan, rng, point_count).items() if attempt else ():
            proposed[site][~is_valid] = x[~is_valid]
        if attempt and repair_updates:
            key_data[~is_valid] = rng.integers(2**32, size=(np.sum(~is_valid), 2))
        values, is_finite = jax.device_get(
            _evaluate_points(bijection, log_densities, repair_updates if attempt else [], positions, proposed, key_data)
        )
        is_valid = np.all(list(is_finite.values()), axis=0)
        if is_valid.all():
            break
    if not is_valid.any():
        factor_name = min(is_finite, key=lambda name: is_finite[name].sum())
        raise ModelError(
            f"The density of {factor_name} is zero or NaN at all {_MAX_ATTEMPTS * point_count:,} initial points tried. "
            "Check its parameters, and that its values lie in its support."
        )
    indices = np.where(is_valid, np.arange(point_count), rng.choice(np.flatnonzero(is_valid), point_count))
    return {site: x[indices] for site, x in values.items()}


def _select_repair_updates(updates: Sequence[Update], structure: Structure) -> list[Update]:
    """Return the updates that draw the model's discrete sites without depending on an auxiliary variable."""
    if any(isinstance(update, TruncatedNormalKernel) for update in updates):
        return []
    nested = [part for x in updates if isinstance(x, JointBlock) for part in _select_repair_updates(x.parts, structure)]
    return nested + [
        x for x in updates if isinstance(x, DiscreteKernel | PredictiveKernel) and x.sites[0] in structure.latents
    ]


@jit_low_optimization
def _evaluate_points(
    bijection: SiteBijection,
    log_densities: Program,
    repair_updates: list[Update],
    positions: Array,
    proposed: Values,
    key_data: Array,
) -> tuple[Values, dict[str, Array]]:
    """Return the values at each point, and whether the log-density of each factor is finite there.

    Random discrete values seldom have positive probability in every row, so `repair_updates` resample them until they
    do. A proposed value also counts as invalid if it is on the boundary of its support.
    """

    def check_factors(values: Values) -> dict[str, Array]:
        return {name: jnp.isfinite(terms.sum()) for name, terms in log_densities(values).items()}

    def needs_repair(state: _RepairState) -> Array:
        return ~jnp.array(list(state.is_finite.values())).all() & (state.sweep_count < _MAX_REPAIR_SWEEPS)

    def repair_chain(state: _RepairState) -> _RepairState:
        chain = run_sweep(repair_updates, state.chain)
        return _RepairState(chain, check_factors(chain.values), state.sweep_count + 1)

    def evaluate_point(position: Array, proposed: Values, key_data: Array) -> tuple[Values, dict[str, Array]]:
        values = bijection.constrain_vector(position, {})[0] | proposed
        is_finite = check_factors(values)
        if repair_updates:
            state = _RepairState(initialize_chain(repair_updates, key_data, values), is_finite, jnp.int32(0))
            chain, is_finite, _ = jax.lax.while_loop(needs_repair, repair_chain, state)
            values = chain.values
        parts = bijection.layout.unflatten_vector(bijection.unconstrain_values(values))
        unconstrained = dict(zip(bijection.sites, parts.values(), strict=True))
        is_finite |= {site: is_finite[site] & jnp.isfinite(unconstrained[site]).all() for site in proposed}
        return values, is_finite

    return jax.lax.map(lambda point: evaluate_point(*point), (positions, proposed, key_data))
