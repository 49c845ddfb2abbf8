import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.corpus import SPLITS
from bench.data.statistics import (
    compute_graph_coverage,
    compute_hit_upper_bound,
    describe_corpus,
    find_duplicate_dialogues,
)
from bench.data.user.dataset import UserDataset
from bench.errors import BenchError
from tests.data.dialogue_factories import get_all_dialogues, make_dialogue, make_dialogues, parse_corpus, read_corpus
from tests.data.file_factories import format_jsonl, get_named_edges


@pytest.fixture
def dataset_directory(write_file):
    train = [
        make_dialogue("bee", "honey", "tea", id=1, user=7, personas={"b": ["i keep bees"]}),
        make_dialogue("bee", "tea", id=2),
    ]
    train[0]["turns"][1]["target"] = ["wax"]
    write_file("我的 数据/train.jsonl", format_jsonl(train))
    write_file("我的 数据/valid.jsonl", format_jsonl([make_dialogue("tea", "honey")]))
    write_file(
        "我的 数据/test.jsonl",
        format_jsonl([make_dialogue("honey", "bee", "moon"), make_dialogue("tea", "bee", id="again")]),
    )
    return write_file("我的 数据/graph.tsv", "bee\tmakes\thoney\n").parent


def test_dataset_name_derives_from_directory_name(dataset_directory):
    assert UserDataset(dataset_directory).name == "我的-数据"


def test_fetch_files_returns_split_and_graph_files(dataset_directory):
    assert len(UserDataset(dataset_directory).fetch_files(None)) == 4


def test_split_directory_loads_as_corpus(dataset_directory):
    corpus = read_corpus(dataset_directory)
    assert (corpus.language, corpus.topics) == ("en", ("bee", "honey", "tea", "wax"))
    assert corpus.features == {"personas", "target"}
    assert (corpus.train[0].id, corpus.train[0].user, corpus.test[0].id) == ("1", "7", "test-0")
    annotations = [(turn.labels, turn.is_reply) for turn in corpus.test[0].turns]
    assert annotations == [((), False), (("bee",), True), (("moon",), True)]
    assert get_named_edges(corpus.graph) == {("bee", "makes", "honey", 1.0)}


def test_hit_upper_bound_and_graph_coverage_match_expected_fractions(dataset_directory):
    corpus = read_corpus(dataset_directory)
    assert (compute_hit_upper_bound(corpus), compute_graph_coverage(corpus, corpus.graph)) == (2 / 3, 1 / 3)


def test_description_reports_notices_unlisted_labels_and_duplicates(dataset_directory):
    corpus = read_corpus(dataset_directory)
    corpus = replace(corpus, train=(replace(corpus.test[1], id="2"),), notices=("Look.",))
    assert find_duplicate_dialogues(corpus) == [("train", "2", "test", "again")]
    description = describe_corpus(UserDataset(dataset_directory), corpus, corpus.graph)
    assert (description["Notice 1"], description["Scored speakers"]) == ("Look.", "'a', 'b'")
    assert description["Test labels outside the topic list"] == "33.3%"
    assert description["Dialogues in two splits"] == "1, such as train '2' = test 'again'"


def test_single_file_is_split_by_dialogue(write_file):
    write_file("dialogues.graph.csv", "bee,wax")
    corpus = read_corpus(write_file("dialogues.jsonl", format_jsonl(make_dialogues("bee", "tea", count=50))))
    assert [len(corpus.split(split)) for split in SPLITS] == [40, 5, 5]
    assert sorted(int(dialogue.id[1:]) for split in SPLITS for dialogue in corpus.split(split)) == list(range(50))
    assert "wax" in corpus.graph.nodes


