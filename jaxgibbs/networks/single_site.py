"""Single-site Gibbs sampling, which draws one node at a time given its Markov blanket, and its transition matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.blocks import Blocking
from jaxgibbs.networks.elimination import eliminate_variables
from jaxgibbs.networks.evidence import Evidence, parse_evidence
from jaxgibbs.networks.planning import NetworkPlan, assemble_plan
from jaxgibbs.networks.tables import FactorGraph, Table, multiply_tables

if TYPE_CHECKING:
    import pandas as pd

Scan = Literal["systematic", "random"] | Mapping[Any, float]

_MAX_TRANSITION_STATES = 4096
_MAX_MERGED_SIZE = 2**14  # The tables of a node are multiplied in advance, up to this number of entries.


def parse_scan(graph: FactorGraph, free_nodes: list[int], scan: Scan) -> np.ndarray | None:
    """Return the probability of updating each of `free_nodes`, or None for a systematic scan."""
    if not isinstance(scan, Mapping):
        if not isinstance(scan, str) or scan not in ("systematic", "random"):
            raise ModelError(f'scan must be "systematic", "random" or a dict of probabilities by node, not {scan!r}.')
        return None if scan == "systematic" else np.full(len(free_nodes), 1 / max(len(free_nodes), 1))
    weights = {graph.get_node_index(node): weight for node, weight in scan.items()}
    invalid = [node for node in free_nodes if not isinstance(weights.get(node), Real) or not 0 < weights[node] < np.inf]
    if invalid:
        raise ModelError(f"scan needs a positive probability for {graph.format_names(invalid)}.")
    free_weights = np.array([weights[node] for node in free_nodes], float)
    return free_weights / free_weights.sum()


def build_single_site_plan(graph: FactorGraph, evidence: Evidence, targets: list[int], scan: Scan) -> NetworkPlan:
    free_nodes = evidence.get_free_nodes(graph)
    # With an empty order, elimination only rescales the tables and drops the constant ones.
    _, tables = eliminate_variables(evidence.condition_tables(graph.tables), [], graph.cardinalities)
    plan = assemble_plan(
        graph,
        targets,
        free_nodes,
        tables,
        Blocking([], set()),
        max_merged_size=_MAX_MERGED_SIZE,
        scan_probabilities=parse_scan(graph, free_nodes, scan),
    )
    return plan._replace(description=f"single-site Gibbs on {len(free_nodes):,} nodes")


def compute_transition_matrix(graph: FactorGraph, raw_evidence: Any, scan: Scan) -> pd.DataFrame:
    """Implement `Network.transition_matrix`."""
    import pandas as pd  # pandas is slow to import.

    evidence, _, frame_index = parse_evidence(graph, raw_evidence)
    free_nodes = evidence.get_free_nodes(graph)
    scan_probabilities = parse_scan(graph, free_nodes, scan)
    shape = [graph.cardinalities[node] for node in free_nodes]
    if frame_index is not None or not free_nodes:
        raise ModelError("A transition matrix needs a single row of evidence that leaves at least one node free.")
    if math.prod(shape) > _MAX_TRANSITION_STATES:
        raise ModelError(
            f"The free nodes have more than {_MAX_TRANSITION_STATES:,} joint states, the limit for a transition matrix."
        )
    joint = multiply_tables([Table(tuple(free_nodes), np.zeros(shape)), *evidence.condition_tables(graph.tables)])
    support = joint.log_weights > -np.inf
    if not support.any():
        raise evidence.make_zero_probability_error(graph, joint.evidence_nodes, 0)

    def resample_node(distributions: np.ndarray, axis: int) -> np.ndarray:
        """Apply the Gibbs update of the node on `axis` to each of `distributions`, which are [row, *shape]."""
        log_sums = np.logaddexp.reduce(joint.log_weights, axis, keepdims=True)
        conditional = np.exp(joint.log_weights - np.where(log_sums > -np.inf, log_sums, 0))
        return distributions.sum(axis + 1, keepdims=True) * conditional

    matrix = np.eye(support.size)[support.ravel()].reshape(-1, *shape)
    if scan_probabilities is None:
        for axis in range(len(free_nodes)):
            matrix = resample_node(matrix, axis)
    else:
        matrix = np.asarray(sum(weight * resample_node(matrix, axis) for axis, weight in enumerate(scan_probabilities)))
    joint_states = pd.MultiIndex.from_product(
        [graph.states[node] for node in free_nodes], names=[graph.names[node] for node in free_nodes]
    )[support.ravel()]
    return pd.DataFrame(matrix[:, support], joint_states, joint_states)
