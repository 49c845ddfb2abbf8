"""Train CRSLab's topic models and the built-in ones on the same TG-ReDial turns, and compare labels per CPU second.

Run it as `python -m benchmarks.crslab`. docs/speed.md gives the method.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Annotated, Any

import torch
import typer
from tabulate import tabulate

from bench.data.dataset import DataFolder
from bench.data.examples import Example, Split, TrainingData, build_training_data
from bench.errors import BenchError, make_unknown_name_error
from bench.files import get_cache_directory
from bench.model import RunContext
from bench.nn.cpu.aten_overrides import override_cpu_kernels
from bench.nn.trainer import Trainer
from bench.registry import Registry
from bench.runs.execution.worker_pool import create_worker_process
from bench.runs.planning.run_data import RunData
from bench.settings import Settings
from benchmarks.trial import read_clock

CONTEXT_TOKENS = 256
PROFILE_SENTENCES = 10


@dataclass(frozen=True)
class CRSLabModel:
    """A CRSLab network, with a tokenizer that gives it the same tokens as the built-in model. Id 0 is padding."""

    network: torch.nn.Module
    encode_texts: Callable[[Sequence[str]], list[list[int]]]
    vocabulary_size: int
    special_token_ids: dict[str, int | None]


def build_crslab_tg_crs(builtin_model: Any, topic_count: int) -> CRSLabModel:
    """Return CRSLab's TG-ReDial policy network, with the same pretrained encoder as `builtin_model`."""
    encoder = builtin_model.encoder

    class Policy(import_module("crslab.model.crs.tgredial.tg_policy").TGPolicyModel):  # type: ignore[misc]
        def build_model(self) -> None:
            self.dpath = encoder.name
            super().build_model()

    special_token_ids = {
        "start": encoder.cls_token_id,
        "end": encoder.sep_token_id,
        "sent_split": builtin_model.utterance_separator_id,
        "word_split": builtin_model.topic_separator_id,
    }
    network = Policy({"dataset": "TGReDial"}, "cpu", {"n_topic": topic_count}, None)
    return CRSLabModel(network, encoder.encode_texts, encoder.tokenizer.get_vocab_size(), special_token_ids)


def build_crslab_mgcg(builtin_model: Any, topic_count: int) -> CRSLabModel:
    """Return CRSLab's MGCG network, with the width and vocabulary of `builtin_model`. Token ids are shifted by one."""
    vocabulary, width = builtin_model.vocabulary, builtin_model.settings.width
    vocabulary_size, start_id, separator_id = len(vocabulary) + 1, vocabulary.start + 1, vocabulary.separator + 1
    config = {"embedding_dim": width, "hidden_size": width, "num_layers": 1, "dropout_hidden": 0}
    network_class = import_module("crslab.model.policy.mgcg.mgcg").MGCGModel
    return CRSLabModel(
        network_class(config, "cpu", {"n_topic": topic_count, "vocab_size": vocabulary_size}, None),
        lambda texts: [[token + 1 for token in row] for row in vocabulary.encode_texts(texts)],
        vocabulary_size,
        {"start": start_id, "end": separator_id, "sent_split": None, "word_split": separator_id},
    )


@dataclass(frozen=True)
class BenchmarkConfig:
    overrides: dict[str, Any]
    """Settings that override the built-in model's `paper` profile."""
    build_crslab_model: Callable[[Any, int], CRSLabModel]
    batch_count: int
    """The number of batches that are timed."""


BENCHMARK_CONFIGS = {
    "tg-crs": BenchmarkConfig({"input_tokens": CONTEXT_TOKENS}, build_crslab_tg_crs, batch_count=3),
    # MGCG uses the encoder only to initialize its word embeddings.
    "mgcg": BenchmarkConfig({"context_tokens": CONTEXT_TOKENS, "encoder": "small"}, build_crslab_mgcg, batch_count=16),
}


