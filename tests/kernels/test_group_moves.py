"""The scale move and the shift of a Gaussian block with `moves="gibbs"`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import assert_moments, compute_grid_moments, mark_thorough_after, sample_posterior

import jaxgibbs as jg
from jaxgibbs.diagnostics.stored_draws import compute_diagnostics
from jaxgibbs.kernels.gaussian import group_moves

LOG_CDFS = {"logit": special.log_expit, "probit": special.log_ndtr}
MOVE_TYPES = {"logit": group_moves.ShiftMove, "probit": group_moves.ScaleMove}
PRIOR_MEAN = np.array([-1.0, 2.0])


def simulate_data(link, row_count, intercept=-3.0, slope=3.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    noise = rng.logistic(size=row_count) if link == "logit" else rng.normal(size=row_count)
    return x, (intercept + slope * x + noise > 0).astype(int)


def build_model(link, x, y, prior=None, offset=0.0, weights=1.0, mask=True):
    def define_model():
        b = numpyro.sample("b", prior or dist.Normal(PRIOR_MEAN, 2.5))
        eta = b[0] + b[1] * x + offset
        likelihood = dist.Bernoulli(logits=eta) if link == "logit" else jg.Probit(eta)
        with numpyro.handlers.scale(scale=weights):
            numpyro.sample("y", likelihood.mask(mask), obs=y)

    return jg.Model(define_model)


def get_group_move(model, moves="gibbs"):
    return jg.plan(model).updates[0].restrict_kernels(moves).group_move


@pytest.mark.parametrize(
    ("link", "variant"),
    mark_thorough_after(1, [(link, x) for x in ("offset", "pooled", "Student-t") for link in ("probit", "logit")]),
)
def test_posterior_matches_quadrature(link, variant):
    x, y = simulate_data(link, 150)
    options = {"offset": 0.0, "weights": 1.0, "mask": True}
    prior = None
    reference_prior = stats.norm(PRIOR_MEAN, 2.5)
    if variant == "offset":
        options |= {"offset": 0.3 * np.cos(np.arange(150)) - 0.5, "mask": np.arange(150) % 10 > 0}
    elif variant == "pooled":
        x = np.round(2 * x) / 2
        options["weights"] = 1.0 + np.arange(150) % 3
    else:
        prior = dist.StudentT(4.0, PRIOR_MEAN, 1.5)
        reference_prior = stats.t(4, PRIOR_MEAN, 1.5)
    model = build_model(link, x, y, prior, **options)
    assert isinstance(get_group_move(model), MOVE_TYPES[link])

    def compute_log_density(intercept, slope):
        eta = intercept[..., None] + slope[..., None] * x + options["offset"]
        rows = options["weights"] * options["mask"] * LOG_CDFS[link]((2 * y - 1) * eta)
        return rows.sum(-1) + reference_prior.logpdf(np.stack([intercept, slope], -1)).sum(-1)

    moments = compute_grid_moments(compute_log_density, np.linspace(-11, 0, 140), np.linspace(0, 11, 140))
    assert_moments(sample_posterior(model, moves="gibbs", chains=16, draws=4000)["b"], *moments)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
@pytest.mark.parametrize(("link", "intercept", "slope"), [("logit", -6.0, 2.7), ("probit", -3.0, 1.4)])
def test_move_is_accurate_and_raises_the_ess_on_multiple_tiles(link, intercept, slope, monkeypatch):
    x, y = simulate_data(link, 5000, intercept, slope)

    def compute_log_density(intercept, slope):
        rows = LOG_CDFS[link]((2 * y - 1) * (intercept[..., None] + slope[..., None] * x))
        return rows.sum(-1) + stats.norm(PRIOR_MEAN, 2.5).logpdf(np.stack([intercept, slope], -1)).sum(-1)

    def sample_draws():
        return sample_posterior(build_model(link, x, y), moves="gibbs", chains=16, draws=1500)["b"]

    draws = sample_draws()
    grid = np.linspace(0.65, 1.35, 51)
    assert_moments(draws, *compute_grid_moments(compute_log_density, intercept * grid, slope * grid))
    monkeypatch.setattr(group_moves, "_MIN_EIGENVALUE_RATIO", np.inf)
    ess, baseline_ess = (compute_diagnostics(np.moveaxis(x, -1, 0)).ess_bulk.min() for x in (draws, sample_draws()))
    assert ess > 3 * baseline_ess


@pytest.mark.parametrize(("dimension", "linear_coefficient"), [(3, -2.0), (3, 4.0), (5_000_000, 300.0)])
def test_scale_step_keeps_its_density_in_float32(dimension, linear_coefficient):
    """The radius s = g sqrt(curvature) has the density s^(dimension - 1) exp(linear_coefficient s - s^2 / 2)."""
    rng = np.random.default_rng(0)
    mode = (linear_coefficient + np.sqrt(linear_coefficient**2 + 4 * dimension)) / 2
    grid = np.linspace(max(1e-6, mode - 8), mode + 8, 20_001)
    log_density = (dimension - 1) * np.log(grid) + linear_coefficient * grid - grid**2 / 2
    cdf = np.cumsum(special.softmax(log_density))
    radii = np.interp(rng.random(200_000), cdf, grid)
    slopes = dimension + linear_coefficient * radii - radii**2
    sample_changes = jax.jit(jax.vmap(group_moves._sample_scale_change, (None, 0, 0, 0)))
    changes = np.asarray(sample_changes(float(dimension), slopes, radii**2, rng.uniform(1e-7, 1, (200_000, 2))), float)
    assert np.mean(changes != 0) > 0.7
    assert stats.kstest(np.interp(radii * (1 + changes), grid, cdf), "uniform").pvalue > 0.001


@pytest.mark.parametrize("link", LOG_CDFS)
def test_only_gibbs_moves_on_slow_data_get_the_move(link):
    model = build_model(link, *simulate_data(link, 150))
    assert get_group_move(model, "auto") is None
    assert str(jg.plan(model)).endswith(f'; moves="gibbs" adds {MOVE_TYPES[link].description}')
    balanced_model = build_model(link, *simulate_data(link, 150, intercept=0.0, slope=0.5))
    assert get_group_move(balanced_model) is None
    assert "adds" not in str(jg.plan(balanced_model))


def test_recentering_rebuilds_the_scale_move():
    block = jg.plan(build_model("probit", *simulate_data("probit", 150))).updates[0].restrict_kernels("gibbs")
    recentered = block.recenter_tuning({"b": np.array([-2.0, 2.0])})
    assert recentered.group_move is not block.group_move
    pivots = [x.whitened.unwhiten_position(x.group_move.pivot)["b"] for x in (block, recentered)]
    np.testing.assert_allclose(*pivots, atol=1e-4)
