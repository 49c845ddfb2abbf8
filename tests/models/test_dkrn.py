from copy import deepcopy

import numpy as np
import pytest
import torch

from bench.models.dkrn import DKRN
from bench.scoring.ranking import compute_ranking_scores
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

DATA = build_tiny_data(
    [make_dialogue("ant", "bee"), make_dialogue("ant", "cat"), make_dialogue("dog", "dog")],
    [make_dialogue("ant", "elk")],
)


@pytest.fixture(scope="module")
def model():
    return train_tiny_model(DKRN, DATA, epochs=1)


def test_routed_topics_outrank_masked_topics_regardless_of_logits(model):
    model = deepcopy(model)
    model.network.output[-1].bias.data[[BEE, CAT]] = -1e4
    assert set(np.argsort(-compute_ranking_scores(model.predict([make_query([ANT])]))[0])[:2]) == {BEE, CAT}


def test_mask_uses_only_directed_training_transitions(model):
    assert predict_allowed_topics(model, [ANT]) == {BEE, CAT}
    assert predict_allowed_topics(model, [BEE], [DOG]) == {DOG}


@pytest.mark.parametrize("target", [[], [FOX]])
def test_topic_without_transitions_allows_all_topics(model, target):
    assert len(predict_allowed_topics(model, [BEE], target=target)) == 6


def test_mask_allows_target(model):
    assert predict_allowed_topics(model, [ANT], target=[FOX]) == {BEE, CAT, FOX}


def test_target_bonus_is_added_only_to_target_score(model):
    model = deepcopy(model)
    model.network.routing.bonus.bonus.bias.data.fill_(3)
    actual = predict_scores(model, [ANT], target=[FOX]) - predict_scores(model, [ANT])
    np.testing.assert_allclose(actual, [0, 0, 0, 0, 0, 3], atol=1e-5)


def test_scores_depend_only_on_ordered_current_topics(model):
    expected = predict_scores(model, [ANT], [DOG])
    np.testing.assert_array_equal(predict_scores(model, [ELK], [ANT], [DOG], texts=["fox"] * 3), expected)
    assert not np.allclose(predict_scores(model, [DOG], [ANT]), expected)


def test_loss_is_binary_cross_entropy_over_unmasked_topics(model):
    batch = next(model.iter_batches(model.encode_examples(DATA.train.examples[:1], DATA)))
    probabilities = model.network(batch).scores[0].sigmoid()
    expected = -(probabilities[BEE].log() + (1 - probabilities[CAT]).log()) / 6
    torch.testing.assert_close(model.loss(batch), expected)
