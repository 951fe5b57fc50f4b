"""The distributions of jaxgibbs, compared with those of SciPy and NumPyro."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxgibbs.distributions import Probit


@pytest.mark.thorough
def test_probit_matches_binomial_and_is_accurate_in_the_tails():
    predictor = np.array([-1.5, 0.3, 2.0])
    probit = Probit(predictor, 5)
    expected = stats.binom(5, special.ndtr(predictor))
    np.testing.assert_allclose(probit.log_prob(2), expected.logpmf(2), rtol=1e-5)
    np.testing.assert_allclose([probit.mean, probit.variance], expected.stats(), rtol=1e-5)
    np.testing.assert_allclose(probit.sample(jax.random.key(0), (20_000,)).mean(0), expected.mean(), atol=0.03)
    assert Probit(-40.0).log_prob(1) == pytest.approx(special.log_ndtr(-40), rel=1e-6)
    assert jax.grad(lambda x: Probit(x).log_prob(0))(40.0) == pytest.approx(-40.02497, rel=1e-6)
