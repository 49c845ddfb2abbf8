"""Tests of hyperparameter tuning, and of the ablations and sweeps that models declare."""

import json
import math
import statistics
from contextlib import redirect_stderr
from dataclasses import asdict
from io import StringIO
from types import SimpleNamespace

import pytest

import bench
from bench import BenchError, Range
from bench.registry import Registry
from bench.runs.execution.trials import should_prune
from bench.runs.planning.variants import VariantRequest
from bench.runs.storage.run_store import load_record
from bench.testing.fixtures import load_small_corpus
from bench.tuning.sampler import Trial, propose_settings
from tests.helpers import PATH_GRU_PLUGIN, run_in_process, use_in_process_worker


def write_dataset(directory, test_dialogues, valid_dialogues=None):
    directory.mkdir(parents=True)
    corpus = load_small_corpus()
    splits = {"train": corpus.train, "valid": valid_dialogues or corpus.valid, "test": test_dialogues}
    for split, dialogues in splits.items():
        records = [{"turns": [asdict(turn) for turn in dialogue.turns]} for dialogue in dialogues]
        (directory / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return directory


def tune_plugin(plugin, dataset, trial_count, output_directory):
    with use_in_process_worker():
        return bench.tune(None, dataset, plugins=plugin, trials=trial_count, out=output_directory, device="cpu", jobs=1)


def simulate_search(default_rate, optimal_rate, trial_count):
    """Return the rates that the sampler tries if the score is highest at `optimal_rate`."""
    search_space, trials = {"rate": Range(1e-4, 1e-2, log=True)}, []
    for _ in range(trial_count):
        settings = propose_settings(search_space, trials) if trials else {"rate": default_rate}
        trials.append(Trial(settings=settings, score=-abs(math.log(settings["rate"] / optimal_rate))))
    return [trial.settings["rate"] for trial in trials]


@pytest.fixture(scope="module")
def resumed_tuning(tmp_path_factory):
    """The result of tuning `path-gru` for 2 trials and resuming up to 4, with the messages of the second call."""
    directory = tmp_path_factory.mktemp("tuning")
    dataset = write_dataset(directory / "chats", load_small_corpus().test[:2])
    tune_plugin(PATH_GRU_PLUGIN, dataset, 2, directory)
    with redirect_stderr(StringIO()) as stderr:
        summary = tune_plugin(PATH_GRU_PLUGIN, dataset, 4, directory)
    return SimpleNamespace(
        dataset=dataset, summary=summary, stderr=stderr.getvalue(), tuned_path=directory / "tuned.json"
    )


def test_resumed_tuning_runs_only_missing_trials(resumed_tuning):
    assert resumed_tuning.stderr.count("Trial ") == 2


def test_tuning_is_independent_of_resumption_and_test_split(resumed_tuning, tmp_path):
    other_dataset = write_dataset(tmp_path / "chats", load_small_corpus().test[2:4])
    assert resumed_tuning.summary.equals(tune_plugin(PATH_GRU_PLUGIN, other_dataset, 4, tmp_path / "out"))


def test_best_trial_scores_at_least_default(resumed_tuning):
    assert resumed_tuning.summary["best"][0] >= resumed_tuning.summary["default"][0]


def test_run_applies_tuned_settings(resumed_tuning, tmp_path):
    run_in_process(
        None, resumed_tuning.dataset, plugins=PATH_GRU_PLUGIN, seeds=1, tuned=resumed_tuning.tuned_path, out=tmp_path
    )
    record = json.loads(next(tmp_path.glob("runs/**/path-gru/default/*/run.json")).read_text())
    assert record["settings"].items() >= resumed_tuning.summary["settings"][0].items()
    assert record["tuning_trials"] == 4


def test_run_rejects_settings_tuned_in_other_profile(resumed_tuning, tmp_path):
    with pytest.raises(BenchError, match="tuned in the 'quick' profile"):
        run_in_process(
            None,
            resumed_tuning.dataset,
            plugins=PATH_GRU_PLUGIN,
            profile="cpu",
            tuned=resumed_tuning.tuned_path,
            out=tmp_path,
        )


def test_trial_score_is_validation_mrr(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "from bench.models.topic_baselines import Copy\nclass Mine(Copy): name, search = 'mine', {'history': (7,)}"
    )
    corpus = load_small_corpus()
    dataset = write_dataset(tmp_path / "original" / "chats", corpus.test)
    swapped_dataset = write_dataset(tmp_path / "swapped" / "chats", corpus.valid, valid_dialogues=corpus.test)
    actual = tune_plugin(plugin, dataset, 1, tmp_path)["best"][0]
    scores = run_in_process("copy", swapped_dataset, out=tmp_path / "out").scores
    expected = scores.query("model == 'copy' and metric == 'mrr'")["mean"].item()
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model_name", "variant_type", "expected_count"),
    [
        ("petd", "ablation", 8),
        ("sgta", "ablation", 7),
        ("petd", "sweep", 6),  # The other 2 of the 8 published points equal the default run.
    ],
)
def test_model_declares_published_variants(model_name, variant_type, expected_count):
    request = VariantRequest(Registry().load_model_class(model_name), "cpu", ablations=True, declared_sweeps=True)
    assert sum(variant.kind == variant_type for variant in request.list_variants("topic", "tgredial")) == expected_count


