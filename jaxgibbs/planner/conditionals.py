"""The closed-form full conditional of one site, for `Plan.conditional`."""

from collections.abc import Mapping
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs import families
from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.kernels.discrete.enumeration import EnumerationKernel
from jaxgibbs.model import Structure
from jaxgibbs.planner.blocks import CONJUGATE_RULES
from jaxgibbs.planner.rules.affine_sites import find_rejection_reason
from jaxgibbs.planner.rules.discrete import build_discrete_kernel
from jaxgibbs.planner.rules.gaussian import get_supported_forms
from jaxgibbs.planner.rules.gaussian_conditional import build_site_conditional


def build_full_conditional(
    structure: Structure, site: str, values: Mapping[str, np.ndarray], key: Array | None
) -> dist.Distribution:
    """Return the categorical, conjugate or Gaussian conditional of `site`, or reject it.

    `values` holds every latent site, and `key` draws the auxiliary variables of an augmented likelihood.
    """
    if structure.latents[site].is_discrete:
        return _build_categorical(structure, site, values)
    for build_kernel in CONJUGATE_RULES:
        with suppress(UnsupportedBlockError):
            return build_kernel(structure, site).build_conditional(jax.tree.map(jnp.asarray, values))
    forms = {factor.name: families.analyze_factor(factor).form for factor in structure.get_dependent_factors([site])}
    if reason := find_rejection_reason(structure, forms, site, set(structure.latents)):
        raise UnsupportedBlockError(reason)
    layout = structure.make_layout([site])
    return build_site_conditional(layout, get_supported_forms(structure, forms, [site]), values, key)


def _build_categorical(structure: Structure, site: str, values: Mapping[str, np.ndarray]) -> dist.Distribution:
    kernel = build_discrete_kernel(structure, [site], values)
    if not (isinstance(kernel, EnumerationKernel) and kernel.is_exact and kernel.codes[site].stride is None):
        raise UnsupportedBlockError("its elements are dependent, or its support is too large to enumerate")
    if np.any(kernel.codes[site].low):
        raise UnsupportedBlockError("its support does not start at 0, which NumPyro's Categorical requires")
    logits = kernel.compute_logits(jax.tree.map(jnp.asarray, values))
    return dist.Categorical(logits=logits.T.reshape(*structure.latents[site].value.shape, -1))
