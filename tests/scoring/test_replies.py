import math
import re
import unicodedata
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import make_split
from bench.data.text.text_normalization import normalize_text
from bench.data.text.tokenization import contains_topic, tokenize_words
from bench.scoring.metrics import METRICS
from bench.scoring.model_output import ModelOutput
from bench.scoring.replies import (
    compute_bleu,
    compute_distinct_ratio,
    compute_rare_f1,
    find_frequent_words,
    score_replies,
)

TOKEN_LISTS = st.lists(st.sampled_from("abcd"), max_size=8)


def make_training_corpus(text, language="en"):
    return Corpus(language, (), (Dialogue("t", (Turn("a", text),)),), (), ())


def compute_metrics(turns, outputs, language="en", training_text=""):
    dialogues = [Dialogue("d", tuple(turns))]
    examples = make_split(dialogues, {}, "target", 7).examples
    scores, totals = score_replies(make_training_corpus(training_text, language), dialogues, examples, outputs)
    ratios = {name: metric.compute_ratio(scores, totals) for name, metric in METRICS.items()}
    return {name: METRICS[name].to_display_value(ratio) for name, ratio in ratios.items() if ratio is not None}


def test_bleu_clips_counts_and_applies_brevity_penalty():
    brevity_penalty = math.exp(1 - 5 / 4)
    expected = {
        "bleu-1": brevity_penalty * 3 / 4,
        "bleu-2": brevity_penalty * math.sqrt(3 / 4 * 2 / 3),
        "bleu-2-only": brevity_penalty * 2 / 3,
    }
    assert compute_bleu("aabc", "abcde") == pytest.approx(expected)


@given(TOKEN_LISTS, TOKEN_LISTS)
def test_cumulative_bleu_lies_between_individual_orders_in_unit_interval(reply, reference):
    actual = compute_bleu(reply, reference)
    low, high = sorted([actual["bleu-1"], actual["bleu-2-only"]])
    assert 0 <= low - 1e-12 * bool(low) <= actual["bleu-2"] <= high + 1e-12 <= 1 + 1e-12
    assert len(reply) < 2 or set(compute_bleu(reply, reply).values()) == {1}


@given(st.lists(TOKEN_LISTS, max_size=5), st.integers(1, 2))
def test_duplicated_replies_halve_distinct_ratio(replies, n):
    assert compute_distinct_ratio(replies * 2, n) == pytest.approx(compute_distinct_ratio(replies, n) / 2)


def test_metrics_include_empty_reply_and_normalize_perplexity_by_scorer_tokens():
    turns = [Turn("a", "my dog barks", labels=("dog",), is_reply=True), Turn("b", "yes.", is_reply=True)]
    outputs = [
        ModelOutput(reply="My dogs barks", loss=7, reference_rank=1),
        ModelOutput(reply="", loss=3, reference_rank=4),
    ]
    expected = {"bleu-1": 1 / 3, "topic_rate": 1, "ppl": math.exp(10 / 5), "recall@3": 0.5, "reply_mrr": 0.625}
    actual = compute_metrics(turns, outputs)
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("language", "canonical_text", "variant_text", "topic"),
    [
        ("en", "we can't sail , it's late", "We can’t sail, it´s late", "it's"),
        ("en", "we can't sail , it's late", "we can ' t sail , it ’ s late", "can't"),
        ("en", "a piñata for zoë", unicodedata.normalize("NFD", "a piñata for zoë"), "piñata"),
        ("en", 'the "first" boat - wait ...', "the “ﬁrst”\u00a0bo\u00adat — wait…", "boat"),
        ("zh", "周末去爬山，好吗？走吧。", "周末去爬山,好吗?走吧.", "爬山"),
        ("zh", "周末去爬山，好吗？走吧。", "周 末 去 爬 山 ， 好 吗 ？ 走 吧 。", "爬山"),
        ("zh", "<movie>有8.5分……看DVD吧", "< movie > 有 ８．５ 分 ... 看 dvd 吧", "DVD"),
    ],
)
def test_metrics_are_invariant_to_typography(language, canonical_text, variant_text, topic):
    def score_reply(reply, reference, label=topic):
        turn = Turn("a", reference, labels=(label,), is_reply=True)
        return compute_metrics([turn], [ModelOutput(reply=reply, loss=3)], language)

    expected = score_reply(canonical_text, canonical_text)
    assert [expected[name] for name in ("bleu-1", "bleu-2", "rare_f1", "topic_rate")] == [1, 1, 1, 1]
    assert score_reply(variant_text, canonical_text) == score_reply(canonical_text, variant_text) == expected
    assert (
        score_reply(canonical_text, canonical_text, unicodedata.normalize("NFD", topic).replace("'", "’")) == expected
    )


