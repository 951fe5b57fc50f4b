"""Queries on the bnlearn repository's networks, which pgmpy ships, and pyAgrum's exact answers to them."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

import jaxgibbs as jg
from jaxgibbs.networks.evidence import parse_evidence
from jaxgibbs.networks.planning import prune_network

NETWORK_NAMES = ["asia", "child", "insurance", "alarm", "hepar2", "win95pts", "pigs", "link"]


def get_example_path(name):
    return Path(find_spec("pgmpy").origin).parent / "utils" / "example_models" / f"{name}.bif.gz"


def load_example_network(name):
    return jg.read_network(get_example_path(name))


def sample_leaf_evidence(network, seed=0, max_leaf_count=25):
    """Return the states of a random subset of the leaves, from one ancestral sample of `network`."""
    rng = np.random.default_rng(seed)
    pending = network.factors
    sample = {}
    while pending:
        for (*parents, node), table in pending:
            if all(parent in sample for parent in parents):
                sample[node] = rng.choice(table.shape[-1], p=table[tuple(sample[parent] for parent in parents)])
        pending = [(nodes, table) for nodes, table in pending if nodes[-1] not in sample]
    states = network.states
    internal_nodes = set().union(*network.parents.values())
    leaves = [node for node in states if node not in internal_nodes]
    return {leaves[i]: states[leaves[i]][sample[leaves[i]]] for i in rng.permutation(len(leaves))[:max_leaf_count]}


def select_targets(name, network, evidence):
    """Return None for all nodes. On link, pyAgrum finishes only the marginals of the observed nodes' parents."""
    return sorted({parent for node in evidence for parent in network.parents[node]}) if name == "link" else None


def compute_small_budget(network, evidence):
    """Return 1/16 of the size of the query's largest clique table, or that of the largest input table if greater."""
    graph = network._graph
    order = prune_network(graph, parse_evidence(graph, evidence).unique_rows, max_table_size=2**60).elimination_order
    return max(max(order.table_sizes, default=0) // 16, *(table.size for _, table in network.factors))


def build_ising_grid(side_length, coupling=0.3, seed=0):
    """Return an Ising model with random fields, and random couplings with the standard deviation `coupling`."""
    rng = np.random.default_rng(seed)
    cells = [(i, j) for i in range(side_length) for j in range(side_length)]
    edges = [((i, j), other) for i, j in cells for other in ((i + 1, j), (i, j + 1)) if max(other) < side_length]
    factors = [([str(cell)], np.exp(rng.normal(0, 0.3) * np.array([-1, 1]))) for cell in cells]
    factors += [(list(map(str, edge)), np.exp(rng.normal(0, coupling) * (2 * np.eye(2) - 1))) for edge in edges]
    return jg.Network.markov({str(cell): [-1, 1] for cell in cells}, factors)


def convert_to_pyagrum(network):
    import pyagrum

    model = pyagrum.BayesNet() if network.parents else pyagrum.MarkovRandomField()
    for node, states in network.states.items():
        model.add(pyagrum.RangeVariable(str(node), "", 0, len(states) - 1))
    for nodes, table in network.factors:
        names = list(map(str, nodes))
        for parent in names[:-1] if network.parents else ():
            model.addArc(parent, names[-1])
        tensor = model.cpt(names[-1]) if network.parents else model.addFactor(names)
        tensor.fillWith(table.transpose([names.index(name) for name in tensor.names[::-1]]).ravel().tolist())
    return model


def run_pyagrum_engine(engine, network, evidence, targets=None):
    """Return the marginals of the unobserved `targets` from a pyAgrum inference engine."""
    states = network.states
    engine.setEvidence({str(node): states[node].index(state) for node, state in evidence.items()})
    if targets:
        engine.setTargets(set(map(str, targets)))
    engine.makeInference()
    return {node: engine.posterior(str(node)).toarray() for node in targets or states if node not in evidence}


def compute_exact_marginals(network, evidence, targets=None):
    import pyagrum

    model = convert_to_pyagrum(network)
    engine = pyagrum.LazyPropagation(model) if network.parents else pyagrum.ShaferShenoyMRFInference(model)
    return run_pyagrum_engine(engine, network, evidence, targets)


def compute_errors(answer, exact_marginals):
    """Return the absolute errors of `answer` and its reported standard errors, for each state of each node."""
    estimates = np.concatenate([list(answer[node].values()) for node in exact_marginals])
    standard_errors = np.concatenate([list(answer.errors[node].values()) for node in exact_marginals])
    return np.abs(estimates - np.concatenate(list(exact_marginals.values()))), standard_errors
