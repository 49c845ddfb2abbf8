"""Property test: ranking on the device gives the ranks of the scorer."""

import numpy as np
import pytest
import torch

from bench.model import Prediction
from bench.nn.validation import sum_reciprocal_ranks
from bench.scoring.ranking import compute_label_ranks, compute_ranking_scores


@pytest.mark.parametrize("seed", range(20))
def test_reciprocal_ranks_match_scorer(seed):
    rng = np.random.default_rng(seed)
    arrays = {"scores": rng.integers(4, size=(9, 12)).astype(np.float32)}  # Few distinct scores, so many ties.
    if seed % 2:
        arrays["allowed"] = rng.random((9, 12)) < 0.15
    if seed % 4 > 1:
        arrays["sequence"] = rng.integers(-1, 12, size=(9, 3))
    labels, order = rng.integers(-1, 12, size=(9, 3)), rng.permutation(12)
    expected = (1 / compute_label_ranks(compute_ranking_scores(Prediction(**arrays)), labels.tolist(), order)).sum()
    prediction = Prediction(**{name: torch.from_numpy(array) for name, array in arrays.items()})
    actual = sum_reciprocal_ranks(prediction, torch.from_numpy(labels), torch.from_numpy(order))
    assert actual.item() == pytest.approx(expected)
