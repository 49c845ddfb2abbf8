"""Factories for synthetic runs with per-example model outputs, on a corpus with known slice sizes."""

from functools import cache

import numpy as np

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.metadata import ModelMetadata
from bench.runs.storage.model_outputs import save_outputs, score_and_save_run
from bench.runs.storage.record import RunRecord, SourceHashes
from bench.scoring.model_output import ModelOutput
from bench.tasks import TOPIC
from tests.report.factories import make_dataset_metadata

TOPICS = ("tea", "bees", "rain", "moon")


@cache
def make_slice_corpus():
    """Return a corpus of 60 test dialogues that each have three labels.

    `tea` is early, on the topic path, and frequent in training. `bees` is late, the target, and rare in training.
    `moon` is late, new to the dialogue, and absent from training.
    """

    def make_turn(topic, is_scored=True):
        return Turn("bot", f"about {topic}", (topic,), labels=(topic,) * is_scored, target=("bees",))

    train = tuple(
        Dialogue(f"t{index}", (make_turn("rain", is_scored=False), make_turn("tea" if index else "bees")), "u0")
        for index in range(11)
    )
    turns = (make_turn("tea", is_scored=False), make_turn("tea"), make_turn("bees"), make_turn("moon"))
    test = tuple(Dialogue(f"d{index}", turns, f"u{index % 3}") for index in range(60))
    return Corpus("en", TOPICS, train, train, test)


def save_runs_with_outputs(output_directory, model, hit_probabilities, seeds=(1, 2, 3), **fields):
    """Save and return one run per seed. A label has rank 1 with its value in `hit_probabilities`, or else rank 4."""
    corpus = make_slice_corpus()
    examples = TOPIC.build_examples(corpus, "test", "target", 7, fields.get("test_dialogues"))
    dataset_metadata = make_dataset_metadata(len(corpus.test), fingerprint=corpus.fingerprint)
    fields = {"dataset": "toy", "track": "target", "task": "topic", "profile": "cpu", "data": dataset_metadata} | fields
    fields |= {"key": model, "model": model, "card": ModelMetadata(title=model.upper(), group="main")}
    runs = []
    for seed in seeds:
        rng, outputs = np.random.default_rng([seed, *model.encode()]), []
        for example in examples:
            (label,) = example.labels
            negatives = [topic for topic in range(len(TOPICS)) if topic != label]
            is_hit = rng.random() < hit_probabilities[TOPICS[label]]
            outputs.append(ModelOutput([label, *negatives], [1]) if is_hit else ModelOutput([*negatives, label], [4]))
        record = RunRecord(seed=seed, code=SourceHashes(fit={"a": "1"}), **fields)
        record = save_outputs(output_directory, record, corpus, examples, outputs)
        runs.append(score_and_save_run(output_directory, record, corpus, examples, outputs))
    return runs
