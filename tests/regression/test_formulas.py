"""Formulas: the expansion of terms, the evaluation of expressions, and aliased columns."""

import operator
import warnings
from unittest.mock import Mock, create_autospec

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_moments, fit_regression

import jaxgibbs as jg
from jaxgibbs.regression import rank
from jaxgibbs.regression.new_rows import encode_new_rows
from jaxgibbs.regression.syntax import parse_sides

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
INDEX = np.arange(210)
FRAME = pd.DataFrame(RNG.normal(size=(210, 3)), columns=["y", "x", "z"]).assign(
    year=2000 + INDEX % 21,
    kind=RNG.choice(["a", "b", "c"], 210),
    site=INDEX % 6,
    flag=INDEX % 4 == 0,
    text=RNG.choice(["a+b", "c)", "(d > 1) - e", "f|g", "~ 2^x"], 210),
    grade=pd.Categorical.from_codes(INDEX % 3, ["low", "middle", "high"], ordered=True),
)
X = FRAME.x.to_numpy()
Z = FRAME.z.to_numpy()


def build_regression(terms, frame=FRAME, **options):
    return jg.Regression(f"y ~ {terms}", frame, "gaussian", **options)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("I((abs(x) > 1) + (abs(z) > 1))", 1.0 * (abs(X) > 1) + (abs(Z) > 1)),
        ("I(-(x > 0))", -1.0 * (X > 0)),
        ("I((x > 0) - I(z > 0) - flag)", 1.0 * (X > 0) - (Z > 0) - FRAME.flag),
        ("I(maximum(x > 0, z > 0) + (x > 1)*(z > 1))", 1.0 * ((X > 0) | (Z > 0)) + ((X > 1) & (Z > 1))),
        ("exp(x > 0)", np.exp(1.0 * (X > 0))),
        ("I(x > 0 & z > 0 | !flag)", (X > 0) & (Z > 0) | ~FRAME.flag),
        ("I(~(x > 0) & flag)", (X <= 0) & FRAME.flag),
        ("log(1 + ((x > 0) | (z > 0)))", np.log(1.0 + ((X > 0) | (Z > 0)))),
        ("I(-1 < x <= 1)", abs(X) < 1),
        ("I(-x^2 + 2^-z * 3)", -(X**2) + 3 * 2.0**-Z),
        ("I(x * 2^3^2)", X * 512),
        ("I(year^7)", FRAME.year.astype(float) ** 7),
        ("I((x > 0) * 2^62 * 4)", (X > 0) * 2.0**64),
        ("I(year %% 4 + year // 10)", FRAME.year % 4 + FRAME.year // 10),
        ("I(text == 'c)')", FRAME.text == "c)"),
        ("I(text == '(d > 1) - e')", FRAME.text == "(d > 1) - e"),
        ("""I((text == "f|g") + (text != '~ 2^x'))""", 1.0 * (FRAME.text == "f|g") + (FRAME.text != "~ 2^x")),
        ("I(grade > 'low')", INDEX % 3 > 0),
        ("I(scale(x) * scale(x))", ((X - X.mean()) / X.std(ddof=1)) ** 2),
    ],
)
def test_an_expression_has_its_value_and_its_label_in_fitted_and_new_rows(expression, expected):
    regression = build_regression(f"0 + {expression}")
    assert regression.design.labels == [expression]
    np.testing.assert_allclose(regression.rows.X[:, 0], np.asarray(expected, float), rtol=1e-12)
    np.testing.assert_allclose(
        encode_new_rows(regression, FRAME[5:9], "mean").rows.X, regression.rows.X[5:9], rtol=1e-12
    )


def test_responses_offsets_and_group_slopes_count_booleans_as_numbers():
    count = "(abs(x) > 1) + (abs(z) > 1)"
    expected = 1.0 * (abs(X) > 1) + (abs(Z) > 1)
    regression = jg.Regression(f"{count} ~ offset({count}) + (0 + I({count}) | site)", FRAME, "poisson")
    for actual in regression.response.values, regression.rows.offset, regression.rows.groups[0].columns[:, 0]:
        np.testing.assert_array_equal(actual, expected)


