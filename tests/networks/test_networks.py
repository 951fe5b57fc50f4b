"""Network queries, compared with known answers and with enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from network_workloads import build_ising_grid, compute_errors, compute_exact_marginals, load_example_network

import jaxgibbs as jg

BOOLEAN_STATES = [True, False]


def build_binary_network(probabilities, parents, states=BOOLEAN_STATES):
    """`probabilities` gives each node's probability of `states[0]` for each joint state of its parents."""
    tables = {
        node: np.reshape([[p, 1 - p] for p in rows], (2,) * len(rows).bit_length())
        for node, rows in probabilities.items()
    }
    return jg.Network(dict.fromkeys(tables, states), tables, parents)


SPRINKLER = build_binary_network(
    {"C": [0.5], "S": [0.1, 0.5], "R": [0.8, 0.2], "W": [0.99, 0.9, 0.9, 0]}, {"S": "C", "R": "C", "W": ["S", "R"]}
)
COPY = build_binary_network({"A": [0.7], "B": [1, 0]}, {"B": ["A"]})
OR_GATE = build_binary_network(
    {"A": [0.1], "B": [0.2], "C": [1, 1, 1, 0], "D": [0.9, 0.2]}, {"C": ["A", "B"], "D": ["C"]}
)
# With a budget of 1 no variable is eliminated, so Gibbs sampling draws all of them.
BUDGETS = [2**24, 1]


def enumerate_joint(network, likelihoods):
    nodes = list(network.states)
    factors = [*network.factors, *(([node], x) for node, x in likelihoods.items())]
    operands = [part for scope, table in factors for part in (table, [nodes.index(node) for node in scope])]
    weights = np.einsum(*operands, list(range(len(nodes))))
    return weights / weights.sum() if weights.any() else None


def enumerate_marginals(network, likelihoods):
    table = enumerate_joint(network, likelihoods)
    return {node: np.einsum(table, range(table.ndim), [i]) for i, node in enumerate(network.states)}


def assert_marginals_match(answer, expected_marginals, precision=0.001):
    errors, standard_errors = compute_errors(answer, expected_marginals)
    assert np.all(standard_errors <= precision)
    assert np.all(errors <= 5 * standard_errors + 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"budget": 1}, {"scan": "systematic"}, {"scan": "random"}])
def test_sprinkler_marginals_match_known_values(options):
    assert SPRINKLER.query("S", {"R": True}, seed=0, **options)["S"][True] == pytest.approx(0.18, abs=0.004)
    answer = SPRINKLER.query(["R"], {"S": True, "W": True}, seed=0, **options)
    assert answer["R"][True] == pytest.approx(0.3204, abs=0.004) and list(answer) == ["R"]


@pytest.mark.thorough
@pytest.mark.parametrize("budget", BUDGETS)
def test_deterministic_copy_mixes_in_every_chain(budget):
    draws = COPY.query(evidence={"B": [1, 1]}, seed=0, chains=8, draws=2000, budget=budget).draws.astype(bool)
    assert draws.A.equals(draws.B.rename("A"))
    np.testing.assert_allclose(draws.A.groupby("chain").mean(), 0.7, atol=0.045)


def test_single_site_gibbs_warns_when_stuck_on_deterministic_copy():
    with pytest.warns(jg.ConvergenceWarning, match="disagree on A, B.*omit scan=") as caught:
        answer = COPY.query(seed=0, scan="systematic", draws=50)
    assert caught.pop(jg.ConvergenceWarning).filename == __file__
    assert answer.draws.A.groupby("chain").nunique().max() == 1
    assert abs(answer["A"][True] - 0.7) < 4 * answer.errors["A"][True]


@pytest.mark.thorough
@pytest.mark.parametrize("budget", BUDGETS)
def test_or_gate_marginals_match_known_values(budget):
    answer = OR_GATE.query(evidence={"D": True}, seed=1, budget=budget)
    assert [answer[node][True] for node in "ACD"] == pytest.approx([0.22727, 0.63636, 1], abs=0.004)


