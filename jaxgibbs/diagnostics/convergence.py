"""The stopping rule: which parameters have not converged, and how much longer the run must be."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

import numpy as np

from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.diagnostics.stored_draws import (
    MIN_DRAW_COUNT,
    SUPERCHAIN_COUNT,
    Diagnostics,
    compute_diagnostics,
    compute_unranked_rhat,
    estimate_thinning_bias,
    flatten_parameters,
    split_chains,
)

RHAT_LIMIT = 1.01
TARGET_ESS = 1000  # required when the run chooses its length
MIN_ESS = 400  # required when the user chooses the length
# A deterministic site with more elements, such as a prediction for every row, is not treated as a parameter.
MAX_CHECKED_DETERMINISTIC_SIZE = 2000

_MIN_DRAWS_FOR_RHAT = 100  # In shorter chains, R-hat exceeds its limit even with little autocorrelation.
_MIN_DRAWS_FOR_NESTED_RHAT = 20
_MIN_CHAINS_FOR_NESTED_RHAT = 4 * SUPERCHAIN_COUNT
_MIN_CHAINS_FOR_SHORT_RUN = 1024  # With this many chains, the first check uses nested R-hat.
_SCREENED_ELEMENT_COUNT = 32  # Of a large site, this many elements with the highest unranked R-hat are checked first.
_SCREENED_CHAIN_COUNT = 32 * SUPERCHAIN_COUNT  # Nested R-hat is first checked on this many chains.
_THINNED_DRAW_COUNT = 8 * TARGET_ESS  # Thinning leaves at least this many draws over all chains.
_THINNING_MARGIN = 0.002  # This bounds the error of `estimate_thinning_bias`.
_MAX_LISTED_PROBLEMS = 8


class Diagnosis(NamedTuple):
    """An explanation of why chains disagree."""

    message: str
    is_symmetry: bool  # If the cause is a symmetry of the model, a longer run would not make the chains agree.


type ChainDiagnoser = Callable[[Mapping[str, np.ndarray]], Diagnosis | None]  # It takes the draws of the stored sites.
type SiteSamples = np.ndarray | RunningStatistics  # An array holds draws as [chain, draw, ...].


class ConvergenceReport(NamedTuple):
    """The result of `check_convergence`."""

    problems: list[str]  # a description of each unconverged parameter, worst first
    required_length_factor: float  # the estimated ratio of the required length of the run to its current length
    diagnosis: Diagnosis | None = None
    is_interrupted: bool = False

    def format_messages(self, draw_count: int) -> list[str]:
        """Return the sentences of a warning about a run of `draw_count` draws per chain, or [] if it converged."""
        if self.is_interrupted:
            return [
                f"Interrupted after {draw_count:,} draws per chain. They are kept, but convergence was not checked."
            ]
        if not self.problems:
            return []
        omitted_count = len(self.problems) - _MAX_LISTED_PROBLEMS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        listed = ", ".join(self.problems[:_MAX_LISTED_PROBLEMS])
        messages = [f"Not converged after {draw_count:,} draws per chain: {listed}{suffix}."]
        if self.diagnosis:
            messages.append(self.diagnosis.message)
        if not (self.diagnosis and self.diagnosis.is_symmetry):
            messages.append("Call extend(), or increase warmup.")
        return messages


INTERRUPTED_REPORT = ConvergenceReport([], np.inf, is_interrupted=True)


class _Problem(NamedTuple):
    required_length_factor: float
    description: str


def format_element_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return a label such as `b[0, 1]` for each element of a site, in row-major order."""
    return [f"{name}[{', '.join(map(str, index))}]" if shape else name for index in np.ndindex(shape)]


def get_sample_shape(samples: SiteSamples) -> tuple[int, ...]:
    """Return (chain_count, draw_count, *site_shape), whether or not the draws are stored."""
    if isinstance(samples, RunningStatistics):
        return samples.chain_count, samples.draw_count, *samples.last_draw.shape[1:]
    return samples.shape