@pytest.mark.parametrize(
    ("language", "texts", "expected_topics"),
    [
        ("en", ["hello there", "i have two horses", "yes , it is"], [(), ("horse",), ()]),
        ("zh", ["你好", "我的花园有 wifi", "是的"], [(), ("花园",), ()]),
    ],
)
def test_keywords_are_extracted_when_topics_are_missing(write_file, language, texts, expected_topics):
    records = [
        {"turns": [{"speaker": "a", "text": text} for text in (f"{texts[0]} {i}", *texts[1:])]} for i in range(5)
    ]
    corpus = read_corpus(write_file("dialogues.jsonl", format_jsonl(records)))
    assert (corpus.language, [turn.topics for turn in corpus.test[0].turns]) == (language, expected_topics)
    assert "topics were extracted" in corpus.notices[0]


PARLAI_NUMBERED_TEXT = (
    "1 your persona: i ride.\n2 __SILENCE__\thello\n3\u00a0a horse\tyes | no\t\tno|yes\n4 <SILENCE>\t<silence>\n"
)
PARLAI_FIELDS_TEXT = (
    "text:your persona: i ride.\\n__SILENCE__\tlabels:hello\n"
    "text:a horse\tlabels:yes __PIPE__ no|other\tepisode_done:True\n"
)


def repeat_episode(text, indices):
    """Return one copy of the ParlAI episode `text` for each of `indices`, with the index appended to "hello"."""
    return "".join(text.replace("hello", f"hello {index}") for index in indices)


def test_numbered_parlai_format_is_parsed(write_file):
    dialogue = read_corpus(write_file("numbered.txt", repeat_episode(PARLAI_NUMBERED_TEXT, range(4)))).test[0]
    expected = [("second", f"hello {dialogue.id[-1]}"), ("first", "a horse"), ("second", "yes | no")]
    assert [(turn.speaker, turn.text) for turn in dialogue.turns] == expected
    assert dialogue.personas == {"second": ("i ride.",)}


def test_parlai_formats_have_equal_fingerprints(write_file):
    expected = read_corpus(write_file("numbered.txt", repeat_episode(PARLAI_NUMBERED_TEXT, range(4))))
    actual = read_corpus(write_file("fields.txt", repeat_episode(PARLAI_FIELDS_TEXT, range(4))))
    assert actual.fingerprint == expected.fingerprint


def test_parlai_split_files_are_discovered_in_directory(write_file):
    for index, split in enumerate(SPLITS):
        path = write_file(f"splits/{split}_self_original.txt", repeat_episode(PARLAI_NUMBERED_TEXT, (index, index + 3)))
    assert len(read_corpus(path.parent).valid) == 2


@pytest.mark.real_data
def test_official_parlai_sample_is_parsed_without_candidates(samples_directory):
    corpus = read_corpus(samples_directory / "parlai-with-candidates.txt")
    dialogues = corpus.train + corpus.valid + corpus.test
    assert len(dialogues) == 67
    assert not any("|" in turn.text for dialogue in dialogues for turn in dialogue.turns)


