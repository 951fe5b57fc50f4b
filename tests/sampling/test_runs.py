"""Run lengths, seeds, extension, convergence warnings and the interface of the posterior."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import SCALAR_LOGIT_MOMENTS, Y, assert_moments, build_scalar_model, sample_posterior
from workloads import WORKLOADS

import jaxgibbs as jg
from jaxgibbs import host
from jaxgibbs.diagnostics.convergence import check_convergence
from jaxgibbs.sampling import fitting, sweep, warmup
from jaxgibbs.sampling.chain_counts import choose_chain_count
from jaxgibbs.sampling.devices import Devices

SHORT_RUN_OPTIONS = {"chains": 16, "warmup": 40, "draws": 500}
ignore_convergence_warning = pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")


def define_logit_model(X, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 2.5).expand([X.shape[1]]))
    numpyro.deterministic("odds", jnp.exp(beta[0]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def build_simulated_model(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return jg.Model(define_logit_model, rng.normal(size=(row_count, 3)), rng.integers(2, size=row_count))


@pytest.mark.thorough
def test_defaults_run_until_converged():
    posterior = sample_posterior(build_simulated_model(200))
    table = posterior.summary()
    assert list(table.index) == ["beta[0]", "beta[1]", "beta[2]", "odds"]
    assert list(table.columns) == ["mean", "sd", "2.5%", "97.5%", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"]
    assert table.r_hat.max() < 1.01 and table[["ess_bulk", "ess_tail"]].min(axis=None) > 1000
    assert set(posterior.draws) == {"beta", "odds"}
    np.testing.assert_allclose(posterior["odds"], np.exp(posterior["beta"][..., 0]), rtol=1e-5)
    assert 0 < posterior.moves["beta"]["augmented"] < 1 and "% marginal" in repr(posterior)


@pytest.mark.thorough
def test_a_slow_chain_gets_more_draws():
    model = build_scalar_model(prior=dist.Normal(0.0, 10.0), y=np.arange(100) < 2)
    posterior = sample_posterior(model, chains=8, moves="gibbs")
    assert posterior.draw_count > 250 and posterior.moves == {"b": {"augmented": 1.0}}
    assert posterior.summary().r_hat.item() < 1.01 and posterior.summary().ess_bulk.item() > 1000


@pytest.mark.thorough
@ignore_convergence_warning
@pytest.mark.parametrize(
    ("chain_count", "warmup_count", "draw_count"), [(1, 0, 1), (3, 1, 2), (7, 13, 131), (1001, 25, 5)]
)
def test_explicit_chains_warmup_and_draws_are_used(chain_count, warmup_count, draw_count):
    posterior = sample_posterior(build_simulated_model(50), chains=chain_count, warmup=warmup_count, draws=draw_count)
    assert posterior["beta"].shape == (chain_count, draw_count, 3) and posterior.warmup == warmup_count
    assert len(posterior.summary()) == 4 and np.isfinite(posterior["beta"]).all()


@pytest.mark.thorough
def test_changed_data_are_never_stale():
    y = Y.copy()
    model = build_scalar_model(y=y)
    plan = jg.plan(model)
    first = sample_posterior(model, **SHORT_RUN_OPTIONS)
    y[:] = [0, 0, 0, 1]
    assert_moments(sample_posterior(model, **SHORT_RUN_OPTIONS)["b"], -SCALAR_LOGIT_MOMENTS[0], SCALAR_LOGIT_MOMENTS[1])
    assert_moments(
        sample_posterior(build_scalar_model(y=y), **SHORT_RUN_OPTIONS)["b"],
        -SCALAR_LOGIT_MOMENTS[0],
        SCALAR_LOGIT_MOMENTS[1],
    )
    assert_moments(sample_posterior(plan, **SHORT_RUN_OPTIONS)["b"], *SCALAR_LOGIT_MOMENTS)
    assert_moments(first.extend(500, progress=False)["b"], *SCALAR_LOGIT_MOMENTS)


@pytest.mark.thorough
def test_every_kind_of_seed_gives_the_same_distinct_uncorrelated_chains():
    plan = jg.plan(build_scalar_model())
    runs = [
        sample_posterior(plan, seed=seed, chains=64, draws=1000)["b"]
        for seed in (7, jax.random.PRNGKey(7), jax.random.key(7), 8)
    ]
    np.testing.assert_array_equal(runs[0], runs[1])
    np.testing.assert_array_equal(runs[0], runs[2])
    chains = np.r_[runs[0], runs[3]]
    for lag in 0, 1:
        correlations = np.corrcoef(chains[:, lag:], chains[:, : 1000 - lag])[:128, 128:][~np.eye(128, dtype=bool)]
        assert np.abs(correlations).max() < 0.2 and abs(correlations.mean()) < 0.003


@pytest.mark.parametrize(
    "model",
    [build_simulated_model(50), build_scalar_model(lambda b: dist.Bernoulli(logits=jnp.sinh(b)))],
    ids=["block", "slice"],
)
def test_extending_equals_one_longer_run(model):
    half = sample_posterior(model, chains=8, draws=500)
    reference = sample_posterior(model, chains=8, draws=1000)
    for _ in range(2):
        longer = half.extend(draws=500, progress=False)
        for site in reference.draws:
            np.testing.assert_array_equal(longer[site], reference[site])
    assert half.draw_count == 500


@pytest.mark.thorough
def test_concurrent_groups_give_the_same_draws_as_sequential_groups():
    """Some releases of XLA computed large matrix products incorrectly, late in a long call, with all cores busy."""
    function, arguments = WORKLOADS["alzheimer_horseshoe"]()
    with pytest.warns(jg.ConvergenceWarning):
        chains = sample_posterior(jg.Model(function, *arguments), moves="gibbs", warmup=10, draws=4).resume.chains
    shared = chains.devices.put_shared(chains.shared)

    def advance_group(group):
        counts = np.int32(chains.chunk_length), np.int32(1)
        group, _ = sweep.run_chunk(shared, group, *counts, chunk_length=chains.chunk_length, devices=chains.devices)
        return np.asarray(group.values["tau"])

    with ThreadPoolExecutor(len(chains.groups)) as pool:
        np.testing.assert_array_equal(
            list(pool.map(advance_group, chains.groups)), list(map(advance_group, chains.groups))
        )


@pytest.mark.thorough
def test_many_short_chains_are_checked_with_nested_rhat():
    posterior = sample_posterior(build_scalar_model(), chains=4096, warmup=30, draws=4)
    assert posterior.summary().r_hat_nested.item() < 1.01
    assert_moments(posterior["b"], *SCALAR_LOGIT_MOMENTS)
    slowly_mixing_model = build_scalar_model(prior=dist.Normal(0.0, 10.0), y=np.arange(10_000) == 0)
    with pytest.warns(jg.ConvergenceWarning, match=r"b \(nested R-hat"):
        sample_posterior(slowly_mixing_model, chains=4096, warmup=5, draws=4, moves="gibbs")


@pytest.mark.thorough
def test_the_warning_at_max_draws_names_the_unconverged_parameters(monkeypatch):
    def define_model():
        numpyro.sample("unimodal", dist.Normal())
        numpyro.sample("y", dist.Normal((numpyro.sample("mirrored", dist.Normal(0.5, 3.0)) - 0.5) ** 2, 0.01), obs=25.0)

    monkeypatch.setattr(fitting, "MAX_DRAWS", 1000)
    monkeypatch.setattr(warmup, "MAX_WARMUP_SWEEPS", 320)
    plan = jg.plan(jg.Model(define_model), scan="random")  # A random scan gets no mode jump.
    with pytest.warns(jg.ConvergenceWarning, match=r"mirrored \(R-hat") as caught:
        posterior = sample_posterior(plan, chains=16)
    assert posterior.draw_count == 1000
    assert "unimodal" not in str(caught[0].message)
    assert caught[0].filename != fitting.__file__


@pytest.mark.thorough
def test_divergences_are_reported():
    model = build_scalar_model(lambda b: dist.Normal(jnp.where(b > 0.5, 1e4, b), 1.0), y=np.array(0.0))
    with pytest.warns(jg.ConvergenceWarning, match="divergences in b"):
        sample_posterior(jg.plan(model, use=[jg.updates.nuts(model, "b")]), chains=4, warmup=100, draws=300)


@pytest.mark.thorough
@ignore_convergence_warning
def test_the_program_does_not_grow_with_rows_or_chains():
    def get_program_size(row_count, chain_count):
        posterior = sample_posterior(build_simulated_model(row_count), chains=chain_count, warmup=0, draws=1)
        return len(posterior.resume.chains.trace_loop().lower().as_text())

    baseline_size = get_program_size(1000, 4)
    assert get_program_size(1_000_000, 4) < 1.25 * baseline_size
    assert get_program_size(1000, 4096) < 1.05 * baseline_size


@pytest.mark.thorough
def test_warm_up_sampling_and_a_refit_share_one_compilation(compilations):
    jax.clear_caches()
    sample_posterior(build_simulated_model(77, seed=1), **SHORT_RUN_OPTIONS).extend(33, progress=False)
    sample_posterior(build_simulated_model(77, seed=2), **SHORT_RUN_OPTIONS)
    assert compilations.count("jit(run_chunk)") == 1


@pytest.mark.thorough
def test_arviz_gets_every_site():
    def define_model():
        for name in "draw", "a/b", "ordinary":
            numpyro.sample(name, dist.Normal(1.0, 2.0).expand([2]))

    posterior = sample_posterior(jg.Model(define_model), chains=256, draws=20)
    tree = posterior.to_arviz()
    assert set(tree.posterior.data_vars) == {"draw_", "a_b", "ordinary"}
    np.testing.assert_array_equal(tree.posterior["draw_"], posterior["draw"])
    np.testing.assert_allclose(arviz_stats.ess(tree)["ordinary"], posterior.summary("ordinary").ess_bulk, rtol=1e-3)


@pytest.mark.thorough
def test_the_progress_bar_is_shown_only_if_enabled(capsys):
    sample_posterior(build_scalar_model(), **SHORT_RUN_OPTIONS)
    assert capsys.readouterr().err == ""
    sample_posterior(build_scalar_model(), progress=True)
    output = capsys.readouterr().err
    assert "sampling" in output and re.search(r"warm-up: .*0/40 \[.*<", output)


def test_a_run_that_stops_at_convergence_has_fewer_chains():
    plan = jg.plan(build_simulated_model(2000, seed=1))
    devices = Devices.select_local()
    counts = [choose_chain_count(plan, devices, (), is_length_adaptive=flag) for flag in (True, False)]
    assert counts == [16, 128]


@pytest.mark.thorough
def test_importing_changes_no_setting():
    code = (
        "import os, jax, numpyro; before = dict(jax.config.values), dict(os.environ); import jaxgibbs;"
        "assert before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ));"
        "jax.config.update('jax_num_cpu_devices', 3); assert jax.device_count() == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_row_chunks_cover_a_large_array_once(monkeypatch):
    monkeypatch.setattr(host, "get_core_count", lambda: 3)
    x = np.zeros((7, 2**20))
    assert len(host.map_row_chunks(lambda chunk: np.add(x[chunk], 1, out=x[chunk]), x)) == 3
    assert (x == 1).all()


def test_convergence_check_uses_all_chains_if_the_first_subset_fails():
    x = np.random.default_rng(0).normal(3, 2, size=(4096, 4, 2))
    assert not check_convergence({"x": x}, set(), 5000, check_all_elements=True).problems
    x[::16, :, 1] += 2
    (problem,) = check_convergence({"x": x}, set(), 5000, check_all_elements=True).problems
    assert problem.startswith("x[1] (nested R-hat")
