"""Invalid models, data and options raise an error that names the site or the option, and the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from support import Y, build_scalar_model, get_update_titles, sample_posterior

import jaxgibbs as jg

X = np.array([[1, -2.0], [1, -1], [1, 1], [1, 2]])
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def define_regression(X, y, prior=None, link="logit"):
    eta = X @ numpyro.sample("beta", (prior or dist.Normal(0.0, 1.0)).expand([X.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=eta) if link == "logit" else jg.Probit(eta), obs=y)


def replace_design_entry(value):
    design = X.copy()
    design[2, 1] = value
    return design


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (X, Y[:, None], r"y has the shape \(4, 1\), but its distribution has \(4,\)"),
        (X, Y[:3], r"y has the shape \(3,\), but its distribution has \(4,\)"),
        (X, Y + 1, r"y has the value 2 at position \[0\], but it must be 0 or 1"),
        (X, 2 * Y - 1, r"y has the value -1 at position \[3\]"),
        (X, jnp.asarray(Y) / 2, r"y has the value 0.5"),
        (X, np.array([1, np.nan, 0, 0]), r"y has the value nan at position \[1\].*Mask"),
        (X, np.array(["a", "b", "a", "a"]), "y has values of dtype"),
        (replace_design_entry(np.nan), Y, r"y depends on data .* nan at position \[2, 1\]"),
        (replace_design_entry(np.inf), Y, r"y depends on data .* inf at position \[2, 1\]"),
        (jnp.asarray(replace_design_entry(-np.inf)), Y, r"y depends on data .* -inf"),
        (X.astype(int) * 3 * 10**9, Y, "y depends on integers up to 3e.09, which overflow 32 bits"),
        (X, np.ma.masked_equal([1, 1, 0, 0], 0), "y has a NumPy masked array"),
        (X + np.array([0, 1.7e9]), Y, "y depends on data near 1.7e.09 .* float32 cannot represent"),
    ],
)
def test_invalid_data_raise_model_error(X, y, message):
    with pytest.raises(jg.ModelError, match=message):
        jg.Model(define_regression, X, y)


def test_plan_reports_an_outcome_without_data():
    assert "it has no data, and nothing reads it" in str(jg.plan(jg.Model(define_regression, X, None)))


def test_timestamps_that_float32_cannot_represent_are_rejected():
    def define_model(frame):
        numpyro.sample("y", dist.Bernoulli(logits=frame.t.values * numpyro.sample("b", dist.Normal())), obs=Y)

    with pytest.raises(jg.ModelError, match="float32 cannot represent"):
        jg.Model(define_model, pd.DataFrame({"t": 1.7e9 + np.arange(4), "name": list("abcd")}))


@pytest.mark.parametrize(
    "likelihood", [lambda x, b: dist.Normal(x * b, b), lambda x, b: dist.Normal(jnp.where(x - b > 0, 1.0, 0.0))]
)
def test_nan_is_detected_when_it_does_not_propagate_at_every_point(likelihood):
    with pytest.raises(jg.ModelError, match=r"nan at position \[2\]"):
        build_scalar_model(lambda b: likelihood(np.array([0, 1, np.nan, 3]), b))


@pytest.mark.parametrize(
    ("value", "message"),
    [({"b": "text"}, r"d\.b has values of dtype"), ({"a": 1.0}, r"has the duplicate name d\.a")],
)
def test_deterministic_leaves_must_be_numeric_and_uniquely_named(value, message):
    def define_model():
        numpyro.sample("d.a", dist.Normal())
        numpyro.deterministic("d", value)

    with pytest.raises(jg.ModelError, match=message):
        jg.Model(define_model)


def test_more_successes_than_trials_are_rejected():
    with pytest.raises(jg.ModelError, match=r"y has the value 4 at position \[1\].*trials"):
        build_scalar_model(lambda b: dist.Binomial(np.array([5, 3]), logits=b), y=np.array([4, 4]))


def test_logits_that_broadcast_against_a_plate_are_rejected():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", 4):
            numpyro.sample("y", dist.Bernoulli(logits=X[:, 1:] * b), obs=Y)

    with pytest.raises(jg.ModelError, match=r"y has the shape .* count 4 times"):
        jg.Model(define_model)


def test_parameter_outside_its_constraint_is_rejected():
    with pytest.raises(jg.ModelError, match="b has the scale -1, but it must be positive"):
        build_scalar_model(prior=dist.Normal(0.0, -1.0, validate_args=False))


@pytest.mark.parametrize(
    ("index_array", "index"),
    [
        (lambda u: u[np.array([1, 2, 3, 1])], 3),
        (lambda u: u[jnp.array([0, 1, 2, 1]) + 1], 3),
        (lambda u: u[np.array([0, -4, 1, 1])], -4),
        (lambda u: jnp.take(u, np.array([0, 7, 1, 1])), 7),
        (lambda u: jnp.stack([u, u], 1)[np.array([1, 2, 3, 1]), 0], 3),
        (lambda u: u[3], 3),
        (lambda u: jax.ops.segment_sum(u, np.array([1, 2, 3]), 3).sum(), 3),
        (lambda u: u[0] * jnp.arange(3.0)[np.array([1, 2, 3, 1])], 3),
    ],
)
def test_out_of_bounds_index_is_rejected(index_array, index):
    with pytest.raises(jg.ModelError, match=f"y uses the index {index}, but .* has 3 entries") as raised:
        build_scalar_model(lambda u: dist.Bernoulli(logits=index_array(u)), dist.Normal().expand([3]))
    assert ("subtract 1" in str(raised.value)) == (index == 3)


def test_subsampled_plate_is_rejected():
    def define_model():
        b = numpyro.sample("b", dist.Normal())
        with numpyro.plate("rows", 4, subsample_size=2) as rows:
            numpyro.sample("y", dist.Bernoulli(logits=b), obs=jnp.asarray(Y)[rows])

    with pytest.raises(jg.ModelError, match="plate rows is subsampled"):
        jg.Model(define_model)


def test_exception_in_the_model_names_the_last_site():
    with pytest.raises(jg.ModelError, match="failed at or after the site b, with TypeError"):
        build_scalar_model(lambda b: dist.Bernoulli(logits=jnp.ones(3) * b + jnp.ones(4)))


def test_model_without_latent_sites_is_rejected():
    with pytest.raises(jg.ModelError, match="no latent site"):
        jg.Model(lambda: numpyro.sample("y", dist.Normal(), obs=1.0))


def test_infinite_offset_is_rejected():
    with pytest.raises(jg.ModelError, match="predictor of y is NaN or infinite"):
        jg.plan(build_scalar_model(lambda b: dist.Bernoulli(logits=b + jnp.log(jnp.array([1.0, 0, 1, 1])))))


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize(
    ("X", "y", "cause"),
    [
        (X[:, 1:], [0, 0, 1, 1], "separated"),
        (X, [1, 1, 1, 1], "separated"),
        (np.c_[np.ones(5), [0, 0, 0, 1, 1]], [0, 1, 0, 1, 1], r"beta\[1\].*separated"),
        (np.c_[X, 3 * X[:, 1] + 0.1], [0, 1, 0, 1], "do not identify"),
        (np.c_[X, np.zeros(4)], [0, 1, 0, 1], r"beta\[2\].*do not identify"),
    ],
)
def test_improper_posterior_is_rejected(X, y, cause, link):
    with pytest.raises(jg.ModelError, match=f"improper: .*{cause}"):
        jg.plan(jg.Model(define_regression, X, np.array(y), FLAT, link))


def test_one_row_in_many_can_make_a_posterior_proper():
    x = np.linspace(-1, 1, 20_000)
    y = (x > 0).astype(int)
    with pytest.raises(jg.ModelError, match="separated"):
        jg.plan(jg.Model(define_regression, np.c_[np.ones_like(x), x], y, FLAT))
    y[7777] = 1
    assert get_update_titles(jg.plan(jg.Model(define_regression, np.c_[np.ones_like(x), x], y, FLAT))) == {
        "beta": "Gaussian block"
    }


def test_unused_site_with_a_flat_prior_is_rejected():
    with pytest.raises(jg.ModelError, match="improper: b has a flat prior"):
        jg.plan(build_scalar_model(lambda b: dist.Bernoulli(logits=0.0), FLAT))


def test_density_that_is_zero_everywhere_is_rejected():
    with pytest.raises(jg.ModelError, match="density of y is zero or NaN"):
        sample_posterior(build_scalar_model(lambda b: dist.Uniform(0.0, b), dist.Uniform(0.0, 1.0), y=np.array([2.0])))


def test_nan_draws_raise_model_error():
    def define_model():
        numpyro.deterministic("root", jnp.sqrt(numpyro.sample("b", dist.Normal())))

    with pytest.raises(jg.ModelError, match="draws of root are NaN"):
        sample_posterior(jg.Model(define_model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be"),
        ({"draws": 2.5}, "draws must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"moves": "fast"}, "moves must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"seed": None}, "seed must be"),
        ({"chains": 10**6, "draws": 10**7}, r"need 40,000.0 GB.*chains= or draws=.*thin= or keep="),
        ({"thin": 0}, "thin must be an integer"),
        ({"keep": ["c"]}, "keep names c, but the model's sites are b"),
        ({"summarise": 3}, "summarise must be a list of sites"),
        ({"shard": "columns"}, 'shard must be "auto" or "chains" or "rows"'),
        ({"devices": ["cpu"]}, "devices must be a list of distinct devices"),
        ({"memory": 4}, "memory must be a number of bytes"),
        ({"checkpoint": True}, "checkpoint must be the path of a"),
        ({"checkpoint_every": -1}, "checkpoint_every must be a number of seconds"),
    ],
)
def test_invalid_sampling_options_are_rejected(options, message):
    with pytest.raises(jg.ModelError, match=message):
        sample_posterior(build_scalar_model(), **options)


def test_function_that_is_not_wrapped_in_a_model_is_rejected():
    with pytest.raises(jg.ModelError, match=r"Write jg\.Model"):
        sample_posterior(define_regression)


@pytest.mark.thorough
@pytest.mark.parametrize("y", [Y.astype(bool), Y.astype(float), jnp.asarray(Y), list(Y), pd.Series(Y)])
def test_outcome_container_and_dtype_do_not_affect_draws(y):
    options = {"chains": 16, "warmup": 20, "draws": 300}
    np.testing.assert_array_equal(
        sample_posterior(build_scalar_model(y=y), **options)["b"],
        sample_posterior(build_scalar_model(), **options)["b"],
    )
