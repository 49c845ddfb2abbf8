from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.data.examples import Example, Utterance
from bench.errors import BenchError
from bench.inference.replies import generate_replies
from bench.models.cg_nar import CGNAR, PENALTIES, sort_labels_by_mention
from bench.models.cg_nar.graph import build_transition_graph
from bench.models.cg_nar.reply import CanvasColumn, compute_soft_labels
from bench.testing import ModelFixture

CANVAS_REPLIES = [[0, 10, 11, 12, 13, 14, 1], [0, 20, 1]]
NONE_ID = 99


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(CGNAR)


@pytest.fixture(scope="module")
def model(fixture):
    """A model whose reply stage keeps its initial weights, because `reply_learning_rate` is negligible."""
    return fixture.train_model("reply", reply_learning_rate=1e-9, tails=1, graph_steps=20)


@pytest.fixture(scope="module")
def head(model):
    """The topic with the most neighbours in the transition graph."""
    topic = int(model.neighbours.lengths.argmax())
    assert model.neighbours.lengths[topic] > 1
    return topic


def make_query(fixture, *turn_topics, target=()):
    history = tuple(Utterance("user", "well", topics) for topics in turn_topics)
    return replace(fixture.build_queries()[0], history=history, turn_topics=turn_topics, target=target)


def encode_batch(model, *queries):
    return next(model.iter_batches(model.encode(queries)))


def get_neighbours(model, topic):
    return set(model.neighbours[np.array([topic])][0].tolist())


def is_subsequence(subsequence, sequence):
    remaining_items = iter(sequence)
    return all(item in remaining_items for item in subsequence)


def test_transition_graph_filters_rare_edges_negative_pmi_and_sinks():
    counts = {(0, 1): 9, (1, 0): 9, (2, 0): 2, (2, 2): 9, (3, 0): 1, (4, 5): 2, (6, 4): 2, (7, 1): 2}
    transitions = [pair for pair, count in counts.items() for _ in range(count)]
    dialogues = [[Utterance("a", "", (topic,)) for topic in pair] for pair in transitions]
    assert set(build_transition_graph(dialogues, 8).edges) == {(0, 1), (1, 0), (7, 1)}


def test_auto_encoder_trains_in_separate_stage(model):
    assert [epoch.stage for epoch in model.curve][:2] == ["graph", "graph"]
    assert model.curve[1].loss < model.curve[0].loss


def test_empty_transition_graph_allows_all_topics(fixture):
    model = fixture.train_model(data=fixture.build_training_data(corpus=fixture.corpus.truncate_splits(1, 1, 1)))
    assert not model.neighbours.lengths.any()
    assert model.predict(fixture.build_queries()).allowed.all()


def test_mask_allows_heads_neighbours_and_target(fixture, model, head):
    target = min(set(range(model.stop_id)) - get_neighbours(model, head) - {head})
    prediction = model.predict([make_query(fixture, (head,), target=(target,)), make_query(fixture, (head,), ())])
    assert set(np.flatnonzero(prediction.allowed[0])) == get_neighbours(model, head) | {head, target}
    assert prediction.allowed[1].all()


def test_masked_topics_are_scored_by_label_count(fixture, model, head):
    prediction = model.predict([make_query(fixture, (head,))])
    is_masked = ~prediction.allowed[0]
    assert is_masked.any()
    expected = fixture.build_training_data().label_counts[is_masked]
    np.testing.assert_array_equal(prediction.scores[0, is_masked], expected)


def test_training_mode_samples_tails(fixture, model, head):
    batch = encode_batch(model, make_query(fixture, (head,)))
    network = model.network.train()
    actual = {frozenset(network.build_tail_mask(batch)[0].nonzero()[:, 0].tolist()) for _ in range(60)}
    network.eval()
    assert actual == {frozenset([head, tail, model.stop_id]) for tail in get_neighbours(model, head)}


@torch.no_grad()
def test_step_probabilities_sum_to_one_over_unselected_tails(fixture, model, head):
    network, heads = model.network, np.flatnonzero(model.neighbours.lengths)[:3].tolist()
    batch = encode_batch(model, make_query(fixture, tuple(heads)), make_query(fixture, (head,)))
    encoded, tail_mask = network.encode_context(batch), network.build_tail_mask(batch)
    tail_mask[:, heads[0]] = False
    summary = network.compute_step_summaries(encoded, torch.full((2, 1), heads[0]))
    probabilities = network.compute_step_probabilities(encoded, summary, tail_mask, batch)
    tails = {model.stop_id, *heads}.union(*(get_neighbours(model, topic) for topic in heads))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(2))
    assert set(probabilities[0].nonzero()[:, 0].tolist()) == tails - {heads[0]}


