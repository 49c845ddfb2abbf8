"""Make the runs of `results/reference`. It resumes, and repeats only the runs that are missing or stale.

Run it as `./run_all.sh reference`.
"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import bench
from bench.arguments import parse_names
from bench.errors import BenchError
from bench.registry import Registry
from benchmarks.reference_plan import GRAPHS, Experiment, list_mini_experiments, list_official_experiments

TRIAL_COUNT = 3
LEARNING_RATE_KEYS = {"topic": "learning_rate", "reply": "reply_learning_rate"}


def tune_learning_rates(
    registry: Registry, model_names: list[str], experiment: Experiment, options: dict[str, Any]
) -> Path | None:
    """Tune the learning rate of each model's first task on the dataset of `experiment`, reusing stored trials.

    Return the path of the dataset's tuned.json, or None if it does not exist.
    """
    model_classes = {name: registry.load_model_class(name) for name in model_names}
    directory = experiment.output_directory / "tuning" / experiment.dataset
    for task, key in LEARNING_RATE_KEYS.items():
        if names := [name for name, cls in model_classes.items() if cls.tasks[0] == task and key in cls.search]:
            bench.tune(names, experiment.dataset, trials=TRIAL_COUNT, only=key, prune=True, out=directory, **options)
    return tuned_path if (tuned_path := directory / "tuned.json").exists() else None


def main(
    lines: Annotated[str, typer.Option(help="Only these lines of the plan, separated by commas.")] = "",
    models: Annotated[str, typer.Option(help="Only these, separated by commas.")] = "",
    datasets: Annotated[str, typer.Option(help="Only these, separated by commas.")] = "",
    seeds: Annotated[int, typer.Option(min=1, help="The maximum number of seeds of a row.")] = 5,
    device: str = "cpu",
    jobs: int | None = None,
    offline: Annotated[bool, typer.Option(help="Download no dataset.")] = False,
) -> None:
    """Tune each learned model's learning rate on the validation split, and run the plan line by line."""
    try:
        registry = Registry()
        requested_models = [registry.get_entry(name).name for name in parse_names(models)]
        for experiment in [*list_official_experiments(registry), *list_mini_experiments()]:
            selected_models = [name for name in experiment.models if name in requested_models or not requested_models]
            filters = (str(experiment.line), parse_names(lines)), (experiment.dataset, parse_names(datasets))
            if selected_models and all(value in allowed or not allowed for value, allowed in filters):
                graph = GRAPHS.get(experiment.dataset)
                options: dict[str, Any] = {"device": device, "jobs": jobs, "offline": offline}
                options |= {"profile": experiment.profile, "graph": graph}
                bench.run(
                    selected_models,
                    experiment.dataset,
                    tuned=tune_learning_rates(registry, selected_models, experiment, options),
                    seeds=min(experiment.seed_count, seeds),
                    out=experiment.output_directory,
                    cases=False,
                    **options,
                    **experiment.options,
                )
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
