"""The built-in optional metrics equal their definitions, or the values of their libraries."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import TurnOutput
from bench.metrics.text import BertScore, BertScoreSettings, ChrF, RougeL
from bench.scoring.interface import apply_weights
from bench.scoring.rank_metrics import parse_rank_metric
from tests.nn.tiny_encoders import save_tiny_encoder

TURN_RANKS = st.lists(
    st.lists(st.sampled_from([*range(1, 13), math.inf]), min_size=1, max_size=4, unique=True), min_size=1
)
TEXT_PAIRS = {
    "en": ("i keep bees in my garden", "my garden has bees in it"),
    "zh": ("我喜欢看电影", "你喜欢看什么电影"),
}


def make_turn(ranks=(), reply=None, reference="", language="en"):
    return TurnOutput(None, (), (), tuple(ranks), reference, reply, language, 0)


def compute_mean(name, turn_ranks):
    metric, turns = parse_rank_metric(name), [make_turn(ranks) for ranks in turn_ranks]
    sums, weights = apply_weights(metric.score_turns(turns), metric.weigh_turns(turns))
    return sums.sum() / weights.sum()


@given(TURN_RANKS, st.integers(1, 15))
def test_rank_metrics_match_definitions(turn_ranks, cutoff):
    hit_counts = [sum(rank <= cutoff for rank in ranks) for ranks in turn_ranks]
    gains = [sum(1 / math.log2(1 + rank) for rank in ranks if rank <= cutoff) for ranks in turn_ranks]
    ideal_gains = [sum(1 / math.log2(2 + index) for index in range(min(cutoff, len(ranks)))) for ranks in turn_ranks]
    expected = {
        "hit": sum(hit_counts) / sum(map(len, turn_ranks)),
        "topic_recall": sum(hits / len(ranks) for hits, ranks in zip(hit_counts, turn_ranks, strict=True)) / len(gains),
        "ndcg": sum(gain / ideal for gain, ideal in zip(gains, ideal_gains, strict=True)) / len(gains),
    }
    assert {name: compute_mean(f"{name}@{cutoff}", turn_ranks) for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["hit@0", "hit@", "hit@-1", "hit@1.5", "ndcg", "recall@10"])
def test_invalid_cutoff_is_not_a_rank_metric(name):
    assert parse_rank_metric(name) is None


def score_pair(metric, language):
    reply, reference = TEXT_PAIRS[language]
    turns = [make_turn(reply=text, reference=reference, language=language) for text in (reply, reply.upper() + " ", "")]
    actual, restyled, empty = metric.score_turns(turns)
    assert (restyled, empty) == (actual, 0)
    return actual


def test_rouge_l_matches_library_in_english():
    from rouge_score.rouge_scorer import RougeScorer

    reply, reference = TEXT_PAIRS["en"]
    assert score_pair(RougeL(), "en") == RougeScorer(["rougeL"]).score(reference, reply)["rougeL"].fmeasure > 0


def test_rouge_l_matches_library_on_chinese_words():
    from rouge_score.rouge_scorer import RougeScorer

    # Each jieba word is a letter: 我 喜欢 看 电影, and 你 喜欢 看 什么 电影.
    assert score_pair(RougeL(), "zh") == RougeScorer(["rougeL"]).score("e b c f d", "a b c d")["rougeL"].fmeasure


@pytest.mark.parametrize("language", TEXT_PAIRS)
def test_chrf_matches_library(language):
    from sacrebleu import sentence_chrf

    reply, reference = TEXT_PAIRS[language]
    assert score_pair(ChrF(), language) == sentence_chrf(reply, [reference]).score > 0


@pytest.mark.parametrize("language", TEXT_PAIRS)
def test_bertscore_matches_library(language, tmp_path):
    from bert_score import score

    reply, reference = TEXT_PAIRS[language]
    words = sorted({*(reply + reference).replace(" ", ""), *f"{reply} {reference}".split()})
    encoder = save_tiny_encoder("bert", tmp_path, words=words)
    expected = score([reply], [reference], model_type=encoder, num_layers=3)[2].item()
    assert score_pair(BertScore(BertScoreSettings(encoder=encoder, layers=3)), language) == pytest.approx(expected)


@pytest.mark.slow
def test_default_chinese_bertscore_matches_library():
    from bert_score import score

    reply, reference = TEXT_PAIRS["zh"]
    expected = score([reply], [reference], lang="zh")[2].item()
    assert score_pair(BertScore(BertScoreSettings()), "zh") == pytest.approx(expected)
