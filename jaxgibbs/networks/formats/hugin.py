"""Hugin's NET language, for discrete chance nodes."""

import itertools
import re

import numpy as np
from lark import Token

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
start: "net" "{{" attribute* "}}" block* | "class" _CLASS "{{" (attribute | block)* "}}"
block: NAME+ ["(" NAME* parents? ")"] "{{" attribute* "}}"
parents: "|" NAME*
attribute: NAME "=" (STRING | INTERVAL | NUMBERS | OTHER | _PARENTHESES)* ";"

NAME: /[^\s=;(){{}}|"%]+/
_CLASS: /\w+/
STRING: /"(?:[^"\\]|\\.)*"/
INTERVAL.2: /\[{NUMBER};{NUMBER}[\[\]]/  // a state that pyAgrum writes without quotes
NUMBERS.2: /(?:{NUMBER}(?![\w.+-])[\s()]*)+/
OTHER: /[^\s;(){{}}"%]+/
_PARENTHESES: /[()]+/
%ignore /\s+|%[^\n]*/
"""

_Attributes = dict[str, tuple[Token, ...]]


def parse_network(content: bytes) -> Network:
    blocks = [tree for tree in parse_text(_GRAMMAR, decode_text(content)) if tree.data == "block"]
    builder = NetworkBuilder()
    for block in sorted(blocks, key=lambda block: block.children[0] == "potential"):  # Nodes precede their tables.
        tokens = [child for child in block.children if isinstance(child, Token)]
        trees = [child for child in block.children if not isinstance(child, Token)]
        *keywords, node = map(str, tokens)
        attributes = dict(_parse_attribute(*tree.children) for tree in trees if tree.data == "attribute")
        with add_line_to_errors(tokens[0].line):
            if keywords in (["node"], ["discrete", "node"]):
                builder.add_node(node, _get_state_names(node, attributes), tokens[0].line)
            elif keywords == ["potential"]:
                parents = [str(name) for tree in trees if tree.data == "parents" for name in tree.children]
                builder.add_table(node, parents, _parse_table(node, builder.get_shape(node, parents), attributes))
            else:
                raise ModelError(f"Only discrete chance nodes are supported, not {' '.join(tokens)}.")
    return builder.build_network()


def _parse_attribute(name: Token, *tokens: Token) -> tuple[str, tuple[Token, ...]]:
    if name != "model_data" and any(token.type == "OTHER" and "=" in token for token in tokens):
        raise ModelError(f"line {name.line}: The value of {name} does not end in a semicolon.")
    return str(name), tokens


def _get_items(attributes: _Attributes, name: str) -> list[str]:
    """Return the elements of a list-valued attribute, without their quotes."""
    items = []
    for token in attributes.get(name, ()):
        if token.type == "STRING":
            items.append(re.sub(r'\\(["\\])', r"\1", token[1:-1]))
        else:
            items.extend(token.replace(")", " ").split())
    return items


def _get_state_names(node: str, attributes: _Attributes) -> list[str]:
    """Return each state's label. An unlabeled state is named by its value, or by its index if it has none."""
    labels = _get_items(attributes, "states")
    values = [f"{value:.15g}" for value in parse_numbers(" ".join(_get_items(attributes, "state_values")))]
    match _get_items(attributes, "subtype"):
        case ["boolean"]:
            defaults = ["false", "true"]
        case ["number"] if values:
            defaults = values
        case ["interval"] if values:
            defaults = [f"{low} - {high}" for low, high in itertools.pairwise(values)]
        case ["number" | "interval" as subtype] if not all(labels):
            raise ModelError(f"{node} has the subtype {subtype}, but neither state labels nor state_values.")
        case _:
            if values and not all(labels):
                raise ModelError(f"{node} has state_values, so it needs the subtype number or interval.")
            defaults = [str(index) for index in range(len(labels))]
    if labels and len(labels) != len(defaults):
        raise ModelError(f"{node} lists {len(labels)} states, but its subtype and state_values give {len(defaults)}.")
    return [label or default for label, default in itertools.zip_longest(labels, defaults)]


def _parse_table(node: str, shape: tuple[int, ...], attributes: _Attributes) -> np.ndarray:
    """Hugin's rows are unnormalized weights, and a table without data is uniform."""
    if "data" not in attributes and "model_data" in attributes:
        raise ModelError(f"The table of {node} is an expression, which is not supported. Save it with its data.")
    if "data" not in attributes:
        return np.full(shape, 1 / shape[-1])
    text = " ".join(attributes["data"]).replace("(", " ").replace(")", " ")
    weights = reshape_table(parse_numbers(text), shape, f"The table of {node}")
    row_sums = weights.sum(-1, keepdims=True)
    return weights / np.where(row_sums > 0, row_sums, 1)
