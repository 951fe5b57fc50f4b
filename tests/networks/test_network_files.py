"""The parsers of the BIF, XMLBIF, Hugin NET and UAI formats."""

import gzip
import itertools
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from network_workloads import NETWORK_NAMES, get_example_path
from support import load_reference

import jaxgibbs as jg

QUICK_SETTINGS = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    """Return a function that writes its `content` to a file and reads that file as a network."""
    directory = tmp_path_factory.mktemp("networks")

    def write_and_read(content, suffix="bif", format=None):
        path = directory / f"network.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return jg.read_network(path, format)

    return write_and_read


def format_numbers(values):
    return " ".join(map(repr, np.ravel(values).tolist()))


def format_names(names, separator):
    return separator.join(f'"{name}"' for name in names)


def format_bif(network):
    states = network.states
    lines = ["network n { }"]
    lines += [
        f"variable {node} {{ type discrete [{len(node_states)}] {{ {format_names(node_states, ', ')} }}; }}"
        for node, node_states in states.items()
    ]
    for (*parents, node), table in network.factors:
        rows = zip(itertools.product(*map(states.get, parents)), table.reshape(-1, table.shape[-1]), strict=True)
        lines += [f"probability ({node}{' | ' * bool(parents)}{', '.join(parents)}) {{"]
        for row_states, row in reversed(list(rows)):  # The parser must accept rows in any order.
            lines += [
                f"({format_names(row_states, ', ')}) {format_numbers(row)};"
                if parents
                else f"table {format_numbers(row)};"
            ]
        lines += ["}"]
    return "\n".join(lines)


def format_net(network):
    lines = [
        "net { }",
        *(
            f"node {node} {{ states = ({format_names(node_states, ' ')}); }}"
            for node, node_states in network.states.items()
        ),
    ]
    lines += [
        f"potential ({node} | {' '.join(parents)}) {{ data = ({format_numbers(table)}); }}"
        for (*parents, node), table in network.factors
    ]
    return "\n".join(lines)


def format_xml(network):
    def format_elements(tag, texts):
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    lines = [
        f"<VARIABLE><NAME>{node}</NAME>{format_elements('OUTCOME', node_states)}</VARIABLE>"
        for node, node_states in network.states.items()
    ]
    for (*parents, node), table in network.factors:
        data = f"<TABLE>{format_numbers(table)}</TABLE>"
        lines += [f"<DEFINITION><FOR>{node}</FOR>{format_elements('GIVEN', parents)}{data}</DEFINITION>"]
    return "\n".join(["<BIF><NETWORK>", *lines, "</NETWORK></BIF>"])


def format_uai(network):
    nodes = list(network.states)
    lines = [
        "BAYES",
        len(nodes),
        format_numbers([len(node_states) for node_states in network.states.values()]),
        len(nodes),
    ]
    lines += [format_numbers([len(scope), *map(nodes.index, scope)]) for scope, _ in network.factors]
    return "\n".join(map(str, lines + [f"{table.size}\n{format_numbers(table)}" for _, table in network.factors]))


FORMATTERS = {"bif": format_bif, "net": format_net, "xml": format_xml, "uai": format_uai}
ENCODERS = [
    lambda text: text.encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: text.encode("utf-16"),
]
STATE_NAMES = [
    "yes",
    "1",
    "0.5",
    "<5",
    ">=7.5",
    "Asy/Patch",
    "très élevé",
    "a, b",
    "table",
    "50%",
    "日本",
    "≥5",
    "µ",
    "a\u2028b",
]
NODE_NAMES = ["a", "Größe", "x_1", "été", "probability_2", "node3"]


