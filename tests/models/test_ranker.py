"""Tests of the ranker's components on minimal datasets."""

import pickle
import sys
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
from scipy import sparse

import bench.models
from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import build_training_data
from bench.data.text.tokenization import contains_topic
from bench.errors import BenchError
from bench.models.ranker import Ranker, compute_mrr
from bench.models.ranker.candidate_generators import compute_proposals, fit_mixture_weights
from bench.models.ranker.candidates import sample_candidate_ranks
from bench.models.ranker.counts import CountStatistics, TrainingMatrices
from bench.models.ranker.features import FeatureExtractor
from bench.models.ranker.folds import iter_folds
from bench.models.ranker.matrices import fit_ridge, fit_sparse_ridge
from bench.models.ranker.sparse_features import vectorize_queries
from bench.models.ranker.text import TextAnalyzer
from bench.models.ranker.topic_features import TopicFeatures
from bench.scoring.ranking import compute_ranking_scores
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    ELK,
    FOX,
    TOPICS,
    build_tiny_data,
    make_dialogue,
    make_query,
    train_tiny_model,
)


def compute_features(data, input_query):
    """Return a mapping from feature name to the value for each topic, for `input_query`."""
    analyzer = TextAnalyzer(data.topics, data.train.texts, "en")
    topic_features = TopicFeatures(data, analyzer, np.random.default_rng(0).normal(size=(len(data.topics), 16)))
    dialogue_mask = np.ones(len(data.train.dialogues), dtype=bool)
    counts = CountStatistics(TrainingMatrices(data.train, analyzer, topic_features), dialogue_mask)
    query_matrices, candidates = vectorize_queries([input_query], analyzer), np.arange(len(data.topics))[None]
    proposals = compute_proposals(query_matrices, counts, topic_features)
    features = FeatureExtractor(query_matrices, counts, topic_features, proposals, candidates).compute_all_features()
    return {name: values[0] for name, values in features.items()}


@pytest.mark.parametrize(
    ("language", "topics", "text", "expected"),
    [
        (
            "en",
            ["dog", "ice cream", "run", "cat", "ice hockey"],
            "Dogs ran for ice creams, not catnip or ice",
            [0, 1, 2],
        ),
        ("zh", ["爱情", "爱情片", "音乐", "情人"], "想看爱情片，音", [0, 1]),
    ],
)
def test_text_analyzer_mentions_match_contains_topic(language, topics, text, expected):
    assert TextAnalyzer(topics, [], language)(text).topics == expected
    assert [index for index, topic in enumerate(topics) if contains_topic(text, topic, language)] == expected


def test_text_analyzer_extracts_last_sentence_topics():
    assert TextAnalyzer(TOPICS, [], "en")("i have a cat . do you have a dog ?").last_sentence_topics == [DOG]


def test_fold_counts_exclude_held_out_dialogues():
    data = build_tiny_data([make_dialogue("ant", "bee")] * 7)
    folds = list(iter_folds(data, 3, np.random.default_rng(0)))
    assert sorted(np.concatenate([example_indices for example_indices, _ in folds])) == list(range(7))
    for example_indices, dialogue_mask in folds:
        assert np.flatnonzero(~dialogue_mask).tolist() == example_indices.tolist()


