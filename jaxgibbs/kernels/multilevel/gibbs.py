"""The Gibbs sweep of a hierarchy, in which the coefficients and effects are Gaussian given auxiliary variables.

For each grouping, the sweep updates its scales and then the dense coordinates with its effects integrated out, and
then draws the effects. This is the collapsed sampler of Papaspiliopoulos, Roberts and Zanella (2020). The scales of the
dense effects are updated twice, given the effects and then given their whitened values, which is the interweaving of
Yu and Meng (2011).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.families.forms import GaussianLikelihood, Likelihood, Quadratic
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.multilevel.dense import GramConditional, RowConditional
from jaxgibbs.kernels.multilevel.local_scales import LocalScaleMoves
from jaxgibbs.kernels.multilevel.prior import EffectCovariance, ScaleEvaluation
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.kernels.slice import ElementwiseDensity, reflect_about_mode, sample_slice, sum_differences
from jaxgibbs.linalg.batching import batch_on_last_axis, map_elements
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.design import MixedDesign, WeightedRows
from jaxgibbs.linalg.gaussian import DEFAULT_OVERRELAXATION, draw_gaussian
from jaxgibbs.linalg.schur import solve_effects
from jaxgibbs.linalg.solvers import SolverKind, solve_diagonal
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import normal, uniform
from jaxgibbs.random.keys import fold_in, wrap_key_data

# Returns arrays whose elements sum to a log-density of the scales, without their prior.
type LogTerms = Callable[[ScaleEvaluation], list[Array]]

_STANDARD_NORMAL = CanonicalGaussian(0.0, 1.0)


class ScaleStages(NamedTuple):
    """The indices, in the vector of unconstrained scales, that each stage updates. Local scales are in no stage."""

    noise: tuple[int, ...]
    groupings: tuple[tuple[int, ...], ...]
    are_shared: tuple[bool, ...]  # for each grouping, whether effects outside it also depend on its scales
    dense: tuple[int, ...]


class SweepResult(NamedTuple):
    position: Position
    is_accurate: Array  # whether every Gaussian draw was


@pytree
class GibbsSweep:
    stages: ScaleStages = static()
    local_scales: tuple[ElementwiseDensity, ...]
    slice_widths: np.ndarray  # for each unconstrained scale
    reflection_knots: np.ndarray  # [scale, 3]: evenly spaced points that span its posterior

    def __call__(
        self,
        key: Array,
        target: HierarchyDensity,
        local_moves: LocalScaleMoves | None,
        other_values: Values,
        position: Position,
    ) -> SweepResult:
        """Run one sweep from `position`, given the `other_values` of the sites outside the block."""
        design = target.arrays
        x = design.join_dense(position.fixed, position.effects)
        state = _SweepState(self, target, local_moves, other_values, key, x, position.effects, position.scales)
        state.update_local_scales()
        state.update_noise_scales()
        rows = state.draw_auxiliary_variables()
        for index in range(len(design.groupings)):
            state.update_grouping(index, rows)
        if not design.groupings or design.solver != SolverKind.CHOLESKY:
            state.update_dense(state.build_dense_conditional(rows), interweave=True)
        position = Position(state.x[: design.fixed_count], state.effects, state.scales)
        return SweepResult(position, jnp.asarray(state.is_accurate))


@dataclass
class _SweepState:
    """The mutable state of one sweep, while it is traced."""

    sweep: GibbsSweep
    target: HierarchyDensity
    local_moves: LocalScaleMoves | None
    other_values: Values
    key: Array
    x: Array  # the dense coordinates, whose effects are also the first of `effects`
    effects: Array
    scales: Values
    key_count: int = 0
    is_accurate: Array | bool = True
    # `draw_auxiliary_variables` sets these, which make the priors of the effects and fixed coefficients Gaussian.
    mixture_scales: list[Array | float] = field(default_factory=list)
    fixed_priors: list[WeightedRows] = field(default_factory=list)

    @property
    def covariance(self) -> EffectCovariance:
        return self.evaluate_scales(self.scales).covariance

    @property
    def overrelaxation(self) -> float:
        return 0.0 if type(self.target.arrays.likelihood) is GaussianLikelihood else DEFAULT_OVERRELAXATION

    def make_key(self) -> Array:
        self.key_count += 1
        return fold_in(self.key, self.key_count)

    def evaluate_scales(self, scales: Values) -> ScaleEvaluation:
        """As `EffectPrior.evaluate_scales`, given the mixture scales if they have been drawn."""
        evaluation = self.target.prior.evaluate_scales(scales, self.other_values)
        if not self.mixture_scales:
            return evaluation
        pairs = zip(evaluation.covariance.factors, self.mixture_scales, strict=True)
        return evaluation._replace(covariance=EffectCovariance([factor * scale for factor, scale in pairs]))

    def update_local_scales(self) -> None:
        widths = self.target.prior.scales.layout.unflatten_vector(self.sweep.slice_widths)
        effects = self.target.effects.unflatten_vector(self.effects)
        for density in self.sweep.local_scales:
            name = density.unconstrained_name
            log_ratio = density.make_log_ratio(self.evaluate_scales(self.scales).values | effects, self.scales[name])
            updated = sample_slice(self.make_key(), log_ratio, self.scales[name], widths[name])
            self.scales = self.scales | {name: updated}

    def update_noise_scales(self) -> None:
        """Update the scales of the likelihood's noise, on which the effects' prior may also depend."""
        eta = self.target.compute_predictor(self.x[: self.target.arrays.fixed_count], self.effects)
        self.update_scales(
            self.sweep.stages.noise,
            lambda scales: [
                self.target.compute_log_likelihood(eta, scales.values, eta),
                *self.target.compute_effects_log_prior(scales.covariance, self.effects),
            ],
        )

    def draw_auxiliary_variables(self) -> Quadratic:
        """Augment the priors and the likelihood, and return the log-densities of the likelihood's rows."""
        design = self.target.arrays
        values, covariance, _ = self.evaluate_scales(self.scales)
        key_data = jax.random.key_data(self.make_key())
        rows = _augment_rows(design.matrix, design.bind_likelihood(values), key_data, self.x, self.effects)
        self.mixture_scales = self.target.prior.draw_mixture_scales(self.make_key(), covariance, self.effects)
        for prior in design.fixed_priors:
            weights, _ = prior.likelihood.augment(self.make_key(), self.x @ prior.design + prior.base_predictor)
            self.fixed_priors.append(WeightedRows(prior.design, weights, -weights * prior.base_predictor))
        return rows

    def update_grouping(self, index: int, rows: Quadratic) -> None:
        """Update a grouping's scales, and x if the solver allows, with its effects integrated out. Then draw those."""
        design = self.target.arrays
        grouping = design.groupings[index]
        updates_dense = design.solver == SolverKind.CHOLESKY
        rows = rows if updates_dense else rows.absorb_offset(self.x @ design.matrix.dense)
        dense_columns = slice(None if updates_dense else 0)
        likelihood = grouping.reduce_rows(rows.precision, rows.linear_term, self.effects)
        system = likelihood.build_effect_system(self.x[dense_columns], grouping.get_prior_factor(self.covariance))

        # The noise that generates the effects is independent of the scales and of x. So it is over-relaxed here, and
        # mapped back to effects after those have changed.
        noise = normal(self.make_key(), grouping.effect_indices.shape)
        if self.overrelaxation:
            current_noise = system.recover_noise(self.effects[grouping.effect_indices])
            noise = draw_gaussian(_STANDARD_NORMAL, solve_diagonal, noise, current_noise, self.overrelaxation).position

        def compute_log_terms(scales: ScaleEvaluation) -> list[Array]:
            terms = [system._replace(prior_factor=grouping.get_prior_factor(scales.covariance)).compute_log_evidence()]
            if self.sweep.stages.are_shared[index]:  # The effects outside the grouping are conditioned on.
                terms.append(scales.covariance.compute_log_density(self.effects).at[grouping.effect_indices].set(0))
            return terms

        self.update_scales(self.sweep.stages.groupings[index], compute_log_terms)
        prior_factor = grouping.get_prior_factor(self.covariance)
        if updates_dense:
            conditional = self._add_fixed_priors(likelihood.compute_schur_complement(prior_factor))
            self.update_dense(conditional, interweave=index == len(design.groupings) - 1)
        draw = draw_gaussian(likelihood.build_effect_system(self.x[dense_columns], prior_factor), solve_effects, noise)
        self.effects = self.effects.at[grouping.effect_indices].set(draw.position, unique_indices=True)

    def build_dense_conditional(self, rows: Quadratic) -> GramConditional | RowConditional:
        """Return the conditional of x given all indexed effects. With a Cholesky solver, there must be none."""
        matrix = self.target.arrays.matrix
        solver = self.target.arrays.solver
        if solver == SolverKind.CHOLESKY:
            rows = rows.absorb_offset(matrix.base_predictor)
            return self._add_fixed_priors(batch_on_last_axis(MixedDesign.compute_quadratic)(matrix, *rows))
        rows = rows.absorb_offset(batch_on_last_axis(MixedDesign.compute_offset)(matrix, self.effects))
        return RowConditional([WeightedRows(matrix.dense, *rows), *self.fixed_priors], solver)

    def _add_fixed_priors(self, quadratic: CanonicalGaussian) -> GramConditional:
        for prior in self.fixed_priors:
            quadratic = quadratic.add_terms(prior.compute_quadratic())
        return GramConditional(quadratic)

    def update_dense(self, conditional: GramConditional | RowConditional, *, interweave: bool) -> None:
        """Draw x. With `interweave`, then update the scales of the dense effects in both parameterizations."""
        if not len(self.x):
            return
        fixed_count = self.target.arrays.fixed_count
        key = self.make_key()
        x, is_accurate = conditional.draw_coordinates(key, self.x, self.covariance, fixed_count, self.overrelaxation)
        effects = x[fixed_count:]
        if interweave and self.sweep.stages.dense:
            effects = self._interweave_scales(effects, conditional.make_log_ratio(x))
        self.x = x.at[fixed_count:].set(effects)
        self.effects = self.effects.at[: len(effects)].set(effects)
        self.is_accurate &= is_accurate

    def _interweave_scales(self, effects: Array, log_ratio: Callable[[Array], Array]) -> Array:
        """Update the scales of the dense `effects`, and return the effects, which the second update rescales."""
        indices = self.sweep.stages.dense
        self.update_scales(indices, lambda scales: [scales.covariance.compute_log_density(effects)])
        z = self.covariance.whiten_effects(effects)
        compute_indicator_terms, local_steps = self._draw_hold_indicators()

        def compute_log_terms(scales: ScaleEvaluation) -> list[Array]:
            step = jnp.r_[jnp.zeros(self.target.arrays.fixed_count), scales.covariance.unwhiten_effects(z) - effects]
            return [log_ratio(step), *compute_indicator_terms(scales)]

        self.update_scales(indices, compute_log_terms, local_steps)
        return self.covariance.unwhiten_effects(z)

    def _draw_hold_indicators(self) -> tuple[LogTerms, Array | None]:
        """Select large effects at random, whose local scales then compensate for each step of a global scale.

        Only the other effects are rescaled with the global scale. The indicators are auxiliary variables, so their
        log-probability is returned as a term of the density, together with the local scales' steps.
        """
        if (moves := self.local_moves) is None:
            return lambda _: [], None

        def compute_odds(covariance: EffectCovariance) -> Array:
            return self.target.information[moves.effect_slice] * covariance.factors[moves.site_index].ravel() ** 2

        initial_odds = compute_odds(self.covariance)
        is_held = uniform(self.make_key(), initial_odds.shape) < initial_odds / (1 + initial_odds)

        def compute_log_probability(scales: ScaleEvaluation) -> list[Array]:
            odds = compute_odds(scales.covariance)
            return [-jnp.log1p(jnp.where(is_held, 1 / odds, odds))]

        return compute_log_probability, moves.compute_local_steps(self.target.prior.scales.layout, is_held)

    def update_scales(self, indices: tuple[int, ...], log_terms: LogTerms, local_steps: Array | None = None) -> None:
        """Slice-sample the scales at `indices` in sequence. Their log-density is their prior's plus `log_terms`.

        `local_steps`, of shape [index, scale], is added to each coordinate direction.
        """
        if not indices:
            return
        slice_key = self.make_key()
        reflection_key = self.make_key()
        layout = self.target.prior.scales.layout

        def compute_all_terms(vector: Array) -> list[Array]:
            scales = self.evaluate_scales(layout.unflatten_vector(vector))
            return scales.log_prior_terms + log_terms(scales)

        def update_coordinate(vector: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, None]:
            index, local_step = inputs
            direction = jax.nn.one_hot(index, len(vector)) + (0 if local_step is None else local_step)
            compute_terms = jax.jit(lambda step: compute_all_terms(vector + step * direction))  # It is traced once.
            if self.overrelaxation:
                knots = jnp.asarray(self.sweep.reflection_knots)[index] - vector[index]
                step, initial_terms = reflect_about_mode(reflection_key, compute_terms, knots, index)
            else:
                step = jnp.zeros(())
                initial_terms = compute_terms(step)
            width = jnp.asarray(self.sweep.slice_widths)[index]
            step = sample_slice(
                slice_key, lambda x: sum_differences(compute_terms(x), initial_terms), step, width, index
            )
            return vector + step * direction, None

        vector, _ = lax.scan(update_coordinate, layout.flatten_values(self.scales), (jnp.array(indices), local_steps))
        self.scales = layout.unflatten_vector(vector)


@batch_on_last_axis
def _augment_rows(matrix: MixedDesign, likelihood: Likelihood, key_data: Array, x: Array, effects: Array) -> Quadratic:
    """Augment the rows of all chains with the first chain's key, under which each variate has a distinct counter."""
    key = wrap_key_data(key_data[:, 0])
    return map_elements(lambda rows, eta: rows.augment(key, eta), likelihood, matrix.compute_predictors(x, effects))
