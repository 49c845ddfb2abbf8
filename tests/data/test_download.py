import hashlib
import os
import pickle
import random
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from bench.data import download
from bench.data.download import Source, access_verified_file, ensure_downloaded
from bench.data.readers.safe_pickle import load_restricted_pickle
from bench.errors import BenchError, DataUnavailableError

URL = "https://example.invalid/sample.pkl"
CONTENT = pickle.dumps([["a list"], "of built-in types", 7] * 50)
LARGE_CONTENT = random.Random(0).randbytes(2**20)
HTML_CONTENT = b"\n<!DOCTYPE html><html>Sign in to this network</html>"
SHA256_SOURCE = Source("dataset/sample.pkl", URL, sha256=hashlib.sha256(CONTENT).hexdigest())
NO_CHECKSUM_SOURCE = Source("dataset/sample.pkl", URL)
LARGE_SOURCE = Source("dataset/sample.pkl", URL, sha256=hashlib.sha256(LARGE_CONTENT).hexdigest())
# The output of `git hash-object` for "hello\n".
GIT_BLOB_SOURCE = Source("dataset/sample.pkl", URL, git_blob="ce013625030ba8dba906f756967f9e9ca394464a")


def list_files(directory):
    return [path for path in directory.path.rglob("*") if path.is_file()]


def assert_download_fails(source, directory, cause):
    """Assert that the error contains `cause`, the URL and the destination, and that `directory` has no files."""
    with pytest.raises(DataUnavailableError) as error_info:
        ensure_downloaded([source], directory)
    message = str(error_info.value)
    assert cause in message
    assert URL in message
    assert str(directory.path / source.path) in message
    assert not list_files(directory)


def download_large_file(directory):
    """Download `LARGE_SOURCE` and return its content. It must be the only file in `directory`."""
    ensure_downloaded([LARGE_SOURCE], directory)
    [path] = list_files(directory)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("source", "content"),
    [(SHA256_SOURCE, CONTENT), (NO_CHECKSUM_SOURCE, CONTENT), (GIT_BLOB_SOURCE, b"hello\n")],
    ids=["sha256", "no checksum", "git blob"],
)
def test_file_is_downloaded_once(mirror_server, online_directory, capsys, source, content):
    mirror_server.files[source.path] = content
    expected_path = online_directory.path / source.path
    for _ in range(2):
        assert ensure_downloaded([source], online_directory) == [expected_path]
    assert expected_path.read_bytes() == content
    assert mirror_server.requested_paths == [source.path]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        (SHA256_SOURCE, CONTENT[:-9], "wrong checksum"),
        (GIT_BLOB_SOURCE, b"hullo\n", "wrong checksum"),
        (NO_CHECKSUM_SOURCE, HTML_CONTENT, "web page"),
        (NO_CHECKSUM_SOURCE, b"", "empty"),
        (SHA256_SOURCE, None, "404"),
    ],
    ids=["truncated", "git blob", "html", "empty", "missing"],
)
def test_invalid_download_is_discarded(mirror_server, online_directory, source, content, cause):
    mirror_server.files[source.path] = content
    assert_download_fails(source, online_directory, cause)
    assert len(mirror_server.requested_paths) == 1


def test_interrupted_download_is_detected_without_checksum(mirror_server, online_directory):
    mirror_server.files[NO_CHECKSUM_SOURCE.path] = LARGE_CONTENT
    mirror_server.faults, mirror_server.supports_ranges = ["disconnect"] * 9, False
    assert_download_fails(NO_CHECKSUM_SOURCE, online_directory, "was interrupted")
    assert len(mirror_server.requested_paths) == 4


