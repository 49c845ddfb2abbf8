"""Label-independent topic features: embeddings, spelling and the commonsense graph."""

import numpy as np
from scipy import sparse

from bench.data.examples import TrainingData

from .._sparse import build_count_matrix
from .matrices import find_top_columns, normalize_rows, normalize_vectors, scale_rows, split_into_chunks
from .text import TextAnalyzer

EMBEDDING_WIDTH = 96
"""The maximum number of principal components that are retained from the pretrained embeddings."""
NEIGHBOR_COUNT = 40


class TopicFeatures:
    """Per-topic arrays and topic-to-topic matrices that are computed without labels."""

    def __init__(self, data: TrainingData, analyzer: TextAnalyzer, embeddings: np.ndarray) -> None:
        """Compute the features from `data` and the pretrained `embeddings`, of shape `[topics, encoder width]`."""
        topic_count = len(data.topics)
        centered = (embeddings - embeddings.mean(0)).astype(np.float64)
        self.embeddings = normalize_vectors(centered @ np.linalg.eigh(centered.T @ centered)[1][:, -EMBEDDING_WIDTH:])
        self.similarity = sparse.vstack(
            [self._find_nearest_neighbors(chunk) for chunk in split_into_chunks(topic_count, topic_count)], format="csr"
        )

        texts = list(dict.fromkeys(data.train.texts))
        mention_counts = build_count_matrix((analyzer(text).topics for text in texts), topic_count).sum(0)
        self.idf = np.log((len(texts) + 1) / (mention_counts + 1)).astype(np.float32).clip(0, 6)
        self.name_ngrams = normalize_rows(
            build_count_matrix((analyzer(topic).ngrams[:-1] for topic in data.topics), analyzer.vocabulary_size)
        )
        self.name_lengths = np.array([len(topic) for topic in data.topics], dtype=np.float32)

        graph = data.graph
        adjacency = sparse.csr_array((topic_count, topic_count), dtype=np.float32)
        if graph is not None:
            adjacency = sparse.csr_array((graph.weights, (graph.heads, graph.tails)), shape=(len(graph.nodes),) * 2)
        adjacency = abs(adjacency + adjacency.T)
        self.degrees = adjacency.sum(1)[:topic_count]
        degree_factors = 1 / np.sqrt(1 + adjacency.sum(1))
        self.adjacency = scale_rows(scale_rows(adjacency, degree_factors).T, degree_factors)[:topic_count]
        """The edge weights, `[topics, nodes]`, normalized symmetrically to down-weight high-degree nodes."""
        self.transposed_adjacency = self.adjacency.T.tocsr()

    def embed_bag(self, bag: sparse.csr_array) -> np.ndarray:
        """Return the L2-normalized, IDF-weighted sum of the topic embeddings in each row of `bag`: `[rows, width]`."""
        return normalize_vectors(bag.multiply(self.idf).tocsr() @ self.embeddings)

    def _find_nearest_neighbors(self, chunk: slice) -> sparse.csr_array:
        """Return the cubed positive cosines of each topic in `chunk` with its nearest neighbors: `[chunk, topics]`."""
        cosines = self.embeddings[chunk] @ self.embeddings.T
        columns = find_top_columns(cosines, NEIGHBOR_COUNT + 1)[:, 1:]
        weights = np.take_along_axis(cosines, columns, 1).clip(0).astype(np.float32) ** 3
        row_offsets = np.arange(len(columns) + 1) * columns.shape[1]
        return sparse.csr_array((weights.ravel(), columns.ravel(), row_offsets), shape=cosines.shape)
