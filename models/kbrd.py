"""KBRD (Chen et al. 2019): the recommender's user vector is projected to a bias on the decoder's vocabulary logits."""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from bench.data.corpus import Graph
from bench.data.examples import TrainingData
from bench.nn.batching import Batch
from bench.nn.decoding import DecoderState, TransformerDecoderState
from bench.nn.functions import build_mlp, compute_cross_entropy

from ._recommender import EntityEncoder, RecommenderSettings, RecommenderTransformer
from .transformer import ZHOU_PROTOCOL, ZHOU_SOURCE, EncoderDecoder, build_tgredial_result


class KBRDSettings(RecommenderSettings):
    bias_width: PositiveInt = 512
    """Hidden width of the MLP that computes the vocabulary bias."""
    learning_rate: PositiveFloat = 3e-3
    reply_batch_size: PositiveInt = 16


class KBRDNetwork(EncoderDecoder):
    def __init__(self, settings: KBRDSettings, vocabulary_size: int, graph: Graph, topic_count: int) -> None:
        super().__init__(settings, vocabulary_size)
        self.entities = EntityEncoder(settings, graph, topic_count)
        self.vocabulary_bias = build_mlp(settings.graph_width, settings.bias_width, vocabulary_size)

    def compute_item_loss(self, batch: Batch) -> Tensor:
        """Return the recommender's mean cross-entropy on the `labels` of `batch`."""
        node_embeddings = self.entities()
        _, user_vector = self.entities.pool_nodes(node_embeddings, batch["entities"])
        return compute_cross_entropy(self.entities.score_items(node_embeddings, user_vector), batch["labels"])

    def forward(self, batch: Batch) -> DecoderState:
        """Encode `batch` and return the initial decoder state."""
        return BiasedDecoderState(self, batch)


class BiasedDecoderState(TransformerDecoderState):
    """Adds the same per-example vocabulary bias to the logits at every position."""

    def __init__(self, network: KBRDNetwork, batch: Batch) -> None:
        super().__init__(network.embedding, network.decoder, [network.encode_context(batch["context"])])
        _, user_vector = network.entities.pool_nodes(network.entities(), batch["entities"])
        self.vocabulary_bias = network.vocabulary_bias(user_vector).unsqueeze(1)

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return the biased next-token logits, [batch, length, vocabulary], for `states`, [batch, length, width]."""
        return super().compute_logits(states) + self.vocabulary_bias


class KBRD(RecommenderTransformer):
    """A Transformer whose vocabulary is biased by a graph encoding of the topics so far. Replies only."""

    name = "kbrd"
    title = "KBRD"
    group = "other"
    citation = "Chen et al. Towards Knowledge-Based Recommender Dialog System. EMNLP 2019."
    published = [build_tgredial_result(ZHOU_SOURCE, ZHOU_PROTOCOL, 28.022, 0.221, 0.028, 0.004, 0.008)]

    Settings = KBRDSettings
    profiles = {"cpu": {"bias_width": 64}}

    replier: KBRDNetwork

    def build_replier(self, data: TrainingData) -> nn.Module:
        assert data.graph is not None
        return KBRDNetwork(self.settings, len(self.vocabulary), data.graph, len(data.topics))

    def train_replier(self, data: TrainingData) -> None:
        """Train the recommender, freeze its entity embeddings, then train the Transformer."""
        self.fit_recommender("item", self.replier.entities, self.replier.compute_item_loss, self.settings.epochs, data)
        self.replier.entities.freeze_embeddings()
        super().train_replier(data)
