"""Joint-distribution tests of the kernels. Each case also has a mutation of its kernel, which must fail the test."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hmc_fixtures import (
    build_tuned_nuts,
    flatten_standardized_density,
    force_gaussian_schedule,
    force_multilevel_schedule,
    inflate_momentum,
    skip_accept_step,
)

import jaxgibbs as jg
from jaxgibbs.families import analyze_factor
from jaxgibbs.families.logit import Logit
from jaxgibbs.families.probit import Probit
from jaxgibbs.families.scale_mixtures import Laplace, StudentT
from jaxgibbs.kernels import conjugate, wishart
from jaxgibbs.kernels import slice as slice_kernel
from jaxgibbs.kernels.gaussian import group_moves
from jaxgibbs.kernels.multilevel import gibbs, local_scales, prior
from jaxgibbs.linalg import iterative, solvers
from jaxgibbs.linalg.schur import EffectSystem
from jaxgibbs.model.transforms import SiteBijection, compute_reference_values
from jaxgibbs.planner.rules.linearized import build_matrix_free_kernel

X = np.array([[1, -0.7], [1, 1.6]])
WIDE_X = np.random.default_rng(0).normal(size=(2, 12)).cumsum(1)
Y = np.array([1, 0])


def observe_binomial(link, eta, y, trials=1):
    numpyro.sample("y", dist.Binomial(trials, logits=eta) if link == "logit" else jg.Probit(eta, trials), obs=y)


def make_regression(link, trials=1):
    def define_model(y=None):
        beta = numpyro.sample("beta", dist.MultivariateNormal(jnp.array([0.8, -0.5]), jnp.array([[4.0, 1], [1, 2]])))
        observe_binomial(link, X @ beta - 0.3, y, trials)

    return define_model


def define_independent_priors(y=None):
    beta = numpyro.sample("beta", dist.Normal(np.array([0.8, -0.5]), np.array([2.0, 1.4])))
    observe_binomial("logit", X @ beta - 0.3, y)


def make_latent_offset_model(link):
    def define_model(y=None):
        s = numpyro.sample("s", dist.Weibull(1.5, 3.0))
        u = numpyro.sample("u", dist.Normal(0.7 * s**2, s).expand([2]))
        observe_binomial(link, X @ u - s**2, y)

    return define_model


def define_gaussian_conditional(y=None):
    s = numpyro.sample("s", dist.Weibull(1.5, 3.0))
    numpyro.sample("u", dist.Normal(1 + s**2, s * np.array([0.5, 2])))
    observe_binomial("logit", jnp.log(s) * X[:, 1], y)


def make_crossed_model(link, level_counts):
    """One effect is centered and the other is not. A grouping with more than 8 levels is eliminated."""

    def define_model(y=None):
        b = numpyro.sample("b", dist.Normal(0.6, 1.5) if link == "logit" else dist.StudentT(12.0, 0.6, 1.5))
        s = numpyro.sample("s", dist.Weibull(np.array([1.5, 2.5]), 3.0))
        t = numpyro.sample("t", dist.Uniform(0.5, 3.0))
        u = numpyro.sample("u", dist.Normal(0.5 * b, s[0]).expand([level_counts[0]]))
        z = numpyro.sample("z", dist.Normal(0.0, 0.8).expand([level_counts[1]]))
        observe_binomial(link, b * X[:, 1] + u[np.array([1, 1])] + (z * t)[np.array([0, 1])] * X[:, 1] - 0.3, y)

    return define_model


def make_correlated_model(is_centered):
    """The two rows share a group, and the other groups are empty."""

    def define_model(y=None):
        b = numpyro.sample("b", dist.Normal(0.6, 1.5))
        if is_centered:
            precision = numpyro.sample("precision", dist.Wishart(4.0, jnp.array([[0.5, 0.2], [0.2, 0.3]])))
            u = numpyro.sample("u", dist.MultivariateNormal(b * X[1], precision_matrix=precision).expand([9]))
        else:
            s = numpyro.sample("s", dist.Weibull(np.array([1.5, 2.5]), 3.0))
            scale_tril = s[:, None] * numpyro.sample("L", dist.LKJCholesky(2, 1.5))
            u = numpyro.sample("z", dist.Normal().expand([2, 2])) @ scale_tril.T + b
        observe_binomial("logit", (u[np.array([0, 0])] * X).sum(1), y)

    return define_model


def define_regularized_horseshoe(y=None):
    """The local scales have different priors, so the acceptance probability of a swap depends on them."""
    b = numpyro.sample("b", dist.Normal(0.6, 1.5))
    tau = numpyro.sample("tau", dist.HalfCauchy(0.3))
    slab = numpyro.sample("slab", dist.InverseGamma(3.0, 30.0))
    lam = numpyro.sample("lam", dist.HalfCauchy(np.linspace(3, 0.3, 12)))
    sd = tau * lam * jnp.sqrt(slab / (slab + (tau * lam) ** 2))
    observe_binomial("logit", b + WIDE_X @ (numpyro.sample("z", dist.Normal().expand([12])) * sd), y)


def define_linear_horseshoe(y=None):
    sigma = numpyro.sample("sigma", dist.Weibull(1.5, 3.0))
    tau = numpyro.sample("tau", dist.HalfNormal(0.3))
    lam = numpyro.sample("lam", dist.HalfCauchy(tau).expand([12]))
    numpyro.sample("y", dist.Normal(WIDE_X @ numpyro.sample("beta", dist.Normal(0, sigma * lam)) + 0.5, sigma), obs=y)


def make_lasso(column_count):
    def define_model(y=None):
        b = numpyro.sample("b", dist.Normal(0.6, 1.5))
        s = numpyro.sample("s", dist.Weibull(1.0, 3.0))
        design = np.c_[WIDE_X[:, :3], np.full((2, column_count - 3), 0.1)]
        observe_binomial("logit", b + design @ numpyro.sample("beta", dist.Laplace(0.2, s).expand([column_count])), y)

    return define_model


def make_wishart_model(is_inverse):
    def define_model(y=None):
        scale = jnp.array([[2.0, 0.8], [0.8, 1.0]])
        matrix = numpyro.sample("matrix", (dist.InverseWishart if is_inverse else dist.Wishart)(4.5, scale))
        name = "covariance_matrix" if is_inverse else "precision_matrix"
        mu = numpyro.sample("mu", dist.MultivariateNormal(X[0], **{name: 1.7 * matrix}))
        numpyro.sample("y", dist.MultivariateNormal(X @ mu, **{name: matrix}), obs=y)

    return define_model


def define_heavy_tailed_priors(y=None):
    a = numpyro.sample("a", dist.StudentT(4.0, 0.5, 1.5))
    b = numpyro.sample("b", dist.Laplace(-1.0, 0.8))
    observe_binomial("logit", a + b * X[:, 1], y)


def define_conjugate_chain(y=None):
    rate = numpyro.sample("rate", dist.Gamma(3.0, 2.0))
    x = numpyro.sample("x", dist.Gamma(2.0, 3 * rate))
    p = numpyro.sample("p", dist.Beta(1 + x, 2.0))
    numpyro.sample("y", dist.Binomial(np.array([2, 1]), p), obs=y)


def define_elementwise_model(y=None):
    s = numpyro.sample("s", dist.Weibull(np.array([1.5, 0.4]), 3.0))
    observe_binomial("logit", jnp.log(s) * X[:, 1] * 3, y)


def select_by_title(title):
    return lambda model: [update for update in jg.plan(model).updates if update.title == title]


def force_matrix_free(model):
    structure = jg.plan(model).structure
    forms = {factor: analyze_factor(factor).form for factor in structure.get_dependent_factors(["beta"])}
    return [build_matrix_free_kernel(structure.make_layout(["beta"]), forms, compute_reference_values(structure))]


def distort_argument(owner, name, index, distort):
    """Return a mutation that applies `distort` to one positional argument of the function `owner.name`."""

    def apply_mutation(patch):
        original = getattr(owner, name)

        def call_distorted(*args, **kwargs):
            return original(*args[:index], distort(args[index]), *args[index + 1 :], **kwargs)

        patch.setattr(owner, name, call_distorted)

    return apply_mutation


def distort_result(owner, name, distort):
    """Return a mutation that applies `distort` to the result of the function `owner.name`."""

    def apply_mutation(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args: distort(original(*args)))

    return apply_mutation


def temper_slice_density(module, power):
    return distort_argument(module, "sample_slice", 1, lambda log_ratio: lambda x: power * log_ratio(x))


def limit_iterations(patch):
    patch.setattr(iterative, "_MAX_ITERATIONS", 1)


halve_tilt = distort_argument(Logit, "augment", 2, lambda eta: 0.5 * eta)
shift_truncation = distort_argument(Probit, "augment", 2, lambda eta: eta + 0.1)
inflate_student_residual = distort_argument(StudentT, "augment", 2, lambda eta: 3 * eta)
inflate_laplace_residual = distort_argument(Laplace, "augment", 2, lambda eta: 1.3 * eta)
inflate_noise = distort_argument(solvers, "solve_cholesky", 2, lambda noise: 1.1 * noise)
inflate_prior_factor = distort_argument(prior, "compute_effect_log_density", 0, lambda factor: 1.1 * factor)
lower_jump_thresholds = distort_argument(local_scales, "_accept_proposals", 5, lambda thresholds: thresholds - 2)
increase_degrees_of_freedom = distort_argument(wishart, "gamma", 1, lambda shape: shape + 0.1)
increase_gamma_shape = distort_argument(conjugate, "log_gamma", 1, lambda shape: shape + 0.1)
omit_jacobian = distort_result(SiteBijection, "constrain_vector", lambda result: (result[0], jnp.zeros(())))
inflate_evidence = distort_result(EffectSystem, "compute_log_evidence", lambda log_evidence: 1.5 * log_evidence)
omit_indicator_density = distort_result(gibbs._SweepState, "_draw_hold_indicators", lambda x: (lambda _: [], x[1]))
shrink_solution = distort_result(iterative.RowSystem, "perturb_linear_term", lambda right_side: 0.9 * right_side)


def force_group_move(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_moves, "_MIN_EIGENVALUE_RATIO", 0)
        update = jg.plan(model).updates[0].restrict_kernels("gibbs")
    assert update.group_move
    return [update]


def inflate_scale_jacobian(patch):
    sample_change = group_moves._sample_scale_change
    patch.setattr(
        group_moves,
        "_sample_scale_change",
        lambda dimension, slope, *args: sample_change(dimension + 1, slope + 1, *args),
    )


def inflate_shift_proposal(patch):
    compute_quantile = group_moves.compute_normal_quantile
    patch.setattr(group_moves, "compute_normal_quantile", lambda u: 1.3 * compute_quantile(u))


class Case(NamedTuple):
    model_function: Callable
    build_updates: Callable
    apply_mutation: Callable


BLOCK_GIBBS = force_gaussian_schedule(1)
BLOCK_MIXED = force_gaussian_schedule(4)
MULTILEVEL_GIBBS = force_multilevel_schedule(1, 0)
MULTILEVEL_HMC = force_multilevel_schedule(0, 1)
CONJUGATE = select_by_title("conjugate")
CASES = {
    "Polya-Gamma": Case(make_regression("logit"), BLOCK_GIBBS, halve_tilt),
    "Polya-Gamma with trials": Case(make_regression("logit", np.array([2, 1])), BLOCK_GIBBS, inflate_noise),
    "Albert-Chib": Case(make_regression("probit"), BLOCK_GIBBS, shift_truncation),
    "scale move": Case(make_regression("probit"), force_group_move, inflate_scale_jacobian),
    "shift move": Case(make_regression("logit"), force_group_move, inflate_shift_proposal),
    "HMC logit": Case(make_regression("logit"), BLOCK_MIXED, skip_accept_step),
    "HMC probit": Case(make_regression("probit"), force_gaussian_schedule(4, step_count=3), inflate_momentum),
    "latent offset, Polya-Gamma": Case(make_latent_offset_model("logit"), BLOCK_GIBBS, halve_tilt),
    "latent offset, HMC and Albert-Chib": Case(make_latent_offset_model("probit"), BLOCK_MIXED, inflate_momentum),
    "exact draw": Case(define_gaussian_conditional, BLOCK_GIBBS, inflate_noise),
    "dense multilevel": Case(make_crossed_model("logit", (2, 3)), MULTILEVEL_GIBBS, inflate_prior_factor),
    "mixed multilevel": Case(make_crossed_model("probit", (9, 2)), MULTILEVEL_GIBBS, inflate_evidence),
    "eliminated multilevel": Case(make_crossed_model("logit", (9, 66)), MULTILEVEL_GIBBS, halve_tilt),
    "HMC multilevel": Case(make_crossed_model("probit", (9, 2)), MULTILEVEL_HMC, flatten_standardized_density),
    "dense correlated": Case(make_correlated_model(is_centered=False), MULTILEVEL_GIBBS, inflate_prior_factor),
    "eliminated correlated": Case(make_correlated_model(is_centered=True), MULTILEVEL_GIBBS, inflate_evidence),
    "HMC correlated": Case(make_correlated_model(is_centered=False), MULTILEVEL_HMC, flatten_standardized_density),
    "horseshoe": Case(define_regularized_horseshoe, MULTILEVEL_GIBBS, omit_indicator_density),
    "horseshoe jumps": Case(define_regularized_horseshoe, MULTILEVEL_HMC, lower_jump_thresholds),
    "horseshoe with noise": Case(
        define_linear_horseshoe, force_multilevel_schedule(1, 1), temper_slice_density(gibbs, 0.7)
    ),
    "Woodbury preconditioner": Case(make_lasso(140), MULTILEVEL_GIBBS, shrink_solution),
    "diagonal preconditioner": Case(
        make_lasso(4),
        force_multilevel_schedule(1, 0, solvers.SolverKind.CONJUGATE_GRADIENTS),
        limit_iterations,
    ),
    "matrix-free": Case(define_independent_priors, force_matrix_free, shrink_solution),
    "Laplace mixture": Case(define_heavy_tailed_priors, BLOCK_MIXED, inflate_laplace_residual),
    "Student-t mixture": Case(define_heavy_tailed_priors, BLOCK_GIBBS, inflate_student_residual),
    "Wishart": Case(make_wishart_model(is_inverse=False), CONJUGATE, increase_degrees_of_freedom),
    "inverse Wishart": Case(make_wishart_model(is_inverse=True), CONJUGATE, increase_degrees_of_freedom),
    "mean given a covariance": Case(
        make_wishart_model(is_inverse=True), select_by_title("Gaussian block"), inflate_noise
    ),
    "conjugate": Case(define_conjugate_chain, CONJUGATE, increase_gamma_shape),
    "slice": Case(define_elementwise_model, select_by_title("slice"), temper_slice_density(slice_kernel, 0.9)),
    "NUTS": Case(make_latent_offset_model("logit"), build_tuned_nuts, omit_jacobian),
}


def assert_case_invariant(case):
    model = jg.Model(case.model_function, Y)
    draw_count = 8000 if case.build_updates is build_tuned_nuts else 30_000
    jg.testing.assert_invariant(model, case.build_updates(model), draws=draw_count)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_kernel_preserves_joint_distribution(name):
    assert_case_invariant(CASES[name])


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_mutation_is_detected(name, monkeypatch):
    CASES[name].apply_mutation(monkeypatch)
    with pytest.raises(AssertionError, match="does not keep the posterior"):
        assert_case_invariant(CASES[name])
