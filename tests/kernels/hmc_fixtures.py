"""Updates with a fixed schedule of Gibbs and HMC steps, and mutations of HMC, for the joint-distribution tests."""

from dataclasses import replace

import numpy as np

import jaxgibbs as jg
from jaxgibbs.adaptation.schedule import make_schedule
from jaxgibbs.kernels import hmc, split_hmc
from jaxgibbs.kernels.multilevel import hmc as hierarchy_hmc
from jaxgibbs.kernels.multilevel.prior import compute_standard_log_density
from jaxgibbs.kernels.multilevel.tuning import make_initial_hmc


def force_multilevel_schedule(gibbs_count, hmc_count, solver=None):
    def build_updates(model):
        (update,) = jg.plan(model).updates
        if not hmc_count:
            arrays = replace(update.target.arrays, solver=solver or update.target.arrays.solver)
            return [replace(update.restrict_kernels("gibbs"), target=replace(update.target, arrays=arrays))]
        parameters = make_initial_hmc(update.design, update.target, update.gibbs)
        parameters = replace(parameters, step_size=np.float32(0.7), step_count=np.int32(3))
        return [replace(update, hmc=parameters, schedule=make_schedule(gibbs_count, hmc_count))]

    return build_updates


def force_gaussian_schedule(period, step_count=1):
    def build_updates(model):
        update = jg.plan(model, use=[jg.updates.nuts(model, "s")] if "s" in model.latent_shapes else []).updates[0]
        return [replace(update, schedule=make_schedule(1, period - 1), step_count=np.int32(step_count))]

    return build_updates


def build_tuned_nuts(model):
    return [replace(jg.updates.nuts(model, "s", "u"), log_step_size=np.float32(-1.2), is_tuning=np.array(False))]


def skip_accept_step(patch):
    def step_hmc(system, start, momentum, uniform, **options):
        return hmc.step_hmc(system, start, momentum, 0 * uniform, **options)

    patch.setattr(split_hmc, "step_hmc", step_hmc)


def inflate_momentum(patch):
    def step_hmc(system, start, momentum, uniform, **options):
        return hmc.step_hmc(system, start, 1.05 * momentum, uniform, **options)

    patch.setattr(split_hmc, "step_hmc", step_hmc)


def flatten_standardized_density(patch):
    patch.setattr(
        hierarchy_hmc, "compute_standard_log_density", lambda *args: 0.9 * compute_standard_log_density(*args)
    )
