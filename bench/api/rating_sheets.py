"""Blind human rating of replies: write a spreadsheet per rater, and import the completed spreadsheets."""

import hashlib
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd
from openpyxl import Workbook, load_workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Alignment, Font
from openpyxl.utils import get_column_letter
from openpyxl.utils.exceptions import InvalidFileException
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.worksheet import Worksheet
from pydantic import TypeAdapter

from bench.data.dataset import DataFolder
from bench.errors import BenchError
from bench.files import atomic_write, write_text
from bench.metrics.corpora import CorpusFinder
from bench.metrics.evaluation import create_turn_loader
from bench.registry import Registry
from bench.report.results.example_store import (
    ScoredTurn,
    load_example_store,
    load_predictions,
    select_groups_with_predictions,
)
from bench.report.results.loader import load_baseline_paths, load_result_groups
from bench.report.tables.ratings import (
    RATING_LIST,
    RATINGS_PATH,
    Rating,
    get_run_identity,
    read_json_list,
)
from bench.report.writer import write_report
from bench.runs.storage.run_store import Run
from bench.scoring.rubric import CRITERIA, INSTRUCTION, RUBRIC, SCALE
from bench.tasks import REPLY

SHEETS_DIRECTORY = Path("ratings", "sheets")
KEY_PATH = Path("ratings", "key.json")
KEY_LIST_ADAPTER = TypeAdapter(list[dict[str, tuple[str, str]]])
"""One key per set of sheets written so far. A key maps each item id to `(run_identity, query_id)`."""
RATING_SHEET_TITLE = "Ratings"
MAX_CONTEXT_TURNS = 7
COLUMN_WIDTHS = {"item": 14, "personas": 40, "dialogue": 80, "reply": 50} | dict.fromkeys(CRITERIA, 17)
RUBRIC_ROWS = [
    ["criterion", *map(str, SCALE)],
    *([criterion, *descriptions] for criterion, descriptions in RUBRIC.items()),
    [INSTRUCTION],
]

SheetRow = dict[str, tuple[str, object]]
"""A worksheet row: `(cell_coordinate, value)` by column name."""


def write_sheets(out: str | Path, raters: int = 3, dialogues: int = 100, seed: int = 0) -> list[Path]:
    """Write a blank rating sheet per rater. All sheets contain the same replies, each in a different random order.

    Args:
        out: An output directory that contains reply runs.
        raters: The number of sheets.
        dialogues: The number of dialogues to sample. One turn of each is rated.
        seed: The seed for the sample and for the row order.

    Returns:
        The paths of the `.xlsx` files, in `ratings/sheets` under `out`.

    Raises:
        BenchError: If `out` has no replies, or if an existing sheet already contains ratings.
    """
    if raters < 1 or dialogues < 1:
        raise BenchError(f"--raters ({raters}) and --dialogues ({dialogues}) must be at least 1.")
    out = Path(out)
    paths = [out / SHEETS_DIRECTORY / f"rater-{rater_number}.xlsx" for rater_number in range(1, raters + 1)]
    for path in paths:
        if path.exists() and any(row[criterion][1] is not None for row in _read_rows(path) for criterion in CRITERIA):
            raise BenchError(
                f"{path} already contains ratings. Move it to another directory before writing new sheets."
            )
    turns, key = _build_items(out, dialogues, seed)
    # Previous keys are retained, because raters may still return the corresponding sheets.
    previous_keys = [stored_key for stored_key in read_json_list(out / KEY_PATH, KEY_LIST_ADAPTER) if stored_key != key]
    write_text(out / KEY_PATH, KEY_LIST_ADAPTER.dump_json([*previous_keys, key]).decode() + "\n")
    for path in paths:
        rng = random.Random(f"{seed} {path.name}")
        _write_workbook(
            path, [row for turn_rows in rng.sample(turns, len(turns)) for row in rng.sample(turn_rows, len(turn_rows))]
        )
    return paths


