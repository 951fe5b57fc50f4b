"""Helpers that several test files share."""

import gzip
import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from arviz_stats.base import array_stats

import jaxgibbs as jg

Y = np.array([1, 1, 1, 0])
SCALAR_LOGIT_MOMENTS = 0.5335, 0.7370
SCALAR_PROBIT_MOMENTS = 0.4950, 0.5581


def build_scalar_model(likelihood=lambda b: dist.Bernoulli(logits=b), prior=None, y=Y):
    """Return a model of one coefficient b and the outcome y."""

    def define_model(y):
        numpyro.sample("y", likelihood(numpyro.sample("b", prior or dist.Normal(0.0, 1.0))), obs=y)

    return jg.Model(define_model, y)


def sample_posterior(model, **options):
    return jg.sample(model, **{"seed": 0, "progress": False} | options)


def mark_cases_after(mark, count, cases):
    """Return the test cases, with `mark` on all but the first `count`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=[mark] * (index >= count)) for index, row in enumerate(rows)]


mark_thorough_after = partial(mark_cases_after, pytest.mark.thorough)
mark_slow_after = partial(mark_cases_after, pytest.mark.slow)


def get_update_titles(plan):
    return {site: update.title for update in plan.updates for site in update.sites}


def assert_moments(draws, mean, sd, reference_error=0.0, errors=4.5):
    """Assert that both moments are within `errors` Monte Carlo errors, in a run that can resolve a tenth of an sd."""
    x = np.moveaxis(np.asarray(draws, float), (0, 1), (-2, -1))
    x = (x - np.asarray(mean)[..., None, None]) / np.asarray(sd)[..., None, None]
    for moment, centered in ("mean", x), ("sd", (x**2 - 1) / 2):
        deviation = centered.mean((-2, -1))
        error = array_stats.mcse(centered)
        assert np.all(error < 0.025), f"too few draws to test the {moment}"
        allowed = errors * np.hypot(error, np.asarray(reference_error) / sd) + 1e-4
        assert np.all(np.abs(deviation) < allowed), f"the {moment} is off by {deviation} sds, past {allowed}"


def compute_grid_moments(log_density, *axes):
    """Return each variable's mean and sd, by quadrature."""
    grid = np.meshgrid(*axes, indexing="ij")
    log_mass = log_density(*grid)
    mass = np.exp(log_mass - log_mass.max())
    means = np.array([np.average(x, weights=mass) for x in grid])
    return means, np.sqrt([np.average((x - mean) ** 2, weights=mass) for x, mean in zip(grid, means, strict=True)])


def load_reference(name):
    """Return a file of the published reference data, which are not part of this repository."""
    directory = os.environ.get("JAXGIBBS_REFERENCE_DATA")
    if not directory:
        pytest.skip("JAXGIBBS_REFERENCE_DATA is not set")
    path = Path(directory, name)
    if path.suffix == ".gz":
        return json.loads(gzip.decompress(path.read_bytes()))
    return json.loads(path.read_text()) if path.suffix == ".json" else path


def fit_regression(formula, data, family="logit", **options):
    return jg.regress(formula, data, family, **{"seed": 0, "progress": False} | options)


def make_survey(row_count=240):
    """Return a synthetic frame. It uses no random numbers, so that saved fits can be compared with it."""
    i = np.arange(row_count)
    x = 3 + 2 * np.sin(1.7 * i)
    kind = np.array(list("abc"))[i * i % 7 % 3]
    town = [f"t{k:02}" for k in i % 12]
    utility = 0.7 * (x - 3) + 0.8 * (kind == "b") + np.cos(i % 12) + 3 * np.sin(i * i)
    columns = {"x": x, "kind": kind, "town": town, "income": 5e4 * np.exp(np.cos(2.3 * i)), "age": 20 + i * 7 % 50}
    grade = pd.Categorical.from_codes(np.digitize(utility, [-1, 1.5]), ["low", "middle", "high"], ordered=True)
    return pd.DataFrame(
        columns | {"y": (utility > 0).astype(int), "grade": grade, "count": np.exp(utility / 2).astype(int)}
    )