def install_crslab() -> None:
    """Install CRSLab into the cache directory, and make it importable.

    Its `__init__` files import libraries that can no longer be installed, so empty stub packages replace them.
    """
    directory = get_cache_directory() / "crslab"
    if not directory.is_dir():
        pip_command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(directory)]
        subprocess.run([*pip_command, "crslab==0.1.2", "loguru"], check=True)
    sys.path.append(str(directory))
    for file in directory.glob("crslab/**/__init__.py"):
        package = ModuleType(".".join(file.parent.relative_to(directory).parts))
        package.__path__ = [str(file.parent)]
        sys.modules[package.__name__] = package
    vars(sys.modules["crslab.config"])["PRETRAIN_PATH"] = ""
    vars(sys.modules["crslab.data"])["dataset_language_map"] = {"TGReDial": "zh"}
    # CRSLab's `build` would download a BERT. Both implementations load the built-in model's encoder instead.
    vars(import_module("crslab.model.base"))["build"] = lambda *arguments, **options: None
    import_module("loguru").logger.remove()


def count_history_characters(example: Example) -> int:
    return sum(len(utterance.text) for utterance in example.query.history)


def sample_examples(examples: Sequence[Example], sample_size: int) -> list[Example]:
    """Return `sample_size` examples, evenly spaced by label count and length, so a small sample is representative."""
    sorted_examples = sorted(examples, key=lambda example: (len(example.labels), count_history_characters(example)))
    return [sorted_examples[int((index + 0.5) * len(sorted_examples) / sample_size)] for index in range(sample_size)]


def measure_builtin_epoch_rate(
    model: Any, data: TrainingData, optimizer: torch.optim.Optimizer, examples: Sequence[Example]
) -> float:
    """Return the labels per CPU second of one `Trainer` epoch on `examples`, from tokenization to the last step."""
    start_time, end_times = time.process_time(), []

    def record_end_time() -> float:
        """Record the time in place of validation, and return a dummy validation score."""
        end_times.append(time.process_time())
        return 0.0

    stage = model.build_topic_stage(replace(data, train=Split((), examples), valid=Split((), examples[:1])))
    stage = replace(stage, epochs=1, validate=record_end_time)
    Trainer(stage, model.settings, model.context, optimizer, partial(model.get_learning_rate_factor, stage)).run_stage()
    return sum(len(example.labels) for example in examples) / (end_times[0] - start_time)


def measure_crslab_epoch_rate(
    crslab_model: CRSLabModel,
    data: TrainingData,
    optimizer: torch.optim.Optimizer,
    examples: Sequence[Example],
    batch_size: int,
    device: str = "cpu",
) -> float:
    """Return the labels per second, by `read_clock`, of one epoch on `examples` with CRSLab's data loader.

    Tokenization is not timed, and an incomplete last batch is dropped.
    """
    records = [
        {
            "context_tokens": crslab_model.encode_texts([utterance.text for utterance in example.query.history]),
            "context_policy": [[("", topics)] for topics in example.query.turn_topics],
            "user_profile": crslab_model.encode_texts(example.query.personas),
            "final": ("", example.query.target),
            "target": [("", example.labels)],
        }
        for example in examples
    ]
    unused_fields = dict.fromkeys(["unk", "n_entity", "pad_entity", "pad_word", "pad_topic", "ind2tok", "id2entity"])
    vocabulary_fields = {
        "pad": 0,
        "tok2ind": {token: token for token in range(crslab_model.vocabulary_size)},
        "ind2topic": crslab_model.encode_texts(data.topics),
    }
    loader = import_module("crslab.data.dataloader.tgredial").TGReDialDataLoader(
        {"context_truncate": CONTEXT_TOKENS},
        records,
        unused_fields | vocabulary_fields | crslab_model.special_token_ids,
    )
    step_count = sum(len(example.labels) for example in examples) // batch_size
    crslab_model.network.to(device).train()
    start_time = read_clock(device)
    for batch in islice(loader.get_policy_data(batch_size), step_count):
        optimizer.zero_grad()
        crslab_model.network([tensor.to(device) for tensor in batch], "train")[0].backward()
        optimizer.step()
    return step_count * batch_size / (read_clock(device) - start_time)


