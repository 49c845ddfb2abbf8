import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.text.model_text import extract_answer
from bench.models.llm.matching import TopicMatcher
from bench.models.llm.parsing import extract_reply, parse_topic_names
from bench.models.llm.prompts import PROMPT_TEMPLATES

ENGLISH_TOPICS = (
    "dog",
    "music",
    "ice cream",
    "movies",
    "movie",
    "cats",
    "Crouching Tiger, Hidden Dragon",
    "c++",
    "c",
    "1984",
)
CHINESE_TOPICS = ("音乐", "电影", "旅行", "你好，李焕英", "周杰伦")


def parse_response(response, topics=ENGLISH_TOPICS, language="en"):
    """Return the topic of each name in `response`, with a `?` suffix if inexact, or None if unmatched."""
    matcher = TopicMatcher(topics, language)
    matches = matcher.match_names(
        parse_topic_names(extract_answer(response, keep_list_markers=True), matcher.is_listed)
    )
    return [None if topic is None else topics[topic] + "?" * (not is_exact) for topic, is_exact in matches]


@pytest.mark.parametrize(
    "response",
    [
        "1. music\n2. dog\n3. ice cream",
        "Sure, here are my topics:\n\n1) Music\n2) Dog.\n3) Ice  Cream\n\nI hope that helps, friend!",
        "Topics: 1. music 2. dog 3. ice cream",
        "1. **Music**: you sing, and so do I\n   - movies\n2. *Dog* - a pet\n3. `ice cream` (cold, sweet)",
        "**1. Music**\n- It suits the persona.\n### 2. Dog\n3. Topic: ice cream",
        "- music\n* dog\n• ice cream",
        "music, dog, and ice cream.",
        "The likeliest topics are: music; dog; ice cream",
        "music: you sing\ndog: a pet\nice cream",
        '["music", "dog", "ice cream"]',
        'Here:\n```json\n{"reason": "cats", "topics": ["music", "dog", "ice cream"]}\n```',
        '[{"why": "cats", "topic": "music"}, {"topic": "dog"}, {"rank": 3, "topic": "ice cream"}]',
        '{"music": 0.5, "dog": 0.3, "ice cream": 0.2}',
        '{"topics": ["music", "dog", "ice cream',
        "['music', 'dog', 'ice cream']",
        "| Rank | Topic |\n|---|---|\n| 1 | music |\n| 2 | dog |\n| 3 | ice cream |",
        "<think>\n1. cats\n</think>\n1. music\n2. dog\n3. music\n4. ice cream\n5.",
        "1. cats, perhaps</think>ｍｕｓｉｃ\ndogs\nice creams",
    ],
)
def test_parser_accepts_english_list_formats(response):
    assert parse_response(response) == ["music", "dog", "ice cream"]


@pytest.mark.parametrize(
    "response",
    [
        "1、音乐\n2、电影\n3、旅行",
        "话题：音乐、电影，旅行。",
        "①音乐；②电影；③旅行",
        "好的，如下：\n（1）“音乐”：你喜欢\n（2）《电影》\n三、旅 行",
        "1.音乐，2.电影，3.旅行",
    ],
)
def test_parser_accepts_chinese_list_formats(response):
    assert parse_response(response, CHINESE_TOPICS, "zh") == ["音乐", "电影", "旅行"]


def test_parser_preserves_punctuation_in_topic_names():
    assert parse_response("1. crouching tiger, hidden dragon\n2. C++\n3. 1984") == [ENGLISH_TOPICS[6], "c++", "1984"]
    assert parse_response("1. 《你好,李焕英》", CHINESE_TOPICS, "zh") == ["你好，李焕英"]


def test_matcher_prefers_exact_then_lemma_then_fuzzy_match():
    assert parse_response("movies, movie, cat") == ["movies", "movie", "cats"]
    assert parse_response("hot dogs, musik, cream, hotdog, physics") == ["dog?", "music?", "ice cream?", None, None]
    assert parse_response("I will not talk about any dog today") == [None]
    assert parse_response("流行音乐、杰伦、天气", CHINESE_TOPICS, "zh") == ["音乐?", "周杰伦?", None]


def test_matcher_tie_break_is_independent_of_topic_order():
    assert parse_response("red box", ("red", "box")) == parse_response("red box", ("box", "red"))
    assert parse_response("musix", ("music", "musik")) == parse_response("musix", ("musik", "music"))


@given(st.text('1.2)、 \n-*|:,"[]{}dog音<think>/', max_size=40) | st.text(max_size=20))
def test_parser_accepts_arbitrary_text(response):
    assert all(name is None or name.rstrip("?") in ENGLISH_TOPICS for name in parse_response(response))


def test_extract_reply_returns_first_turn_without_speaker_prefix_or_enclosing_quotes():
    assert extract_reply('You: "hello\nthere"\nPartner: hi\nYou: bye', PROMPT_TEMPLATES["en"]) == "hello there"
    assert extract_reply('"Up" is better than "Cars"', PROMPT_TEMPLATES["en"]) == '"Up" is better than "Cars"'
