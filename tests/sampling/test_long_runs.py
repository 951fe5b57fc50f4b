"""Thinning, running statistics, checkpoints and Ctrl-C."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.signal import lfilter
from support import (
    SCALAR_LOGIT_MOMENTS,
    assert_moments,
    build_scalar_model,
    fit_regression,
    make_survey,
    sample_posterior,
)

import jaxgibbs as jg
from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.sampling import fitting, segments, stages
from jaxgibbs.sampling.devices import Devices

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")
RUN_OPTIONS = {"chains": 8, "warmup": 80}


def multilevel_model(x, group, y):
    beta = numpyro.sample("beta", dist.Normal(1.0, 2.5).expand([2]))
    sd = numpyro.sample("sd", dist.HalfNormal(2.0))
    eta = beta[0] + beta[1] * x + numpyro.sample("u", dist.Normal(0.0, sd).expand([40]))[group]
    numpyro.deterministic("odds", jnp.exp(beta[1]))
    numpyro.deterministic("eta", eta)
    numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)


def build_rare_event_model(flipped_count=0):
    """Return a model whose block adds an HMC kernel during warm-up, which changes the shape of its state."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=2100)
    group = rng.integers(40, size=2100)
    y = rng.logistic(-3 + x + rng.normal(size=40)[group]) > 0
    return jg.Model(multilevel_model, x, group, y ^ (np.arange(2100) < flipped_count))


@pytest.fixture(scope="module")
def plan():
    return jg.plan(build_rare_event_model())


@pytest.fixture(scope="module")
def reference(plan):
    return sample_posterior(plan, draws=900, keep=["beta", "sd", "u", "odds"], **RUN_OPTIONS)


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_SECONDS", 0.003)


@pytest.mark.thorough
@ignore_convergence_warning
def test_asynchronous_copies_store_the_same_draws(plan, reference, monkeypatch):
    first = sample_posterior(plan, draws=5, keep="u", **RUN_OPTIONS)
    monkeypatch.setattr(Devices, "is_cpu", False)
    extended = first.extend(895, progress=False)
    np.testing.assert_array_equal(extended["u"], reference["u"])
    np.testing.assert_allclose(extended.summary("sd")["mean"], reference["sd"].mean(dtype=float))


@pytest.mark.thorough
@ignore_convergence_warning
def test_thinning_keeps_every_nth_draw(plan, reference, short_segments):
    for thin in 3, 100:
        thinned = sample_posterior(plan, draws=600 // thin, thin=thin, keep="u", **RUN_OPTIONS).extend(
            300 // thin, progress=False
        )
        np.testing.assert_array_equal(thinned["u"], reference["u"][:, thin - 1 :: thin])
    assert "9 draws, 100 sweeps apart" in repr(thinned)


@pytest.mark.thorough
def test_running_statistics_match_the_summary_of_stored_draws(plan, reference):
    summarized = sample_posterior(plan, draws=600, keep=[], **RUN_OPTIONS).extend(300, progress=False)
    actual = summarized.summary()
    expected = reference.summary()
    assert not summarized.draws and (summarized.chain_count, summarized.draw_count) == (8, 900)
    assert list(actual.index) == list(expected.index) and list(actual.columns) == list(expected.columns)
    pd.testing.assert_frame_equal(actual[["mean", "sd"]], expected[["mean", "sd"]], rtol=1e-8)
    for bound in "2.5%", "97.5%":
        assert np.all(np.abs(actual[bound] - expected[bound]) < 0.04 * expected.sd)
    assert 0.75 < np.median(actual.mcse_mean / expected.mcse_mean) < 1.3
    np.testing.assert_allclose(actual.r_hat, expected.r_hat, atol=0.005)
    with pytest.raises(KeyError, match="not stored"):
        summarized["sd"]
    with pytest.raises(jg.ModelError, match="keep= left out beta, sd, u"):
        summarized.predict()


