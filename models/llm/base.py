"""The base class of `llm`, `llm-cot` and `petd-llm`: a causal language model with LoRA that continues a chat."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import torch

from bench.data.examples import Query, Split, TrainingData
from bench.data.text.model_text import extract_answer
from bench.data.text.script_conversion import ScriptConverter
from bench.model import Topics
from bench.nn.batching import Batch, Columns, Ragged
from bench.nn.causal_lm import CausalDecoderState
from bench.nn.generator import Generator, GeneratorSettings
from bench.nn.search import decode_greedy
from bench.nn.trainer import Stage
from bench.settings import Range

from .._published_results import CITATION
from .chat import build_chat_encoder
from .lora import LoRAModel, LoRAModelSpec, get_base_dtype, import_peft
from .prompts import PaperPromptBuilder
from .settings import PAPER_EPOCHS, LLMSettings


class PromptedGenerator(Generator):
    """Fine-tunes `base_model` with LoRA to generate replies. Subclasses build the prompts in `encode_reply`."""

    citation = CITATION
    tasks: ClassVar[Sequence[str]] = ("reply",)
    by_length: ClassVar[Sequence[str]] = ("prompt",)

    Settings: ClassVar[type[GeneratorSettings]] = LLMSettings
    profiles = {
        "cpu": {
            "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "recompute": False,
            "reply_learning_rate": 5e-4,
            "reply_batch_size": 2,
            "reply_epochs": 1,
            "reply_max_steps": 200,
        },
        "quick": {"reply_max_steps": 24},
        "suite": {"context_tokens": 12},
        "memorising": {"reply_learning_rate": 1e-2},
    }
    search = {"reply_learning_rate": Range(2e-5, 2e-3, log=True), "lora_rank": (8, 16, 32)}

    replier: LoRAModel

    def train(self, data: TrainingData) -> None:
        # Fail on a missing `peft` package or an invalid `base_model` before any topic network is trained.
        import_peft()
        self.chat_encoder = build_chat_encoder(data, self.settings.base_model)
        if not data.synthetic:
            self.weights = [self.settings.base_model]
        self.vocabulary = self.chat_encoder.vocabulary
        self.prompts = PaperPromptBuilder(data, self.vocabulary, self.settings.context_tokens)
        self.convert_script = ScriptConverter(data.train.texts, data.language)
        super().train(data)

    def generate(self, queries: Sequence[Query], topics: Topics) -> list[str]:
        """Return one reply per query, as plain text in the script of the training split."""
        return [self.convert_script(extract_answer(reply)) for reply in super().generate(queries, topics)]

    def build_replier(self, data: TrainingData) -> LoRAModel:
        """Return `base_model` with LoRA adapters. Synthetic `data` uses a tiny untrained base model instead."""
        settings = self.settings
        model_name = None if data.synthetic else settings.base_model
        dtype = get_base_dtype(model_name, self.context.device)
        spec = LoRAModelSpec(model_name, len(self.chat_encoder.vocabulary), dtype, settings.lora_rank, settings.dropout)
        return LoRAModel(spec, settings.recompute)

    def train_replier(self, data: TrainingData) -> None:
        """Fine-tune the LoRA weights, unless the `trained` setting is false.

        Building a prompt can be expensive, so the training split is subsampled to the number of examples that
        `reply_max_steps` steps consume.
        """
        if not self.settings.trained:
            return
        examples = data.train.reply_examples
        if 0 < (max_examples := self.settings.reply_max_steps * self.settings.reply_batch_size) < len(examples):
            data = replace(
                data, train=Split(data.train.dialogues, random.Random(self.context.seed).sample(examples, max_examples))
            )
        super().train_replier(data)

    def build_reply_stage(self, data: TrainingData) -> Stage:
        """Return the reply stage, marked as fixed-length if it has at least `PAPER_EPOCHS` epochs and no step limit."""
        stage = super().build_reply_stage(data)
        return replace(stage, has_fixed_length=stage.epochs >= PAPER_EPOCHS and not stage.max_steps)

    def encode_chats(self, chats: Iterable[Sequence[str]]) -> Columns:
        """Return the left-padded `prompt` column, with one row of token ids per chat.

        The messages of a chat alternate between the user and the assistant, and the last one is the user's.
        """
        return {"prompt": Ragged(map(self.chat_encoder.encode_messages, chats), pad_left=True)}

    def start(self, batch: Batch) -> CausalDecoderState:
        """Return the decoder state for `batch["prompt"]`, which has shape `[batch, length]`."""
        return CausalDecoderState(self.replier.model, batch["prompt"])

    @torch.no_grad()
    def generate_texts(self, prompts: Columns, max_tokens: int) -> list[str]:
        """Return the greedy continuation of each row of `prompts`, limited to `max_tokens` tokens."""
        output_ids = []
        for batch in self.iter_batches(prompts):
            start_ids = batch["prompt"][:, -1]
            output_ids += decode_greedy(
                self.start(batch), start_ids, self.vocabulary, max_tokens, self.settings.no_repeat
            )
        return [self.vocabulary.decode_tokens(token_ids) for token_ids in output_ids]
