"""For each kind of plan, the number of compilations of the sampling loop and the number of its equations."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import get_update_titles, mark_thorough_after, sample_posterior

import jaxgibbs as jg
from jaxgibbs.graph.tracing import iterate_equations
from jaxgibbs.sampling.stages import Stage

pytestmark = pytest.mark.filterwarnings("ignore::jaxgibbs.ConvergenceWarning")

LOOP_NAME = "jit(run_chunk)"
ROW_COUNT = 48
X = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
WIDE_X = np.random.default_rng(2).normal(size=(ROW_COUNT, 12))  # A shrinkage block needs more than 8 local scales.
GROUP = np.arange(ROW_COUNT) % 6
RESPONSE = np.random.default_rng(1).logistic(X[:, 0] + np.cos(GROUP))


def sample_coefficients():
    return numpyro.sample("beta", dist.Normal(0.0, 2.0).expand([4]))


def observe_logit(predictor):
    numpyro.sample("y", dist.Bernoulli(logits=predictor), obs=RESPONSE > 0)


def logit_model():
    observe_logit(X @ sample_coefficients())


def linear_model():
    scale = numpyro.sample("scale", dist.HalfNormal(3.0))
    numpyro.sample("y", dist.Normal(X @ sample_coefficients(), scale), obs=RESPONSE)


def multilevel_model():
    effects = numpyro.sample("effects", dist.Normal(0.0, numpyro.sample("scale", dist.HalfNormal(1.0))).expand([6]))
    observe_logit(X @ sample_coefficients() + effects[GROUP])


def shrinkage_model():
    global_scale = numpyro.sample("global_scale", dist.HalfCauchy(1.0))
    local_scales = numpyro.sample("local_scales", dist.HalfCauchy(1.0).expand([12]))
    observe_logit(WIDE_X @ numpyro.sample("beta", dist.Normal(0.0, global_scale * local_scales)))


def joint_model():
    concentration = numpyro.sample("concentration", dist.Gamma(2.0, 1.0))
    counts = np.exp(RESPONSE / 2).astype(int)
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(X @ sample_coefficients()), concentration), obs=counts)


def discrete_model():
    assignments = numpyro.sample("assignments", dist.Bernoulli(0.3).expand([ROW_COUNT]))
    numpyro.sample("y", dist.Normal(2.0 * assignments, 2.0), obs=RESPONSE)


def spike_and_slab_model():
    is_included = numpyro.sample("is_included", dist.Bernoulli(0.5).expand([4]))
    observe_logit(X @ (is_included * sample_coefficients()))


def conjugate_model():
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=GROUP)


def nuts_model():
    numpyro.sample("y", dist.Normal(jnp.sinh(sample_coefficients()).sum(), 3.0), obs=1.0)


class Case(NamedTuple):
    model: Callable[[], None]
    update_titles: set[str]
    compilation_count: int
    max_equation_count: int  # about 25% above the measured count


CASES = {
    "logit": Case(logit_model, {"Gaussian block"}, 1, 1400),
    "conjugate": Case(conjugate_model, {"conjugate"}, 1, 800),
    "sliced_scale": Case(linear_model, {"Gaussian block", "scale"}, 1, 1350),
    "multilevel": Case(multilevel_model, {"multilevel block"}, 1, 3750),
    "shrinkage": Case(shrinkage_model, {"shrinkage block"}, 1, 9000),
    "joint": Case(joint_model, {"joint block"}, 1, 6000),
    "discrete": Case(discrete_model, {"discrete"}, 1, 860),
    "spike_and_slab": Case(spike_and_slab_model, {"spike and slab"}, 1, 2150),
    "nuts": Case(nuts_model, {"NUTS"}, 1, 3050),
}


def count_equations(chains):
    return len(list(iterate_equations(chains.trace_loop().jaxpr)))


@pytest.mark.parametrize("name", mark_thorough_after(2, CASES))
def test_compilations_and_equations_of_a_plan(name, compilations):
    case = CASES[name]
    plan = jg.plan(jg.Model(case.model))
    assert set(get_update_titles(plan).values()) == case.update_titles
    posterior = sample_posterior(plan, chains=8, warmup=160, draws=10).extend(7, progress=False)
    assert compilations.count(LOOP_NAME) == case.compilation_count
    assert count_equations(posterior.resume.chains) <= case.max_equation_count


@pytest.mark.thorough
def test_compilations_and_equations_of_a_network_query(compilations, monkeypatch):
    stages = []
    run_stage = Stage.run
    monkeypatch.setattr(Stage, "run", lambda stage: stages.append(stage) or run_stage(stage))
    transition = [[0.7, 0.3], [0.2, 0.8]]
    network = jg.Network(
        dict.fromkeys("abcd", (0, 1)),
        {"a": [0.4, 0.6], "b": transition, "c": transition, "d": transition},
        {"b": ["a"], "c": ["b"], "d": ["c"]},
    )
    network.query(evidence={"d": 1}, seed=0, budget=1)  # This budget forces Gibbs sampling, with a warm-up.
    assert len(stages) > 2
    assert compilations.count(LOOP_NAME) == 1
    assert count_equations(stages[-1].progress.chains) <= 700