VALID_LINE = format_jsonl([make_dialogue("bee", "tea", id="first")]).encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"turns": [', "not valid JSON"),
        ("[1, 2]", "input should be an object"),
        ("{}", "field 'turns' is missing"),
        ('{"turns": [{"speaker": "a"}]}', r"field 'turns\[0\].text' is missing"),
        ('{"turns": [{"speaker": "a", "text": null}]}', r"field 'turns\[0\].text'.*string; found None"),
        ('{"turns": [{"speaker": "a", "text": "", "topics": [[]]}]}', r"field 'turns\[0\].topics\[0\]'"),
        ('{"turns": [], "personas": ["i sing"]}', "field 'personas'"),
        ('{"turns": [], "id": "first"}', "field 'id'.*line 1"),
        ('{"turns": [], "id": "caf\udce9"}', "this is not UTF-8"),
        pytest.param(json.dumps(make_dialogue(*["bee"] * 2001)), "field 'turns'.*at most 2000", id="turns"),
        pytest.param(json.dumps(make_dialogue("花" * 200_000), ensure_ascii=False), "longer than the limit", id="line"),
        pytest.param(
            json.dumps({"turns": [{"speaker": 1, "text": "", "topics": list(range(50_000))}]}),
            "field 'topics'.*50,000",
            id="topics",
        ),
    ],
)
def test_error_reports_first_invalid_line(line, message):
    with pytest.raises(BenchError, match=f"dialogues.jsonl, line 3: {message}"):
        parse_corpus(VALID_LINE + b"\n" + line.encode(errors="surrogateescape") + b"\nalso bad\n")


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("dialogues.jsonl", "", "no dialogues"),
        (
            "dialogues.jsonl",
            format_jsonl([make_dialogue("bee", "tea"), make_dialogue("tea", "bee")] * 9),
            "2 different.*At least 3",
        ),
        ("dialogues.jsonl", format_jsonl(make_dialogues("bee")), "no turn after a dialogue's first has a topic"),
        (
            "dialogues.jsonl",
            format_jsonl(make_dialogue("bee", topic) for topic in "xyz"),
            "no topic of the valid split",
        ),
        (
            "dialogues.jsonl",
            format_jsonl(make_dialogues("bee", "tea", personas={"c": "i sing"})),
            "'c', name no speaker",
        ),
        ("dialogues.txt", "1 a\tb\n3 c\td\n", "line 2: numbered 3"),
        ("dialogues.txt", "1 a\tb\nc\td\n", "line 2: it does not start with a number"),
        ("dialogues.txt", "1 a b\n", "line 1: neither a persona nor an exchange"),
        ("dialogues.txt", "hello\n", "line 1: not ParlAI text"),
        ("dialogues.txt", "text:a\tlabels:b\n" * 1001, "line 1.*2,000 turns"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_is_rejected(file_name, content, message):
    with pytest.raises(BenchError, match=f"{file_name}.*{message}"):
        parse_corpus(content.encode(), file_name)


def encode_with_replacement(records, old, new):
    return format_jsonl(records).replace(old, new).encode()


RECORDS = make_dialogues("bee", "tea", "wax", user="ana", personas={"b": ["i sing"]})


def test_canonical_file_has_stable_fingerprint_and_no_notices():
    corpus = parse_corpus(format_jsonl(RECORDS).encode())
    assert (corpus.fingerprint, corpus.notices) == ("51ac47e65ed0df2e", ())


@pytest.mark.parametrize(
    ("field_name", "alias"),
    [("topics", "topic"), ("topics", "Topic(s)"), ("personas", "persona"), ("user", "User ID"), ("text", "utterance")],
)
def test_field_alias_preserves_fingerprint(field_name, alias):
    expected = parse_corpus(format_jsonl(RECORDS).encode())
    assert (
        parse_corpus(encode_with_replacement(RECORDS, f'"{field_name}"', f'"{alias}"')).fingerprint
        == expected.fingerprint
    )


@pytest.mark.parametrize(("field_name", "typo"), [("topics", "topcis"), ("topics", "topic1"), ("personas", "persnas")])
def test_misspelled_field_is_rejected(field_name, typo):
    with pytest.raises(BenchError, match=f"line 1: .*'{typo}' is nearly the field '{field_name}'"):
        parse_corpus(encode_with_replacement(RECORDS, f'"{field_name}"', f'"{typo}"'))


def test_notice_lists_ignored_fields():
    corpus = parse_corpus(encode_with_replacement(RECORDS, '"topics"', '"toxic": false, "topic": "x", "topics"'))
    assert corpus.topics == ("bee", "tea", "wax")
    assert corpus.notices == ("These fields are not read: 'toxic', 'topic'.",)


def test_dialogue_target_is_default_for_turns():
    records = make_dialogues("bee", "tea", "wax", target="hive")
    for record in records:
        record["turns"][2]["target"] = "comb"
    corpus = parse_corpus(format_jsonl(records).encode())
    assert [turn.target for turn in corpus.test[0].turns] == [("hive",), ("hive",), ("comb",)]


def test_target_on_first_turns_only_applies_to_all_turns():
    corpus = parse_corpus(encode_with_replacement(RECORDS, '["bee"]', '["bee"], "target": "hive"'))
    assert {turn.target for dialogue in get_all_dialogues(corpus) for turn in dialogue.turns} == {("hive",)}


@pytest.mark.parametrize("spelling", ["Café Noir", "CAFE\u0301 noir.", "ｃａｆé\u00a0noir", "café  noir\u200b"])
def test_spelling_variants_are_merged(spelling):
    content = format_jsonl(make_dialogues("bee", "café noir"))
    corpus = parse_corpus(content.replace('["café noir"]', f'["{spelling}"]', 3).replace('"b"', '"B"', 1).encode())
    assert corpus.fingerprint == parse_corpus(content.encode()).fingerprint
    assert "into 'café noir'" in corpus.notices[0]
    assert "'B' into 'b'" in corpus.notices[1]


def test_automatic_split_assigns_duplicates_to_same_split():
    records = [{"turns": record["turns"]} for record in make_dialogues("bee", "tea", count=20)]
    corpus = parse_corpus(format_jsonl(records).encode() + encode_with_replacement(records, "on bee", "On  bee,"))
    assert [len(corpus.split(split)) for split in SPLITS] == [32, 4, 4]
    assert not find_duplicate_dialogues(corpus)
    assert corpus.notices[0].startswith("20 of the dialogues repeat")


def test_duplicates_are_removed_from_earlier_split(write_file):
    train = make_dialogues("bee", "tea", count=6)
    train[5]["turns"][1]["topics"] = ["leak"]
    write_file("train.jsonl", format_jsonl(train))
    write_file("valid.jsonl", format_jsonl(make_dialogues("bee", "tea", first_id=3, count=2)))
    test_content = encode_with_replacement(make_dialogues("bee", "tea", first_id=4, count=2), "on bee", "ON BEE!")
    corpus = read_corpus(write_file("test.jsonl", test_content).parent)
    dialogue_ids = [[dialogue.id for dialogue in corpus.split(split)] for split in SPLITS]
    assert dialogue_ids == [["d0", "d1", "d2"], ["d3"], ["d4", "d5"]]
    assert corpus.topics == ("bee", "tea")
    assert [notice.split(",")[0] for notice in corpus.notices] == [
        "Dropped 1 of the 2 dialogues of the valid split",
        "Dropped 3 of the 6 dialogues of the train split",
    ]


def test_split_with_only_duplicates_is_rejected(write_file):
    records = make_dialogues("bee", "tea", count=6)
    write_file("train.jsonl", format_jsonl(records))
    write_file("valid.jsonl", format_jsonl(records[3:5]))
    directory = write_file("test.jsonl", format_jsonl(records)).parent
    with pytest.raises(BenchError, match="every dialogue of the valid split is also in the test split"):
        read_corpus(directory)


FRENCH_TEXT = "Bonjour, est-ce que vous aimez faire du bateau pendant les vacances avec votre famille ?"


@pytest.mark.parametrize(
    ("text", "script"),
    [("週末は映画を見に行きたいです", "Japanese"), ("주말에 영화를 봐요", "Korean"), ("Я люблю кино", "Cyrillic")],
)
def test_unsupported_script_is_rejected(text, script):
    with pytest.raises(BenchError, match=f"{script} script. Only English and Chinese"):
        parse_corpus(encode_with_replacement(RECORDS, "on tea", text))


def test_unsupported_latin_script_language_loads_with_notice():
    corpus = parse_corpus(encode_with_replacement(RECORDS, "on tea", FRENCH_TEXT))
    assert "Only English and Chinese" in corpus.notices[0]


def test_unsupported_latin_script_language_requires_topics():
    content = encode_with_replacement(RECORDS, "on tea", FRENCH_TEXT).replace(b"topics", b"tags")
    with pytest.raises(BenchError, match=r"keywords cannot be extracted\. Only English and Chinese"):
        parse_corpus(content)


def test_english_without_function_words_has_no_language_notice():
    content = encode_with_replacement(RECORDS, "on tea", "cheap flights paris hotel booking weather tomorrow")
    assert parse_corpus(content).notices == ()


@pytest.fixture
def dialogues_path(write_file):
    return write_file("dialogues.jsonl", format_jsonl(make_dialogues("bee", "tea", "wax")))


def test_speaker_option_scores_only_matching_turns(dialogues_path):
    turns = read_corpus(dialogues_path, "B").test[0].turns
    assert [(turn.labels, turn.is_reply) for turn in turns] == [((), False), (("tea",), True), ((), False)]
    assert turns[2].topics == ("wax",)


def test_speaker_option_defaults_to_all(dialogues_path):
    assert read_corpus(dialogues_path).fingerprint == read_corpus(dialogues_path, "all").fingerprint


def test_unknown_speaker_is_rejected(dialogues_path):
    with pytest.raises(BenchError, match=r"'bot' never speaks\. Give --speaker one of 'a', 'b'"):
        read_corpus(dialogues_path, "bot")


@pytest.mark.parametrize(
    ("file_name", "content", "expected_edge"),
    [
        ("dialogues.graph.csv", "word1,word2,weight\nbee,comb,0.5\n", ("bee", "relatedto", "comb", 0.5)),
        ("dialogues.graph.csv", "a,b,pmi\nbee,comb,0.5\n", ("bee", "relatedto", "comb", 0.5)),
        ("dialogues.graph.csv", "a,b,Relation\nbee,comb,makes\n", ("bee", "makes", "comb", 1.0)),
        ("dialogues.graph.csv", "e1,link,e2,score\nbee,makes,comb,2\n", ("bee", "makes", "comb", 2.0)),
        ("dialogues.graph.csv", "bee,has,weight\n", ("bee", "has", "weight", 1.0)),
        ("Dialogues.Graph.CSV", "BEE,comb\n", ("bee", "relatedto", "comb", 1.0)),
    ],
)
def test_graph_file_variant_is_parsed(write_file, file_name, content, expected_edge):
    write_file(file_name, content)
    corpus = read_corpus(write_file("dialogues.jsonl", format_jsonl(RECORDS)))
    assert get_named_edges(corpus.graph) == {expected_edge}


TURNS = st.fixed_dictionaries(
    {
        "speaker": st.sampled_from("ab"),
        "text": st.text(st.characters(max_codepoint=0x2AF)),
        "topics": st.lists(st.sampled_from(["bee", "茶"]), max_size=2),
    }
)
TURN_LISTS = st.lists(st.lists(TURNS, max_size=3), min_size=3, max_size=5)


@given(TURN_LISTS, st.sampled_from(["\n", "\r\n", "\n \n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_non_canonical_jsonl_preserves_corpus(turn_lists, line_separator, encoding):
    def denormalize_turn(turn):
        topics = turn["topics"]
        return turn | {"topics": topics[0] if len(topics) == 1 else topics or None, "target": None, "mood": 3}

    records = [
        {"id": str(index), "turns": make_dialogue(f"t{index}", "tea")["turns"] + turns}
        for index, turns in enumerate(turn_lists)
    ]
    empty_fields = {"user": None, "personas": None, "extra": {}}
    non_canonical_records = [
        {"turns": list(map(denormalize_turn, record["turns"])), "id": int(record["id"]), **empty_fields}
        for record in records
    ]
    expected = parse_corpus(format_jsonl(records).encode())
    actual = parse_corpus(line_separator.join(map(json.dumps, non_canonical_records)).encode(encoding))
    assert actual.fingerprint == expected.fingerprint
    for dialogue in expected.train:
        assert [turn.text for turn in dialogue.turns] == [turn["text"] for turn in records[int(dialogue.id)]["turns"]]
