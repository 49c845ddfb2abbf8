"""The plain Transformer baseline (Vaswani et al. 2017). KBRD and KGSF extend it."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from bench.data.examples import Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.decoding import DecoderState, StandardDecoderState
from bench.nn.generator import Generator, GeneratorSettings
from bench.nn.transformer import Memory, TokenEmbedding, Transformer
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

ZHOU_SOURCE = "Zhou et al. 2020, Table 4"
ZHOU_PROTOCOL = "jieba words with a custom dictionary, a title as one word. Perplexity is for each word."


def build_tgredial_result(source: str, protocol: str, *metric_values: float) -> PublishedResult:
    """Return a published TG-ReDial result on the `target` track.

    `metric_values` are ppl, bleu-1, bleu-2-only, distinct-1 and distinct-2, in that order.
    """
    metric_names = ("ppl", "bleu-1", "bleu-2-only", "distinct-1", "distinct-2")
    values_by_metric = dict(zip(metric_names, metric_values, strict=True))
    return PublishedResult(
        family="tgredial", track="target", source=source, protocol=protocol, figures=values_by_metric
    )


class TransformerSettings(GeneratorSettings):
    width: PositiveInt = 300
    """Width of the hidden states and of the feed-forward blocks."""
    layers: PositiveInt = 2
    heads: PositiveInt = 2
    reply_batch_size: PositiveInt = 64
    clip: NonNegativeFloat = 0.1
    patience: PositiveInt = 5

    multiples = {"width": "heads"}


class EncoderDecoder(nn.Module):
    """A Transformer whose encoder, decoder and output layer share one embedding table."""

    def __init__(self, settings: TransformerSettings, vocabulary_size: int, memory_count: int = 1) -> None:
        """`memory_count` is the number of memories that the decoder cross-attends to."""
        super().__init__()
        common_args = settings.width, settings.layers, settings.heads, settings.dropout
        self.embedding = TokenEmbedding(vocabulary_size, settings.width, settings.dropout)
        self.encoder = Transformer(*common_args, hidden=settings.width, norm_first=False)
        self.decoder = Transformer(
            *common_args, hidden=settings.width, norm_first=False, memory_count=memory_count, causal=True
        )

    def encode_context(self, tokens: Tensor) -> Memory:
        """Return the encoder states of `tokens`, [batch, length, width], with their padding mask."""
        return Memory(self.encoder(self.embedding(tokens), tokens >= 0), tokens >= 0)

    def forward(self, batch: Batch) -> DecoderState:
        """Encode the `context` column of `batch` and return the initial decoder state."""
        return StandardDecoderState(self.embedding, self.decoder, [self.encode_context(batch["context"])])


class PlainTransformer(Generator):
    """An encoder and a decoder over the history's text alone. Replies only."""

    name = "transformer"
    title = "Transformer"
    group = "other"
    citation = "Vaswani et al. Attention Is All You Need. NeurIPS 2017."
    published = [build_tgredial_result(ZHOU_SOURCE, ZHOU_PROTOCOL, 32.856, 0.287, 0.071, 0.013, 0.083)]
    tasks = ("reply",)
    predicts_topics = False
    by_length = ("context",)

    Settings: ClassVar[type[TransformerSettings]] = TransformerSettings
    profiles = {
        "cpu": {
            "width": 128,
            "reply_batch_size": 32,
            "reply_learning_rate": 2e-3,
            "patience": 2,
        },
        "quick": {"width": 64, "layers": 1, "reply_learning_rate": 6e-3},
        "suite": {"width": 48},
        "memorising": {"reply_learning_rate": 1e-2},
    }
    search = {"reply_learning_rate": Range(1e-4, 1e-2, log=True), "dropout": Range(0.0, 0.4)}

    vocabulary: SubwordVocabulary

    def train(self, data: TrainingData) -> None:
        """Learn the subword vocabulary, then build and train the network.

        Args:
            data: The training and validation splits.
        """
        self.vocabulary = SubwordVocabulary(data, self.settings.subwords)
        super().train(data)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Create the reply network.

        Args:
            data: The training and validation splits. Unused, because `train` has already built the vocabulary.

        Returns:
            The untrained encoder-decoder, which the base class stores as `self.replier`.
        """
        return EncoderDecoder(self.settings, len(self.vocabulary))

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Convert queries to the reply network's input columns.

        Args:
            queries: The queries to reply to.
            topics: Each query's conditioning topics. This model ignores them.

        Returns:
            The column `context`: the last `settings.context_tokens` token ids of each query's history.
        """
        return {"context": Ragged(self.vocabulary.encode_contexts(queries, self.settings.context_tokens))}

    def start(self, batch: Batch) -> DecoderState:
        """Run the encoder on a batch.

        Args:
            batch: A batch of the columns from `encode_reply`.

        Returns:
            The initial decoder state.
        """
        return self.replier(batch)
