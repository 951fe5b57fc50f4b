"""`Posterior.predict`: validation of new arguments, per-row latent sites, snapshots and compilation."""

import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special
from support import make_survey, mark_slow_after
from synthetic_posteriors import build_fit, build_posterior

import jaxgibbs as jg
from jaxgibbs.compiler import disk_cache
from jaxgibbs.model import copying

X = np.linspace(-1, 1, 6)
GROUP_MEANS = np.array([-5.0, 0, 5])
global_group = np.arange(3)


def define_groups(group, y=None):
    u = numpyro.sample("u", dist.Normal(0, 10).expand([3]))
    numpyro.sample("y", dist.Normal(u[group], 1e-3), obs=y)


def get_mean(posterior, *args, site="y", **options):
    return posterior.predict(*args, **options)[site].mean((0, 1))


@pytest.mark.thorough
@pytest.mark.parametrize("index", [3, 99, -7, 2**32 + 1])
def test_an_index_out_of_range_is_rejected(index):
    posterior = build_posterior(jg.Model(define_groups, np.arange(3), GROUP_MEANS), u=GROUP_MEANS)
    with pytest.raises(jg.ModelError, match=f"index {index}, but u has 3 entries|overflow 32 bits"):
        posterior.predict(np.array([0, 1, index]))
    np.testing.assert_allclose(get_mean(posterior, np.array([2, 0, 1])), [5, -5, 0], atol=0.01)


class GroupModel:
    def __init__(self, group):
        self.group = group

    def __call__(self):
        define_groups(self.group, GROUP_MEANS)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Uncopyable:
    def __copy__(self):
        raise TypeError("not copyable")


def test_an_argument_that_cannot_be_copied_is_shared():
    model = jg.Model(
        lambda data, _: define_groups(data.group, GROUP_MEANS), AttributeDict(group=np.arange(3)), Uncopyable()
    )
    np.testing.assert_allclose(get_mean(build_posterior(model, u=GROUP_MEANS)), GROUP_MEANS, atol=0.01)


MODEL_BUILDERS = {
    "argument": lambda group: jg.Model(define_groups, group, y=GROUP_MEANS),
    "dict": lambda group: jg.Model(lambda data: define_groups(**data), {"group": group, "y": GROUP_MEANS}),
    "frame": lambda group: jg.Model(
        lambda data: define_groups(data.group.to_numpy(), GROUP_MEANS), pd.DataFrame({"group": group}, copy=False)
    ),
    "closure": lambda group: jg.Model(lambda: define_groups(group, GROUP_MEANS)),
    "default": lambda group: jg.Model(lambda group=group: define_groups(group, GROUP_MEANS)),
    "partial": lambda group: jg.Model(functools.partial(define_groups, group, y=GROUP_MEANS)),
    "object": lambda group: jg.Model(GroupModel(group)),
    "method": lambda group: jg.Model(GroupModel(group).__call__),
    "handler": lambda group: jg.Model(numpyro.handlers.scale(GroupModel(group), 1.0)),
}


@pytest.mark.parametrize("kind", MODEL_BUILDERS)
def test_predict_uses_the_fitted_data_after_they_are_mutated(kind):
    group = np.arange(3)
    posterior = build_posterior(jg.plan(MODEL_BUILDERS[kind](group)), u=GROUP_MEANS)
    group[:] = 0
    np.testing.assert_allclose(get_mean(posterior), GROUP_MEANS, atol=0.01)


def test_new_arguments_are_combined_with_the_fitted_global_variables(monkeypatch):
    model = jg.Model(lambda rows, y=None: define_groups(global_group[rows], y), np.arange(3), GROUP_MEANS)
    posterior = build_posterior(model, u=GROUP_MEANS)
    monkeypatch.setitem(globals(), "global_group", np.zeros(3, int))
    np.testing.assert_allclose(get_mean(posterior, np.array([2, 1])), [5, 0], atol=0.01)


def test_a_change_to_data_that_were_not_copied_is_rejected(monkeypatch):
    monkeypatch.setattr(copying, "_MAX_COPIED_BYTES", 0)
    settings = types.ModuleType("settings")
    settings.group = np.arange(3)
    for model in jg.Model(define_groups, settings.group, GROUP_MEANS), jg.Model(lambda: define_groups(settings.group)):
        settings.group[:] = np.arange(3)
        posterior = build_posterior(model)
        settings.group[:] = 0
        with pytest.raises(jg.ModelError, match="changed after the fit"):
            posterior.predict()


def define_occupancy(x, y=None):
    z = numpyro.sample("z", dist.Bernoulli(logits=numpyro.sample("b", dist.Normal()) * x))
    numpyro.sample("y", dist.Bernoulli(probs=z[:, None] * np.full(2, 0.5)), obs=y)


