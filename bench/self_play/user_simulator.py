"""Simulated users for self-play. They never receive the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from bench.data.corpus import Corpus
from bench.data.text.context_index import CONTEXT_TURNS, ContextIndex
from bench.errors import BenchError
from bench.inference.batch_inference import generate_reply_batch
from bench.model import Model
from bench.self_play.dialogue_state import DialogueState


class UserSimulator(Protocol):
    """The model's conversation partner in self-play."""

    def generate_replies(self, states: Sequence[DialogueState]) -> list[str]:
        """Return the user's next utterance in each of `states`."""


class RetrievalUserSimulator:
    """Retrieves the training turn with the most similar context, among those not yet used in the conversation."""

    def __init__(self, corpus: Corpus) -> None:
        pairs = [
            (turn, [previous.text for previous in dialogue.turns[max(index + 1 - CONTEXT_TURNS, 0) : index + 1]])
            for dialogue in corpus.train
            for index, (_, turn) in enumerate(pairwise(dialogue.turns))
        ]
        if not pairs:
            raise BenchError(
                "The training split has no reply for the partner to retrieve. Add dialogues of at least two turns."
            )
        self.index = ContextIndex([context for _, context in pairs], corpus.language)
        self.texts, self.speakers = [turn.text for turn, _ in pairs], np.array([turn.speaker for turn, _ in pairs])
        self.text_to_id = {text: text_id for text_id, text in enumerate(dict.fromkeys(self.texts))}
        self.text_ids = np.array([self.text_to_id[text] for text in self.texts])

    def generate_replies(self, states: Sequence[DialogueState]) -> list[str]:
        """Return the retrieved utterance for each of `states`."""
        replies = []
        contexts = [[turn.text for turn in state.dialogue.turns] for state in states]
        for state, context, similarities in zip(states, contexts, self.index.iter_similarities(contexts), strict=True):
            # Similarities are in [0, 1], so the penalties rank turns of the model's speaker second and repeats last.
            is_repeat = np.isin(self.text_ids, [self.text_to_id.get(text, -1) for text in context])
            replies.append(self.texts[(similarities - 2 * (self.speakers == state.speaker) - 4 * is_repeat).argmax()])
        return replies


@dataclass(frozen=True)
class PromptedUserSimulator:
    """Generates the user's utterances with a language model."""

    model: Model

    def generate_replies(self, states: Sequence[DialogueState]) -> list[str]:
        """Return the utterance that `model` generates for each of `states`, without conditioning topics."""
        queries = [state.build_query(self.model.settings.history, speaker=state.partner_speaker) for state in states]
        return generate_reply_batch(self.model, queries, [()] * len(queries))
