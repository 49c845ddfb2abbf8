import torch
from torch import nn

from bench import Prediction
from bench.nn.batching import Ragged
from bench.nn.functions import lookup, masked_mean
from bench.nn.model import NeuralModel, NeuralSettings
from bench.nn.recurrent import Recurrent


class Network(nn.Module):
    def __init__(self, topic_count, width, dropout):
        super().__init__()
        self.topics = nn.Parameter(torch.randn(topic_count, width) * 0.1)
        self.gru = Recurrent(width, width)
        self.dropout = nn.Dropout(dropout)
        self.mix = nn.Linear(2 * width, width)

    def forward(self, batch):
        path, target = batch["path"], batch["target"]  # Padded with -1.
        _, summary = self.gru(self.dropout(lookup(self.topics, path)), path >= 0)
        target_vector = masked_mean(lookup(self.topics, target), target >= 0)
        query_vector = self.mix(torch.cat([summary, target_vector], -1)) + target_vector
        return Prediction(query_vector @ self.topics.T, summary=summary)


class PathGru(NeuralModel):
    """A GRU over the topic path, mixed with the target."""

    name = "path-gru"
    takes_copy_head = True

    class Settings(NeuralSettings):
        width: int = 256
        path_length: int = 10
        learning_rate: float = 0.003

    profiles = {"cpu": {"width": 128}, "quick": {"width": 64}}
    ablations = {"last-topic-only": {"path_length": 1}}

    def build(self, data):
        return Network(len(data.topics), self.settings.width, self.settings.dropout)

    def encode(self, queries):
        return {
            "path": Ragged(query.path[-self.settings.path_length :] for query in queries),
            "target": Ragged(query.target for query in queries),
        }
