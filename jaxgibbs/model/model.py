"""A model function with its arguments."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpyro.primitives import Messenger

from jaxgibbs.compiler import use_cpu_device
from jaxgibbs.graph.nodes import Node
from jaxgibbs.model.checks import validate_structure
from jaxgibbs.model.copying import copy_inputs
from jaxgibbs.model.factors import WRAPPER_TYPES
from jaxgibbs.model.reader import trace_model, trace_prior_draw
from jaxgibbs.model.sparse import convert_sparse_matrices
from jaxgibbs.model.structure import Structure


class SiteMetadata(NamedTuple):
    """Properties of a sample site that its `Factor` does not record."""

    reinterpreted_axis_count: int  # trailing axes of `Factor.batch_shape` that `to_event` made part of one event
    base_event_shape: tuple[int, ...]  # of the distribution without those axes
    is_discrete: bool


class Snapshot(NamedTuple):
    """The state of a model when a `Structure` was read from it."""

    model: Model  # with a copy of the function's arguments, closure variables and global variables
    sites: dict[str, SiteMetadata]
    prng_key_count: int  # calls of `numpyro.prng_key`


_SNAPSHOTS: WeakKeyDictionary[Structure, Snapshot] = WeakKeyDictionary()


def get_snapshot(structure: Structure) -> Snapshot:
    """Return the snapshot that `Model.read_structure` took when it returned `structure`."""
    return _SNAPSHOTS[structure]


class _MetadataRecorder(Messenger):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)
        self.sites: dict[str, SiteMetadata] = {}

    def __enter__(self) -> None:
        self.prng_key_count = 0
        super().__enter__()

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        self.prng_key_count += msg["type"] == "prng_key"
        if msg["type"] != "sample":
            return
        base = msg["fn"]
        while type(base) in WRAPPER_TYPES:
            base = base.base_dist
        is_discrete = base.support is not None and base.support.is_discrete is True
        self.sites[msg["name"]] = SiteMetadata(
            msg["fn"].event_dim - base.event_dim, tuple(base.event_shape), is_discrete
        )


class Model:
    """A NumPyro model function together with its arguments.

    The constructor traces the function and validates the data. The model stores references to its arguments. `plan`
    and `sample` read the arguments again and copy them, so an in-place change to an array affects later plans, but no
    existing plan or posterior.

    Args:
        function: The NumPyro model function.
        *args: Its positional arguments. SciPy sparse matrices are converted to JAX's BCOO format.
        **kwargs: Its keyword arguments, which are converted in the same way.

    Attributes:
        latent_shapes: The shape of each latent site, by name.
        has_density: Whether the joint density is defined. It is false only for a `Density` with no `log_density`.

    Raises:
        ModelError: If the function raises an exception, has no latent site, or is given invalid data.
    """

    has_density = True

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.latent_shapes = {name: latent.value.shape for name, latent in self.trace_structure().latents.items()}

    def read_structure(self) -> Structure:
        """Trace and validate the function with the current values of its arguments, and take a snapshot of them.

        Returns:
            The structure, for which `get_snapshot` returns the snapshot.

        Raises:
            ModelError: If the model or its data are invalid.
        """
        recorder = _MetadataRecorder(self.call_function)
        structure = self.trace_structure(recorder)
        model = copy.copy(self)
        model.function, model.args, model.kwargs = copy_inputs((self.function, self.args, self.kwargs))
        _SNAPSHOTS[structure] = Snapshot(model, recorder.sites, recorder.prng_key_count)
        return structure

    @use_cpu_device()
    def trace_structure(self, call_model: Callable[[], Any] | None = None) -> Structure:
        """Trace and validate the model without taking a snapshot.

        Args:
            call_model: The function to trace. The default is `self.call_function`.

        Returns:
            The factors, latent sites and deterministic sites of the model, as graph nodes.

        Raises:
            ModelError: If the model or its data are invalid.
        """
        structure = trace_model(call_model or self.call_function)
        nonlocals_and_globals = inspect.getclosurevars(self.function)[:2] if inspect.isfunction(self.function) else ()
        validate_structure(structure, [self.args, self.kwargs, *nonlocals_and_globals])
        return structure

    def trace_prior_draw(self, structure: Structure, site: str, key_data: Node) -> Node | None:
        """Trace a draw of one latent site from its prior, given its parents.

        Args:
            structure: The structure of this model.
            site: The name of the site.
            key_data: The input node for the data of a PRNG key.

        Returns:
            The node for the draw, or None if the site's distribution has no sampler.
        """
        return trace_prior_draw(self.call_function, structure, site, key_data)

    def call_function(self) -> Any:
        """Call the model function with the stored arguments, under the active NumPyro handlers.

        Returns:
            The return value of the function.
        """
        return self.call_with_arguments(self.args, self.kwargs)

    def call_with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model function with other arguments, under the active NumPyro handlers.

        Args:
            args: The positional arguments.
            kwargs: The keyword arguments.

        Returns:
            The return value of the function.
        """
        return self.function(*convert_sparse_matrices(args), **convert_sparse_matrices(kwargs))

    def sample_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        """Return the initial values that the user specified. Only a `Density` has any.

        Args:
            rng: The source of randomness.
            chain_count: The number of chains.

        Returns:
            An array of shape [chain_count, ...] for each site that has a specified initial value.
        """
        return {}

    def __repr__(self) -> str:
        sites = ", ".join(f"{name}{list(shape) or ''}" for name, shape in self.latent_shapes.items())
        return f"Model({getattr(self.function, '__name__', 'function')}: {sites})"
