"""The Gaussian draw that every Gibbs kernel uses, and the interface of its solvers.

| structure of the precision | system | solver |
|---|---|---|
| diagonal | `CanonicalGaussian` | `solvers.solve_diagonal` |
| dense | `CanonicalGaussian` | `solvers.solve_dense` |
| many small blocks | `CanonicalGaussian` | `solvers.solve_block_diagonal` |
| group effects, after their Schur complement | `schur.EffectSystem` | `schur.solve_effects` |
| known only through products with a design | `iterative.RowSystem` | `iterative.ConjugateGradientSolver` |
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The over-relaxation coefficient of augmented draws whose autocorrelation is not estimated.
DEFAULT_OVERRELAXATION = 0.6


class GaussianDraw(NamedTuple):
    position: Array
    is_accurate: Array  # whether rounding, or an iteration limit, left an acceptable error


class GaussianSystem(Protocol):
    """A named tuple that defines a Gaussian. Its mean is a linear function of the pytree `linear_term`."""

    @property
    def linear_term(self) -> Any: ...

    def _replace(self, *, linear_term: Any) -> Self: ...


class GaussianSolver[System](Protocol):
    def __call__(self, system: System, noise: Any, /) -> GaussianDraw:
        """Return the mean of `system` plus a linear map of `noise`, which is a draw if `noise` is standard normal."""


def draw_gaussian[System: GaussianSystem](
    system: System,
    solver: GaussianSolver[System],
    noise: Any,
    position: Array | float = 0.0,
    overrelaxation: Array | np.ndarray | float = 0.0,
) -> GaussianDraw:
    """Draw from a Gaussian, or over-relax `position` so that the Gaussian stays invariant (Adler 1981).

    x' = m - a (x - m) + sqrt(1 - a^2) e, where m is the mean and e ~ N(0, covariance). The solver runs once, because
    (1 + a) m + sqrt(1 - a^2) e is its solution for a scaled linear term and scaled noise.

    Args:
        system: The Gaussian, in the form that `solver` accepts.
        solver: One of the solvers in this module's table.
        noise: Standard normal variates, as the pytree that `solver` accepts.
        position: The current value x. Leave it at 0 if `system` is the distribution of the step from the current value.
        overrelaxation: The coefficient a, in [0, 1), where 0 gives an independent draw. With a diagonal precision it
            may be a vector.

    Returns:
        The new position, and whether the solver was accurate. If it was not, the position may be non-finite.
    """
    linear_term = jax.tree.map(lambda x: (1 + overrelaxation) * x, system.linear_term)
    noise_scale = jnp.sqrt(1 - overrelaxation**2)
    solution = solver(system._replace(linear_term=linear_term), jax.tree.map(lambda x: noise_scale * x, noise))
    return solution._replace(position=solution.position - overrelaxation * position)
