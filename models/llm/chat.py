"""Encoding of chat messages as prompt token ids, with the tokenizer's chat template if it has one."""

from collections.abc import Sequence
from typing import Any

from tokenizers import ByteLevelBPETokenizer, Tokenizer

from bench.data.examples import TrainingData
from bench.errors import BenchError
from bench.nn.causal_lm import PretrainedVocabulary
from bench.nn.pretrained.encoder import guard_model_loading

from .prompts import PROMPT_TEMPLATES

_MESSAGE_PLACEHOLDER = "MESSAGE-SLOT"


class ChatEncoder:
    """Tokenizes the chat template and the messages separately, so that a message cannot inject a special token."""

    def __init__(self, tokenizer: Any) -> None:
        self.vocabulary = PretrainedVocabulary(tokenizer)
        self._template_cache: dict[int, list[list[int]]] = {}

    def encode_messages(self, messages: Sequence[str]) -> list[int]:
        """Return the token ids of the prompt for `messages`, which alternate between the user and the assistant."""
        if len(messages) not in self._template_cache:
            self._template_cache[len(messages)] = self._tokenize_template(len(messages))
        prefix_ids, *suffixes = self._template_cache[len(messages)]
        pairs = zip(self.vocabulary.encode_texts(messages), suffixes, strict=True)
        return prefix_ids + [token for message_ids, suffix_ids in pairs for token in message_ids + suffix_ids]

    def _tokenize_template(self, message_count: int) -> list[list[int]]:
        """Return the template's token ids before, between and after `message_count` messages."""
        tokenizer = self.vocabulary.tokenizer
        if tokenizer.chat_template:
            messages = [
                {"role": "assistant" if index % 2 else "user", "content": _MESSAGE_PLACEHOLDER}
                for index in range(message_count)
            ]
            # Reasoning is disabled, because the reference reply must directly follow the prompt.
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        else:
            text = (tokenizer.bos_token or "") + f"{_MESSAGE_PLACEHOLDER}\n" * message_count
        return tokenizer(text.split(_MESSAGE_PLACEHOLDER), add_special_tokens=False)["input_ids"]


def build_chat_encoder(data: TrainingData, model_name: str) -> ChatEncoder:
    """Return an encoder with the tokenizer of `model_name`, or with a tiny tokenizer if `data` is synthetic."""
    if data.synthetic:
        return ChatEncoder(train_tiny_tokenizer([*data.train.texts, *PROMPT_TEMPLATES[data.language]]))
    return ChatEncoder(load_pretrained_tokenizer(model_name))


def load_pretrained_tokenizer(model_name: str) -> Any:
    from transformers import AutoTokenizer

    with guard_model_loading(model_name):
        tokenizer = AutoTokenizer.from_pretrained(model_name)
    if tokenizer.eos_token_id is None:
        raise BenchError(
            f"base_model={model_name} has no end-of-sequence token to terminate a reply. "
            "Set base_model to a causal language model."
        )
    # A directory without tokenizer files still loads, as a tokenizer that contains only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise BenchError(f"base_model={model_name} has no tokenizer files. Save the tokenizer in that directory.")
    return tokenizer


def train_tiny_tokenizer(texts: Sequence[str]) -> Any:
    """Return a byte-level BPE tokenizer that is trained on `texts` and has no chat template."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        texts, vocab_size=1000, min_frequency=1, special_tokens=["<|end|>"], show_progress=False
    )
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()), eos_token="<|end|>")
