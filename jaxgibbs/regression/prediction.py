"""Predictions for each row of a frame, as a summary table or as draws."""

import numpy as np
import pandas as pd

from jaxgibbs.host import check_draw_memory
from jaxgibbs.random.keys import Seed
from jaxgibbs.regression.frames import FrameLike, as_frame
from jaxgibbs.regression.new_rows import encode_new_rows
from jaxgibbs.regression.regression import Regression
from jaxgibbs.regression.simulation import predict_batches
from jaxgibbs.regression.spec import Draws, PredictionKind
from jaxgibbs.regression.tables import summarize_predictions


def build_prediction_table(
    regression: Regression, draws: Draws, data: FrameLike | None, kind: PredictionKind, prob: float, seed: Seed
) -> pd.DataFrame:
    """Summarize the predictions one batch at a time, so that the draws of all rows are never in memory together."""
    encoded = encode_new_rows(regression, data, kind)
    batches = predict_batches(regression.spec, draws, kind, encoded, seed)
    table = pd.concat([summarize_predictions(regression, batch, prob) for _, batch in batches], ignore_index=True)
    index = regression.index if data is None else as_frame(data).index
    return table[: len(encoded.row_indices)].set_axis(encoded.row_indices).reindex(range(len(index))).set_axis(index)


def collect_predictions(
    regression: Regression, draws: Draws, data: FrameLike | None, kind: PredictionKind, seed: Seed
) -> np.ndarray:
    """Return the predictions as [draw, row, ...] in float64, with NaN in the rows that lack a predictor."""
    encoded = encode_new_rows(regression, data, kind)
    row_count = len(regression.data if data is None else as_frame(data))
    predictions = None
    for row_slice, batch in predict_batches(regression.spec, draws, kind, encoded, seed):
        if predictions is None:
            check_draw_memory("The draws", np.dtype(float).itemsize * row_count * batch[:, 0].size)
            predictions = np.full((len(batch), row_count, *batch.shape[2:]), np.nan)
        row_indices = encoded.row_indices[row_slice]
        predictions[:, row_indices] = batch[:, : len(row_indices)]
    assert predictions is not None
    return predictions