def read_sheets(out: str | Path, files: Sequence[str | Path]) -> pd.DataFrame:
    """Store the ratings from completed sheets, and regenerate the tables and the report.

    Args:
        out: The output directory that was passed to `write_sheets`.
        files: One completed sheet per rater. The file name without its suffix identifies the rater.

    Returns:
        A row per `dataset`, `track`, `model` and `criterion`, with the `mean` rating, the inter-rater agreement `kappa`
        and the number of `raters`.
    """
    out, paths = Path(out), [Path(file) for file in files]
    keys = read_json_list(out / KEY_PATH, KEY_LIST_ADAPTER)
    if not keys:
        raise BenchError(
            f"{out / KEY_PATH} is missing, so no sheet can be matched to its models. "
            "Pass the output directory that the sheets were written to."
        )
    raters = [path.stem for path in paths]
    if not files or len(set(raters)) < len(raters):
        raise BenchError(
            f"The sheet names {raters} are empty or not unique. Pass one sheet per rater, each with a unique file name."
        )
    new_ratings = [rating for path in paths for rating in _read_ratings(path, keys)]
    replaced_ids = {(rating.rater, rating.run, rating.query) for rating in new_ratings}
    retained_ratings = [
        rating
        for rating in read_json_list(out / RATINGS_PATH, RATING_LIST)
        if (rating.rater, rating.run, rating.query) not in replaced_ids
    ]
    ratings = sorted(retained_ratings + new_ratings, key=lambda rating: (rating.run, rating.query, rating.rater))
    write_text(out / RATINGS_PATH, RATING_LIST.dump_json(ratings).decode() + "\n")
    sections = write_report(out).sections
    rows = [
        (
            *result.path_components[:2],
            result.name + section.group.suffix,
            criterion,
            estimate[0],
            summary.kappa[criterion],
            summary.rater_count,
        )
        for section in sections
        if (summary := section.ratings)
        for result, estimates in summary.estimates.items()
        for criterion, estimate in estimates.items()
    ]
    if not rows:
        raise BenchError("The ratings are stored, but every run that they rate has been replaced. Write new sheets.")
    return pd.DataFrame(rows, columns=["dataset", "track", "model", "criterion", "mean", "kappa", "raters"])


def _build_items(
    output_directory: Path, dialogue_count: int, seed: int
) -> tuple[list[list[list[str]]], dict[str, tuple[str, str]]]:
    """Return the sheet rows grouped by turn, and the key that maps each item id to `(run_identity, query_id)`."""
    turns: list[list[list[str]]] = []
    key, finder = {}, CorpusFinder(Registry(), DataFolder.find(), [output_directory])
    for group in select_groups_with_predictions(
        load_result_groups(output_directory, load_baseline_paths(output_directory))
    ):
        if group.task is not REPLY or not (cases := load_example_store(output_directory, group)):
            continue
        sampled_cases = {
            case.id: case for case in cases.sample_turns(dialogue_count, seed, REPLY, group.test_dialogues)
        }
        rows_by_query: dict[str, list[list[str]]] = {}
        for run in (result.runs[0] for result in group.entries):
            for query_id, reply in _load_replies(run, sampled_cases, finder).items():
                if reply is not None:
                    # The prefix prevents spreadsheet software from parsing the id as a number.
                    item_id = "r" + hashlib.sha256(f"{get_run_identity(run)} {query_id}".encode()).hexdigest()[:10]
                    key[item_id] = (get_run_identity(run), query_id)
                    rows_by_query.setdefault(query_id, []).append(
                        [item_id, *_format_context(sampled_cases[query_id]), reply]
                    )
        turns += rows_by_query.values()
    if not turns:
        raise BenchError(f"{output_directory} has no replies to rate. Generate them with `bench run --tasks reply`.")
    return turns, key


def _load_replies(run: Run, query_ids: Collection[str], finder: CorpusFinder) -> dict[str, str | None]:
    """Return the replies of `run` to `query_ids`. Without a predictions file, this loads the corpus."""
    if (predictions := load_predictions(run, query_ids)) or not run.record.stores_replies:
        return {query_id: prediction.reply for query_id, prediction in predictions.items()}
    turns = create_turn_loader(finder.load_corpus(run.record))(run)
    return {turn.query.id: turn.reply for turn in turns if turn.query.id in query_ids}


def _format_context(case: ScoredTurn) -> tuple[str, str]:
    """Return the text of the `personas` cell and of the `dialogue` cell for `case`."""
    lines = [f"{turn.speaker}: {turn.text}" for turn in case.history[-MAX_CONTEXT_TURNS:]]
    return "\n".join(case.personas), "\n".join([*lines, f"{case.turn.speaker}: …"])


