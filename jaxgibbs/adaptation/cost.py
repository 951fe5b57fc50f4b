"""The cost model: approximate nanoseconds that an operation takes for one chain, measured on a CPU.

Only ratios of these costs are used. They select solvers, step counts and schedules.
"""

import math
from typing import NamedTuple

import jax

from jaxgibbs.adaptation.schedule import KernelCosts
from jaxgibbs.linalg.dense import MAX_DENSE_COLUMNS
from jaxgibbs.linalg.solvers import SolverKind

# The cost of a trajectory apart from its integration steps, in units of one step.
LEAPFROG_OVERHEAD = 3.0  # the gradient at the start, and the density at both ends
JOINT_OVERHEAD = 2.0  # It is set high because these posteriors are skewed, and rejections accumulate in one tail.
_CPU_SPLIT_OVERHEAD = 0.3
_ACCELERATOR_SPLIT_OVERHEAD = 2.0  # Launching a sweep and storing its draw cost more than a pass over the rows.


class BlockCosts(NamedTuple):
    """The costs of the operations of a block that alternates Gibbs and HMC."""

    gibbs: float
    integration_step: float
    hmc_overhead: float = 0.0
    switch: float = 0.0

    def estimate_kernel_costs(self, step_count: float) -> KernelCosts:
        return KernelCosts(self.gibbs, step_count * self.integration_step + self.hmc_overhead, self.switch)


def get_split_overhead() -> float:
    """Return the overhead of a trajectory in a Gaussian block on the default device, in integration steps."""
    return _CPU_SPLIT_OVERHEAD if jax.default_backend() == "cpu" else _ACCELERATOR_SPLIT_OVERHEAD


def estimate_gaussian_costs(
    column_count: int, row_count: int, augmented_rows: list[tuple[int, bool]] | None, *, is_isolated: bool
) -> BlockCosts:
    """Return the costs of a Gaussian block.

    Args:
        column_count: Dimension of the block.
        row_count: Rows of its non-Gaussian terms.
        augmented_rows: For each augmented term, its row count and whether its precision is constant. With None, an
            independence proposal replaces the Gibbs step.
        is_isolated: Whether no other site changes the density. Otherwise every step factorizes a matrix.
    """
    factorization = 300 + column_count**3 / 100
    gradient = 100 + row_count * (0.5 + column_count / 80)
    gibbs = 2 * gradient if augmented_rows is None else 100
    for term_row_count, has_constant_precision in augmented_rows or ():
        if has_constant_precision:
            gibbs += term_row_count * (2 + column_count / 80)
        else:
            gibbs += term_row_count * (2 + column_count**2 / 280) + factorization
    if not is_isolated:
        gibbs += factorization
        gradient = 2 * (gradient + factorization)
    return BlockCosts(gibbs + gradient, gradient)  # After a Gibbs step, HMC evaluates its start again.


def estimate_multilevel_costs(
    row_count: int,
    column_count: int,
    slot_count: int,
    effect_count: int,
    solver_cost: float,
    swap_counts: tuple[int, int] | None,
) -> BlockCosts:
    """Return the costs of a multilevel block.

    Args:
        row_count: Rows of the likelihood.
        column_count: Columns of the dense design.
        slot_count: Indexed effects that each row reads.
        effect_count: Number of effects.
        solver_cost: Cost of all the dense draws of one Gibbs sweep.
        swap_counts: Under a shrinkage prior, the rounds of swap proposals after a trajectory and the proposals in each.
    """
    gradient = 200 + row_count * (1 + column_count / 25 + 2 * slot_count) + 4 * effect_count
    gibbs = solver_cost + 2000 + row_count * (4 + 4 * slot_count) + effect_count * (300 if swap_counts else 80)
    round_count, proposal_count = swap_counts or (0, 0)
    swaps = round_count * (proposal_count * (100 + 2 * row_count) + 30 * effect_count)
    return BlockCosts(gibbs, gradient, LEAPFROG_OVERHEAD * gradient + swaps)


def estimate_scale_costs(update_count: int, scale_count: int) -> float:
    """Return the cost of `update_count` slice updates, each of which evaluates the map from `scale_count` scales."""
    return update_count * 14 * (500 + 400 * scale_count)


def estimate_update_cost(row_count: int, *, is_exact: bool) -> float:
    """Return the cost of any update whose step reads `row_count` rows."""
    return 500 + row_count * (1.5 if is_exact else 6)


def estimate_joint_costs(gibbs: float, marginalization: float, row_count: int, root_entry_count: int) -> BlockCosts:
    """Return the costs of a joint block.

    Args:
        gibbs: Cost of its Gibbs updates.
        marginalization: Cost of the updates whose sites HMC integrates out.
        row_count: Rows of the other terms of the density.
        root_entry_count: Stored entries of the root of the inverse mass matrix.
    """
    direct_gradient = 300 + 6 * row_count + root_entry_count / 20
    marginal_gradient = 4 * marginalization
    # After Gibbs steps, HMC evaluates its start again. The marginalization can cost more than several of those steps,
    # so it is counted once for each run of them.
    return BlockCosts(gibbs + direct_gradient, direct_gradient + marginal_gradient, switch=marginal_gradient)


def estimate_solver_costs(row_count: int, column_count: int) -> dict[SolverKind, float]:
    """Return the cost of one Gaussian draw with each solver, which is infinite if the solver does not apply."""
    iteration = row_count * column_count / 20 + 3 * (row_count + column_count)
    cholesky = row_count * column_count**2 / 80 + column_count**3 / 100 + 2 * column_count**2
    woodbury = row_count**2 * column_count / 40 + row_count**3 / 20 + 8 * (2 * iteration + row_count**2)
    return {
        SolverKind.CHOLESKY: cholesky if column_count <= MAX_DENSE_COLUMNS else math.inf,
        SolverKind.WOODBURY: woodbury if row_count < column_count else math.inf,
        SolverKind.CONJUGATE_GRADIENTS: 120 * iteration if column_count > 256 else math.inf,
    }
