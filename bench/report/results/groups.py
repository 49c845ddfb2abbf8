"""Aggregate the seeds of a variant into a `VariantResult`, and comparable results into a `ResultGroup`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bench.data.sampling import contains_sample, get_sample_indices
from bench.fingerprint import compute_digest
from bench.report.results.task_display import TaskDisplayConfig, get_display_config
from bench.runs.storage.record import DatasetMetadata, Partner, RunRecord, Variant
from bench.runs.storage.run_store import Run
from bench.scoring.metrics import METRICS, MetricSpec
from bench.scoring.significance import Sample
from bench.tasks import SELF_PLAY, Task

MAX_VALUE_LENGTH = 80
MIN_OFFICIAL_FRACTION = 0.8
"""An official split may lose some dialogues as duplicates, so it is recognized by this fraction of its size."""
MAX_LOSS_PER_WORD = 100
"""Upper bound on the loss per word. It replaces the infinite or NaN loss of a diverged model, which then ranks last."""


@dataclass(frozen=True, eq=False)
class VariantResult:
    """The runs of one model variant on one dataset, track and task."""

    runs: tuple[Run, ...]
    """One run per seed, in ascending seed order."""
    from_baseline: bool = False
    """Whether the runs were loaded from a baseline directory."""
    test_dialogues: int | None = None
    """Size of the fixed test sample that the scores cover, or None for the full split."""
    source_result: "VariantResult | None" = None
    """The result that `restrict_to_sample` derived this one from, if any."""

    @property
    def unrestricted_result(self) -> "VariantResult":
        """The result as stored, with all seeds and all the dialogues that each seed was evaluated on."""
        return self.source_result or self

    @property
    def is_subsampled(self) -> bool:
        """Whether any seed was evaluated on more dialogues than this result includes."""
        return any(run.record.test_dialogues != self.test_dialogues for run in self.runs)

    def restrict_to_sample(self, sample_size: int | None) -> "VariantResult | None":
        """Return the seeds that cover the test sample of `sample_size`, scored on its dialogues only.

        Return None if no seed covers that sample.
        """
        runs = tuple(
            _restrict_run(run, sample_size)
            for run in self.unrestricted_result.runs
            if contains_sample(run.record.test_dialogues, sample_size)
        )
        return VariantResult(runs, self.from_baseline, sample_size, self.unrestricted_result) if runs else None

    @property
    def record(self) -> RunRecord:
        """The `RunRecord` of the lowest seed."""
        return self.runs[0].record

    @property
    def path_components(self) -> tuple[str, ...]:
        """The tuple (dataset, track, task, model, variant)."""
        return self.record.path_components[:-1]

    @property
    def name(self) -> str:
        """`model` for the default variant, otherwise `model/variant`."""
        model, variant = self.record.model, self.record.variant
        return model if variant.kind == "default" else f"{model}/{variant.name}"

    @property
    def is_ablation_or_sweep(self) -> bool:
        """Whether the variant is an ablation or a sweep point, which is compared with its full model."""
        return self.record.variant.kind in ("ablation", "sweep")

    @property
    def is_train_subset(self) -> bool:
        """Whether the variant was trained on a fraction of the training dialogues."""
        return self.record.variant.kind == "share"

    @property
    def is_leaderboard_entry(self) -> bool:
        """Whether the variant is listed in the leaderboard."""
        return not (self.is_ablation_or_sweep or self.is_train_subset)

    @property
    def has_copy_head(self) -> bool:
        return bool(self.record.settings.get("copy_head"))

    @property
    def reached_training_limit(self) -> bool:
        """Whether a training limit stopped any seed before it converged."""
        return any(run.record.converged is False for run in self.runs)

    @property
    def is_stale(self) -> bool:
        """Whether the code or inputs of any seed have changed. A baseline's runs are compared as they were made."""
        return not self.from_baseline and any(run.record.stale for run in self.runs)

    @property
    def scorer_version(self) -> int:
        """The lowest scorer version among the seeds."""
        return min(run.record.scorer for run in self.runs)

    @property
    def hyperparameters(self) -> dict[str, object]:
        """The profile name and the hyperparameters of `record`."""
        return {"profile": self.record.profile, **self.record.hyperparameters}

    @property
    def is_external(self) -> bool:
        """Whether the scores come from external predictions, whose weights, tuning and resource usage are unknown."""
        return "unverified" in self.record.card.marks

    @cached_property
    def specs(self) -> dict[str, MetricSpec]:
        """The default metrics of the runs' task, and the added metrics that every seed has, by name."""
        added = self.runs[0].added_metrics
        return {name: spec for name, spec in METRICS.items() if spec.task == self.record.task} | {
            name: spec for name, spec in added.items() if all(name in run.added_metrics for run in self.runs)
        }

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """The `Sample` of each metric of the runs' task that has data, by metric name."""
        seed_columns = [dict(zip(run.scores.columns, run.scores.to_numpy().T, strict=True)) for run in self.runs]
        return {
            metric.name: replace(sample, is_stale=self.is_stale)
            for metric in self.specs.values()
            if (sample := self._build_sample(metric, seed_columns))
        }

    def _build_sample(self, metric: MetricSpec, seed_columns: list[dict[str, np.ndarray]]) -> Sample | None:
        """Return the `Sample` of `metric`, or None if no seed has data for it.

        `seed_columns` contains the per-dialogue score columns of each seed, each of shape [dialogues].
        """
        deterministic = self.record.card.deterministic
        if metric.weight is None:
            totals = [run.record.totals[metric.name] for run in self.runs if metric.name in run.record.totals]
            return Sample.from_totals(totals, deterministic) if totals and not self.is_subsampled else None
        scored_seeds = [
            columns for columns in seed_columns if metric.column in columns and columns[metric.weight].any()
        ]
        if not scored_seeds:
            return None
        sums, weights = (
            np.array([columns[column_name] for columns in scored_seeds], float)
            for column_name in (metric.column, metric.weight)
        )
        if metric.exponential:
            sums = np.fmin(sums, MAX_LOSS_PER_WORD * weights)
        if metric.is_success_length:
            sums, weights = (values[:, weights.any(axis=0)] for values in (sums, weights))
        return Sample.from_sums(sums, weights, deterministic)

    def get_metric_value(self, metric: str) -> float:
        """Return the mean of `metric` over seeds on its display scale, such as perplexity for a mean loss."""
        return self.specs[metric].to_display_value(self.samples[metric].mean)

    def get_signed_score(self, metric: str) -> float:
        """Return the mean of `metric`, negated if lower is better, so that a higher score is always better."""
        return self.samples[metric].mean * (1 if self.specs[metric].higher_is_better else -1)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each metric on its display scale, clipped to the metric's valid range."""
        intervals = {}
        for metric_name, sample in self.samples.items():
            metric = self.specs[metric_name]
            low, high = np.clip(sample.compute_interval(), *metric.bounds)
            intervals[metric_name] = metric.to_display_value(float(low)), metric.to_display_value(float(high))
        return intervals


