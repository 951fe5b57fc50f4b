"""Markov transition kernels. Each leaves the joint density of all sites invariant, so they combine in any order."""

from jaxgibbs.kernels.base import Update

__all__ = ["Update"]
