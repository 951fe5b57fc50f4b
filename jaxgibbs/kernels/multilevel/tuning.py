"""The tuning of a hierarchy's Gibbs sweep and of its HMC kernel, computed on the host from a round of warm-up."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.mass_matrix import estimate_conditional_scales
from jaxgibbs.adaptation.schedule import measure_decorrelation
from jaxgibbs.adaptation.step_size import select_later_sweeps
from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.kernels.base import Values, convert_to_device_dtype
from jaxgibbs.kernels.leapfrog import LeapfrogParameters
from jaxgibbs.kernels.multilevel.design import HostDesign
from jaxgibbs.kernels.multilevel.gibbs import GibbsSweep
from jaxgibbs.kernels.multilevel.hmc import StandardizedPosition
from jaxgibbs.kernels.multilevel.local_scales import LocalScaleMoves
from jaxgibbs.kernels.multilevel.prior import EffectCovariance, EffectPrior
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.kernels.slice import adapt_slice_width

type HMCParameters = LeapfrogParameters[StandardizedPosition]

# In conditional standard deviations. Under a shrinkage prior, a trajectory must cross from the spike to the slab.
_TRAJECTORY_LENGTH = 2.2
_SHRINKAGE_TRAJECTORY_LENGTH = 7.0
_TARGET_DECORRELATION = 0.4
_MAX_LENGTH_BESIDE_GIBBS = 14.0
_LONG_LAG = 4
_MAX_TRAJECTORY_GROWTH = 2.5
_MIN_PRECONDITIONED_SCALE = 0.6
_MEASURED_CHAIN_COUNT = 32
_MIN_MEASURED_SWEEPS = 20
_FINITE_DIFFERENCE_STEP = 0.5
_MAX_COMPENSATION_STEP = 4


def _flatten_scales(history: Position, names: tuple[str, ...]) -> np.ndarray:
    shape = history.fixed.shape[:2]
    parts = [np.reshape(history.scales[name], (*shape, -1)) for name in names]
    return np.concatenate([np.zeros((*shape, 0)), *parts], axis=-1)


def flatten_history(history: Position, target: HierarchyDensity) -> np.ndarray:
    """Return the first chains as [chain, sweep, coordinate], with the effects' long tails compressed."""
    history = jax.tree.map(lambda x: x[:_MEASURED_CHAIN_COUNT], history)
    effects = np.arcsinh(history.effects * np.sqrt(target.information))
    scales = _flatten_scales(history, target.prior.scales.layout.names)
    return np.concatenate([history.fixed, effects, scales], axis=-1)


def adapt_gibbs_sweep(
    sweep: GibbsSweep, target: HierarchyDensity, history: Position, is_gibbs: np.ndarray
) -> tuple[GibbsSweep, bool]:
    """Return the sweep with new slice widths and reflection knots, and whether the widths had converged."""
    scales = _flatten_scales(history, target.prior.scales.layout.names)
    gibbs_jumps = np.diff(scales, axis=1)[:, is_gibbs[1:]]
    widths, is_converged = adapt_slice_width(np.cumsum(gibbs_jumps, axis=1), sweep.slice_widths)
    knots = np.median(scales[:, -1], 0)[:, None] + scales[:, -1].std(0)[:, None] * [-1, 0, 1]
    return replace(sweep, slice_widths=widths, reflection_knots=knots.astype(widths.dtype)), is_converged


def _estimate_log_scale_sd(effect_count: int) -> float:
    """Return the approximate standard deviation of a log scale, given this many effects."""
    return float((4 + effect_count) ** -0.5)


