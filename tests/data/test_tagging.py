import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.dataset import Dataset
from bench.data.keywords import keyword_extractor
from bench.data.load import prepare
from bench.data.tagging.tagger import Tagger, get_dataset_tagger
from bench.data.text.mention_index import MentionIndex
from bench.data.text.tokenization import contains_topic
from bench.data.user.dataset import UserDataset
from bench.errors import BenchError
from tests.data.dialogue_factories import make_dialogues
from tests.data.file_factories import format_jsonl

TOPICS = ("bee", "honey bee", "garden", "tea", "wax")


class AnnotatedDataset(Dataset):
    name = "annotated"

    def read(self, directory):
        """A topic persists until the next mention. "time" is never annotated, and "farewell" is never mentioned."""
        rng, dialogues = random.Random(0), []
        for index in range(60):
            first, second, third = rng.sample(TOPICS, 3)
            turns = [Turn("a", f"time for {first}", (first,)), Turn("b", "go on", (first,))]
            turns += [Turn("a", f"{second} and {third}", (second, third)), Turn("b", "bye now", ("farewell",))]
            dialogues.append(Dialogue(str(index), tuple(turns)))
        return Corpus("en", (*TOPICS, "time", "farewell"), tuple(dialogues[:50]), tuple(dialogues[50:]), ())


@settings(deadline=None, max_examples=50)
@given(st.lists(st.sampled_from(["Bees", "honey", "bee", "left", "leaves", ",", "蜜", "蜂"]), max_size=6))
def test_mention_index_agrees_with_contains_topic(tokens):
    topics = ("bee", "honey bee", "Honey", "leave", "leaf", "蜜蜂", "蜂")
    for language, text in ("en", " ".join(tokens)), ("zh", "".join(tokens)):
        expected = {topic for topic in topics if contains_topic(text, topic, language)}
        assert set(MentionIndex(topics, language).find_topics(text)) == expected


def test_deserialized_tagger_reproduces_annotation_rules(offline_directory):
    tagger_json = get_dataset_tagger(
        AnnotatedDataset(), AnnotatedDataset().read(offline_directory), offline_directory
    ).model_dump_json()
    tagger, previous_turns = Tagger.model_validate_json(tagger_json), [Turn("a", "time for wax", ("wax",))]
    assert tagger.tag_turn("time for honey bees", "a", []) == ("honey bee",)
    assert tagger.tag_turn("go on", "b", previous_turns) == ("wax",)
    assert tagger.tag_turn("go on", "b", [Turn("a", "time for moon", ("moon",))]) == ()
    previous_turns.append(Turn("b", "go on", ("wax",)))
    assert tagger.tag_turn("tea and garden", "a", previous_turns) == ("tea", "garden")
    assert tagger.tag_turn("bye now", "b", [*previous_turns, Turn("a", "tea and bee", ("tea", "bee"))]) == ("farewell",)


def test_valid_split_affects_agreement_but_not_weights(offline_directory):
    corpus = AnnotatedDataset().read(offline_directory)
    turns = Turn("a", "time for tea", ("tea", "time", "moon")), Turn("b", "go on", ("tea",))
    held_out = (Dialogue("held-out", turns),)
    tagger = get_dataset_tagger(AnnotatedDataset(), replace(corpus, valid=held_out, test=held_out), offline_directory)
    assert tagger.rule.weights == get_dataset_tagger(AnnotatedDataset(), corpus, offline_directory).rule.weights
    assert tagger.agreement == {"turns": 0.5, "f1": 0.8, "found": 1.0, "annotated": 1.5}


@pytest.mark.parametrize(
    ("rule_json", "expected"),
    [
        (
            '{"kind": "extractor", "language": "en", "utterances": 99, "frequencies": {"bee": 9, "tea": 2, "wax": 1},'
            '"threshold": 0, "limit": 2}',
            ("tea",),
        ),
        (
            '{"kind": "annotator", "language": "en", "names": ["bee", "tea"], "fewest": 0, "most": 2, "cues": {},'
            '"weights": {"said 0": -1, "after like": 2}}',
            ("bee",),
        ),
    ],
)
def test_stored_tagger_json_remains_compatible(rule_json, expected):
    tagger = Tagger.model_validate_json(f'{{"rule": {rule_json}, "unlisted": ["wax"], "agreement": {{}}}}')
    assert tagger.tag_turn("bees like tea and wax", "a", []) == expected


def test_tagger_reproduces_extracted_topics(write_file, offline_directory):
    rng, nouns = random.Random(0), ["dog", "cat", "horse", "garden", "music", "table", "river", "window"]
    records = [
        {"turns": [{"speaker": speaker, "text": " ".join(rng.choices(nouns, k=5))} for speaker in "ab"]}
        for _ in range(30)
    ]
    dataset = UserDataset(write_file("untagged.jsonl", format_jsonl(records)))
    corpus = prepare(dataset, offline_directory)
    tagger = get_dataset_tagger(dataset, corpus, offline_directory)
    turns = [turn for dialogue in corpus.test for turn in dialogue.turns]
    assert [tagger.tag_turn(turn.text, turn.speaker, []) for turn in turns] == [turn.topics for turn in turns]


def test_describe_reports_tagger_agreement_for_current_data(write_file):
    records = make_dialogues("bee", "tea", count=20)
    path = write_file("dialogues.jsonl", format_jsonl(records))
    assert "100.0% of validation turns" in bench.describe(path).attrs["Tagger"]
    for record in records:
        record["turns"].append({"speaker": "a", "text": "well", "topics": []})
    path.write_text(format_jsonl(records))
    assert "finds 0.67 topics" in bench.describe(path).attrs["Tagger"]


def test_tagger_uses_plugin_keyword_rule(offline_directory):
    dataset = AnnotatedDataset()
    dataset.keyword_rule = lambda corpus: keyword_extractor(["moon time", "moon time", *["oh"] * 9], "en")
    tagger = get_dataset_tagger(dataset, dataset.read(offline_directory), offline_directory)
    assert tagger.tag_turn("moon time for tea", "a", []) == ("time",)


@pytest.mark.parametrize(
    ("keyword_rule", "message"),
    [(lambda corpus: str.split, "Return what"), (lambda corpus: 1 / 0, r"test_tagging.py, line")],
    ids=["wrong return type", "exception"],
)
def test_invalid_plugin_keyword_rule_is_reported(offline_directory, keyword_rule, message):
    dataset = AnnotatedDataset()
    dataset.keyword_rule = keyword_rule
    corpus = dataset.read(offline_directory)
    with pytest.raises(BenchError, match=message):
        get_dataset_tagger(dataset, corpus, offline_directory)
