"""`llm-judge`: a served language model rates replies on the human raters' scale. It never sees the system's name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, field_validator

from bench.console import console
from bench.data.corpus import Corpus
from bench.data.sampling import sample_turn_indices
from bench.data.text.model_text import extract_answer
from bench.errors import BenchError
from bench.scoring.interface import Metric, TurnOutput
from bench.scoring.rubric import CRITERIA, INSTRUCTION, RUBRIC, SCALE, get_judge_metric_name

JUDGE_NAME = "llm-judge"
MIN_DIALOGUES = 50
"""The t-test takes its degrees of freedom from the whole split, which is too liberal for fewer rated dialogues."""
_CLIENT_SETTINGS = ("base_url", "model", "max_tokens", "reasoning_tokens", "extra_body", "predict_batch_size")


class JudgeSettings(BaseModel):
    """The size of the rated sample. The other keys are the settings of the `llm-api` client."""

    model_config = ConfigDict(extra="allow")

    dialogues: NonNegativeInt = 100
    """One turn of each of this many test dialogues is rated, as on the rating sheets. 0 selects every turn."""

    @field_validator("dialogues")
    @classmethod
    def _validate_sample_size(cls, count: int) -> int:
        if 0 < count < MIN_DIALOGUES:
            raise ValueError(f"use at least {MIN_DIALOGUES}, or 0 for every turn")
        return count


class Judge:
    """Requests the three ratings of a reply with one prompt, and shares them among the criteria's metrics."""

    def __init__(self, settings: JudgeSettings) -> None:
        self.settings, client_options = settings, settings.model_extra or {}
        if unknown_keys := sorted(client_options.keys() - set(_CLIENT_SETTINGS)):
            valid_keys = ", ".join(["dialogues", *_CLIENT_SETTINGS])
            raise BenchError(f"{JUDGE_NAME} has no setting '{unknown_keys[0]}'. Choose from: {valid_keys}.")
        settings_class = import_module("bench.models.llm.settings").APISettings
        try:
            self.client_settings = settings_class.parse_values(client_options, JUDGE_NAME)
            self.client_settings.validate_required_fields()
        except BenchError as error:
            raise BenchError(str(error).replace("llm-api", JUDGE_NAME)) from None
        self.client = import_module("bench.models.llm.api_client").APIClient(self.client_settings)
        self.query_ids: set[str] | None = None
        self.ratings_by_prompt: dict[str, Mapping[str, int]] = {}

    def rate_runs(self, corpus: Corpus, run_turns: Iterable[Sequence[TurnOutput]]) -> None:
        """Rate the sampled turns of all runs, after printing the number of requests."""
        if self.settings.dialogues:
            sample = sample_turn_indices(corpus.test, lambda turn: turn.is_reply)[: self.settings.dialogues]
            self.query_ids = {f"{corpus.test[dialogue].id}:{turn}" for dialogue, turn in sample}
        # Sorting interleaves the systems, and an identical reply of two systems is rated once.
        prompts = {build_prompt(turn) for turns in run_turns for turn in turns if self.is_sampled(turn)}
        if not (new_prompts := sorted(prompts - self.ratings_by_prompt.keys())):
            return
        settings = self.client_settings
        console.print(
            f"{JUDGE_NAME}: up to {len(new_prompts):,} requests to {settings.model} at {settings.base_url}, with "
            f"{sum(map(len, new_prompts)):,} characters of prompts. Cached responses are not requested again."
        )
        try:
            completions, _ = self.client.complete_prompts(new_prompts, False, settings.predict_batch_size)
        except BenchError as error:
            raise BenchError(str(error).replace("--set llm-api.", f"--set {JUDGE_NAME}.")) from None
        ratings = [parse_ratings(completion.text) for completion in completions]
        if (invalid_count := ratings.count({})) > len(ratings) / 2:
            raise BenchError(
                f"{settings.model} gave no valid rating for {invalid_count:,} of {len(ratings):,} replies. "
                f"Use a stronger {JUDGE_NAME}.model, or raise {JUDGE_NAME}.max_tokens."
            )
        if invalid_count:
            console.print(f"{JUDGE_NAME}: {invalid_count:,} responses have no valid rating, and are excluded.")
        self.ratings_by_prompt.update(zip(new_prompts, ratings, strict=True))

    def is_sampled(self, turn: TurnOutput) -> bool:
        return self.query_ids is None or turn.query.id in self.query_ids


class JudgeMetric(Metric):
    """The judge's mean rating on one criterion."""

    task = "reply"
    bounds = (SCALE[0], SCALE[-1])

    def __init__(self, judge: Judge, criterion: str) -> None:
        self.judge, self.criterion, self.name = judge, criterion, get_judge_metric_name(criterion)

    def prepare(self, corpus: Corpus, run_turns: Iterable[Sequence[TurnOutput]]) -> None:
        self.judge.rate_runs(corpus, run_turns)

    def score_turns(self, turns: Sequence[TurnOutput]) -> list[int | None]:
        ratings = self.judge.ratings_by_prompt
        return [
            ratings[build_prompt(turn)].get(self.criterion) if self.judge.is_sampled(turn) else None for turn in turns
        ]


def build_prompt(turn: TurnOutput) -> str:
    """Return the rating prompt, which has the personas, the conversation and the reply, but not the reference."""
    query = turn.query
    rubric = [
        f"{criterion}: " + "; ".join(f"{value} = {text.lower()}" for value, text in zip(SCALE, texts, strict=True))
        for criterion, texts in RUBRIC.items()
    ]
    sections = {
        "Personas": query.personas,
        "Conversation": [f"{'B' if past.speaker == query.speaker else 'A'}: {past.text}" for past in query.history],
        "Reply to rate": [f"B: {turn.reply}"],
    }
    return "\n\n".join(
        [
            "\n".join([f"Rate the last reply of speaker B. {INSTRUCTION}", *rubric]),
            *(
                "\n".join([f"{title}:", *(" ".join(line.split()) for line in lines)])
                for title, lines in sections.items()
                if lines
            ),
            "Answer with three lines and nothing else:\n" + "\n".join(f"{criterion}: N" for criterion in CRITERIA),
        ]
    )


def parse_ratings(response: str) -> dict[str, Any]:
    """Return the rating of each criterion in `response`, or an empty dict unless each has one value on the scale."""
    text, ratings = extract_answer(response), {}
    for criterion in CRITERIA:
        values = set(map(float, re.findall(rf"{criterion}[\s\"'*:：=]*(-?\d+(?:\.\d+)?)", text, re.IGNORECASE)))
        if len(values) != 1 or (value := values.pop()) not in SCALE:
            return {}
        ratings[criterion] = int(value)
    return ratings
