"""Cross-fitting folds, which give a training turn's count features the same distribution as a test turn's."""

from collections.abc import Iterator
from itertools import pairwise

import networkx as nx
import numpy as np

from bench.data.examples import TrainingData


def iter_folds(
    data: TrainingData, fold_count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `(example_indices, dialogue_mask)` for each non-empty fold.

    `example_indices` indexes `data.train.topic_examples`. `dialogue_mask` has shape `[dialogues]`, and is true for the
    training dialogues that contain none of the fold's examples.
    """
    dialogue_ids = np.array([example.dialogue for example in data.train.topic_examples])
    train_ids, valid_ids = np.split(_assign_persona_ids(data), [len(dialogue_ids)])
    # If most validation personas are unseen, the test personas are too. The folds are then grouped by persona, because
    # counts from a turn's own persona would make its features optimistically biased.
    group_by_persona = 2 * np.isin(valid_ids, train_ids).sum() < len(valid_ids) and len(set(train_ids)) >= fold_count
    group_ids = np.unique(train_ids if group_by_persona else dialogue_ids, return_inverse=True)[1]
    fold_ids = rng.permutation(group_ids.max() + 1)[group_ids] % fold_count
    for fold_id in np.unique(fold_ids):
        example_indices = np.flatnonzero(fold_ids == fold_id)
        yield example_indices, ~np.isin(np.arange(len(data.train.dialogues)), dialogue_ids[example_indices])


def _assign_persona_ids(data: TrainingData) -> np.ndarray:
    """Return the persona id of each training and then each validation topic example, of shape `[examples]`.

    A persona occurs as different orderings and subsets of its sentences, so two personas get the same id if they have
    a pair of sentences in common that are adjacent after sorting.
    """
    examples = [*data.train.topic_examples, *data.valid.topic_examples]
    personas = [tuple(sorted(example.query.personas)) for example in examples]
    union_find = nx.utils.UnionFind()
    for persona in dict.fromkeys(personas):
        union_find.union(persona, *pairwise(persona))
    id_by_root: dict[object, int] = {}
    return np.array([id_by_root.setdefault(union_find[persona], len(id_by_root)) for persona in personas])
