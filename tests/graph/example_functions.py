"""Functions of a vector of length 4, and helpers that the graph tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import primitives

from jaxgibbs.graph.nodes import make_input
from jaxgibbs.graph.tracing import trace_function

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(4, 4)).astype(np.float32)
VECTOR = np.array([0.5, -2.0, 1.5, 3.0], np.float32)
INDICES = np.array([2, 0, 0, 3])


@jax.custom_jvp
def double_with_custom_jvp(x):
    return 2 * x


double_with_custom_jvp.defjvp(lambda primals, tangents: (double_with_custom_jvp(*primals), 2 * tangents[0]))


def call_as_closed_jaxpr(x):
    return primitives.closed_call_p.bind(x, call_jaxpr=jax.make_jaxpr(jnp.negative)(x))[0]


AFFINE_FUNCTIONS = [
    lambda x: MATRIX @ x + VECTOR,
    lambda x: x @ MATRIX - 1,
    lambda x: jnp.einsum("ij,j->i", MATRIX, x),
    lambda x: (MATRIX * x).sum(-1),
    lambda x: x[INDICES] / VECTOR,
    lambda x: jnp.take(x, INDICES),
    lambda x: -x[::-1],
    lambda x: x - x.mean(),
    lambda x: jnp.cumsum(x),
    lambda x: jnp.where(VECTOR > 0, x, 7.0),
    lambda x: jnp.concatenate([x[1:], jnp.ones(1)]),
    lambda x: jnp.stack([x, 2 * x], 1).reshape(-1)[2:6],
    lambda x: jnp.pad(x[:3], (1, 0)),
    lambda x: jnp.tile(x[:2], 2),
    lambda x: jnp.repeat(x[2:], 2),
    lambda x: x.at[1].set(3.0).at[INDICES].add(x),
    lambda x: jax.ops.segment_sum(x, INDICES, 4),
    lambda x: jnp.convolve(x, VECTOR[:3], mode="same"),
    lambda x: jax.scipy.linalg.solve_triangular(MATRIX + 5 * np.eye(4), x, lower=True),
    lambda x: jnp.roll(x, 1) * jnp.exp(VECTOR / 3),
    jax.jit(lambda x: x + x[0]),
    jax.checkpoint(lambda x: 3 * x),
    call_as_closed_jaxpr,
    double_with_custom_jvp,
]
FUNCTIONS_WITH_WRONG_DERIVATIVES = [
    lambda x: jax.lax.stop_gradient(x),
    lambda x: 0.9 * jax.lax.stop_gradient(x) + 0.1 * x,
    lambda x: optax.scale_gradient(x, -0.1),
    jax.jit(lambda x: optax.scale_gradient({"x": MATRIX @ x}, 3.0)["x"]),
    jax.custom_gradient(lambda x: (VECTOR * x + 1, lambda cotangent: 7 * cotangent)),
]
NONLINEAR_FUNCTIONS = [
    jax.nn.relu,
    jnp.abs,
    jnp.exp,
    jnp.floor,
    jnp.sort,
    lambda x: x * x[::-1],
    lambda x: x**2,
    lambda x: VECTOR / x,
    lambda x: jnp.clip(x, -1e6, 1e6),
    lambda x: jnp.where(x > 100, 0.0, x),
    lambda x: x + x[jnp.argmax(x)],
    lambda x: x + x @ x,
    lambda x: x.astype(int).astype(float),
    lambda x: x.astype(jnp.bfloat16).astype(float),
    lambda x: x.at[INDICES].multiply(x),
    lambda x: x.at[INDICES].max(x),
    lambda x: jax.lax.scan(lambda c, v: (c * v, c), 1.0, x)[1],
    lambda x: jax.scipy.linalg.solve_triangular(jnp.diag(x), VECTOR),
]


def trace_on_vectors(function, *names):
    return trace_function(function, *(make_input(name, (4,), np.dtype(np.float32)) for name in names or "x"))


def compose_functions(steps):
    def apply_steps(x):
        for step in steps:
            x = step(x)
        return x

    return apply_steps
