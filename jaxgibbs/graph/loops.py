"""Vectorization of a scan whose steps have no recurrent dependence on a latent site.

Given the latent sites, the carry of a Markov model is the previous element of a site. The scan is then equal to a
`vmap` over shifted arrays, which the analyses can inspect.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Scan(NamedTuple):
    """A `lax.scan` with flattened arguments.

    Attributes:
        body: Takes the constants, the carries and the input slices, and returns the carries and the output slices.
        constant_count: The number of constants.
        carry_dependencies: For each carry, the indices of the arguments of `body` that its next value depends on.
        length: The number of steps.
        reverse: Whether the steps run from the last slice to the first.
    """

    body: Callable[..., Sequence[Array]]
    constant_count: int
    carry_dependencies: list[set[int]]
    length: int
    reverse: bool


def vectorize_scan(scan: Scan, latent_indices: set[int]) -> Callable[..., list[Array]] | None:
    """Return a function equal to `scan` in which no loop depends on a latent site.

    Args:
        scan: The scan.
        latent_indices: The indices of its operands that depend on a latent site.

    Returns:
        The function, or None if a carry depends on both itself and a latent operand.
    """
    carries = range(scan.constant_count, scan.constant_count + len(scan.carry_dependencies))
    dependencies = dict(zip(carries, scan.carry_dependencies, strict=True))
    for _ in carries:
        latent_indices = latent_indices | {i for i in carries if dependencies[i] & latent_indices}
    # Sort the latent carries topologically. A carry in a cycle is never added.
    carry_order = [i for i in carries if i not in latent_indices]
    for _ in carries:
        carry_order += [
            i for i in carries if i not in carry_order and dependencies[i] & set(carries) <= set(carry_order)
        ]
    if len(carry_order) < len(carries):
        return None

    def to_step_order(x: Array) -> Array:
        return x[::-1] if scan.reverse else x

    def compute_constant_carries(arguments: list[Array]) -> list[Array]:
        """Return each carry at every step with the latent arguments set to zero, so that the loop folds to a constant.

        The result is exact for the carries that depend on no latent site, such as a counter.
        """
        arguments = [jnp.zeros(x.shape, x.dtype) if i in latent_indices else x for i, x in enumerate(arguments)]

        def step(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            return list(scan.body(*arguments[: carries.start], *carry, *slices)[: len(carries)]), carry

        return lax.scan(step, arguments[carries.start : carries.stop], arguments[carries.stop :], scan.length)[1]

    def evaluate_scan(*operands: Array) -> list[Array]:
        arguments = [to_step_order(x) if i >= carries.stop else x for i, x in enumerate(operands)]
        arguments[carries.start : carries.stop] = compute_constant_carries(arguments)
        batched_body = jax.vmap(scan.body, [None if i < carries.start else 0 for i in range(len(operands))])
        for i in (i for i in carry_order if i in latent_indices):
            arguments[i] = jnp.concatenate([operands[i][None], batched_body(*arguments)[i - carries.start][:-1]])
        return [x[-1] if i < len(carries) else to_step_order(x) for i, x in enumerate(batched_body(*arguments))]

    return evaluate_scan
