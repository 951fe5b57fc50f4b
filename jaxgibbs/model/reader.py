"""Abstract evaluation of a NumPyro model function into a `Structure`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import StickBreakingTransform, Transform, biject_to
from numpyro.primitives import Messenger

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.graph.nodes import Node, make_input
from jaxgibbs.graph.tracing import trace_function
from jaxgibbs.model.censoring import censor_latents
from jaxgibbs.model.factors import build_factor, convert_to_array, get_base_constraint
from jaxgibbs.model.obs_mask import find_obs_mask_candidates, unmask_unused_entries
from jaxgibbs.model.sites import Site, SiteDefaults, select_array_sites
from jaxgibbs.model.structure import UNBOUNDED, Factor, Latent, Structure
from jaxgibbs.model.tracing_lock import lock_numpyro_state
from jaxgibbs.random.keys import wrap_key_data


class _LatentSpecification(NamedTuple):
    value: jax.ShapeDtypeStruct
    unconstrained_shape: tuple[int, ...]


class _SupportMaps(NamedTuple):
    """The fields of a `Latent` that are computed from its inputs."""

    constrained: Array
    log_jacobian: Array
    unconstrained_from_value: Array
    bounds: tuple[ArrayLike, ArrayLike] | None = None


class _TracedSites(NamedTuple):
    """Everything that one trace of the model returns, by site name. `trace_function` converts the arrays to nodes."""

    factors: dict[str, Factor]
    unmasked_factors: dict[str, Factor]
    support_maps: dict[str, _SupportMaps]
    deterministics: dict[str, Any]


class _TracingHandler(Messenger):
    """Record the last site for error messages, reject subsampling, and handle `prng_key` as NumPyro's MCMC does."""

    last_site: str | None = None

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample":
            self.last_site = msg["name"]
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"The plate {msg['name']} is subsampled, but MCMC needs every row at each step. Remove subsample_size."
            )


def trace_model(call_model: Callable[[], Any]) -> Structure:
    """Return the structure of a model function that takes no arguments.

    The function is traced twice: first for the shapes of the latent sites, and then with those sites as inputs.

    Raises:
        ModelError: If the function raises an exception, has no latent site, or has an unsupported site.
    """
    with lock_numpyro_state():
        specifications = _infer_latent_specifications(call_model)
    if not specifications:
        raise ModelError("The model has no latent site, so there is nothing to sample.")
    try:
        # With validation, inner distributions give -inf outside their support, whatever the user's setting is.
        with lock_numpyro_state(validate=True):
            return _build_structure(call_model, specifications)
    except ModelError:
        # NumPyro's validation errors name no site and ignore masks, so `validate_structure` reports invalid data.
        with lock_numpyro_state():
            return _build_structure(call_model, specifications)


def trace_prior_draw(call_model: Callable[[], Any], structure: Structure, site: str, key_data: Node) -> Node | None:
    """Return a draw of `site` from its prior given its parents, as a function of the other sites and `key_data`.

    Returns:
        The node, or None if the site's distribution has no sampler that returns the site's shape.
    """

    def sample_site(values: dict[str, Array], key_data: Array) -> Array:
        message = _run_model(call_model, data=values)[site]
        draw = message["fn"].sample(wrap_key_data(key_data), message["kwargs"].get("sample_shape", ()))
        return draw.astype(values[site].dtype)

    try:
        with lock_numpyro_state():
            node = trace_function(sample_site, {name: x.value for name, x in structure.latents.items()}, key_data)
    except NotImplementedError:
        return None
    return node if node.shape == structure.latents[site].value.shape else None


