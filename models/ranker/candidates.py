"""Construction of the learners' input: the candidate topics of each query and their features."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.data.examples import Example, Query, TrainingData
from bench.errors import BenchError
from bench.model import RunContext

from .._sparse import build_count_matrix
from .candidate_generators import NamedArrays, compute_proposals, fit_mixture_weights
from .counts import CountStatistics, TrainingMatrices
from .features import FeatureExtractor
from .folds import iter_folds
from .matrices import find_top_columns, split_into_chunks
from .sparse_features import QueryMatrices, vectorize_queries
from .text import TextAnalyzer
from .topic_features import TopicFeatures

CALIBRATION_SAMPLE_SIZE = 2000
"""The approximate maximum number of turns that are used to fit the mixture weights and the feature scaler."""

CandidateRows = dict[str, np.ndarray]
"""Arrays with one row per query.

`topics`, `base` (the score before the learned residual) and the optional `is_label` have shape `[queries, candidates]`.
`features` has shape `[queries, candidates, features]`.
"""


class CandidateBuilder:
    """Selects `candidate_count` topics per query with a mixture of proposals, and computes their features."""

    def __init__(self, data: TrainingData, embeddings: np.ndarray, candidate_count: int) -> None:
        self.candidate_count, self.topic_count = candidate_count, len(data.topics)
        self.analyzer = TextAnalyzer(data.topics, data.train.texts, data.language)
        self.topic_features = TopicFeatures(data, self.analyzer, embeddings)

    def fit_training_rows(self, data: TrainingData, settings: Any, context: RunContext) -> CandidateRows:
        """Fit the counts, the mixture weights and the scaler on the training split, and return its candidate rows.

        Each row is computed from out-of-fold counts, which exclude the row's dialogue.
        """
        matrices, examples = TrainingMatrices(data.train, self.analyzer, self.topic_features), data.train.topic_examples
        rng = np.random.default_rng(context.seed)
        sample_fraction = min(1, settings.turns / len(examples))
        chunks: list[CandidateRows] = []
        for fold_index, (indices, dialogue_mask) in enumerate(iter_folds(data, settings.folds, rng)):
            context.progress("features", fold_index / settings.folds)
            indices = rng.choice(indices, math.ceil(sample_fraction * len(indices)), replace=False)
            self.counts, held_out = CountStatistics(matrices, dialogue_mask), [examples[index] for index in indices]
            if not fold_index:
                self.proposal_weights = fit_mixture_weights(
                    np.concatenate(list(self._iter_label_probabilities(held_out[:CALIBRATION_SAMPLE_SIZE])))
                )
            chunks += (
                self._sample_training_rows(held_out[chunk_slice], settings.negatives, rng)
                for chunk_slice in split_into_chunks(len(held_out), self.topic_count)
            )
        self.counts = CountStatistics(matrices, np.ones(len(data.train.dialogues), dtype=bool))

        if not (row_count := sum(len(chunk["topics"]) for chunk in chunks)):
            raise BenchError(
                f"ranker found no training label among its candidates (candidates={self.candidate_count}). "
                "Raise `candidates`, or add dialogues."
            )
        self.scaler = FeatureScaler(
            np.concatenate([chunk["features"][:: 1 + row_count // CALIBRATION_SAMPLE_SIZE] for chunk in chunks])
        )
        for chunk in chunks:
            chunk["features"] = self.scaler(chunk["features"])
        return concatenate_rows(chunks)

    def iter_row_chunks(self, queries: Sequence[Query]) -> Iterator[tuple[CandidateRows, np.ndarray]]:
        """Yield the candidate rows and the mixture's log-probabilities, `[chunk, topics]`, per chunk of `queries`."""
        for chunk_slice in split_into_chunks(len(queries), self.topic_count):
            query_matrices, distributions, log_probabilities = self._compute_mixture(queries[chunk_slice])
            topics = find_top_columns(log_probabilities, self.candidate_count)
            rows = self._build_rows(
                query_matrices, distributions, log_probabilities, topics, np.arange(topics.shape[1])[None]
            )
            yield rows | {"features": self.scaler(rows["features"])}, log_probabilities

    def _compute_mixture(self, queries: Sequence[Query]) -> tuple[QueryMatrices, NamedArrays, np.ndarray]:
        """Return the vectorized `queries`, the proposals, and the mixture's log-probabilities, `[queries, topics]`."""
        query_matrices = vectorize_queries(queries, self.analyzer)
        distributions = compute_proposals(query_matrices, self.counts, self.topic_features)
        return (
            query_matrices,
            distributions,
            np.log(sum(map(np.multiply, self.proposal_weights, distributions.values()))),
        )

    def _build_rows(
        self,
        query_matrices: QueryMatrices,
        distributions: NamedArrays,
        log_probabilities: np.ndarray,
        topics: np.ndarray,
        ranks: np.ndarray,
    ) -> CandidateRows:
        """Return the unscaled rows for `topics`, `[queries, candidates]`, whose ranks in the mixture are `ranks`."""
        base_scores = np.take_along_axis(log_probabilities, topics, 1)
        columns = [
            base_scores,
            ranks,
            *FeatureExtractor(query_matrices, self.counts, self.topic_features, distributions, topics)
            .compute_all_features()
            .values(),
        ]
        features = np.stack(np.broadcast_arrays(*columns), dtype=np.float32)
        return {"topics": topics, "base": base_scores, "features": np.moveaxis(features, 0, -1)}

    def _iter_label_probabilities(self, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """Yield the probability of each label under each proposal, `[labels, proposals]`, per chunk of `examples`."""
        for chunk_slice in split_into_chunks(len(examples), self.topic_count):
            query_matrices = vectorize_queries([example.query for example in examples[chunk_slice]], self.analyzer)
            label_indices = build_count_matrix(
                (example.labels for example in examples[chunk_slice]), self.topic_count
            ).nonzero()
            yield np.stack(
                [
                    distribution[label_indices]
                    for distribution in compute_proposals(query_matrices, self.counts, self.topic_features).values()
                ],
                1,
            )

    def _sample_training_rows(
        self, examples: Sequence[Example], negative_count: int, rng: np.random.Generator
    ) -> CandidateRows:
        """Return unscaled rows with sampled negatives, for the `examples` that have a label among their candidates."""
        query_matrices, distributions, log_probabilities = self._compute_mixture(
            [example.query for example in examples]
        )
        topics = find_top_columns(log_probabilities, self.candidate_count)
        is_label = build_label_mask(topics, examples, self.topic_count)
        ranks, log_weights = sample_candidate_ranks(is_label, negative_count, rng)
        rows = self._build_rows(
            query_matrices, distributions, log_probabilities, np.take_along_axis(topics, ranks, 1), ranks
        )
        rows |= {"base": rows["base"] + log_weights, "is_label": np.take_along_axis(is_label, ranks, 1)}
        return {name: column[is_label.any(1)] for name, column in rows.items()}


class FeatureScaler:
    """Drops constant features, such as target features without a target, and compresses and standardizes the others."""

    def __init__(self, features: np.ndarray) -> None:
        flat_features = features.reshape(-1, features.shape[-1])
        self.selected_columns = np.flatnonzero(np.ptp(flat_features, axis=0) > 0)
        self.median_magnitudes = np.array(
            [np.median(np.abs(column[column != 0])) for column in flat_features.T[self.selected_columns]]
        )
        compressed = self._compress_features(flat_features)
        self.mean, self.scale = compressed.mean(0), compressed.std(0) + 0.1

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return the standardized `features`, of shape `[..., selected features]`."""
        return np.ascontiguousarray((self._compress_features(features) - self.mean) / self.scale)

    def _compress_features(self, features: np.ndarray) -> np.ndarray:
        """Return the signed `log1p` of `features`, scaled by their median magnitudes: `[..., selected features]`."""
        values = features[..., self.selected_columns] * (3 / self.median_magnitudes)
        return np.copysign(np.log1p(np.abs(values)), values)


def build_label_mask(topics: np.ndarray, examples: Sequence[Example], topic_count: int) -> np.ndarray:
    """Return whether each of `topics` is a label of its row's example, with shape `[examples, candidates]`."""
    labels = build_count_matrix((example.labels for example in examples), topic_count)
    return labels[np.arange(len(topics))[:, None], topics].toarray() > 0


def sample_candidate_ranks(
    is_label: np.ndarray, negative_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate ranks to train on and their log importance weights, each `[queries, sample size]`.

    The sample size is `negative_count + 1`, or the number of candidates if that is smaller. The sample contains the
    labels, the first `negative_count // 2` ranks and a uniform sample of the remaining ranks. An importance weight is
    the number of candidates that a rank represents, which keeps the softmax denominator unbiased.
    """
    is_required = is_label | (np.arange(is_label.shape[1]) < negative_count // 2)
    ranks = np.sort(find_top_columns(rng.random(is_label.shape) + is_required + is_label, negative_count + 1), axis=1)
    is_sampled = ~np.take_along_axis(is_required, ranks, 1)
    importance_weights = (~is_required).sum(1, keepdims=True) / is_sampled.sum(1, keepdims=True).clip(1)
    return ranks, (is_sampled * np.log(importance_weights.clip(1))).astype(np.float32)


def concatenate_rows(chunks: list[CandidateRows]) -> CandidateRows:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
