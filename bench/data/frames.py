"""Saves in-memory dialogues, such as a pandas DataFrame or a Hugging Face dataset, as files for the usual readers."""

import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from bench.errors import BenchError
from bench.files import get_cache_directory, write_bytes

DEFAULT_NAME = "dataframe"
_SPLIT_NAMES = {"train", "training", "valid", "validation", "val", "dev", "development", "eval", "test", "testing"}


@runtime_checkable
class Frame(Protocol):
    """A pandas DataFrame or a Hugging Face `Dataset`."""

    def to_parquet(self, *args: Any, **kwargs: Any) -> Any: ...


Frames = Frame | Mapping[str, Frame | Mapping[str, Frame]]
"""A frame, frames by split name such as a `DatasetDict`, or either of those by dataset name."""
DatasetSource = str | Path | Frames
DatasetSources = DatasetSource | Sequence[DatasetSource] | None


def save_frames(source: Any) -> Any:
    """Return `source`, which is a `DatasetSources`, with the path of a saved copy for each dataset of frames."""
    if isinstance(source, list | tuple):
        saved_items = [save_frames(item) for item in source]
        return [path for item in saved_items for path in (item if isinstance(item, list) else [item])]
    if isinstance(source, Frame) or (isinstance(source, Mapping) and _SPLIT_NAMES & source.keys()):
        return _save_dataset(DEFAULT_NAME, source)
    if isinstance(source, Mapping):
        paths = [_save_dataset(name, frames) for name, frames in source.items()]
        return paths[0] if len(paths) == 1 else paths
    return source


def is_saved_frame(path: Path) -> bool:
    return path.resolve().is_relative_to(_get_frame_directory())


def _save_dataset(name: str, frames: Frame | Mapping[str, Frame]) -> Path:
    """Write `frames` as Parquet to a path that depends on their content, and return the dataset's path."""
    frames_by_path = (
        {f"{name}/{split}": frame for split, frame in frames.items()} if isinstance(frames, Mapping) else {name: frames}
    )
    if not frames_by_path or not all(
        re.fullmatch(r"[\w-]{1,40}", key) for key in [name, *(frames if isinstance(frames, Mapping) else ())]
    ):
        raise BenchError(
            f"The dataset '{name}' is empty, or a name in it is not up to 40 letters, digits, '_' and '-'."
        )
    contents = {f"{path}.parquet": _serialize_frame(path, frame) for path, frame in frames_by_path.items()}
    digest = hashlib.sha256(b"".join(path.encode() + content for path, content in contents.items())).hexdigest()[:16]
    directory = _get_frame_directory() / digest
    for path, content in contents.items():
        if not (directory / path).exists():
            write_bytes(directory / path, content)
    return directory / (name if isinstance(frames, Mapping) else f"{name}.parquet")


def _serialize_frame(name: str, frame: Any) -> bytes:
    if hasattr(frame, "reset_index"):  # A named index holds data, such as the dialogue id.
        names = [level for level in frame.index.names if level is not None and level not in frame.columns]
        frame = (frame.reset_index(names) if names else frame).reset_index(drop=True)
    try:
        frame.to_parquet(buffer := io.BytesIO())
    except (ValueError, TypeError, NotImplementedError) as error:
        raise BenchError(f"The frame '{name}' cannot be read: {error}. Give each column a single type.") from None
    return buffer.getvalue()


def _get_frame_directory() -> Path:
    return get_cache_directory().resolve() / "frames"
