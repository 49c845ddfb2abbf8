from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.errors import BenchError
from bench.models.ckc import CKC
from bench.models.ckc.graph import NeighbourhoodColumn, PhraseFinder, sum_along_edges, sum_by_scattering
from bench.nn.batching import make_batch
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    ELK,
    FOX,
    build_tiny_data,
    make_dialogue,
    make_query,
    predict_allowed_topics,
    predict_scores,
    train_tiny_model,
)

EDGES = [("ant", "bee", 1), ("bee", "cat", 2), ("cat", "dog", 1), ("ant hill", "ant", 1), ("ant", "elk", 0.5)]
DATA = build_tiny_data(
    [make_dialogue("ant", "bee"), make_dialogue("ant", "fox"), make_dialogue("dog", "cat fox")], edges=EDGES
)


def train_ckc(task="topic", **overrides):
    return train_tiny_model(CKC, DATA, task, epochs=1, reply_epochs=1, **overrides)


@pytest.fixture(scope="module")
def models_by_concepts():
    """A model for each value of the `concepts` setting."""
    return {concepts: train_ckc(concepts=concepts) for concepts in (True, False)}


@pytest.fixture(scope="module")
def model(models_by_concepts):
    return models_by_concepts[True]


def perturb_embedding(model, topic):
    """Return a copy of `model` with 1 added to the word embedding of `topic`."""
    perturbed_model = deepcopy(model)
    perturbed_model.network.word_embeddings.data[model.vocabulary.topic_token[topic]] += 1
    return perturbed_model


def test_mask_uses_undirected_graph_instead_of_dialogue_transitions(model):
    assert predict_allowed_topics(model, [ANT]) == {ANT, BEE}
    assert predict_allowed_topics(model, [BEE]) == {ANT, BEE, CAT}
    assert predict_allowed_topics(model, [FOX], target=[DOG]) == {FOX, DOG}
    assert len(predict_allowed_topics(model, [])) == 6


def test_zero_min_edge_weight_includes_low_weight_edges():
    assert predict_allowed_topics(train_ckc(least_weight=0), [ANT]) == {ANT, BEE, ELK}


def test_training_excludes_examples_with_only_masked_labels(model):
    labels = model.encode_examples(DATA.train.examples, DATA)["labels"]
    assert labels.to_padded_tensor().tolist() == [[BEE, -1], [CAT, FOX]]


def test_graph_layer_on_subgraph_matches_library_layer_on_full_graph(model):
    layer, embeddings, graph = model.network.graph_layer, model.network.word_embeddings, model.graph
    node_ids = [ELK, CAT, ANT, 6]
    node_vectors = torch.stack([embeddings[tokens[tokens >= 0]].mean(0) for tokens in graph.tokens.to_padded_tensor()])
    edges = torch.from_numpy(np.stack(graph.adjacency.nonzero())).long()
    expected = layer.gated_convolution(node_vectors, edges)[node_ids]
    batch = make_batch({"nodes": NeighbourhoodColumn(graph, selected=[node_ids])}, np.arange(1), "cpu")
    actual = layer(embeddings, batch, "nodes")[1][batch["nodes_selected"][0]]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(states.sum(), embeddings)[0] for states in (actual, expected)))


@pytest.mark.parametrize(("topic", "affects_scores"), [(BEE, True), (CAT, False)])
def test_scores_depend_on_one_hop_but_not_two_hop_neighbours(models_by_concepts, topic, affects_scores):
    model = models_by_concepts[False]
    original_scores = predict_scores(model, [ANT])
    perturbed_scores = predict_scores(perturb_embedding(model, topic), [ANT])
    assert np.array_equal(perturbed_scores, original_scores) != affects_scores


@pytest.mark.parametrize("concepts", [True, False])
def test_concepts_setting_adds_neighbours_of_mentioned_nodes(models_by_concepts, concepts):
    model = models_by_concepts[concepts]
    original_scores = predict_scores(model, [ANT], texts=["a dog"])
    perturbed_scores = predict_scores(perturb_embedding(model, CAT), [ANT], texts=["a dog"])
    assert np.array_equal(perturbed_scores, original_scores) != concepts


def test_scores_depend_only_on_last_two_utterances(model):
    turn_topics = [], [ANT], []
    expected = predict_scores(model, *turn_topics, texts=["dog", "hello", "there"])
    np.testing.assert_array_equal(predict_scores(model, *turn_topics, texts=["cat", "hello", "there"]), expected)
    assert not np.allclose(predict_scores(model, *turn_topics, texts=["dog", "goodbye", "there"]), expected)


def test_phrase_finder_prefers_longest_match():
    assert PhraseFinder(["ant", "ant hill", "hill"], range(3), "en")("An ant hill, an ant, a chill") == [1, 0]


@pytest.mark.parametrize("keyword_weight", [0, 0.01])
def test_predicted_topics_affect_reply_scores_through_keyword_weight(keyword_weight):
    model = train_ckc("reply", keyword_weight=keyword_weight)
    bee_scores, dog_scores = (
        model.score_replies([make_query([ANT])], [[topic]], [["a bee", "no"]])[0] for topic in (BEE, DOG)
    )
    assert (bee_scores[0] != dog_scores[0]) == bool(keyword_weight)
    assert bee_scores[1] == dog_scores[1], "a reply without keywords has no keyword score"


def test_training_rejects_dataset_without_graph():
    with pytest.raises(BenchError, match="commonsense graph"):
        train_tiny_model(CKC, replace(DATA, graph=None))


@pytest.mark.parametrize("sum_vectors", [sum_along_edges, sum_by_scattering])
def test_edge_sums_match_adjacency_product(sum_vectors):
    vectors = torch.randn(3, 2, requires_grad=True)
    edges = torch.tensor([[1, 2, 1, -1, -1], [0, 0, 2, -1, -1]])
    adjacency = torch.tensor([[0.0, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]])
    results = [
        (sums, torch.autograd.grad(sums.sin().sum(), vectors))
        for sums in (sum_vectors(vectors, edges, 4), adjacency @ vectors)
    ]
    torch.testing.assert_close(*results)
