"""Self-play: all conversations advance in lockstep, until the target is mentioned or up to `MAX_EXCHANGES`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bench.data.corpus import Corpus
from bench.data.tagging.tagger import Tagger
from bench.errors import BenchError
from bench.inference.batch_inference import QUERY_BATCH_SIZE
from bench.model import Model
from bench.scoring.ranking import get_tie_break_order
from bench.scoring.self_play import EpisodeOutput
from bench.self_play.coherence import CoherenceScorer
from bench.self_play.dialogue_state import DialogueState, mentions_topic
from bench.self_play.initial_states import InitialState
from bench.self_play.steering import TargetSteering, get_guidance_mode
from bench.self_play.user_simulator import RetrievalUserSimulator, UserSimulator

MAX_EXCHANGES = 8


@dataclass(frozen=True)
class SelfPlayEnvironment:
    """The data and components that a self-play rollout needs besides the model."""

    corpus: Corpus
    track: str
    tagger: Tagger
    coherence_scorer: CoherenceScorer
    partner: UserSimulator | None = None
    """The simulated user. If None, a `RetrievalUserSimulator` is used."""


def run_self_play(
    model: Model, initial_states: Sequence[InitialState], environment: SelfPlayEnvironment
) -> list[EpisodeOutput]:
    """Run one conversation between `model` and the simulated user from each initial state, and return their outputs."""
    corpus, partner = environment.corpus, environment.partner or RetrievalUserSimulator(environment.corpus)
    if not any(turn.is_reply for dialogue in corpus.valid for turn in dialogue.turns[1:]):
        raise BenchError(
            "The valid split has no reply, which self-play needs for its coherence threshold. Add longer dialogues."
        )
    embed_texts = partial(environment.coherence_scorer.embed_texts, use_cache=True)
    steering = TargetSteering(
        model,
        corpus.topics,
        get_tie_break_order(corpus.topics),
        get_guidance_mode(model, environment.track),
        embed_texts,
    )
    states = [initial_state.dialogue_state for initial_state in initial_states]
    targets = [corpus.topics[initial_state.labels[0]] for initial_state in initial_states]
    active_indices = list(range(len(initial_states)))
    for step in range(2 * MAX_EXCHANGES):
        model.context.progress("playing", step / (2 * MAX_EXCHANGES))
        for indices in (
            active_indices[start : start + QUERY_BATCH_SIZE]
            for start in range(0, len(active_indices), QUERY_BATCH_SIZE)
        ):
            batch = [states[index] for index in indices]
            if step % 2:
                for index, state, text in zip(indices, batch, partner.generate_replies(batch), strict=True):
                    states[index] = state.append_turn(state.partner_speaker, text, environment.tagger)
            else:
                replies, reply_topics = steering.generate_replies(batch, [[targets[index]] for index in indices])
                for index, state, text, topics in zip(indices, batch, replies, reply_topics, strict=True):
                    states[index] = state.append_turn(state.speaker, text, environment.tagger, topics)
        active_indices = [
            index
            for index in active_indices
            if not mentions_topic(states[index].dialogue.turns[-1].text, targets[index], corpus.language)
        ]
    model.context.progress("judging", 1)
    return _score_episodes(initial_states, states, set(active_indices), environment)


def _score_episodes(
    initial_states: Sequence[InitialState],
    final_states: Sequence[DialogueState],
    failed_indices: set[int],
    environment: SelfPlayEnvironment,
) -> list[EpisodeOutput]:
    """Return the output of each conversation. Those at `failed_indices` did not reach their target.

    Each reply of the model, and the utterance that mentions the target, is scored for coherence with the previous turn.
    """
    pairs = {}
    for index, (initial_state, state) in enumerate(zip(initial_states, final_states, strict=True)):
        turns = state.dialogue.turns
        for position in {
            *range(initial_state.turn, len(turns), 2),
            *([] if index in failed_indices else [len(turns) - 1]),
        }:
            pairs[index, position] = turns[position - 1].text, turns[position].text
    scorer = environment.coherence_scorer
    scores = dict(zip(pairs, scorer.score_pairs([*pairs.values()]).astype(float).round(4).tolist(), strict=True))
    coherence_threshold, outputs = round(scorer.compute_median_coherence(environment.corpus.valid), 4), []
    for index, (initial_state, state) in enumerate(zip(initial_states, final_states, strict=True)):
        turns = state.dialogue.turns
        outputs.append(
            EpisodeOutput(
                is_far=initial_state.is_far,
                cues=list(state.reply_topics),
                coherences=[scores[index, position] for position in range(initial_state.turn, len(turns), 2)],
                arrival=None if index in failed_indices else scores[index, len(turns) - 1],
                bar=coherence_threshold,
                transcript={
                    "target": environment.corpus.topics[initial_state.labels[0]],
                    "speaker": state.speaker,
                    "opening": initial_state.turn,
                    "cues": [environment.corpus.topics[topic_id] for topic_id in state.reply_topics],
                    "turns": [
                        {"speaker": turn.speaker, "text": turn.text, "topics": list(turn.topics)} for turn in turns
                    ],
                },
            )
        )
    return outputs
