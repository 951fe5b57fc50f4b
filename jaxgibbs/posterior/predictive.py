"""Posterior predictive draws of a NumPyro model.

Each call traces the model into a `Program` whose constants are all inputs, so calls that differ only in the values of
their arguments share one compilation.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from jaxgibbs.errors import ModelError
from jaxgibbs.graph.indices import find_out_of_bounds_index
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model.conversions import check_conversions
from jaxgibbs.posterior import identity
from jaxgibbs.posterior.fitted_model import FittedModel
from jaxgibbs.posterior.resampling import add_descendants, select_resampled_sites
from jaxgibbs.posterior.simulation import (
    KEY_INPUT,
    Arrays,
    PredictiveProgram,
    build_predictive_program,
    make_key_input,
    simulate_draws,
)
from jaxgibbs.posterior.site_draws import draw_sites, handle_invalid_draws


class _FittedKeys(Messenger):
    """A handler that gives the first `key_count` calls of `numpyro.prng_key` the key that they had in the fit."""

    def __init__(self, function: Callable[[], Any], key_count: int) -> None:
        super().__init__(function)
        self.remaining_count = key_count

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and self.remaining_count:
            self.remaining_count -= 1
            msg["value"] = jax.random.key(0) if msg["value"] is None else msg["value"]


def predict_sites(
    fitted_model: FittedModel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    draws: Mapping[str, np.ndarray],
    key: Array,
    resample: list[str],
    reuse: list[str],
) -> Arrays:
    """Implement `Posterior.predict`, given the `draws` of every latent site."""
    for names in resample, reuse:
        if names:
            fitted_model.structure.validate_latent_names(names)
    if conflicts := set(resample) & set(reuse):
        raise ModelError(f"{min(conflicts)} is in both resample and reuse.")
    if args or kwargs:
        resampled = select_resampled_sites(fitted_model, args, kwargs, resample, reuse)
        call = partial(fitted_model.model.call_with_arguments, args, kwargs)
        predictive = _trace_program(call, fitted_model, resampled, [args, kwargs])
    else:
        resampled = add_descendants(fitted_model.structure, resample, reuse)
        if resampled not in fitted_model.predictive_programs:
            _check_model_unchanged(fitted_model)
            fitted_model.predictive_programs[resampled] = _trace_program(
                fitted_model.model.call_function, fitted_model, resampled, []
            )
        predictive = fitted_model.predictive_programs[resampled]
    return handle_invalid_draws(simulate_draws(predictive, draws, key))


def _check_model_unchanged(fitted_model: FittedModel) -> None:
    """Raise ModelError if data changed that the snapshot does not copy: very large arrays, modules and classes."""
    if identity.hash_model(fitted_model.model.trace_structure()) != identity.hash_model(fitted_model.structure):
        raise ModelError(
            "The model function reads data that changed after the fit. Restore them, or pass predict its arguments."
        )


def _trace_program(
    call: Callable[[], Any], fitted_model: FittedModel, resampled: frozenset[str], arguments: list[Any]
) -> PredictiveProgram:
    values = {name: latent.value for name, latent in fitted_model.structure.latents.items() if name not in resampled}
    call = _FittedKeys(call, fitted_model.prng_key_count)
    outputs = trace_function(partial(draw_sites, call), values, make_key_input())
    for name, node in outputs.items():
        if violation := find_out_of_bounds_index(node):
            array = " and ".join(sorted(violation.array.inputs - {KEY_INPUT})) or "the array"
            raise ModelError(
                f"The arguments of predict make {name} use the index {violation.value}, but {array} has "
                f"{violation.size} entries (0 to {violation.size - 1})."
            )
    check_conversions(outputs, arguments)
    return build_predictive_program(outputs)
