"""User-defined families: a NumPyro distribution, and an augmentation that makes it Gaussian in one parameter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.families import registry
from jaxgibbs.families.forms import AugmentedForm, FactorAnalysis, Likelihood, Quadratic, RowArray, reject_factor
from jaxgibbs.families.rows import collect_inputs, evaluate_rows
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.pytree import pytree, static

_MEAN_PRECISION_DRAW_COUNT = 16  # in the Monte Carlo estimate of the mean precision
# A tail counts as decaying unless the log-density is above the threshold at a predictor far beyond any data.
_TAIL_PREDICTOR = 1e30
_TAIL_LOG_DENSITY_THRESHOLD = -1e3


def register(
    kind: type[dist.Distribution], *, predictor: str, augment: Callable[..., tuple[Array, Array]], name: str
) -> None:
    """Give Gibbs updates to a NumPyro distribution of scalars that auxiliary variables make Gaussian.

    Given the auxiliary variables, the density must be proportional to `exp(-weight * eta**2 / 2 + shift * eta)` in one
    parameter `eta`. The family applies to unweighted factors whose value and other parameters are data. Registering a
    class again replaces its family.

    Args:
        kind: A subclass of `numpyro.distributions.Distribution` that has no built-in family. Its constructor must
            accept the keys of its `arg_constraints` as keyword arguments.
        predictor: The name of the parameter `eta`.
        augment: Called as `augment(key, eta, value=..., **other_parameters)`, with arrays of one shape. It samples the
            auxiliary variables given `eta`, and returns `(weight, shift)`. JAX must be able to trace it.
        name: The name that a plan prints for this augmentation.

    Raises:
        ModelError: If `kind` is not a distribution class, has a built-in family, or has no parameter `predictor`.
    """
    if dist.Distribution not in getattr(kind, "__mro__", ()):
        raise ModelError(f"kind must be a NumPyro distribution class, such as BernoulliLogits, not {kind!r}.")
    if kind in registry.BUILT_IN_ANALYZERS:
        raise ModelError(f"{kind.__name__} has a built-in family. Register a subclass of it instead.")
    if predictor not in kind.arg_constraints:
        raise ModelError(
            f"{kind.__name__} has no parameter {predictor}. predictor must be one of {', '.join(kind.arg_constraints)}."
        )
    registry.CUSTOM_ANALYZERS[kind] = [partial(_analyze_custom, _CustomFamily(kind, predictor, augment, name))]


class _CustomFamily(NamedTuple):
    """The arguments of `register`."""

    distribution_type: type
    predictor_name: str
    augment: Callable[..., tuple[Array, Array]]
    name: str

    def build_distribution(self, parameters: dict[str, Array]) -> dist.Distribution:
        try:
            with lock_numpyro_state():
                return self.distribution_type(**parameters)
        except TypeError as error:
            raise ModelError(
                f"The constructor of {self.distribution_type.__name__} must accept exactly the keys of its "
                f"arg_constraints: {error}"
            ) from error


def _analyze_custom(family: _CustomFamily, factor: Factor) -> FactorAnalysis:
    data = {"value": factor.value, **factor.parameters}
    predictor = data.pop(family.predictor_name, None)
    has_latent_data = collect_inputs([*data.values(), factor.mask, factor.weight])
    if has_latent_data or predictor is None or np.any(evaluate_constant(factor.weight) != 1):
        return reject_factor(factor, f"{family.name} needs unweighted data, with only {family.predictor_name} unknown")
    predictor = trace_function(lambda eta: jnp.broadcast_to(eta, factor.batch_shape), predictor)
    arrays, mask = jax.tree.map(lambda node: evaluate_rows(factor, node).astype(float), (data, factor.mask))
    return FactorAnalysis(AugmentedForm(predictor, _CustomLikelihood(family, arrays, mask)), factor.log_density)


@pytree
class _CustomLikelihood(Likelihood):
    family: _CustomFamily = static()
    data: dict[str, RowArray]  # the value, and the parameters other than the predictor
    mask: RowArray

    @property
    def augmentation(self) -> str:  # type: ignore[override]
        return self.family.name

    def _mask_rows(self, x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.where(self.mask > 0, jnp.broadcast_to(x, shape), 0)

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        def compute_log_density(eta: Array) -> Array:
            parameters = {**self.data, self.family.predictor_name: eta}
            value = parameters.pop("value")
            return self.family.build_distribution(parameters).log_prob(value)

        log_density, derivative = jax.jvp(compute_log_density, (eta,), (jnp.ones_like(eta),))
        return self._mask_rows(log_density, jnp.shape(eta)), self._mask_rows(derivative, jnp.shape(eta))

    def augment(self, key: Array, eta: Array) -> Quadratic:
        data = {name: jnp.broadcast_to(x, eta.shape) for name, x in self.data.items()}
        try:
            precision, linear_term = self.family.augment(key, eta, **data)
        except Exception as error:
            raise ModelError(f"The augmentation {self.family.name} failed with {describe_failure(error)}") from error
        return Quadratic(self._mask_rows(precision, eta.shape), self._mask_rows(linear_term, eta.shape))

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return np.asarray(_estimate_mean_precision(self, eta), float)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        return self._drop_zero_rows(groups, self.mask)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        def has_decayed(predictor: float) -> np.ndarray:
            eta = jnp.asarray(np.full(len(self.mask), predictor, np.float32))
            return ~(np.asarray(self.compute_log_density_and_derivative(eta)[0]) > _TAIL_LOG_DENSITY_THRESHOLD)

        return has_decayed(-_TAIL_PREDICTOR), has_decayed(_TAIL_PREDICTOR)


@jit_low_optimization
def _estimate_mean_precision(likelihood: _CustomLikelihood, eta: Array) -> Array:
    keys = jax.random.split(jax.random.key(0), _MEAN_PRECISION_DRAW_COUNT)
    return jax.lax.map(lambda key: likelihood.augment(key, eta).precision, keys).mean(0)
