"""Tests of `LatentTopicSelector`'s prior and posterior, in isolation and in the generators that use it."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from bench.models._latent_topic_selection import LatentTopicSelector
from bench.models.mgcg import MGCG
from bench.models.sgta import SGTA
from bench.testing import ModelFixture


@pytest.mark.parametrize("bow_from_mixture", [False, True])
def test_selector_mixture_and_loss_match_formulas(bow_from_mixture):
    torch.manual_seed(0)
    embeddings, query_vector, reply_vector = torch.randn(7, 4), torch.randn(1, 3), torch.randn(1, 2)
    vocabulary = SimpleNamespace(topic_token_ids=[[3], [4, 5], [6]])
    selector = LatentTopicSelector(vocabulary, embeddings, 3, 2, bow_from_mixture)
    batch = {"candidates": torch.tensor([[1, 0, -1]]), "reply": torch.tensor([[0, 3, 6, -1]])}
    topic_vectors = torch.stack([embeddings[4:6].mean(0), embeddings[3]])
    prior = (topic_vectors @ selector.prior(query_vector)[0]).softmax(0)
    posterior = (topic_vectors @ selector.posterior(torch.cat([query_vector, reply_vector], 1))[0]).softmax(0)

    def compute_bow_loss(vectors):
        return -selector.bag_of_words_layer(2 * vectors).log_softmax(-1)[..., [3, 6]].mean(-1)

    if bow_from_mixture:
        bow_loss = compute_bow_loss(posterior @ topic_vectors)
    else:
        bow_loss = posterior @ compute_bow_loss(topic_vectors)
    mixture, loss = selector(embeddings, batch, query_vector, reply_vector)
    torch.testing.assert_close(mixture[0], 2 * posterior @ topic_vectors)
    torch.testing.assert_close(loss, posterior @ (posterior / prior).log() + bow_loss)
    torch.testing.assert_close(selector(embeddings, batch, query_vector, None)[0][0], 2 * prior @ topic_vectors)


@pytest.fixture(scope="module", params=[SGTA, MGCG])
def fixture(request):
    return ModelFixture(request.param, overrides={"max_steps": 1, "reply_max_steps": 1, "candidates": 4})


@pytest.fixture
def model(fixture):
    """A copy of the shared model, which a test may mutate."""
    return deepcopy(fixture.get_trained_model("reply"))


def encode_training_batch(fixture, model):
    columns = model.encode_reply_examples(fixture.build_examples("reply")[:2], fixture.build_training_data())
    return next(model.iter_batches(columns))


def compute_evaluation_losses(fixture, model, topics=(0, 1, 2, 3, 4)):
    return model.reply_losses(fixture.build_queries("reply")[:2], [topics] * 2, ["one reply", "another"]).tolist()


def test_reply_losses_depend_only_on_top_candidates(fixture, model):
    original_losses = compute_evaluation_losses(fixture, model)
    assert compute_evaluation_losses(fixture, model, (5, 6, 7, 8, 9)) != original_losses
    assert compute_evaluation_losses(fixture, model, (0, 1, 2, 3, 9)) == original_losses


def test_training_uses_posterior_and_evaluation_uses_prior(fixture, model):
    batch, selector = encode_training_batch(fixture, model), model.replier.choice
    evaluation_losses, training_loss = compute_evaluation_losses(fixture, model), model.compute_reply_loss(batch).item()
    selector.posterior.weight.data.neg_()
    assert compute_evaluation_losses(fixture, model) == evaluation_losses
    assert model.compute_reply_loss(batch).item() != training_loss
    selector.prior.weight.data.neg_()
    assert compute_evaluation_losses(fixture, model) != evaluation_losses


def test_reply_gradients_are_finite_under_autocast(fixture, model):
    batch = encode_training_batch(fixture, model)
    with torch.autocast("cpu", torch.bfloat16):
        model.compute_reply_loss(batch).backward()
    for name, parameter in model.replier.named_parameters():
        assert parameter.grad.isfinite().all(), name
