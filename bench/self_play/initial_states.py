"""The initial states and targets of self-play conversations. They depend only on the data."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

from bench.data.corpus import Corpus, Dialogue, Language, Turn
from bench.data.examples import Example, build_topic_id_map
from bench.data.sampling import get_sample_order
from bench.self_play.dialogue_state import DialogueState, mentions_topic

MAX_DIALOGUES = 250
"""The maximum number of sampled dialogues. Each starts one conversation with a near target and one with a far one."""
MIN_OPENING_TURNS = 2
"""The minimum length of the opening, which then extends up to the next scored reply."""


@dataclass(frozen=True, slots=True)
class InitialState(Example):
    """The start of a self-play conversation. Its only label is the target, and `turn` is the length of the opening."""

    dialogue_state: DialogueState
    is_far: bool


def build_initial_states(corpus: Corpus, split: str, track: str, history_length: int) -> list[Example]:
    """Return a near and a far `InitialState` for up to `MAX_DIALOGUES` dialogues of `split`, sorted by dialogue.

    `track` is unused, since both tracks have the same initial states.
    """
    dialogues, topic_to_id = corpus.split(split), build_topic_id_map(corpus.topics)
    train_topics = {topic for dialogue in corpus.train for turn in dialogue.turns for topic in turn.topics}
    far_topics = sorted(train_topics & topic_to_id.keys())
    pairs = (
        _build_state_pair(dialogues[index], index, topic_to_id, far_topics, corpus.language, history_length)
        for index in get_sample_order(len(dialogues))
    )
    return sorted(chain.from_iterable(islice(filter(None, pairs), MAX_DIALOGUES)), key=lambda state: state.dialogue)


def _build_state_pair(
    dialogue: Dialogue,
    dialogue_index: int,
    topic_to_id: Mapping[str, int],
    far_topics: list[str],
    language: Language,
    history_length: int,
) -> list[InitialState]:
    """Return two initial states: one with a target from the rest of `dialogue`, and one with a target in `far_topics`.

    Return an empty list if `dialogue` has no opening, or if either source has no topic that is absent from the opening.
    """
    turns, rng = dialogue.turns, random.Random(dialogue_index)
    opening_length = next(
        (index for index, turn in enumerate(turns) if index >= MIN_OPENING_TURNS and turn.is_reply), None
    )
    if opening_length is None:
        return []
    opening = tuple(Turn(turn.speaker, turn.text, turn.topics, turn.rejected) for turn in turns[:opening_length])

    def is_new_topic(topic: str) -> bool:
        occurrences = (
            mentions_topic(turn.text, topic, language) or topic in (*turn.topics, *turn.rejected) for turn in opening
        )
        return topic in topic_to_id and not any(occurrences)

    def sample_target(topics: Iterable[str]) -> str | None:
        return next(filter(is_new_topic, rng.sample(candidates := list(topics), len(candidates))), None)

    near_topics = dict.fromkeys(topic for turn in turns[opening_length:] for topic in turn.topics)
    pair = []
    for distance, target in (("near", sample_target(near_topics)), ("far", sample_target(far_topics))):
        if target is None:
            return []
        state = DialogueState(
            replace(dialogue, id=f"{dialogue.id}/{distance}", turns=opening), turns[opening_length].speaker, topic_to_id
        )
        query, labels = state.build_query(history_length), (topic_to_id[target],)
        pair.append(InitialState(query, labels, None, dialogue_index, opening_length, state, is_far=distance == "far"))
    return pair
