"""Writes the files that a user may edit. A file is replaced or deleted only if it is as topicbench wrote it."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from bench.console import console
from bench.errors import BenchError
from bench.files import get_cache_directory, write_bytes, write_text

MANIFEST_FILENAME = ".generated.json"
ARCHIVE_DIRECTORY = "superseded"
_MANIFEST_ADAPTER = TypeAdapter(dict[str, list[str]])


class GeneratedFiles:
    """The generated files of one output directory, whose checksums are in its manifest."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.checksums: dict[str, list[str]] = {}
        """By relative path. The previous checksum is retained, in case a write was interrupted."""
        with suppress(FileNotFoundError, ValidationError):
            self.checksums = _MANIFEST_ADAPTER.validate_json((directory / MANIFEST_FILENAME).read_bytes())
        self.has_unlisted_tables = "leaderboard.md" not in self.checksums and (directory / "leaderboard.md").exists()
        """Whether the directory has tables from before its manifest, which may or may not have been edited."""

    def is_unmodified(self, name: str) -> bool:
        path = self.directory / name
        return path.is_file() and _compute_checksum(path.read_bytes()) in self.checksums.get(name, ())

    def write_files(self, texts: Mapping[str, str]) -> None:
        """Write each of `texts` to its relative path, after moving any file there that has other content."""
        for name, text in texts.items():
            path = self.directory / name
            previous = [_compute_checksum(path.read_bytes())] if path.is_file() else []
            checksum = _compute_checksum(text.encode())
            if previous and previous != [checksum] and not self.is_unmodified(name):
                self.move_aside(name)
                previous = []
            self.checksums[name] = list(dict.fromkeys([checksum, *previous]))
        write_bytes(self.directory / MANIFEST_FILENAME, _MANIFEST_ADAPTER.dump_json(self.checksums, indent=1))
        for name, text in texts.items():
            write_text(self.directory / name, text)

    def remove_file(self, name: str) -> None:
        """Delete the file at the relative path `name` if it is unmodified, and otherwise move it."""
        (self.directory / name).unlink() if self.is_unmodified(name) else self.move_aside(name)

    def move_aside(self, name: str) -> None:
        """Rename a file that is not as it was generated to `STEM.edited.SUFFIX`, or archive it if that is unknown."""
        path = self.directory / name
        if name not in self.checksums and self.has_unlisted_tables:
            destination = find_unused_path(self.directory / ARCHIVE_DIRECTORY / "tables" / name)
            destination.parent.mkdir(parents=True, exist_ok=True)
        else:
            destination = find_unused_path(path.with_stem(f"{path.stem}.edited"))
            console.print(f"{path} is not as topicbench wrote it, so it is now {destination.name}.")
        path.rename(destination)


def find_unused_path(path: Path) -> Path:
    """Return `path`, with a number after its stem if it exists."""
    candidates = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def write_exported_files(texts: Mapping[Path, str]) -> None:
    """Write all of `texts`, or raise `BenchError` if that would replace content that was not exported.

    The paths may be anywhere, so the checksums of exported content are file names in the cache.
    """
    marker_directory = get_cache_directory() / "exports"
    for path, text in texts.items():
        content = path.read_bytes() if path.exists() else b""
        if content not in (b"", text.encode()) and not (marker_directory / _compute_checksum(content)).exists():
            raise BenchError(f"{path} exists, and is not an unmodified export. Give another --out, or delete the file.")
    for path, text in texts.items():
        write_text(path, text)
        with suppress(OSError):
            write_text(marker_directory / _compute_checksum(text.encode()), "")


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
