"""The joint density of some sites, evaluated from the host at batches of unconstrained positions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs import families
from jaxgibbs.compiler import jit_low_optimization, use_cpu_device
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.custom import KEY_INPUT
from jaxgibbs.kernels.discrete.base import DiscreteKernel
from jaxgibbs.kernels.joint.block import JointBlock
from jaxgibbs.kernels.joint.density import MarginalDensity
from jaxgibbs.model.censoring import get_boundary_barriers
from jaxgibbs.model.transforms import build_bijection
from jaxgibbs.planner import Plan
from jaxgibbs.random.keys import fold_in, wrap_key_data

Arrays = dict[str, np.ndarray]

FROM_VALUE, FROM_POSITION, FROM_PRIOR = range(3)  # where `convert_points` takes a site from
_BATCH_ELEMENTS = 2**17  # points x rows in one call
_BATCH_SIZE_RANGE = (4, 96)
_MIN_ACCELERATOR_ROWS = 10**5  # A smaller density is evaluated on the CPU.
_MAX_PRIOR_SITES = 32  # Each prior sampler costs one trace of the model.
# Their samplers are slow to compile, and moderate unconstrained positions cover their bounded supports.
_UNSAMPLED_PRIORS = dist.Beta, dist.Dirichlet, dist.LKJ, dist.LKJCholesky


class Evaluation(NamedTuple):
    """The log-density and its gradient at a batch of positions."""

    log_density: np.ndarray  # [point], with -inf in place of NaN or +inf
    gradient: np.ndarray  # [point, coordinate]


class Subsamples(NamedTuple):
    """For each point, a random subset of the likelihood's rows, reweighted to estimate the sum over all rows."""

    key_data: np.ndarray
    row_counts: np.ndarray  # expected, or inf for all rows


def iterate_parts(updates: Sequence[Update]) -> Iterator[Update]:
    """Yield each update, with a joint block replaced by its parts."""
    for update in updates:
        yield from update.parts if isinstance(update, JointBlock) else [update]


