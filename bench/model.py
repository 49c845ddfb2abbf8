"""The interface that every model implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from bench.data.examples import Query, TrainingData
from bench.metadata import EpochMetrics, Group, ModelMetadata, PublishedResult
from bench.settings import Range, get_profile
from bench.settings import Settings as BaseSettings

Topics = Sequence[Sequence[int]]
"""For each query, the model's top-ranked topic ids in rank order. Empty for a model that predicts no topics."""
REPLY_TOPIC_COUNT = 5
"""The number of top-ranked topics that a reply is conditioned on."""


@dataclass(frozen=True)
class RunContext:
    """The task, seed, device and callbacks of a run. A model reads it as `self.context`."""

    task: str = "topic"
    seed: int = 0
    device: str = "cpu"
    workdir: Path | None = None
    """A directory that persists if the run is interrupted, and is removed when the run finishes."""
    progress: Callable[[str, float], None] = lambda activity, fraction: None
    """A callback that receives the name of the current activity and its completed fraction."""
    topic_fit: "Model | None" = None
    """In a reply run, the trained model of the topic run with the same seed. Replies are conditioned on its topics."""
    log: Callable[[EpochMetrics], None] = lambda metrics: None
    """A callback that receives the metrics of each completed epoch."""
    skip_training: bool = False
    """Networks on the shared trainer are constructed but not trained, because stored weights will be copied in."""


@dataclass(frozen=True)
class Prediction:
    """The result of `Model.predict` for a model that outputs more than scores. Each array has a row per query."""

    scores: Any
    """Topic scores, `[queries, topics]`. Higher is better."""
    allowed: Any = None
    """A boolean mask, `[queries, topics]`. Allowed topics outrank the others. An all-False row allows all topics."""
    sequence: Any = None
    """Decoded topic ids, `[queries, length]`, padded with -1. They rank first, in sequence order."""
    personas: Any = None
    """A boolean mask of the personas that the model selected, `[queries, personas]`, padded with False."""
    summary: Any = None
    """The context vector of a network on the shared trainer, `[queries, width]`. It is the copy head's input."""


