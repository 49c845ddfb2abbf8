"""The topic predictor: three LSTMs over one embedding table."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from bench.model import Prediction
from bench.nn.batching import Batch, Ragged
from bench.nn.functions import lookup, masked_mean

from .lstm import encode_rows, encode_suffixed_rows

TargetSuffix = tuple[int, ...]
"""The final tokens of an input: the target's tokens and a separator, or empty if there is no target."""


class ProfileColumn:
    """A column of (sentence, suffix) pairs. A batch has each distinct sentence once, even with several suffixes."""

    padding_side = "right"

    def __init__(
        self, pairs: Sequence[tuple[str, TargetSuffix]], tokenize: Callable[[list[str]], list[list[int]]]
    ) -> None:
        id_by_sentence: dict[str, int] = {}
        self.sentence_ids = np.array(
            [id_by_sentence.setdefault(sentence, len(id_by_sentence)) for sentence, _ in pairs]
        )
        self.sentences = Ragged(tokenize(list(id_by_sentence)))
        self.suffixes = Ragged([suffix for _, suffix in pairs])

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the distinct sentences of `rows`, each row's suffix, and each row's index into those sentences."""
        unique_ids, sentence_index = np.unique(self.sentence_ids[rows], return_inverse=True)
        return {
            "_sentences": self.sentences[unique_ids],
            "_suffixes": self.suffixes[rows],
            "_sentence_index": sentence_index,
        }


class TopicNetwork(nn.Module):
    """A linear classifier over the final states of the conversation, path and profile LSTMs."""

    def __init__(self, word_vectors: Tensor, topic_count: int, dropout: float) -> None:
        super().__init__()
        width = word_vectors.shape[1]
        self.embedding = nn.Embedding.from_pretrained(word_vectors * math.sqrt(width), freeze=False)
        self.conversation, self.path, self.profile = (nn.LSTM(width, width) for _ in range(3))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(3 * width, topic_count)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic scores, `[batch, topics]`, and the concatenated LSTM states, `[batch, 3 * width]`."""
        conversation_state = encode_rows(self.conversation, self.embedding, batch["conversation"])
        path_state = encode_rows(self.path, self.embedding, batch["path"])
        summary = self.dropout(torch.cat([conversation_state, path_state, self._encode_profiles(batch)], -1))
        return Prediction(self.output(summary), summary=summary)

    def _encode_profiles(self, batch: Batch) -> Tensor:
        """Return the mean final state of each example's profile sentences with their suffix, `[batch, width]`."""
        sentences, suffixes = batch["profile_sentences"], batch["profile_suffixes"]
        states = encode_suffixed_rows(
            self.profile, self.embedding, sentences, batch["profile_sentence_index"], suffixes
        )
        return masked_mean(lookup(states, batch["profile_index"]), batch["profile_index"] >= 0)
