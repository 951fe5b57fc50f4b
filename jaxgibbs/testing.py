"""The joint-distribution test (Geweke 2004), for user-defined updates and families.

If (theta, y) is drawn from the model, theta is an exact posterior draw given y, and a correct update preserves that
property. The test obtains such draws by rejection sampling from the prior, applies the update, and checks that the
means of several test functions do not change.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from scipy.special import ndtri

from jaxgibbs import families, planner
from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.diagnostics.convergence import format_element_labels
from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.model import Density, Model, Structure
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.planner import Plan
from jaxgibbs.random.keys import Seed, get_seed_data
from jaxgibbs.sampling.sweep import initialize_chain, run_sweep

__all__ = ["assert_invariant", "z_scores"]

_FALSE_POSITIVE_RATE = 1e-4  # of `assert_invariant`, with a Bonferroni correction over the test functions
_MIN_DRAWS = 2000  # Fewer effective draws give the test too little power.
_CHAIN_BATCH_SIZE = 512
_PRIOR_BATCH_ELEMENTS = 2**20  # of all sites together, in one batch of prior draws
_MAX_PRIOR_BATCHES = 200
_MAX_LOG_WEIGHT = 100  # prevents overflow
_TESTED_ELEMENTS_PER_SITE = 4
_TANH_SCALE = 4  # in median absolute deviations. Within this range, a test function is nearly linear.
_ROUNDING_TOLERANCE = 1e-5  # Smaller changes of a test function are rounding errors, whose mean need not be zero.


class _WeightedDraws(NamedTuple):
    values: dict[str, np.ndarray]  # of each latent site, as [draw, ...]
    weights: np.ndarray


def assert_invariant(target: Model | Plan, updates: Update | Sequence[Update] | None = None, **options: Any) -> None:
    """Assert that the updates leave the posterior invariant. A correct update fails for one seed in 10,000.

    Args:
        target: The model, or a plan for it.
        updates: The updates to test, in the order in which they run. The default is the whole plan.
        **options: The keyword arguments of `z_scores`.

    Raises:
        AssertionError: If the mean of a test function changes significantly, or as in `z_scores`.
        ModelError: As in `z_scores`.
    """
    scores = z_scores(target, updates, **options)
    worst_name = max(scores, key=lambda name: abs(scores[name]))
    threshold = -ndtri(_FALSE_POSITIVE_RATE / 2 / len(scores))
    if abs(scores[worst_name]) > threshold:
        raise AssertionError(
            f"The update does not keep the posterior: {worst_name} changed by {scores[worst_name]:.1f} "
            f"standard errors, and the threshold is {threshold:.1f}."
        )


def z_scores(
    target: Model | Plan,
    updates: Update | Sequence[Update] | None = None,
    *,
    seed: Seed = 0,
    draws: int = 40_000,
    sweeps: int = 4,
    exact: Mapping[str, ArrayLike] | None = None,
) -> dict[str, float]:
    """Measure how much the updates change the means of test functions of exact posterior draws.

    Without `exact`, the model must have proper priors, and few enough data for rejection sampling from the prior.

    Args:
        target: The model, or a plan for it.
        updates: The updates to test, in the order in which they run. The default is the whole plan.
        seed: An int or a JAX PRNG key.
        draws: The number of posterior draws to obtain by rejection sampling.
        sweeps: The number of sweeps to apply to each draw.
        exact: At least 2,000 independent posterior draws of every latent site, as [draw, ...]. They replace rejection
            sampling, and are required for a `Density`.

    Returns:
        A mapping from the name of each test function to the change in its mean, in standard errors.

    Raises:
        AssertionError: If an update never changes its sites, or makes a site NaN or infinite.
        ModelError: If `exact` is invalid, the prior cannot be sampled, or too few prior draws are accepted.
    """
    model = target.model if isinstance(target, Plan) else target
    structure = target.structure if isinstance(target, Plan) else model.read_structure()
    if updates is None:
        updates = (target if isinstance(target, Plan) else planner.plan(model)).updates
    frozen_updates = [update.freeze(None) for update in ([updates] if isinstance(updates, Update) else updates)]
    rng = np.random.default_rng(get_seed_data(seed))
    if exact is None:
        before, weights = _sample_by_rejection(model, structure, rng, draws)
    else:
        before, weights = _validate_exact_draws(exact, structure)
    after = _apply_updates(frozen_updates, before, sweeps, rng)
    for site, x in after.items():
        if not np.isfinite(x).all():
            raise AssertionError(f"The update made {site} NaN or infinite.")
    for update in frozen_updates:
        if all(np.array_equal(before[site], after[site]) for site in update.sites):
            raise AssertionError(f"The update never moved {', '.join(update.sites)}.")
    return _compute_z_scores(before, after, weights)


def _apply_updates(
    updates: list[Update], draws: dict[str, np.ndarray], sweep_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the values after `sweep_count` sweeps from each of the draws."""

    # This function is local, so that an update whose code has been edited in a notebook is compiled again.
    def run_chain(updates: list[Update], key_data: Array, values: Values) -> Values:
        chain = initialize_chain(updates, key_data, values)
        return jax.lax.fori_loop(0, sweep_count, lambda _, chain: run_sweep(updates, chain), chain).values

    run_batch = jit_low_optimization(jax.vmap(run_chain, in_axes=(None, 0, 0)))
    updates = jax.device_put(updates)
    draw_count = len(next(iter(draws.values())))
    batches = []
    for start in range(0, draw_count, _CHAIN_BATCH_SIZE):
        indices = np.arange(start, start + _CHAIN_BATCH_SIZE) % draw_count
        key_data = rng.integers(2**32, size=(_CHAIN_BATCH_SIZE, 2), dtype=np.uint32)
        batches.append(jax.device_get(run_batch(updates, key_data, {site: x[indices] for site, x in draws.items()})))
    return {site: np.concatenate([batch[site] for batch in batches])[:draw_count] for site in draws}


