import random
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import Query, Utterance, build_topic_id_map, build_training_data, make_split
from bench.errors import BenchError
from bench.model import RunContext
from bench.models.upcr import UPCR
from bench.models.upcr.neighbours import count_successors, select_neighbours
from bench.models.upcr.topic_decoder import (
    EPSILON,
    DecoderSources,
    mix_distributions,
    sample_gumbel_factors,
    sample_gumbel_softmax,
)
from bench.nn.decoding import compute_token_losses
from bench.runs.training import train_model
from bench.scoring.ranking import compute_ranking_scores
from bench.testing import ModelFixture


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(UPCR)


@pytest.fixture(scope="module")
def data(fixture):
    return fixture.build_training_data()


@pytest.fixture(scope="module")
def model(fixture):
    return fixture.train_model("reply", long_term=10, short_term=5, turn_topics=5, max_steps=1, reply_max_steps=1)


@pytest.fixture
def batch(data, model):
    return next(model.iter_batches(model.encode_examples(data.train.topic_examples[:12], data)))


def encode_inputs(network, batch):
    """Return the `(batch, context, path)` arguments of the preference and policy methods of `network`."""
    return batch, network.context(batch["context"]), network.prior.topics(batch["path"])


def sample_distributions(model, batch):
    """Return the distributions of each prior and posterior by name, sampled with a fixed seed."""
    torch.manual_seed(0)
    samples = model.network.sample_preferences(*encode_inputs(model.network, batch))
    return {
        f"{preference_name} {distribution_name}": distribution
        for preference_name, (prior, prior_rows, posterior, _) in samples.items()
        for distribution_name, distribution in {"prior": prior[prior_rows], "posterior": posterior}.items()
    }


def shift_ids(ids, id_count):
    return torch.where(ids >= 0, (ids + 1) % id_count, ids)


def has_gradient(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()), allow_unused=True, retain_graph=True)
    return any(gradient is not None and gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("user", {"long_term prior", "long_term posterior"}),
        ("path", {"short_term prior", "short_term posterior"}),
        ("context", {"short_term prior", "short_term posterior"}),
        ("labels", {"short_term posterior"}),
        ("dialogue", {"long_term posterior"}),
    ],
)
def test_input_column_affects_only_expected_distributions(model, batch, column, expected):
    original = sample_distributions(model, batch)
    modified = sample_distributions(model, batch | {column: shift_ids(batch[column], len(model.users))})
    assert {name for name in original if not torch.equal(original[name], modified[name])} == expected


def test_prediction_ignores_label_columns(model, batch):
    inputs = {name: values for name, values in batch.items() if name not in ("labels", "slots", "dialogue")}
    assert torch.equal(model.network(inputs).scores, model.network(batch).scores)


def test_mix_distributions_normalizes_generation_and_copy_logits_jointly():
    ids, copy_logits = torch.tensor([[2, -1, 2]]), torch.tensor([[[0.0, 0.0, 9.0, 0.0]]])
    mixtures = torch.tensor([[[0.25, 0.75, 0, 0]]])
    copy_distribution = mix_distributions(torch.full((1, 1, 6), -torch.inf), copy_logits, ids, mixtures)
    torch.testing.assert_close(copy_distribution[0, 0], torch.tensor([0.25, 0.75, 2, 0, 0, 0]) / 3)
    joint_distribution = mix_distributions(torch.zeros(1, 1, 6), copy_logits, ids, mixtures)
    torch.testing.assert_close(joint_distribution, (3 * copy_distribution + 1) / 9)


def test_policy_copies_memory_topics_and_maps_other_tokens_to_unknown_id(model, batch, monkeypatch):
    network = model.network
    monkeypatch.setattr(network.policy.generator.bias, "data", torch.full((network.unknown_id + 1,), -1e9))
    sources = DecoderSources(*network.build_policy_sources(*encode_inputs(network, batch), []))
    _, distributions = network.policy.decode_greedy(sources, 1, network.stop_id)
    for index, distribution in enumerate(distributions):
        memory_topics = {
            topic for name in ("path", "context_topics", "neighbours") for topic in batch[name][index].tolist()
        }
        assert set(distribution.nonzero().flatten().tolist()) == memory_topics - {-1} | {network.unknown_id}
        assert distribution.sum().item() == pytest.approx(1)


