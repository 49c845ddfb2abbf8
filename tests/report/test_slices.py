import bz2

import pytest

from bench.report.analysis.slices import (
    LABEL_FEATURES_MISSING_REASON,
    RANKS_MISSING_REASON,
    RANKS_NOT_STORED_REASON,
    compute_slice_metrics,
)
from bench.report.results.loader import load_result_groups
from bench.runs.storage.run_store import OUTPUTS_FILE, save_record
from tests.report.factories import make_train_subset_fields
from tests.report.output_factories import TOPICS, save_runs_with_outputs

TEA_ONLY_PROBABILITIES = {"tea": 1, "bees": 0, "moon": 0}


def load_slice_metrics(output_directory, result_name="a", baselines=()):
    (group,) = load_result_groups(output_directory, baselines)
    metrics_by_result = compute_slice_metrics(group, group.results)
    return next(metrics for result, metrics in metrics_by_result.items() if result.name == result_name)


def summarize_slices(slice_metrics, metric="hit@1"):
    """Return the label count and the mean of `metric` for each slice, by slice name."""
    return {
        label_slice.name: (slice_metrics.label_counts[label_slice], samples[metric].mean)
        for label_slice, samples in slice_metrics.samples.items()
    }


def get_label_attributes_path(output_directory):
    (path,) = output_directory.glob("runs/toy/labels-*")
    return path


@pytest.mark.parametrize(("result_name", "fields"), [("a", {}), ("a/train=0.25", make_train_subset_fields(0.25))])
def test_slices_have_expected_label_counts_and_means(tmp_path, result_name, fields):
    save_runs_with_outputs(tmp_path, "a", TEA_ONLY_PROBABILITIES, **fields)
    slice_metrics = load_slice_metrics(tmp_path, result_name)
    one_third = pytest.approx(1 / 3)
    assert summarize_slices(slice_metrics) == {
        "all": (180, one_third),
        "target": (60, 0),
        "outside-target": (120, 0.5),
        "path": (60, 1),
        "new": (60, 0),
        "never": (60, 0),
        "rarely": (60, 0),
        "often": (60, 1),
        "early": (60, 1),
        "late": (120, 0),
        "seen-user": (60, one_third),
        "unseen-user": (120, one_third),
    }
    assert summarize_slices(slice_metrics, "mrr")["late"] == (120, 0.25)


def test_label_attributes_file_contains_no_topic_names(tmp_path):
    save_runs_with_outputs(tmp_path, "a", TEA_ONLY_PROBABILITIES, [1])
    content = bz2.decompress(get_label_attributes_path(tmp_path).read_bytes())
    assert not any(f'"{topic}"'.encode() in content for topic in TOPICS)


@pytest.mark.parametrize("reason", [RANKS_NOT_STORED_REASON, RANKS_MISSING_REASON, LABEL_FEATURES_MISSING_REASON])
def test_target_slices_fall_back_to_dialogue_sums(tmp_path, reason):
    run, *_ = save_runs_with_outputs(tmp_path, "a", {"tea": 0.7, "bees": 0.5, "moon": 0.2})
    all_slices = summarize_slices(load_slice_metrics(tmp_path))
    if reason == LABEL_FEATURES_MISSING_REASON:
        get_label_attributes_path(tmp_path).write_bytes(b"truncated")
    else:
        (run.directory / OUTPUTS_FILE).write_bytes(b"truncated")
    if reason == RANKS_NOT_STORED_REASON:
        save_record(run.directory, run.record.model_copy(update={"answers_sha256": ""}))
    slice_metrics = load_slice_metrics(tmp_path)
    assert slice_metrics.missing_reason == reason
    assert summarize_slices(slice_metrics) == {name: all_slices[name] for name in ("all", "target", "outside-target")}


@pytest.mark.parametrize("incomplete_directory", ["out", "baseline"])
def test_label_attributes_load_from_either_directory(tmp_path, incomplete_directory):
    save_runs_with_outputs(tmp_path / "out", "a", TEA_ONLY_PROBABILITIES, [1])
    save_runs_with_outputs(tmp_path / "baseline", "b", TEA_ONLY_PROBABILITIES, [1])
    get_label_attributes_path(tmp_path / incomplete_directory).unlink()
    for result_name in ("a", "b"):
        slice_metrics = load_slice_metrics(tmp_path / "out", result_name, [tmp_path / "baseline"])
        assert summarize_slices(slice_metrics)["early"] == (60, 1)