def make_initial_hmc(design: HostDesign, target: HierarchyDensity, sweep: GibbsSweep) -> HMCParameters:
    local_names = {density.unconstrained_name for density in sweep.local_scales}
    global_sd = _estimate_log_scale_sd(design.effect_layout.size)
    scales = {
        x: np.full(shape, 1.0 if x in local_names else global_sd) for x, shape in target.prior.scales.layout.shapes
    }
    effects = [
        [np.ones(math.prod(shape) // block_size) for _ in range(block_size)]
        for (_, shape), block_size in zip(design.effect_layout.shapes, design.block_sizes, strict=True)
    ]
    position = StandardizedPosition(np.ones(design.fixed_layout.size), effects, scales)  # type: ignore[arg-type]
    return LeapfrogParameters.from_scales(position, _SHRINKAGE_TRAJECTORY_LENGTH if local_names else _TRAJECTORY_LENGTH)


def adapt_hmc_scales(parameters: HMCParameters, gradients: StandardizedPosition, is_hmc: np.ndarray) -> HMCParameters:
    """Estimate the mass matrix from the gradients, of shape [chain, sweep, ...], of the later HMC steps."""
    sweeps = select_later_sweeps(is_hmc)
    gradients = jax.tree.map(lambda x: x[:, sweeps].reshape(len(x) * len(sweeps), *x.shape[2:]), gradients)
    scales = jax.tree.map(estimate_conditional_scales, gradients, parameters.scales)
    return replace(parameters, scales=convert_to_device_dtype(scales))


def floor_hmc_scales(parameters: HMCParameters, effect_count: int) -> HMCParameters:
    """Bound the scales from below, for preconditioned HMC, where each coordinate's true scale is roughly known.

    A much steeper coordinate belongs to a chain that is still far from the mode, and a small scale would slow it.
    """
    floor = _MIN_PRECONDITIONED_SCALE
    fixed, effects, scales = parameters.scales
    floored = StandardizedPosition(
        np.maximum(floor / 2, fixed),  # type: ignore[arg-type]
        jax.tree.map(partial(np.maximum, floor), effects),
        jax.tree.map(partial(np.maximum, floor * _estimate_log_scale_sd(effect_count)), scales),
    )
    return replace(parameters, scales=floored)


def measure_scale_change(old: HMCParameters, new: HMCParameters) -> float:
    """Return the largest absolute log ratio of a coordinate's scale."""
    changes = jax.tree.map(lambda x, y: np.abs(np.log(y / x)).max(initial=0), old.scales, new.scales)
    return float(max(jax.tree.leaves(changes)))


def adapt_trajectory_length(parameters: HMCParameters, positions: np.ndarray, *, has_gibbs: bool) -> HMCParameters:
    """Make the longest trajectory cross the widest direction that the Gibbs kernel, if there is one, does not cross.

    The shortest one keeps its initial length. The first half of the round may be transient, so it is not measured.
    """
    positions = positions[:, positions.shape[1] // 2 :]
    if positions.shape[1] < _MIN_MEASURED_SWEEPS:
        return parameters

    def measure_worst_decorrelation(lag: int) -> float:
        thinned = positions[:, ::lag]
        return 1 - (1 - measure_decorrelation(thinned, np.ones(thinned.shape[1], bool)).min(initial=1)) ** (1 / lag)

    # A long lag reveals a slow drift beneath a coordinate's fast fluctuations. It has a lower target, as it is noisier.
    decorrelation = min(2 * measure_worst_decorrelation(_LONG_LAG), 1 if has_gibbs else measure_worst_decorrelation(1))
    growth = min((_TARGET_DECORRELATION / max(decorrelation, 1e-6)) ** 0.5, _MAX_TRAJECTORY_GROWTH)
    min_length = float(parameters.min_length_fraction) * parameters.trajectory_length
    length = max(
        min(growth * parameters.trajectory_length, _MAX_LENGTH_BESIDE_GIBBS if has_gibbs else np.inf), min_length
    )
    return parameters.from_scales(parameters.scales, length, float(parameters.step_size), min_length / length)


def fit_compensation_steps(
    moves: LocalScaleMoves, target: HierarchyDensity, sweep: GibbsSweep, values: Mapping[str, np.ndarray]
) -> LocalScaleMoves:
    """Find, near `values`, the step of each local scale that cancels a unit step of each global one."""
    layout = target.prior.scales.layout
    steps = np.zeros((len(sweep.stages.dense) + 2, layout.size), jnp.result_type(float))
    layout.unflatten_vector(steps)[moves.prior.unconstrained_name][1] = _FINITE_DIFFERENCE_STEP
    steps[np.arange(2, len(steps)), list(sweep.stages.dense)] = _FINITE_DIFFERENCE_STEP
    with np.errstate(all="ignore"):
        factors = np.asarray(compute_covariance_factors(target.prior, dict(values), steps)[moves.site_index])
        log_sds = np.log(factors.reshape(len(steps), -1))
        compensation = np.nan_to_num((log_sds[0] - log_sds[2:]) / (log_sds[1] - log_sds[0]))
    return replace(moves, compensation_steps=np.clip(compensation, -_MAX_COMPENSATION_STEP, _MAX_COMPENSATION_STEP))


def compute_effect_sds(prior: EffectPrior, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the prior standard deviation of each effect at `values`, kept finite and positive."""
    steps = np.zeros((1, prior.scales.layout.size), jnp.result_type(float))
    covariance = EffectCovariance([factor[0] for factor in compute_covariance_factors(prior, dict(values), steps)])
    return np.maximum(np.nan_to_num(np.asarray(covariance.compute_sds(), float), nan=1), 1e-6)


@jit_low_optimization
def compute_covariance_factors(prior: EffectPrior, values: Values, steps: Array) -> list[Array]:
    """Return each site's covariance factors after each of `steps`, which are added to the unconstrained scales."""
    origin = prior.scales.unconstrain_values(values)

    def evaluate_step(step: Array) -> list[Array]:
        return prior.evaluate_scales(prior.scales.layout.unflatten_vector(origin + step), values)[1].factors

    return jax.lax.map(evaluate_step, steps)
