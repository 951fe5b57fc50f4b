"""`Posterior`, the result of a run. Its methods delegate to the other modules of this package."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgibbs import display
from jaxgibbs.diagnostics import convergence
from jaxgibbs.diagnostics.convergence import ChainDiagnoser, ConvergenceReport, SiteSamples, get_sample_shape
from jaxgibbs.diagnostics.running_statistics import RunningStatistics
from jaxgibbs.errors import ConvergenceWarning, ModelError
from jaxgibbs.model import Model
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import arviz_interface, files, identity, likelihood
from jaxgibbs.posterior.evidence import Evidence, estimate_log_evidence
from jaxgibbs.posterior.fitted_model import FittedModel, to_site_names
from jaxgibbs.posterior.normalization import check_normalized_prior
from jaxgibbs.posterior.observations import Observations, collect_observations
from jaxgibbs.posterior.predictive import predict_sites
from jaxgibbs.posterior.simulation import Arrays, thin_draws
from jaxgibbs.posterior.summary import summarize_sites, tabulate_frequencies
from jaxgibbs.random.keys import Seed, get_seed_data, make_key

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from arviz_stats import ELPDData

# Given a posterior, a number of draws to add and whether to show progress, it returns the extended posterior and
# whether it was interrupted.
type Resumer = Callable[[Posterior, int, bool], tuple[Posterior, bool]]

_HEADER_FIELDS = "warmup", "moves", "failures", "moves_option", "thin"  # These are also keys in saved files.
_MAX_EVIDENCE_DRAW_COUNT = 20_000
# A steep boundary makes an occasional trajectory diverge, which is harmless. An unexplored funnel causes many more.
_MAX_FAILURE_RATE = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The draws of a run, as returned by `sample` and `load`. `posterior[site]` returns the draws of one site.

    Attributes:
        draws: For each stored site, a NumPy array [chain, draw, ...].
        latents: The names of the latent sites.
        warmup: The number of warm-up sweeps.
        moves: For each block of sites, the fraction of sweeps that used each move.
        failures: The number of failed steps of each kind after warm-up, such as divergences.
        may_be_constant: The sites whose elements can be constant without indicating a convergence failure.
        resume: The function that `extend` calls to continue the chains.
        moves_option: The `moves` argument of `sample`.
        fitted_model: The model and its data. It is None if the posterior was loaded without its model.
        saved_densities: The log-density sums of a loaded file, kept so that it can be saved again without its model.
        thin: The number of sweeps between draws.
        running_statistics: The summaries of the sites whose draws were not stored.
        saved_fingerprints: The data fingerprints of a loaded file, kept for the same reason as `saved_densities`.
        diagnose_chains: A function that explains why chains disagree, for the convergence warning.
    """

    draws: dict[str, np.ndarray]
    latents: tuple[str, ...]
    warmup: int
    moves: dict[str, dict[str, float]]
    failures: dict[str, int]
    may_be_constant: frozenset[str]
    resume: Resumer
    moves_option: str = "auto"
    fitted_model: FittedModel | None = None
    saved_densities: identity.DensitySums | None = None
    thin: int = 1
    running_statistics: Mapping[str, RunningStatistics] = field(default_factory=dict)
    saved_fingerprints: identity.Fingerprints | None = None
    diagnose_chains: ChainDiagnoser | None = None

    def __getitem__(self, site: str) -> np.ndarray:
        """Return the draws of a site.

        Args:
            site: The name of a latent or deterministic site.

        Returns:
            An array [chain, draw, ...].

        Raises:
            KeyError: If the site does not exist, or its draws were not stored.
        """
        if site in self.running_statistics:
            raise KeyError(f"The draws of {site} were not stored, because keep= omitted it. Use summary().")
        if site not in self.draws:
            raise KeyError(f"{site} is not a site of this posterior, which has {', '.join(self._sites)}.")
        return self.draws[site]

    def __contains__(self, site: object) -> bool:
        """Return whether the draws of `site` are stored."""
        return site in self.draws

    def __repr__(self) -> str:
        sizes = f"{self.chain_count:,} chains x {self.draw_count:,} draws"
        thinning = f", {self.thin:,} sweeps apart" if self.thin > 1 else ""
        lines = [f"Posterior: {sizes}{thinning}, after {self.warmup:,} warm-up sweeps"]
        if self.running_statistics:
            lines.append(f"  summarised, not stored: {', '.join(self.running_statistics)}")
        for sites, fractions in self.moves.items():
            lines.append(f"  {sites}: " + ", ".join(f"{fraction:.1%} {move}" for move, fraction in fractions.items()))
        return "\n".join(lines + [f"  {count:,} {kind}" for kind, count in self.failures.items()])

    def _repr_html_(self) -> str:
        return display.render_preformatted(repr(self))

    @property
    def _sites(self) -> dict[str, SiteSamples]:
        """The draws or the running statistics of every site, with the latent sites first."""
        sites: dict[str, SiteSamples] = {**self.draws, **self.running_statistics}
        return {name: sites[name] for name in self.latents} | sites

    @property
    def chain_count(self) -> int:
        """The number of chains."""
        return get_sample_shape(self._sites[self.latents[0]])[0]

    @property
    def draw_count(self) -> int:
        """The number of draws in each chain."""
        return get_sample_shape(self._sites[self.latents[0]])[1]

    def get_last_draws(self) -> dict[str, np.ndarray]:
        """Return the last draw of every chain, whether or not the other draws were stored.

        Returns:
            For each latent site, an array [chain, ...].
        """
        statistics = self.running_statistics
        return {site: statistics[site].last_draw if site in statistics else self[site][:, -1] for site in self.latents}

    def summary(self, sites: Sequence[str] | str | None = None, prob: float = 0.95) -> pd.DataFrame:
        """Summarize the posterior distribution and the convergence of each parameter.

        Args:
            sites: The sites to summarize. None selects all of them, including those whose draws were not stored.
            prob: The probability of the central interval.

        Returns:
            A table with a row for each element of each site. Its columns are `mean`, `sd`, the bounds of the interval,
            `mcse_mean`, `ess_bulk`, `ess_tail` and `r_hat`. With many short chains it also has `r_hat_nested`.

        Raises:
            KeyError: If a site does not exist.
            ModelError: If `prob` is not between 0 and 1.
        """
        names = self._sites if sites is None else to_site_names(sites)
        return summarize_sites({name: self.running_statistics.get(name) or self[name] for name in names}, prob)

    def probabilities(self, site: str) -> pd.DataFrame:
        """Estimate the posterior probability of each value of a discrete site.

        Args:
            site: The name of the site.

        Returns:
            A table with a row for each element of the site, and a column for each value that was drawn.

        Raises:
            KeyError: If the site does not exist, or its draws were not stored.
            ModelError: If the site is continuous.
        """
        return tabulate_frequencies(site, self[site])

    def extend(self, draws: int, *, progress: bool = True) -> Posterior:
        """Continue the chains, and check convergence again. This posterior is not modified.

        A loaded posterior first runs a new warm-up. Otherwise the result equals that of one longer run. After Ctrl-C,
        the result holds the draws that were completed.

        Args:
            draws: The number of draws to add to each chain.
            progress: Whether to show a progress bar.

        Returns:
            A new posterior with the existing draws followed by the new ones.

        Raises:
            ModelError: If `draws` is not a positive integer, the draws would not fit in memory, or the posterior was
                loaded without its model.

        Warns:
            ConvergenceWarning: If the chains have not converged, too many steps failed, or the run was interrupted.
        """
        self._require_model("extend")
        extended, is_interrupted = self.resume(self, draws, progress)
        report = (
            convergence.INTERRUPTED_REPORT if is_interrupted else extended.check_convergence(is_stopping_rule=False)
        )
        extended.emit_warnings(report)
        return extended

    def to_arviz(self) -> xr.DataTree:
        """Convert the stored draws to ArviZ's format.

        Returns:
            A DataTree with the group `posterior`. In site names, `/` becomes `_`. A name that is reserved, such as
            `chain` or `draw`, or that would become a duplicate, gets a trailing `_`.
        """
        return arviz_interface.build_data_tree({"posterior": self.draws})

    def predict(
        self,
        *args: Any,
        seed: Seed = 0,
        draws: int | None = None,
        resample: Sequence[str] | str = (),
        reuse: Sequence[str] | str = (),
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Run the model at each draw of the latent sites.

        Args:
            *args: New arguments of the model function. Without any, it is called with the fitted data.
            seed: An int or a JAX key.
            draws: The approximate number of evenly spaced draws to use. None uses all.
            resample: Latent sites to draw from their priors, as for new units. The latent sites that depend on them
                are also drawn from their priors.
            reuse: Latent sites that keep their fitted draws although they have an element for each row, because the
                new arguments describe the fitted units.
            **kwargs: New keyword arguments of the model function.

        Returns:
            Arrays [chain, draw, ...]: new draws of the observed, resampled and unfitted sites, and the deterministic
            sites.

        Raises:
            ModelError: If the arguments contain an index that is out of range, give a distribution an invalid
                parameter, or contain other rows for a latent site that is in neither `resample` nor `reuse`. Also if
                the model or the draws of a latent site are not available.
        """
        with self._use_model("predict from") as model:
            latent_draws = self._get_latent_draws(model, draws)
            return predict_sites(
                model, args, kwargs, latent_draws, make_key(seed), to_site_names(resample), to_site_names(reuse)
            )

    def log_likelihood(
        self, draws: int | None = None, *, sites: Sequence[str] | str | None = None
    ) -> dict[str, np.ndarray]:
        """Evaluate the log-density of each observed event, as NumPyro defines events.

        Args:
            draws: The approximate number of evenly spaced draws to use. None uses all.
            sites: The observed sites to evaluate. None selects every site that holds data.

        Returns:
            For each site, an array [chain, draw, *batch_shape]. A masked event has 0, and the term of a weighted one
            is multiplied by its weight.

        Raises:
            ModelError: If `sites` names a site that is not observed, the model has no observed site, or the model or
                the draws of a latent site are not available.
        """
        with self._use_model() as model:
            factors = likelihood.select_factors(model, sites)
            return likelihood.compute_log_likelihood(model, factors, self._get_latent_draws(model, draws))

    def loo(
        self, draws: int | None = arviz_interface.DEFAULT_LOO_DRAW_COUNT, *, site: Sequence[str] | str | None = None
    ) -> ELPDData:
        """Estimate the leave-one-out predictive density of each unmasked event of an observed site.

        Args:
            draws: The approximate number of evenly spaced draws to use. None uses all.
            site: The outcome, or a list of sites whose events are pooled. It is required if several are observed.

        Returns:
            ArviZ's pointwise result. An event with the weight w counts as w observations.

        Raises:
            ModelError: If `site` is missing or not observed, a weight is not an integer, or the model or the draws of
                a latent site are not available.
        """
        with self._use_model() as model:
            frequencies = likelihood.select_loo_factors(model, site)
            terms = likelihood.compute_loo_terms(model, frequencies, self._get_latent_draws(model, draws))
            return arviz_interface.estimate_loo(terms.log_likelihood, terms.has_discrete_parent)

    def get_observations(self, *, site: Sequence[str] | str | None = None) -> Observations:
        """Return the observations that `loo` predicts, which `compare` requires to be equal.

        Args:
            site: The outcome, as for `loo`.

        Returns:
            The value and the row of each observation, in the order of the pointwise result of `loo`.

        Raises:
            ModelError: If `site` is missing or not observed, a weight is not an integer, or the model is not available.
        """
        with self._use_model() as model:
            return collect_observations(model, likelihood.select_loo_factors(model, site))

    def log_evidence(self, *, seed: Seed = 0, likelihood_factors: Sequence[str] | str = ()) -> Evidence:
        """Estimate the log marginal likelihood by bridge sampling.

        Args:
            seed: An int or a JAX key.
            likelihood_factors: The `numpyro.factor` sites that belong to the likelihood. Any other would leave the
                prior unnormalized, unless it is the model's only likelihood.

        Returns:
            The estimate and its standard error.

        Raises:
            ModelError: If a latent site is discrete, the prior is not normalized, there are too few draws, the standard
                error exceeds 0.5, or the model or the draws of a latent site are not available.
        """
        with self._use_model() as model:
            draws = self._get_latent_draws(model, _MAX_EVIDENCE_DRAW_COUNT)
            first_draw = {site: x[0, 0] for site, x in draws.items()}
            check_normalized_prior(model, first_draw, to_site_names(likelihood_factors))
            return estimate_log_evidence(model.structure, draws, np.random.default_rng(get_seed_data(seed)))

    def save(self, path: files.PathLike) -> None:
        """Write one netCDF file, which `jg.load` and ArviZ can read.

        Args:
            path: The destination. An existing file keeps its permissions, and a symbolic link is followed.

        Raises:
            ModelError: If the write fails. An existing file is then unchanged.
        """
        groups = {f"stream{index}": x.to_arrays() for index, x in enumerate(self.running_statistics.values())}
        files.write_netcdf(path, self.to_arviz(), self.build_file_header(), groups)

    def build_file_header(self) -> dict[str, Any]:
        """Build the JSON header that `save` writes.

        Returns:
            The run's metadata, and the sums with which `load` checks that it is given the same model and data.
        """
        densities = self.saved_densities
        fingerprints = self.saved_fingerprints
        if self.fitted_model:
            with self._use_model() as model:
                reference_draw = self._get_reference_draw(model)
                densities = identity.compute_density_sums(model.structure, reference_draw)
                fingerprints = identity.compute_fingerprints(model.structure, reference_draw)
        return {
            **{name: getattr(self, name) for name in ("latents", *_HEADER_FIELDS)},
            "sites": arviz_interface.sanitize_names(self.draws),
            "streams": list(self.running_statistics),
            "log_densities": densities,
            "fingerprints": fingerprints,
            "may_be_constant": sorted(self.may_be_constant),
        }

    @classmethod
    def from_file_contents(
        cls,
        header: Mapping[str, Any],
        tree: xr.DataTree,
        arrays: Mapping[str, Arrays],
        target: Model | Plan | None,
        resume: Resumer,
    ) -> Posterior:
        """Rebuild a saved posterior. To read a file, call `jg.load`.

        Args:
            header: The saved result of `build_file_header`.
            tree: The file's DataTree.
            arrays: The file's other arrays, by group and name.
            target: The model or plan that was fitted, if it is available.
            resume: The function that continues the chains.

        Returns:
            The posterior.

        Raises:
            ModelError: If the sites or the densities of `target` differ from those that were saved.
        """
        posterior = cls(
            draws=arrays.get("sites")
            or {site: np.asarray(tree["posterior"][variable]) for site, variable in header["sites"].items()},
            latents=tuple(header["latents"]),
            may_be_constant=frozenset(header["may_be_constant"]),
            resume=resume,
            fitted_model=FittedModel.from_model_or_plan(target) if target else None,
            saved_densities=header["log_densities"],
            saved_fingerprints=header["fingerprints"],
            running_statistics={
                site: RunningStatistics.from_arrays(arrays[f"stream{index}"].values())
                for index, site in enumerate(header["streams"])
            },
            **{name: header[name] for name in _HEADER_FIELDS},
        )
        if target:
            posterior._check_loaded_model()
        return posterior

    def _check_loaded_model(self) -> None:
        with self._use_model() as model:
            shapes = {site: latent.value.shape for site, latent in model.structure.latents.items()}
            if shapes != {site: x.shape[1:] for site, x in self.get_last_draws().items()}:
                raise ModelError(f"The file holds draws of {', '.join(self.latents)}, which do not fit {model.model}.")
            changed_site = identity.find_changed_site(
                model.structure, self._get_reference_draw(model), self.saved_densities or {}, self.saved_fingerprints
            )
        if changed_site:
            raise ModelError(
                f"The density of {changed_site} is not the one that was saved. Pass the same model and data."
            )

    def check_convergence(self, *, is_stopping_rule: bool) -> ConvergenceReport:
        """Check R-hat and ESS, as `sample` and `extend` do before they return.

        Args:
            is_stopping_rule: If true, require an ESS of 1,000 for every element, as when `sample` chooses the number of
                draws. Otherwise require 400, and check only the elements of a large site that have the highest R-hat.

        Returns:
            The unconverged parameters, and an estimate of how much longer the run must be. Deterministic sites of over
            2,000 elements are not checked.
        """
        sites = {
            name: samples
            for name, samples in self._sites.items()
            if name in self.latents
            or math.prod(get_sample_shape(samples)[2:]) <= convergence.MAX_CHECKED_DETERMINISTIC_SIZE
        }
        return convergence.check_convergence(
            sites,
            self.may_be_constant,
            convergence.TARGET_ESS if is_stopping_rule else convergence.MIN_ESS,
            check_all_elements=is_stopping_rule,
            diagnose_chains=self.diagnose_chains,
        )

    def emit_warnings(self, report: ConvergenceReport, prefix: str = "") -> None:
        """Warn the caller of `sample` or `extend` about convergence problems and failed steps, if there are any.

        Args:
            report: The result of `check_convergence`.
            prefix: Text that precedes the message, such as the index of a data set.

        Warns:
            ConvergenceWarning: If `report` has problems or is interrupted, or more than 1 step in 1,000 failed.
        """
        messages = report.format_messages(self.draw_count)
        if sum(self.failures.values()) > _MAX_FAILURE_RATE * self.chain_count * self.draw_count * self.thin:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in self.failures.items())
            messages.append(f"There were {counts}, so the draws may be biased. Reparameterize, or use float64.")
        if messages:
            warnings.warn(prefix + " ".join(messages), ConvergenceWarning, stacklevel=3)

    def _require_model(self, action: str) -> FittedModel:
        if self.fitted_model is None:
            raise ModelError(f"To {action} a loaded posterior, pass its model: jg.load(path, model=model).")
        return self.fitted_model

    @contextmanager
    def _use_model(self, action: str = "evaluate") -> Iterator[FittedModel]:
        """Yield the fitted model, with JAX's precision set to that of the fit."""
        model = self._require_model(action)
        with jax.enable_x64(bool(model.x64)):
            yield model

    def _get_reference_draw(self, model: FittedModel) -> Arrays:
        """Return the draw at which a file records the densities: the last draw of the first chain."""
        return model.cast_values({site: x[0] for site, x in self.get_last_draws().items()})

    def _get_latent_draws(self, model: FittedModel, max_draw_count: int | None) -> Arrays:
        if missing := [site for site in self.latents if site in self.running_statistics]:
            raise ModelError(f"This needs the draws of every latent site, but keep= left out {', '.join(missing)}.")
        return model.cast_values(thin_draws({site: self[site] for site in self.latents}, max_draw_count))