class BatchedDensity:
    """The log-density of some connected groups of sites, with discrete sites summed out if they have exact draws.

    A position is the vector of the continuous sites in unconstrained coordinates. The remaining discrete sites are
    `conditioned`: each evaluation takes their values.
    """

    def __init__(self, plan: Plan, sites: Sequence[str], *, is_row_sharded: bool = False) -> None:
        self.plan = plan
        self.sites = tuple(sites)
        self.latents = {site: plan.reduced_structure.latents[site] for site in sites}
        self.continuous = [site for site in sites if not self.latents[site].is_discrete]
        exact_updates = (x for x in iterate_parts(plan.updates) if isinstance(x, DiscreteKernel) and x.is_exact)
        self._summed_kernels = tuple(x for x in exact_updates if set(x.sites) <= set(sites) and not plan.user_updates)
        self._summed_sites = {site for update in self._summed_kernels for site in update.sites}
        self.conditioned = [site for site in sites if site not in self.continuous and site not in self._summed_sites]
        # Chains are in separate regions if they differ in these. An assignment may mix slowly within one region.
        self.located_sites = self.continuous + [site for site in self.conditioned if self.latents[site].has_wide_range]
        self.bijection = build_bijection(plan.reduced_structure, self.continuous)
        self.dimension = self.bijection.layout.size
        self._factors = plan.reduced_structure.get_dependent_factors(sites)
        self.row_count = max(1, sum(math.prod(factor.batch_shape) for factor in self._factors))
        self.batch_size = int(np.clip(_BATCH_ELEMENTS // self.row_count, *_BATCH_SIZE_RANGE))
        is_on_cpu = is_row_sharded or self.row_count < _MIN_ACCELERATOR_ROWS
        self._select_device = use_cpu_device if is_on_cpu else contextlib.nullcontext

    def get_coordinate_indices(self) -> Arrays:
        """Return each continuous site's indices in a position, in the shape of its unconstrained form."""
        indices = self.bijection.layout.unflatten_vector(np.arange(self.dimension))
        return dict(zip(self.bijection.sites, indices.values(), strict=True))

    def _get_terms(self, *, is_observed: bool) -> list[Node]:
        return families.get_log_density_terms(
            x for x in self._factors if x.is_observed == is_observed and not x.inputs & self._summed_sites
        )

    def build_marginal(self) -> MarginalDensity:
        """Return the density for a move between modes."""
        terms = self._get_terms(is_observed=True) + self._get_terms(is_observed=False)
        barriers = get_boundary_barriers(self.plan.reduced_structure, self.continuous)
        return MarginalDensity(self.bijection, build_program(terms + barriers), None, self._summed_kernels)

    @cached_property
    def _evaluate_batch(self) -> Callable[..., Any]:
        likelihoods = self._get_terms(is_observed=True)
        terms = build_program(likelihoods + self._get_terms(is_observed=False))
        marginal = jax.device_put(MarginalDensity(self.bijection, terms, None, self._summed_kernels))
        arguments = self._get_batch(self._build_arguments(np.zeros((1, self.dimension)), None, None), 0)
        compile_batch = partial(_evaluate_points.compile, marginal, *arguments, likelihood_count=len(likelihoods))
        try:
            return partial(compile_batch(has_gradient=True), marginal)
        except ValueError, TypeError, NotImplementedError:  # A while loop or a callback has no reverse-mode rule.
            return partial(compile_batch(has_gradient=False), marginal)

    @cached_property
    def _convert_batch(self) -> Callable[..., Any]:
        sampled_sites = [
            site
            for site in self.continuous
            if self.plan.reduced_structure.factors[site].distribution_type not in _UNSAMPLED_PRIORS
        ]
        sampled_sites = sampled_sites[:_MAX_PRIOR_SITES]
        draws = {site: self.plan.model.trace_prior_draw(self.plan.structure, site, KEY_INPUT) for site in sampled_sites}
        samplers = {site: build_program(draw) for site, draw in draws.items() if draw and site not in draw.inputs}
        marginal = MarginalDensity(self.bijection, build_program([]), None, self._summed_kernels)
        return partial(_convert_points, *jax.device_put((marginal, samplers)))

    def _get_batch(self, arguments: Any, start: int) -> Any:
        return jax.tree.map(lambda x: x.take(np.arange(start, start + self.batch_size), 0, mode="wrap"), arguments)

    def _map_batches(self, get_function: Callable[[], Callable[..., Any]], arguments: tuple[Any, ...]) -> Any:
        point_count = len(arguments[0])
        with jax.enable_x64(self.plan.x64), self._select_device():
            function = get_function()
            results = [function(*self._get_batch(arguments, start)) for start in range(0, point_count, self.batch_size)]
            return jax.tree.map(lambda *parts: np.concatenate(parts)[:point_count], *results)

    @property
    def dtype(self) -> type[np.floating]:
        return np.float64 if self.plan.x64 else np.float32

    def _fill_values(self, sites: Sequence[str], values: Mapping[str, np.ndarray] | None, point_count: int) -> Arrays:
        nodes = {site: self.latents[site].value for site in sites}
        return {
            site: np.asarray(values[site], node.dtype) if values else np.zeros((point_count, *node.shape), node.dtype)
            for site, node in nodes.items()
        }

    @np.errstate(over="ignore")
    def _build_arguments(
        self, positions: np.ndarray, values: Mapping[str, np.ndarray] | None, subsamples: Subsamples | None
    ) -> tuple[Any, ...]:
        point_count = len(positions)
        key_data, row_counts = subsamples or Subsamples(
            np.zeros((point_count, 2), np.uint32), np.full(point_count, np.inf)
        )
        conditioned = self._fill_values(self.conditioned, values, point_count)
        return positions.astype(self.dtype), conditioned, key_data, row_counts.astype(self.dtype)

    def evaluate_positions(
        self,
        positions: np.ndarray,
        values: Mapping[str, np.ndarray] | None = None,
        subsamples: Subsamples | None = None,
    ) -> Evaluation:
        """Evaluate positions of shape [point, coordinate]. `values` gives the conditioned sites for each point."""
        arguments = self._build_arguments(positions, values, subsamples)
        log_density, gradient = self._map_batches(lambda: self._evaluate_batch, arguments)
        return Evaluation(
            np.where(np.isfinite(log_density), log_density, -np.inf).astype(float), gradient.astype(float)
        )

    @np.errstate(over="ignore")
    def convert_points(
        self, positions: np.ndarray, values: Mapping[str, np.ndarray] | None, sources: int | np.ndarray, seed: int = 0
    ) -> tuple[np.ndarray, Arrays]:
        """Return the positions and the values of points whose sites come from a value, a position or the prior.

        Args:
            positions: Of shape [point, coordinate].
            values: Each site as [point, ...], or None if no site is conditioned or taken from its value.
            sources: FROM_VALUE, FROM_POSITION or FROM_PRIOR, broadcast to [point, continuous site]. A site with no
                prior sampler is taken from the position.
            seed: For the prior draws, and for the summed-out sites, which are drawn given the continuous sites.
        """
        point_count = len(positions)
        key_data: np.ndarray = np.random.default_rng(seed).integers(2**32, size=(point_count, 2), dtype=np.uint32)
        sources = np.broadcast_to(np.asarray(sources, np.int32), (point_count, len(self.continuous)))
        arguments = positions.astype(self.dtype), self._fill_values(self.sites, values, point_count), sources, key_data
        positions, values = self._map_batches(lambda: self._convert_batch, arguments)
        return positions.astype(float), values

    def constrain_positions(self, positions: np.ndarray, values: Mapping[str, np.ndarray] | None = None) -> Arrays:
        """Return the values of the sites at `positions`. `values` gives the conditioned sites."""
        return self.convert_points(positions, values, FROM_POSITION)[1]

    def unconstrain_values(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the positions of the sites' `values`, which are given as [point, ...]."""
        return self.convert_points(np.zeros((len(values[self.sites[0]]), self.dimension)), values, FROM_VALUE)[0]


def _hash_rows(key_data: Array, shape: tuple[int, ...]) -> Array:
    """Return a pseudo-random number in [0, 1] for each row. Threefry would cost more than most densities do."""
    hashes = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) * (key_data[0] | 1) + key_data[1]
    return (hashes ^ (hashes >> 15)) * np.uint32(0x85EBCA77) / 2.0**32


@partial(jit_low_optimization, static_argnames=("likelihood_count", "has_gradient"))
def _evaluate_points(
    marginal: MarginalDensity, *arguments: Any, likelihood_count: int, has_gradient: bool
) -> tuple[Array, Array]:
    # A summed-out site needs a value only for its shape.
    placeholders = {
        site: jnp.zeros(shape, int)
        for update in marginal.summed
        for site, shape in cast(DiscreteKernel, update).layout.shapes
    }

    def evaluate_single(position: Array, values: Any, key_data: Array, row_count: Array) -> tuple[Array, Array]:
        def subsample_rows(rows: Array) -> Array:
            fraction = jnp.minimum(row_count / max(rows.size, 1), 1)
            return jnp.where(_hash_rows(key_data, rows.shape) <= fraction, rows / fraction, 0)

        def compute_log_density(position: Array) -> Array:
            rows, _ = marginal.evaluate_rows(position, values | placeholders)
            return sum(
                (jnp.sum(x) for x in [*map(subsample_rows, rows[:likelihood_count]), *rows[likelihood_count:]]),
                jnp.zeros(()),
            )

        if has_gradient:
            return jax.value_and_grad(compute_log_density)(position)
        steps = jnp.diag(jnp.finfo(position.dtype).eps ** (1 / 3) * (1 + jnp.abs(position)))
        results = jax.lax.map(
            compute_log_density, jnp.concatenate([position[None], position + steps, position - steps])
        )
        above, below = jnp.split(results[1:], 2)
        return results[0], (above - below) / (2 * jnp.diag(steps))

    return jax.vmap(evaluate_single)(*arguments)


@partial(jit_low_optimization, optimization_level=0)
def _convert_points(marginal: MarginalDensity, samplers: dict[str, Program], *arguments: Any) -> tuple[Array, Any]:
    bijection = marginal.bijection

    def convert_single(position: Array, values: Any, sources: Array, key_data: Array) -> tuple[Array, Any]:
        unconstrained = bijection.layout.unflatten_vector(position)
        for index, (site, forward) in enumerate(zip(bijection.sites, bijection.forward_programs, strict=True)):
            value = jnp.where(sources[index] == FROM_VALUE, values[site], forward(values | unconstrained)[0])
            if site in samplers:
                inputs = values | {KEY_INPUT.name: jax.random.key_data(fold_in(wrap_key_data(key_data), index + 1))}
                value = jax.lax.cond(sources[index] == FROM_PRIOR, partial(samplers[site], inputs), lambda x=value: x)
            values = values | {site: value}
        redraw_summed_sites = partial(marginal.redraw_summed, fold_in(wrap_key_data(key_data), 0))
        position = bijection.unconstrain_values(values)
        return position, jax.lax.cond(jnp.any(sources != FROM_VALUE), redraw_summed_sites, dict, values)

    return jax.lax.map(lambda single: convert_single(*single), arguments)
