"""The context encoder, the concept flow encoder and the two-level concept planner.

The concepts are the topics plus one extra entry, STOP. STOP ends a plan, and also starts it, represents an utterance
without topics, and is the head of a turn that has no other head. The tails of STOP are all topics.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.utils import scatter, softmax

from bench.model import Prediction
from bench.nn.batching import Batch, Ragged
from bench.nn.copy_head import CopyHead
from bench.nn.functions import MASKED_LOGIT, compute_masked_average, compute_masked_softmax, encode_multi_hot, lookup
from bench.nn.key_value_cache import KeyValueCache
from bench.nn.recurrent import Float32GRUCell
from bench.nn.transformer import Memory, TokenEmbedding, Transformer

from .._target import TargetBonus
from .settings import CGNARSettings


def build_transformer(
    settings: CGNARSettings, layer_count: int, memory_count: int = 0, causal: bool = False
) -> Transformer:
    """Return a Transformer of `layer_count` layers that cross-attends to `memory_count` memories."""
    common_args = settings.width, layer_count, settings.heads, settings.dropout
    return Transformer(*common_args, hidden=settings.feed_forward, memory_count=memory_count, causal=causal)


class HeadColumn:
    """A column of head concepts. A batch has the heads of all its examples in one flat array."""

    padding_side = "right"

    def __init__(self, heads: Ragged, neighbours: Ragged) -> None:
        """`heads` has a row for each example, and `neighbours` a row for each concept."""
        self.heads, self.neighbours = heads, neighbours

    def __len__(self) -> int:
        return len(self.heads)

    def __getitem__(self, row_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays of the examples at `row_indices`, keyed by suffix.

        - No suffix: the concept id of each head, [heads].
        - `_example_indices`: the index in the batch of each head's example, [heads].
        - `_neighbours`: the padded neighbours of each head, [heads, neighbours].
        """
        padded_heads = self.heads[row_indices]
        heads = padded_heads[padded_heads >= 0]
        return {
            "": heads,
            "_example_indices": np.nonzero(padded_heads >= 0)[0].copy(),
            "_neighbours": self.neighbours[heads],
        }


