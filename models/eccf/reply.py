"""The GRU decoder, which generates a token or copies a node."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.nn.batching import Batch
from bench.nn.decoding import DecoderState
from bench.nn.functions import MASKED_LOGIT, compute_masked_average
from bench.nn.recurrent import Float32GRUCell
from bench.nn.transformer import Memory, concatenate_memories

from .._target import TargetBonus
from .network import ECCFNetwork, EncoderOutput, is_in_topics
from .settings import ECCFSettings


class GatedCopyDecoder(nn.Module):
    """Holds the decoder's parameters. `GatedCopyDecoderState` implements the computation."""

    node_tokens: Tensor

    def __init__(self, settings: ECCFSettings, vocabulary_size: int, node_tokens: Tensor) -> None:
        """`node_tokens` holds the token id of each graph node, or -1 if the node's name is not a single token."""
        super().__init__()
        width, node_width = settings.width, settings.node_width
        self.register_buffer("node_tokens", node_tokens, persistent=False)
        input_widths = [settings.word_width + width, *[width] * (settings.layers - 1)]
        self.cells = nn.ModuleList(Float32GRUCell(input_width, width) for input_width in input_widths)
        self.text_key_projection, self.node_key_projection = nn.Linear(width, width), nn.Linear(node_width, width)
        self.topic_bonus = TargetBonus(width)
        self.attention_projection = nn.Linear(2 * width + node_width, width)
        self.gate = nn.Linear(width, 1)
        self.output_layer = nn.Linear(width, vocabulary_size)
        self.dropout = nn.Dropout(settings.dropout)


