"""The `Plan` class, and the `plan` function that builds one and validates the user's options."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike

from jaxgibbs import display
from jaxgibbs.compiler import use_cpu_device
from jaxgibbs.errors import ModelError, UnsupportedBlockError
from jaxgibbs.kernels import Update
from jaxgibbs.kernels.custom import ConditionalKernel, ReparameterizationKernel
from jaxgibbs.kernels.joint.block import JointBlock
from jaxgibbs.kernels.mode_jump import MAX_JUMP_DIMENSION
from jaxgibbs.model import Model, Structure
from jaxgibbs.model.transforms import compute_reference_values
from jaxgibbs.planner.blocks import find_isolated_sites
from jaxgibbs.planner.concavity import find_possibly_multimodal_sites
from jaxgibbs.planner.conditionals import build_full_conditional
from jaxgibbs.planner.groups import plan_group
from jaxgibbs.planner.probabilities import normalize_probabilities
from jaxgibbs.planner.rules.nuts import build_nuts
from jaxgibbs.planner.rules.predictive import build_predictive_kernel
from jaxgibbs.planner.rules.slice import build_slice_kernel
from jaxgibbs.planner.sufficient import reduce_to_sufficient_rows
from jaxgibbs.random.keys import Seed, make_key

Scan = Literal["systematic", "random"] | Mapping[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The updates of one sweep. Create one with `plan`, and print it to see each update with its reason.

    A plan holds a copy of the data, so later changes to the model's arguments do not affect it.

    Attributes:
        model: The model that was planned.
        structure: The sites and factors of the model.
        reduced_structure: The posterior that the updates sample. Predictive sites are marginalized out of it, and the
            rows of a linear regression are replaced by sufficient statistics.
        possibly_multimodal_sites: The sites whose posterior is not proved to have one mode.
        updates: The updates, in sweep order.
        x64: Whether the plan was made with 64-bit floats.
        scan_probabilities: The probability with which a random scan selects each update, or None for a systematic scan.
        user_updates: The updates that were passed in `use`.
    """

    model: Model
    structure: Structure
    reduced_structure: Structure
    possibly_multimodal_sites: tuple[str, ...]
    updates: tuple[Update, ...]
    x64: bool
    scan_probabilities: np.ndarray | None = None
    user_updates: tuple[Update, ...] = ()

    @property
    def may_jump_between_modes(self) -> bool:
        """Whether warm-up may add a move between modes. A sweep that the user has composed runs as it is."""
        latents = (self.reduced_structure.latents[site] for site in self.possibly_multimodal_sites)
        dimension = sum(math.prod(latent.unconstrained.shape) for latent in latents if not latent.is_discrete)
        return not self.user_updates and self.scan_probabilities is None and 0 < dimension <= MAX_JUMP_DIMENSION

    def conditional(self, site: str, values: Mapping[str, ArrayLike], seed: Seed | None = None) -> dist.Distribution:
        """Return the full conditional distribution of a site, if it has a closed form.

        Under an augmented likelihood, the result is the Gaussian conditional given a draw of the auxiliary variables.

        Args:
            site: Name of a latent site.
            values: The values of the other latent sites in its Markov blanket. With `seed`, the site's own value is
                needed too.
            seed: An integer or a PRNG key that draws the auxiliary variables. An augmented likelihood requires it.

        Returns:
            A NumPyro distribution.

        Raises:
            ModelError: If `site` is not a latent site or has no closed-form conditional, if a value is missing or has
                the wrong shape, or if `seed` is required and missing.
        """
        self.structure.validate_latent_names([site])
        required = {name for factor in self.structure.get_dependent_factors([site]) for name in factor.inputs}
        if missing := sorted(required - set(values) - ({site} if seed is None else set())):
            raise ModelError(f"The conditional of {site} needs a value for {', '.join(missing)}.")
        with jax.enable_x64(self.x64):
            point = compute_reference_values(self.structure)
            for name in set(values) & set(self.structure.latents):
                if np.shape(values[name]) != point[name].shape:
                    raise ModelError(f"{name} has the shape {point[name].shape}, not {np.shape(values[name])}.")
                point[name] = np.array(values[name], point[name].dtype)
            try:
                return build_full_conditional(self.structure, site, point, None if seed is None else make_key(seed))
            except UnsupportedBlockError as error:
                raise ModelError(f"{site} has no closed-form conditional ({error}).") from None

    def __repr__(self) -> str:
        rows = self._get_table_rows()
        sites_width, title_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = (f"{sites:{sites_width}}   {title:{title_width}}   {reason}" for sites, title, reason in rows)
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return display.render_table(["sites", "update", "why"], self._get_table_rows())

    def _get_table_rows(self) -> list[tuple[str, str, str]]:
        """Return the sites, title and reason of each update. The parts of a joint block are indented below it."""
        rows = []
        for index, update in enumerate(self.updates):
            prefix = "" if self.scan_probabilities is None else f"{self.scan_probabilities[index]:4.0%}  "
            rows.append((prefix + ", ".join(update.sites), update.title, _describe_moves(update)))
            for part in update.parts if isinstance(update, JointBlock) else ():
                if not isinstance(part, ReparameterizationKernel):
                    rows.append((" " * (len(prefix) + 2) + ", ".join(part.sites), part.title, _describe_moves(part)))
        if self.may_jump_between_modes:
            rows.append((", ".join(self.possibly_multimodal_sites), "mode jump", "only if warm-up finds several modes"))
        return rows


