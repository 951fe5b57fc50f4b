"""Checks that need no accelerator: the sampling loop of every update lowers for CUDA, with suitable operations."""

import inspect
import re
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from large_workloads import simulate_dense_logit
from network_workloads import compute_small_budget, load_example_network, sample_leaf_evidence
from scipy import sparse
from support import mark_slow_after
from workloads import WORKLOADS, define_logit_model

import jaxgibbs as jg
from jaxgibbs.graph.tracing import iterate_equations
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.mode_jump import ModeJump
from jaxgibbs.sampling import sweep
from jaxgibbs.sampling.chains import ChainSet

# The source files that may contain a loop whose trip count differs between chains. A trip count that is a shared tuning
# parameter needs no entry, because the loop's condition remains a scalar under vmap.
DATA_DEPENDENT_LOOP_SOURCES = "kernels/slice.py", "scipy/sparse/linalg.py", "numpyro/infer/hmc_util.py"

WORKLOAD_NAMES = [
    *("pima_logit", "pima_probit", "verbagg", "contraception", "alzheimer_horseshoe", "speech_horseshoe"),
    *("visits_inflated", "seizures_poisson", "wine_ordinal", "vote_softmax", "wheeze_probit", "hours_tobit"),
    *("verbagg_irt", "opinion_factor", "faithful_mixture", "geyser_markov", "coal_change", "crime_selection"),
]


class InitializationIntercepted(Exception):
    pass


class LoweredLoop(NamedTuple):
    updates: tuple[Update, ...]
    equations: list
    mlir_text: str


def wishart_nuts_predictive_model(y):
    precision = numpyro.sample("precision", dist.Wishart(4.0, jnp.eye(2)))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(2), precision_matrix=precision), obs=y)
    numpyro.sample("z", dist.Normal(jnp.sinh(numpyro.sample("a", dist.Normal().expand([2]))).sum()), obs=1.0)
    numpyro.sample("unobserved", dist.Normal(precision[0, 0]))


def bimodal_model():
    numpyro.sample("y", dist.Cauchy(numpyro.sample("location", dist.Normal(0, 50))), obs=np.repeat([-20.0, 20.0], 5))


def run_case(name):
    if name == "network":
        network = load_example_network("alarm")
        evidence = sample_leaf_evidence(network)
        return network.query(evidence=evidence, seed=0, budget=compute_small_budget(network, evidence))
    if name == "sparse":
        model = jg.Model(define_logit_model, sparse.eye_array(2000), np.ones(2000, int))
    elif name == "tall":
        model = jg.Model(define_logit_model, *simulate_dense_logit(40_000, 3))
    elif name == "bimodal":
        model = jg.Model(bimodal_model)
    elif name == "wishart_nuts_predictive":
        model = jg.Model(wishart_nuts_predictive_model, np.eye(2))
    else:
        function, arguments = WORKLOADS[name]()
        model = jg.Model(function, *arguments)
    return jg.sample(model, seed=0, chains=6, progress=False)


@cache
def lower_loop(name):
    """Return the first sampling loop that a run would compile, traced and lowered for a GPU."""
    initialize_groups = ChainSet._initialize_groups

    def intercept_initialization(chains, key_data, values):
        if name == "bimodal" and not any(isinstance(update, ModeJump) for update in chains.updates):
            return initialize_groups(chains, key_data, values)
        raise InitializationIntercepted(chains, key_data, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChainSet, "_initialize_groups", intercept_initialization)
        with pytest.raises(InitializationIntercepted) as exception_info:
            run_case(name)
        chains, key_data, values = exception_info.value.args
        patch.setattr(jax, "default_backend", lambda: "gpu")

        @jax.jit
        def run_loop(shared, key_data, values, count):
            group = sweep.initialize_group.__wrapped__(shared.updates, key_data, values, chains.devices)
            return sweep.run_chunk.__wrapped__(shared, group, count, count, 4, chains.devices)

        arguments = chains.shared, key_data, values, np.int32(1)
        leaves, treedef = jax.tree.flatten(arguments)
        run_flat_loop = jax.jit(lambda *leaves: jax.tree.leaves(run_loop(*treedef.unflatten(leaves))))
        text = jax.export.export(run_flat_loop, platforms=["cuda"])(*leaves).mlir_module()
        return LoweredLoop(chains.updates, list(iterate_equations(run_flat_loop.trace(*leaves).jaxpr)), text)


CASES = ["tall", *WORKLOAD_NAMES, "sparse", "wishart_nuts_predictive", "bimodal", "network"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", mark_slow_after(4, CASES))
def test_the_loop_lowers_for_cuda(name):
    _, equations, text = lower_loop(name)
    assert not re.search(r"callback|lapack_|infeed|outfeed", text)
    products = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot_general|convolution)", line)]
    # JAX lowers a sparse elementwise product to a dot_general with no contraction, which TF32 cannot affect.
    assert all("precision = [HIGHEST, HIGHEST]" in line or "contracting_dims = [] x []" in line for line in products)
    assert products or name in ("coal_change", "network", "sparse")
    for loop in (x for x in equations if x.primitive.name == "while"):
        is_per_chain = loop.params["cond_jaxpr"].out_avals[0].shape != ()
        source = loop.params["body_jaxpr"].jaxpr.debug_info.func_src_info
        assert not is_per_chain or any(file in source for file in DATA_DEPENDENT_LOOP_SOURCES), source


@pytest.mark.slow
def test_the_cases_cover_every_built_in_update():
    def collect_types(updates):
        return {cls for x in updates for cls in {type(x), *collect_types(getattr(x, "parts", ()))}}

    def collect_subclasses(cls):
        return {cls}.union(*map(collect_subclasses, cls.__subclasses__()))

    concrete = {cls for cls in collect_subclasses(Update) if not inspect.isabstract(cls)}
    built_in = {cls for cls in concrete if cls.__module__.startswith("jaxgibbs.")}
    missing = built_in - collect_types(update for name in CASES for update in lower_loop(name).updates)
    assert {cls.__name__ for cls in missing} <= {"ConditionalKernel"}  # It runs the user's function.
