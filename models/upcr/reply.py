"""UPCR's reply generator. It is a separate network whose inputs include neither the user nor the preferences."""

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch
from bench.nn.decoding import CopyDecoderState
from bench.nn.output_layer import OutputLayer
from bench.nn.transformer import TokenEmbedding, Transformer, concatenate_memories

from .network import SequenceEncoder
from .settings import UPCRSettings
from .topic_decoder import build_generation_layer, compute_copy_logits


class UPCRReplyNetwork(nn.Module):
    """The reply generator's encoders, decoder and output layer. `UPCRDecoderState` runs them."""

    def __init__(self, settings: UPCRSettings, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = TokenEmbedding(vocabulary_size, settings.reply_width, settings.dropout)
        self.context_encoder = SequenceEncoder(settings, self.embedding, settings.reply_layers)
        self.topic_encoder = SequenceEncoder(settings, self.embedding, settings.topic_layers)
        self.decoder = Transformer(
            settings.reply_width, settings.reply_layers, settings.heads, settings.dropout, memory_count=1, causal=True
        )
        self.generator = nn.Linear(settings.reply_width, vocabulary_size)


class UPCRDecoderState(CopyDecoderState):
    """The state of a decoder that generates a token, or copies one from the context, the path or the reply topic."""

    def __init__(self, network: UPCRReplyNetwork, batch: Batch) -> None:
        context, path, reply_topic = batch["context"], batch["path"], batch["reply_topic"]
        memory = concatenate_memories(
            network.context_encoder(context), network.topic_encoder(path), network.topic_encoder(reply_topic)
        )
        super().__init__(network.embedding, network.decoder, [memory])
        self.generator, self.source_token_ids = network.generator, torch.cat([context, path, reply_topic], 1)

    def build_output_layer(self, states: Tensor) -> OutputLayer:
        """Return the output layer that computes the generation logits for `states`."""
        return build_generation_layer(states, self.generator)

    def compute_copy_logits(self, states: Tensor) -> Tensor:
        """Return the copy logits for `states`, `[batch, length, source positions]`."""
        return compute_copy_logits(states, self.memories[0])

    def select_rows(self, rows: Tensor) -> bool:
        """Restrict the decoder state to the batch indices `rows` and return True."""
        self.select_decoder_rows(rows)
        self.source_token_ids = self.source_token_ids[rows]
        return True