def _describe_moves(update: Update) -> str:
    return "; ".join(filter(None, [update.reason, update.other_moves]))


@use_cpu_device()
def plan(model: Model, *, fallback: bool = True, use: Sequence[Update] = (), scan: Scan = "systematic") -> Plan:
    """Analyze the model's structure, and choose an update for every latent site.

    Args:
        model: A `Model` or a `Density`.
        fallback: Whether a continuous site with no Gibbs update falls back to slice sampling or NUTS.
        use: Updates to use as they are. The other sites are planned conditionally on their sites.
        scan: With "systematic", each sweep runs every update. With "random", each sweep runs one update, selected
            uniformly. A dict gives the relative selection probabilities, with one site of each update as its key.

    Returns:
        The plan, which `sample` accepts instead of the model.

    Raises:
        ModelError: If an argument is invalid, if the posterior is found to be improper, if no update supports a site,
            or if `fallback` is False and a site has no Gibbs update.
    """
    if not isinstance(model, Model):
        raise ModelError(f"Expected a Model, not {type(model).__name__}. Write jg.Model(function, *arguments).")
    structure = model.read_structure()
    user_updates = (use,) if isinstance(use, Update) else tuple(use)
    sites = _find_unassigned_sites(structure, user_updates)
    if sites and not model.has_density:
        raise ModelError(f"{sites[0]} needs a conditional in use=, because the model has no log-density.")

    reduced = structure
    predictive_updates: list[Update] = []
    if not user_updates and scan == "systematic":  # Otherwise an update could use a stale predictive draw.
        reduced, predictive_updates = _marginalize_predictive_sites(model, structure)
    reduced = reduce_to_sufficient_rows(normalize_probabilities(reduced))
    updates = _plan_sites(reduced, [site for site in sites if site in reduced.latents], allow_fallback=fallback)
    updates += predictive_updates
    all_updates = (*updates, *user_updates)
    _validate_dependent_supports(structure, all_updates)
    return Plan(
        model=model,
        structure=structure,
        reduced_structure=reduced,
        scan_probabilities=_compute_scan_probabilities(structure, all_updates, scan),
        possibly_multimodal_sites=find_possibly_multimodal_sites(reduced, updates),
        updates=all_updates,
        x64=jnp.result_type(float) == jnp.float64,
        user_updates=user_updates,
    )


