"""Count tables and regression weights, estimated from any subset of the training dialogues."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from bench.data.examples import Split

from .._sparse import build_count_matrix, remove_diagonal
from .matrices import compute_positive_pmi, fit_ridge, fit_sparse_ridge, normalize_rows
from .sparse_features import QueryMatrices, vectorize_queries
from .text import TextAnalyzer
from .topic_features import TopicFeatures

CONDITIONING_BAGS = (
    "latest",
    "previous",
    "recency",
    "target",
    "last_sentence",
    "unused",
    "ngrams1",
    "second_order",
    "latest_and_target",
    "user",
)
"""The bags for which a label distribution is estimated, conditioned on each column."""
PMI_BAGS = ("recency", "unused", "ngrams1")
"""The conditioning bags that also get a table of pointwise mutual information with the labels."""
COPY_SOURCE_BAGS = ("target", "mentions1", "turn2", "path", "persona")
"""The bags from which a label may be copied."""
EMBEDDED_BAGS = ("mentions1", "last_sentence", "mentions2", "partner_mentions", "speaker_mentions", "unused", "target")
"""The bags that are mapped into the topic embedding space."""
CONDITIONAL_SMOOTHING = 5
COPY_SMOOTHING = 8


class TrainingMatrices:
    """The training split as matrices with one row per topic example, turn or dialogue.

    `example_dialogue_ids` and `turn_dialogue_ids` give the dialogue index of each example and each turn.
    """

    def __init__(self, split: Split, analyzer: TextAnalyzer, topic_features: TopicFeatures) -> None:
        examples, topic_count = split.topic_examples, analyzer.topic_count
        query_matrices = vectorize_queries([example.query for example in examples], analyzer)
        self.example_dialogue_ids = np.array([example.dialogue for example in examples])
        self.bags = query_matrices.topic_bags | query_matrices.context_bags
        self.labels = build_count_matrix((example.labels for example in examples), topic_count)
        self.ngram_features = build_ngram_features(query_matrices)
        self.context_embeddings = embed_contexts(query_matrices, topic_features).astype(np.float32)
        self.label_embeddings = topic_features.embed_bag(self.labels).astype(np.float32)

        turns = [turn for dialogue in split.dialogues for turn in dialogue]
        self.turn_dialogue_ids = np.repeat(np.arange(len(split.dialogues)), list(map(len, split.dialogues)))
        self.turn_topics = build_count_matrix((turn.topics for turn in turns), topic_count)
        self.turn_mentions = build_count_matrix((analyzer(turn.text).topics for turn in turns), topic_count)
        self.previous_topics, self.new_topics = (
            build_count_matrix(column, topic_count) for column in zip(*_iter_transitions(split), strict=True)
        )
        self.paths = build_count_matrix(split.paths, topic_count).sign()


class CountStatistics:
    """Statistics of the training dialogues that `dialogue_mask`, a boolean array of shape `[dialogues]`, selects."""

    def __init__(self, matrices: TrainingMatrices, dialogue_mask: np.ndarray) -> None:
        rows = np.flatnonzero(dialogue_mask[matrices.example_dialogue_ids])
        labels, bags = (
            matrices.labels[rows],
            {name: matrices.bags[name][rows] for name in (*CONDITIONING_BAGS, *COPY_SOURCE_BAGS)},
        )
        self._count_turns(matrices, dialogue_mask, labels.sum(0))

        joint_counts = {name: sparse.csr_array(bags[name].T @ labels) for name in CONDITIONING_BAGS}
        self.conditionals = {name: normalize_rows(table, CONDITIONAL_SMOOTHING) for name, table in joint_counts.items()}
        self.label_pmi = {name: compute_positive_pmi(joint_counts[name], self.prior) for name in PMI_BAGS}

        regression_targets = [labels.sum(1)]
        for name in COPY_SOURCE_BAGS:
            in_source = bags[name].sign()
            copied = in_source.multiply(labels)
            expected = in_source.sum(0) * copied.sum() / max(in_source.sum(), 1)
            # The feature is relative to the source's mean copy rate, and is shrunk towards it for infrequent topics.
            pseudocount = COPY_SMOOTHING * max(copied.sum(), 1) / max(in_source.sum(), 1)
            self.topic_statistics[f"copied_from_{name}"] = (copied.sum(0) + pseudocount) / (expected + pseudocount)
            regression_targets.append(copied.sum(1).clip(max=1))

        ngram_features, label_embeddings = matrices.ngram_features[rows], matrices.label_embeddings[rows]
        self.label_source_weights = fit_sparse_ridge(ngram_features, np.stack(regression_targets, 1), penalty=3)
        """Weights from the n-gram features to the label count and to whether a label is copied from each source."""
        self.ngram_weights = fit_sparse_ridge(ngram_features, label_embeddings, penalty=10)
        """Weights from the n-gram features to the label embedding."""
        self.context_weights = fit_ridge(matrices.context_embeddings[rows], label_embeddings, penalty=30)
        """Weights from the embeddings of `EMBEDDED_BAGS` to the label embedding."""

    def _count_turns(self, matrices: TrainingMatrices, dialogue_mask: np.ndarray, label_counts: np.ndarray) -> None:
        """Compute the prior and the transition, co-occurrence and per-topic statistics.

        They use every turn of the selected dialogues, including turns that are not scored.
        """
        rows = np.flatnonzero(dialogue_mask[matrices.turn_dialogue_ids])
        turn_topics, mentions, paths = (
            matrices.turn_topics[rows],
            matrices.turn_mentions[rows],
            matrices.paths[np.flatnonzero(dialogue_mask)],
        )
        topic_counts, mention_counts = turn_topics.sum(0), mentions.sum(0)
        self.prior = (label_counts + 0.5 * topic_counts + 0.3).astype(np.float32)
        self.prior /= self.prior.sum()

        self.transition_counts = sparse.csr_array(matrices.previous_topics[rows].T @ matrices.new_topics[rows])
        self.forward_transitions, self.backward_transitions = (
            normalize_rows(self.transition_counts, 1),
            normalize_rows(self.transition_counts.T, 1),
        )
        self.undirected_transitions = normalize_rows((self.transition_counts + self.transition_counts.T).sqrt(), 1)
        self.turn_cooccurrence = normalize_rows(remove_diagonal(turn_topics.T @ turn_topics), 1)
        self.dialogue_pmi = compute_positive_pmi(remove_diagonal(paths.T @ paths), self.prior)
        self.mention_pmi = compute_positive_pmi(
            remove_diagonal(mentions.T @ mentions), (mention_counts + 0.3) / (mention_counts.sum() + 1)
        )
        self.topic_statistics = {
            "label_rate": (label_counts + 0.5) / (topic_counts + 1),
            "topic_rate": (topic_counts + 1) / (mention_counts + 2),
            "idf": np.log((len(rows) + 2) / (mention_counts + 1)),
            "transition_rate": (self.transition_counts.sum(1) + 0.5) / (topic_counts + 1),
            "successors": self.transition_counts.sign().sum(1),
            "predecessors": self.transition_counts.sign().sum(0),
        }


def build_ngram_features(query_matrices: QueryMatrices) -> sparse.csr_array:
    """Return the unit-norm n-gram bags of the last two utterances and the last sentence: `[queries, 3 * n-grams]`."""
    bags = [query_matrices.context_bags[name] for name in ("ngrams1", "ngrams2", "last_sentence_ngrams")]
    return sparse.hstack([normalize_rows(bag).sqrt() for bag in bags], format="csr")


def embed_contexts(query_matrices: QueryMatrices, topic_features: TopicFeatures) -> np.ndarray:
    """Return the concatenated embeddings of `EMBEDDED_BAGS`, of shape `[queries, len(EMBEDDED_BAGS) * width]`."""
    return np.hstack([topic_features.embed_bag(query_matrices.topic_bags[name]) for name in EMBEDDED_BAGS])


def _iter_transitions(split: Split) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Yield `(previous_topics, new_topics)` for each turn of `split`.

    `previous_topics` are the non-rejected topics of the last earlier turn that has any. `new_topics` are the turn's
    topics that have not occurred earlier in the dialogue.
    """
    rejected_by_dialogue = {example.dialogue: example.query.rejected for example in split.examples}
    for index, dialogue in enumerate(split.dialogues):
        seen_topics: set[int] = set()
        previous_topics: list[int] = []
        for turn in dialogue:
            yield previous_topics, [topic for topic in turn.topics if topic not in seen_topics]
            seen_topics.update(turn.topics)
            previous_topics = [
                topic for topic in turn.topics if topic not in rejected_by_dialogue.get(index, ())
            ] or previous_topics