@st.composite
def draw_network(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    nodes = draw(st.lists(st.sampled_from(NODE_NAMES), min_size=1, unique=True))
    states = {node: draw(st.lists(st.sampled_from(STATE_NAMES), min_size=1, max_size=3, unique=True)) for node in nodes}
    parents = {node: [nodes[j] for j in rng.permutation(i)[: rng.integers(4)]] for i, node in enumerate(nodes)}
    tables = {node: rng.dirichlet([0.3] * len(states[node]), [len(states[p]) for p in parents[node]]) for node in nodes}
    return jg.Network(dict(reversed(states.items())), tables, parents)


def assert_networks_equal(actual, expected, *, by_name=True, atol=1e-12):
    if by_name:
        assert actual.states == expected.states
        tables = {nodes[-1]: (nodes, table) for nodes, table in actual.factors}
        pairs = [(tables[nodes[-1]], nodes) for nodes, _ in expected.factors]
        actual_tables = [
            table.transpose([actual_nodes.index(node) for node in nodes]) for (actual_nodes, table), nodes in pairs
        ]
    else:
        actual_tables = [table for _, table in actual.factors]
    for table, (_, expected_table) in zip(actual_tables, expected.factors, strict=True):
        np.testing.assert_allclose(table, expected_table, atol=atol)


@pytest.mark.parametrize("suffix", FORMATTERS)
@QUICK_SETTINGS
@given(draw_network(), st.sampled_from(ENCODERS), st.booleans())
def test_round_trip_in_every_encoding(read_content, suffix, network, encode, is_compressed):
    content = encode(FORMATTERS[suffix](network))
    actual = read_content(gzip.compress(content), f"{suffix}.gz") if is_compressed else read_content(content, suffix)
    assert_networks_equal(actual, network, by_name=suffix != "uai")


@pytest.mark.parametrize("suffix", FORMATTERS)
@QUICK_SETTINGS
@given(draw_network(), st.floats(0, 1), st.integers(1, 40), st.sampled_from(["", "}", "-1", "(", '"', "1e999", "\0"]))
def test_corrupt_file_parses_or_raises_model_error(
    read_content, suffix, network, relative_position, length, replacement
):
    text = FORMATTERS[suffix](network)
    start = int(relative_position * len(text))
    try:
        actual = read_content(text[:start] + replacement + text[start + length :], suffix)
    except jg.ModelError as error:
        assert str(error).startswith(f"network.{suffix}: line ")
    else:
        assert all(np.isfinite(table).all() for _, table in actual.factors)


HEADER = """network n { }
variable A { type discrete [ 3 ] { x, y, z }; }
variable B { type discrete [ 2 ] { sí, no }; }
probability ( A ) { table 0.3333333, 0.3333333, 0.3333333; }
"""


@pytest.mark.parametrize(
    "rows",
    [
        "(z) 0.1, 0.9; (x) 0.1, 0.9; (y) 0.6, 0.4;",
        "default 0.1, 0.9; (y) 0.6, 0.4;",
        "table 0.1 0.6 0.1 0.9 0.4 0.9; // the node varies slowest\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_bif_table_forms_are_equivalent(read_content, rows, encoding):
    network = read_content(f"{HEADER}probability ( B | A ) {{ {rows} }}".encode(encoding))
    assert network.states["B"] == ("sí", "no")
    np.testing.assert_allclose(network.factors[0][1], 1 / 3)
    np.testing.assert_allclose(network.factors[1][1], [[0.1, 0.9], [0.6, 0.4], [0.1, 0.9]])


THIRTY_BINARY_NODES = "".join(f"variable v{i} {{ type discrete [2] {{a, b}}; }} " for i in range(30))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("probability ( B | A ) {\n(x) 0.1, 0.9;\n(z) 0.1, 0.9; }", r"line 5: The table of B has no row \(y\)"),
        ("probability ( B | A ) {\n(x) 0.1, 0.9;\n(x) 0.1, 0.9; }", "line 7: .* this row twice"),
        ("probability ( B | A ) {\n(w) 0.1, 0.9; }", "line 6: A has no state w"),
        ("probability ( B | A ) {\ntable 0.1, 0.9; }", "line 6: The table of B has 2 numbers, but needs 6"),
        ("probability ( B | A ) { default 0.5, 0.1; }", "line 5: The table of B sums to 0.6 given A = x"),
        ("probability ( B | C ) { }", "line 5: C is not declared"),
        ("probability ( B | A ) { default 0.5,", "line 5: The file ends too soon"),
        ("", "line 3: B has no table"),
        (
            THIRTY_BINARY_NODES + f"probability ( B | {' '.join(f'v{i}' for i in range(30))} ) {{ default 1 0; }}",
            "line 5: .* the limit",
        ),
    ],
)
def test_invalid_bif_file_raises_with_line_number(read_content, body, message):
    with pytest.raises(jg.ModelError, match=f"network.bif: {message}"):
        read_content(HEADER + body)


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        (
            'net {} node A { states = ("x" "y"); }\npotential (A) { label = ""\ndata = (1 4); }',
            "net",
            "2: .* semicolon",
        ),
        ('net {}\nnode A { subtype = number; states = ("" ""); }', "net", "2: A has the subtype number, but neither"),
        ('net {}\nnode A { states = ("" ""); state_values = (1 2); }', "net", "2: A has state_values, so it needs"),
        ('net {}\nnode A { subtype = interval; states = ("" ""); state_values = (1 2); }', "net", "2: A lists 2"),
        (HEADER.encode("utf-16-le"), "bif", "1: The text is not UTF-8"),
        (HEADER.encode() + b"\x81\x8d", "bif", "1: The text is not UTF-8"),
        ("net {}\ncontinuous node A { }", "net", "2: Only discrete chance nodes"),
        ("BAYES 2 2 2 2 1 0 2 0 1\n2 .2 .8\n4 .9 .3 .1 .7", "uai", "3: A row of table 1 does not sum to 1"),
        ("MARKOV 1 2 1 1 0\n2 .2", "uai", "2: The file ends 1 numbers too soon"),
        ("<BIF>\n<NETWORK></BIF>", "xml", "2: Opening and ending tag mismatch"),
    ],
)
def test_invalid_file_of_other_format_raises_with_line_number(read_content, text, suffix, message):
    with pytest.raises(jg.ModelError, match=f"line {message}"):
        read_content(text, suffix)


