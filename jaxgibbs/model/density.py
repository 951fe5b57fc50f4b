"""A target distribution that is defined in JAX, without a NumPyro model."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from jaxgibbs.errors import ModelError
from jaxgibbs.model.model import Model
from jaxgibbs.random.keys import wrap_key_data

_FACTOR_NAME = "log_density"
_INT32_SUPPORT = constraints.integer_interval(-(2**31), 2**31 - 1)


class Density(Model):
    """A target distribution over named variables, which can be used wherever a `Model` is accepted.

    Args:
        start: A dict of initial values, or a function from a PRNG key to such a dict. The values determine the
            shapes, and a variable with integer values is discrete. Only a function gives the chains different initial
            values, which R-hat needs to detect a mode that some chains miss.
        log_density: A function from a dict of values to the log-density, up to an additive constant. If it is None,
            every variable needs a user-defined update in `plan(target, use=[...])`.
        supports: The NumPyro constraint of each constrained variable. The other variables are unconstrained.

    Raises:
        ModelError: If `start` does not give a dict, a variable is named "log_density", `supports` names a variable
            that is not in `start`, or `log_density` raises an exception.
    """

    def __init__(
        self,
        start: Mapping[str, Any] | Callable[[Array], Mapping[str, Any]],
        log_density: Callable[[dict[str, Array]], Array] | None = None,
        supports: Mapping[str, constraints.Constraint] | None = None,
    ) -> None:
        self._start = start
        self.has_density = log_density is not None
        supports = supports or {}
        example_values = {name: x[0] for name, x in self.sample_initial_values(np.random.default_rng(0), 1).items()}
        if unknown_names := set(supports) - set(example_values):
            raise ModelError(f"{min(unknown_names)} has a support but no starting value.")

        def define_model() -> None:
            values = {}
            for name, example in example_values.items():
                support = supports.get(name, constraints.real if example.dtype.kind == "f" else _INT32_SUPPORT)
                values[name] = numpyro.sample(name, dist.ImproperUniform(support, (), example.shape))
            if log_density:
                numpyro.factor(_FACTOR_NAME, log_density(values))

        define_model.__name__ = "density"  # for `repr`
        super().__init__(define_model)

    def sample_initial_values(self, rng: np.random.Generator, chain_count: int) -> dict[str, np.ndarray]:
        def sample_single_chain(key_data: Any) -> dict[str, Array]:
            values = self._start(wrap_key_data(key_data)) if callable(self._start) else self._start
            if not isinstance(values, Mapping) or _FACTOR_NAME in values:
                raise ModelError(f"start must give a dict of initial values that has no key {_FACTOR_NAME!r}.")
            return {name: jnp.asarray(x) for name, x in values.items()}

        key_data = rng.integers(2**32, size=(chain_count, 2), dtype=np.uint32)
        return jax.device_get(jax.vmap(sample_single_chain)(key_data))
