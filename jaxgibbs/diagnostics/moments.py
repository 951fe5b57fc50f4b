"""R-hat, the standard error and the effective sample size, from the moments of groups of draws.

A group is a chain, half of a chain, a superchain, or a batch of consecutive draws. Stored draws, running statistics
and network queries differ only in how they obtain these moments.
"""

import math
from typing import NamedTuple

import numpy as np


class GroupMoments(NamedTuple):
    """The distribution of the means of several groups of draws, for each parameter."""

    mean: np.ndarray
    between_variance: np.ndarray  # the sample variance of the mean of a group of average size
    group_count: int

    @property
    def standard_error(self) -> np.ndarray:
        """The batch-means standard error of `mean`, which treats the groups as independent."""
        return np.sqrt(self.between_variance / self.group_count)


def summarize_groups(means: np.ndarray, sizes: np.ndarray | None = None) -> GroupMoments:
    """Return the moments of the group means.

    Args:
        means: The mean of each group, as [group, ...].
        sizes: The number of draws in each group, as [group]. Empty groups are ignored. None means equal sizes.
    """
    sizes = np.ones(len(means)) if sizes is None else sizes
    group_count = int(np.count_nonzero(sizes))
    weights = (sizes * group_count / sizes.sum()).reshape(-1, *[1] * (means.ndim - 1))
    mean = np.sum(weights * means, axis=0) / group_count
    sum_of_squares = np.sum(weights * np.square(means - mean), axis=0)
    return GroupMoments(mean, sum_of_squares / max(group_count - 1, 1), group_count)


def compute_rhat(groups: GroupMoments, within_variance: np.ndarray, group_size: float | None = None) -> np.ndarray:
    """Return R-hat, the square root of the ratio of the total variance to the variance within groups.

    Args:
        groups: The moments of the group means.
        within_variance: The mean variance of the draws within a group.
        group_size: The number n of draws in a group, if `within_variance` has the denominator n - 1. With None, the
            total variance is the plain sum of the two components, as in nested R-hat.
    """
    within_weight = 1 if group_size is None else (group_size - 1) / group_size
    return np.sqrt(within_weight + groups.between_variance / within_variance)


def compute_ess(draw_count: int, autocorrelation_time: np.ndarray) -> np.ndarray:
    """Return the effective sample size of `draw_count` draws, limited as in ArviZ to n log10(n)."""
    return draw_count / np.maximum(autocorrelation_time, 1 / math.log10(draw_count))
