import math
from copy import deepcopy

import numpy as np
import pytest
import torch

from bench.models._keyword_guided import compute_closeness_mask
from bench.models.kernel import Kernel
from bench.models.pmi import PMI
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

DIALOGUES = [
    make_dialogue("ant", "bee"),
    make_dialogue("ant", "cat"),
    make_dialogue("dog", "cat"),
    make_dialogue("dog elk", "cat"),
]


@pytest.fixture(scope="module")
def pmi_model():
    return train_tiny_model(PMI, build_tiny_data(DIALOGUES))


@pytest.fixture(scope="module")
def kernel_model():
    return train_tiny_model(Kernel, build_tiny_data(DIALOGUES), epochs=1)


def test_pmi_matches_smoothed_formula_for_seen_and_unseen_pairs(pmi_model):
    # CAT follows ANT once, DOG twice and ELK once. Smoothing by 0.5 for each of 6 topics adds 3 to each denominator.
    actual = predict_scores(pmi_model, [ANT, DOG], [DOG])
    assert actual[CAT] == pytest.approx(math.log(1.5 / 8) + 2 * math.log(2.5 / 8))
    assert actual[BEE] == pytest.approx(math.log(1.5 / 5) + 2 * math.log(0.5 / 5))
    assert actual[FOX] == pytest.approx(3 * math.log(0.5 / 4))


def test_pmi_ranks_rarer_topic_higher_at_equal_transition_count(pmi_model):
    scores = predict_scores(pmi_model, [ANT])
    assert scores[BEE] > scores[CAT]


@pytest.mark.parametrize("fixture_name", ["pmi_model", "kernel_model"])
def test_scores_depend_only_on_current_topics(fixture_name, request):
    model = request.getfixturevalue(fixture_name)
    expected = predict_scores(model, [ANT], [DOG])
    equivalent_queries = [
        make_query([DOG], [ANT]),
        make_query([ANT], [DOG], texts=["fox", "elk"]),
        make_query([ELK], [ANT], [DOG]),
    ]
    *actual, superset_scores = model.predict([*equivalent_queries, make_query([ANT, BEE, CAT], [DOG, ELK])]).scores
    np.testing.assert_allclose(actual, [expected] * 3, atol=1e-5)
    assert not np.allclose(superset_scores, expected)
    assert np.ptp(predict_scores(model, [])) == 0


def test_kernel_has_eleven_non_embedding_parameters(kernel_model):
    network = kernel_model.network
    assert sum(parameter.numel() for parameter in network.parameters()) - network.topic_embeddings.numel() == 11


def test_kernel_scores_match_formula(kernel_model):
    embeddings = kernel_model.network.topic_embeddings
    cosines = torch.cosine_similarity(embeddings[[ANT, DOG, DOG], None], embeddings, dim=-1)
    features = torch.exp(-((cosines[..., None] - torch.linspace(0.1, 1, 10)) ** 2) / 0.1**2).sum(0)
    expected = kernel_model.network.output(features)[:, 0].detach()
    np.testing.assert_allclose(predict_scores(kernel_model, [ANT, DOG], [DOG]), expected, atol=1e-5)


def test_kernel_scores_are_invariant_to_embedding_norm(kernel_model):
    scaled_model = deepcopy(kernel_model)
    scaled_model.network.topic_embeddings.data[ANT] *= 7
    np.testing.assert_allclose(predict_scores(scaled_model, [ANT]), predict_scores(kernel_model, [ANT]), atol=1e-5)


@pytest.mark.parametrize(
    ("current_topics", "target", "expected"),
    [
        ([2, 3], [0, -1], [0, 1]),
        ([4, -1], [0, -1], [0, 1, 2, 3]),
        ([-1, -1], [0, -1], [0, 1, 2]),
        ([0, -1], [0, -1], [0]),
        ([1, -1], [0, 4], [0, 4]),
        ([2, 3], [-1, -1], [0, 1, 2, 3, 4]),
    ],
)
def test_closeness_mask_allows_only_topics_closer_to_target(current_topics, target, expected):
    angles, target_ids = torch.tensor([0, 0.5, 1, 2, 3]), torch.tensor([target])
    batch = {"current": torch.tensor([current_topics]), "target": target_ids, "never_masked": target_ids}
    mask = compute_closeness_mask(torch.stack([angles.cos(), angles.sin()], 1), batch)
    assert mask[0].nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("model_class", [PMI, Kernel])
def test_target_changes_mask_but_not_scores(model_class):
    model = train_tiny_model(model_class, build_tiny_data([*DIALOGUES, make_dialogue("ant", "fox", ["fox"])]), epochs=1)
    assert predict_allowed_topics(model, [FOX], target=[FOX]) == {FOX}
    assert len(predict_allowed_topics(model, [FOX])) == 6
    np.testing.assert_array_equal(predict_scores(model, [ANT], target=[FOX]), predict_scores(model, [ANT]))
