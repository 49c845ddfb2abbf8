"""Target guidance: either the query contains the target, or the harness reranks the model's topics towards it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from bench.data.examples import Query
from bench.inference.batch_inference import generate_reply_batch, predict_batch
from bench.model import REPLY_TOPIC_COUNT, Model
from bench.scoring.ranking import compute_ranking_scores, select_top_topics
from bench.self_play.dialogue_state import DialogueState

GuidanceMode = Literal["told", "steered", "none"]
"""`told`: the query contains the target. `steered`: the topics are reranked. `none`: the target is not used."""


def get_guidance_mode(model: Model, track: str) -> GuidanceMode:
    """Return the self-play guidance mode of `model` on `track`. A model that predicts no topics cannot be steered."""
    declared_mode = model.in_self_play
    if declared_mode == "told" or (declared_mode == "guided" and track == "target"):
        return "told"
    return "steered" if declared_mode == "guided" and model.predicts_topics else "none"


@dataclass(eq=False)
class TargetSteering:
    """Predicts topics and generates replies with `model`, applying the guidance `mode` to each conversation."""

    model: Model
    topics: tuple[str, ...]
    tie_breakers: np.ndarray
    mode: GuidanceMode
    embed_texts: Callable[[Sequence[str]], np.ndarray]
    """Returns unit-norm embeddings, [texts, width]. It is called at most once, and only if topics are reranked."""

    def generate_replies(
        self, states: Sequence[DialogueState], targets: Sequence[Sequence[str]]
    ) -> tuple[list[str], list[list[int]]]:
        """Return the model's next reply in each of `states`, and the topic ids that each reply was conditioned on."""
        queries = self.build_queries(states, targets)
        reply_topics: list[list[int]] = [[] for _ in states]
        if self.model.predicts_topics:
            reply_topics = self.rank_topics(states, targets, queries, REPLY_TOPIC_COUNT)[0].tolist()
        return generate_reply_batch(self.model, queries, reply_topics), reply_topics

    def build_queries(self, states: Sequence[DialogueState], targets: Sequence[Sequence[str]]) -> list[Query]:
        """Return the next query of each of `states`. It contains the target only if `mode` is `told`."""
        history_length, include_target = self.model.settings.history, self.mode == "told"
        return [
            state.build_query(history_length, target if include_target else ())
            for state, target in zip(states, targets, strict=True)
        ]

    def rank_topics(
        self, states: Sequence[DialogueState], targets: Sequence[Sequence[str]], queries: Sequence[Query], count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the top topic ids, [queries, count], and the model's unmodified scores, [queries, topics].

        If `mode` is `steered`, the topics that are closer to the target than all previous topics are ranked first.
        """
        prediction = predict_batch(self.model, queries, len(self.topics))
        scores = compute_ranking_scores(prediction)
        if self.mode != "steered" or not any(targets):
            return select_top_topics(scores, count, self.tie_breakers), prediction.scores
        rankings = []
        for state, target, query, query_scores in zip(states, targets, queries, scores, strict=True):
            is_closer = self._find_closer_topics(state.topic_to_id[target[-1]], [*query.path, *state.reply_topics])
            rankings.append(np.lexsort((self.tie_breakers, -query_scores, ~is_closer))[:count])
        return np.array(rankings), prediction.scores

    def _find_closer_topics(self, target_id: int, previous_ids: list[int]) -> np.ndarray:
        """Return a mask, [topics], of the target and the topics that are more similar to it than all `previous_ids`."""
        similarities = self._topic_vectors @ self._topic_vectors[target_id]
        is_closer = similarities > similarities[previous_ids].max(initial=-np.inf)
        is_closer[target_id] = True
        return is_closer

    @cached_property
    def _topic_vectors(self) -> np.ndarray:
        """The embedding of each topic, [topics, width]."""
        return self.embed_texts(self.topics)
