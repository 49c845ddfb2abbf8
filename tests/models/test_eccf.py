from copy import deepcopy
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch

from bench.data.examples import Example, Query, Split, TrainingData
from bench.data.graphs import build_graph
from bench.errors import BenchError
from bench.models.eccf import ECCF
from bench.models.eccf.graph import (
    COMMONSENSE,
    CONTEXT,
    FLOWS_FROM,
    FLOWS_TO,
    SELF,
    EnhancedGraph,
    estimate_alignment,
)
from bench.models.eccf.network import ECCFNetwork, RelationAttention
from bench.testing import ModelFixture

TOPICS = ("ant", "bee", "cow", "dog", "elk", "fox")
ANT, BEE, COW, DOG, ELK, FOX, FARM = range(7)


def make_query(*current_topics, target=()):
    return Query("q", "a", (), (current_topics,), target=target)


def make_split(*transitions):
    """Return a split with one example per transition, which lists the current topics and then the label."""
    return Split([], [Example(make_query(*topics), (label,), None, 0, 0) for *topics, label in transitions])


def build_enhanced_graph(flows_per_topic=5, subgraph_size=10):
    edges = [("ant", "IsA", "bee", 1), ("ant", "Near", "bee", 1), ("bee", "Near", "fox", 1), ("ant", "Near", "farm", 1)]
    train = make_split((ANT, COW), (ANT, COW), (ANT, COW), (ANT, DOG), (ELK, DOG), (ELK, DOG), (ELK, FOX), (ELK, FOX))
    data = TrainingData("en", TOPICS, build_graph("small", TOPICS, edges), train, make_split(*[(BEE, ELK)] * 5))
    return EnhancedGraph(data, flows_per_topic, subgraph_size)


def get_type_weights(graph, source, destination):
    """Return the nonzero weight of each type of the edge from `source` to `destination`, or {} if there is no edge."""
    indices = np.flatnonzero(graph.edge_keys == source * len(graph.nodes) + destination)
    if not len(indices):
        return {}
    category = graph.edge_categories[indices.item()]
    return {edge_type: weight for edge_type, weight in enumerate(graph.type_weights[category]) if weight}


def get_candidates(graph, current_topic):
    nodes, one_hop_count = graph.extract_subgraph(make_query(current_topic))
    return {node for node in nodes[:one_hop_count] if node < len(TOPICS)}


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(ECCF)


@pytest.fixture(scope="module")
def model(fixture):
    return fixture.get_trained_model("reply")


def test_flow_edges_require_repeated_training_transitions():
    graph = build_enhanced_graph()
    assert get_type_weights(graph, ANT, COW) == {FLOWS_TO: 1}
    assert get_type_weights(graph, COW, ANT) == {FLOWS_FROM: 1}
    assert not get_type_weights(graph, ANT, DOG), "the transition occurs only once"
    assert not get_type_weights(graph, BEE, ELK), "the transition occurs only in the validation split"


def test_flow_edges_select_best_aligned_successors():
    # DOG and FOX both follow ELK twice, but DOG is partly aligned with the null topic.
    assert get_candidates(build_enhanced_graph(flows_per_topic=1), ELK) == {ELK, FOX}


def test_alignment_assigns_label_to_predictive_topic():
    examples = make_split((ANT, BEE, COW), (ANT, BEE, DOG), (ANT, COW), (BEE, DOG)).examples
    alignment = estimate_alignment(examples, 6).toarray()
    assert alignment[ANT, COW] > 0.9
    assert alignment[BEE, DOG] > 0.9
    np.testing.assert_allclose(alignment.sum(1), [1, 1, 0, 0, 0, 0, 1])


def test_parallel_edges_average_relation_types_in_both_directions():
    graph = build_enhanced_graph()
    assert get_type_weights(graph, ANT, BEE) == {COMMONSENSE: 0.5, COMMONSENSE + 2: 0.5}
    assert get_type_weights(graph, BEE, ANT) == {COMMONSENSE + 1: 0.5, COMMONSENSE + 3: 0.5}


