"""The context encoder of Eq. 2. It returns one state per utterance, newest first."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch
from bench.nn.functions import encode_positions, lookup
from bench.nn.transformer import Memory, TokenEmbedding, Transformer
from bench.nn.vocabulary import SubwordVocabulary

from .settings import PETDSettings


class EncodedContext(NamedTuple):
    """The utterance states, and the token states if the encoder's input is tokens."""

    utterances: Memory
    tokens: Memory | None = None


def encode_turn_positions(ages: Tensor, turn_counts: Tensor, width: int) -> Tensor:
    """Return sinusoidal encodings of `ages` and `turn_counts` in half of `width` each, `[batch, length, width]`.

    `ages` is the number of later utterances at each position. `turn_counts`, `[batch]`, is each query's turn count.
    """
    ages, turn_counts = torch.broadcast_tensors(ages, turn_counts.unsqueeze(1))
    return torch.cat([encode_positions(ages, width // 2), encode_positions(turn_counts, width - width // 2)], -1)


class TokenContextEncoder(nn.Module):
    """A Transformer over the concatenated utterances. An utterance's state is the mean of its token states."""

    def __init__(self, settings: PETDSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.history_length = settings.history
        self.embedding = TokenEmbedding(vocabulary_size, settings.width, settings.dropout)
        self.encoder = Transformer(settings.width, settings.context_layers, settings.heads, settings.dropout)

    def forward(self, batch: Batch) -> EncodedContext:
        """Return the utterance states, `[batch, history, width]`, and the token states, `[batch, length, width]`."""
        tokens = batch["context"]
        mask = tokens >= 0
        # The tokens are left-padded, so positions are relative to the newest token.
        vectors = self.embedding(tokens, -tokens.shape[1])
        ages = (tokens == SubwordVocabulary.separator).flip(1).cumsum(1).flip(1) - 1
        states = self.encoder(vectors + encode_turn_positions(ages, batch["turn_count"], vectors.shape[-1]), mask)
        membership = (
            ages.unsqueeze(1) == torch.arange(self.history_length, device=ages.device).unsqueeze(1)
        ) & mask.unsqueeze(1)
        utterance_states = membership / membership.sum(-1, keepdim=True).clamp(min=1) @ states
        return EncodedContext(Memory(utterance_states, membership.any(-1)), Memory(states, mask))


class FrozenContextEncoder(nn.Module):
    """A Transformer over one frozen BERT vector per utterance."""

    def __init__(self, settings: PETDSettings) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(settings.width, settings.width), nn.Dropout(settings.dropout))
        self.encoder = Transformer(settings.width, settings.context_layers, settings.heads, settings.dropout)

    def forward(self, batch: Batch) -> EncodedContext:
        """Return the utterance states, `[batch, utterances, width]`, without token states."""
        index = batch["utterances_index"]
        vectors = self.projection(lookup(batch["utterances"], index))
        ages = torch.arange(index.shape[1], device=index.device)
        states = self.encoder(vectors + encode_turn_positions(ages, batch["turn_count"], vectors.shape[-1]), index >= 0)
        return EncodedContext(Memory(states, index >= 0))
