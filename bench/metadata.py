"""Schemas for the model metadata and the per-epoch training metrics in a run record."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Group = Literal["main", "other", "trivial", "ours", "optional", "user"]
"""The category of a model.

- `main`: the published models that the benchmark compares.
- `other`: additional published baselines.
- `trivial`: included in every leaderboard of their task, regardless of `--models`.
- `ours`: developed in this project without a paper's constraints, so excluded from bolding and significance stars.
- `optional`: run only when named in `--models`.
- `user`: a plugin, or external predictions.
"""


class StoredSchema(BaseModel):
    """A schema within `run.json`. An unknown key is an error, so that a renamed field cannot take its default."""

    model_config = ConfigDict(extra="forbid")


class PublishedResult(StoredSchema):
    """Metric values reported in a paper. They are displayed for reference, and never ranked with measured results."""

    family: str
    track: str
    source: str
    """The paper and its table."""
    protocol: str
    """The paper's evaluation protocol, as far as it is known."""
    figures: dict[str, float]
    """The reported values, by metric name."""


class ModelMetadata(StoredSchema):
    """The model metadata that result tables display."""

    title: str
    group: Group
    summary: str = ""
    citation: str = ""
    deterministic: bool = False
    """Whether results are independent of the seed. Such a model runs once, and adds no seed variance to a test."""
    marks: list[str] = []
    """Tags that are displayed with the model's name, such as `reconstructed` or `unverified`."""
    aids: list[str] = []
    """Enhancements that the model's paper does not have, such as `target bonus`."""
    topic_in_reply: bool = False
    """True if the model ranks no topics. Its Hit@1 is then `topic_rate`: whether its reply mentions a label."""
    published: list[PublishedResult] = []


class EpochMetrics(StoredSchema):
    """The metrics of one training epoch: a point of the learning curve."""

    stage: str
    epoch: int
    steps: int
    examples: int
    loss: float
    score: float
    """The validation score (higher is better): MRR in the `topic` stage, and usually the negative loss in others."""
    seconds: float
    """The elapsed time since the start of the stage, including validation."""
    replayed_steps: int = 0
    """How many of this epoch's steps were replays of a CUDA graph."""
    eager_reason: str = ""
    """On a GPU, why steps ran eagerly instead. It is empty if every complete batch was replayed."""
