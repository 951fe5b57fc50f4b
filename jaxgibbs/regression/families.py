"""The families of `regress`: the distribution and the mean of an outcome, given the linear predictor `eta`."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import ndtr

from jaxgibbs.distributions import MultivariateProbit, OrderedProbit, Probit
from jaxgibbs.errors import ModelError
from jaxgibbs.random import uniform
from jaxgibbs.random._normal import compute_log_interval_probability, compute_quantile_between
from jaxgibbs.regression.messages import build_unknown_name_error

# A family's parameters and options by name, with the binomial "trials" and the observed "y" where they exist.
type FamilyInputs = Mapping[str, Any]

# Finite substitutes for an infinite bound, which would give NaN when it is multiplied by a probability of 0.
_MAX_BOUND = 1e30
_MAX_STANDARDIZED_BOUND = 1e4


class ResponseKind(Enum):
    """The type of response that a family models."""

    BINARY = auto()  # two levels, or successes out of trials
    REAL = auto()
    CENSORED = auto()
    COUNT = auto()
    ORDERED = auto()
    NOMINAL = auto()
    MULTIVARIATE = auto()  # several binary columns

    @property
    def is_categorical(self) -> bool:
        """Whether a response of one column is read as a factor."""
        return self in (ResponseKind.BINARY, ResponseKind.ORDERED, ResponseKind.NOMINAL)


class Family(NamedTuple):
    """A likelihood of `regress`.

    Attributes:
        response_kind: The type of response that it models.
        build_distribution: Returns the distribution of the outcome, given the linear predictor and the inputs.
        compute_mean: Returns the mean of the outcome, or the probability of each level, given the same arguments.
        parameter_names: The positive scalar parameters that are sampled with the coefficients.
        default_options: The constants that the user may set, with their defaults.
        has_logit_link: Whether the coefficients are log odds ratios.
        sample_outcome: Replaces the distribution's `sample`. It takes a key, the linear predictor and the inputs.
    """

    response_kind: ResponseKind
    build_distribution: Callable[[Array, FamilyInputs], dist.Distribution]
    compute_mean: Callable[[Array, FamilyInputs], Array]
    parameter_names: tuple[str, ...] = ()
    default_options: Mapping[str, float] = {}
    has_logit_link: bool = False
    sample_outcome: Callable[[Array, Array, FamilyInputs], Array] | None = None


def _build_logit(eta: Array, inputs: FamilyInputs) -> dist.Distribution:
    return dist.BinomialLogits(eta, inputs["trials"]) if "trials" in inputs else dist.BernoulliLogits(eta)


def _build_probit(eta: Array, inputs: FamilyInputs) -> dist.Distribution:
    return Probit(eta, inputs["trials"]) if "trials" in inputs else dist.BernoulliProbs(ndtr(eta))


def _build_tobit(eta: Array, inputs: FamilyInputs) -> dist.Distribution:
    y = inputs["y"][..., 0]
    normal = dist.Normal(eta, inputs["sigma"])
    return dist.IntervalCensoredDistribution(normal, y <= inputs["lower"], y >= inputs["upper"])


def _sample_tobit(key: Array, eta: Array, inputs: FamilyInputs) -> Array:
    """Clip a normal draw to the bounds. NumPyro's censored distribution would return it uncensored."""
    return jnp.clip(dist.Normal(eta, inputs["sigma"]).sample(key), inputs["lower"], inputs["upper"])


def _build_truncated(eta: Array, inputs: FamilyInputs) -> dist.Distribution:
    lower = max(inputs["lower"], -_MAX_BOUND)
    return dist.TruncatedNormal(eta, inputs["sigma"], low=lower, high=min(inputs["upper"], _MAX_BOUND))


def _sample_truncated(key: Array, eta: Array, inputs: FamilyInputs) -> Array:
    return eta + inputs["sigma"] * compute_quantile_between(uniform(key, eta.shape), *_standardize_bounds(eta, inputs))


def _standardize_bounds(eta: Array, inputs: FamilyInputs) -> list[Array]:
    return [(inputs[name] - eta) / inputs["sigma"] for name in ("lower", "upper")]


def _compute_bounded_mean(eta: Array, inputs: FamilyInputs, *, is_censored: bool) -> Array:
    """Return the mean of a normal variable that is censored at the bounds, or else truncated to them."""
    limit = _MAX_STANDARDIZED_BOUND
    lower, upper = (jnp.clip(bound, -limit, limit) for bound in _standardize_bounds(eta, inputs))
    log_normalizer = 0 if is_censored else compute_log_interval_probability(lower, upper)
    lower_density, upper_density = (jnp.exp(-(z**2) / 2 - log_normalizer) / np.sqrt(2 * np.pi) for z in (lower, upper))
    point_mass_term = lower * ndtr(lower) + upper * ndtr(-upper) if is_censored else 0
    return eta + inputs["sigma"] * (lower_density - upper_density + point_mass_term)


def _prepend_baseline(eta: Array) -> Array:
    """Prepend the baseline level's logit, which is 0."""
    return jnp.pad(eta, ((0, 0), (1, 0)))


