"""PETD's topic selection, from the encoders (Eq. 2) to the scores (Eq. 13) and their losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.model import Prediction
from bench.nn.batching import Batch
from bench.nn.copy_head import CopyHead
from bench.nn.functions import compute_cross_entropy, encode_positions, gather_last_states, lookup, masked_mean
from bench.nn.transformer import Memory

from .context import EncodedContext
from .expansion import ExpansionInputs, TopicExpansion
from .layers import build_identity_linear, build_passthrough_mlp, build_path_encoder, compute_scores
from .selector import PersonaSelector, Selection
from .settings import PETDSettings

INITIAL_PATH_LOGIT = 12
"""With `identity_start`, the initial Eq. 13 logit of a topic whose embedding is parallel to the pooled path state."""
POSITION_SCALE = 0.5
"""Scale of the position encodings and the target marker, relative to topic embeddings with unit-scale entries."""


class NetworkOutputs(NamedTuple):
    """The topic network's intermediate states and scores for one batch. They are also the decoder's input."""

    context: EncodedContext
    user: Tensor
    """The user embeddings, `[batch, width]`."""
    path: Memory
    """The path states after expansion (Eq. 8)."""
    selection: Selection
    topics: Tensor
    """All topic embeddings, `[topics, width]`."""
    scores: Tensor
    """The topic logits, `[batch, topics]`."""


class TopicNetwork(nn.Module):
    """Scores topics from the context, the user, the expanded path and the selected personas."""

    def __init__(
        self, settings: PETDSettings, topic_vectors: Tensor, user_count: int, context_encoder: nn.Module
    ) -> None:
        super().__init__()
        width = settings.width
        self.has_auxiliary_loss = settings.auxiliary != "none"
        self.context = context_encoder
        self.expansion = None if settings.expansion == "none" else TopicExpansion(settings)
        self.topics = nn.Parameter(topic_vectors)
        self.user_embeddings = nn.Parameter(0.02 * torch.randn(user_count, width))
        self.target_marker = nn.Parameter(torch.randn(width))
        self.persona_projection = build_identity_linear(width)
        self.dropout = nn.Dropout(settings.dropout)
        self.path_encoder = build_path_encoder(settings)
        self.fusion = build_passthrough_mlp(settings)
        self.expanded_encoder = build_path_encoder(settings)
        self.pools_mean = settings.pooling == "mean"
        summary_vector_count = 3 if self.pools_mean else 4
        self.selector = PersonaSelector(settings, summary_vector_count * width)
        self.head = build_passthrough_mlp(
            settings, input_count=summary_vector_count + 1, identity_index=2, gain=INITIAL_PATH_LOGIT / width**0.5
        )
        self.copy_head = CopyHead(width)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic scores, `[batch, topics]`, and the mask of selected personas, `[batch, personas]`."""
        outputs = self.compute_outputs(batch)
        return Prediction(outputs.scores, personas=outputs.selection.selected)

    def compute_outputs(self, batch: Batch) -> NetworkOutputs:
        """Return the topic scores for `batch` with the intermediate states that the losses and the decoder need."""
        context, user = self.context(batch), lookup(self.user_embeddings, batch["user"])
        personas = self.persona_projection(batch["personas"])
        path = self.encode_path(batch, context.utterances, user, personas)
        summary = torch.cat([masked_mean(*context.utterances), user, self.pool_path(path, batch["is_target"] > 0)], -1)
        selection = self.selector(batch, summary, lookup(personas, batch["personas_index"]))
        topic_query = self.head(torch.cat([summary, selection.positive], -1))
        scores = self.copy_head(compute_scores(topic_query, self.topics), topic_query, batch)  # Eq. 13
        return NetworkOutputs(context, user, path, selection, self.topics, scores)

    def pool_path(self, path: Memory, is_target: Tensor) -> Tensor:
        """Return the path's vector: `[batch, width]` with `pooling=mean`, and otherwise `[batch, 2 * width]`."""
        if self.pools_mean:
            return masked_mean(*path)
        latest_state = gather_last_states(path.states, path.mask & ~is_target)
        return torch.cat([latest_state, masked_mean(path.states, is_target)], -1)

    def encode_path(self, batch: Batch, utterances: Memory, user: Tensor, personas: Tensor) -> Memory:
        """Return the path states after global topic expansion, `[batch, length, width]`, with their mask."""
        path = batch["path"]
        mask = path >= 0
        marker = (batch["is_target"] > 0).unsqueeze(-1) * self.target_marker
        entries = lookup(self.topics, path) + POSITION_SCALE * (
            encode_positions(batch["position"], user.shape[-1]) + marker
        )
        states = self.path_encoder(self.dropout(entries), mask)  # Eq. 2
        if self.expansion is not None:
            ages = torch.arange(utterances.mask.shape[1], device=path.device)
            turn_mask = (batch["age"].unsqueeze(-1) == ages) & utterances.mask.unsqueeze(1)
            utterance_states = turn_mask.to(utterances.states.dtype) @ utterances.states
            turn_states = torch.cat([utterance_states, user.unsqueeze(1).expand_as(states), states], -1)
            states = states + self.expansion(batch, ExpansionInputs(self.topics, personas, turn_states))
        return Memory(self.expanded_encoder(self.fusion(states), mask), mask)  # Eqs. 7 and 8

    def compute_loss(self, outputs: NetworkOutputs, labels: Tensor) -> Tensor:
        """Return the scalar loss of Eq. 14, plus the auxiliary loss unless `settings.auxiliary` is `none`."""
        loss = compute_cross_entropy(outputs.scores, labels)
        return (
            loss + self.selector.compute_loss(outputs.selection, outputs.topics, labels)
            if self.has_auxiliary_loss
            else loss
        )
