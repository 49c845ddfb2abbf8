"""Reads CSV, TSV and xlsx files as one record for each row below the header."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bench.data.readers.field_mapping import ParseDiagnostics, format_names, normalize_key
from bench.data.readers.json_arrow import Records
from bench.data.readers.text_file import open_binary_file, read_lines
from bench.data.readers.turn_table import REQUIRED_COLUMNS, TABLE_COLUMNS
from bench.errors import BenchError

SEPARATORS = ",\t;|"
HEADER_SEARCH_ROWS = 30
"""The number of rows that are searched for the header. Rows above the header are skipped as titles."""

NumberedRows = Iterator[tuple[int, Sequence[Any]]]


def read_csv_records(path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Return the records of the CSV or TSV file `path`. The separator is detected from the header line."""
    lines = read_lines(path, keep_blank=True)
    header_candidates = []
    for line_number, line in islice(lines, HEADER_SEARCH_ROWS):
        for separator in SEPARATORS:
            header_candidates.append(line.split(separator))
            if _is_header(header_candidates[-1], diagnostics):
                table_lines = chain([line], (text for _, text in lines))
                return _iter_records(
                    _iter_csv_rows(table_lines, separator, line_number, path), "line", path, diagnostics
                )
    raise _make_missing_header_error(path, header_candidates, " Separate them with commas, tabs or semicolons.")


def _iter_csv_rows(lines: Iterable[str], separator: str, first_line_number: int, path: Path) -> NumberedRows:
    """Yield `(line_number, cells)` for each row of `lines`, starting with the header. Errors name `path`."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    hint = "A cell that starts with a quotation mark must end with one, and those inside it must be doubled."
    line_number = first_line_number
    cell_counts: list[int] = []
    try:
        for cells in reader:
            if len(cell_counts) < 2 and any(cells):
                cell_counts.append(len(cells))
            # Some programs write a trailing separator. It is accepted if the first data row has one too.
            if (len(cells) > max(cell_counts) and any(cells)) or any(map(str.strip, cells[cell_counts[0] :])):
                raise BenchError(
                    f"{path}, line {line_number}: {len(cells)} cells, where the header has {cell_counts[0]}. Put "
                    f"quotation marks around a cell that contains {separator!r}."
                )
            if separator == "\t" and any("\n" in cell and cell.count("\t") >= cell_counts[0] - 1 for cell in cells):
                raise BenchError(
                    f"{path}, line {line_number}: a quotation mark joins several rows into one cell. {hint}"
                )
            yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise BenchError(f"{path}, line {line_number}: {str(error).replace(chr(9), 'tab')}. {hint}") from None


def read_xlsx_records(path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Return the records of the only visible sheet of `path` whose header has `REQUIRED_COLUMNS`."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with open_binary_file(path) as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            expected = SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible
            sheet_names = [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == expected]
            sheets = {
                name: _read_sheet_cells(workbook.get_sheet_by_name(name, load_merged_cells=True))
                for name in sheet_names
            }
    except CalamineError as error:
        raise BenchError(
            f"{path} cannot be read as a workbook ({error}). Save it again as xlsx, without a password and "
            "without isolated cells far outside the table."
        ) from None
    header_candidates = {
        name: [list(map(str, row)) for row in rows[:HEADER_SEARCH_ROWS]] for name, rows in sheets.items()
    }
    header_indices = {
        name: row_index
        for name, rows in header_candidates.items()
        for row_index in reversed(range(len(rows)))
        if _is_header(rows[row_index], diagnostics)
    }
    if not header_indices:
        raise _make_missing_header_error(path, chain.from_iterable(header_candidates.values()))
    if len(header_indices) > 1:
        raise BenchError(
            f"{path} has dialogues on several sheets: {format_names(header_indices)}. Merge them into one sheet, "
            "hide the "
            "others, or save the splits as train.xlsx, valid.xlsx and test.xlsx in one directory."
        )
    [(sheet_name, header_index)] = header_indices.items()
    if len(sheets) > 1:
        diagnostics.add_notice(f"Of {path.name}, only the sheet '{sheet_name}' is read.")
    return _iter_records(islice(enumerate(sheets[sheet_name], 1), header_index, None), "row", path, diagnostics)


def _read_sheet_cells(sheet: Any) -> list[list[Any]]:
    """Return the rows of `sheet`. The value of a vertically merged range is copied to each of its rows."""
    from python_calamine import CellError

    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for row in rows:
        row[:] = [cell.value if isinstance(cell, CellError) else cell for cell in row]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return rows


def _iter_records(rows: NumberedRows, location_unit: str, path: Path, diagnostics: ParseDiagnostics) -> Records:
    """Yield `(location, record)` for each non-blank row after the header, which is the first of `rows`.

    `location_unit` is "line" or "row".
    """
    row_number, cells = next(rows)
    header = [str(cell).strip() for cell in cells]
    for column in header:
        if header.count(column) > 1 and TABLE_COLUMNS.find_fields([column]):
            raise BenchError(
                f"{path}, {location_unit} {row_number}: two columns are named '{column}'. Keep one, with | between "
                "a list's items."
            )
    keys = [column or f"column {position}" for position, column in enumerate(header, 1)]
    unnamed_keys = [key for key, column in zip(keys, header, strict=True) if not column]
    column_count, normalized_header = len(keys), [normalize_key(column) for column in header]
    for row_number, cells in rows:
        if not any(str(cell).strip() for cell in cells):
            continue
        if (
            normalize_key(str(cells[0])) == normalized_header[0]
            and [normalize_key(str(cell)) for cell in cells] == normalized_header
        ):
            continue  # Concatenated files repeat their header.
        record = dict(zip(keys, chain(cells, [""] * (column_count - len(cells))), strict=False))
        for key in unnamed_keys:
            if record.pop(key, "") != "":
                diagnostics.ignored_keys[key] = None
        yield f"{location_unit} {row_number}", record


def _is_header(cells: Sequence[str], diagnostics: ParseDiagnostics) -> bool:
    """Return whether `cells` name the required columns, or a column of whole dialogues, directly or by `--field`."""
    names = {cell.strip().strip('"') for cell in cells}
    mapped_fields = [name for name, path in diagnostics.field_paths.paths.items() if path and path in names]
    return "turns" in mapped_fields or TABLE_COLUMNS.find_fields([*cells, *mapped_fields]).issuperset(REQUIRED_COLUMNS)


def _make_missing_header_error(path: Path, rows: Iterable[Sequence[str]], hint: str = "") -> BenchError:
    """Return an error that lists the required columns missing from the closest match to a header among `rows`.

    `hint` is included if all of them are missing.
    """
    best_row = max(rows, key=lambda cells: (len(TABLE_COLUMNS.find_fields(cells)), sum(map(bool, cells))), default=[])
    if not any(map(str.strip, best_row)):
        return BenchError(f"{path} has no dialogues.")
    missing_columns = [column for column in REQUIRED_COLUMNS if column not in TABLE_COLUMNS.find_fields(best_row)]
    return BenchError(
        f"{path}: the header lacks {format_names(missing_columns)}. A table has a row for each turn, with the columns "
        f"dialogue, speaker and text.{hint if len(missing_columns) == len(REQUIRED_COLUMNS) else ''} "
        f"Found: {format_names(filter(None, best_row))}."
    )