@pytest.mark.thorough
def test_per_row_sites_are_resampled_or_reused_only_on_request():
    model = jg.Model(define_occupancy, X, np.ones((6, 2), int))
    posterior = build_posterior(model, draw_shape=(4, 500), b=1.0, z=1)
    for x in X - 2, np.full(9, -2.0):
        with pytest.raises(jg.ModelError, match=r"resample=\['z'\]"):
            posterior.predict(x)
        predicted = posterior.predict(x, resample=["z"])
        np.testing.assert_allclose(predicted["z"].mean((0, 1)), special.expit(x), atol=0.04)
        assert predicted["y"].mean() == pytest.approx(special.expit(x).mean() / 2, abs=0.01)
    for args, options in ((), {}), ((X.copy(),), {}), ((X - 2,), {"reuse": "z"}):
        assert get_mean(posterior, *args, **options).mean() == pytest.approx(0.5, abs=0.02)
    assert get_mean(posterior, resample="z").mean() == pytest.approx(0.25, abs=0.02)
    for options, message in ({"resample": "w"}, "w is not a latent"), ({"resample": "z", "reuse": "z"}, "in both"):
        with pytest.raises(jg.ModelError, match=message):
            posterior.predict(**options)


def sample_noise(size):
    return numpyro.sample("e", dist.Normal().expand([size]))


ROW_EFFECTS = {
    "additive": lambda x: x + sample_noise(len(x)),
    "fixed size": lambda x: x + sample_noise(6),
    "random walk": lambda x: x + jnp.pad(jnp.cumsum(sample_noise(5)), (1, 0)),
    "gaussian process": lambda x: np.linalg.cholesky(np.exp(-np.abs(x[:, None] - x))) @ sample_noise(len(x)),
    "row index": lambda x: x + sample_noise(len(x))[np.arange(len(x))],
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", mark_slow_after(3, ROW_EFFECTS))
def test_a_per_row_site_is_detected_however_it_is_written(kind):
    def define_model(data, y=None):
        mean = numpyro.sample("b", dist.Normal()) + ROW_EFFECTS[kind](data["x"].to_numpy())
        numpyro.sample("y", dist.Normal(mean), obs=y)

    posterior = build_posterior(jg.Model(define_model, pd.DataFrame({"x": X}), X))
    with pytest.raises(jg.ModelError, match=r"resample=\['e'\] for new units, or reuse=\['e'\]"):
        posterior.predict(pd.DataFrame({"x": 2 * X}))
    assert posterior.predict(pd.DataFrame({"x": X}))["y"].shape == (2, 8, 6)


def test_coefficients_and_group_effects_are_not_per_row_sites():
    def define_model(design, group, group_covariate, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1 / design.std(0)))
        u = numpyro.sample("u", dist.Normal(group_covariate))
        numpyro.sample("y", dist.Normal(design @ b + u[group], 1e-3), obs=y)

    posterior = build_posterior(
        jg.Model(define_model, np.eye(4), np.array([0, 1, 2, 2]), np.ones(3), X[:4]), b=1, u=X[:3]
    )
    group = np.array([2, 1, 0, 0])
    np.testing.assert_allclose(get_mean(posterior, 2 * np.eye(4), group, np.ones(3)), 2 + X[group], atol=0.01)
    with pytest.raises(jg.ModelError, match=r"resample=\['u'\]"):
        posterior.predict(np.eye(4), group, np.zeros(3))


@pytest.mark.thorough
def test_resampling_a_site_resamples_its_descendants():
    def define_model():
        child = numpyro.sample("child", dist.Normal(numpyro.sample("parent", dist.Normal(7.0, 1e-3)), 1e-3))
        numpyro.sample("y", dist.Normal(child, 1e-3), obs=0.0)

    assert get_mean(build_posterior(jg.Model(define_model)), resample="parent") == pytest.approx(7, abs=0.01)


def test_a_site_that_the_new_arguments_observe_takes_their_value():
    def define_model(x=None, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(), obs=x), 1e-3), obs=y)

    assert get_mean(build_posterior(jg.Model(define_model, y=1.0), x=1.0), 4.0) == pytest.approx(4, abs=0.01)


@pytest.mark.thorough
def test_a_scan_forecasts_from_the_fitted_states():
    def define_model(inputs, y=None):
        def step(state, x):
            state = numpyro.sample("state", dist.Normal(state + x, 1e-3))
            return state, state

        numpyro.sample("y", dist.Normal(scan(step, 0.0, inputs)[1], 1e-3), obs=y)

    posterior = build_posterior(jg.Model(define_model, np.ones(3), GROUP_MEANS), state=GROUP_MEANS)
    np.testing.assert_allclose(get_mean(posterior, np.ones(5)), [-5, 0, 5, 6, 7], atol=0.01)
    np.testing.assert_allclose(get_mean(posterior, np.ones(5), resample="state"), [1, 2, 3, 4, 5], atol=0.01)


