"""Nearest-neighbour search over dialogue contexts, by the cosine similarity of TF-IDF over the last two turns."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from bench.data.corpus import Language
from bench.data.text.tokenization import tokenize_words

CONTEXT_TURNS = 2
QUERY_BATCH_SIZE = 64
DialogueContext = Sequence[str]
"""The utterance texts of a dialogue, oldest first."""


class ContextIndex:
    """The L2-normalized TF-IDF vectors of a fixed list of dialogue contexts."""

    def __init__(self, contexts: Sequence[DialogueContext], language: Language) -> None:
        self.language = language
        vocabulary = dict.fromkeys(word for context in contexts for word in self._tokenize_context(context))
        self.word_ids = {word: index for index, word in enumerate(vocabulary)}
        counts = self._count_words(contexts)
        self.idf = np.log((1 + len(contexts)) / (1 + (counts > 0).sum(0))) + 1
        self.word_context_matrix = self._compute_tf_idf(counts).T.tocsr()

    def iter_similarities(self, contexts: Sequence[DialogueContext]) -> Iterator[np.ndarray]:
        """Yield, for each of `contexts`, its cosine similarity to every indexed context, of shape `[indexed]`."""
        for start in range(0, len(contexts), QUERY_BATCH_SIZE):
            vectors = self._compute_tf_idf(self._count_words(contexts[start : start + QUERY_BATCH_SIZE]))
            yield from (vectors @ self.word_context_matrix).toarray()

    def _tokenize_context(self, context: DialogueContext) -> list[str]:
        """Return the words of the last `CONTEXT_TURNS` texts of `context`."""
        return [word for text in context[-CONTEXT_TURNS:] for word in tokenize_words(text, self.language)]

    def _count_words(self, contexts: Sequence[DialogueContext]) -> sparse.csr_array:
        """Return the word counts, of shape `[contexts, vocabulary]`. Out-of-vocabulary words are ignored."""
        entries = [
            (row, self.word_ids.get(word))
            for row, context in enumerate(contexts)
            for word in self._tokenize_context(context)
        ]
        indices = np.array([entry for entry in entries if entry[1] is not None], np.int64).reshape(-1, 2).T
        return sparse.csr_array((np.ones(indices.shape[1]), tuple(indices)), shape=(len(contexts), len(self.word_ids)))

    def _compute_tf_idf(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Return the L2-normalized TF-IDF rows for `counts`, of shape `[contexts, vocabulary]`."""
        tf_idf = counts * self.idf
        return (tf_idf / np.sqrt((tf_idf**2).sum(1)).clip(min=1)[:, None]).tocsr()
