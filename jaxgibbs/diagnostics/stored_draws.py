"""R-hat and effective sample sizes of stored draws (Vehtari et al. 2021; nested R-hat: Margossian et al. 2024).

The definitions are those of ArviZ, against which they are tested. All parameters are processed together, because
processing them one at a time costs more than sampling. Arrays have the shape [parameter, chain, draw] unless stated.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from jaxgibbs.diagnostics.moments import compute_ess, compute_rhat, summarize_groups
from jaxgibbs.host import get_copy_thread_count

SUPERCHAIN_COUNT = 16
MIN_DRAW_COUNT = 4  # Each half of a chain needs two draws for a variance.
_MAX_BATCH_ELEMENTS = 2**17  # A batch of this size fits in a core's cache.
_MAX_DIRECT_LAGS = 24  # These take a fraction of the time of an FFT.
_MAX_FLOAT32_INTEGER = 2**16  # Integer draws of smaller magnitude are processed in float32.
_TAIL_PROBABILITIES = 0.05, 0.95  # The tail ESS is the lower ESS of these two quantiles.
_CLIP_PROBABILITIES = 0.15, 0.85  # Clipping draws to these quantiles approximates rank normalization.
_CLIP_CORRECTION = 1.25  # Clipped draws can show a fifth less autocorrelation than their ranks.


class Diagnostics(NamedTuple):
    """One value for each parameter. The field names are the column names of `Posterior.summary`."""

    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    r_hat: np.ndarray
    r_hat_nested: np.ndarray


def get_superchain_ids(chain_count: int) -> np.ndarray:
    """Return the superchain of each chain. The chains of one superchain share an initial position."""
    return np.arange(chain_count) % SUPERCHAIN_COUNT


def flatten_parameters(draws: np.ndarray) -> np.ndarray:
    """Convert the draws [chain, draw, ...] of a site to floating-point numbers [parameter, chain, draw]."""
    flat = draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))
    if flat.dtype.kind != "f":
        is_small = flat.min(initial=0) > -_MAX_FLOAT32_INTEGER and flat.max(initial=0) < _MAX_FLOAT32_INTEGER
        flat = flat.astype(np.float32 if is_small else float)
    return np.moveaxis(flat, 2, 0)


def map_parameter_batches(function: Callable[[np.ndarray], np.ndarray], draws: np.ndarray) -> np.ndarray:
    """Apply `function` to batches of parameters on all cores, and concatenate the results along their last axis."""
    batch_size = max(1, _MAX_BATCH_ELEMENTS // (draws.shape[1] * draws.shape[2]))

    def process_batch(start: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return function(np.ascontiguousarray(draws[start : start + batch_size]))

    with ThreadPoolExecutor(get_copy_thread_count()) as pool:
        return np.concatenate(list(pool.map(process_batch, range(0, max(len(draws), 1), batch_size))), axis=-1)


def split_chains(draws: np.ndarray) -> np.ndarray:
    """Return the first halves of all chains and then their second halves. An odd middle draw is dropped."""
    half_length = draws.shape[2] // 2
    return np.concatenate([draws[..., :half_length], draws[..., -half_length:]], axis=1)


def compute_diagnostics(draws: np.ndarray) -> Diagnostics:
    """Return the rank-normalized diagnostics, which are NaN if a chain has fewer than `MIN_DRAW_COUNT` draws."""
    if draws.shape[2] < MIN_DRAW_COUNT or not len(draws):
        return Diagnostics(*np.full((4, len(draws)), np.nan))
    draw_count = 2 * draws.shape[1] * (draws.shape[2] // 2)
    ranks = np.arange(2, 2 * draw_count + 1) / 2  # The average rank of tied draws can be a half-integer.
    score_table = special.ndtri((ranks - 3 / 8) / (draw_count + 1 / 4)).astype(np.float32)
    return Diagnostics(*map_parameter_batches(lambda batch: _diagnose_batch(batch, score_table), draws))


def _diagnose_batch(draws: np.ndarray, score_table: np.ndarray) -> np.ndarray:
    halves = split_chains(draws)
    bulk, sorted_draws = _normalize_ranks(halves, score_table)
    middle = sorted_draws.shape[1] // 2
    median = (sorted_draws[:, middle - 1] + sorted_draws[:, middle])[:, None, None] / 2
    folded, _ = _normalize_ranks(np.abs(halves - median), score_table)
    all_draws = sorted_draws if halves.size == draws.size else draws.reshape(len(draws), -1)
    quantiles = np.quantile(all_draws, _TAIL_PROBABILITIES, axis=1)
    ess_tail = np.minimum(*(_estimate_ess((halves <= x[:, None, None]).astype(np.float32)) for x in quantiles))
    # Folding a parameter with two values can give a constant. Its R-hat is NaN, which fmax ignores.
    rhat = np.fmax(_compute_chain_rhat(bulk), _compute_chain_rhat(folded))
    nested_rhat = np.fmax(_compute_nested_rhat(bulk), _compute_nested_rhat(folded))
    return np.stack([_estimate_ess(bulk), ess_tail, rhat, nested_rhat])


def compute_mcse_mean(draws: np.ndarray) -> np.ndarray:
    """Return the Monte Carlo standard error of each parameter's mean."""
    if draws.shape[2] < MIN_DRAW_COUNT or not len(draws):
        return np.full(len(draws), np.nan)

    def process_batch(batch: np.ndarray) -> np.ndarray:
        return batch.std((1, 2), ddof=1, dtype=float) / np.sqrt(_estimate_ess(split_chains(_center_and_scale(batch))))

    return map_parameter_batches(process_batch, draws)


