import pytest
from openpyxl import load_workbook

from bench.api.rating_sheets import read_sheets, write_sheets
from bench.errors import BenchError
from bench.report.regression.check import check
from bench.report.results.example_store import write_example_store
from bench.report.writer import write_tables
from tests.report.factories import make_corpus, make_dataset_metadata, save_runs, write_predictions

CORPUS = make_corpus()
DATASET = make_dataset_metadata(fingerprint=CORPUS.fingerprint)
REPLIES = {"alpha": "=1+1", "beta": "x|y\x07"}


@pytest.fixture
def sheet_paths(tmp_path):
    for model, reply in REPLIES.items():
        (run,) = save_runs(tmp_path, model, 0.5, [0], task="reply", data=DATASET)
        write_predictions(run, CORPUS, reply=reply)
    write_example_store(tmp_path, "toy", "target", CORPUS)
    return write_sheets(str(tmp_path), raters=2, dialogues=5)


def read_sheet_rows(path):
    return list(load_workbook(path)["Ratings"].iter_rows(min_row=2))


def write_ratings(path, alpha_ratings=(2, 2, 1), beta_ratings=(0, 1, 1), edit_sheet=lambda sheet: None):
    """Enter each model's ratings in all of its rows, call `edit_sheet`, and save the workbook to `path`."""
    workbook = load_workbook(path)
    for row in workbook["Ratings"].iter_rows(min_row=2):
        ratings = alpha_ratings if row[3].value == REPLIES["alpha"] else beta_ratings
        for cell, rating in zip(row[4:], ratings, strict=True):
            cell.value = rating
    edit_sheet(workbook["Ratings"])
    workbook.save(path)


def test_sheets_are_anonymized_and_shuffled(sheet_paths):
    first_rows, second_rows = (
        [[cell.value for cell in row[:4]] for row in read_sheet_rows(path)] for path in sheet_paths
    )
    assert len(first_rows) == 10
    assert first_rows != second_rows
    assert sorted(first_rows) == sorted(second_rows)
    assert not any(text in str(first_rows).lower() for text in ("alpha", "beta", "来一杯"))
    assert set(sheet_paths[0].parent.iterdir()) == set(sheet_paths)


def test_sheets_store_replies_as_strings(sheet_paths):
    actual = {(row[3].value, row[3].data_type) for row in read_sheet_rows(sheet_paths[0])}
    assert actual == {("=1+1", "s"), ("x|y ", "s")}


def test_leaderboard_omits_ratings_until_sheets_are_read(sheet_paths, tmp_path):
    assert "relevance" not in write_tables(tmp_path).render_files()["leaderboard.md"]


def test_tables_include_ratings_until_run_is_replaced(sheet_paths, tmp_path):
    def rearrange_cells(sheet):
        sheet.move_range("A1:G3", rows=20)
        sheet.insert_rows(6)
        sheet.insert_cols(2)

    write_ratings(sheet_paths[0])
    write_ratings(sheet_paths[1], ("2", " 1 ", "１"), (0.0, "1.0", 1), edit_sheet=rearrange_cells)
    read_sheets(str(tmp_path), [str(sheet_paths[0])])
    summary = read_sheets(tmp_path, sheet_paths).set_index(["model", "criterion"])
    assert summary.loc["alpha", "mean"].tolist() == [2, 1.5, 1]
    assert summary.loc["beta", "mean"].tolist() == [0, 1, 1]
    # For fluency, the observed agreement is 0.5 and the chance agreement is 0.75² + 0.25².
    expected_kappas = "kappa: relevance 1.00, fluency -0.33, informativeness not defined"
    assert expected_kappas in (tmp_path / "leaderboard.md").read_text()
    assert check(tmp_path, tmp_path).code == 0

    save_runs(tmp_path, "alpha", 0.6, [0], task="reply", data=DATASET)
    assert write_tables(tmp_path).scores.query("metric == 'fluency'")["model"].tolist() == ["beta"]


def test_write_sheets_does_not_overwrite_ratings(sheet_paths, tmp_path):
    write_ratings(sheet_paths[0])
    with pytest.raises(BenchError, match="already contains ratings"):
        write_sheets(tmp_path, raters=2, seed=1)


def test_previous_sheet_remains_readable_after_new_sheets_are_written(sheet_paths, tmp_path):
    previous_path = sheet_paths[0].rename(tmp_path / "li.xlsx")
    write_sheets(tmp_path, raters=1, dialogues=9)
    write_ratings(previous_path)
    assert read_sheets(tmp_path, [previous_path])["mean"].tolist() == [2, 2, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("corrupt_sheet", "expected_message"),
    [
        (lambda sheet: sheet.cell(4, 6, 3), "cell F4: the fluency rating is '3'"),
        (lambda sheet: sheet.cell(4, 6, 1.5), "cell F4: the fluency rating is '1.5'"),
        (lambda sheet: sheet.cell(5, 5, " "), "cell E5: the relevance rating is missing"),
        (lambda sheet: sheet.cell(3, 1, "other"), "cell A3: 'other' is not an item id"),
        (lambda sheet: sheet.cell(3, 1, sheet["A2"].value), "cell A3: .* is duplicated"),
        (lambda sheet: sheet.delete_rows(2), "lacks 1 of its rows"),
        (lambda sheet: sheet.delete_rows(1), "no row with the headings"),
    ],
)
def test_read_sheets_rejects_invalid_sheet_without_saving(sheet_paths, tmp_path, corrupt_sheet, expected_message):
    write_ratings(sheet_paths[0])
    write_ratings(sheet_paths[1], edit_sheet=corrupt_sheet)
    with pytest.raises(BenchError, match=f"rater-2.xlsx.*{expected_message}"):
        read_sheets(tmp_path, sheet_paths)
    assert not (tmp_path / "ratings/ratings.json").exists()


def test_read_sheets_rejects_duplicate_file_names(sheet_paths, tmp_path):
    with pytest.raises(BenchError, match="a unique file name"):
        read_sheets(tmp_path, [sheet_paths[0], sheet_paths[0]])


def test_read_sheets_rejects_non_xlsx_file(sheet_paths, tmp_path):
    sheet_paths[0].write_text("item,relevance")
    with pytest.raises(BenchError, match="cannot be read as a rating sheet"):
        read_sheets(tmp_path, sheet_paths)


def test_write_sheets_requires_reply_runs(tmp_path):
    save_runs(tmp_path, "alpha", 0.5, [0])
    with pytest.raises(BenchError, match="no replies to rate"):
        write_sheets(tmp_path, raters=1)
