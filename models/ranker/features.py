"""The features of each query's candidate topics. Every feature broadcasts to `[queries, candidates]`."""

from functools import cached_property

import numpy as np
from scipy import sparse

from .candidate_generators import NamedArrays
from .counts import COPY_SOURCE_BAGS, EMBEDDED_BAGS, CountStatistics, build_ngram_features, embed_contexts
from .matrices import normalize_rows
from .sparse_features import QueryMatrices
from .topic_features import TopicFeatures

PRIOR_RATIO_PROPOSALS = (
    "conditional_ngrams1",
    "conditional_recency",
    "latest_hop2",
    "target_hop2",
    "after_similar",
    "persona_cooccurrence",
)
"""The proposals whose ratio to the prior is an additional feature."""
PRINCIPAL_COMPONENT_COUNT = 8
"""The number of principal components of a topic's embedding that are features, and thus available to the trees."""


class FeatureExtractor:
    """Computes the features of the topic ids in `candidates`, which has shape `[queries, candidates]`."""

    def __init__(
        self,
        query_matrices: QueryMatrices,
        counts: CountStatistics,
        topic_features: TopicFeatures,
        distributions: NamedArrays,
        candidates: np.ndarray,
    ) -> None:
        self.query_matrices, self.counts, self.topic_features = query_matrices, counts, topic_features
        self.distributions, self.candidates = distributions, candidates
        self.bags = query_matrices.topic_bags | query_matrices.context_bags
        self.ngram_features = build_ngram_features(query_matrices)

    def compute_all_features(self) -> NamedArrays:
        """Return all features by name. Their order is the column order of the learners' input."""
        return (
            self.compute_proposal_features()
            | self.compute_count_features()
            | self.compute_graph_features()
            | self.compute_embedding_features()
            | self.compute_persona_features()
            | self.compute_query_features()
        )

    def compute_proposal_features(self) -> NamedArrays:
        """Return each candidate's proposal probabilities and its value in each topic bag: `[queries, candidates]`."""
        features = {
            name: self._gather_candidates(distribution)
            for name, distribution in self.distributions.items()
            if not name.startswith("copy_")
        }
        features |= {f"{name}_ratio": features[name] / features["prior"] for name in PRIOR_RATIO_PROPOSALS}
        return features | {
            f"in_{name}": self._gather_candidates(bag) for name, bag in self.query_matrices.topic_bags.items()
        }

    def compute_count_features(self) -> NamedArrays:
        """Return the association scores, transition statistics and per-topic statistics: `[queries, candidates]`."""
        bags, counts = self.bags, self.counts
        tables = {
            "steps": bags["latest"] @ counts.transition_counts,
            "backward": bags["latest"] @ counts.backward_transitions,
            "from_target": bags["target"] @ counts.forward_transitions,
            "path_dialogue_pmi": normalize_rows(bags["recency"]) @ counts.dialogue_pmi,
            "persona_dialogue_pmi": normalize_rows(bags["persona"]) @ counts.dialogue_pmi,
        }
        features = {
            name: self._gather_candidates(values) for name, values in (self._association_scores | tables).items()
        }
        return features | {name: values[self.candidates] for name, values in counts.topic_statistics.items()}

    def compute_graph_features(self) -> NamedArrays:
        """Return the one-hop and two-hop weights and the degree in the commonsense graph: `[queries, candidates]`."""
        adjacency = self.topic_features.adjacency
        neighbors = {name: self.bags[name] @ adjacency for name in ("latest", "persona", "target")}
        features = {
            f"edge_{name}": self._gather_candidates(node_weights[:, : adjacency.shape[0]])
            for name, node_weights in neighbors.items()
        }
        features["edge2"] = self._gather_candidates(neighbors["latest"] @ self.topic_features.transposed_adjacency)
        return features | {"graph_degree": self.topic_features.degrees[self.candidates]}

    def compute_embedding_features(self) -> NamedArrays:
        """Return the embedding similarities, principal components and spelling features: `[queries, candidates]`."""
        topic_features, embeddings = self.topic_features, self.topic_features.embeddings[self.candidates]
        similarities = np.stack(list(self._query_embeddings.values()), 1) @ embeddings.transpose(0, 2, 1)
        return {
            **{f"dot_{name}": similarities[:, index] for index, name in enumerate(self._query_embeddings)},
            **{f"component{index}": embeddings[..., -index] for index in range(1, PRINCIPAL_COMPONENT_COUNT + 1)},
            "name_overlap": self._gather_candidates(self.bags["ngrams1"] @ topic_features.name_ngrams.T),
            "name_length": topic_features.name_lengths[self.candidates],
        }

    def compute_persona_features(self) -> NamedArrays:
        """Return features that relate a candidate's persona sentences to the dialogue: `[queries, candidates]`.

        Each feature is the maximum over the sentences that mention the candidate, or -1 if there is none.
        """
        bags, statistics = self.bags, self.counts.topic_statistics
        query_indices = self.query_matrices.sentence_query_indices
        weights = normalize_rows(
            self.query_matrices.sentence_topics.multiply(statistics["idf"] * statistics["topic_rate"])
        ).tocoo()
        coordinates = query_indices[weights.row], weights.col
        sentence_embeddings = self.topic_features.embed_bag(self.query_matrices.sentence_topics)

        def compute_sentence_means(values: np.ndarray) -> np.ndarray:
            """Return each sentence's weighted mean, `[sentences]`, of `values`, which align with `weights.data`."""
            return np.bincount(weights.row, weights.data * values, len(query_indices))

        mention_bags = {"disclosed": bags["speaker_mentions"] + bags["speaker_path"]}
        mention_bags |= {name: bags[name] for name in ("mentions1", "mentions2", "last_sentence", "partner_mentions")}
        association_names = (
            "similarity_mentions1",
            "similarity_last_sentence",
            "similarity_mentions2",
            "mention_pmi_last_sentence",
            "label_pmi_ngrams1",
        )
        prior = self.counts.prior[weights.col]
        sentence_features = {
            **{
                name: (sentence_embeddings * self._query_embeddings[name][query_indices]).sum(1)
                for name in ("from_ngrams", "expected")
            },
            **{name: compute_sentence_means(bag.toarray()[coordinates] > 0) for name, bag in mention_bags.items()},
            **{name: compute_sentence_means(self._association_scores[name][coordinates]) for name in association_names},
            "cosine": (sentence_embeddings * self._query_embeddings["mentions1"][query_indices]).sum(1),
            "prior": compute_sentence_means(prior),
            "prior_ratio": compute_sentence_means(self.distributions["conditional_ngrams1"][coordinates] / prior),
            "index": np.arange(len(query_indices)) - np.searchsorted(query_indices, query_indices),
        }
        max_expected = np.full(len(self.candidates), -np.inf)
        np.maximum.at(max_expected, query_indices, sentence_features["expected"])
        sentence_features["margin"] = sentence_features["expected"] - max_expected[query_indices]

        entry_features = {name: values[weights.row] for name, values in sentence_features.items()} | {
            "weight": weights.data
        }
        entries, columns = np.nonzero(self.candidates[coordinates[0]] == coordinates[1][:, None])
        features = np.full((*self.candidates.shape, len(entry_features)), -1.0)
        np.maximum.at(features, (coordinates[0][entries], columns), np.stack(list(entry_features.values()), 1)[entries])
        return {f"sentence_{name}": features[..., index] for index, name in enumerate(entry_features)}

    def compute_query_features(self) -> NamedArrays:
        """Return the candidate-independent features, `[queries, 1]`, which indicate the likely source of the label."""
        distributions, prior = self.distributions, self.counts.prior
        latest_bag, target_bag = self.bags["latest"], self.bags["target"]
        source_predictions = zip(
            ("size", *COPY_SOURCE_BAGS), (self.ngram_features @ self.counts.label_source_weights).T, strict=True
        )
        features = {
            **self.query_matrices.scalar_features,
            **{f"predicted_{name}": values for name, values in source_predictions},
            "target_reachability1": target_bag.multiply(distributions["latest_hop1"]).sum(1),
            "target_reachability2": target_bag.multiply(distributions["latest_hop2"]).sum(1),
            "max_bridge": (distributions["latest_hop1"] * distributions["target_hop1"] / prior).max(1),
            "latest_prior": normalize_rows(latest_bag) @ prior,
            "target_prior": normalize_rows(target_bag) @ prior,
            "latest_in_persona": latest_bag.multiply(self.bags["persona"]).sum(1),
            "target_in_persona": target_bag.multiply(self.bags["persona"]).sum(1),
        }
        return {name: values[:, None] for name, values in features.items()}

    @cached_property
    def _association_scores(self) -> NamedArrays:
        """PMI and similarity scores, `[queries, topics]`: a persona sentence's other topics need not be candidates."""
        scores = {f"label_pmi_{name}": self.bags[name] @ table for name, table in self.counts.label_pmi.items()}
        for name in ("mentions1", "last_sentence", "mentions2", "persona"):
            weighted_bag = self.bags[name].multiply(self.topic_features.idf).tocsr()
            scores[f"similarity_{name}"] = weighted_bag @ self.topic_features.similarity
            scores[f"mention_pmi_{name}"] = weighted_bag @ self.counts.mention_pmi
        return {name: values.toarray() for name, values in scores.items()}

    @cached_property
    def _query_embeddings(self) -> NamedArrays:
        """The embeddings of `EMBEDDED_BAGS` and the regression estimates of the label embedding: `[queries, width]`."""
        context_embeddings = embed_contexts(self.query_matrices, self.topic_features)
        context_estimate, ngram_estimate = (
            context_embeddings @ self.counts.context_weights,
            self.ngram_features @ self.counts.ngram_weights,
        )
        bag_embeddings = dict(zip(EMBEDDED_BAGS, np.hsplit(context_embeddings, len(EMBEDDED_BAGS)), strict=True))
        return bag_embeddings | {
            "from_context": context_estimate,
            "from_ngrams": ngram_estimate,
            "expected": context_estimate + ngram_estimate,
        }

    def _gather_candidates(self, matrix: np.ndarray | sparse.csr_array) -> np.ndarray:
        """Return the candidates' columns of `matrix`: from `[queries, topics]` to `[queries, candidates]`."""
        return np.take_along_axis(matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), self.candidates, 1)
