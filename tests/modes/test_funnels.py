"""The search for modes in a centered hierarchy."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxgibbs as jg
from jaxgibbs.modes.funnels import find_funnels
from jaxgibbs.modes.tracker import ModeTracker

GROUP_IDS = np.arange(40) % 8
Y = np.random.default_rng(0).normal(np.repeat([-6, 6], 20))


def create_tracker(scale_prior):
    def define_model():
        u = numpyro.sample("u", dist.Normal(0, numpyro.sample("s", scale_prior)).expand([8]))
        numpyro.sample("y", dist.StudentT(2.0, numpyro.sample("b", dist.Normal(0, 10)) + u[GROUP_IDS]), obs=Y)

    return ModeTracker(jg.plan(jg.Model(define_model)), np.random.default_rng(0))


@pytest.mark.thorough
def test_the_neck_of_a_funnel_holds_the_positions_whose_effects_are_nearly_equal():
    density = create_tracker(dist.HalfNormal(1.0)).density
    (funnel,) = find_funnels(density)
    positions = np.outer([1e-4, 1], np.arange(density.dimension))
    assert funnel.is_in_neck(positions).tolist() == [True, False]


@pytest.mark.thorough
def test_the_search_returns_both_modes_under_a_narrow_scale_prior():
    tracker = create_tracker(dist.LogNormal(np.log(0.03), 0.2))
    tracker.search_modes({"s": np.full(16, 0.03), "b": np.linspace(-1, 1, 16), "u": np.zeros((16, 8))})
    index = tracker.density.get_coordinate_indices()["b"]
    np.testing.assert_allclose(sorted(mode.mean[index] for mode in tracker.modes), [-6, 6], atol=0.5)