@pytest.mark.thorough
@ignore_convergence_warning
def test_a_large_deterministic_site_is_summarized_only_if_named(plan, reference):
    with pytest.raises(KeyError, match="not a site"):
        reference.summary("eta")
    posterior = sample_posterior(plan, draws=30, keep=["beta", "u"], summarise="eta", **RUN_OPTIONS)
    x, group, _ = plan.model.args
    beta = posterior["beta"].mean((0, 1))
    u = posterior["u"].mean((0, 1))
    np.testing.assert_allclose(posterior.summary("eta")["mean"], beta[0] + beta[1] * x + u[group], atol=1e-4)


@pytest.mark.parametrize(("chain_count", "draw_count"), [(1, 40_000), (5, 9001), (300, 600)])
def test_running_statistics_of_an_autoregression(chain_count, draw_count):
    rng = np.random.default_rng(0)
    rho = 0.6
    x = lfilter([(1 - rho**2) ** 0.5], [1, -rho], rng.normal(size=(chain_count, draw_count + 50, 30)), axis=1)[:, 50:]
    x = 1e3 + 0.01 * x
    statistics = RunningStatistics.from_pilot_draws(x[:, :128])
    for part in np.split(x, [1, 7, 500], axis=1):
        statistics = statistics.add_draws(part)
    actual = statistics.compute_diagnostics()
    ess = chain_count * draw_count * (1 - rho) / (1 + rho)
    np.testing.assert_allclose(np.median(actual.ess_bulk), ess, rtol=0.12)
    np.testing.assert_allclose(np.median(statistics.compute_mcse_mean()), 0.01 / ess**0.5, rtol=0.06)
    np.testing.assert_allclose(statistics.compute_quantile(0.9), np.quantile(x, 0.9, (0, 1)), atol=1e-4, rtol=0)
    assert actual.r_hat.max() < 1.01


@pytest.mark.thorough
def test_convergence_is_checked_without_stored_draws():
    table = sample_posterior(build_scalar_model(), keep=[]).summary()
    assert abs(table["mean"].item() - SCALAR_LOGIT_MOMENTS[0]) < 4 * table.mcse_mean.item() < 0.1
    slowly_mixing_model = build_scalar_model(prior=dist.Normal(0.0, 10.0), y=np.arange(10_000) == 0)
    for chain_count, draw_count, diagnostic in (8, 200, "R-hat"), (4096, 4, "nested R-hat"):
        with pytest.warns(jg.ConvergenceWarning, match=rf"b \({diagnostic}"):
            sample_posterior(
                slowly_mixing_model, chains=chain_count, warmup=5, draws=draw_count, moves="gibbs", keep=[]
            )


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:invalid value")
def test_running_statistics_of_discrete_constant_and_infinite_sites():
    def define_model():
        k = numpyro.sample("k", dist.DiscreteUniform(3, 5))
        b = numpyro.sample("b", dist.Normal(1.0, 2.0))
        numpyro.sample("empty", dist.Normal().expand([0]))
        numpyro.deterministic("fixed", jnp.array([0.7, -np.inf]) + 0 * k)
        numpyro.deterministic("seldom infinite", jnp.where(b > 6, np.inf, b))
        numpyro.deterministic("spike", jnp.where(b > 6, 1e5 * b, 0))
        numpyro.deterministic("two values", (b > 1) * 1000)

    plan = jg.plan(jg.Model(define_model))
    with warnings.catch_warnings(action="ignore", category=jg.ConvergenceWarning):
        expected = sample_posterior(plan, draws=200).summary()
    actual = sample_posterior(plan, draws=200, keep=[]).summary().loc[expected.index]
    np.testing.assert_allclose(actual[["mean", "sd"]], expected[["mean", "sd"]], rtol=1e-6, atol=1e-9)
    is_finite = expected.index != "fixed[1]"
    np.testing.assert_allclose(actual.iloc[is_finite, 2:4], expected.iloc[is_finite, 2:4], atol=0.05)


def test_running_statistics_are_saved_and_extended(tmp_path):
    posterior = sample_posterior(build_scalar_model(), keep=[], thin=2, draws=100)
    posterior.save(path := tmp_path / "fit.nc")
    loaded = jg.load(path, model=build_scalar_model())
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    longer = loaded.extend(100, progress=False)
    assert (longer.draw_count, longer.thin) == (200, 2)
    assert abs(longer.summary()["mean"].item() - SCALAR_LOGIT_MOMENTS[0]) < 0.02


