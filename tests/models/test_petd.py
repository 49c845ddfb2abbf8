from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.data.dataset import DataFolder
from bench.data.examples import build_topic_id_map, make_split
from bench.data.load import prepare
from bench.errors import BenchError
from bench.inference.topics import predict_topics
from bench.models.petd import PETD
from bench.models.petd.cooccurrence import NO_DIALOGUE, CooccurrenceCounts
from bench.models.petd.expansion import (
    ExpansionInputs,
    pool_cooccurring_topics,
    pool_nearest_topics,
    pool_similar_topics,
)
from bench.models.petd.layers import build_passthrough_mlp
from bench.models.petd.selector import Selection, aggregate_personas
from bench.models.petd.settings import PETDSettings
from bench.nn.batching import make_batch
from bench.nn.decoding import compute_token_losses
from bench.nn.functions import compute_cross_entropy, compute_masked_average
from bench.registry import load_synthetic_dataset
from bench.scoring.topics import score_topics
from bench.testing import ModelFixture
from tests.models.tiny_data import ANT, CAT, DOG, build_tiny_data, make_dialogue, train_tiny_model


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(PETD)


@pytest.fixture(scope="module")
def topic_model(fixture):
    """The `PETDSelector` of a model without ablations."""
    return fixture.get_trained_model().selector


@pytest.fixture(scope="module")
def reply_model(fixture):
    return fixture.get_trained_model("reply")


def train_ablated_model(fixture, ablation, **overrides):
    return fixture.train_model(**PETD.ablations[ablation], max_steps=1, **overrides).selector


def encode_batch(model, queries):
    return next(model.iter_batches(model.encode(queries)))


def encode_training_batch(model, fixture):
    return next(model.iter_batches(model.encode_examples(fixture.build_examples(), fixture.build_training_data())))


def replace_personas(queries):
    return [replace(query, personas=("i keep bees", "i write verse", "i like to laugh")) for query in queries]


def compute_path_states(model, queries):
    return model.network.compute_outputs(encode_batch(model, queries)).path.states


def test_passthrough_mlp_initially_returns_selected_input():
    inputs = torch.randn(5, 12)
    mlp = build_passthrough_mlp(
        PETDSettings(width=4, heads=1, dropout=0, identity_start=True), input_count=3, identity_index=1, gain=2
    )
    torch.testing.assert_close(mlp(inputs), 2 * inputs[:, 4:8])


@pytest.mark.parametrize("identity_start", [True, False])
def test_untrained_network_repeats_path_topic_only_with_identity_start(fixture, identity_start):
    model = fixture.train_model(identity_start=identity_start, max_steps=1, learning_rate=1e-9)
    query = fixture.build_queries()[0]
    queries = [replace(query, turn_topics=((topic,),), target=()) for topic in range(60)]
    repeat_rate = np.mean(fixture.compute_scores(model, queries).argmax(1) == np.arange(60))
    assert repeat_rate > 0.8 if identity_start else repeat_rate < 0.2


def test_pool_nearest_topics_uses_only_top_k_in_output_and_gradient():
    topic_embeddings = torch.diag(torch.tensor([1.0, 4.0, 2.0, 3.0])).requires_grad_()
    actual = pool_nearest_topics(torch.ones(1, 4), topic_embeddings, 2)
    first_weight, second_weight = torch.tensor([2.0, 1.5]).softmax(0)
    torch.testing.assert_close(actual, torch.tensor([[0, 4 * first_weight, 0, 3 * second_weight]]))
    actual.sum().backward()
    assert topic_embeddings.grad.any(1).tolist() == [False, True, False, True]


@pytest.mark.parametrize("sign", [1, -1])
def test_expansion_thresholds_personas_with_straight_through_gradient(topic_model, sign):
    expansion = deepcopy(topic_model.network.expansion)
    width = expansion.correspondence.in_features
    output_layer = expansion.relevance[-1]
    torch.nn.init.zeros_(output_layer.weight)
    torch.nn.init.constant_(output_layer.bias, sign / width**0.5)
    inputs = ExpansionInputs(torch.randn(20, width), torch.ones(1, width), torch.randn(1, 1, 3 * width))
    actual = expansion({"personas_index": torch.tensor([[0, 0, -1]])}, inputs)
    global_topics = pool_nearest_topics(expansion.correspondence(inputs.personas), inputs.topics, 10)
    torch.testing.assert_close(actual[0], (sign > 0) * 2 * torch.tensor(1.0).sigmoid() * global_topics)
    actual.sum().backward()
    assert output_layer.bias.grad.any()


