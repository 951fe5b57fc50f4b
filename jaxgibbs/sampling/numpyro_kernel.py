"""`AutoGibbs`: the planned updates as a kernel for `numpyro.infer.MCMC`.

NumPyro traces `sample` into its own loop, so the sweep is compiled again there. A host callback cannot reuse the pilot
run's program instead, because running a JAX computation inside a callback can deadlock.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.mcmc import MCMCKernel

from jaxgibbs import planner
from jaxgibbs.compiler import jit_low_optimization, use_highest_precision
from jaxgibbs.errors import ConvergenceWarning, ModelError
from jaxgibbs.graph.program import Program
from jaxgibbs.kernels.base import Update, Values
from jaxgibbs.model import Model
from jaxgibbs.model.transforms import SiteBijection, build_bijection
from jaxgibbs.modes.tracker import MAX_COMPARED_CHAINS
from jaxgibbs.random._uniform import apply_threefry
from jaxgibbs.random.keys import get_key_data, get_seed_data
from jaxgibbs.sampling.chain_counts import choose_chain_count
from jaxgibbs.sampling.chains import ChainSet
from jaxgibbs.sampling.devices import Devices, get_default_device
from jaxgibbs.sampling.options import Moves
from jaxgibbs.sampling.stages import Stage
from jaxgibbs.sampling.sweep import ChainState, initialize_chain, run_sweep
from jaxgibbs.sampling.warmup import initialize_chains, run_warmup
from jaxgibbs.updates import conditional, nuts

_EXTERNAL_SITES_KEYWORD = "_gibbs_sites"  # NumPyro's Gibbs passes the sites of its other blocks under this keyword.
_DIAGNOSED_DRAW_COUNT = 64  # in each pilot chain, to detect chains in separate modes
_INIT_STREAM = 1
_SWEEP_STREAM = 2


class KernelState(NamedTuple):
    z: Values
    diverging: Array
    rng_key: Array
    chain: ChainState
    # These hold the data. They are part of the state, so that a function that NumPyro has cached never uses stale data.
    updates: tuple[Update, ...]
    deterministics: Program


class _Transition(NamedTuple):
    """The leading fields of `KernelState`, which differ between chains."""

    z: Values
    diverging: Array
    rng_key: Array
    chain: ChainState


class AutoGibbs(MCMCKernel):
    """A kernel for `numpyro.infer.MCMC` that applies the updates that `plan` selects.

    `init` adapts the updates in a pilot run, so NumPyro's warm-up only serves as burn-in. Each chain starts at the last
    state of a random pilot chain, or at `init_params`. As a block of `numpyro.infer.Gibbs`, the kernel always starts
    from the pilot run.

    Args:
        model: A NumPyro model function.
        moves: As in `sample`.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: Callable[..., Any], *, moves: Moves = "auto") -> None:
        self.model = model
        self.moves = moves
        self._sample_fn = self.sample  # Without this attribute, MCMC calls `init` again when it resumes a run.

    def wrap_model(self, wrapper: Callable[..., Any]) -> AutoGibbs:
        """Apply a wrapper to the model, as `numpyro.infer.Gibbs` requires.

        Args:
            wrapper: Maps a model function to another one.

        Returns:
            A kernel for the wrapped model.
        """
        return AutoGibbs(wrapper(self.model), moves=self.moves)

    def refresh(self, state: KernelState, model_args: tuple, model_kwargs: dict[str, Any]) -> KernelState:
        """Update the state after the other blocks of `numpyro.infer.Gibbs` have changed their sites.

        Args:
            state: The current state.
            model_args: Unused.
            model_kwargs: Unused.

        Returns:
            `state` itself, since no update caches a quantity that depends on the sites of another update.
        """
        return state

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Values | None,
        model_args: tuple,
        model_kwargs: dict[str, Any],
    ) -> KernelState:
        """Plan the model, adapt the updates in a pilot run, and initialize the chains.

        Args:
            rng_key: A PRNG key, or one key for each vectorized chain.
            num_warmup: Unused. The pilot run determines its own length.
            init_params: Initial values in unconstrained space, as for NumPyro's NUTS, or None.
            model_args: The positional arguments of the model.
            model_kwargs: The keyword arguments of the model.

        Returns:
            The initial state.

        Raises:
            ModelError: If the model is invalid, or one of its arguments is a JAX tracer.
        """
        model_kwargs = dict(model_kwargs)
        external_values = model_kwargs.pop(_EXTERNAL_SITES_KEYWORD, None)
        external_sites = list(external_values or ())
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((model_args, model_kwargs))):
            raise ModelError("AutoGibbs needs concrete data for planning, so the model's arguments cannot be traced.")
        with jax.core.eval_context():  # With chain_method="parallel", this method runs under pmap.
            model = Model(self.model, *model_args, **model_kwargs)
            plan = planner.plan(model, use=_build_external_updates(model, external_sites))
            pilot = _run_pilot(plan, self.moves)
            updates = tuple(update for update in pilot.updates if update.sites[0] not in external_sites)
            updates, deterministics = jax.device_put((updates, pilot.shared.deterministics))
            latents = plan.structure.latents
            bijection = None
            unconstrained_values = None
            if init_params and external_values is None:
                bijection = build_bijection(plan.structure, latents)
                unconstrained_values = {
                    latents[site].unconstrained.name: x for site, x in init_params.items() if site in latents
                }

        is_vectorized = jax.random.key_data(rng_key).ndim > 1
        key_data = (jax.vmap(get_key_data) if is_vectorized else get_key_data)(rng_key)
        z, diverging, chain = _initialize_chain_states(
            updates, deterministics, pilot.gather_values(), bijection, key_data, unconstrained_values
        )
        return KernelState(z, diverging, rng_key, chain, updates, deterministics)

    def sample(self, state: KernelState, model_args: tuple, model_kwargs: dict[str, Any]) -> KernelState:
        """Run one sweep.

        Args:
            state: The current state.
            model_args: Unused. The state holds the data.
            model_kwargs: Inside `numpyro.infer.Gibbs`, it holds the values of the other blocks' sites.

        Returns:
            The new state. Its field `diverging` is True if an update failed in this sweep.
        """
        external_values = (model_kwargs or {}).get(_EXTERNAL_SITES_KEYWORD, {})

        def advance_chain(key: Array, chain: ChainState) -> _Transition:
            key, key_data = _advance_key(key)
            values = chain.values | {
                site: jnp.asarray(x, chain.values[site].dtype) for site, x in external_values.items()
            }
            new_chain = run_sweep(state.updates, ChainState(key_data, values, chain.states))
            is_diverging = _count_failures(new_chain) > _count_failures(chain)
            return _Transition(new_chain.values | state.deterministics(new_chain.values), is_diverging, key, new_chain)

        step = use_highest_precision(jax.vmap(advance_chain) if state.diverging.ndim else advance_chain)
        return state._replace(**step(state.rng_key, state.chain)._asdict())


