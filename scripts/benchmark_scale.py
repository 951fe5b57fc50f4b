"""Time `sample` on a simulated logistic regression with 20 columns, as the numbers of rows and chains grow tenfold.

    python scripts/benchmark_scale.py

Each case runs to convergence in a fresh process, with no disk cache. The peak memory includes the float32 data.
"""

import subprocess
import sys

import numpy as np
from reporting import UNCACHED_ENVIRONMENT, get_peak_memory_gb, print_header, print_row, time_call

CASES = (50_000, 32), (50_000, 320), (500_000, 32), (5_000_000, 32)  # Each is (row count, chain count).
COLUMN_COUNT = 20


def measure_case(row_count, chain_count):
    from workloads import define_logit_model

    import jaxgibbs as jg

    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, COLUMN_COUNT), np.float32)
    beta = rng.normal(0, 0.3, COLUMN_COUNT).astype(np.float32)
    y = (rng.logistic(X @ beta) > 0).astype(np.int32)
    plan, planning_seconds = time_call(lambda: jg.plan(jg.Model(define_logit_model, X, y)))
    posterior, sampling_seconds = time_call(jg.sample, plan, seed=0, chains=chain_count, progress=False)
    peak_memory_gb = get_peak_memory_gb()
    sweep_count = 2**15 // chain_count
    sweep_seconds = time_call(posterior.extend, sweep_count, progress=False).seconds / sweep_count
    max_z_score = np.abs((posterior["beta"].mean((0, 1)) - beta) / posterior["beta"].std((0, 1))).max()
    print_row(
        f"{row_count:,}",
        str(chain_count),
        f"{planning_seconds:.1f}",
        f"{sampling_seconds:.1f}",
        f"{sweep_seconds / chain_count * 1e6:,.0f}",
        f"{peak_memory_gb:.2f}",
        f"{max_z_score:.1f}",
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_case(*map(int, sys.argv[1:]))
    else:
        print_header("rows", "chains", "plan, s", "sample, s", "µs a chain and sweep", "peak GB", "largest error, sds")
        for case in CASES:
            subprocess.run([sys.executable, __file__, *map(str, case)], env=UNCACHED_ENVIRONMENT, check=True)
