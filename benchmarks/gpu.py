"""Measure the GPU goals at the `paper` size on TG-ReDial, with random weights in the real architectures.

Run it as `python -m benchmarks.gpu`, in a clone. It downloads no pretrained model. docs/speed.md gives the method.
"""

import math
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from transformers import BertConfig, BertModel, BertTokenizer, GPT2Config, GPT2LMHeadModel

from bench.arguments import parse_names
from bench.data.dataset import DataFolder
from bench.data.examples import TrainingData, build_training_data
from bench.errors import BenchError
from bench.registry import Registry
from bench.runs.planning.graphs import resolve_graphs
from bench.runs.planning.run_data import RunData
from bench.settings import Settings
from benchmarks.crslab import install_crslab, measure_crslab_rate
from benchmarks.release import compare_with_release, compute_geometric_mean, compute_speedups, print_comparison

VOCABULARY_SIZE = 21_128
"""That of bert-base-chinese and of the Chinese GPT-2."""
DIALOGUE_COUNTS = 1500, 80, 1
"""The training, validation and test dialogues of a trial. Its steps all lie within the first epoch."""
WARMUP_STEPS, TIMED_STEPS = 24, 30
MEMORY_PER_TRIAL = 7e9


def save_random_models(data: TrainingData, directory: Path) -> dict[str, str]:
    """Save an untrained BERT-base and GPT-2 with a token for each character, and return the settings that name them."""
    characters = sorted(set("".join([*data.topics, *data.train.texts]).lower()) - set(" \t\n"))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"[unused{index}]" for index in range(VOCABULARY_SIZE - len(tokens))]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    networks = {
        "encoder": BertModel(BertConfig(vocab_size=VOCABULARY_SIZE)),
        "gpt2": GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY_SIZE, bos_token_id=2, eos_token_id=3)),
    }
    for setting, network in networks.items():
        network.save_pretrained(directory / setting)
        tokenizer.save_pretrained(directory / setting)
    return {setting: str(directory / setting) for setting in networks}


def estimate_epoch_seconds(results: pd.DataFrame, data: TrainingData) -> pd.DataFrame:
    """Return each model's seconds per topic epoch on all of `data`, with validation, and its `patience`."""
    rows = {}
    for name, timings in results["current"].iterrows():
        settings = Registry().load_model_class(str(name)).build_settings("paper")
        step_count = math.ceil(len(data.train.topic_examples) / settings.batch_size)
        seconds = step_count * timings["topic step"] + len(data.valid.topic_examples) * timings["topic query"]
        rows[name] = {"seconds per epoch": seconds, "patience": settings.patience}
    return pd.DataFrame(rows).T


def main(
    models: Annotated[str, typer.Option(help="Separated by commas. [default: the nine main models]")] = "",
    offline: Annotated[bool, typer.Option(help="Download no dataset.")] = False,
) -> None:
    """Print the speed-ups over release 0.2.0 and over CRSLab, and the time of an epoch of each model."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device. `python -m benchmarks.release` measures a CPU.")
    model_names = parse_names(models) or Registry().list_models_in_groups("main")
    memory_limit = int(torch.cuda.get_device_properties(0).total_memory // MEMORY_PER_TRIAL)
    try:
        run_data = RunData.from_name("tgredial", DataFolder.find(offline=offline))
        corpus = replace(run_data.corpus, graph=replace(run_data, requested_graphs=resolve_graphs(["hownet"])).graph)
        data = build_training_data(corpus, "target", Settings().history)
        with tempfile.TemporaryDirectory() as directory:
            overrides = save_random_models(data, Path(directory))
            results = compare_with_release(
                model_names,
                corpus.truncate_splits(*DIALOGUE_COUNTS),
                job_count=max(min(os.cpu_count() or 1, memory_limit), 1),
                track="target",
                is_synthetic=False,
                profile="paper",
                device="cuda",
                overrides=overrides,
                warmup_steps=WARMUP_STEPS,
                timed_steps=TIMED_STEPS,
                query_count=256,
            )
            print(torch.cuda.get_device_name())
            print_comparison(results)
            speedups, epochs = compute_speedups(results), estimate_epoch_seconds(results, data)
            print(epochs.to_markdown(floatfmt=".3g"))
            print(f"Training steps: {compute_geometric_mean(speedups.filter(like='step')):.2f} times release 0.2.0")
            print(f"Decoding: {compute_geometric_mean(speedups['reply query']):.2f} times release 0.2.0")
            seconds = epochs["seconds per epoch"]
            minimum_minutes = (seconds * (epochs["patience"] + 1)).sum() / 60
            print(f"One seed: {seconds.sum():.0f} s per epoch of all models, so at least {minimum_minutes:.1f} minutes")
            if "tg-crs" in model_names:
                install_crslab()
                crslab_rate = measure_crslab_rate("tg-crs", data, 10, "cuda", encoder=overrides["encoder"])
                labels_per_turn = data.label_counts.sum() / len(data.train.topic_examples)
                batch_size = Registry().load_model_class("tg-crs").build_settings("paper").batch_size
                rate = batch_size * labels_per_turn / results.loc["tg-crs", ("current", "topic step")]
                print(
                    f"TG-CRS: {rate:.0f} labels per second, {rate / crslab_rate:.2f} times CRSLab's {crslab_rate:.0f}"
                )
    except BenchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    typer.run(main)