def compute_unranked_rhat(draws: np.ndarray) -> np.ndarray:
    """Return the split and folded R-hat without rank normalization, or NaN for a constant parameter.

    It needs no sort, and is accurate enough to end warm-up and to find the worst of many parameters.
    """

    def process_batch(batch: np.ndarray) -> np.ndarray:
        halves = split_chains(_center_and_scale(batch))
        rhat = np.fmax(_compute_chain_rhat(halves), _compute_chain_rhat(np.abs(halves)))
        return np.where(np.ptp(halves, axis=(1, 2)) > 0, rhat, np.nan)

    return map_parameter_batches(process_batch, draws)


def estimate_thinning_bias(draws: np.ndarray, stride: int) -> np.ndarray:
    """Estimate by how much the R-hat of `draws` exceeds that of `draws[..., ::stride]`.

    Clipping the tails replaces rank normalization, which costs far more.
    """

    def process_batch(batch: np.ndarray) -> np.ndarray:
        subsample = batch[..., :: 4 * stride]
        quantiles = np.quantile(subsample, [*_CLIP_PROBABILITIES, 0.5], axis=(1, 2), keepdims=True)
        lower, upper, median = quantiles.astype(batch.dtype)
        has_range = lower < upper
        half_length = batch.shape[2] // 2
        bounds = np.where(has_range, lower, -np.inf), np.where(has_range, upper, np.inf)
        clipped = np.clip(batch[..., : 2 * half_length], *bounds)
        clipped -= median
        clipped /= np.where(has_range, upper - lower, 1)
        halves = clipped.reshape(len(batch), 2 * batch.shape[1], half_length)
        biases = [_compute_chain_rhat(x) - _compute_chain_rhat(x[..., ::stride]) for x in (halves, np.abs(halves))]
        return np.fmax(*biases)

    return _CLIP_CORRECTION * np.fmax(map_parameter_batches(process_batch, draws), 0) if len(draws) else np.zeros(0)


def _center_and_scale(draws: np.ndarray) -> np.ndarray:
    """Return deviations from the mean, scaled to [-1, 1] so that their squares neither overflow nor underflow."""
    deviations = draws - draws.mean((1, 2), keepdims=True, dtype=float).astype(draws.dtype)
    return deviations / np.maximum(np.abs(deviations).max((1, 2), keepdims=True), np.finfo(draws.dtype).tiny)


