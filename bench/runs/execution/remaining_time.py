"""Estimates the time until the unfinished jobs of a command have finished."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from bench.runs.execution.cost_estimate import CostEstimate, compute_wall_seconds
from bench.runs.planning.job import Job

PRIOR_WEIGHT = 0.5
"""The weight of a profiled job's own estimate, relative to the correction that other models' jobs suggest."""
MIN_REMAINING_FRACTION = 0.2
"""A job that has outlasted its estimate is assumed to need this fraction of its elapsed time in addition."""
_SIMILAR_KEY_LENGTH = 4
"""Jobs whose keys share fewer components, such as a baseline and a neural model, say nothing about each other."""


class RemainingTimeEstimator:
    """Scales each job's estimate by the ratio of actual to estimated time of the most similar finished jobs."""

    def __init__(self, estimates: Mapping[Job, CostEstimate]) -> None:
        self.estimates = estimates
        self.actual_seconds: dict[tuple[object, ...], float] = defaultdict(float)
        self.estimated_seconds: dict[tuple[object, ...], float] = defaultdict(float)

    def record_duration(self, job: Job, seconds: float) -> None:
        """Add `seconds`, the actual duration of `job`, and its estimate to the totals of each of its groups."""
        for key in self._get_group_keys(job):
            self.actual_seconds[key] += seconds
            self.estimated_seconds[key] += self.estimates[job].seconds if job in self.estimates else 1

    def estimate_remaining_seconds(
        self, jobs: Sequence[Job], elapsed_seconds: Mapping[Job, float], concurrency: int
    ) -> float | None:
        """Return the seconds until `jobs` have finished, or None if nothing indicates the duration of a trained model.

        `elapsed_seconds` has the running jobs, and `concurrency` is the number of jobs that can run at once.
        """
        durations = []
        for job in sorted(jobs, key=lambda job: job not in elapsed_seconds):
            seconds, elapsed = self._estimate_duration(job), elapsed_seconds.get(job, 0)
            if seconds is None and job.stage == "fit":
                return None
            durations.append(max((seconds or 0) - elapsed, MIN_REMAINING_FRACTION * elapsed))
        return compute_wall_seconds(durations, concurrency)

    def _estimate_duration(self, job: Job) -> float | None:
        """Return the corrected estimate for `job`, or None if it was not profiled and no similar job has finished."""
        keys = self._get_group_keys(job)
        key = next((key for key in keys if key in self.actual_seconds), None)
        ratio = self.actual_seconds[key] / self.estimated_seconds[key] if key else None
        if job not in self.estimates:
            return ratio
        return self.estimates[job].seconds * (ratio or 1) ** (1 if key == keys[0] else 1 - PRIOR_WEIGHT)

    def _get_group_keys(self, job: Job) -> list[tuple[object, ...]]:
        """Return the keys of the groups of similar jobs that `job` belongs to, from most to least specific."""
        record = job.record
        key = job in self.estimates, job.stage, record.card.deterministic, record.task, record.dataset, record.model
        return [key[:length] for length in range(len(key), _SIMILAR_KEY_LENGTH - 1, -1)]
