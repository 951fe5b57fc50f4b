"""The model from which a posterior was drawn."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgibbs.model import Factor, Model, Structure
from jaxgibbs.model.model import SiteMetadata, get_snapshot
from jaxgibbs.planner import Plan
from jaxgibbs.posterior.simulation import PredictiveProgram


class FittedModel(NamedTuple):
    """A model and its structure, both with the data as they were when the model was read."""

    model: Model
    structure: Structure
    x64: bool
    sites: Mapping[str, SiteMetadata]
    prng_key_count: int
    predictive_programs: dict[frozenset[str], PredictiveProgram]  # for the fitted arguments, by resampled sites

    @classmethod
    def from_model_or_plan(cls, target: Model | Plan) -> FittedModel:
        """Return the model as a plan read it, or read a `Model` now."""
        structure = target.structure if isinstance(target, Plan) else target.read_structure()
        x64 = target.x64 if isinstance(target, Plan) else jnp.result_type(float) == np.float64
        snapshot = get_snapshot(structure)
        return cls(snapshot.model, structure, x64, snapshot.sites, snapshot.prng_key_count, {})

    def get_batch_shape(self, factor: Factor) -> tuple[int, ...]:
        """Return the shape of the factor's events, which is that of NumPyro's `log_prob`."""
        return factor.batch_shape[: len(factor.batch_shape) - self.sites[factor.name].reinterpreted_axis_count]

    def cast_values(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Cast values of latent sites to the model's dtypes. A file may have been saved in another precision."""
        return {site: np.asarray(x, self.structure.latents[site].value.dtype) for site, x in values.items()}


def to_site_names(sites: Iterable[str] | str) -> list[str]:
    """Return one site name, or several, as a list without duplicates."""
    return list(dict.fromkeys(sites)) if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