def schedule_interrupt(monkeypatch, segment_count, stage_draw_count):
    """Raise KeyboardInterrupt once, after `segment_count` segments of stages that make `stage_draw_count` draws."""
    add_segment = stages.Stage._add_segment
    counter = itertools.count(1)

    def add_segment_or_interrupt(stage, segment):
        if stage.draw_count == stage_draw_count and next(counter) == segment_count:
            raise KeyboardInterrupt  # A background job would ignore a real SIGINT.
        add_segment(stage, segment)

    monkeypatch.setattr(stages.Stage, "_add_segment", add_segment_or_interrupt)


@pytest.mark.thorough
def test_ctrl_c_returns_the_draws_so_far(plan, reference, monkeypatch, short_segments):
    schedule_interrupt(monkeypatch, segment_count=5, stage_draw_count=900)
    with pytest.warns(jg.ConvergenceWarning, match="Interrupted after"):
        interrupted = sample_posterior(plan, draws=900, keep="u", **RUN_OPTIONS)
    assert 0 < interrupted.draw_count < 900
    extended = interrupted.extend(900 - interrupted.draw_count, progress=False)
    np.testing.assert_array_equal(extended["u"], reference["u"])
    np.testing.assert_allclose(extended.summary("sd")["mean"], reference["sd"].mean(dtype=float))


@pytest.mark.thorough
def test_ctrl_c_in_warm_up_is_raised_and_the_checkpoint_resumes(plan, reference, monkeypatch, short_segments, tmp_path):
    schedule_interrupt(monkeypatch, segment_count=3, stage_draw_count=40)
    with pytest.raises(KeyboardInterrupt):
        sample_posterior(plan, draws=900, keep="u", checkpoint=tmp_path, **RUN_OPTIONS)
    assert 0 < np.load(tmp_path / "warmup-40.npz")["ends"][-1] < 40
    np.testing.assert_array_equal(
        sample_posterior(plan, draws=900, keep="u", checkpoint=tmp_path, **RUN_OPTIONS)["u"], reference["u"]
    )


@pytest.mark.thorough
def test_a_killed_run_resumes_to_the_same_draws(plan, reference, tmp_path, monkeypatch):
    directory = tmp_path / "a new" / "directory"
    code = (
        "import sys; from sampling.test_long_runs import *; segments._SEGMENT_SECONDS = 0.01;"
        "sample_posterior(build_rare_event_model(), draws=10**5, keep='u', checkpoint=sys.argv[1], checkpoint_every=0,"
        " **RUN_OPTIONS)"
    )
    with subprocess.Popen([sys.executable, "-c", code, directory], cwd=Path(__file__).parents[1]) as process:
        while process.poll() is None and len(list(directory.glob("draws-0.*-*"))) < 3:
            time.sleep(0.005)
        process.kill()
    saved_count = int(np.load(directory / "draws-0.npz")["ends"][-1])
    assert process.returncode == -signal.SIGKILL and 0 < saved_count < 900

    add_segment = stages.Stage._add_segment
    segment_lengths = []

    def record_segment(stage, segment):
        if stage.store:
            segment_lengths.append(segment.draw_count)
        add_segment(stage, segment)

    monkeypatch.setattr(stages.Stage, "_add_segment", record_segment)
    for expected_draw_count in 900 - saved_count, 0:
        segment_lengths.clear()
        resumed = sample_posterior(plan, draws=900, keep="u", checkpoint=directory, **RUN_OPTIONS)
        np.testing.assert_array_equal(resumed["u"], reference["u"])
        np.testing.assert_allclose(resumed.summary("sd")["sd"], reference["sd"].std(ddof=1, dtype=float))
        assert sum(segment_lengths) == expected_draw_count