OPERATORS = {
    ">": (1, operator.gt),
    "+": (2, operator.add),
    "-": (2, operator.sub),
    "*": (3, operator.mul),
}
LEAVES = st.sampled_from([("x", 9, X), ("z", 9, Z), ("2", 9, 2.0), ("(x > 0)", 9, 1.0 * (X > 0))])


def bracket_operand(operand, min_precedence):
    text, precedence, _ = operand
    return text if precedence >= min_precedence else f"({text})"


def combine_operands(symbol, left, right):
    """Return the text with the fewest brackets, its precedence, and its value."""
    if symbol == "negate":
        return f"-{bracket_operand(left, 4)}", 4, -left[2]
    if symbol == "square":
        return f"{bracket_operand(left, 6)}^2", 5, left[2] ** 2
    precedence, function = OPERATORS[symbol]
    text = f"{bracket_operand(left, max(precedence, 2))} {symbol} {bracket_operand(right, precedence + 1)}"
    return text, precedence, 1.0 * function(left[2], right[2])


SYMBOLS = st.sampled_from([*OPERATORS, "negate", "square"])


@pytest.mark.thorough
@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.recursive(LEAVES, lambda operands: st.builds(combine_operands, SYMBOLS, operands, operands), max_leaves=8))
def test_random_expressions_follow_the_precedence_of_r(expression):
    text, _, expected = expression
    _, tree = parse_sides(f"y ~ {text}")
    np.testing.assert_allclose(tree.compute_values(FRAME), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("terms", "has_intercept", "labels"),
    [
        ("(x - 1)", False, ["x"]),
        ("(0 + x)", False, ["x"]),
        ("z + ((x + -1))", False, ["z", "x"]),
        ("(x + z - 1)^2", False, ["x", "z", "x:z"]),
        ("(0 + kind) * x", False, ["kind[a]", "kind[b]", "kind[c]", "x", "kind[b]:x", "kind[c]:x"]),
        ("x - (1)", False, ["x"]),
        ("0 + x + 1", True, ["x"]),
        ("x - 0", True, ["x"]),
        ("x + (0 + z | site)", True, ["x"]),
        ("x %in% kind", True, ["x:kind[a]", "x:kind[b]", "x:kind[c]"]),
        ("x * log( year ) - log(`year`):x", True, ["x", "log( year )"]),
        ("(x + offset(z) + (1 | site))", True, ["x"]),
    ],
)
def test_terms_expand_as_in_r(terms, has_intercept, labels):
    design = build_regression(terms).design
    assert design.has_intercept == has_intercept
    assert design.labels == labels


def test_a_group_term_drops_its_intercept_in_brackets_and_duplicates_are_merged():
    regression = build_regression("((x - 1) | site) + (0 + x | site) + offset(z) + offset(z)")
    assert regression.design.has_intercept
    assert [grouping.column_labels for grouping in regression.groupings] == [["x"]]
    np.testing.assert_array_equal(regression.rows.offset, Z)