def _run_pilot(plan: planner.Plan, moves: Moves) -> ChainSet:
    """Return chains after warm-up, and warn if they are in separate modes that no mode jump connects.

    NumPyro does not check convergence, and its few chains could all start in the same mode.
    """
    devices = Devices((get_default_device(),))
    rng = np.random.default_rng(get_seed_data(0))
    chain_count = choose_chain_count(plan, devices, (), is_length_adaptive=True)
    chains = initialize_chains(plan, rng, chain_count, moves, devices, plan.structure.shapes)
    chains, _, tracker = run_warmup(plan, chains, rng)
    if tracker.density and not tracker.jump:
        compared_count = min(chain_count, MAX_COMPARED_CHAINS)
        stage = Stage(chains, _DIAGNOSED_DRAW_COUNT, lambda values, _: values, stored_chain_count=compared_count)
        if diagnosis := tracker.diagnose_chains(stage.run().outputs):
            warnings.warn(f"The pilot run did not converge. {diagnosis.message}", ConvergenceWarning, stacklevel=2)
    return chains


def _build_external_updates(model: Model, external_sites: list[str]) -> list[Update]:
    """Return updates that give the sites of other Gibbs blocks typical values during the pilot run.

    NUTS updates the continuous sites. The discrete sites keep their initial values.
    """
    latents = model.read_structure().latents if external_sites else {}
    discrete_sites = [site for site in external_sites if latents[site].is_discrete]
    continuous_sites = [site for site in external_sites if site not in discrete_sites]
    updates: list[Update] = []
    if discrete_sites:
        updates.append(conditional(model, discrete_sites, lambda _, values: {x: values[x] for x in discrete_sites}))
    return [*updates, nuts(model, *continuous_sites)] if continuous_sites else updates


@jit_low_optimization
def _initialize_chain_states(
    updates: tuple[Update, ...],
    deterministics: Program,
    pilot_values: Values,
    bijection: SiteBijection | None,
    key_data: Array,
    unconstrained_values: Values,
) -> tuple[Values, Array, ChainState]:
    """Return the fields `z`, `diverging` and `chain` of one chain, or of several if `key_data` has a chain axis.

    A chain starts at `unconstrained_values` if there is a `bijection`, and otherwise at a random pilot chain.
    """

    def initialize_single_chain(key_data: Array, unconstrained_values: Values) -> tuple[Values, Array, ChainState]:
        bits, key_data = _draw_bits(key_data, _INIT_STREAM, 2)
        values = {site: x[bits[0] % len(x)] for site, x in pilot_values.items()}
        if bijection:
            vector = bijection.layout.flatten_values(unconstrained_values).astype(float)
            values, _ = bijection.constrain_vector(vector, {})
        return values | deterministics(values), jnp.bool_(False), initialize_chain(updates, key_data, values)

    initialize = jax.vmap(initialize_single_chain) if key_data.ndim > 1 else initialize_single_chain
    return initialize(key_data, unconstrained_values)


def _advance_key(key: Array) -> tuple[Array, Array]:
    """Return a new key of the same type as `key`, and the key data for one sweep."""
    new_key, bits = _draw_bits(get_key_data(key), _SWEEP_STREAM, len(jax.random.key_data(key)))
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        new_key = jax.random.wrap_key_data(new_key, impl=jax.random.key_impl(key))
    return new_key, bits[:2]


def _draw_bits(key_data: Array, stream: int, length: int) -> tuple[Array, Array]:
    """Return two random uint32 vectors. `jax.random.split` and `jax.random.bits` take longer to compile."""
    return apply_threefry(key_data, jnp.full(length, stream, np.uint32), jnp.arange(length, dtype=np.uint32))


def _count_failures(chain: ChainState) -> Array:
    return jnp.array([getattr(state, "failures", 0) for state in chain.states]).sum()
