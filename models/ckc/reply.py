"""CKC's retriever. It shares neither embeddings nor graph layer with the topic predictor."""

import torch
from torch import Tensor, nn

from bench.nn.batching import Batch
from bench.nn.functions import compute_masked_max, lookup, masked_mean
from bench.nn.recurrent import Recurrent

from .._retrieval import DualEncoder
from .graph import GraphLayer, merge_concept_summary
from .settings import CKCSettings


class ConceptDualEncoder(DualEncoder):
    """Scores a reply as enc(context) · enc(reply) + λ/2 (x̄ · x̄' + ḡ · ḡ').

    x̄ and ḡ are the means of `GraphLayer`'s outputs over the predicted keywords, x̄' and ḡ' over the reply's keywords.
    """

    def __init__(self, settings: CKCSettings, word_embeddings: nn.Parameter) -> None:
        super().__init__()
        self.word_embeddings, self.keyword_weight = word_embeddings, settings.keyword_weight
        self.dropout = nn.Dropout(settings.dropout)
        self.graph_layer = GraphLayer(settings.width)
        self.encoders = nn.ModuleDict(
            {
                column_name: Recurrent(settings.width, settings.hidden, bidirectional=True)
                for column_name in ("context", "candidate")
            }
        )

    def embed_contexts(self, batch: Batch) -> Tensor:
        """Return [enc(context); λ/2 x̄; λ/2 ḡ], [batch, 2 * hidden + 2 * width]."""
        return self._embed_column(batch, "context", self.keyword_weight / 2)

    def embed_replies(self, batch: Batch) -> Tensor:
        """Return [enc(reply); x̄'; ḡ'], [batch, 2 * hidden + 2 * width]."""
        return self._embed_column(batch, "candidate", 1.0)

    def compute_loss(self, scores: Tensor) -> Tensor:
        """Return the mean softmax cross-entropy of `scores`, [batch, candidates], whose column 0 is the positive."""
        return -scores.log_softmax(1)[:, 0].mean()

    def _embed_column(self, batch: Batch, column_name: str, keyword_weight: float) -> Tensor:
        """Return the text vector joined with `keyword_weight` times the keyword means, [batch, 2 * hidden + 2 * width].

        `column_name` is "context" or "candidate".
        """
        node_vectors, node_states = self.graph_layer(self.word_embeddings, batch, f"{column_name}_nodes")
        concept_indices, keyword_indices = (
            batch[f"{column_name}_nodes_concepts"],
            batch[f"{column_name}_nodes_keywords"],
        )
        text_vector = merge_concept_summary(
            self._encode_sequence(column_name, self.word_embeddings, batch[column_name]),
            self._encode_sequence(column_name, node_states, concept_indices),
            concept_indices,
        )
        keyword_means = masked_mean(
            lookup(torch.cat([node_vectors, node_states], -1), keyword_indices), keyword_indices >= 0
        )
        return torch.cat([text_vector, keyword_weight * keyword_means], -1)

    def _encode_sequence(self, column_name: str, embedding_table: Tensor, indices: Tensor) -> Tensor:
        """Return the max-pooled GRU states, [batch, 2 * hidden], over the rows of `embedding_table` at `indices`."""
        states = self.encoders[column_name](self.dropout(lookup(embedding_table, indices)), indices >= 0)[0]
        return compute_masked_max(states, indices >= 0)