@pytest.mark.parametrize("states", [[1, 0], ["1", "0"]])
def test_states_are_matched_by_name(states):
    network = build_binary_network({"A": [0.4], "B": [0.9, 0.2]}, {"B": ["A"]}, states)
    assert network.query("A", {"B": states[0]}, seed=0)["A"][states[0]] == pytest.approx(0.75)


@pytest.mark.parametrize("budget", BUDGETS)
def test_impossible_evidence_raises_and_rare_evidence_succeeds(budget):
    with pytest.raises(jg.ModelError, match="evidence on A, B is impossible"):
        COPY.query(evidence={"A": False, "B": True}, seed=0, budget=budget)
    with pytest.raises(jg.ModelError, match="evidence on A, C is impossible"):
        build_binary_network({"A": [0.5], "B": [1, 0], "C": [1, 0], "D": [0.3]}, {"B": "A", "C": "B"}).query(
            "D", {"A": True, "C": False}, seed=0, budget=budget
        )
    rare = build_binary_network(
        {"A": [1e-6], "B": [1e-6], "C": [0.3], "D": [1, 1, 0, 0, 0, 0, 0, 0]}, {"D": list("ABC")}
    )
    answer = rare.query(evidence={"D": True}, seed=0, budget=budget)
    assert [answer[node][True] for node in "ABC"] == pytest.approx([1, 1, 0.3], abs=0.004)


def build_equality_ring(size):
    """Return a network with two feasible states, which have odds of 3 to 1 and differ at every node."""
    equality_factors = [([i, (i + step) % size], np.eye(2)) for i in range(size) for step in (1, 2)]
    return jg.Network.markov(dict.fromkeys(range(size), BOOLEAN_STATES), [*equality_factors, ([0], [3, 1])])


@pytest.mark.slow
def test_tempering_crosses_constraints_larger_than_a_block():
    answer = build_equality_ring(12).query(seed=0, budget=1, precision=0.004)
    assert "tempered" in answer.method
    assert_marginals_match(answer, dict.fromkeys(range(12), (0.75, 0.25)), 0.004)


@pytest.mark.thorough
def test_unsatisfiable_constraints_raise_with_node_names():
    inequality_factors = [([i, (i + 1) % 9], 1 - np.eye(2)) for i in range(9)]
    with pytest.raises(jg.ModelError, match="did not converge: no state of 0, 1, 2"):
        jg.Network.markov(dict.fromkeys(range(9), BOOLEAN_STATES), inequality_factors).query(seed=0, budget=1)


def build_complete_graph(size, unary_weights, pairwise_weights):
    factors = [([i], unary_weights) for i in range(size)] + [
        (edge, pairwise_weights) for edge in itertools.combinations(range(size), 2)
    ]
    return dict.fromkeys(range(size), range(len(unary_weights))), factors


@pytest.mark.slow
def test_greedy_initialization_detects_narrow_mode():
    """The state with every node at 1 has nearly all the mass, but a very small basin of attraction."""
    is_one = np.arange(4) == 1
    network = jg.Network.markov(
        *build_complete_graph(16, np.exp(-24.0 * is_one), np.exp(3.6 * np.outer(is_one, is_one)))
    )
    with pytest.raises(jg.ModelError, match="did not converge: the chains do not mix over 0, 1"):
        network.query(seed=0, budget=1)


@pytest.mark.thorough
def test_near_zero_leak_probability_gives_correct_marginal():
    roots = dict.fromkeys(range(8), (0.15,))
    network = build_binary_network(roots | {"E": [1] + [1e-9] * 255}, {"E": list(roots)})
    answer = network.query(0, {"E": True}, seed=0, budget=16, precision=0.003)
    assert_marginals_match(answer, {0: enumerate_marginals(network, {"E": [1, 0]})[0]}, 0.003)


@pytest.mark.thorough
def test_warmup_continues_while_all_chains_drift():
    """The replicas find the dominant state one at a time. Until all have found it, each chain leaves it too often."""
    table = np.ones((30, 30, 30))
    table[3, 4, 5] = 1000 * table.size
    network = jg.Network.markov(dict.fromkeys(range(3), range(30)), [([0, 1, 2], table)])
    assert_marginals_match(network.query(seed=0, budget=30), enumerate_marginals(network, {}))


