"""Validation of class probabilities that depend on latent sites, whose sum the checks of the data cannot verify."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.links import find_softmax
from jaxgibbs.graph.nodes import depends_only_on_integers
from jaxgibbs.graph.program import build_program, run_program
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model import Factor, Structure
from jaxgibbs.model.compound import MIXTURE_TYPES
from jaxgibbs.model.transforms import compute_reference_values

_PROBE_RADII = (0.5, 1.5)  # of the two points that are compared, in unconstrained coordinates
_TOLERANCE = 1e-3  # of the difference between the sums at those points


def _has_varying_total(structure: Structure, factor: Factor) -> bool:
    """Return whether the sum of a categorical factor's probabilities differs between two values of the sites."""
    if factor.distribution_type not in (dist.CategoricalProbs, dist.MultinomialProbs):
        return False
    probs = factor.parameters["probs"]
    if depends_only_on_integers(probs) or find_softmax(probs):
        return False
    totals = build_program(trace_function(lambda probs, mask: probs.sum(-1) * mask, probs, factor.mask))
    first, second = (
        jax.device_get(run_program(totals, compute_reference_values(structure, radius))) for radius in _PROBE_RADII
    )
    return bool(np.any(np.abs(first - second) > _TOLERANCE))


def normalize_probabilities(structure: Structure) -> Structure:
    """Return the structure with each mixture's weights divided by their sum where needed, as NumPyro does.

    Raises:
        ModelError: If a Categorical or Multinomial has probabilities whose sum varies. NumPyro uses those as given.
    """
    factors = dict(structure.factors)
    for name, factor in structure.factors.items():
        if _has_varying_total(structure, factor):
            raise ModelError(f"The probs of {name} do not sum to 1. Divide them by their sum, or pass logits.")
        if factor.distribution_type in MIXTURE_TYPES and _has_varying_total(structure, factor.inner_factors[0]):
            mixing, *components = factor.inner_factors
            probs = trace_function(lambda probs: probs / probs.sum(-1, keepdims=True), mixing.parameters["probs"])
            factors[name] = replace(factor, inner_factors=(replace(mixing, parameters={"probs": probs}), *components))
    return replace(structure, factors=factors)
