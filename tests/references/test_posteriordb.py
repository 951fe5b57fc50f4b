"""The reference posteriors of posteriordb (Magnusson et al. 2025)."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from numpyro.contrib.control_flow import scan
from scipy.stats import kurtosis
from support import load_reference, mark_slow_after, sample_posterior

import jaxgibbs as jg

FLAT = dist.ImproperUniform(dist.constraints.real, (), ())
FLAT_SCALE = dist.ImproperUniform(dist.constraints.positive, (), ())


def regression_model(columns, y, prior=FLAT, noise=FLAT_SCALE, intercept=None):
    X = np.column_stack(np.broadcast_arrays(*columns)).astype(float)
    eta = X @ numpyro.sample("beta", prior.expand(X.shape[1:]))
    eta += numpyro.sample("alpha", intercept) if intercept else 0
    numpyro.sample(
        "y", dist.Normal(eta, numpyro.sample("sigma", noise)) if noise else dist.Bernoulli(logits=eta), obs=y
    )


def schools_model(data, centered):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        if centered:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def mesquite_model(data):
    logs = [np.log(data[name]) for name in ("diam1", "diam2", "canopy_height", "total_height", "density")]
    regression_model([1, *logs, data["group"]], np.log(data["weight"]))


def nes_model(data):
    ages = [data["age_discrete"] == age for age in (2, 3, 4)]
    regression_model(
        [1, data["real_ideo"], data["race_adj"], *ages, data["educ1"], data["gender"], data["income"]], data["partyid7"]
    )


def wells_model(data):
    distance = (data["dist"] - data["dist"].mean()) / 100
    arsenic = data["arsenic"] - data["arsenic"].mean()
    regression_model([distance, arsenic, distance * arsenic], data["switched"], noise=None, intercept=FLAT)


def linear_model(data):
    regression_model(data["X"].T, data["y"], dist.Normal(0, 10), dist.HalfNormal(10))


MODELS = {
    "eight_schools-eight_schools_noncentered": lambda data: schools_model(data, centered=False),
    "eight_schools-eight_schools_noncentered:centered": lambda data: schools_model(data, centered=True),
    "kidiq-kidscore_interaction": lambda data: regression_model(
        [1, data["mom_hs"], data["mom_iq"], data["mom_hs"] * data["mom_iq"]],
        data["kid_score"],
        noise=dist.HalfCauchy(2.5),
    ),
    "earnings-logearn_interaction": lambda data: regression_model(
        [1, data["height"], data["male"], data["height"] * data["male"]], np.log(data["earn"])
    ),
    "mesquite-logmesquite": mesquite_model,
    "sblri-blr": linear_model,
    "sblrc-blr": linear_model,
    "arK-arK": lambda data: regression_model(
        [data["y"][5 - k : -k] for k in range(1, 6)],
        data["y"][5:],
        dist.Normal(0, 10),
        dist.HalfCauchy(2.5),
        dist.Normal(0, 10),
    ),
    "nes2000-nes": nes_model,
    "kilpisjarvi_mod-kilpisjarvi": lambda data: regression_model(
        [data["x"]],
        data["y"],
        dist.Normal(data["pmubeta"], data["psbeta"]),
        intercept=dist.Normal(data["pmualpha"], data["psalpha"]),
    ),
    "wells_data-wells_interaction_c_model": wells_model,
    "nes_logit_data-nes_logit_model": lambda data: regression_model(
        [data["income"]], data["vote"], noise=None, intercept=FLAT
    ),
}


def diamonds_model(data):
    X = data["X"][:, 1:] - data["X"][:, 1:].mean(0)
    eta = X @ numpyro.sample("b", dist.Normal().expand([24])) + numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("y", dist.Normal(eta, sigma), obs=data["Y"])


def mixture_model(data):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    numpyro.sample(
        "y",
        dist.MixtureSameFamily(dist.Categorical(jnp.stack([theta, 1 - theta])), dist.Normal(mu, sigma)),
        obs=data["y"],
    )


def hidden_markov_model(data):
    rows = jnp.stack([numpyro.sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")])
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (2,)))
    emissions = dist.Normal(mu).log_prob(data["y"][:, None])

    def advance_filter(log_filter, emission):
        return jax.nn.logsumexp(log_filter[:, None] + jnp.log(rows), 0) + emission, None

    last, _ = jax.lax.scan(advance_filter, emissions[0], emissions[1:])
    numpyro.factor("y", jax.nn.logsumexp(last) + dist.Normal(np.array([3, 10])).log_prob(mu).sum())


def mixture_with_labels_model(data):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.sample("mu prior", dist.Normal(0, 2), obs=mu)
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    label = 1 - numpyro.sample("is first", dist.Bernoulli(theta).expand([len(data["y"])]))
    numpyro.sample("y", dist.Normal(mu[label], sigma[label]), obs=data["y"])


def markov_with_scan_model(data):
    rows = jnp.stack([numpyro.sample(name, dist.Dirichlet(np.ones(2))) for name in ("theta1", "theta2")])
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (2,)))
    numpyro.sample("mu prior", dist.Normal(np.array([3, 10])), obs=mu)

    def step(probabilities, observation):
        state = numpyro.sample("state", dist.Categorical(probabilities))
        numpyro.sample("y", dist.Normal(mu[state]), obs=observation)
        return rows[state], None

    scan(step, jnp.ones(2) / 2, data["y"])


MODELS |= {
    "low_dim_gauss_mix-low_dim_gauss_mix:labels": mixture_with_labels_model,
    "hmm_example-hmm_example:states": markov_with_scan_model,
}
SUMMED_OUT = {"low_dim_gauss_mix-low_dim_gauss_mix": mixture_model, "hmm_example-hmm_example": hidden_markov_model}
MODELS |= {"diamonds-diamonds": diamonds_model} | SUMMED_OUT


@pytest.mark.thorough
@pytest.mark.parametrize("case", mark_slow_after(3, MODELS))
def test_a_reference_posterior(case):
    """Only those with their discrete sites summed out may use NUTS."""
    name = case.partition(":")[0]
    published = load_reference(f"posteriordb/{name}.reference.json")["parameters"]
    data = load_reference(f"posteriordb/{name}.data.json" + ".gz" * name.startswith("diamonds"))
    data = {key: np.array(value) for key, value in data.items()}
    posterior = sample_posterior(
        jg.plan(jg.Model(lambda: MODELS[case](data)), fallback=case in SUMMED_OUT), chains=32, draws=600
    )
    for label, expected in published.items():
        site, _, index = label.rstrip("]").partition("[")
        x = posterior[site][..., int(index) - 1] if index else posterior[site].squeeze()
        error = np.hypot(array_stats.mcse(x.astype(float)), expected["mcse_mean"])
        assert abs(x.mean(dtype=float) - expected["mean"]) < 4 * error, label
        assert abs(x.std(dtype=float) - expected["sd"]) < 4 * error * max(1, (kurtosis(x, None) + 2) ** 0.5 / 2), label
        for key in set(expected) & {"q05", "q50", "q95"}:
            level = int(key[1:]) / 100
            assert (
                abs(np.mean(x < expected[key]) - level)
                < 4 * (level * (1 - level)) ** 0.5 * error / expected["sd"] * 1.5
            )