def _write_workbook(path: Path, rows: list[list[str]]) -> None:
    """Write a workbook with two worksheets to `path`: `rows` with empty rating cells, and the rubric."""
    workbook = Workbook()
    sheet = workbook.worksheets[0]
    sheet.title = RATING_SHEET_TITLE
    _populate_sheet(sheet, [list(COLUMN_WIDTHS), *rows], list(COLUMN_WIDTHS.values()))
    validation = DataValidation(type="list", formula1=f'"{",".join(map(str, SCALE))}"', showErrorMessage=True)
    validation.add(f"{get_column_letter(len(rows[0]) + 1)}2:{get_column_letter(len(COLUMN_WIDTHS))}{len(rows) + 1}")
    sheet.add_data_validation(validation)
    _populate_sheet(workbook.create_sheet("Criteria"), RUBRIC_ROWS, [40] * len(RUBRIC_ROWS[0]))
    with atomic_write(path) as temporary_path:
        workbook.save(temporary_path)


def _populate_sheet(sheet: Worksheet, rows: list[list[str]], column_widths: list[int]) -> None:
    """Write `rows` to `sheet` as wrapped text, with `rows[0]` as a bold, frozen header."""
    alignment = Alignment(wrap_text=True, vertical="top")
    for row_number, row in enumerate(rows, start=1):
        for column_number, text in enumerate(row, start=1):
            cell = sheet.cell(row_number, column_number, ILLEGAL_CHARACTERS_RE.sub(" ", text))
            cell.data_type = "s"  # Otherwise a reply that starts with `=` is stored as a formula.
            cell.alignment = alignment
    for cell, width in zip(sheet[1], column_widths, strict=True):
        cell.font = Font(bold=True)
        sheet.column_dimensions[cell.column_letter].width = width
    sheet.freeze_panes = "A2"


def _read_rows(path: Path) -> list[SheetRow]:
    """Return the item and rating cells of each non-blank data row in the workbook at `path`.

    Columns are located by name. The header may be any row, because sorting the sheet can move it.
    """
    try:
        sheet = load_workbook(path, data_only=True)[RATING_SHEET_TITLE]
    except (OSError, BadZipFile, InvalidFileException, KeyError) as error:
        raise BenchError(f"{path} cannot be read as a rating sheet: {error}. Pass the rater's .xlsx file.") from None
    rows = [row for row in sheet.iter_rows() if any(_to_text(cell.value) for cell in row)]
    required_columns = ["item", *CRITERIA]
    for header in rows:
        column_indices = {_to_text(cell.value).lower(): index for index, cell in enumerate(header)}
        if column_indices.keys() >= set(required_columns):
            data_rows = [row for row in rows if row is not header]
            return [
                {
                    name: (row[column_indices[name]].coordinate, row[column_indices[name]].value)
                    for name in required_columns
                }
                for row in data_rows
            ]
    raise BenchError(f"{path} has no row with the headings {', '.join(required_columns)}. Restore the header row.")


def _read_ratings(path: Path, keys: list[dict[str, tuple[str, str]]]) -> list[Rating]:
    """Return the ratings in the workbook at `path`, resolved with the element of `keys` that best matches its items.

    Raise `BenchError` if an item is unknown, duplicated or missing.
    """
    rows = _read_rows(path)
    item_ids = {_to_text(row["item"][1]) for row in rows}
    key = min(keys, key=lambda candidate: len(item_ids ^ candidate.keys()))
    ratings: dict[str, Rating] = {}
    for row in rows:
        coordinate, item_id = row["item"][0], _to_text(row["item"][1])
        if item_id not in key or item_id in ratings:
            cause = "is duplicated" if item_id in ratings else "is not an item id of this output directory"
            raise BenchError(f"{path}, cell {coordinate}: '{item_id}' {cause}. Restore the original row.")
        run_id, query_id = key[item_id]
        scores = {criterion: _parse_rating(path, criterion, *row[criterion]) for criterion in CRITERIA}
        ratings[item_id] = Rating(rater=path.stem, run=run_id, query=query_id, **scores)
    if missing_ids := sorted(key.keys() - item_ids):
        raise BenchError(f"{path} lacks {len(missing_ids)} of its rows, such as item {missing_ids[0]}. Restore them.")
    return list(ratings.values())


def _parse_rating(path: Path, criterion: str, coordinate: str, value: object) -> int:
    """Return the cell `value` as an element of `SCALE`. The other arguments locate the cell in the error message."""
    try:
        return SCALE[SCALE.index(float(_to_text(value)))]
    except ValueError:
        description = f"'{value}'" if _to_text(value) else "missing"
        raise BenchError(
            f"{path}, cell {coordinate}: the {criterion} rating is {description}. Enter 0, 1 or 2."
        ) from None


def _to_text(value: object) -> str:
    """Return the cell `value` as a stripped string, which is empty for None."""
    return "" if value is None else str(value).strip()
