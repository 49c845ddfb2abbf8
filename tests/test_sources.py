"""Which source code edits invalidate a stage of a run, and which do not."""

import ast
import os
import re
import subprocess
import sys
from functools import cache

import pytest

from bench.fingerprint import PACKAGE_DIRECTORY, compute_source_fingerprint
from bench.imports.module_finder import Source, read_modules
from bench.registry import Registry, scan_builtin_entries
from bench.runs.planning import job

REGISTRY = Registry()
PLUGIN_SOURCE = '''
import json, logging, numpy, bench
from pydantic import Field
from support import outer
from support.papers import PAPER, build_results
log = logging.getLogger()
NOTE, ZERO = "A note", 0
WARNING = "Deprecated"

class Network:
    search = "beam"

class PluginModel(bench.Model):
    """Class summary."""
    name = "plugin"
    title = "Plugin"
    citation = PAPER
    published = build_results(0.5)
    marks = ["new"]
    ablations = {"narrow": {"width": 8}}

    class Settings(bench.Settings):
        width: int = Field(64, description="Field description")
        """Attribute docstring."""

    def train(self, data):
        """Method docstring."""
        hint = f"Pass more than {ZERO}"
        if not data.topics:
            raise ValueError(f"No topics. {hint}")
        assert data.train, "Empty"
        log.warning(WARNING)
        print("Loss", self.step(1))
        print("Line", file=self.log_file)
        self.label = "banana".replace("a", "") + self.marks[0]
'''


@pytest.fixture
def plugin_path(tmp_path):
    (package := tmp_path / "support").mkdir()
    (package / "inner.py").write_text("SCALE = 1\n")
    (package / "outer.py").write_text("def load_scale():\n    from .inner import SCALE\n")
    (package / "papers.py").write_text("PAPER = 'Doe 2020'\ndef build_results(score): return [score, 0.25]\n")
    (tmp_path / "unused.py").write_text("UNUSED = 1")
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "plugin.py"


@pytest.mark.parametrize(
    ("old_text", "new_text", "changes_fingerprint"),
    [
        ('"A note", 0', '"A note", False', True),
        ('replace("a", "")', 'replace("", "a")', True),
        ("SCALE = 1", "SCALE = 2", True),
        ("def load_scale():", "def read_scale():", True),
        ("Field(64", "Field(32", True),
        ('"beam"', '"greedy"', True),  # `search` is metadata only on a model class.
        ('["new"]', '["old"]', True),  # `train` reads `marks`.
        ("self.step(1)", "self.step(2)", True),
        ('"Line"', '"Row"', True),  # This text is written to a file.
        ("UNUSED = 1", "UNUSED = 2", False),
        ("log = ", "# A comment.\n\n\nlog = ", False),
        ("Doe 2020", "Doe 2021", False),
        ("build_results(0.5)", "build_results(0.6)", False),
        ("0.25", "0.35", False),
        ('title = "Plugin"', 'title = "Edited"', False),
        ('"narrow"', '"edited"', False),
        ("Class summary", "Edited", False),
        ("Method docstring", "Edited", False),
        ("Attribute docstring", "Edited", False),
        ("Field description", "Edited", False),
        ("No topics.", "Topic count: {len(data.topics)}", False),
        ("Pass more", "Use more", False),
        ("Empty", "Edited", False),
        ("Deprecated", "Edited", False),
        ('print("Loss",', 'print("Done", len(data.topics)); print("The loss",', False),
    ],
)
def test_plugin_fingerprint_changes_only_with_behaviour(plugin_path, old_text, new_text, changes_fingerprint):
    original_fingerprint = compute_source_fingerprint(plugin_path)
    (path,) = (path for path in plugin_path.parent.rglob("*.py") if old_text in path.read_text())
    path.write_text(path.read_text().replace(old_text, new_text))
    assert (compute_source_fingerprint(plugin_path) != original_fingerprint) == changes_fingerprint


