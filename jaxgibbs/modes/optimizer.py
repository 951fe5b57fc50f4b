"""BFGS ascent from many starts at once, with one batched evaluation of the density in each iteration."""

from typing import NamedTuple

import numpy as np

from jaxgibbs.modes.density import BatchedDensity, Subsamples
from jaxgibbs.modes.funnels import find_funnels

_SUFFICIENT_INCREASE = 1e-4  # the Wolfe constants
_SUFFICIENT_CURVATURE = 0.9
_TOLERANCE = 1e-4  # in log-density
_MAX_STALLED_ITERATIONS = 16
_MIN_FUNNEL_ITERATIONS = 30  # A start that is in a neck by chance can leave it in this many.
# The last few starts cost as much as a full batch, so they stop at a multiple of the others' number of iterations.
_STRAGGLER_FRACTION = 0.2
_STRAGGLER_ITERATION_FACTOR = 1.25
_MIN_STRAGGLER_ITERATIONS = 160
_EXPANSION_FACTOR = 4  # of the step size, after an accepted step that fails the curvature condition
_BACKTRACKING_RANGE = 0.03, 0.5  # of the factor on the step size, after a rejected step


class Optima(NamedTuple):
    positions: np.ndarray
    log_densities: np.ndarray
    covariances: np.ndarray  # BFGS's estimates of the inverse negative Hessians


def _update_covariances(covariances: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Apply the BFGS formula, where `changes` are the decreases of the gradients along `steps`."""
    curvatures: np.ndarray = np.sum(steps * changes, 1)[:, None, None]
    projections: np.ndarray = np.eye(steps.shape[1]) - steps[:, :, None] * changes[:, None] / curvatures
    rank_one_terms: np.ndarray = steps[:, :, None] * steps[:, None] / curvatures
    return projections @ covariances @ projections.mT + rank_one_terms


@np.errstate(all="ignore")
def maximize_density(
    density: BatchedDensity,
    starts: np.ndarray,
    covariance: np.ndarray,
    max_steps: np.ndarray,
    max_iterations: int,
    subsamples: Subsamples | None = None,
) -> Optima:
    """Ascend from each start until the log-density stops increasing. One that ends in a funnel's neck gets -inf.

    Args:
        density: The objective.
        starts: Of shape [start, coordinate].
        covariance: Initial inverse negative Hessian. One that is too large is corrected sooner than one too small.
        max_steps: For each coordinate, the longest step from the origin. Steps may also double a coordinate.
        max_iterations: Limit on the number of evaluations for each start.
        subsamples: If given, each start ascends the density of its own subset of the rows.
    """
    positions = starts.copy()
    log_densities, gradients = density.evaluate_positions(positions, subsamples=subsamples)
    covariances = np.broadcast_to(covariance, (len(starts), *covariance.shape[-2:])).copy()
    step_sizes = np.ones(len(starts))
    stalled_counts = np.zeros(len(starts), int)
    active = np.flatnonzero(np.isfinite(log_densities) & np.isfinite(gradients).all(1))
    funnels = find_funnels(density)
    last_iteration: float = _MIN_STRAGGLER_ITERATIONS
    for iteration in range(max_iterations):
        for funnel in funnels if iteration >= _MIN_FUNNEL_ITERATIONS else ():
            is_in_neck = funnel.is_in_neck(positions[active])
            log_densities[active[is_in_neck]] = -np.inf
            active = active[~is_in_neck]
        directions = np.einsum("sij,sj->si", covariances[active], gradients[active])
        is_ascending = np.sum(directions * gradients[active], 1) > _TOLERANCE
        is_running = is_ascending & (stalled_counts[active] < _MAX_STALLED_ITERATIONS)
        active = active[is_running]
        if len(active) > _STRAGGLER_FRACTION * len(starts):
            last_iteration = max(_MIN_STRAGGLER_ITERATIONS, _STRAGGLER_ITERATION_FACTOR * iteration)
        if not len(active) or iteration > last_iteration:
            break
        directions = directions[is_running]
        current = positions[active]
        limits = np.maximum(max_steps, np.abs(current))
        max_step_sizes = (limits / np.abs(directions)).min(1)
        trial_step_sizes = np.minimum(step_sizes[active], max_step_sizes)
        trials = (current + trial_step_sizes[:, None] * directions).astype(density.dtype).astype(float)
        steps = trials - current
        trial = density.evaluate_positions(
            trials, subsamples=subsamples and Subsamples(*(x[active] for x in subsamples))
        )

        predicted = np.sum(steps * gradients[active], 1)
        increases = trial.log_density - log_densities[active]
        is_accepted = (increases > _SUFFICIENT_INCREASE * predicted) & np.isfinite(trial.gradient).all(1)
        is_curved = np.sum(steps * trial.gradient, 1) < _SUFFICIENT_CURVATURE * predicted
        is_updated = is_accepted & is_curved
        changes = gradients[active] - trial.gradient
        updated = active[is_updated]
        covariances[updated] = _update_covariances(covariances[updated], steps[is_updated], changes[is_updated])

        # After a rejection, backtrack to the vertex of the interpolating parabola.
        vertices = np.nan_to_num(predicted / (2 * (predicted - increases)))
        factors = np.where(is_accepted, _EXPANSION_FACTOR, vertices.clip(*_BACKTRACKING_RANGE))
        step_sizes[active] = np.where(is_updated, 1, trial_step_sizes * factors)
        stalled_counts[active] = np.where(is_accepted & (increases > _TOLERANCE), 0, stalled_counts[active] + 1)
        accepted = active[is_accepted]
        positions[accepted] = trials[is_accepted]
        log_densities[accepted] = trial.log_density[is_accepted]
        gradients[accepted] = trial.gradient[is_accepted]
    return Optima(positions, log_densities, covariances)