@pytest.mark.parametrize(("validation_persona", "expected"), [("new", True), ("p0", False)])
def test_folds_group_by_persona_only_if_validation_personas_are_unseen(validation_persona, expected):
    def build_persona_dialogue(name, sentences):
        return replace(
            make_dialogue("ant", "bee"), personas={"b": tuple(f"{name} {sentence}" for sentence in sentences)}
        )

    train_dialogues = [
        build_persona_dialogue(f"p{index}", sentences) for index in range(4) for sentences in ("abc", "cba", "ab")
    ]
    data = build_tiny_data(train_dialogues, [build_persona_dialogue(validation_persona, "abc")])
    folds = iter_folds(data, 4, np.random.default_rng(0))
    assert all(len(set(example_indices // 3)) == 1 for example_indices, _ in folds) == expected


def test_training_rows_do_not_leak_labels():
    """Each transition occurs once, so counts that included an example's transition would rank its label first."""
    topics = tuple(f"t{index}" for index in range(120))
    dialogues = tuple(make_dialogue(topics[index], topics[60 + index]) for index in range(60))
    data = build_training_data(Corpus("en", topics, dialogues, dialogues[:2], ()), "no-target", 7, True)
    model = train_tiny_model(Ranker, data, candidates=120, negatives=119)
    assert model.build_topic_stage(data).columns["is_label"][:, :10].mean() < 0.01
    top_candidates = model.encode([example.query for example in data.train.topic_examples])["topics"][:, :10]
    assert (top_candidates == np.arange(60, 120)[:, None]).any(1).all()


def test_candidate_sample_retains_labels_and_top_ranks_with_importance_weights():
    is_label = np.zeros((3, 50), dtype=bool)
    is_label[[0, 1, 1], [0, 20, 49]] = True
    ranks, log_weights = sample_candidate_ranks(is_label, 9, np.random.default_rng(0))
    assert ranks.shape == (3, 10)
    assert (ranks[:, :4] == np.arange(4)).all()
    assert {20, 49} <= set(ranks[1])
    assert not log_weights[np.take_along_axis(is_label, ranks, 1)].any()
    np.testing.assert_allclose(np.exp(log_weights).sum(1), 50, rtol=1e-5)


def test_mixture_weights_match_smoothed_label_frequencies():
    label_probabilities = np.array([[1.0, 0, 0]] * 70 + [[0, 1.0, 0]] * 24)
    np.testing.assert_allclose(fit_mixture_weights(label_probabilities), [0.72, 0.26, 0.02], rtol=1e-5)


def test_sparse_ridge_matches_dense_ridge():
    inputs, targets = np.random.default_rng(0).normal(size=(2, 40, 4)).astype(np.float32)
    actual = fit_sparse_ridge(sparse.csr_array(inputs), targets, 3)
    np.testing.assert_allclose(actual, fit_ridge(inputs, targets, 3), atol=1e-4)


@pytest.mark.parametrize(("target", "expected"), [(DOG, BEE), (ELK, CAT)])
def test_bridge_feature_is_highest_for_intermediate_topic(target, expected):
    data = build_tiny_data([make_dialogue(*pair.split()) for pair in ("ant bee", "ant cat", "bee dog", "cat elk")] * 3)
    assert compute_features(data, make_query([ANT], target=[target]))["bridge"].argmax() == expected


def test_transition_counts_skip_rejected_topic():
    turns = (
        Turn("a", "ant", ("ant",)),
        Turn("b", "bee", ("bee",), labels=("bee",)),
        Turn("a", "cat", ("cat",), rejected=("bee",)),
        Turn("b", "dog", ("dog",), labels=("dog",)),
    )
    transition_counts = compute_features(build_tiny_data([Dialogue("d", turns)]), make_query([ANT]))["steps"]
    assert np.flatnonzero(transition_counts).tolist() == [BEE, CAT]


def test_graph_features_cover_two_undirected_hops():
    data = build_tiny_data(
        [make_dialogue("dog", "elk")], edges=[("bee", "ant", 1), ("ant", "hill", 1), ("fox", "hill", 1)]
    )
    features = compute_features(data, make_query([ANT]))
    assert np.flatnonzero(features["edge_latest"]).tolist() == [BEE]
    assert np.flatnonzero(features["edge2"]).tolist() == [ANT, FOX]


def test_persona_disclosure_counts_only_speaker_mentions():
    input_query = replace(make_query([], [], texts=["my cats", "an elk"]), personas=("a cat and a dog", "an elk"))
    input_query = replace(input_query, history=(replace(input_query.history[0], speaker="b"), input_query.history[1]))
    features = compute_features(build_tiny_data([make_dialogue("ant", "bee")]), input_query)
    np.testing.assert_allclose(features["sentence_disclosed"], [-1, -1, 0.5, 0.5, 0, -1], atol=1e-6)
    assert np.flatnonzero(features["in_unused"]).tolist() == [DOG, ELK]


def test_trees_and_network_learn_keyword_dependent_label():
    """The label is the target after `now` and the last topic after `later`, which no fixed mixture can represent."""

    def build_keyword_dialogue(keyword, last_topic, target):
        first_turn, second_turn = make_dialogue(last_topic, target if keyword == "now" else last_topic, [target]).turns
        return Dialogue("d", (replace(first_turn, text=f"{keyword} {last_topic}"), second_turn))

    topic_pairs = [(last_topic, target) for last_topic in TOPICS for target in TOPICS if last_topic != target]
    data = build_tiny_data(
        [build_keyword_dialogue(keyword, *pair) for pair in topic_pairs for keyword in ("now", "later")] * 4
    )
    model = train_tiny_model(Ranker, data, trees=50, epochs=8, batch_size=16)
    candidate_rows = model.encode([example.query for example in data.valid.topic_examples])
    labels = [example.labels[0] for example in data.valid.topic_examples]

    def compute_accuracy(scores):
        return np.mean(candidate_rows["topics"][np.arange(len(labels)), scores.argmax(1)] == labels)

    assert compute_accuracy(candidate_rows["base"]) < 0.7
    assert compute_accuracy(model.trees(candidate_rows)) > 0.95
    assert compute_accuracy(model._compute_network_scores(candidate_rows)) > 0.95
    assert [epoch.steps for epoch in model.curve if epoch.stage == "topic"] == [25, 50]
    assert model.curve[-1].score == 1


@pytest.mark.parametrize(
    ("limits", "expected"), [({}, True), ({"trees": 30}, False), ({"epochs": 1}, False), ({"max_steps": 1}, False)]
)
def test_convergence_requires_early_stopping_of_both_learners(limits, expected):
    data = build_tiny_data([make_dialogue("ant", "bee"), make_dialogue("cat", "dog")] * 4)
    model = train_tiny_model(Ranker, data, **{"trees": 0, "epochs": 0, "max_steps": 0, "patience": 2} | limits)
    assert model.converged == expected


def test_mrr_averages_over_all_validation_labels():
    data = build_tiny_data([make_dialogue("ant", "bee cat"), make_dialogue("ant", "dog")])
    valid_rows = {"is_label": np.array([[True, False, True], [False, False, False]])}
    actual = compute_mrr(np.array([[1.0, 3.0, 2.0], [1.0, 2.0, 3.0]]), valid_rows, data)
    assert actual == pytest.approx((1 / 3 + 1 / 2) / 3)


@pytest.mark.parametrize("tree_weight", [0, 0.2, 1])
def test_candidate_scores_are_weighted_mean_of_both_learners(tree_weight):
    data = build_tiny_data([make_dialogue("ant", "bee"), make_dialogue("cat", "dog")] * 4)
    model, queries = train_tiny_model(Ranker, data, tree_weight=tree_weight), [make_query([ANT])]
    rows = model.encode(queries)
    expected = tree_weight * model.trees(rows) + (1 - tree_weight) * model._compute_network_scores(rows)
    np.testing.assert_allclose(np.take_along_axis(model.predict(queries).scores, rows["topics"], 1), expected, 1e-5)


def test_non_candidates_rank_below_candidates_in_mixture_order():
    data = build_tiny_data(
        [make_dialogue("ant", "bee")] * 9 + [make_dialogue("ant", "cat")] * 6 + [make_dialogue("ant", "fox")] * 3
    )
    model = train_tiny_model(Ranker, data, candidates=3)
    prediction = model.predict([make_query([ANT])])
    ranking = np.argsort(-compute_ranking_scores(prediction)[0]).tolist()
    assert np.flatnonzero(prediction.allowed[0]).tolist() == sorted(ranking[:3]) == [ANT, BEE, CAT]
    assert ranking.index(FOX) < ranking.index(ELK)
    assert model.weights == []


@pytest.fixture(scope="module")
def single_dialogue_model():
    return train_tiny_model(Ranker, build_tiny_data([make_dialogue("ant", "bee")]))


def test_scores_are_finite_with_single_training_dialogue(single_dialogue_model):
    assert np.isfinite(single_dialogue_model.predict([make_query([ANT])]).scores).all()


def test_training_raises_error_if_no_candidate_is_label():
    with pytest.raises(BenchError, match="Raise `candidates`"):
        train_tiny_model(Ranker, build_tiny_data([make_dialogue("ant bee", "fox")]), candidates=2)


def simulate_missing_openmp(monkeypatch, module_directory):
    """Make later imports of LightGBM raise the `OSError` that occurs on macOS without libomp."""
    (module_directory / "lightgbm.py").write_text("raise OSError('Library not loaded: libomp.dylib\\n  Reason: tried')")
    monkeypatch.syspath_prepend(module_directory)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)


def test_metadata_is_available_without_openmp(monkeypatch, tmp_path):
    simulate_missing_openmp(monkeypatch, tmp_path)
    # Restore the attribute on teardown, because the import below rebinds it.
    monkeypatch.setattr(bench.models, "ranker", bench.models.ranker)
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("bench.models.ranker")]:
            del sys.modules[name]
        assert import_module("bench.models.ranker").Ranker.build_metadata().title == "Ranker"


def test_training_without_openmp_suggests_installing_libomp(monkeypatch, tmp_path):
    simulate_missing_openmp(monkeypatch, tmp_path)
    with pytest.raises(BenchError, match=r"libomp\.dylib.*brew install libomp"):
        train_tiny_model(Ranker, build_tiny_data([make_dialogue("ant", "bee")]))


def test_unpickling_without_openmp_suggests_installing_libomp(single_dialogue_model, monkeypatch, tmp_path):
    pickled_model = pickle.dumps(single_dialogue_model)
    simulate_missing_openmp(monkeypatch, tmp_path)
    with pytest.raises(BenchError, match="brew install libomp"):
        pickle.loads(pickled_model)