def should_use_nested_rhat(chain_count: int, draw_count: int) -> bool:
    """Return whether the chains are so many and so short that R-hat is high however well they have mixed."""
    return chain_count >= _MIN_CHAINS_FOR_NESTED_RHAT and draw_count < max(_MIN_DRAWS_FOR_RHAT, chain_count // 4)


def get_initial_draw_count(chain_count: int) -> int:
    """Return the number of draws per chain to take before the first convergence check."""
    if chain_count >= _MIN_CHAINS_FOR_SHORT_RUN:
        return _MIN_DRAWS_FOR_NESTED_RHAT
    return max(_MIN_DRAWS_FOR_RHAT, 2 * TARGET_ESS // chain_count)


def check_convergence(
    sites: Mapping[str, SiteSamples],
    may_be_constant: Set[str],
    min_ess: float,
    *,
    check_all_elements: bool,
    diagnose_chains: ChainDiagnoser | None = None,
) -> ConvergenceReport:
    """Find the parameters whose R-hat is at least `RHAT_LIMIT`, or whose bulk or tail ESS is at most `min_ess`.

    Args:
        sites: The draws or the running statistics of each site to check.
        may_be_constant: The sites in which an element that is equal in all draws of all chains is not a problem.
        min_ess: The required ESS.
        check_all_elements: Of a large stored site, the elements with the highest unranked R-hat are checked first.
            If this is true and they pass, all the elements are checked.
        diagnose_chains: Called with the stored draws if any parameter fails, to explain why.
    """
    if any(get_sample_shape(samples)[1] < MIN_DRAW_COUNT for samples in sites.values()):
        return ConvergenceReport([f"{name} (fewer than {MIN_DRAW_COUNT} draws)" for name in sites], np.inf)
    problems: list[_Problem] = []
    draws: dict[str, np.ndarray] = {}
    for name, samples in sites.items():
        if isinstance(samples, RunningStatistics):
            problems += _check_running_statistics(name, samples, name in may_be_constant, min_ess)
        else:
            draws[name] = samples
    for name, samples in draws.items():
        problems += _check_draws(name, samples, name in may_be_constant, min_ess, _SCREENED_ELEMENT_COUNT)
    if check_all_elements and not problems:
        for name, samples in draws.items():
            if samples[0, 0].size > _SCREENED_ELEMENT_COUNT:
                problems += _check_draws(name, samples, name in may_be_constant, min_ess, samples[0, 0].size)
    if not problems:
        return ConvergenceReport([], 1.0)
    problems.sort(key=lambda problem: -problem.required_length_factor)
    descriptions = [problem.description for problem in problems]
    diagnosis = diagnose_chains(draws) if diagnose_chains else None
    return ConvergenceReport(descriptions, float(problems[0].required_length_factor), diagnosis)


class _Criteria(NamedTuple):
    """The values that the stopping rule tests, for some elements of a site."""

    ess: np.ndarray
    rhat: np.ndarray
    required_length_factor: np.ndarray  # An element fails if this is at least 1.
    is_nested: bool

    @classmethod
    def from_diagnostics(cls, diagnostics: Diagnostics, is_nested: bool, min_ess: float) -> _Criteria:
        ess = np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail)
        rhat = diagnostics.r_hat_nested if is_nested else diagnostics.r_hat
        factor = np.maximum(min_ess / ess, (rhat - 1) / (RHAT_LIMIT - 1))
        return cls(ess, rhat, np.nan_to_num(factor, nan=np.inf), is_nested)

    def describe_failures(
        self, is_failed: np.ndarray, name: str, shape: tuple[int, ...], failed_indices: np.ndarray
    ) -> list[_Problem]:
        """Describe the entries selected by `is_failed`, whose flat indices in the site are `failed_indices`."""
        labels = format_element_labels(name, shape) if len(failed_indices) else []
        statistic = "nested R-hat" if self.is_nested else "R-hat"
        problems = []
        for entry, index in zip(np.flatnonzero(is_failed), failed_indices, strict=True):
            rhat = self.rhat[entry]
            details = f"{statistic} {rhat:.3f}, ESS {self.ess[entry]:.0f}" if np.isfinite(rhat) else "frozen"
            problems.append(_Problem(self.required_length_factor[entry], f"{labels[index]} ({details})"))
        return problems


def _check_running_statistics(
    name: str, statistics: RunningStatistics, may_be_constant: bool, min_ess: float
) -> list[_Problem]:
    is_nested = should_use_nested_rhat(statistics.chain_count, statistics.draw_count)
    criteria = _Criteria.from_diagnostics(statistics.compute_diagnostics(), is_nested, min_ess)
    is_failed = (criteria.required_length_factor >= 1) & ~(may_be_constant & statistics.is_constant)
    return criteria.describe_failures(is_failed, name, statistics.last_draw.shape[1:], np.flatnonzero(is_failed))


def _check_draws(
    name: str, draws: np.ndarray, may_be_constant: bool, min_ess: float, max_element_count: int
) -> list[_Problem]:
    """Check the `max_element_count` elements of a site that have the highest unranked R-hat.

    The check runs on growing subsets of the draws. Each subset is a stricter test than the next, so an element that
    passes is not checked again: thinning and dropping chains both lower the ESS and raise nested R-hat. Thinning lowers
    the non-nested R-hat, so an estimate of that bias is added to it, with a margin.
    """
    chain_count, draw_count = draws.shape[:2]
    element_count = draws[0, 0].size
    flat = draws.reshape(chain_count, draw_count, element_count)
    is_nested = should_use_nested_rhat(chain_count, draw_count)
    first_chain_count = min(chain_count, _SCREENED_CHAIN_COUNT) if is_nested else chain_count
    min_thinned_length = _MIN_DRAWS_FOR_NESTED_RHAT if is_nested else _MIN_DRAWS_FOR_RHAT
    first_stride = max(1, draw_count // max(min_thinned_length, _THINNED_DRAW_COUNT // chain_count))
    # The bias is estimated against draws with this finer stride, whose own bias is within the margin.
    reference_stride = max(1, first_stride // 10)
    first_stride -= first_stride % reference_stride

    pending = np.arange(element_count)
    if element_count > max_element_count:
        rhat = compute_unranked_rhat(flatten_parameters(flat[:first_chain_count, ::first_stride]))
        pending = np.argsort(np.nan_to_num(rhat, nan=0 if may_be_constant else np.inf))[-max_element_count:]
    subsets = dict.fromkeys([(first_chain_count, first_stride), (chain_count, first_stride), (chain_count, 1)])
    for subset_chain_count, stride in subsets:
        copy_stride = stride if is_nested else min(stride, reference_stride)
        subset = flat[:subset_chain_count, ::copy_stride]
        subset = flatten_parameters(subset if len(pending) == element_count else subset[..., pending])
        thinned = subset[..., :: stride // copy_stride]
        diagnostics = compute_diagnostics(thinned)
        if stride > 1 and not is_nested:
            correction = estimate_thinning_bias(subset, stride // copy_stride) + _THINNING_MARGIN
            diagnostics = diagnostics._replace(r_hat=diagnostics.r_hat + correction)
        criteria = _Criteria.from_diagnostics(diagnostics, is_nested, min_ess)
        is_failed = criteria.required_length_factor >= 1
        if may_be_constant:
            halves = split_chains(thinned)
            is_failed &= halves.max((1, 2)) != halves.min((1, 2))
        pending = pending[is_failed]
    return criteria.describe_failures(is_failed, name, draws.shape[2:], pending)
