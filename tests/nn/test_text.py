from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import BenchError
from bench.data.examples import Split, TrainingData, Utterance
from bench.nn.pretrained.encoder import PretrainedEncoder
from bench.nn.vocabulary import SubwordVocabulary


def build_synthetic_data(language, topics, text):
    split = Split([[Utterance("a", text)] * 5], [])
    return TrainingData(language, topics, None, split, split, synthetic=True)


ENGLISH_DATA = build_synthetic_data("en", ("garden", "ice cream", "zebra"), "i like my garden , and <movie> too .")
CHINESE_DATA = build_synthetic_data("zh", ("花园", "斑马"), "我喜欢花园，也喜欢<movie>。")
VOCABULARIES = [SubwordVocabulary(ENGLISH_DATA, 100), SubwordVocabulary(CHINESE_DATA, 100)]


@given(
    st.lists(st.sampled_from(["garden", "Zoo", " ", ",", "花园", "龘", "🙂", "<movie>", "< end>", "\n"])).map("".join)
)
def test_vocabulary_round_trips_text_without_special_tokens(text):
    for vocabulary in VOCABULARIES:
        (token_ids,) = vocabulary.encode_texts([text])
        assert vocabulary.decode_tokens(token_ids) == text.strip()
        assert min(token_ids, default=3) > vocabulary.separator


def test_single_word_topic_is_one_token_even_if_absent_from_training_text():
    english_vocabulary, chinese_vocabulary = VOCABULARIES
    assert english_vocabulary.topic_token[1] == -1
    assert english_vocabulary.topic_token[2] in english_vocabulary.encode_texts(["a zebra, too"])[0]
    assert chinese_vocabulary.topic_token[1] in chinese_vocabulary.encode_texts(["一匹斑马啊"])[0]


def embed_words(texts):
    return PretrainedEncoder("small", ENGLISH_DATA, "cpu").embed_words(texts, 16)


def test_embed_words_preserves_rng_state():
    expected = torch.get_rng_state()
    embed_words(["garden", "i like my garden too"])
    assert torch.equal(torch.get_rng_state(), expected)


def test_word_embedding_is_independent_of_batch():
    batch_embeddings = embed_words(["garden", "i like my garden too"])
    torch.testing.assert_close(batch_embeddings[:1], embed_words(["garden"]), atol=1e-4, rtol=1e-4)


def test_encoder_rejects_empty_directory(tmp_path):
    with pytest.raises(BenchError, match="could not be loaded"):
        PretrainedEncoder(str(tmp_path), replace(ENGLISH_DATA, synthetic=False), "cpu")


def test_cached_vocabulary_equals_learned_one_and_depends_on_texts_and_size(monkeypatch, tmp_path):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("bench.nn.vocabulary.MIN_CACHED_TEXTS", 1)
    for _ in range(2):
        for data, expected in zip((ENGLISH_DATA, CHINESE_DATA), VOCABULARIES, strict=True):
            assert SubwordVocabulary(data, 100).tokenizer.to_str() == expected.tokenizer.to_str()
    assert len(SubwordVocabulary(ENGLISH_DATA, 20)) < len(VOCABULARIES[0])
    assert len(list(tmp_path.glob("data/subwords-*"))) == 3
