"""The conditional density of a Gaussian block: exact on the host, and whitened for the device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgibbs.adaptation.cost import BlockCosts, estimate_gaussian_costs
from jaxgibbs.families.forms import GaussianLikelihood
from jaxgibbs.graph.layout import Layout
from jaxgibbs.kernels.base import Values, convert_to_device_dtype
from jaxgibbs.kernels.gaussian.subsampling import MIN_ROW_COUNT, SubsampledMove
from jaxgibbs.kernels.gaussian.terms import AffineTerm, WeightedTerm, sum_quadratics
from jaxgibbs.kernels.gaussian.tiles import TiledTerm, can_keep_sparse, tile_term
from jaxgibbs.kernels.gaussian.whitening import (
    WhiteningTransform,
    align_with_priors,
    expand_log_density,
    fit_laplace,
    invert_basis,
    round_to_device_precision,
)
from jaxgibbs.linalg.dense import CanonicalGaussian
from jaxgibbs.linalg.gram import can_store_products
from jaxgibbs.pytree import pytree

# Over-relaxation aims at this lag-one autocorrelation. A lower one would improve means, but worsen the tails.
_TARGET_AUTOCORRELATION = -0.7
_MAX_OVERRELAXATION = 0.95
# If the log-concave terms give less of the precision than this in some direction, the tails are too heavy there for
# HMC around one Gaussian.
_MIN_LOG_CONCAVE_PRECISION = 0.25


@pytree
class WhitenedTarget:
    """The density of u on the device, where the block's sites are center + basis @ u.

    Attributes:
        conditioned_terms: Terms that are Gaussian given other sites, or given scales that each step draws first.
        gibbs_constant: The part of the Gibbs conditional that is the same in every step.
        gibbs_terms: The terms that the Gibbs kernel augments, or None if one has no augmentation.
        overrelaxation: The coefficient of over-relaxation, which may differ by coordinate for a diagonal precision.
        hmc_reference: With `conditioned_terms`, the Gaussian that split HMC solves exactly. None is N(0, I).
        hmc_correction: With `hmc_terms`, the remainder of the log-density.
        hmc_terms: The non-Gaussian terms, with the tallest last, or None if the block has no HMC kernel.
        subsampling: The move that replaces the Gibbs kernel if the last of `hmc_terms` is tall enough.
    """

    layout: Layout
    center: np.ndarray
    basis: np.ndarray
    inverse_basis: np.ndarray
    conditioned_terms: tuple[TiledTerm, ...]
    gibbs_constant: CanonicalGaussian
    gibbs_terms: tuple[TiledTerm, ...] | None
    overrelaxation: np.ndarray
    hmc_reference: CanonicalGaussian | None
    hmc_correction: CanonicalGaussian
    hmc_terms: tuple[TiledTerm, ...] | None
    subsampling: SubsampledMove | None

    def whiten_values(self, values: Values) -> Array:
        return self.inverse_basis @ (self.layout.flatten_values(values) - self.center)

    def unwhiten_position(self, position: Array) -> Values:
        return self.layout.unflatten_vector(self.center + self.basis @ position)


@dataclass(frozen=True, eq=False)
class GaussianTarget:
    """The density on the host, in float64.

    Attributes:
        terms: Every factor that reads the block's sites.
        augmented_terms: The non-Gaussian terms in the form that is augmented, or None if one has no augmentation.
        whitening: The coordinates of the Laplace approximation.
        has_large_log_densities: Whether float32 would round the difference of a row's log-densities.
        reason: The description of the augmentations in a plan.
        has_hmc: Whether the block has an HMC kernel.
        draws_scales: Whether HMC conditions on the scales of the heavy-tailed terms.
    """

    layout: Layout
    terms: list[AffineTerm]
    augmented_terms: list[AffineTerm] | None
    whitening: WhiteningTransform
    has_large_log_densities: bool
    reason: str
    has_hmc: bool
    draws_scales: bool

    @property
    def is_isolated(self) -> bool:
        """Whether no other site changes this density."""
        return not any(term.is_latent_dependent for term in self.terms)

    @property
    def has_constant_precision(self) -> bool:
        return self.is_isolated and all(term.likelihood.has_constant_precision for term in self.augmented_terms or ())

    @property
    def has_large_gram(self) -> bool:
        """Whether the Gram matrix of a Gibbs step costs as much as many HMC trajectories."""
        terms = self.augmented_terms or ()
        return not all(term.likelihood.has_constant_precision or can_store_products(term.design) for term in terms)

    @property
    def may_omit_gibbs(self) -> bool:
        """Whether the block is so large that other kernels may be better, and they suffice without a Gibbs kernel."""
        is_large = self.has_large_gram or any(len(x.design) >= MIN_ROW_COUNT for x in self.augmented_terms or ())
        return is_large and self.has_hmc and self.is_isolated and not has_heavy_tails(self.terms, self.whitening)

    def estimate_costs(self) -> BlockCosts:
        row_count = sum(len(term.design) for term in self.terms if not term.is_gaussian)
        augmented_rows = None
        if self.augmented_terms is not None:
            augmented_rows = [(len(x.design), x.likelihood.has_constant_precision) for x in self.augmented_terms]
        return estimate_gaussian_costs(self.layout.size, row_count, augmented_rows, is_isolated=self.is_isolated)

    def refit_whitening(self, values: Mapping[str, np.ndarray]) -> Self:
        """Return the target with the Laplace approximation at these values of the other sites."""
        others = {**values, **self.layout.unflatten_vector(np.zeros(self.layout.size, jnp.result_type(float)))}
        terms = [term.bind_values(others) for term in self.terms]
        augmented_terms = self.augmented_terms and [term.bind_values(others) for term in self.augmented_terms]
        whitening = fit_laplace(terms, self.whitening)
        return replace(self, terms=terms, augmented_terms=augmented_terms, whitening=whitening).rotate_whitening()

    def rotate_whitening(self) -> Self:
        """Rotate the basis so that the Gibbs precision is diagonal if it is constant, and otherwise well scaled."""
        if not self.has_constant_precision:
            center, basis = align_with_priors(self.terms, self.whitening)
            return replace(self, whitening=WhiteningTransform(center, round_to_device_precision(basis)))
        center, basis = self.whitening
        terms = [term for term in self.terms if term.is_gaussian] + (self.augmented_terms or [])
        rotation = np.linalg.eigh(self._sum_mean_precisions(terms, np.zeros_like(basis))).eigenvectors
        return replace(self, whitening=WhiteningTransform(center, basis @ rotation))

    def _sum_mean_precisions(self, terms: list[AffineTerm], total: np.ndarray) -> np.ndarray:
        """Add to `total` each term's expected precision over its auxiliary variables, at the center."""
        center, basis = self.whitening
        weights = [term.likelihood.compute_mean_precision(term.compute_predictor(center)) for term in terms]
        parts = [WeightedTerm(term, x, x) for term, x in zip(terms, weights, strict=True)]
        return total + sum_quadratics(parts, basis).precision if parts else total

    def _is_conditioned(self, term: AffineTerm) -> bool:
        return term.is_latent_dependent if term.is_gaussian else self.draws_scales and is_heavy_tailed(term)

    def build_whitened_target(self) -> WhitenedTarget:
        whitening = self.whitening
        free_terms = [term for term in self.terms if not self._is_conditioned(term)]
        hmc_terms = sorted((term for term in free_terms if not term.is_gaussian), key=lambda term: len(term.design))
        varying_terms = [term for term in self.augmented_terms or () if not term.likelihood.has_constant_precision]
        constant_terms = [term for term in self.augmented_terms or () if term not in varying_terms]
        gaussian = expand_log_density([term for term in free_terms if term.is_gaussian], whitening)

        precision = self._sum_mean_precisions(constant_terms, gaussian.precision)
        overrelaxation = np.zeros(())
        if self.has_constant_precision:
            precision = np.diag(precision)
            overrelaxation = _select_overrelaxation(precision) if hmc_terms else overrelaxation
        elif self.is_isolated and self.augmented_terms:
            eigenvalues = np.linalg.eigvalsh(self._sum_mean_precisions(varying_terms, precision))
            overrelaxation = _select_overrelaxation(eigenvalues[0])

        reference = None
        if self.draws_scales or not self.is_isolated:
            reference = gaussian.add_terms(expand_log_density(hmc_terms, whitening))
        correction = gaussian.subtract_terms(reference or CanonicalGaussian(0, np.eye(self.layout.size)))

        @cache  # Where both kernels read the same rows, they share one copy.
        def tile_once(term: AffineTerm) -> TiledTerm:
            anchor_count = (3 if self.has_large_log_densities else 1) if self.has_hmc and term in hmc_terms else 0
            store_products = term in varying_terms or self._is_conditioned(term)
            keep_sparse = self.augmented_terms is None and term in hmc_terms and can_keep_sparse(term, whitening)
            return tile_term(
                term, whitening, anchor_count=anchor_count, store_products=store_products, keep_sparse=keep_sparse
            )

        may_subsample = self.has_hmc and self.augmented_terms is None and reference is None
        may_subsample = may_subsample and not tile_once(hmc_terms[-1]).bases
        return WhitenedTarget(
            self.layout,
            *convert_to_device_dtype((whitening.center, whitening.basis, invert_basis(whitening.basis))),
            conditioned_terms=tuple(map(tile_once, filter(self._is_conditioned, self.terms))),
            gibbs_constant=convert_to_device_dtype(CanonicalGaussian(gaussian.linear_term, precision)),
            gibbs_terms=None if self.augmented_terms is None else tuple(map(tile_once, self.augmented_terms)),
            overrelaxation=convert_to_device_dtype(overrelaxation),
            hmc_reference=convert_to_device_dtype(reference),
            hmc_correction=convert_to_device_dtype(correction),
            hmc_terms=tuple(map(tile_once, hmc_terms)) if self.has_hmc else None,
            subsampling=SubsampledMove.from_tiles(tile_once(hmc_terms[-1]).tiles) if may_subsample else None,
        )


def has_heavy_tails(terms: list[AffineTerm], whitening: WhiteningTransform) -> bool:
    """Return whether heavy-tailed terms give most of the precision in some direction of the Laplace approximation."""
    other_terms = [term for term in terms if not is_heavy_tailed(term)]
    if len(other_terms) == len(terms):
        return False
    eigenvalues = np.linalg.eigvalsh(expand_log_density(other_terms, whitening).precision)
    return bool(eigenvalues[0] < _MIN_LOG_CONCAVE_PRECISION)


def is_heavy_tailed(term: AffineTerm) -> bool:
    """Return whether the term is a scale mixture of normals that is not log-concave, such as a Student-t."""
    return isinstance(term.likelihood, GaussianLikelihood) and not term.likelihood.is_log_concave


def _select_overrelaxation(precision: np.ndarray) -> np.ndarray:
    """If the Gibbs precision is L times the posterior's, a coefficient a gives the autocorrelation 1 - (1 + a) / L."""
    return np.clip((1 - _TARGET_AUTOCORRELATION) * precision - 1, 0, _MAX_OVERRELAXATION)
