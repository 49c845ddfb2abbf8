import pickle

import numpy as np
import pytest

from bench.models.ckc import CKC
from bench.models.pmi import PMI
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    ELK,
    TOPICS,
    build_tiny_data,
    make_dialogue,
    make_query,
    train_tiny_model,
)

TRANSITIONS = list(zip(TOPICS, TOPICS[1:] + TOPICS[:1], strict=True))
DATA = build_tiny_data([make_dialogue(*pair) for pair in TRANSITIONS], edges=[(*pair, 1) for pair in TRANSITIONS])
QUERIES = [example.query for example in DATA.train.examples]
REPLIES = [example.reply for example in DATA.train.examples]


@pytest.fixture(scope="module", params=[PMI, CKC])
def model(request):
    return train_tiny_model(
        request.param, DATA, "reply", epochs=1, reply_epochs=25, patience=25, reply_learning_rate=0.02
    )


@pytest.fixture(scope="module")
def predicted_topics(model):
    return model.predict_reply_topics(QUERIES, DATA)


def test_retriever_learns_reply_for_each_context(model, predicted_topics):
    assert model.generate(QUERIES, predicted_topics) == REPLIES


def test_score_replies_ranks_reference_first(model, predicted_topics):
    scores = model.score_replies(QUERIES, predicted_topics, [REPLIES] * 6)
    assert scores.argmax(1).tolist() == list(range(6))


def test_candidate_score_is_independent_of_other_candidates(model, predicted_topics):
    expected = model.score_replies(QUERIES, predicted_topics, [REPLIES] * 6)[0, 2]
    restored_model = pickle.loads(pickle.dumps(model))
    candidates = ["a much longer text than any", REPLIES[2]]
    actual = restored_model.score_replies(QUERIES[:1], predicted_topics[:1], [candidates])[0, 1]
    assert actual == pytest.approx(expected, abs=1e-4)


def test_pickled_retriever_excludes_candidate_texts(model):
    model.score_replies(QUERIES[:1], [[ANT]], [["a test reference"]])
    assert b"a test reference" not in pickle.dumps(model)


def test_reply_scores_depend_only_on_top_three_topics(model):
    rankings = [[ANT, BEE, CAT, DOG], [ANT, BEE, CAT, ELK], [ANT, BEE, ELK, DOG]]
    original_scores, changed_fourth_scores, changed_third_scores = (
        model.score_replies([make_query([ANT])], [topics], [REPLIES]) for topics in rankings
    )
    np.testing.assert_array_equal(changed_fourth_scores, original_scores)
    assert not np.array_equal(changed_third_scores, original_scores)


def test_pool_contains_most_frequent_training_replies():
    data = build_tiny_data(
        [make_dialogue("ant", "bee"), *[make_dialogue("ant", "cat")] * 2], [make_dialogue("ant", "dog")] * 3
    )
    model = train_tiny_model(PMI, data, "reply", reply_epochs=1, pool=1)
    assert model.generate([make_query([ANT])], [[BEE]]) == ["cat"]
