"""The forms in which a family represents a factor, and the `Likelihood` interface that the Gaussian kernels use.

A row is one element of a factor's flattened predictor, and `eta` is the value of the predictor in each row.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.families.rows import collect_inputs
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree

# One element for each row: a NumPy array on the host, and a JAX array in compiled code. Methods accept both.
RowArray = Any


class Quadratic(NamedTuple):
    """The log-density -precision * eta^2 / 2 + linear_term * eta of each row."""

    precision: Array
    linear_term: Array

    def absorb_offset(self, offset: Array) -> Quadratic:
        """Substitute eta = x + offset, and return the quadratic in x, up to a constant."""
        return Quadratic(self.precision, self.linear_term - self.precision * offset)


class Likelihood(ABC):
    """A unimodal density for each row, as a function of that row's predictor `eta`.

    Subclasses are pytrees whose leaves have one element for each row. A row whose leaves are all 0 must contribute
    nothing, because kernels pad with zeros. `compute_log_density_and_derivative` and `augment` are traced by JAX, and
    the other methods run on the host.

    Attributes:
        augmentation: The name that a plan prints for the auxiliary variables.
        is_log_concave: Whether the log-density is proved concave in `eta`. If so, a model may skip the mode search.
        is_smoothly_concave: Whether the second derivative is a usable curvature. If not, `compute_mean_precision`
            replaces it.
        has_constant_precision: Whether `augment` returns the same precision in every draw.
        class_count: The number of consecutive rows that share one density, as the classes of a softmax do.
    """

    augmentation: str
    is_log_concave = False
    is_smoothly_concave = True
    has_constant_precision = False
    class_count = 1

    @property
    def has_large_log_densities(self) -> bool:
        """Whether a row's log-density can be so large at the mode that float32 rounds away its changes."""
        return False

    @abstractmethod
    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        """Return each row's log-density, up to a constant, and its derivative with respect to `eta`."""

    @abstractmethod
    def augment(self, key: Array, eta: Array) -> Quadratic:
        """Sample the auxiliary variables given `eta`, and return the log-density of `eta` given them."""

    @abstractmethod
    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        """Return the mean of the precision from `augment`, or without augmentation an estimate of the curvature.

        It serves only for preconditioning and tuning, so an approximation does not bias the draws.
        """

    @abstractmethod
    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        """Represent the same density with as few rows as possible.

        Args:
            groups: The group index of each row. The rows of one group have equal predictors.

        Returns:
            The group index of each new row, and the likelihood of the new rows.
        """

    @abstractmethod
    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks of the rows: those whose density tends to 0 as eta -> -inf, and as eta -> +inf."""

    def bound_third_derivative(self) -> np.ndarray | None:
        """Return a bound over all `eta` on the magnitude of each row's third derivative, or None if none is known.

        With a bound, a block on tall data reads only a few random rows in most sweeps.
        """
        return None

    def build_contrasts(self, design: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        """Return a design and a likelihood of independent rows whose density decays in the same directions."""
        return design, self

    def prepare_augmentation(self, original_row_count: int) -> tuple[np.ndarray, Self] | str | None:
        """Find the rows on which `augment` can be called.

        Args:
            original_row_count: The number of rows before `pool_rows`.

        Returns:
            None if these rows can be augmented as they are. Otherwise, either the source index of each replacement row
            with the likelihood of those rows, or the reason why no augmentation exists.
        """
        return None

    def _drop_zero_rows(self, groups: np.ndarray, row_weights: RowArray) -> tuple[np.ndarray, Self]:
        """Implement `pool_rows` for rows that cannot be merged, by dropping those where `row_weights` is 0."""
        indices = np.flatnonzero(row_weights)
        return groups[indices], jax.tree.map(lambda leaf: leaf[indices], self)


@pytree
class GaussianLikelihood(Likelihood):
    """The log-density -(inverse_scale * eta)^2 / 2, which needs no augmentation. Subclasses are its scale mixtures."""

    inverse_scale: RowArray

    augmentation = "none"
    is_log_concave = True

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        standardized = self.inverse_scale * eta
        return -(standardized**2) / 2, -self.inverse_scale * standardized

    def augment(self, key: Array, eta: Array) -> Quadratic:
        return Quadratic(jnp.square(self.inverse_scale), jnp.zeros_like(self.inverse_scale))

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        return np.square(self.inverse_scale)

    def pool_rows(self, groups: np.ndarray) -> tuple[np.ndarray, Self]:
        return self._drop_zero_rows(groups, self.inverse_scale)

    def get_tail_decay_masks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.inverse_scale != 0, self.inverse_scale != 0


def replace_fields(likelihood: Any, fields: Mapping[str, RowArray]) -> Any:
    """Return a copy of `likelihood` with new values of the named fields."""
    return replace(likelihood, **fields)


@dataclass(frozen=True)
class GaussianForm:
    """A Gaussian, or a scale mixture of Gaussians, in inverse_scale * predictor, plus terms free of the predictor.

    Attributes:
        predictor: The residual, value - loc. For a multivariate normal, it is whitened by the covariance.
        inverse_scale: The square root of each row's precision, in the predictor's shape.
        unit_likelihood: The likelihood with an inverse scale of 1 in the rows that are used, and 0 in the others.
        covariance_inputs: The latent sites on which the covariance matrix depends.
        unwhitened_residual: The residual before whitening, if `covariance_inputs` is not empty.
    """

    predictor: Node
    inverse_scale: Node
    unit_likelihood: GaussianLikelihood
    covariance_inputs: frozenset[str] = frozenset()
    unwhitened_residual: Node | None = None

    @property
    def likelihood(self) -> GaussianLikelihood:
        """The likelihood with the inverse scale filled in, unless that is a latent field."""
        if self.inverse_scale.inputs:
            return self.unit_likelihood
        inverse_scale = np.where(self.unit_likelihood.inverse_scale, evaluate_constant(self.inverse_scale).ravel(), 0)
        return replace(self.unit_likelihood, inverse_scale=inverse_scale.astype(float))

    @property
    def latent_fields(self) -> dict[str, Node]:
        """The fields of the likelihood that depend on latent sites, by name."""
        return {"inverse_scale": self.inverse_scale} if self.inverse_scale.inputs else {}

    @property
    def parameter_inputs(self) -> frozenset[str]:
        """The latent sites on which the scale or the covariance depends."""
        return self.inverse_scale.inputs | self.covariance_inputs

    @property
    def unwhitened_predictor(self) -> Node:
        """The predictor before any whitening by a latent covariance."""
        return self.unwhitened_residual or self.predictor


@dataclass(frozen=True)
class AugmentedForm:
    """A non-Gaussian likelihood of the flattened predictor. Most become Gaussian given auxiliary variables.

    Attributes:
        predictor: The node whose flattened value is `eta`.
        likelihood: The density of each row. Its latent fields hold placeholders.
        latent_fields: The fields of the likelihood that depend on latent sites, by name, in the predictor's shape.
    """

    predictor: Node
    likelihood: Likelihood
    latent_fields: Mapping[str, Node] = field(default_factory=dict)

    @property
    def parameter_inputs(self) -> frozenset[str]:
        """The latent sites on which the fields of the likelihood depend."""
        return collect_inputs(self.latent_fields.values())

    @property
    def unwhitened_predictor(self) -> Node:
        """The predictor, which this form never whitens."""
        return self.predictor


@dataclass(frozen=True)
class ConstantForm:
    """A density that depends on no latent site."""


@dataclass(frozen=True)
class UnsupportedForm:
    """A density that the Gaussian kernels cannot use. A plan prints `reason` after the factor's name."""

    reason: str


SupportedForm = GaussianForm | AugmentedForm
Form = SupportedForm | ConstantForm | UnsupportedForm


class PowerForm(NamedTuple):
    """exponent * log(base) + complement_exponent * log(1 - base) - rate * base, plus terms free of the base.

    The fields are arrays during tracing and nodes after it. None means that a term is absent.
    """

    base: Any
    exponent: Any
    complement_exponent: Any = None
    rate: Any = None


@dataclass(frozen=True)
class FactorAnalysis:
    """What a family has derived from a factor.

    Attributes:
        form: The structure that the planner may exploit.
        log_density: The masked and weighted log-density, in the factor's batch shape. It is stable in the tails.
        terms: Cheaper nodes whose elements have the same sum, if there are any.
    """

    form: Form
    log_density: Node
    terms: tuple[Node, ...] | None = None

    def add_term(self, term: Node) -> Self:
        """Return a copy with `term` appended to `terms`."""
        return replace(self, terms=(*(self.terms or ()), term))


def reject_factor(factor: Factor, reason: str) -> FactorAnalysis:
    """Return an analysis with an `UnsupportedForm` and NumPyro's log-density."""
    return FactorAnalysis(UnsupportedForm(reason), factor.log_density)
