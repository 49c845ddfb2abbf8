"""The schema of `run.json`. Every table is computed from these records and the per-dialogue scores of each run.

The field names are the keys on disk, so a field cannot be renamed without a format migration.
"""

from typing import Any, Literal, Self

from pydantic import model_validator

from bench.data.corpus import NO_GRAPH_HASH, combine_hashes
from bench.metadata import EpochMetrics, ModelMetadata, StoredSchema
from bench.settings import MEMORY_SETTINGS

FORMAT_VERSION = 3


class DatasetMetadata(StoredSchema):
    """Describes and identifies the data that a run used."""

    title: str
    family: str
    language: str
    headline_track: str
    synthetic: bool
    preview: bool
    """Whether only a size-limited subset of the dataset was used."""
    dialogues: dict[str, int]
    """The dialogue count of each split."""
    full_train: int | None = None
    """The number of training dialogues in the family's official split, on which published results are based."""
    fingerprint: str
    parts: dict[str, str]
    """The component hashes of `fingerprint`: one for each split, and one for the topic list."""
    fingerprint_with_graph: str = ""
    """The fingerprint as formats 1 and 2 stored it. Files that were written with such a run refer to it."""
    origin: str = ""
    """For user dialogues, a hash of their path and speaker. It distinguishes an edited file from another dataset that
    has the same name."""


class GraphMetadata(StoredSchema):
    """Identifies the commonsense graph that a model received."""

    name: str
    """Empty in a migrated record: formats 1 and 2 hashed the graph for every model, and did not name it."""
    fingerprint: str


class Variant(StoredSchema):
    """A named set of overrides of a model's settings, or of the fraction of the training dialogues that it uses."""

    name: str = "default"
    kind: Literal["default", "ablation", "sweep", "set", "copy-head", "share"] = "default"
    """The variant type. `set` results from `--set`, and `share` from `--train-share`."""
    changes: dict[str, Any] = {}
    """The overridden settings."""
    share: float = 1
    """The fraction of the training dialogues that is used."""


class Partner(StoredSchema):
    """A model that simulates the user in self-play, instead of the retriever."""

    name: str
    """The model name and a digest of its settings. It is a valid directory name."""
    model: str
    settings: dict[str, Any]


class ResourceUsage(StoredSchema):
    """The time and the peak memory that a run used over all its attempts, and the size of its model."""

    train_seconds: float = 0
    """In a reply run, this includes the training time of its topic model."""
    predict_seconds: float = 0
    cpu_seconds: float = 0
    memory_mb: float = 0
    gpu_memory_mb: float = 0
    attempts: int = 1
    """More than 1 if the run was resumed after an interruption or a lack of memory."""
    parameters: int | None = None
    """The parameter count of the model's torch modules. None in a record of format 1 or 2."""
    trainable_parameters: int | None = None


class SourceHashes(StoredSchema):
    """For each stage, a mapping from source file to a hash of the code in that file that the stage can reach."""

    fit: dict[str, str] = {}
    """The hashes of the training stage."""
    answers: dict[str, str] = {}
    """The hashes of the inference stage."""
    scores: dict[str, str] = {}
    """The hashes of the scoring stage."""


