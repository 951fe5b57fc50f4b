"""The XML Interchange Format for Bayesian Networks, version 0.3."""

from lxml import etree

from jaxgibbs.errors import ModelError
from jaxgibbs.networks.formats.common import NetworkBuilder, add_line_to_errors, parse_numbers
from jaxgibbs.networks.network import Network


def parse_network(content: bytes) -> Network:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, huge_tree=True)
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise ModelError(f"line {error.lineno}: {error.msg}") from None
    networks = root.findall("{*}NETWORK")
    if len(networks) != 1:
        raise ModelError(f"line {root.sourceline}: Expected one NETWORK element, but there are {len(networks)}.")
    builder = NetworkBuilder()
    for variable in networks[0].iterfind("{*}VARIABLE"):
        with add_line_to_errors(variable.sourceline):
            if variable.get("TYPE", "nature").lower() not in ("nature", "discrete"):
                raise ModelError(f"Only chance nodes are supported, not a {variable.get('TYPE')} node.")
            states = _get_child_texts(variable, "OUTCOME") or _get_child_texts(variable, "VALUE")
            builder.add_node(_get_child_text(variable, "NAME"), states, variable.sourceline)
    for definition in networks[0].iter("{*}DEFINITION", "{*}PROBABILITY"):
        with add_line_to_errors(definition.sourceline):
            node = _get_child_text(definition, "FOR")
            values = parse_numbers(_get_child_text(definition, "TABLE"))
            builder.add_table(node, _get_child_texts(definition, "GIVEN"), values)
    return builder.build_network()


def _get_child_texts(element: etree._Element, tag: str) -> list[str]:
    return [(child.text or "").strip() for child in element.iterfind("{*}" + tag)]


def _get_child_text(element: etree._Element, tag: str) -> str:
    if len(texts := _get_child_texts(element, tag)) != 1:
        raise ModelError(f"Expected one {tag} element, but there are {len(texts)}.")
    return texts[0]
