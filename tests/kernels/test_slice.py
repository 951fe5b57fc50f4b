"""The reflection that precedes a slice update of a scale."""

import jax
import jax.numpy as jnp
import pytest

from jaxgibbs.kernels.slice import reflect_about_mode


@pytest.mark.parametrize(("mode", "expected"), [(1.25, 2.5), (-10.0, 0.0)])
def test_a_reflection_reaches_the_mirror_image_unless_that_is_far_away(mode, expected):
    def compute_terms(x):
        return [-((x - mode) ** 2) / 2]

    point, terms = reflect_about_mode(jax.random.key(0), compute_terms, jnp.array([-1.0, 0.0, 1.0]), 0)
    assert point == pytest.approx(expected)
    assert terms[0] == pytest.approx(compute_terms(expected)[0])
