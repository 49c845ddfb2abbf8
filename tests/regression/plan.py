"""The training runs of the regression tests. `./run_all.sh accept` executes this module to store them as baselines."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import bench
from bench.registry import Registry
from tests.regression.first_steps import write_baseline
from tests.regression.readme import update_generated_blocks

BASELINE_DIRECTORY = Path(__file__).parent / "baselines"
REAL_DATASET = "tgredial-mini"
BASELINE_SEED_COUNT = 3
STEP_LIMITS = {"*.max_steps": 60, "*.reply_max_steps": 40}


def train_models(dataset, output_directory, models=None, **options):
    """Train `models` on `dataset` with `STEP_LIMITS`. `options` override the arguments of `bench.run`.

    The default `models` exclude `llm-api`, which needs a server. On `REAL_DATASET` they also exclude the local LLMs,
    which need a download there. On `demo` those are small and randomly initialized.
    """
    groups = ["main", "other", "ours", *([] if dataset == REAL_DATASET else ["optional"])]
    models = models or [name for name in Registry().list_models_in_groups(*groups) if name != "llm-api"]
    options = {"tasks": "topic,reply", "seeds": 1, "changes": STEP_LIMITS, "jobs": 1} | options
    return bench.run(
        models, dataset, profile="quick", device="cpu", out=output_directory, offline=True, cases=False, **options
    )


def regenerate_baseline(dataset):
    """Replace the baseline of `dataset` with new runs of `BASELINE_SEED_COUNT` seeds."""
    with tempfile.TemporaryDirectory() as output_directory:
        train_models(dataset, output_directory, seeds=BASELINE_SEED_COUNT, jobs=None)
        shutil.rmtree(BASELINE_DIRECTORY / dataset, ignore_errors=True)
        ignore = shutil.ignore_patterns(
            "predictions.jsonl", "checkpoint.zip", "answers.*", "labels-*", "repeat.toml", "report.html", ".*"
        )
        shutil.copytree(output_directory, BASELINE_DIRECTORY / dataset, ignore=ignore)


if __name__ == "__main__":
    if not os.environ.get("BENCH_DATA"):
        sys.exit(f"BENCH_DATA is not set. Set it to the data directory, which the {REAL_DATASET} baseline requires.")
    with tempfile.TemporaryDirectory() as cache_directory:  # The tests also start with an empty cache.
        os.environ["BENCH_CACHE"] = cache_directory
        for name in ("demo", REAL_DATASET):
            regenerate_baseline(name)
        write_baseline()
    update_generated_blocks()
