"""A run records the commit of the source code that it executed."""

import subprocess

from bench.runs.tracking import provenance


def create_repository(directory):
    """Commit all files in `directory` to a new repository, and return the abbreviated commit hash."""
    git = ["git", "-C", directory, "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]


def test_package_commit_is_dirty_only_if_source_is_modified(tmp_path, monkeypatch):
    model_path, table_path = tmp_path / "models" / "model.py", tmp_path / "results" / "scores.csv"
    for path in (model_path, table_path):
        path.parent.mkdir()
        path.write_text("old")
    commit_hash = create_repository(tmp_path)
    monkeypatch.setattr(provenance, "PACKAGE_DIRECTORY", tmp_path / "bench")
    table_path.write_text("new")
    assert provenance.get_package_commit.__wrapped__() == commit_hash
    model_path.write_text("new")
    assert provenance.get_package_commit.__wrapped__() == f"{commit_hash}-dirty"


def test_plugin_commit_is_empty_outside_repository(tmp_path):
    (plugin_path := tmp_path / "plugin.py").write_text("old")
    assert provenance.get_plugin_commit([plugin_path]) == ""


def test_plugin_commit_is_dirty_only_if_plugin_is_modified(tmp_path):
    (plugin_path := tmp_path / "plugin.py").write_text("old")
    commit_hash = create_repository(tmp_path)
    (tmp_path / "notes.txt").write_text("new")
    assert provenance.get_plugin_commit([plugin_path]) == commit_hash
    plugin_path.write_text("new")
    assert provenance.get_plugin_commit([plugin_path]) == f"{commit_hash}-dirty"
