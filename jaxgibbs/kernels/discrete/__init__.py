"""Gibbs updates of discrete sites, computed from the log-densities of their Markov blanket."""
