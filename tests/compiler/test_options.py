"""The XLA options of the sampling loop."""

import jax

from jaxgibbs.compiler.options import LAST_CHECKED_JAX_VERSION


def test_xla_workarounds_were_checked_on_the_installed_jax():
    """On a newer JAX the YNNPACK option is not set, so the sampling loop may use more memory without any error.

    Compare the peak resident memory of the workload speech_horseshoe with and without the option, using
    `moves="gibbs", warmup=5, draws=10`. On jaxlib 0.12.2 and 2 CPU cores it is 760 MiB and 1,035 MiB. Then either
    delete the option or update LAST_CHECKED_JAX_VERSION.
    """
    assert jax.__version_info__ <= LAST_CHECKED_JAX_VERSION