def test_flow_edges_only_add_candidates():
    base_graph, flow_graph = build_enhanced_graph(flows_per_topic=0), build_enhanced_graph()
    assert all(get_candidates(base_graph, topic) <= get_candidates(flow_graph, topic) for topic in range(6))
    assert get_candidates(base_graph, ANT) == {ANT, BEE}
    assert get_candidates(flow_graph, ANT) == {ANT, BEE, COW}


def test_subgraph_orders_nodes_by_target_then_distance_then_frequency():
    query = make_query(ANT, target=(ELK,))
    assert build_enhanced_graph().extract_subgraph(query) == ([ELK, ANT, COW, BEE, FARM, FOX], 5)
    assert build_enhanced_graph(subgraph_size=3).extract_subgraph(query) == ([ELK, ANT, COW], 3)


@pytest.mark.parametrize("subgraph_size", [2, 3, 5, 9, 40])
def test_nearest_nodes_match_breadth_first_search(subgraph_size):
    names = [*TOPICS, *(f"word {index:02}" for index in range(20))]
    pairs = np.random.default_rng(subgraph_size).integers([len(TOPICS), len(names)], size=(25, 2)).tolist()
    input_graph = build_graph("random", TOPICS, [(names[head], "Near", names[tail], 1) for head, tail in pairs])
    data = TrainingData("en", TOPICS, input_graph, make_split((ANT, ANT), (ANT, ANT)), make_split())
    graph = EnhancedGraph(data, 5, subgraph_size)
    reference_graph = nx.empty_graph(len(input_graph.nodes))
    reference_graph.add_edges_from(zip(input_graph.heads.tolist(), input_graph.tails.tolist(), strict=True))
    for topic, nearest_nodes in enumerate(graph.nearest_nodes):
        distances = nx.single_source_shortest_path_length(reference_graph, topic, 2)
        sorted_nodes = sorted((distance, node) for node, distance in distances.items())
        expected = [(distance, input_graph.nodes[node]) for distance, node in sorted_nodes[:subgraph_size]]
        assert [(distance, graph.nodes[node]) for distance, _, node in nearest_nodes.tolist()] == expected


def test_extra_topics_become_candidates_without_evicting_nodes():
    assert build_enhanced_graph(subgraph_size=2).extract_subgraph(make_query(ANT), [DOG]) == ([ANT, COW, DOG], 3)
    assert build_enhanced_graph().extract_subgraph(make_query(COW), [FARM]) == ([COW, ANT, FARM, BEE], 3)


def test_edges_connect_only_nodes_of_same_example():
    graph = build_enhanced_graph()
    settings = ECCF.build_settings("quick", {})
    vectors = torch.zeros(len(graph.nodes), settings.node_width)
    network = ECCFNetwork(settings, vectors, vectors, graph, torch.zeros(len(TOPICS)))
    categories = network.find_edge_categories(torch.tensor([[-1] * 4, [COW, ANT, BEE, FARM]]))
    assert categories[0, 0].tolist() == [0, -1, -1, -1, -1]
    actual = {
        (source, destination): graph.type_weights[categories[1, destination, source]].argmax()
        for destination, source in (categories[1] >= 0).nonzero().tolist()
    }
    context_edges = {pair: CONTEXT for node in range(5) for pair in ((0, node), (node, 0))}
    relation_edges = {(2, 1): FLOWS_TO, (1, 2): FLOWS_FROM, (2, 3): 4, (3, 2): 5, (2, 4): 6, (4, 2): 7}
    assert actual == context_edges | relation_edges | {(node, node): SELF for node in range(1, 5)}


def test_relation_attention_depends_only_on_incoming_edge_types_and_neighbours():
    torch.manual_seed(0)
    layer, states = RelationAttention(8, 2, 2, 0.0), torch.randn(1, 3, 8)
    categories = torch.tensor([[[0, 0, -1], [-1, 0, -1], [-1, -1, 0]]])
    changed_categories = torch.tensor([[[0, 1, -1], [-1, 0, -1], [-1, -1, 0]]])
    original_output = layer(states, categories, torch.eye(2))
    changed_type_output = layer(states, changed_categories, torch.eye(2))
    changed_state_output = layer(states * torch.tensor([[1], [1], [-1]]), categories, torch.eye(2))
    assert (changed_type_output != original_output)[0].any(1).tolist() == [True, False, False]
    assert (changed_state_output != original_output)[0].any(1).tolist() == [False, False, True]


