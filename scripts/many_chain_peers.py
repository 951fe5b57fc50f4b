"""BlackJAX's HMC and NUTS over many chains at once, with favorable tuning, as the peers of gpu_check.py."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model, unconstrain_fn
from reporting import time_call

from jaxgibbs.diagnostics.stored_draws import compute_diagnostics, flatten_parameters

BATCH_SIZE = 10  # The number of draws of each chain in one compiled call.
MAX_DRAW_COUNT = 2560
MAX_DIAGNOSED_DRAWS = 20_000
MAX_STORED_ELEMENTS = 2**30
MIN_MASS_MATRIX_DRAWS = 4096
MAX_DENSE_DIMENSION = 200  # Larger models get a diagonal mass matrix.
TARGET_ACCEPTANCE_RATE = 0.75
TRAJECTORY_LENGTHS = 2, 3, 6
MIN_NUTS_STEP_SIZE = 0.1  # With smaller steps, every chain waits for the deepest tree, and NUTS takes minutes.


class EssRate(NamedTuple):
    per_second: float
    per_draw: float


def measure_ess_rate(sample_batches, duration_seconds):
    """Return the ESS rate of the worst parameter, extrapolated from a subset of the chains.

    `sample_batches(draw_count)` returns a list of {site: [chain, draw, ...]}, on the host or on the device. The
    diagnostics are those of jaxgibbs, since an accelerator's image may lack ArviZ.
    """
    draw_count = BATCH_SIZE
    seconds = 0
    while seconds < duration_seconds / 2 and draw_count < MAX_DRAW_COUNT:
        draw_count = min(4 * draw_count, MAX_DRAW_COUNT)
        batches, seconds = time_call(sample_batches, draw_count)
        if 4 * sum(x.size for x in jax.tree.leaves(batches)) > MAX_STORED_ELEMENTS:
            break
    chain_count = len(jax.tree.leaves(batches)[0])
    subset_size = min(chain_count, max(4, MAX_DIAGNOSED_DRAWS // draw_count))
    draws = jax.tree.map(lambda *arrays: np.concatenate([x[:subset_size] for x in arrays], axis=1), *batches)
    diagnostics = compute_diagnostics(np.concatenate([flatten_parameters(x) for x in draws.values()]))
    per_draw = np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail).min() / subset_size / draw_count
    return EssRate(per_draw * chain_count * draw_count / seconds, per_draw)


class PeerChains:
    """The chains of one BlackJAX kernel, `step_chain(key, state, step_size, num_integration_steps)`."""

    def __init__(self, step_chain, initial_states, constrain_position, rng):
        self._states = initial_states
        self._rng = rng
        self.acceptance_rate = np.nan  # The mean over the latest batch.

        def run_batch(seed, states, step_size, max_integration_steps):
            def step_chains(states, key):
                keys = jax.random.split(key, len(states.position) + 1)
                step_count = jax.random.randint(
                    keys[0], (), (max_integration_steps + 1) // 2, max_integration_steps + 1
                )
                states, info = jax.vmap(step_chain, (0, 0, None, None))(keys[1:], states, step_size, step_count)
                draws = jax.vmap(constrain_position)(states.position)
                return states, (draws, jnp.nan_to_num(info.acceptance_rate).mean())

            keys = jax.random.split(jax.random.key(seed), BATCH_SIZE)
            states, (draws, acceptance_rates) = jax.lax.scan(step_chains, states, keys)
            return states, jax.tree.map(lambda x: x.swapaxes(0, 1), draws), acceptance_rates.mean()

        self._run_batch = jax.jit(run_batch)

    def sample_batches(self, draw_count, step_size, max_integration_steps=1):
        batches = []
        for _ in range(draw_count // BATCH_SIZE):
            self._states, draws, self.acceptance_rate = self._run_batch(
                self._rng.integers(2**31), self._states, step_size, max_integration_steps
            )
            batches.append(draws)
        return jax.block_until_ready(batches)


def measure_peers(model, args, posterior, chain_count, duration_seconds):
    """Return the ESS per second of "HMC" and, if it is affordable, of "NUTS", both tuned with `posterior`."""
    import blackjax

    numpyro.enable_validation(False)
    _, compute_potential, constrain_sites, _ = initialize_model(jax.random.key(0), model, model_args=args)
    rng = np.random.default_rng(0)
    sample_size = max(chain_count, MIN_MASS_MATRIX_DRAWS)
    indices = (
        rng.integers(posterior.chain_count, size=sample_size),
        rng.integers(posterior.draw_count, size=sample_size),
    )
    unconstrain_draws = jax.jit(jax.vmap(partial(unconstrain_fn, model, args, {})))
    unconstrained = unconstrain_draws({site: posterior[site][indices] for site in posterior.latents})
    _, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], unconstrained))
    positions = jax.vmap(lambda sites: ravel_pytree(sites)[0])(unconstrained)
    is_dense = positions.shape[1] <= MAX_DENSE_DIMENSION
    inverse_mass_matrix = jnp.asarray(np.cov(np.asarray(positions).T) if is_dense else positions.var(0))

    def compute_log_density(position):
        return -compute_potential(unravel(position))

    def create_chains(step_chain, initialize_state):
        states = jax.jit(jax.vmap(lambda x: initialize_state(x, compute_log_density)))(positions[:chain_count])
        return PeerChains(step_chain, states, lambda position: constrain_sites(unravel(position)), rng)

    def step_hmc(key, state, step_size, step_count):
        return blackjax.hmc.build_kernel()(key, state, compute_log_density, step_size, inverse_mass_matrix, step_count)

    def step_nuts(key, state, step_size, _):
        return blackjax.nuts.build_kernel()(key, state, compute_log_density, step_size, inverse_mass_matrix)

    hmc = create_chains(step_hmc, blackjax.hmc.init)
    step_size = 1.0
    while step_size > 1e-4:
        hmc.sample_batches(BATCH_SIZE, step_size, 8)
        if hmc.acceptance_rate >= TARGET_ACCEPTANCE_RATE:
            break
        step_size *= 0.8 if hmc.acceptance_rate > 0.3 else 0.5
    step_counts = sorted({int(np.clip(round(length / step_size), 2, 256)) for length in TRAJECTORY_LENGTHS})
    hmc_samplers = [partial(hmc.sample_batches, step_size=step_size, max_integration_steps=n) for n in step_counts]
    rates = {"HMC": max(measure_ess_rate(sampler, duration_seconds / 2).per_second for sampler in hmc_samplers)}
    if step_size > MIN_NUTS_STEP_SIZE:
        sample_nuts = partial(create_chains(step_nuts, blackjax.nuts.init).sample_batches, step_size=step_size)
        sample_nuts(BATCH_SIZE)  # This call compiles.
        rates["NUTS"] = measure_ess_rate(sample_nuts, duration_seconds).per_second
    return rates
