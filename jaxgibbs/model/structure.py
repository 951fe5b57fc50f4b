"""The result of tracing a model: graph nodes for its factors, latent sites and deterministic sites."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import Node, make_constant, make_input
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.pytree import pytree, static

UNBOUNDED = 2**29  # represents the absence of a bound on an integer site
_MIN_WIDE_RANGE = 64  # the smallest difference between the bounds for which `has_wide_range` is true
_MAX_INITIAL_OFFSET = 3  # of an initial value with no upper bound, from 0 or from a positive lower bound
_MAX_DISPERSED_OFFSET = 20_000  # the same, for a dispersed initial value


@pytree
class ConstraintCheck:
    """The test of a value or a parameter against its NumPyro constraint.

    Attributes:
        description: Completes the error message "it must be ...".
        is_satisfied: The Boolean result, which broadcasts against the factor's batch shape.
        allows_any_real: Whether the constraint is the real line, so that only NaN and infinity violate it.
    """

    description: str = static()
    is_satisfied: Node
    allows_any_real: bool = static()


@pytree
class Factor:
    """The term of the joint density for one sample site.

    The wrappers `MaskedDistribution`, `ExpandedDistribution` and `Independent` are removed from its distribution. Each
    element of `batch_shape` is called a row. The value, the parameters, the mask and the weight broadcast against it.

    Attributes:
        name: The name of the site.
        distribution_type: The class of the unwrapped distribution.
        batch_shape: The shape of the unwrapped distribution's log-density.
        is_observed: Whether the site is observed.
        value: The observed data, or the input node of a latent site.
        parameters: The parameters of the unwrapped distribution, by name.
        mask: Whether each row is included in the density.
        weight: The multiplier of each row's log-density, from `handlers.scale`.
        log_density: NumPyro's log-density of each row, masked and weighted.
        constraint_checks: The checks that every unmasked row must pass, by the name of a parameter or "value".
        inner_factors: The components of a compound distribution, with no mask or weight. See compound.py.
    """

    name: str = static()
    distribution_type: type = static()
    batch_shape: tuple[int, ...] = static()
    is_observed: bool = static()
    value: Node
    parameters: dict[str, Node]
    mask: Node
    weight: Node
    log_density: Node
    constraint_checks: dict[str, ConstraintCheck]
    inner_factors: tuple[Factor, ...]

    @property
    def inputs(self) -> frozenset[str]:
        """The names of the latent sites that the log-density depends on."""
        return self.log_density.inputs

    @property
    def is_weighted(self) -> bool:
        """Whether some row may have a weight other than 0 or 1."""
        return bool(self.weight.inputs) or not np.isin(evaluate_constant(self.weight), (0, 1)).all()

    @property
    def is_unmasked_and_unweighted(self) -> bool:
        return all(not node.inputs and np.all(evaluate_constant(node) == 1) for node in (self.mask, self.weight))


@dataclass(frozen=True, eq=False)
class Latent:
    """An unobserved sample site, with the maps between its support and unconstrained coordinates.

    Attributes:
        name: The name of the site.
        value: The input node for its value.
        unconstrained: A separate input node for its unconstrained coordinates.
        constrained: The value, computed from `unconstrained`.
        log_jacobian: The terms of the log-determinant of the Jacobian of that map.
        unconstrained_from_value: The unconstrained coordinates, computed from `value`.
        bounds: The inclusive lower and upper bounds, if each element is an integer in a range.
        is_near_boundary: For a censored site, whether `value` is near a floating-point limit. See censoring.py.
    """

    name: str
    value: Node
    unconstrained: Node
    constrained: Node
    log_jacobian: Node
    unconstrained_from_value: Node
    bounds: tuple[Node, Node] | None = None
    is_near_boundary: Node | None = None

    @classmethod
    def make_auxiliary(cls, name: str, shape: tuple[int, ...], upper_bound: Node | None = None) -> Self:
        """Return a site for an auxiliary variable: integers from 0 to `upper_bound`, or real numbers if it is None."""
        unconstrained = make_input(f"{name} (unconstrained)", shape, jnp.result_type(float))
        value = make_input(name, shape, jnp.result_type(int if upper_bound else float))
        log_jacobian = make_constant(0, unconstrained.dtype)
        if upper_bound is None:
            return cls(name, value, unconstrained, unconstrained, log_jacobian, value)
        zeros, float_value = trace_function(
            lambda u, x: (jnp.zeros_like(u, int), x.astype(float)), unconstrained, value
        )
        bounds = make_constant(0, value.dtype), upper_bound
        return cls(name, value, unconstrained, zeros, log_jacobian, float_value, bounds)

    def get_integer_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the inclusive lower and upper bounds of each element.

        A bound that depends on another site is returned as -UNBOUNDED or UNBOUNDED, and the density enforces it.
        """
        assert self.bounds
        low, high = (
            default if bound.inputs else np.clip(evaluate_constant(bound), -UNBOUNDED, UNBOUNDED)
            for bound, default in zip(self.bounds, (-UNBOUNDED, UNBOUNDED), strict=True)
        )
        return np.broadcast_to(low, self.value.shape).astype(int), np.broadcast_to(high, self.value.shape).astype(int)

    def sample_initial_integers(self, rng: np.random.Generator, chain_count: int) -> np.ndarray:
        """Return draws [chain, ...] that are uniform within the bounds, or near 0 where a bound is absent."""
        low, high = self.get_integer_bounds()
        low = np.where(low > -UNBOUNDED, low, np.minimum(high, 0))
        high = np.where(high < UNBOUNDED, high, np.maximum(low, 0) + _MAX_INITIAL_OFFSET)
        return rng.integers(low, high + 1, (chain_count, *self.value.shape)).astype(self.value.dtype)

    def sample_dispersed_integers(self, rng: np.random.Generator, chain_count: int) -> np.ndarray:
        """Return `sample_initial_integers`, plus a log-uniform offset in about half of the chains.

        The offset is added only to elements that have no upper bound.
        """
        values = self.sample_initial_integers(rng, chain_count)
        is_dispersed_chain = rng.random((chain_count,) + (1,) * len(self.value.shape)) < 0.5
        is_dispersed = is_dispersed_chain & (self.get_integer_bounds()[1] >= UNBOUNDED)
        offsets = _MAX_DISPERSED_OFFSET ** rng.random(values.shape)
        return values + (is_dispersed * offsets).astype(values.dtype)

    @property
    def has_wide_range(self) -> bool:
        """Whether the site is discrete, with so many values that its update proposes only nearby ones."""
        return bool(self.bounds and np.any(np.subtract(*self.get_integer_bounds()[::-1]) >= _MIN_WIDE_RANGE))

    @property
    def is_real(self) -> bool:
        """Whether each element's support is the whole real line."""
        return self.constrained is self.unconstrained

    @property
    def is_discrete(self) -> bool:
        return self.value.dtype.kind == "i"