class GatedCopyDecoderState(DecoderState):
    """Decodes one batch. Each state is the output vector concatenated with the attention logits over the nodes."""

    def __init__(self, network: ECCFNetwork, decoder: GatedCopyDecoder, encoded: EncoderOutput, batch: Batch) -> None:
        self.network, self.decoder, self.encoded = network, decoder, encoded
        # A conditioning topic that is not in the subgraph is appended for the decoder only. In training it is the
        # label, which must not leak into the encoder.
        extra_topic = batch["topic"].masked_fill(is_in_topics(batch["topic"], batch["nodes"]), -1)
        self.node_memory = concatenate_memories(
            encoded.nodes, Memory(network.embed_nodes(extra_topic), extra_topic >= 0)
        )
        node_ids = functional.pad(torch.cat([batch["nodes"], extra_topic], 1), (1, 0), value=-1)
        self.copy_tokens = decoder.node_tokens[node_ids].masked_fill(node_ids < 0, -1).unsqueeze(1)
        self.is_topic = is_in_topics(node_ids, batch["topic"])
        scale = math.sqrt(encoded.final_state.shape[-1])
        self.text_keys = decoder.text_key_projection(encoded.text.states) / scale
        self.node_keys = decoder.node_key_projection(self.node_memory.states) / scale
        self.hidden_states = [encoded.final_state] * len(decoder.cells)
        self.last_output = torch.zeros_like(encoded.final_state)
        self.is_static = False

    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens`, [batch, length], and return the state after each, [batch, length, width + nodes]."""
        return torch.stack(
            [self._decode_step(embedding) for embedding in self.network.embed_tokens(tokens).unbind(1)], 1
        )

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the log of the gated mixture of generation and copy probabilities, [batch, length, vocabulary]."""
        token_log_probs, copy_scores, gate_logits = self._compute_mixture_components(states)
        copy_scores = torch.zeros_like(token_log_probs).scatter_add(
            -1, self.copy_tokens.clamp(min=0).expand_as(copy_scores), copy_scores.exp()
        )
        return (
            (token_log_probs.exp() * (-gate_logits).sigmoid() + copy_scores * gate_logits.sigmoid())
            .clamp(min=1e-30)
            .log()
        )

    def compute_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return -log p of `targets`, [batch, length], without scattering copy probabilities over the vocabulary."""
        token_log_probs, copy_log_probs, gate_logits = self._compute_mixture_components(states)
        targets = targets.clamp(min=0).unsqueeze(-1)
        generation_term = token_log_probs.gather(-1, targets) + functional.logsigmoid(-gate_logits)
        copy_terms = copy_log_probs.masked_fill(self.copy_tokens != targets, MASKED_LOGIT) + functional.logsigmoid(
            gate_logits
        )
        return -torch.cat([generation_term, copy_terms], -1).logsumexp(-1)

    def compute_gate_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the copy gate's mean binary cross-entropy. Its label is 1 where `targets` is a copyable node."""
        is_node = (self.copy_tokens == targets.unsqueeze(-1)).any(-1, keepdim=True)
        losses = functional.binary_cross_entropy_with_logits(
            self._compute_gate_logits(states), is_node.float(), reduction="none"
        )
        return compute_masked_average(losses.squeeze(-1), targets >= 0)

    def make_static(self, step_count: int) -> list[Tensor]:
        self.is_static = True
        return [*self.hidden_states, self.last_output]

    def _update_tensor(self, tensor: Tensor, value: Tensor) -> Tensor:
        """Return `value`, or after `make_static`, `tensor` overwritten with it."""
        return tensor.copy_(value) if self.is_static else value

    def _decode_step(self, token_embedding: Tensor) -> Tensor:
        """Consume `token_embedding`, [batch, word_width], and return the next state, [batch, width + nodes]."""
        decoder, text_memory, node_memory = self.decoder, self.encoded.text, self.node_memory
        state = torch.cat([token_embedding, self.last_output], -1)
        for layer_index, cell in enumerate(decoder.cells):
            hidden = self.hidden_states[layer_index]
            state = self.hidden_states[layer_index] = self._update_tensor(hidden, cell(state, hidden))
        text_logits = _compute_attention_logits(self.text_keys, state).masked_fill(~text_memory.mask, MASKED_LOGIT)
        node_logits = _compute_attention_logits(self.node_keys, state) + decoder.topic_bonus(state, self.is_topic)
        node_logits = node_logits.masked_fill(~node_memory.mask, MASKED_LOGIT)
        attention_outputs = [
            _apply_attention(text_logits, text_memory.states),
            _apply_attention(node_logits, node_memory.states),
        ]
        output = decoder.attention_projection(torch.cat([state, *attention_outputs], -1))
        self.last_output = self._update_tensor(self.last_output, output)
        return torch.cat([decoder.dropout(self.last_output).float(), node_logits], -1)

    def _compute_gate_logits(self, states: Tensor) -> Tensor:
        """Return the copy gate's logits, [batch, length, 1]. They are masked for an example with no copyable node."""
        gate_logits = self.decoder.gate(states[..., : self.decoder.gate.in_features]).float()
        return gate_logits.masked_fill((self.copy_tokens < 0).all(-1, keepdim=True), MASKED_LOGIT)

    def _compute_mixture_components(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-probabilities over the vocabulary and over the single-token nodes, and the gate logits.

        The shapes are [batch, length, vocabulary], [batch, length, nodes] and [batch, length, 1].
        """
        output_vectors, node_logits = states.tensor_split([self.decoder.output_layer.in_features], -1)
        copy_log_probs = node_logits.masked_fill(self.copy_tokens < 0, MASKED_LOGIT).log_softmax(-1)
        return (
            self.decoder.output_layer(output_vectors).float().log_softmax(-1),
            copy_log_probs,
            self._compute_gate_logits(states),
        )


def _compute_attention_logits(keys: Tensor, query: Tensor) -> Tensor:
    """Return the dot products, [batch, length], of `query`, [batch, width], with `keys`, [batch, length, width]."""
    return (query.unsqueeze(1) @ keys.mT).squeeze(1).float()


def _apply_attention(logits: Tensor, states: Tensor) -> Tensor:
    """Return the sum of `states`, [batch, length, width], weighted by the softmax of `logits`, as [batch, width]."""
    return (logits.softmax(-1).unsqueeze(1) @ states).squeeze(1)
