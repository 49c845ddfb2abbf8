"""Tests of `--config` files, and of the `repeat.toml` that reproduces an output directory."""

import re
import shutil
import tomllib
from typing import get_type_hints

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import bench
from bench import BenchError
from bench.api.experiment_config import REPEAT_FILE_NAME, read_steps
from bench.cli.main import app
from bench.runs.storage.run_store import load_runs
from tests.helpers import PATH_GRU_PLUGIN, REPOSITORY_ROOT, read_output_files, run_in_process, use_in_process_worker


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The output of the example config in docs/commands.md with CLI overrides, and then of a second command."""
    directory = tmp_path_factory.mktemp("experiment")
    (example,) = re.findall(
        r"```toml\n(.*?)```", (REPOSITORY_ROOT / "docs" / "commands.md").read_text(), flags=re.DOTALL
    )
    config_path = directory / "experiment.toml"
    config_path.write_text(example, encoding="utf-8-sig", newline="\r\n")
    shutil.copy(PATH_GRU_PLUGIN, directory)
    arguments = ["run", "--config", str(config_path), "--seeds", "1", "--no-ablations", "--set", "path-gru.max_steps=5"]
    arguments += ["--device", "cpu", "--jobs", "1", "--tensorboard"]
    with use_in_process_worker():
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    run_in_process("copy", "demo", tracks="no-target", out=directory / "results" / "narrow")
    return directory / "results" / "narrow"


@pytest.fixture(scope="module")
def path_gru_record(output_directory):
    (record,) = (run.record for run in load_runs(output_directory) if run.record.model == "path-gru")
    return record


def test_cli_options_override_config_file(path_gru_record):
    assert path_gru_record.variant.changes == {"width": 32, "max_steps": 5}
    assert path_gru_record.profile == "quick"


def test_tensorboard_events_match_learning_curve(output_directory, path_gru_record):
    events = EventAccumulator(str(output_directory.joinpath("tensorboard", *path_gru_record.path_components))).Reload()
    expected = [epoch.loss for epoch in path_gru_record.curve]
    assert [event.value for event in events.Scalars("topic/loss")] == pytest.approx(expected)


def test_repeat_file_lists_each_command_with_relative_paths(output_directory):
    repeat_text = (output_directory / REPEAT_FILE_NAME).read_text()
    assert len(tomllib.loads(repeat_text)["run"]) == 2
    assert str(output_directory.parents[1]) not in repeat_text


def test_repeat_file_reproduces_output_directory(output_directory):
    repeated_directory = output_directory.with_name("repeated")
    run_in_process(config=output_directory / REPEAT_FILE_NAME, out=repeated_directory)
    assert read_output_files(repeated_directory) == read_output_files(output_directory)
    assert (repeated_directory / REPEAT_FILE_NAME).read_text() == (output_directory / REPEAT_FILE_NAME).read_text()


def test_steps_inherit_top_level_options(tmp_path):
    config_path = tmp_path / "steps.toml"
    config_path.write_text(
        'all = true\nfirst-seed = 2\nset."*.width" = 8\n[[run]]\nset.sgta.dropout = 0\n[[run]]\nfirst_seed = 3'
    )
    assert read_steps(config_path, get_type_hints(bench.run)) == [
        {"everything": True, "first_seed": 2, "changes": {"*.width": 8, "sgta.dropout": 0}},
        {"everything": True, "first_seed": 3, "changes": {"*.width": 8}},
    ]


@pytest.mark.parametrize(
    ("config_text", "message"),
    [
        ("seeds = 1\nprofile = quick", "not TOML.*line 2"),
        ("seed = 3", "Did you mean 'seeds'"),
        ('seeds = "many"', "seeds cannot be 'many'"),
        ('ablations = "no"', "ablations cannot be 'no'"),
        ("[set]\nsgta.width = 8\nseeds = 2", "'seeds' under .set. names no model"),
        ("[sweep]\nsgta.width = 8", "sweep cannot be"),
        ("run = 3", r"header \[\[run\]\]"),
    ],
)
def test_invalid_config_error_names_file_and_cause(tmp_path, config_text, message):
    config_path = tmp_path / "invalid.toml"
    config_path.write_text(config_text)
    with pytest.raises(BenchError, match=f"invalid.toml.*{message}"):
        bench.run(config=config_path)
