"""The experiments that make up `results/reference`, as numbered lines in order of priority."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from bench.arguments import parse_names
from bench.registry import Registry
from bench.runs.planning.variants import TuningResult, VariantRequest
from bench.tasks import TASKS

RESULTS_DIRECTORY = Path(__file__).parent.parent / "results"
REFERENCE_DIRECTORY = RESULTS_DIRECTORY / "reference"
TGREDIAL, PERSONACHAT, DURECDIAL = "tgredial", "personachat", "durecdial"
GRAPHS = {TGREDIAL: "hownet", PERSONACHAT: "conceptnet-subset"}


@dataclass(frozen=True)
class Experiment:
    """The arguments of one call to `bench.run`."""

    line: int
    dataset: str
    models: list[str]
    seed_count: int
    options: dict[str, Any] = field(default_factory=dict)
    """Additional keyword arguments of `bench.run`."""
    profile: str = "cpu"

    @property
    def output_directory(self) -> Path:
        """`REFERENCE_DIRECTORY`, or its subdirectory for a profile other than `cpu`."""
        return REFERENCE_DIRECTORY if self.profile == "cpu" else REFERENCE_DIRECTORY / self.profile


def list_official_experiments(registry: Registry) -> list[Experiment]:
    """Return the experiments on the official splits."""
    main_models = registry.list_models_in_groups("main")
    topic_models = [
        name
        for name in registry.list_models_in_groups("main", "other", "ours")
        if "topic" in registry.load_model_class(name).tasks
    ]
    english_models, reply_options = [*main_models, "mgcg", "pmi", "kernel", "ranker"], {"tasks": "reply,self-play"}
    return [
        Experiment(1, TGREDIAL, topic_models, 3),
        Experiment(2, PERSONACHAT, english_models, 3),
        Experiment(3, TGREDIAL, ["petd", "sgta"], 3, {"ablations": True}),
        Experiment(3, TGREDIAL, ["sgta"], 3, profile="paper"),
        Experiment(4, TGREDIAL, topic_models, 2, {"tracks": "no-target"}),
        Experiment(5, TGREDIAL, [*main_models, "mgcg", "transformer", "kbrd", "kgsf"], 1, reply_options),
        Experiment(6, PERSONACHAT, main_models, 1, reply_options),
        Experiment(7, PERSONACHAT, ["petd"], 2, {"ablations": True}),
        Experiment(7, TGREDIAL, topic_models, 2, {"sweeps": True, "copy_head": True}),
        Experiment(8, DURECDIAL, english_models, 2),
    ]


def list_mini_experiments() -> list[Experiment]:
    """Return the experiments that renew the minis' rows of PETD and Ranker, whose default settings have changed."""
    tgredial, personachat, durecdial = (f"{dataset}-mini" for dataset in (TGREDIAL, PERSONACHAT, DURECDIAL))
    return [
        Experiment(9, dataset, [model_name], seed_count, options)
        for model_name, dataset, seed_count, options in [
            ("petd", tgredial, 5, {"copy_head": True}),
            ("petd", tgredial, 2, {"ablations": True, "sweeps": True}),
            ("petd", tgredial, 2, {"tracks": "no-target"}),
            ("petd", tgredial, 1, {"tasks": "reply,self-play"}),
            ("petd", personachat, 3, {"copy_head": True}),
            ("petd", personachat, 1, {"ablations": True}),
            ("petd", personachat, 1, {"tracks": "target"}),
            ("petd", personachat, 1, {"tasks": "reply,self-play"}),
            ("petd", durecdial, 5, {"copy_head": True}),
            ("petd", durecdial, 2, {"ablations": True}),
            ("ranker", tgredial, 5, {}),
            ("ranker", tgredial, 1, {"tracks": "no-target"}),
            ("ranker", personachat, 2, {}),
            ("ranker", durecdial, 2, {}),
        ]
    ]


def list_planned_runs(registry: Registry, experiment: Experiment) -> list[tuple[str, ...]]:
    """Return the path components of each run of `experiment`, including those of the trivial baselines."""
    dataset, options, paths = registry.datasets[experiment.dataset].load_class(), experiment.options, []
    track = options.get("tracks", dataset.headline_track)
    for model_name, task in product(
        [*experiment.models, *registry.list_models_in_groups("trivial")], parse_names(options.get("tasks", "topic"))
    ):
        model_class = registry.load_model_class(model_name)
        if TASKS[task].is_supported_by(model_class.tasks):
            is_deterministic = model_class.build_metadata(TASKS[task].training_task.name).deterministic
            variant_options = (options.get(option, False) for option in ("ablations", "sweeps", "copy_head"))
            request = VariantRequest(model_class, experiment.profile, TuningResult(), {}, {}, *variant_options)
            paths += [
                (experiment.dataset, track, task, model_name, variant.name, f"seed-{seed + 1}")
                for variant in request.list_variants(task, dataset.family)
                for seed in range(1 if is_deterministic else experiment.seed_count)
            ]
    return paths
