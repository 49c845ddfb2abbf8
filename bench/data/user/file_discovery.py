"""Finds the split files and the graph file at a user's path."""

import re
from dataclasses import dataclass
from pathlib import Path

from bench.data.corpus import SPLITS
from bench.data.readers.dispatch import SUPPORTED_SUFFIXES
from bench.data.readers.edge_list import DELIMITERS
from bench.data.readers.field_mapping import format_names
from bench.data.readers.text_file import get_format_suffix, strip_compression_suffix
from bench.errors import BenchError

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SHARD_PATTERN = re.compile(r"(.*?)-?(\d{4,5})(?:-of-(\d{5})(?:-[0-9a-f]+)?)?")
"""Matches the stem of a Hugging Face shard: train-00000-of-00002, or 0000 in the split's directory."""
_NON_DATA_FILE = re.compile(r"^(\.|~\$)|\.(py|ipynb|sh|r|md|log|toml|ya?ml|pdf|png)$", re.IGNORECASE)


@dataclass(frozen=True)
class FileLayout:
    splits: dict[str, list[Path]]
    """The files of each split that the user provides. Missing splits are drawn from the training files."""
    graph: Path | None
    notices: tuple[str, ...]


def find_file_layout(path: Path) -> FileLayout:
    """Return the split files and the graph file of `path`, which is a directory of splits or one dialogue file."""
    if not path.is_file() and not path.is_dir():
        raise BenchError(f"{path} is not a file or a directory of dialogues.")
    try:
        graph, unread_graph_files = _find_graph_file(path)
        splits, unread_split_files = _find_split_files(path) if path.is_dir() else ({"train": [path]}, [])
    except OSError as error:
        raise BenchError(f"Cannot read {error.filename}: {error.strerror}.") from None
    unread_names = [file.name for file in (*unread_split_files, *unread_graph_files)]
    return FileLayout(
        splits, graph, (f"These files are not read: {format_names(unread_names)}.",) if unread_names else ()
    )


def get_stem(path: Path) -> str:
    """Return the name of `path` without its format and compression suffixes."""
    return strip_compression_suffix(path).stem


def _find_split_files(directory: Path) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the selected files of each split in `directory`, and the candidates that were not selected."""
    candidates = _find_candidate_files(directory)
    if not any(candidates.values()) and (directory / "data").is_dir():
        candidates = _find_candidate_files(directory := directory / "data")
    splits = {split: _select_files(files, split, directory) for split, files in candidates.items() if files}
    unmatched_files = [
        file
        for file in _list_data_files(directory)
        if not _infer_split(get_stem(file)) and "graph" not in file.name.lower()
    ]
    # A file with the training file's suffix may be a missing split under an unrecognized name.
    ambiguous_files = [
        file
        for file in unmatched_files
        if "train" not in splits or get_format_suffix(file) == get_format_suffix(splits["train"][0])
    ]
    missing_splits = [split for split in SPLITS if split not in splits]
    for file in sorted(directory.iterdir()):
        if _infer_split(file.name) in missing_splits and file.is_file() and not _NON_DATA_FILE.search(file.name):
            raise BenchError(
                f"{file} is in no format that can be read. Convert or extract it to: {', '.join(SUPPORTED_SUFFIXES)}. "
                f"If it is not the {_infer_split(file.name)} split, move it."
            )
    if "train" in missing_splits or (missing_splits and ambiguous_files):
        raise BenchError(
            f"{directory} has no {missing_splits[0]} split"
            f"{f', though it has {format_names(file.name for file in ambiguous_files)}' * bool(ambiguous_files)}. "
            "Name the files train, valid and test, as in train.jsonl or test.csv. To split one file automatically, "
            "give the path of that file."
        )
    return splits, [file for split, files in candidates.items() for file in files if file not in splits[split]]


def _find_candidate_files(directory: Path) -> dict[str, list[Path]]:
    """Return, for each split, the files in `directory` that are named after it, or else those in its subdirectory."""
    candidates = {
        split: [file for file in _list_data_files(directory) if _infer_split(get_stem(file)) == split]
        for split in SPLITS
    }
    for child in sorted(directory.iterdir()):
        if (split := _SPLIT_ALIASES.get(child.name.lower())) and child.is_dir() and not candidates[split]:
            files = _list_data_files(child)
            candidates[split] = [file for file in files if _SHARD_PATTERN.fullmatch(get_stem(file))] or files
    return candidates


def _list_data_files(directory: Path) -> list[Path]:
    """Return the sorted files in `directory` with a supported suffix, except hidden files and Excel's lock files."""
    files = (
        file for file in sorted(directory.iterdir()) if get_format_suffix(file) in SUPPORTED_SUFFIXES and file.is_file()
    )
    return [file for file in files if not file.name.startswith((".", "~$"))]


def _infer_split(stem: str) -> str | None:
    """Return the first split that a word of the file name `stem` refers to, or None."""
    return next((_SPLIT_ALIASES[word] for word in re.findall("[a-z]+", stem.lower()) if word in _SPLIT_ALIASES), None)


def _select_files(files: list[Path], split: str, directory: Path) -> list[Path]:
    """Return the one of `files` whose name best matches `split`, or all the shards of one export."""
    for preferred_files in (
        [file for file in files if file.name == f"{split}.jsonl"],
        [file for file in files if file.name == f"{split}.txt"],
        [file for file in files if get_stem(file).lower() in _SPLIT_ALIASES],
        [file for file in files if file.match(f"{split}_*.txt")],
    ):
        if preferred_files:
            files = preferred_files
            break
    shard_matches = [match for file in files if (match := _SHARD_PATTERN.fullmatch(get_stem(file)))]
    # The shards of one export have the same prefix, shard count and suffix.
    distinct_values = {(match[1], match[3]) for match in shard_matches}, {file.suffix for file in files}
    if len(shard_matches) == len(files) and all(len(values) == 1 for values in distinct_values):
        if (shard_count := shard_matches[0][3]) and int(shard_count) != len(files):
            raise BenchError(
                f"{directory} has {len(files)} of the {int(shard_count)} files of the {split} split. Add the missing "
                "shards."
            )
    elif len(files) > 1:
        file_names = format_names(file.name for file in files)
        raise BenchError(f"{directory} has several files for the {split} split: {file_names}. Keep one.")
    return files


def _find_graph_file(path: Path) -> tuple[Path | None, list[Path]]:
    """Return `(graph_file, [])`, or else None and the unread files whose names resemble a graph file's."""
    directory, stem = (path, "graph") if path.is_dir() else (path.parent, f"{get_stem(path)}.graph")
    files = [file for file in sorted(directory.iterdir()) if file != path and not file.name.startswith((".", "~$"))]
    stem_matches = [file for file in files if get_stem(file).lower() == stem.lower()]
    if any(get_format_suffix(file) == ".txt" for file in stem_matches):
        raise BenchError(f"{directory / stem}.txt: name the graph {stem}.tsv if it has tabs, or {stem}.csv if commas.")
    graph_files = [file for file in stem_matches if get_format_suffix(file) in DELIMITERS]
    if len(graph_files) > 1:
        raise BenchError(f"{directory} has both {graph_files[0].name} and {graph_files[1].name}. Keep one.")
    prefix = ".*" if path.is_dir() else re.escape(get_stem(path).lower())
    similar_files = [file for file in files if re.fullmatch(rf"({prefix}[\W_])?(graph|edges)\..+", file.name.lower())]
    return (graph_files[0], []) if graph_files else (None, similar_files)
