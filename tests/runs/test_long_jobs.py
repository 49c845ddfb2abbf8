"""Tests of job order, checkpoint retention, cost estimates, profiling and out-of-memory recovery."""

import json
import shutil
from concurrent.futures import Future
from itertools import groupby
from types import SimpleNamespace

import pytest
from torch import nn

import bench
from bench import BenchError
from bench.api.run import RunsFailedError
from bench.data.dataset import DataFolder
from bench.model import RunContext
from bench.registry import Registry
from bench.runs.execution.cost_estimate import IMPROVING_EPOCHS, CostEstimate, estimate_cost, report_total_cost
from bench.runs.execution.devices import MemoryRequirement
from bench.runs.execution.profiling import ProfileResult, select_profiling_subset
from bench.runs.execution.remaining_time import RemainingTimeEstimator
from bench.runs.execution.scheduler import JobQueue
from bench.runs.execution.worker_pool import WorkerPool
from bench.runs.planning.planner import Planner, limit_ablations_to_smallest_dataset
from bench.runs.planning.run_data import RunData
from bench.runs.planning.variants import VariantRequest
from bench.runs.storage.record import ResourceUsage
from bench.runs.storage.run_store import CHECKPOINT_FILE, load_runs
from bench.runs.tracking.resource_usage import count_parameters, measure_resources
from bench.runs.training import subsample_train_split
from bench.settings import PROFILES, Settings
from bench.tasks import REPLY, TOPIC
from tests.helpers import PATH_GRU_PLUGIN, run_in_process

DEMO_DATA = RunData.from_name("demo", DataFolder.find())
NO_MEMORY_REQUIREMENT = MemoryRequirement(0, 0)
ONE_SECOND_PER_EXAMPLE = ProfileResult(0, {"topic": 1.0}, 0, 1000, ResourceUsage())


def plan_jobs(output_directory, model_names=("sgta",), tasks=(TOPIC, REPLY), keep_checkpoints=False, **variant_options):
    registry = Registry()
    variants = {name: VariantRequest(registry.load_model_class(name), "cpu", **variant_options) for name in model_names}
    planner = Planner(
        registry, variants, PROFILES["cpu"], output_directory, "cpu", seed_count=2, keep_checkpoints=keep_checkpoints
    )
    return planner.plan_jobs([DEMO_DATA], (), tasks)


@pytest.fixture(scope="module")
def sgta_jobs(tmp_path_factory):
    """The jobs of `sgta` with its ablations, for two seeds and both tasks."""
    return plan_jobs(tmp_path_factory.mktemp("plan"), ablations=True)


@pytest.fixture
def out_of_memory_plugin(tmp_path):
    """A copy of `path-gru` that raises `OutOfMemoryError` for a batch of more than 20 examples."""
    gru_call = "        _, summary"
    size_check = "        if len(path) > 20:\n            raise torch.OutOfMemoryError\n"
    plugin_path = tmp_path / "out_of_memory.py"
    plugin_path.write_text(PATH_GRU_PLUGIN.read_text().replace(gru_call, size_check + gru_call))
    return plugin_path


def test_jobs_are_ordered_by_variant_type_task_and_seed(tmp_path):
    records = [job.record for job in plan_jobs(tmp_path, ["sgta", "dkrn"], ablations=True)]
    actual = [key for key, _ in groupby((record.variant.kind, record.task, record.seed) for record in records)]
    groups = [("default", "topic"), ("default", "reply"), ("ablation", "topic")]
    assert actual == [(*group, seed) for group in groups for seed in (1, 2)]


def test_only_first_seed_and_parent_runs_keep_checkpoints(sgta_jobs, tmp_path):
    def get_checkpoint_paths(jobs):
        return {"/".join(job.record.path_components[2:]) for job in jobs if job.keeps_checkpoint}

    assert get_checkpoint_paths(plan_jobs(tmp_path, tasks=[TOPIC], ablations=True)) == {"topic/sgta/default/seed-1"}
    expected = {"topic/sgta/default/seed-1", "topic/sgta/default/seed-2", "reply/sgta/default/seed-1"}
    assert get_checkpoint_paths(sgta_jobs) == expected


def test_keep_checkpoints_applies_to_every_job(sgta_jobs, tmp_path):
    jobs = plan_jobs(tmp_path, ablations=True, keep_checkpoints=True)
    assert len({job.record.path_components for job in jobs if job.keeps_checkpoint}) == len(sgta_jobs)


def test_memory_setting_applies_to_every_job_without_creating_variant(sgta_jobs, tmp_path):
    jobs = plan_jobs(tmp_path, ablations=True, changes={"micro_batch": "8"})
    expected = [(job.record.path_components, job.record.key) for job in sgta_jobs]
    assert [(job.record.path_components, job.record.key) for job in jobs] == expected
    assert {job.record.settings["micro_batch"] for job in jobs} == {8}