def test_a_hugin_class_with_numbered_states(read_content):
    network = read_content(
        "class c { inputs = (); node A { states = (0 1 ); } potential (A) { data = (1 4); } }", "net"
    )
    assert network.query(seed=0)["A"] == pytest.approx({"0": 0.2, "1": 0.8})


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('subtype = number; states = ("" "" ""); state_values = (1 2 3);', ("1", "2", "3")),
        ("subtype = number; state_values = (-1.5 0 1e3);", ("-1.5", "0", "1000")),
        ('states = ("none" "" ""); subtype = number; state_values = (0 5 10);', ("none", "5", "10")),
        ('subtype = boolean; states = ("" "");', ("false", "true")),
        ('subtype = boolean; states = ("off" "on");', ("off", "on")),
        ('subtype = interval; states = ("" ""); state_values = (-infinity 0 2.5);', ("-inf - 0", "0 - 2.5")),
        ('subtype = label; states = ("" "");', ("0", "1")),
        ("states = ([0;0.5[ [0.5;4] );", ("[0;0.5[", "[0.5;4]")),
    ],
)
def test_hugin_states_are_named_by_label_or_value(read_content, attributes, expected):
    assert read_content(f"net {{ }} node A {{ {attributes} }} potential (A) {{ }}", "net").states["A"] == expected


def test_evidence_selects_a_hugin_state_by_its_value(read_content):
    network = read_content(
        """net { } node N { subtype = number; states = ("" "" ""); state_values = (1.0 2.0 3.0); }
        node B { subtype = boolean; states = ("" ""); }
        potential (N) { } potential (B | N) { data = ((9 1) (7 3) (2 8)); }""",
        "net",
    )
    assert network.query("B", {"N": 2}, seed=0)["B"]["true"] == pytest.approx(0.3)
    assert network.query("N", {"B": True}, seed=0)["N"]["3"] == pytest.approx(8 / 12)


