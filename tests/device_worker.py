"""A script that test_devices.py runs in subprocesses, because the number of devices is fixed when JAX starts.

Usage: python device_worker.py OUTPUT_PATH DEVICE_COUNT [PORT PROCESS_INDEX]
"""

import pickle
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from support import sample_posterior

import jaxgibbs as jg


def logit_model(X, y, offset=0.0):
    beta = numpyro.sample("beta", dist.Normal(0.5, 2.0).expand([3]))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta + offset), obs=y)


def linear_model(X, y):
    beta = numpyro.sample("beta", dist.Normal(0.5, 2.0).expand([3]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5.0))
    numpyro.sample("y", dist.StudentT(4.0, X @ beta, sigma), obs=y)


def multilevel_model(X, group, y):
    u = numpyro.sample("u", dist.Normal(0.0, numpyro.sample("sd", dist.HalfNormal(1.0))).expand([40]))
    logit_model(X, y, u[group])


def build_models():
    """Return models whose row counts are not multiples of the device count."""
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(17_011), rng.normal(3, 2, (17_011, 2))]
    group = rng.integers(40, size=1301)
    eta = X @ [-1.0, 0.8, -0.4]
    return {
        "logit": jg.Model(logit_model, X, rng.logistic(eta) > 0),
        "linear": jg.Model(linear_model, X[:12_505], (eta + 2 * rng.standard_t(4, len(X)))[:12_505]),
        "multilevel": jg.Model(
            multilevel_model, X[:1301], group, rng.logistic(eta[:1301] + rng.normal(size=40)[group]) > 0
        ),
    }


def describe_run(posterior):
    chains = posterior.resume.chains
    leaves = jax.tree.leaves(chains.devices.put_shared(chains.shared))
    return {
        "draws": posterior.draws,
        "chains_per_device": len(chains.groups) * len(chains.groups[0].key_data.addressable_data(0)),
        "data_fraction": sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves),
        "hlo_text": chains.trace_loop().lower().compile().as_text(),
    }


def run_in_one_process():
    cases = [("logit", "chains"), ("multilevel", "chains"), *((name, "rows") for name in build_models())]
    return {
        (name, shard): describe_run(sample_posterior(build_models()[name], shard=shard, chains=16, draws=800))
        for name, shard in cases
    }


def run_in_two_processes(output_path):
    plan = jg.plan(build_models()["logit"])
    results = {}
    for shard in "chains", "rows":
        options = {"shard": shard, "chains": 16, "checkpoint": output_path.with_suffix(f".{shard}")}
        sample_posterior(plan, draws=100, **options)
        results["logit", shard] = describe_run(sample_posterior(plan, draws=200, **options).extend(100, progress=False))
    try:
        sample_posterior(plan, seed=jax.process_index())
    except jg.ModelError as error:
        results["mismatch_error"] = str(error)
    return results


if __name__ == "__main__":
    output_path, device_count, *distributed_arguments = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", int(device_count))
    if distributed_arguments:
        address = f"127.0.0.1:{distributed_arguments[0]}"
        jax.distributed.initialize(address, 2, int(distributed_arguments[1]), coordinator_bind_address=address)
    warnings.simplefilter("ignore", jg.ConvergenceWarning)
    results = run_in_two_processes(Path(output_path)) if distributed_arguments else run_in_one_process()
    Path(output_path).write_bytes(pickle.dumps(results))
