"""Determines which stages of a stored run are stale."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench.data.sampling import contains_sample
from bench.fingerprint.reachability import USER_MODULE_PREFIX
from bench.runs.caching.input_state import find_changed_inputs
from bench.runs.planning.job import Job, Stage
from bench.runs.storage.model_outputs import has_valid_outputs
from bench.runs.storage.record import RunRecord, SourceHashes
from bench.runs.storage.run_store import CHECKPOINT_FILE, OUTPUTS_FILE, SCORES_FILE, matches_checksum

EARLIER_RELEASE = "all of release 0.1.0"
"""The cause that is reported for a run of release 0.1.0, whose record has no per-file source hashes."""


@dataclass(frozen=True)
class CacheStatus:
    """The result of comparing a stored run with a requested run."""

    stage: Stage | None
    """The first stale stage, or None if the stored run is valid."""
    record: RunRecord
    """The record to continue from."""
    causes: tuple[str, ...] = ()
    """The source files and the inputs that have changed."""
    can_keep_stored: bool = False
    """Whether `--keep-stored` would avoid the retraining, because only built-in source files have changed."""

    def build_job(self, requested_job: Job) -> Job:
        """Return a copy of `requested_job` that continues from `record` at `stage`."""
        return replace(requested_job, record=self.record, stage=self.stage or "scores")


def get_cache_status(job: Job, stored: RunRecord, run_directory: Path, keep_stored: bool) -> CacheStatus:
    """Compare `stored`, the record in `run_directory`, with `job.record`, and return a status with the stale stage.

    If `keep_stored` is true, ignore changed hashes of built-in source files in the training and inference stages.
    """
    requested = job.record
    training_changes, inference_changes = find_source_changes(stored.code, requested.code)
    # A setting that only one of the records has was added or removed by the source change.
    changed_settings = {
        key
        for key in find_differing_keys(stored.hyperparameters, requested.hyperparameters)
        if key in stored.settings and training_changes
    }
    if stored.task == "topic":
        changed_settings.discard("reply_max_steps")  # A topic run has no reply stage.
    is_same_run = stored.key == requested.key or (
        training_changes
        and not changed_settings & requested.settings.keys()
        and _has_same_data_and_variant(stored, requested)
    )
    if not is_same_run:
        return CacheStatus("fit", requested, tuple(training_changes))
    input_changes, plugin_changes = (
        find_changed_inputs(stored.inputs, job.plugin_directory, trust_untracked=keep_stored),
        [name for name in training_changes if name.startswith(USER_MODULE_PREFIX)],
    )
    if input_changes or plugin_changes:
        return CacheStatus("fit", requested, (*training_changes, *input_changes))
    if training_changes and not keep_stored:
        return CacheStatus("fit", requested, tuple(training_changes), can_keep_stored=True)

    # A server may have other weights by now. The response cache checks that with one request.
    asks_server = bool(stored.counts.get("model_versions")) and not keep_stored
    accepted_changes = sorted({*stored.kept, *training_changes, *inference_changes}) if keep_stored else stored.kept
    updated = _refresh_metadata(stored, requested).model_copy(update={"kept": accepted_changes, "stale": []})
    outputs_valid, scores_valid = (
        has_valid_outputs(run_directory, stored),
        matches_checksum(run_directory / SCORES_FILE, stored.scores_sha256),
    )
    needs_scoring = stored.code.scores != requested.code.scores or not scores_valid
    sample_too_small = not contains_sample(stored.test_dialogues, requested.test_dialogues)
    needs_inference = (
        (inference_changes and not keep_stored)
        or asks_server
        or not (scores_valid or outputs_valid)
        or sample_too_small
    )
    # A committed run has no checkpoint, and one of format 2 has no replies. Its scores then remain valid.
    if needs_inference or (not outputs_valid and (needs_scoring or (run_directory / OUTPUTS_FILE).exists())):
        if (run_directory / CHECKPOINT_FILE).exists():
            updated = (
                updated.model_copy(update={"test_dialogues": requested.test_dialogues}) if sample_too_small else updated
            )
            return CacheStatus(
                "answers",
                _update_source_hashes(updated, requested, scorer_version=requested.scorer),
                tuple(inference_changes),
            )
        if needs_inference:
            can_keep_stored = (scores_valid or outputs_valid) and not sample_too_small
            return CacheStatus("fit", requested, tuple(inference_changes), can_keep_stored=can_keep_stored)
    if needs_scoring and outputs_valid:
        # Outputs that `--keep-stored` retained despite a change to the inference code keep their scorer version.
        scorer_version = stored.scorer if inference_changes else requested.scorer
        return CacheStatus("scores", _update_source_hashes(updated, requested, scorer_version=scorer_version))
    return CacheStatus(None, updated)


def find_source_changes(stored: SourceHashes, current: SourceHashes) -> tuple[list[str], list[str]]:
    """Return the files whose hashes differ in the training stage, and those in the inference stage."""
    if not stored.fit:
        return [EARLIER_RELEASE], []
    return find_differing_keys(stored.fit, current.fit), find_differing_keys(stored.answers, current.answers)


def find_differing_keys(stored: dict, requested: dict) -> list[str]:
    """Return the sorted keys whose values differ between `stored` and `requested`. A missing key counts as None."""
    return sorted(key for key in stored | requested if stored.get(key) != requested.get(key))


def _has_same_data_and_variant(stored: RunRecord, requested: RunRecord) -> bool:
    """Return whether both records have the same graph, profile, variant type, training fraction and data."""
    if requested.graph and stored.graph_fingerprint != requested.graph_fingerprint:
        return False
    signatures = {
        (record.profile, record.variant.kind, record.variant.share, record.data.fingerprint)
        for record in (stored, requested)
    }
    return len(signatures) == 1


def _refresh_metadata(stored: RunRecord, requested: RunRecord) -> RunRecord:
    """Return a copy of `stored` with the key, metadata and training and inference source hashes of `requested`."""
    metadata = requested.card.model_copy(update={"deterministic": requested.card.deterministic and stored.repeats})
    hashes = requested.code.model_copy(update={"scores": stored.code.scores})
    settings = {key: stored.settings.get(key, value) for key, value in requested.settings.items()}
    copied_fields = {"variant_description": requested.variant_description} | {
        name: getattr(requested, name)
        for name in ("key", "source", "graph", "tuning_trials", "parent_model", "overrides")
    }
    dataset_metadata = requested.data.model_copy(update={"fingerprint_with_graph": stored.data.fingerprint_with_graph})
    return stored.model_copy(
        update=copied_fields | {"card": metadata, "data": dataset_metadata, "code": hashes, "settings": settings}
    )


def _update_source_hashes(record: RunRecord, requested: RunRecord, scorer_version: int) -> RunRecord:
    """Return a copy of `record` with `scorer_version`, and with the source hashes of `requested` for all stages."""
    return record.model_copy(update={"code": requested.code, "scorer": scorer_version})
