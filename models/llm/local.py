"""Topic ranking with a local Hugging Face causal language model, without fine-tuning."""

from collections.abc import Sequence
from typing import Any

import torch

from bench.data.examples import TrainingData
from bench.data.text.model_text import strip_model_markup
from bench.errors import BenchError
from bench.nn.batching import Ragged, iter_batches
from bench.nn.causal_lm import CausalDecoderState
from bench.nn.search import decode_greedy

from .chat import build_chat_encoder
from .lora import get_base_dtype, load_base_model
from .ranking import SHORTEN_PROMPT_HINT, Completion, PromptedRanker


class LocalRanker(PromptedRanker):
    _language_model: Any = None
    """Loaded lazily, because a reply run also creates this topic model but never queries it."""

    def train(self, data: TrainingData) -> None:
        super().train(data)
        self.chat_encoder = build_chat_encoder(data, self.settings.base_model)
        self.weights = [] if data.synthetic else [self.settings.base_model]

    @torch.no_grad()
    def complete_prompts(self, prompts: Sequence[str], is_ranking: bool) -> list[Completion]:
        """Return the greedy completion of each prompt, limited to `ranking_tokens` tokens."""
        vocabulary, max_tokens, device = self.chat_encoder.vocabulary, self.settings.ranking_tokens, self.context.device
        if self._language_model is None:
            model_name = next(iter(self.weights), None)
            self._language_model = (
                load_base_model(model_name, len(vocabulary), get_base_dtype(model_name, device)).to(device).eval()
            )
        encoded_prompts, outputs = [self.chat_encoder.encode_messages([prompt]) for prompt in prompts], []
        if (required_length := max(map(len, encoded_prompts)) + max_tokens) > (
            context_length := self._language_model.config.max_position_embeddings
        ):
            raise BenchError(
                f"A prompt and its response (ranking_tokens={max_tokens}) require {required_length} tokens, but the "
                f"model's context length is {context_length}. {SHORTEN_PROMPT_HINT}."
            )
        for batch in iter_batches(
            {"prompt": Ragged(encoded_prompts, pad_left=True)}, self.settings.predict_batch_size, device
        ):
            decoder_state = CausalDecoderState(self._language_model, batch["prompt"])
            outputs += decode_greedy(
                decoder_state, batch["prompt"][:, -1], vocabulary, max_tokens, no_repeat_ngram_size=0
            )
        completions = [
            Completion(
                text=vocabulary.decode_tokens(output_ids),
                cut_off=len(output_ids) == max_tokens,
                prompt_tokens=len(prompt_ids),
                completion_tokens=len(output_ids),
            )
            for prompt_ids, output_ids in zip(encoded_prompts, outputs, strict=True)
        ]
        if any(item.cut_off and item.text.strip() and not strip_model_markup(item.text) for item in completions):
            raise BenchError(f"The model spent all ranking_tokens={max_tokens} on reasoning. Raise ranking_tokens.")
        return completions

    def to(self, device: str) -> None:
        """Switch to `device`. If it differs from the current device, the language model is reloaded on next use."""
        if device != self.context.device:
            self._language_model = None
        super().to(device)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_language_model": None}
