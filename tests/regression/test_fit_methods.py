"""The methods of a fit: predictions, effects, model comparison and figures."""

import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from frames import load_dataset
from scipy import special, stats
from support import Y, build_scalar_model, fit_regression, load_reference, make_survey, sample_posterior

import jaxgibbs as jg
from jaxgibbs.regression import simulation

matplotlib.use("Agg")
DATA = make_survey()


@pytest.fixture(scope="module")
def fit():
    return fit_regression("y ~ scale(x) + kind + log(income) + (1 | town)", DATA, chains=32, draws=200)


def compute_linear_predictor(fit, rows):
    """Compute the linear predictor from the exported parameters alone, as [draw, row]."""
    parameters = {name: values.reshape(-1, 1) for name, values in fit.draws.items()}
    eta = parameters["Intercept"] + parameters["scale(x)"] * ((rows.x.values - DATA.x.mean()) / DATA.x.std())
    eta += parameters["log(income)"] * np.log(rows.income.values)
    eta += sum(parameters[f"kind[{level}]"] * (rows.kind == level).values for level in "bc")
    effects = fit.to_arviz()["posterior"]["Intercept | town"].sel({"level of Intercept | town": list(rows.town)})
    return eta + effects.values.reshape(-1, len(rows))


@pytest.mark.thorough
def test_predictions_reuse_the_training_transforms_and_keep_the_index(fit):
    new_rows = DATA[5:8].drop(columns="y").assign(x=[1.0, np.nan, 9.0]).set_axis(["a", "b", "a"])
    predicted = fit.predict(new_rows, draws=None)
    expected = special.expit(compute_linear_predictor(fit, new_rows))
    assert list(predicted.index) == ["a", "b", "a"] and predicted.iloc[1].isna().all()
    np.testing.assert_allclose(predicted["mean"], expected.mean(0), rtol=1e-4)
    np.testing.assert_allclose(predicted["97.5%"], np.quantile(expected, 0.975, axis=0), rtol=1e-4)
    np.testing.assert_allclose(fit.predict(new_rows[2:]), fit.predict(new_rows)[2:], rtol=1e-5)
    assert fit.predict(new_rows[1:2]).isna().all(axis=None) and fit.predict(new_rows[:0]).empty


@pytest.mark.thorough
def test_batches_share_the_effect_of_a_new_group_and_draw_independent_outcomes(fit, monkeypatch):
    monkeypatch.setattr(simulation, "MAX_BATCH_ELEMENTS", 2 * 6400)
    new_rows = DATA.iloc[[0] * 4].assign(town=["new", "newer", "new", DATA.town[0]])
    eta = fit.predict_draws(new_rows, "linear", draws=None)
    np.testing.assert_array_equal(eta[:, 0], eta[:, 2])
    group_variance = np.mean(fit["sd(Intercept | town)"] ** 2)
    assert np.var(eta[:, 0] - eta[:, 1]) == pytest.approx(2 * group_variance, rel=0.12)
    residuals = fit.predict_draws(new_rows, "outcome", draws=None) - special.expit(eta)
    assert abs(np.corrcoef(residuals[:, 0], residuals[:, 2])[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "bb"}, "no fitted level of kind named bb"),
        ({"x": "high"}, "x was fitted as numbers"),
        ({"income": 0}, "is -inf in row 0"),
    ],
)
def test_invalid_new_rows_raise_an_error(fit, change, message):
    with pytest.raises(jg.ModelError, match=message):
        fit.predict(DATA[:3].assign(**change))


@pytest.mark.thorough
def test_effects_contrasts_and_odds_ratios_match_direct_computation(fit):
    def compute_mean(**change):
        return special.expit(compute_linear_predictor(fit, DATA.assign(**change))).mean(1)

    effects = fit.marginal_effects(draws=None)["mean"]
    assert list(effects.index) == ["x", "kind: b - a", "kind: c - a", "income"]
    assert effects["x"] == pytest.approx((compute_mean(x=DATA.x + 1e-4) - compute_mean()).mean() / 1e-4, rel=2e-3)
    assert effects["income"] == pytest.approx((compute_mean(income=DATA.income + 1) - compute_mean()).mean(), rel=1e-2)
    assert effects["kind: c - a"] == pytest.approx((compute_mean(kind="c") - compute_mean(kind="a")).mean(), rel=1e-3)
    contrast = fit.contrast({"x": lambda x: x + 2}, draws=None).iloc[0]
    expected = compute_mean(x=DATA.x + 2) - compute_mean()
    assert (contrast["mean"], contrast.sd) == pytest.approx((expected.mean(), expected.std()), rel=1e-3)
    assert fit.odds_ratios()["median"]["kind[b]"] == pytest.approx(np.exp(np.median(fit["kind[b]"])), rel=1e-4)


