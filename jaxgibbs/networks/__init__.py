"""Discrete Bayesian and Markov networks."""

from jaxgibbs.networks.answer import Answer
from jaxgibbs.networks.formats import read_network
from jaxgibbs.networks.network import Network

__all__ = ["Answer", "Network", "read_network"]
