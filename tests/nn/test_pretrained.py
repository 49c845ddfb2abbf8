import pickle

import numpy as np
import pytest
import torch
from transformers import BertForMaskedLM, T5Config

from bench import BenchError
from bench.data.examples import Split, TrainingData
from bench.nn.pretrained import embedding_cache
from bench.nn.pretrained.encoder import PretrainedEncoder, _load_network
from tests.nn.tiny_encoders import MODEL_TYPES, build_tiny_encoder, save_tiny_encoder

DATA = TrainingData("en", ("garden", "tea"), None, Split([], []), Split([], []))
TEXTS = ["tea", "garden tea", "tea " * 50]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """The directory of an empty embedding cache that has no minimum array size."""
    cache_root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BENCH_CACHE", str(cache_root))
    monkeypatch.setattr(embedding_cache, "MIN_CACHED_ELEMENTS", 1)
    return cache_root / "arrays"


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    """The directory of a tiny BERT, shared by the tests that do not modify it."""
    return save_tiny_encoder("bert", tmp_path_factory.mktemp("bert"))


def embed_sentences(model_directory, texts=TEXTS):
    return PretrainedEncoder(str(model_directory), DATA, "cpu").embed_sentences(texts)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_sentence_embedding_is_mean_of_token_states(model_type, tmp_path):
    actual = embed_sentences(save_tiny_encoder(model_type, tmp_path))
    network = build_tiny_encoder(model_type, vocabulary_size=7).eval()
    states = network(input_ids=torch.tensor([[2, 5, 6, 3]])).last_hidden_state
    np.testing.assert_allclose(actual[1], states[0, 1:3].mean(0), atol=1e-5)
    assert np.isfinite(actual).all()


def test_cache_hit_does_not_load_weights(bert_directory, monkeypatch):
    expected = embed_sentences(bert_directory)
    monkeypatch.delattr(PretrainedEncoder, "get_frozen_network")
    assert np.array_equal(embed_sentences(bert_directory), expected)


def test_modified_model_directory_invalidates_cache(tmp_path):
    original_embeddings = embed_sentences(save_tiny_encoder("bert", tmp_path))
    assert not np.allclose(embed_sentences(save_tiny_encoder("bert", tmp_path, seed=1)), original_embeddings)


def test_unpickled_encoder_rejects_modified_model_directory(tmp_path):
    pickled_encoder = pickle.dumps(PretrainedEncoder(save_tiny_encoder("bert", tmp_path, seed=2), DATA, "cpu"))
    save_tiny_encoder("bert", tmp_path, seed=3)
    with pytest.raises(BenchError, match="has changed since training"):
        pickle.loads(pickled_encoder).embed_sentences(TEXTS)


def test_missing_pooler_initialization_is_independent_of_seed(tmp_path):
    save_tiny_encoder("bert", tmp_path)
    BertForMaskedLM(build_tiny_encoder("bert", vocabulary_size=7).config).save_pretrained(tmp_path)
    pooler_weights = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        _load_network.cache_clear()
        pooler_weights.append(PretrainedEncoder(str(tmp_path), DATA, "cpu").create_network().pooler.dense.weight)
    assert torch.equal(*pooler_weights)


def test_encoder_rejects_encoder_decoder_model(tmp_path):
    save_tiny_encoder("bert", tmp_path)
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(BenchError, match="is not a text encoder"):
        embed_sentences(tmp_path)


def test_encoder_rejects_directory_without_tokenizer(tmp_path):
    build_tiny_encoder("bert").save_pretrained(tmp_path)
    with pytest.raises(BenchError, match=r"contains no tokenizer|could not be loaded"):
        embed_sentences(tmp_path)


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: b"", lambda content: content[:-9], lambda content: content[:5] + b"abcd" + content[9:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_cache_entry_is_recomputed(corrupt_content, bert_directory, cache_directory):
    expected = embed_sentences(bert_directory)
    (cache_file,) = cache_directory.iterdir()
    original_content = cache_file.read_bytes()
    cache_file.write_bytes(corrupt_content(original_content))
    assert np.array_equal(embed_sentences(bert_directory), expected)
    assert cache_file.read_bytes() == original_content


def test_unwritable_cache_does_not_change_embeddings(bert_directory, cache_directory):
    cache_directory.write_text("a regular file at the path of the cache directory")
    uncached_embeddings = embed_sentences(bert_directory)
    cache_directory.unlink()
    assert np.array_equal(embed_sentences(bert_directory), uncached_embeddings)


def test_full_cache_evicts_least_recently_used_entry(bert_directory, cache_directory, monkeypatch):
    monkeypatch.setattr(embedding_cache, "CAPACITY_BYTES", 2 * (16 * 4 + embedding_cache.CHECKSUM_BYTES))
    for text in ("tea", "garden", "tea", "tea tea"):
        embed_sentences(bert_directory, [text])
    assert len(list(cache_directory.iterdir())) == 2
    monkeypatch.delattr(PretrainedEncoder, "get_frozen_network")  # A cache miss now raises AttributeError.
    for text in ("tea", "tea tea"):
        embed_sentences(bert_directory, [text])
