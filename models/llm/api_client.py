"""A client for OpenAI-compatible servers, with concurrent requests, retries and an on-disk response cache."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from bench.data.text.model_text import extract_answer
from bench.errors import BenchError, require_extra
from bench.files import get_cache_directory, write_text

from .api_response import (
    RANKING_FORMAT,
    ChatResponse,
    ServedCompletion,
    is_content_filter_error,
    is_failure,
    is_prompt_truncated,
    replace_surrogates,
)
from .ranking import SHORTEN_PROMPT_HINT
from .settings import API_KEY_VARIABLE, APISettings

CONNECT_TIMEOUT_SECONDS = 10
MIN_SECRET_LENGTH = 8
"""A substring of the API key of this length is treated as the key. A shorter key is a placeholder, or may be a word."""
_ALLOWED_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
_SCHEMA_ERROR = re.compile("response_format|json_schema|structured output|grammar", re.IGNORECASE)
_FAILED_COMPLETION_STATUS = 599
"""Replaces the status 200 of a response that reports a failure, so that the `openai` client retries it."""
_LENGTH_ERROR = re.compile("context[_ ](length|size|window)|too long|too large|maximum model length", re.IGNORECASE)
_REASONING_PARAMETER_ERROR = re.compile("max_completion_tokens|temperature")


class _RetrySettings(BaseModel):
    """Read from environment variables: the values affect no response, and a model setting would create a variant."""

    timeout: float = Field(120, alias="BENCH_API_TIMEOUT", gt=0, le=86_400)
    retries: int = Field(6, alias="BENCH_API_RETRIES", ge=0)


class APIClient:
    """Requests chat completions from `settings.base_url`, and caches each one so that it is billed only once."""

    def __init__(self, settings: APISettings) -> None:
        self.base_url, self.settings = settings.base_url.rstrip("/"), settings
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]*", self._api_key):
            raise BenchError(
                f"{API_KEY_VARIABLE} contains whitespace or a character that is not printable ASCII. "
                "Set it to the API key only."
            )
        self.model_versions: set[str] = set()
        """The versions of the model that this client's requests have reached."""
        self._supports_schema = "response_format" not in settings.extra_body

    def complete_prompts(
        self, prompts: Sequence[str], is_ranking: bool, max_workers: int
    ) -> tuple[list[ServedCompletion], int]:
        """Return one completion per prompt, and the number of distinct prompts that the cache did not answer.

        After a failure, no new request starts, but the responses to the requests in progress are still cached.
        """
        cached = {prompt: completion for prompt in prompts if (completion := self._read_cache(prompt))}
        completions: dict[str, ServedCompletion] = {}
        stop_event = threading.Event()

        def is_pending(prompt: str) -> bool:
            is_valid = prompt in cached and cached[prompt].model_version in {"", *self.model_versions}
            return not is_valid and prompt not in completions

        def fetch_completion(prompt: str) -> None:
            if not stop_event.is_set():
                try:
                    completions[prompt] = self._write_cache(prompt, self._request_completion(prompt, is_ranking))
                except BaseException:
                    stop_event.set()
                    raise

        # A cached response is valid only if the server still has its model version, which one request reveals.
        if not self.model_versions and (unverified_prompt := next(filter(is_pending, cached), None)):
            fetch_completion(unverified_prompt)
        if pending_prompts := list(filter(is_pending, dict.fromkeys(prompts))):
            _ = self._openai_client  # Created once, before the threads share it.
            with ThreadPoolExecutor(max_workers) as pool:
                list(pool.map(fetch_completion, pending_prompts))
        return [completions.get(prompt) or cached[prompt] for prompt in prompts], len(completions)

    def _build_request_body(self, prompt: str) -> dict[str, Any]:
        settings = self.settings
        if settings.reasoning_tokens:
            parameters = {"max_completion_tokens": settings.max_tokens + settings.reasoning_tokens}
        else:
            parameters = {"max_tokens": settings.max_tokens, "temperature": 0}
        messages = [{"role": "user", "content": replace_surrogates(prompt)}]
        return {"model": settings.model, "messages": messages, **parameters, **settings.extra_body}

    def _get_cache_path(self, prompt: str) -> Path:
        """Return the path of the cache file for `prompt`, keyed by the base URL and the request body."""
        digest = hashlib.sha256(
            json.dumps([self.base_url, self._build_request_body(prompt)], sort_keys=True).encode()
        ).hexdigest()
        return get_cache_directory() / "llm-api" / digest[:2] / f"{digest[2:]}.json"

    def _read_cache(self, prompt: str) -> ServedCompletion | None:
        """Return the cached completion of `prompt`, or None if its file is missing, unreadable or invalid."""
        with suppress(OSError, ValidationError):
            return ServedCompletion.model_validate_json(self._get_cache_path(prompt).read_bytes())
        return None

    def _write_cache(self, prompt: str, completion: ServedCompletion) -> ServedCompletion:
        """Write `completion` to the cache file for `prompt`, and return it."""
        try:
            write_text(self._get_cache_path(prompt), completion.model_dump_json())
        except OSError as error:
            raise BenchError(f"A response cannot be cached: {error}. Set BENCH_CACHE to another directory.") from None
        return completion

    @cached_property
    def _openai_client(self) -> Any:
        """The `openai` client. An unbilled `/models` request without retries makes an unreachable server fail fast."""
        openai, retry_settings = _import_openai(), _load_retry_settings()
        client = openai.OpenAI(
            base_url=self.base_url,
            api_key="set in _set_headers",
            max_retries=retry_settings.retries,
            timeout=openai.Timeout(
                retry_settings.timeout, connect=min(CONNECT_TIMEOUT_SECONDS, retry_settings.timeout)
            ),
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._set_headers], "response": [_mark_failure]}
            ),
        )
        try:
            with suppress(openai.APIStatusError):
                client.with_options(max_retries=0).get("/models", cast_to=bytes)
        except openai.APIConnectionError as error:
            raise self._make_connection_error(error) from None
        return client

    def _set_headers(self, request: Any) -> None:
        """Remove the headers of `request` that are not in `_ALLOWED_HEADERS`, and add the API key if there is one.

        The `openai` client adds headers from `OPENAI_*` variables, which are not intended for this server.
        """
        for name in request.headers.keys() - _ALLOWED_HEADERS:
            del request.headers[name]
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"

    def _request_completion(self, prompt: str, is_ranking: bool) -> ServedCompletion:
        """Return the server's completion of `prompt`, or an empty completion if a content filter rejects it.

        A ranking is requested as structured output, until the server rejects that.
        """
        openai, uses_schema = _import_openai(), is_ranking and self._supports_schema
        body = self._build_request_body(prompt) | ({"response_format": RANKING_FORMAT} if uses_schema else {})
        try:
            content = self._openai_client.post("/chat/completions", body=body, cast_to=bytes)
        except openai.APIConnectionError as error:
            raise self._make_connection_error(error) from None
        except openai.APIStatusError as error:
            status_code, text = error.status_code, error.response.text
            if status_code in (400, 403, _FAILED_COMPLETION_STATUS) and is_content_filter_error(text):
                return ServedCompletion(model_version="")
            has_other_cause = _LENGTH_ERROR.search(text) or _REASONING_PARAMETER_ERROR.search(text)
            if uses_schema and (_SCHEMA_ERROR.search(text) or (status_code in (400, 422) and not has_other_cause)):
                self._supports_schema = False
                return self._request_completion(prompt, is_ranking)
            raise self._make_status_error(status_code, text) from None
        return self._parse_response(content.decode(errors="replace"), prompt)

    def _parse_response(self, body: str, prompt: str) -> ServedCompletion:
        """Return the first choice in the JSON `body`, with the API key redacted. Reject one that is no answer."""
        try:
            response = ChatResponse.model_validate(json.loads(body))
        except ValueError:
            raise BenchError(
                f"{self.base_url} returned no chat completion, but: {self._redact_text(body)}. "
                "Check base_url, which usually ends in /v1."
            ) from None
        completion, settings = response.to_completion(), self.settings
        if is_prompt_truncated(prompt, completion.prompt_tokens):
            raise BenchError(
                f"{self.base_url} read only {completion.prompt_tokens} tokens of a longer prompt. Increase its "
                f"context length (in Ollama, OLLAMA_CONTEXT_LENGTH). Or: {SHORTEN_PROMPT_HINT}."
            )
        if response.choices[0].finish_reason == "length" and not extract_answer(completion.text):
            raise BenchError(
                f"{settings.model} spent max_tokens={settings.max_tokens} and reasoning_tokens="
                f"{settings.reasoning_tokens} without starting its answer. Add --set llm-api.reasoning_tokens="
                f"{max(4000, 4 * settings.reasoning_tokens)}, or disable its reasoning with extra_body."
            )
        self.model_versions.update(filter(None, [completion.model_version]))
        if len(self._api_key) >= MIN_SECRET_LENGTH:
            completion.text = completion.text.replace(self._api_key, "[key]")
        return completion

    def _make_connection_error(self, error: Exception) -> BenchError:
        if isinstance(error, _import_openai().APITimeoutError):
            return BenchError(f"A request to {self.base_url} timed out. Check the server, or raise BENCH_API_TIMEOUT.")
        cause = self._redact_text(str(error.__cause__ or error))
        return BenchError(f"{self.base_url} cannot be reached: {cause}. Start the server, or correct base_url.")

    def _make_status_error(self, status_code: int, body: str) -> BenchError:
        """Return the error for an HTTP error response, with a remedy that depends on `status_code` and `body`."""
        if status_code in (401, 403):
            # `body` is omitted, because servers echo all or part of the API key in it.
            cause = f"refused the key in {API_KEY_VARIABLE}" if self._api_key else "requires an API key"
            return BenchError(
                f"{self.base_url} {cause} (HTTP {status_code}). "
                f"Set {API_KEY_VARIABLE} to a key that is authorized for this model."
            )
        if status_code == 429:
            remedy = "Check your quota, lower predict_batch_size, or raise BENCH_API_RETRIES"
        elif status_code == 413 or _LENGTH_ERROR.search(body):
            remedy = f"{SHORTEN_PROMPT_HINT}, or increase the server's context length"
        elif status_code == 400 and _REASONING_PARAMETER_ERROR.search(body) and not self.settings.reasoning_tokens:
            remedy = "For a reasoning model, add --set llm-api.reasoning_tokens=4000"
        elif status_code >= 500:
            remedy = "Check the server. The responses received so far are cached"
        else:
            remedy = "Check model, extra_body and base_url, which usually ends in /v1"
        outcome = "a failed completion" if status_code == _FAILED_COMPLETION_STATUS else f"HTTP {status_code}"
        return BenchError(f"{self.base_url} returned {outcome}: {self._redact_text(body)}. {remedy}.")

    def _redact_text(self, text: str) -> str:
        """Return `text` as one line of at most 300 characters, masking words that contain a fragment of the API key."""
        length = min(MIN_SECRET_LENGTH, len(self._api_key))
        fragments = {self._api_key[start : start + length] for start in range(len(self._api_key) - length + 1)} - {""}
        words = "".join(character if character.isprintable() else " " for character in text[:10_000]).split()
        return (
            " ".join("[key]" if any(fragment in word for fragment in fragments) else word for word in words)[:300]
            or "nothing"
        )


def _import_openai() -> ModuleType:
    with require_extra("api"):
        import openai
    return openai


def _load_retry_settings() -> _RetrySettings:
    """Return the timeout and the retry count from the non-empty `BENCH_API_*` environment variables."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("BENCH_API_") and value}
    try:
        return _RetrySettings.model_validate(variables)
    except ValidationError as error:
        details = error.errors()[0]
        raise BenchError(
            f"Invalid environment variable {details['loc'][0]}={details['input']}: {details['msg']}."
        ) from None


def _mark_failure(response: Any) -> None:
    """Set the status of the HTTP `response` to `_FAILED_COMPLETION_STATUS` if only its body reports a failure."""
    if response.status_code == 200 and response.request.method == "POST" and is_failure(response.read()):
        response.status_code = _FAILED_COMPLETION_STATUS
