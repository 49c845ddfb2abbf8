import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.nn.early_stopping import LARGE_SPLIT_EXAMPLES, has_converged


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.5], False),
        ([0.5, 0.49], False),
        ([0.653, 0.6517, 0.6603], False),  # A rising curve that drops for one epoch.
        ([0.6989, 0.7135, 0.7121], False),
        ([0.5, 0.49, 0.49], True),
        ([0.5, 0.5004, 0.5009], True),
        ([0.5, 0.5004, 0.5011], False),
        ([-4.0, -3.9, -3.95], False),  # A reply stage's score is the negated loss.
        ([-4.0, -3.999, -3.998], True),
    ],
)
def test_large_split_stops_after_two_epochs_below_min_gain(scores, expected):
    assert has_converged(scores, LARGE_SPLIT_EXAMPLES, patience=3, min_gain=0.001) == expected


@given(st.lists(st.floats(-5, 1), min_size=1, max_size=8), st.integers(1, 4))
def test_only_patience_applies_to_small_split_or_without_min_gain(scores, patience):
    expected = max(scores) in scores[:-patience]
    assert has_converged(scores, LARGE_SPLIT_EXAMPLES - 1, patience, min_gain=0.001) == expected
    assert has_converged(scores, LARGE_SPLIT_EXAMPLES, patience, min_gain=0) == expected
