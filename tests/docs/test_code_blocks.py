"""Every code block of the manual runs, or says why not. The tutorial notebook runs too."""

import os
import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
from typer.main import get_command

from bench.cli.main import app
from tests.docs.code_blocks import PAGES, read_code_blocks
from tests.helpers import REPOSITORY_ROOT

RUNNABLE_PAGES = [page for page in PAGES if any(block.is_runnable for block in read_code_blocks(page))]


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "results").mkdir()
    for path in ("examples", "results/reference"):
        (tmp_path / path).symlink_to(REPOSITORY_ROOT / path)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_block_is_runnable_or_marked(page):
    blocks = read_code_blocks(page)
    assert 2 * len(blocks) == page.read_text(encoding="utf-8").count("```")
    for block in blocks:
        if match := re.fullmatch(r"run by (\S+)", block.comment):
            assert (REPOSITORY_ROOT / match[1]).is_file()
        elif match := re.fullmatch(r"source: (\S+)", block.comment):
            assert block.source == (REPOSITORY_ROOT / match[1]).read_text(encoding="utf-8")
        elif not (block.is_runnable or block.language == "text"):
            assert re.match(r"(not run|file): \S", block.comment), block.source


def test_every_documented_command_parses():
    sources = [block.source for page in PAGES for block in read_code_blocks(page) if block.language == "sh"]
    command_lines = re.findall(r"python -m bench (.*)", "\n".join(sources).replace("\\\n", ""))
    assert command_lines
    commands = get_command(app).commands
    for name, *arguments in (shlex.split(line, comments=True) for line in command_lines):
        commands[name].make_context(name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.stem)
def test_page_runs_in_order(page, working_directory):
    """Consecutive Python blocks form one script."""
    blocks = read_code_blocks(page)
    for block in (block for block in blocks if block.comment.startswith("file: ")):
        (working_directory / block.comment.removeprefix("file: ")).write_text(block.source, encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, group in groupby((block for block in blocks if block.is_runnable), lambda block: block.language):
        (script := working_directory / f"script.{language}").write_text("".join(block.source for block in group))
        command = [sys.executable, script] if language == "python" else ["bash", "-e", script]
        process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.real_data
def test_tutorial_notebook_ranks_its_class_beside_reference(working_directory, data_directory, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("BENCH_DATA", str(data_directory.path.resolve()))
    notebook = nbformat.read(REPOSITORY_ROOT / "examples" / "tutorial.ipynb", as_version=4)
    (directory := working_directory / "notebook").mkdir()
    nbclient.execute(notebook, cwd=str(directory))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    (latex,) = (output.text for output in outputs if r"\begin{table" in output.get("text", ""))
    assert all(heading in latex for heading in ("Off-target-hit", "NDCG@10", "Parameters", "Training seconds"))
    assert len(re.findall(r"0\.\d{3}", re.search(r"^SGTA & .*", latex, re.MULTILINE)[0])) == 6
    assert (
        f"{float(outputs[-1].data['text/plain'].removeprefix('np.float64(').rstrip(')')):.3f}"
        in re.search(r"^Transitions & .*", latex, re.MULTILINE)[0]
    )
