"""Tests of `report.html`."""

import csv
import html
import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.errors import BenchError
from bench.metadata import PublishedResult
from bench.report.regression.check import check
from bench.report.results.example_store import ExampleStore, write_example_store
from bench.report.writer import write_report
from tests.browser import BROWSER_MISSING_MESSAGE, find_browser
from tests.report.factories import (
    UNSAFE_NAMES,
    make_ablation,
    make_corpus,
    make_dataset_metadata,
    make_sweep_variant,
    make_train_subset_fields,
    read_table_row,
    save_runs,
    write_predictions,
)
from tests.report.output_factories import save_runs_with_outputs

CORPUS = make_corpus()
DATASET = make_dataset_metadata(fingerprint=CORPUS.fingerprint, full_train=4321)
PUBLISHED = PublishedResult(
    family="toy", track="target", source="A paper", protocol="by slot", figures={"hit@1": 0.987}
)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    for index, title in enumerate(UNSAFE_NAMES):
        metadata = {"title": title, "published": [PUBLISHED]}
        runs = save_runs(directory, f"m{index}", 0.1 + index / 10, data=DATASET, metadata=metadata)
        write_predictions(runs[0], CORPUS, topics=["茶叶", title], personas=[0] if index == 1 else [])
    m1_fields = {"data": DATASET, "metadata": {"title": UNSAFE_NAMES[1]}}
    (run,) = save_runs(directory, "m1", 0.5, [0], task="reply", **m1_fields)
    write_predictions(run, CORPUS, topics=["蜜蜂", "not shown"], reply="<script>alert(2)</script>好")
    save_runs(directory, "m2", 0.2, [0], task="reply", data=DATASET, metadata={"title": UNSAFE_NAMES[2]})
    save_runs(directory, "unranked", 0.05, data=DATASET, metadata={"group": "ours"})
    for variant in (make_ablation("$no_graph^$"), make_sweep_variant("history", 1)):
        save_runs(directory, "m1", 0.15, variant=variant, **m1_fields)
    save_runs(directory, "m1", 0.15, **m1_fields, **make_train_subset_fields(0.25))
    write_example_store(directory, "toy", "target", CORPUS)
    write_report(directory, figure_topic="茶叶")
    return directory


def test_page_has_no_external_resources(report_directory):
    page_html = (report_directory / "report.html").read_text()
    assert page_html.count("<script>") == 1
    assert not re.search(r'src=|href="\w+:|url\((?!#)|@import', page_html)
    assert all((report_directory / link).exists() for link in re.findall(r' href="([^#"]+)"', page_html))


