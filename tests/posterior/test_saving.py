"""Saving and loading. tests/saved holds a file of each format version, which must open in every later release."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from support import (
    SCALAR_LOGIT_MOMENTS,
    Y,
    assert_moments,
    build_scalar_model,
    fit_regression,
    make_survey,
    sample_posterior,
)
from synthetic_posteriors import build_posterior

import jaxgibbs as jg
from jaxgibbs.posterior import files

DATA = make_survey()
SAVED = Path(__file__).parents[1] / "saved"
RENAMED_DATA = DATA.rename(
    columns={"income": "draw", "age": "chain", "count": "sigma", "y": "a b", "kind": "Sepal.Length"}
)
RENAMED_DATA.index += 1000
FORMULA = "x ~ I(draw/2) + draw:chain + chain + sigma + `a b` + Sepal.Length + (1 | town)"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "é fit.nc"
    priors = {"sd(town)": dist.TruncatedNormal(0.1, 2.0, low=0.0)}
    fitted = fit_regression(FORMULA, RENAMED_DATA, "gaussian", priors=priors, chains=32, draws=300)
    fitted.save(path)
    return fitted, path


@pytest.mark.thorough
def test_reserved_and_special_names_are_preserved_by_summary_export_and_save(saved):
    fitted, path = saved
    names = {"I(draw/2)", "chain", "sigma", "a b", "Sepal.Length[b]", "sigma (family)"}
    assert names < set(fitted.summary().index)
    loaded = jg.load(path)
    pd.testing.assert_frame_equal(loaded.summary(), fitted.summary())
    pd.testing.assert_frame_equal(loaded.predict(RENAMED_DATA[:4]), fitted.predict(RENAMED_DATA[:4]))
    assert list(loaded.predict().index) == list(RENAMED_DATA.index)
    assert str(loaded) == str(fitted)
    with xr.open_datatree(path) as tree:
        np.testing.assert_array_equal(tree["posterior"]["chain_"], fitted["chain"])
        assert len(tree["posterior"].data_vars) == len(fitted.summary()) + 1


@pytest.mark.thorough
def test_a_fit_predicts_and_extends_in_a_new_process(saved):
    script = "import sys, jaxgibbs; fit = jaxgibbs.load(sys.argv[1]).extend(300); fit.predict(); fit.save(sys.argv[2])"
    fitted, path = saved
    subprocess.run([sys.executable, "-c", script, path, path.with_name("longer.nc")], check=True)
    longer = jg.load(path.with_name("longer.nc"))
    np.testing.assert_array_equal(longer["sigma"][:, :300], fitted["sigma"])
    assert_moments(
        longer["sigma"][:, 300:], fitted["sigma"].mean(), fitted["sigma"].std(), fitted.summary().mcse_mean["sigma"]
    )


@pytest.mark.thorough
def test_a_posterior_extends_only_with_the_fitted_model(tmp_path):
    sample_posterior(build_scalar_model(), draws=200).save(path := tmp_path / "fit.nc")
    with pytest.raises(jg.ModelError, match="pass its model"):
        jg.load(path).extend(10)
    jg.load(path).save(path)
    with pytest.raises(jg.ModelError, match="The density of y is not the one that was saved"):
        jg.load(path, model=build_scalar_model(y=np.array([0, 0, 0, 1])))
    assert_moments(
        jg.load(path, model=build_scalar_model()).extend(200, progress=False)["b"][:, 200:], *SCALAR_LOGIT_MOMENTS
    )


def test_corrupt_foreign_and_newer_files_are_rejected(saved, tmp_path):
    fitted, saved_path = saved
    content = saved_path.read_bytes()
    path = tmp_path / "other.nc"
    offset = content.index(fitted.posterior["intercept"][0, :4].tobytes())
    for corrupt in b"", b"text", content[: len(content) // 2], content[:offset] + b"oops" + content[offset + 4 :]:
        path.write_bytes(corrupt)
        with pytest.raises(jg.ModelError, match="is corrupt"):
            jg.load(path)
    for attrs, message in ({}, "not saved by jaxgibbs"), ({"jaxgibbs_format": 99}, "format 99, .* Upgrade"):
        xr.Dataset(attrs=attrs).to_netcdf(path, engine="h5netcdf")
        with pytest.raises(jg.ModelError, match=message):
            jg.load(path)
    with pytest.raises(jg.ModelError, match="There is no file"):
        jg.load(tmp_path / "missing.nc")


def test_a_write_that_fails_partway_leaves_the_old_file_and_a_usable_fit(saved):
    resource = pytest.importorskip("resource")
    fitted, path = saved
    content = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 3, limits[1]))
    try:
        with pytest.raises(jg.ModelError, match="File too large"):
            fitted.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == content and not list(path.parent.glob(".saving*"))
    fitted.save(path)
    np.testing.assert_array_equal(jg.load(path)["sigma"], fitted["sigma"])


def test_saving_keeps_the_mode_and_follows_symbolic_links(tmp_path):
    posterior = build_posterior(build_scalar_model(), b=0.5)
    target = tmp_path / "private.nc"
    link = tmp_path / "latest.nc"
    link.symlink_to(target.name)
    posterior.save(link)
    target.chmod(0o600)
    build_posterior(build_scalar_model(), b=2.0).save(link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert jg.load(target)["b"].mean() == 2.0


def test_saving_replaces_only_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in "pipe", "loop", ".", "missing/fit.nc":
        with pytest.raises(jg.ModelError, match="Cannot write"):
            build_posterior(build_scalar_model(), b=0.5).save(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2


def test_sites_named_like_coordinates_keep_their_draws(tmp_path):
    shapes = {"b_dim_0": (), "b": (2, 3), "b_dim_1": (3,), "b_dim_0_": (), "a/b": (2,), "a_b_dim_0": (), ".": ()}

    def define_model():
        for name, shape in shapes.items():
            numpyro.sample(name, dist.Normal().expand(shape))

    rng = np.random.default_rng(0)
    posterior = build_posterior(
        jg.Model(define_model), **{name: rng.normal(size=(2, 8, *x)) for name, x in shapes.items()}
    )
    np.testing.assert_array_equal(posterior.to_arviz()["posterior"]["b_dim_0"], posterior["b_dim_0"])
    posterior.save(tmp_path / "fit.nc")
    np.testing.assert_equal(jg.load(tmp_path / "fit.nc").draws, posterior.draws)


def define_regression(x, y, family):
    predictor = numpyro.sample("b", dist.Normal()) * x
    numpyro.sample("y", dist.Bernoulli(logits=predictor) if family == "logit" else dist.Normal(predictor), obs=y)


@pytest.mark.parametrize("family", ["logit", "gaussian"])
def test_loading_detects_a_change_to_one_of_many_rows(tmp_path, family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100_000)
    x[7] = 0  # The density does not show a change to this row's binary outcome.
    y = (rng.logistic(x) > 0).astype(int) if family == "logit" else rng.normal(x)
    build_posterior(jg.Model(define_regression, x, y, family), b=0.9).save(path := tmp_path / "fit.nc")
    jg.load(path).save(path)
    with jax.enable_x64():
        assert jg.load(path, model=jg.Model(define_regression, x, y, family)).chain_count == 2
    rows = np.arange(len(x))
    swapped = np.r_[np.argmax(y), np.argmin(y)]
    changes = [
        (x, np.where(rows == 7, 1 - y, y)),
        (np.where(rows == 50_000, x + 1, x), y),
        (x, np.where(np.isin(rows, swapped), y.max() + y.min() - y, y)),
    ]
    for changed_x, changed_y in changes:
        with pytest.raises(jg.ModelError, match="The density of y is not the one that was saved"):
            jg.load(path, model=jg.Model(define_regression, changed_x, changed_y, family))


@pytest.mark.thorough
def test_a_loaded_posterior_extends_with_the_data_that_it_was_loaded_with(tmp_path):
    y = Y.copy()
    build_posterior(build_scalar_model(), b=np.zeros((32, 4))).save(tmp_path / "fit.nc")
    loaded = jg.load(tmp_path / "fit.nc", model=build_scalar_model(y=y))
    y[:] = 0
    assert_moments(loaded.extend(400, progress=False)["b"][:, 4:], *SCALAR_LOGIT_MOMENTS)


def test_a_plan_in_float64_keeps_its_precision_after_loading(tmp_path):
    with jax.enable_x64():
        plan = jg.plan(build_scalar_model(lambda b: dist.Normal(b, 1.0), dist.Normal(1e9, 10.0), 1e9 + np.arange(4.0)))
    sample_posterior(plan).save(tmp_path / "fit.nc")
    assert_moments(
        jg.load(tmp_path / "fit.nc", model=plan).extend(100, progress=False)["b"], 1e9 + 6 / 4.01, 4.01**-0.5
    )


def test_a_format_3_file_loads_and_checks_its_data():
    posterior = jg.load(SAVED / "posterior-3.nc", model=build_scalar_model())
    np.testing.assert_allclose(posterior["b"], np.linspace(-1, 2, 16).reshape(2, 8), rtol=1e-6)
    with pytest.raises(jg.ModelError, match="The density of y is not the one that was saved"):
        jg.load(SAVED / "posterior-3.nc", model=build_scalar_model(y=Y[::-1]))


def test_a_format_2_file_with_an_overwritten_site_gives_its_other_sites():
    with pytest.warns(UserWarning, match="does not hold the draws of b_dim_0"):
        posterior = jg.load(SAVED / "posterior-2-overwritten-site.nc")
    assert posterior.latents == ("b",) and list(posterior.summary().index) == ["b[0]", "b[1]"]


def test_a_format_2_file_of_large_counts_matches_its_model():
    def define_model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.LogNormal(14.0, 1.0))), obs=y)

    y = 10**6 + 100 * np.arange(20)
    assert jg.load(SAVED / "posterior-2-large-counts.nc", model=jg.Model(define_model, y)).chain_count == 2
    with pytest.raises(jg.ModelError, match="The density of y is not the one that was saved"):
        jg.load(SAVED / "posterior-2-large-counts.nc", model=jg.Model(define_model, y + 10_000))


def test_running_statistics_are_written_with_the_names_and_the_order_of_earlier_releases(tmp_path):
    expected = files.read_netcdf(SAVED / "posterior-2.nc")
    jg.load(SAVED / "posterior-2.nc").save(tmp_path / "copy.nc")
    actual = files.read_netcdf(tmp_path / "copy.nc")
    assert actual.header == expected.header
    np.testing.assert_equal(actual.arrays, expected.arrays)


def test_a_format_2_file_of_running_statistics_loads_and_extends():
    posterior = jg.load(SAVED / "posterior-2.nc", model=build_scalar_model()).extend(50, progress=False)
    assert (posterior.draw_count, posterior.thin) == (100, 2) and not posterior.draws
    np.testing.assert_allclose(posterior.summary().loc["b", ["mean", "sd"]], SCALAR_LOGIT_MOMENTS, atol=0.05)


@pytest.mark.thorough
def test_format_1_files_load_and_predict():
    fitted = jg.load(SAVED / "fit-1.nc")
    expected = np.loadtxt(SAVED / "fit-1.csv", delimiter=",")
    np.testing.assert_allclose(fitted.predict(DATA[:5]), expected, rtol=1e-4)
    assert jg.load(SAVED / "posterior-1.nc", model=build_scalar_model())["b"].shape == (4, 50)
