"""Loading a trained model, and inference on new conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bench.data.examples import build_topic_id_map
from bench.data.user.inference_input import to_dialogue
from bench.errors import BenchError
from bench.model import REPLY_TOPIC_COUNT, Model
from bench.runs.execution.devices import resolve_device
from bench.runs.execution.gpu_probe import verify_gpu
from bench.runs.storage.checkpoint import Checkpoint, load_checkpoint
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import RECORD_FILE, list_run_directories, load_record
from bench.self_play.coherence import CoherenceScorer
from bench.self_play.dialogue_state import DialogueState
from bench.self_play.steering import TargetSteering
from bench.tasks import REPLY, TOPIC

Conversation: TypeAlias = Mapping[str, Any] | pd.Series | str
"""A conversation as a mapping, a DataFrame row or a JSON string."""


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A loaded checkpoint with its run record, as returned by `load`.

    Its methods take a conversation: an exported query, or a dialogue in the JSON format with the next `speaker` and
    `target`. A model that was trained without targets is steered towards the `target`, as in self-play.
    """

    checkpoint: Checkpoint
    record: RunRecord

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def topics(self) -> tuple[str, ...]:
        """The topic names, indexed by topic id."""
        return self.checkpoint.topics

    def next_topics(self, conversation: Conversation, count: int = REPLY_TOPIC_COUNT) -> pd.DataFrame:
        """Predict the next topics of `conversation`.

        Args:
            conversation: An exported query, or a dialogue in the JSON format.
            count: The number of topics to return.

        Returns:
            A row per topic in rank order, with the columns `topic` and `score`. Steering changes the order, but not the
            scores.
        """
        if not self.model.predicts_topics:
            raise BenchError(f"{self.model.name} replies without predicting a topic. Call `reply` instead.")
        state, target = self.parse_conversation(conversation)
        (top_ids,), (scores,) = self.steering.rank_topics(
            [state], [target], self.steering.build_queries([state], [target]), count
        )
        return pd.DataFrame({"topic": [self.topics[topic_id] for topic_id in top_ids], "score": scores[top_ids]})

    def reply(self, conversation: Conversation) -> str:
        """Generate the next turn of `conversation`. The model must come from a reply run.

        Args:
            conversation: An exported query, or a dialogue in the JSON format.

        Returns:
            The text of the reply.
        """
        return self.generate_turn(*self.parse_conversation(conversation))[0]

    def generate_turn(self, state: DialogueState, target: Sequence[str]) -> tuple[str, list[int]]:
        """Return the next reply in `state`, and the topic ids that it was conditioned on."""
        if self.record.task != REPLY.name:
            raise BenchError(f"This run of {self.model.name} was trained for topics only. Run it with --tasks reply.")
        (reply,), (reply_topics,) = self.steering.generate_replies([state], [target])
        return reply, reply_topics

    def parse_conversation(self, conversation: Conversation) -> tuple[DialogueState, tuple[str, ...]]:
        """Return the dialogue state of `conversation`, and its target topics."""
        dialogue = to_dialogue(conversation, self.topics, self.language, self.checkpoint.tagger)
        *turns, next_turn = dialogue.turns
        return DialogueState(
            replace(dialogue, turns=tuple(turns)), next_turn.speaker, build_topic_id_map(self.topics)
        ), next_turn.target

    @cached_property
    def steering(self) -> TargetSteering:
        """The wrapper that passes the target to the model, steers the model's topics towards it, or does neither."""

        def embed_topics(topics: Sequence[str]) -> np.ndarray:
            """Return the coherence scorer's embeddings of `topics`, `[topics, width]`."""
            return CoherenceScorer(self.language, self.record.data.synthetic, self.model.context.device).embed_texts(
                topics, True
            )

        guidance_mode: Any = (
            "told" if self.record.track == "target" else "steered" if self.model.predicts_topics else "none"
        )
        return TargetSteering(self.model, self.topics, self.checkpoint.tie_break_order, guidance_mode, embed_topics)

    @property
    def language(self) -> Any:
        return self.record.data.language


def load(
    folder: str | Path,
    model: str | None = None,
    *,
    dataset: str | None = None,
    track: str | None = None,
    task: str | None = None,
    variant: str | None = None,
    seed: int | None = None,
    device: str | None = None,
) -> TrainedModel:
    """Load a trained model from a run's checkpoint.

    The checkpoint contains a pickle and source code, which are executed. Load only checkpoints that you trust.

    Args:
        folder: A run directory, or an output directory in which the other arguments select a run.
        model: The model name. Required if several models match.
        dataset: The dataset name. Required if several datasets match.
        track: `target` or `no-target`. Required if both match.
        task: The task name. Defaults to `reply` if the model has such a run, or else `topic`.
        variant: The variant name. Defaults to `default`, or else the only variant.
        seed: The seed. Defaults to the lowest stored seed.
        device: `cpu`, `cuda` or `cuda:N`. Defaults to `cuda` if it is available.

    Returns:
        The trained model, with the methods `next_topics` and `reply`.

    Raises:
        BenchError: If the arguments match no run or several variants, or if the run has no checkpoint.
    """
    directory = Path(folder)
    if not (directory / RECORD_FILE).exists():
        requested_components = dataset, track, task, model and model.lower(), variant, seed and f"seed-{seed}"
        matching_paths = [
            path
            for path in list_run_directories(directory)
            if all(
                requested in (None, actual)
                for requested, actual in zip(requested_components, path.parts[-6:], strict=True)
            )
        ]
        matching_paths = [path for path in matching_paths if path.parts[-2] == "default"] or matching_paths
        descriptions = sorted(
            {f"{path.parts[-3]} on {path.parts[-6]} ({path.parts[-5]}, {path.parts[-2]})" for path in matching_paths}
        )
        if len(descriptions) != 1:
            remedy = (
                f"Choose with model, dataset, track and variant: {'; '.join(descriptions)}."
                if descriptions
                else "Run it first."
            )
            raise BenchError(f"{directory} has {'several' if descriptions else 'no'} such runs. {remedy}")
        directory = min(
            matching_paths,
            key=lambda path: (path.parts[-4] != REPLY.name, path.parts[-4] != TOPIC.name, len(path.name), path.name),
        )
    if (record := load_record(directory)).no_checkpoint:
        raise BenchError(f"{directory} has no checkpoint, since {record.no_checkpoint}")
    if (device := resolve_device(device)) != "cpu":
        verify_gpu(device)
    return TrainedModel(load_checkpoint(directory, device), record)
