"""The Interchange Format for Bayesian Networks, as JavaBayes, bnlearn, pgmpy and aGrUM write it."""

import re
from typing import Any

import numpy as np
from lark import Token, Tree

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.formats.common import (
    NUMBER,
    NetworkBuilder,
    add_line_to_errors,
    decode_text,
    parse_numbers,
    parse_text,
    reshape_table,
)
from jaxgibbs.networks.network import Network

_GRAMMAR = rf"""
start: network (variable | probability)*
network: "network" NAME* "{{" PROPERTY* "}}"
variable: "variable" NAME "{{" PROPERTY* "type" "discrete" "[" COUNT "]" "{{" names "}}" ";"? PROPERTY* "}}"
probability: "probability" "(" NAME ("|" | ",")? names ")" "{{" (row | table | default | PROPERTY)* "}}"
row: "(" names ")" NUMBERS+ ";"
table: "table" NUMBERS+ ";"
default: "default" NUMBERS+ ";"
names: (NAME ","?)*

NAME: /"[^"\n]*"|(?:[^\s,;(){{}}|"\/]|\/(?![\/*]))+/
COUNT: /\d+/
NUMBERS: /(?:{NUMBER}(?![\w.+-])[\s,]*)+/
PROPERTY: /property\b(?:"[^"]*"|[^;"\n}}]|\}}(?=[^\n]*;))*;?/
%ignore /\s+|\/\/[^\n]*|\/\*[\s\S]*?\*\//
"""


def parse_network(content: bytes) -> Network:
    blocks = parse_text(_GRAMMAR, decode_text(content))
    builder = NetworkBuilder()
    for block in (block for block in blocks if block.data == "variable"):
        name, state_count, states = (child for child in block.children if getattr(child, "type", "") != "PROPERTY")
        if len(states.children) != int(state_count):
            raise ModelError(
                f"line {state_count.line}: {name} has {state_count} states, but lists {len(states.children)}."
            )
        builder.add_node(name.strip('"'), _get_names(states), name.line)
    for block in (block for block in blocks if block.data == "probability"):
        name, parent_list, *entries = block.children
        node = name.strip('"')
        parents = _get_names(parent_list)
        with add_line_to_errors(name.line):
            builder.add_table(node, parents, _parse_table(builder, node, parents, entries))
    return builder.build_network()


def _get_names(tree: Tree) -> list[str]:
    return [str(token).strip('"') for token in tree.children]


def _parse_table(builder: NetworkBuilder, node: str, parents: list[str], entries: list[Any]) -> np.ndarray:
    """Combine `entries`, which are the property tokens and the `row`, `table` and `default` trees of one block."""
    table = np.full(builder.get_shape(node, parents), np.nan)
    default_row = None
    row_indices = set()
    for entry in (entry for entry in entries if not isinstance(entry, Token)):
        tokens = entry.children[1:] if entry.data == "row" else entry.children
        with add_line_to_errors(tokens[0].line):
            values = parse_numbers(" ".join(tokens).replace(",", " "))
            if entry.data == "table":  # In this form the node varies slowest.
                shape = np.roll(table.shape, 1).tolist()
                table = np.moveaxis(reshape_table(values, shape, f"The table of {node}"), 0, -1)
            elif entry.data == "default":
                default_row = reshape_table(values, table.shape[-1:], f"The default of {node}")
            else:
                row_index = _get_row_index(builder, parents, _get_names(entry.children[0]))
                if row_index in row_indices:
                    raise ModelError(f"The table of {node} has this row twice.")
                row_indices.add(row_index)
                table[row_index] = reshape_table(values, table.shape[-1:], f"This row of {node}")
    if (is_missing := np.isnan(table[..., 0])).any():
        if re.search(r"function\s+max", " ".join(entry for entry in entries if isinstance(entry, Token))):
            raise ModelError(f"{node} is a noisy-max, which is not supported. Write its table out in full.")
        if default_row is None:
            states = [builder.states[name][k] for name, k in zip(parents, np.argwhere(is_missing)[0], strict=True)]
            raise ModelError(f"The table of {node} has no row ({', '.join(states)}).")
        table[is_missing] = default_row
    return table


def _get_row_index(builder: NetworkBuilder, parents: list[str], states: list[str]) -> tuple[int, ...]:
    if len(states) != len(parents):
        raise ModelError(f"This row names {len(states)} states, for {len(parents)} parents.")
    for parent, state in zip(parents, states, strict=True):
        if state not in builder.states[parent]:
            raise ModelError(f"{parent} has no state {state}.")
    return tuple(builder.states[parent].index(state) for parent, state in zip(parents, states, strict=True))