def test_a_dot_includes_any_column_name_and_a_subtracted_column_is_not_read():
    names = {"x": "a`b\nc", "z": "Sum"}
    frame = FRAME[["y", "x", "z"]].rename(columns=names).assign(day=pd.Timestamp(0), note=None)
    regression = build_regression(". - day - note", frame)
    assert regression.design.labels == regression.predictors == list(names.values())
    assert len(regression.data) == len(FRAME)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + x**2", r"write I\(x\*\*2\)"),
        ("x + log(year)^3", r"write I\(log\(year\)\^3\)"),
        ("x * x", r"write I\(x\*\*2\)"),
        ("(x:x | site)", r"write I\(x\*\*2\)"),
        ("x - z", r"For a difference, write I\("),
        ("(x | site) + (z | site)", "on site repeat the intercept"),
        ("(x | site:kind) + (0 + x || kind:site)", "repeat the x effect"),
    ],
)
def test_a_redundant_term_gives_a_warning_attributed_to_the_caller(terms, message):
    with pytest.warns(UserWarning, match=message) as caught:
        build_regression(terms)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("1/x", r"write I\(1/x\)"),
        ("x * 2", r"write I\(x \* 2\)"),
        ("year^0.5", r"write I\(year\^0.5\)"),
        ("(x > 0)", r"write I\(x > 0\)"),
        ("(1 + x):z", "ambiguous"),
        ("x + y", "The response y is also a term"),
        (". - yeer", "Did you mean year"),
        ("x:offset(z)", "Add an offset as a term of its own"),
        ("x:(1 | site)", "Write each group term on its own"),
        ("I(log(x) > 0)", r"log\(x\) is nan in row"),
        ("C(sqrt(x))", r"sqrt\(x\) is nan in row"),
        ("I(x * 9^9^9)", "inf in row"),
        ("I(x & flag)", "must be a comparison"),
        ("I(x = 1)", "write =="),
        ("I(kind == 'A')", "no level of kind named A. Did you mean a"),
        ("I(kind > 'a')", "kind has no order"),
        ("I(x == '1')", "not numeric"),
        ("I(kind + 1)", "kind is used as a number, but it holds 'a'"),
        ("poly(site, 6)", "less than its 6 distinct values"),
        ("scale(x, center=z)", "must be a constant"),
        ("offset(scale(x))", "cannot be used in a response or an offset"),
        ("I(" * 200 + "x" + ")" * 200, "nested more than"),
    ],
    ids=lambda text: text[:30],
)
def test_the_error_names_an_invalid_term(terms, message):
    with pytest.raises(jg.ModelError, match=message):
        build_regression(terms)


def test_the_error_names_a_new_level_of_a_declared_factor():
    with pytest.raises(jg.ModelError, match=r"no fitted level of C\(site\) named 9"):
        encode_new_rows(build_regression("C(site)"), {"site": [1, 9]}, "mean")


@pytest.mark.parametrize(
    ("terms", "columns", "aliased"),
    [
        ("year + I(year^2) + I(year^3)", {}, []),
        ("year + I(year^2) + I(year^3) + I((year - 2010)^3)", {}, ["I((year - 2010)^3)"]),
        ("poly(t, 3, raw=True)", {"t": 2000.25 + INDEX % 40 / 4}, []),
        ("t + t2 + t3", {f"t{power}".removesuffix("1"): (1000 + X) ** power for power in (1, 2, 3)}, []),
        ("t + I(t^2)", {"t": 1.7e9 + 400 * INDEX}, []),
        ("x + t", {"t": X + 1e-6 * Z}, []),
        ("x + z + t", {"t": 1e9 + X - Z}, ["t"]),
        ("x + t", {"t": (2.54 * X + 3).astype(np.float32)}, ["t"]),
        ("t + x", {"t": (2.54 * X + 3).round(7)}, ["x"]),
        ("kind + t", {"t": FRAME.kind.map({"a": 0.1, "b": 0.7, "c": 0.3})}, ["t"]),
    ],
)
def test_a_column_is_aliased_only_if_rounding_explains_its_residual(terms, columns, aliased):
    assert build_regression(terms, FRAME.assign(**columns)).aliased == aliased


