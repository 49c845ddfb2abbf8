import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench.data import download
from bench.data.dataset import DataFolder


class MirrorRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request pops one of `server.faults`: a status code, "disconnect" or "stall"."""

    def do_GET(self):
        server, relative_path = self.server, self.path[1:]
        range_start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        server.requested_paths.append(relative_path)
        server.range_starts.append(range_start)
        content, fault = server.files.get(relative_path), server.faults.pop(0) if server.faults else None
        if content is None or isinstance(fault, int) or range_start >= max(len(content), 1):
            self.send_error(404 if content is None else fault or 416)
            return
        body = content[range_start:]
        self.send_response(206 if range_start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            self.rfile.read()  # Blocks until the client closes the connection.

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def isolated_cache(request, tmp_path, monkeypatch):
    """Give each test an empty cache. `real_data` tests share the session cache, so that a corpus is parsed once."""
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def mirror_server(monkeypatch):
    """A loopback HTTP server that replaces every download URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorRequestHandler) as server:
        server.files, server.faults, server.supports_ranges = {}, [], True
        server.requested_paths, server.range_starts = [], []
        monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0, 0))
        monkeypatch.setenv("BENCH_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def online_directory(tmp_path, mirror_server):
    """A temporary data directory that downloads missing files from `mirror_server`."""
    return DataFolder(tmp_path / "data")


@pytest.fixture
def offline_directory(tmp_path):
    """The same path as `online_directory`, with downloads disabled."""
    return DataFolder(tmp_path / "data", offline=True)


@pytest.fixture
def write_file(tmp_path):
    """A function that writes `content` to `relative_path` in the temporary data directory, and returns the path."""

    def write_data_file(relative_path, content):
        path = tmp_path / "data" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_data_file
