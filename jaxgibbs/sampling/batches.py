"""`sample_many`: one fit for each of many data sets, for simulation studies and cross-validation."""

import warnings
from collections.abc import Iterable, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgibbs.errors import ConvergenceWarning, ModelError
from jaxgibbs.model import Model
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import Posterior
from jaxgibbs.random.keys import Seed, get_seed_data
from jaxgibbs.sampling.fitting import fit_model
from jaxgibbs.sampling.options import Options
from jaxgibbs.sampling.progress import create_progress_bar


def sample_many(models: Iterable[Model | Plan], *, seed: Seed, **options: Any) -> list[Posterior]:
    """Sample from the posterior of each model, sequentially.

    Each fit has its own tuning, length and random numbers. Models whose data have the same shapes share their compiled
    programs.

    Args:
        models: A list or a generator of models or plans.
        seed: An int or a JAX PRNG key, from which the seed of each fit is derived.
        **options: The keyword arguments of `sample`. A `checkpoint` directory gets one subdirectory for each fit.

    Returns:
        The posteriors, in the order of `models`. After Ctrl-C, these are the finished ones, and a `ConvergenceWarning`
        is issued.

    Raises:
        ModelError: In the same cases as `sample`. The message gives the index of the data set. Any exception that a fit
            raises holds the finished posteriors in its `finished` attribute.
    """
    batch_options = Options(**options)
    seed_data = get_seed_data(seed)
    if not isinstance(models, Iterable):
        raise ModelError(f"models must be a list or a generator of models, not a {type(models).__name__}.")
    posteriors: list[Posterior] = []
    model_count = len(models) if isinstance(models, Sized) else None
    with create_progress_bar("fitting", model_count, batch_options.progress, "fits") as progress_bar:
        try:
            for index, model in enumerate(models):
                directory = batch_options.checkpoint and Path(batch_options.checkpoint, str(index))
                fit_options = replace(batch_options, progress=False, checkpoint=directory)
                fit_seed_data = np.random.SeedSequence([index, *seed_data]).generate_state(2)
                posterior, report = fit_model(model, fit_seed_data, fit_options)
                if report.is_interrupted:
                    raise KeyboardInterrupt
                posterior.emit_warnings(report, f"Data set {index}: ")
                posteriors.append(posterior)
                progress_bar.update()
        except Exception as error:
            vars(error)["finished"] = posteriors
            if isinstance(error, ModelError):
                error.args = (f"Data set {len(posteriors)}: {error}",)
            raise
        except KeyboardInterrupt:
            if not posteriors:
                raise
            warnings.warn(f"Interrupted, with {len(posteriors):,} data sets fitted.", ConvergenceWarning, stacklevel=2)
    return posteriors
