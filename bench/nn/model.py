"""Base class for models that predict topics with a torch network. Subclasses implement `build` and `encode`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from bench.data.examples import Example, Query, TrainingData
from bench.errors import BenchError
from bench.model import Model, Prediction
from bench.nn.batching import Batch, Columns, Ragged, iter_batches
from bench.nn.copy_head import CopyHead, encode_topic_roles
from bench.nn.functions import compute_cross_entropy
from bench.nn.pretrained.encoder import PretrainedEncoder
from bench.nn.trainer import Stage, Trainer, TrainingSettings
from bench.nn.validation import sum_reciprocal_ranks
from bench.scoring.ranking import get_tie_break_order
from bench.settings import Range


class NeuralSettings(TrainingSettings):
    """Settings of every `NeuralModel`. Subclass it to add the model's hyperparameters."""

    encoder: str = "base"
    """The pretrained encoder, if the model uses one: `base`, `small`, or an encoder's name or directory."""
    copy_head: bool = False
    """Whether to add the shared copy head. The model must set `takes_copy_head`."""


class NeuralModel(Model):
    """Base class for PyTorch topic models. It provides batching, early stopping, checkpoints and device placement.

    A subclass implements `build` and `encode`, and may override `loss`.
    """

    Settings: ClassVar[type[NeuralSettings]] = NeuralSettings
    profiles = {"cpu": {"encoder": "small", "min_gain": 0.001}, "quick": {"max_steps": 150, "precision": "float32"}}
    search: ClassVar[Mapping[str, Range | Sequence[Any]]] = {"learning_rate": Range(1e-4, 1e-2, log=True)}

    by_length: ClassVar[Sequence[str]] = ()
    """Names of `Ragged` columns whose padding is expensive. Training batches are bucketed by their total length."""

    network: nn.Module
    """The topic network that `build` returned."""
    training_precision: str | None = None
    """The precision of the last stage that this instance trained, or None if it trained none."""

    @property
    def precision(self) -> str:
        """The training precision of the network for this run's task: `float32` or `bfloat16`."""
        return self.training_precision or getattr(getattr(self, "selector", None), "precision", "float32")

    def build(self, data: TrainingData) -> nn.Module:
        """Construct the topic network, and compute any statistics that `encode` needs.

        Args:
            data: The training and validation splits, the topic list and the graph.

        Returns:
            A module that maps a `Batch` to scores of shape [batch, topics], or to a `Prediction` of tensors.
        """
        raise NotImplementedError(f"{self.name} has no build method")

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Convert queries to the network's inputs. The training split is encoded only once.

        Args:
            queries: The queries to encode.

        Returns:
            A mapping from column name to a `Ragged`, an array or a sparse matrix with one row per query.
        """
        raise NotImplementedError(f"{self.name} has no encode method")

    def encode_copy_head_inputs(self, queries: Sequence[Query]) -> Columns:
        """Return the copy head's `roles` column, or no columns if `settings.copy_head` is false."""
        return {"roles": encode_topic_roles(queries)} if self.settings.copy_head else {}

    def encode_network_inputs(self, queries: Sequence[Query]) -> Columns:
        """Return all input columns of `network`: those of `encode` and those of the copy head."""
        return {**self.encode(queries), **self.encode_copy_head_inputs(queries)}

    def encode_examples(self, examples: Sequence[Example], data: TrainingData) -> Columns:
        """Return the input columns and the `labels` column for the training `examples`."""
        labels = Ragged(example.labels for example in examples)
        return {**self.encode_network_inputs([example.query for example in examples]), "labels": labels}

    def run_network(self, batch: Batch) -> Prediction:
        """Run `network` on `batch` and return a `Prediction` of tensors, with scores of shape [batch, topics].

        If `settings.copy_head` is true and the network returns a `summary`, apply the copy head to the scores.
        """
        output = self.network(batch)
        if not isinstance(output, Prediction):
            return Prediction(output)
        if self.settings.copy_head and output.summary is not None:
            copy_head = self.network.get_submodule("copy_head")
            output = replace(output, scores=copy_head(output.scores, output.summary, batch))
        return replace(output, summary=None)

    def loss(self, batch: Batch) -> Tensor:
        """Compute the training loss of the topic network.

        Args:
            batch: The input columns, and `labels` of shape [batch, max_labels], padded with -1.

        Returns:
            A scalar tensor. The default is the mean cross-entropy over all labels.
        """
        output = self.run_network(batch)
        return compute_cross_entropy(output.scores, batch["labels"], output.allowed)

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Return the optimizer of `parameters` for `stage`. The trainer sets its learning rate before each step."""
        return torch.optim.Adam(parameters, weight_decay=self.settings.weight_decay, fused=True)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the multiplier of `stage.learning_rate` at `step` (1-based) and `epoch` (0-based)."""
        return 1.0

    def train(self, data: TrainingData) -> None:
        """Build `network` and train it with early stopping on the validation MRR.

        Args:
            data: The training and validation splits, the topic list and the graph.
        """
        self.set_up_network(data)
        self.train_network(data)

    def set_up_network(self, data: TrainingData) -> None:
        """Build `network` on the run's device. If `settings.copy_head` is true, enable its copy heads or attach one."""
        self.network = self.build(data).to(self.context.device)
        if self.settings.copy_head:
            copy_heads = [module for module in self.network.modules() if isinstance(module, CopyHead)]
            for copy_head in copy_heads or [self._attach_copy_head(data)]:
                copy_head.enabled = True

    def train_network(self, data: TrainingData) -> None:
        self.train_stage(self.build_topic_stage(data))

    def build_topic_stage(self, data: TrainingData) -> Stage:
        """Return the training stage of the topic network, whose validation score is the MRR."""
        settings, valid_examples = self.settings, data.valid.topic_examples
        valid_inputs = self.encode_network_inputs([example.query for example in valid_examples])
        return Stage(
            name="topic",
            module=self.network,
            columns=self.encode_examples(data.train.topic_examples, data),
            loss=self.loss,
            validate=partial(
                self._compute_mrr,
                valid_inputs,
                Ragged(example.labels for example in valid_examples),
                get_tie_break_order(data.topics),
            ),
            learning_rate=settings.learning_rate,
            batch_size=settings.batch_size,
            epochs=settings.epochs,
            max_steps=settings.max_steps,
            by_length=self.by_length,
        )

    def train_stage(self, stage: Stage) -> None:
        """Train `stage.module` and update `curve`, `converged` and `training_precision`.

        If `context.skip_training` is true, only switch the module to evaluation mode.
        """
        if self.context.skip_training:
            stage.module.eval()
            return
        parameters = [parameter for parameter in stage.module.parameters() if parameter.requires_grad]
        for parameter in parameters:
            vars(parameter)["was_trained"] = (
                True  # The run's record counts it as trainable, even if it is frozen later.
            )
        optimizer = self.build_optimizer(stage, parameters)
        trainer = Trainer(stage, self.settings, self.context, optimizer, partial(self.get_learning_rate_factor, stage))
        self.curve += trainer.run_stage()
        self.converged &= trainer.converged
        self.training_precision = trainer.precision

    def predict(self, queries: Sequence[Query]) -> Prediction:
        """Score every topic for each query, in batches of `settings.predict_batch_size`.

        Args:
            queries: The queries to score.

        Returns:
            A `Prediction` of NumPy arrays, with scores of shape [queries, topics].
        """
        return _concatenate_predictions(self.iter_predictions(self.encode_network_inputs(queries)))

    @torch.no_grad()
    def iter_predictions(self, inputs: Columns) -> Iterator[Prediction]:
        """Yield a `Prediction` of NumPy arrays for each batch of `inputs`."""
        for batch in self.iter_batches(inputs):
            tensors = vars(self.run_network(batch))
            yield Prediction(**{name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None})

    def iter_batches(self, columns: Columns) -> Iterator[Batch]:
        """Iterate over `columns` in order, in batches of `settings.predict_batch_size` rows on the run's device."""
        return iter_batches(columns, self.settings.predict_batch_size, self.context.device)

    def load_pretrained_encoder(self, data: TrainingData) -> PretrainedEncoder:
        """Return the encoder that `settings.encoder` selects, and add its name to `weights` for the run record."""
        encoder = PretrainedEncoder(self.settings.encoder, data, self.context.device)
        self.weights = sorted({*self.weights, *encoder.weight_sources})
        return encoder

    def to(self, device: str) -> None:
        """Move every module and pretrained encoder that is an attribute of this model.

        Args:
            device: A torch device name, such as `cpu` or `cuda:0`.
        """
        super().to(device)
        for component in vars(self).values():
            if isinstance(component, nn.Module | PretrainedEncoder):
                component.to(device)

    @torch.no_grad()
    def _attach_copy_head(self, data: TrainingData) -> CopyHead:
        """Add a copy head to `network` and return it. A forward pass on one query determines the summary's width."""
        batch = next(self.iter_batches(self.encode_network_inputs([data.train.examples[0].query])))
        if (summary := getattr(self.network.eval()(batch), "summary", None)) is None:
            raise BenchError(f"With copy_head=true, {self.name}'s network must return Prediction(scores, summary=...).")
        self.network.copy_head = copy_head = CopyHead(summary.shape[-1]).to(self.context.device)
        return copy_head

    def _compute_mrr(self, inputs: Columns, labels: Ragged, tie_break_order: np.ndarray) -> float:
        """Return the mean reciprocal rank over all `labels`, which has one row per row of `inputs`."""
        order = torch.from_numpy(tie_break_order).to(self.context.device)
        reciprocal_rank_sum = sum(
            sum_reciprocal_ranks(self.run_network(batch), label_batch["labels"], order)
            for batch, label_batch in zip(self.iter_batches(inputs), self.iter_batches({"labels": labels}), strict=True)
        )
        return float(reciprocal_rank_sum) / max(int(labels.lengths.sum()), 1)


def _concatenate_predictions(predictions: Iterable[Prediction]) -> Prediction:
    """Concatenate `predictions` by rows. Narrower arrays are right-padded, with -1 for `sequence` and otherwise 0."""
    batches = [vars(prediction) for prediction in predictions]
    fields: dict[str, Any] = {}
    for name in (name for name, array in batches[0].items() if array is not None):
        width = max(batch[name].shape[1] for batch in batches)
        pad_widths = [((0, 0), (0, width - batch[name].shape[1])) for batch in batches]
        pad_value = -1 if name == "sequence" else 0
        padded_arrays = [
            np.pad(batch[name], pad_width, constant_values=pad_value)
            for batch, pad_width in zip(batches, pad_widths, strict=True)
        ]
        fields[name] = np.concatenate(padded_arrays)
    return Prediction(**fields)
