"""Tests of the Transformer baseline and of its subclasses KBRD and KGSF."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from bench.data.graphs import build_graph
from bench.errors import BenchError
from bench.models._recommender import EntityEncoder
from bench.models.kbrd import KBRD
from bench.models.kgsf import KGSF, WordEncoder
from bench.models.transformer import PlainTransformer
from bench.testing import ModelFixture

get_fixture = cache(ModelFixture)


def get_model_and_batch(model_class):
    """Return the shared trained model and a new batch of the last two reply examples."""
    fixture = get_fixture(model_class)
    model = fixture.get_trained_model("reply")
    columns = model.encode_reply_examples(fixture.build_examples("reply")[-2:], fixture.build_training_data())
    return model, next(model.iter_batches(columns))


def run_decoder(model, batch):
    """Return the decoder states, and the logit bias: the model's logits minus those of the embedding table."""
    decoder_state = model.start(batch)
    states = decoder_state.consume_tokens(batch["reply"].clamp(min=0))
    return states, decoder_state.compute_logits(states) - model.replier.embedding.compute_logits(states)


def clear_column(batch, column_name):
    """Return a copy of `batch` in which `column_name` contains only padding."""
    return batch | {column_name: torch.full_like(batch[column_name], -1)}


@pytest.mark.parametrize("model_class", [PlainTransformer, KBRD, KGSF])
def test_reply_loss_ignores_target_topic_and_profile(model_class):
    fixture = get_fixture(model_class)
    model, query = fixture.get_trained_model("reply"), fixture.build_queries("reply")[-1]
    modified_query = replace(query, target=(3, 4), personas=("something else",), user="other")
    assert model.reply_losses([query], [[0]], ["fine"]) == model.reply_losses([modified_query], [[1]], ["fine"])


@pytest.mark.parametrize("model_class", [PlainTransformer, KBRD, KGSF])
def test_decoder_is_causal(model_class):
    model, batch = get_model_and_batch(model_class)
    modified_reply = batch["reply"].clone()
    modified_reply[:, 3] += 1
    original_states, _ = run_decoder(model, batch)
    modified_states, _ = run_decoder(model, batch | {"reply": modified_reply})
    assert torch.equal(original_states[:, :3], modified_states[:, :3])
    assert not torch.allclose(original_states[:, 3], modified_states[:, 3])


@pytest.mark.parametrize("model_class", [KBRD, KGSF])
def test_decoder_output_is_invariant_to_entity_order(model_class):
    model, batch = get_model_and_batch(model_class)
    actual = run_decoder(model, batch | {"entities": batch["entities"].flip(1)})
    torch.testing.assert_close(actual, run_decoder(model, batch))


@pytest.mark.parametrize("model_class", [KBRD, KGSF])
def test_decoder_output_is_finite_without_entities(model_class):
    model, batch = get_model_and_batch(model_class)
    assert all(tensor.isfinite().all() for tensor in run_decoder(model, clear_column(batch, "entities")))


def test_kbrd_entities_add_only_constant_logit_bias():
    model, batch = get_model_and_batch(KBRD)
    states, bias = run_decoder(model, batch)
    states_without_entities, bias_without_entities = run_decoder(model, clear_column(batch, "entities"))
    torch.testing.assert_close(bias, bias[:, :1].expand_as(bias))
    assert torch.equal(states, states_without_entities)
    assert not torch.allclose(bias, bias_without_entities, atol=1e-4)


def test_kgsf_biases_only_graph_node_tokens():
    model, batch = get_model_and_batch(KGSF)
    node_tokens = model.vocabulary.encode_texts(get_fixture(KGSF).corpus.graph.nodes)
    expected = {token_ids[0] for token_ids in node_tokens if len(token_ids) == 1}
    _, bias = run_decoder(model, batch)
    assert set(bias.any(0).any(0).nonzero().flatten().tolist()) == expected


