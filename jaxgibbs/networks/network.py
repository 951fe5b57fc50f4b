"""The public `Network` class, and the validation of its states and tables."""

from __future__ import annotations

import graphlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.answer import Answer
from jaxgibbs.networks.query import QueryOptions, run_query
from jaxgibbs.networks.single_site import Scan, compute_transition_matrix
from jaxgibbs.networks.tables import FactorGraph, Table, check_table_size, compute_log_weights
from jaxgibbs.random.keys import Seed

if TYPE_CHECKING:
    import pandas as pd

States = Mapping[Any, Sequence[Hashable]]

ROW_SUM_TOLERANCE = 0.02  # Published tables often have rounded probabilities.


class Network:
    """A discrete Bayesian network. `Network.markov` builds an undirected one.

    Args:
        states: The list of state names of each node. Nodes and states can be any hashable values.
        tables: The conditional probability table of each node, with one axis for each parent, in order, and a last axis
            for the node. Each row must sum to 1 within 0.02, and is normalized. The tables are copied.
        parents: The list of parents of each node that has any.

    Raises:
        ModelError: If a node is unknown, a table is missing or invalid, or the graph has a cycle.
    """

    def __init__(
        self, states: States, tables: Mapping[Any, ArrayLike], parents: Mapping[Any, Sequence] | None = None
    ) -> None:
        graph = _build_empty_graph(states)
        parents = parents or {}
        if not isinstance(tables, Mapping) or not isinstance(parents, Mapping):
            raise ModelError("tables and parents must be dicts with nodes as keys.")
        for node in [*tables, *parents]:
            graph.get_node_index(node)  # This raises for an unknown node.
        conditionals = []
        for node in graph.names:
            if node not in tables:
                raise ModelError(f"{node} has no table.")
            nodes = [*_to_node_list(graph, parents.get(node, ())), node]
            scope = tuple(map(graph.get_node_index, nodes))
            conditionals.append(Table(scope, compute_log_weights(normalize_table(states, nodes, tables[node]))))
        sorter = graphlib.TopologicalSorter({index: table.scope[:-1] for index, table in enumerate(conditionals)})
        try:
            self._graph = replace(graph, tables=tuple(conditionals), topological_order=tuple(sorter.static_order()))
        except graphlib.CycleError as error:
            cycle = " -> ".join(str(graph.names[index]) for index in error.args[1])
            raise ModelError(f"The network has a cycle: {cycle}.") from None

    @classmethod
    def markov(cls, states: States, factors: Iterable[tuple[Sequence, ArrayLike]]) -> Self:
        """Build a Markov network, whose distribution is the normalized product of `factors`.

        Args:
            states: The list of state names of each node.
            factors: Pairs of a list of nodes and an array of non-negative weights with one axis for each of them.

        Returns:
            The network.

        Raises:
            ModelError: If a node is unknown, or a factor is invalid or zero everywhere.
        """
        graph = _build_empty_graph(states)
        tables = []
        for factor_nodes, table in factors:
            nodes = _to_node_list(graph, factor_nodes)
            scope = tuple(map(graph.get_node_index, nodes))
            description = f"The factor of {', '.join(map(str, nodes))}"
            weights = _parse_weights(states, nodes, table, description)
            if not weights.any():
                raise ModelError(f"{description} is zero everywhere.")
            tables.append(Table(scope, compute_log_weights(weights)))
        network = cls.__new__(cls)
        network._graph = replace(graph, tables=tuple(tables))
        return network

    @classmethod
    def from_pgmpy(cls, model: Any) -> Self:
        """Convert a pgmpy model.

        Args:
            model: A `DiscreteBayesianNetwork` or a `DiscreteMarkovNetwork`, with tabular factors.

        Returns:
            The network.

        Raises:
            ModelError: If `model` has another type, a node has no table, or two tables disagree on a node's states.
        """
        is_directed = hasattr(model, "get_cpds")
        if not is_directed and not hasattr(model, "get_factors"):
            raise ModelError(f"model must be a discrete network from pgmpy, not {type(model).__name__}.")
        factors = model.get_cpds() if is_directed else model.get_factors()
        states: dict[Hashable, list] = {}
        for factor in factors:
            if not hasattr(factor, "state_names"):
                raise ModelError(f"The factors of model must be tables, not {type(factor).__name__}.")
            states = {node: factor.state_names[node] for node in factor.variables} | states
        if missing := [node for node in model.nodes if node not in states]:
            raise ModelError(f"{missing[0]} has no table.")

        def reorder_states(factor: Any) -> np.ndarray:
            """Each pgmpy table may list a node's states in a different order."""
            if mismatched := [node for node in factor.variables if set(factor.state_names[node]) != set(states[node])]:
                raise ModelError(f"The tables of model disagree on the states of {mismatched[0]}.")
            indices = [[factor.state_names[node].index(state) for state in states[node]] for node in factor.variables]
            return np.asarray(factor.values)[np.ix_(*indices)]

        states = {node: states[node] for node in model.nodes}
        if not is_directed:
            return cls.markov(states, [(factor.variables, reorder_states(factor)) for factor in factors])
        tables = {cpd.variable: np.moveaxis(reorder_states(cpd), 0, -1) for cpd in factors}
        return cls(states, tables, {cpd.variable: cpd.variables[1:] for cpd in factors})

    @property
    def states(self) -> dict[Hashable, tuple]:
        """The state names of each node."""
        return dict(zip(self._graph.names, self._graph.states, strict=True))

    @property
    def parents(self) -> dict[Hashable, tuple]:
        """The parents of each node. The dict is empty for a Markov network."""
        return {} if self._graph.topological_order is None else {nodes[-1]: nodes[:-1] for nodes, _ in self.factors}

    @property
    def factors(self) -> list[tuple[tuple, np.ndarray]]:
        """The pairs of nodes and table. In a Bayesian network, the nodes are the parents followed by the child."""
        return [
            (tuple(self._graph.names[index] for index in table.scope), np.exp(table.log_weights))
            for table in self._graph.tables
        ]

    def __repr__(self) -> str:
        kind = "Markov" if self._graph.topological_order is None else "Bayesian"
        node_count = len(self._graph.names)
        text = f"{kind} network of {node_count:,} nodes: {self._graph.format_names(range(node_count))}"
        return text.removesuffix(": ")

    def markov_blanket(self, node: Hashable) -> list[Hashable]:
        """Find the nodes that share a factor with `node`.

        Args:
            node: The name of a node.

        Returns:
            The names, in the network's order. In a Bayesian network they are the node's parents, its children and the
            children's other parents.

        Raises:
            ModelError: If `node` is unknown.
        """
        node_index = self._graph.get_node_index(node)
        neighbors = {index for table in self._graph.tables if node_index in table.scope for index in table.scope}
        return [self._graph.names[index] for index in sorted(neighbors - {node_index})]

    def query(
        self,
        targets: Any = None,
        evidence: Any = None,
        *,
        seed: Seed,
        precision: float = 0.001,
        chains: int | None = None,
        draws: int | None = None,
        budget: int = 2**24,
        scan: Scan | None = None,
    ) -> Answer:
        """Estimate the posterior marginals of `targets` given `evidence`.

        Args:
            targets: A node or a list of nodes. The default is every node.
            evidence: A dict that maps a node to its state, or to a likelihood for each state as a list or a dict by
                state. A data frame is a batch of hard evidence, with one column for each observed node and a missing
                value wherever that node is unobserved.
            seed: An integer or a JAX PRNG key.
            precision: Sampling continues until every Monte Carlo standard error is below this value, which must be at
                least 1e-5 and below 1.
            chains: The number of chains in `Answer.draws`. More may run, since the error estimates need many chains.
                By default, the draws of all chains are returned.
            draws: The number of sweeps for each chain. If it is given, every sweep is stored and `precision` is not
                used.
            budget: The maximum number of entries in a table that variable elimination creates, up to `2**26`.
            scan: Selects single-site Gibbs sampling instead of the default algorithm. It is "systematic", "random", or
                a dict with the relative probability of updating each free node.

        Returns:
            The marginals, their standard errors and joint draws.

        Raises:
            ModelError: If an argument is invalid, the evidence has probability 0, or the chains do not mix.

        Warns:
            ConvergenceWarning: If sampling ends before it reaches `precision`, or single-site chains disagree.
        """
        if hasattr(targets, "columns") or isinstance(targets, Mapping):
            raise ModelError("The first argument of query is the targets. Pass the evidence as evidence=.")
        if targets is None:
            targets = list(self._graph.names)
        target_names = list(targets) if isinstance(targets, set) else _to_node_list(self._graph, targets)
        options = QueryOptions(precision, chains, draws, budget, scan)
        return run_query(self._graph, target_names, evidence, seed, options)

    def transition_matrix(self, evidence: Any = None, *, scan: Scan = "systematic") -> pd.DataFrame:
        """Compute the exact transition matrix of single-site Gibbs sampling.

        Args:
            evidence: A dict of evidence, as for `query`.
            scan: With "systematic", one transition updates every free node in order. With "random", or a dict with
                the relative probability of updating each free node, it updates one node.

        Returns:
            The probability of a transition from each joint state of the free nodes (a row) to each joint state (a
            column). States of probability 0 are omitted.

        Raises:
            ModelError: If the evidence is a batch, has probability 0 or fixes every node, or if the free nodes have
                more than 4,096 joint states.
        """
        return compute_transition_matrix(self._graph, evidence, scan)


