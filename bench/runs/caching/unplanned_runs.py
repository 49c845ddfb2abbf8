"""Marks the stored runs that a command does not plan, but that today's code or inputs would not reproduce."""

from collections.abc import Sequence

from bench.console import console
from bench.fingerprint.reachability import USER_MODULE_PREFIX
from bench.runs.caching.input_state import find_changed_inputs
from bench.runs.caching.invalidation import find_differing_keys, find_source_changes
from bench.runs.planning.job import Job
from bench.runs.planning.planner import Planner
from bench.runs.storage.output_directory import load_records
from bench.runs.storage.record import RunRecord
from bench.runs.storage.run_store import save_record


def mark_stale_runs(planner: Planner, planned_jobs: Sequence[Job], keep_stored: bool) -> None:
    """Update `stale` in the records of the variants that are not among `planned_jobs`.

    A loaded plugin's runs are checked on every dataset, and a built-in model's on the datasets of `planned_jobs`.
    """
    planned_records = {job.record.path_components[:-1]: job.record for job in planned_jobs}
    planned_datasets, marked_labels = {record.dataset for record in planned_records.values()}, set()
    for run_directory, stored in load_records(planner.output_directory).items():
        entry = planner.registry.entries.get(stored.model)
        if not entry or stored.profile == "outside" or stored.path_components[:-1] in planned_records:
            continue
        if stored.dataset in planned_datasets or entry.is_plugin:
            default_record = planned_records.get((*stored.path_components[:4], "default"))
            causes = _find_causes(planner, stored, default_record, keep_stored)
            if causes != stored.stale:
                save_record(run_directory, stored.model_copy(update={"stale": causes}))
            marked_labels.update(["/".join(stored.path_components[3:5]).removesuffix("/default")] * bool(causes))
    if marked_labels:
        console.print(
            f"These stored rows are stale, so they are marked ¶ and not tested: {', '.join(sorted(marked_labels))}. "
            "Run them again or, if only topicbench has changed, add --keep-stored."
        )


def _find_causes(planner: Planner, stored: RunRecord, default_record: RunRecord | None, keep_stored: bool) -> list[str]:
    """Return the source files, inputs and settings that have changed since `stored` was made.

    `default_record` is the planned default variant of the same model, with which `stored` is compared in tables.
    """
    importer, task_hashes, _ = planner.get_model_source(stored.model)
    entry = planner.registry.get_entry(stored.model)
    training_changes, inference_changes = find_source_changes(stored.code, task_hashes[stored.task])
    causes = [
        name
        for name in (*training_changes, *(() if stored.partner else inference_changes))
        if not keep_stored or name.startswith(USER_MODULE_PREFIX)
    ]
    plugin_directory = importer.modules[entry.module].path.parent if entry.is_plugin else None
    causes += find_changed_inputs(stored.inputs, plugin_directory, trust_untracked=keep_stored)
    if default_record:
        expected = default_record.hyperparameters | stored.variant.changes
        common_keys = expected.keys() & stored.hyperparameters.keys() - stored.variant.changes.keys()
        causes += [key for key in find_differing_keys(stored.hyperparameters, expected) if key in common_keys]
        if stored.graph and default_record.graph and stored.graph_fingerprint != default_record.graph_fingerprint:
            causes.append("graph")
    return causes
