"""Locates a dataset's files in the data directory, downloads missing files, and reports invalid ones."""

import hashlib
import logging
import os
import pickle
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from bench.data.dataset import DataFolder
from bench.errors import BenchError, DataUnavailableError
from bench.files import get_cache_directory

TIMEOUTS = (3.0, 5.0)
"""The connect and read timeouts, in seconds. They can be short, because a stalled download is resumed."""
RETRY_DELAYS = (1.0, 2.0, 4.0)
"""The delay before each retry, in seconds. Progress resets the sequence. Retries need at least one HTTP response."""
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_PARSE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, EOFError, OSError),
    *(pickle.UnpicklingError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A published file, with its URL and checksum."""

    path: str
    """The file's path, relative to the data directory."""
    url: str
    sha256: str = ""
    git_blob: str = ""
    """The Git blob hash, for a file whose SHA-256 is not known."""
    unofficial: bool = False
    """Whether `sha256` is not from the publisher. A download must still match it, but a user's copy may differ."""

    def resolve_path(self, data_directory: DataFolder) -> Path:
        """Return the file's local path, which is in the cache if it is missing and `data_directory` is read-only."""
        path = data_directory.path / self.path
        existing_path = next(ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor))  # noqa: PTH110
        return (
            path
            if existing_path == path or os.access(existing_path, os.W_OK)
            else get_cache_directory() / "downloads" / self.path
        )

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the file at `path` has the expected checksum, or True if no checksum is declared."""
        if not (self.sha256 or self.git_blob):
            return True
        digest = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, lambda: digest).hexdigest() == (self.sha256 or self.git_blob)


def build_github_url(repository: str, commit: str, path: str) -> str:
    """Return the raw-content URL of `path` at `commit` of a GitHub `repository`."""
    return f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"


def find_first_present(copies: Sequence[Sequence[Source]], data_directory: DataFolder) -> Sequence[Source]:
    """Return the first of the alternative `copies` whose files all exist, or else the first copy."""
    return next(
        (copy for copy in copies if all(source.resolve_path(data_directory).is_file() for source in copy)), copies[0]
    )


def fetch_first_available(copies: Sequence[Sequence[Source]], data_directory: DataFolder) -> list[Path]:
    """Return the paths of the first copy, downloading it if necessary, or else those of a complete local copy."""
    try:
        return ensure_downloaded(copies[0], data_directory)
    except DataUnavailableError:
        if (fallback := find_first_present(copies, data_directory)) is copies[0]:
            raise
    logger.warning(
        "%s is unavailable, so %s is used. Its content differs, so the runs cannot be ranked with the reference runs.",
        *(", ".join(source.path for source in copy) for copy in (copies[0], fallback)),
    )
    return ensure_downloaded(fallback, data_directory)


def ensure_downloaded(sources: Sequence[Source], data_directory: DataFolder) -> list[Path]:
    """Download the missing files of `sources`, and return the local path of each source.

    If a download fails or is disabled, raise a `DataUnavailableError` that lists every file that is still missing.
    """
    missing_sources = [source for source in dict.fromkeys(sources) if not source.resolve_path(data_directory).exists()]
    for index, source in enumerate(missing_sources):
        failure_reason = (
            "downloads are disabled (--offline)" if data_directory.offline else _try_download(source, data_directory)
        )
        if failure_reason:
            missing_list = "".join(
                f"\n  {remaining.url}\n    as {data_directory.path / remaining.path}"
                for remaining in missing_sources[index:]
            )
            raise DataUnavailableError(
                f"{source.path} is not in the data directory, and {failure_reason}. "
                f"Download manually and save:{missing_list}"
            )
    return [source.resolve_path(data_directory) for source in sources]


@contextmanager
def access_verified_file(source: Source, data_directory: DataFolder) -> Iterator[Path]:
    """Verify the file of `source` and yield its path.

    A verification error, or a parse error in the `with` block, becomes a `BenchError` that gives the download URL.
    """
    path = source.resolve_path(data_directory)
    try:
        _verify_file(source, path, strict=bool(source.sha256) and not source.unofficial)
        yield path
    except _PARSE_ERRORS as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise BenchError(
            f"{path} is damaged or is not the expected file: {cause}. "
            f"Remove it and run again, or replace it with {source.url}."
        ) from None


def _verify_file(source: Source, path: Path, strict: bool) -> None:
    """Raise `ValueError` if `path` is empty or is HTML. A checksum mismatch raises if `strict`, and otherwise warns."""
    with path.open("rb") as stream:
        header = stream.read(512)
    if not header:
        raise ValueError("it is empty")
    if header.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise ValueError("it is a web page")
    if not source.matches_checksum(path):
        if strict:
            raise ValueError("it has the wrong checksum, so it is truncated or modified")
        logger.warning("%s is used as it is, but its checksum is not that of %s.", path, source.url)


def _try_download(source: Source, data_directory: DataFolder) -> str | None:
    """Download `source` and return None, or return the failure reason. Only a verified file gets the final name."""
    import requests
    from filelock import FileLock

    mirror = os.environ.get("BENCH_MIRROR")
    url = f"{mirror.rstrip('/')}/{source.path}" if mirror else source.url
    path = source.resolve_path(data_directory)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_path := path.with_name(f".{path.name}.lock")):
            try:
                if not path.exists():  # Another process may have downloaded it before the lock was acquired.
                    logger.info("Downloading %s", url)
                    _download_file(source, url, path)
            finally:
                with suppress(OSError):
                    lock_path.unlink()
    except requests.HTTPError as error:
        return f"the download failed ({error})"
    except requests.exceptions.ChunkedEncodingError:
        return "the download was interrupted (run again to resume it)"
    except (requests.ConnectionError, requests.Timeout):
        return f"there is no response from {url}"
    except ValueError as error:
        return f"the download was discarded ({error})"
    except OSError as error:
        return f"the download could not be completed ({error})"
    return None


def _download_file(source: Source, url: str, path: Path) -> None:
    """Download `url` to a partial file, verify it, and rename it to `path`.

    The partial file of an earlier run is resumed only if `source` has a checksum, because nothing else can detect
    chunks of different files. If a resumed download fails verification, it restarts from byte 0.
    """
    partial_path = path.with_name(f".{path.name}.part")
    if not (has_checksum := bool(source.sha256 or source.git_blob)):
        partial_path.unlink(missing_ok=True)
    is_resumed = partial_path.exists()
    try:
        _fetch_remaining_bytes(url, partial_path)
        _verify_file(source, partial_path, strict=True)
        partial_path.replace(path)
    except ValueError:
        partial_path.unlink(missing_ok=True)
        if not is_resumed:
            raise
        _download_file(source, url, path)
    finally:
        if partial_path.exists() and not (has_checksum and partial_path.stat().st_size):
            partial_path.unlink()


def _fetch_remaining_bytes(url: str, partial_path: Path) -> None:
    """Append the remaining bytes of `url` to `partial_path`, with retries.

    pooch's retries are not used: they restart from byte 0, and they also retry when the network is unreachable.
    """
    import pooch
    import requests

    status_codes: list[int] = []

    def handle_response(response: requests.Response, **_: object) -> None:
        status_codes.append(response.status_code)
        if response.status_code == HTTPStatus.OK:  # The server ignored the Range header and sends the entire file.
            file.truncate(0)

    with partial_path.open("ab", buffering=0) as file:
        retry_delays, max_size = list(RETRY_DELAYS), 0
        while True:
            # A range refers to the transferred bytes, so content encoding must be disabled.
            headers = {"Accept-Encoding": "identity", "Range": f"bytes={partial_path.stat().st_size}-"}
            options = {"timeout": TIMEOUTS, "headers": headers, "hooks": {"response": handle_response}}
            try:
                pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, **options)(url, file, None)
                return
            except requests.RequestException as error:
                status_code = status_codes[-1] if isinstance(error, requests.HTTPError) else None
                if status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # No bytes remain.
                    return
                if partial_path.stat().st_size > max_size:
                    retry_delays, max_size = list(RETRY_DELAYS), partial_path.stat().st_size
                if not status_codes or not retry_delays or status_code not in (None, *_RETRYABLE_STATUS_CODES):
                    raise
                logger.info("The download was interrupted. Trying again from byte %d.", partial_path.stat().st_size)
                time.sleep(retry_delays.pop(0))
