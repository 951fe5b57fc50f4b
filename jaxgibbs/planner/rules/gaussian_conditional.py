"""The Gaussian conditional of one site, in the user's coordinates, as a NumPyro distribution."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.errors import ModelError, UnsupportedBlockError
from jaxgibbs.families.forms import SupportedForm
from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.gaussian.terms import WeightedTerm, sum_quadratics
from jaxgibbs.linalg.dense import compute_whitening_matrix, triangularize_factor
from jaxgibbs.model import Factor
from jaxgibbs.planner.rules.gaussian_block import build_gaussian_target
from jaxgibbs.random.keys import fold_in


def build_site_conditional(
    layout: Layout, forms: Mapping[Factor, SupportedForm], values: Mapping[str, Any], key: Array | None
) -> dist.Distribution:
    """Return the conditional of a site, given the other sites and auxiliary variables drawn at `values`.

    Args:
        layout: The layout of the one site.
        forms: All factors that depend on it.
        values: The values of all sites.
        key: The PRNG key for the auxiliary variables, or None if there are none.

    Raises:
        UnsupportedBlockError: If a factor has no augmentation.
        ModelError: If auxiliary variables are needed and `key` is None.
    """
    ((site, shape),) = layout.shapes
    target = build_gaussian_target(layout, forms, {**values, site: np.zeros_like(values[site])})
    if target.augmented_terms is None:
        raise UnsupportedBlockError(target.reason)
    if target.augmented_terms and key is None:
        raise ModelError(
            f"{site} is Gaussian only given auxiliary variables ({target.reason}). Pass seed= to draw them at `values`."
        )
    position = np.ravel(values[site]).astype(float)
    basis = target.whitening.basis
    parts = []
    for index, term in enumerate([term for term in target.terms if term.is_gaussian] + target.augmented_terms):
        eta = term.compute_predictor(position)
        weights = term.likelihood.compute_mean_precision(eta)
        linear_term = np.zeros_like(eta)
        if not term.is_gaussian and key is not None:
            quadratic = term.likelihood.augment(fold_in(key, index), jnp.asarray(eta))
            weights, linear_term = (np.asarray(field, float) for field in quadratic)
        parts.append(WeightedTerm(term, linear_term - weights * eta, weights))
    step = sum_quadratics(parts, basis)  # the density of the whitened step from `position`
    step_factor = compute_whitening_matrix(step.precision)
    covariance_factor = basis @ step_factor
    return _make_normal(position + covariance_factor @ step_factor.T @ step.linear_term, covariance_factor, shape)


def _make_normal(mean: np.ndarray, covariance_factor: np.ndarray, shape: tuple[int, ...]) -> dist.Distribution:
    loc = jnp.asarray(mean)
    scale_tril = jnp.asarray(triangularize_factor(covariance_factor))
    if not shape:
        return dist.Normal(loc[0], scale_tril[0, 0])
    vector = dist.MultivariateNormal(loc, scale_tril=scale_tril)
    if len(shape) == 1:
        return vector
    return dist.TransformedDistribution(vector, dist.transforms.ReshapeTransform(shape, (math.prod(shape),)))
