import json
import re

import pytest
from scipy import stats

import bench
from bench.report.regression.check import check
from bench.report.writer import write_report, write_tables
from bench.runs.storage.record import Partner
from bench.runs.storage.run_store import PREDICTIONS_FILE, save_run
from tests.report.factories import UNSAFE_NAMES, normalize_whitespace, read_table_row, save_runs

DETERMINISTIC_OPTIONS = {"metadata": {"deterministic": True}, "seeds": [0]}


def save_self_play_runs(output_directory, model, success_rate, **fields):
    return save_runs(output_directory, model, success_rate, task="self-play", **fields)


def make_partner(name, model="org/chat"):
    return Partner(name=name, model="llm-api", settings={"model": model})


def get_cell_texts(table):
    return [[cell.text for cell in row] for row in table.blocks[0]]


def test_significance_excludes_dialogues_without_conversations(tmp_path):
    runs = [
        save_self_play_runs(tmp_path, model, success_rate, **DETERMINISTIC_OPTIONS)[0]
        for model, success_rate in (("a", 0.7), ("b", 0.5))
    ]
    results = write_tables(tmp_path)
    for metric, conversation_count in (("smooth_success", 2), ("far_success", 1)):
        (actual,) = results.significance.query("metric == @metric").itertuples()
        expected = stats.ttest_rel(
            *(run.scores.query("conversations > 0")[metric] / conversation_count for run in runs)
        )
        assert (actual.a, actual.df) == ("a", 59)
        assert (actual.t, actual.p) == pytest.approx((expected.statistic, expected.pvalue), rel=0.01)
    assert "n = 60 test dialogues, each with a near and a far" in (tmp_path / "leaderboard.md").read_text()


def test_turns_metric_is_unranked_and_undefined_without_success(tmp_path):
    for model, success_rate in (("quick", 0.1), ("slow", 0.9), ("never", 0)):
        save_self_play_runs(tmp_path, model, success_rate)
    results = write_tables(tmp_path)
    assert [read_table_row(tmp_path, label)[4] for label in ("QUICK", "SLOW", "NEVER")] == ["1.000", "5.000", "–"]
    assert read_table_row(tmp_path, "SLOW")[2].endswith(r"**\*")
    assert not results.significance.metric.str.contains("turns").any()
    markdown = bench.table(tmp_path, metrics="smooth_success,turns", mine="slow", format="markdown")
    assert re.search(r"\| QUICK .*▽ \| +1\.000 \|", markdown)
    assert "judge of coherence is weak" in markdown


def test_coherence_interval_is_not_clipped_at_zero(tmp_path):
    save_self_play_runs(tmp_path, "never", 0)
    (coherence,) = write_tables(tmp_path).scores.query("metric == 'coherence'").itertuples()
    assert coherence.low < coherence.mean < coherence.high < 0


@pytest.mark.parametrize(("track", "guidance_text"), [("target", "Models received"), ("no-target", "but were steered")])
def test_terminal_output_describes_self_play_protocol(tmp_path, capsys, track, guidance_text):
    save_runs(tmp_path, "net", 0.5, task="reply", track=track)
    fields = {"track": track, "guidance": "told", "tagger": {"turns": 0.62, "f1": 0.7}}
    save_self_play_runs(tmp_path, "blurt", 1, **fields, **DETERMINISTIC_OPTIONS)
    write_tables(tmp_path).print()
    stdout = normalize_whitespace(capsys.readouterr().out)
    for expected in (guidance_text, "partner retrieves", "62% of validation turns (F1 0.70)", "echoing"):
        assert expected in stdout
    assert ("Received the target: BLURT" in stdout) == (track == "no-target")


def test_each_partner_has_separate_result_group(tmp_path):
    output_directory, other_directory = tmp_path / "out", tmp_path / "other"
    for partner in (None, make_partner("llm-api-1"), make_partner("llm-api-2")):
        for model in ("a", "b"):
            save_self_play_runs(output_directory, model, 0.5, seeds=[0, 1], partner=partner)
    results = write_tables(output_directory)
    titles = {section.group.title for section in results.sections}
    assert len(titles) == 3
    assert "Toy: self-play, target track, with org/chat (llm-api-2)" in titles
    assert len([*output_directory.glob("latex/*_all.tex")]) == 3
    assert not results.scores.duplicated(["model", "variant", "metric"]).any()
    actual_pairs = {frozenset(pair) for pair in zip(results.significance.a, results.significance.b, strict=True)}
    suffixes = ("", "@with=llm-api-1", "@with=llm-api-2")
    assert actual_pairs == {frozenset({f"a{suffix}", f"b{suffix}"}) for suffix in suffixes}
    header = bench.table(output_directory, metrics="success", format="csv").splitlines()[0]
    assert header.count(": success") == 3
    assert header.count("org/chat") == 2
    save_self_play_runs(other_directory, "a", 0.5, seeds=[0], partner=make_partner("llm-api-3"))
    write_tables(other_directory)
    assert check(other_directory, output_directory).code == 2


