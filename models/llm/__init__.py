"""The language model baselines of the PETD paper (section 4.6). Each is fine-tuned with LoRA to generate replies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from bench.data.examples import Query, TrainingData
from bench.metadata import ModelMetadata
from bench.model import Prediction, Topics
from bench.nn.batching import Columns

from .._published_results import build_published_results
from ..petd.topics import PETDSelector
from .base import PromptedGenerator
from .local import LocalRanker
from .settings import ChainOfThoughtSettings, DirectLLMSettings, PETDLLMSettings

SOURCE = "Table 3, with Llama-2-7b-chat"
_REPLY_METRICS = ("topic_rate", "ppl", "bleu-1", "bleu-2", "distinct-1", "distinct-2")


class DirectLLM(PromptedGenerator):
    """A language model that is prompted with the personas and the conversation, and replies at once."""

    name = "llm"
    title = "LLM"
    group = "optional"
    published = build_published_results(
        SOURCE,
        _REPLY_METRICS,
        tgredial=(0.639, 12.710, 0.314, 0.226, 0.044, 0.197),
        personachat=(0.603, 11.929, 0.317, 0.231, 0.054, 0.257),
    )
    # `reply` is listed first, because tuning and sweeps use a model's first task.
    tasks = ("reply", "topic")
    deterministic = True
    seeded_tasks = ("reply",)
    predicts_topics = False
    topic_in_reply = True
    costly = True

    Settings = DirectLLMSettings
    profiles = {
        "cpu": {"ranking_tokens": 64},
        "quick": {"ranking_tokens": 32},
        "suite": {"ranking_tokens": 2, "context_characters": 20, "listed_topics": 0},
    }

    selector: Any

    def train(self, data: TrainingData) -> None:
        """Fine-tune the reply model, or create the topic ranker on the `topic` task.

        The tasks share no state: the paper generates replies without a topic, and the ranking does not use LoRA.
        """
        self.context = replace(self.context, topic_fit=None)
        if self.context.task != "topic":
            super().train(data)
            return
        self.selector = LocalRanker(self.settings, self.context)
        self.selector.train(data)
        vars(self).update(predicts_topics=True, weights=self.selector.weights)

    def predict(self, queries: Sequence[Query]) -> Prediction:
        return self.selector.predict(queries)

    def usage_counts(self) -> Mapping[str, int]:
        return self.selector.usage_counts() if self.predicts_topics else {}

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the `prompt` column, with one user message per query. `topics` is ignored."""
        return self.encode_chats([self.prompts.build_direct_prompt(query)] for query in queries)

    @classmethod
    def build_metadata(cls, task: str = "topic") -> ModelMetadata:
        """Return the model's metadata for `task`. On the `topic` task, the model is tagged as untrained."""
        topic_overrides = {"marks": ["untrained"], "topic_in_reply": False}
        return super().build_metadata(task).model_copy(update=topic_overrides if task == "topic" else {})


class ChainOfThought(PromptedGenerator):
    """A language model that first says which personas matter for the next turn, and then replies."""

    name = "llm-cot"
    title = "LLM-CoT"
    group = "optional"
    published = build_published_results(
        SOURCE,
        _REPLY_METRICS,
        tgredial=(0.658, 11.492, 0.349, 0.239, 0.042, 0.193),
        personachat=(0.620, 9.876, 0.320, 0.248, 0.067, 0.271),
    )
    needs = ("personas",)
    predicts_topics = False
    topic_in_reply = True

    Settings = ChainOfThoughtSettings
    profiles = {"cpu": {"choice_tokens": 20}, "suite": {"choice_tokens": 2}}

    _choice_cache: dict[str, str] = {}
    """The last call's persona choices by prompt, because a reply and its likelihood are computed consecutively."""

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the `prompt` column: the choice prompt, its response and the reply request. `topics` is ignored."""
        choice_prompts = [self.prompts.build_choice_prompt(query) for query in queries]
        if not self._choice_cache.keys() >= set(choice_prompts):
            self._choice_cache = dict(zip(choice_prompts, self.choose_personas(choice_prompts), strict=True))
        return self.encode_chats(
            [prompt, self._choice_cache[prompt], self.prompts.follow_up_prompt] for prompt in choice_prompts
        )

    def choose_personas(self, choice_prompts: Sequence[str]) -> list[str]:
        """Return the base model's response to each of `choice_prompts`.

        The LoRA adapters are disabled, because this turn has no training labels and they are trained on replies only.
        """
        with self.replier.model.disable_adapter():
            return self.generate_texts(
                self.encode_chats([prompt] for prompt in choice_prompts), self.settings.choice_tokens
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_choice_cache": {}}


class PETDLLM(PromptedGenerator):
    """A language model that is given the topic and the personas that PETD selects."""

    name = "petd-llm"
    title = "PETD-LLM"
    group = "optional"
    published = build_published_results(
        SOURCE,
        tgredial=(0.837, 0.899, 0.920, 10.505, 0.394, 0.247, 0.057, 0.215),
        personachat=(0.727, 0.904, 0.951, 9.082, 0.379, 0.273, 0.068, 0.287),
    )
    needs = ("personas",)

    Selector = PETDSelector
    Settings = PETDLLMSettings
    profiles = PETDSelector.profiles

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the `prompt` column, with the personas that PETD selects and the first of each query's `topics`."""
        predictions = self.selector.iter_predictions(self.selector.encode_network_inputs(queries))
        persona_masks = [mask for prediction in predictions for mask in prediction.personas]
        return self.encode_chats(
            [self.prompts.build_guided_prompt(query, list(compress(query.personas, mask)), reply_topics[0])]
            for query, mask, reply_topics in zip(queries, persona_masks, topics, strict=True)
        )
