"""The pointwise log-likelihood, leave-one-out, `compare`, and the priors that `log_evidence` accepts."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import make_survey
from synthetic_posteriors import build_fit, build_posterior

import jaxgibbs as jg
from jaxgibbs.posterior.observations import check_comparable

DATA = make_survey(60)
Y = np.random.default_rng(0).normal(size=(4, 3, 2))
DRAW_SHAPE = 4, 500
NOISE = np.random.default_rng(1).normal(size=DRAW_SHAPE)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda m: dist.Normal(m),
        lambda m: dist.Normal(m).expand([2]).to_event(1),
        lambda m: dist.Normal(m).expand([3, 2]).to_event(1).to_event(1),
        lambda m: dist.Normal(m).expand(Y.shape).to_event(3),
        lambda m: dist.Normal(m).expand([3, 2]).mask(Y > 0).to_event(1).mask(np.arange(3) > 0),
        lambda m: dist.MultivariateNormal(m * np.ones((3, 2)), np.eye(2) + 0.5).to_event(1),
    ],
)
def test_the_log_likelihood_has_the_terms_of_numpyro(likelihood):
    def define_model():
        numpyro.sample("y", likelihood(numpyro.sample("m", dist.Normal())), obs=Y)

    posterior = build_posterior(jg.Model(define_model), m=NOISE[:2, :3])
    expected = numpyro.infer.log_likelihood(define_model, posterior.draws, batch_ndims=2)["y"]
    np.testing.assert_allclose(posterior.log_likelihood()["y"], expected, rtol=1e-5, strict=True)


def define_mean(y, weights=1.0, mask=True):
    m = numpyro.sample("m", dist.Normal())
    with numpyro.handlers.scale(scale=weights), numpyro.handlers.mask(mask=mask):
        numpyro.sample("y", dist.Normal(m), obs=y)


def test_loo_counts_weights_as_frequencies_and_skips_masked_rows():
    y = Y.ravel()
    weights = 1 + np.arange(len(y)) % 3
    mask = np.arange(len(y)) != 5
    rows = np.repeat(y, weights * mask)
    draws = (rows.sum() + NOISE * (len(rows) + 1) ** 0.5) / (len(rows) + 1)
    weighted = build_posterior(jg.Model(define_mean, np.where(mask, y, np.nan), weights, mask), m=draws)
    expected = stats.norm.logpdf(rows, (rows.sum() - rows) / len(rows), np.sqrt(1 + 1 / len(rows)))
    np.testing.assert_allclose(weighted.loo().elpd_i, expected, atol=0.02)
    table = jg.compare({"weighted": weighted, "expanded": build_posterior(jg.Model(define_mean, rows), m=draws)})
    assert np.abs(table.elpd_diff).max() < 1e-3
    with pytest.raises(jg.ModelError, match=r"y has the weight 0\.5"):
        build_posterior(jg.Model(define_mean, y, 0.5)).loo()


def test_loo_needs_the_site_if_multiple_sites_are_observed():
    def define_model(x, y):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", len(x)):
            x = numpyro.sample("x", dist.Normal(), obs=x, obs_mask=~np.isnan(x))
            numpyro.sample("y", dist.Normal(b * x), obs=y, obs_mask=~np.isnan(y))

    x = np.where(np.arange(24) < 4, np.nan, Y.ravel())
    posterior = build_posterior(jg.Model(define_model, x, np.r_[Y.ravel()[1:], np.nan]), b=0.1 * NOISE)
    with pytest.raises(jg.ModelError, match=r"observed sites x_observed, y_observed\. Pass the outcome as site="):
        posterior.loo()
    assert list(posterior.log_likelihood(16, sites="y")) == ["y"]
    assert posterior.loo(400, site="y").n_data_points == 23
    pooled = posterior.loo(site=["x", "y"])
    assert pooled.n_data_points == 43 and np.isfinite(pooled.pareto_k).all()
    assert len(jg.compare({"first": posterior, "second": posterior}, site="y")) == 2
    with pytest.raises(jg.ModelError, match="b is not an observed site"):
        posterior.log_likelihood(sites=["b"])


@pytest.mark.parametrize("event_dim", [0, 1])
def test_loo_sums_out_a_discrete_site_of_each_unit(event_dim):
    y = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0]] * 6)

    def define_model():
        p = numpyro.sample("p", dist.Uniform())
        z = numpyro.sample("z", dist.Bernoulli(0.7).expand([len(y)]))
        numpyro.sample("y", dist.Bernoulli(z[:, None] * p * np.ones(2)).to_event(event_dim), obs=y)

    grid = np.linspace(0.001, 0.999, 999)[:, None]

    def compute_unit_probabilities(visits):
        return 0.7 * np.prod(np.where(visits, grid[..., None], 1 - grid[..., None]), -1) + 0.3 * ~visits.any(-1)

    units = compute_unit_probabilities(y)
    mass = units.prod(1) / units.prod(1).sum()
    others = [1] if event_dim else [compute_unit_probabilities(y[:, [visit]]) for visit in (1, 0)]
    expected = np.stack([-np.log(mass @ (other / units)) for other in others], 1).ravel()
    p = np.random.default_rng(0).choice(grid[:, 0], DRAW_SHAPE, p=mass) + 1e-4 * NOISE
    result = build_posterior(jg.Model(define_model), p=p, z=1).loo()
    np.testing.assert_allclose(result.elpd_i, expected, atol=0.02)
    assert np.all(result.pareto_k < 0.7)


def test_tied_ratios_under_a_discrete_site_are_reported():
    def define_model():
        count = numpyro.sample("count", dist.Poisson(3.0).expand([3]))
        numpyro.sample("y", dist.Binomial(count, 0.9), obs=np.array([3, 4, 5]))

    counts = np.array([3, 4, 5]) + (np.random.default_rng(0).random((*DRAW_SHAPE, 3)) < 0.3)
    with pytest.warns(UserWarning, match="ratios of 3 observations are tied"):
        result = build_posterior(jg.Model(define_model), count=counts).loo()
    assert result.warning and np.isposinf(result.pareto_k).all()


def get_observations(formula, family, frame=DATA, **options):
    return build_fit(formula, frame, family, **options).get_observations()


def test_compare_rejects_other_scales_measures_and_aggregations():
    gaussian = build_fit("age ~ x", DATA, "gaussian")
    others = {
        "different values of the outcome": build_fit("log(age) ~ x", DATA, "gaussian"),
        "different values|different rows": build_fit("age ~ x", DATA[::-1], "gaussian"),
        "For 60 observations, one of a and b has a probability": build_fit("age ~ x", DATA, "poisson"),
        "have 60 and 59 observations": build_fit("age ~ x", DATA[1:], "gaussian"),
    }
    for message, other in others.items():
        with pytest.raises(jg.ModelError, match=message):
            jg.compare({"a": gaussian, "b": other})
    with pytest.raises(jg.ModelError, match="has a probability"):
        jg.compare({family: build_fit("count ~ x", DATA, family) for family in ("gaussian", "tobit")})


def test_compare_rejects_different_rows_with_equal_outcomes():
    frame = DATA.sort_values("y", ignore_index=True)
    frame = frame.assign(first=frame.x.mask(frame.index == 0), second=frame.x.mask(frame.index == 1))
    with pytest.raises(jg.ModelError, match="different rows"):
        jg.compare({name: build_fit(f"y ~ {name}", frame) for name in ("first", "second")})
    reset = frame.dropna(subset="first").reset_index(drop=True)
    check_comparable(
        {"a": get_observations("y ~ first", "logit", frame), "b": get_observations("y ~ x", "logit", reset)}
    )


def test_compare_accepts_other_families_and_codings_of_one_outcome():
    recoded = DATA.assign(grade=DATA.grade.astype(str))
    groups = [
        [("age ~ x", "gaussian"), ("age ~ kind", "student"), ("age ~ x", "tobit")],
        [("grade ~ x", "ordered_logit"), ("grade ~ x", "softmax", recoded)],
        [("y ~ x", "probit"), ("p(y, n) ~ x", "logit", DATA.assign(n=1))],
    ]
    for group in groups:
        check_comparable({str(index): get_observations(*arguments) for index, arguments in enumerate(group)})


class UnnormalizedNormal(dist.Normal):
    def log_prob(self, value):
        return -jnp.square(value) / 2


class NormalizedNormal(dist.Normal):
    pass


def estimate_evidence(sample_mean, **options):
    def define_model():
        numpyro.sample("y", dist.Normal(sample_mean()), obs=1.0)

    return build_posterior(jg.Model(define_model), m=0.5 + 0.5**0.5 * NOISE).log_evidence(**options).estimate


def sample_with_factor():
    m = numpyro.sample("m", dist.Normal())
    numpyro.factor("extra", 0 * m - 2.0)
    return m


def apply_identity_transform(distribution):
    return dist.TransformedDistribution(distribution, dist.transforms.AffineTransform(0.0, 1.0))


@pytest.mark.parametrize(
    ("sample_mean", "message"),
    [
        (lambda: numpyro.sample("m", dist.Normal().mask(False)), "masked or scaled"),
        (numpyro.handlers.scale(lambda: numpyro.sample("m", dist.Normal()), 0.5), "masked or scaled"),
        (lambda: numpyro.sample("m", UnnormalizedNormal()), "does not integrate to 1"),
        (lambda: numpyro.sample("m", apply_identity_transform(jg.priors.flat)), "does not integrate to 1"),
        (lambda: numpyro.sample("m", apply_identity_transform(dist.Normal().mask(False))), "does not integrate to 1"),
        (sample_with_factor, r"likelihood_factors=\['extra'\]"),
    ],
)
def test_the_evidence_needs_a_normalized_prior(sample_mean, message):
    with pytest.raises(jg.ModelError, match=message):
        estimate_evidence(sample_mean)


def test_the_evidence_accepts_normalized_custom_priors_and_declared_factors():
    expected = stats.norm.logpdf(1, scale=2**0.5)
    assert estimate_evidence(lambda: numpyro.sample("m", NormalizedNormal())) == pytest.approx(expected, abs=0.01)
    mixture = dist.MixtureSameFamily(
        dist.Categorical(np.array([0.5, 0.5])), dist.Normal(*np.array([[0, 50], [1, 1e-3]]))
    )
    assert estimate_evidence(lambda: numpyro.sample("m", mixture)) == pytest.approx(expected - np.log(2), abs=0.01)
    assert estimate_evidence(sample_with_factor, likelihood_factors="extra") == pytest.approx(expected - 2, abs=0.01)
