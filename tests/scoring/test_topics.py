from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.corpus import Dialogue, Turn
from bench.data.examples import build_topic_id_map, make_split
from bench.scoring.metrics import METRICS
from bench.scoring.model_output import ModelOutput
from bench.scoring.protocols import compute_hit_rates
from bench.scoring.topics import score_topics

TURNS = (
    Turn("a", "", labels=("x", "y"), target=("x", "y"), is_request=True),
    Turn("b", "", labels=("z",), target=("x",), relevant_personas=(0, 2)),
    Turn("a", "", labels=("unlisted",)),
)
DIALOGUES = [Dialogue("unlabelled", (Turn("a", ""),)), Dialogue("d", TURNS)]


def compute_metrics(outputs, track="target"):
    examples = make_split(DIALOGUES, build_topic_id_map("xyz"), track, 7).examples
    scores, _ = score_topics(SimpleNamespace(topics="xyz"), DIALOGUES, examples, outputs)
    assert scores["turns"].tolist() == [0, 3]
    return {name: metric.compute_ratio(scores, {}) for name, metric in METRICS.items() if metric.task == "topic"}


@pytest.mark.parametrize("track", ["target", "no-target"])
def test_topic_metrics_match_expected_values(track):
    outputs = [ModelOutput(ranks=[2, 1]), ModelOutput(ranks=[4], personas=[0, 1, 3]), ModelOutput(ranks=[float("inf")])]
    expected = {"hit@1": 1 / 4, "hit@3": 2 / 4, "hit@5": 3 / 4, "mrr": 1.75 / 4, "ceiling@1": 2 / 4}
    expected |= {"turn_hit@1": 1 / 3, "turn_hit@5": 2 / 3, "hard_hit@3": 0, "hard_hit@5": 1 / 2, "mask_size": None}
    expected |= {"persona_precision": 1 / 3, "persona_recall": 1 / 2, "persona_f1": 2 / 5}
    assert compute_metrics(outputs, track).items() >= expected.items()


@given(st.permutations(range(1, 9)), st.integers(1, 9))
def test_hit_rate_is_monotonic_in_k_and_below_upper_bound(ranks, second_turn_rank):
    outputs = [ModelOutput(ranks=ranks[:2]), ModelOutput(ranks=[second_turn_rank]), ModelOutput(ranks=[float("inf")])]
    actual = compute_metrics(outputs)
    assert actual["hit@1"] <= min(actual["ceiling@1"], actual["mrr"], actual["hit@3"])
    assert actual["hit@3"] <= actual["hit@5"] <= 3 / 4


def test_hit_rates_match_expected_value_for_each_protocol():
    rankings = [["y", "z", "x"], ["z", "x"], ["x"]]
    assert compute_hit_rates(TURNS, rankings, 1, with_target=True) == {
        "ours": 2 / 4,
        "by turn": 2 / 3,
        "by slot": 3 / 4,
    }
    assert compute_hit_rates(TURNS, rankings, 1, with_target=False)["by slot"] == 1 / 4


@given(st.permutations("xyzabcdefg"), st.sampled_from(["target", "no-target"]))
def test_slot_hit_rate_from_stored_outputs_equals_that_of_full_ranking(ranking, track):
    corpus, topic_ids = SimpleNamespace(topics="xyzabcdefg"), build_topic_id_map("xyzabcdefg")
    examples = make_split(DIALOGUES, topic_ids, track, 7).examples
    outputs = [
        ModelOutput(
            [topic_ids[topic] for topic in ranking[:5]],
            [ranking.index(label) + 1 if label in ranking else float("inf") for label in turn.labels],
        )
        for turn in TURNS
    ]
    scores, _ = score_topics(corpus, DIALOGUES, examples, outputs)
    for cutoff in (1, 3, 5):
        expected = compute_hit_rates(TURNS, [ranking] * 3, cutoff, track == "target")["by slot"]
        assert METRICS[f"slot_hit@{cutoff}"].compute_ratio(scores, {}) == expected
