"""Encoding of queries as the input columns of PETD's network."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bench.data.examples import Query, TrainingData
from bench.nn.batching import Columns, DeduplicatedColumn, Ragged
from bench.nn.pretrained.encoder import PretrainedEncoder
from bench.nn.vocabulary import SubwordVocabulary

from .cooccurrence import NO_DIALOGUE, CooccurrenceCounts
from .settings import PETDSettings

RANDOM_PERSONA_COUNT = 2
"""Number of personas that `selection="random"` samples, as in the paper's ablation."""
MAX_TURN_COUNT = 7
"""Cap on the `turn_count` input. The length of the paper's history reveals the turn count up to this value. A shorter
history gets the same input, so that the sweep over `history` is not confounded by the turn count."""


class SentenceEmbedder:
    """Computes frozen BERT vectors, centred on the mean of `training_texts` and scaled to unit standard deviation."""

    def __init__(self, encoder: PretrainedEncoder, width: int, training_texts: Sequence[str]) -> None:
        self.encoder, self.width = encoder, width
        self.training_mean = encoder.embed_words(training_texts or [""], width).numpy().mean(0)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the standardised vectors of `texts`, `[texts, width]`."""
        vectors = self.encoder.embed_words(texts, self.width).numpy() - self.training_mean
        return vectors / vectors.std(-1, keepdims=True).clip(min=1e-2)


class InputEncoder:
    """Converts queries to columns, with user ids and statistics from the training split."""

    def __init__(
        self,
        settings: PETDSettings,
        seed: int,
        data: TrainingData,
        encoder: PretrainedEncoder,
        vocabulary: SubwordVocabulary | None,
    ) -> None:
        """Collect the statistics of `data`. If `vocabulary` is None, utterances are encoded as frozen vectors."""
        self.settings, self.seed = settings, seed
        queries = [example.query for example in data.train.topic_examples]
        users = sorted({query.user for query in queries if query.user is not None})
        self.user_ids: dict[str | None, int] = {user: user_id for user_id, user in enumerate(users, 1)}
        """Id 0 is reserved for unknown users."""
        personas = sorted({text for query in queries for text in self.get_personas(query)})
        self.persona_embedder = SentenceEmbedder(encoder, settings.width, personas)
        utterance_texts = sorted({utterance.text for query in queries for utterance in query.history})
        self.utterance_encoder = vocabulary or SentenceEmbedder(encoder, settings.width, utterance_texts)
        uses_counts = settings.expansion == "co-occurrence"
        self.cooccurrence = CooccurrenceCounts(data.train.paths, len(data.topics)) if uses_counts else None

    def __call__(self, queries: Sequence[Query], dialogue_indices: Sequence[int] | None = None) -> Columns:
        """Return the input columns. For training `queries`, `dialogue_indices` has the index of each one's dialogue."""
        # Eq. 4 pairs each topic with its utterance, so the path is truncated to the last `history` turns.
        truncated_queries = [
            replace(query, turn_topics=query.turn_topics[-self.settings.history :]) for query in queries
        ]
        # The target is appended to the path, flagged by `is_target`, and paired with the latest utterance.
        paths = [query.path + query.target for query in truncated_queries]
        columns = {
            "path": Ragged(paths),
            "is_target": Ragged([0] * len(query.path) + [1] * len(query.target) for query in truncated_queries),
            "position": Ragged(
                [*range(len(query.path))[::-1], *range(len(query.target))[::-1]] for query in truncated_queries
            ),
            "age": Ragged(_compute_topic_ages(query) + [0] * len(query.target) for query in truncated_queries),
            "turn_count": np.array([min(len(query.turn_topics), MAX_TURN_COUNT) for query in queries], dtype=np.int64),
            "user": np.array([self.user_ids.get(query.user, 0) for query in queries], dtype=np.int64),
            "personas": DeduplicatedColumn(map(self.get_personas, queries), self.persona_embedder, ""),
            **self.encode_context(queries),
        }
        if self.settings.selection != "learned":
            columns["preselected_personas"] = Ragged(map(self.preselect_personas, queries))
        if self.cooccurrence is not None:
            columns["cooccurrence"] = self.cooccurrence.build_column(
                paths, dialogue_indices or [NO_DIALOGUE] * len(queries)
            )
        return columns

    def encode_context(self, queries: Sequence[Query]) -> Columns:
        """Return the left-padded `context` tokens or, without a vocabulary, the `utterances` vectors, newest first."""
        if isinstance(self.utterance_encoder, SubwordVocabulary):
            return {
                "context": Ragged(
                    self.utterance_encoder.encode_contexts(queries, self.settings.context_tokens), pad_left=True
                )
            }
        reversed_histories = ([utterance.text for utterance in reversed(query.history)] for query in queries)
        return {"utterances": DeduplicatedColumn(reversed_histories, self.utterance_encoder, "")}

    def get_personas(self, query: Query) -> tuple[str, ...]:
        """Return `query.personas`, or an empty tuple if `settings.personas` is false."""
        return query.personas if self.settings.personas else ()

    def preselect_personas(self, query: Query) -> Sequence[int]:
        """Return the persona indices of the positive set when `settings.selection` is `all` or `random`.

        A random sample depends only on `query` and the seed.
        """
        indices = range(len(self.get_personas(query)))
        if self.settings.selection == "all":
            return indices
        return random.Random(f"{self.seed} {query.id}").sample(indices, min(RANDOM_PERSONA_COUNT, len(indices)))


def _compute_topic_ages(query: Query) -> list[int]:
    """Return, for each topic in `query.path`, the number of turns after the turn that contains it."""
    last_index = len(query.turn_topics) - 1
    return [last_index - turn_index for turn_index, topics in enumerate(query.turn_topics) for _ in topics]
