"""Small BERT models that are constructed locally: one for synthetic data, and one for Chinese."""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bench.files import get_cache_directory
from bench.fingerprint import compute_source_fingerprint
from bench.nn.pretrained.hub import PretrainedRevision, guard_model_loading

WIDTH = 128
BERT_CONFIG = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[unused1]", "[unused2]"]


def build_untrained_bert(vocabulary_size: int) -> Any:
    """Return a `BertModel` with `BERT_CONFIG` and random weights from seed 0. The global RNG state is restored."""
    from transformers import BertConfig, BertModel

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return BertModel(BertConfig(vocab_size=vocabulary_size, **BERT_CONFIG))


def build_word_tokenizer(texts: Sequence[str]) -> Tokenizer:
    """Return a word-level tokenizer whose vocabulary is `SPECIAL_TOKENS` followed by the sorted words of `texts`."""
    normalizer, pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    words = {word for text in set(texts) for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text))}
    token_ids = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *sorted(words)])}
    tokenizer = Tokenizer(models.WordLevel(token_ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


class ReducedBert(PretrainedRevision):
    """A BERT's embeddings, reduced to `WIDTH` dimensions by PCA, followed by two untrained layers.

    It is the small Chinese encoder, since Google publishes none.
    """

    def load_component(self, component_class: Any, **options: Any) -> Any:
        """Return `component_class.from_pretrained` of the reduced model, which is built and cached on first use."""
        directory = (
            get_cache_directory()
            / "encoders"
            / f"narrowed-{self.revision}-{compute_source_fingerprint(Path(__file__))}"
        )
        with guard_model_loading(self.name):
            if not directory.is_dir():
                self._write_reduced_model(directory)
            return component_class.from_pretrained(directory, **options)

    @torch.no_grad()
    def _write_reduced_model(self, directory: Path) -> None:
        """Build the reduced model, and save it with its tokenizer to `directory` atomically."""
        from transformers import AutoTokenizer, BertModel

        base_embeddings = super().load_component(BertModel, dtype=torch.float32).embeddings
        reduced_model = build_untrained_bert(base_embeddings.word_embeddings.num_embeddings)
        centred_weight = base_embeddings.word_embeddings.weight - base_embeddings.word_embeddings.weight.mean(0)
        axes = torch.linalg.eigh((centred_weight.T @ centred_weight).double()).eigenvectors[:, -WIDTH:].float()
        # Normalize the sign of each eigenvector, which is arbitrary and differs between machines.
        axes = axes * axes.sum(0).sign()
        reduced_model.embeddings.word_embeddings.weight.copy_(centred_weight @ axes)
        reduced_model.embeddings.position_embeddings.weight.copy_(base_embeddings.position_embeddings.weight @ axes)
        reduced_model.embeddings.token_type_embeddings.weight.zero_()
        temporary_directory = directory.with_name(f".{uuid.uuid4().hex}")
        reduced_model.save_pretrained(temporary_directory)
        super().load_component(AutoTokenizer).save_pretrained(temporary_directory)
        with suppress(OSError):  # Another process has already created `directory`.
            temporary_directory.rename(directory)
        shutil.rmtree(temporary_directory, ignore_errors=True)
