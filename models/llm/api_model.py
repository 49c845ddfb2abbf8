"""The `llm-api` model, which prompts a language model through an OpenAI-compatible API."""

from collections.abc import Sequence
from typing import Any

from bench.data.examples import Query, TrainingData
from bench.model import Topics

from .api_client import APIClient
from .parsing import extract_reply
from .ranking import Completion, PromptedRanker
from .settings import APISettings


class APIModel(PromptedRanker):
    """Any language model behind an OpenAI-compatible address. It names the next topics, then replies on the first."""

    name = "llm-api"
    title = "LLM-API"
    group = "optional"
    tasks = ("topic", "reply")
    deterministic = True
    costly = True

    Settings = APISettings

    _api_client: APIClient | None = None
    """Created on first use. It holds the API key, so it is excluded from the pickled state."""

    def train(self, data: TrainingData) -> None:
        """Validate the settings and prepare the prompts. No weights are trained."""
        self.settings.validate_required_fields()
        super().train(data)
        self.weights = [f"{self.settings.model} (served)"]

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return one reply per query, conditioned on the first of its `topics` if it has any."""
        responses = self.query_model(
            [
                self.prompts.build_reply_prompt(query, reply_topics)
                for query, reply_topics in zip(queries, topics, strict=True)
            ],
            is_ranking=False,
        )
        return [self.convert_script(extract_reply(response, self.prompts.templates)) for response in responses]

    def complete_prompts(self, prompts: Sequence[str], is_ranking: bool) -> list[Completion]:
        """Return one completion per prompt, and add the number of cache hits to the `cached` counter."""
        self._api_client = self._api_client or APIClient(self.settings)
        completions, request_count = self._api_client.complete_prompts(
            prompts, is_ranking, self.settings.predict_batch_size
        )
        self.usage_counter.update(cached=len(prompts) - request_count)
        if self._api_client.model_versions:
            self.usage_counter["model_versions"] = len(self._api_client.model_versions)
        return [*completions]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_api_client": None}
