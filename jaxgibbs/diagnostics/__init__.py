"""Convergence diagnostics: R-hat, effective sample size, running statistics and the stopping rule."""
