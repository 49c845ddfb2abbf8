"""DKRN: a keyword predictor, masked by the topic transitions of the training split. See docs/models/dkrn.md."""

import math
from collections.abc import Sequence

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from bench.data.examples import Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Prediction
from bench.nn.batching import Batch, Columns
from bench.nn.functions import build_mlp, encode_multi_hot, lookup
from bench.nn.recurrent import Recurrent

from ._keyword_guided import KeywordGuidedRetriever, KeywordGuidedSettings
from ._routing import RoutingLayer
from ._sparse import CurrentTopicSumColumn, count_label_transitions
from ._target import TARGET_BONUS


class DKRNSettings(KeywordGuidedSettings):
    routing_width: PositiveInt = 5200
    """Width of the predictor's hidden layer. The paper uses twice the topic count: about 5200 on both datasets."""
    routing_dropout: float = Field(0.5, ge=0, lt=1)
    """Dropout probability on the predictor's embeddings and hidden layer."""


class RoutedPredictor(nn.Module):
    """A GRU over the current topics, followed by an MLP over all topics and the routing mask."""

    def __init__(self, settings: DKRNSettings, topic_embeddings: nn.Parameter) -> None:
        super().__init__()
        self.topic_embeddings = topic_embeddings
        self.dropout = nn.Dropout(settings.routing_dropout)
        self.topic_encoder = Recurrent(settings.width, settings.hidden)
        self.output = build_mlp(
            settings.hidden, settings.routing_width, len(topic_embeddings), settings.routing_dropout
        )
        # A topic that is always masked gets no gradient. With an initial logit of 0 it would outrank trained topics.
        nn.init.constant_(self.output.get_parameter("3.bias"), -math.log(len(topic_embeddings)))
        self.routing = RoutingLayer(settings.hidden)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic logits and the routing mask, each [batch, topics], and the GRU's final state as summary."""
        current_topics = batch["current"]
        summary = self.topic_encoder(self.dropout(lookup(self.topic_embeddings, current_topics)), current_topics >= 0)[
            1
        ]
        return self.routing(self.output(summary), batch["transition_counts"] > 0, summary, batch)


class DKRN(KeywordGuidedRetriever):
    """Predicts from the current topics, among those that followed them in training, and retrieves a reply."""

    name = "dkrn"
    title = "DKRN"
    group = "main"
    citation = (
        "Qin, Ye, Tang and Liang. Dynamic Knowledge Routing Network for Target-Guided Open-Domain Conversation. "
        "AAAI 2020."
    )
    aids = (TARGET_BONUS,)
    takes_copy_head = True
    Settings = DKRNSettings
    profiles = {
        "cpu": {"routing_width": 256, "learning_rate": 5e-3, "patience": 4},
        "quick": {"routing_width": 64, "learning_rate": 2e-2},
    }
    published = [
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Table 1",
            protocol="By label. The released code routes by the test labels; whether this run did is not stated.",
            figures={"hit@1": 0.4015, "hit@3": 0.4821, "hit@5": 0.5068},
        ),
        PublishedResult(
            family="personachat",
            track="target",
            source="PETD, Table 2",
            protocol="Not stated, nor how the target was given. The released code routes by the test labels.",
            figures={"hit@1": 0.468, "hit@3": 0.515, "hit@5": 0.533},
        ),
    ]

    def build(self, data: TrainingData) -> nn.Module:
        """Count the topic transitions in `data`, and return the untrained predictor."""
        self.transition_matrix = count_label_transitions(data)
        return RoutedPredictor(self.settings, self.build_embeddings(data, data.topics))

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return the base columns and `transition_counts`: how often each topic followed the current topics."""
        return {**super().encode(queries), "transition_counts": CurrentTopicSumColumn(queries, self.transition_matrix)}

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean binary cross-entropy over all topics, in which masked topics have weight 0."""
        prediction = self.run_network(batch)
        scores = prediction.scores.float()
        targets = encode_multi_hot(batch["labels"], scores.shape[1]).float()
        return functional.binary_cross_entropy_with_logits(scores, targets, prediction.allowed.float())
