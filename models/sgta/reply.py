"""The reply generator (section 3.4): a Transformer with latent selection among the predicted topics."""

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch
from bench.nn.decoding import StandardDecoderState
from bench.nn.functions import masked_mean
from bench.nn.transformer import Memory, TokenEmbedding, Transformer, concatenate_memories, vectors_to_memory
from bench.nn.vocabulary import SubwordVocabulary

from .._latent_topic_selection import LatentTopicSelector
from .settings import SGTASettings


class ReplyNetwork(nn.Module):
    """A Transformer encoder-decoder that attends to the context and to a weighted sum of the candidate topics."""

    def __init__(self, vocabulary: SubwordVocabulary, topic_vectors: Tensor, settings: SGTASettings) -> None:
        super().__init__()
        width = settings.width
        transformer_arguments = width, settings.reply_layers, settings.reply_heads, settings.dropout
        self.embedding = TokenEmbedding(len(vocabulary), width, settings.dropout)
        self.encoder = Transformer(*transformer_arguments)
        self.decoder = Transformer(*transformer_arguments, memory_count=1, causal=True)
        with torch.no_grad():
            # Initialise topic tokens from `topic_vectors`. If two topics have the same token, the later one is used.
            topic_by_token = {int(token): topic for topic, token in enumerate(vocabulary.topic_token) if token >= 0}
            self.embedding.weight[list(topic_by_token)] = topic_vectors[list(topic_by_token.values())]
        self.choice = LatentTopicSelector(vocabulary, self.embedding.weight, 2 * width, width, bow_from_mixture=False)
        if settings.identity_start:
            # The prior is initialised to Eq. 16. The posterior also favours the topics that occur in the reply.
            nn.init.eye_(self.choice.prior.weight)
            nn.init.eye_(self.choice.posterior.weight)
            nn.init.eye_(self.choice.posterior.weight[:, -width:])

    def forward(self, batch: Batch, path_summary: Tensor) -> StandardDecoderState:
        """Return the initial decoder state, with the topic selection loss as its `extra_loss`.

        `path_summary` is the topic predictor's F_n, `[batch, width]`.
        """
        context = self._encode_tokens(batch["context"])
        query = torch.cat([path_summary, masked_mean(*context)], -1)
        reply_summary = masked_mean(*self._encode_tokens(batch["reply"])) if "reply" in batch else None
        topic_vector, loss = self.choice(self.embedding.weight, batch, query, reply_summary)
        decoder_state = StandardDecoderState(
            self.embedding, self.decoder, [concatenate_memories(vectors_to_memory(topic_vector), context)]
        )
        decoder_state.extra_loss = loss
        return decoder_state

    def _encode_tokens(self, tokens: Tensor) -> Memory:
        """Return the encoder states of `tokens`, `[batch, length, width]`, with their mask."""
        return Memory(self.encoder(self.embedding(tokens), tokens >= 0), tokens >= 0)
