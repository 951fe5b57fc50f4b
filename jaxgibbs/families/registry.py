"""The tables from a distribution class to the functions that analyze or expand its factors.

A look-up uses the exact class, because a subclass may have a different density.
"""

from collections.abc import Callable

from jaxgibbs.families.compound import Expansion
from jaxgibbs.families.forms import FactorAnalysis
from jaxgibbs.model import Factor

Analyzer = Callable[[Factor], FactorAnalysis | None]
Expander = Callable[[Factor], Expansion]

BUILT_IN_ANALYZERS: dict[type, list[Analyzer]] = {}
CUSTOM_ANALYZERS: dict[type, list[Analyzer]] = {}  # from `jg.families.register`
EXPANDERS: dict[type, Expander] = {}


def register_analyzer[F: Analyzer](*distribution_types: type) -> Callable[[F], F]:
    """Return a decorator that registers a function as an analyzer of the factors of these classes.

    Several families may share a class, for example one for each link function. An analyzer returns None for a factor
    that is not of its family. `analyze_factor` prefers a supported form, and breaks ties by module name, so the order
    of imports has no effect.
    """

    def add_analyzer(analyzer: F) -> F:
        for distribution_type in distribution_types:
            analyzers: list[Analyzer] = [*BUILT_IN_ANALYZERS.get(distribution_type, []), analyzer]
            BUILT_IN_ANALYZERS[distribution_type] = sorted(analyzers, key=lambda function: function.__module__)
        return analyzer

    return add_analyzer


def register_expander[F: Expander](*distribution_types: type) -> Callable[[F], F]:
    """Return a decorator that registers a function as the only expander of the factors of these classes."""

    def add_expander(expander: F) -> F:
        assert EXPANDERS.keys().isdisjoint(distribution_types), f"One of {distribution_types} has an expander already."
        EXPANDERS.update(dict.fromkeys(distribution_types, expander))
        return expander

    return add_expander
