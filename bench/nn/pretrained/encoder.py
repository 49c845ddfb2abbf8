"""The shared pretrained encoder: a network to fine-tune, its tokenizer, and frozen sentence and word embeddings."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from bench.data.examples import TrainingData
from bench.errors import BenchError
from bench.nn.batching import Ragged, make_batch
from bench.nn.functions import masked_mean
from bench.nn.pretrained import small_bert
from bench.nn.pretrained.embedding_cache import load_or_compute_array
from bench.nn.pretrained.hub import PretrainedRevision, guard_model_loading
from bench.nn.pretrained.token_cache import TokenCache

__all__ = ["PretrainedEncoder", "get_max_input_length", "get_position_offset", "guard_model_loading"]

BASE_ENCODERS = {"en": "google-bert/bert-base-uncased", "zh": "google-bert/bert-base-chinese"}
REDUCED_BERT_NAME = f"{BASE_ENCODERS['zh']} (embeddings only, narrowed to 128)"
SMALL_ENCODERS = {"en": "google/bert_uncased_L-2_H-128_A-2", "zh": REDUCED_BERT_NAME}
MAX_SENTENCE_TOKENS = 128
SENTENCE_BATCH_SIZE = 128


class PretrainedEncoder:
    """A BERT-style text encoder and its tokenizer, selected by the setting `encoder` and the data's language.

    For synthetic data it is a small BERT with fixed random weights, and nothing is downloaded.
    """

    def __init__(self, setting: str, data: TrainingData, device: str) -> None:
        self.device, self.topics = device, data.topics
        self.name = {"base": BASE_ENCODERS, "small": SMALL_ENCODERS}.get(setting, {}).get(data.language, setting)
        self.weight_sources = [] if data.synthetic else [self.name]
        self.revision: PretrainedRevision | None = None
        if data.synthetic:
            self.tokenizer = small_bert.build_word_tokenizer([*data.topics, *data.train.texts])
            self.width = small_bert.WIDTH
            self.cls_token_id, self.sep_token_id = map(small_bert.SPECIAL_TOKENS.index, ("[CLS]", "[SEP]"))
        else:
            self.revision = (
                small_bert.ReducedBert.resolve_revision(BASE_ENCODERS["zh"])
                if self.name == REDUCED_BERT_NAME
                else PretrainedRevision.resolve_revision(self.name)
            )
            self.tokenizer, self.cls_token_id, self.sep_token_id, self.width = _load_tokenizer_and_config(self.revision)
        self._cache = TokenCache(self.tokenizer)
        self._vectors_by_text: dict[str, np.ndarray] = {}
        self._frozen_networks: dict[int, Any] = {}

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, without [CLS] and [SEP]."""
        return self._cache.encode_texts(texts)

    def create_network(self, layer_count: int = 0) -> Any:
        """Return a new `transformers` model to fine-tune, with the first `layer_count` layers, or all of them if 0.

        For synthetic data, `layer_count` is ignored.
        """
        if self.revision:
            return copy.deepcopy(_load_network(self.revision, layer_count))
        return small_bert.build_untrained_bert(self.tokenizer.get_vocab_size())

    def get_frozen_network(self, layer_count: int = 0) -> Any:
        """Return a shared model on `device`, which must not be modified. It is loaded lazily and is not pickled."""
        if layer_count not in self._frozen_networks:
            self._frozen_networks[layer_count] = self.create_network(layer_count).to(self.device).eval()
        return self._frozen_networks[layer_count]

    def embed_sentences(self, texts: Sequence[str]) -> np.ndarray:
        """Return the frozen encoder's mean token state for each text, [texts, width]. Results are cached."""
        uncached_texts = sorted(
            {text for text in texts if text not in self._vectors_by_text}, key=lambda text: (len(text), text)
        )
        token_ids = self.encode_texts(uncached_texts)
        key = self.revision or self.tokenizer.get_vocab_size(), self.device, token_ids
        vectors = load_or_compute_array(
            key, Path(__file__), (len(uncached_texts), self.width), np.float32, lambda: self._iter_embeddings(token_ids)
        )
        self._vectors_by_text.update(zip(uncached_texts, vectors, strict=True))
        return np.array([self._vectors_by_text[text] for text in texts], dtype=np.float32).reshape(
            len(texts), self.width
        )

    def embed_words(self, words: Sequence[str], width: int) -> Tensor:
        """Return unit-norm initial values for an embedding table, [words, width].

        BERT's embeddings are anisotropic, so the mean embedding of the topics is subtracted. A fixed orthogonal
        projection then maps them to `width`, so that vectors from separate calls are comparable.
        """
        vectors = torch.from_numpy(self.embed_sentences(words) - self._mean_topic_vector)
        if width != self.width:
            rng = torch.Generator().manual_seed(0)
            vectors = vectors @ nn.init.orthogonal_(torch.empty(self.width, width, device="cpu"), generator=rng)
        return nn.functional.normalize(vectors, dim=-1)

    def to(self, device: str) -> None:
        """Set `device`, and discard the frozen networks, which are reloaded there on demand."""
        self.device, self._frozen_networks = device, {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vectors_by_text": {}, "_frozen_networks": {}}

    @cached_property
    def _mean_topic_vector(self) -> np.ndarray:
        """The mean embedding of all topics, [width]."""
        return self.embed_sentences(self.topics).mean(0)

    @torch.no_grad()
    def _iter_embeddings(self, token_ids: list[list[int]]) -> Iterator[np.ndarray]:
        """Yield the mean token states of each batch of `token_ids`, [batch, width], excluding [CLS] and [SEP]."""
        for start in range(0, len(token_ids), SENTENCE_BATCH_SIZE):
            network = self.get_frozen_network()
            max_length = min(MAX_SENTENCE_TOKENS, get_max_input_length(network)) - 2
            column = Ragged(
                [self.cls_token_id, *row[:max_length], self.sep_token_id]
                for row in token_ids[start : start + SENTENCE_BATCH_SIZE]
            )
            ids = make_batch({"ids": column}, np.arange(len(column)), self.device)["ids"]
            states = network(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).last_hidden_state
            yield (
                masked_mean(states, (ids >= 0) & (ids != self.cls_token_id) & (ids != self.sep_token_id))
                .float()
                .cpu()
                .numpy()
            )


def get_position_offset(network: Any) -> int:
    """Return the first position id of `network`: the padding token's id plus 1 for RoBERTa variants, otherwise 0."""
    return getattr(getattr(network, "embeddings", None), "padding_idx", -1) + 1


def get_max_input_length(network: Any) -> int:
    """Return the maximum number of input tokens of `network`, including special tokens."""
    return getattr(network.config, "max_position_embeddings", 512) - get_position_offset(network)


@lru_cache(maxsize=2)
def _load_tokenizer_and_config(revision: PretrainedRevision) -> tuple[Tokenizer, int, int, int]:
    """Return the tokenizer, the ids of [CLS] and [SEP], and the hidden width of `revision`, without its weights."""
    from transformers import AutoConfig, AutoTokenizer

    config, wrapper = revision.load_component(AutoConfig), revision.load_component(AutoTokenizer)
    if config.is_encoder_decoder or None in (wrapper.cls_token_id, wrapper.sep_token_id) or not wrapper.is_fast:
        raise BenchError(
            f"{revision.name} is not a text encoder with a fast tokenizer and CLS and SEP tokens, such as BERT or "
            "RoBERTa. Choose another encoder."
        )
    tokenizer = wrapper.backend_tokenizer
    # For a directory without a vocabulary file, transformers creates a tokenizer that has only special tokens.
    if tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise BenchError(f"{revision.name} contains no tokenizer. Save the encoder's tokenizer in that directory.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, wrapper.cls_token_id, wrapper.sep_token_id, config.hidden_size


@lru_cache(maxsize=2)
def _load_network(revision: PretrainedRevision, layer_count: int) -> Any:
    """Return the cached float32 model of `revision`, with the first `layer_count` layers, or all of them if 0."""
    from transformers import AutoConfig, AutoModel

    config = revision.load_component(AutoConfig)
    if 0 < layer_count < config.num_hidden_layers:
        config.num_hidden_layers = layer_count
    network, loading_info = revision.load_component(
        AutoModel, config=config, dtype=torch.float32, output_loading_info=True
    )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        raise BenchError(f"{revision.name} has no weights for {missing_keys[0]}. Choose another encoder.")
    return network
