"""Topic ranking by prompting a local or remote language model for a list of topics."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from bench.data.examples import Query, TrainingData
from bench.data.text.model_text import extract_answer
from bench.data.text.script_conversion import ScriptConverter
from bench.model import Model, Prediction, RunContext

from .matching import TopicMatcher
from .parsing import parse_topic_names
from .prompts import FewShotPromptBuilder

SHORTEN_PROMPT_HINT = "Lower shots, listed_topics or context_characters"


class Completion(BaseModel):
    """A language model's response to one prompt."""

    text: str = ""
    cut_off: bool = False
    """Whether the token limit or a content filter truncated `text`."""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class PromptedRanker(Model):
    """Ranks topics by parsing a generated list. Subclasses implement `complete_prompts`."""

    prompts: FewShotPromptBuilder

    def __init__(self, settings: Any, context: RunContext) -> None:
        super().__init__(settings, context)
        self.usage_counter = Counter[str]()

    @abstractmethod
    def complete_prompts(self, prompts: Sequence[str], is_ranking: bool) -> list[Completion]:
        """Return one completion per prompt, in the order of `prompts`. `is_ranking` is false for reply prompts."""

    def train(self, data: TrainingData) -> None:
        """Create the prompt builder and the topic matcher. No weights are trained."""
        self.prompts = FewShotPromptBuilder(data, self.settings, for_replies=self.context.task != "topic")
        self.matcher = TopicMatcher(data.topics, data.language)
        self.convert_script = ScriptConverter(data.train.texts, data.language)

    def predict(self, queries: Sequence[Query]) -> Prediction:
        """Return scores of shape `[queries, topics]`: 1 / rank for each topic in the response, and 0 for the others."""
        scores = np.zeros((len(queries), len(self.prompts.topics)), dtype=np.float32)
        responses = self.query_model([self.prompts.build_ranking_prompt(query) for query in queries], is_ranking=True)
        for row, response in zip(scores, responses, strict=True):
            matches = self.matcher.match_names(
                name if self.matcher.is_listed(name) else self.convert_script(name)
                for name in parse_topic_names(response, self.matcher.is_listed)
            )
            topics = list(dict.fromkeys(match.topic for match in matches if match.topic is not None))
            row[topics] = 1 / np.arange(1, len(topics) + 1)
            self.usage_counter.update(
                topics_named=len(matches),
                topics_inexact=sum(match.topic is not None and not match.is_exact for match in matches),
                topics_unmatched=sum(match.topic is None for match in matches),
            )
        return Prediction(scores)

    def query_model(self, prompts: Sequence[str], is_ranking: bool) -> list[str]:
        """Return the plain text of the answer to each prompt, and update the usage counters."""
        responses = []
        for completion in self.complete_prompts(prompts, is_ranking):
            responses.append(response := extract_answer(completion.text, keep_list_markers=is_ranking))
            self.usage_counter.update(
                requests=1,
                prompt_tokens=completion.prompt_tokens,
                completion_tokens=completion.completion_tokens,
                empty=int(not response),
                cut_off=int(completion.cut_off),
            )
        return responses

    def usage_counts(self) -> Mapping[str, int]:
        return dict(self.usage_counter)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"usage_counter": Counter()}