def test_module_finder_distinguishes_libraries_from_user_files_on_pythonpath(tmp_path):
    for name in ("library_package/__init__.py", "library_module.py", "user_module.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (metadata_directory := tmp_path / "library-1.0.dist-info").mkdir()
    (metadata_directory / "RECORD").write_text("library_package/__init__.py,,\nlibrary_module.py,,\n../bin/tool,,\n")
    (tmp_path / "plugin.py").write_text("import library_package, library_module, user_module")
    script = """
import library_module, library_package, user_module
from bench.imports.module_finder import is_user_file, read_modules
print(*read_modules({"plugin": None}))
print(*(is_user_file(module.__file__) for module in (user_module, library_module, library_package)))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert stdout.splitlines() == ["plugin user_module", "True False False"]


def test_fingerprint_includes_docstrings_that_code_reads(tmp_path):
    def compute_fingerprint(prompt):
        (tmp_path / "prompts.py").write_text(f"def query_model():\n    '{prompt}'\nPROMPT = query_model.__doc__")
        return compute_source_fingerprint(tmp_path / "prompts.py")

    assert compute_fingerprint("Be brief") != compute_fingerprint("Be polite")


@cache
def compute_current_hashes(model_name):
    """Return the source hashes of `model_name` for the unedited source code, by task name."""
    return job.snapshot_model_source(REGISTRY.get_entry(model_name))[1]


def find_stale_stages(model_name, edit_source):
    """Return "<task> <stage>" for each stage that `edit_source(module name, text)` invalidates. No file is modified."""

    def read_edited_modules(roots):
        return {
            name: Source(source.path, edit_source(name, source.text.decode()).encode())
            for name, source in read_modules(roots).items()
        }

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "read_modules", read_edited_modules)
        patch.setattr(job, "_read_harness_modules", job._read_harness_modules.__wrapped__)
        patch.setattr(job, "hash_evaluation_code", job.hash_evaluation_code.__wrapped__)
        edited_hashes = job.snapshot_model_source(REGISTRY.get_entry(model_name))[1]
    return {
        f"{task} {stage}"
        for task, hashes in compute_current_hashes(model_name).items()
        for stage in ("fit", "answers", "scores")
        if getattr(hashes, stage) != getattr(edited_hashes[task], stage)
    }


TRAINING_STAGES, INFERENCE_STAGES = (
    {f"{task} {stage}" for task in ("topic", "reply", "self-play")} for stage in ("fit", "answers")
)


@pytest.mark.parametrize(
    ("module", "old_text", "new_text", "expected"),
    [
        ("runs.training", "torch.manual_seed(context.seed)", "torch.manual_seed(0)", TRAINING_STAGES),
        ("data.examples", "- history_length", "- history_length - 1", TRAINING_STAGES | INFERENCE_STAGES),
        ("nn.trainer", "position + 1", "position", TRAINING_STAGES),
        ("inference.replies", "CANDIDATE_COUNT = 20", "CANDIDATE_COUNT = 10", {"reply answers"}),
        ("inference.input_permutation", "ATTEMPTS = 20", "ATTEMPTS = 10", {"topic answers"}),
        ("scoring.metrics", "CUTOFFS = (1, 3, 5)", "CUTOFFS = (1, 3, 5, 10)", {"topic scores", "reply scores"}),
        ("scoring.topics", '"turns": 1,', '"turns": 1, "new": 1,', {"topic scores"}),
        ("nn.functions", "def build_mlp(", "def get_unused_value(): return 1\ndef build_mlp(", set()),
        ("nn.trainer", "Lower its learning rate", "Try a lower rate", set()),
        ("errors", "Did you mean", "Is it", set()),
        ("settings", "seed_count=5", "seed_count=6", set()),
    ],
)
def test_harness_edit_invalidates_only_dependent_stages(module, old_text, new_text, expected):
    module_name = f"bench.{module}"
    assert old_text in read_modules({module_name: None})[module_name].text.decode()
    actual = find_stale_stages(
        "dkrn", lambda name, text: text.replace(old_text, new_text) if name == module_name else text
    )
    assert actual == expected


@pytest.mark.parametrize("model_name", REGISTRY.list_models_in_groups("main", "other"))
def test_metadata_edit_invalidates_no_stage(model_name):
    metadata = REGISTRY.load_model_class(model_name).build_metadata()
    phrases = [metadata.citation[:20], metadata.summary[:20], *(result.protocol[:20] for result in metadata.published)]
    metric_literals = {
        repr(value) for result in metadata.published for value in result.figures.values() if len(repr(value)) > 4
    }

    @cache
    def edit_metadata(module_name, text):
        for phrase in phrases if module_name.startswith("bench.models") else ():
            text = text.replace(phrase, phrase + "x")
        return re.sub(r"\b\d+\.\d+\b", lambda match: match[0] + "1" * (match[0] in metric_literals), text)

    modules = read_modules({REGISTRY.get_entry(model_name).module: None})
    assert any(edit_metadata(name, source.text.decode()) != source.text.decode() for name, source in modules.items())
    assert find_stale_stages(model_name, edit_metadata) == set()


def test_source_hashes_exclude_report_and_command_modules():
    hashes_by_stage = compute_current_hashes("petd")["reply"].model_dump()
    excluded_prefixes = ("bench/report/", "bench/api/", "bench/cli/", "bench/tuning/")
    assert [path for paths in hashes_by_stage.values() for path in paths if path.startswith(excluded_prefixes)] == []
    assert "models/petd/selector.py" in hashes_by_stage["fit"]


def test_scanned_entries_match_class_metadata():
    for name, entry in REGISTRY.entries.items():
        model_class = entry.load_class()
        metadata = model_class.build_metadata()
        assert (model_class.name, metadata.group, metadata.summary) == (name, entry.group, entry.summary)


def test_profiles_and_ablations_produce_valid_settings():
    for model_class in map(REGISTRY.load_model_class, REGISTRY.entries):
        for profile in ("quick", "cpu", "paper"):
            for overrides in [{}, *model_class.ablations.values()]:
                model_class.build_settings(profile, overrides)


def test_search_spaces_contain_only_declared_settings():
    for model_class in map(REGISTRY.load_model_class, REGISTRY.entries):
        assert set(model_class.search) <= set(model_class.Settings.model_fields), model_class.name


def test_harness_references_no_model_or_dataset():
    ambiguous_names = {"copy", "llm", "transformer"}  # These also name, for example, an extra and a network block.
    names = (set(scan_builtin_entries("models")) | set(scan_builtin_entries("datasets"))) - ambiguous_names
    # The judge is a metric that sends its requests through the client of `llm-api`.
    for path in set(PACKAGE_DIRECTORY.rglob("*.py")) - {PACKAGE_DIRECTORY / "metrics" / "judge.py"}:
        tree = ast.parse(path.read_bytes())
        assert not names & {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}, path
        assert not re.search(r"import.*bench\.(models|datasets)|from bench\.(models|datasets)", path.read_text()), path