@pytest.mark.thorough
@pytest.mark.parametrize("chains", [None, 2])
def test_non_target_nodes_must_mix(chains):
    states, factors = build_complete_graph(10, [1, np.exp(-8.8)], [[1, 1], [1, np.exp(2)]])
    network = jg.Network.markov(states | {"T": BOOLEAN_STATES}, [*factors, ([0, "T"], [[0.999, 0.001], [0.98, 0.02]])])
    answer = network.query("T", seed=0, budget=4, chains=chains)
    assert_marginals_match(answer, {"T": enumerate_marginals(network, {})["T"]})
    assert answer.draws.index.levshape[0] == (chains or 512)
    assert answer.chain_count == 512


def test_single_site_error_includes_unvisited_rare_state():
    network = build_binary_network({"A": [4e-4], "B": [1, 0]}, {"B": ["A"]})
    answer = network.query(seed=0, scan="systematic", draws=200)
    assert answer["A"][True] == 0 and answer.errors["A"][True] == pytest.approx(4e-4, rel=0.5)


def test_series_evidence_is_read_by_label():
    network = jg.Network({(0, 1): ["yes", "no"]}, {(0, 1): [0.5, 0.5]})
    answer = network.query((0, 1), {(0, 1): pd.Series({"no": 0.9, "yes": 0.1})}, seed=0)
    assert answer[0, 1]["yes"] == pytest.approx(0.1)


