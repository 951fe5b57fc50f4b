"""Metropolis proposals for dense effects that each have a local scale, as under the horseshoe.

The posterior is multimodal when correlated columns compete for one signal, and has a long tail when a column nearly
separates the outcomes. Gradient-based kernels explore both slowly. So a large effect is proposed either to swap with
that of a correlated column, or to be rescaled together with its local scale. Each proposal reads two columns, whereas
a gradient reads all of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.base import Values
from jaxgibbs.kernels.multilevel.target import HierarchyDensity, Position
from jaxgibbs.kernels.slice import ElementwiseDensity
from jaxgibbs.linalg.tiling import RowTiling
from jaxgibbs.pytree import pytree, static
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_normal_quantile
from jaxgibbs.random.keys import split_key

# A sweep makes one proposal for this many columns, within the next two limits. Each round uses one matching.
_COLUMNS_PER_PROPOSAL = 8
_MAX_PROPOSALS_PER_ROUND = 32
_MAX_ROUNDS = 4
# The standard deviation of a rescaling proposal, on the unconstrained local scale.
_RESCALING_SD = 0.9

_MATCHING_COUNT = 64
# A column can be paired with this many of its most correlated columns, if the correlation is strong enough.
_NEIGHBOR_COUNT = 16
_MIN_CORRELATION = 0.3
# The fraction of columns that a matching leaves unpaired, so that they are rescaled.
_UNPAIRED_FRACTION = 0.25
# The correlations are computed for this many columns at a time.
_COLUMN_BATCH_SIZE = 1024


class ProposalCounts(NamedTuple):
    round_count: int
    proposals_per_round: int


class _RoundState(NamedTuple):
    local_scales: Array  # unconstrained and raveled
    effects: Array  # of the one site
    predictor: Array  # of the likelihood and of the fixed coefficients' priors, concatenated


@pytree
class LocalScaleMoves:
    site_index: int = static()  # among the sites of effects
    start_index: int = static()  # of the site's first element, among all effects
    prior: ElementwiseDensity  # of the local scales
    # [global scale, element]: the step of each local scale that cancels a unit step of a global scale.
    compensation_steps: np.ndarray | None
    partners: np.ndarray  # from `build_matchings`
    signs: np.ndarray

    @property
    def size(self) -> int:
        return self.partners.shape[1]

    @property
    def effect_slice(self) -> slice:
        return slice(self.start_index, self.start_index + self.size)

    @property
    def proposal_counts(self) -> ProposalCounts:
        total = math.ceil(self.size / _COLUMNS_PER_PROPOSAL)
        round_count = min(math.ceil(total / _MAX_PROPOSALS_PER_ROUND), _MAX_ROUNDS)
        return ProposalCounts(round_count, min(total, _MAX_PROPOSALS_PER_ROUND))

    def compute_local_steps(self, layout: Layout, is_held: Array) -> Array:
        """Return `compensation_steps` for the elements with `is_held`, as vectors of all scales in `layout`."""
        zeros = layout.unflatten_vector(jnp.zeros(layout.size))
        name = self.prior.unconstrained_name
        return jax.vmap(lambda steps: layout.flatten_values(zeros | {name: steps * is_held}))(self.compensation_steps)

    def propose_jumps(self, key: Array, target: HierarchyDensity, other_values: Values, position: Position) -> Position:
        """Run all rounds of proposals from `position`, with the auxiliary variables integrated out."""
        name = self.prior.unconstrained_name
        shape = position.scales[name].shape
        values = target.prior.evaluate_scales(position.scales, other_values).values
        round_count, proposal_count = self.proposal_counts

        # The fixed coefficients compensate for the dense effects, so the rows of their priors also change.
        design = target.arrays
        x = design.join_dense(position.fixed, position.effects)
        matrices = [design.matrix.dense, *(prior.design for prior in design.fixed_priors)]
        columns = jnp.concatenate([matrix[design.fixed_count :][self.effect_slice] for matrix in matrices], axis=1)
        predictors = [
            target.compute_predictor(position.fixed, position.effects),
            *(x @ prior.design + prior.base_predictor for prior in design.fixed_priors),
        ]

        def compute_row_log_densities(predictor: Array) -> list[Array]:
            eta, *prior_etas = jnp.split(predictor, np.cumsum([len(part) for part in predictors])[:-1])
            log_priors = [
                prior.likelihood.compute_log_density_and_derivative(prior_eta)[0]
                for prior, prior_eta in zip(design.fixed_priors, prior_etas, strict=True)
            ]
            return [target.compute_log_likelihood(eta, values, predictors[0]), *log_priors]

        def compute_prior_sds(local_scales: Array) -> Array:
            scales = position.scales | {name: local_scales.reshape(shape)}
            return target.prior.evaluate_scales(scales, other_values).covariance.factors[self.site_index].ravel()

        def compute_flag_probability(effects: Array, partners: Array) -> Array:
            """Return the probability that each pair is flagged for a proposal, which grows with its larger effect."""
            odds = jnp.square(target.information[self.effect_slice] * effects**2)
            probability = 1 - 1 / (1 + odds)
            return jnp.maximum(probability, probability[partners])

        def run_round(state: _RoundState, key: Array) -> tuple[_RoundState, None]:
            scales, effects, predictor = state
            uniforms = uniform(key, (2,))
            matching_index = (uniforms[0] * len(self.partners)).astype(int)
            partners = jnp.asarray(self.partners)[matching_index]
            signs = jnp.asarray(self.signs)[matching_index]
            indices = jnp.arange(self.size)
            is_unpaired = partners == indices

            # The proposal keeps the whitened effects, up to the swap and its sign.
            noise = compute_normal_quantile(uniform(key, effects.shape, stream=1))
            new_scales = scales[partners] + is_unpaired * _RESCALING_SD * noise
            new_effects = signs * (effects / compute_prior_sds(scales))[partners] * compute_prior_sds(new_scales)
            log_ratio = self.prior.make_log_ratio(values, scales.reshape(shape))(new_scales.reshape(shape)).ravel()
            probability = compute_flag_probability(effects, partners)
            log_flag_ratio = jnp.log(compute_flag_probability(new_effects, partners) / probability)
            log_ratio += jnp.where(is_unpaired, 0, log_ratio[partners]) + log_flag_ratio
            is_flagged = (uniform(key, effects.shape, stream=2) < probability) & (indices <= partners)
            selected = _select_flagged(is_flagged, proposal_count, uniforms[1])

            pairs = jnp.stack([selected, partners[selected]], axis=1)
            # An unpaired column appears twice in its pair.
            changes = (new_effects - effects)[pairs] * jnp.where(is_unpaired[selected], 0.5, 1)[:, None]
            is_valid = (selected < self.size) & jnp.isfinite(log_ratio[selected])
            log_uniforms = jnp.log(uniform(key, selected.shape, stream=3))
            thresholds = jnp.where(is_valid, log_uniforms - log_ratio[selected], jnp.inf)
            predictor, is_accepted = _accept_proposals(
                compute_row_log_densities, columns, predictor, pairs, changes, thresholds
            )
            is_changed = jnp.zeros(self.size, bool).at[selected].set(is_accepted, mode="drop")
            is_changed |= is_changed[partners]
            scales = jnp.where(is_changed, new_scales, scales)
            return _RoundState(scales, jnp.where(is_changed, new_effects, effects), predictor), None

        initial = _RoundState(
            position.scales[name].ravel(), position.effects[self.effect_slice], jnp.concatenate(predictors)
        )
        final, _ = lax.scan(run_round, initial, split_key(key, round_count))
        effects = position.effects.at[self.effect_slice].set(final.effects)
        return Position(position.fixed, effects, position.scales | {name: final.local_scales.reshape(shape)})


def _select_flagged(is_flagged: Array, bucket_count: int, rotation: Array) -> Array:
    """Return one flagged index from each residue class modulo `bucket_count`, or `len(is_flagged)` if it has none.

    The index is the first in cyclic order, from a start that is set by the uniform variate `rotation`.
    """
    bucket_size = math.ceil(len(is_flagged) / bucket_count)
    table = jnp.pad(is_flagged, (0, bucket_size * bucket_count - len(is_flagged))).reshape(bucket_size, bucket_count)
    offset = (rotation * bucket_size).astype(int)
    ranks = (jnp.arange(bucket_size)[:, None] + offset) % bucket_size
    first_rank = jnp.min(jnp.where(table, ranks, bucket_size), axis=0)
    indices = (first_rank - offset) % bucket_size * bucket_count + jnp.arange(bucket_count)
    return jnp.where(first_rank < bucket_size, indices, len(is_flagged))


def _accept_proposals(
    compute_row_log_densities: Callable[[Array], list[Array]],
    columns: Array,
    predictor: Array,
    pairs: Array,
    changes: Array,
    thresholds: Array,
) -> tuple[Array, Array]:
    """Apply the `changes` of each pair of effects in sequence, if the log-density rises by more than its threshold.

    Returns the final predictor, and whether each proposal was accepted.
    """

    def accept_proposal(
        current: tuple[Array, list[Array]], proposal: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, list[Array]], Array]:
        predictor, log_densities = current
        pair, change, threshold = proposal
        new_predictor = predictor + change[0] * columns[pair[0]] + change[1] * columns[pair[1]]
        new_log_densities = compute_row_log_densities(new_predictor)
        terms = zip(new_log_densities, log_densities, strict=True)
        is_accepted = jnp.greater(sum((new - old) @ jnp.ones_like(new) for new, old in terms), threshold)
        proposed = new_predictor, new_log_densities
        return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposed, current), is_accepted

    initial = predictor, compute_row_log_densities(predictor)
    (predictor, _), is_accepted = lax.scan(accept_proposal, initial, (pairs, changes, thresholds))
    return predictor, is_accepted


class Matchings(NamedTuple):
    partners: np.ndarray  # [matching, column]; an unpaired column is its own partner
    signs: np.ndarray  # of each column's correlation with its partner


def build_matchings(columns: np.ndarray) -> Matchings:
    """Draw random pairings of `columns`, of shape [column, row], that favor strongly correlated pairs."""
    column_count = len(columns)
    first, second, correlations = _find_correlated_pairs(columns)
    log_weights = np.log(correlations**2 + 1e-12) - 2 * np.log(1.03 - correlations**2)
    all_partners = np.tile(np.arange(column_count, dtype=np.int32), (_MATCHING_COUNT, 1))
    all_signs = np.ones((_MATCHING_COUNT, column_count), columns.dtype)
    rng = np.random.default_rng(0)
    for partners, signs in zip(all_partners, all_signs, strict=True):
        is_available = rng.random(column_count) > _UNPAIRED_FRACTION
        scores = log_weights + rng.gumbel(size=len(first))
        edges = np.flatnonzero((first != second) & (np.abs(correlations) > _MIN_CORRELATION))
        # Greedy matching: each pass accepts the edges that have the highest score at both of their ends.
        while len(edges := edges[is_available[first[edges]] & is_available[second[edges]]]):
            best_scores = np.full(column_count, -np.inf)
            np.maximum.at(best_scores, np.r_[first[edges], second[edges]], np.tile(scores[edges], 2))
            matched = edges[scores[edges] == best_scores[first[edges]]]
            matched = matched[scores[matched] == best_scores[second[matched]]]
            for sources, targets in (first[matched], second[matched]), (second[matched], first[matched]):
                partners[sources] = targets
                signs[sources] = np.sign(correlations[matched])
                is_available[sources] = False
    return Matchings(all_partners, all_signs)


class _ColumnPairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    correlations: np.ndarray  # not centered


def _find_correlated_pairs(columns: np.ndarray) -> _ColumnPairs:
    """Pair each column with itself and with its `_NEIGHBOR_COUNT` most correlated columns."""
    normalized = columns / np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1e-30)
    neighbor_count = min(_NEIGHBOR_COUNT, len(columns) - 1)
    batches = []
    for batch in RowTiling.from_tile_size(len(columns), _COLUMN_BATCH_SIZE).iterate_slices():
        correlations = normalized[batch] @ normalized.T
        neighbors = np.argpartition(-np.abs(correlations), neighbor_count, axis=1)[:, : neighbor_count + 1]
        rows = np.broadcast_to(np.arange(len(neighbors))[:, None], neighbors.shape)
        batches.append((rows.ravel() + batch.start, neighbors.ravel(), correlations[rows, neighbors].ravel()))
    return _ColumnPairs(*(np.concatenate(parts) for parts in zip(*batches, strict=True)))
