"""Write the tables and the HTML report of an output directory."""

from collections.abc import Sequence
from pathlib import Path

from bench.generated_files import GeneratedFiles
from bench.report.builder import REPORT_FILENAME, Results, compute_results
from bench.report.regression.table_consistency import find_stale_tables, is_report_stale
from bench.report.results.loader import load_baseline_paths, save_baseline_paths


def write_tables(output_directory: Path, baselines: Sequence[Path] = ()) -> Results:
    """Write all table files, delete stale tables and a stale report, and return the results.

    `baselines` is saved, and applies to later calls until other baselines are passed.
    """
    results = compute_results(output_directory, baselines or load_baseline_paths(output_directory))
    if baselines:
        save_baseline_paths(output_directory, baselines)
    files, generated_files = results.render_files(), GeneratedFiles(output_directory)
    for path in find_stale_tables(output_directory, files):
        generated_files.remove_file(path.relative_to(output_directory).as_posix())
    has_report = (output_directory / REPORT_FILENAME).exists()
    if (has_report and generated_files.has_unlisted_tables) or is_report_stale(output_directory, results):
        generated_files.remove_file(REPORT_FILENAME)
    generated_files.write_files(files)
    return results


def write_report(
    out: Path, baselines: Sequence[Path] = (), figure_topic: str | None = None, cases: bool = True
) -> Results:
    """Write the tables and `report.html` from stored runs. `bench.write_report` describes the arguments."""
    from bench.report.html.page import render_page

    results = write_tables(out, baselines)
    GeneratedFiles(out).write_files({REPORT_FILENAME: render_page(out, results, figure_topic, cases)})
    return results
