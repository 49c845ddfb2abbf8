"""Factories for synthetic runs, which are saved in the same format as real runs, and readers for report files."""

import json
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from bench.data.corpus import Corpus, Dialogue, Turn
from bench.data.sampling import get_sample_indices
from bench.metadata import EpochMetrics, ModelMetadata
from bench.runs.storage.record import DatasetMetadata, ResourceUsage, RunRecord, SourceHashes, Variant
from bench.runs.storage.run_store import PREDICTIONS_FILE, save_run

UNSAFE_NAMES = ["<script>alert(1)</script>", "a_b & 50%", "x|y", "=1+1", "[bold]*$\\frac$*[/x]", "_under"]
"""Names that need escaping in HTML, LaTeX, Markdown, CSV, Rich markup or matplotlib."""
TRIVIAL_METADATA = {"group": "trivial", "deterministic": True}


def make_dataset_metadata(test_dialogue_count=80, **overrides):
    fields = {"title": "Toy", "family": "toy", "language": "en", "headline_track": "target", "fingerprint": "f1"}
    fields |= {"synthetic": False, "preview": False}
    fields["parts"] = dict.fromkeys(["train", "valid", "test", "topics"], "same")
    fields["dialogues"] = {"train": 600, "valid": 50, "test": test_dialogue_count}
    return DatasetMetadata(**fields | overrides)