@pytest.mark.parametrize("column_name", ["entities", "words"])
def test_kgsf_states_depend_on_each_graph(column_name):
    model, batch = get_model_and_batch(KGSF)
    original_states, _ = run_decoder(model, batch)
    modified_states, _ = run_decoder(model, clear_column(batch, column_name))
    assert not torch.allclose(original_states, modified_states, atol=1e-4)


@pytest.mark.parametrize(
    ("model_class", "submodule_name", "pretraining_stages"),
    [(KBRD, "entities", ["item"]), (KGSF, "fusion", ["alignment", "item"])],
)
def test_recommender_is_pretrained_then_frozen(model_class, submodule_name, pretraining_stages, monkeypatch):
    is_updated_by_stage, train_stage = {}, model_class.train_stage

    def record_parameter_update(model, stage):
        recommender = model.replier.get_submodule(submodule_name)
        initial_parameters = parameters_to_vector(recommender.parameters())
        train_stage(model, stage)
        final_parameters = parameters_to_vector(recommender.parameters())
        is_updated_by_stage[stage.name] = not torch.equal(initial_parameters, final_parameters)

    monkeypatch.setattr(model_class, "train_stage", record_parameter_update)
    model = get_fixture(model_class).train_model("reply", max_steps=1, reply_max_steps=1)
    assert list(is_updated_by_stage.items()) == [*((stage, True) for stage in pretraining_stages), ("reply", False)]
    encoder = next(module for module in model.replier.modules() if isinstance(module, EntityEncoder))
    assert torch.equal(encoder(), encoder.compute_node_embeddings())


def test_entity_encoder_adds_mean_neighbour_message_per_relation():
    edges = [("a", "r", "b", 1), ("b", "r", "a", 1), ("c", "r", "a", 1), ("a", "s", "c", 1), ("a", "s", "no topic", 1)]
    encoder = EntityEncoder(KBRD.build_settings("quick"), build_graph("", "abcd", edges), 4)
    layer = encoder.layer
    r_weights, s_weights = torch.einsum("rk,kuw->ruw", layer.comp, layer.weight)
    messages = torch.stack(
        [(r_weights[1] + r_weights[2]) / 2 + s_weights[2], r_weights[0], r_weights[0] + s_weights[0], 0 * r_weights[0]]
    )
    torch.testing.assert_close(encoder(), layer.root + layer.bias + messages)


def test_word_encoder_uses_normalized_adjacency():
    encoder = WordEncoder(4, torch.tensor([[0, 1, 0, 2], [1, 0, 2, 0]]), 4)
    adjacency = torch.tensor([[1.0, 1, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]])
    scale = adjacency.sum(1).rsqrt().diag()
    torch.testing.assert_close(encoder(), scale @ adjacency @ scale @ encoder.layer.lin(encoder.features))


def test_kgsf_loss_is_finite_on_graph_without_edges():
    fixture = get_fixture(KGSF)
    data = replace(fixture.build_training_data(), graph=build_graph("", fixture.corpus.topics, []))
    model = fixture.train_model("reply", data, max_steps=1, reply_max_steps=1)
    assert np.isfinite(model.reply_losses(fixture.build_queries("reply")[:1], [[]], ["fine"])).all()


@pytest.mark.parametrize("model_class", [KBRD, KGSF])
def test_losses_under_autocast_match_float32(model_class):
    model, batch = get_model_and_batch(model_class)
    batch["labels"] = batch["entities"][:, :1]
    recommender = model.replier if model_class is KBRD else model.replier.fusion
    for compute_loss in (recommender.compute_item_loss, model.compute_reply_loss):
        with torch.autocast("cpu", torch.bfloat16):
            actual = compute_loss(batch)
        torch.testing.assert_close(actual, compute_loss(batch), rtol=0.05, atol=0)


def test_settings_reject_width_not_divisible_by_heads():
    with pytest.raises(BenchError, match="multiple of heads"):
        PlainTransformer.build_settings("paper", {"heads": 7})
