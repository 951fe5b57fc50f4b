"""The Gibbs kernel of a Gaussian block whose design is not stored, but obtained by linearization in each sweep.

The design changes between sweeps when its entries depend on other sites (discrete assignments, a missing covariate,
the other factor of a bilinear model), when a covariance is sampled, and with the class of a softmax that is updated.
A design may also be too large to store. The kernel's `DrawStrategy` assembles the system and selects its solver.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.forms import GaussianLikelihood, Likelihood, replace_fields
from jaxgibbs.families.softmax import Softmax
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.linalg.batching import prevent_fusion
from jaxgibbs.linalg.design import WeightedRows
from jaxgibbs.linalg.iterative import RowSystem
from jaxgibbs.pytree import host_field, pytree
from jaxgibbs.random.keys import fold_in


@pytree
class AffineFactors:
    """The factors that depend on the sites in `layout`. Their predictors are jointly affine in those sites."""

    layout: Layout
    predictors: Program
    latent_fields: Program  # for each likelihood, the fields that depend on latent sites
    likelihoods: tuple[Likelihood, ...]
    row_indices: tuple[np.ndarray | None, ...]  # of each likelihood's rows in its factor; None selects all rows

    @property
    def row_count(self) -> int:
        return sum(len(jax.tree.leaves(likelihood)[0]) for likelihood in self.likelihoods)

    @property
    def is_gaussian(self) -> bool:
        return all(type(likelihood) is GaussianLikelihood for likelihood in self.likelihoods)

    def build_step_system(self, key: Array, values: Values, class_index: Array | int = 0) -> RowSystem:
        """Draw the auxiliary variables, and return the Gaussian conditional of the step from `values`.

        A softmax contributes only the rows of the class `class_index`.
        """
        position = self.layout.flatten_values(values)
        predictors, jvp = jax.linearize(
            lambda x: self._select_rows(self.predictors(values | self.layout.unflatten_vector(x))), position
        )

        def select_class(all_rows: list[Array]) -> list[Array]:
            return [
                rows.reshape(-1, likelihood.class_count)[:, class_index] if isinstance(likelihood, Softmax) else rows
                for rows, likelihood in zip(all_rows, self.likelihoods, strict=True)
            ]

        def matvec(step: Array) -> list[Array]:
            return select_class(jvp(step))

        quadratics = []
        parts = zip(self.likelihoods, self._select_rows(self.latent_fields(values)), predictors, strict=True)
        for index, (likelihood, fields, eta) in enumerate(parts):
            likelihood = replace_fields(likelihood, fields)
            if isinstance(likelihood, Softmax):
                logits = eta.reshape(-1, likelihood.class_count)
                quadratic = likelihood.augment_class(fold_in(key, index), logits, jnp.asarray(class_index))
            else:
                quadratic = likelihood.augment(fold_in(key, index), eta)
            # If the variates were fused, each sum over the rows would compute them again.
            quadratics.append(quadratic if type(likelihood) is GaussianLikelihood else prevent_fusion(quadratic))
        return RowSystem(
            [x.absorb_offset(eta).linear_term for x, eta in zip(quadratics, select_class(predictors), strict=True)],
            [x.precision for x in quadratics],
            matvec,
            lambda rows: jax.linear_transpose(matvec, position)(rows)[0],
        )

    def _select_rows(self, outputs: list[Any]) -> list[Any]:
        """Ravel the arrays in each factor's pytree, and select the rows of the factor's likelihood."""

        def select_factor_rows(arrays: Any, indices: np.ndarray | None) -> Any:
            return jax.tree.map(lambda x: x.ravel() if indices is None else x.ravel()[indices], arrays)

        return [select_factor_rows(*pair) for pair in zip(outputs, self.row_indices, strict=True)]


def materialize_designs(system: RowSystem, directions: Array | np.ndarray) -> list[WeightedRows]:
    """Return each factor's rows with a dense design, whose columns are its products with the rows of `directions`."""
    designs = jax.vmap(system.matvec)(jnp.asarray(directions))
    return [WeightedRows(*fields) for fields in zip(designs, system.weights, system.linear_term, strict=True)]


class BlockDraw(NamedTuple):
    position: Array  # the block's sites, flattened
    failure_count: Array  # of the solver's calls


class DrawStrategy(ABC):
    """A pytree that exploits one structure of the block's precision. Its methods mirror those of `Update`."""

    @property
    def is_exact(self) -> bool:
        return False

    @abstractmethod
    def draw_position(self, key: Array, factors: AffineFactors, values: Values) -> BlockDraw:
        """Draw the block from its conditional. Coordinates whose draw is not finite keep their values."""

    def compute_log_evidence(self, factors: AffineFactors, values: Values) -> list[Array]:
        raise NotImplementedError

    def draw_initial_positions(self, rng: np.random.Generator, chain_count: int) -> np.ndarray | None:
        """Return an array of shape [chain, coordinate], or None to use the sampler's default."""
        return None

    def adapt(self, layout: Layout, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        return self, True


class LinearizedState(NamedTuple):
    failures: Array


@pytree
class LinearizedKernel(Update):
    factors: AffineFactors
    strategy: DrawStrategy
    reason: str = host_field("")
    cost_per_step: int | None = host_field()

    title = "Gaussian block"
    failure_description = "draws that lost precision"

    @property
    def sites(self) -> tuple[str, ...]:
        return self.factors.layout.names

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return self.strategy.is_exact

    def init(self, key: Array, values: Values) -> LinearizedState:
        return LinearizedState(jnp.int32(0))

    def step(self, key: Array, values: Values, state: LinearizedState) -> tuple[Values, LinearizedState]:
        position, failure_count = self.strategy.draw_position(key, self.factors, values)
        return values | self.factors.layout.unflatten_vector(position), LinearizedState(state.failures + failure_count)

    def compute_log_evidence(self, values: Values) -> list[Array]:
        return self.strategy.compute_log_evidence(self.factors, values)

    def draw_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        positions = self.strategy.draw_initial_positions(rng, chain_count)
        return {} if positions is None else self.factors.layout.unflatten_vector(positions)

    def adapt(self, history: LinearizedState, draws: Mapping[str, np.ndarray]) -> tuple[Self, bool]:
        strategy, is_converged = self.strategy.adapt(self.factors.layout, draws)
        return replace(self, strategy=strategy), is_converged

    def get_kernel_fractions(self) -> dict[str, float]:
        return {"exact draw" if self.factors.is_gaussian else "augmented": 1.0}