def test_normalization_preserves_english_quotes_and_possessives():
    assert normalize_text("they said 'so' to the dogs' owner", "en") == "they said 'so' to the dogs' owner"


def test_chinese_normalization_preserves_latin_word_boundaries_and_decimals():
    expected = ("听", "hey", "jude", "吧", ",", "9.5", "分", "。")
    assert tokenize_words(normalize_text("听 Hey Jude 吧，9.5 分。", "zh"), "zh") == expected


@given(st.text("山水好，。？…", max_size=12))
def test_normalization_removes_spaces_between_chinese_characters(text):
    assert normalize_text(" ".join(text), "zh") == normalize_text(text, "zh")


def test_rare_f1_excludes_most_frequent_half_of_training_tokens():
    training_text = "I i i like like bees boats rivers hills sails"
    assert find_frequent_words(make_training_corpus(training_text)) == {"i", "like"}
    turns = [Turn("a", text, is_reply=True) for text in ("i like bees bees wax", "i like boats", "i like")]
    outputs = [ModelOutput(reply=text) for text in ("bees i hum", "i like", "I  like")]
    actual = compute_metrics(turns, outputs, training_text=training_text)
    assert actual["rare_f1"] == pytest.approx((2 / 5 + 0) / 2)  # The third reference has no rare word.
    assert actual["distinct_replies"] == pytest.approx(2 / 3)


@given(TOKEN_LISTS, TOKEN_LISTS)
def test_rare_f1_is_symmetric_bounded_and_invariant_to_frequent_words(reply, reference):
    def score_pair(first_tokens, second_tokens):
        return compute_rare_f1(first_tokens, second_tokens, {"a"}) or 0

    rare_f1 = score_pair(reply, reference)
    assert 0 <= rare_f1 <= 1
    assert score_pair(reference, reply) == rare_f1
    assert score_pair([*reply, "a"], reference) == rare_f1
    assert score_pair(reply, reply) == bool(set(reply) - {"a"})


def test_chinese_tokenizer_preserves_movie_placeholder():
    assert tokenize_words("我喜欢<movie>。", "zh") == ("我", "喜欢", "<movie>", "。")


def test_contains_topic_matches_inflected_forms():
    assert contains_topic("we ate ice creams", "ice cream", "en")
    assert contains_topic("we ate", "eat", "en")


def test_contains_topic_ignores_substring_of_word():
    assert not contains_topic("a category", "cat", "en")


@pytest.mark.real_data
def test_released_tgredial_transformer_replies_have_expected_scores(samples_directory):
    def read_token_lists(file_name):
        lines = (samples_directory / file_name).read_text(encoding="utf-8").splitlines()
        return [line.split("_split_")[0].split()[1:] for line in lines]

    def join_tokens(tokens):
        return re.sub("《.*》", "<movie>", "".join(tokens))

    replies, references = read_token_lists("transformer-replies.txt"), read_token_lists("transformer-references.txt")
    bleu_scores = [compute_bleu(*pair) for pair in zip(replies, references, strict=True)]
    pretokenized_metrics = [
        *(fmean(scores[name] for scores in bleu_scores) for name in bleu_scores[0]),
        compute_distinct_ratio(replies, 1),
        compute_distinct_ratio(replies, 2),
    ]
    assert pretokenized_metrics == pytest.approx([0.2854, 0.1122, 0.0721, 0.0120, 0.0757], abs=1e-4)

    turns = [Turn("a", join_tokens(reference), is_reply=True) for reference in references]
    jieba_metrics = compute_metrics(turns, [ModelOutput(reply=join_tokens(reply)) for reply in replies], "zh")
    assert [jieba_metrics["bleu-1"], jieba_metrics["bleu-2-only"]] == pytest.approx([0.2847, 0.0715], abs=1e-3)
