"""Load and tabulate human ratings of replies. A rating applies only while the rated run is unchanged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from bench.errors import BenchError
from bench.metrics.storage import MetricScores, get_run_id
from bench.report.results.groups import ResultGroup, VariantResult
from bench.report.tables.footnotes import append_footnote_marks
from bench.report.tables.table import Cell, Table, build_estimate_cell, format_fixed
from bench.runs.storage.run_store import Run
from bench.scoring.rubric import CRITERIA, SCALE, get_judge_metric_name
from bench.scoring.significance import Sample

RATINGS_PATH = Path("ratings", "ratings.json")
T = TypeVar("T")
RatingValue = Annotated[int, Field(ge=SCALE[0], le=SCALE[-1])]


class Rating(BaseModel):
    rater: str
    run: str
    """The identifier that `get_run_identity` returns."""
    query: str
    relevance: RatingValue
    fluency: RatingValue
    informativeness: RatingValue


RATING_LIST = TypeAdapter(list[Rating])


@dataclass(frozen=True)
class RatingSummary:
    estimates: dict[VariantResult, dict[str, tuple[float, float, float]]]
    """The mean and 95% interval bounds of each criterion, by result."""
    kappa: dict[str, float]
    rater_count: int
    turn_count: int
    judge_agreement: dict[str, tuple[float, int]]
    """By criterion, Spearman's correlation of the judge's rating with the raters' mean, and the number of replies."""


def get_run_identity(run: Run) -> str:
    """Return an identifier of `run` that stays the same as long as its predictions do."""
    return "/".join([*run.record.path_components, run.record.identity])


def read_json_list(path: Path, type_adapter: TypeAdapter[list[T]]) -> list[T]:
    """Return the list in `path`, validated by `type_adapter`, or an empty list if the file is missing."""
    try:
        return type_adapter.validate_json(path.read_bytes()) if path.exists() else []
    except ValidationError as error:
        raise BenchError(f"{path} is damaged: {error.errors()[0]['msg']}. Restore it, or delete it.") from None


def summarize_ratings(
    group: ResultGroup, ratings: list[Rating], metrics: Mapping[str, MetricScores]
) -> RatingSummary | None:
    """Return the summary of the `ratings` that apply to the entries of `group`, or None if there are none."""
    results_by_run = {get_run_identity(run): result for result in group.entries for run in result.runs}
    frame = pd.DataFrame([rating.model_dump() for rating in ratings if rating.run in results_by_run])
    if group.test_dialogues and not frame.empty:
        frame = _filter_to_sample(frame, {run for run, result in results_by_run.items() if not result.is_subsampled})
    if frame.empty:
        return None
    ratings_by_turn = frame.assign(row=[group.entries.index(results_by_run[run]) for run in frame["run"]]).groupby(
        ["row", "query"]
    )
    estimates = {
        group.entries[entry_index]: {criterion: _estimate_mean(means[criterion].to_numpy()) for criterion in CRITERIA}
        for entry_index, means in ratings_by_turn[CRITERIA].mean().groupby("row")
    }
    kappa = {criterion: _compute_fleiss_kappa(frame, criterion) for criterion in CRITERIA}
    return RatingSummary(
        estimates, kappa, frame["rater"].nunique(), frame["query"].nunique(), _compare_with_judge(group, frame, metrics)
    )


def build_ratings_table(group: ResultGroup, summary: RatingSummary) -> Table:
    rows = [
        [
            Cell(append_footnote_marks(group, result)),
            *(build_estimate_cell(criterion, *estimates[criterion]) for criterion in CRITERIA),
        ]
        for result, estimates in sorted(summary.estimates.items(), key=lambda item: -item[1][CRITERIA[0]][0])
    ]
    kappa_texts = [
        f"{criterion} {'not defined' if math.isnan(kappa) else format_fixed(kappa, 2)}"
        for criterion, kappa in summary.kappa.items()
    ]
    notes = [
        f"Mean blind ratings from 0 to 2, of one seed, not tested. "
        f"Raters: {summary.rater_count}. Turns: {summary.turn_count}.",
        f"Fleiss' kappa: {', '.join(kappa_texts)}.",
    ]
    if summary.judge_agreement:
        agreement_texts = [
            f"{criterion} {'not defined' if math.isnan(rho) else format_fixed(rho, 2)} (n = {count:,})"
            for criterion, (rho, count) in summary.judge_agreement.items()
        ]
        notes.append(
            f"Spearman's correlation with the model-labelled ratings of the same replies: {', '.join(agreement_texts)}."
        )
    return Table("ratings", "Human ratings", ["Model", *CRITERIA], [rows], notes)


def _compare_with_judge(
    group: ResultGroup, frame: pd.DataFrame, metrics: Mapping[str, MetricScores]
) -> dict[str, tuple[float, int]]:
    """Return `RatingSummary.judge_agreement` for the ratings in `frame`. It is empty without the judge's scores."""
    run_ids = {get_run_identity(run): get_run_id(run.record) for result in group.entries for run in result.runs}
    means, agreement = frame.groupby(["run", "query"])[CRITERIA].mean(), {}
    for criterion in CRITERIA:
        if scores := metrics.get(get_judge_metric_name(criterion)):
            by_run = {run_id: run_scores.by_query for run_id, run_scores in scores.runs.items()}
            judged = [by_run.get(run_ids[run], {}).get(query, math.nan) for run, query in means.index]
            pairs = means[[criterion]].assign(judge=judged).dropna()
            agreement[criterion] = float(pairs.corr("spearman").iloc[0, 1]), len(pairs)
    return agreement


def _filter_to_sample(frame: pd.DataFrame, sampled_runs: set[str]) -> pd.DataFrame:
    """Return the ratings of the turns on which any of `sampled_runs` was rated, which are known to be in the sample."""
    return frame[frame["query"].isin(frame["query"][frame["run"].isin(sampled_runs)])]


def _estimate_mean(turn_means: np.ndarray) -> tuple[float, float, float]:
    """Return the mean and 95% bounds of `turn_means`, of shape [turns], clipped to `SCALE`."""
    sample = Sample.from_sums(turn_means[None], np.ones((1, len(turn_means))))
    low, high = np.clip(sample.compute_interval(), SCALE[0], SCALE[-1]).tolist()
    return sample.mean, low, high


def _compute_fleiss_kappa(frame: pd.DataFrame, criterion: str) -> float:
    """Return Fleiss' kappa for `criterion`, or NaN if it is undefined.

    Only the replies with the most raters are used, since kappa requires the same rater count for each reply.
    """
    from statsmodels.stats.inter_rater import fleiss_kappa

    counts = pd.crosstab([frame["run"], frame["query"]], frame[criterion]).to_numpy()
    rater_counts = counts.sum(axis=1)
    complete_counts = counts[rater_counts == rater_counts.max()]
    is_defined = rater_counts.max() > 1 and np.count_nonzero(complete_counts.sum(axis=0)) > 1
    return float(fleiss_kappa(complete_counts)) if is_defined else math.nan
