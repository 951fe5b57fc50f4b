"""Posteriors and fits with fixed draws, for tests that need no sampler."""

import numpy as np

import jaxgibbs as jg
from jaxgibbs.posterior.fitted_model import FittedModel


def build_posterior(model, draw_shape=(2, 8), **values):
    """Return a posterior of `model` whose draws are `values`, by site name.

    Each value is an array [chain, draw, ...], or one draw that is repeated to `draw_shape`. An omitted site is 0.
    """
    fitted_model = FittedModel.from_model_or_plan(model)
    latents = fitted_model.structure.latents
    shapes = [np.shape(x)[:2] for name, x in values.items() if np.ndim(x) == len(latents[name].value.shape) + 2]
    leading_shape = shapes[0] if shapes else draw_shape
    draws = {
        name: np.broadcast_to(values.get(name, 0), (*leading_shape, *latent.value.shape)).astype(latent.value.dtype)
        for name, latent in latents.items()
    }
    return jg.Posterior(draws, tuple(latents), 0, {}, {}, frozenset(), resume=None, fitted_model=fitted_model)


def build_fit(formula, frame, family="logit", *, weights=None, **values):
    """Return a fit whose draws are `values`. The keys are sites of its model, such as b, intercept and sigma."""
    regression = jg.Regression(formula, frame, family, weights=weights)
    return jg.Fit(regression, build_posterior(regression.model, **values))