class Model(ABC):
    """The base class of all models.

    A subclass defines `name` and `train`, and `predict` or `generate` according to its `tasks`. `bench list` displays
    the first line of its docstring.

    Args:
        settings: An instance of the class's `Settings`, stored as `self.settings`.
        context: The task, seed and device of the run, stored as `self.context`.
    """

    name: ClassVar[str]
    """The identifier in `--models` and in run directories."""
    title: ClassVar[str] = ""
    """The display name in tables. Defaults to `name`."""
    group: ClassVar[Group] = "user"
    citation: ClassVar[str] = ""
    marks: ClassVar[Sequence[str]] = ()
    """Tags that are displayed with the model's name, such as `reconstructed`."""
    published: ClassVar[Sequence[PublishedResult]] = ()
    aids: ClassVar[Sequence[str]] = ()
    """Enhancements that the model's paper does not have, such as `target bonus`. Tables display them."""
    weights: Sequence[str] = ()
    """The pretrained models that it is initialized from. Set it on the class, or on the instance during training."""
    converged = True
    """Set it to False if a step or epoch limit ends training while the validation score is still improving."""

    tasks: ClassVar[Sequence[str]] = ("topic",)
    """The names of the tasks that the model supports."""
    needs: ClassVar[Sequence[str]] = ()
    """The required dataset features: `personas`, `graph` or both. The model is skipped on a dataset that lacks one."""
    optional_inputs: ClassVar[Sequence[str]] = ()
    """`("graph",)` for a model that reads the graph if the dataset has one, and also runs without it."""
    deterministic: ClassVar[bool] = False
    """Whether results are independent of the seed. Such a model runs once."""
    seeded_tasks: ClassVar[Sequence[str]] = ()
    """The tasks in which an otherwise deterministic model depends on the seed."""
    predicts_topics: ClassVar[bool] = True
    """False for a model that generates replies without predicting a topic."""
    topic_in_reply: ClassVar[bool] = False
    """Whether tables report `topic_rate` as the model's Hit@1, because it ranks no topics."""
    takes_copy_head: ClassVar[bool] = False
    """Whether the model supports `--copy-head`. Its network must then return `Prediction.summary`."""
    costly: ClassVar[bool] = False
    """Whether inference is billed or slow. The additional inference passes that measure reliance are then skipped."""
    in_self_play: ClassVar[Literal["guided", "told", "blind"]] = "guided"
    """How the model receives the target in self-play.

    - `guided`: its queries contain the target on the `target` track, and it is steered on the `no-target` track.
    - `told`: its queries contain the target on both tracks.
    - `blind`: it receives no target and is not steered, on both tracks.
    """

    Settings: ClassVar[type[BaseSettings]] = BaseSettings
    profiles: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Overrides of the default settings, by profile name. `quick` applies on top of `cpu`.

    `bench.testing` applies `suite` on top of `quick`, and then `memorising` in tests where a generator must overfit.
    """
    ablations: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Overrides of the settings, by ablation name."""
    ablation_descriptions: ClassVar[Mapping[str, str]] = {}
    """A sentence for the report, by ablation name."""
    sweeps: ClassVar[Mapping[str, Mapping[str, Sequence[Any]]]] = {}
    """The values that `--sweeps` runs, by dataset family and then by setting name."""
    search: ClassVar[Mapping[str, Range | Sequence[Any]]] = {}
    """The search space of `bench tune`: a range or a list of values, by setting name."""

    def __init__(self, settings: Any, context: RunContext) -> None:
        self.settings = settings
        self.context = context
        self.curve: list[EpochMetrics] = []

    @abstractmethod
    def train(self, data: TrainingData) -> None:
        """Train the model for `self.context.task`.

        Args:
            data: The training and validation splits. The model is pickled after training, so do not retain a reference.
        """

    def predict(self, queries: Sequence[Query]) -> np.ndarray | Prediction:
        """Score every topic as the next topic of each query.

        Args:
            queries: The dialogue contexts.

        Returns:
            Scores of shape `[queries, topics]` (higher is better), or a `Prediction` that contains them.
        """
        raise NotImplementedError(f"{self.name} has no predict method")

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Generate a reply to each query.

        Args:
            queries: The dialogue contexts.
            topics: For each query, the top-ranked topic ids that the reply is conditioned on.

        Returns:
            One reply per query.
        """
        raise NotImplementedError(f"{self.name} has no generate method")

    def reply_losses(self, queries: Sequence[Query], topics: Topics, references: Sequence[str]) -> np.ndarray | None:
        """Compute the loss of each reference reply, from which perplexity is derived.

        Args:
            queries: The dialogue contexts.
            topics: For each query, the top-ranked topic ids that the reply is conditioned on.
            references: The reference reply of each query.

        Returns:
            The total negative log-likelihood of each reference in nats, `[queries]`, or None if the model defines no
            likelihood.
        """
        return None

    def score_replies(
        self, queries: Sequence[Query], topics: Topics, candidates: Sequence[Sequence[str]]
    ) -> np.ndarray | None:
        """Score the candidate replies of each query.

        Args:
            queries: The dialogue contexts.
            topics: For each query, the top-ranked topic ids that the reply is conditioned on.
            candidates: The candidate replies of each query.

        Returns:
            Scores of shape `[queries, candidates]` (higher is better), or None if this is not a retrieval model.
        """
        return None

    def usage_counts(self) -> Mapping[str, int]:
        """Report the counters that the model accumulated during inference, for the run record.

        Returns:
            Counts by name, such as the number of tokens.
        """
        return {}

    def to(self, device: str) -> None:
        """Move the model and its nested models to `device`. A model is moved to the CPU before it is saved.

        Args:
            device: A PyTorch device name, such as `cpu` or `cuda:0`.
        """
        self.context = RunContext(self.context.task, self.context.seed, device, topic_fit=self.context.topic_fit)
        for component in (self.context.topic_fit, *vars(self).values()):
            if isinstance(component, Model):
                component.to(device)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"context": (self.context.task, self.context.seed, self.context.topic_fit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        task, seed, topic_model = state["context"]
        vars(self).update(state, context=RunContext(task, seed, topic_fit=topic_model))

    @classmethod
    def build_settings(cls, profile: str, overrides: Mapping[str, Any] | None = None) -> Any:
        """Return the validated `Settings`: the defaults, updated by each layer of `profile` and then by `overrides`."""
        layers = [*map(cls.get_profile_overrides, get_profile(profile).layers), overrides or {}]
        return cls.Settings.parse_values({key: value for layer in layers for key, value in layer.items()}, cls.name)

    @classmethod
    def get_profile_overrides(cls, name: str) -> dict[str, Any]:
        """Return `profiles[name]` merged across the base classes. A subclass's values take precedence."""
        entries = [vars(base).get("profiles", {}).get(name, {}) for base in reversed(cls.__mro__)]
        return {key: value for entry in entries for key, value in entry.items()}

    @classmethod
    def build_metadata(cls, task: str = "topic") -> ModelMetadata:
        """Return the model's metadata for `task`. `title`, `group` and `published` are not inherited."""
        return ModelMetadata(
            title=vars(cls).get("title") or cls.name,
            group=vars(cls).get("group", "user"),
            summary=(cls.__doc__ or "").strip().partition("\n")[0],
            citation=cls.citation,
            deterministic=cls.deterministic and task not in cls.seeded_tasks,
            marks=list(cls.marks),
            aids=list(cls.aids),
            topic_in_reply=cls.topic_in_reply,
            published=list(vars(cls).get("published", ())),
        )