@st.composite
def draw_small_network(draw):
    """Draw a network with zero or near-zero entries, and soft and hard evidence for it."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    sizes = rng.integers(1, 4, 7)
    small_weight = draw(st.sampled_from([0, 1e-5]))
    parents = {i: rng.permutation(i)[: rng.integers(4)].tolist() for i in range(len(sizes))}
    tables = {}
    for node, node_parents in parents.items():
        weights = rng.exponential(size=sizes[[*node_parents, node]])
        weights[(rng.random(weights.shape) < 0.5) & (weights < weights.max(-1, keepdims=True))] = small_weight
        tables[node] = weights / weights.sum(-1, keepdims=True)
    evidence = {int(node): np.eye(sizes[node])[rng.integers(sizes[node])] for node in rng.permutation(7)[:2]}
    evidence[6] = rng.random(sizes[6])
    return jg.Network({i: range(size) for i, size in enumerate(sizes)}, tables, parents), evidence


@pytest.mark.thorough
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(draw_small_network(), st.sampled_from([1, 6, 2**24]))
def test_random_networks_match_enumeration(case, budget):
    network, evidence = case
    if enumerate_joint(network, evidence) is None:
        with pytest.raises(jg.ModelError, match="impossible"):
            network.query(evidence=evidence, seed=0, budget=budget)
    else:
        answer = network.query(evidence=evidence, seed=0, budget=budget, precision=0.002)
        assert_marginals_match(answer, enumerate_marginals(network, evidence), 0.002)


@pytest.mark.thorough
@pytest.mark.parametrize("budget", BUDGETS)
def test_joint_draws_have_the_joint_distribution(budget):
    draws = SPRINKLER.query(evidence={"W": {False: 0.2, True: 0.9}}, seed=0, chains=512, draws=300, budget=budget).draws
    actual = (
        draws.astype(bool)
        .value_counts(normalize=True)
        .reindex(itertools.product(BOOLEAN_STATES, repeat=4), fill_value=0)
    )
    expected = enumerate_joint(SPRINKLER, {"W": [0.9, 0.2]}).ravel()
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert np.array_equal(actual == 0, expected == 0)


@pytest.mark.thorough
@pytest.mark.parametrize("budget", BUDGETS)
def test_batch_with_missing_values_and_duplicate_rows(budget):
    frame = pd.DataFrame({"W": [True, None, True, True, np.nan], "S": [None, False, True, None, None]}, list("abcde"))
    answer = SPRINKLER.query(evidence=frame, seed=0, budget=budget, precision=0.002)
    for label, row in frame.iterrows():
        expected_marginals = enumerate_marginals(
            SPRINKLER, {node: np.equal(BOOLEAN_STATES, state) * 1.0 for node, state in row.dropna().items()}
        )
        for node, expected in expected_marginals.items():
            assert np.all(np.abs(answer[node].loc[label] - expected) <= 5 * answer.errors[node].loc[label] + 1e-6)
    assert answer.draws.loc["c"].S.astype(bool).all() and not answer.draws.loc["b"].S.astype(bool).any()
    assert answer.summary().probability["c", "R", True] == answer["R"].loc["c", True]
    with pytest.raises(jg.ModelError, match="in row 'second' on A, B is impossible"):
        COPY.query(evidence=pd.DataFrame({"A": [True, True], "B": [True, False]}, ["first", "second"]), seed=0)


def test_batch_larger_than_one_chunk():
    network = build_binary_network({"A": [0.3]} | {i: [0.7, 0.4] for i in range(9)}, dict.fromkeys(range(9), "A"))
    frame = pd.DataFrame(list(itertools.product(BOOLEAN_STATES, repeat=9))[:301])
    odds = 3 / 7 * np.where(frame, 7 / 4, 1 / 2).prod(1)
    np.testing.assert_allclose(network.query("A", frame, seed=0)["A"].iloc[:, 0], odds / (1 + odds), atol=1e-5)


@pytest.mark.thorough
def test_chromatic_gibbs_matches_exact_marginals_on_grid():
    network = build_ising_grid(8, coupling=0.6)
    answer = network.query(evidence={"(3, 3)": 1}, seed=0, budget=8)
    assert "Gibbs blocks" in answer.method
    assert_marginals_match(answer, compute_exact_marginals(network, {"(3, 3)": 1}))


@pytest.mark.thorough
def test_seed_is_reproducible_and_barren_nodes_are_pruned():
    asia = load_example_network("asia")
    first, repeated, other = (asia.query("lung", {"dysp": "yes"}, seed=seed, budget=1) for seed in (0, 0, 1))
    assert first["lung"] == repeated["lung"] != other["lung"]
    assert asia.query("lung", {"smoke": "yes"}, seed=0).method == "1 of 1 nodes drawn exactly"


def test_markov_blanket_lists_neighbors():
    assert SPRINKLER.markov_blanket("S") == ["C", "R", "W"] and SPRINKLER.markov_blanket("C") == ["S", "R"]


@pytest.mark.parametrize("scan", ["systematic", "random", {"C": 5, "S": 1, "R": 2}])
@pytest.mark.slow
def test_transition_matrix_preserves_posterior_and_matches_sampler(scan):
    matrix = SPRINKLER.transition_matrix({"W": True}, scan=scan)
    posterior = enumerate_joint(SPRINKLER, {"W": [1, 0]})[..., 0].ravel()
    flow = posterior[posterior > 0, None] * matrix.to_numpy()
    np.testing.assert_allclose(flow.sum(0), posterior[posterior > 0])
    np.testing.assert_allclose(flow.sum(1), posterior[posterior > 0])
    assert np.allclose(flow, flow.T) == (scan != "systematic")

    answer = SPRINKLER.query(list("CSR"), {"W": True}, seed=0, chains=20, draws=8000, scan=scan)
    states = matrix.index.get_indexer(pd.MultiIndex.from_frame(answer.draws.astype(bool))).reshape(20, -1)
    counts = np.histogram2d(states[:, :-1].ravel(), states[:, 1:].ravel(), np.arange(len(matrix) + 1))[0]
    # A sweep of a random scan is one update for each free node.
    expected = np.linalg.matrix_power(matrix, 1 if scan == "systematic" else 3)
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), expected, atol=0.025)


def test_pgmpy_tables_with_different_state_orders():
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork

    directed = DiscreteBayesianNetwork([("A", "B")])
    names = {"A": ["y", "x"], "B": list("pqr")}
    directed.add_cpds(
        TabularCPD("A", 2, [[0.4], [0.6]], state_names={"A": ["x", "y"]}),
        TabularCPD("B", 3, [[0.2, 0.9], [0.5, 0.1], [0.3, 0]], ["A"], [2], state_names=names),
    )
    assert jg.Network.from_pgmpy(directed).query("A", {"B": "p"}, seed=0)["A"]["x"] == pytest.approx(0.75)
    undirected = DiscreteMarkovNetwork([("A", "B")])
    undirected.add_factors(DiscreteFactor(["A", "B"], [2, 3], [1, 2, 3, 4, 5, 6], state_names=names))
    assert jg.Network.from_pgmpy(undirected).query("A", {"B": "p"}, seed=0)["A"]["x"] == pytest.approx(0.8)


def test_tables_are_copied():
    table = np.array([0.25, 0.75])
    network = jg.Network({"A": BOOLEAN_STATES}, {"A": table})
    table[:] = 0.5
    assert network.query(seed=0)["A"][True] == pytest.approx(0.25)


STATES_OF_28_NODES = dict.fromkeys(range(28), BOOLEAN_STATES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SPRINKLER.query("w", seed=0), "no node 'w'. Did you mean 'W'"),
        (lambda: SPRINKLER.query(evidence={"W": "wet"}, seed=0), "W has no state 'wet'. Its states are True, False"),
        (lambda: SPRINKLER.query(evidence={"W": [1, 2, 3]}, seed=0), "each of its 2 states"),
        (lambda: SPRINKLER.query(evidence={"W": {True: 1}}, seed=0), "each of its 2 states"),
        (lambda: SPRINKLER.query(evidence=["W"], seed=0), "must be a dict, or a data frame"),
        (lambda: SPRINKLER.query({"W": True}, seed=0), "Pass the evidence as evidence="),
        (lambda: SPRINKLER.query(evidence={"W": [1, [2, 3]]}, seed=0), "each of its 2 states"),
        (lambda: SPRINKLER.query(evidence=pd.DataFrame({"W": [[1, 2]]}), seed=0), "must be states or missing values"),
        (lambda: jg.Network({"A": {1, 2}}, {}), "distinct states"),
        (lambda: jg.Network({"A": BOOLEAN_STATES}, {"A": pd.Series([0.5, 0.5])}), "labels, which would be ignored"),
        (lambda: build_binary_network({"A": [0.5], "B": [0.5, 0.5]}, {"B": {"A"}}), "need an order"),
        (lambda: SPRINKLER.query(seed=0, budget=None), "budget must be .* not None"),
        (lambda: SPRINKLER.query(seed=0, precision=0), "precision must be"),
        (lambda: SPRINKLER.query(seed=0, draws=10**12), "Reduce chains= or draws="),
        (lambda: SPRINKLER.query(seed=0, scan={"C": 1}), "positive probability for S, R, W"),
        (lambda: build_binary_network({"A": [1, 0], "B": [1, 0]}, {"A": "B", "B": "A"}), "cycle: A -> B -> A"),
        (
            lambda: build_binary_network({"A": [0.5], "B": [0.5]}, {"B": "A"}),
            r"B has the shape \(2,\), but A, B need \(2, 2\)",
        ),
        (lambda: build_binary_network({"A": [1.5]}, {}), "negative, NaN or infinite"),
        (lambda: jg.Network({"A": BOOLEAN_STATES}, {"A": [0.5, 0.3]}), "table of A sums to 0.8"),
        (lambda: jg.Network({"A": BOOLEAN_STATES}, {}), "A has no table"),
        (lambda: jg.Network({"A": [1, 1]}, {}), "distinct states"),
        (
            lambda: jg.Network.markov(STATES_OF_28_NODES, [(STATES_OF_28_NODES, 1)]),
            "268,435,456 entries, but the limit is 67,108,864",
        ),
        (lambda: load_example_network("alarm").transition_matrix(), "more than 4,096 joint states"),
        (lambda: jg.Network.from_pgmpy("asia"), "not str"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(jg.ModelError, match=message):
        call()
