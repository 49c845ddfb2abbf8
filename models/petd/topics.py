"""PETD's topic and persona selector. Its output conditions either PETD's decoder or a language model."""

from collections.abc import Sequence

from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.model import NeuralModel
from bench.nn.vocabulary import SubwordVocabulary

from .context import FrozenContextEncoder, TokenContextEncoder
from .inputs import InputEncoder
from .network import TopicNetwork


class PETDSelector(NeuralModel):
    """Trains and runs PETD's `TopicNetwork` without a decoder."""

    by_length = ("path",)
    profiles = {
        "cpu": {
            "width": 128,
            "heads": 4,
            "context_layers": 1,
            "path_layers": 1,
            "frozen_context": True,
            "learning_rate": 3e-4,
            "batch_size": 32,
            "patience": 3,
        },
        "quick": {"width": 64, "learning_rate": 1e-3, "epochs": 12, "max_steps": 80},
        "suite": {"width": 32, "heads": 2},
    }

    network: TopicNetwork

    def build(self, data: TrainingData) -> nn.Module:
        """Create the input encoder from `data` and return the topic network."""
        settings = self.settings
        self.encoder = self.load_pretrained_encoder(data)
        vocabulary = None if settings.frozen_context else SubwordVocabulary(data, settings.subwords)
        self.inputs = InputEncoder(settings, self.context.seed, data, self.encoder, vocabulary)
        context_encoder = (
            FrozenContextEncoder(settings) if vocabulary is None else TokenContextEncoder(settings, len(vocabulary))
        )
        topic_vectors = self.encoder.embed_words(data.topics, settings.width) * settings.width**0.5
        return TopicNetwork(settings, topic_vectors, len(self.inputs.user_ids) + 1, context_encoder)

    def encode(self, queries: Sequence[Query]) -> Columns:
        return self.inputs(queries)

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input, copy-head and `labels` columns. Counts exclude each example's dialogue."""
        queries = [example.query for example in examples]
        return {
            **self.inputs(queries, [example.dialogue for example in examples]),
            **self.encode_copy_head_inputs(queries),
            "labels": Ragged(example.labels for example in examples),
        }

    def loss(self, batch: Batch) -> Tensor:
        return self.network.compute_loss(self.network.compute_outputs(batch), batch["labels"])
