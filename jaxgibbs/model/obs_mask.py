"""The latent sites that `obs_mask` creates.

For `sample("x", ..., obs_mask=mask)`, NumPyro samples `x_unobserved` with the full shape, and masks its density at the
observed entries. No factor depends on those entries, so their posterior is improper. Unmasking them changes no
other marginal.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.compiler import jit_low_optimization
from jaxgibbs.errors import ModelError
from jaxgibbs.graph.program import Program, build_program
from jaxgibbs.model.sites import Site
from jaxgibbs.model.structure import Factor, Structure
from jaxgibbs.model.transforms import SiteBijection, build_bijection

_SUFFIX = "_unobserved"
_TEST_POINT_COUNT = 8


def find_obs_mask_candidates(sites: Mapping[str, Site]) -> list[str]:
    """Return the latent sites that are named as `obs_mask` names them. A user may have chosen the same names."""
    prefixes = [name.removesuffix(_SUFFIX) for name in sites if name.endswith(_SUFFIX)]
    return [
        prefix + _SUFFIX
        for prefix in prefixes
        if sites[prefix + _SUFFIX].get("is_observed") is False
        and sites.get(f"{prefix}_observed", {}).get("is_observed")
        and sites.get(prefix, {}).get("type") == "deterministic"
    ]


def unmask_unused_entries(structure: Structure, unmasked_factors: Mapping[str, Factor]) -> Structure:
    """Return the structure with the unmasked factor of each candidate whose masked entries affect no other value.

    Args:
        structure: The model as NumPyro defines it.
        unmasked_factors: For each site from `find_obs_mask_candidates`, its factor without the mask.

    Raises:
        ModelError: If such a site is also under `handlers.scale`.
    """
    names = [
        name
        for name, factor in unmasked_factors.items()
        if factor.batch_shape == factor.value.shape[: len(factor.batch_shape)]
    ]
    if not names:
        return structure
    names = _find_sites_with_unused_entries(structure, names)
    for name in names:
        if structure.factors[name].is_weighted:
            raise ModelError(f"{name} comes from obs_mask under a scale. Use handlers.mask for the missing rows.")
    return replace(structure, factors=structure.factors | {name: unmasked_factors[name] for name in names})


def _find_sites_with_unused_entries(structure: Structure, names: list[str]) -> list[str]:
    """Return the sites whose masked entries change no density or deterministic site, at several random points."""
    outputs = [*(factor.log_density for factor in structure.factors.values()), *structure.deterministics.values()]
    masks = {name: structure.factors[name].mask for name in names}
    event_ranks = {
        name: len(structure.factors[name].value.shape) - len(structure.factors[name].batch_shape) for name in names
    }
    bijection = build_bijection(structure, structure.latents)
    points = np.random.default_rng(0).normal(size=(_TEST_POINT_COUNT, 2, bijection.layout.size))
    is_unchanged = _compare_outputs(
        build_program(outputs), build_program(masks), bijection, points, event_ranks=tuple(event_ranks.items())
    )
    return [name for name, is_unused in zip(names, np.all(is_unchanged, axis=0), strict=True) if is_unused]


@partial(jit_low_optimization, static_argnames="event_ranks")
def _compare_outputs(
    outputs: Program,
    masks: Program,
    bijection: SiteBijection,
    points: Array,
    *,
    event_ranks: tuple[tuple[str, int], ...],
) -> Array:
    """Return, as [point, site], whether replacing the site's masked entries leaves `outputs` unchanged."""

    def compare_at_point(pair: Array) -> Array:
        values = bijection.constrain_vector(pair[0], {})[0]
        replacements = bijection.constrain_vector(pair[1], {})[0]
        current_masks = masks(values)

        def evaluate_with_replacement(site_index: Array) -> Any:
            modified_values = dict(values)
            for index, (name, event_rank) in enumerate(event_ranks):
                keeps_value = jnp.expand_dims(current_masks[name], range(-event_rank, 0)) | (index != site_index)
                modified_values[name] = jnp.where(keeps_value, values[name], replacements[name])
            return outputs(modified_values)

        results = jax.lax.map(evaluate_with_replacement, jnp.arange(-1, len(event_ranks)))  # -1 replaces nothing.
        are_equal = [(x[1:] == x[0]) | (jnp.isnan(x[1:]) & jnp.isnan(x[0])) for x in results]
        return jnp.stack([x.all(axis=tuple(range(1, x.ndim))) for x in are_equal]).all(axis=0)

    return jax.lax.map(compare_at_point, points)
