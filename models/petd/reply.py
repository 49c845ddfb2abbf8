"""PETD's decoder (section 3.6), which can copy from the context and from the selected topic."""

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch, Ragged
from bench.nn.decoding import CopyDecoderState
from bench.nn.functions import lookup
from bench.nn.output_layer import OutputLayer
from bench.nn.transformer import Memory, TokenEmbedding, Transformer, concatenate_memories, vectors_to_memory
from bench.nn.vocabulary import SubwordVocabulary

from .layers import build_passthrough_mlp, compute_scores
from .network import NetworkOutputs
from .settings import PETDSettings


class ReplyNetwork(nn.Module):
    """A Transformer decoder that attends to the context, the topic, the user, the path and the selected personas."""

    topic_tokens: Tensor

    def __init__(self, settings: PETDSettings, vocabulary: SubwordVocabulary, embedding: TokenEmbedding) -> None:
        """Build the decoder. `embedding` is shared with the context encoder."""
        super().__init__()
        width, dropout = settings.width, settings.dropout
        self.embedding = embedding
        self.decoder = Transformer(width, settings.decoder_layers, settings.heads, dropout, memory_count=1, causal=True)
        self.topic_marker = nn.Parameter(torch.randn(width))
        self.topic_norm = nn.LayerNorm(width)
        self.generation_mlp, self.copy_mlp = build_passthrough_mlp(settings), build_passthrough_mlp(settings)
        self.register_buffer("topic_tokens", Ragged(vocabulary.topic_token_ids).to_padded_tensor(), persistent=False)

    def forward(self, batch: Batch, outputs: NetworkOutputs) -> "PETDDecoderState":
        """Return the initial decoder state, from `batch` and the topic network's `outputs` for it."""
        assert outputs.context.tokens is not None
        # A training turn without a topic is conditioned on the predicted topic, as at test time.
        topic = torch.where(batch["topic"] >= 0, batch["topic"], outputs.scores.argmax(-1))
        topic_tokens = self.topic_tokens[topic]
        states = self.embedding(topic_tokens) + lookup(outputs.topics, topic).unsqueeze(1) + self.topic_marker
        copy_memory = concatenate_memories(outputs.context.tokens, Memory(self.topic_norm(states), topic_tokens >= 0))
        memory = concatenate_memories(
            copy_memory, vectors_to_memory(outputs.user), outputs.path, vectors_to_memory(outputs.selection.positive)
        )  # Eq. 15
        return PETDDecoderState(self, memory, copy_memory.states, torch.cat([batch["context"], topic_tokens], 1))


class PETDDecoderState(CopyDecoderState):
    """The decoder state. `source_states` and `source_tokens` describe the positions that can be copied."""

    def __init__(self, network: ReplyNetwork, memory: Memory, source_states: Tensor, source_tokens: Tensor) -> None:
        super().__init__(network.embedding, network.decoder, [memory])
        self.network, self.source_states, self.source_token_ids = network, source_states, source_tokens

    def build_output_layer(self, states: Tensor) -> OutputLayer:
        """Return the output layer for the generation logits. Eq. 16's two products are the logits of one softmax."""
        return OutputLayer(self.network.generation_mlp(states), self.embedding.weight)

    def compute_copy_logits(self, states: Tensor) -> Tensor:
        """Return the copy logits for `states`, `[batch, length, source positions]`."""
        return compute_scores(self.network.copy_mlp(states), self.source_states)

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the decoder state to the batch indices `rows` and return True."""
        self.select_decoder_rows(rows)
        self.source_states, self.source_token_ids = self.source_states[rows], self.source_token_ids[rows]
        return True