@pytest.mark.parametrize("max_drop", [None, 0.03])
def test_check_limits_relative_increase_in_turns(tmp_path, max_drop):
    def save_scaled_turns(factor):
        directory = tmp_path / f"scaled-{factor}"
        (run,) = save_self_play_runs(directory, "net", 0.8, **DETERMINISTIC_OPTIONS)
        save_run(directory, run.record, run.scores.assign(turns=run.scores.turns * factor))
        write_tables(directory)
        return directory

    baseline, improved_directory = save_scaled_turns(1), save_scaled_turns(0.5)
    assert check(save_scaled_turns(1.1), baseline, max_drop=max_drop).code == 0
    assert check(improved_directory, baseline, max_drop=max_drop).code == 0
    assert check(improved_directory, baseline, max_drop=max_drop, fail_on_rise=True).code == 1
    result = check(save_scaled_turns(1.25), baseline, max_drop=max_drop)
    assert "turns: 5.0000 is 25.0% above the baseline's 4.0000" in result.messages[0]


def test_check_allows_missing_turns_without_success(tmp_path):
    output_directory, baseline = tmp_path / "out", tmp_path / "baseline"
    for directory, success_rate in ((baseline, 0.01), (output_directory, 0)):
        save_self_play_runs(directory, "rare", success_rate)
        save_self_play_runs(directory, "net", 0.5 + success_rate)
        scores = write_tables(directory).scores
        assert scores.query("model == 'rare'").metric.eq("turns").any() == bool(success_rate)
    assert check(output_directory, baseline).code == 0


def test_page_includes_transcripts_only_with_examples(tmp_path):
    turns = [("user", "an opening"), ("bot", UNSAFE_NAMES[0]), ("user", "tea it is")]
    transcript = {"id": "d1/near:1", "target": "tea", "speaker": "bot", "opening": 1, "cues": ["kettle"]}
    transcript["turns"] = [{"speaker": speaker, "text": text, "topics": []} for speaker, text in turns]
    partner = make_partner("p", UNSAFE_NAMES[0])
    save_self_play_runs(tmp_path, "no-transcript", 0.2, partner=partner)
    run, *_ = save_self_play_runs(tmp_path, "net", 0.5, partner=partner)
    (run.directory / PREDICTIONS_FILE).write_text(json.dumps(transcript) + "\n")
    for include_examples in (False, True):
        write_report(tmp_path, cases=include_examples)
        page_html = (tmp_path / "report.html").read_text()
        assert "Success against coherence" in page_html
        assert UNSAFE_NAMES[0] not in page_html
        assert ("an opening" in page_html) == include_examples
        assert ("&lt;/script&gt; <i>kettle</i>" in page_html) == include_examples
    assert check(tmp_path, tmp_path).code == 0


def test_usage_table_reports_model_requests(tmp_path):
    counts = {"requests": 100, "cached": 40, "prompt_tokens": 9000, "completion_tokens": 700, "empty": 2, "cut_off": 5}
    counts |= {"topics_named": 400, "topics_inexact": 100, "topics_unmatched": 10}
    save_runs(tmp_path, "api", 0.3, [0, 1], counts=counts)
    save_runs(tmp_path, "net", 0.5, permuted={"text": 0.5})
    (section,) = write_tables(tmp_path).sections
    assert get_cell_texts(section.usage) == [["API", "200", "18,000", "1,400", "2.0%", "5.0%", "25.0%", "2.5%"]]
    assert "Of the 200 requests, 80 were" in (tmp_path / "leaderboard.md").read_text()
    assert [row[0] for row in get_cell_texts(section.reliance_table)] == ["NET"]


def test_usage_table_sums_partner_requests(tmp_path):
    fields = {"partner": make_partner("p"), "counts": {"partner_requests": 10, "partner_empty": 1}}
    for model in ("a", "b"):
        save_self_play_runs(tmp_path, model, 0.5, **fields, **DETERMINISTIC_OPTIONS)
    (section,) = write_tables(tmp_path).sections
    assert get_cell_texts(section.usage) == [["The partner, for all rows", "20", "0", "0", "10.0%", "0.0%", "–", "–"]]