def test_encode_pairs_path_topics_with_their_turns_and_target_with_last_turn(fixture, topic_model):
    query = replace(fixture.build_queries()[-1], turn_topics=((3,), (), (4, 5), ()), target=(6,))
    batch = encode_batch(topic_model, [query])
    assert batch["path"].tolist() == [[3, 4, 5, 6]]
    assert batch["age"].tolist() == [[3, 1, 1, 0]]
    assert batch["is_target"].tolist() == [[0, 0, 0, 1]]


@pytest.mark.parametrize("frozen_context", [True, False])
def test_short_history_truncates_path_but_counts_up_to_seven_turns(fixture, frozen_context):
    model = fixture.train_model(history=2, frozen_context=frozen_context, max_steps=1)
    query = fixture.build_queries()[-1]
    prefixes = [((3,), (4,)), ((7, 8), ()), ((),) * 5, ((),) * 9]
    queries = [replace(query, history=query.history[-2:], turn_topics=(*prefix, (5,), ())) for prefix in prefixes]
    four_turn_scores, other_path_scores, seven_turn_scores, eleven_turn_scores = fixture.compute_scores(model, queries)
    np.testing.assert_allclose(other_path_scores, four_turn_scores, atol=1e-5)
    assert not np.allclose(seven_turn_scores, four_turn_scores, atol=1e-3)
    np.testing.assert_allclose(eleven_turn_scores, seven_turn_scores, atol=1e-5)


def test_topic_loss_has_selector_and_expansion_gradients_at_initialization(fixture):
    model = fixture.train_model(auxiliary="none", max_steps=1, learning_rate=1e-12).selector
    model.loss(encode_training_batch(model, fixture)).backward()
    network = model.network
    for layer in (network.selector.relevance[-1], network.expansion.relevance[-1], network.expansion.correspondence):
        assert layer.weight.grad.norm() > 1e-3


def test_utterance_state_is_mean_of_its_token_states(fixture):
    model = fixture.train_model(frozen_context=False, context_tokens=256, max_steps=1).selector
    queries = fixture.build_queries()[:3]
    encoded = model.network.context(encode_batch(model, queries))
    for index, utterances in enumerate(model.inputs.utterance_encoder.encode_utterances(queries)):
        token_states = encoded.tokens.states[index, encoded.tokens.mask[index]]
        means = [states.mean(0) for states in token_states.split([len(tokens) + 1 for tokens in utterances])]
        actual = encoded.utterances.states[index, encoded.utterances.mask[index]]
        torch.testing.assert_close(actual, torch.stack(means[::-1]))


def test_aggregate_personas_applies_softmax_over_members_or_returns_zero():
    personas, scores = torch.eye(4).unsqueeze(0), torch.tensor([[2.0, 1.0, -1.0, 9.0]])
    mask, membership = torch.tensor([[True, True, True, False]]), torch.tensor([[1.0, 1.0, 0.0, 1.0]])
    expected = torch.cat([scores[0, :2].softmax(0), torch.zeros(2)])
    torch.testing.assert_close(aggregate_personas(personas, scores, membership, mask)[0], expected)
    assert not aggregate_personas(personas, scores, 0 * membership, mask).any()


def test_selector_selects_at_least_one_persona_and_no_padding(fixture):
    queries = [*fixture.build_queries(), *fixture.build_edge_case_queries()]
    for query, is_selected in zip(queries, fixture.get_trained_model().predict(queries).personas, strict=True):
        assert is_selected.any() == bool(query.personas)
        assert not is_selected[len(query.personas) :].any()


def test_auxiliary_loss_has_gradient_when_negative_set_has_higher_likelihood(topic_model):
    selector = deepcopy(topic_model.network.selector)
    torch.nn.init.eye_(selector.correspondence.weight)
    topic_embeddings = 3 * torch.eye(selector.correspondence.in_features)
    positive, negative = topic_embeddings[1:2], topic_embeddings[:1].clone().requires_grad_()
    selection = Selection(torch.tensor([[True, False]]), torch.tensor([[False, True]]), positive, negative)
    positive_likelihood, negative_likelihood = (
        selector.compute_log_likelihood(set_vectors, topic_embeddings, torch.tensor([[0]])).exp()
        for set_vectors in (positive, negative)
    )
    loss = selector.compute_loss(selection, topic_embeddings, torch.tensor([[0, -1]]))
    assert negative_likelihood > positive_likelihood
    torch.testing.assert_close(loss, (-positive_likelihood.log() - (1 - negative_likelihood).log()).squeeze())
    loss.backward()
    assert negative.grad.any()