def _marginalize_predictive_sites(model: Model, structure: Structure) -> tuple[Structure, list[Update]]:
    """Return the model without its predictive sites, and their updates, with parents before children."""
    marginal = structure
    updates: list[Update] = []
    for site in reversed(structure.latents):
        with suppress(UnsupportedBlockError):
            updates.insert(0, build_predictive_kernel(model, structure, marginal, site))
            latents = {name: latent for name, latent in marginal.latents.items() if name != site}
            factors = {name: factor for name, factor in marginal.factors.items() if name != site}
            marginal = replace(marginal, latents=latents, factors=factors)
    return marginal, updates


def _plan_sites(structure: Structure, sites: list[str], *, allow_fallback: bool) -> list[Update]:
    """Return the updates of each connected group, then slice fallbacks, and then one NUTS update of all other sites."""
    groups = [plan_group(structure, group) for group in structure.find_connected_components(sites)]
    updates = [update for group in groups for update in group.updates]
    rejections = {site: reason for group in groups for site, reason in group.rejections.items()}
    if rejections and not allow_fallback:
        raise ModelError("; ".join(f"{x} has no Gibbs update ({reason})" for x, reason in rejections.items()) + ".")
    unplanned = {site: reason for site, reason in rejections.items() if not any(site in x.sites for x in updates)}
    for site in find_isolated_sites(structure, unplanned):
        with suppress(UnsupportedBlockError):
            updates.append(build_slice_kernel(structure, site, "slice", unplanned[site]))
            del unplanned[site]
    if unplanned:
        updates.append(build_nuts(structure, tuple(unplanned), "; ".join(dict.fromkeys(unplanned.values()))))
    return updates


def _find_unassigned_sites(structure: Structure, user_updates: Iterable[Update]) -> list[str]:
    """Validate `user_updates`, and return the latent sites that none of them updates."""
    sites = list(structure.latents)
    for update in user_updates:
        if not isinstance(update, Update):
            raise ModelError(f"use= takes updates, such as jg.updates.nuts(model, site), not {type(update).__name__}.")
        if any(leaf is update for leaf in jax.tree.leaves(update)):
            raise ModelError(f"{type(update).__name__} must be a pytree. Decorate it with @jg.updates.pytree.")
        structure.validate_latent_names(update.sites)
        for site in update.sites:
            if site not in sites:
                raise ModelError(f"In use=, {site} has two updates.")
            sites.remove(site)
    return sites


def _compute_scan_probabilities(structure: Structure, updates: Sequence[Update], scan: Scan) -> np.ndarray | None:
    if not isinstance(scan, Mapping):
        if not isinstance(scan, str) or scan not in ("systematic", "random"):
            raise ModelError(f'scan must be "systematic", "random" or a dict of probabilities by site, not {scan!r}.')
        return None if scan == "systematic" else np.full(len(updates), 1 / len(updates))
    structure.validate_latent_names(scan)
    weights: list[float] = []
    for update in updates:
        entries = [scan[site] for site in update.sites if site in scan]
        if len(entries) != 1 or not isinstance(entries[0], Real | jax.Array) or not 0 < entries[0] < np.inf:
            raise ModelError(
                f"scan needs exactly one positive probability for the update of {', '.join(update.sites)}, "
                f"but it has {entries}."
            )
        weights.append(float(entries[0]))
    return np.array(weights) / sum(weights)


def _validate_dependent_supports(structure: Structure, updates: Iterable[Update]) -> None:
    """Raise ModelError if the support of a continuous site depends on a site of another update.

    An update stores unconstrained coordinates between steps, which would become invalid if the support changed.
    """
    for update in updates:
        for site in () if isinstance(update, ConditionalKernel) else update.sites:
            latent = structure.latents[site]
            others = latent.constrained.inputs & set(structure.latents) - set(update.sites)
            if others and not latent.is_discrete:
                raise ModelError(f"The bounds of {site} depend on {min(others)}, so they must share one update.")
