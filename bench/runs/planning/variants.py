"""Variants: ablations, sweeps, `--set`, the copy head and tuning are all named overrides of a model's settings."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from bench.errors import BenchError, make_unknown_name_error
from bench.model import Model
from bench.runs.storage.record import Variant
from bench.settings import MEMORY_SETTINGS
from bench.tasks import TOPIC


class TuningResult(BaseModel):
    """The result of `bench tune` for one model: the trial count and the best settings."""

    trials: int = 0
    settings: dict[str, Any] = {}


class TuningResultFile(BaseModel):
    """The schema of `tuned.json`."""

    profile: str = ""
    models: dict[str, TuningResult] = {}

    @classmethod
    def from_file(cls, path: Path, profile: str) -> Self:
        """Parse the file at `path`. Raise `BenchError` if it is invalid, or if it was not tuned in `profile`."""
        try:
            results = cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            raise BenchError(f"{path} is not a result of `bench tune`: {location} {first_error['msg']}.") from None
        if results.profile != profile:
            raise BenchError(
                f"{path} was tuned in the '{results.profile}' profile, not in '{profile}'. "
                f"Use --profile {results.profile}, or tune again."
            )
        return results


def group_overrides_by_model(
    assignments: Mapping[str, Any], model_classes: Mapping[str, type[Model]]
) -> dict[str, dict[str, Any]]:
    """Convert `assignments` from `{"model.key": value}` to `{model: {key: value}}`.

    The model name `*` matches every model in `model_classes` that has the setting `key`.
    """
    overrides: dict[str, dict[str, Any]] = defaultdict(dict)
    for qualified_key, value in assignments.items():
        model_pattern, _, key = qualified_key.rpartition(".")
        if model_pattern == "*":
            model_names = [name for name, cls in model_classes.items() if key in cls.Settings.model_fields]
            if not model_names:
                raise make_unknown_name_error(
                    "setting", key, {key for cls in model_classes.values() for key in cls.Settings.model_fields}
                )
        elif not model_pattern:
            raise BenchError(f"The setting '{qualified_key}' names no model. Write MODEL.{qualified_key}=VALUE.")
        elif (model_names := [model_pattern.lower()])[0] not in model_classes:
            raise BenchError(
                f"The setting '{qualified_key}' is for a model that is not being run. "
                f"The selected models are: {', '.join(model_classes)}."
            )
        for model_name in model_names:
            overrides[model_name][key] = value
    return overrides


@dataclass(frozen=True)
class VariantRequest:
    """The variants that a command requests for one model."""

    model_class: type[Model]
    profile: str
    tuned: TuningResult = field(default_factory=TuningResult)
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The overrides from `--set`."""
    sweep: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    ablations: bool = False
    declared_sweeps: bool = False
    copy_head: bool = False
    train_fractions: Sequence[float] = ()

    def build_settings(self, overrides: Mapping[str, Any]) -> Any:
        """Return the profile's settings, updated with the tuned ones, the memory settings and then `overrides`."""
        memory_settings = {key: value for key, value in self.changes.items() if key in MEMORY_SETTINGS}
        settings = self.model_class.build_settings(
            self.profile, self.tuned.settings | memory_settings | dict(overrides)
        )
        if getattr(settings, "copy_head", False) and not self.model_class.takes_copy_head:
            raise BenchError(
                f"{self.model_class.name} does not support copy_head=True. See `takes_copy_head` in the manual."
            )
        return settings

    def get_required_features(self, overrides: Mapping[str, Any]) -> list[str]:
        """Return the model's `needs`, without those that a setting of the same name turns off under `overrides`."""
        settings = self.build_settings(overrides)
        return [feature for feature in self.model_class.needs if getattr(settings, feature, True) is not False]

    def validate_settings(self) -> None:
        """Raise `BenchError` if a setting of any variant is invalid, or is missing and has no default."""
        for variant in self.list_variants(self.model_class.tasks[0], ""):
            getattr(self.build_settings(variant.changes), "validate_required_fields", lambda: None)()

    def list_variants(self, task: str, dataset_family: str) -> list[Variant]:
        """Return the variants to run for `task` on a dataset of `dataset_family`.

        Ablations and sweeps apply only to the model's first task, and add the default variant for comparison. If a
        model has no valid default, each sweep value is combined with `changes` instead.
        """
        overrides = {key: value for key, value in self.changes.items() if key not in MEMORY_SETTINGS}
        if self.sweep and not self._has_valid_default():
            return [
                self._build_variant("set", overrides | {key: value})
                for key, values in self.sweep.items()
                for value in values
            ]
        study_variants = (
            list(self._iter_ablations_and_sweeps(dataset_family)) if task == self.model_class.tasks[0] else []
        )
        set_variants = [self._build_variant("set", overrides)] if overrides else []
        base = set_variants[0] if set_variants else Variant()
        derived_variants = [
            _derive_variant(base, f"train={fraction:g}", "share", share=fraction)
            for fraction in self.train_fractions
            if fraction < 1
        ]
        if (
            self.copy_head
            and self.model_class.takes_copy_head
            and task == TOPIC.name
            and "copy_head" not in base.changes
        ):
            derived_variants.append(
                _derive_variant(base, "copy-head", "copy-head", changes=base.changes | {"copy_head": True})
            )
        return [
            *([Variant()] if study_variants or not set_variants else []),
            *set_variants,
            *derived_variants,
            *study_variants,
        ]

    def _has_valid_default(self) -> bool:
        """Return whether the model can run without `changes`, which it cannot if it needs a server's address."""
        try:
            getattr(self.build_settings({}), "validate_required_fields", lambda: None)()
        except BenchError:
            return False
        return True

    def _iter_ablations_and_sweeps(self, dataset_family: str) -> Iterator[Variant]:
        """Yield the requested ablations, then a variant for each sweep value that differs from the default."""
        if self.ablations:
            for name, overrides in self.model_class.ablations.items():
                yield Variant(name=_sanitize_directory_name(name), kind="ablation", changes=dict(overrides))
        declared_sweeps = self.model_class.sweeps.get(dataset_family, {}) if self.declared_sweeps else {}
        for key, values in {**declared_sweeps, **self.sweep}.items():
            default_settings = self.build_settings({})
            yield from (
                self._build_variant("sweep", {key: value})
                for value in values
                if self.build_settings({key: value}) != default_settings
            )

    def _build_variant(self, variant_type: Literal["set", "sweep"], overrides: Mapping[str, Any]) -> Variant:
        """Return a variant that is named after the parsed `overrides`, such as `history=4`."""
        parsed_overrides = self.build_settings(overrides).model_dump(mode="json", include=set(overrides))
        name = ",".join(f"{key}={value}" for key, value in sorted(parsed_overrides.items()))
        return Variant(name=_sanitize_directory_name(name), kind=variant_type, changes=parsed_overrides)


def _derive_variant(base: Variant, name: str, variant_type: str, **fields: object) -> Variant:
    """Return a renamed copy of `base`, which is the default or the `--set` variant, with `fields` replaced."""
    name = name if base.kind == "default" else _sanitize_directory_name(f"{name},{base.name}")
    return base.model_copy(update={"name": name, "kind": variant_type, **fields})


def _sanitize_directory_name(name: str) -> str:
    """Return `name` with unsafe characters replaced, truncated to 80 characters. An altered name gets a hash suffix."""
    safe_name = re.sub(r"[^\w=,.+-]", "_", name)[:80].strip(".")
    return safe_name if safe_name == name else f"{safe_name}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
