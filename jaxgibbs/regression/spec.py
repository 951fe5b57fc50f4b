"""The NumPyro model of a regression. Saved fits store the names of its sites, so those must not change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.priors import Shrinkage
from jaxgibbs.regression.families import FAMILIES, FamilyInputs

type PredictionKind = Literal["linear", "mean", "outcome"]
type Draws = Mapping[str, np.ndarray]  # arrays [chain, draw, ...], by site name


class GroupRows(NamedTuple):
    """The inputs of one group term."""

    level_indices: np.ndarray  # [row]
    columns: np.ndarray  # [row, effect], with a column of ones for an intercept


class Rows(NamedTuple):
    """The inputs of the model for a set of rows."""

    X: np.ndarray  # [row, coefficient], less `Regression.column_centers`
    offset: np.ndarray  # [row]
    groups: list[GroupRows]
    trials: np.ndarray | None = None  # [row], for binomial counts


class CoefficientBlock(NamedTuple):
    """Columns of X whose coefficients share a prior."""

    site: str  # empty for a shrinkage prior, which names its own sites
    column_indices: np.ndarray
    prior: dist.Distribution | Shrinkage
    scales: np.ndarray | None = None  # for a shrinkage prior, the factors from standardized coefficients to data units


class GroupPrior(NamedTuple):
    """The prior of the effects of one group term."""

    name: str
    level_count: int
    effect_count: int
    sd_prior: dist.Distribution
    correlation_prior: dist.Distribution | None  # of the Cholesky factor, or None for independent effects


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """The family and the priors of a regression. Calling it runs the NumPyro model.

    Attributes:
        family: A key of `FAMILIES`.
        options: The family's constants.
        output_shape: (k,) for a family with k linear predictors, and otherwise (). It is the trailing shape of the
            intercept, the coefficients and the linear predictor.
        intercept_prior: None if the model has no intercept.
        coefficient_blocks: A partition of the columns of X.
        group_priors: One for each group term.
        parameter_priors: The priors of the family's parameters, by site name.
        total_weight: The number of observations, from which a shrinkage prior derives its global scale.
        noise_scale: The approximate sd of one observation on the standardized scale of the linear predictor.
    """

    family: str
    options: Mapping[str, float]
    output_shape: tuple[int, ...]
    intercept_prior: dist.Distribution | None
    coefficient_blocks: list[CoefficientBlock]
    group_priors: list[GroupPrior]
    parameter_priors: Mapping[str, dist.Distribution]
    total_weight: float
    noise_scale: float

    __name__ = "regression"

    def __call__(self, rows: Rows, y: np.ndarray | None = None, weights: np.ndarray | None = None) -> None:
        eta, inputs = self._sample_latents(rows, [0] * len(self.group_priors))
        with numpyro.handlers.scale(scale=1.0 if weights is None else weights):
            numpyro.sample("y", FAMILIES[self.family].build_distribution(eta, {**inputs, "y": y}), obs=y)

    @property
    def has_improper_prior(self) -> bool:
        priors = [
            self.intercept_prior,
            *(block.prior for block in self.coefficient_blocks),
            *(group.sd_prior for group in self.group_priors),
            *self.parameter_priors.values(),
        ]
        return any(isinstance(prior, dist.ImproperUniform) for prior in priors)

    def predict_rows(self, kind: PredictionKind, rows: Rows, new_level_counts: Sequence[int], key: Array) -> Array:
        """Run the model up to the linear predictor, and return the prediction of the requested `kind`.

        Args:
            kind: Whether to return the linear predictor, the mean or a random outcome.
            rows: The rows to predict.
            new_level_counts: For each group term, the number of unseen levels to draw from the population.
            key: PRNG key for the outcomes.
        """
        eta, inputs = self._sample_latents(rows, new_level_counts)
        family = FAMILIES[self.family]
        if kind != "outcome":
            return eta if kind == "linear" else family.compute_mean(eta, inputs)
        if family.sample_outcome:
            return family.sample_outcome(key, eta, inputs)
        return jnp.asarray(family.build_distribution(eta, inputs).sample(key))

    def _sample_latents(self, rows: Rows, new_level_counts: Sequence[int]) -> tuple[Array, FamilyInputs]:
        """Declare every latent site, and return the linear predictor and the family's inputs."""
        eta = jnp.zeros((len(rows.offset), *self.output_shape)) + append_output_axes(rows.offset, self.output_shape)
        if self.intercept_prior:
            eta += numpyro.sample("intercept", self.intercept_prior.expand(self.output_shape))
        if self.coefficient_blocks:
            order = np.argsort(np.concatenate([block.column_indices for block in self.coefficient_blocks]))
            beta = jnp.concatenate([self._sample_coefficients(block) for block in self.coefficient_blocks])
            eta += rows.X @ numpyro.deterministic("coefficients", beta if (np.diff(order) > 0).all() else beta[order])
        for prior, group, new_level_count in zip(self.group_priors, rows.groups, new_level_counts, strict=True):
            terms = [
                jnp.sum(_sample_effects(site, prior, new_level_count)[group.level_indices] * group.columns, -1)
                for site in self.get_effect_sites(prior.name)
            ]
            eta += jnp.stack(terms, -1) if self.output_shape else terms[0]
        inputs = {name: numpyro.sample(name, prior) for name, prior in self.parameter_priors.items()}
        return eta, {**inputs, **self.options, **({} if rows.trials is None else {"trials": rows.trials})}

    def _sample_coefficients(self, block: CoefficientBlock) -> Array:
        shape = (len(block.column_indices), *self.output_shape)
        if not isinstance(block.prior, Shrinkage):
            return numpyro.sample(block.site, block.prior.expand(shape))
        assert block.scales is not None
        standardized = block.prior.sample(int(np.prod(shape)), self.total_weight, self.noise_scale).reshape(shape)
        return standardized * append_output_axes(block.scales, self.output_shape)

    def get_effect_sites(self, grouping_name: str) -> list[str]:
        """Return the name of the site that holds a grouping's effects, for each linear predictor."""
        suffixes = [f" [{index}]" for index in range(self.output_shape[0])] if self.output_shape else [""]
        return [f"effects of {grouping_name}{suffix}" for suffix in suffixes]


def append_output_axes(vector: np.ndarray, output_shape: tuple[int, ...]) -> np.ndarray:
    """Reshape `vector` so that it broadcasts against an array [len(vector), *output_shape]."""
    return vector.reshape(-1, *(1 for _ in output_shape))


def _sample_effects(site: str, prior: GroupPrior, new_level_count: int) -> Array:
    """Return the effects as [level, effect]. The unseen levels follow the fitted ones."""
    sd = numpyro.sample(f"sd of {site}", prior.sd_prior.expand([prior.effect_count]))
    population: dist.Distribution = dist.Normal(0.0, sd).to_event(1)
    if prior.correlation_prior:
        scale_tril = sd[:, None] * numpyro.sample(f"correlation of {site}", prior.correlation_prior)
        population = dist.MultivariateNormal(jnp.zeros(prior.effect_count), scale_tril=scale_tril)
    effects = numpyro.sample(site, population.expand([prior.level_count]))
    if not new_level_count:
        return effects
    return jnp.concatenate([effects, numpyro.sample(f"new {site}", population.expand([new_level_count]))])