def _to_node_list(graph: FactorGraph, nodes: Any) -> list[Hashable]:
    """Convert a node name or an ordered collection of them to a list. A tuple that names a node is one node."""
    if isinstance(nodes, set | frozenset):
        raise ModelError(f"A table's nodes need an order, so {nodes} must be a list.")
    is_single_node = (
        isinstance(nodes, str)
        or not isinstance(nodes, Iterable)
        or (isinstance(nodes, tuple) and nodes in graph.node_indices)
    )
    return [nodes] if is_single_node else list(nodes)


def _build_empty_graph(states: States) -> FactorGraph:
    """Validate `states`, and return a graph with its nodes and no tables."""
    if not isinstance(states, Mapping):
        raise ModelError("states must be a dict from each node to the list of its states.")
    for node, node_states in states.items():
        check_states(node, node_states)
    node_indices = {node: index for index, node in enumerate(states)}
    return FactorGraph(tuple(states), tuple(map(tuple, states.values())), node_indices)


def check_states(node: Hashable, states: Any) -> None:
    """Raise ModelError unless `states` is a non-empty, ordered collection of distinct hashable values."""
    is_ordered = isinstance(states, Collection) and not isinstance(states, str | set | frozenset)
    if not is_ordered or not all(isinstance(x, Hashable) for x in states) or not 0 < len(set(states)) == len(states):
        raise ModelError(f"{node} needs a list of distinct states, not {states!r}.")


