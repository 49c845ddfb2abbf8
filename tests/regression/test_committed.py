"""The committed tables match their run records, and the manual lists every missing reference run."""

import shutil

import pytest

import bench
from bench.registry import Registry
from bench.report.builder import compute_results
from bench.report.results.added_metrics import list_runs
from bench.runs.planning.run_data import RunData
from bench.runs.planning.variants import TuningResultFile
from bench.runs.storage import model_outputs
from bench.runs.storage.run_store import load_record, load_run, load_runs, save_record, save_run
from benchmarks.reference import LEARNING_RATE_KEYS, TRIAL_COUNT
from benchmarks.reference_plan import (
    REFERENCE_DIRECTORY,
    RESULTS_DIRECTORY,
    list_official_experiments,
    list_planned_runs,
)
from tests.helpers import run_in_process
from tests.regression.publishing import iter_validation_errors
from tests.regression.readme import GENERATED_BLOCK_PATTERN, RENDERERS_BY_PATH, compute_reference_results

PUBLISHED_DIRECTORIES = [
    REFERENCE_DIRECTORY,
    *(path.parent for path in REFERENCE_DIRECTORY.glob("paper/runs")),
    *sorted(path.parent for path in RESULTS_DIRECTORY.glob("contributed/*/runs")),
]


@pytest.mark.parametrize("directory", PUBLISHED_DIRECTORIES, ids=lambda directory: directory.name)
def test_published_results_pass_validation(directory, monkeypatch):
    def compute_cached_results(path, baselines):
        return compute_reference_results() if path == REFERENCE_DIRECTORY else compute_results(path, baselines)

    monkeypatch.setattr("bench.report.regression.check.compute_results", compute_cached_results)
    # The slice tables and the validation both read every run's ranks.
    load_matrix, matrices = model_outputs.load_rank_matrix, {}
    monkeypatch.setattr(
        model_outputs,
        "load_rank_matrix",
        lambda run: matrices.get(run.directory) or matrices.setdefault(run.directory, load_matrix(run)),
    )
    earlier_directories = PUBLISHED_DIRECTORIES[: PUBLISHED_DIRECTORIES.index(directory)]
    assert list(iter_validation_errors(directory, earlier_directories)) == []


@pytest.fixture(scope="module")
def reference_records():
    return [run.record for run in list_runs([section.group for section in compute_reference_results().sections])]


def test_reference_runs_on_official_splits_are_planned(reference_records):
    registry = Registry()
    experiments = list_official_experiments(registry)
    planned_paths = {path for experiment in experiments for path in list_planned_runs(registry, experiment)}
    official_paths = {record.path_components for record in reference_records if not record.dataset.endswith("-mini")}
    assert official_paths
    assert official_paths <= planned_paths


def test_reference_runs_use_learning_rate_tuned_on_same_dataset(reference_records):
    registry = Registry()
    tuning_results = {
        path.parent.name: TuningResultFile.from_file(path, "cpu").models
        for path in REFERENCE_DIRECTORY.glob("tuning/*/tuned.json")
    }
    for record in reference_records:
        model_class = registry.load_model_class(record.model)
        if LEARNING_RATE_KEYS.get(model_class.tasks[0]) in model_class.search:
            tuning_result = tuning_results[record.dataset][record.model]
            assert tuning_result.trials == TRIAL_COUNT, record.path_components
            assert tuning_result.settings.items() <= record.settings.items(), record.path_components


@pytest.mark.parametrize("path", RENDERERS_BY_PATH, ids=lambda path: path.name)
def test_generated_documentation_matches_reference_runs(path):
    actual = GENERATED_BLOCK_PATTERN.findall(path.read_text(encoding="utf-8"))
    assert actual == [RENDERERS_BY_PATH[path]()], "run ./run_all.sh accept"


class TestContributionValidation:
    RUN_PATH = "runs/demo/target/topic/copy/default/seed-1"

    @pytest.fixture(scope="class")
    @classmethod
    def valid_directory(cls, tmp_path_factory):
        directory = tmp_path_factory.mktemp("contributed")
        run_in_process("copy", "demo", profile="cpu", out=directory, cases=False)
        for run in load_runs(directory):
            save_record(run.directory, run.record.model_copy(update={"commit": "0123456789ab"}))
            for name in ("predictions.jsonl", "checkpoint.zip"):
                (run.directory / name).unlink()
        bench.write_report(directory, cases=False)
        return directory

    @pytest.fixture
    def output_directory(self, valid_directory, tmp_path):
        return shutil.copytree(valid_directory, tmp_path / "output")

    def test_validation_accepts_valid_directory(self, valid_directory):
        assert list(iter_validation_errors(valid_directory, synthetic=True)) == []

    def test_validation_rejects_synthetic_data(self, valid_directory):
        assert "synthetic" in next(iter_validation_errors(valid_directory))

    def test_validation_rejects_edited_scores_despite_matching_tables(self, output_directory):
        run = load_run(output_directory / self.RUN_PATH)
        save_run(output_directory, run.record, run.scores.assign(**{"hit@1": run.scores["labels"]}))
        bench.write_report(output_directory, cases=False)
        actual = [error.partition(": ")[2] for error in iter_validation_errors(output_directory, synthetic=True)]
        assert actual == ["the Hit@k scores do not match the stored ranks."]

    def test_validation_reports_every_violation(self, valid_directory, output_directory):
        for run in load_runs(output_directory):
            data = run.record.data.model_copy(update={"fingerprint": "other"})
            save_record(run.directory, run.record.model_copy(update={"commit": "0123456789ab-dirty", "data": data}))
        (output_directory / self.RUN_PATH / "predictions.jsonl").write_text("")
        bench.write_report(output_directory, cases=False)
        errors = "\n".join(iter_validation_errors(output_directory, [valid_directory], synthetic=True))
        assert "dataset text" in errors
        assert "different data fingerprints" in errors
        assert "uncommitted changes" in errors


@pytest.mark.real_data
@pytest.mark.parametrize("dataset", ["tgredial-mini", "personachat-mini", "durecdial-mini"])
def test_reference_runs_match_current_data_and_graph(dataset, data_directory):
    data = RunData.from_name(dataset, data_directory)
    record = load_record(REFERENCE_DIRECTORY / "runs" / dataset / data.resolve_track(None) / "topic/ckc/default/seed-1")
    assert record.data.fingerprint == data.corpus.fingerprint
    assert record.graph.fingerprint == data.graph.fingerprint