@pytest.mark.thorough
@settings(QUICK_SETTINGS, max_examples=300)
@given(
    st.text(st.characters(codec="utf-8", categories=["L", "N", "S"]), min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example("≥5", "utf-8")
@example("élevé", "cp1252")
@example("€5", "cp1252")
def test_a_short_file_is_decoded_exactly(read_content, state, encoding):
    text = f'network n {{ }} variable A {{ type discrete [1] {{ "{state}" }}; }} probability (A) {{ table 1; }}'
    assert read_content(text.encode(encoding)).states["A"] == (state,)


def build_random_network(seed):
    """Return a network whose nodes are in order of size and name, which is how pgmpy numbers them in a UAI file."""
    rng = np.random.default_rng(seed)
    states = {node: [f"s{index}" for index in range(size)] for node, size in zip("abcd", [2, 2, 3, 4], strict=True)}
    parents = {"a": [], "b": ["d", "a", "c"], "c": ["a"], "d": ["c", "a"]}
    tables = {node: rng.dirichlet([1] * len(states[node]), [len(states[p]) for p in parents[node]]) for node in states}
    return jg.Network(states, tables, parents)


def write_with_pyagrum(network, path):
    import pyagrum

    model = pyagrum.BayesNet()
    for node, states in network.states.items():
        model.add(pyagrum.LabelizedVariable(node, node, list(states)))
    for (*parents, node), table in network.factors:
        for parent in parents:
            model.addArc(parent, node)
        model.cpt(node).fillWith(table.transpose(*reversed(range(len(parents))), -1).ravel().tolist())
    pyagrum.saveBN(model, str(path))


def write_with_pgmpy(network, path):
    from pgmpy import readwrite
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    model = DiscreteBayesianNetwork([(parent, node) for node in network.states for parent in network.parents[node]])
    for (*parents, node), table in network.factors:
        names = {name: list(network.states[name]) for name in [node, *parents]}
        columns = table.reshape(-1, table.shape[-1]).T
        model.add_cpds(TabularCPD(node, len(columns), columns, parents, list(table.shape[:-1]), names))
    writer_name = {".bif": "BIF", ".net": "NET", ".bifxml": "XMLBIF", ".uai": "UAI"}[path.suffix] + "Writer"
    getattr(readwrite, writer_name)(model).write(str(path))


@pytest.mark.parametrize("suffix", ["bif", "net", "bifxml", "uai"])
@pytest.mark.parametrize(("library", "write"), [("pyagrum", write_with_pyagrum), ("pgmpy", write_with_pgmpy)])
def test_files_written_by_other_libraries_round_trip(tmp_path, library, write, suffix):
    expected = build_random_network(0)
    path = tmp_path / f"network.{suffix}"
    write(expected, path)
    if suffix == "uai":
        with pytest.raises(jg.ModelError, match=f'format="uai-{library}"'):
            jg.read_network(path)
        numbered = jg.read_network(path, f"uai-{library}")
        tables = {"abcd"[nodes[-1]]: table for nodes, table in numbered.factors}
        parents = {"abcd"[node]: ["abcd"[index] for index in indices] for node, indices in numbered.parents.items()}
        actual = jg.Network(expected.states, tables, parents)
    else:
        actual = jg.read_network(path)
    assert_networks_equal(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "table",
    [[[0.9, 0.1], [0.11, 0.89]], [[0.7, 0.2, 0.1], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]]],
    ids=["nearly", "exactly"],
)
def test_a_pgmpy_table_whose_transpose_sums_to_one_is_not_misread(tmp_path, table):
    states = list("xyz"[: len(table)])
    tables = {"a": np.full(len(table), 1 / len(table)), "b": table}
    write_with_pgmpy(jg.Network({"a": states, "b": states}, tables, {"b": ["a"]}), path := tmp_path / "network.uai")
    with pytest.raises(jg.ModelError, match=r"ambiguous.*uai-pgmpy"):
        jg.read_network(path)
    np.testing.assert_allclose(jg.read_network(path, "uai-pgmpy").factors[1][1], table)
    np.testing.assert_allclose(jg.read_network(path, "uai-standard").factors[1][1], np.transpose(table), atol=0.01)


def test_scope_comments_are_accepted_where_the_order_changes_no_table(read_content):
    network = read_content("BAYES\n2\n2 2\n2\n1 0 # a\n2 0 1 # b\n2 .2 .8\n4 .9 .1 .3 .7", "uai")
    np.testing.assert_allclose(network.factors[1][1], [[0.9, 0.1], [0.3, 0.7]])


def test_unknown_format_and_truncated_archive_raise(read_content):
    with pytest.raises(jg.ModelError, match="format is unknown"):
        read_content(HEADER, "txt")
    with pytest.raises(jg.ModelError, match=r"network\.bif\.gz: Compressed file ended"):
        read_content(gzip.compress(HEADER.encode())[:-20], "bif.gz")


def test_xml_external_entities_are_not_resolved(read_content, tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    text = format_xml(jg.Network({"A": ["STATE", "no"]}, {"A": [0.5, 0.5]})).replace("STATE", "x&e;")
    assert read_content(f'<!DOCTYPE BIF [<!ENTITY e SYSTEM "{secret.as_uri()}">]>{text}', "xml").states["A"] == (
        "x",
        "no",
    )


def test_a_markov_file_has_its_last_node_vary_fastest(read_content):
    network = read_content("MARKOV 2\n2 3\n1\n2 1 0\n6 1 2 3 4 5 6", "uai")
    assert not network.parents and network.query(0, {1: 1}, seed=0)[0][0] == pytest.approx(3 / 7)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NETWORK_NAMES[:6])
def test_real_files_match_pgmpy_reader(name):
    from pgmpy.readwrite import BIFReader

    pgmpy_model = BIFReader(string=gzip.decompress(get_example_path(name).read_bytes()).decode()).get_model()
    assert_networks_equal(jg.read_network(get_example_path(name)), jg.Network.from_pgmpy(pgmpy_model))


def read_published_file(name):
    return jg.read_network(load_reference(f"format-tests/{name}"))


def test_published_files_of_one_network_agree():
    # agrum_alarm.bifxml is left out. Some of its tables have their parents swapped, by pyAgrum's own reader too.
    assert_networks_equal(read_published_file("agrum_alarm.net"), read_published_file("agrum_alarm.bif"), atol=1e-5)
    assert_networks_equal(read_published_file("agrum_dog.bifxml"), read_published_file("pgmpy_dog_javabayes.bif"))
    dog = jg.read_network(load_reference("format-tests/agrum_dog.uai"), "uai-pyagrum")
    assert dog.parents[2] == (4, 1)  # dog-out, given family-out and bowel-problem
    np.testing.assert_allclose(dog.factors[2][1][..., 0], [[0.99, 0.9], [0.97, 0.3]])


@pytest.mark.thorough
def test_published_files_parse_identically_with_crlf_line_endings(read_content):
    expected_errors = {
        "agrum_BIFReader_file3.bif": "line 58: .* numbers, but needs",
        "agrum_carpo.bif": "line 503: .* noisy-max",
        "agrum_dog.uai": "line 2: .* ambiguous",
    }
    paths = [*load_reference("format-tests").iterdir(), *load_reference("networks").iterdir()]
    assert len(paths) >= 25
    for path in paths:
        reencoded = ENCODERS[1](path.read_text()), path.suffix[1:]
        if path.name in expected_errors:
            with pytest.raises(jg.ModelError, match=expected_errors[path.name]):
                read_content(*reencoded)
        else:
            assert_networks_equal(read_content(*reencoded), jg.read_network(path), by_name=False)
