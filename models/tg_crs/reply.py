"""A GPT-2 generator, prompted with the selected topic and the history, and trained separately from the selector."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from bench.data.examples import Query, TrainingData
from bench.errors import BenchError
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged, count_rows
from bench.nn.causal_lm import PretrainedVocabulary
from bench.nn.generator import Generator, GeneratorSettings
from bench.nn.pretrained.hub import PretrainedRevision
from bench.nn.trainer import Stage
from bench.nn.vocabulary import SubwordVocabulary

from .character_vocabulary import CharacterVocabulary
from .decoding import GPT2DecoderState
from .topics import BertSelector, BertSettings, build_adamw, set_dropout

PRETRAINED_GPT2_NAMES: dict[str, dict[str, str]] = {
    "base": {"en": "openai-community/gpt2", "zh": "uer/gpt2-chinese-cluecorpussmall"},
    "distilled": {"en": "distilbert/distilgpt2"},
    "small": {},
}
"""The pretrained model for each `gpt2` preset and language. A missing language uses a small, untrained GPT-2."""
UNTRAINED_WEIGHTS_NAME = "GPT-2 (untrained)"
HEAD_WIDTH = 32


class GPT2Settings(BertSettings, GeneratorSettings):
    gpt2: str = "base"
    """`base` for the language's pretrained GPT-2, `small` for an untrained one, or a GPT-2's name or directory.

    `distilled` is DistilGPT2 on English, and `small` on Chinese.
    """
    distilled_rate: PositiveFloat = 0.1
    """Multiplier of `reply_learning_rate` for `distilled` on English, whose weights are pretrained."""
    distilled_steps: NonNegativeInt = 360
    """Maximum training steps for `distilled` on English, unless `reply_max_steps` is set. 0 means no limit."""
    small_width: int = Field(128, gt=0, multiple_of=HEAD_WIDTH)
    small_layers: PositiveInt = 2
    context_tokens: PositiveInt = 250
    """Maximum combined length of the topic prefix and the history. Only the history is truncated."""
    reply_learning_rate: PositiveFloat = 1.5e-4
    reply_batch_size: PositiveInt = 16
    warmup_steps: NonNegativeInt = 2000


class TopicConditionedGenerator(Generator):
    """Base class for models that pair a `BertSelector` with a GPT-2 conditioned on the selected topic."""

    citation = BertSelector.citation
    takes_copy_head = True
    Settings: ClassVar[type[GPT2Settings]] = GPT2Settings
    profiles = {
        "cpu": {
            **BertSelector.profiles["cpu"],
            "gpt2": "distilled",
            "context_tokens": 48,
            "reply_learning_rate": 3e-3,
            "reply_batch_size": 32,
            "warmup_steps": 50,
        },
        "quick": {
            **BertSelector.profiles["quick"],
            "gpt2": "small",
            "context_tokens": 24,
            "small_width": 64,
            "small_layers": 1,
            "warmup_steps": 10,
            "reply_learning_rate": 6e-3,
            "reply_epochs": 8,
        },
        "suite": {**BertSelector.profiles["suite"], "context_tokens": 16, "small_width": 32},
        "memorising": {"small_width": 64, "reply_learning_rate": 1e-2},
    }
    search = BertSelector.search
    by_length = ("prompt",)

    def build_replier(self, data: TrainingData) -> nn.Module:
        """Return the GPT-2 that `settings.gpt2` selects for `data.language`. Synthetic data always uses `small`."""
        gpt2_setting = "small" if data.synthetic else self.settings.gpt2
        model_name = (
            PRETRAINED_GPT2_NAMES[gpt2_setting].get(data.language)
            if gpt2_setting in PRETRAINED_GPT2_NAMES
            else gpt2_setting
        )
        self.is_distilled = gpt2_setting == "distilled" and model_name is not None
        gpt2 = self._load_pretrained_gpt2(model_name) if model_name else self._build_untrained_gpt2(data)
        if not data.synthetic:
            self.weights = [*self.weights, model_name or UNTRAINED_WEIGHTS_NAME]
        set_dropout(gpt2, self.settings.dropout)
        self.topic_token_ids = self.vocabulary.encode_texts(data.topics)
        return gpt2

    def build_reply_stage(self, data: TrainingData) -> Stage:
        """Return the reply training stage, with `distilled_rate` and `distilled_steps` applied for DistilGPT2."""
        stage, settings = super().build_reply_stage(data), self.settings
        if not self.is_distilled:
            return stage
        learning_rate = stage.learning_rate * settings.distilled_rate
        return replace(stage, learning_rate=learning_rate, max_steps=stage.max_steps or settings.distilled_steps)

    def encode_reply(self, queries: Sequence[Query], topics: Topics) -> Columns:
        """Return the left-padded `prompt` column: [CLS] topic [SEP] utterance [SEP] ... utterance [SEP].

        The topic is the first of each query's `topics`.
        """
        start_id, end_id = self.vocabulary.start, self.vocabulary.end
        texts = list({utterance.text for query in queries for utterance in query.history})
        tokens_by_text = dict(zip(texts, self.vocabulary.encode_texts(texts), strict=True))
        prompts = []
        for query, ranked_topics in zip(queries, topics, strict=True):
            prefix = [start_id, *self.topic_token_ids[ranked_topics[0]], end_id]
            history = [token for utterance in query.history for token in (*tokens_by_text[utterance.text], end_id)]
            prompts.append(prefix + history[max(len(prefix) + len(history) - self.settings.context_tokens, 0) :])
        return {"prompt": Ragged(prompts, pad_left=True)}

    def start(self, batch: Batch) -> GPT2DecoderState:
        """Return the initial decoder state for the prompts in `batch`."""
        return GPT2DecoderState(self.replier, batch["prompt"])

    def build_optimizer(self, stage: Stage, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return build_adamw(parameters, self.settings.weight_decay)

    def get_learning_rate_factor(self, stage: Stage, step: int, epoch: int) -> float:
        """Return the learning rate multiplier at `step`: linear warm-up, then linear decay to zero at the step limit.

        If `stage` has no epoch or step limit, the decay is the inverse square root of `step`, or there is no decay if
        `warmup_steps` is 0.
        """
        if step <= (warmup_steps := self.settings.warmup_steps):
            return step / warmup_steps
        step_limits = stage.epochs * math.ceil(count_rows(stage.columns) / stage.batch_size), stage.max_steps
        if total_steps := min(filter(None, step_limits), default=0):
            return (total_steps - step + 1) / (total_steps - warmup_steps)
        return math.sqrt(warmup_steps / step) if warmup_steps else 1.0

    def _build_untrained_gpt2(self, data: TrainingData) -> Any:
        """Train `self.vocabulary` on `data` and return a small, randomly initialised GPT-2."""
        from transformers import GPT2Config, GPT2LMHeadModel

        settings = self.settings
        self.vocabulary = vocabulary = SubwordVocabulary(data, settings.subwords)
        config = GPT2Config(
            vocab_size=len(vocabulary),
            n_positions=settings.context_tokens + settings.reply_tokens,
            n_embd=settings.small_width,
            n_layer=settings.small_layers,
            n_head=settings.small_width // HEAD_WIDTH,
            activation_function="gelu_pytorch_tanh",  # GPT-2's activation function, as one fused kernel.
            bos_token_id=vocabulary.start,
            eos_token_id=vocabulary.end,
        )
        return GPT2LMHeadModel(config)

    def _load_pretrained_gpt2(self, model_name: str) -> Any:
        """Return the GPT-2 at `model_name`, a hub name or directory, and set `self.vocabulary` from its tokenizer."""
        from transformers import AutoModelForCausalLM, AutoTokenizer, BertTokenizer

        revision = PretrainedRevision.resolve_revision(model_name)
        tokenizer = revision.load_component(AutoTokenizer)
        gpt2, loading_info = revision.load_component(
            AutoModelForCausalLM, dtype=torch.float32, output_loading_info=True
        )
        if gpt2.config.model_type != "gpt2" or loading_info["missing_keys"]:
            raise BenchError(
                f"gpt2={model_name!r} does not contain complete GPT-2 weights. "
                "Set gpt2 to the name or directory of a GPT-2 checkpoint."
            )
        vocabulary = (
            CharacterVocabulary(tokenizer) if isinstance(tokenizer, BertTokenizer) else PretrainedVocabulary(tokenizer)
        )
        gpt2.resize_token_embeddings(len(vocabulary))
        self.vocabulary = vocabulary
        return gpt2
