import gzip
import re
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.data.download import ensure_downloaded
from bench.data.graphs import build_graph
from bench.data.readers.edge_list import read_edge_list
from bench.datasets.graphs import conceptnet
from bench.datasets.graphs.conceptnet import DUMP, ConceptNet
from bench.datasets.graphs.conceptnet_subset import ConceptNetSubset
from bench.errors import BenchError
from tests.data.file_factories import encode_conceptnet_dump, get_named_edges

ASSERTIONS = [
    ("en/bee/n/wn/animal", "AtLocation", "en/flower_bed", 2.0),
    ("en/bee", "AtLocation", "en/flower_bed", 0.5),
    ("en/bee/n", "FormOf", "en/bee", 1.0),
    ("en/bee", "Synonym", "fr/abeille", 1.0),
    ("en/bee", "Synonym", "zh/蜜蜂", 1.0),
    ("en/car", "IsA", "en/vehicle", 1.0),
    ("zh/電影", "Causes", "zh/快樂", 1.5),
    ("zh/bbc", "IsA", "zh/電視台", 1.0),
]
EXPECTED_GRAPHS = {
    "en": (["bee"], {("bee", "atlocation", "flower bed", 2.0)}),
    "zh": (["快乐", "BBC"], {("电影", "causes", "快乐", 1.5), ("BBC", "isa", "电视台", 1.0)}),
}


@pytest.fixture
def conceptnet_lite_db(monkeypatch):
    module = pytest.importorskip("conceptnet_lite.db")
    monkeypatch.setattr(module, "SmartDL", lambda *_: pytest.fail("unexpected download"))
    return module


def test_conceptnet_dump_is_parsed_once_for_both_languages(write_file, offline_directory, monkeypatch):
    write_file(DUMP.path, encode_conceptnet_dump(*ASSERTIONS))
    for language, (topics, expected_edges) in EXPECTED_GRAPHS.items():
        assert get_named_edges(ConceptNet().read(offline_directory, topics, language)) == expected_edges
        monkeypatch.setattr(conceptnet, "_extract_edges", lambda _: pytest.fail("the dump was parsed twice"))


def test_traditional_and_simplified_topics_get_conceptnet_edges(write_file, offline_directory):
    write_file(DUMP.path, encode_conceptnet_dump(("zh/美國", "IsA", "zh/國家", 1.0)))
    assert get_named_edges(ConceptNet().read(offline_directory, ["美國", "美国"], "zh")) == {
        ("美國", "isa", "国家", 1.0),
        ("美国", "isa", "国家", 1.0),
    }


def test_conceptnet_subset_drops_word_senses(write_file, offline_directory, monkeypatch):
    monkeypatch.setattr(ConceptNetSubset, "source", replace(ConceptNetSubset.source, sha256=""))
    write_file(ConceptNetSubset.source.path, "AtLocation\tbee/n\tflower_bed\nIsA\tcar\tvehicle\n")
    assert get_named_edges(ConceptNetSubset().read(offline_directory, ["bee"], "en")) == {
        ("bee", "atlocation", "flower bed", 1.0)
    }


@pytest.mark.parametrize("database_path", ["graphs/conceptnet.db", "conceptnet.db"])
def test_conceptnet_lite_database_yields_same_graph_as_dump(
    write_file, offline_directory, conceptnet_lite_db, database_path
):
    dump_path = write_file("assertions.csv", gzip.decompress(encode_conceptnet_dump(*ASSERTIONS)))
    conceptnet_lite_db.load_dump_to_db(
        dump_path, write_file(database_path, b""), edge_count=len(ASSERTIONS), delete_dump=False
    )
    conceptnet_lite_db.db.close()
    original_content = (offline_directory.path / database_path).read_bytes()
    for language, (topics, expected_edges) in EXPECTED_GRAPHS.items():
        assert get_named_edges(ConceptNet().read(offline_directory, topics, language)) == expected_edges
    assert (offline_directory.path / database_path).read_bytes() == original_content


@pytest.mark.parametrize("cause", ["not a database", "no such table"])
def test_invalid_database_is_reported_and_not_modified(write_file, offline_directory, conceptnet_lite_db, cause):
    path = write_file("conceptnet.db", b"plain text " * 20 if cause == "not a database" else b"")
    if cause == "no such table":
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE recipes (name)")
    content = path.read_bytes()
    with pytest.raises(BenchError, match=f"conceptnet.db.*{cause}"):
        ConceptNet().read(offline_directory, ["bee"], "en")
    assert path.read_bytes() == content


