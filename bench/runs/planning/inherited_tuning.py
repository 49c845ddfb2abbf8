"""Gives a plugin the tuned settings of the model that it subclasses, so that their rows differ only by its code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.imports.definitions import METADATA_ATTRIBUTES
from bench.model import Model
from bench.runs.planning.variants import TuningResult
from bench.runs.storage.run_store import try_load_record


def describe_derivation(model_class: type[Model]) -> tuple[str, list[str]]:
    """Return the name of the nearest named ancestor of `model_class`, and the attributes that are defined below it."""
    if not (parent := next(iter(_list_named_ancestors(model_class)), None)):
        return "", []
    names = {name for cls in model_class.__mro__ if cls not in parent.__mro__ for name in vars(cls)}
    generated_names = {name for name in names if name.startswith(("__", "_abc_")) and name != "__init__"}
    return parent.name, sorted(names - generated_names - METADATA_ATTRIBUTES - {"name"})


def _list_named_ancestors(model_class: type[Model]) -> list[type[Model]]:
    return [base for base in model_class.__mro__[1:] if issubclass(base, Model) and vars(base).get("name")]


@dataclass(frozen=True)
class TuningSources:
    """The places in which a command can find a parent model's tuned settings."""

    tuned_by_model: Mapping[str, TuningResult]
    """The content of `--tuned`."""
    output_directory: Path
    baselines: Sequence[Path]
    planned_models: Sequence[str]

    def find_inherited_tuning(
        self, model_class: type[Model], profile: str, dataset: str, track: str
    ) -> tuple[str, TuningResult] | None:
        """Return the name and tuning of the nearest tuned parent, or None. Defaults that `model_class` changes stay."""
        own_defaults = model_class.build_settings(profile).model_dump(mode="json")
        for parent in _list_named_ancestors(model_class):
            if tuning := self.tuned_by_model.get(parent.name) or self._read_stored_tuning(
                parent, profile, dataset, track
            ):
                parent_defaults = parent.build_settings(profile).model_dump(mode="json")
                settings = {
                    key: value
                    for key, value in tuning.settings.items()
                    if key in own_defaults and own_defaults[key] == parent_defaults.get(key) != value
                }
                return parent.name, TuningResult(trials=tuning.trials, settings=settings)
        return None

    def _read_stored_tuning(
        self, model_class: type[Model], profile: str, dataset: str, track: str
    ) -> TuningResult | None:
        """Return the searched settings of the row that tables will show for `model_class`, if that row is tuned."""
        for directory in () if model_class.name in self.planned_models else (self.output_directory, *self.baselines):
            for run_directory in sorted(directory.glob(f"runs/{dataset}/{track}/*/{model_class.name}/default/seed-*")):
                if record := try_load_record(run_directory):
                    settings = {key: value for key, value in record.settings.items() if key in model_class.search}
                    is_tuned = record.tuning_trials and record.profile == profile
                    return TuningResult(trials=record.tuning_trials, settings=settings) if is_tuned else None
        return None