def test_poststratification_is_the_weighted_mean_of_the_cells(fit):
    census = DATA[:40].assign(people=np.arange(40.0))
    cell_means = special.expit(compute_linear_predictor(fit, census))
    for kind, row in fit.poststratify(census, "people", "kind", draws=None).iterrows():
        expected = np.average(cell_means, 1, census.people * (census.kind == kind))
        assert (row["mean"], row.sd) == pytest.approx((expected.mean(), expected.std()), rel=1e-3)


def test_the_log_likelihood_is_the_log_density_of_the_observed_outcomes(fit):
    expected = special.log_expit((2 * DATA.y.values - 1) * compute_linear_predictor(fit, DATA))
    np.testing.assert_allclose(fit.log_likelihood(None).reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.thorough
def test_figures_and_representations_show_the_fit(fit):
    figures = [
        fit.plot_forest(),
        fit.plot_trace(),
        fit.plot_check(),
        fit.plot_effect("x"),
        fit.plot_effect("kind"),
    ]
    assert all(figure.axes for figure in figures)
    assert [bar.get_height() for bar in figures[2].axes[0].patches] == list(np.bincount(DATA.y))
    assert np.all(np.diff(figures[3].axes[0].lines[0].get_ydata()) > 0)
    assert "<table" in fit._repr_html_() and "scale(x)" in str(fit)


@pytest.mark.thorough
def test_site_names_are_escaped_in_html():
    model = jg.Model(lambda: numpyro.sample("<b>", dist.Normal()))
    for result in jg.plan(model), sample_posterior(model):
        assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()


def define_linear_model(x, y=None):
    b = numpyro.sample("b", dist.Normal(0.5, 2.0))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", b * x), 0.7), obs=y)


@pytest.mark.thorough
def test_the_predictions_evidence_and_loo_of_a_numpyro_model_match_closed_forms():
    x = np.linspace(-1, 2, 30)
    y = 0.8 * x + np.sin(7 * x)
    posterior = sample_posterior(jg.Model(define_linear_model, x, y))
    precision = 0.25 + x @ x / 0.49
    linear_term = 0.125 + x @ y / 0.49

    predictions = posterior.predict(np.array([3.0]))["y"]
    expected_moments = 3 * linear_term / precision, 9 / precision + 0.49
    assert (predictions.mean(), predictions.var()) == pytest.approx(expected_moments, rel=0.05)
    assert posterior.predict(draws=64)["y"].shape == (4, 16, 30)

    estimate, error = posterior.log_evidence()
    expected_evidence = stats.multivariate_normal(0.5 * x, 4 * np.outer(x, x) + 0.49 * np.eye(30)).logpdf(y)
    assert abs(estimate - expected_evidence) < 4 * error + 1e-4 < 0.01

    loo_precisions = precision - x**2 / 0.49
    loo_means = (linear_term - x * y / 0.49) / loo_precisions
    expected_elpd = stats.norm.logpdf(y, x * loo_means, np.sqrt(0.49 + x**2 / loo_precisions)).sum()
    assert posterior.loo().elpd == pytest.approx(expected_elpd, abs=0.15)


@pytest.mark.thorough
def test_the_evidence_needs_a_proper_prior():
    with pytest.raises(jg.ModelError, match="b has an improper prior"):
        sample_posterior(build_scalar_model(prior=jg.priors.flat, y=Y)).log_evidence()


@pytest.mark.slow
def test_the_pima_log_marginal_likelihoods_match_published_values():
    pima = pd.concat([load_dataset("MASS", "Pima.tr"), load_dataset("MASS", "Pima.te")])
    prior = dist.Normal(0.0, 10.0)
    for published in load_reference("references/pima_log_evidence.json")["models"]:
        columns = pima[published["covariates"]]
        frame = ((columns - columns.mean()) / columns.std()).assign(type=pima.type.values)
        evidence = fit_regression("type ~ .", frame, prior=prior, priors={"Intercept": prior}).log_evidence()
        assert evidence.estimate == pytest.approx(published["log_marginal_likelihood"], abs=0.05)
        assert evidence.error < 0.01


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
@pytest.mark.slow
def test_loo_prefers_the_negative_binomial_on_roaches():
    frame = pd.read_csv(load_reference("roaches.csv"))
    formula = "y ~ roach1 + treatment + senior + offset(log(exposure2))"
    ranking = jg.compare(
        {family: fit_regression(formula, frame, family) for family in ("poisson", "negative_binomial")}
    )
    assert list(ranking.index) == ["negative_binomial", "poisson"] and abs(ranking.elpd_diff["poisson"]) > 4000
