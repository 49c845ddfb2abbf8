"""A table has no row that today's code and inputs would not give, unless it is marked."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import bench
from bench.runs.storage.run_store import load_record
from tests.helpers import run_in_process

PLUGIN_TEMPLATE = """
import os, pathlib, subprocess
import numpy as np, pandas as pd, safetensors.numpy
import bench

HERE, STEM = pathlib.Path(__file__).parent, "weight"


class Base(bench.Model):
    deterministic, weights, search = True, [], dict(offset=(0.0, 1.0))

    class Settings(bench.Settings):
        offset: float = 0.0

    def train(self, data):
        self.topic_count, self.weight = len(data.topics), float(self.get_weight())

    def predict(self, queries):
        scores = np.zeros((len(queries), self.topic_count))
        for row, query in zip(scores, queries):
            row[list(query.target)] = self.weight + self.settings.offset
        return scores
"""
WEIGHT_EXPRESSIONS = {
    "environment": "os.environ.get('TEST_WEIGHT', 1)",
    "optional-file": "-1 if (HERE / 'flags' / STEM).exists() else 1",
    "parquet": "pd.read_parquet(str(HERE) + '/tables/' + STEM + '.parq' + 'uet')['w'][0]",
    "compiled": "safetensors.numpy.load_file(f'{HERE}/{STEM}.safetensors')['w'][0]",
    "subprocess": "subprocess.check_output(['cat', f'{HERE}/{STEM}'])",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_plugin(**expressions):
    classes = [
        f"class Model{index}(Base):\n    name = '{name}'\n    def get_weight(self): return {expression}\n"
        for index, (name, expression) in enumerate(expressions.items())
    ]
    Path("mine.py").write_text("\n".join([PLUGIN_TEMPLATE, *classes]))


def run_plugin(models=None, **options):
    defaults = {"plugins": "mine.py", "out": "out", "cases": False, "test_dialogues": 20}
    results = run_in_process(models, "demo", **defaults | options)
    return results, results.scores.query("metric == 'hit@1'").set_index("model")["mean"]


def write_inputs(weight):
    Path("tables").mkdir(exist_ok=True)
    pd.DataFrame({"w": [weight]}).to_parquet("tables/weight.parquet")
    save_file({"w": np.array([weight])}, "weight.safetensors")
    Path("weight").write_text(str(weight))


def test_changed_input_of_any_kind_retrains(monkeypatch, capsys):
    write_plugin(**WEIGHT_EXPRESSIONS)
    write_inputs(1)
    assert (run_plugin()[1][list(WEIGHT_EXPRESSIONS)] > 0.1).all()
    for keep_stored, expected in (False, "; 1 to do"), (True, "; 0 to do"):
        capsys.readouterr()
        run_in_process(
            None, "demo", plugins="mine.py", out="out", test_dialogues=20, dry_run=True, keep_stored=keep_stored
        )
        assert expected in capsys.readouterr().err
    write_inputs(-1)
    monkeypatch.setenv("TEST_WEIGHT", "-1")
    Path("flags/weight").mkdir(parents=True)
    assert (run_plugin()[1][list(WEIGHT_EXPRESSIONS)] < 0.1).all()


def test_unnamed_variant_is_marked_and_untested_until_code_is_reverted():
    write_plugin(mine="1")
    run_plugin(changes={"mine.offset": 0.5})
    for expression, is_stale in ("-1", True), ("1", False):
        write_plugin(mine=expression)
        tests = run_plugin()[0].significance.query("metric == 'hit@1'")
        variant_tests = tests[(tests.a + tests.b).str.contains("offset")]
        assert set(variant_tests.p.isna()) == {is_stale}
        table = bench.table("out", mine="mine/offset=0.5", format="markdown")
        assert ("¶" in table) == ("∘: not tested" in table) == is_stale


def test_subclass_inherits_tuning_of_baseline_row():
    write_plugin(parent="-1")
    with Path("mine.py").open("a") as file:
        file.write("class Child(Model0):\n    name = 'child'\n")
    Path("tuned.json").write_text(
        '{"profile": "quick", "models": {"parent": {"trials": 9, "settings": {"offset": 2}}}}'
    )
    run_plugin("parent", tuned="tuned.json", out="baseline")
    for output_directory, options in ("a", {"baselines": "baseline"}), ("b", {"tuned": "tuned.json"}):
        run_plugin("child", out=output_directory, **options)
        record = load_record(Path(output_directory, "runs/demo/target/topic/child/default/seed-1"))
        assert (record.settings["offset"], record.tuning_trials) == (2, 9)
    run_plugin("child", out="c")
    table = bench.table("c", mine="child", format="markdown", baselines="baseline")
    assert "Tuning trials differ" in table
    assert "9 for parent" in table


def test_import_of_top_level_models_package_names_bench_models():
    Path("mine.py").write_text("from models.pmi import PMI")
    with pytest.raises(bench.BenchError, match=r"bench\.models\.pmi"):
        run_plugin()
