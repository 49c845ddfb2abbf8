import shutil

import pytest

from tests.helpers import run_in_process


@pytest.fixture(scope="session")
def demo_runs(tmp_path_factory):
    """An output directory with the trivial baselines' topic and reply runs on `demo`. It must not be modified."""
    directory = tmp_path_factory.mktemp("demo-runs")
    run_in_process("copy", "demo", tasks="topic,reply", profile="cpu", out=directory)
    return directory


@pytest.fixture
def output_directory(demo_runs, tmp_path):
    return shutil.copytree(demo_runs, tmp_path / "out")


@pytest.fixture
def committed_directory(demo_runs, tmp_path):
    """A copy of `demo_runs` with only the files that a repository has."""
    ignore = shutil.ignore_patterns("predictions.jsonl", "checkpoint.zip", "cases.json", "report.html")
    return shutil.copytree(demo_runs, tmp_path / "committed", ignore=ignore)
