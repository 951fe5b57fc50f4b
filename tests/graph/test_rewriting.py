"""Graph transformations that must preserve the value."""

import jax.numpy as jnp
import numpy as np
import pytest
from graph.example_functions import INDICES, MATRIX, VECTOR
from jax.scipy import special

from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.power import absorb_scale
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.rewriting import distribute_over_select
from jaxgibbs.graph.tracing import trace_function


@pytest.mark.parametrize(
    "function",
    [
        lambda z, s: MATRIX @ (z * s * s[0]) + 1,
        lambda z, s: (MATRIX @ z) / s.sum(),
        lambda z, s: jnp.sin(z[INDICES] * s[1]),
    ],
)
def test_absorb_scale_preserves_the_value(function):
    z, s = (make_input(name, (4,), np.dtype(np.float32)) for name in "zs")
    rewritten, scale = absorb_scale(trace_function(function, z, s), z)
    assert rewritten.inputs == {"z"}
    product = MATRIX[0] * build_program(scale)({"s": VECTOR})
    np.testing.assert_allclose(build_program(rewritten)({"z": product}), function(MATRIX[0], VECTOR), rtol=1e-5)


@pytest.mark.parametrize(
    ("outer_function", "is_distributed"),
    [
        (lambda x, k: special.xlogy(VECTOR**2, x) - x, True),
        (lambda x, k: jnp.where(x > 1, jnp.log(x), VECTOR), True),
        (lambda x, k: jnp.cumsum(x), False),
        (lambda x, k: x[::-1], False),
        (lambda x, k: x / x.sum(), False),
        (lambda x, k: jnp.log(x) * k, False),
    ],
)
@pytest.mark.parametrize("get_second_case", [lambda rate: rate[1], lambda rate: 0.25])
def test_only_elementwise_functions_distribute_over_a_select(outer_function, is_distributed, get_second_case):
    def compute_rates(k, rate):
        return outer_function(jnp.where(np.arange(4) < k, rate[0], get_second_case(rate)), k)

    root = trace_function(
        compute_rates, make_input("k", (), np.dtype("int32")), make_input("rate", (2,), np.dtype("float32"))
    )
    rewritten = distribute_over_select(root, {"k"})
    rate = np.array([3.0, 0.5], np.float32)
    assert (rewritten is not root) == is_distributed
    for k in np.arange(5, dtype=np.int32):
        np.testing.assert_allclose(build_program(rewritten)({"k": k, "rate": rate}), compute_rates(k, rate), rtol=1e-6)