def prepare_benchmark(
    model_name: str, data: TrainingData, scale: int, **overrides: Any
) -> tuple[Any, list[Example], list[Example]]:
    """Return the built-in model with its network, the warm-up examples, and `scale * batch_count` batches to time."""
    config, model_class = BENCHMARK_CONFIGS[model_name], Registry().load_model_class(model_name)
    selector_class = getattr(model_class, "Selector", None) or model_class
    model: Any = selector_class(model_class.build_settings("paper", config.overrides | overrides), RunContext())
    model.network = model.build(data)
    batch_size = model.settings.batch_size
    # CRSLab's networks require exactly `PROFILE_SENTENCES` persona sentences per user.
    examples = [example for example in data.train.topic_examples if len(example.query.personas) == PROFILE_SENTENCES]
    return model, examples[: scale * batch_size], sample_examples(examples, scale * config.batch_count * batch_size)


def measure_builtin_rates(model_name: str, data: TrainingData, scale: int) -> list[float]:
    """Return the built-in model's labels per CPU second in its default precision, and in float32."""
    model, warmup_examples, timed_examples = prepare_benchmark(model_name, data, scale)
    optimizer, rates = model.build_optimizer(model.build_topic_stage(data), list(model.network.parameters())), []
    for precision in (model.settings.precision, "float32"):
        model.settings = model.settings.model_copy(update={"precision": precision})
        with override_cpu_kernels():
            measure_builtin_epoch_rate(model, data, optimizer, warmup_examples)
            rates.append(measure_builtin_epoch_rate(model, data, optimizer, timed_examples))
    return rates


def measure_crslab_rate(
    model_name: str, data: TrainingData, scale: int, device: str = "cpu", **overrides: Any
) -> float:
    """Return the labels per second of CRSLab's implementation. `overrides` are the built-in model's settings."""
    model, warmup_examples, timed_examples = prepare_benchmark(model_name, data, scale, **overrides)
    del model.network
    crslab_model = BENCHMARK_CONFIGS[model_name].build_crslab_model(model, len(data.topics))
    optimizer = torch.optim.AdamW(crslab_model.network.parameters(), model.settings.learning_rate)
    measure_rate = partial(measure_crslab_epoch_rate, crslab_model, data, optimizer)
    measure_rate(warmup_examples, model.settings.batch_size, device)
    return measure_rate(timed_examples, model.settings.batch_size, device)


def compare_implementations(model_name: str, data: TrainingData, scale: int) -> dict[str, Any]:
    """Return a table row with the labels per CPU second of both implementations of the model, and their ratios."""
    with create_worker_process() as process:
        builtin_rates = process.submit(measure_builtin_rates, model_name, data, scale).result()
    crslab_rate = measure_crslab_rate(model_name, data, scale)
    return {
        "Model": model_name,
        "CRSLab": crslab_rate,
        "Ours": builtin_rates[0],
        "Ratio": builtin_rates[0] / crslab_rate,
        "Ours, float32": builtin_rates[1],
        "Ratio, float32": builtin_rates[1] / crslab_rate,
    }


def main(
    models: Annotated[str, typer.Option(help="Separated by commas.")] = ",".join(BENCHMARK_CONFIGS),
    scale: Annotated[int, typer.Option(min=1, help="Time this many times as many turns.")] = 1,
    offline: Annotated[bool, typer.Option(help="Download no dataset.")] = False,
) -> None:
    """Print the training throughput of both implementations, in labels per CPU second on one thread."""
    torch.set_num_threads(1)
    try:
        if unknown_models := [name for name in models.split(",") if name not in BENCHMARK_CONFIGS]:
            raise make_unknown_name_error("model", unknown_models[0], BENCHMARK_CONFIGS)
        corpus = RunData.from_name("tgredial-mini", DataFolder.find(offline=offline)).corpus
        install_crslab()
        data = build_training_data(corpus, "target", Settings().history)
        rows = [compare_implementations(name, data, scale) for name in models.split(",")]
    except BenchError as error:
        sys.exit(str(error))
    print(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    # Imported by its module name, not as `__main__`, so that the worker process can unpickle its functions.
    typer.run(import_module("benchmarks.crslab").main)