def _define_location_family(build_distribution: Callable[..., dist.Distribution], **options: float) -> Family:
    return Family(ResponseKind.REAL, build_distribution, lambda eta, _: eta, ("sigma",), options)


def _define_count_family(*parameter_names: str) -> Family:
    def build_distribution(eta: Array, inputs: FamilyInputs) -> dist.Distribution:
        rate = jnp.exp(eta)
        base = dist.NegativeBinomial2(rate, inputs["shape"]) if "shape" in inputs else dist.Poisson(rate)
        return dist.ZeroInflatedDistribution(base, gate=inputs["inflation"]) if "inflation" in inputs else base

    return Family(
        ResponseKind.COUNT,
        build_distribution,
        lambda eta, inputs: jnp.exp(eta) * (1 - inputs.get("inflation", 0)),
        parameter_names,
    )


def _define_ordered_family(cls: Callable[[Array, Array], Any]) -> Family:
    return Family(
        ResponseKind.ORDERED,
        lambda eta, inputs: cls(eta, inputs["cutpoints"]),
        lambda eta, inputs: cls(eta, inputs["cutpoints"]).probs,
        has_logit_link=cls is dist.OrderedLogistic,
    )


_DEFAULT_BOUNDS = {"lower": 0.0, "upper": np.inf}
FAMILIES = {
    "logit": Family(ResponseKind.BINARY, _build_logit, lambda eta, _: jax.nn.sigmoid(eta), has_logit_link=True),
    "probit": Family(ResponseKind.BINARY, _build_probit, lambda eta, _: ndtr(eta)),
    "gaussian": _define_location_family(lambda eta, inputs: dist.Normal(eta, inputs["sigma"])),
    "student": _define_location_family(lambda eta, inputs: dist.StudentT(inputs["df"], eta, inputs["sigma"]), df=4.0),
    "laplace": _define_location_family(lambda eta, inputs: dist.Laplace(eta, inputs["sigma"])),
    "quantile": _define_location_family(
        lambda eta, inputs: dist.AsymmetricLaplaceQuantile(eta, inputs["sigma"], inputs["quantile"]), quantile=0.5
    ),
    "tobit": Family(
        ResponseKind.CENSORED,
        _build_tobit,
        partial(_compute_bounded_mean, is_censored=True),
        ("sigma",),
        _DEFAULT_BOUNDS,
        sample_outcome=_sample_tobit,
    ),
    "truncated": Family(
        ResponseKind.REAL,
        _build_truncated,
        partial(_compute_bounded_mean, is_censored=False),
        ("sigma",),
        _DEFAULT_BOUNDS,
        sample_outcome=_sample_truncated,
    ),
    "poisson": _define_count_family(),
    "negative_binomial": _define_count_family("shape"),
    "zero_inflated_poisson": _define_count_family("inflation"),
    "zero_inflated_negative_binomial": _define_count_family("shape", "inflation"),
    "ordered_logit": _define_ordered_family(dist.OrderedLogistic),
    "ordered_probit": _define_ordered_family(OrderedProbit),
    "softmax": Family(
        ResponseKind.NOMINAL,
        lambda eta, _: dist.CategoricalLogits(_prepend_baseline(eta)),
        lambda eta, _: jax.nn.softmax(_prepend_baseline(eta)),
        has_logit_link=True,
    ),
    "multivariate_probit": Family(
        ResponseKind.MULTIVARIATE,
        lambda eta, inputs: MultivariateProbit(eta, inputs["correlation"]),
        lambda eta, _: ndtr(eta),
    ),
}
_ALIASES = {
    "bernoulli": "logit",
    "binomial": "logit",
    "logistic": "logit",
    "normal": "gaussian",
    "negbin": "negative_binomial",
    "ordinal": "ordered_logit",
    "multinomial": "softmax",
    "categorical": "softmax",
}


def resolve_family(family: object, options: Mapping[str, float]) -> tuple[str, dict[str, float]]:
    """Validate the user's family and options.

    Returns:
        The family's key in `FAMILIES`, and all its options, with defaults for those that are not in `options`.

    Raises:
        ModelError: If the family is unknown, or an option is unknown or out of range.
    """
    name = _ALIASES.get(family, family) if isinstance(family, str) else repr(family)
    if name not in FAMILIES:
        raise build_unknown_name_error(name, FAMILIES, "family")
    defaults = FAMILIES[name].default_options
    for option, value in options.items():
        if option not in defaults:
            raise ModelError(f"regress has no option {option} for the family {name}.")
        if isinstance(value, bool) or not isinstance(value, int | float | np.number) or np.isnan(value):
            raise ModelError(f"{option} must be a number, not {value!r}.")
        if option == "quantile" and not 0 < value < 1:
            raise ModelError(f"quantile must be between 0 and 1, not {value}.")
        if option == "df" and not 0 < value < np.inf:
            raise ModelError(f"df must be positive and finite, not {value}.")
    return name, {option: float(value) for option, value in {**defaults, **options}.items()}
