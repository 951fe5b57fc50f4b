"""Benchmark workloads that are tall, wide or slow to mix. `workloads.py` adds them to its table.

The tennis data (Jeff Sackmann, Tennis Abstract, CC BY-NC-SA 4.0) are read from the directory that the environment
variable JAXGIBBS_REFERENCE_DATA names.
"""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from frames import build_design_matrix, load_dataset
from numpyro.infer.reparam import LocScaleReparam
from outcome_workloads import sample_coefficients
from scipy import sparse


def define_bradley_terry_model(winner: np.ndarray, loser: np.ndarray, player_count: int) -> None:
    sd = numpyro.sample("sd", dist.HalfNormal(1.0))
    skill = numpyro.deterministic("skill", sd * numpyro.sample("z", dist.Normal().expand([player_count])))
    numpyro.sample("y", dist.Bernoulli(logits=skill[winner] - skill[loser]), obs=np.ones(len(winner), np.int32))


def define_ridge_logit_model(X: Any, y: np.ndarray) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 5.0))
    beta = numpyro.sample("beta", dist.Normal().expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=intercept + X @ beta), obs=y)


def define_crossed_negbin_model(
    X: np.ndarray, groups: list[np.ndarray], level_counts: list[int], y: np.ndarray
) -> None:
    eta = X @ sample_coefficients(X.shape[1])
    for index, (group, level_count) in enumerate(zip(groups, level_counts, strict=True)):
        sd = numpyro.sample(f"sd{index}", dist.Exponential(1.0))
        eta += sd * numpyro.sample(f"effect{index}", dist.Normal().expand([level_count]))[group]
    shape = numpyro.sample("shape", dist.Gamma(2.0, 0.1))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(eta), shape), obs=y)


def define_crossed_slopes_model(
    arm: np.ndarray, groups: list[np.ndarray], level_counts: list[int], y: np.ndarray
) -> None:
    eta = sample_coefficients(4)[arm]
    for index, (group, level_count) in enumerate(zip(groups, level_counts, strict=True)):
        sd = numpyro.sample(f"sd{index}", dist.Exponential(1.0).expand([4]))
        factor = numpyro.sample(f"lkj{index}", dist.LKJCholesky(4, 2.0))
        z = numpyro.sample(f"effect{index}", dist.Normal().expand([level_count, 4]))
        eta += (z @ (sd[:, None] * factor).T)[group, arm]
    numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)


def define_ideal_point_model(party: np.ndarray, is_present: np.ndarray, votes: np.ndarray) -> None:
    theta = numpyro.sample("theta", dist.Normal(party, 1.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, 2.5).expand([votes.shape[1]]))
    difficulty = numpyro.sample("difficulty", dist.Normal(0.0, 2.5).expand([votes.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=theta[:, None] * slope + difficulty).mask(is_present), obs=votes)


def define_nested_binomial_model(parent: np.ndarray, parent_count: int, trial_count: int, y: np.ndarray) -> None:
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    sd = numpyro.sample("sd", dist.HalfNormal(1.0).expand([2]))
    with numpyro.handlers.reparam(config={"outer": LocScaleReparam(0), "inner": LocScaleReparam(0)}):
        outer = numpyro.sample("outer", dist.Normal(mean, sd[0]).expand([parent_count]))
        inner = numpyro.sample("inner", dist.Normal(outer[parent], sd[1]))
    numpyro.sample("y", dist.Binomial(trial_count, logits=inner), obs=y)


def load_tennis() -> tuple[Any, ...]:
    """Load the winner and the loser of 194,993 matches among 7,556 players."""
    matches = pd.read_csv(Path(os.environ["JAXGIBBS_REFERENCE_DATA"], "tennis.csv.gz")).to_numpy(np.int32)
    return matches[:, 0], matches[:, 1], int(matches.max()) + 1


def load_grants(*, is_sparse: bool = False) -> tuple[Any, ...]:
    """Load 8,190 rows of about 1,800 columns, in which 1.5% of the entries are not zero."""
    frame = load_dataset("modeldata", "grants_other")
    y = (frame.pop("class") == "successful").to_numpy(np.int32)
    X = pd.get_dummies(frame).to_numpy(float)
    X = np.sign(X) * np.log1p(np.abs(X))
    X = (X / np.maximum(np.abs(X).max(0), 1e-9)).astype(np.float32)
    return sparse.csr_array(X) if is_sparse else X, y


def load_arabidopsis() -> tuple[Any, ...]:
    frame = load_dataset("lme4", "Arabidopsis")
    groups = [pd.factorize(frame[name])[0].astype(np.int32) for name in ("popu", "gen")]
    X = build_design_matrix(frame[["nutrient", "amd", "rack", "status"]])
    return X, groups, [int(group.max()) + 1 for group in groups], frame["total.fruits"].to_numpy(np.int32)


def simulate_crossed_slopes() -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    index = np.arange(504, dtype=np.int32)
    subject = index // 72
    arm = index % 4
    eta = np.array([-0.5, 4, -0.8, -0.8, -0.5, 0.5, 2])[subject] + rng.normal(0, 0.4, (7, 4))[subject, arm]
    return arm, [subject, index // 12 % 6], [7, 6], (rng.logistic(eta) > 0).astype(np.int32)


def simulate_roll_calls(legislator_count: int, vote_count: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    party = np.resize(np.float32([-1, 1]), legislator_count)
    theta = party + 0.4 * rng.normal(size=legislator_count)
    eta = np.outer(theta, rng.normal(0, 2.5, vote_count)) + rng.normal(0, 1.5, vote_count)
    return party, rng.random(eta.shape) > 0.05, (rng.logistic(eta) > 0).astype(np.int32)


def simulate_nested_binomial() -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    parent = np.arange(120, dtype=np.int32) // 10
    eta = -2 + rng.normal(0, 0.5, 12)[parent] + rng.normal(0, 0.2, 120)
    return parent, 12, 5000, rng.binomial(5000, 1 / (1 + np.exp(-eta))).astype(np.int32)


def simulate_dense_logit(row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count), dtype=np.float32)
    X[:, 0] = 1
    beta = (rng.normal(size=column_count) / column_count**0.5).astype(np.float32)
    return X, (rng.logistic(X @ beta - 1) > 0).astype(np.int32)
