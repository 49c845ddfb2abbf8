"""Decodes text files into numbered lines, for all line-based parsers."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bench.errors import BenchError

MAX_LINE_BYTES = 2**20
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a final `.gz`, `.bz2` or `.xz`."""
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies the format of `path`, such as `.csv` for `train.CSV.gz`."""
    return strip_compression_suffix(path).suffix.lower()


def read_lines(path: Path, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, line)` for each line of `path`. Blank lines are skipped unless `keep_blank` is true."""
    with open_binary_file(path) as stream:
        yield from iter_numbered_lines(stream, path, keep_blank)


@contextmanager
def open_binary_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield the decompressed content of `path`. A read error inside the block is converted to `BenchError`."""
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"{error}. Compress or download it again"
        raise BenchError(f"Cannot read {path}: {cause}.") from None


def iter_numbered_lines(stream: IO[bytes], source_name: object, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, line)` for each line of the UTF-8 `stream`, like `read_lines`. Errors name `source_name`."""
    # Invalid bytes are decoded as surrogates, so that the error can name their line.
    with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text_stream:
        for line_number, line in enumerate(iter(lambda: text_stream.readline(MAX_LINE_BYTES + 1), ""), 1):
            line = line.removesuffix("\n")
            try:
                byte_count = len(line.encode())
            except UnicodeEncodeError:
                raise BenchError(
                    f"{source_name}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
                ) from None
            if byte_count > MAX_LINE_BYTES:
                raise BenchError(
                    f"{source_name}, line {line_number}: longer than the limit of 1 MB. Put one record on each line."
                )
            if keep_blank or line.strip():
                yield line_number, line
