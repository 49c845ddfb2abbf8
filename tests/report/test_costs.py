"""The costs and spreads of tables, and the comparison with published results."""

import re

import pytest

import bench
from bench.metadata import PublishedResult
from bench.report.builder import compute_results
from bench.runs.storage.record import ResourceUsage
from tests.report.factories import make_dataset_metadata, save_runs

CPU, GPU = {"device": "cpu", "cpu": "Chip(R) 9", "threads": 1}, {"device": "Card 100"}


@pytest.fixture
def output_directory(tmp_path):
    """`mixed` has a seed on each device, and `small` has two on the CPU."""
    for model, seed, hardware, seconds in (
        ("mixed", 1, CPU, 600),
        ("mixed", 2, GPU, 20),
        ("small", 1, CPU, 30),
        ("small", 2, CPU, 50),
    ):
        cost = ResourceUsage(
            train_seconds=seconds, predict_seconds=2, parameters=len(model) * 10**6 + (model == "mixed")
        )
        save_runs(tmp_path, model, 0.4, [seed], hardware=hardware, cost=cost, columns={"turns": 1})
    return tmp_path


def test_table_has_a_time_column_per_device(output_directory):
    frame = bench.table(output_directory, "mixed,small", metrics="hit@1,parameters,train_seconds", format="dataframe")
    costs = frame.rename(columns=lambda name: name.rpartition(": ")[2]).iloc[:, -3:].fillna(-1).to_dict("list")
    expected = {"train_seconds (Card 100)": [20, -1], "train_seconds (Chip 9)": [600, 40]}
    assert costs == expected | {"parameters": [5_000_001, 5_000_000]}


def test_costs_are_neither_bold_nor_tested(output_directory):
    text = bench.table(output_directory, metrics="queries_per_second,parameters", mine="small", format="markdown")
    rows = [line for line in text.splitlines() if line.startswith(("| MIXED", "| SMALL"))]
    assert [re.fullmatch(r"[| A-Z\d.–]+", row) is not None for row in rows] == [True, True]


def test_report_plots_times_only_within_a_device(output_directory):
    bench.write_report(output_directory)
    captions = re.findall("<figcaption>(On .*?)</figcaption>", (output_directory / "report.html").read_text())
    assert captions == ["On Chip 9."] * 2


def test_spread_is_standard_deviation_or_interval(tmp_path):
    values = [run.scores["hit@1"].sum() / run.scores["labels"].sum() for run in save_runs(tmp_path, "net", 0.4, [1, 2])]
    low, high = compute_results(tmp_path, []).scores.query("metric == 'hit@1'")[["low", "high"]].iloc[0]
    assert rf"$\pm$ {abs(values[0] - values[1]) / 2**0.5:.3f}" in bench.table(tmp_path, metrics="hit@1", spread="sd")
    assert f"[{low:.3f}, {high:.3f}]" in bench.table(tmp_path, metrics="hit@1", spread="ci", format="markdown")


def test_reproduction_table_uses_slot_protocol_above_ceiling(tmp_path):
    def make_published(source, value):
        figures = dict.fromkeys(["hit@1", "hit@3", "hit@5"], value)
        return PublishedResult(family="toy", track="target", source=source, protocol="", figures=figures)

    columns = {f"{prefix}hit@{k}": value for k in (1, 3, 5) for prefix, value in (("", 0.6), ("slot_", 0.85))}
    published = [make_published(*pair) for pair in {"A": 0.62, "B": 0.7, "C": 0.84}.items()]
    data = make_dataset_metadata(full_train=600)
    save_runs(tmp_path, "net", 0.5, metadata={"published": published}, columns=columns, data=data)
    (rows,) = compute_results(tmp_path, []).sections[0].reproduction.blocks
    expected = [("by label", "0.600", "yes"), ("by label", "0.600", "no, lower"), ("by slot", "0.850", "yes")]
    assert [(row[2].text, row[4].text, row[-1].text) for row in rows] == expected


def test_ceiling_note_names_only_the_cause_that_applies(tmp_path):
    published = [PublishedResult(family="toy", track="target", source="A", protocol="", figures={"hit@1": 0.5})]
    save_runs(tmp_path, "net", 0.5, metadata={"published": published})
    introduction = compute_results(tmp_path, []).sections[0].published.introduction
    assert introduction.endswith("0.800: some turns have no label that is in the topic list.")