class ConceptFlowEncoder(nn.Module):
    """A GRU over the utterances. Its input at each step is an attention-weighted sum of the utterance's concepts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.initial_state = nn.Parameter(torch.zeros(width))
        self.feature_projection, self.query_projection = nn.Linear(width, width), nn.Linear(width, width)
        self.input_projection = nn.Linear(2 * width, width)
        self.cell = Float32GRUCell(width, width)

    def forward(self, concept_embeddings: Tensor, mask: Tensor) -> Tensor:
        """Return the final state, [batch, width].

        `concept_embeddings` is [batch, utterances, concepts, width], and `mask` is [batch, utterances, concepts].
        """
        state = self.initial_state.expand(len(concept_embeddings), -1)
        for features, step_mask in zip(
            functional.elu(self.feature_projection(concept_embeddings)).unbind(1), mask.unbind(1), strict=True
        ):
            weights = compute_masked_softmax((features * self.query_projection(state).unsqueeze(1)).sum(-1), step_mask)
            attention_output = (weights.unsqueeze(-1) * features).sum(1)
            next_state = self.cell(self.input_projection(torch.cat([attention_output, state], -1)).tanh(), state)
            state = torch.where(step_mask.any(-1, keepdim=True), next_state, state)
        return state


class EncoderOutput(NamedTuple):
    memory: Memory
    """The state of each utterance, [batch, utterances, width]."""
    flow_state: Tensor
    """The final state of the concept flow encoder, [batch, concept_width]."""
    tail_keys: Tensor
    """The attention key of each concept as a tail, [concepts, concept_width]."""


class Planner(nn.Module):
    """Decodes a sequence of concepts. Each step mixes the heads' distributions β over their tails with weights π."""

    label_counts: Tensor

    def __init__(
        self,
        settings: CGNARSettings,
        vocabulary_size: int,
        topic_embeddings: Tensor,
        label_counts: Tensor,
        min_plan_length: int,
    ) -> None:
        """`topic_embeddings`, [topics, concept_width], initializes the concept embeddings."""
        super().__init__()
        width, concept_width = settings.width, settings.concept_width
        self.stop_id, self.tail_sample_size = len(topic_embeddings), settings.tails
        self.min_plan_length, self.max_plan_length = min_plan_length, settings.longest_plan
        self.register_buffer("label_counts", label_counts, persistent=False)
        self.token_embedding = TokenEmbedding(vocabulary_size, width, settings.dropout)
        self.concept_embeddings = nn.Parameter(functional.pad(topic_embeddings, (0, 0, 0, 1)))
        self.utterance_encoder = build_transformer(settings, settings.utterance_layers)
        self.context_encoder = build_transformer(settings, settings.context_layers)
        self.flow_encoder = ConceptFlowEncoder(concept_width)
        self.input_projection = nn.Linear(concept_width, width)
        self.decoder = build_transformer(settings, settings.planner_layers, memory_count=1, causal=True)
        self.tail_query, self.tail_key = (
            nn.Linear(width + 2 * concept_width, concept_width),
            nn.Linear(concept_width, concept_width),
        )
        self.group_projection = nn.Linear(2 * concept_width, concept_width)
        self.head_query, self.head_key = (
            nn.Linear(width + concept_width, concept_width),
            nn.Linear(concept_width, concept_width),
        )
        self.target_bonus, self.copy_head = TargetBonus(width + concept_width), CopyHead(width + concept_width)
        self.dropout = nn.Dropout(settings.concept_dropout)

    def encode_utterances(self, batch: Batch) -> Memory:
        """Return the utterance states of `batch`, [batch, utterances, width], with their padding mask.

        `utterance_encoder`'s state at each utterance's start token is the input of `context_encoder`.
        """
        tokens, utterance_indices = batch["utterances"], batch["utterances_index"]
        start_states = self.utterance_encoder(self.token_embedding(tokens), tokens >= 0)[:, 0]
        inputs = self.token_embedding.add_position_encoding(
            lookup(start_states, utterance_indices) / start_states.shape[-1] ** 0.5
        )
        return Memory(self.context_encoder(inputs, utterance_indices >= 0), utterance_indices >= 0)

    def encode_context(self, batch: Batch) -> EncoderOutput:
        """Return the utterance states and the concept flow state of `batch`, and the tail keys."""
        utterance_indices = batch["concepts_index"]
        concept_ids = batch["concepts"][utterance_indices].masked_fill(utterance_indices.unsqueeze(-1) < 0, -1)
        flow_state = self.flow_encoder(self._embed_concepts(concept_ids), concept_ids >= 0)
        return EncoderOutput(
            self.encode_utterances(batch), flow_state, functional.elu(self.tail_key(self.concept_embeddings))
        )

    def build_tail_mask(self, batch: Batch) -> Tensor:
        """Return the mask of each head's tails, [heads, concepts].

        The tails are the head's neighbours, the head itself, STOP and the `never_masked` topics. In training, at most
        `tail_sample_size` neighbours are sampled. If the head is STOP, every concept is a tail.
        """
        heads, neighbours = batch["heads"].unsqueeze(1), batch["heads_neighbours"]
        if self.training and neighbours.shape[1] > self.tail_sample_size:
            random_keys = torch.rand_like(neighbours, dtype=torch.float32).masked_fill(neighbours < 0, -1)
            neighbours = neighbours.gather(1, random_keys.topk(self.tail_sample_size).indices)
        tail_ids = [
            neighbours,
            heads,
            batch["never_masked"][_get_example_indices(batch)],
            torch.full_like(heads, self.stop_id),
        ]
        return encode_multi_hot(torch.cat(tail_ids, 1), self.stop_id + 1) | (heads == self.stop_id)

    def compute_step_summaries(
        self, encoded: EncoderOutput, previous_ids: Tensor, offset: int = 0, cache: KeyValueCache | None = None
    ) -> Tensor:
        """Return [m; q] after each of `previous_ids`, [batch, steps, width + concept_width].

        m is the decoder's state and q the concept flow state. `offset` is the position of the first of `previous_ids`.
        """
        inputs = self.input_projection(self._embed_concepts(previous_ids))
        inputs = self.token_embedding.add_position_encoding(inputs / inputs.shape[-1] ** 0.5, offset)
        states = self.decoder(inputs, memories=[encoded.memory], cache=cache)
        return torch.cat([states, encoded.flow_state.unsqueeze(1).expand(-1, states.shape[1], -1)], -1)

    def compute_distributions(
        self, encoded: EncoderOutput, summary: Tensor, tail_mask: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Return π over each example's heads, [heads, steps, 1], and β over their tails, [heads, steps, concepts].

        `summary` is the result of `compute_step_summaries`. `tail_mask` has the shape of β.
        """
        example_indices, summary = _get_example_indices(batch), self.dropout(summary)
        is_target = encode_multi_hot(batch["target"], self.stop_id + 1).unsqueeze(1)
        bonuses = self.copy_head(self.target_bonus(summary, is_target), summary, batch)
        summary = summary.index_select(0, example_indices)
        head_embeddings = self._embed_concepts(batch["heads"]).unsqueeze(1).expand(-1, summary.shape[1], -1)
        queries = functional.elu(self.tail_query(torch.cat([summary, head_embeddings], -1)))
        tail_logits = (queries @ encoded.tail_keys.T).float() + bonuses.index_select(0, example_indices)
        tail_probabilities = tail_logits.masked_fill(~tail_mask, MASKED_LOGIT).softmax(-1)
        group_vectors = self.group_projection(torch.cat([tail_probabilities @ encoded.tail_keys, queries], -1)).tanh()
        head_logits = (functional.elu(self.head_query(summary)) * functional.elu(self.head_key(group_vectors))).sum(
            -1, keepdim=True
        )
        # A head with no remaining tail gets probability 0.
        head_logits = head_logits.float().masked_fill(~tail_mask.any(-1, keepdim=True), MASKED_LOGIT)
        return softmax(head_logits, example_indices, num_nodes=len(encoded.flow_state)), tail_probabilities

    def compute_loss(self, encoded: EncoderOutput, batch: Batch) -> Tensor:
        """Return the mean negative log-likelihood of the `plan` column of `batch`, with teacher forcing.

        A plan starts and ends with STOP. Its concepts are added to every head's tails, in this method only.
        """
        plan, example_indices, concept_count = batch["plan"], _get_example_indices(batch), self.stop_id + 1
        previous_ids, targets = plan[:, :-1], plan[:, 1:]
        steps = torch.arange(previous_ids.shape[1], device=plan.device)
        prefix_ids = previous_ids.unsqueeze(1).masked_fill(
            (steps > steps.unsqueeze(1)) | (previous_ids == self.stop_id)[:, None], -1
        )
        is_tail = self.build_tail_mask(batch) | encode_multi_hot(plan[example_indices], concept_count)
        is_tail &= (batch["heads"] >= 0).unsqueeze(1)  # A padding head has no tail, and therefore probability 0.
        tail_mask = is_tail.unsqueeze(1) & ~encode_multi_hot(prefix_ids[example_indices], concept_count)
        head_probabilities, tail_probabilities = self.compute_distributions(
            encoded, self.compute_step_summaries(encoded, previous_ids), tail_mask, batch
        )
        joint_probabilities = head_probabilities * tail_probabilities.gather(
            -1, targets[example_indices].clamp(min=0).unsqueeze(-1)
        )
        target_probabilities = scatter(joint_probabilities.squeeze(-1), example_indices, dim_size=len(plan))
        return compute_masked_average(-(target_probabilities + 1e-30).log(), targets >= 0)

    def compute_step_probabilities(
        self, encoded: EncoderOutput, summary: Tensor, tail_mask: Tensor, batch: Batch
    ) -> Tensor:
        """Return one step's concept probabilities, [batch, concepts]: the sum of π · β over each example's heads.

        `summary` is [batch, 1, width + concept_width], and `tail_mask` is [heads, concepts].
        """
        head_probabilities, tail_probabilities = self.compute_distributions(
            encoded, summary, tail_mask.unsqueeze(1), batch
        )
        return scatter(
            (head_probabilities * tail_probabilities)[:, 0] * tail_mask,
            batch["heads_example_indices"],
            dim_size=len(summary),
        )

    def decode_plan(self, encoded: EncoderOutput, batch: Batch) -> Prediction:
        """Return a prediction whose `sequence` is the greedy plan, [batch, max_plan_length], padded with -1.

        `scores` and `allowed` are [batch, topics]. A tail's score is its log-probability at the first step, and any
        other topic's score is its training label count.
        """
        example_indices, tail_mask, batch_size = (
            batch["heads_example_indices"],
            self.build_tail_mask(batch),
            len(encoded.flow_state),
        )
        allowed = scatter(tail_mask[:, :-1].float(), example_indices, dim_size=batch_size) > 0
        selected_ids, cache = example_indices.new_full((batch_size, 1), self.stop_id), KeyValueCache()
        step_probabilities, sequence = [], []
        for step in range(self.max_plan_length):
            summary = self.compute_step_summaries(encoded, selected_ids, step, cache)
            step_probabilities.append(self.compute_step_probabilities(encoded, summary, tail_mask, batch))
            max_probability, best_topic = step_probabilities[-1][:, :-1].max(-1, keepdim=True)
            should_stop = (max_probability == 0) | (
                (step_probabilities[-1][:, -1:] > max_probability) & (step >= self.min_plan_length)
            )
            selected_ids = best_topic.masked_fill(
                should_stop | ((selected_ids == self.stop_id) & (step > 0)), self.stop_id
            )
            sequence.append(selected_ids.masked_fill(selected_ids == self.stop_id, -1))
            tail_mask = tail_mask & ~encode_multi_hot(sequence[-1][example_indices], self.stop_id + 1)
        scores = torch.where(allowed, (step_probabilities[0][:, :-1] + 1e-30).log(), self.label_counts)
        return Prediction(scores, allowed=allowed, sequence=torch.cat(sequence, 1))

    def forward(self, batch: Batch) -> Prediction:
        """Encode `batch` and return the prediction of `decode_plan`: topic scores, mask and greedy plan."""
        return self.decode_plan(self.encode_context(batch), batch)

    def _embed_concepts(self, concept_ids: Tensor) -> Tensor:
        """Return the embeddings of `concept_ids` after dropout, [..., concept_width]. Padding gives zeros."""
        return self.dropout(lookup(self.concept_embeddings, concept_ids))


def _get_example_indices(batch: Batch) -> Tensor:
    """Return the index of each head's example, [heads]. Padding heads belong to the first example."""
    return batch["heads_example_indices"].clamp(min=0)
