import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bench.model import Prediction
from bench.scoring.ranking import compute_label_ranks, compute_ranking_scores, get_tie_break_order, select_top_topics

SHAPE = (3, 9)
SCORE_ARRAYS = arrays(
    np.float32, SHAPE, elements=st.sampled_from([-np.inf, -80, -1, 0, 2**-20, 0.5, 1000, 1000 + 2**-14])
)


def sort_topics_by_score(topic_scores):
    """Return the topic ids by descending score, with ties in ascending order of id."""
    return sorted(range(len(topic_scores)), key=lambda topic_id: (-topic_scores[topic_id], topic_id))


@given(SCORE_ARRAYS, st.integers(1, 12))
def test_top_topics_are_prefix_of_stable_sort(scores, count):
    assert select_top_topics(scores, count).tolist() == [sort_topics_by_score(row)[:count] for row in scores]


@given(SCORE_ARRAYS, st.lists(st.lists(st.integers(-1, 8), max_size=3), min_size=3, max_size=3))
def test_label_rank_is_position_in_stable_sort(scores, labels):
    expected = [
        sort_topics_by_score(row).index(label) + 1 if label >= 0 else np.inf
        for row, row_labels in zip(scores, labels, strict=True)
        for label in row_labels
    ]
    assert compute_label_ranks(scores, labels).tolist() == expected


@given(SCORE_ARRAYS, arrays(bool, SHAPE), arrays(np.int64, (3, 2), elements=st.integers(-1, 8)))
def test_ranking_orders_sequence_then_allowed_topics_without_new_ties(scores, allowed_masks, sequences):
    rankings = select_top_topics(compute_ranking_scores(Prediction(scores, allowed_masks, sequences)), 9).tolist()
    for row, allowed_mask, sequence, actual in zip(scores, allowed_masks, sequences, rankings, strict=True):
        sorted_topics = sort_topics_by_score(row)
        allowed_topics = [topic_id for topic_id in sorted_topics if allowed_mask[topic_id]]
        assert actual == list(dict.fromkeys([*sequence[sequence >= 0], *allowed_topics, *sorted_topics]))


@given(st.lists(st.text(min_size=1, max_size=4), min_size=2, max_size=12, unique=True), st.randoms())
def test_tie_break_depends_only_on_topic_names(topics, rng):
    def rank_tied_topics(topic_names):
        topic_count = len(topic_names)
        scores, tie_break_order = np.zeros((1, topic_count)), get_tie_break_order(tuple(topic_names))
        ranking = select_top_topics(scores, topic_count, tie_break_order)[0].tolist()
        assert compute_label_ranks(scores, [ranking], tie_break_order).tolist() == list(range(1, topic_count + 1))
        return [topic_names[topic_id] for topic_id in ranking]

    assert rank_tied_topics(topics) == rank_tied_topics(rng.sample(topics, len(topics)))


def test_tie_break_order_is_uncorrelated_with_topic_id():
    """A topic list can be sorted by frequency, which a model with constant scores must not benefit from."""
    tie_break_order = get_tie_break_order(tuple(f"topic {index:04}" for index in range(2000)))
    assert abs(np.corrcoef(tie_break_order, np.arange(2000))[0, 1]) < 0.06