def test_plots_render_labels_as_svg_text(report_directory):
    page_html = (report_directory / "report.html").read_text()
    actual = {html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", page_html)}
    expected = {UNSAFE_NAMES[1], "$no_graph^$", "花园", "我养蜜蜂 (n = 6)", "7 (default)", "Training dialogues", "150"}
    assert expected <= actual


def test_published_results_appear_in_page_but_not_in_scores(report_directory):
    page_html = (report_directory / "report.html").read_text()
    assert "0.987" in page_html
    assert "by slot" in page_html
    assert "4,321 dialogues" in page_html
    assert "0.987" not in (report_directory / "scores.csv").read_text()


@pytest.fixture(scope="module")
def subprocess_report(report_directory, tmp_path_factory):
    """A directory whose report a new process wrote with `cases=False`, and the modules that the process imported."""
    directory = shutil.copytree(report_directory, tmp_path_factory.mktemp("no_examples") / "out")
    code = (
        "import pathlib, sys; from bench.report.writer import write_report;"
        "write_report(pathlib.Path(sys.argv[1]), cases=False); print(*sys.modules)"
    )
    return directory, subprocess.check_output([sys.executable, "-c", code, directory], text=True).split()


def test_write_report_does_not_import_torch(subprocess_report):
    _, imported_modules = subprocess_report
    assert "bench.report.writer" in imported_modules
    assert "torch" not in imported_modules


def test_page_without_examples_has_no_dataset_text(subprocess_report):
    directory, _ = subprocess_report
    assert not re.search("[\u4e00-\u9fff]", (directory / "report.html").read_text())


def test_check_detects_edited_page(subprocess_report, tmp_path):
    directory = shutil.copytree(subprocess_report[0], tmp_path / "out")
    assert check(directory, directory).code == 0
    path = directory / "report.html"
    path.write_text(path.read_text().replace("<b>0.", "<b>9.", 1))
    assert check(directory, directory).code == 1


@pytest.fixture
def single_run_directory(tmp_path):
    (run,) = save_runs(tmp_path, "net", 0.5, [0], data=DATASET)
    write_predictions(run, CORPUS, topics=["茶叶"])
    write_example_store(tmp_path, "toy", "target", CORPUS)
    return tmp_path


def test_write_report_rejects_unknown_figure_topic(single_run_directory):
    with pytest.raises(BenchError, match="Did you mean '茶叶'"):
        write_report(single_run_directory, figure_topic="茶叶子")


def test_write_report_ignores_example_store_of_different_corpus(single_run_directory):
    write_example_store(single_run_directory, "toy", "target", make_corpus(5))
    with pytest.raises(BenchError, match="needs the dataset's text"):
        write_report(single_run_directory, figure_topic="茶叶")


def test_co_occurrence_counts_training_dialogues(report_directory):
    store = ExampleStore.model_validate_json((report_directory / "runs/toy/target/cases.json").read_bytes())
    assert store.find_most_common_topic() == "花园"
    assert store.compute_co_occurrence("花园") == {
        "All dialogues (n = 12)": {"茶叶": 0.5, "$x^$": 0.5},
        "我养蜜蜂 (n = 12)": {"茶叶": 0.5, "$x^$": 0.5},
        "我喜欢茶叶 (n = 6)": {"茶叶": 1},
    }


@pytest.fixture(scope="module")
def shared_page():
    if not (executable_path := find_browser()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(BROWSER_MISSING_MESSAGE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable_path) as browser:
        yield browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def page(shared_page, report_directory):
    """The report in a 390-pixel viewport. A dialog or a JavaScript error fails the test."""
    dialog_messages = []

    def dismiss_dialog(dialog):
        dialog_messages.append(dialog.message)
        dialog.dismiss()

    shared_page.set_viewport_size({"width": 390, "height": 800})
    shared_page.on("dialog", dismiss_dialog)
    shared_page.goto((report_directory / "report.html").as_uri())
    yield shared_page
    shared_page.remove_listener("dialog", dismiss_dialog)
    assert not dialog_messages
    assert not shared_page.page_errors()


def expand_all_details(page):
    page.evaluate("document.querySelectorAll('details').forEach((element) => (element.open = true))")


def sort_table(table, column_name):
    """Click the header of `column_name`, and return the row labels in their new order."""
    table.locator("th", has_text=column_name).dispatch_event("click")
    return table.locator("td:first-child").all_text_contents()


def test_tables_sort_best_first_within_blocks(page):
    table = page.locator(".figures").first
    assert sort_table(table, "hit@1") == [*UNSAFE_NAMES[::-1], "UNRANKED"]
    assert sort_table(table, "hit@1") == [*UNSAFE_NAMES, "UNRANKED"]
    assert table.locator("tbody").last.locator("tr").first.text_content() == "Developed freely, not ranked"
    assert sort_table(page.locator("#group-2 .figures").first, "ppl") == UNSAFE_NAMES[1:3]
    assert sort_table(page.locator(".published table"), "hit@1")[6:] == UNSAFE_NAMES[::-1]


def test_comparison_matrix_marks_significant_differences(page):
    best_row, *_, worst_row = page.locator(".pairwise").first.locator("tr:has(td)").all()
    assert re.fullmatch(r"▲<?\.0\d\d", best_row.locator("td").last.text_content().strip())
    assert worst_row.locator("td").first.text_content().startswith("▼")


def test_table_exports_to_clipboard_csv_and_latex(page, report_directory):
    table = page.locator(".table").first
    table.get_by_role("button", name="Copy").click()
    expect(table.locator("output")).to_contain_text("Copied")
    copied_rows = [line.split("\t") for line in page.evaluate("navigator.clipboard.readText()").splitlines()]
    assert copied_rows[0][:3] == ["Model", "Seeds", "hit@1"]
    expected_labels = [*(name.replace("=1", "'=1") for name in UNSAFE_NAMES[::-1]), "UNRANKED"]
    assert [row[0] for row in copied_rows[1:]] == expected_labels
    assert copied_rows[-1][:6] == read_table_row(report_directory, "UNRANKED")[:6]
    with page.expect_download() as download:
        table.get_by_role("button", name="CSV").click()
    assert download.value.suggested_filename == "toy_target_topic_all.csv"
    assert [*csv.reader(download.value.path().read_text("utf-8-sig").splitlines())] == copied_rows
    assert [row[-1] for row in copied_rows[-2:]] == ["Ranked", "Developed freely, not ranked"]


def test_every_table_downloads_as_latex_from_disk(page, report_directory):
    expand_all_details(page)
    assert page.get_by_role("button", name="LaTeX").count() == page.locator(".figures").count()
    with page.expect_download() as download:
        page.get_by_role("button", name="LaTeX").first.click()
    assert page.url.startswith("file:")
    assert download.value.path().read_bytes() == (report_directory / "latex/toy_target_topic_all.tex").read_bytes()


def test_links_point_to_committed_files(page):
    links = page.evaluate("[...document.links].map((link) => link.getAttribute('href'))")
    assert {link for link in links if link[0] != "#"} == {
        "scores.csv",
        "reliance.csv",
        "leaderboard.md",
        "ablations.md",
    }


def test_menu_navigates_on_enter_and_not_on_arrow_key(page):
    (menu := page.get_by_label("Go to")).focus()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert (menu.input_value(), page.evaluate("location.hash")) == ("terms", "")
    page.keyboard.press("Enter")
    expect(page.locator("#terms")).to_have_attribute("open", "")


def test_menu_entries_exist_and_include_tests_and_costs(page):
    ids = page.evaluate("[...document.querySelectorAll('option')].map((option) => option.value).filter(Boolean)")
    assert {"group-1-tests", "group-1-costs"} <= set(ids)
    assert page.evaluate("(ids) => ids.filter((id) => !document.getElementById(id))", ids) == []


def test_dark_scheme_has_light_text_on_dark_background(page):
    page.emulate_media(color_scheme="dark")
    colours = page.evaluate("['color', 'backgroundColor'].map((name) => getComputedStyle(document.body)[name])")
    page.emulate_media(color_scheme="light")
    text_red, background_red = (int(re.findall(r"\d+", colour)[0]) for colour in colours)
    assert text_red > 200 > 50 > background_red


def test_sweep_sorts_numerically_and_exports_distinct_headings(shared_page, tmp_path):
    save_runs(tmp_path, "net", 0.5)
    for history in (1, 4, 10):
        save_runs(tmp_path, "net", 0.4, variant=make_sweep_variant("history", history))
    write_report(tmp_path)
    shared_page.goto((tmp_path / "report.html").as_uri() + "#group-1-net_sweep_history")
    table = shared_page.locator("#group-1-net_sweep_history")
    assert sort_table(table, "history") == ["1", "4", "7 (default)", "10"]
    with shared_page.expect_download() as download:
        table.get_by_role("button", name="CSV").click()
    assert download.value.path().read_text("utf-8-sig").startswith("history,Seeds,hit@1,Δ hit@1,hit@3,Δ hit@3")


def test_minis_are_folded_after_official_splits(shared_page, tmp_path):
    for name, full_train in (("a-mini", 6000), ("official", 600)):
        save_runs(tmp_path, "net", 0.5, dataset=name, data=make_dataset_metadata(title=name, full_train=full_train))
    write_report(tmp_path)
    shared_page.goto((tmp_path / "report.html").as_uri())
    assert [title.partition(":")[0] for title in shared_page.locator(".results h2:visible").all_inner_texts()] == [
        "official",
        "Mini datasets",
    ]


def test_example_filter_searches_dialogue_text_and_labels(page):
    page.get_by_label("Go to").select_option("cases-1")
    filter_input, visible_examples = page.get_by_label("Filter the cases"), page.locator(".case:visible")
    # Every model predicts 茶叶 for every example, but only half of the dialogues contain it.
    for query, expected_count in {"alert": 0, "<B>11</b>  花园": 1, "茶叶": 6, "d3:1": 1, " 茶叶 ": 6}.items():
        filter_input.fill(query)
        assert visible_examples.count() == expected_count
        assert page.locator("#cases-1 output").inner_text() == f"{expected_count} of 12 cases"
    page.goto("about:blank")
    page.go_back()
    expect(filter_input).to_have_value(" 茶叶 ")
    expect(visible_examples).to_have_count(6)


def test_example_fits_narrow_viewport(page):
    expand_all_details(page)
    example = page.locator(".case").first
    assert "我养蜜蜂 selected by a_b & 50%" in example.locator("ol").inner_text()
    cells = example.locator("tr", has_text="alert(2)").locator("td")
    assert cells.all_inner_texts() == ["a_b & 50%", "茶叶, a_b & 50%", "given 蜜蜂: <script>alert(2)</script>好"]
    for cell in cells.all():
        bounding_box = cell.bounding_box()
        assert 300 < bounding_box["width"] <= 390 - bounding_box["x"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize(("media", "width"), [("print", 700), ("screen", 1110)])
def test_tables_do_not_overflow_horizontally(page, media, width):
    expand_all_details(page)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    overflow_widths = page.evaluate(
        "[...document.querySelectorAll('.scroll')].map((element) => element.scrollWidth - element.clientWidth)"
    )
    page.emulate_media(media="screen")
    assert set(overflow_widths) == {0}


def test_slice_table_is_rendered_and_checked(tmp_path):
    save_runs_with_outputs(tmp_path, "net", {"tea": 1, "bees": 0, "moon": 0}, [1])
    (section,) = write_report(tmp_path).sections
    cells = dict(zip(section.slices.header, section.slices.blocks[0][0], strict=True))
    assert cells["On the path (60)"].text == "1.000"
    assert cells["In the target (60)"].text == "0.000"
    assert check(tmp_path, tmp_path).code == 0
    path = tmp_path / "report.html"
    path.write_text(path.read_text().replace("On the path (60)", "On the path (61)"))
    assert check(tmp_path, tmp_path).code == 1


def test_example_pairs_reply_with_topics_of_same_seed(tmp_path):
    for run in save_runs(tmp_path, "net", 0.5, [1, 2], data=DATASET, converged=True):
        write_predictions(run, CORPUS, topics=[f"seed {run.record.seed}"])
    (run,) = save_runs(tmp_path, "net", 0.5, [2], task="reply", data=DATASET, converged=False)
    write_predictions(run, CORPUS, reply="hello")
    (run,) = save_runs(tmp_path, "seq2seq", 0.5, [2], task="reply", data=DATASET)
    write_predictions(run, CORPUS, reply="bye")
    write_example_store(tmp_path, "toy", "target", CORPUS)
    write_report(tmp_path)
    page_html = (tmp_path / "report.html").read_text()
    assert "<tr><td>NET<td><span>seed 2</span><td>hello</tr>\n<tr><td>SEQ2SEQ<td><td>bye</tr>" in page_html
