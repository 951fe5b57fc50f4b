"""The rule that finds the transformations under which a product of sites leaves the likelihood unchanged."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, permutations, product

import jax
import numpy as np

from jaxgibbs import families
from jaxgibbs.graph.program import build_program, run_program
from jaxgibbs.kernels.base import convert_to_device_dtype
from jaxgibbs.kernels.expansion import ExpansionKernel, Reflection, Rescaling, Transformation, Translation
from jaxgibbs.model import Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.rules.affine_sites import find_multipliers

_MAX_SITE_COUNT = 5  # The number of candidates grows with the cube of this.
_TEST_STEP = 0.7
_TOLERANCE = 1e-3  # of a row's log-density


def build_expansion_kernel(structure: Structure, sites: Sequence[str]) -> ExpansionKernel | None:
    """Return the moves of the real sites among `sites`, or None if they have no invariant transformation.

    Invariance is tested at one point. A wrong guess costs only time, since the kernel has a Metropolis test.
    """
    likelihoods = [factor for factor in structure.get_dependent_factors(list(sites)) if factor.is_observed]
    real_sites = [x for x in sites if structure.latents[x].is_real and any(x in y.inputs for y in likelihoods)]
    has_dependent_support = any(x.constrained.inputs & set(real_sites) for x in structure.latents.values())
    has_discrete_site = any(structure.latents[site].is_discrete for site in sites)
    if len(real_sites) > _MAX_SITE_COUNT or has_dependent_support or has_discrete_site:
        return None
    forms = {name: families.analyze_factor(factor).form for name, factor in structure.factors.items()}
    multipliers = {site: find_multipliers(structure, forms, site) for site in real_sites}
    products = [(first, second) for first, second in combinations(real_sites, 2) if second in multipliers[first]]
    if not products:
        return None
    priors = [factor for factor in structure.get_dependent_factors(real_sites) if not factor.is_observed]
    log_priors, log_likelihoods = (build_program(families.get_log_density_terms(x)) for x in (priors, likelihoods))
    values = compute_reference_values(structure, 1.0)
    expected = jax.device_get(run_program((log_priors, log_likelihoods), values))

    def is_useful(transformation: Transformation) -> bool:
        """A symmetry of the whole posterior is left out, since it would only average the mirror images."""
        changed = convert_to_device_dtype(transformation.transform_sites(values, _TEST_STEP))
        actual = jax.device_get(run_program((log_priors, log_likelihoods), values | changed))
        keeps_priors, keeps_likelihoods = map(_are_close, actual, expected, strict=True)
        return keeps_likelihoods and not keeps_priors

    transformations = tuple(filter(is_useful, dict.fromkeys(_list_candidates(products, real_sites, values))))
    if not transformations:
        return None
    reason = ", ".join(dict.fromkeys(type(x).__name__.lower() for x in transformations))
    row_count = sum(math.prod(factor.batch_shape) for factor in likelihoods)
    return ExpansionKernel(transformations, log_priors, log_likelihoods, reason, row_count * len(transformations))


def _are_close(actual: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    return all(np.allclose(*pair, rtol=_TOLERANCE, atol=_TOLERANCE) for pair in zip(actual, expected, strict=True))


def _list_candidates(
    products: list[tuple[str, str]], sites: list[str], values: Mapping[str, np.ndarray]
) -> Iterator[Transformation]:
    """Yield the transformations of `a * b + c` and of `a * (b + c)`, for each pair of sites a and b in `products`."""
    for pair in products:
        yield Reflection(pair)
        yield Rescaling(tuple(zip(pair, (1, -1), strict=True)))
        for (site, coefficient), other in product(permutations(pair), (x for x in sites if x not in pair)):
            yield Reflection(tuple(sorted([*pair, other])))
            yield Rescaling((*((x, 1) for x in sorted([site, other])), (coefficient, -1)))
            for sign in (1, -1) if values[site].size > 1 else ():
                if (values[other].size, other) < (values[site].size, site):
                    yield Translation(site, other, sign, None)
                if values[other].shape == values[coefficient].shape:
                    yield Translation(site, other, sign, coefficient)
