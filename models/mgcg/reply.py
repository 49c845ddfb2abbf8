"""The reply generator, a reconstruction: a GRU with attention and latent selection among the predicted topics."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.batching import Batch
from bench.nn.decoding import DecoderState
from bench.nn.functions import compute_masked_softmax, lookup
from bench.nn.output_layer import OutputLayer
from bench.nn.precision import disable_autocast
from bench.nn.recurrent import Recurrent
from bench.nn.transformer import Memory
from bench.nn.vocabulary import SubwordVocabulary

from .._latent_topic_selection import LatentTopicSelector


class ReplyNetwork(nn.Module):
    """Bidirectional GRU encoders for the context and the reference reply, and the layers of the GRU decoder."""

    def __init__(self, vocabulary: SubwordVocabulary, word_vectors: Tensor, dropout: float) -> None:
        super().__init__()
        width = word_vectors.shape[1]
        self.embedding_table = nn.Parameter(functional.normalize(word_vectors, dim=-1))
        self.context_encoder, self.reply_encoder = (Recurrent(width, width, bidirectional=True) for _ in range(2))
        self.choice = LatentTopicSelector(vocabulary, self.embedding_table, 2 * width, 2 * width, bow_from_mixture=True)
        self.state_projection, self.memory_projection = nn.Linear(2 * width, width), nn.Linear(2 * width, width)
        self.cell = nn.GRUCell(3 * width, width)
        self.output = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Return the scaled embeddings of `tokens` after dropout, `[batch, length, width]`."""
        return self.dropout(lookup(self.embedding_table, tokens) * math.sqrt(self.embedding_table.shape[1]))

    def forward(self, batch: Batch) -> DecoderState:
        """Return the initial decoder state, with the topic selection loss as its `extra_loss`."""
        mask = batch["context"] >= 0
        states, query = self.context_encoder(self.embed_tokens(batch["context"]), mask)
        reply_summary = (
            self.reply_encoder(self.embed_tokens(batch["reply"]), batch["reply"] >= 0)[1] if "reply" in batch else None
        )
        topic_vector, loss = self.choice(self.embedding_table, batch, query, reply_summary)
        context = Memory(self.memory_projection(states).float(), mask)
        decoder_state = GRUDecoderState(self, self.state_projection(query).float().tanh(), topic_vector, context)
        decoder_state.extra_loss = loss
        return decoder_state


class GRUDecoderState(DecoderState):
    """The state of a GRU decoder whose input is the previous token, the topic vector and attention over the context."""

    def __init__(self, network: ReplyNetwork, hidden: Tensor, topic_vector: Tensor, context: Memory) -> None:
        self.network, self.hidden, self.topic_vector, self.context = network, hidden, topic_vector, context
        self.is_static = False

    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens`, `[batch, length]`, and return the hidden state after each, `[batch, length, width]`."""
        (memory, mask), states = self.context, []
        # The recurrent state accumulates rounding errors over all steps, so bfloat16 is not precise enough.
        with disable_autocast(tokens.device):
            for token_embedding in self.network.embed_tokens(tokens).unbind(1):
                attention = compute_masked_softmax(self.hidden.unsqueeze(1) @ memory.mT, mask.unsqueeze(1))
                inputs = torch.cat([token_embedding, self.topic_vector, (attention @ memory).squeeze(1)], -1)
                hidden = self.network.cell(inputs, self.hidden)
                self.hidden = self.hidden.copy_(hidden) if self.is_static else hidden
                states.append(self.hidden)
        return torch.stack(states, 1)

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the next-token logits for `states`, `[batch, length, vocabulary]`."""
        return self._build_output_layer(states).compute_logits()

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of each of `targets`, `[batch, length]`."""
        return self._build_output_layer(states).compute_losses(targets)

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the decoder state to the batch indices `rows` and return True."""
        self.hidden, self.topic_vector = self.hidden[rows], self.topic_vector[rows]
        self.context = Memory(self.context.states[rows], self.context.mask[rows])
        return True

    def make_static(self, step_count: int) -> list[Tensor]:
        self.is_static = True
        return [self.hidden]

    def _build_output_layer(self, states: Tensor) -> OutputLayer:
        """Return the output layer for `states`, with its weights tied to the embedding table."""
        return OutputLayer(self.network.output(self.network.dropout(states)), self.network.embedding_table)
