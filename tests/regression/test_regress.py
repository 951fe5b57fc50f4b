"""`regress`: formulas, frames and priors."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from frames import load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_moments,
    fit_regression,
    load_reference,
    make_survey,
    mark_slow_after,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.regression.families import FAMILIES, ResponseKind
from jaxgibbs.regression.formula import parse_formula
from jaxgibbs.regression.new_rows import encode_new_rows

DATA = make_survey()


def assert_same_model(first, second):
    np.testing.assert_allclose(first.rows.X, second.rows.X)
    np.testing.assert_array_equal(first.response.values, second.response.values)
    assert first.prior_descriptions == second.prior_descriptions


@pytest.mark.parametrize(
    ("outcome", "event"),
    [
        (DATA.y.astype(bool), "1"),
        (DATA.y.astype("boolean"), "1"),
        (DATA.y + 1, "2"),
        (DATA.y.map({0: "no", 1: "yes"}), "yes"),
        (pd.Categorical.from_codes(DATA.y, ["well", "ill"]), "ill"),
    ],
)
def test_every_encoding_of_a_binary_outcome_gives_the_same_model(outcome, event):
    regression = jg.Regression("y ~ x", DATA.assign(y=outcome))
    assert_same_model(regression, jg.Regression("y ~ x", DATA))
    assert f"Event:      y = {event}" in str(regression)


def test_rows_with_missing_values_are_dropped_and_counted():
    frame = DATA.astype({"y": float}).assign(unused=np.nan).set_axis(np.arange(len(DATA)) % 2)
    frame.iloc[0, frame.columns.get_loc("y")] = frame.iloc[3, frame.columns.get_loc("x")] = np.nan
    regression = jg.Regression("y ~ x", frame)
    assert_same_model(regression, jg.Regression("y ~ x", DATA.drop([0, 3])))
    assert "(2 dropped for missing values)" in str(regression)


def test_every_factor_dtype_and_a_polars_frame_give_the_same_model():
    expected = jg.Regression("y ~ x + kind", DATA)
    assert expected.design.labels == ["x", "kind[b]", "kind[c]"] and "References: kind = a" in str(expected)
    for kind in DATA.kind.astype("string"), DATA.kind.astype(object), pd.Categorical(DATA.kind, list("zabc")):
        assert_same_model(jg.Regression("y ~ x + kind", DATA.assign(kind=kind)), expected)
    polars_frame = pl.DataFrame({name: DATA[name].tolist() for name in ("y", "x", "kind")})
    assert_same_model(jg.Regression("y ~ .", polars_frame), expected)
    reordered = jg.Regression("y ~ kind", polars_frame.with_columns(pl.col("kind").cast(pl.Enum(list("cba")))))
    assert reordered.design.labels == ["kind[b]", "kind[a]"]


def test_constant_and_aliased_columns_are_reported():
    regression = jg.Regression("y ~ x + one + twice + kind", DATA.assign(one=7.0, twice=2 * DATA.x + 1))
    assert regression.aliased == ["one", "twice"] and "Aliased:    one, twice" in str(regression)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ incom", {}, "no column incom. Did you mean income?"),
        ("y ~ log(count)", {}, r"log\(count\) is -inf in row"),
        ("y ~ open(x)", {}, "cannot call the function open"),
        ("y ~ np.load(x)", {}, "cannot call the function np.load"),
        ("kind ~ x", {}, r"kind has 3 levels \(a, b, c\), but this family needs 2"),
        ("kind ~ x", {"family": "ordered_logit"}, "kind has no order"),
        ("kind ~ x", {"family": "gaussian"}, "needs numbers"),
        ("x ~ y", {"family": "poisson"}, "but it must be a count"),
        ("y ~ x", {"family": "probbit"}, "Did you mean probit?"),
        ("y ~ x", {"quantile": 0.3}, "no option quantile"),
        ("y ~ x age + kind", {}, "Building the design failed"),
        ("x ~ y", {"family": "quantile", "quantile": 2}, "between 0 and 1"),
        ("y x", {}, "needs a response"),
        ("y ~ (x", {}, "brackets"),
        ("y ~ x | town", {}, "Write each group term on its own"),
        ("y ~ x", {"weights": "kind"}, "not negative"),
        ("y ~ x", {"priors": {"z": dist.Normal()}}, "no term or parameter z"),
        ("y ~ x", {"priors": {"x": 3}}, "must be a NumPyro distribution"),
        ("y ~ (1 | town)", {"priors": {"sd(town)": dist.Normal()}}, "must be on positive numbers"),
        ("y ~ x", {"prior": jg.priors.Horseshoe(controls="xx")}, "no term xx"),
    ],
)
def test_the_error_names_an_invalid_argument(formula, options, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Regression(formula, DATA, **options)


@pytest.mark.parametrize(
    ("terms", "rank"),
    [
        ("0 + (kind + x)^2", 6),
        ("kind / x", 6),
        ("kind:a:b", 12),
        ("kind:a + kind + a", 6),
        ("kind * a - a:kind", 4),
        ("(x + age) * (x + age)", 4),
        ("bs(x, df=4) * a + poly(age, 2) + C(y)", 13),
        ("I((x + age)/income) + I(x + age/income)", 3),
    ],
)
def test_a_design_has_the_rank_that_r_gives_it_and_new_rows_get_its_coding(terms, rank):
    rng = np.random.default_rng(0)
    frame = DATA.assign(a=rng.choice(["u", "v"], len(DATA)), b=rng.choice(["m", "n"], len(DATA)))
    regression = jg.Regression(f"count ~ {terms}", frame, "poisson")
    assert len(set(regression.design.labels)) + regression.design.has_intercept == rank and not regression.aliased
    np.testing.assert_allclose(
        encode_new_rows(regression, frame[7:9], "mean").rows.X, regression.rows.X[7:9], atol=1e-9
    )


def test_operators_inside_a_call_are_arithmetic():
    frame = DATA.rename(columns={"age": "a.b"})
    regression = jg.Regression("y ~ 0 + exp(-x^2) + log(a.b*1e-3, 2) + I((x > 2) + (a.b > 30))", frame)
    expected = np.c_[np.exp(-(DATA.x**2)), np.log2(DATA.age / 1000), 1 * (DATA.x > 2) + (DATA.age > 30)]
    np.testing.assert_allclose(regression.rows.X, expected)
    assert regression.design.labels[0] == "exp(-x^2)"


@pytest.mark.thorough
@pytest.mark.parametrize("response", ["cbind(y, age - y)", "p(y, trials=age)"])
def test_binomial_outcomes_are_drawn_with_their_trials(response):
    regression = jg.Regression(f"{response} ~ 1", DATA[:9], priors={"Intercept": dist.Normal(30.0, 1.0)})
    np.testing.assert_array_equal(regression.prior_predictive(1)[0], DATA.age[:9])
    np.testing.assert_array_equal(encode_new_rows(regression, DATA[20:23], "outcome").rows.trials, DATA.age[20:23])


@pytest.mark.thorough
def test_group_terms_are_parsed_and_planned_as_a_multilevel_block():
    terms = parse_formula("y ~ x + (1 + x | a/b) + (0 + z || `c|d`) - 1", []).group_terms
    assert [(term.factors, term.is_correlated) for term in terms] == [
        (("a",), True),
        (("a", "b"), True),
        (("c|d",), False),
    ]
    regression = jg.Regression("y ~ x + (x | town) + (0 + income || kind:town)", DATA)
    assert [grouping.column_labels for grouping in regression.groupings] == [["Intercept", "x"], ["income"]]
    assert [update.title for update in jg.plan(regression.model, fallback=False).updates] == ["multilevel block"]


TOKENS = ["y", "x", "kind", "town", *"~+-*:/|()10.", "log", *"`^, "]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(TOKENS), max_size=8))
def test_any_text_gives_a_regression_or_a_model_error(tokens):
    try:
        regression = jg.Regression("y ~ " + " ".join(tokens), DATA[:40])
    except jg.ModelError:
        return
    assert regression.rows.X.shape == (40, len(regression.design.labels)) and np.isfinite(regression.rows.X).all()


@pytest.mark.slow
def test_a_formula_agrees_with_the_equivalent_numpyro_model():
    def define_model():
        intercept = numpyro.sample("a", dist.Normal(0.5, 1.0))
        coefficient = numpyro.sample("b", dist.StudentT(5.0, -0.2, 0.3))
        u = numpyro.sample("u", dist.Normal(0.0, numpyro.sample("sd", dist.HalfNormal(0.7))).expand([12]))
        eta = intercept + coefficient * DATA.x.values + u[pd.factorize(DATA.town)[0]] + DATA.x.values**2 / 50
        numpyro.sample("y", jg.Probit(eta, DATA["count"].values + 1), obs=DATA.y.values)

    priors = {"Intercept": dist.Normal(0.5, 1.0), "x": dist.StudentT(5.0, -0.2, 0.3), "sd(town)": dist.HalfNormal(0.7)}
    fit = fit_regression(
        "p(y, count + 1) ~ x + offset(x^2 / 50) + (1 | town)", DATA, "probit", priors=priors, draws=400
    )
    reference = sample_posterior(jg.Model(define_model), draws=1500)
    for name, site in {"Intercept": "a", "x": "b", "sd(Intercept | town)": "sd"}.items():
        expected = reference[site].astype(float)
        assert_moments(
            fit[name], expected.mean(), expected.std(), reference_error=reference.summary(site).mcse_mean.item()
        )
    assert fit.group_effects().loc["Intercept | town"].index.tolist() == sorted(DATA.town.unique())


@pytest.mark.slow
def test_frequency_weights_are_equivalent_to_repeated_rows():
    housing = load_dataset("MASS", "housing")
    housing["Sat"] = pd.Categorical(housing.Sat, ["Low", "Medium", "High"], ordered=True)
    formula = "Sat ~ Infl + Type + Cont"
    weighted = fit_regression(formula, housing, "ordered_logit", weights="Freq", draws=200)
    expanded = fit_regression(formula, housing.loc[housing.index.repeat(housing.Freq)], "ordered_logit", draws=600)
    assert weighted.regression.prior_descriptions == expanded.regression.prior_descriptions
    for name, row in expanded.summary().iterrows():
        assert_moments(weighted[name], row["mean"], row.sd, reference_error=row.mcse_mean)
    # MASS::polr's estimates, from Venables and Ripley (2002), section 7.3.
    assert weighted["Infl[Medium]"].mean() - weighted["Infl[Low]"].mean() == pytest.approx(0.566, abs=0.02)
    assert weighted["Medium | High"].mean() - weighted["Low | Medium"].mean() == pytest.approx(0.691 + 0.496, abs=0.02)
    assert weighted.loo(500).elpd == pytest.approx(expanded.loo(500).elpd, abs=1.5)


@pytest.mark.slow
def test_units_and_origins_do_not_change_the_predictions():
    default = load_dataset("ISLR", "Default")[:3000].assign(year=np.arange(3000) % 20 + 2000)
    frames = default, default.assign(income=default.income / 1000, year=default.year - 2010)
    dollars, thousands = (fit_regression("default ~ balance + income + year", frame, draws=300) for frame in frames)
    first, second = (
        fit.predict(frame[:50], "linear", draws=None) for fit, frame in zip((dollars, thousands), frames, strict=True)
    )
    assert np.all(np.abs(first["mean"] - second["mean"]) < 0.06 * first.sd)
    expected = dollars["Intercept"] + sum(dollars[name] * default[name][0] for name in ("balance", "income", "year"))
    assert expected.mean() == pytest.approx(first["mean"][0], abs=1e-3)


RESPONSES = {
    ResponseKind.BINARY: "y",
    ResponseKind.REAL: "abs(x)",
    ResponseKind.CENSORED: "count",
    ResponseKind.COUNT: "count",
    ResponseKind.ORDERED: "grade",
    ResponseKind.NOMINAL: "kind",
    ResponseKind.MULTIVARIATE: "cbind(y, income > 5e4)",
}


@pytest.mark.thorough
@pytest.mark.parametrize("family", mark_slow_after(1, FAMILIES))
def test_every_family_is_planned_and_its_mean_is_that_of_its_outcomes(family):
    response = RESPONSES[FAMILIES[family].response_kind]
    fit = fit_regression(f"{response} ~ age", DATA, family)
    assert "NUTS" not in str(jg.plan(fit.model, fallback=False)) and fit.summary().r_hat.max() < 1.02
    mean, outcomes = (fit.predict_draws(DATA[:30], kind) for kind in ("mean", "outcome"))
    outcomes = np.eye(mean.shape[2])[outcomes.astype(int)] if mean.ndim > outcomes.ndim else outcomes
    differences = (outcomes - mean).mean(1)
    assert np.all(np.abs(differences.mean(0)) < 4.5 * differences.std(0) / len(mean) ** 0.5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prior", "kernel_name"),
    [
        (jg.priors.SpikeAndSlab(2, controls="v1"), "spike and slab"),
        pytest.param(jg.priors.Horseshoe(2, controls="v1"), "shrinkage block", marks=pytest.mark.slow),
        pytest.param(jg.priors.Lasso(controls="v1"), "multilevel block", marks=pytest.mark.slow),
    ],
)
def test_shrinkage_finds_the_effect_and_does_not_penalize_a_control(prior, kernel_name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 10, (80, 30))).add_prefix("v")
    fit = fit_regression("y ~ .", frame.assign(y=0.3 * frame.v0 + rng.normal(size=80)), "gaussian", prior=prior)
    assert kernel_name in str(jg.plan(fit.model, fallback=False))
    summary = fit.summary()
    assert summary["mean"]["v0"] == pytest.approx(0.3, abs=0.04) and summary.sd["v1"] > 1.03 * summary.sd[3:-1].median()
    if isinstance(prior, jg.priors.SpikeAndSlab):
        assert summary.included["v0"] == summary.included["v1"] == 1 and summary.included[3:].median() < 0.05


@pytest.mark.thorough
def test_prior_predictive_draws_have_the_moments_that_the_priors_imply():
    priors = {"Intercept": dist.Normal(3.0, 0.5), "x": dist.Normal(-1.0, 0.2), "sigma": dist.LogNormal(0.0, 1e-3)}
    draws = jg.Regression("age ~ x", DATA[:5], "gaussian", priors=priors).prior_predictive(20_000)
    np.testing.assert_allclose(draws.mean(0), 3 - DATA.x[:5], atol=0.05)
    np.testing.assert_allclose(draws.var(0), 1.25 + 0.04 * DATA.x[:5] ** 2, rtol=0.05)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ x", "logit", {"prior": jg.priors.flat}),
        ("y ~ 0 + x", "logit", {"priors": {"x": jg.priors.flat}}),
        ("grade ~ x", "ordered_logit", {"priors": {"cutpoints": jg.priors.flat}}),
        ("x ~ 1", "gaussian", {"priors": {"sigma": dist.ImproperUniform(dist.constraints.positive, (), ())}}),
    ],
)
def test_prior_predictive_rejects_an_improper_prior(formula, family, options):
    with pytest.raises(jg.ModelError, match="A flat prior has no draws"):
        jg.Regression(formula, DATA, family, **options).prior_predictive()


@pytest.mark.thorough
def test_endometrial_needs_a_proper_prior():
    frame = pd.read_csv(load_reference("endometrial.csv"))
    assert fit_regression("HG ~ NV + PI + EH", frame).summary().loc["NV", "2.5%"] > 0
    with pytest.raises(jg.ModelError, match="improper: NV has a flat prior"):
        fit_regression("HG ~ NV + PI + EH", frame, prior=jg.priors.flat)


def test_numeric_group_ids_match_across_precisions():
    regression = jg.Regression("y ~ (1 | g)", DATA.assign(g=(DATA.age % 3 / 10).astype(np.float32)))
    rows, new_level_counts, _ = encode_new_rows(regression, {"g": [0.2, 0.1, 0.3]}, "mean")
    assert list(rows.groups[0].level_indices) == [2, 1, 3] and new_level_counts == (1,)
