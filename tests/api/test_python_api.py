"""The Python interface: classes from notebooks, in-memory data, argument validation and introspection."""

import ast
import pydoc
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import bench
from bench import BenchError
from bench.imports.interactive_source import extract_class_source
from bench.runs.storage.run_store import load_record
from bench.testing.fixtures import load_small_corpus
from tests.helpers import REPOSITORY_ROOT, get_record_mtimes, run_in_process

MODEL_CELL = """
def shift(scores):
    return SIGN * scores + OFFSETS.sum()

class Frequent(bench.Model):
    name = "frequent"
    def train(self, data):
        self.counts = data.label_counts
    def predict(self, queries):
        return shift(np.tile(self.counts, (len(queries), 1)))
"""


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    """A function that executes a cell in a new IPython shell, and returns the shell's namespace."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = InteractiveShell(ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False}))

    def run_cell(source):
        shell.run_cell(source, store_history=True).raise_error()
        return shell.user_ns

    run_cell("import numpy as np, bench\nSIGN, OFFSETS, data = 1, np.zeros(2), object()")
    return run_cell


def test_notebook_class_is_retrained_only_if_it_or_a_global_changes(run_cell, tmp_path):
    hit_rates, mtimes = [], []
    for cell in (MODEL_CELL, MODEL_CELL + "# A comment.", "SIGN = -1"):
        scores = run_in_process(run_cell(cell)["Frequent"], "demo", seeds=1, out=tmp_path, cases=False).scores
        hit_rates.append(scores.query("metric == 'hit@5'").set_index("model")["mean"])
        mtimes.append(get_record_mtimes(tmp_path)["frequent/default/seed-1"])
    assert hit_rates[0]["frequent"] == hit_rates[0]["popular"] > hit_rates[2]["frequent"]
    assert mtimes[0] == mtimes[1] != mtimes[2]
    assert len(bench.load(tmp_path, "frequent").next_topics({"turns": [{"speaker": "a", "text": "hi"}]})) == 5


def test_extracted_subclass_includes_its_parent_and_imports(run_cell):
    run_cell(MODEL_CELL)
    namespace = run_cell(
        "import os.path\nfrom math import sqrt as root\nclass Child(Frequent): value = root(4), os.sep"
    )
    exec(extract_class_source(namespace["Child"]), module := {})
    assert module["Child"].value == (2, "/")
    assert module["Child"].__base__.name == "frequent"


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        ("Frequent.title = 'Other'", "Set it in the class body"),
        ("OFFSETS = lambda: 0", "The source of OFFSETS is not available"),
        ("import threading; SIGN = threading.Lock()", "the global `SIGN`"),
        ("class Frequent(Frequent): pass", "no name of its own"),
    ],
)
def test_notebook_class_that_cannot_be_reproduced_is_rejected(run_cell, tmp_path, cell, expected_message):
    run_cell(MODEL_CELL)
    with pytest.raises(BenchError, match=expected_message):
        bench.run(run_cell(cell)["Frequent"], "demo", out=tmp_path)


def build_turn_frame(dialogues):
    rows = [
        {"dialogue": dialogue.id, "speaker": turn.speaker, "text": turn.text, "topics": list(turn.topics)}
        for dialogue in dialogues
        for turn in dialogue.turns
    ]
    return pd.DataFrame(rows)


def test_frames_and_hugging_face_datasets_equal_files(tmp_path):
    import datasets

    corpus = load_small_corpus()
    frames = {name: build_turn_frame(getattr(corpus, name)) for name in ("train", "valid", "test")}
    for name, frame in frames.items():
        frame.to_json(tmp_path / f"{name}.jsonl", orient="records", lines=True)
    expected = bench.export(tmp_path)
    dataset_dict = datasets.DatasetDict({name: datasets.Dataset.from_pandas(frame) for name, frame in frames.items()})
    for source in (frames, dataset_dict, {name: frame.set_index("dialogue") for name, frame in frames.items()}):
        pd.testing.assert_frame_equal(bench.export(source), expected)


def test_edited_frame_replaces_its_runs_and_model_without_personas_runs_on_it(tmp_path):
    frame = build_turn_frame(load_small_corpus().train)
    changes = {"petd.personas": False, "petd.max_steps": 2}
    run_in_process("copy", {"chats": frame.iloc[:-1]}, out=tmp_path, cases=False)
    scores = run_in_process("petd", {"chats": frame}, changes=changes, seeds=1, out=tmp_path, cases=False).scores
    assert set(scores.query("dataset == 'chats'").model) == {"petd", "copy", "popular"}
    assert any(tmp_path.glob("superseded/*/chats"))
    assert len(bench.load_outputs(tmp_path, "copy")) > 0


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda: bench.run("copy", seed=1), "Did you mean 'seeds'"),
        (lambda: bench.run("copy", seeds="many"), "seeds cannot be 'many'"),
        (lambda: bench.run(42), "models cannot be 42"),
        (lambda: bench.run(int), "models cannot be"),
        (lambda: bench.run("copy", "demo", changes=["a=1"]), "changes cannot be"),
        (lambda: bench.table(), "missing a required argument: 'out'"),
        (lambda: bench.check("a", None), "baseline cannot be None"),
        (lambda: bench.describe(pd.DataFrame({"text": ["a", 1]})), "single type"),
        (lambda: bench.score(pd.DataFrame({"topics": [["a"]]}), "demo", "x", "out"), "The DataFrame, row 1"),
    ],
)
def test_wrong_argument_raises_bench_error(call, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BenchError, match=expected_message):
        call()


def test_stub_completion_and_help_list_public_names():
    stub = ast.parse(Path(bench.__file__).with_suffix(".pyi").read_text())
    modules = {alias.asname: node.module for node in stub.body for alias in node.names}
    assert modules == {name: getattr(bench, name).__module__ for name in dir(bench)}
    assert "Train and score the requested runs" in pydoc.render_doc(bench)


def test_example_plugins_inherit_tuning_and_omit_frozen_weights(tmp_path):
    plugins = [REPOSITORY_ROOT / "examples" / name for name in ("petd_gru.py", "frozen_encoder.py")]
    (tuned_path := tmp_path / "tuned.json").write_text(
        '{"profile": "quick", "models": {"petd": {"trials": 2, "settings": {"max_steps": 3, "learning_rate": 0.002}}}}'
    )
    options = {"plugins": plugins, "tuned": tuned_path, "seeds": 1}
    run_in_process("petd,petd-gru,frozen-encoder", "demo", out=tmp_path, cases=False, **options)
    assert "PETD-GRU derives from PETD, and differs in: Selector." in bench.table(tmp_path, format="markdown")
    runs = {name: next(tmp_path.glob(f"runs/*/*/topic/{name}/*/seed-1")) for name in ("petd-gru", "frozen-encoder")}
    assert load_record(runs["petd-gru"]).settings["learning_rate"] == 0.002
    with zipfile.ZipFile(runs["frozen-encoder"] / "checkpoint.zip") as checkpoint:
        assert b"transformers.models" not in checkpoint.read("model.pkl")