def generate_topic_scores(rng, label_counts, accuracy):
    columns = {
        "labels": label_counts,
        "turns": label_counts,
        "hard_labels": label_counts // 2,
        "ceiling@1": label_counts * 0.8,
    }
    for cutoff, offset in ((1, 0), (3, 0.1), (5, 0.15)):
        columns[f"hit@{cutoff}"] = columns[f"turn_hit@{cutoff}"] = rng.binomial(label_counts, accuracy + offset)
        columns[f"hard_hit@{cutoff}"] = rng.binomial(label_counts // 2, (accuracy + offset) / 2)
    return columns | {"mrr": columns["hit@1"] * 0.9 + label_counts * 0.1}


def generate_reply_scores(rng, reply_counts, accuracy):
    columns = {"replies": reply_counts, "topic_replies": reply_counts, "words": reply_counts * 10}
    for metric, scale in (("bleu-1", 0.6), ("bleu-2", 0.3), ("bleu-2-only", 0.1), ("topic_rate", 1)):
        columns[metric] = reply_counts * scale * rng.normal(accuracy, 0.02, len(reply_counts))
    columns |= {"rare_replies": reply_counts, "rare_f1": columns["bleu-2"] / 2}
    return columns | {"ppl": reply_counts * 10 * rng.normal(5 - 2 * accuracy, 0.05, len(reply_counts))}


def generate_self_play_scores(rng, weights, accuracy):
    """Return score columns that exclude every fourth dialogue. A success takes `1 + round(4 * accuracy)` turns."""
    is_included, columns = np.arange(len(weights)) % 4 > 0, {}
    for prefix in ("near_", "far_"):
        success = is_included * (rng.random(len(weights)) < accuracy)
        sums = {"conversations": is_included * 1, "success": success * 1, "turns": success * (1 + round(4 * accuracy))}
        sums |= {"smooth_success": success * rng.binomial(1, 0.8, len(weights))}
        sums |= {"coherence": is_included * rng.normal(accuracy - 0.2, 0.05, len(weights))}
        columns |= {prefix + name: values for name, values in sums.items()}
    return columns | {name: columns[f"near_{name}"] + columns[f"far_{name}"] for name in sums}


SCORE_GENERATORS = {"topic": generate_topic_scores, "self-play": generate_self_play_scores}


def save_runs(
    output_directory, model, accuracy, seeds=(0, 1, 2), *, metadata=None, columns=None, permuted=None, **fields
):
    """Save and return one synthetic run per seed.

    Args:
        accuracy: The expected hit@1, topic rate or success rate, depending on the task.
        metadata: Overrides of `ModelMetadata` fields.
        columns: Score columns to add or replace, each as a multiple of the dialogue's label or reply count.
        permuted: For each model input, the fraction of the hits that remain when that input is permuted.
        fields: Overrides of `RunRecord` fields.
    """
    fields = {"dataset": "toy", "track": "target", "task": "topic", "profile": "cpu"} | fields
    task, dataset_metadata = fields["task"], fields.setdefault("data", make_dataset_metadata())
    variant = fields.setdefault("variant", Variant())
    fields.setdefault("settings", {"history": 7, "width": 8} | variant.changes)
    metadata = ModelMetadata(**{"title": model.upper(), "group": "main"} | (metadata or {}))
    weights = np.random.default_rng(0).integers(4, 12, dataset_metadata.dialogues["test"])
    is_sampled = np.isin(range(len(weights)), [*get_sample_indices(len(weights), fields.get("test_dialogues"))])
    curve = [
        EpochMetrics(
            stage=task,
            epoch=epoch,
            steps=epoch,
            examples=epoch,
            loss=1 / epoch,
            score=accuracy - 0.2 / epoch,
            seconds=epoch,
        )
        for epoch in range(1, 1 if metadata.deterministic else 13)
    ]
    runs = []
    for seed in seeds:
        rng = np.random.default_rng([seed, zlib.crc32(f"{model}{variant.name}".encode())])
        scores = SCORE_GENERATORS.get(task, generate_reply_scores)(rng, weights, accuracy)
        scores |= {name: weights * factor for name, factor in (columns or {}).items()}
        for input_name, fraction in (permuted or {}).items():
            for metric in ("hit@1", "hit@3", "hit@5"):
                scores[f"{metric}/{input_name}"] = rng.binomial(scores[metric], fraction)
        totals = {}
        if task == "reply":
            totals = {f"distinct-{order}": order * accuracy / 5 + rng.normal(0, 0.001) for order in (1, 2)}
            totals["distinct_replies"] = accuracy
        cost = ResourceUsage(train_seconds=0 if metadata.deterministic else rng.uniform(1, 600))
        key = f"{model}-{accuracy}-{seed}"
        generated_fields = {"key": key, "identity": key, "totals": totals, "curve": curve, "cost": cost}
        generated_fields["code"] = SourceHashes(fit={"net.py": "1"})
        record = RunRecord(model=model, seed=seed, card=metadata, **generated_fields | fields)
        masked_scores = pd.DataFrame({name: values * is_sampled for name, values in scores.items()})
        runs.append(save_run(output_directory, record, masked_scores))
    return runs


def make_ablation(name):
    return Variant(name=name, kind="ablation", changes={name: True})


def make_copy_head_variant():
    return Variant(name="copy-head", kind="copy-head", changes={"copy_head": True})


def make_sweep_variant(key, value):
    return Variant(name=f"{key}={value}", kind="sweep", changes={key: value})


def make_train_subset_fields(fraction, base_variant=None):
    """Return the record fields of a run on `fraction` of the training dialogues, with the `--set` `base_variant`."""
    name, changes = f"train={fraction}", {}
    if base_variant:
        name, changes = f"{name},{base_variant.name}", base_variant.changes
    variant = Variant(name=name, kind="share", share=fraction, changes=changes)
    return {"variant": variant, "train_dialogues": round(600 * fraction)}


def make_corpus(dialogue_count=12):
    def make_dialogue(index):
        topic = ["茶叶", "$x^$"][index % 2]
        turns = (
            Turn("user", f"我家的花园 <b>{index}</b>", ("花园",)),
            Turn("bot", f"来一杯{topic}", (topic,), labels=(topic,), is_reply=True, target=("蜜蜂",)),
        )
        return Dialogue(f"d{index}", turns, personas={"bot": ("我养蜜蜂", f"我喜欢{topic}")})

    split = tuple(map(make_dialogue, range(dialogue_count)))
    return Corpus("zh", ("花园", "茶叶", "$x^$", "蜜蜂"), split, split, split)


def write_predictions(run, corpus, **prediction):
    """Write the same `prediction` for turn 1 of each test dialogue in `corpus` to the predictions file of `run`."""
    lines = [json.dumps({"id": f"{dialogue.id}:1", **prediction}) for dialogue in corpus.test]
    (run.directory / PREDICTIONS_FILE).write_text("\n".join(lines) + "\n")


def extract_release(version, destination):
    """Extract the output directory that release `version` wrote to `destination`, and return `destination`."""
    with tarfile.open(Path(__file__).with_name(f"release-{version}.tar.xz")) as archive:
        archive.extractall(destination, filter="data")
    return destination


def read_table_row(output_directory, label, filename="leaderboard.md"):
    """Return the cells of the first Markdown table row in `filename` whose first cell is `label`."""
    lines = (output_directory / filename).read_text().splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return next(row for row in rows if row[:1] == [label])


def read_files(directory):
    """Return the content of each file below `directory`, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def normalize_whitespace(text):
    return " ".join(text.split())