def _parse_weights(states: States, nodes: list, table: ArrayLike, description: str) -> np.ndarray:
    """Return a float64 copy of `table`, after checking its shape and that it is finite and non-negative."""
    node_names = ", ".join(map(str, nodes))
    if len(set(nodes)) < len(nodes):
        raise ModelError(f"{description} names a node twice: {node_names}.")
    shape = tuple(len(states[node]) for node in nodes)
    check_table_size(description, shape)
    if hasattr(table, "iloc"):
        raise ModelError(f"{description} has labels, which would be ignored. Pass an array in the order of the states.")
    try:
        weights = np.array(table, float)
    except TypeError, ValueError:
        raise ModelError(f"{description} must be an array of numbers with the shape {shape}.") from None
    if weights.shape != shape:
        raise ModelError(f"{description} has the shape {weights.shape}, but {node_names} need {shape}.")
    if not np.all((weights >= 0) & (weights < np.inf)):
        raise ModelError(f"{description} has an entry that is negative, NaN or infinite.")
    return weights


def normalize_table(states: States, nodes: list, table: ArrayLike) -> np.ndarray:
    """Validate the conditional table of the last of `nodes` given the others, and scale each row to sum to 1."""
    weights = _parse_weights(states, nodes, table, f"The table of {nodes[-1]}")
    row_sums = weights.sum(-1, keepdims=True)
    if np.any(is_invalid := np.abs(row_sums - 1) > ROW_SUM_TOLERANCE):
        index = tuple(np.argwhere(is_invalid)[0].tolist())
        condition = ", ".join(f"{node} = {states[node][k]}" for node, k in zip(nodes[:-1], index[:-1], strict=True))
        raise ModelError(f"The table of {nodes[-1]} sums to {row_sums[index]:g}{condition and f' given {condition}'}.")
    return weights / row_sums
