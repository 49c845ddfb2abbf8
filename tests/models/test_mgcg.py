"""Tests of MGCG's topic network against unpacked LSTMs, and of its generator's inputs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from bench.models.mgcg import MGCG
from bench.models.mgcg.lstm import concatenate_rows, encode_rows, encode_suffixed_rows, run_padded
from bench.nn.batching import Ragged, make_batch
from bench.testing import ModelFixture


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(MGCG)


@pytest.fixture(scope="module")
def model(fixture):
    return fixture.train_model("reply", max_steps=1, reply_max_steps=1)


@pytest.fixture(scope="module")
def query(fixture):
    return replace(fixture.build_queries()[-1], turn_topics=((2, 3), (4,)), target=(0, 1))


def predict_scores(model, query):
    return model.predict([query]).scores[0]


def compute_reference_state(lstm, embedding, tokens):
    """Return the final hidden state of `lstm` on the single unpacked sequence `tokens`."""
    return lstm(embedding(torch.tensor(tokens)))[0][-1]


@pytest.mark.parametrize("encode", [encode_rows, run_padded])
def test_final_states_match_unpacked_states_and_gradients(encode):
    torch.manual_seed(0)
    lstm, embedding, sequences = nn.LSTM(3, 4), nn.Embedding(9, 3), [[1, 2], [3, 4, 5, 6, 7], [], [8], [2, 1]]
    actual = encode(lstm, embedding, make_batch({"ids": Ragged(sequences)}, np.arange(len(sequences)), "cpu")["ids"])
    expected = torch.stack(
        [compute_reference_state(lstm, embedding, tokens) if tokens else torch.zeros(4) for tokens in sequences]
    )
    torch.testing.assert_close(actual, expected)
    parameters = [*lstm.parameters(), embedding.weight]
    gradients = [torch.autograd.grad(states.square().sum(), parameters) for states in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("has_target", [True, False])
def test_scores_match_three_unpacked_lstms(model, query, has_target):
    query = replace(query, history=query.history[-2:], target=query.target if has_target else ())
    network, vocabulary = model.network, model.vocabulary
    topic_tokens, separator = vocabulary.topic_token_ids, vocabulary.separator
    suffix = [*topic_tokens[0], *topic_tokens[1], separator] if has_target else []

    def encode_tokens(lstm, tokens, limit_includes_suffix=True):
        max_length = model.settings.context_tokens - 2 - limit_includes_suffix * len(suffix)
        inputs = [vocabulary.start, *tokens[-max_length:], separator, *suffix]
        return compute_reference_state(lstm, network.embedding, inputs)

    utterance_tokens = vocabulary.encode_texts([utterance.text for utterance in query.history])
    persona_tokens = vocabulary.encode_texts(query.personas)
    states = [
        encode_tokens(network.conversation, [token for tokens in utterance_tokens for token in tokens]),
        encode_tokens(network.path, [*topic_tokens[2], separator, *topic_tokens[3], separator, *topic_tokens[4]]),
        torch.stack([encode_tokens(network.profile, tokens, False) for tokens in persona_tokens]).mean(0),
    ]
    np.testing.assert_allclose(predict_scores(model, query), network.output(torch.cat(states)).detach(), atol=1e-5)


def test_scores_depend_on_history_path_order_personas_and_target(model, query):
    original_scores = predict_scores(model, query)
    modified_queries = [
        replace(query, history=query.history[:-1]),
        replace(query, turn_topics=query.turn_topics[::-1]),
        replace(query, personas=query.personas[1:]),
        replace(query, target=()),
    ]
    for modified_query in modified_queries:
        assert not np.allclose(predict_scores(model, modified_query), original_scores, atol=1e-5)


def test_scores_are_invariant_to_persona_order(model, query):
    permuted_query = replace(query, personas=query.personas[::-1])
    np.testing.assert_allclose(predict_scores(model, permuted_query), predict_scores(model, query), atol=1e-5)


def test_lstms_share_only_embedding_table(model):
    module_types = [type(module) for module in model.network.children()]
    assert module_types == [nn.Embedding, nn.LSTM, nn.LSTM, nn.LSTM, nn.Dropout, nn.Linear]
    parameters = [parameter for _, parameter in model.network.named_parameters(remove_duplicate=False)]
    assert len({parameter.data_ptr() for parameter in parameters}) == len(parameters)
    assert all(parameter.requires_grad for parameter in parameters)


def test_lstm_states_are_float32_under_autocast(model, query):
    batch, network = next(model.iter_batches(model.encode([query]))), model.network
    with torch.autocast("cpu", torch.bfloat16):
        actual = encode_rows(network.path, network.embedding, batch["path"])
        assert network(batch).scores.isfinite().all()
    expected = encode_rows(network.path, network.embedding, batch["path"])
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


def test_shared_prefixes_match_concatenated_rows():
    torch.manual_seed(0)
    lstm, embedding = nn.LSTM(3, 5), nn.Embedding(9, 3)
    prefixes, prefix_index = torch.tensor([[1, 2, 3], [4, -1, -1]]), torch.tensor([1, 0, 1])
    suffixes = torch.tensor([[5, 6], [7, -1], [-1, -1]])
    results = [
        (states, torch.autograd.grad(states.sin().sum(), [embedding.weight, *lstm.parameters()]))
        for states in (
            encode_suffixed_rows(lstm, embedding, prefixes, prefix_index, suffixes),
            run_padded(lstm, embedding, concatenate_rows(prefixes[prefix_index], suffixes)),
        )
    ]
    torch.testing.assert_close(*results)


def test_reply_loss_depends_on_context_and_unordered_topics(model, query):
    queries = [query, query, query, replace(query, history=query.history[:-1])]
    original_loss, *other_losses = model.reply_losses(queries, [[0, 1], [1, 0], [0, 2], [0, 1]], ["fine"] * 4)
    assert [loss == pytest.approx(original_loss, abs=1e-4) for loss in other_losses] == [True, False, False]


def test_metadata_tags_only_reply_task_as_reconstructed():
    assert [MGCG.build_metadata(task).marks for task in ("topic", "reply")] == [[], ["reconstructed"]]
