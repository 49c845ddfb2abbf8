"""Execute the code examples in the documentation of `check`."""

import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from bench.cli.main import app
from bench.report.writer import write_tables
from tests.docs.code_blocks import read_code_blocks
from tests.helpers import FOLLOWS_PLUGIN, REPOSITORY_ROOT, run_cli
from tests.report.factories import save_runs


def read_sources(language):
    return [
        block.source for block in read_code_blocks(REPOSITORY_ROOT / "docs/checking.md") if block.language == language
    ]


def invoke_command(command_line):
    return CliRunner().invoke(app, shlex.split(command_line.removeprefix("python -m bench")), catch_exceptions=False)


def test_check_examples_detect_changed_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (command_line,), (code,) = read_sources("sh"), read_sources("python")
    baseline, output_directory = tmp_path / "baseline", tmp_path / "out"
    for directory in (baseline, output_directory):
        save_runs(directory, "mine", 0.4)
        write_tables(directory)
    assert invoke_command(command_line).exit_code == 0
    exec(code, {})
    save_runs(output_directory, "mine", 0.8)
    write_tables(output_directory)
    assert invoke_command(command_line).exit_code == 1
    with pytest.raises(AssertionError, match="may be a leak"):
        exec(code, {})


@pytest.mark.slow
def test_ci_workflow_example_detects_regression(tmp_path):
    (workflow,) = read_sources("yaml")
    run_arguments, check_arguments = map(shlex.split, re.findall("run: python -m bench (.*)", workflow))
    source = FOLLOWS_PLUGIN.read_text().replace('"follows"', '"mine"')
    (tmp_path / "mine.py").write_text(source)
    assert run_cli(*run_arguments, "--jobs", 1, cwd=tmp_path).returncode == 0
    ignored_files = shutil.ignore_patterns("checkpoint.zip", "predictions.jsonl", "cases.json")
    shutil.copytree(tmp_path / "out", tmp_path / "baseline", ignore=ignored_files)
    assert run_cli(*check_arguments, cwd=tmp_path).returncode == 0
    (tmp_path / "mine.py").write_text(source.replace("return np.stack", "return -np.stack"))
    assert run_cli(*run_arguments, "--jobs", 1, cwd=tmp_path).returncode == 0
    process = run_cli(*check_arguments, cwd=tmp_path)
    assert process.returncode == 1
    assert "mine/default, hit@1" in process.stdout
