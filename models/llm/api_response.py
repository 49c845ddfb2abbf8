"""The schema of a chat completion, and the ways in which a response with the status 200 can be no answer."""

import json
import re
from contextlib import suppress

from pydantic import BaseModel, Field

from bench.fingerprint import compute_digest

from .ranking import Completion

RANKING_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "ranking",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"topics": {"type": "array", "items": {"type": "string"}}},
            "required": ["topics"],
            "additionalProperties": False,
        },
    },
}
"""The `response_format` of a ranking request."""
_FAILED_FINISH_REASON = re.compile("error|insufficient|abort|cancel|timeout|unload|fail", re.IGNORECASE)
_CONTENT_FILTER_ERROR = re.compile(
    "content[_ ](filter|policy|management|exists risk)|data_inspection_failed|invalid_prompt|moderation|flagged",
    re.IGNORECASE,
)
_MIN_TOKEN = re.compile(r"[\u4e00-\u9fff]{1,3}|[^\W\u4e00-\u9fff]+")
"""An English word or up to three Chinese characters. A tokenizer needs at least a token for each, on average."""


class ServedCompletion(Completion):
    """A file of the response cache. An entry without `model_version` may be from a failed request, and is invalid."""

    model_version: str
    """A digest of the response's `model` and `system_fingerprint`. Empty if it has neither."""


class _ContentPart(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_ContentPart] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class ChatResponse(BaseModel):
    """The schema of a chat completion. The `openai` package's response types perform no validation."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None

    def to_completion(self) -> ServedCompletion:
        """Return the first choice, without its reasoning parts."""
        choice, usage = self.choices[0], self.usage or _Usage()
        content, version = (choice.message and choice.message.content) or "", [self.model, self.system_fingerprint]
        text = (
            content
            if isinstance(content, str)
            else "".join(part.text for part in content if part.type in ("text", "output_text"))
        )
        return ServedCompletion(
            text=replace_surrogates(text),
            cut_off=choice.finish_reason == "length" or (choice.finish_reason == "content_filter" and bool(text)),
            prompt_tokens=usage.prompt_tokens or 0,
            completion_tokens=usage.completion_tokens or 0,
            model_version=compute_digest([*version]) if any(version) else "",
        )


def is_failure(body: bytes) -> bool:
    """Return whether the JSON `body` has an `error`, no choice, or a choice that the server did not finish."""
    with suppress(ValueError, AttributeError, LookupError, TypeError):  # `ChatResponse` rejects a malformed body.
        response = json.loads(body)
        if response.get("error") or not response["choices"]:
            return True
        choice = response["choices"][0]
        return bool(choice.get("error") or _FAILED_FINISH_REASON.search(choice.get("finish_reason") or ""))
    return False


def is_content_filter_error(body: str) -> bool:
    return bool(_CONTENT_FILTER_ERROR.search(body))


def is_prompt_truncated(prompt: str, token_count: int) -> bool:
    """Return whether `token_count` is a plausible context length that is too small for `prompt`.

    Other low counts are accepted, since some servers report only the tokens that their prefix cache lacks.
    """
    is_context_length = token_count >= 256 or any(0 <= size - token_count <= 8 for size in (64, 128))
    return is_context_length and token_count < len(_MIN_TOKEN.findall(prompt))


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each lone surrogate, which JSON can represent but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
