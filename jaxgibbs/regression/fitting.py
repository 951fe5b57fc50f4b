"""`regress`, which builds a regression and samples its posterior."""

from collections.abc import Mapping
from typing import Any, Literal

import numpyro.distributions as dist

from jaxgibbs.errors import ModelError
from jaxgibbs.random.keys import Seed
from jaxgibbs.regression.fit import Fit
from jaxgibbs.regression.frames import FrameLike
from jaxgibbs.regression.messages import emit_warning
from jaxgibbs.regression.parameters import replace_site_names
from jaxgibbs.regression.prior_selection import CoefficientPrior
from jaxgibbs.regression.regression import Regression
from jaxgibbs.sampling import sample

_SAMPLING_OPTIONS = "thin", "checkpoint", "checkpoint_every", "devices", "shard", "memory"


def regress(
    formula: str,
    data: FrameLike,
    family: str = "logit",
    *,
    seed: Seed,
    weights: str | None = None,
    prior: CoefficientPrior = None,
    priors: Mapping[str, dist.Distribution] | None = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    moves: Literal["auto", "gibbs"] = "auto",
    progress: bool = True,
    **options: Any,
) -> Fit:
    """Fit a Bayesian regression from a formula and a data frame.

    Args:
        formula: A formula in lme4's syntax, such as "y ~ x + (1 | g)".
        data: A pandas or polars frame, or a dict of columns. Rows with a missing value in a column that the formula
            reads are dropped.
        family: The name of the likelihood, such as "logit", "gaussian" or "poisson".
        seed: An int or a JAX key.
        weights: The name of a column of frequencies.
        prior: The prior of every coefficient that `priors` does not name, apart from the intercept: a NumPyro
            distribution, or one from `jg.priors`. None selects normal priors that follow the scale of the data.
        priors: NumPyro distributions by the name of a term, a column or a parameter, such as "sd(g)".
        chains: The number of chains. None chooses it from the devices and the size of the data.
        warmup: The number of warm-up sweeps. None continues until the chains agree, as in `sample`.
        draws: The number of draws in each chain. None continues until convergence, as in `sample`.
        moves: "gibbs" disables HMC on the marginal density wherever a Gibbs update exists.
        progress: Whether to display the progress.
        **options: The family's constants (`df`, `quantile`, `lower` and `upper`), and these options of `sample`:
            `thin`, `checkpoint`, `checkpoint_every`, `devices`, `shard` and `memory`.

    Returns:
        The fitted regression.

    Raises:
        ModelError: If the formula, a column, the family, an option or a prior is invalid, or the posterior is improper.

    Warns:
        ConvergenceWarning: If the chains have not converged.
        UserWarning: If part of the formula has no effect, or nearly collinear columns have the default prior.
    """
    sampling_options = {name: options.pop(name) for name in _SAMPLING_OPTIONS if name in options}
    sampling_options |= {"chains": chains, "warmup": warmup, "draws": draws}
    regression = Regression(formula, data, family, weights=weights, prior=prior, priors=priors, **options)
    if regression.collinear:
        emit_warning(
            f"Earlier columns nearly span {', '.join(regression.collinear)}, so the default prior outweighs the data"
            " and flattens the effect. Center the predictor, use poly(), or pass prior=."
        )
    try:
        return Fit(regression, sample(regression.model, seed=seed, moves=moves, progress=progress, **sampling_options))
    except ModelError as error:
        raise ModelError(replace_site_names(regression, str(error))) from None
