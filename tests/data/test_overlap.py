import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.corpus import Dialogue, Turn
from bench.data.overlap import group_overlapping_dialogues
from bench.data.readers.field_mapping import ParseDiagnostics
from bench.data.splits import fill_missing_splits, remove_overlaps

GREETING = ["hello and welcome to our help desk", "hi there", "how may i help you on this fine day", "well let me see"]
DERIVATIONS = {
    "prefixes": lambda texts: [texts[:end] for end in range(2, len(texts) + 1, 2)],
    "suffixes": lambda texts: [texts[start:] for start in range(0, len(texts) - 1, 2)],
    "sliding windows": lambda texts: [texts[max(end - 6, 0) : end] for end in range(2, len(texts) + 1, 2)],
    "regenerations": lambda texts: [[*texts[:-1], f"{texts[-1]} {index}"] for index in range(4)],
    "other speakers and case": lambda texts: [texts, ["", *map(str.upper, texts)]],
}


def generate_conversations(seed, count=30):
    rng = random.Random(seed)
    return [[f"this is sentence number {rng.random()}" for _ in range(2 * rng.randint(2, 8))] for _ in range(count)]


def build_dialogues(conversations):
    return [
        Dialogue(str(index), tuple(Turn("ab"[turn_index % 2], text) for turn_index, text in enumerate(texts)))
        for index, texts in enumerate(conversations)
    ]


def collect_texts(dialogues):
    return {turn.text.lower() for dialogue in dialogues for turn in dialogue.turns} - {"", *GREETING}


@pytest.mark.parametrize("derive_records", DERIVATIONS.values(), ids=DERIVATIONS)
@given(seed=st.integers(0, 1000), has_greeting=st.booleans())
def test_no_held_out_turn_is_in_training(derive_records, seed, has_greeting):
    conversations = [GREETING * has_greeting + texts for texts in generate_conversations(seed)]
    records = [record for texts in conversations for record in derive_records(texts)]
    random.Random(seed).shuffle(records)
    splits = fill_missing_splits({"train": build_dialogues(records)}, "log", ParseDiagnostics())
    assert sum(map(len, splits.values())) == len(records)
    assert all(splits.values())
    assert collect_texts(splits["train"]).isdisjoint(collect_texts(splits["valid"] + splits["test"]))


@pytest.mark.parametrize("count", [5, 200])
def test_stock_greeting_and_farewell_are_no_overlap(count):
    dialogues = build_dialogues([*GREETING, *texts, *GREETING] for texts in generate_conversations(0, count))
    assert group_overlapping_dialogues(dialogues) == [[index] for index in range(count)]


def test_short_dialogue_overlaps_its_extension():
    dialogues = build_dialogues([["tea?", "yes"], ["jam?", "no"], ["tea?", "yes", "milk?", "no"]])
    assert group_overlapping_dialogues(dialogues) == [[0, 2], [1]]


def test_overlap_changes_split_of_no_other_dialogue():
    conversations = generate_conversations(0, 100)
    expected = fill_missing_splits({"train": build_dialogues(conversations)}, "log", ParseDiagnostics())
    first_index, second_index = (int(dialogue.id) for dialogue in expected["train"][:2])
    conversations[second_index] += conversations[first_index]
    actual = fill_missing_splits({"train": build_dialogues(conversations)}, "log", ParseDiagnostics())
    assert actual["test"] == expected["test"]


def test_given_train_split_loses_dialogues_that_overlap_test():
    first, second = generate_conversations(0, 2)
    train, test = build_dialogues([first[:-1], second]), build_dialogues([first])
    assert remove_overlaps({"train": train, "test": test}, "log", ParseDiagnostics()) == {
        "train": train[1:],
        "test": test,
    }