@dataclass(frozen=True, eq=False)
class Structure:
    """A traced model. Each dictionary is keyed by site name, in the order in which the model declares the sites."""

    latents: dict[str, Latent]
    factors: dict[str, Factor]
    deterministics: dict[str, Node]

    @property
    def _site_nodes(self) -> dict[str, Node]:
        return {name: latent.value for name, latent in self.latents.items()} | self.deterministics

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each latent or deterministic site."""
        return {name: tuple(node.shape) for name, node in self._site_nodes.items()}

    def count_bytes(self, sites: Iterable[str]) -> int:
        """Return the size of one draw of the latent or deterministic `sites`."""
        nodes = self._site_nodes
        return sum(math.prod(nodes[site].shape) * nodes[site].dtype.itemsize for site in sites)

    def validate_latent_names(self, sites: Iterable[str]) -> None:
        """Raise ModelError if `sites` is empty or contains a name that is not a latent site."""
        names = list(sites)
        if not names or (unknown_names := [name for name in names if name not in self.latents]):
            cause = f"{unknown_names[0]} is not a latent site" if names else "The list of sites is empty"
            raise ModelError(f"{cause}. The model has {', '.join(self.latents)}.")

    def make_layout(self, sites: Iterable[str]) -> Layout:
        """Return the layout of the values of the latent `sites`, in that order."""
        return Layout(tuple((site, self.latents[site].value.shape) for site in sites))

    def get_dependent_factors(self, sites: Iterable[str]) -> list[Factor]:
        """Return the factors that depend on any of `sites`. Their product is proportional to the full conditional."""
        names = set(sites)
        return [factor for factor in self.factors.values() if factor.inputs & names]

    def find_connected_components(self, sites: Iterable[str]) -> list[list[str]]:
        """Partition `sites` so that no factor depends on two components. The order of `sites` is preserved."""
        names = list(sites)
        components = [{site} for site in names]
        for factor in self.factors.values():
            if adjacent := [component for component in components if component & factor.inputs]:
                components = [component for component in components if component not in adjacent]
                components.append(set().union(*adjacent))
        ordered_components = ([site for site in names if site in component] for component in components)
        return sorted(ordered_components, key=lambda component: names.index(component[0]))
