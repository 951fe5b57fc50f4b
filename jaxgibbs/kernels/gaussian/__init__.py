"""Kernels for Gaussian blocks: sites on which every factor depends through an affine predictor."""