def test_personas_affect_path_states_only_through_global_topics(fixture, topic_model):
    queries, ablated_model = fixture.build_queries(), train_ablated_model(fixture, "no-global-topics")
    other_queries = replace_personas(queries)
    assert torch.equal(compute_path_states(ablated_model, queries), compute_path_states(ablated_model, other_queries))
    assert not torch.equal(compute_path_states(topic_model, queries), compute_path_states(topic_model, other_queries))


@pytest.mark.parametrize(
    ("ablation", "pool_topics"), [("topic-similarity", pool_similar_topics), ("co-occurrence", pool_cooccurring_topics)]
)
def test_ablated_expansion_changes_direction_and_preserves_norm(fixture, ablation, pool_topics):
    model = train_ablated_model(fixture, ablation)
    batch = encode_batch(model, fixture.build_queries())
    expansion, topic_embeddings = model.network.expansion, model.network.topics
    turn_states = torch.randn(*batch["path"].shape, 3 * topic_embeddings.shape[1])
    inputs = ExpansionInputs(topic_embeddings, batch["personas"], turn_states)
    actual, directions = expansion(batch, inputs), pool_topics(batch, topic_embeddings, 10)
    expansion.source = "personas"
    norms, is_nonzero = expansion(batch, inputs).norm(dim=-1, keepdim=True), directions.any(-1)
    assert norms[is_nonzero].any()
    expected = norms * directions / directions.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(actual[is_nonzero], expected[is_nonzero])


def test_pool_similar_topics_returns_nearest_other_topic():
    topic_embeddings = torch.tensor([[3.0, 0.0], [0.0, 1.0], [1.0, 0.2]])
    actual = pool_similar_topics({"path": torch.tensor([[0, 1]])}, topic_embeddings, 1)[0]
    torch.testing.assert_close(actual, topic_embeddings[[2, 2]])


def test_pool_cooccurring_topics_weights_top_k_by_counts_in_other_dialogues():
    counts = CooccurrenceCounts([(0, 1, 2, 1), (1, 0), (0, 3, 1), (2, 0), (4,)], topic_count=5)
    column = counts.build_column([(0, 4), (0, 2)], [NO_DIALOGUE, 1])
    actual = pool_cooccurring_topics(make_batch({"cooccurrence": column}, np.arange(2), "cpu"), torch.eye(5), 2)
    assert actual.tolist() == [[[0, 3, 2, 0, 0], [0, 0, 0, 0, 0]], [[0, 2, 2, 0, 0], [2, 1, 0, 0, 0]]]


def test_cooccurrence_counts_do_not_leak_training_label():
    data = build_tiny_data([make_dialogue("ant", "cat"), make_dialogue("ant", "dog")])
    model = train_tiny_model(PETD, data, expansion="co-occurrence", max_steps=1).selector
    batch = next(model.iter_batches(model.build_topic_stage(data).columns))
    assert batch["path"].tolist() == [[ANT], [ANT]]
    assert batch["cooccurrence"][batch["cooccurrence_index"][:, 0]].nonzero()[:, 1].tolist() == [DOG, CAT]


def test_no_personas_ablation_ignores_personas(fixture):
    model, queries = train_ablated_model(fixture, "no-personas"), fixture.build_queries()
    expected = fixture.compute_scores(model, queries)
    assert np.array_equal(fixture.compute_scores(model, replace_personas(queries)), expected)
    assert not model.predict(queries).personas.any()


def test_no_persona_selection_ablation_weights_personas_equally(fixture):
    model = train_ablated_model(fixture, "no-persona-selection")
    batch = encode_batch(model, fixture.build_queries()[:1])
    selection = model.network.compute_outputs(batch).selection
    assert selection.selected.all()
    torch.testing.assert_close(selection.positive[0], model.network.persona_projection(batch["personas"]).mean(0))