def _validate_exact_draws(exact: Mapping[str, ArrayLike], structure: Structure) -> _WeightedDraws:
    draw_count = max((len(np.atleast_1d(x)) for x in exact.values()), default=0)
    for site, latent in structure.latents.items():
        if np.shape(exact.get(site, ())) != (draw_count, *latent.value.shape) or draw_count < _MIN_DRAWS:
            raise ModelError(f"exact needs {_MIN_DRAWS:,} or more draws of every site, and of {site} as [draw, ...].")
    values = {site: np.asarray(exact[site], latent.value.dtype) for site, latent in structure.latents.items()}
    return _WeightedDraws(values, np.ones(draw_count))


def _sample_by_rejection(
    model: Model, structure: Structure, rng: np.random.Generator, draw_count: int
) -> _WeightedDraws:
    """Return posterior draws by rejection sampling from the prior.

    The bound on the likelihood is its maximum in the first batch. The few draws that exceed it get a weight above 1.
    """
    if isinstance(model, Density) or not all(
        structure.factors[x].is_unmasked_and_unweighted for x in structure.latents
    ):
        raise ModelError(
            "The prior cannot be sampled, because the target is a Density or a latent site is masked or scaled. "
            "Pass independent posterior draws as exact=."
        )
    log_likelihood_terms = build_program(
        [families.analyze_factor(factor).log_density for factor in structure.factors.values() if factor.is_observed]
    )

    def sample_prior(key: Array) -> tuple[Values, ArrayLike]:
        with lock_numpyro_state():
            trace = handlers.trace(handlers.seed(model.call_function, key)).get_trace()
        values = {site: trace[site]["value"].astype(latent.value.dtype) for site, latent in structure.latents.items()}
        return values, sum(terms.sum() for terms in log_likelihood_terms(values))

    element_count = sum(math.prod(factor.value.shape) for factor in structure.factors.values())
    batch_size = max(_CHAIN_BATCH_SIZE, _PRIOR_BATCH_ELEMENTS // element_count)
    sample_batch = jit_low_optimization(
        lambda seed: jax.vmap(sample_prior)(jax.random.split(jax.random.key(seed), batch_size))
    )
    batches: list[dict[str, np.ndarray]] = []
    weights = np.zeros(0)
    log_bound = None
    while len(batches) < _MAX_PRIOR_BATCHES and len(weights) < draw_count:
        try:
            values, log_likelihood = jax.device_get(sample_batch(rng.integers(2**31)))
        except NotImplementedError as error:
            raise ModelError(
                f"The test needs proper priors, but sampling from them raised {describe_failure(error)}"
            ) from error
        log_bound = np.nanmax(log_likelihood) if log_bound is None else log_bound
        ratio = np.exp(np.minimum(log_likelihood.astype(float) - log_bound, _MAX_LOG_WEIGHT))
        is_accepted = rng.random(batch_size) < ratio
        batches.append({site: x[is_accepted] for site, x in values.items()})
        weights = np.r_[weights, np.maximum(ratio[is_accepted], 1)][:draw_count]
    if weights.sum() ** 2 <= min(_MIN_DRAWS, draw_count / 2) * (weights @ weights):  # Kish's effective sample size
        raise ModelError("Too few prior draws fit the data. Test on two or three rows, with priors that cover them.")
    values = {site: np.concatenate([batch[site] for batch in batches])[:draw_count] for site in batches[0]}
    return _WeightedDraws(values, weights)


def _compute_z_scores(
    before: dict[str, np.ndarray], after: dict[str, np.ndarray], weights: np.ndarray
) -> dict[str, float]:
    """Return the z-score of the paired change in each test function.

    The test functions are the first elements of each site, the mean and the standard deviation over the elements of a
    larger site, and all products of two of these. Elements are passed through tanh, so that heavy tails do no harm.
    """
    features: dict[str, np.ndarray] = {}  # as [before or after, draw]
    for site in before:
        x = np.stack([before[site], after[site]]).reshape(2, len(weights), -1).astype(float)
        median = np.median(x[0], 0)
        median_deviation = np.median(np.abs(x[0] - median), 0)
        scale = np.where(median_deviation > 0, median_deviation, x[0].std(0) + 1e-300)
        x = np.tanh((x - median) / (_TANH_SCALE * scale))
        labels = format_element_labels(site, before[site].shape[1:])
        features |= {label: x[..., index] for index, label in enumerate(labels[:_TESTED_ELEMENTS_PER_SITE])}
        if len(labels) > _TESTED_ELEMENTS_PER_SITE:
            features |= {f"the mean of {site}": x.mean(-1), f"the standard deviation of {site}": x.std(-1)}
    names = list(features)
    features |= {f"{a} x {b}": features[a] * features[b] for index, a in enumerate(names) for b in names[index:]}
    changes = {name: weights * (x[1] - x[0]) for name, x in features.items()}
    return {
        name: float(x.sum() / np.linalg.norm(x)) if np.abs(x).max() > _ROUNDING_TOLERANCE else 0.0
        for name, x in changes.items()
    }
