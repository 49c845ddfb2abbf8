"""Compute how far a metric value may deviate from the baseline before `check` fails."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from bench.report.results.groups import VariantResult
from bench.scoring.significance import estimate_dialogue_noise
from bench.self_play.rollout import MAX_EXCHANGES

ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.03, 0.1
"""Apart from noise, a rate may change by the smaller of the absolute tolerance and this fraction of its value.

For a value above 1, the absolute tolerance is multiplied by the value.
"""
PERPLEXITY_FACTOR = 5
"""Multiple of the absolute tolerance that gives the relative tolerance of perplexity and of self-play turns.

The default is 15%, or about 3% of a loss of 5.
"""
SEED_STANDARD_ERRORS, DIALOGUE_STANDARD_ERRORS = 4, 3
"""Standard errors that count as noise. The values are high because a check has many comparisons and few seeds."""
MAX_ROUNDING_CHANGES = 2
"""Number of labels, turns or replies whose outcome may change when a seed is repeated on another CPU."""


@dataclass(frozen=True)
class MetricDelta:
    """The change in a metric from a baseline value.

    For a rate, `magnitude` and `tolerance` are absolute. For perplexity and turns they are fractions of `reference`.
    """

    is_worse: bool
    magnitude: float
    tolerance: float
    reference: float
    reference_label: str
    """Describes `reference` in messages."""

    @property
    def exceeds_tolerance(self) -> bool:
        return round(self.magnitude, 9) > round(self.tolerance, 9)


def compute_metric_delta(
    new_result: VariantResult,
    old_result: VariantResult,
    metric_name: str,
    peer_results: Sequence[VariantResult],
    max_drop: float | None,
    same_seeds: bool,
) -> MetricDelta:
    """Return the change in `metric_name` from the baseline's `old_result` to `new_result`, with its tolerance.

    `peer_results` are the baseline's results on the same dataset, track and task. `max_drop` sets a fixed tolerance. If
    `same_seeds` is true, `old_result` has the seeds of `new_result`.
    """
    metric, value, reference = (
        old_result.specs[metric_name],
        new_result.get_metric_value(metric_name),
        old_result.get_metric_value(metric_name),
    )
    is_worse, reference_label = (
        new_result.get_signed_score(metric_name) < old_result.get_signed_score(metric_name),
        "the baseline's",
    )
    if max_drop is not None and len(old_result.runs) > 1 and get_seeds(new_result) != get_seeds(old_result):
        # With different or fewer seeds, the mean may be anywhere in the range of the baseline's per-seed values.
        select_extreme = max if value > reference else min
        is_above, reference = (
            value > reference,
            metric.to_display_value(select_extreme(old_result.samples[metric_name].metric_values)),
        )
        reference_label = f"the baseline's {'worst' if is_worse else 'best'} seed,"
        value = max(value, reference) if is_above else min(value, reference)
    is_absolute = not metric.has_relative_tolerance
    magnitude = abs(value - reference if is_absolute else value / reference - 1)
    if max_drop is not None:
        return MetricDelta(
            is_worse, magnitude, max_drop * (1 if is_absolute else PERPLEXITY_FACTOR), reference, reference_label
        )
    noise = (
        0
        if old_result.samples[metric_name].deterministic
        else _compute_rounding_tolerance(old_result, metric_name)
        if same_seeds
        else _compute_noise_tolerance(new_result, old_result, metric_name, peer_results)
    )
    if not is_absolute:
        fraction = metric.to_display_value(noise) - 1 if metric.exponential else noise / reference
        return MetricDelta(
            is_worse, magnitude, max(PERPLEXITY_FACTOR * ABSOLUTE_TOLERANCE, fraction), reference, reference_label
        )
    return MetricDelta(
        is_worse,
        magnitude,
        max(min(ABSOLUTE_TOLERANCE * max(1, abs(reference)), RELATIVE_TOLERANCE * abs(reference)), noise),
        reference,
        reference_label,
    )


def get_seeds(result: VariantResult) -> list[int]:
    return [run.record.seed for run in result.runs]


def _compute_rounding_tolerance(old_result: VariantResult, metric_name: str) -> float:
    """Return the change in `metric_name` that `MAX_ROUNDING_CHANGES` different outcomes can cause."""
    metric = old_result.specs[metric_name]
    max_change = MAX_EXCHANGES if metric.is_success_length else np.nan_to_num(metric.bounds[1], posinf=1)
    return (
        MAX_ROUNDING_CHANGES * max_change / max(1.0, float(old_result.runs[0].scores[metric.weight].sum()))
        if metric.weight
        else 0
    )


def _compute_noise_tolerance(
    new_result: VariantResult, old_result: VariantResult, metric_name: str, peer_results: Sequence[VariantResult]
) -> float:
    """Return the change in `metric_name` that seed and dialogue noise can explain.

    Seed variance is estimated from the baseline only, so that a high-variance new run cannot widen its tolerance.
    """
    new_sample, old_sample = new_result.samples[metric_name], old_result.samples[metric_name]
    multi_seed_samples = [
        result.samples[metric_name]
        for result in peer_results
        if metric_name in result.samples and len(result.samples[metric_name].metric_values) > 1
    ]
    # A variance estimate is unreliable for few seeds and undefined for one, so the peers' median is its lower bound.
    median_variance = median([float(sample.metric_values.var(ddof=1)) for sample in multi_seed_samples] or [0])
    variance = max(
        median_variance, float(old_sample.metric_values.var(ddof=1)) if len(old_sample.metric_values) > 1 else 0
    )
    seed_variance = variance * (1 / len(new_sample.metric_values) + 1 / len(old_sample.metric_values))
    if old_result.specs[
        metric_name
    ].is_success_length:  # The successful conversations differ, so they cannot be paired.
        dialogue_variance = (
            estimate_dialogue_noise(new_sample.residuals)[0] + estimate_dialogue_noise(old_sample.residuals)[0]
        )
    else:
        dialogue_variance, _ = estimate_dialogue_noise(new_sample.residuals - old_sample.residuals)
    return math.sqrt(SEED_STANDARD_ERRORS**2 * seed_variance + DIALOGUE_STANDARD_ERRORS**2 * dialogue_variance)