@pytest.mark.parametrize(
    ("faults", "offsets_in_sixteenths"),
    [(["disconnect"] * 4, [0, 8, 12, 14, 15]), (["stall"], [0, 8]), ([503, "disconnect", 429], [0, 0, 8, 8])],
    ids=["disconnect", "stall", "retryable status"],
)
def test_download_resumes_from_last_byte(mirror_server, online_directory, monkeypatch, faults, offsets_in_sixteenths):
    monkeypatch.setattr(download, "TIMEOUTS", (3, 0.5 if "stall" in faults else 30))
    mirror_server.files[LARGE_SOURCE.path], mirror_server.faults = LARGE_CONTENT, list(faults)
    assert download_large_file(online_directory) == LARGE_CONTENT
    assert set(mirror_server.range_starts) == {len(LARGE_CONTENT) * offset // 16 for offset in offsets_in_sixteenths}


def test_download_restarts_without_range_support(mirror_server, online_directory):
    mirror_server.files[LARGE_SOURCE.path] = LARGE_CONTENT
    mirror_server.faults, mirror_server.supports_ranges = ["disconnect"], False
    assert download_large_file(online_directory) == LARGE_CONTENT
    assert len(mirror_server.requested_paths) == 2


def test_next_call_resumes_failed_download(mirror_server, online_directory):
    mirror_server.files[LARGE_SOURCE.path], mirror_server.faults = LARGE_CONTENT, ["disconnect", 503, 503, 503]
    with pytest.raises(DataUnavailableError, match="503"):
        ensure_downloaded([LARGE_SOURCE], online_directory)
    assert not (online_directory.path / LARGE_SOURCE.path).exists()
    assert download_large_file(online_directory) == LARGE_CONTENT
    assert mirror_server.range_starts[4:] == [len(LARGE_CONTENT) // 2]


@pytest.mark.parametrize(
    ("partial_content", "expected_request_count"),
    [(LARGE_CONTENT, 1), (b"other", 2), (LARGE_CONTENT * 2, 2)],
    ids=["complete", "mismatched", "oversized"],
)
def test_download_recovers_from_existing_partial_file(
    mirror_server, online_directory, write_file, partial_content, expected_request_count
):
    mirror_server.files[LARGE_SOURCE.path] = LARGE_CONTENT
    write_file("dataset/.sample.pkl.part", partial_content)
    assert download_large_file(online_directory) == LARGE_CONTENT
    assert len(mirror_server.requested_paths) == expected_request_count


def test_concurrent_calls_download_once(mirror_server, online_directory):
    mirror_server.files[LARGE_SOURCE.path] = LARGE_CONTENT
    with ThreadPoolExecutor() as executor:
        list(executor.map(ensure_downloaded, [[LARGE_SOURCE]] * 2, [online_directory] * 2))
    assert download_large_file(online_directory) == LARGE_CONTENT
    assert len(mirror_server.requested_paths) == 1


@pytest.mark.parametrize("is_listening", [False, True], ids=["connection refused", "timeout"])
def test_unreachable_server_fails_without_retry(online_directory, monkeypatch, is_listening):
    monkeypatch.setattr(download, "TIMEOUTS", (0.2, 0.2))
    monkeypatch.setattr(download.time, "sleep", lambda _: pytest.fail("unexpected retry delay"))
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        monkeypatch.setenv("BENCH_MIRROR", f"http://127.0.0.1:{server_socket.getsockname()[1]}")
        assert_download_fails(SHA256_SOURCE, online_directory, "no response")


def test_offline_mode_lists_missing_files_without_requests(mirror_server, offline_directory, write_file):
    write_file("present.txt", "content")
    with pytest.raises(DataUnavailableError, match=r"(?s)--offline.*sample\.pkl.*other\.txt") as error_info:
        ensure_downloaded([Source("present.txt", URL), SHA256_SOURCE, Source("other.txt", URL)], offline_directory)
    assert "present.txt" not in str(error_info.value)
    assert not mirror_server.requested_paths


def test_read_only_directory_downloads_to_cache(mirror_server, online_directory, monkeypatch, tmp_path):
    online_directory.path.mkdir()
    # `os.access` is patched because the root user bypasses file permissions.
    monkeypatch.setattr(os, "access", lambda path, _: Path(path) != online_directory.path)
    mirror_server.files[SHA256_SOURCE.path] = CONTENT
    [path] = ensure_downloaded([SHA256_SOURCE], online_directory)
    assert path.is_relative_to(tmp_path / "cache")
    assert path.read_bytes() == CONTENT
    assert not list(online_directory.path.iterdir())


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        (SHA256_SOURCE, CONTENT + b".", "wrong checksum"),
        (NO_CHECKSUM_SOURCE, CONTENT[:-9], "truncated"),
        (SHA256_SOURCE, HTML_CONTENT, "web page"),
    ],
    ids=["modified", "truncated", "html"],
)
def test_corrupt_local_file_is_reported_and_not_overwritten(
    mirror_server, online_directory, write_file, source, content, cause
):
    mirror_server.files[source.path] = CONTENT
    local_path = write_file(source.path, content)
    ensure_downloaded([source], online_directory)
    with pytest.raises(BenchError, match=cause) as error_info, access_verified_file(source, online_directory) as path:
        load_restricted_pickle(path)
    assert type(error_info.value) is BenchError
    assert str(local_path) in str(error_info.value)
    assert URL in str(error_info.value)
    assert local_path.read_bytes() == content
    assert not mirror_server.requested_paths


@pytest.mark.parametrize(
    "source", [GIT_BLOB_SOURCE, replace(LARGE_SOURCE, unofficial=True)], ids=["git blob", "unofficial"]
)
def test_non_strict_checksum_mismatch_logs_warning(offline_directory, write_file, caplog, source):
    write_file(source.path, CONTENT)
    with access_verified_file(source, offline_directory) as path:
        assert load_restricted_pickle(path)[2] == 7
    assert "checksum" in caplog.text


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_restricted_pickle_loads_builtin_containers(write_file, protocol):
    expected = [{"话题": {1, 2}}, (None, 1.5), frozenset("a"), defaultdict(list, a=[1])]
    assert load_restricted_pickle(write_file("containers.pkl", pickle.dumps(expected, protocol))) == expected


def test_restricted_pickle_rejects_function_call(offline_directory, write_file, tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    write_file(NO_CHECKSUM_SOURCE.path, pickle.dumps([MkdirPayload()]))
    with (
        pytest.raises(BenchError, match="only plain containers"),
        access_verified_file(NO_CHECKSUM_SOURCE, offline_directory) as path,
    ):
        load_restricted_pickle(path)
    assert not (tmp_path / "created").exists()