@torch.no_grad()
def test_planner_loss_matches_decoding_likelihood(fixture, model, head):
    network, tail = model.network, min(get_neighbours(model, head))
    batch = encode_batch(model, make_query(fixture, (head,)))
    plan = torch.tensor([[model.stop_id, tail, head, model.stop_id]])
    encoded, tail_mask, cache, losses = network.encode_context(batch), network.build_tail_mask(batch), {}, []
    for step in range(3):
        summary = network.compute_step_summaries(encoded, plan[:, step : step + 1], step, cache)
        probabilities = network.compute_step_probabilities(encoded, summary, tail_mask, batch)
        losses.append(-probabilities[0, plan[0, step + 1]].log())
        tail_mask[:, plan[0, step + 1]] = False
    torch.testing.assert_close(network.compute_loss(encoded, batch | {"plan": plan}), torch.stack(losses).mean())


def test_min_plan_length_is_capped_at_median_label_count(model):
    assert model.network.min_plan_length == 1, "most turns of the demo dataset have one label"


def test_plan_has_at_least_min_plan_length_distinct_tails(fixture, model, monkeypatch):
    monkeypatch.setattr(model.network, "min_plan_length", 2)
    prediction = model.predict(fixture.build_queries())
    for padded_plan, allowed in zip(prediction.sequence, prediction.allowed, strict=True):
        plan = padded_plan[padded_plan >= 0]
        assert len(plan) >= 2
        assert len(plan) == len(set(plan))
        assert allowed[plan].all()
        assert (padded_plan[: len(plan)] >= 0).all()
    assert (prediction.sequence < 0).any()


def test_scores_depend_on_earlier_concepts(fixture, model, head):
    queries = [make_query(fixture, (0,), (head,)), make_query(fixture, (1,), (head,))]
    first_scores, second_scores = model.predict(queries).scores
    assert not np.allclose(first_scores, second_scores)


def test_mask_is_independent_of_labels(fixture, model, head):
    query = make_query(fixture, (head,))
    examples = [Example(query, (label,), "", 0, 0) for label in range(model.stop_id)]
    (prediction,) = model.iter_predictions(model.encode_examples(examples, fixture.build_training_data()))
    assert (prediction.allowed == model.predict([query]).allowed).all()


def test_labels_are_sorted_by_mention_in_reply():
    example = Example(None, (0, 1, 2, 1), "Cows like bees", 0, 0)
    assert sort_labels_by_mention(example, ["ant", "bee", "cow"]) == [2, 1, 0]


def test_reply_contains_plan_in_order(fixture, model):
    queries = fixture.build_queries()[:6]
    plans = model.predict(queries).sequence
    assert (plans[:, 1] >= 0).any()
    for plan, reply in zip(plans, model.generate(queries, plans.tolist()), strict=True):
        assert is_subsequence("".join(fixture.corpus.topics[topic] for topic in plan if topic >= 0), reply)


def test_reply_contains_any_conditioning_topic(fixture, model):
    topic_ids = range(len(fixture.corpus.topics))
    replies = model.generate(fixture.build_queries()[:1] * len(topic_ids), [[topic] for topic in topic_ids])
    assert all(topic in reply for topic, reply in zip(fixture.corpus.topics, replies, strict=True))


def test_validation_canvases_retain_predicted_plan_instead_of_labels(fixture, model):
    query, topic_names, data = fixture.build_queries()[0], fixture.corpus.topics, fixture.build_training_data()
    (plan,) = model.predict_reply_topics([query], data)
    label = min(set(range(len(topic_names))) - set(plan))
    example = Example(query, (label,), f"{topic_names[label]} {topic_names[plan[0]]}", 0, 0)
    fixed_mask = model.encode_validation_examples([example], data)["reply"].fixed_mask
    assert fixed_mask.to_padded_tensor().tolist() == [[1, 0, 1, 1]]


def test_insertion_bias_is_initialized_to_zero(fixture, model):
    assert not model.build_replier(fixture.build_training_data()).bias.any()


def run_insertion_round(fixture, model, canvases, preferred_tokens):
    """Return the two `canvases` after one round in which every gap ranks `preferred_tokens` first, in that order."""
    replier = deepcopy(model.replier)
    replier.bias.data[preferred_tokens] = 100 * torch.arange(len(preferred_tokens), 0.0, -1)
    memory = model.network.encode_utterances(encode_batch(model, *fixture.build_queries()[:2]))
    return [canvas[canvas >= 0].tolist() for canvas in replier.insert_tokens(torch.tensor(canvases), memory)]


