"""Selection between the user's priors and the defaults, with validation of the user's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import numpyro.distributions as dist

from jaxgibbs.errors import ModelError
from jaxgibbs.model.factors import get_base_constraint
from jaxgibbs.priors import Shrinkage
from jaxgibbs.regression.defaults import LKJ_CONCENTRATION
from jaxgibbs.regression.design import Design
from jaxgibbs.regression.messages import build_unknown_name_error
from jaxgibbs.regression.prior_formats import format_prior, is_flat

type CoefficientPrior = dist.Distribution | Shrinkage | None

_NEGATIVE_PROBE = np.float32(-1e-6)  # a support that contains this value is not restricted to positive numbers


@dataclass
class PriorSelector:
    """Returns the user's prior for a name if there is one, and otherwise the default.

    Attributes:
        prior: The `prior` argument of `regress`.
        priors: The `priors` argument of `regress`.
        descriptions: The text that a fit prints for each prior selected so far, by name.
        valid_names: The keys of `priors` that are known so far to refer to something in the model.
    """

    prior: CoefficientPrior
    priors: Mapping[str, dist.Distribution]
    descriptions: dict[str, str] = field(default_factory=dict)
    valid_names: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        shared = [("prior", self.prior)] if self.prior and not isinstance(self.prior, Shrinkage) else []
        for name, prior in [*shared, *self.priors.items()]:
            if not isinstance(prior, dist.Distribution):
                raise ModelError(f"The prior of {name} must be a NumPyro distribution, not {prior!r}.")

    @property
    def has_flat_prior(self) -> bool:
        return any(map(is_flat, [self.prior, *self.priors.values()]))

    def select_scalar_prior(self, name: str, default: dist.Distribution, note: str = "") -> dist.Distribution:
        """Select a continuous scalar distribution. `note` is appended to the description of the default."""
        prior = self._select_prior(name, default, format_prior(default) + note)
        if prior.shape() or prior.support.is_discrete:
            raise ModelError(
                f"The prior of {name} must be a continuous distribution of one number, not {format_prior(prior)}."
            )
        return prior

    def select_positive_prior(
        self, name: str, default: dist.Distribution, default_description: str | None = None
    ) -> dist.Distribution:
        """Select a continuous distribution on positive numbers. The user's must be scalar, but the default need not."""
        if name not in self.priors:
            return self._select_prior(name, default, default_description)
        prior = self.select_scalar_prior(name, self.priors[name])
        if prior.support(_NEGATIVE_PROBE):
            raise ModelError(f"The prior of {name} must be on positive numbers, but it is {format_prior(prior)}.")
        return prior

    def select_correlation_prior(self, name: str, dimension: int) -> dist.Distribution:
        """Select an LKJ distribution of the Cholesky factor of a correlation matrix."""
        prior = self._select_prior(name, dist.LKJCholesky(dimension, LKJ_CONCENTRATION))
        if not isinstance(prior, dist.LKJCholesky) or prior.shape() != (dimension, dimension):
            raise ModelError(f"The prior of {name} must be an LKJCholesky of dimension {dimension}.")
        self.descriptions[name] = f"LKJ({format_prior(prior.concentration)})"
        return prior

    def select_cutpoint_prior(
        self, cutpoint_count: int, default: dist.Distribution, default_description: str | None = None
    ) -> dist.Distribution:
        """Select a distribution of ordered vectors. A flat prior is restricted to those."""
        prior = self._select_prior("cutpoints", default, default_description)
        if is_flat(prior):
            return dist.ImproperUniform(dist.constraints.ordered_vector, (), (cutpoint_count,))
        is_ordered = get_base_constraint(prior.support) is dist.constraints.ordered_vector
        if prior is not default and (prior.shape() != (cutpoint_count,) or not is_ordered):
            raise ModelError(f"The prior of cutpoints must be flat, or on ordered vectors of {cutpoint_count} numbers.")
        return prior

    def check_unused_priors(self) -> None:
        """Raise ModelError if a key of `priors` refers to nothing in the model."""
        if unused_names := set(self.priors) - self.valid_names:
            raise build_unknown_name_error(min(unused_names), sorted(self.valid_names), "term or parameter")

    def _select_prior(
        self, name: str, default: dist.Distribution, default_description: str | None = None
    ) -> dist.Distribution:
        prior = self.priors.get(name, default)
        self.valid_names.add(name)
        self.descriptions[name] = (name not in self.priors and default_description) or format_prior(prior)
        return prior


def find_penalized_columns(design: Design, prior: CoefficientPrior, priors: Mapping[str, object]) -> np.ndarray:
    """Return a mask of the columns of `design` that get a shrinkage prior.

    Raises:
        ModelError: If one of the prior's `controls` names no term or column.
    """
    if not isinstance(prior, Shrinkage):
        return np.zeros(len(design.labels), bool)
    for name in prior.controls:
        if name not in design.column_terms + design.labels:
            raise build_unknown_name_error(name, dict.fromkeys(design.column_terms), "term")
    exempt_names = {*prior.controls, *priors}
    return np.array(list(map(exempt_names.isdisjoint, zip(design.labels, design.column_terms, strict=True))), bool)


def has_default_prior(column: str, term: str, prior: CoefficientPrior, priors: Mapping[str, object]) -> bool:
    """Return whether neither `prior` nor `priors` covers the unpenalized design `column`, which belongs to `term`."""
    return not (isinstance(prior, dist.Distribution) or column in priors or term in priors)
