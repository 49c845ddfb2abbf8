"""Encoders for the file formats of the published datasets and graphs."""

import gzip
import io
import json
import tarfile


def encode_conceptnet_dump(*edges):
    lines = [
        f"/a/{index}\t/r/{relation}\t/c/{head}\t/c/{tail}\t{json.dumps({'weight': weight})}\n"
        for index, (head, relation, tail, weight) in enumerate(edges)
    ]
    return gzip.compress("".join(lines).encode())


def encode_tar_archive(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def get_named_edges(graph):
    """Return the set of `(head, relation, tail, weight)` in `graph`, with names instead of indices."""
    edges = zip(graph.heads, graph.types, graph.tails, graph.weights.tolist(), strict=True)
    return {
        (graph.nodes[head], graph.relations[relation], graph.nodes[tail], weight)
        for head, relation, tail, weight in edges
    }


def format_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
