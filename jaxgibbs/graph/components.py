"""The interaction graph of the input elements, in which two elements are adjacent if one row depends on both.

A dependency table is an integer array [row, column] of indices into a `Layout`, padded with -1.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxgibbs.graph.dependencies import compute_dependency_pattern
from jaxgibbs.graph.layout import Layout
from jaxgibbs.graph.nodes import Node


def compute_row_dependencies(node: Node, layout: Layout) -> np.ndarray:
    """Return the dependency table of the raveled `node`. A table with one row applies to every row of the node."""
    all_indices = layout.unflatten_vector(np.arange(layout.size))
    input_indices = {name: indices for name, indices in all_indices.items() if name in node.inputs}
    dense_table = np.concatenate([indices.ravel() for indices in input_indices.values()] or [np.array([-1])])[None]
    if dense_table.size == 1 or (math.prod(node.shape) == 1 and dense_table.size == len(input_indices)):
        return dense_table
    tables = []
    for name, indices in input_indices.items():
        pattern = compute_dependency_pattern(node, name)
        if pattern is None:
            return dense_table
        tables.append(np.where(pattern >= 0, pattern + indices.flat[0], -1).reshape(-1, pattern.shape[-1]))
    return np.concatenate(tables, axis=1)


def build_adjacency_matrix(tables: Sequence[np.ndarray], element_count: int) -> sparse.csr_array:
    """Return the Boolean adjacency matrix for the dependency `tables`, with an empty diagonal."""
    adjacency = sparse.csr_array((element_count, element_count), dtype=bool)
    for table in (table for table in tables if table.shape[1] > 1):
        rows, columns = np.nonzero(table >= 0)
        entries = np.ones(len(rows), bool), (rows, table[rows, columns])
        incidence = sparse.csr_array(entries, shape=(len(table), element_count))
        adjacency += incidence.T @ incidence
    return sparse.csr_array(sparse.triu(adjacency, 1) + sparse.tril(adjacency, -1))


def label_connected_components(tables: Sequence[np.ndarray], element_count: int) -> np.ndarray:
    """Return the id of each element's connected component, for the dependency `tables`."""
    # One edge from a row's largest index to each of its other indices connects them all.
    row_maxima = [np.broadcast_to(table.max(1, keepdims=True), table.shape)[table >= 0] for table in tables]
    sources = np.concatenate([np.zeros(0, int), *row_maxima])
    targets = np.concatenate([np.zeros(0, int), *(table[table >= 0] for table in tables)])
    graph = sparse.csr_array((np.ones(len(sources), bool), (sources, targets)), shape=(element_count, element_count))
    return csgraph.connected_components(graph, directed=False)[1]


def compute_ranks_within_groups(group_ids: np.ndarray) -> np.ndarray:
    """Return, for each entry of `group_ids`, the number of earlier entries with the same id."""
    order = np.argsort(group_ids, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
    return ranks


def compute_row_segment_ids(table: np.ndarray, element_segment_ids: np.ndarray) -> np.ndarray:
    """Return, for each row of a dependency table, the largest segment id of its elements, or -1 if it has none."""
    return np.r_[element_segment_ids, -1][table].max(1)
