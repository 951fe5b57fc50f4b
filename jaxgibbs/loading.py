"""`load`, which restores a saved posterior or fit so that it can predict and be extended."""

from dataclasses import replace

from jaxgibbs.errors import ModelError, describe_failure
from jaxgibbs.model import Model
from jaxgibbs.planner import Plan
from jaxgibbs.posterior import Posterior, files
from jaxgibbs.regression import Fit
from jaxgibbs.regression.saving import decode_regression
from jaxgibbs.sampling.run import LoadedRun


def load(path: files.PathLike, *, model: Model | Plan | None = None) -> Fit | Posterior:
    """Read a file that `Fit.save` or `Posterior.save` wrote.

    Args:
        path: The path of the netCDF file.
        model: The model or the plan of a saved `Posterior`, which it needs in order to be extended, to predict or to
            evaluate its likelihood. A saved `Fit` rebuilds its model from its formula, and ignores this argument.

    Returns:
        A `Fit` if the file holds a regression, and otherwise a `Posterior`.

    Raises:
        ModelError: If the file is missing, corrupt or of a newer format, or `model` or its data are not the saved ones.
    """
    if not isinstance(model, Model | Plan | None):
        raise ModelError(f"model must be a Model or a Plan, not {type(model).__name__}.")
    header, tree, arrays = files.read_netcdf(path)
    try:
        regression = decode_regression(header["regression"], arrays["data"]) if "regression" in header else None
        model_or_plan = regression.model if regression else model
        posterior = Posterior.from_file_contents(header, tree, arrays, model_or_plan, LoadedRun(model_or_plan))
    except (KeyError, TypeError, IndexError) as error:
        raise ModelError(f"{path} is corrupt ({describe_failure(error)}).") from error
    if isinstance(model_or_plan, Model) and posterior.fitted_model:
        # Resume from the fitted model, because the caller may modify the arguments of `model` before `extend`.
        posterior = replace(posterior, resume=LoadedRun(posterior.fitted_model.model))
    return Fit(regression, posterior) if regression else posterior