@dataclass(frozen=True, eq=False)
class ResultGroup:
    """Results of one dataset, track and task that have the same data, test dialogues and self-play partner."""

    dataset: str
    track: str
    task: Task
    results: tuple[VariantResult, ...]

    @property
    def data(self) -> DatasetMetadata:
        """The `DatasetMetadata` of the first result."""
        return self.results[0].record.data

    @property
    def is_reduced(self) -> bool:
        """Whether the data is a mini or a preview: a part of a public dataset's official training split."""
        is_mini = self.dataset.endswith("-mini") and not self.data.origin
        return (
            is_mini
            or self.data.preview
            or self.data.dialogues["train"] < MIN_OFFICIAL_FRACTION * (self.data.full_train or 0)
        )

    @property
    def display_config(self) -> TaskDisplayConfig:
        return get_display_config(self.task)

    @property
    def path_components(self) -> tuple[str, ...]:
        """The tuple (dataset, track, task with partner). It is equal for groups that differ only in test sample."""
        return self.results[0].path_components[:3]

    @property
    def partner(self) -> Partner | None:
        return self.results[0].record.partner

    @property
    def test_dialogues(self) -> int | None:
        return self.results[0].test_dialogues

    @property
    def file_stem(self) -> str:
        """The prefix of the names of this group's table files."""
        return "_".join(self.path_components) + f"-sample-{self.test_dialogues}" * bool(self.test_dialogues)

    @property
    def suffix(self) -> str:
        """The suffix for result names that identifies this group's partner and test sample."""
        return format_name_suffix(self.test_dialogues, self.partner)

    @property
    def title(self) -> str:
        return f"{self.dataset_title}: {self.task.title}, {self.conditions}"

    @property
    def conditions(self) -> str:
        """The track, partner and test sample size, as text for a title."""
        phrases = [f"{self.track} track"]
        if self.partner:
            phrases.append(f"with {format_partner_title(self.partner)}")
        if self.test_dialogues:
            phrases.append(f"sample of {self.test_dialogues:,} dialogues")
        return ", ".join(phrases)

    @property
    def dataset_title(self) -> str:
        """The dataset's title, followed by the tags `synthetic` and `preview` where they apply."""
        tags = [tag for tag in ("synthetic", "preview") if getattr(self.data, tag)]
        return self.data.title + (f" [{', '.join(tags)}]" if tags else "")

    @cached_property
    def specs(self) -> dict[str, MetricSpec]:
        """The metrics that any result has a definition of, by name."""
        return {name: spec for result in self.results for name, spec in result.specs.items()}

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics on which models are ranked and tested."""
        return [name for name, spec in self.specs.items() if spec.ranked and not spec.is_success_length]

    @property
    def added_metrics(self) -> list[str]:
        """The names of the metrics beyond the default ones."""
        return [name for name in self.specs if name not in METRICS]

    @cached_property
    def entries(self) -> list[VariantResult]:
        """The results that are listed in the leaderboard."""
        return [result for result in self.results if result.is_leaderboard_entry]

    @cached_property
    def blocks(self) -> list[list[VariantResult]]:
        """The entries without the copy head, then those with it. Each block is ranked and tested separately."""
        blocks = (
            [result for result in self.entries if result.has_copy_head == has_copy_head]
            for has_copy_head in (False, True)
        )
        return [block for block in blocks if block]

    @cached_property
    def scorer_version(self) -> int:
        """The highest scorer version among all runs."""
        return max(run.record.scorer for result in self.results for run in result.runs)

    @cached_property
    def labels(self) -> dict[VariantResult, str]:
        """The display label of each result. It includes the model name if two models have the same title."""
        title_counts = Counter({result.record.model: result.record.card.title for result in self.results}.values())
        labels = {}
        for result in self.results:
            metadata, variant = result.record.card, result.record.variant
            details = [result.record.model] * (title_counts[metadata.title] > 1) + [_format_variant_name(variant)] * (
                variant.kind != "default"
            )
            label = metadata.title + (f" ({', '.join(details)})" if details else "")
            labels[result] = label + (f" [{', '.join(metadata.marks)}]" if metadata.marks else "")
        return labels


def _format_variant_name(variant: Variant) -> str:
    """Return the name of `variant`, or its complete `key=value` list if it is a `--set` variant.

    `variant.name` is a directory name, so it truncates long values and omits characters such as a slash.
    """
    changes = ",".join(f"{key}={_abbreviate_value(value)}" for key, value in sorted(variant.changes.items()))
    return changes if variant.kind == "set" and changes else variant.name


def _abbreviate_value(value: object) -> str:
    """Return `value` as text. A long one, such as a prompt, is reduced to its beginning and a digest."""
    text = str(value)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{' '.join(text.split())[:30]}...{compute_digest([text])[:6]}"


def format_name_suffix(test_dialogues: int | None, partner: Partner | None = None) -> str:
    """Return the suffix that adds `partner` and `test_dialogues` to a result name where no title states them."""
    return (f"@with={partner.name}" if partner else "") + (f"@sample={test_dialogues}" if test_dialogues else "")


def format_partner_title(partner: Partner) -> str:
    """Return the model and the name of `partner`. The name distinguishes partners that have the same model."""
    return f"{partner.settings.get('model') or partner.model} ({partner.name})"


def select_groups_on_common_dialogues(
    groups: Iterable[ResultGroup], result_names: Collection[str]
) -> list[ResultGroup]:
    """For each group path, return the group with the most dialogues that contains `result_names`.

    `groups` must be sorted by descending sample size. A baseline's result does not substitute for the output
    directory's result of the same name, unless the model is trivial.
    """

    def count_matches(group: ResultGroup) -> tuple[int, int]:
        """Return the number of `result_names` in `group`, and how many are neither from a baseline nor trivial."""
        results = [result for result in group.results if result.name in result_names]
        return len(results), sum(
            not result.from_baseline and result.record.card.group != "trivial" for result in results
        )

    groups_by_path = defaultdict(list)
    for group in groups:
        groups_by_path[group.path_components].append(group)
    return [max(matching_groups, key=count_matches) for matching_groups in groups_by_path.values()]


def get_sample_sizes(results: Iterable[VariantResult]) -> list[int | None]:
    """Return the test sample sizes of all seeds of `results` in descending order. None is the full split."""
    sizes = {run.record.test_dialogues for result in results for run in result.unrestricted_result.runs}
    return sorted(sizes, key=lambda size: -(size or np.inf))


def _restrict_run(run: Run, sample_size: int | None) -> Run:
    """Return `run` with only the scores of the test sample of `sample_size`, still indexed by dialogue position."""
    scores = run.scores.iloc[sorted(get_sample_indices(len(run.scores), sample_size))] if sample_size else run.scores
    return replace(run, scores=scores[scores["conversations"] > 0] if run.record.task == SELF_PLAY.name else scores)


def sort_by_metric(results: Iterable[VariantResult], metric: str) -> list[VariantResult]:
    """Return the `results` that have `metric`, sorted from best to worst, with ties sorted by name."""
    return sorted(
        (result for result in results if metric in result.samples),
        key=lambda result: (-result.get_signed_score(metric), result.name),
    )


def find_differing_keys(first: dict, second: dict) -> list[str]:
    """Return the keys whose values differ between `first` and `second`."""
    return [key for key in first | second if first.get(key) != second.get(key)]
