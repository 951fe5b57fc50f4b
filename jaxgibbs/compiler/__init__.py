"""Compilation with per-function options, and a disk cache of the compiled programs."""

from jaxgibbs.compiler.options import jit_low_optimization, jit_optimized, use_cpu_device, use_highest_precision

__all__ = ["jit_low_optimization", "jit_optimized", "use_cpu_device", "use_highest_precision"]
