"""Evaluation of a regression's model at many draws, in batches of rows that bound the memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
import numpyro
from jax import Array
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.padding import round_up_to_bucket
from jaxgibbs.posterior.simulation import (
    MAX_BATCH_ELEMENTS,
    MAX_CACHED_PROGRAMS,
    PredictiveProgram,
    build_predictive_program,
    make_key_input,
    simulate_draws,
    trace_sites,
)
from jaxgibbs.random.keys import Seed, make_key, wrap_key_data
from jaxgibbs.regression.spec import Draws, ModelSpec, PredictionKind, Rows

DEFAULT_DRAW_COUNT = 1000  # of a prediction
_MIN_PADDED_LENGTH = 64


class EncodedRows(NamedTuple):
    """The rows of a frame that have a value for every predictor.

    Attributes:
        rows: The model's inputs. If no row is complete, it holds one placeholder row, which determines the shapes.
        new_level_counts: For each group term, the number of levels that were not fitted.
        row_indices: The position of each complete row in the frame.
    """

    rows: Rows
    new_level_counts: tuple[int, ...]
    row_indices: np.ndarray


def encode_fitted_rows(rows: Rows) -> EncodedRows:
    """Wrap the fitted `rows`, which are all complete and have no unseen levels."""
    return EncodedRows(rows, (0,) * len(rows.groups), np.arange(len(rows.offset)))


class _Batch(NamedTuple):
    rows: Rows
    tangents: list[np.ndarray] | None
    start_index: int


@dataclass(frozen=True)
class _Simulator:
    """Predicts a batch of rows at one draw. Equal instances share a trace."""

    spec: ModelSpec
    kind: PredictionKind
    new_level_counts: tuple[int, ...]

    def __call__(self, batch: _Batch, values: dict[str, Array], key_data: Array) -> dict[str, Array]:
        key = wrap_key_data(key_data)

        def predict_from_columns(X: np.ndarray, offset: np.ndarray, *group_columns: np.ndarray) -> dict[str, Array]:
            groups = [old._replace(columns=new) for old, new in zip(batch.rows.groups, group_columns, strict=True)]

            def run_model() -> None:
                # `start_index` makes the outcomes of different batches independent, while they share the new levels.
                outcome_key = jax.random.fold_in(numpyro.prng_key(), batch.start_index)
                rows = Rows(X, offset, groups, batch.rows.trials)
                prediction = self.spec.predict_rows(self.kind, rows, self.new_level_counts, outcome_key)
                numpyro.deterministic("prediction", prediction)

            return {"prediction": trace_sites(run_model, values, jax.random.split(key)[0])["prediction"]["value"]}

        columns = [batch.rows.X, batch.rows.offset, *(group.columns for group in batch.rows.groups)]
        if batch.tangents is None:
            return predict_from_columns(*columns)
        return jax.jvp(predict_from_columns, columns, batch.tangents)[1]


@functools.lru_cache(MAX_CACHED_PROGRAMS)
def _trace_simulator(
    simulator: _Simulator,
    treedef: PyTreeDef,
    batch_types: tuple[tuple[str, ShapedArray], ...],
    site_types: tuple[tuple[str, ShapedArray], ...],
) -> PredictiveProgram:
    """Trace `simulator`, given the input name and the type of each leaf of a `_Batch` and of each site's value."""
    batch = treedef.unflatten(make_input(name, x.shape, x.dtype) for name, x in batch_types)
    values = {site: make_input(site, x.shape, x.dtype) for site, x in site_types}
    return build_predictive_program(trace_function(simulator, batch, values, make_key_input()))


def _build_batch_program(simulator: _Simulator, batch: _Batch, draws: Draws) -> PredictiveProgram:
    """Return the program of `simulator`, with the arrays of `batch` among its constants."""
    leaves, treedef = jax.tree.flatten(batch)
    inputs = {f"(batch {index})": x for index, x in enumerate(leaves)}
    batch_types = tuple((name, jax.typeof(x)) for name, x in inputs.items())
    site_types = tuple((site, jax.typeof(x[0, 0])) for site, x in draws.items())
    program = _trace_simulator(simulator, treedef, batch_types, site_types)
    return program._replace(constants=program.constants | inputs)


def predict_batches(
    spec: ModelSpec,
    draws: Draws,
    kind: PredictionKind,
    encoded: EncodedRows,
    seed: Seed = 0,
    tangents: list[np.ndarray] | None = None,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Predict consecutive batches of rows.

    Args:
        spec: The model.
        draws: Values of the latent sites. The sites that it omits are drawn from their priors.
        kind: Whether to predict the linear predictor, the mean or a random outcome.
        encoded: The rows to predict.
        seed: An int or a JAX key, for the outcomes and the effects of unseen groups.
        tangents: Tangents of X, of the offset and of each group term's columns. With these, the result is the
            directional derivative of the prediction.

    Yields:
        The slice of the rows in a batch, and their predictions as [draw, row, ...], with the chains concatenated.
    """
    key = make_key(seed)
    row_count = len(encoded.rows.offset)
    draw_count = math.prod(next(iter(draws.values())).shape[:2])
    max_batch_size = max(1, MAX_BATCH_ELEMENTS // (draw_count * math.prod(spec.output_shape)))
    if row_count <= max_batch_size:
        batch_size = min(max_batch_size, _round_up_length(row_count))
    else:
        batch_size = math.ceil(row_count / math.ceil(row_count / max_batch_size))
    simulator = _Simulator(spec, kind, tuple(count and _round_up_length(count) for count in encoded.new_level_counts))
    for start in range(0, row_count, batch_size):
        indices = np.arange(start, start + batch_size) % row_count
        rows, batch_tangents = jax.tree.map(itemgetter(indices), (encoded.rows, tangents))
        program = _build_batch_program(simulator, _Batch(rows, batch_tangents, start), draws)
        predictions = simulate_draws(program, draws, key)["prediction"][:, :, : row_count - start]
        yield slice(start, start + batch_size), predictions.reshape(draw_count, *predictions.shape[2:])


def _round_up_length(length: int) -> int:
    """Round up to a power of 2, so that frames with similar numbers of rows and of new levels share a compilation."""
    return round_up_to_bucket(length, buckets_per_doubling=1, min_spacing=_MIN_PADDED_LENGTH)
