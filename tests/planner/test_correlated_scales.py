"""The plan of a small hierarchy depends on its number of scales and correlations."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import get_update_titles

import jaxgibbs as jg


@pytest.mark.parametrize(("slope_count", "expected_title"), [(2, "multilevel block"), (4, "joint block")])
def test_many_correlated_slopes_get_a_joint_block(slope_count, expected_title):
    rows = np.arange(96)

    def define_model():
        sd = numpyro.sample("sd", dist.Exponential(1.0).expand([slope_count]))
        factor = numpyro.sample("factor", dist.LKJCholesky(slope_count, 2.0))
        effects = numpyro.sample("z", dist.Normal().expand([6, slope_count])) @ (sd[:, None] * factor).T
        numpyro.sample("y", dist.Bernoulli(logits=effects[rows // 16, rows % slope_count]), obs=rows % 3 == 0)

    assert get_update_titles(jg.plan(jg.Model(define_model)))["z"] == expected_title