def test_posterior_cannot_copy_labels(model, batch, monkeypatch):
    topic_count = model.network.stop_id
    monkeypatch.setattr(model.network.posterior.short_term.generator.bias, "data", torch.full((topic_count,), -1e9))
    copyable_topics = {*batch["path"].flatten().tolist(), *batch["context_topics"].flatten().tolist()}
    label = min(set(range(topic_count)) - copyable_topics)
    distributions = sample_distributions(model, batch | {"labels": torch.full_like(batch["labels"], label)})
    assert not distributions["short_term posterior"][..., label].any()


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_divergence_loss_trains_priors_and_policy_loss_trains_posteriors(model, batch, mixed_precision):
    batch = {name: values if name == "user" else values[:2] for name, values in batch.items()}
    with torch.autocast("cpu", torch.bfloat16, mixed_precision):
        losses = model.network.compute_losses(batch)
    prior, posterior = model.network.prior, model.network.posterior
    submodule_names = ("long_term.decoder", "long_term.generator", "short_term.generator", "users.encoder")
    for name in submodule_names:
        assert has_gradient(losses["divergence"], prior.get_submodule(name))
        assert not has_gradient(losses["policy"], prior.get_submodule(name))
    for name in (*submodule_names, "topics.encoder"):
        assert not has_gradient(losses["divergence"], posterior.get_submodule(name))
        assert has_gradient(losses["policy"], posterior.get_submodule(name))


def test_parallel_pass_matches_sequential_sampling(model, batch):
    decoder, length = model.network.prior.short_term, 4
    sources = DecoderSources(model.network.prior.topics(batch["path"]), batch["path"])
    actual, noise = decoder.sample_sequence(sources, length)
    embedding_table, samples, step_distributions = decoder.embedding.weight[:-1], noise[:, :0], []
    for step in range(length):
        step_distributions.append(decoder(samples @ embedding_table, sources)[:, -1:])
        sample = (step_distributions[-1].log() + noise[:, step : step + 1].log()).softmax(-1)
        samples = torch.cat([samples, sample.detach()], 1)
    expected = torch.cat(step_distributions, 1)
    torch.testing.assert_close(actual, expected)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(distributions.square().sum(), list(decoder.parameters()), retain_graph=True)
        for distributions in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


def test_gumbel_softmax_argmax_frequencies_match_distribution():
    torch.manual_seed(0)
    distribution = torch.tensor([0.6, 0.3, 0.1])
    topic_ids = sample_gumbel_softmax(distribution, sample_gumbel_factors((20_000, 3), distribution.device)).argmax(-1)
    torch.testing.assert_close(topic_ids.bincount() / len(topic_ids), distribution, atol=0.015, rtol=0)


def test_regulariser_matches_pairwise_formula(model):
    distributions = (3 * torch.randn(2, 4, 7)).softmax(-1)
    log_distributions = (distributions + EPSILON).log()
    divergences = [
        (distributions[:, step] * (log_distributions[:, step] - log_distributions[:, other_step])).sum(-1)
        for step, other_step in permutations(range(4), 2)
    ]
    expected = 0.005 * (-(distributions * log_distributions).sum((1, 2)) - torch.stack(divergences).mean(0))
    torch.testing.assert_close(model.network.compute_regulariser(distributions, log_distributions), expected)


def test_decoded_preferences_have_configured_lengths_and_valid_topic_ids(data, model, batch):
    preferences = model.network.decode_preferences(*encode_inputs(model.network, batch))
    assert {name: topics.shape[1] for name, topics in preferences.items()} == {"long_term": 10, "short_term": 5}
    for topics in preferences.values():
        assert topics.min() >= 0
        assert topics.max() < len(data.topics)


@pytest.mark.parametrize("disabled_names", [["long_term"], ["short_term"], ["long_term", "short_term"]])
def test_zero_length_disables_preference(fixture, data, batch, disabled_names):
    network = UPCR(fixture.build_settings(**dict.fromkeys(disabled_names, 0)), RunContext()).build(data)
    preferences = network.decode_preferences(*encode_inputs(network, batch))
    assert set(preferences) == {"long_term", "short_term"} - set(disabled_names)
    assert sum(network.compute_losses(batch).values()).isfinite()
    assert network(batch).scores.isfinite().all()


def test_policy_targets_are_labels_followed_by_stop_id(model, batch):
    for targets, labels in zip(batch["slots"], batch["labels"], strict=True):
        assert targets[targets >= 0].tolist() == [*labels[labels >= 0].tolist(), model.network.stop_id]


def test_predicted_sequence_is_padded_from_stop_id(model, batch, monkeypatch):
    decoded_ids = torch.tensor([[4, 2, model.network.stop_id, 7]])
    monkeypatch.setattr(model.network.policy, "decode_greedy", lambda *_: (decoded_ids, torch.ones(1, 9)))
    assert model.network(batch).sequence.tolist() == [[4, 2, -1, -1]]


