"""Seeded models of one to three parameters that are hard to sample correctly, for `differential_test.py`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, sample

ROW_COUNT = 40  # One shape lets models of one kind share their compilation.


class Case(NamedTuple):
    description: str
    model: Callable[[], None]
    hints: dict[str, list[float]]  # for each compared site, values near which the quadrature looks for mass
    marginal_model: Callable[[], None] | None = None  # the same model with the other sites integrated out


def choose_option(rng, options):
    name = list(options)[rng.integers(len(options))]
    return name, options[name]


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def choose_observer(rng, data):
    """Return a description, and a function that observes `data`, possibly with a mask or weights."""
    kind = rng.choice(["unweighted", "unweighted", "masked", "weighted"])
    mask = rng.random(len(data)) < 0.8
    weights = rng.uniform(0.2, 2, len(data))

    def observe_data(distribution):
        with (
            handlers.mask(mask=mask if kind == "masked" else True),
            handlers.scale(scale=weights if kind == "weighted" else 1.0),
        ):
            sample("y", distribution, obs=data)

    return kind, observe_data


def choose_scale_prior(rng, scale):
    """Return a name, with a function that samples an sd through the site `s` and the map from the sd to `s`."""
    return choose_option(
        rng,
        {
            "HalfCauchy": (lambda: sample("s", dist.HalfCauchy(scale)), lambda sd: sd),
            "HalfNormal": (lambda: sample("s", dist.HalfNormal(3 * scale)), lambda sd: sd),
            "Exponential": (lambda: sample("s", dist.Exponential(1 / scale)), lambda sd: sd),
            "LogNormal": (lambda: sample("s", dist.LogNormal(np.log(scale), 1.5)), lambda sd: sd),
            "InverseGamma": (lambda: sample("s", dist.InverseGamma(2.0, scale**2)) ** 0.5, lambda sd: sd**2),
            "Gamma": (lambda: sample("s", dist.Gamma(0.01, 0.01 * scale**2)) ** -0.5, lambda sd: sd**-2),
        },
    )


def choose_heavy_tail(rng):
    df = rng.uniform(2, 6)
    return choose_option(rng, {"StudentT": lambda loc, scale: dist.StudentT(df, loc, scale), "Cauchy": dist.Cauchy})


def generate_clusters(rng):
    """A location under a heavy-tailed likelihood, with two or three clusters of about equal size."""
    scale = draw_log_uniform(rng, 0.01, 30)
    centers = scale * (rng.uniform(-50, 50) + np.cumsum(rng.uniform(8, 60, rng.choice([2, 2, 3]))))
    labels = np.arange(ROW_COUNT) % len(centers)
    labels[: rng.choice([0, 0, 2, 4])] = 0
    data = rng.normal(centers[labels], scale)
    tail_name, likelihood = choose_heavy_tail(rng)
    kind, observe_data = choose_observer(rng, data)
    prior_name, prior = choose_option(
        rng,
        {
            "Normal": lambda: dist.Normal(0, 150 * scale),
            "Uniform": lambda: dist.Uniform(-300 * scale, 300 * scale),
            "flat": lambda: dist.ImproperUniform(dist.constraints.real, (), ()),
        },
    )

    def define_model():
        observe_data(likelihood(sample("mu", prior()), scale))

    return Case(
        f"{len(centers)} clusters, {tail_name}, {prior_name} prior, {kind}", define_model, {"mu": list(centers)}
    )


def generate_robust_regression(rng):
    """A line with a cluster of outliers of high leverage."""
    outlier_count = rng.integers(2, 9)
    noise = draw_log_uniform(rng, 0.1, 1)
    slope = rng.choice([-1, 1]) * rng.uniform(1, 4)
    x = np.r_[rng.normal(size=ROW_COUNT - outlier_count), rng.normal(rng.uniform(5, 15), 0.3, outlier_count)]
    data = rng.normal(slope * x * (np.arange(ROW_COUNT) < ROW_COUNT - outlier_count), noise)
    tail_name, likelihood = choose_heavy_tail(rng)
    kind, observe_data = choose_observer(rng, data)
    scale_name, (sample_sd, from_sd) = choose_scale_prior(rng, rng.uniform(0.5, 3))
    prior_sd = draw_log_uniform(rng, 3, 100)

    def define_model():
        observe_data(
            likelihood(sample("a", dist.Normal(0, prior_sd)) + sample("b", dist.Normal(0, prior_sd)) * x, sample_sd())
        )

    hints = {"a": [0.0], "b": [slope, 0.0], "s": [from_sd(noise), from_sd(abs(slope))]}
    return Case(f"regression, {tail_name}, {scale_name} scale, {kind}", define_model, hints)


def generate_scale_conflict(rng):
    """A mean whose prior is far from the data, and a scale that can absorb the difference."""
    prior_sd = draw_log_uniform(rng, 0.01, 100)
    center = rng.choice([-1, 1]) * prior_sd * draw_log_uniform(rng, 8, 60)
    noise = prior_sd * draw_log_uniform(rng, 0.01, 1)
    kind, observe_data = choose_observer(rng, rng.normal(center, noise, ROW_COUNT))
    scale_name, (sample_sd, from_sd) = choose_scale_prior(rng, prior_sd * draw_log_uniform(rng, 0.3, 10))
    name, likelihood = choose_option(rng, {"Normal": dist.Normal, "Laplace": dist.Laplace, "Logistic": dist.Logistic})

    def define_model():
        observe_data(likelihood(sample("mu", dist.Normal(0, prior_sd)), sample_sd()))

    hints = {"mu": [0.0, center], "s": [from_sd(noise), from_sd(abs(center))]}
    return Case(f"scale conflict, {name}, {scale_name} scale, {kind}", define_model, hints)


def generate_prior_conflict(rng):
    """A heavy-tailed or two-component prior against a log-concave likelihood."""
    center = rng.choice([-1, 1]) * rng.uniform(0.5, 1.1)
    width = draw_log_uniform(rng, 1e-4, 0.03)
    second_mean = rng.uniform(-2, 2)
    name, (likelihood, data) = choose_option(
        rng,
        {
            "Normal": (lambda mu: dist.Normal(mu, 1.0), rng.normal(center, 1, ROW_COUNT)),
            "logit": (lambda mu: dist.Binomial(4, logits=mu), rng.binomial(4, 1 / (1 + np.exp(-center)), ROW_COUNT)),
            "Poisson": (lambda mu: dist.Poisson(jnp.exp(mu)), rng.poisson(np.exp(center), ROW_COUNT)),
        },
    )
    kind, observe_data = choose_observer(rng, data)
    mixing = np.array([0.7, 0.3])
    prior_name, prior = choose_option(
        rng,
        {
            "Cauchy": lambda: dist.Cauchy(0, width),
            "StudentT": lambda: dist.StudentT(3.0, 0, width),
            "spike": lambda: dist.MixtureSameFamily(dist.Categorical(mixing), dist.Normal(0, np.array([width, 5.0]))),
            "mixture": lambda: dist.MixtureSameFamily(
                dist.Categorical(mixing), dist.Normal(np.array([center / 2, second_mean]), width)
            ),
        },
    )

    def define_model():
        observe_data(likelihood(sample("mu", prior())))

    return Case(f"{prior_name} prior, {name}, {kind}", define_model, {"mu": [0.0, center, center / 2, second_mean]})


def generate_nonlinear(rng):
    """A curve whose parameter has several basins: a peak position, a frequency, or a root."""
    times = np.sort(rng.uniform(0, 10, ROW_COUNT))
    first, second = rng.uniform(1, 9, 2)
    noise = draw_log_uniform(rng, 0.1, 1)
    name, curve = choose_option(
        rng,
        {
            "peak": lambda mu: 2 * jnp.exp(-2 * (times - mu) ** 2),
            "frequency": lambda mu: jnp.sin(mu * times),
            "square": lambda mu: (mu - 5) ** 2 * times / 10,
        },
    )
    signal = curve(first) + (name != "square") * rng.choice([0, 0.8, 1]) * curve(second)
    kind, observe_data = choose_observer(rng, rng.normal(np.asarray(signal, float), noise))
    prior_name, prior = choose_option(
        rng,
        {
            "Uniform": lambda: dist.Uniform(0, 10),
            "Normal": lambda: dist.Normal(5.3, 4),
            "Gamma": lambda: dist.Gamma(3, 0.6),
        },
    )
    has_amplitude = rng.random() < 0.5

    def define_model():
        amplitude = sample("a", dist.Normal(1, 0.5)) if has_amplitude else 1
        observe_data(dist.Normal(amplitude * curve(sample("mu", prior())), noise))

    hints = {"mu": [first, second, 10 - first, *np.linspace(0.1, 9.9, 99)]} | ({"a": [1.0]} if has_amplitude else {})
    return Case(f"{name}{' with amplitude' * has_amplitude}, {prior_name} prior, {kind}", define_model, hints)


def generate_concentration(rng):
    """A learned concentration, very small or very large, over rates or probabilities."""
    concentration = draw_log_uniform(rng, 0.01, 0.2) if rng.random() < 0.7 else draw_log_uniform(rng, 1e3, 1e5)
    prior_rate = 1 / concentration / rng.uniform(0.5, 2)
    trials = 20 if concentration < 1 else 10**6
    base_measure = np.array([1.0, 2.0, 0.5])
    name = rng.choice(["beta", "gamma", "dirichlet"])
    sample_data, prior, likelihood, marginal = {
        "beta": (
            lambda a: rng.binomial(trials, rng.beta(1 + a, a, ROW_COUNT)),
            lambda a: dist.Beta(1 + a, a),
            lambda p: dist.Binomial(trials, p),
            lambda a: dist.BetaBinomial(1 + a, a, trials),
        ),
        "gamma": (
            lambda a: rng.poisson(rng.gamma(a, 100, ROW_COUNT)),
            lambda a: dist.Gamma(a, 0.01),
            dist.Poisson,
            lambda a: dist.GammaPoisson(a, 0.01),
        ),
        "dirichlet": (
            lambda a: rng.multinomial(trials, rng.dirichlet(a * base_measure, ROW_COUNT)),
            lambda a: dist.Dirichlet(a * base_measure),
            lambda p: dist.Multinomial(trials, p),
            lambda a: dist.DirichletMultinomial(a * base_measure, trials),
        ),
    }[name]
    data = sample_data(concentration)

    def define_model():
        a = sample("a", dist.Exponential(prior_rate))
        sample("y", likelihood(sample("x", prior(a).expand([ROW_COUNT]))), obs=data)

    def define_marginal_model():
        sample("y", marginal(sample("a", dist.Exponential(prior_rate))), obs=data)

    return Case(
        f"{name} concentration {concentration:.2g}", define_model, {"a": [concentration]}, define_marginal_model
    )


def generate_large_counts(rng):
    """Counts of 10,000 to 10,000,000 under a prior that is not conjugate."""
    magnitude = int(draw_log_uniform(rng, 1e4, 1e7))
    fraction = rng.uniform(0.05, 0.95)
    shape = magnitude / rng.uniform(1, 100)
    binomial_counts = rng.binomial(magnitude, fraction, ROW_COUNT)
    name, (likelihood, data) = choose_option(
        rng,
        {
            "Poisson": (lambda p: dist.Poisson(magnitude * p), rng.poisson(magnitude * fraction, ROW_COUNT)),
            "Binomial": (lambda p: dist.Binomial(magnitude, p), binomial_counts),
            "logit": (lambda p: dist.Binomial(magnitude, logits=jax.scipy.special.logit(p)), binomial_counts),
            "NegativeBinomial": (
                lambda p: dist.NegativeBinomial2(magnitude * p, shape),
                rng.poisson(rng.gamma(shape, magnitude * fraction / shape, ROW_COUNT)),
            ),
            "Gamma": (lambda p: dist.Gamma(magnitude * p, 1.0), rng.gamma(magnitude * fraction, 1, ROW_COUNT)),
        },
    )
    kind, observe_data = choose_observer(rng, data)

    def define_model():
        observe_data(likelihood(sample("p", dist.Kumaraswamy(1.3, 1.7))))

    return Case(f"{name} counts near {magnitude:.1g}, {kind}", define_model, {"p": [fraction]})


def generate_mixture(rng):
    """The mean and the weight of a second component, where the data offer it two clusters."""
    centers = np.array([0, rng.uniform(4, 20), -rng.uniform(4, 20)])
    labels = np.r_[np.zeros(ROW_COUNT - 16, int), np.ones(8, int), np.full(8, 2)]
    labels[: rng.integers(2)] = 1
    data = rng.normal(centers[labels])
    kind, observe_data = choose_observer(rng, data)
    background_sd = rng.uniform(3, 10)

    def define_model():
        weight = sample("w", dist.Beta(2, 2))
        components = dist.Normal(sample("mu", dist.Normal(0, 20)) * np.array([0, 1]), np.array([background_sd, 1]))
        observe_data(dist.MixtureSameFamily(dist.Categorical(jnp.stack([1 - weight, weight])), components))

    return Case(f"mixture component, {kind}", define_model, {"mu": list(centers), "w": [0.2, 0.6]})


GENERATORS = [
    generate_clusters,
    generate_scale_conflict,
    generate_large_counts,
    generate_prior_conflict,
    generate_nonlinear,
    generate_concentration,
    generate_robust_regression,
    generate_mixture,
]


def generate_case(seed):
    return GENERATORS[seed % len(GENERATORS)](np.random.default_rng(seed))
