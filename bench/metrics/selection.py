"""Resolves `--metrics` and their `--set` values to metric objects."""

import inspect
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bench.arguments import parse_names
from bench.errors import BenchError, make_unknown_name_error
from bench.fingerprint import compute_digest
from bench.fingerprint.reachability import hash_reachable_code
from bench.imports.interactive_source import extract_class_source
from bench.imports.module_finder import read_modules
from bench.metrics.judge import JUDGE_NAME, Judge, JudgeMetric, JudgeSettings
from bench.metrics.text import BertScore, BertScoreSettings, ChrF, RougeL
from bench.registry import Registry
from bench.scoring.interface import Metric
from bench.scoring.metrics import COST_METRICS, METRICS, MetricSpec
from bench.scoring.rank_metrics import CUTOFF_METRICS, parse_rank_metric
from bench.scoring.rubric import CRITERIA, get_judge_metric_name
from bench.tasks import TURN_TASKS

CONFIGURABLE_METRICS = (BertScore.name, JUDGE_NAME)
JUDGE_COLUMNS = [get_judge_metric_name(criterion) for criterion in CRITERIA]
_TEXT_METRICS = {metric.name: metric for metric in (RougeL, ChrF)}
_RESERVED_NAMES = {*METRICS, *COST_METRICS, *_TEXT_METRICS, *CONFIGURABLE_METRICS, *JUDGE_COLUMNS, *CRITERIA}
_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")
SettingsT = TypeVar("SettingsT", bound=BaseModel)


@dataclass(frozen=True)
class SelectedMetric:
    metric: Metric
    spec: MetricSpec
    is_user_defined: bool = False
    """Such a metric may read any file, so its stored scores are never reused when its code is available."""
    imports: AbstractContextManager[None] = field(default_factory=nullcontext)
    """The context in which its module's imports resolve."""


@dataclass(frozen=True)
class MetricSelection:
    names: list[str]
    """The requested columns, in order, including default metrics and costs."""
    metrics: dict[str, SelectedMetric]
    """The metrics that can be computed, by name."""