def test_random_selection_samples_two_personas_per_query_and_seed(fixture):
    model, queries = train_ablated_model(fixture, "random-selection"), fixture.build_queries()
    is_selected = model.predict(queries).personas
    assert (is_selected.sum(1) == 2).all()
    assert len(np.unique(is_selected, axis=0)) > 2
    assert np.array_equal(model.predict(queries[::-1]).personas[::-1], is_selected)
    reseeded_model = train_ablated_model(fixture, "random-selection", seed=1)
    assert not np.array_equal(reseeded_model.predict(queries).personas, is_selected)


@pytest.mark.parametrize(("ablation", "term_count"), [(None, 2), ("no-contrastive", 1), ("no-auxiliary-task", 0)])
def test_loss_includes_only_enabled_auxiliary_terms(fixture, topic_model, ablation, term_count):
    model = train_ablated_model(fixture, ablation) if ablation else topic_model
    batch = encode_training_batch(model, fixture)
    outputs, labels = model.network.compute_outputs(batch), batch["labels"]
    positive_log_likelihood, negative_log_likelihood = (
        model.network.selector.compute_log_likelihood(set_vectors, outputs.topics, labels)[labels >= 0]
        for set_vectors in (outputs.selection.positive, outputs.selection.negative)
    )
    auxiliary_terms = [-positive_log_likelihood.mean(), -(1 - negative_log_likelihood.exp()).log().mean()]
    expected = compute_cross_entropy(outputs.scores, labels) + sum(auxiliary_terms[:term_count])
    torch.testing.assert_close(model.loss(batch), expected)


def test_decoder_copies_from_context_and_first_topic(fixture, reply_model):
    query, vocabulary = fixture.build_queries("reply")[1], reply_model.vocabulary
    decoder_state = reply_model.start(next(reply_model.iter_batches(reply_model.encode_reply([query], [[7, 8]]))))
    (context_tokens,) = vocabulary.encode_contexts([query], reply_model.settings.context_tokens)
    actual = [token for token in decoder_state.source_token_ids[0].tolist() if token >= 0]
    assert actual == context_tokens + vocabulary.topic_token_ids[7]


def test_missing_reply_topic_defaults_to_predicted_topic(fixture, reply_model):
    queries = fixture.build_queries("reply")[:4]
    predicted_topics = reply_model.predict(queries).scores.argmax(1)[:, None].tolist()
    expected = reply_model.reply_losses(queries, predicted_topics, ["fine"] * 4)
    assert np.array_equal(reply_model.reply_losses(queries, [()] * 4, ["fine"] * 4), expected)


def test_reply_stage_trains_topic_network_jointly(fixture, reply_model):
    assert {epoch.stage for epoch in reply_model.curve} == {"reply"}
    columns = reply_model.encode_reply_examples(fixture.build_examples("reply"), fixture.build_training_data())
    batch, network = next(reply_model.iter_batches(columns)), reply_model.network
    token_losses = compute_token_losses(reply_model.start(batch), batch["reply"])
    token_loss = compute_masked_average(token_losses, batch["reply"][:, 1:] >= 0)
    torch.testing.assert_close(reply_model.compute_reply_loss(batch), token_loss + reply_model.selector.loss(batch))
    gradients = torch.autograd.grad(token_loss, [network.topics, network.selector.relevance[-1].weight])
    assert all(gradient.any() for gradient in gradients)


def test_settings_reject_width_not_divisible_by_heads():
    with pytest.raises(BenchError, match="multiple of heads"):
        PETD.build_settings("cpu", {"heads": 5})


@pytest.mark.slow
def test_selector_recovers_ground_truth_personas(fixture):
    corpus = prepare(load_synthetic_dataset(), DataFolder.find())
    overrides = {"width": 64, "heads": 4, "batch_size": 32, "learning_rate": 2e-3, "max_steps": 0, "epochs": 6}
    model = fixture.train_model(data=fixture.build_training_data("no-target", corpus), **overrides)
    split = make_split(corpus.test, build_topic_id_map(corpus.topics), "no-target", model.settings.history)
    examples = split.topic_examples
    totals = score_topics(corpus, corpus.test, examples, predict_topics(model, examples, corpus.topics))[0].sum()
    # Each turn has one ground-truth persona, so a random selection of any size has this expected precision.
    random_precision = np.mean([1 / len(example.query.personas) for example in examples])
    assert totals["persona_precision"] / totals["personas_picked"] > 1.8 * random_precision
    assert totals["persona_recall"] / totals["personas_relevant"] > 0.5
