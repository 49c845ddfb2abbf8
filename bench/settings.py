"""Typed model settings, and the profiles that select their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from bench.errors import BenchError, make_unknown_name_error

MEMORY_SETTINGS = frozenset({"micro_batch", "predict_batch_size"})
"""Settings that only trade time for memory. Changing one creates no variant and invalidates no stored run."""


class Settings(BaseModel):
    """The base class of a model's settings: an immutable pydantic model that rejects unknown keys.

    A subclass declares a typed field per setting. The defaults are the values of the `paper` profile.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    history: PositiveInt = 7
    """The maximum number of utterances in `Query.history`."""

    multiples: ClassVar[Mapping[str, str]] = {}
    """Maps a setting to the setting that must divide it, such as `width` to `heads`."""

    @model_validator(mode="after")
    def _validate_multiples(self) -> Self:
        for name, divisor_name in self.multiples.items():
            value, divisor = getattr(self, name), getattr(self, divisor_name)
            if value % divisor:
                raise ValueError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})")
        return self

    @classmethod
    def parse_values(cls, values: Mapping[str, Any], model_name: str) -> Self:
        """Return settings built from `values`. An invalid key or value raises a `BenchError` naming `model_name`."""
        for key in values:
            if key not in cls.model_fields:
                raise make_unknown_name_error(f"{model_name} setting", key, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            assignment = "".join(f".{key}={first_error['input']}" for key in first_error["loc"][:1])
            raise BenchError(f"Invalid setting {model_name}{assignment}: {first_error['msg']}.") from None


@dataclass(frozen=True)
class Range:
    """The search interval of a numeric setting in `bench tune`. If both bounds are integers, so are the samples.

    Args:
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        log: Whether to sample on a logarithmic scale.
    """

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Profile:
    """A compute budget: the settings overrides, seed counts and data size of a run."""

    name: str
    layers: tuple[str, ...]
    """The keys of `Model.profiles` that apply, in order."""
    seed_count: int
    """The number of seeds on a dataset that declares none for this profile."""
    child_task_seed_count: int
    """The number of seeds for a task that has a parent task, such as `reply`."""
    preview_sizes: tuple[int, int, int] | None = None
    """The numbers of training, validation and test dialogues in a preview, or None for the full data."""
    is_large: bool = False
    """Whether one run can occupy most of a device. Unavailable data is then an error, with no synthetic fallback."""


PROFILES = {
    "quick": Profile("quick", ("cpu", "quick"), seed_count=2, child_task_seed_count=1, preview_sizes=(400, 40, 120)),
    "cpu": Profile("cpu", ("cpu",), seed_count=3, child_task_seed_count=1),
    "paper": Profile("paper", ("paper",), seed_count=5, child_task_seed_count=5, is_large=True),
}


def get_profile(name: str) -> Profile:
    if name not in PROFILES:
        raise make_unknown_name_error("profile", name, PROFILES)
    return PROFILES[name]
