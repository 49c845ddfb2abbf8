"""Each installation method provides a working CLI, even with a user's `models/` and Hugging Face's `datasets`."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import FOLLOWS_PLUGIN, REPOSITORY_ROOT

pytestmark = pytest.mark.slow


def run_command(*arguments, cwd=None):
    """Run the command `arguments`, assert that its exit code is 0, and return its stdout."""
    process = subprocess.run([*map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    run_command("git", "clone", REPOSITORY_ROOT, directory := tmp_path_factory.mktemp("clone"))
    return directory


@pytest.fixture(scope="module")
def wheel_path(clone_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", directory, clone_directory)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    """The Python executable of a new virtual environment. Only the first installation downloads the dependencies."""
    run_command(sys.executable, "-m", "venv", directory := tmp_path_factory.mktemp("venv"))
    return directory / "bin" / "python"


def reinstall_package(interpreter, source):
    run_command(interpreter, "-m", "pip", "uninstall", "--yes", "topicbench")
    run_command(
        interpreter, "-m", "pip", "install", "--no-compile", "--constraint", REPOSITORY_ROOT / "constraints.txt", source
    )


def test_wheel_has_one_top_level_package(wheel_path):
    names = zipfile.ZipFile(wheel_path).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"bench"}


def test_wheel_contains_models_datasets_and_templates(wheel_path):
    expected = {"bench/models/topic_baselines.py", "bench/datasets/demo.py", "bench/report/html/templates/report.html"}
    expected |= {"bench/py.typed", "bench/__init__.pyi"}
    assert expected <= set(zipfile.ZipFile(wheel_path).namelist())


@pytest.mark.parametrize("method", ["wheel", "git"])
def test_cli_ignores_other_models_and_datasets_packages(interpreter, wheel_path, clone_directory, method, tmp_path):
    reinstall_package(interpreter, wheel_path if method == "wheel" else f"git+{clone_directory.as_uri()}")
    run_command(interpreter, "-m", "pip", "install", "--no-compile", "datasets")
    for name in ("models", "datasets"):
        (tmp_path / name).mkdir()
    (tmp_path / "models" / "__init__.py").write_text("raise SystemExit('the user package `models` was imported')")
    shutil.copy(FOLLOWS_PLUGIN, tmp_path / "models")
    options = ["--datasets", "demo", "--models", "sgta,petd,topic-bert,ckc", "--seeds", 1, "--device", "cpu"]
    stdout = run_command(
        interpreter.with_name("topicbench"), "run", *options, "--plugin", "models/follows.py", cwd=tmp_path
    )
    assert all(name in stdout for name in ("follows", "SGTA", "PETD", "Topic-BERT", "CKC", "copy"))
    assert (tmp_path / "results" / "quick" / "report.html").exists()


def test_cli_installed_from_checkout_runs_in_checkout(interpreter, clone_directory):
    reinstall_package(interpreter, clone_directory)
    options = ["--datasets", "demo", "--models", "pmi", "--device", "cpu"]
    assert "PMI" in run_command(interpreter, "-m", "bench", "run", *options, cwd=clone_directory)


def test_entry_point_registers_model(interpreter, wheel_path, tmp_path):
    reinstall_package(interpreter, wheel_path)
    shutil.copy(FOLLOWS_PLUGIN, tmp_path)
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "follows"\nversion = "1"\n[project.entry-points."topicbench.models"]\nfollows = "follows"\n'
    )
    run_command(interpreter, "-m", "pip", "install", tmp_path)
    (working_directory := tmp_path / "empty").mkdir()
    options = ["--datasets", "demo", "--models", "follows", "--device", "cpu"]
    assert "follows" in run_command(interpreter, "-m", "bench", "run", *options, cwd=working_directory)