@pytest.mark.thorough
def test_obs_mask_gives_new_draws_and_new_imputations():
    def define_model(x, y):
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", len(x)):
            x = numpyro.sample("x", dist.Normal(3, 1e-3), obs=x, obs_mask=~np.isnan(x))
            numpyro.sample("y", dist.Normal(b * x, 1e-3), obs=y, obs_mask=~np.isnan(y))

    fitted = jg.Model(define_model, np.array([1, np.nan, 2]), np.array([9, 9, np.nan]))
    posterior = build_posterior(fitted, b=2.0, x_unobserved=-1.0)
    np.testing.assert_allclose(get_mean(posterior), [2, -2, 4], atol=0.01)
    for x in np.array([np.nan, 0, 1]), np.array([np.nan, 0]):
        np.testing.assert_allclose(get_mean(posterior, x, x * np.nan), [6, 0, 2][: len(x)], atol=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("likelihood", "x"),
    [
        (lambda eta: dist.Bernoulli(logits=eta), np.nan),
        (lambda eta: dist.Categorical(logits=eta[:, None] * np.arange(3)), np.nan),
        (dist.Bernoulli, 1.5),
        pytest.param(dist.Poisson, -1.0, marks=pytest.mark.slow),
    ],
)
def test_an_invalid_parameter_is_rejected_unless_it_is_masked(likelihood, x):
    def define_model(x, y=None, mask=True):
        numpyro.sample("y", likelihood(numpyro.sample("b", dist.Uniform()) * x).mask(mask), obs=y)

    posterior = build_posterior(jg.Model(define_model, np.ones(2), np.ones(2, int)), b=0.9)
    with pytest.raises(jg.ModelError, match="distribution of y has a parameter that is NaN or out of range"):
        posterior.predict(np.array([0, x]))
    assert list(np.isnan(get_mean(posterior, np.array([0, x]), mask=np.array([True, False])))) == [False, True]


def test_repeated_predictions_compile_once_and_release_their_arguments(compilations):
    @jax.custom_jvp
    def multiply_by_two(x):
        return 2 * x

    multiply_by_two.defjvps(lambda tangent, *_: 2 * tangent)

    def define_model(x, shift, y=None):
        numpyro.sample(
            "y", dist.Normal(multiply_by_two(numpyro.sample("b", dist.Normal()) * jnp.exp(x)) + shift, 1e-3), obs=y
        )

    posterior = build_posterior(jg.Model(define_model, X, 0.0, X), b=1.0)
    posterior.predict(X, 0.0)
    compilations.clear()
    for shift in 1.0, 2.5, 0.123:
        x = X * shift
        np.testing.assert_allclose(get_mean(posterior, x, shift, seed=3), 2 * np.exp(x) + shift, atol=0.01)
    assert not compilations
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_fit_compiles_once_for_similar_frames(compilations):
    frame = make_survey()
    fitted = build_fit("y ~ x + (1 | town)", frame, b=1.0)
    fitted.predict(frame[:3].assign(town="new"))
    compilations.clear()
    for row_count in 1, 7, 40:
        rows = frame[:row_count].assign(town=[f"new {i}" for i in range(row_count)])
        np.testing.assert_allclose(fitted.predict(rows)["mean"], special.expit(rows.x - frame.x.mean()), rtol=1e-5)
    assert not compilations


@pytest.mark.parametrize(
    "predict",
    [
        lambda fit: fit.posterior.predict()["y"],
        lambda fit: fit.predict_draws({"x": 1.0, "town": "new"}),
        lambda fit: fit.marginal_effects(),
    ],
    ids=["posterior", "new level", "marginal effects"],
)
def test_predictions_of_a_new_fit_load_from_the_disk_cache(predict, compilations, monkeypatch, tmp_path):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path))
    monkeypatch.delenv(disk_cache.DISABLE_VARIABLE)
    predictions = []
    for _ in range(2):
        jax.clear_caches()
        fitted = build_fit("y ~ x + (1 | town)", make_survey(), b=1.0)
        compilations.clear()
        predictions.append(predict(fitted))
    assert not compilations
    np.testing.assert_array_equal(*predictions)


def test_predict_treats_parameters_and_pytrees_as_the_fit_does():
    def define_model():
        shift = numpyro.param("shift", lambda key: jax.random.normal(key))
        numpyro.deterministic("parts", {"shift": shift, "none": None})
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) + shift), obs=0.0)

    posterior = build_posterior(jg.Model(define_model))
    shifts = posterior.predict()["parts.shift"]
    expected = -(shifts**2) / 2 - np.log(2 * np.pi) / 2
    np.testing.assert_allclose(posterior.log_likelihood()["y"], expected, rtol=1e-5)
