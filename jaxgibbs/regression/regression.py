"""`Regression`: the model that a formula, a frame and priors define."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import combinations

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from jaxgibbs.errors import ModelError, validate_integer
from jaxgibbs.model import Model
from jaxgibbs.priors import Shrinkage
from jaxgibbs.random.keys import Seed
from jaxgibbs.regression import frames, rank
from jaxgibbs.regression.defaults import is_prior_dominant
from jaxgibbs.regression.design import INTERCEPT, Design, compute_total_offset
from jaxgibbs.regression.families import FAMILIES, ResponseKind, resolve_family
from jaxgibbs.regression.formula import Formula, parse_formula
from jaxgibbs.regression.groupings import build_groupings
from jaxgibbs.regression.labels import Role
from jaxgibbs.regression.messages import emit_warning
from jaxgibbs.regression.prior_selection import (
    CoefficientPrior,
    PriorSelector,
    find_penalized_columns,
    has_default_prior,
)
from jaxgibbs.regression.responses import read_response
from jaxgibbs.regression.simulation import DEFAULT_DRAW_COUNT, encode_fitted_rows, predict_batches
from jaxgibbs.regression.spec import Rows
from jaxgibbs.regression.spec_builder import build_spec

# Fractions of a column that the earlier columns do not span.
_MIN_FLOAT32_RESIDUAL = 1e-6  # below this, rounding the design to float32 changes the likelihood
_MAX_COLLINEAR_RESIDUAL = 1e-2  # above this, a column is not reported as collinear

LABEL_WIDTH = 12  # of the first column of a printed regression


class Regression:
    """A regression model before it is fitted.

    Printing it shows the event or the order of the outcome, the dropped rows and columns, the reference levels and the
    priors.

    Args:
        formula: A formula in lme4's syntax, such as "y ~ x + (1 | g)".
        data: A pandas or polars frame, or a dict of columns. Rows with a missing value in a column that the formula
            reads are dropped.
        family: The name of the likelihood, such as "logit", "gaussian" or "poisson".
        weights: The name of a column of frequencies.
        prior: The prior of every coefficient that `priors` does not name, apart from the intercept: a NumPyro
            distribution, or one from `jg.priors`. None selects normal priors that follow the scale of the data.
        priors: NumPyro distributions by the name of a term, a column or a parameter, such as "sd(g)".
        **options: The family's constants: `df`, `quantile`, or `lower` and `upper`.

    Raises:
        ModelError: If the formula, a column, the family, an option or a prior is invalid.
    """

    parser_version = 2  # Saved with a fit. Increment it, and add a migration, if a formula's design changes.
    _checks_input = True  # False for a saved fit, which must load even if a check that was added later would reject it

    def __init__(
        self,
        formula: str,
        data: frames.FrameLike,
        family: str = "logit",
        *,
        weights: str | None = None,
        prior: CoefficientPrior = None,
        priors: Mapping[str, dist.Distribution] | None = None,
        **options: float,
    ) -> None:
        if not isinstance(priors, Mapping | None) or isinstance(prior, type):
            raise ModelError("priors takes a dict by name. prior takes one prior, such as Normal(0, 1) or Horseshoe().")
        self.family, self.options = resolve_family(family, options)
        if not isinstance(weights, str | None):
            raise ModelError(f"weights must name a column of frequencies, not be a {type(weights).__name__}.")
        self.formula = formula
        self.weights_column = weights
        self.prior = prior
        self.priors = dict(priors or {})
        self._read_data(frames.as_frame(data))
        self._build_model()
        if self._checks_input:
            self._emit_warnings()

    @cached_property
    def model(self) -> Model:
        """The NumPyro model with its arguments, which `jg.sample` and `jg.plan` accept."""
        return Model(self.spec, self.rows, self.response.values, self.weights if self.weights_column else None)

    def prior_predictive(self, draws: int = DEFAULT_DRAW_COUNT, *, seed: Seed = 0) -> np.ndarray:
        """Draw outcomes for the rows of the data from the prior predictive distribution.

        Args:
            draws: The number of draws.
            seed: An int or a JAX key.

        Returns:
            An array [draw, row, ...]. A categorical outcome is the index of its level, from 0.

        Raises:
            ModelError: If a prior is flat, or `draws` is not a positive integer.
        """
        if self.spec.has_improper_prior:
            raise ModelError("A flat prior has no draws. Use proper priors for prior_predictive.")
        validate_integer("draws", draws, 1, allow_none=False)
        placeholder = {"(none)": np.zeros((1, draws))}  # It sets the number of draws, and matches no site.
        batches = predict_batches(self.spec, placeholder, "outcome", encode_fitted_rows(self.rows), seed)
        return np.concatenate([batch for _, batch in batches], axis=1)

    def __repr__(self) -> str:
        levels = self.response.levels
        kind = FAMILIES[self.family].response_kind
        designs = [self.design, *(grouping.design for grouping in self.groupings)]
        references = {name: level for design in designs for name, level in design.reference_levels.items()}
        fields = {
            "Formula": self.formula,
            "Family": self.family + "".join(f", {name} {value:g}" for name, value in self.options.items()),
            "Event": f"{self.parsed.response} = {levels[1]}" if kind is ResponseKind.BINARY and levels else "",
            "Order": " < ".join(levels) if kind is ResponseKind.ORDERED else "",
            "Baseline": levels[0] if kind is ResponseKind.NOMINAL else "",
            "Rows": self._describe_rows(),
            "Groups": ", ".join(f"{grouping.name} ({len(grouping.levels):,})" for grouping in self.groupings),
            "References": ", ".join(f"{name} = {level}" for name, level in references.items() if level),
            "Aliased": _describe_columns(self.aliased, "dropped: constant, or spanned by earlier columns"),
            "Collinear": _describe_columns(
                self.collinear, "nearly spanned by earlier columns, so the default prior outweighs the data"
            ),
        }
        name_width = max(map(len, self.prior_descriptions), default=0)
        return "\n".join(
            [
                *(f"{label + ':':{LABEL_WIDTH}}{text}" for label, text in fields.items() if text),
                "Priors:",
                *(f"  {name:{name_width}} ~ {text}" for name, text in self.prior_descriptions.items()),
            ]
        )

    def _describe_rows(self) -> str:
        total_weight = f", with a total weight of {self.weights.sum():,g}" if self.weights_column else ""
        zero_weight_count = self.source_row_count - len(self.data) - self.incomplete_row_count
        zeros = f", {zero_weight_count:,} for a weight of 0" if zero_weight_count else ""
        return f"{len(self.data):,}{total_weight} ({self.incomplete_row_count:,} dropped for missing values{zeros})"

    def _read_data(self, frame: pd.DataFrame) -> None:
        """Parse the formula, and set the attributes that hold the fitted rows.

        `data` is indexed by each row's position in `frame`, and `index` holds the labels that `frame` gave those rows.
        """
        self.parsed = self._parse_formula([name for name in frame.columns if name != self.weights_column])
        self.predictors = self.parsed.predictors
        columns = self._read_columns(frame)
        referenced = {*columns, *self.parsed.subtracted_columns}
        self.column_names = [name for name in frame.columns if name in referenced]  # A saved dot expands to these.
        self.source_row_count = len(frame)
        self.incomplete_row_count = int(columns.isna().any(axis=1).sum())
        self.data = self._drop_unusable_rows(columns[[name for name in self.column_names if name in columns]])
        self.index = frame.index if len(self.data) == len(frame) else frame.index[self.data.index]
        self.weights = (
            self.data[self.weights_column].to_numpy(float) if self.weights_column else np.ones(len(self.data))
        )
        self.response = read_response(self.parsed, self.family, self.data, self.options)

    def _parse_formula(self, columns: Iterable[str]) -> Formula:
        return parse_formula(self.formula, columns)

    def _read_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        response_role = Role.TERM if FAMILIES[self.family].response_kind.is_categorical else Role.NUMBER
        roles: dict[str, set[Role]] = {self.weights_column: {Role.NUMBER}} if self.weights_column else {}
        for name, role in self.parsed.find_roles(response_role):
            roles.setdefault(name, set()).add(role)
        frames.check_column_names(frame, self.parsed.subtracted_columns)
        return frames.read_columns(frame, roles) if self._checks_input else frames.select_columns(frame, roles)

    def _drop_unusable_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Drop the rows with a missing value or a weight of 0, and then the unused levels of the predictors."""
        if len(frame) and (is_empty := frame.isna().all()).any():
            raise ModelError(
                f"No row has a value in {is_empty.idxmax()}. Remove it from the formula or from the frame."
            )
        frame = frame.dropna()
        if self.weights_column:
            frames.check_weights(frame[self.weights_column])
            frame = frame[frame[self.weights_column] > 0]
        if not len(frame):
            raise ModelError(f"No row has a value in each of {', '.join(frame.columns)}.")
        response_columns = self.parsed.response_columns
        factors = [name for name in frames.find_categorical_dtypes(frame) if name not in response_columns]
        return frame.assign(**{name: frame[name].cat.remove_unused_categories() for name in factors})

    def _build_model(self) -> None:
        """Set the attributes that hold the designs, the priors and the model's inputs."""
        full_design, X = Design.from_terms(self.parsed.terms, self.data)
        offset = compute_total_offset(self.parsed.offsets, self.data)
        if FAMILIES[self.family].response_kind is ResponseKind.ORDERED and not full_design.has_intercept:
            raise ModelError(
                "The cutpoints of an ordered outcome are its intercepts, so the formula cannot remove them."
            )
        self.collinear: list[str] = []
        is_penalized = find_penalized_columns(full_design, self.prior, self.priors)
        indices, dependence = self._select_columns(full_design, X, ~is_penalized)
        self.design = full_design.select_columns(indices, dependence)
        selected = set(self.design.labels)
        self.aliased = [name for name in full_design.labels if name not in selected] + full_design.empty_terms
        self.groupings = build_groupings(self.parsed.group_terms, self.data)

        groups = [grouping.encode_rows(self.data)[0] for grouping in self.groupings]
        rows = Rows(X[:, indices], offset, groups, self.response.trials)
        selector = self._build_prior_selector(full_design)
        self.spec, self.column_centers = build_spec(
            self.family, self.options, self.design, self.groupings, rows, self.response, self.weights, selector
        )
        self.prior_descriptions = selector.descriptions
        self.rows = rows._replace(X=rows.X - self.column_centers)

    def _build_prior_selector(self, full_design: Design) -> PriorSelector:
        """Return a selector that ignores the user's priors and controls for dropped columns and terms."""
        dropped = {*self.aliased, *full_design.column_terms} - {*self.design.labels, *self.design.column_terms}
        prior = self.prior
        if isinstance(prior, Shrinkage):
            prior = replace(prior, controls=[name for name in prior.controls if name not in dropped])
        return PriorSelector(prior, {name: value for name, value in self.priors.items() if name not in dropped})

    def _select_columns(
        self, design: Design, matrix: np.ndarray, is_checked: np.ndarray
    ) -> tuple[np.ndarray, rank.Dependence | None]:
        """Drop the columns that are constant, and those in `is_checked` that earlier ones span.

        Returns:
            The indices of the selected columns, and how the dropped ones depend on them, if there are any.
        """
        is_selected = rank.find_varying_columns(matrix, design.has_intercept)
        indices = np.flatnonzero(is_selected & is_checked)
        is_stored = np.array([design.labels[index] in self.data for index in indices], bool)
        residuals = rank.compute_residuals(matrix[:, indices], design.has_intercept, is_stored)
        is_selected[indices] = residuals > 0
        for index, residual in zip(indices, residuals, strict=True):
            if 0 < residual < _MAX_COLLINEAR_RESIDUAL:
                self._check_collinear_column(design.labels[index], design.column_terms[index], residual)
        if is_selected.all():
            return np.flatnonzero(is_selected), None
        aliased = np.flatnonzero(~is_selected)
        dependence = rank.Dependence.from_matrix(matrix, design.has_intercept, indices[residuals > 0], aliased)
        return np.flatnonzero(is_selected), dependence

    def _check_collinear_column(self, name: str, term: str, residual: float) -> None:
        """Record the column if its default prior outweighs the data, or raise if float32 cannot resolve it."""
        if has_default_prior(name, term, self.prior, self.priors):
            if is_prior_dominant(residual, self.weights.sum()):
                self.collinear.append(name)
        elif self._checks_input and residual < _MIN_FLOAT32_RESIDUAL and not jax.config.read("jax_enable_x64"):
            raise ModelError(
                f"Earlier columns span all but {residual:.0e} of {name}, which float32 cannot resolve."
                " Remove it, center the predictor, or use poly()."
            )

    def _emit_warnings(self) -> None:
        """Warn about parts of the formula that are valid, but are unlikely to be what the user meant."""
        for message in self.parsed.warnings:
            emit_warning(message)
        for first, second in combinations(self.groupings, 2):
            repeated = [name for name in first.column_labels if name in second.column_labels]
            if repeated and set(first.factors) == set(second.factors):
                emit_warning(
                    f"Two group terms on {first.name} repeat the {repeated[0].replace(INTERCEPT, 'intercept')} effect,"
                    f" so the data identify only the sum of its variances. Keep it in one term: (0 + x | {first.name})"
                    " has no Intercept."
                )
        for name in self.predictors:
            if name.startswith("Unnamed: ") and name not in self.formula:
                emit_warning(
                    f"The dot includes `{name}`, a column with no header, such as the row numbers of a CSV file."
                    f" Pass index_col=0 to read_csv, or add - `{name}` to the formula."
                )


def _describe_columns(labels: list[str], explanation: str) -> str:
    return f"{', '.join(labels)} ({explanation})" if labels else ""
