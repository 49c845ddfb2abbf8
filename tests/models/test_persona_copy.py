from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.text.tokenization import contains_topic
from bench.models.persona_copy import PersonaCopy
from tests.models.tiny_data import (
    ANT,
    BEE,
    CAT,
    DOG,
    ELK,
    FOX,
    build_tiny_data,
    make_dialogue,
    make_query,
    train_tiny_model,
)

LABEL_COUNTS = {"fox": 6, "dog": 5, "elk": 4, "cat": 3, "bee": 2, "ant": 1}
DATA = build_tiny_data([make_dialogue("ant", topic) for topic, count in LABEL_COUNTS.items() for _ in range(count)])


def rank_topics(*turn_topics, personas=(), target=()):
    queries = [replace(make_query(*turn_topics, target=target), personas=personas)]
    return np.argsort(-train_tiny_model(PersonaCopy, DATA).predict(queries)[0]).tolist()


def test_ranking_orders_by_last_turn_then_unused_persona_topics_then_frequency():
    personas = ("I keep bees and a cat.", "My dog chases ants.")
    assert rank_topics([DOG], [ANT], personas=personas) == [ANT, CAT, BEE, FOX, DOG, ELK]
    assert rank_topics([ANT], [], personas=personas) == [DOG, CAT, BEE, FOX, ELK, ANT]


def test_ranking_without_personas_or_path_uses_frequency_and_ignores_target():
    assert rank_topics(target=[ANT]) == [FOX, DOG, ELK, CAT, BEE, ANT]


@pytest.mark.parametrize(
    ("language", "topics", "fragments"),
    [
        ("en", ("ant", "ant hill", "run", "Ice Cream", "hill"), ("Ants ", "hills ", "ran ", "ice ", "cream ", ", ")),
        ("zh", ("电影", "电", "影院", "DVD"), ("电", "影", "院", "dvd", "，")),
    ],
)
@given(st.lists(st.integers(0, 4), max_size=6))
def test_mention_index_matches_contains_topic(language, topics, fragments, fragment_indices):
    data = replace(build_tiny_data([]), language=language, topics=topics)
    sentence = "".join(fragments[index] for index in fragment_indices)
    scores = train_tiny_model(PersonaCopy, data).predict([replace(make_query(), personas=(sentence,))])[0]
    assert (scores > 0).tolist() == [contains_topic(sentence, topic, language) for topic in topics]
