"""Settings of the language models. The paper specifies only LoRA and three epochs."""

import json
import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import (
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bench.errors import BenchError, make_unknown_name_error
from bench.nn.generator import GeneratorSettings
from bench.settings import Settings

from ..petd.settings import PETDSettings

PAPER_EPOCHS = 3
PROMPT_FIELDS = ("conversation", "personas", "path", "target", "topics", "count", "examples")
PROMPT_FIELD_PATTERN = re.compile(r"\{(\w+)\}")
"""Matches a field of a prompt template. Other braces, as in a JSON example, are literal."""
API_KEY_VARIABLE = "BENCH_API_KEY"
"""Distinct from `OPENAI_API_KEY`, so that an OpenAI key is never sent to another server implicitly."""


class _FineTuningSettings(Settings):
    """Not derived from `GeneratorSettings`, whose defaults would then override PETD's in `PETDLLMSettings`."""

    base_model: str = "Qwen/Qwen2.5-7B-Instruct"
    """The name or directory of a Hugging Face causal language model."""
    trained: bool = True
    """Whether to fine-tune. If false, the unmodified base model generates the replies."""
    lora_rank: PositiveInt = 16
    recompute: bool = True
    """Whether to use gradient checkpointing, which reduces memory use and increases training time."""
    reply_learning_rate: PositiveFloat = 1e-4
    reply_batch_size: PositiveInt = 8
    reply_epochs: NonNegativeInt = PAPER_EPOCHS
    predict_batch_size: PositiveInt = 16
    weight_decay: NonNegativeFloat = 1e-6


class LLMSettings(_FineTuningSettings, GeneratorSettings):
    pass


class RankingSettings(Settings):
    shots: NonNegativeInt = 0
    """The number of training examples in a prompt."""
    ranked_topics: PositiveInt = 10
    """The number of topics that the prompt requests."""
    listed_topics: NonNegativeInt = 200
    """The maximum size of a topic list that is included in the prompt. A longer list is omitted."""
    context_characters: PositiveInt = 2000
    """The conversation and the topic path are each truncated to this number of trailing characters."""
    topic_prompt: str = ""
    """A template that replaces the ranking prompt. It may use `PROMPT_FIELDS`, each in braces."""
    reply_prompt: str = ""
    """A template that replaces the reply prompt. It may also use `{topic}`, the predicted topic."""

    @model_validator(mode="after")
    def _validate_prompts(self) -> Self:
        for key, valid_fields in ("topic_prompt", PROMPT_FIELDS), ("reply_prompt", (*PROMPT_FIELDS, "topic")):
            fields = set(PROMPT_FIELD_PATTERN.findall(template := getattr(self, key)))
            if unknown_fields := sorted(fields - set(valid_fields)):
                raise BenchError(f"{key}: {make_unknown_name_error('field', unknown_fields[0], valid_fields)}")
            if template and not fields & {"conversation", "path", "personas", "target", "topic"}:
                raise BenchError(f"{key} is the same for every query. Pass the template's text, with {{conversation}}.")
            if template and self.shots and "examples" not in fields:
                raise BenchError(f"{key} has no {{examples}}, so shots={self.shots} has no effect. Add that field.")
        return self


class DirectLLMSettings(RankingSettings, LLMSettings):
    ranking_tokens: PositiveInt = 128
    """The maximum number of tokens in the response to a ranking prompt."""

    @model_validator(mode="after")
    def _reject_reply_prompt(self) -> Self:
        if self.reply_prompt:
            raise BenchError("llm replies with its paper's prompt. reply_prompt applies only to llm-api.")
        return self


class APISettings(RankingSettings):
    base_url: str = ""
    """The server's base URL, such as http://localhost:8000/v1. There is no default."""
    model: str = ""
    """The model's name on the server."""
    max_tokens: PositiveInt = 128
    reasoning_tokens: NonNegativeInt = 0
    """Additional reasoning tokens. If nonzero, the limit is sent as `max_completion_tokens`, without temperature."""
    extra_body: dict[str, JsonValue] = {}
    """Additional fields for each request body."""
    predict_batch_size: PositiveInt = 8
    """The maximum number of concurrent requests."""

    @field_validator("extra_body", mode="before")
    @classmethod
    def _parse_extra_body(cls, value: object) -> object:
        """Return `value`, parsed as JSON if it is a string, as it is on the command line."""
        return json.loads(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_request_settings(self) -> Self:
        """Validate `base_url`, `model` and `extra_body`, and return `self`.

        This is a model validator, because a field validator's error message would expose a password in `base_url`.
        """
        if self.base_url or self.model:
            self.validate_required_fields()
        if reserved_keys := sorted(self.extra_body.keys() & {"model", "messages", "stream"}):
            raise BenchError(f"llm-api's extra_body cannot set {reserved_keys[0]}. Remove that key.")
        return self

    def validate_required_fields(self) -> None:
        """Raise `BenchError` unless `base_url` and `model` are set and `base_url` is a valid URL without secrets."""
        if not (self.base_url and self.model):
            raise BenchError(
                "llm-api requires the settings base_url and model, and has no default for either. "
                "Add, for example: --set llm-api.base_url=http://localhost:8000/v1 --set llm-api.model=NAME"
            )
        if set("@?#") & set(self.base_url):
            raise BenchError(
                "llm-api's base_url must not contain a user name, password, query or fragment, because it is stored "
                f"and displayed. Put the API key in the environment variable {API_KEY_VARIABLE}."
            )
        if not _is_http_url(self.base_url):
            raise BenchError("llm-api's base_url is not a valid HTTP URL. Use the form http://localhost:8000/v1.")


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_well_formed = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_well_formed and text.isprintable() and " " not in text


class ChainOfThoughtSettings(LLMSettings):
    choice_tokens: PositiveInt = 64
    """The maximum number of tokens in the response to the persona choice prompt."""


class PETDLLMSettings(_FineTuningSettings, PETDSettings):
    pass
