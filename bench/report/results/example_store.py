"""Store the dataset text for the example browser, the co-occurrence plot and the rating sheets next to the runs."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.sampling import sample_turn_indices
from bench.errors import BenchError
from bench.files import write_text
from bench.report.results.groups import ResultGroup, select_groups_on_common_dialogues
from bench.report.results.task_display import get_display_config
from bench.runs.storage.predictions import PredictionLine, PredictionT, read_lines_by_query
from bench.runs.storage.run_store import PREDICTIONS_FILE, Run
from bench.tasks import Task

EXAMPLE_STORE_FILENAME = "cases.json"


@dataclass(frozen=True)
class ScoredTurn:
    """A scored turn of a test dialogue. `position` is its index in `dialogue.turns`."""

    dialogue: Dialogue
    position: int

    @property
    def id(self) -> str:
        return f"{self.dialogue.id}:{self.position}"

    @property
    def turn(self) -> Turn:
        return self.dialogue.turns[self.position]

    @property
    def history(self) -> tuple[Turn, ...]:
        return self.dialogue.turns[: self.position]

    @property
    def personas(self) -> tuple[str, ...]:
        return self.dialogue.personas.get(self.turn.speaker, ())


class ExampleStore(BaseModel):
    """Schema of `cases.json`: the test dialogues, and the topics and personas of the training dialogues."""

    fingerprint: str
    language: str
    test: list[Dialogue]
    topics: list[str]
    personas: list[str]
    train: list[tuple[list[int], list[int]]]
    """The distinct topics and personas of each training dialogue, as indices into `topics` and `personas`."""

    def sample_turns(self, count: int, seed: int, task: Task, sample_size: int | None = None) -> list[ScoredTurn]:
        """Return one turn that `task` scores from each of up to `count` dialogues of the sample of `sample_size`."""
        indices = sample_turn_indices(self.test, get_display_config(task).is_scored, seed, sample_size)
        return [ScoredTurn(self.test[dialogue_index], turn_index) for dialogue_index, turn_index in indices[:count]]

    def find_most_common_topic(self) -> str | None:
        """Return the topic that occurs in the most training dialogues, or None if no topic occurs."""
        counts = Counter(topic for topics, _ in self.train for topic in topics)
        return self.topics[counts.most_common(1)[0][0]] if counts else None

    def compute_co_occurrence(self, topic: str, persona_count: int = 2) -> dict[str, dict[str, float]]:
        """Return, by subset label, the fraction of the training dialogues with `topic` that contain each other topic.

        The subsets are all dialogues with `topic`, and those with each of their `persona_count` most common personas.
        """
        topic_index = self.topics.index(topic)
        dialogues = [dialogue for dialogue in self.train if topic_index in dialogue[0]]
        subsets = {"All dialogues": dialogues}
        for persona, _ in Counter(
            persona for _, persona_indices in dialogues for persona in persona_indices
        ).most_common(persona_count):
            subsets[self.personas[persona]] = [dialogue for dialogue in dialogues if persona in dialogue[1]]
        fractions = {}
        for name, subset in subsets.items():
            counts = Counter(
                other_topic for topics, _ in subset for other_topic in topics if other_topic != topic_index
            )
            fractions[f"{name} (n = {len(subset)})"] = {
                self.topics[other_topic]: count / len(subset) for other_topic, count in counts.most_common()
            }
        return fractions


def write_example_store(output_directory: Path, dataset: str, track: str, corpus: Corpus) -> None:
    """Write the `ExampleStore` of `corpus` to `runs/<dataset>/<track>/cases.json` in `output_directory`."""
    topic_indices: dict[str, int] = {}
    persona_indices: dict[str, int] = {}
    train_indices = [
        (
            sorted(
                {
                    topic_indices.setdefault(topic, len(topic_indices))
                    for turn in dialogue.turns
                    for topic in turn.topics
                }
            ),
            sorted(
                {
                    persona_indices.setdefault(text, len(persona_indices))
                    for speaker_personas in dialogue.personas.values()
                    for text in speaker_personas
                }
            ),
        )
        for dialogue in corpus.train
    ]
    store = ExampleStore(
        fingerprint=corpus.fingerprint,
        language=corpus.language,
        test=list(corpus.test),
        topics=list(topic_indices),
        personas=list(persona_indices),
        train=train_indices,
    )
    write_text(
        output_directory / "runs" / dataset / track / EXAMPLE_STORE_FILENAME,
        store.model_dump_json(exclude_defaults=True),
    )


def load_example_store(output_directory: Path, group: ResultGroup) -> ExampleStore | None:
    """Return the `ExampleStore` of `group`, or None if it is missing or has a different data fingerprint."""
    path = output_directory / "runs" / group.dataset / group.track / EXAMPLE_STORE_FILENAME
    if not path.exists():
        return None
    try:
        store = ExampleStore.model_validate_json(path.read_bytes())
    except ValidationError:
        raise BenchError(f"{path} is damaged. Delete it, and repeat the run's command to regenerate it.") from None
    fingerprints = {group.data.fingerprint, *(result.record.data.fingerprint_with_graph for result in group.results)}
    return store if store.fingerprint in fingerprints else None


def select_groups_with_predictions(groups: Sequence[ResultGroup]) -> list[ResultGroup]:
    """For each group path, return the group on the dialogues common to all entries whose predictions are stored."""
    selected_groups = []
    for key in dict.fromkeys(group.path_components for group in groups):
        matching_groups = [group for group in groups if group.path_components == key]
        names = {
            result.name
            for group in matching_groups
            for result in group.entries
            if (result.runs[0].directory / PREDICTIONS_FILE).exists() or result.record.stores_replies
        }
        selected_groups += select_groups_on_common_dialogues(matching_groups, names)
    return selected_groups


def load_predictions(run: Run, query_ids: Collection[str]) -> dict[str, PredictionLine]:
    """Return the predictions of `run` for `query_ids`, by query id."""
    return {
        query_id: prediction
        for query_id, prediction in load_prediction_records(run, PredictionLine).items()
        if query_id in query_ids
    }


def load_prediction_records(run: Run, schema: type[PredictionT]) -> dict[str, PredictionT]:
    """Return the predictions of `run`, parsed with `schema`, by query id.

    The result is empty if `run` has no predictions file, as is the case for committed runs.
    """
    path = run.directory / PREDICTIONS_FILE
    if not path.exists():
        return {}
    try:
        return read_lines_by_query(path, schema)
    except BenchError as error:
        raise BenchError(f"{error} The file is damaged: delete it, or the run directory.") from None
