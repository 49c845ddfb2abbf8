"""Decoding with a Hugging Face causal language model, with or without a peft wrapper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from bench.errors import BenchError
from bench.nn.decoding import DecoderState


class CausalDecoderState(DecoderState):
    """A decoder state that continues prompts. The prompt's last token replaces the reply's start token.

    The states are the model's logits, since some models rescale them. No logits are computed inside the prompt.
    """

    def __init__(self, model: Any, prompts: Tensor) -> None:
        """`prompts` is a [batch, length] tensor from `Ragged(..., pad_left=True)`, with no empty row."""
        self.model, self.prompts = model, prompts
        self.attention_mask = prompts[:, :0] >= 0
        self.cache: dict[str, Any] = {}

    def consume_tokens(self, tokens: Tensor) -> Tensor:
        """Consume `tokens` [batch, length], after the prompts on the first call, and return one state per token."""
        ids = tokens if self.attention_mask.shape[1] else torch.cat([self.prompts, tokens[:, 1:]], 1)
        self.attention_mask = torch.cat([self.attention_mask, ids >= 0], 1)
        # Positions are clamped to the model's maximum, so that a very long reference still has a likelihood.
        positions = (self.attention_mask.cumsum(1) - 1).clamp(0, self.model.config.max_position_embeddings - 1)
        output = self.model(
            logits_to_keep=tokens.shape[1],
            input_ids=ids.clamp(min=0),
            attention_mask=self.attention_mask,
            position_ids=positions[:, -ids.shape[1] :],
            # Training processes the whole reply in one call, so it needs no cache.
            use_cache=not self.model.training,
            **self.cache,
        )
        # The cache is passed back under its key in `output`, since that name differs between transformers releases.
        self.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output.logits

    def compute_logits(self, states: Tensor) -> Tensor:
        """Return `states` [batch, length, vocabulary] unchanged, since they already are the logits."""
        return states


class PretrainedVocabulary:
    """A `Vocabulary` over a Hugging Face tokenizer that can encode any text. Its EOS token ends a reply."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.start = self.end = int(tokenizer.eos_token_id)
        special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.suppressed_token_ids: Sequence[int] = sorted(special_ids - {self.end})

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text. A substring that equals a special token is encoded as ordinary text."""
        if not texts:
            return []
        token_ids = self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if any(self.tokenizer.unk_token_id in row for row in token_ids):
            raise BenchError(
                f"The tokenizer of {self.tokenizer.name_or_path} encodes some of the text as its unknown token, "
                "which would underestimate perplexity. Choose a model whose tokenizer has byte fallback."
            )
        return token_ids

    def decode_tokens(self, ids: Sequence[int]) -> str:
        """Return the text of the token `ids`, without leading and trailing whitespace."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False).strip()