@pytest.mark.parametrize(
    ("terms", "fitted", "name"),
    [
        ("x + year", FRAME[FRAME.year == 2005], "year"),
        ("kind * flag", FRAME[(FRAME.kind != "c") | ~FRAME.flag], r"kind\[c\]:flag"),
        ("0 + x + z", FRAME.assign(z=(2.54 * X).round(7)), "z"),
    ],
    ids=["constant", "empty cell", "multiple"],
)
def test_new_rows_that_need_a_dropped_column_give_a_warning(terms, fitted, name):
    regression = build_regression(terms, fitted)
    np.testing.assert_allclose(encode_new_rows(regression, fitted, "mean").rows.X, regression.rows.X)
    with pytest.warns(UserWarning, match=f"^{name} was dropped"):
        encode_new_rows(regression, FRAME, "mean")


@pytest.mark.thorough
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(3, 30), st.integers(1, 12), st.integers(1, 25), st.integers(0, 1000))
def test_the_selected_columns_have_the_rank_of_the_matrix(row_count, rank, column_count, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(row_count, rank)) @ rng.normal(size=(rank, column_count))
    frame = pd.DataFrame((matrix + 100) * 10.0 ** rng.integers(-6, 7, column_count)).add_prefix("v")
    regression = build_regression(".", frame.assign(y=rng.normal(size=row_count)))
    assert len(regression.design.labels) == min(row_count - 1, rank, column_count)


@pytest.mark.thorough
def test_a_raw_cubic_in_years_has_the_least_squares_posterior():
    time = (FRAME.year - 2010).to_numpy(float)
    frame = FRAME.assign(y=time**3 / 200 + FRAME.y)
    fit = fit_regression(
        "y ~ year + I(year^2) + I(year^3)", frame, "gaussian", prior=jg.priors.flat, chains=4, draws=1500
    )
    coefficients, covariance = np.polyfit(time, frame.y, 3, cov=True)
    assert_moments(fit["I(year^3)"], coefficients[0], covariance[0, 0] ** 0.5)


def test_collinear_columns_are_reported_or_rejected():
    cubic = "year + I(year^2) + I(year^3)"
    assert "Collinear:  I(year^2), I(year^3)" in str(build_regression(cubic))
    assert not build_regression("poly(year, 3)").collinear
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"nearly span I\(year\^2\)"):
        fit_regression(f"y ~ {cubic}", FRAME, "gaussian")
    with pytest.raises(jg.ModelError, match=r"of I\(year\^4\), which float32 cannot resolve"):
        build_regression(f"{cubic} + I(year^4)", prior=dist.Normal(0.0, 10.0))


def test_numeric_columns_keep_their_order_among_encoded_terms():
    frame = FRAME[["y", "x", "z"]].assign(w=np.sin(INDEX), kind=np.array(["a", "b"])[INDEX % 2])
    design = jg.Regression("y ~ x:kind + z + kind + x + w", frame, "gaussian").design
    assert design.labels == ["z", "kind[b]", "x", "w", "x:kind[b]"]
    rows = frame[:5].astype({"kind": "category"})
    is_b = rows.kind == "b"
    np.testing.assert_array_equal(design.build_matrix(rows), np.c_[rows.z, is_b, rows.x, rows.w, rows.x * is_b])


def test_a_wide_frame_is_not_processed_column_by_column(monkeypatch):
    def count_calls(column_count):
        values = np.random.default_rng(0).normal(size=(12, column_count)).round(6)
        frame = pd.DataFrame(values).add_prefix("x").assign(y=INDEX[:12] % 2)
        getitem = create_autospec(pd.DataFrame.__getitem__, side_effect=pd.DataFrame.__getitem__)
        with monkeypatch.context() as patch:
            patch.setattr(pd.DataFrame, "__getitem__", getitem)
            patch.setattr(rank, "_is_rounded", is_rounded := Mock(wraps=rank._is_rounded))
            patch.setattr(np.linalg, "cholesky", cholesky := Mock(wraps=np.linalg.cholesky))
            design = jg.Regression("y ~ .", frame).design
        assert design.labels == list(frame.columns[:11])
        assert not cholesky.called
        return getitem.call_count, is_rounded.call_count, len(design.formulaic_spec.terms)

    assert count_calls(400) == count_calls(20)
