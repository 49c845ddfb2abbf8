"""Computes added metrics from the stored outputs of runs. No model is loaded."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

from bench.console import console
from bench.data.corpus import Corpus
from bench.errors import BenchError
from bench.metrics.judge import JudgeMetric
from bench.metrics.selection import SelectedMetric
from bench.metrics.storage import MetricScores, RunScores, get_run_id
from bench.runs.storage.model_outputs import has_valid_outputs, load_outputs, load_rank_matrix
from bench.runs.storage.predictions import format_count_with_examples
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import Run
from bench.scoring.interface import RankMetric, TurnOutput, apply_weights, build_turn_outputs
from bench.settings import Settings
from bench.tasks import get_task

CorpusLoader = Callable[[RunRecord], Corpus]
"""Returns the corpus that a run used, or raises `BenchError`."""


def evaluate_metrics(
    metrics: Sequence[SelectedMetric],
    runs: Sequence[Run],
    stored: Mapping[str, MetricScores],
    load_corpus: CorpusLoader,
) -> dict[str, MetricScores]:
    """Return the scores of each of `metrics` on those of `runs` that have stored outputs, by metric name.

    The scores in `stored` are reused for a built-in metric of the same version.
    """
    results, load_ranks = {}, cache(load_rank_matrix)
    for selected in metrics:
        spec, metric = selected.spec, selected.metric
        is_current = spec.name in stored and stored[spec.name].spec == spec
        scores = results[spec.name] = MetricScores(spec=spec, runs=stored[spec.name].runs if is_current else {})
        pending_runs = [
            run
            for run in runs
            if run.record.task == spec.task and (selected.is_user_defined or get_run_id(run.record) not in scores.runs)
        ]
        scorable_runs = _select_runs_with_outputs(pending_runs, spec.name)
        if isinstance(metric, RankMetric) and not selected.is_user_defined:
            with ThreadPoolExecutor(4) as pool:  # Decompression releases the GIL.
                for run, (dialogues, ranks) in zip(scorable_runs, pool.map(load_ranks, scorable_runs), strict=True):
                    if getattr(metric, "cutoff", 0) <= _get_ranking_depth(run.record, ranks):
                        turn_scores = metric.score_ranks(ranks), metric.weigh_ranks(ranks)
                        scores.runs[get_run_id(run.record)] = _sum_by_dialogue(run, dialogues, *turn_scores)
            continue
        runs_by_data = defaultdict(list)
        for run in scorable_runs:
            runs_by_data[run.record.data.fingerprint].append(run)
        for data_runs in runs_by_data.values():
            scores.runs |= _score_runs(selected, data_runs, load_corpus(data_runs[0].record))
    return results


def create_turn_loader(corpus: Corpus) -> Callable[[Run], list[TurnOutput]]:
    """Return a function that loads the turns of a run on `corpus`. Their queries have the default history length."""

    @cache
    def build_examples(task: str, track: str, sample_size: int | None) -> list:
        return get_task(task).build_examples(corpus, "test", track, Settings().history, sample_size)

    def load_turns(run: Run) -> list[TurnOutput]:
        examples = build_examples(run.record.task, run.record.track, run.record.test_dialogues)
        return build_turn_outputs(corpus, corpus.test, examples, load_outputs(run.directory, run.record, corpus))

    return load_turns


def _score_runs(selected: SelectedMetric, runs: Sequence[Run], corpus: Corpus) -> dict[str, RunScores]:
    """Return the scores of `selected` on `runs`, which all used `corpus`, by run id."""
    metric, load_turns, scores = selected.metric, create_turn_loader(corpus), {}
    convert_errors = partial(_convert_errors, selected)
    with convert_errors(runs[0]):
        metric.prepare(corpus, map(load_turns, runs))
    for run in runs:
        turns = load_turns(run)
        with convert_errors(run):
            values = _validate_values(metric.score_turns(turns), "score_turns", selected, turns)
            weights = _validate_values(metric.weigh_turns(turns), "weigh_turns", selected, turns)
        if not (weights >= 0).all():
            raise BenchError(f"weigh_turns of {selected.spec.name} returned a negative or missing weight.")
        run_scores = _sum_by_dialogue(run, np.array([turn.dialogue for turn in turns]), values, weights)
        if isinstance(metric, JudgeMetric):
            pairs = zip(turns, values.tolist(), strict=True)
            run_scores.by_query = {turn.query.id: value for turn, value in pairs if not np.isnan(value)}
        scores[get_run_id(run.record)] = run_scores
    return scores


def _validate_values(values: object, method: str, selected: SelectedMetric, turns: Sequence[TurnOutput]) -> np.ndarray:
    """Return `values` as an array of shape `[turns]`, with NaN for None. Raise `BenchError` if they are invalid."""
    array = np.array(list(values) if isinstance(values, Iterator) else values, dtype=float)
    if array.shape != (len(turns),):
        raise BenchError(
            f"{method} of {selected.spec.name} returned the shape {array.shape} for {len(turns):,} turns. "
            "Return one number or None per turn."
        )
    if (infinite_indices := np.flatnonzero(np.isinf(array))).size:
        raise BenchError(
            f"{method} of {selected.spec.name} returned infinity for {turns[infinite_indices[0]].query.id}. "
            "Return a finite number, or None to exclude the turn."
        )
    return array


def _sum_by_dialogue(run: Run, dialogues: np.ndarray, values: np.ndarray, weights: np.ndarray) -> RunScores:
    """Return the per-dialogue sums of the turns' `values` and `weights`. All three arrays have shape `[turns]`."""
    dialogue_count = run.record.data.dialogues["test"]
    sums, total_weights = (np.bincount(dialogues, column, dialogue_count) for column in apply_weights(values, weights))
    return RunScores.model_construct(sums=sums.tolist(), weights=total_weights.tolist(), by_query={})


def _get_ranking_depth(record: RunRecord, ranks: np.ndarray) -> float:
    """Return the highest cutoff that the run's rankings reach. An external system may have ranked only a few topics."""
    if "unverified" not in record.card.marks or (record.ranking_depth is None and not np.isinf(ranks).any()):
        return np.inf
    return record.ranking_depth or float(ranks[np.isfinite(ranks)].max(initial=0))


def _select_runs_with_outputs(runs: Sequence[Run], metric_name: str) -> list[Run]:
    """Return the `runs` whose outputs are stored, and print the others."""
    valid_runs = dict.fromkeys(run for run in runs if has_valid_outputs(run.directory, run.record))
    if skipped := dict.fromkeys(f"{run.record.model} on {run.record.dataset}" for run in runs if run not in valid_runs):
        console.print(
            f"{metric_name} is missing, as outputs are not stored, for {format_count_with_examples([*skipped], 'row')}"
        )
    return list(valid_runs)


@contextmanager
def _convert_errors(selected: SelectedMetric, run: Run) -> Iterator[None]:
    """Enter the metric's imports, and convert an exception in a user's metric to a `BenchError` with its location."""
    try:
        with selected.imports:
            yield
    except BenchError:
        raise
    except Exception as error:
        if not selected.is_user_defined:
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        location = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise BenchError(
            f"The metric {selected.spec.name} failed on {run.record.model}{location}: {type(error).__name__}: {error}"
        ) from error