def split_metric_settings(changes: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the `--set` values in `changes` into those of metrics and all others."""
    metric_changes = {key: value for key, value in (changes or {}).items() if key.split(".")[0] in CONFIGURABLE_METRICS}
    return metric_changes, {key: value for key, value in (changes or {}).items() if key not in metric_changes}


def select_metrics(
    requested: Any, registry: Registry, changes: Mapping[str, Any] | None, stored: Mapping[str, MetricSpec]
) -> MetricSelection:
    """Resolve `requested`, which has names and `Metric` classes, and make the plugins' metrics available.

    `stored` has the metrics whose scores are stored. These may be named without their plugin or settings.
    """
    user_metrics = {
        name: _select_user_metric(entry.load_class(), entry.isolate_imports(), entry.file)
        for name, entry in registry.metrics.items()
    }
    names: list[str] = []
    for item in parse_names(requested):
        if inspect.isclass(item):
            selected = _select_user_metric(item, nullcontext(), None)
            user_metrics[item := selected.spec.name] = selected
        name = str(item).lower()
        names += JUDGE_COLUMNS if name == JUDGE_NAME else [metric.name if (metric := parse_rank_metric(name)) else name]
    metric_changes, other_changes = split_metric_settings(changes)
    for key in [*other_changes, *metric_changes]:
        owner = key.split(".")[0]
        if key in other_changes or set(JUDGE_COLUMNS if owner == JUDGE_NAME else [owner]).isdisjoint(names):
            raise BenchError(f"The setting '{key}' is for no metric in --metrics. Add the metric, or omit the setting.")
    available = user_metrics | _select_configurable_metrics(names, metric_changes, stored)
    for name in names:
        if builtin := select_builtin_metric(name):
            available[name] = builtin
        elif name not in {*METRICS, *COST_METRICS, *available, *stored}:
            families = [f"{prefix}@K" for prefix in CUTOFF_METRICS]
            raise make_unknown_name_error(
                "metric", name, {*_RESERVED_NAMES, *families, *available, *stored} - {*CRITERIA}
            )
    return MetricSelection(list(dict.fromkeys(names)), available)


def select_builtin_metric(name: str) -> SelectedMetric | None:
    """Return the built-in metric `name` if it is no default metric and has no settings, and otherwise None."""
    metric = _TEXT_METRICS[name]() if name in _TEXT_METRICS else parse_rank_metric(name)
    return SelectedMetric(metric, _build_spec(metric, "1")) if metric and name not in METRICS else None


def _select_configurable_metrics(
    names: Sequence[str], changes: Mapping[str, Any], stored: Mapping[str, MetricSpec]
) -> dict[str, SelectedMetric]:
    """Return BERTScore and the judge's metrics, if `names` has them. Without `changes`, stored scores are used."""
    selected = {}
    bert_score_settings = _parse_settings(BertScoreSettings, BertScore.name, changes)
    if BertScore.name in names:
        options = bert_score_settings.model_dump(exclude_none=True)
        note = f"bertscore uses {options['encoder']}." if "encoder" in options else ""
        spec = _build_spec(metric := BertScore(bert_score_settings), compute_digest(options), note)
        if options or stored.get(BertScore.name, spec) == spec:
            selected[BertScore.name] = SelectedMetric(metric, spec)
    judge_settings = _parse_settings(JudgeSettings, JUDGE_NAME, changes)
    # A stored address is never used, because the directory may be someone else's, and requests carry the API key.
    if set(names) & set(JUDGE_COLUMNS) and (judge_settings.model_fields_set or JUDGE_COLUMNS[0] not in stored):
        judge = Judge(judge_settings)
        options = judge.client_settings.model_dump(exclude={"predict_batch_size"})
        sample = f"one turn of up to {judge_settings.dialogues} dialogues" if judge_settings.dialogues else "every turn"
        note = f"Model-labelled: {options['model']} rated {sample} from 0 to 2, blind to the system."
        version = compute_digest([options, judge_settings.dialogues])
        for judge_metric in (JudgeMetric(judge, criterion) for criterion in CRITERIA):
            selected[judge_metric.name] = SelectedMetric(judge_metric, _build_spec(judge_metric, version, note))
    return selected


def _parse_settings(settings_class: type[SettingsT], owner: str, changes: Mapping[str, Any]) -> SettingsT:
    """Return the settings of the metric `owner`, from the `owner.KEY` values in `changes`."""
    values = {key.partition(".")[2]: value for key, value in changes.items() if key.split(".")[0] == owner}
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        raise BenchError(f"Invalid setting {owner}.{details['loc'][0]}={details['input']}: {details['msg']}.") from None


def _select_user_metric(cls: Any, imports: AbstractContextManager[None], file: Path | None) -> SelectedMetric:
    """Instantiate and validate the user's metric class `cls`, whose plugin file is `file` if it has one."""
    name, task_names = str(getattr(cls, "name", "")).lower(), [task.name for task in TURN_TASKS]
    if not _NAME_PATTERN.fullmatch(name) or name in _RESERVED_NAMES or parse_rank_metric(name):
        raise BenchError(
            f"The metric {cls.__name__} has the name '{name}', which is invalid or built in. "
            "Set `name` to up to 64 letters, digits, '.', '_', '@' and '-'."
        )
    if cls.task not in task_names:
        raise BenchError(f"The metric {name} has task={cls.task!r}. Use {' or '.join(task_names)}.")
    try:
        with imports:
            metric = cls()
    except Exception as error:
        raise BenchError(f"The metric {name} cannot be instantiated: {type(error).__name__}: {error}") from error
    version = uuid.uuid4().hex
    with suppress(BenchError, TypeError, OSError):  # A class without source code equals no stored version.
        version = compute_digest([_describe_source(cls, file)])
    return SelectedMetric(metric, _build_spec(metric, version), True, imports)


def _describe_source(cls: type, file: Path | None) -> object:
    """Return a value that changes if the code of `cls` does. `file` is its plugin file, if it has one."""
    if cls.__module__ == "__main__":
        return extract_class_source(cls)
    return hash_reachable_code(read_modules({"metric": file or Path(inspect.getfile(cls))}), [("metric", cls.__name__)])


def _build_spec(metric: Metric, version: str, note: str = "") -> MetricSpec:
    name = metric.name.lower()
    return MetricSpec(
        name,
        metric.task,
        f"weight/{name}",
        higher_is_better=bool(metric.higher_is_better),
        bounds=metric.bounds,
        version=version,
        note=note,
    )
