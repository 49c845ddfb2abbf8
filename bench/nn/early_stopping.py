"""The rule that ends a training stage, given its validation scores."""

from collections.abc import Sequence

import numpy as np

LARGE_SPLIT_EXAMPLES = 20_000
"""`min_gain` applies from this many training examples. With fewer, one epoch's gain is mostly noise."""
GAIN_WINDOW_EPOCHS = 2
"""`min_gain` applies to the mean gain of this many epochs, since a rising curve can drop for one epoch."""


def count_epochs_since_best(scores: Sequence[float]) -> int:
    return len(scores) - 1 - int(np.argmax(scores))


def has_converged(scores: Sequence[float], example_count: int, patience: int, min_gain: float) -> bool:
    """Return whether training on `example_count` examples should stop after the epochs with these validation `scores`.

    It stops `patience` epochs after the best score. On a large split with a positive `min_gain`, it also stops when the
    last `GAIN_WINDOW_EPOCHS` epochs improved the best score by less than that fraction per epoch.
    """
    if min_gain and example_count >= LARGE_SPLIT_EXAMPLES and len(scores) > GAIN_WINDOW_EPOCHS:
        earlier_best = max(scores[:-GAIN_WINDOW_EPOCHS])
        if (max(scores) - earlier_best) / GAIN_WINDOW_EPOCHS < min_gain * abs(earlier_best):
            return True
    return count_epochs_since_best(scores) >= patience
