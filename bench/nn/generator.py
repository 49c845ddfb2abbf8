"""Base class for models that generate a reply autoregressively. Subclasses provide a `DecoderState` for each batch."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from bench.data.examples import Example, Query, TrainingData
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.decoding import DecoderState, compute_sequence_losses, compute_token_losses
from bench.nn.functions import compute_masked_average
from bench.nn.reply_model import ReplyModel, ReplySettings
from bench.nn.search import decode_greedy
from bench.nn.vocabulary import Vocabulary


class GeneratorSettings(ReplySettings):
    """Settings of every `Generator`. Subclass it to add the model's hyperparameters."""

    context_tokens: PositiveInt = 256
    """The maximum number of history tokens in the input. The most recent ones are retained."""
    reply_tokens: PositiveInt = 50
    """The maximum reply length in tokens, in training and decoding. Perplexity always covers the whole reference."""
    no_repeat: NonNegativeInt = 3
    """No n-gram of this size occurs twice in a reply, since unconstrained greedy search loops. 0 disables the rule."""


class Generator(ReplyModel):
    """Base class for autoregressive reply models. It provides teacher forcing, greedy search and perplexity.

    A subclass sets `vocabulary` and implements `build_replier`, `encode_reply` and `start`.
    """

    Settings: ClassVar[type[GeneratorSettings]] = GeneratorSettings
    profiles = {
        "cpu": {"context_tokens": 64, "reply_tokens": 40},
        "quick": {"context_tokens": 32, "reply_tokens": 30, "reply_max_steps": 100},
    }

    vocabulary: Vocabulary
    """The tokenizer of replies. Set it in `build` or `build_replier`."""

    @abstractmethod
    def start(self, batch: Batch) -> DecoderState:
        """Run the encoder on a batch and create the initial decoder state.

        Args:
            batch: The columns from `encode_reply`. Only when the training loss is computed does it also contain
                `reply` and, if `joint` is true, `labels`.

        Returns:
            A decoder state that has not consumed any reply token.
        """

    def encode_references(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the column `reply`: the token ids of each reference, truncated to `settings.reply_tokens`."""
        references = [example.reply or "" for example in examples]
        return {"reply": self._encode_reply_texts(references, self.settings.reply_tokens)}

    def compute_reply_loss(self, batch: Batch) -> Tensor:
        """Return the scalar mean token loss under teacher forcing, plus the decoder state's `extra_loss`."""
        decoder_state, reply = self.start(batch), batch["reply"]
        return (
            compute_masked_average(compute_token_losses(decoder_state, reply), reply[:, 1:] >= 0)
            + decoder_state.extra_loss
        )

    def validate_replies(self, columns: Columns) -> float:
        """Return the validation score of the reply stage: the negated mean loss per token."""
        return -float(self._compute_reference_losses(columns).sum() / max((columns["reply"].lengths - 1).sum(), 1))

    @torch.no_grad()
    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Generate replies by greedy search.

        Args:
            queries: The queries to reply to.
            topics: For each query, the topic ids that the reply is conditioned on, best first.

        Returns:
            One reply per query, of at most `settings.reply_tokens` tokens.
        """
        settings, replies = self.settings, []
        columns = {**self.encode_reply(queries, topics), "start": np.full(len(queries), self.vocabulary.start)}
        for batch in self.iter_batches(columns):
            replies += decode_greedy(
                self.start(batch), batch["start"], self.vocabulary, settings.reply_tokens, settings.no_repeat
            )
        return [self.vocabulary.decode_tokens(reply) for reply in replies]

    def reply_losses(self, queries: Sequence[Query], topics: Topics, references: Sequence[str]) -> np.ndarray:
        """Compute the negative log-likelihood of reference replies, without truncating them.

        Args:
            queries: The queries that the references reply to.
            topics: For each query, the topic ids that the reply is conditioned on, best first.
            references: One reference reply per query.

        Returns:
            The total loss of each reference in nats, [queries].
        """
        return self._compute_reference_losses(
            {**self.encode_reply(queries, topics), "reply": self._encode_reply_texts(references, None)}
        )

    @torch.no_grad()
    def _compute_reference_losses(self, columns: Columns) -> np.ndarray:
        """Return the total negative log-likelihood of each row of `columns["reply"]`, [rows]."""
        losses = [np.zeros(0)]
        for batch in self.iter_batches(columns):
            # Remove the reference and the labels, so that `start` cannot read them.
            reply = batch.pop("reply")
            batch.pop("labels", None)
            losses.append(compute_sequence_losses(self.start(batch), reply).cpu().numpy())
        return np.concatenate(losses)

    def _encode_reply_texts(self, texts: Sequence[str], max_length: int | None) -> Ragged:
        """Return the start token, then at most `max_length` tokens of each text including its end token.

        A truncated reply has no end token, so that the model does not learn to stop at the truncation point.
        """
        start_id, end_id = self.vocabulary.start, self.vocabulary.end
        return Ragged([start_id, *[*ids, end_id][:max_length]] for ids in self.vocabulary.encode_texts(texts))
