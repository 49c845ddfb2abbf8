"""Builders of training data and queries that are small enough for a test to state its expected values."""

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.examples import Query, Utterance, build_training_data
from bench.data.graphs import build_graph
from bench.model import RunContext
from bench.runs.training import train_model

TOPICS = ("ant", "bee", "cat", "dog", "elk", "fox")
ANT, BEE, CAT, DOG, ELK, FOX = range(6)


def make_dialogue(context, reply, target=()):
    """Return a two-turn dialogue. `context` and `reply` are space-separated topic names, and also the turns' texts."""
    context_topics, reply_topics = tuple(context.split()), tuple(reply.split())
    reply_turn = Turn("b", reply, reply_topics, (), reply_topics, True, tuple(target))
    return Dialogue("d", (Turn("a", context, context_topics), reply_turn))


def build_tiny_data(train, valid=(), edges=()):
    """Return the training data of the dialogues. `valid` defaults to `train`, and an edge is (head, tail, weight)."""
    graph = build_graph("tiny", TOPICS, [(head, "near", tail, weight) for head, tail, weight in edges])
    return build_training_data(Corpus("en", TOPICS, tuple(train), tuple(valid or train), (), graph), "target", 7, True)


def train_tiny_model(model_class, data, task="topic", **overrides):
    settings = model_class.build_settings("quick", model_class.get_profile_overrides("suite") | overrides)
    return train_model(model_class, settings, RunContext(task), data)


def make_query(*turn_topics, texts=(), target=()):
    """Return a query with one utterance for each list of topic ids in `turn_topics`."""
    texts = texts or ["hello"] * len(turn_topics)
    history = tuple(Utterance("a", text, tuple(topics)) for text, topics in zip(texts, turn_topics, strict=True))
    return Query("q", "b", history, tuple(map(tuple, turn_topics)), target=tuple(target))


def predict_scores(model, *turn_topics, **query_options):
    return model.predict([make_query(*turn_topics, **query_options)]).scores[0]


def predict_allowed_topics(model, *turn_topics, **query_options):
    return set(model.predict([make_query(*turn_topics, **query_options)]).allowed[0].nonzero()[0].tolist())