def test_neighbours_split_slots_and_exclude_rejected_topics():
    paths = [[(0,), (2,)], [(0,), (), (3,)], [(0,), (3,)], [(1,), (4, 5)], [(6,), (1,)]]
    counts = count_successors([[Utterance("a", "", topics) for topics in path] for path in paths], 7)
    query = Query("q", "a", (), ((6,), (0, 1), ()))
    assert select_neighbours(query, counts, 9) == [3, 2, 4, 5]
    assert select_neighbours(query, counts, 2) == [3, 4]
    assert select_neighbours(replace(query, rejected=(1,)), counts, 2) == [3, 2]
    assert select_neighbours(replace(query, rejected=(0, 1)), counts, 2) == [1]


def test_training_neighbours_use_leave_one_dialogue_out_counts(data, model):
    examples = [example for example in data.train.topic_examples if example.dialogue == 0]
    counts = count_successors(data.train.dialogues[1:], len(data.topics))
    expected = [
        topic for example in examples for topic in select_neighbours(example.query, counts, model.settings.neighbours)
    ]
    assert model.encode_examples(examples, data)["neighbours"].values[:-1].tolist() == expected
    assert model.encode([example.query for example in examples])["neighbours"].values[:-1].tolist() != expected


def test_persona_set_identifies_user_without_user_id(fixture, data):
    model = UPCR(fixture.build_settings(), RunContext())
    examples = [replace(example, query=replace(example.query, user=None)) for example in data.train.examples]
    model.build(replace(data, train=replace(data.train, examples=examples)))
    query = examples[0].query
    queries = [query, replace(query, personas=query.personas[::-1]), replace(query, personas=("new",))]
    batch = next(model.iter_batches(model.encode(queries)))
    assert batch["user"][batch["user_index"]].flatten().tolist() == [1, 1, 0]


@pytest.mark.slow
def test_upcr_learns_deterministic_transition():
    """The label is the user's random topic id plus 7, modulo 20. No utterance text mentions a topic."""
    rng, topics = random.Random(0), tuple(f"topic{index}" for index in range(20))

    def build_random_dialogue(user_index):
        turns = []
        for topic_id in rng.choices(range(20), k=3):
            labels = (topics[(topic_id + 7) % 20],)
            turns += [Turn("user", "go on", (topics[topic_id],)), Turn("guide", "i see", labels, labels=labels)]
        return Dialogue("d", tuple(turns), f"user{user_index}")

    splits = [tuple(map(build_random_dialogue, range(*bounds))) for bounds in ((200,), (200, 230), (230, 290))]
    corpus = Corpus("en", topics, *splits)
    data = build_training_data(corpus, "no-target", 7, synthetic=True)
    settings = UPCR.build_settings("cpu", {"width": 32, "long_term": 4, "short_term": 2, "patience": 1})
    model = train_model(UPCR, settings, RunContext(), data)
    examples = make_split(corpus.test, build_topic_id_map(topics), "no-target", 7).topic_examples
    predicted_topics = compute_ranking_scores(model.predict([example.query for example in examples])).argmax(1)
    assert model.converged
    assert np.mean(predicted_topics == [example.labels[0] for example in examples]) >= 0.95


def test_reply_loss_depends_on_first_topic_but_not_user(fixture, model):
    query = fixture.build_queries("reply")[0]
    queries = [query, replace(query, user="other", personas=()), query, query]
    base_loss, *modified_losses = model.reply_losses(queries, [[0, 1], [0, 1], [0, 2], [1, 0]], ["fine"] * 4)
    assert [loss == pytest.approx(base_loss, abs=1e-5) for loss in modified_losses] == [True, True, False]


def test_reply_loss_weights_replies_equally_regardless_of_length(fixture, data, model):
    examples = [replace(fixture.build_examples("reply")[0], reply=text) for text in ("a", "a b c d e f")]
    batch = next(model.iter_batches(model.encode_reply_examples(examples, data)))
    mean_losses = [losses[losses > 0].mean() for losses in compute_token_losses(model.start(batch), batch["reply"])]
    torch.testing.assert_close(model.compute_reply_loss(batch), sum(mean_losses) / 2)


@pytest.mark.parametrize("setting_name", ["width", "reply_width"])
def test_settings_reject_width_not_divisible_by_heads(setting_name):
    with pytest.raises(BenchError, match="a multiple of heads"):
        UPCR.build_settings("paper", {setting_name: 100})