def test_preview_keeps_ablations_of_smallest_dataset(sgta_jobs):
    datasets = [
        SimpleNamespace(dataset=SimpleNamespace(name=name), corpus=DEMO_DATA.corpus.truncate_splits(size, 1, 1))
        for name, size in (("demo", 9), ("small", 3))
    ]
    small_jobs = [job.replace_record_fields(dataset="small") for job in sgta_jobs]
    expected = [job for job in sgta_jobs if job.record.variant.kind == "default"] + small_jobs
    assert limit_ablations_to_smallest_dataset(sgta_jobs + small_jobs, datasets) == expected


def test_time_estimate_scales_with_example_count(sgta_jobs):
    train_count, valid_count = (
        len(DEMO_DATA.get_examples(split, "target", 1, [TOPIC])) for split in ("train", "valid")
    )
    job = sgta_jobs[0].replace_record_fields(settings={"patience": 2, "batch_size": 10})
    expected = (IMPROVING_EPOCHS + 2) * (train_count + valid_count / 3)
    assert estimate_cost(job, ONE_SECOND_PER_EXAMPLE, DEMO_DATA.corpus).seconds == pytest.approx(expected)


def test_time_estimate_is_limited_by_max_steps(sgta_jobs):
    job = sgta_jobs[0].replace_record_fields(settings={"max_steps": 5, "batch_size": 10})
    assert estimate_cost(job, ONE_SECOND_PER_EXAMPLE, DEMO_DATA.corpus).seconds == 50


@pytest.fixture
def estimated_jobs(tmp_path):
    """Two seeds of `sgta`, estimated at 10 s each, and two of `dkrn`, estimated at 1000 s, by (model, seed)."""
    jobs = {(job.record.model, job.record.seed): job for job in plan_jobs(tmp_path, ["sgta", "dkrn"], [TOPIC])}
    seconds = {"sgta": 10, "dkrn": 1000}
    estimates = {job: CostEstimate(seconds[name], 0, 0, NO_MEMORY_REQUIREMENT) for (name, _), job in jobs.items()}
    return jobs, RemainingTimeEstimator(estimates)


def test_remaining_time_is_corrected_fully_for_same_model_and_partly_for_others(estimated_jobs):
    jobs, estimator = estimated_jobs
    estimator.record_duration(jobs["sgta", 1], 40)
    assert estimator.estimate_remaining_seconds([jobs["sgta", 2]], {}, 1) == 40
    assert estimator.estimate_remaining_seconds([jobs["dkrn", 1]], {}, 1) == 2000


@pytest.mark.parametrize(("elapsed", "expected"), [(0, 1000), (300, 700), (2000, 400)])
def test_remaining_time_is_that_of_longest_running_job(estimated_jobs, elapsed, expected):
    jobs, estimator = estimated_jobs
    unfinished = [jobs["sgta", 1], jobs["sgta", 2], jobs["dkrn", 1]]
    assert estimator.estimate_remaining_seconds(unfinished, {jobs["dkrn", 1]: elapsed}, 2) == expected


def test_baseline_gives_no_remaining_time_for_unprofiled_trained_model(tmp_path):
    baseline_job, trained_job, _ = plan_jobs(tmp_path, ["copy", "sgta"], [TOPIC])
    (estimator := RemainingTimeEstimator({})).record_duration(baseline_job, 2)
    assert estimator.estimate_remaining_seconds([trained_job], {}, 1) is None


def test_time_estimate_includes_encoding_of_every_example(sgta_jobs):
    measurements = ProfileResult(0, {}, 0, 0, ResourceUsage(), seconds_per_encoding=1)
    expected = sum(len(DEMO_DATA.get_examples(split, "target", 1, [TOPIC])) for split in ("train", "valid"))
    assert estimate_cost(sgta_jobs[0], measurements, DEMO_DATA.corpus).seconds == expected


def test_cluster_without_worker_is_reported_once(sgta_jobs, capsys):
    executor = SimpleNamespace(submit=lambda *arguments: Future())
    queue = JobQueue(WorkerPool(executor, 1, "id", None, lambda: False), "execute_job", sgta_jobs[:1], {})
    assert [*queue.poll_jobs(), *queue.poll_jobs()] == []
    assert capsys.readouterr().err.count("The cluster has no worker") == 1