def test_insertion_round_adds_one_token_per_gap_and_deletes_none(fixture, model):
    # A token cannot be inserted next to an identical token, so the gaps select different tokens.
    actual = run_insertion_round(fixture, model, [[0, 300, 301, 1], [0, 302, 1, -1]], [300, 301, 302])
    assert actual[0] == [0, 301, 300, 302, 301, 300, 1]
    assert actual[1] in ([0, 300, 302, 1], [0, 302, 300, 1]), "only one of two gaps that predict token 300 is filled"


def test_insertion_does_not_repeat_bigram(fixture, model):
    canvases, preferred_tokens = [[0, 301, 300, 301, 1], [0, 301, 300, 301, 302]], [300, model.replier.none_id]
    assert run_insertion_round(fixture, model, canvases, preferred_tokens) == canvases
    assert run_insertion_round(fixture, model, [[0, 301, 300, 302, 1]] * 2, preferred_tokens)[0].count(300) == 2


@torch.no_grad()
def test_reply_length_is_limited_to_reply_tokens(fixture, model, monkeypatch):
    monkeypatch.setattr(model.replier, "none_penalty", 1e3)
    monkeypatch.setattr(model.replier, "max_rounds", 20)
    memory = model.network.encode_utterances(encode_batch(model, *fixture.build_queries()[:2]))
    canvases = torch.tensor([[0, 300, 301, 302, 1], [0, 303, 1, -1, -1]])
    for canvas, reply in zip(canvases.tolist(), model.replier.complete_canvases(canvases, memory), strict=True):
        assert len(reply) == model.settings.reply_tokens
        assert is_subsequence([token for token in canvas if token > 1], reply)


def test_none_penalty_is_calibrated_to_min_length_ratio(fixture):
    examples, penalties, token_counts = fixture.build_training_data().valid.reply_examples, [], []
    for min_length_ratio in (0, 0.8):
        model = fixture.train_model("reply", least_length=min_length_ratio)
        replies = [output.reply for output in generate_replies(model, examples, fixture.corpus.topics)]
        penalties.append(model.replier.none_penalty)
        token_counts.append(sum(map(len, model.vocabulary.encode_texts(replies))))
    min_token_count = 0.8 * sum(map(len, model.vocabulary.encode_texts([example.reply for example in examples])))
    assert 0 == penalties[0] < penalties[1] < PENALTIES[-1]
    assert token_counts[0] < 0.9 * min_token_count < token_counts[1]


def test_soft_labels_sum_to_one_and_peak_at_span_centre():
    actual = compute_soft_labels(np.array([0, 0, 0, 2, 3, 3, 3, 3]), 2.0)
    span_weights = [np.exp(-np.array(distances) / 2) for distances in ([1, 0, 1], [0], [1.5, 0.5, 0.5, 1.5])]
    np.testing.assert_allclose(actual, np.concatenate([weights / weights.sum() for weights in span_weights]))


@pytest.fixture(scope="module")
def canvas_batch(fixture):
    """30 canvases of each of `CANVAS_REPLIES`. The first reply contains the concept with tokens 11 and 12."""
    torch.manual_seed(0)
    settings = fixture.build_settings(canvases=30)
    return CanvasColumn(CANVAS_REPLIES, [[[11, 12], [50]], []], settings, none_id=NONE_ID)[np.arange(2)]


def get_canvases(batch):
    return [canvas[canvas >= 0].tolist() for canvas in batch[""]]


def test_canvas_labels_restore_reply(canvas_batch):
    gap_indices = range(len(canvas_batch["_gaps"]))
    gap_labels = (canvas_batch["_labels"][canvas_batch["_label_gaps"] == gap].tolist() for gap in gap_indices)
    for index, canvas in enumerate(get_canvases(canvas_batch)):
        tokens = [token for retained in canvas[:-1] for token in (retained, *next(gap_labels)) if token != NONE_ID]
        assert [*tokens, 1] == CANVAS_REPLIES[index // 30]


def test_canvases_of_every_length_retain_concept_tokens(canvas_batch):
    canvases = get_canvases(canvas_batch)[:30]
    assert all(is_subsequence([11, 12], canvas) for canvas in canvases)
    assert {len(canvas) for canvas in canvases} == {4, 5, 6, 7}


def test_canvas_label_weights_sum_to_one_per_gap(canvas_batch):
    np.testing.assert_allclose(np.bincount(canvas_batch["_label_gaps"], canvas_batch["_weights"]), 1, rtol=1e-6)


def test_reply_losses_returns_none(fixture, model):
    assert model.reply_losses(fixture.build_queries()[:1], [[0]], ["fine"]) is None


def test_settings_reject_width_not_divisible_by_heads():
    with pytest.raises(BenchError, match="multiple of heads"):
        CGNAR.build_settings("paper", {"heads": 5})
