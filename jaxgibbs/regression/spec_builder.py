"""Assembly of a `ModelSpec` from the design, the response and the selected priors."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpyro.distributions as dist

from jaxgibbs.priors import Shrinkage, flat
from jaxgibbs.regression import defaults
from jaxgibbs.regression.design import INTERCEPT, Design
from jaxgibbs.regression.families import FAMILIES, ResponseKind
from jaxgibbs.regression.groupings import Grouping
from jaxgibbs.regression.prior_formats import format_prior
from jaxgibbs.regression.prior_selection import PriorSelector, find_penalized_columns
from jaxgibbs.regression.responses import Response
from jaxgibbs.regression.spec import CoefficientBlock, GroupPrior, ModelSpec, Rows, append_output_axes

_LOGIT_NOISE_SCALE = 2.0  # 1 / sqrt(p (1 - p)) at p = 1/2


def build_spec(
    family_name: str,
    options: Mapping[str, float],
    design: Design,
    groupings: Sequence[Grouping],
    rows: Rows,
    response: Response,
    weights: np.ndarray,
    selector: PriorSelector,
) -> tuple[ModelSpec, np.ndarray]:
    """Select every prior of a regression. The `selector` records their descriptions in the order of selection.

    Args:
        family_name: A key of `FAMILIES`.
        options: The family's constants.
        design: The design of the fixed effects.
        groupings: The group terms.
        rows: The fitted rows, with X not yet centered.
        response: The fitted outcomes.
        weights: The frequency of each row.
        selector: The user's priors.

    Returns:
        The model, and the value to subtract from each column of X. That is the column's mean if the intercept or the
        cutpoints have their default prior, and otherwise 0.

    Raises:
        ModelError: If one of the user's priors has the wrong support or shape, or refers to nothing in the model.
    """
    family = FAMILIES[family_name]
    kind = family.response_kind
    level_count = len(response.levels)
    output_shape = {ResponseKind.NOMINAL: (level_count - 1,), ResponseKind.MULTIVARIATE: (level_count,)}.get(kind, ())
    center, scale = defaults.compute_response_scale(kind, response.values, weights, rows.offset)
    column_means, column_scales = defaults.compute_standardization(rows.X, weights, is_centered=design.has_intercept)

    # A proper prior on the centered intercept or cutpoints would bound a coefficient whose prior is flat, and so hide
    # that the data do not bound it. One flat prior therefore makes their default flat too.
    is_flat = selector.has_flat_prior
    note = ", with the predictors at their means" if len(column_means) and not is_flat else ""
    intercept_prior = None
    if design.has_intercept and kind is not ResponseKind.ORDERED:
        default = flat if is_flat else dist.Normal(center, defaults.COEFFICIENT_SD * scale)
        intercept_prior = selector.select_scalar_prior(INTERCEPT, default, note)
    blocks = _build_coefficient_blocks(selector, design, scale / column_scales, output_shape)
    group_priors = [
        _build_group_prior(selector, grouping, scale / defaults.compute_standardization(group.columns, weights).scales)
        for grouping, group in zip(groupings, rows.groups, strict=True)
    ]
    parameter_priors = {
        name: selector.select_positive_prior(
            design.get_parameter_label(name), defaults.build_parameter_prior(name, scale)
        )
        for name in family.parameter_names
    }
    if kind is ResponseKind.ORDERED:
        default, description = (
            (flat, None) if is_flat else defaults.build_cutpoint_prior(level_count - 1, family.has_logit_link, note)
        )
        parameter_priors["cutpoints"] = selector.select_cutpoint_prior(level_count - 1, default, description)
    if kind is ResponseKind.MULTIVARIATE:
        parameter_priors["correlation"] = selector.select_correlation_prior("cor", level_count)
    selector.check_unused_priors()

    spec = ModelSpec(
        family=family_name,
        options=options,
        output_shape=output_shape,
        intercept_prior=intercept_prior,
        coefficient_blocks=blocks,
        group_priors=group_priors,
        parameter_priors=parameter_priors,
        total_weight=weights.sum(),
        noise_scale=_LOGIT_NOISE_SCALE if family.has_logit_link else 1.0,
    )
    is_centered = ("cutpoints" if kind is ResponseKind.ORDERED else INTERCEPT) not in selector.priors
    return spec, column_means * is_centered


def _build_coefficient_blocks(
    selector: PriorSelector, design: Design, scales: np.ndarray, output_shape: tuple[int, ...]
) -> list[CoefficientBlock]:
    """Return a block for each column or term in `priors`, one for the other unpenalized columns, and one for the rest.

    `scales` holds, for each column, the response's scale divided by the column's.
    """
    prior = selector.prior
    selector.valid_names |= {*design.labels, *design.column_terms}
    is_penalized = find_penalized_columns(design, prior, selector.priors)
    prior_names = [
        label if label in selector.priors else term if term in selector.priors else None
        for label, term in zip(design.labels, design.column_terms, strict=True)
    ]
    blocks = [
        CoefficientBlock(
            f"b: {name}",
            np.flatnonzero([other == name for other in prior_names]),
            selector.select_scalar_prior(name, selector.priors[name]),
        )
        for name in dict.fromkeys(filter(None, prior_names))
    ]
    remaining = np.flatnonzero(np.array([name is None for name in prior_names], bool) & ~is_penalized)
    if len(remaining) and isinstance(prior, dist.Distribution):
        shared_prior = selector.select_scalar_prior("other coefficients" if blocks else "coefficients", prior)
        blocks.append(CoefficientBlock("b", remaining, shared_prior))
    elif len(remaining):
        sds = defaults.COEFFICIENT_SD * scales
        selector.descriptions |= {design.labels[i]: format_prior(dist.Normal(0.0, sds[i])) for i in remaining}
        default = dist.Normal(0.0, append_output_axes(sds[remaining], output_shape))
        blocks.append(CoefficientBlock("b", remaining, default))
    if isinstance(prior, Shrinkage) and is_penalized.any():
        description = f"{format_prior(prior)}, with the predictors standardised"
        selector.descriptions[f"{is_penalized.sum():,} coefficients"] = description
        blocks.append(CoefficientBlock("", np.flatnonzero(is_penalized), prior, scales[is_penalized]))
    return blocks


def _build_group_prior(selector: PriorSelector, grouping: Grouping, scales: np.ndarray) -> GroupPrior:
    """Select the priors of a group term. `scales` holds the mean of the default prior on each effect's sd."""
    effect_count = len(scales)
    description = ", ".join(format_prior(dist.Exponential(1 / scale)) for scale in scales)
    sd_prior = selector.select_positive_prior(f"sd({grouping.name})", dist.Exponential(1 / scales), description)
    correlation_prior = None
    if grouping.is_correlated and effect_count > 1:
        correlation_prior = selector.select_correlation_prior(f"cor({grouping.name})", effect_count)
    return GroupPrior(grouping.name, len(grouping.levels), effect_count, sd_prior, correlation_prior)
