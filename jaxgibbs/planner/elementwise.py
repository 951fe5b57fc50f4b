"""Recognition of a density under which the elements of a site are conditionally independent."""

import math

import numpy as np

from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.nodes import Node
from jaxgibbs.graph.program import build_program
from jaxgibbs.graph.rewriting import hoist_invariants, substitute_nodes
from jaxgibbs.kernels.slice import ElementwiseDensity
from jaxgibbs.linalg.segments import Segments
from jaxgibbs.model import Latent

_MAX_ELEMENT_COUNT = 2**24


def build_elementwise_density(
    latent: Latent, log_densities: list[Node], *, is_single_element: bool = False
) -> ElementwiseDensity | None:
    """Return the density of `latent`, or None unless each row is proved to depend on at most one of its elements.

    Args:
        latent: The site.
        log_densities: The row-wise terms that depend on the site's value.
        is_single_element: Whether to treat the whole site as one element, which needs no proof.
    """
    unconstrained = latent.unconstrained
    element_count = 1 if is_single_element else math.prod(unconstrained.shape)
    if not 0 < element_count <= _MAX_ELEMENT_COUNT:
        return None
    terms = substitute_nodes(log_densities, {latent.value: latent.constrained})
    if unconstrained.name in latent.log_jacobian.inputs:
        terms.append(latent.log_jacobian)
    segments = []
    for term in terms:
        pattern = compute_dependency_pattern(term, unconstrained.name) if element_count > 1 else np.zeros((1, 1))
        if pattern is None or pattern.shape[-1] > 1:
            return None
        segments.append(Segments.from_ids(pattern, element_count))
    invariants, terms = hoist_invariants(terms, unconstrained.inputs)
    return ElementwiseDensity(unconstrained.name, build_program(invariants), build_program(terms), tuple(segments))
