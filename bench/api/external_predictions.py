"""`bench export` and `bench score`: evaluation of an external system's predictions."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from bench.api.report import add_metrics_and_report
from bench.api.submission import Submission, get_id_prefix, read_submission
from bench.arguments import Fields, Names, parse_choices, parse_names, require_positive_options
from bench.console import console
from bench.data.corpus import SPLITS
from bench.data.dataset import DataFolder
from bench.data.examples import Example
from bench.data.exported_ids import hash_dialogue_text, insert_content_hash
from bench.data.frames import DatasetSource
from bench.data.load import is_built_in
from bench.errors import BenchError
from bench.generated_files import write_exported_files
from bench.metadata import ModelMetadata
from bench.metrics.request import MetricRequest, Metrics
from bench.registry import Registry, make_directory_name, scan_builtin_entries
from bench.report.results.example_store import EXAMPLE_STORE_FILENAME, write_example_store
from bench.report.results.selection import list_directories
from bench.report.writer import Results
from bench.runs.planning.job import assign_run_key
from bench.runs.planning.run_data import RunData, open_dataset
from bench.runs.storage.model_outputs import save_outputs
from bench.runs.storage.output_directory import archive_conflicting_runs, lock_output_directory, validate_comparability
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import save_run
from bench.scoring.metrics import CUTOFFS, METRICS
from bench.settings import Settings
from bench.tasks import TASKS, TURN_TASKS


def export(
    dataset: DatasetSource,
    out: str | Path | None = None,
    *,
    track: str | None = None,
    split: str = "test",
    test_dialogues: int | None = None,
    profile: str | None = None,
    speaker: str | None = None,
    fields: Fields = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> pd.DataFrame:
    """Export the queries of a split for an external system.

    Args:
        dataset: A dataset name, or the path or frame of a user dataset.
        out: The JSON Lines file to write. The topic list is written to the same path with the suffix `.topics.txt`.
            If None, no file is written. An existing file is replaced only if it is an unmodified export.
        track: `target` or `no-target`. Defaults to the dataset's headline track.
        split: `train`, `valid` or `test`. Queries of `train` and `valid` include `labels` and `reference`.
        test_dialogues: The size of a fixed sample of the test dialogues. Defaults to all dialogues.
        profile: `quick` selects the subset of the data that a `quick` run uses. Defaults to the full data.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        plugins: Python files that define additional models or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        A row per query, in dialogue and turn order.
    """
    (split,) = parse_choices("split", [split], SPLITS)
    require_positive_options(test_dialogues=test_dialogues)
    if test_dialogues and split != "test":
        raise BenchError(f"--test-dialogues samples the test split. Omit it to export the {split} split.")
    data = open_dataset(
        dataset, profile, speaker, fields, Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
    )
    track, topics = data.resolve_track(track), data.corpus.topics
    examples = data.get_examples(split, track, Settings().history, TURN_TASKS, data.get_sample_size(test_dialogues))
    prefix = get_id_prefix(data, track, split)
    query_ids = [example.query.id for example in examples]
    if data.origin or not is_built_in(data.dataset):  # A user's dialogues may be edited or reordered before scoring.
        hashes = [hash_dialogue_text(dialogue) for dialogue in data.corpus.split(split)]
        query_ids = [insert_content_hash(example.query.id, hashes[example.dialogue]) for example in examples]
    rows = [
        _serialize_example(example, prefix + query_id, topics, include_ground_truth=split != "test")
        for example, query_id in zip(examples, query_ids, strict=True)
    ]
    if out is not None:
        write_exported_files(
            {
                Path(out): "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
                Path(out).with_suffix(".topics.txt"): "".join(f"{topic}\n" for topic in topics),
            }
        )
    return pd.DataFrame(rows)


def score(
    files: Names | pd.DataFrame | Sequence[str | Path | pd.DataFrame],
    dataset: DatasetSource,
    name: str,
    out: str | Path,
    *,
    track: str | None = None,
    deterministic: bool = False,
    metrics: Metrics = None,
    changes: Mapping[str, Any] | None = None,
    test_dialogues: int | None = None,
    baselines: Names = None,
    profile: str | None = None,
    speaker: str | None = None,
    fields: Fields = None,
    plugins: Names = None,
    data_dir: str | Path | None = None,
    offline: bool = False,
) -> Results:
    """Score an external system's test predictions, and store them as runs tagged `unverified`.

    Nothing is stored unless every file is valid.

    Args:
        files: JSON Lines files or DataFrames, one per seed. A line or row has `id`, and `topics`, `reply` or both.
        dataset: A dataset name, or the path or frame of a user dataset.
        name: The system's display name, which may be any printable text except a built-in model's name.
        out: The output directory.
        track: `target` or `no-target`. Defaults to the dataset's headline track.
        deterministic: Whether the system has no randomness. `files` must then be a single file.
        metrics: Additional metrics, as names or `Metric` classes.
        changes: `--set`: the settings of the metrics, such as `{"llm-judge.model": "NAME"}`.
        test_dialogues: The sample size that was passed to `export`, if any.
        baselines: Other output directories whose runs are included. Defaults to those recorded in `out`.
        profile: `quick` selects the subset of the data that a `quick` run uses. Defaults to the full data.
        speaker: In a user dataset, the only speaker whose turns are scored.
        fields: `--field`: in a user dataset, the path of each field, as a mapping or as `NAME=PATH` strings.
        plugins: Python files that define additional models or datasets.
        data_dir: The data directory. Defaults to `BENCH_DATA`, or else the user's data directory.
        offline: Whether to forbid dataset downloads.

    Returns:
        The results of all runs in `out`, with the frames `scores`, `significance` and `reliance`.
    """
    sources, output_directory, baseline_directories = (
        [files] if isinstance(files, pd.DataFrame) else parse_names(files),
        Path(out),
        [Path(baseline) for baseline in parse_names(baselines)],
    )
    if (model_name := make_directory_name(name := " ".join(name.split()))) in scan_builtin_entries("models"):
        raise BenchError(f"--name '{name}' is a built-in model's name. Use a different name.")
    require_positive_options(test_dialogues=test_dialogues)
    if not sources or (deterministic and len(sources) > 1):
        raise BenchError(
            f"Received {len(sources)} prediction files. Pass one file per seed, or exactly one with --deterministic."
        )
    registry, data_directory = Registry(parse_names(plugins)), DataFolder.find(data_dir, offline)
    metric_request = MetricRequest(metrics, list_directories(out, baselines), registry, changes, data_directory)
    data = open_dataset(dataset, profile, speaker, fields, registry, data_directory)
    track, corpus, sample_size = data.resolve_track(track), data.corpus, data.get_sample_size(test_dialogues)
    examples = data.get_examples("test", track, 1, TURN_TASKS, sample_size)
    submissions = [_read_source(source, data, track, examples) for source in sources]
    seed_outputs, ranking_depth = (
        [submission.outputs for submission in submissions],
        min(submission.ranking_depth for submission in submissions),
    )
    if len({tuple(outputs_by_task) for outputs_by_task in seed_outputs}) > 1:
        raise BenchError("The files are seeds of one system, so all must have 'topics', or 'reply', or both.")
    digests = [hashlib.sha256(repr(outputs_by_task).encode()).hexdigest() for outputs_by_task in seed_outputs]
    if len(set(digests)) < len(digests):
        raise BenchError(
            "Two files have identical predictions, so they are not two seeds. Pass one file with --deterministic."
        )
    if unavailable_metrics := _list_unavailable_metrics(ranking_depth):
        console.print(
            f"The rankings have {ranking_depth} topic(s), so the row has no {', '.join(unavailable_metrics)}. "
            "Give at least 5."
        )

    metadata = ModelMetadata(title=name, group="user", deterministic=deterministic, marks=["unverified"])
    common_fields = {
        "dataset": data.dataset.name,
        "track": track,
        "model": model_name,
        "card": metadata,
        "data": data.metadata,
    }
    common_fields |= {"key": "", "profile": "outside", "weights": None, "test_dialogues": sample_size}
    common_fields["ranking_depth"] = ranking_depth if ranking_depth < math.inf else None
    runs = [
        (
            assign_run_key(
                RunRecord.model_validate(
                    common_fields | {"task": task_name, "seed": seed, "scorer": TASKS[task_name].scorer_version}
                ),
                digests,
                deterministic,
            ),
            outputs,
        )
        for seed, outputs_by_task in enumerate(seed_outputs, 1)
        for task_name, outputs in outputs_by_task.items()
    ]
    with lock_output_directory(output_directory):
        validate_comparability(output_directory, baseline_directories, [record for record, _ in runs])
        archive_conflicting_runs(output_directory, [record for record, _ in runs])
        for record, outputs in runs:
            task_examples = list(filter(TASKS[record.task].example_filter, examples))
            scores, totals = TASKS[record.task].compute_scores(corpus, corpus.test, task_examples, outputs)
            saved_record = save_outputs(
                output_directory, record.model_copy(update={"totals": totals}), corpus, task_examples, outputs
            )
            save_run(output_directory, saved_record, scores.drop(columns=unavailable_metrics, errors="ignore"))
        has_cases = any(output_directory.glob(f"runs/*/*/{EXAMPLE_STORE_FILENAME}"))
        write_example_store(output_directory, data.dataset.name, track, corpus)  # Rating sheets show its dialogues.
        metric_request.corpus_finder.corpora.append(corpus)
        return add_metrics_and_report(metric_request, output_directory, baseline_directories, has_cases)


def _read_source(
    source: str | Path | pd.DataFrame, data: RunData, track: str, examples: Sequence[Example]
) -> Submission:
    """Return the validated predictions in `source`. A frame is read as the JSON Lines that it serializes to."""
    if not isinstance(source, pd.DataFrame):
        return read_submission(Path(source), data, track, examples)
    if not source.columns.is_unique:
        raise BenchError(
            f"The DataFrame has the column '{source.columns[source.columns.duplicated()][0]}' twice. Drop one."
        )
    with TemporaryDirectory() as directory:
        frame = source.reset_index() if "id" in source.index.names and "id" not in source else source
        frame.to_json(path := Path(directory, "frame.jsonl"), orient="records", lines=True, default_handler=str)
        try:
            return read_submission(path, data, track, examples)
        except BenchError as error:
            raise BenchError(
                str(error).replace(f"{path}, line", f"{path}, row").replace(str(path), "The DataFrame")
            ) from None


def _serialize_example(
    example: Example, exported_id: str, topics: Sequence[str], include_ground_truth: bool
) -> dict[str, Any]:
    """Return the exported JSON object of `example`. `include_ground_truth` adds `labels` and `reference`."""

    def get_topic_names(topic_indices: Sequence[int]) -> list[str]:
        return [topics[index] for index in topic_indices if index >= 0]

    query = example.query
    row = {
        "id": exported_id,
        "tasks": [task.name for task in TURN_TASKS if task.example_filter(example)],
        "speaker": query.speaker,
        "turns": [
            {"speaker": utterance.speaker, "text": utterance.text, "topics": get_topic_names(utterance.topics)}
            for utterance in query.history
        ],
        "path": get_topic_names(query.path),
        "turn_topics": [get_topic_names(topic_indices) for topic_indices in query.turn_topics],
        "rejected": get_topic_names(query.rejected),
        "personas": list(query.personas),
        "user": query.user,
        "target": get_topic_names(query.target),
    }
    return row | (
        {"labels": get_topic_names(example.labels), "reference": example.reply} if include_ground_truth else {}
    )


def _list_unavailable_metrics(ranking_depth: float) -> list[str]:
    """Return the Hit@k metrics with k above `ranking_depth`, and `mrr` if there are any.

    Such a Hit@k would only repeat the value of a lower cutoff.
    """
    hit_metrics = [
        metric
        for metric in METRICS
        for cutoff in CUTOFFS
        if cutoff > ranking_depth and metric.endswith(f"hit@{cutoff}")
    ]
    return [*hit_metrics, "mrr"] if hit_metrics else []