def _build_structure(call_model: Callable[[], Any], specifications: dict[str, _LatentSpecification]) -> Structure:
    values = {name: make_input(name, x.value.shape, x.value.dtype) for name, x in specifications.items()}
    unconstrained = {
        name: make_input(f"{name} (unconstrained)", specification.unconstrained_shape, jnp.result_type(float))
        for name, specification in specifications.items()
    }
    site_order: list[str] = []  # Flattening a pytree sorts the keys of a dict, so the order is recorded separately.

    def trace_sites(values: dict[str, Array], unconstrained: dict[str, Array]) -> _TracedSites:
        sites = _run_model(call_model, data=values)
        site_order.extend(sites)
        factors = {name: _build_site_factor(site) for name, site in sites.items() if site["type"] == "sample"}
        return _TracedSites(
            factors,
            {name: _build_site_factor(sites[name], is_unmasked=True) for name in find_obs_mask_candidates(sites)},
            {name: _compute_support_maps(sites[name], values[name], unconstrained[name]) for name in values},
            {name: convert_to_array(name, site["value"]) for name, site in sites.items() if name not in factors},
        )

    traced = trace_function(trace_sites, values, unconstrained)
    structure = Structure(
        {x: Latent(x, values[x], unconstrained[x], *traced.support_maps[x]) for x in site_order if x in values},
        {name: traced.factors[name] for name in site_order if name in traced.factors},
        {name: traced.deterministics[name] for name in site_order if name in traced.deterministics},
    )
    return censor_latents(unmask_unused_entries(structure, traced.unmasked_factors))


def _build_site_factor(site: Site, *, is_unmasked: bool = False) -> Factor:
    return build_factor(
        site["name"], site["fn"], site["value"], site["scale"], site["is_observed"], is_unmasked=is_unmasked
    )


def _run_model(call_model: Callable[[], Any], **substitution: Any) -> dict[str, Site]:
    """Return the sample and deterministic sites of one call under `handlers.substitute(**substitution)`."""
    handler = _TracingHandler(SiteDefaults(call_model))
    try:
        trace = handlers.trace(handlers.substitute(handler, **substitution)).get_trace()
    except ModelError:
        raise
    except Exception as error:
        location = f"at or after the site {handler.last_site}" if handler.last_site else "before its first site"
        is_numpy_on_tracer = isinstance(error, jax.errors.TracerArrayConversionError)
        hint = ". Use jax.numpy on sites, and pass a sparse matrix as an argument." if is_numpy_on_tracer else ""
        raise ModelError(f"The model failed {location}, with {describe_failure(error)}{hint}") from error
    return select_array_sites(trace)


def _infer_latent_specifications(call_model: Callable[[], Any]) -> dict[str, _LatentSpecification]:
    specifications = {}

    def make_placeholder(site: Site) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        dtype = jnp.result_type(int if site["fn"].support.is_discrete else float)
        return jax.lax.full(site["fn"].shape(site["kwargs"].get("sample_shape", ())), 0, dtype)

    def record_specifications() -> None:
        for name, site in _run_model(call_model, substitute_fn=make_placeholder).items():
            if site["type"] == "sample" and not site["is_observed"]:
                value = jax.ShapeDtypeStruct(site["value"].shape, site["value"].dtype)
                shape = value.shape if value.dtype.kind == "i" else _get_transform(site).inverse_shape(value.shape)
                specifications[name] = _LatentSpecification(value, tuple(shape))

    jax.eval_shape(record_specifications)
    return specifications


def _get_transform(site: Site) -> Transform:
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise ModelError(f"{site['name']} has the support {site['fn'].support}, which has no bijection.") from None


def _compute_support_maps(site: Site, value: Array, unconstrained: Array) -> _SupportMaps:
    if value.dtype.kind == "i":  # There is no bijection, but initialization needs only a map into the support.
        support = get_base_constraint(site["fn"].support)
        default_upper_bound = 1 if support is constraints.boolean else UNBOUNDED
        bounds = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", default_upper_bound)
        constrained = jnp.clip(jnp.round(unconstrained).astype(int), *bounds).astype(int)
        return _SupportMaps(constrained, jnp.zeros(()), value.astype(float), None if support.event_dim else bounds)
    transform = _get_transform(site)
    constrained = transform(unconstrained)
    log_jacobian = transform.log_abs_det_jacobian(unconstrained, constrained)
    if isinstance(getattr(transform, "base_transform", transform), StickBreakingTransform):
        # The transform clips values that would underflow. The density is flat beyond that, so a chain would drift.
        log_jacobian += jnp.where(constrained.min() > 4 * jnp.finfo(constrained.dtype).tiny, 0, -jnp.inf)
    return _SupportMaps(constrained, log_jacobian, transform.inv(value))
