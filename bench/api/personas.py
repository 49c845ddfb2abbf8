"""`bench personas`: evaluation of stored persona selections against user-supplied labels."""

from pathlib import Path

import pandas as pd

from bench.errors import BenchError
from bench.report.results.groups import format_name_suffix
from bench.runs.storage.predictions import format_count_with_examples, read_predictions
from bench.runs.storage.run_store import PREDICTIONS_FILE, load_runs
from bench.scoring.metrics import METRICS
from bench.scoring.topics import count_persona_matches
from bench.tasks import TOPIC

KEY_COLUMNS = ["dataset", "track", "model", "variant"]


def score_personas(out: str | Path, labels: str | Path, *, dataset: str | None = None) -> pd.DataFrame:
    """Score the persona selections of the topic runs in `out` against `labels`.

    A run on a test sample is scored on the labelled queries in that sample, and its variant name gets a suffix.

    Args:
        out: The output directory that contains the runs.
        labels: A JSON Lines file of `{"id": query id, "personas": [zero-based indices into the query's personas]}`.
        dataset: The name of the dataset that `labels` refers to. Required if `out` has runs on several datasets.

    Returns:
        A row per `dataset`, `track`, `model` and `variant`, with `precision`, `recall` and `f1` over the labelled
        queries, averaged over seeds.
    """
    label_lines = read_predictions(Path(labels))
    if not label_lines or any(line.personas is None for line in label_lines.values()):
        raise BenchError(f"--labels {labels} needs 'id' and 'personas' on every line, and at least one line.")
    runs = [
        run for run in load_runs(Path(out)) if run.record.task == TOPIC.name and dataset in (None, run.record.dataset)
    ]
    if len(dataset_names := sorted({run.record.dataset for run in runs})) > 1:
        raise BenchError(f"{out} has runs on {' and '.join(dataset_names)}. Select the labels' dataset with --dataset.")
    rows = []
    for run in runs:
        predictions = (
            read_predictions(run.directory / PREDICTIONS_FILE) if (run.directory / PREDICTIONS_FILE).exists() else {}
        )
        if any(line.personas is not None for line in predictions.values()):
            record, matched_labels = (
                run.record,
                {query_id: line for query_id, line in label_lines.items() if query_id in predictions},
            )
            if not record.test_dialogues and (
                unknown_ids := [query_id for query_id in label_lines if query_id not in matched_labels]
            ):
                raise BenchError(
                    f"--labels {labels} has {format_count_with_examples(unknown_ids, 'id')}, "
                    "which no topic query of the test split has."
                )
            if not matched_labels:
                continue
            sums = pd.DataFrame(
                count_persona_matches(predictions[query_id].personas or (), line.personas or ())
                for query_id, line in matched_labels.items()
            )
            metric_values = {
                name: METRICS[f"persona_{name}"].compute_ratio(sums, {}) for name in ("precision", "recall", "f1")
            }
            variant = record.variant.name + format_name_suffix(record.test_dialogues)
            rows.append(
                dict(zip(KEY_COLUMNS, (record.dataset, record.track, record.model, variant), strict=True))
                | metric_values
            )
    if not rows:
        raise BenchError(
            f"{out} has no persona predictions for the queries in {labels}. Run a model that selects personas first."
        )
    return pd.DataFrame(rows).groupby(KEY_COLUMNS, as_index=False).mean()
