"""KGSF (Zhou et al. 2020): aligns the embeddings of a word graph and an entity graph. The decoder attends to both."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from bench.data.corpus import Graph
from bench.data.examples import Query, TrainingData
from bench.nn.batching import PAD, Batch, Columns, Ragged
from bench.nn.decoding import DecoderState, TransformerDecoderState
from bench.nn.functions import compute_cross_entropy, encode_multi_hot
from bench.nn.transformer import Memory

from ._recommender import EntityEncoder, NodeEncoder, RecommenderSettings, RecommenderTransformer, build_edge_index
from .transformer import EncoderDecoder, build_tgredial_result


class KGSFSettings(RecommenderSettings):
    alignment_epochs: NonNegativeInt = 0
    """Maximum number of epochs in the alignment stage, or 0 for no limit."""
    alignment_weight: NonNegativeFloat = 0.025
    """Weight of the alignment loss relative to the item loss."""
    batch_size: PositiveInt = 128
    reply_batch_size: PositiveInt = 128
    reply_tokens: PositiveInt = 30


class WordEncoder(NodeEncoder):
    """One graph convolution over the vocabulary. A word's node id is its token id."""

    edges: Tensor
    edge_weights: Tensor

    def __init__(self, width: int, edges: Tensor, vocabulary_size: int) -> None:
        super().__init__(width)
        edges, edge_weights = gcn_norm(edges, num_nodes=vocabulary_size)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("edge_weights", edge_weights, persistent=False)
        self.features = nn.Parameter(torch.randn(vocabulary_size, width) / width**0.5)
        self.layer = GCNConv(width, width, normalize=False)

    def compute_node_embeddings(self) -> Tensor:
        """Return the word embeddings, [vocabulary, width]."""
        return self.layer(self.features, self.edges, self.edge_weights)


class SemanticFusion(nn.Module):
    """KGSF's graph components: the two node encoders, their alignment, and a recommender that gates between them."""

    def __init__(self, settings: KGSFSettings, entity_encoder: EntityEncoder, word_encoder: WordEncoder) -> None:
        super().__init__()
        self.entity_encoder, self.word_encoder, self.alignment_weight = (
            entity_encoder,
            word_encoder,
            settings.alignment_weight,
        )
        self.gate = nn.Linear(2 * settings.graph_width, 1)
        self.alignment_projection = nn.Linear(settings.graph_width, settings.graph_width)
        self.alignment_bias = nn.Parameter(torch.zeros_like(entity_encoder.item_bias))

    def compute_alignment_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss of predicting the `entities` of `batch` from its `words`."""
        _, word_summary = self.word_encoder.pool_nodes(self.word_encoder(), batch["words"])
        return self._compute_alignment_error(self.entity_encoder(), word_summary, batch["entities"])

    def compute_item_loss(self, batch: Batch) -> Tensor:
        """Return the recommender's mean cross-entropy on `batch`, plus `alignment_weight` times the alignment loss."""
        node_embeddings = self.entity_encoder()
        _, entity_summary = self.entity_encoder.pool_nodes(node_embeddings, batch["entities"])
        _, word_summary = self.word_encoder.pool_nodes(self.word_encoder(), batch["words"])
        gate = self.gate(torch.cat([entity_summary, word_summary], -1)).sigmoid()
        scores = self.entity_encoder.score_items(node_embeddings, gate * entity_summary + (1 - gate) * word_summary)
        alignment_loss = self._compute_alignment_error(node_embeddings, word_summary, batch["entities"])
        return compute_cross_entropy(scores, batch["labels"]) + self.alignment_weight * alignment_loss

    def freeze_embeddings(self) -> None:
        """Disable gradients for all parameters, and cache the node embeddings of both encoders."""
        self.requires_grad_(False)
        self.entity_encoder.freeze_embeddings()
        self.word_encoder.freeze_embeddings()

    def _compute_alignment_error(self, node_embeddings: Tensor, word_summary: Tensor, entity_ids: Tensor) -> Tensor:
        """Return the squared error of predicting multi-hot `entity_ids` from `word_summary`, per mentioned entity."""
        targets = encode_multi_hot(entity_ids, len(node_embeddings)).float()
        predictions = functional.linear(
            self.alignment_projection(word_summary), node_embeddings, self.alignment_bias
        ).float()
        return functional.mse_loss(predictions, targets, reduction="sum") / targets.sum().clamp(min=1)