@pytest.mark.thorough
@ignore_convergence_warning
def test_a_checkpoint_rejects_other_runs_and_corrupt_files(plan, tmp_path):
    options = {"draws": 20, "keep": "u", "checkpoint": tmp_path, **RUN_OPTIONS}
    sample_posterior(plan, **options)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change, message in (
        ({"seed": 1}, "another seed"),
        ({"thin": 2}, "thin = 1, not 2"),
        ({"draws": 10}, "more draws than"),
    ):
        with pytest.raises(jg.ModelError, match=message):
            sample_posterior(plan, **options | change)
    with pytest.raises(jg.ModelError, match="another model"):
        sample_posterior(build_rare_event_model(flipped_count=1), **options)
    assert original_contents == {path: path.read_bytes() for path in tmp_path.iterdir()}

    for name in "draws-0.0-20.npz", "warmup-10.npz", "jaxgibbs-run.json":
        (tmp_path / name).write_bytes(original_contents[tmp_path / name][:-9])
        with pytest.raises(jg.ModelError, match=f"{name} is corrupt"):
            sample_posterior(plan, **options)
    (tmp_path / "jaxgibbs-run.json").unlink()
    with pytest.raises(jg.ModelError, match="something other than a checkpoint"):
        sample_posterior(plan, **options)


@pytest.mark.thorough
@ignore_convergence_warning
def test_a_checkpoint_detects_changed_user_updates_and_deterministic_sites(tmp_path):
    def build_plan(shape=2.0, index=0):
        def define_model():
            numpyro.deterministic("selected", 1e-6 * numpyro.sample("p", dist.Beta(1.0, 1.0).expand([2]))[index])

        model = jg.Model(define_model)
        return jg.plan(model, use=[jg.updates.conditional(model, "p", lambda *_: dist.Beta(shape, np.ones(2)))])

    for _ in range(2):
        sample_posterior(build_plan(), draws=4, checkpoint=tmp_path, **RUN_OPTIONS)
    for other_plan in build_plan(shape=40.0), build_plan(index=1):
        with pytest.raises(jg.ModelError, match="another model"):
            sample_posterior(other_plan, draws=4, checkpoint=tmp_path, **RUN_OPTIONS)


def test_a_run_of_adaptive_length_resumes(tmp_path):
    model = build_scalar_model(prior=dist.Normal(0.0, 10.0), y=np.arange(100) < 2)
    options = {"chains": 8, "moves": "gibbs"}
    expected = sample_posterior(model, checkpoint=tmp_path, **options)
    _, *later = sorted(tmp_path.glob("draws-?.npz"))
    later[-1].unlink()
    np.testing.assert_array_equal(sample_posterior(model, checkpoint=tmp_path, **options)["b"], expected["b"])


@pytest.mark.thorough
def test_checkpoint_format_1_resumes_under_other_tuning(tmp_path):
    """The tuning may differ on another machine or in a later release."""
    directory = Path(shutil.copytree(Path(__file__).parents[1] / "saved" / "checkpoint-1", tmp_path / "run"))
    header = json.loads((directory / "jaxgibbs-run.json").read_text())
    (directory / "jaxgibbs-run.json").write_text(json.dumps(header | {"releases": []}))
    np.savez(directory / "draws-0.npz", **dict(np.load(directory / "draws-0.npz")) | {"tuning": "other"})
    resumed = sample_posterior(build_scalar_model(), chains=8, warmup=10, draws=1000, checkpoint=directory)
    np.testing.assert_array_equal(resumed["b"][:, :20], np.load(directory / "draws-0.0-20.npz")["kept0"])
    assert_moments(resumed["b"], *SCALAR_LOGIT_MOMENTS)


@pytest.mark.thorough
def test_regress_accepts_thin_and_checkpoint(tmp_path):
    first, second = (fit_regression("y ~ x", make_survey(), thin=2, checkpoint=tmp_path) for _ in range(2))
    assert first.posterior.thin == 2 and (tmp_path / "draws-0.npz").exists()
    np.testing.assert_array_equal(first["x"], second["x"])


def test_a_checkpoint_resumes_where_the_default_number_of_chains_differs(tmp_path, monkeypatch):
    expected = sample_posterior(build_scalar_model(), checkpoint=tmp_path)
    monkeypatch.setattr(fitting, "choose_chain_count", lambda *_, **__: expected.chain_count // 2)
    np.testing.assert_array_equal(sample_posterior(build_scalar_model(), checkpoint=tmp_path)["b"], expected["b"])
