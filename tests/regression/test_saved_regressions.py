"""The formula and the frame of a saved fit, and the migration of fits from parser version 1."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import fit_regression

import jaxgibbs as jg
from jaxgibbs.regression import saving

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
FRAME = pd.DataFrame({"y": np.sin(np.arange(6.0)), "x": np.arange(6.0)})
DAYS = pd.date_range("2021-03-25", periods=6, name="day")
INDEXES = {
    "range": pd.RangeIndex(10, 22, 2, name="row"),
    "uint64": pd.Index(2**63 + np.arange(6, dtype=np.uint64)),
    "float32": pd.Index(np.arange(6, dtype=np.float32) / 10, name=3),
    "nullable": pd.Index([1, 2, 3, 4, 5, None], dtype="Int64"),
    "string": pd.Index([*"abcde", None], name=("a", "b")),
    "datetime": DAYS,
    "nanoseconds": pd.DatetimeIndex([*(1_700_000_000 * 10**9 + np.arange(5)), None]),
    "zone": pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Berlin"),
    "utc": DAYS.tz_localize("UTC"),
    "offset": DAYS.tz_localize("+05:30"),
    "timedelta": pd.timedelta_range("1s", periods=6, freq="2h"),
    "period": pd.period_range("2020Q1", periods=6, freq="Q-MAR"),
    "interval": pd.interval_range(0.5, periods=6, closed="left"),
    "categorical": pd.CategoricalIndex([*"abcab", None], list("cbaz"), ordered=True, name="kind"),
    "multi": pd.MultiIndex.from_product([pd.Categorical(["b", "a"]), DAYS[:3]], names=["kind", "day"]),
    "date": pd.Index(DAYS.date),
    "object": pd.Index([1, "1", (2, "a"), Decimal("1.10"), datetime.time(1), DAYS[0]]),
}


def restore_through_json(regression):
    header, columns = saving.encode_regression(regression)
    return saving.decode_regression(json.loads(json.dumps(header)), columns)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_the_index_is_restored(index):
    restored = restore_through_json(jg.Regression("y ~ x", FRAME.set_axis(index), "gaussian")).index
    pd.testing.assert_index_equal(restored, index, exact="equiv", check_freq=True)


def test_an_index_with_custom_holidays_keeps_its_dates():
    index = pd.bdate_range("2021-01-04", periods=6, freq="C", holidays=["2021-01-06"])
    assert restore_through_json(jg.Regression("y ~ x", FRAME.set_axis(index), "gaussian")).index.equals(index)


@pytest.mark.parametrize("name", ["uint64", "float32", "zone", "period", "interval", "date", "timedelta"])
def test_the_categories_of_a_column_are_restored(name):
    column = pd.Categorical.from_codes([0, 1, 2] * 2, INDEXES[name][:3], ordered=True)
    regression = jg.Regression("y ~ v + (1 | v)", FRAME.assign(v=column), "gaussian")
    restored = restore_through_json(regression)
    pd.testing.assert_frame_equal(restored.data, regression.data)
    assert str(restored) == str(regression)


def test_the_counts_of_dropped_rows_are_restored():
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.x < 2), w=[1, 1, 0, 1, 1, 2])
    restored = restore_through_json(jg.Regression("y ~ x", frame, "gaussian", weights="w"))
    assert "3, with a total weight of 4 (2 dropped for missing values, 1 for a weight of 0)" in str(restored)


def test_a_warning_is_not_repeated_on_loading():
    with pytest.warns(UserWarning, match="For a power"):
        regression = jg.Regression("y ~ x^2", FRAME, "gaussian")
    assert restore_through_json(regression).design.labels == ["x"]


@pytest.mark.thorough
def test_the_predictions_of_a_loaded_fit_join_the_frame(tmp_path):
    frame = FRAME.assign(x=FRAME.x.mask(FRAME.x == 2), note=None).set_axis(INDEXES["zone"])
    fit = fit_regression("y ~ (. - note - 1)", frame, "gaussian", chains=4, draws=1000)
    fit.save(tmp_path / "fit.nc")
    loaded = jg.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.predict(), fit.predict())
    assert frame.join(loaded.predict())["mean"].isna().tolist() == frame.x.isna().tolist()
    assert not loaded.regression.design.has_intercept


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "line"), [("formula", "I(1 * (x > 1) + (z > 1))"), ("frame", "Aliased:    I(year^3)")]
)
def test_a_fit_from_parser_version_1_reproduces_its_predictions_and_can_be_saved_again(name, line, tmp_path):
    frame = pd.read_csv(SAVED_DIRECTORY / "parser-1-data.csv")
    expected = pd.read_csv(SAVED_DIRECTORY / f"parser-1-{name}.csv")
    loaded = jg.load(SAVED_DIRECTORY / f"parser-1-{name}.nc")
    loaded.save(tmp_path / "again.nc")
    for fit in loaded, jg.load(tmp_path / "again.nc"):
        assert line in str(fit.regression)
        np.testing.assert_allclose(fit.predict(frame[:12]), expected, rtol=1e-4)
        np.testing.assert_allclose(fit.predict()[:12], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parser_version": 99}, "Upgrade jaxgibbs"),
        ({"parser_version": 1, "formula": "y ~ print(x)"}, "invalid token print"),
        ({"parser_version": 2, "formula": "y ~ print(x)"}, "cannot call the function print"),
    ],
)
def test_a_header_that_cannot_be_read_is_rejected(changes, message):
    header, columns = saving.encode_regression(jg.Regression("y ~ x", FRAME, "gaussian"))
    with pytest.raises(jg.ModelError, match=message):
        saving.decode_regression(header | changes, columns)
