"""Frames as CSV readers return them: numbers as text, misspelled labels, and long integers."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxgibbs as jg
from jaxgibbs.regression.new_rows import encode_new_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROW_COUNT = 120
INDEX = np.arange(ROW_COUNT)
FRAME = pd.DataFrame({"y": np.sin(INDEX * INDEX), "x": (50 + 20 * np.sin(1.7 * INDEX)).round(1)})
LONG_IDS = [10**18 + index % 5 for index in range(ROW_COUNT)]


def build_regression(terms, frame, **options):
    return jg.Regression(f"y ~ {terms}", frame, "gaussian", **options)


def repeat_values(values):
    return FRAME.assign(v=[values[index % len(values)] for index in INDEX])


def read_with_pandas(text):
    return pd.read_csv(io.StringIO(text))


def read_with_polars(text):
    return pl.read_csv(io.StringIO(text))


@pytest.mark.parametrize("read_csv", [read_with_pandas, read_with_polars])
@pytest.mark.parametrize("value", ["?", "#DIV/0!", "1,200.5", "-", "$5", "12%", "<0.5", "1O", "n.a.", "tbd", "(12)"])
@pytest.mark.parametrize("numbers", [FRAME.x, INDEX % 2, 1990 + INDEX % 30], ids=["real", "binary", "year"])
def test_the_error_names_one_non_numeric_value_in_a_numeric_column(read_csv, value, numbers):
    frame = FRAME.assign(x=pd.Series(numbers).astype(str).mask(INDEX == 3, value))
    with pytest.raises(jg.ModelError, match=r"pd.Categorical, or write C\(x\)") as caught:
        build_regression("x", read_csv(frame.to_csv(index=False)))
    assert f"{value!r} in row 3" in str(caught.value)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ log(v)", {}),
        ("y ~ I(v > 1)", {}),
        ("y ~ I(v == 1)", {}),
        ("y ~ poly(v, 1)", {}),
        ("y ~ offset(v)", {}),
        ("y ~ x:v", {}),
        ("y ~ (v | x)", {}),
        ("y ~ (1 | v)", {}),
        ("y ~ x", {"weights": "v"}),
        ("v ~ x", {}),
        ("v ~ x", {"family": "softmax"}),
        ("p(v, 3) ~ x", {"family": "logit"}),
    ],
)
def test_the_error_names_a_missing_marker_wherever_its_column_is_used(formula, options):
    with pytest.raises(jg.ModelError, match=r"'\?'"):
        jg.Regression(formula, repeat_values(["1", "2", "?"]), **{"family": "gaussian"} | options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2,5"], "'1,5' in row 0"),
        ([" 1", " 2"], "' 1' in row 0"),
        ([f"{x}" for x in FRAME.x], "distinct numbers"),
        ([f"{index} kg" for index in range(30)], "numbers with a unit"),
        ([f"{age}" for age in range(18, 60)] + ["60+"], r"'60\+'"),
        (pd.date_range("2020-01-01", periods=ROW_COUNT).astype(str).tolist(), "120 distinct values in 120 rows"),
        ([f"{30000 + 317 * index}" for index in INDEX], "120 distinct values in 120 rows"),
        (["a", "b", " "], "' ' in row 2"),
        (["a", "b", "#REF!"], "'#REF!' in row 2"),
        (["True", "False", "?"], r"'\?' in row 2"),
    ],
)
def test_text_that_is_unlikely_to_be_a_factor_is_rejected_until_it_is_declared(values, message):
    frame = repeat_values(values)
    with pytest.raises(jg.ModelError, match=message):
        build_regression("v", frame)
    column_count = frame.v.nunique() - 1
    assert len(build_regression("C(v)", frame).design.labels) == column_count
    assert len(build_regression("v", frame.astype({"v": "category"})).design.labels) == column_count


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "2", "3"],
        ["1", "2", "3+"],
        ["0", "1-2", "3 or more"],
        ["1", "2", "3", "other"],
        ["0.5", "1.5", "2"],
        ["<18", "18-24", "25-34", "35+"],
        ["5 mg", "10 mg", "placebo"],
        ["EU", "NA", "-"],
        ["3", "4", "5more"],
        [f"{2100 + 7 * index:05}" for index in range(40)],
        [f"{90001 + index}" for index in range(40)] + ["K1A 0B1", "10001-1234"],
    ],
    ids=lambda labels: labels[-1],
)
def test_labels_that_resemble_numbers_are_a_factor(labels):
    assert len(build_regression("v", repeat_values(labels)).design.labels) == len(labels) - 1


def test_measurements_as_text_are_rejected_in_a_short_frame():
    with pytest.raises(jg.ModelError, match="12 distinct numbers"):
        build_regression("x", FRAME[:12].astype({"x": str}))


def test_many_integers_as_text_are_a_factor_with_a_warning():
    with pytest.warns(UserWarning, match="30 distinct integers as text"):
        assert len(build_regression("v", repeat_values([str(index) for index in range(30)])).design.labels) == 29


def test_the_error_names_the_text_in_a_column_of_mixed_types():
    with pytest.raises(jg.ModelError, match=r"such as '\?'"):
        build_regression("v", repeat_values([1.5, "2.5", "?"]))


@pytest.mark.parametrize(
    "variant", ["new york", "New York ", " New York", "New\u00a0York", "New York\u200b", "New York.", "\uff2eew York"]
)
@pytest.mark.parametrize("formula", ["y ~ v", "y ~ (1 | v)", "y ~ I(v == 'New York')", "v ~ x"])
def test_the_error_names_two_variants_of_a_level(variant, formula):
    frame = repeat_values(["New York", "Boston", variant])
    family = "softmax" if formula == "v ~ x" else "gaussian"
    with pytest.raises(jg.ModelError, match=r"pd\.Categorical") as caught:
        jg.Regression(formula, frame, family)
    assert repr(variant) in str(caught.value) and "'New York'" in str(caught.value)


def test_levels_that_differ_in_case_can_be_declared():
    frame = repeat_values(["AA", "Aa", "aa"])
    regression = build_regression("v + (1 | v)", frame.astype({"v": "category"}))
    assert regression.design.labels == ["v[Aa]", "v[aa]"]
    assert list(encode_new_rows(regression, frame[:3], "mean").rows.groups[0].level_indices) == [0, 1, 2]
    with pytest.warns(UserWarning, match="'AA' and 'Aa' and 'aa'"):
        assert build_regression("C(v)", frame).design.labels == ["C(v)[Aa]", "C(v)[aa]"]


@pytest.mark.parametrize(
    ("terms", "fitted", "new", "message"),
    [
        ("v", [1.5, 2.5], ["1.5", "?"], r"'\?'"),
        ("v", ["a", "b"], ["a", "B"], "named B. Did you mean b"),
        ("(1 | v)", ["a", "b"], ["a", "B "], "'B ', which differs from its level 'b'"),
        ("(1 | v)", ["a", "b"], ["new", "New"], "differs from its level"),
        ("(1 | x:v)", ["a", "b"], ["a", " "], "marks a missing value"),
        ("(1 | v)", [1, 2], ["1", "?"], "marks a missing value"),
        ("(1 | v)", ["01", "10"], [1, 10], "differs from its level '01'"),
    ],
)
def test_invalid_labels_in_new_rows_are_rejected(terms, fitted, new, message):
    regression = build_regression(terms, repeat_values(fitted))
    with pytest.raises(jg.ModelError, match=message):
        encode_new_rows(regression, {"v": new, "x": FRAME.x[:2]}, "mean")


@pytest.mark.parametrize(
    "build_frame",
    [
        lambda ids: pl.DataFrame({"y": FRAME.y.to_numpy(), "id": ids}),
        lambda ids: pl.DataFrame({"y": FRAME.y.to_numpy(), "id": pl.Series(ids, dtype=pl.UInt64)}),
        lambda ids: pl.DataFrame({"y": FRAME.y.to_numpy(), "id": pl.Series(ids, dtype=pl.Int128)}),
        lambda ids: FRAME.assign(id=pd.array(ids, "Int64")),
        lambda ids: {"y": FRAME.y.tolist(), "id": ids},
    ],
    ids=["Int64", "UInt64", "Int128", "pandas", "dict"],
)
def test_long_ids_beside_a_missing_value_stay_distinct(build_frame):
    frame = build_frame([None, *LONG_IDS[1:]])
    regression = build_regression("C(id) + (1 | id)", frame)
    assert regression.groupings[0].level_labels == [str(identifier) for identifier in LONG_IDS[:5]]
    assert len(regression.design.labels) == 4
    np.testing.assert_array_equal(
        encode_new_rows(regression, frame, "mean").rows.groups[0].level_indices, INDEX[1:] % 5
    )


def test_ids_that_floats_have_rounded_or_would_round_are_rejected():
    text = FRAME.assign(id=pd.array([None, *LONG_IDS[1:]], "Int64")).to_csv(index=False)
    with pytest.raises(jg.ModelError, match='dtype="Int64"'):
        build_regression("(1 | id)", read_with_pandas(text))
    with pytest.raises(jg.ModelError, match="may have been rounded"):
        build_regression("C(id)", FRAME.assign(id=(10**8 + INDEX).astype(np.float32)))
    with pytest.raises(jg.ModelError, match=r"subtract its minimum .* C\(\)"):
        build_regression("id", FRAME.assign(id=LONG_IDS))


def test_new_ids_that_floats_have_rounded_are_rejected():
    frame = FRAME.assign(id=LONG_IDS)
    with pytest.raises(jg.ModelError, match="may have been rounded"):
        encode_new_rows(build_regression("(1 | id)", frame), frame.astype(float), "mean")


def test_nanosecond_timestamps_are_numbers():
    frame = FRAME.assign(time=1_700_000_000 * 10**9 + INDEX // 2 * 86_400_000_000_001)
    regression = build_regression("time + (1 | time)", frame)
    assert regression.design.labels == ["time"]
    np.testing.assert_allclose(regression.rows.X[:, 0] / 864e11, INDEX // 2 - 29.5)
    rows, new_level_counts, _ = encode_new_rows(regression, frame[:4], "mean")
    np.testing.assert_array_equal(rows.X, regression.rows.X[:4])
    assert new_level_counts == (0,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y;x\n1;2\n3;4\n", "separator seems to be ';'"),
        ("Results,,\ny,x,z\n1,2,3\n", "header seems to be below"),
        ("sep=,\ny,x,z\n1,2,3\n", "header seems to be below"),
        ("y, x\n1, 2\n3, 4\n", "Did you mean ' x'"),
        ("y,x\n1,\n3,\n", "No row has a value in x"),
    ],
)
def test_a_misread_file_is_diagnosed(text, message):
    with pytest.raises(jg.ModelError, match=message):
        build_regression("x", read_with_pandas(text))


@pytest.mark.parametrize("terms", ["x", "1"])
@pytest.mark.parametrize("row", [0, ROW_COUNT])
def test_the_error_names_a_row_of_totals(terms, row):
    frame = FRAME.assign(y=FRAME.y + 2)
    frame = pd.concat([frame[:row], frame.sum().round(2).to_frame().T, frame[row:]])
    with pytest.raises(jg.ModelError, match=f"Row {row} .* sum of the other rows in y"):
        build_regression(terms, frame)
    assert len(build_regression(terms, frame.iloc[np.roll(np.arange(len(frame)), 5)]).data) == len(frame)


def test_a_sum_of_few_values_is_not_taken_for_a_total():
    frame = pd.DataFrame({"y": [0, 1, 1, 0, 2, 4, 8, 16], "x": range(8)})
    assert len(build_regression("x", frame).data) == 8


def test_a_float32_column_equals_the_decimal_that_it_was_rounded_from():
    frame = repeat_values([0.1, 0.2, 0.3]).astype({"v": np.float32})
    regression = build_regression("0 + I(v > 0.1) + I(0.3 == v)", frame)
    expected = [[0, 0], [1, 0], [1, 1]]
    np.testing.assert_array_equal(regression.rows.X[:3], expected)
    np.testing.assert_array_equal(encode_new_rows(regression, {"v": [0.1, 0.2, 0.3]}, "mean").rows.X, expected)


def test_a_dot_warns_about_saved_row_numbers():
    frame = read_with_pandas(FRAME.to_csv())
    with pytest.warns(UserWarning, match="index_col=0"):
        build_regression(".", frame)
    assert build_regression(". - `Unnamed: 0`", frame).design.labels == ["x"]