@pytest.mark.parametrize("default_rate", [3e-4, 1e-3, 4e-3])
def test_first_three_trials_bracket_optimal_default(default_rate):
    rates = simulate_search(default_rate, optimal_rate=default_rate, trial_count=3)
    assert min(rates) < default_rate < max(rates)


def test_sampler_converges_to_optimum():
    rates = simulate_search(1e-3, optimal_rate=5e-3, trial_count=25)
    assert 3e-3 < statistics.median(rates[12:]) < 8e-3


def test_cpu_profile_learning_rates_are_inside_search_ranges():
    registry = Registry()
    for model_name in registry.list_models_in_groups("main", "other", "ours", "optional"):
        model_class = registry.load_model_class(model_name)
        settings = VariantRequest(model_class, "cpu").build_settings({})
        for key in {"learning_rate", "reply_learning_rate"} & set(model_class.search):
            assert model_class.search[key].low < getattr(settings, key) < model_class.search[key].high, model_name


def test_first_seed_continues_from_best_trial(resumed_tuning, tmp_path):
    options = {"plugins": PATH_GRU_PLUGIN, "seeds": 1, "tuned": resumed_tuning.tuned_path}
    records = []
    for rerun in (False, True):
        run_in_process(None, resumed_tuning.dataset, out=tmp_path, rerun=rerun, **options)
        records.append(load_record(next(tmp_path.glob("runs/*/*/topic/path-gru/default/seed-1"))))
    continued, retrained = records
    assert continued.predictions_sha256 == retrained.predictions_sha256
    assert (continued.cost.attempts, retrained.cost.attempts) == (2, 1)


def test_only_best_trial_retains_training_state(resumed_tuning):
    assert len(list(resumed_tuning.tuned_path.parent.glob(".work/trial-*"))) == 1


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.1], False), ([0.1, 0.3], True), ([0.1, 0.5], False), ([0.7, 0.1], False), ([0.1, 0.5, 0.5, 0.5], False)],
)
def test_pruning_compares_best_score_with_median_from_second_epoch(curve, expected):
    assert should_prune(curve, [[0.2, 0.4, 0.6]]) == expected


def test_pruned_trial_stops_early_and_is_not_selected(tmp_path):
    plugin = tmp_path / "path_gru.py"
    search_line = '    search = {"learning_rate": (1e-7,)}\n    takes_copy_head'
    plugin.write_text(PATH_GRU_PLUGIN.read_text().replace("    takes_copy_head", search_line))
    with use_in_process_worker():
        summary = bench.tune(None, "demo", plugins=plugin, trials=2, prune=True, out=tmp_path, device="cpu", jobs=1)
    _, pruned_trial = json.loads(next(tmp_path.glob("trials/*.json")).read_text())
    assert (pruned_trial["score"], len(pruned_trial["curve"])) == (None, 2)
    assert summary["settings"][0] == {"learning_rate": 0.003}
