"""`Fit`: the public interface of a fitted regression. Other modules compute its tables, predictions and figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxgibbs import display
from jaxgibbs.errors import ModelError
from jaxgibbs.model import Model
from jaxgibbs.posterior import Posterior, arviz_interface, files
from jaxgibbs.posterior.evidence import Evidence
from jaxgibbs.posterior.observations import Observations
from jaxgibbs.posterior.simulation import thin_draws
from jaxgibbs.random.keys import Seed
from jaxgibbs.regression import figures, parameters, tables
from jaxgibbs.regression.averages import Setting, compute_contrast, compute_stratum_means
from jaxgibbs.regression.figure_data import compute_effect_curve, simulate_predictive_check
from jaxgibbs.regression.frames import FrameLike, as_frame
from jaxgibbs.regression.marginal_effects import compute_marginal_effects
from jaxgibbs.regression.messages import build_unknown_name_error
from jaxgibbs.regression.prediction import build_prediction_table, collect_predictions
from jaxgibbs.regression.regression import LABEL_WIDTH, Regression
from jaxgibbs.regression.saving import encode_regression
from jaxgibbs.regression.simulation import DEFAULT_DRAW_COUNT
from jaxgibbs.regression.spec import PredictionKind

if TYPE_CHECKING:
    import xarray as xr
    from arviz_stats.utils import ELPDData
    from matplotlib.figure import Figure

_DEFAULT_TRACE_PARAMETER_COUNT = 8


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted regression, as `regress` and `load` return it.

    Printing it shows the model and the summary. `fit[name]` returns the draws of one row of the summary.

    Attributes:
        regression: The formula, the fitted rows and the priors.
        posterior: The draws of `model`, under the names of its sites.
    """

    regression: Regression
    posterior: Posterior

    @property
    def model(self) -> Model:
        """The NumPyro model with its arguments."""
        return self.regression.model

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """The draws of each row of the summary, as [chain, draw], in the units of the data."""
        coefficients = parameters.extract_coefficients(self.regression, self.posterior.draws)
        return dict([*coefficients, *parameters.extract_auxiliary_parameters(self.regression, self.posterior.draws)])

    def __getitem__(self, name: str) -> np.ndarray:
        """Return the draws of one parameter.

        Args:
            name: A row of the summary, such as "sex[m]".

        Returns:
            An array [chain, draw].

        Raises:
            ModelError: If the summary has no such row.
        """
        if name not in self.draws:
            raise build_unknown_name_error(name, self.draws, "parameter")
        return self.draws[name]

    def __repr__(self) -> str:
        return f"{self._format_heading()}\n\n{self.summary().to_string(float_format=tables.format_number)}"

    def _repr_html_(self) -> str:
        return display.render_preformatted(self._format_heading()) + self.summary().to_html(
            float_format=tables.format_number
        )

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Summarize the coefficients, the family's parameters, and the sds and correlations of the group terms.

        Args:
            prob: The mass of the central interval.

        Returns:
            A row for each parameter, with its mean, sd, interval, Monte Carlo standard error, ESS and R-hat. Under
            `SpikeAndSlab`, the column `included` holds the probability that a coefficient is not 0.

        Raises:
            ModelError: If `prob` is not between 0 and 1.
        """
        return tables.summarize_parameters(self.regression, self.posterior.draws, self.draws, prob)

    def group_effects(self, prob: float = 0.95) -> pd.DataFrame:
        """Summarize the effects of the group terms.

        Args:
            prob: The mass of the central interval.

        Returns:
            A row for each (effect, level) pair, with its mean, sd and interval.

        Raises:
            ModelError: If the formula has no group term.
        """
        return tables.summarize_group_effects(self.regression, self.posterior.draws, prob)

    def odds_ratios(self, prob: float = 0.95) -> pd.DataFrame:
        """Summarize the exponential of each coefficient other than the intercept.

        Args:
            prob: The mass of the central interval.

        Returns:
            A row for each coefficient, with the median, mean, sd and interval of its odds ratio.

        Raises:
            ModelError: If the family is not logit, ordered_logit or softmax, or the model has no coefficient.
        """
        return tables.summarize_odds_ratios(self.regression, self.posterior.draws, prob)

    def predict(
        self,
        data: FrameLike | None = None,
        kind: PredictionKind = "mean",
        *,
        prob: float = 0.95,
        draws: int | None = DEFAULT_DRAW_COUNT,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """Summarize the prediction for each row.

        Args:
            data: A pandas or polars frame, or a dict of columns. None selects the fitted rows.
            kind: "linear" for the linear predictor, "mean" for the expected outcome, or "outcome" for a new one.
            prob: The mass of the central interval.
            draws: The approximate number of evenly spaced draws to use. None uses all.
            seed: An int or a JAX key, for the outcomes and the effects of unseen groups.

        Returns:
            The mean, sd and interval of each row, with the index of `data`. A row with a missing predictor has NaN. If
            the prediction has a value for each level of the outcome, the columns are (statistic, level) pairs.

        Raises:
            ModelError: If `kind` is unknown, `data` lacks a predictor, a column's type differs from the fitted one, or
                a factor has an unseen level.
        """
        return build_prediction_table(self.regression, self._select_latent_draws(draws), data, kind, prob, seed)

    def predict_draws(
        self,
        data: FrameLike | None = None,
        kind: PredictionKind = "mean",
        *,
        draws: int | None = DEFAULT_DRAW_COUNT,
        seed: Seed = 0,
    ) -> np.ndarray:
        """Return the draws that `predict` summarizes.

        Args:
            data: A pandas or polars frame, or a dict of columns. None selects the fitted rows.
            kind: "linear" for the linear predictor, "mean" for the expected outcome, or "outcome" for a new one.
            draws: The approximate number of evenly spaced draws to use. None uses all.
            seed: An int or a JAX key, for the outcomes and the effects of unseen groups.

        Returns:
            An array [draw, row, ...]. A categorical outcome is the index of its level, from 0. A row with a missing
            predictor has NaN.

        Raises:
            ModelError: If `data` or `kind` is invalid, as for `predict`, or the array would not fit in memory.
        """
        return collect_predictions(self.regression, self._select_latent_draws(draws), data, kind, seed)

    def contrast(
        self,
        first: Setting,
        second: Setting | None = None,
        *,
        prob: float = 0.95,
        draws: int | None = DEFAULT_DRAW_COUNT,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """Compute the difference in the mean between two settings, averaged over the fitted observations.

        A row counts as its weight times its number of trials.

        Args:
            first: For some predictors, a value or a function of the column. The others keep their fitted values.
            second: The setting to subtract. None stands for the fitted values.
            prob: The mass of the central interval.
            draws: The approximate number of evenly spaced draws to use. None uses all.
            seed: An int or a JAX key, for the effects of unseen groups.

        Returns:
            One row with the mean, the sd and the interval.

        Raises:
            ModelError: If a setting names a column that is not a predictor, or has an invalid value.
        """
        latent_draws = self._select_latent_draws(draws)
        difference = compute_contrast(self.regression, latent_draws, first or {}, second or {}, seed)
        return tables.summarize_predictions(self.regression, difference, prob, ["difference"])

    def marginal_effects(
        self,
        predictors: Sequence[str] | str | None = None,
        *,
        prob: float = 0.95,
        draws: int | None = DEFAULT_DRAW_COUNT,
    ) -> pd.DataFrame:
        """Compute each predictor's effect on the mean, averaged over the fitted observations as in `contrast`.

        Args:
            predictors: The names of columns. None selects all that have a coefficient.
            prob: The mass of the central interval.
            draws: The approximate number of evenly spaced draws to use. None uses all.

        Returns:
            A row with the average derivative in each numeric predictor. A factor, or a numeric predictor that enters
            only through step functions, has a row for each level's difference from the first.

        Raises:
            ModelError: If a predictor has both a slope and a jump, or an infinite slope, or if none varies.
        """
        names = [predictors] if isinstance(predictors, str) else predictors
        effects = dict(compute_marginal_effects(self.regression, self._select_latent_draws(draws), names))
        if not effects:
            raise ModelError("The formula has no predictor that varies.")
        values = np.concatenate(list(effects.values()), axis=1)
        return tables.summarize_predictions(self.regression, values, prob, list(effects))

    def poststratify(
        self,
        table: FrameLike,
        weights: str,
        by: Sequence[str] | str = (),
        *,
        prob: float = 0.95,
        draws: int | None = DEFAULT_DRAW_COUNT,
        seed: Seed = 0,
    ) -> pd.DataFrame:
        """Average the predicted mean over the cells of a census table.

        Args:
            table: A frame with a row for each cell, and a column for each predictor.
            weights: The name of the column of `table` that holds the population of each cell.
            by: Columns of `table`. Each combination of their values gets a separate average.
            prob: The mass of the central interval.
            draws: The approximate number of evenly spaced draws to use. None uses all.
            seed: An int or a JAX key, for the effects of unseen groups.

        Returns:
            The mean, sd and interval of each average. Without `by`, there is one row, labeled "all".

        Raises:
            ModelError: If `table` is empty, lacks a column or a predictor's value, or has a negative weight.
        """
        columns = [by] if isinstance(by, str) else list(by)
        latent_draws = self._select_latent_draws(draws)
        means, labels = compute_stratum_means(self.regression, latent_draws, as_frame(table), weights, columns, seed)
        return tables.summarize_predictions(self.regression, means, prob, labels)

    def prior_predictive(self, draws: int = DEFAULT_DRAW_COUNT, *, seed: Seed = 0) -> np.ndarray:
        """Draw outcomes for the fitted rows from the prior predictive distribution.

        Args:
            draws: The number of draws.
            seed: An int or a JAX key.

        Returns:
            An array [draw, row, ...]. A categorical outcome is the index of its level, from 0.

        Raises:
            ModelError: If a prior is flat, or `draws` is not a positive integer.
        """
        return self.regression.prior_predictive(draws, seed=seed)

    def log_likelihood(self, draws: int | None = arviz_interface.DEFAULT_LOO_DRAW_COUNT) -> np.ndarray:
        """Evaluate the log density of each fitted row.

        Args:
            draws: The approximate number of evenly spaced draws to use. None uses all.

        Returns:
            An array [chain, draw, row]. Each entry is for one observation, so it is not multiplied by the row's weight.

        Raises:
            ModelError: If the array would not fit in memory.
        """
        return self.posterior.log_likelihood(draws)["y"] / self.regression.weights.astype(np.float32)

    def loo(self, draws: int | None = arviz_interface.DEFAULT_LOO_DRAW_COUNT) -> ELPDData:
        """Estimate the leave-one-out predictive density of each observation.

        Args:
            draws: The approximate number of evenly spaced draws to use. None uses all.

        Returns:
            ArviZ's pointwise result. A row with the weight w counts as w observations, and a row of binomial counts
            as one.

        Raises:
            ModelError: If a weight is not an integer.
        """
        return self.posterior.loo(draws)

    def get_observations(self) -> Observations:
        """Return the observations that `loo` predicts, which `compare` requires to be equal across fits.

        Returns:
            The outcomes, with the index label and the predictors of each one's row.

        Raises:
            ModelError: If a weight is not an integer.
        """
        regression = self.regression
        observations = self.posterior.get_observations()
        row_indices = observations.row_labels
        return observations._replace(
            row_labels=np.array([str(label) for label in regression.index])[row_indices],
            source_row_count=regression.source_row_count,
            has_dropped_rows=len(regression.data) < regression.source_row_count,
            predictors=regression.data[regression.predictors].iloc[row_indices],
        )

    def log_evidence(self, *, seed: Seed = 0) -> Evidence:
        """Estimate the log marginal likelihood by bridge sampling.

        Args:
            seed: An int or a JAX key.

        Returns:
            The estimate and its standard error.

        Raises:
            ModelError: If a prior is flat or is `SpikeAndSlab`, or the standard error exceeds 0.5.
        """
        return self.posterior.log_evidence(seed=seed)

    def extend(self, draws: int, *, progress: bool = True) -> Fit:
        """Continue every chain.

        Args:
            draws: The number of draws to add to each chain.
            progress: Whether to display the progress.

        Returns:
            A new fit with the existing draws followed by the new ones. This fit is unchanged.

        Raises:
            ModelError: If `draws` is not a positive integer, or the draws would not fit in memory.
        """
        return Fit(self.regression, self.posterior.extend(draws, progress=progress))

    def to_arviz(self) -> xr.DataTree:
        """Export the draws for ArviZ.

        Returns:
            A DataTree whose `posterior` group holds the parameters of the summary and the group effects.
        """
        effects = parameters.extract_group_effects(self.regression, self.posterior.draws)
        variables = self.draws | {effect.name: effect.values for effect in effects}
        safe_names = arviz_interface.sanitize_names(variables)
        coordinates = {effect.name: (f"level of {safe_names[effect.name]}", effect.level_labels) for effect in effects}
        return arviz_interface.build_data_tree({"posterior": variables}, coordinates)

    def save(self, path: files.PathLike) -> None:
        """Write one netCDF file for `jg.load` and for ArviZ. It includes the columns that the formula reads.

        Args:
            path: The file to create or replace.

        Raises:
            ModelError: If a prior cannot be saved, or the write fails. An existing file is then unchanged.
        """
        header, columns = encode_regression(self.regression)
        arrays = {"sites": self.posterior.draws, "data": columns}
        files.write_netcdf(path, self.to_arviz(), self.posterior.build_file_header() | {"regression": header}, arrays)

    def plot_forest(self, names: Sequence[str] | str | None = None) -> Figure:
        """Plot the median and the 50% and 95% intervals of parameters.

        Args:
            names: Rows of the summary. None selects the coefficients other than the intercept, or every row if there
                are no such coefficients.

        Returns:
            A matplotlib figure.

        Raises:
            ModelError: If a name is unknown, or matplotlib is not installed.
        """
        coefficients = parameters.extract_coefficients(self.regression, self.posterior.draws, include_intercept=False)
        return figures.draw_forest_plot(self._select_parameters(names or list(dict(coefficients) or self.draws)))

    def plot_trace(self, names: Sequence[str] | str | None = None) -> Figure:
        """Plot the first 1,000 draws of the first four chains of parameters.

        Args:
            names: Rows of the summary. None selects the first eight.

        Returns:
            A matplotlib figure.

        Raises:
            ModelError: If a name is unknown, or matplotlib is not installed.
        """
        names = names or list(self.draws)[:_DEFAULT_TRACE_PARAMETER_COUNT]
        return figures.draw_trace_plot(self._select_parameters(names))

    def plot_check(self, *, draws: int = 200, seed: Seed = 0) -> Figure:
        """Plot a posterior predictive check: the outcome's histogram, with intervals from replicated data sets.

        Args:
            draws: The approximate number of replicated data sets.
            seed: An int or a JAX key.

        Returns:
            A matplotlib figure.

        Raises:
            ModelError: If the replicated data sets would not fit in memory, or matplotlib is not installed.
        """
        check = simulate_predictive_check(self.regression, self._select_latent_draws(draws), seed)
        return figures.draw_predictive_check(check)

    def plot_effect(self, predictor: str, *, prob: float = 0.95) -> Figure:
        """Plot the predicted mean against one predictor.

        The other predictors are held at their medians or modes. Group effects are set to 0, unless `predictor` is a
        grouping column of their term.

        Args:
            predictor: The name of a column that the right side of the formula reads.
            prob: The mass of the central interval.

        Returns:
            A matplotlib figure.

        Raises:
            ModelError: If `predictor` is not in the formula, or matplotlib is not installed.
        """
        curve = compute_effect_curve(self.regression, self._select_latent_draws(DEFAULT_DRAW_COUNT), predictor, prob)
        return figures.draw_effect_curve(curve)

    def _format_heading(self) -> str:
        posterior = self.posterior
        return f"{self.regression}\n{'Draws:':{LABEL_WIDTH}}{posterior.chain_count:,} chains x {posterior.draw_count:,}"

    def _select_latent_draws(self, max_draw_count: int | None) -> dict[str, np.ndarray]:
        return thin_draws({site: self.posterior[site] for site in self.posterior.latents}, max_draw_count)

    def _select_parameters(self, names: Sequence[str] | str) -> dict[str, np.ndarray]:
        return {name: self[name] for name in ([names] if isinstance(names, str) else names)}