def test_resource_usage_continues_after_failed_attempt(tmp_path):
    usage_path = tmp_path / "usage.json"
    usage_path.write_text(ResourceUsage(train_seconds=100, cpu_seconds=90, memory_mb=10**6).model_dump_json())
    with pytest.raises(MemoryError), measure_resources("cpu", usage_path):
        raise MemoryError
    with measure_resources("cpu", usage_path) as usage:
        pass
    assert (usage.attempts, usage.memory_mb) == (3, 10**6)
    assert usage.train_seconds > 100
    assert usage.cpu_seconds >= 90


def test_parameter_counts_include_components_once():
    model, topic_model = (Registry().load_model_class("copy")(Settings(), RunContext()) for _ in range(2))
    topic_model.network = nn.Linear(2, 3)
    model.context = RunContext(topic_fit=topic_model)
    model.networks = [topic_model.network, nn.Linear(4, 1).requires_grad_(False)]
    assert count_parameters(model) == (9, 14)


def test_cost_report_rejects_insufficient_disk_space(tmp_path):
    free_bytes = shutil.disk_usage(tmp_path).free
    estimates = [CostEstimate(1, free_bytes / 10, free_bytes / 4, NO_MEMORY_REQUIREMENT)] * 5
    report_total_cost(estimates, concurrency=1, output_directory=tmp_path / "new")
    with pytest.raises(BenchError, match="too small"):
        report_total_cost(estimates, concurrency=3, output_directory=tmp_path / "new")


def test_profiling_subset_includes_labeled_dialogues(tmp_path):
    def serialize_dialogue(index, topics):
        turns = [{"speaker": speaker, "text": f"tea {index} {topics}", "topics": topics} for speaker in "ab"]
        return json.dumps({"turns": turns})

    for split_index, split in enumerate(("train", "valid", "test")):
        lines = [serialize_dialogue(100 * split_index + index, ["tea"] if index > 20 else []) for index in range(25)]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    subset = select_profiling_subset(RunData.from_name(tmp_path, DataFolder.find()).corpus)
    assert sum(bool(dialogue.turns[1].labels) for dialogue in subset.valid) == 4


def test_paper_profile_raises_if_data_is_unavailable(tmp_path):
    with pytest.raises(BenchError, match="is not in the data directory"):
        run_in_process("copy", profile="paper", data_dir=tmp_path, offline=True, out=tmp_path)


def test_dry_run_prints_estimate_without_storing_runs(out_of_memory_plugin, tmp_path, capsys):
    run_in_process(None, "demo", plugins=out_of_memory_plugin, profile="cpu", dry_run=True, out=tmp_path / "out")
    assert "Time: roughly" in capsys.readouterr().err
    assert not load_runs(tmp_path / "out")


def test_run_continues_with_smaller_micro_batch_after_out_of_memory(out_of_memory_plugin, tmp_path, capfd):
    options = {"profile": "cpu", "seeds": 2, "changes": {"path-gru.epochs": 1}, "out": tmp_path / "out"}
    run_in_process(None, "demo", plugins=out_of_memory_plugin, **options)
    assert "seed 2: topic epoch 1, loss" in capfd.readouterr().err
    first_run, second_run = (run for run in load_runs(tmp_path / "out") if run.record.model == "path-gru")
    assert first_run.record.settings["micro_batch"] <= 20
    assert first_run.record.cost.attempts > 1
    assert first_run.record.cost.trainable_parameters > 0
    assert (first_run.directory / CHECKPOINT_FILE).exists()
    with pytest.raises(BenchError, match="--keep-checkpoints"):
        bench.load(second_run.directory)


def test_profiling_failure_cancels_every_seed(tmp_path, capsys):
    plugin_path = tmp_path / "failing_predict.py"
    plugin_path.write_text(
        PATH_GRU_PLUGIN.read_text().replace("    def build(", "    def predict(self, queries): 1 / 0\n\n    def build(")
    )
    with pytest.raises(RunsFailedError, match="3 of the runs failed"):
        run_in_process(None, "demo", plugins=plugin_path, profile="cpu", seeds=3, out=tmp_path)
    assert capsys.readouterr().err.count("FAILED") == 1


def test_train_subsamples_are_nested():
    quarter, half, full = (subsample_train_split(DEMO_DATA.corpus, fraction).train for fraction in (0.25, 0.5, 1))
    assert {dialogue.id for dialogue in quarter} < {dialogue.id for dialogue in half}
    assert (len(quarter), len(half)) == (75, 150)
    assert full == DEMO_DATA.corpus.train
    assert quarter != full[:75]


def test_train_subsampling_changes_only_train_fingerprint():
    quarter, full = (subsample_train_split(DEMO_DATA.corpus, fraction) for fraction in (0.25, 1))
    assert quarter.fingerprints | {"train": ""} == full.fingerprints | {"train": ""}
