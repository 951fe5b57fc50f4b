"""Student-t, Cauchy and Laplace factors, as normals with a random precision (Andrews and Mallows 1974)."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxgibbs.families.forms import FactorAnalysis, GaussianForm, GaussianLikelihood, Quadratic, RowArray, reject_factor
from jaxgibbs.families.normal import analyze_normal
from jaxgibbs.families.registry import register_analyzer
from jaxgibbs.families.rows import evaluate_rows
from jaxgibbs.graph.program import evaluate_constant
from jaxgibbs.model import Factor
from jaxgibbs.pytree import pytree
from jaxgibbs.random import gamma, inverse_gaussian


@pytree
class StudentT(GaussianLikelihood):
    """A Student-t density in r = inverse_scale * eta.

    Given r, the multiplier of the precision is Gamma((df + 1) / 2, (df + r^2) / 2). A padded row has df = 0.
    """

    df: RowArray

    augmentation = "Student-t scale mixture"
    is_log_concave = False
    is_smoothly_concave = False

    def _compute_double_rate(self, eta: RowArray) -> RowArray:
        """Return df + r^2, which is twice the rate of the gamma distribution."""
        return self.df + (self.df == 0) + (self.inverse_scale * eta) ** 2

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        ratio = (self.inverse_scale * eta) ** 2 / (self.df + (self.df == 0))
        return -(self.df + 1) / 2 * jnp.log1p(ratio), -eta * self.compute_mean_precision(eta)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        multiplier = 2 * gamma(key, (self.df + 1) / 2, eta.shape) / self._compute_double_rate(eta)
        return Quadratic(self.inverse_scale**2 * multiplier, jnp.zeros_like(self.inverse_scale))

    def compute_mean_precision(self, eta: RowArray) -> RowArray:
        return self.inverse_scale**2 * (self.df + 1) / self._compute_double_rate(eta)


@pytree
class Laplace(GaussianLikelihood):
    """A Laplace density in r = inverse_scale * eta.

    Given r, the multiplier of the precision is inverse Gaussian with the mean 1 / |r| (Park and Casella 2008).
    """

    augmentation = "Laplace scale mixture"
    is_smoothly_concave = False

    def compute_log_density_and_derivative(self, eta: Array) -> tuple[Array, Array]:
        return -jnp.abs(self.inverse_scale * eta), -jnp.abs(self.inverse_scale) * jnp.sign(eta)

    def augment(self, key: Array, eta: Array) -> Quadratic:
        multiplier = inverse_gaussian(key, 1 / jnp.abs(self.inverse_scale * eta), 1.0)
        return Quadratic(self.inverse_scale**2 * multiplier, jnp.zeros_like(self.inverse_scale))

    def compute_mean_precision(self, eta: np.ndarray) -> np.ndarray:
        """Return the mean precision with the multiplier capped at 1, because the exact mean is infinite at eta = 0."""
        return self.inverse_scale**2 / np.maximum(np.abs(self.inverse_scale * eta), 1)


@register_analyzer(dist.StudentT, dist.Cauchy, dist.Laplace)
def analyze_scale_mixture(factor: Factor) -> FactorAnalysis:
    form = analyze_normal(factor).form
    df = factor.parameters.get("df")
    if not isinstance(form, GaussianForm):
        return FactorAnalysis(form, factor.log_density)
    if df and df.inputs:
        return reject_factor(factor, "its degrees of freedom are unknown")
    if np.any(evaluate_constant(factor.weight) != 1):
        return reject_factor(factor, "a weighted one is no scale mixture")
    is_used = form.unit_likelihood.inverse_scale
    row_df = evaluate_rows(factor, df).astype(float) if df else np.ones_like(is_used)
    likelihood = Laplace(is_used) if factor.distribution_type is dist.Laplace else StudentT(is_used, row_df)
    return FactorAnalysis(replace(form, unit_likelihood=likelihood), factor.log_density)