def test_scores_are_invariant_to_node_order(fixture, model):
    batch = next(model.iter_batches(model.encode(fixture.build_queries()[:1])))
    groups = batch["nodes"].tensor_split([batch["one_hop_counts"].item()], dim=1)
    reordered_nodes = torch.cat([group.flip(1) for group in groups], 1)
    assert not reordered_nodes.equal(batch["nodes"])
    torch.testing.assert_close(model.network(batch | {"nodes": reordered_nodes}).scores, model.network(batch).scores)


def test_mask_allows_only_target_without_current_topics(model):
    assert np.flatnonzero(model.predict([make_query(target=(7,))]).allowed[0]).tolist() == [7]


def test_masked_topics_are_scored_by_label_count(fixture, model):
    scores = model.predict([make_query(target=(7,))]).scores[0]
    np.testing.assert_array_equal(np.delete(scores, 7), np.delete(fixture.build_training_data().label_counts, 7))


def test_saturated_copy_gate_copies_only_subgraph_nodes(fixture, model):
    model, query = deepcopy(model), fixture.build_queries()[0]
    model.replier.gate.bias.data.fill_(60)
    queries = [query, replace(query, turn_topics=(), target=())]
    decoder_state = model.start(next(model.iter_batches(model.encode_reply(queries, [[], []]))))
    states = decoder_state.consume_tokens(torch.zeros(2, 1, dtype=torch.long))
    probabilities = decoder_state.compute_logits(states)[:, 0].exp()
    node_names = [model.graph.nodes[node] for node in model.graph.extract_subgraph(query)[0]]
    expected = {token_ids[0] for token_ids in model.vocabulary.encode_texts(node_names) if len(token_ids) == 1}
    assert set(torch.where(probabilities[0] > 1e-12)[0].tolist()) == expected
    torch.testing.assert_close(
        probabilities.sum(1), torch.ones(2), msg="the copy gate must be 0 for an example without copyable nodes"
    )


def test_reply_loss_depends_on_conditioning_topic(fixture, model):
    query = fixture.build_queries()[0]
    topics = [[node] for node in model.graph.extract_subgraph(query)[0][:2]]
    first_loss, second_loss = model.reply_losses([query] * 2, topics, [fixture.corpus.topics[topics[0][0]]] * 2)
    assert first_loss != pytest.approx(second_loss, abs=1e-4)


@pytest.fixture(scope="module")
def external_topics(fixture, model):
    """Two topics that are not in the subgraph of the first query."""
    subgraph_nodes = model.graph.extract_subgraph(fixture.build_queries()[0])[0]
    return sorted(set(range(len(fixture.corpus.topics))) - set(subgraph_nodes))[:2]


def test_decoder_copies_conditioning_topic_outside_subgraph(fixture, model, external_topics):
    model = deepcopy(model)
    model.replier.gate.bias.data.fill_(60)
    model.replier.topic_bonus.bonus.bias.data.fill_(60)
    replies = model.generate(fixture.build_queries()[:1] * 2, [[topic] for topic in external_topics])
    assert [reply.split()[0] for reply in replies] == [fixture.corpus.topics[topic] for topic in external_topics]


def test_conditioning_topic_outside_subgraph_does_not_leak_into_topic_scores(fixture, model, external_topics):
    columns = model.encode_reply(fixture.build_queries()[:1] * 2, [[topic] for topic in external_topics])
    batch = next(model.iter_batches(columns))
    torch.testing.assert_close(*model.network.score_topics(model.start(batch).encoded, batch).scores)


def test_settings_reject_width_not_divisible_by_heads():
    with pytest.raises(BenchError, match="multiple of heads"):
        ECCF.build_settings("paper", {"heads": 3})
