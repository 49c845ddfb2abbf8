"""The commonsense graph is a model's input: it is in that model's run key, and not in the dataset's identity."""

import shutil
import tomllib

import pytest

import bench
from bench.datasets.demo import Demo
from bench.errors import BenchError
from bench.runs.storage.run_store import load_runs
from tests.helpers import get_record_mtimes, run_in_process

GRAPH_PLUGIN = """
import numpy as np
import bench

class Degree(bench.Model):
    name = "degree"

    def train(self, data):
        self.scores = np.bincount(data.graph.heads, minlength=len(data.topics))[: len(data.topics)].astype(float)

    def predict(self, queries):
        return np.tile(self.scores, (len(queries), 1))
"""


def run_demo(output_directory, models=None, **options):
    defaults = {"profile": "quick", "seeds": 1, "offline": True, "cases": False}
    return run_in_process(models, "demo", out=output_directory, data_dir=output_directory.parent, **defaults | options)


def load_records(output_directory):
    return {run.record.model: run.record for run in load_runs(output_directory)}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """Runs of a plugin that reads the graph without declaring it: on the default graph, and then on an edge list."""
    project_directory = tmp_path_factory.mktemp("graphs")
    (project_directory / "degree.py").write_text(GRAPH_PLUGIN)
    (project_directory / "edges.tsv").write_text("guitar\tmusic\n")
    run_demo(project_directory / "before", plugins=project_directory / "degree.py")
    shutil.copytree(project_directory / "before", project_directory / "after")
    run_demo(
        project_directory / "after", plugins=project_directory / "degree.py", graph=project_directory / "edges.tsv"
    )
    return project_directory


@pytest.fixture
def conceptnet_as_default_graph(monkeypatch):
    monkeypatch.setattr(Demo, "default_graph", "conceptnet")


def test_graph_change_retrains_only_models_that_read_graph(project_directory):
    old_mtimes, new_mtimes = (get_record_mtimes(project_directory / name) for name in ("before", "after"))
    assert [run for run, mtime in new_mtimes.items() if mtime != old_mtimes[run]] == ["degree/default/seed-1"]


def test_graph_change_preserves_dataset_fingerprint(project_directory):
    records = [record for name in ("before", "after") for record in load_records(project_directory / name).values()]
    assert len({record.data.fingerprint for record in records}) == 1


def test_leaderboard_names_graph_only_for_models_that_read_it(project_directory):
    lines = (project_directory / "after" / "leaderboard.md").read_text(encoding="utf-8").splitlines()
    assert {line.split("|")[1].strip() for line in lines if "edges.tsv graph" in line} == {"degree"}


def test_repeat_file_has_relative_graph_path(project_directory):
    steps = tomllib.loads((project_directory / "after" / "repeat.toml").read_text(encoding="utf-8"))["run"]
    assert steps[-1]["graph"] == ["../edges.tsv"]


def test_check_rejects_runs_with_different_graphs(project_directory):
    result = bench.check(project_directory / "after", project_directory / "before")
    assert result.code == 2
    assert "--graph" in result.messages[0]


def test_model_without_graph_runs_when_graph_is_unavailable(conceptnet_as_default_graph, tmp_path):
    run_demo(tmp_path / "out", "copy")
    assert load_records(tmp_path / "out")["copy"].graph is None


@pytest.mark.parametrize("model_name", ["ckc", "eccf", "ranker"])
def test_unavailable_graph_raises_for_models_that_read_it(conceptnet_as_default_graph, tmp_path, model_name):
    with pytest.raises(BenchError, match=f"{model_name} reads a commonsense graph.*--graph.*conceptnet-subset"):
        run_demo(tmp_path / "out", model_name)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("hownet", "no edges in the language of demo.*conceptnet-subset"),
        ("hownett", "Did you mean 'hownet'"),
        ("missing/edges.tsv", "is not a file"),
    ],
)
def test_invalid_graph_is_rejected(tmp_path, graph, message):
    with pytest.raises(BenchError, match=message):
        run_demo(tmp_path / "out", "ckc", graph=graph)


def test_dataset_selects_first_graph_of_its_language(project_directory):
    assert (
        bench.describe("demo", graph=["hownet", project_directory / "edges.tsv"]).attrs["Graph"].startswith("edges.tsv")
    )


def test_describe_reports_missing_default_graph(conceptnet_as_default_graph, tmp_path):
    assert "--graph conceptnet" in bench.describe("demo", data_dir=tmp_path, offline=True).attrs["Graph"]
