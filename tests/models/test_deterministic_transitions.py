"""Tests on synthetic dialogues whose next topic is deterministic, so a low Hit@1 indicates a bug in the model."""

import random

import numpy as np
import pytest

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import build_topic_id_map, build_training_data, make_split
from bench.models.petd import PETD
from bench.models.sgta import SGTA
from bench.testing import ModelFixture

TOPICS = tuple(f"topic{index}" for index in range(20))


def make_dialogue(topics, personas):
    """Return a dialogue with one turn per topic. Only the guide's turns have labels, and no text mentions a topic."""
    turns = [
        Turn("guide", "i see", (topic,), labels=(topic,)) if position % 2 else Turn("user", "go on", (topic,))
        for position, topic in enumerate(topics)
    ]
    return Dialogue("d", tuple(turns), None, {"guide": tuple(personas)})


def sample_path_dialogue(rng):
    """Return a dialogue in which each user topic is random, and the guide's topic id is 7 higher, modulo 20."""
    user_topic_ids = rng.choices(range(len(TOPICS)), k=3)
    topics = [TOPICS[(topic_id + offset) % len(TOPICS)] for topic_id in user_topic_ids for offset in (0, 7)]
    return make_dialogue(topics, ["i like to talk"])


def sample_persona_dialogue(rng):
    """Return a dialogue in which one persona determines the guide's topic. The path and other personas are random."""
    topic_id = rng.randrange(len(TOPICS))
    personas = [f"i love hobby{topic_id}", *(f"i own thing{index}" for index in rng.sample(range(10), 2))]
    return make_dialogue([rng.choice(TOPICS), TOPICS[topic_id]], rng.sample(personas, 3))


def compute_hit_rate(model_class, sample_dialogue, train_size, **overrides):
    """Return the test Hit@1 after training with the `cpu` profile, a smaller `width` and a higher `learning_rate`."""
    rng = random.Random(0)
    splits = (tuple(sample_dialogue(rng) for _ in range(size)) for size in (train_size, 40, 60))
    corpus = Corpus("en", TOPICS, *splits)
    settings = model_class.build_settings("cpu", {"width": 64, "learning_rate": 1e-3} | overrides).model_dump()
    data = build_training_data(corpus, "no-target", 7, synthetic=True)
    model = ModelFixture(model_class).train_model(data=data, **settings)
    examples = make_split(corpus.test, build_topic_id_map(TOPICS), "no-target", 7).topic_examples
    predicted_topics = model.predict([example.query for example in examples]).scores.argmax(1)
    return np.mean(predicted_topics == [example.labels[0] for example in examples])


@pytest.mark.parametrize(("model_class", "epochs"), [(SGTA, 1), (PETD, 5)])
def test_model_learns_topic_determined_by_path(model_class, epochs):
    assert compute_hit_rate(model_class, sample_path_dialogue, 500, epochs=epochs) >= 0.95


def test_petd_learns_topic_determined_by_personas():
    assert compute_hit_rate(PETD, sample_persona_dialogue, 1200, epochs=1) >= 0.95


def test_petd_without_personas_cannot_learn_topic_determined_by_personas():
    assert compute_hit_rate(PETD, sample_persona_dialogue, 300, personas=False) < 0.2