class RunRecord(StoredSchema):
    """The configuration, provenance and aggregate results of one run."""

    format: int = FORMAT_VERSION
    key: str
    """A hash of the settings, data and source code of the training stage. It excludes the seed."""
    dataset: str
    track: str
    task: str
    model: str
    variant: Variant = Variant()
    variant_description: str = ""
    """For an ablation, the model's sentence about it."""
    seed: int
    profile: str
    card: ModelMetadata
    """The model's metadata."""
    data: DatasetMetadata
    graph: GraphMetadata | None = None
    """None if the model reads no graph."""
    train_dialogues: int | None = None
    """The number of training dialogues if `variant.share` is less than 1, and otherwise None."""
    test_dialogues: int | None = None
    """The size of the fixed sample of test dialogues, or None if all were evaluated. The others' sums are 0."""
    partner: Partner | None = None
    settings: dict[str, Any] = {}
    tuning_trials: int = 0
    parent_model: str = ""
    """For a plugin, the name of the nearest named model that its class derives from."""
    overrides: list[str] = []
    """The class attributes and methods that the plugin defines on top of `parent_model`, apart from its metadata."""
    weights: list[str] | None = []
    """The pretrained models that the run started from. None if a plugin did not declare them."""
    converged: bool | None = None
    """False if a limit ended training before the validation score had stopped improving. None if that is unknown."""
    repeats: bool = True
    """Whether the run is reproducible: False if the model is declared deterministic, but a second seed differed."""
    source: str = ""
    """A digest of `code.fit`."""
    code: SourceHashes = SourceHashes()
    kept: list[str] = []
    """The source files that have changed since the run was executed, and whose changes `--keep-stored` accepted."""
    stale: list[str] = []
    """The source files, inputs and settings that had changed when a later command left this run in place."""
    inputs: dict[str, str] = {}
    """The files, environment variables and pretrained models that the run read, each with its checksum or revision."""
    scorer: int = 1
    """The task's scorer version at the time of scoring."""
    commit: str = ""
    plugin_commit: str = ""
    libraries: dict[str, str] = {}
    hardware: dict[str, Any] = {}
    curve: list[EpochMetrics] = []
    """The learning curve, with one entry per epoch."""
    cost: ResourceUsage = ResourceUsage()
    counts: dict[str, int] = {}
    """The result of `Model.usage_counts`. The partner's keys have the prefix `partner_`."""
    guidance: str = ""
    """In self-play, the guidance mode: `told` (conditioned on the target), `steered` or `none`."""
    tagger: dict[str, float] = {}
    """In self-play, the tagger's agreement with the labels of the validation split."""
    no_checkpoint: str = ""
    """The reason why no checkpoint was saved, and the remedy. Empty if one was saved."""
    totals: dict[str, float] = {}
    """Metrics that are not sums over dialogues."""
    ranking_depth: int | None = None
    """For external predictions, the median number of ranked topics. None if all were ranked, and in format 2."""
    stores_replies: bool = False
    """Whether the outputs file has the replies. Otherwise, only the predictions file has them."""
    answers_sha256: str = ""
    predictions_sha256: str = ""
    scores_sha256: str = ""
    identity: str = ""
    """An identifier that changes only if the predictions change. Human ratings refer to it."""

    @model_validator(mode="after")
    def _migrate_format(self) -> Self:
        """Upgrade a record of format 1 or 2 to format 3 in place, and return it."""
        if self.format == 1:
            self.format, self.identity = 2, f"{self.key}/{self.scores_sha256[:16]}"
            self.weights = self.weights or (None if self.card.group == "user" else [])
        if self.format == 2:
            self.format, data = 3, self.data
            # These settings identify PETD and its subclasses, which always pooled the path by its mean.
            if {"persona_topics", "expansion", "auxiliary"} <= self.settings.keys():
                self.settings["pooling"] = "mean"
            if (graph_hash := data.parts.pop("graph", NO_GRAPH_HASH)) != NO_GRAPH_HASH:
                self.graph = GraphMetadata(name="", fingerprint=graph_hash)
                data.fingerprint_with_graph, data.fingerprint = data.fingerprint, combine_hashes(data.parts)
        return self

    @property
    def graph_fingerprint(self) -> str:
        """The fingerprint of `graph`, or an empty string if the model reads no graph."""
        return self.graph.fingerprint if self.graph else ""

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The `settings` that affect results, which are all except `MEMORY_SETTINGS`."""
        return {key: value for key, value in self.settings.items() if key not in MEMORY_SETTINGS}

    @property
    def path_components(self) -> tuple[str, ...]:
        """The components of the run directory's path below `runs/`: dataset, track, task, model, variant and seed."""
        task = f"{self.task}-with-{self.partner.name}" if self.partner else self.task
        return self.dataset, self.track, task, self.model, self.variant.name, f"seed-{self.seed}"
