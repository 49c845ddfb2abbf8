"""An OpenAI-compatible mock server on the loopback interface, with configurable responses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class MockResponse(NamedTuple):
    status_code: int
    body: object = ""
    headers: dict = {}


def build_completion(content, finish_reason="stop", **message_fields):
    choice = {"message": {"role": "assistant", "content": content, **message_fields}, "finish_reason": finish_reason}
    return MockResponse(200, {"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 3}})


def echo_prompt(prompt):
    """Return the topic path of a ranking `prompt` in reverse order, or the instruction line of a reply `prompt`."""
    if "numbered list" not in prompt:
        return prompt.splitlines()[-2]
    path = prompt.rpartition("Topics so far: ")[2].partition("\n")[0].split(", ") if "so far" in prompt else []
    return "\n".join(f"{rank}. {topic}" for rank, topic in enumerate(path[::-1][:10], 1))


class MockRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_headers.append(self.headers)
        self.write_response(MockResponse(200, {"data": []}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_headers.append(self.headers)
        self.server.request_bodies.append(body)
        if self.path != "/v1/chat/completions":
            self.write_response(MockResponse(404, "not found"))
            return
        response = self.server.handle_prompt(body["messages"][-1]["content"])
        self.write_response(response if isinstance(response, MockResponse) else build_completion(response))

    def write_response(self, response):
        content = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        with suppress(ConnectionError):  # The client has timed out and closed the connection.
            self.send_response(response.status_code)
            for name, value in {"Content-Length": len(content), **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    """Records each request. `handle_prompt` maps a prompt to a completion text or a `MockResponse`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.handle_prompt, self.request_bodies, self.request_headers = echo_prompt, [], []
        self.settings = {"base_url": f"http://127.0.0.1:{self.server_port}/v1", "model": "mock-7b"}

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body in self.request_bodies]

    def set_responses(self, *responses):
        """Send `responses` in order, and repeat the last one for all later requests."""
        queue = list(responses)
        self.handle_prompt = lambda prompt: queue.pop(0) if len(queue) > 1 else queue[0]


@contextmanager
def run_mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
