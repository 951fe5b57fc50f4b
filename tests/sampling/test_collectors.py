"""What the sampling loop records, and what warm-up passes to `adapt` and `freeze`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import sample_posterior

import jaxgibbs as jg

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")

RUN_OPTIONS = {"chains": 4, "warmup": 20, "draws": 5}


def normal_model():
    x = numpyro.sample("x", dist.Normal())
    numpyro.deterministic("small", 2 * x)
    numpyro.deterministic("large", x * np.arange(3000))


def build_plan(received_histories, get_history=jg.updates.Update.get_history):
    """Return a plan whose only update has a large state, and appends the histories that it receives to a list."""

    @jg.updates.pytree
    class IndependentDraw(jg.updates.Update):
        title = "independent draw"
        sites = ("x",)

        def init(self, key, values):
            return {"draw": values["x"], "workspace": jnp.zeros(500)}

        def step(self, key, values, state):
            x = jax.random.normal(key)
            return values | {"x": x}, {"draw": x, "workspace": state["workspace"] + x}

        def get_history(self, state):
            return get_history(self, state)

        def adapt(self, history, draws):
            np.testing.assert_array_equal(history["draw"], draws["x"])
            received_histories.append(history)
            return self, True

        def freeze(self, history):
            received_histories.append(history)
            return self

    return jg.plan(jg.Model(normal_model), use=[IndependentDraw()])


def get_draw_only(update, state):
    return {"draw": state["draw"]}


def get_shapes(tree):
    return jax.tree.map(np.shape, tree)


def test_adapt_and_freeze_receive_the_whole_state_by_default():
    histories = []
    sample_posterior(build_plan(histories), **RUN_OPTIONS)
    assert get_shapes(histories) == [{"draw": (4, 10), "workspace": (4, 10, 500)}] * 2


def test_the_loop_buffers_only_the_history_and_the_recorded_sites():
    histories = []
    posterior = sample_posterior(build_plan(histories, get_draw_only), keep=["x"], **RUN_OPTIONS)
    assert get_shapes(histories) == [{"draw": (4, 10)}] * 2
    _, buffer = posterior.resume.chains.trace_loop().out_info
    assert set(buffer.values) == {"x", "small"}
    assert [set(history) for history in buffer.histories] == [{"draw"}]


def test_a_checkpoint_resumes_after_the_history_has_changed(tmp_path):
    """A checkpoint from an earlier release may hold whole states in place of histories."""
    plan = build_plan([], get_draw_only)
    sample_posterior(build_plan([]), checkpoint=tmp_path, **RUN_OPTIONS)
    saved_part = tmp_path / "draws-0.0-5.npz"
    modification_time = saved_part.stat().st_mtime_ns
    options = RUN_OPTIONS | {"draws": 9}
    resumed = sample_posterior(plan, checkpoint=tmp_path, **options)
    np.testing.assert_array_equal(resumed["x"], sample_posterior(plan, **options)["x"])
    assert saved_part.stat().st_mtime_ns == modification_time
