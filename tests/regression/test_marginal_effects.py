"""Marginal effects and contrasts against closed forms, with fixed coefficients."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import make_survey
from synthetic_posteriors import build_fit

import jaxgibbs as jg

RNG = np.random.default_rng(0)
ROW_COUNT = 400
Z = RNG.normal(size=ROW_COUNT)
ROUNDED = np.round(Z, 1) + 0.1 + 0.2 - 0.3  # Its zeros are 5.6e-17.
NEAR_ZERO = RNG.beta(0.2, 2, ROW_COUNT)
COUNTS = RNG.poisson(1.5, ROW_COUNT).astype(float)
IS_RARE = np.arange(ROW_COUNT) % 100 == 7


def build_frame(x):
    return pd.DataFrame({"x": x, "z": Z[::-1], "rare": IS_RARE, "y": np.arange(ROW_COUNT) % 2})


def build_linear_fit(terms, x):
    return build_fit(f"y ~ {terms}", build_frame(x), "gaussian", b=3.0, intercept=1e4, sigma=1.0)


@pytest.mark.parametrize(
    ("terms", "x", "derivative"),
    [
        ("x", ROUNDED, 1),
        ("x", NEAR_ZERO, 1),
        ("scale(x)", ROUNDED, 1 / ROUNDED.std(ddof=1)),
        ("I(x + 1000)", NEAR_ZERO, 1),
        ("center(x) + I(center(x)^2)", 2e9 + COUNTS, 1),
        ("log(x)", NEAR_ZERO, 1 / NEAR_ZERO),
        ("log(x)", 1 + COUNTS, 1 / (1 + COUNTS)),
        ("log(x + 1e-6)", COUNTS, 1 / (COUNTS + 1e-6)),
        ("sqrt(x)", NEAR_ZERO, 0.5 / np.sqrt(NEAR_ZERO)),
        ("logit(x)", 1 - 1e-7 - NEAR_ZERO, 1 / (1 - 1e-7 - NEAR_ZERO) / (1e-7 + NEAR_ZERO)),
        ("maximum(x, 0.25)", Z, Z > 0.25),
        ("I((x - 2) * (x > 2))", COUNTS, np.heaviside(COUNTS - 2, 0.5)),
        ("x * z + I(x^2):rare", Z, 1 + Z[::-1] + 2 * Z * IS_RARE),
        ("x + offset(log(x))", 1 + COUNTS, 1 + 1 / (1 + COUNTS) / 3),
    ],
)
def test_the_average_slope_equals_the_mean_derivative(terms, x, derivative):
    slope = build_linear_fit(terms, x).marginal_effects("x")["mean"]["x"]
    assert slope == pytest.approx(3 * np.mean(derivative), rel=1e-3)


@pytest.mark.parametrize(
    ("terms", "x", "expected"),
    [
        ("I(x > 0)", COUNTS, {"x: 1 - 0": 3}),
        ("I(x == 2)", COUNTS, {"x: 2 - 0": 3}),
        ("I(x >= 1) + I(x >= 3):rare", COUNTS, {"x: 1 - 0": 3, "x: 3 - 0": 3.03}),
        ("floor(x / 150)", np.arange(400.0), {"x: 150 - 0": 3, "x: 300 - 0": 6}),
        ("C(x^2)", np.minimum(COUNTS, 2), {"x: 1 - 0": 3, "x: 2 - 0": 3}),
        ("I(x > 0.5)", Z, {f"x: {Z[Z > 0.5].min()} - {Z.min()}": 3}),
    ],
)
def test_a_step_function_has_the_contrasts_of_its_levels(terms, x, expected):
    assert dict(build_linear_fit(terms, x).marginal_effects("x")["mean"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("terms", "x", "message"),
    [
        ("x + I(x > 0.5)", Z, "a jump at x = 0.5,"),
        ("x + I(x > 0)", COUNTS, "a jump at x = 0,"),
        ("x + I(x == 2)", COUNTS, "a jump at x = 2,"),
        ("x + I(x * (x > -1)):rare", Z, "a jump at x = -1,"),
        ("sqrt(x)", COUNTS, "infinite at x = 0,"),
        ("sqrt(x - 1)", 1 + COUNTS, "infinite at x = 1,"),
    ],
)
def test_a_predictor_without_an_average_slope_is_rejected(terms, x, message):
    with pytest.raises(jg.ModelError, match=message):
        build_linear_fit(terms, x).marginal_effects()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("formula", "family", "values"),
    [
        ("y ~ bs(x, df=5) + (1 + x || town)", "probit", {"effects of town": 0.2, "sd of effects of town": 1.0}),
        ("count ~ cr(x, df=3) + 0", "tobit", {"sigma": 1.0}),
        ("age ~ x", "truncated", {"sigma": 1.0}),
        ("grade ~ poly(x, 2)", "ordered_logit", {"cutpoints": np.array([-1.0, 0.5])}),
        ("grade ~ x", "ordered_probit", {"cutpoints": np.array([-1.0, 0.5])}),
        ("kind ~ x", "softmax", {}),
    ],
)
def test_the_slope_equals_a_small_contrast_in_float64(formula, family, values):
    frame = make_survey(60)
    with jax.enable_x64():
        shape = jg.Regression(formula, frame, family).model.latent_shapes["b"]
        fit = build_fit(formula, frame, family, b=np.cos(np.arange(np.prod(shape))).reshape(shape), **values)
        expected = fit.contrast({"x": lambda x: x + 1e-6})["mean"].to_numpy() / 1e-6
    np.testing.assert_allclose(fit.marginal_effects("x")["mean"].to_numpy(), expected, rtol=1e-3)


def test_a_row_counts_as_its_weight_times_its_trials():
    frame = pd.DataFrame({"x": [-3.0, 0, 3, 1], "n": [1000, 10, 500, 0], "k": [50, 5, 450, 0], "w": [1, 3, 2, 1]})
    fit = build_fit("p(k, n) ~ x", frame, weights="w", b=1.0)
    eta = frame.x - fit.regression.column_centers[0]
    slope = np.average(special.expit(eta) * special.expit(-eta), weights=frame.n * frame.w)
    difference = np.average(special.expit(eta + 1) - special.expit(eta), weights=frame.n * frame.w)
    assert fit.marginal_effects()["mean"].item() == pytest.approx(slope, rel=1e-4)
    assert fit.contrast({"x": lambda x: x + 1})["mean"].item() == pytest.approx(difference, rel=1e-4)


def test_the_slope_in_a_grouping_column_keeps_each_row_in_its_group():
    values = {"effects of x": np.arange(len(np.unique(COUNTS)))[:, None], "sd of effects of x": 1.0}
    fit = build_fit("y ~ x + (1 | x)", build_frame(COUNTS), "gaussian", b=3.0, sigma=1.0, **values)
    assert fit.marginal_effects()["mean"].item() == pytest.approx(3)
