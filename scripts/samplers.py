"""The samplers that benchmark.py compares. Each runs in its own process, which imports only its libraries."""

import math
import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

WARMUP_STEPS = 500
BATCH_SIZE = 25
MAX_DENSE_DIMENSION = 200  # Larger models get a diagonal mass matrix in BlackJAX.


class Sampler(NamedTuple):
    """A benchmarked sampler.

    Attributes:
        start_run: A function of `(model, args)` that returns `(sample_draws, initial_draws)`. `sample_draws(n)`
            returns n more draws of each chain as {site: [chain, draw, ...]}. `initial_draws` is None unless the sampler
            has a stopping rule.
        modules: They are imported before the timing starts.
        environment: The environment variables of its process.
        is_peer: Whether it is a library other than jaxgibbs.
    """

    start_run: Callable
    modules: tuple[str, ...]
    environment: dict[str, str]
    is_peer: bool = True

    def get_environment(self, cache_directory):
        """Return the environment variables that also put the compilation cache in `cache_directory`."""
        if not self.is_peer:
            return self.environment | {"JAXGIBBS_CACHE_DIR": str(cache_directory), "JAXGIBBS_DISABLE_CACHE": "0"}
        settings = {
            "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return self.environment | settings


def start_jaxgibbs(model, args, moves):
    import jaxgibbs as jg

    warnings.simplefilter("ignore", jg.ConvergenceWarning)
    fit_model = partial(jg.sample, jg.Model(model, *args), seed=0, moves=moves, progress=False)
    posterior = fit_model()
    posterior.summary()
    start_throughput_run = cache(partial(fit_model, draws=1))  # With `draws`, there are enough chains for throughput.

    def sample_draws(draw_count):
        extended = start_throughput_run().extend(draw_count, progress=False)
        return {site: x[:, 1:] for site, x in extended.draws.items()}

    return sample_draws, posterior.draws


def concatenate_batches(batches):
    return {site: np.concatenate([batch[site] for batch in batches], axis=1) for site in batches[0]}


def make_batched_sampler(run_batch, state):
    """`run_batch(state)` takes `BATCH_SIZE` steps, and returns the new state and draws as [chain, draw, ...]."""

    def sample_draws(draw_count):
        nonlocal state
        batches = []
        for _ in range(math.ceil(draw_count / BATCH_SIZE)):
            state, draws = run_batch(state)
            batches.append({site: np.asarray(x) for site, x in draws.items()})
        return concatenate_batches(batches)

    return sample_draws


def start_numpyro_nuts(model, args, dense_mass, has_discrete_sites=False):
    """Run one chain on each core. `MCMC.run` would recompile on each call, so the kernel is called directly."""
    import jax
    import numpyro
    from numpyro.infer import NUTS, DiscreteHMCGibbs

    numpyro.enable_validation(False)
    kernel = NUTS(model, dense_mass=dense_mass)
    kernel = DiscreteHMCGibbs(kernel, modified=True) if has_discrete_sites else kernel
    keys = jax.random.split(jax.random.PRNGKey(0), jax.device_count())
    initial_states = [kernel.init(key, WARMUP_STEPS, None, args, {}) for key in keys]
    constrain_sites = kernel.postprocess_fn(args, {})

    leaves, treedef = jax.tree.flatten(args)
    device_arrays = jax.device_put({index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)})

    @partial(jax.pmap, in_axes=(0, 0, None))
    def run_steps(state, step_count, arrays):
        args = treedef.unflatten([arrays.get(index, leaf) for index, leaf in enumerate(leaves)])

        def run_step(index, carry):
            state, buffers = carry
            state = kernel.sample(state, args, {})
            return state, jax.tree.map(lambda buffer, x: buffer.at[index].set(x), buffers, constrain_sites(state.z))

        buffers = jax.tree.map(lambda x: jax.numpy.zeros((WARMUP_STEPS, *x.shape), x.dtype), constrain_sites(state.z))
        return jax.lax.fori_loop(0, step_count, run_step, (state, buffers))

    # The state gets the sharding and the types that `run_steps` returns, so that `run_steps` compiles once.
    state = jax.pmap(lambda state: state)(jax.tree.map(lambda *leaves: np.stack(leaves), *initial_states))

    def sample_draws(draw_count):
        nonlocal state
        batches = []
        for start in range(0, draw_count, WARMUP_STEPS):
            step_count = min(WARMUP_STEPS, draw_count - start)
            state, buffers = run_steps(state, np.full(len(keys), step_count), device_arrays)
            batches.append({site: np.asarray(x)[:, :step_count] for site, x in buffers.items()})
        return concatenate_batches(batches)

    sample_draws(WARMUP_STEPS)
    return sample_draws, None


