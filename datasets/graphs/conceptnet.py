"""ConceptNet, from the official dump or from a conceptnet-lite database. Both give the same graph."""

import gzip
import io
import json
import logging
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from bench.data.cache import load_cached_value
from bench.data.corpus import Graph, Language
from bench.data.dataset import DataFolder
from bench.data.download import Source, access_verified_file, ensure_downloaded, find_first_present
from bench.data.graph_reader import GraphReader
from bench.data.graphs import Edge, build_graph
from bench.errors import require_extra

DUMP = Source(
    "graphs/conceptnet-assertions-5.7.0.csv.gz",
    "https://s3.amazonaws.com/conceptnet/downloads/2019/edges/conceptnet-assertions-5.7.0.csv.gz",
    sha256="accd65fe94038584295574ddc26e1500c1919c8c4532bf771811cafd0948af7e",
    unofficial=True,
)
DATABASES = [Source(path, "a conceptnet-lite database") for path in ("graphs/conceptnet.db", "conceptnet.db")]
logger = logging.getLogger(__name__)


class ConceptNet(GraphReader):
    """English and Chinese: ConceptNet 5.7, a download of 498 MB."""

    name = "conceptnet"
    is_large = True

    def fetch_file(self, directory: DataFolder) -> Path:
        return ensure_downloaded([_select_source(directory)], directory)[0]

    def read(self, directory: DataFolder, topics: Sequence[str], language: Language) -> Graph:
        source = _select_source(directory)
        get_node_names = _build_node_mapper(topics, language)
        with access_verified_file(source, directory) as path:
            assertions = _iter_dump_edges(path, language) if source == DUMP else _iter_database_edges(path, language)
            # The dump has "AtLocation" where the database has "at_location".
            edges = (
                (head, relation.replace("_", "").lower(), tail, weight)
                for start, relation, end, weight in assertions
                for head in get_node_names(start)
                for tail in get_node_names(end)
            )
            return build_graph("ConceptNet", topics, edges)


def _select_source(directory: DataFolder) -> Source:
    """Return the dump or the database that `directory` has, or else the dump."""
    return find_first_present([[source] for source in (DUMP, *DATABASES)], directory)[0]


def _build_node_mapper(topics: Sequence[str], language: Language) -> Callable[[str], list[str]]:
    """Return a function from a ConceptNet label to the topics that it denotes, or else to its normalized form.

    Labels and topics are both lowercased and converted to simplified script, so one label can denote several topics.
    """
    from opencc import OpenCC

    simplify = cache(OpenCC("t2s").convert) if language == "zh" else str
    topics_by_key = defaultdict(list)
    for topic in topics:
        topics_by_key[simplify(topic.lower())].append(topic)

    def get_node_names(label: str) -> list[str]:
        key = simplify(label.replace("_", " "))
        return topics_by_key.get(key, [key])

    return get_node_names


def _iter_dump_edges(path: Path, language: Language) -> Iterator[Edge]:
    """Yield the edges in `language` of the dump at `path`, from a cached extract."""
    extracts = load_cached_value("conceptnet", [path], Path(__file__), lambda: _extract_edges(path))
    with gzip.open(io.BytesIO(extracts[language]), "rt", encoding="utf-8") as lines:
        for line in lines:
            head, relation, tail, weight = line.split("\t")
            yield head, relation, tail, float(weight)


def _extract_edges(path: Path) -> dict[str, bytes]:
    """Return the English and the Chinese edges of the dump at `path`, as gzipped TSV by language, in one pass."""
    logger.info("Reading %s. This takes a few minutes, once.", path)
    english_buffer, chinese_buffer = io.BytesIO(), io.BytesIO()
    with (
        gzip.open(path) as rows,
        gzip.open(english_buffer, "wb", 1) as english_writer,
        gzip.open(chinese_buffer, "wb", 1) as chinese_writer,
    ):
        writers = {b"/c/en/": english_writer, b"/c/zh/": chinese_writer}
        for line_number, row in enumerate(rows, 1):
            try:
                _, relation, start, end, details = row.split(b"\t")
                if start[:6] in writers and end[:6] == start[:6]:
                    head, tail = start.split(b"/")[3], end.split(b"/")[3]
                    weight = json.loads(details)["weight"]
                    writers[start[:6]].write(b"%s\t%s\t%s\t%r\n" % (head, relation[3:], tail, weight))
            except (ValueError, KeyError):
                raise ValueError(f"line {line_number} is not a ConceptNet assertion") from None
    return {"en": english_buffer.getvalue(), "zh": chinese_buffer.getvalue()}


def _iter_database_edges(path: Path, language: Language) -> Iterator[Edge]:
    """Yield the edges in `language` of the conceptnet-lite database at `path`, which is opened read-only."""
    with require_extra("conceptnet"):
        import conceptnet_lite as lite
        import peewee

    start, end, head, tail = lite.Concept.alias(), lite.Concept.alias(), lite.Label.alias(), lite.Label.alias()
    weight = peewee.fn.json_extract(lite.Edge.etc, "$.weight").coerce(False)
    edges = (
        lite.Edge.select(head.text, lite.Relation.name, tail.text, weight)
        .join_from(lite.Edge, lite.Relation)
        .join_from(lite.Edge, start, on=lite.Edge.start == start.id)
        .join_from(lite.Edge, end, on=lite.Edge.end == end.id)
        .join_from(start, head, on=start.label == head.id)
        .join_from(end, tail, on=end.label == tail.id)
        .join_from(head, lite.Language, on=head.language == lite.Language.id)
        .where(lite.Language.name == language, tail.language == head.language)
    )
    # The library's `connect` would download a missing database, and create its tables in an existing one.
    try:
        with closing(peewee.SqliteDatabase(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as database:
            yield from edges.tuples().iterator(database)
    except (peewee.DatabaseError, sqlite3.Error) as error:
        raise ValueError(str(error)) from None