def _normalize_ranks(draws: np.ndarray, score_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal scores of the ranks, with ties averaged, and the sorted draws as [parameter, draw].

    `score_table[2 * rank - 2]` is the score of a rank.
    """
    flat = draws.reshape(len(draws), -1)
    order = np.argsort(flat, axis=1)
    order += np.arange(0, flat.size, flat.shape[1])[:, None]
    sorted_draws = flat.take(order)
    scores = np.empty(flat.size, np.float32)
    scores[order] = score_table[::2]
    # Draws are tied after a rejected proposal. A run of ties holds the sorted draws from `first` to `last`.
    is_tied = np.zeros(flat.shape, bool)
    is_tied[:, 1:] = sorted_draws[:, 1:] == sorted_draws[:, :-1]
    first, last = np.flatnonzero(np.diff(is_tied.ravel(), append=False)).reshape(-1, 2).T
    is_tied.ravel()[first] = True
    run_scores = score_table[2 * (first % flat.shape[1]) + last - first]
    scores[order[is_tied]] = np.repeat(run_scores, last - first + 1)
    return scores.reshape(draws.shape), sorted_draws


def _compute_chain_rhat(draws: np.ndarray) -> np.ndarray:
    within_variance = draws.var(2, ddof=1).mean(1, dtype=float)
    return compute_rhat(summarize_groups(draws.mean(2).T), within_variance, draws.shape[2])


def _compute_nested_rhat(halves: np.ndarray) -> np.ndarray:
    """Return R-hat between superchains, given the result of `split_chains`. It is NaN for too few chains."""
    parameter_count = len(halves)
    chain_count = halves.shape[1] // 2
    superchain_size = chain_count // SUPERCHAIN_COUNT
    if superchain_size < 2:
        return np.full(parameter_count, np.nan)
    grouped = halves.reshape(parameter_count, 2, chain_count, -1)[:, :, : superchain_size * SUPERCHAIN_COUNT]
    grouped = grouped.reshape(parameter_count, 2 * superchain_size, SUPERCHAIN_COUNT, halves.shape[2])
    chain_means = grouped.mean(3, dtype=float)
    superchain_variances = chain_means.var(1, ddof=1) + grouped.var(3, ddof=1).mean(1, dtype=float)
    return compute_rhat(summarize_groups(chain_means.mean(1).T), superchain_variances.mean(1))


def _sum_lagged_products(deviations: np.ndarray, lag_count: int) -> np.ndarray:
    """Return, as [parameter, lag], the sum over all chains of the products of draws that are each lag apart."""
    draw_count = deviations.shape[2]
    if lag_count <= _MAX_DIRECT_LAGS:
        padded = np.pad(deviations, [(0, 0), (0, 0), (0, lag_count)])
        rows = padded.reshape(len(padded), -1)
        return np.array([np.vecdot(rows[:, lag:], rows[:, : rows.shape[1] - lag]) for lag in range(lag_count)], float).T
    fft_length = fft.next_fast_len(2 * draw_count, real=True)
    spectrum = fft.rfft(deviations, fft_length)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).sum(1, dtype=float)
    return fft.irfft(power, fft_length)[:, :lag_count]


def _estimate_ess(draws: np.ndarray, max_lag_count: int = _MAX_DIRECT_LAGS) -> np.ndarray:
    """Estimate the ESS from Geyer's initial monotone sequence of sums of adjacent autocorrelations.

    The sequence usually ends within `max_lag_count` lags. The other parameters are estimated again with all lags.
    """
    parameter_count, chain_count, draw_count = draws.shape
    chain_means = draws.mean(2, keepdims=True)
    lag_count = min(draw_count, max_lag_count)
    autocovariance = _sum_lagged_products(draws - chain_means, lag_count) / (chain_count * draw_count)
    within_variance = autocovariance[:, :1] * draw_count / (draw_count - 1)
    total_variance = autocovariance[:, :1] + chain_means.var(1, ddof=1, dtype=float)
    autocorrelation = 1 - (within_variance - autocovariance) / total_variance
    autocorrelation[:, 0] = 1

    pair_count = max((lag_count - 1) // 2, 1)
    pair_sums = autocorrelation[:, 0 : 2 * pair_count : 2] + autocorrelation[:, 1 : 2 * pair_count : 2]
    cutoff = np.argmax(np.c_[pair_sums[:, :-1] <= 0, np.ones(parameter_count, bool)], axis=1)
    total = np.sum(np.minimum.accumulate(pair_sums, axis=1), axis=1, where=np.arange(pair_count) < cutoff[:, None])
    last_even_lag = autocorrelation[np.arange(parameter_count), 2 * cutoff]
    last_pair_sum = pair_sums[np.arange(parameter_count), cutoff]
    autocorrelation_time = -1 + 2 * total + np.where((last_even_lag > 0) | (last_pair_sum >= 0), last_even_lag, 0)
    total_draw_count = chain_count * draw_count
    is_constant = np.ptp(draws, axis=(1, 2)) == 0
    ess = np.where(is_constant, total_draw_count, compute_ess(total_draw_count, autocorrelation_time))
    if lag_count < draw_count and (is_truncated := (cutoff == pair_count - 1) & ~is_constant).any():
        ess[is_truncated] = _estimate_ess(draws[is_truncated], draw_count)
    return ess
