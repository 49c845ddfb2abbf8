"""Tests of the self-play components: rollout, steering, user simulators, initial states and scoring."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.corpus import Turn
from bench.data.dataset import DataFolder
from bench.data.examples import build_training_data
from bench.data.sampling import contains_sample, get_sample_indices
from bench.data.tagging.tagger import get_dataset_tagger
from bench.data.text.context_index import ContextIndex
from bench.model import RunContext
from bench.registry import Registry
from bench.runs.planning.run_data import RunData
from bench.runs.training import train_model
from bench.scoring.self_play import EpisodeOutput, score_self_play
from bench.self_play.coherence import CoherenceScorer
from bench.self_play.dialogue_state import mentions_topic
from bench.self_play.initial_states import build_initial_states
from bench.self_play.rollout import MAX_EXCHANGES, SelfPlayEnvironment, run_self_play
from bench.self_play.steering import TargetSteering, get_guidance_mode
from bench.self_play.user_simulator import PromptedUserSimulator, RetrievalUserSimulator
from bench.tasks import SELF_PLAY
from tests.self_play.fake_plugin import TOWNS, RouteDataset, TargetAgnosticModel, TargetAwareModel

CORPUS = RouteDataset().read(None)
INITIAL_STATES = build_initial_states(CORPUS, "test", "target", 7)
SIZES = st.integers(1, 300)


def train_reply_model(model_class, track="target"):
    data = build_training_data(CORPUS, track, 7)
    return train_model(model_class, model_class.build_settings("cpu"), RunContext("reply"), data)


def sum_scores(episodes, initial_states=INITIAL_STATES):
    return score_self_play(CORPUS, CORPUS.test, initial_states, episodes)[0].sum()


def get_target_distance(initial_state):
    return abs(initial_state.labels[0] - initial_state.query.path[-1])


@pytest.fixture(scope="module")
def environment():
    tagger = get_dataset_tagger(RouteDataset(), CORPUS, DataFolder.find())
    return SelfPlayEnvironment(CORPUS, "target", tagger, CoherenceScorer("en", True, "cpu"))


@pytest.fixture(scope="module")
def target_agnostic_model():
    return train_reply_model(TargetAgnosticModel)


@pytest.fixture(scope="module")
def target_agnostic_episodes(target_agnostic_model, environment):
    return run_self_play(target_agnostic_model, INITIAL_STATES, environment)


@pytest.fixture(scope="module", params=["demo", pytest.param("tgredial-mini", marks=pytest.mark.real_data)])
def builtin_corpus(request):
    return RunData.from_name(request.param, DataFolder.find(offline=True)).corpus


@pytest.fixture(scope="module")
def builtin_initial_states(builtin_corpus):
    return build_initial_states(builtin_corpus, "test", "no-target", 7)


def test_target_aware_model_reaches_every_target_by_shortest_path(environment):
    episodes = run_self_play(train_reply_model(TargetAwareModel), INITIAL_STATES, environment)
    distances = [get_target_distance(state) for state in INITIAL_STATES]
    assert [len(episode.coherences) for episode in episodes] == distances
    sums = sum_scores(episodes)
    assert sums[["conversations", "success", "near_success", "far_success"]].tolist() == [60, 60, 30, 30]
    assert sums["turns"] == sum(distances)


def test_target_agnostic_model_fails_after_max_exchanges(target_agnostic_episodes):
    failed_episodes = [episode for episode in target_agnostic_episodes if episode.arrival is None]
    assert len(failed_episodes) >= 20
    assert {len(episode.coherences) for episode in failed_episodes} == {MAX_EXCHANGES}


def test_steering_selects_top_topic_closer_to_target_than_all_previous(environment):
    def embed_on_arc(topics):
        """Return unit vectors whose similarity decreases with the distance between the indices of `topics`."""
        angles = np.arange(len(topics)) / len(topics)
        return np.stack([np.cos(angles), np.sin(angles)], 1)

    class NoTargetAssertingModel(TargetAwareModel):
        def predict(self, queries):
            assert not any(query.target for query in queries)
            return super().predict(queries)

    model = train_reply_model(NoTargetAssertingModel, "no-target")
    steering = TargetSteering(model, TOWNS, np.arange(len(TOWNS)), get_guidance_mode(model, "no-target"), embed_on_arc)
    for initial_state in INITIAL_STATES:
        state, target_id = initial_state.dialogue_state, initial_state.labels[0]
        for expected_distance in reversed(range(get_target_distance(initial_state))):
            (reply,), (topic_ids,) = steering.generate_replies([state], [[TOWNS[target_id]]])
            assert abs(topic_ids[0] - target_id) == expected_distance
            assert len(set(topic_ids)) == 5
            state = state.append_turn(state.speaker, reply, environment.tagger, topic_ids)
        # The target remains first after it was selected, since a reply can fail to mention its conditioning topic.
        _, (topic_ids,) = steering.generate_replies([state], [[TOWNS[target_id]]])
        assert topic_ids[0] == target_id


@pytest.mark.parametrize("track", ["target", "no-target"])
def test_direct_target_baseline_succeeds_in_one_turn(environment, track):
    model = train_reply_model(Registry().load_model_class("blurt"), track)
    sums = sum_scores(run_self_play(model, INITIAL_STATES, replace(environment, track=track)))
    assert sums[["success", "turns"]].tolist() == [60, 60]


@pytest.mark.parametrize("track", ["target", "no-target"])
def test_nearest_reply_baseline_ignores_target(environment, track):
    model = train_reply_model(Registry().load_model_class("nearest-reply"), track)
    episodes = run_self_play(model, INITIAL_STATES, replace(environment, track=track))
    for near_episode, far_episode in zip(episodes[::2], episodes[1::2], strict=True):
        shorter, longer = sorted((near_episode.transcript["turns"], far_episode.transcript["turns"]), key=len)
        assert longer[: len(shorter)] == shorter


def test_episodes_are_independent_of_batch(target_agnostic_model, target_agnostic_episodes, environment):
    actual = [run_self_play(target_agnostic_model, [state], environment)[0] for state in INITIAL_STATES[:6]]
    assert actual == target_agnostic_episodes[:6]


def test_retrieval_simulator_returns_distinct_user_utterances(target_agnostic_episodes):
    for episode in target_agnostic_episodes:
        utterances = [turn["text"] for turn in episode.transcript["turns"] if turn["speaker"] == "user"]
        assert len(set(utterances)) == len(utterances)
        assert not any("next comes" in utterance for utterance in utterances)


def test_retrieval_simulator_returns_reply_from_similar_context():
    state = INITIAL_STATES[0].dialogue_state
    dialogue = replace(state.dialogue, turns=(Turn("user", "fine, that was mile 7"), CORPUS.train[0].turns[3]))
    (reply,) = RetrievalUserSimulator(CORPUS).generate_replies([replace(state, dialogue=dialogue)])
    assert reply.startswith("fine")


def test_target_mention_by_simulated_user_counts_as_success(target_agnostic_model, environment):
    class AllTopicsModel(TargetAwareModel):
        def generate(self, queries, topics):
            assert {(query.speaker, query.target) for query in queries} == {("user", ())}
            assert not any(topics)
            return [" ".join(TOWNS)] * len(queries)

    simulator = PromptedUserSimulator(train_reply_model(AllTopicsModel))
    for episode in run_self_play(target_agnostic_model, INITIAL_STATES, replace(environment, partner=simulator)):
        assert episode.arrival is not None
        assert len(episode.coherences) == 1


def test_self_play_scores_match_expected_sums():
    episodes = [
        EpisodeOutput(coherences=[0.1, 0.5], arrival=0.4, bar=0.4),
        EpisodeOutput(is_far=True, coherences=[0.9, 0.2, 0.1], arrival=0.39, bar=0.4),
        EpisodeOutput(coherences=[0.6] * 8, bar=0.4),
    ]
    sums = sum_scores(episodes, INITIAL_STATES[:3])
    assert sums[["conversations", "success", "smooth_success", "turns"]].tolist() == [3, 2, 1, 5]
    assert sums[["far_success", "far_smooth_success", "far_turns", "near_turns"]].tolist() == [1, 0, 3, 2]
    assert sums[["coherence", "near_coherence"]].tolist() == pytest.approx([1.3, 0.9])


def test_initial_states_alternate_near_and_far_targets(builtin_initial_states):
    assert 100 < len(builtin_initial_states) <= 500
    assert [state.is_far for state in builtin_initial_states] == [False, True] * (len(builtin_initial_states) // 2)


def test_initial_state_contains_only_opening_turns(builtin_corpus, builtin_initial_states):
    for state in builtin_initial_states:
        expected = [turn.text for turn in builtin_corpus.test[state.dialogue].turns[: state.turn]]
        assert [turn.text for turn in state.dialogue_state.dialogue.turns] == expected


def test_target_is_absent_from_opening_and_query(builtin_corpus, builtin_initial_states):
    for state in builtin_initial_states:
        opening = builtin_corpus.test[state.dialogue].turns[: state.turn]
        target = builtin_corpus.topics[state.labels[0]]
        assert not any(mentions_topic(turn.text, target, builtin_corpus.language) for turn in opening)
        assert not state.query.target
        assert state.labels[0] not in state.query.path


def test_near_target_occurs_after_opening(builtin_corpus, builtin_initial_states):
    for state in (state for state in builtin_initial_states if not state.is_far):
        remaining_turns = builtin_corpus.test[state.dialogue].turns[state.turn :]
        assert any(builtin_corpus.topics[state.labels[0]] in turn.topics for turn in remaining_turns)


def test_sampled_initial_states_are_subset_of_all_states(builtin_corpus, builtin_initial_states):
    sampled_states = SELF_PLAY.build_examples(builtin_corpus, "test", "target", 1, 20)
    assert 0 < len(sampled_states) <= 40
    all_keys = {(state.query.id, state.labels) for state in builtin_initial_states}
    assert {(state.query.id, state.labels) for state in sampled_states} < all_keys


@given(SIZES, SIZES)
def test_sample_size_is_limited_by_dialogue_count(dialogue_count, sample_size):
    assert len(get_sample_indices(dialogue_count, sample_size)) == min(sample_size, dialogue_count)
    assert get_sample_indices(dialogue_count, None) == set(range(dialogue_count))


@given(SIZES, SIZES, SIZES)
def test_samples_are_nested(dialogue_count, sample_size, other_size):
    smaller_sample = get_sample_indices(dialogue_count, min(sample_size, other_size))
    assert smaller_sample <= get_sample_indices(dialogue_count, sample_size)
    assert contains_sample(None, sample_size)
    assert not contains_sample(sample_size, None)
    assert contains_sample(sample_size, other_size) == (other_size <= sample_size)


def test_sample_is_stable_across_releases():
    assert sorted(get_sample_indices(748, 5)) == [245, 286, 374, 610, 671]


def test_context_index_matches_rare_words_of_last_two_turns():
    index = ContextIndex([["a cat", "the the"], ["a dog", "the the"], ["a bee", "hi", "the"]], "en")
    dog_similarities, bee_similarities, unknown_similarities = index.iter_similarities(
        [["the the the", "dog"], ["a bee"], ["zebra"]]
    )
    assert dog_similarities.argmax() == 1
    assert bee_similarities[2] == 0
    assert not unknown_similarities.any()


@pytest.mark.slow
@pytest.mark.real_data
def test_coherence_scorer_ranks_reference_reply_above_mismatched_reply(data_directory):
    dialogues = RunData.from_name("personachat-mini", data_directory).corpus.valid
    pairs = [(dialogue.turns[index - 1].text, dialogue.turns[index].text) for dialogue in dialogues for index in (3, 6)]
    mismatched_pairs = [(context, pairs[index - 41][1]) for index, (context, _) in enumerate(pairs)]
    scorer = CoherenceScorer("en", False, "cpu")
    reference_scores, mismatched_scores = scorer.score_pairs(pairs), scorer.score_pairs(mismatched_pairs)
    assert (reference_scores > mismatched_scores).mean() > 0.7
    assert (mismatched_scores >= np.median(reference_scores)).mean() < 0.2
    assert scorer.score_pairs([("hello", "Hello"), ("hello", " ")]).tolist() == pytest.approx([1, 0], abs=1e-5)
