"""SGTA, Sequential Global Topic Attention. Equation numbers in this package refer to the paper."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.metadata import PublishedResult
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.decoding import DecoderState
from bench.nn.generator import Generator
from bench.nn.vocabulary import SubwordVocabulary
from bench.settings import Range

from .counts import Cooccurrence, PairTables
from .network import TARGET_POSITIONS, TopicNetwork
from .reply import ReplyNetwork
from .settings import SGTASettings

PROTOCOL = "The full training split. No code was released; the task follows TG-CRS, with one example for each label."


class SGTA(Generator):
    """Skew-normal attention over the topic path, shaped by co-occurrence across all training dialogues."""

    name = "sgta"
    title = "SGTA"
    group = "main"
    citation = (
        "Wen, Wei and Mao. Sequential Topic Selection Model with Latent Variable for Topic-Grounded Dialogue. "
        "Findings of EMNLP 2022."
    )
    published = (
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Table 1",
            protocol=PROTOCOL,
            figures={"hit@1": 0.6208, "hit@3": 0.8523, "hit@5": 0.8671},
        ),
        PublishedResult(
            family="tgredial",
            track="no-target",
            source="SGTA, Table 1",
            protocol=PROTOCOL,
            figures={"hit@1": 0.4487, "hit@3": 0.6030, "hit@5": 0.6546},
        ),
        PublishedResult(
            family="tgredial",
            track="target",
            source="SGTA, Table 2",
            protocol="Metrics follow TG-CRS, whose BLEU-2 counts bigrams alone. Perplexity's unit is not stated.",
            figures={"ppl": 8.539, "bleu-1": 0.301, "bleu-2-only": 0.080, "distinct-1": 0.023, "distinct-2": 0.124},
        ),
        PublishedResult(
            family="tgredial",
            track="target",
            source="PETD, Table 2",
            protocol="Not stated. Hit@k, BLEU-1 and Distinct repeat SGTA's own figures.",
            figures={"hit@1": 0.621, "hit@3": 0.852, "hit@5": 0.867}
            | {"ppl": 21.616, "bleu-1": 0.301, "bleu-2": 0.191, "distinct-1": 0.023, "distinct-2": 0.124},
        ),
        PublishedResult(
            family="personachat",
            track="target",
            source="PETD, Table 2",
            protocol="Not stated. PETD's own split, topics and target, which were not released.",
            figures={"hit@1": 0.664, "hit@3": 0.857, "hit@5": 0.907}
            | {"ppl": 15.648, "bleu-1": 0.327, "bleu-2": 0.207, "distinct-1": 0.047, "distinct-2": 0.241},
        ),
    )
    takes_copy_head = True

    Settings = SGTASettings
    profiles = {
        "cpu": {
            "width": 128,
            "learning_rate": 1e-3,
            "batch_size": 32,
            "reply_layers": 2,
            "reply_heads": 4,
            "reply_learning_rate": 2e-3,
            "reply_batch_size": 32,
        },
        "quick": {
            "width": 64,
            "learning_rate": 2e-3,
            "epochs": 12,
            "max_steps": 120,
            "reply_layers": 1,
            "reply_learning_rate": 6e-3,
            "reply_epochs": 8,
        },
        "suite": {"width": 32, "subwords": 300},
        "memorising": {"width": 48, "candidates": 1, "reply_learning_rate": 1e-2},
    }
    ablations = {
        "no-global": {"global_counts": False},
        "no-intra-position": {"positions": False},
        "no-sequence": {"path_topics": 1},
        "no-msn": {"skew_normal": False},
        "no-location": {"location": False},
        "no-covariance": {"covariance": False},
        "no-shape": {"shape": False},
    }
    ablation_descriptions = {
        "no-global": "The model reads no co-occurrence counts, and has no ranking loss.",
        "no-intra-position": "The model is not told where a topic stands in the path.",
        "no-sequence": "The model reads only the last topic of the path, and the target.",
        "no-msn": "Ordinary attention replaces the multivariate skew-normal distribution.",
        "no-location": "The distribution's location is zero, so attention has no product of queries and keys.",
        "no-covariance": "The distribution has no correlation between topics.",
        "no-shape": "The distribution is normal, without skew.",
    }
    search = {
        "learning_rate": Range(1e-5, 1e-2, log=True),
        "dropout": Range(0.0, 0.5),
        "path_topics": (5, 10, 20),
        "count_power": Range(0.5, 2.0),
        "gaussian_rate": Range(0.1, 10.0, log=True),
        "neighbours": (5, 10, 20),
        "rank_weight": Range(1e-4, 1.0, log=True),
    }
    by_length = ("sequence",)

    network: TopicNetwork
    vocabulary: SubwordVocabulary

    def build(self, data: TrainingData) -> nn.Module:
        """Count topic co-occurrences in the training paths and return the topic network."""
        self.start_topic = len(data.topics)
        self.counts = Cooccurrence(data.train.paths, self.start_topic + 1, self.settings.neighbours)
        self.constant_ratio: float | None = None
        """Eq. 11's ratio for every pair if `global_counts` is false: the training mean, which preserves α's scale."""
        if not self.settings.global_counts:
            pair_tables = self._encode_training_inputs(data.train.topic_examples, data)["pair"]
            self.constant_ratio = pair_tables.compute_mean_ratio()
        return TopicNetwork(
            self.load_pretrained_encoder(data).embed_words(data.topics, self.settings.width), self.settings
        )

    def encode(self, queries: Sequence[Query]) -> Columns:
        return self._encode_inputs(queries)

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input, copy-head and `labels` columns of the training `examples`."""
        return {
            **self._encode_training_inputs(examples, data),
            **self.encode_copy_head_inputs([example.query for example in examples]),
            "labels": Ragged(example.labels for example in examples),
        }

    def loss(self, batch: Batch) -> Tensor:
        return self.network.compute_loss(batch)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Train the subword vocabulary and return the reply network, initialised from the topic embeddings."""
        self.vocabulary = SubwordVocabulary(data, self.settings.subwords)
        return ReplyNetwork(self.vocabulary, self.network.topic_embeddings.detach().cpu(), self.settings)

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the topic network's columns, the `context` tokens and the top-ranked `topics` as `candidates`."""
        context = Ragged(self.vocabulary.encode_contexts(queries, self.settings.context_tokens))
        candidates = Ragged(ranked_topics[: self.settings.candidates] for ranked_topics in topics)
        return {**self.encode(queries), "context": context, "candidates": candidates}

    def encode_reply_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the reply training columns, with counts that exclude each example's dialogue."""
        return {**super().encode_reply_examples(examples, data), **self._encode_training_inputs(examples, data)}

    def start(self, batch: Batch) -> DecoderState:
        """Return the initial decoder state for `batch`. No gradient flows into the topic network."""
        with torch.no_grad():
            path_summary = self.network.encode_sequence(batch)[0]
        return self.replier(batch, path_summary)

    def _encode_training_inputs(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input columns of `examples`, with counts that exclude each example's dialogue."""
        excluded_paths = [data.train.paths[example.dialogue] for example in examples]
        return self._encode_inputs([example.query for example in examples], excluded_paths)

    def _encode_inputs(
        self, queries: Sequence[Query], excluded_paths: Sequence[Sequence[int]] | None = None
    ) -> Columns:
        """Return the `sequence`, `positions` and `pair` columns of `queries`.

        A sequence is the target followed by the last `path_topics` topics. Positions are offsets from the end of the
        target or of the path. `excluded_paths` has, for each query, a training path to subtract from the counts.
        """
        sequences, positions = [], []
        for query in queries:
            path = query.path[-self.settings.path_topics :] or (self.start_topic,)
            sequences.append((*query.target, *path))
            target_positions = [min(offset, TARGET_POSITIONS - 1) for offset in reversed(range(len(query.target)))]
            positions.append([*target_positions, *(TARGET_POSITIONS + offset for offset in reversed(range(len(path))))])
        sequence = Ragged(sequences, pad_left=True)
        tables = PairTables(sequence, self.counts, self.settings.count_power, excluded_paths)
        if self.constant_ratio is not None:
            tables.clear_counts(self.constant_ratio)
        return {"sequence": sequence, "positions": Ragged(positions, pad_left=True), "pair": tables}