class KGSFNetwork(EncoderDecoder):
    is_node: Tensor
    """Whether each token is a node of the word graph, [vocabulary]."""

    def __init__(
        self, settings: KGSFSettings, graph: Graph, topic_count: int, node_tokens: np.ndarray, vocabulary_size: int
    ) -> None:
        """`node_tokens` holds the token id of each node of `graph`, or -1 if the node's name is not a single token."""
        super().__init__(settings, vocabulary_size, memory_count=3)
        word_encoder = WordEncoder(
            settings.graph_width, build_edge_index(graph, node_tokens, with_types=False), vocabulary_size
        )
        self.fusion = SemanticFusion(settings, EntityEncoder(settings, graph, topic_count), word_encoder)
        self.register_buffer(
            "is_node", encode_multi_hot(torch.from_numpy(node_tokens), vocabulary_size).clone(), persistent=False
        )
        self.node_projections, self.summary_projections = (
            nn.ModuleList(nn.Linear(settings.graph_width, settings.width) for _ in range(2)) for _ in range(2)
        )
        self.copy_hidden = nn.Linear(3 * settings.width, settings.width)
        self.copy_output = nn.Linear(settings.width, vocabulary_size)

    def forward(self, batch: Batch) -> DecoderState:
        """Encode `batch` and return the initial decoder state."""
        return FusedDecoderState(self, batch)


class FusedDecoderState(TransformerDecoderState):
    """Attends to the entities, the words and the text, in that order. Adds copy logits to tokens that are nodes."""

    def __init__(self, network: KGSFNetwork, batch: Batch) -> None:
        memories, summaries = [], []
        encoders = {"entities": network.fusion.entity_encoder, "words": network.fusion.word_encoder}
        for index, (column_name, encoder) in enumerate(encoders.items()):
            node_memory, summary = encoder.pool_nodes(encoder(), batch[column_name])
            memories.append(Memory(network.node_projections[index](node_memory.states), node_memory.mask))
            summaries.append(network.summary_projections[index](summary))
        super().__init__(network.embedding, network.decoder, [*memories, network.encode_context(batch["context"])])
        self.summary, self.copy_hidden = torch.cat(summaries, -1).unsqueeze(1), network.copy_hidden
        # Masking the layer's weight rows once is cheaper than masking its output at every position.
        self.copy_weight = network.copy_output.weight * network.is_node.unsqueeze(1)
        self.copy_bias = network.copy_output.bias * network.is_node

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return generation plus copy logits, [batch, length, vocabulary], for `states`, [batch, length, width]."""
        hidden = self.copy_hidden(torch.cat([self.summary.expand(-1, states.shape[1], -1), states], -1))
        return super().compute_logits(states) + functional.linear(hidden, self.copy_weight, self.copy_bias)


class KGSF(RecommenderTransformer):
    """A Transformer that also attends to aligned graph encodings of the topics and words so far. Replies only."""

    name = "kgsf"
    title = "KGSF"
    group = "other"
    citation = (
        "Zhou et al. Improving Conversational Recommender Systems via Knowledge Graph based Semantic Fusion. KDD 2020."
    )
    published = [
        build_tgredial_result(
            "SGTA, Table 2",
            "Not stated; the table's other baselines have Zhou et al.'s figures. Its graphs are not named.",
            *(40.758, 0.239, 0.042, 0.015, 0.064),
        )
    ]

    Settings = KGSFSettings
    profiles = {"quick": {"max_steps": 10}}

    replier: KGSFNetwork

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Return the untrained network, with its token embeddings initialized from pretrained word vectors."""
        assert data.graph is not None
        vocabulary, settings = self.vocabulary, self.settings
        node_tokens = np.array(
            [token_ids[0] if len(token_ids) == 1 else PAD for token_ids in vocabulary.encode_texts(data.graph.nodes)]
        )
        self.node_token_ids = set(node_tokens.tolist())
        network = KGSFNetwork(settings, data.graph, len(data.topics), node_tokens, len(vocabulary))
        with torch.no_grad():
            network.embedding.weight.copy_(
                self.load_pretrained_encoder(data).embed_words(vocabulary.token_texts, settings.width)
            )
        return network

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the columns `entities` and `words`: the distinct context tokens that are graph nodes."""
        contexts = self.vocabulary.encode_contexts(queries, self.settings.context_tokens)
        word_ids = Ragged(sorted(self.node_token_ids.intersection(context)) for context in contexts)
        return {**super().encode(queries), "words": word_ids}

    def train_replier(self, data: TrainingData) -> None:
        """Run the alignment and item stages, freeze the graph components, then train the Transformer."""
        fusion = self.replier.fusion
        self.fit_recommender("alignment", fusion, fusion.compute_alignment_loss, self.settings.alignment_epochs, data)
        self.fit_recommender("item", fusion, fusion.compute_item_loss, self.settings.epochs, data)
        fusion.freeze_embeddings()
        super().train_replier(data)
