"""The rule for unobserved sites on which no other factor depends, such as missing outcomes."""

from jaxgibbs.errors import UnsupportedBlockError
from jaxgibbs.graph.program import build_program
from jaxgibbs.kernels.custom import KEY_INPUT, PredictiveKernel
from jaxgibbs.model import Model, Structure


def build_predictive_kernel(model: Model, structure: Structure, marginal: Structure, site: str) -> PredictiveKernel:
    """Return a draw of `site` from its prior, if removing that prior marginalizes the site.

    Args:
        model: The model.
        structure: Its full structure.
        marginal: That structure without the sites that already have predictive updates.
        site: A latent site of `marginal`.
    """
    latent = structure.latents[site]
    prior = structure.factors[site]
    is_bound = any(site in other.constrained.inputs for other in marginal.latents.values())
    if is_bound or marginal.get_dependent_factors([site]) not in ([prior], []):
        raise UnsupportedBlockError(f"{site}: another site depends on it")
    if not prior.is_unmasked_and_unweighted or prior.batch_shape != prior.value.shape[: len(prior.batch_shape)]:
        raise UnsupportedBlockError(f"{site}: its prior is masked, weighted or repeated")
    has_data = any(factor.is_observed for factor in structure.factors.values())
    if not (latent.is_discrete or has_data or 0 in latent.value.shape):
        raise UnsupportedBlockError(f"{site}: it is continuous, and the model has no data")
    draw = model.trace_prior_draw(structure, site, KEY_INPUT)
    if draw is None or site in draw.inputs:
        raise UnsupportedBlockError(f"{site}: its prior has no sampler")
    return PredictiveKernel((site,), build_program({site: draw}), "it has no data, and nothing reads it")
