"""Topic selection from one fine-tuned BERT for each input: the conversation, the topic path, the profile."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from bench.data.examples import Query, TrainingData
from bench.model import Prediction
from bench.nn.batching import Batch, Columns, DeduplicatedColumn
from bench.nn.functions import lookup, masked_mean
from bench.nn.model import NeuralModel, NeuralSettings
from bench.nn.pretrained.encoder import PretrainedEncoder, get_max_input_length
from bench.nn.trainer import Stage
from bench.settings import Range

from .encoder import BertInputEncoder, load_frozen_states
from .packed import PackedColumn


class BertSettings(NeuralSettings):
    layers: NonNegativeInt = 0
    """Number of bottom encoder layers to use, or 0 for all. The `small` encoder always uses all of its layers."""
    tuned_layers: NonNegativeInt = 0
    """Number of top layers to fine-tune. With 0, and always with `small`, all layers and the embeddings are trained."""
    input_tokens: int = Field(256, ge=4, le=512)
    """Maximum length of each BERT input. A longer input is truncated from the left."""
    learning_rate: PositiveFloat = 1e-5
    small_rate: PositiveFloat = 1.0
    """Multiplier of `learning_rate` for the `small` encoder, and on synthetic data."""
    output_rate: PositiveFloat = 1.0
    """The output layer's effective learning rate, as a multiple of BERT's."""
    batch_size: PositiveInt = 8
    weight_decay: NonNegativeFloat = 0.01
    clip: NonNegativeFloat = 1.0


class BertTopicNetwork(nn.Module):
    """The classifier s = W [r_c; r_t; r_p] + b, restricted to the inputs in `encoders`."""

    def __init__(
        self, encoders: Mapping[str, BertInputEncoder], width: int, topic_count: int, settings: BertSettings
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict(encoders)
        self.output = nn.Linear(len(encoders) * width, topic_count)
        # Adam's updates are scale-invariant, so dividing the parameters by `output_rate` and multiplying the output by
        # it multiplies the layer's effective learning rate by `output_rate`.
        self.output_rate = settings.output_rate
        with torch.no_grad():
            for parameter in self.output.parameters():
                parameter.div_(self.output_rate)
        set_dropout(self, settings.dropout)

    def forward(self, batch: Batch) -> Prediction:
        """Return the topic scores, `[batch, topics]`, and the concatenated input vectors, `[batch, inputs * width]`."""
        input_vectors = {
            name: encoder(batch[name], batch[f"{name}_coordinates"], batch.get(f"{name}_states"))
            for name, encoder in self.encoders.items()
        }
        if "profile" in input_vectors:
            sentence_index = batch["profile_index"]
            input_vectors["profile"] = masked_mean(
                lookup(input_vectors["profile"], sentence_index), sentence_index >= 0
            )
        summary = torch.cat(list(input_vectors.values()), -1)
        return Prediction(self.output_rate * self.output(summary), summary=summary)


class BertSelector(NeuralModel):
    """Base class for topic models that fine-tune one BERT per input."""

    citation = "Zhou, Zhou, Zhao, Wang and Wen. Towards Topic-Guided Conversational Recommender System. COLING 2020."
    takes_copy_head = True
    Settings: ClassVar[type[NeuralSettings]] = BertSettings
    profiles = {
        "cpu": {
            "encoder": "base",
            "layers": 4,
            "tuned_layers": 1,
            "input_tokens": 64,
            "learning_rate": 1e-4,
            "small_rate": 5,
            "batch_size": 32,
        },
        "quick": {
            "encoder": "small",
            "input_tokens": 32,
            "dropout": 0.0,
            "learning_rate": 1e-3,
            "small_rate": 1,
            "output_rate": 10,
        },
        "suite": {"input_tokens": 16},
    }
    search = {"learning_rate": Range(5e-6, 3e-3, log=True), "dropout": (0.0, 0.1, 0.2)}
    by_length: ClassVar[Sequence[str]] = ("conversation",)

    inputs: ClassVar[Sequence[str]]
    """The names of the inputs to encode: a subset of `conversation`, `path` and `profile`."""

    def build(self, data: TrainingData) -> nn.Module:
        """Load a separate BERT for each input and return the topic network."""
        settings = self.settings
        self.encoder = encoder = PretrainedEncoder(settings.encoder, data, self.context.device)
        self.topic_tokens = encoder.encode_texts(data.topics)
        # Only BERT's vocabulary has [unused] tokens. Other encoders fall back to their separator token.
        unused_ids = map(encoder.tokenizer.token_to_id, ("[unused1]", "[unused2]"))
        self.utterance_separator_id, self.topic_separator_id = (
            token_id or encoder.sep_token_id for token_id in unused_ids
        )
        self.is_small = data.synthetic or settings.encoder == "small"
        layer_count, tuned_layers = (0, 0) if self.is_small else (settings.layers, settings.tuned_layers)
        berts = [encoder.create_network(layer_count) for _ in self.inputs]
        self.max_input_tokens = min(settings.input_tokens, get_max_input_length(berts[0]))
        name_suffix = f" (first {layer_count} layers)" if berts[0].config.num_hidden_layers == layer_count else ""
        self.weights = [name + name_suffix for name in encoder.weight_sources]
        input_encoders = {
            name: BertInputEncoder(bert, tuned_layers) for name, bert in zip(self.inputs, berts, strict=True)
        }
        self.cached_layer_count = input_encoders[self.inputs[0]].cached_layer_count
        return BertTopicNetwork(input_encoders, encoder.width, len(data.topics), settings)

    def encode(self, queries: Sequence[Query]) -> Columns:
        """Return one token column for each of the model's inputs."""
        column_builders = {
            "conversation": self._encode_conversations,
            "path": self._encode_paths,
            "profile": self._encode_profiles,
        }
        return {name: column_builders[name](queries) for name in self.inputs}

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return build_adamw(parameters, self.settings.weight_decay)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the constant learning rate multiplier: `small_rate` if `is_small` is true, otherwise 1."""
        return self.settings.small_rate if self.is_small else 1.0

    def _encode_conversations(self, queries: Sequence[Query]) -> PackedColumn:
        """Return a column with each query's history and target as one BERT input."""
        tokens_by_text = self._tokenize_texts(utterance.text for query in queries for utterance in query.history)
        histories = (
            join_sequences((tokens_by_text[turn.text] for turn in query.history), self.utterance_separator_id)
            for query in queries
        )
        return self._build_column(
            [self._build_input(ids, query.target) for ids, query in zip(histories, queries, strict=True)]
        )

    def _encode_paths(self, queries: Sequence[Query]) -> PackedColumn:
        """Return a column with each query's topic path and target as one BERT input."""
        return self._build_column(
            [self._build_input(self._tokenize_topics(query.path), query.target) for query in queries]
        )

    def _encode_profiles(self, queries: Sequence[Query]) -> DeduplicatedColumn:
        """Return a column of (profile sentence, target) inputs. A batch encodes each distinct pair once."""

        def encode_pairs(pairs: list[tuple[str, tuple[int, ...]]]) -> PackedColumn:
            tokens_by_text = self._tokenize_texts(sentence for sentence, _ in pairs)
            return self._build_column(
                [self._build_input(tokens_by_text[sentence], target) for sentence, target in pairs]
            )

        return DeduplicatedColumn(
            ([(text, query.target) for text in query.personas] for query in queries), encode_pairs, ("", ())
        )

    def _build_column(self, rows: list[list[int]]) -> PackedColumn:
        """Return the token `rows` as a column, with the output of the frozen layers if those are cached."""
        return PackedColumn(
            rows, load_frozen_states(self.encoder, self.cached_layer_count, rows) if self.cached_layer_count else None
        )

    def _tokenize_texts(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Return a mapping from each distinct text in `texts` to its token ids."""
        unique_texts = list(set(texts))
        return dict(zip(unique_texts, self.encoder.encode_texts(unique_texts), strict=True))

    def _tokenize_topics(self, topics: Sequence[int]) -> list[int]:
        """Return the token ids of `topics`, joined by the topic separator."""
        return join_sequences((self.topic_tokens[topic] for topic in topics), self.topic_separator_id)

    def _build_input(self, tokens: list[int], target: Sequence[int]) -> list[int]:
        """Return the ids of [CLS] `tokens` [SEP] `target` [SEP], left-truncated after [CLS] to `max_input_tokens`.

        An empty `target` is omitted with its [SEP].
        """
        suffix = [*self._tokenize_topics(target), self.encoder.sep_token_id] if target else []
        return [self.encoder.cls_token_id, *[*tokens, self.encoder.sep_token_id, *suffix][1 - self.max_input_tokens :]]


def build_adamw(parameters: list[nn.Parameter], weight_decay: float) -> torch.optim.Optimizer:
    """Return AdamW with `weight_decay` on all but the one-dimensional `parameters` (biases and LayerNorm)."""
    groups = [
        {"params": [parameter for parameter in parameters if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in parameters if parameter.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def join_sequences(sequences: Iterable[Sequence[int]], separator_id: int) -> list[int]:
    """Return the concatenation of `sequences`, with `separator_id` between consecutive ones."""
    return [token for sequence in sequences for token in (separator_id, *sequence)][1:]


def set_dropout(network: nn.Module, probability: float) -> None:
    """Set the drop probability of every `nn.Dropout` in `network` to `probability`."""
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = probability