def test_missing_conceptnet_lite_error_includes_install_command(write_file, offline_directory, monkeypatch):
    write_file("conceptnet.db", b"any content")
    monkeypatch.setitem(sys.modules, "conceptnet_lite", None)
    with pytest.raises(BenchError, match=re.escape(sys.executable) + r"'? -m pip install '\.\[conceptnet\]'"):
        ConceptNet().read(offline_directory, ["bee"], "en")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_conceptnet_dump(*ASSERTIONS)[:-20], "ended before"),
        (gzip.compress(b"a,b,c\n"), "line 1 is not a ConceptNet"),
    ],
    ids=["truncated", "wrong format"],
)
def test_corrupt_dump_error_names_file_and_cause(write_file, offline_directory, content, cause):
    write_file(DUMP.path, content)
    with pytest.raises(BenchError, match=f"{DUMP.path}.*{cause}"):
        ConceptNet().read(offline_directory, ["bee"], "en")


def test_downloaded_dump_requires_pinned_checksum(mirror_server, online_directory):
    mirror_server.files[DUMP.path] = encode_conceptnet_dump(*ASSERTIONS)
    with pytest.raises(BenchError, match="wrong checksum"):
        ensure_downloaded([DUMP], online_directory)


@pytest.mark.real_data
def test_official_conceptnet_sample_yields_expected_edges(write_file, offline_directory, samples_directory):
    write_file(DUMP.path, gzip.compress((samples_directory / "conceptnet-assertions.csv").read_bytes()))
    assert get_named_edges(ConceptNet().read(offline_directory, ["wheat"], "en")) == {
        ("wheat", "atlocation", "field", 2.0)
    }
    chinese_edges = get_named_edges(ConceptNet().read(offline_directory, ["检查"], "zh"))
    assert {relation for _, relation, _, _ in chinese_edges} == {"hassubevent", "usedfor"}


NODES = st.sampled_from("abcdef")
EDGE_LISTS = st.lists(st.tuples(NODES, st.sampled_from("rs"), NODES, st.sampled_from([0.5, 1.0, 2.0])))


@given(EDGE_LISTS)
def test_graph_keeps_max_weight_edges_incident_to_topics(edges):
    graph = build_graph("g", ("c", "a"), edges)
    assert graph.nodes[:2] == ("c", "a")
    expected = {edge[:3]: edge for edge in sorted(edges) if edge[0] != edge[2] and {edge[0], edge[2]} & {"a", "c"}}
    assert get_named_edges(graph) == set(expected.values())


@given(EDGE_LISTS, st.randoms())
def test_graph_is_independent_of_edge_order(edges, rng):
    expected = build_graph("g", ("c", "a"), edges)
    actual = build_graph("g", ("c", "a"), rng.sample(edges, len(edges)))
    assert (actual.nodes, actual.tails.tolist()) == (expected.nodes, expected.tails.tolist())


@pytest.mark.parametrize(
    ("file_name", "content", "relation", "weight"),
    [
        ("graph.tsv", "bee\twax, raw\n", "relatedto", 1.0),
        ("graph.tsv", "bee\twax, raw\t2", "relatedto", 2.0),
        ("graph.tsv", "\ufeffbee\tmakes\twax, raw\r\n\t\t\r\n", "makes", 1.0),
        ("graph.csv", 'bee, makes, "wax, raw", 0.5\n', "makes", 0.5),
        ("graph.csv", ',Source,Target,Weight,note\n0,bee,"wax, raw",3,seen\n', "relatedto", 3.0),
    ],
)
def test_edge_list_variant_is_parsed(write_file, file_name, content, relation, weight):
    graph = read_edge_list(write_file(file_name, content), ["bee"])
    assert get_named_edges(graph) == {("bee", relation, "wax, raw", weight)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bee;wax\n", "line 1.*commas"),
        ("bee,wax\nbee,makes,wax\n", "line 2: 3 columns"),
        ("bee,makes,wax\n\nbee,wax\n", "line 3: the edge has no tail"),
        ("bee,makes,wax,heavy\n", "line 1: the weight 'heavy'"),
        ("bee,wax,-1\n", "line 1: the weight '-1'"),
        ('bee,"wax\n', "line 1.*quotation"),
        ("wasp,nest\n", "no edge touches a topic"),
    ],
)
def test_invalid_edge_list_is_rejected(write_file, content, message):
    with pytest.raises(BenchError, match=f"graph.csv.*{message}"):
        read_edge_list(write_file("graph.csv", content), ["bee"])