def start_blackjax_hmc(model, args, chain_count=64):
    """Adapt the mass matrix and the step size on one chain. All chains then share a jittered leapfrog step count."""
    import blackjax
    import jax
    import numpyro
    from numpyro.infer.util import initialize_model

    numpyro.enable_validation(False)
    init_key, warmup_key, sampling_key = jax.random.split(jax.random.key(0), 3)
    initial, compute_potential, constrain_sites, _ = initialize_model(init_key, model, model_args=args)
    is_diagonal = sum(x.size for x in initial.z.values()) > MAX_DENSE_DIMENSION

    def compute_log_density(position):
        return -compute_potential(position)

    adaptation = blackjax.window_adaptation(blackjax.nuts, compute_log_density, is_mass_matrix_diagonal=is_diagonal)
    (adapted_state, parameters), history = adaptation.run(warmup_key, initial.z, WARMUP_STEPS)
    max_step_count = max(2, round(float(history.info.num_integration_steps[-40:].mean())))
    kernel = blackjax.hmc.build_kernel()

    @jax.jit
    def run_batch(carry):
        def step_chains(carry, _):
            key, states = carry
            keys = jax.random.split(key, chain_count + 2)
            step_count = jax.random.randint(keys[1], (), max(1, max_step_count // 3), max_step_count + 1)
            step = partial(kernel, logdensity_fn=compute_log_density, num_integration_steps=step_count, **parameters)
            states, _ = jax.vmap(step)(keys[2:], states)
            return (keys[0], states), jax.vmap(constrain_sites)(states.position)

        carry, draws = jax.lax.scan(step_chains, carry, length=BATCH_SIZE)
        return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), draws)

    state = blackjax.hmc.init(adapted_state.position, compute_log_density)
    states = jax.tree.map(lambda x: jax.numpy.stack([x] * chain_count), state)
    sample_draws = make_batched_sampler(run_batch, (sampling_key, states))
    sample_draws(2 * BATCH_SIZE)
    return sample_draws, None


def start_polya_gamma_gibbs(model, args, chain_count=2):
    """Run the standard Pólya-Gamma sampler for `workloads.define_logit_model`, in NumPy on one core."""
    from polyagamma import random_polyagamma
    from scipy.linalg import cho_solve, solve_triangular

    X = args[0].astype(float)
    rng = np.random.default_rng(0)
    linear_term = X.T @ (args[1] - 0.5)
    prior_precision = np.eye(X.shape[1]) / 2.5**2

    def run_batch(positions):
        draws = np.empty((chain_count, BATCH_SIZE, X.shape[1]))
        for chain_index, beta in enumerate(positions):
            for draw_index in range(BATCH_SIZE):
                weights = random_polyagamma(1, X @ beta, random_state=rng)
                cholesky_factor = np.linalg.cholesky(X.T * weights @ X + prior_precision)
                noise = solve_triangular(cholesky_factor, rng.normal(size=len(beta)), lower=True, trans=1)
                draws[chain_index, draw_index] = beta = cho_solve((cholesky_factor, True), linear_term) + noise
        return draws[:, -1], {"beta": draws}

    sample_draws = make_batched_sampler(run_batch, np.zeros((chain_count, X.shape[1])))
    sample_draws(4 * BATCH_SIZE)
    return sample_draws, None


# The peers get the vector width that jaxgibbs uses, and NUTS gets one device for each core.
VECTOR_WIDTH_FLAG = "--xla_cpu_prefer_vector_width=512"
NUTS_ENVIRONMENT = {"XLA_FLAGS": f"{VECTOR_WIDTH_FLAG} --xla_force_host_platform_device_count={os.cpu_count()}"}
JAXGIBBS_MODULES = "jaxgibbs", "pandas"
NUMPYRO_MODULES = ("numpyro.infer",)

SAMPLERS = {
    "jaxgibbs": Sampler(partial(start_jaxgibbs, moves="auto"), JAXGIBBS_MODULES, {}, is_peer=False),
    "jaxgibbs-gibbs": Sampler(partial(start_jaxgibbs, moves="gibbs"), JAXGIBBS_MODULES, {}, is_peer=False),
    "nuts-diagonal": Sampler(partial(start_numpyro_nuts, dense_mass=False), NUMPYRO_MODULES, NUTS_ENVIRONMENT),
    "nuts-dense": Sampler(partial(start_numpyro_nuts, dense_mass=True), NUMPYRO_MODULES, NUTS_ENVIRONMENT),
    "discrete-hmc-gibbs": Sampler(
        partial(start_numpyro_nuts, dense_mass=False, has_discrete_sites=True), NUMPYRO_MODULES, NUTS_ENVIRONMENT
    ),
    "blackjax-hmc": Sampler(start_blackjax_hmc, (*NUMPYRO_MODULES, "blackjax"), {"XLA_FLAGS": VECTOR_WIDTH_FLAG}),
    "polyagamma": Sampler(start_polya_gamma_gibbs, ("polyagamma", "scipy.linalg"), {"OPENBLAS_NUM_THREADS": "1"}),
}
