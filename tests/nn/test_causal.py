import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from bench.errors import BenchError
from bench.nn.batching import Ragged
from bench.nn.causal_lm import CausalDecoderState, PretrainedVocabulary
from bench.nn.decoding import compute_token_losses

PROMPTS = [[3], [4, 5, 6, 7, 8], [9, 10]]
REPLIES = [[11, 12, 13, 1], [14, 1], [15, 16, 1]]
PADDED_REPLIES = Ragged([0, *reply] for reply in REPLIES).to_padded_tensor()
TINY_CONFIG = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_language_model(model_type, max_positions=32):
    torch.manual_seed(0)
    config_values = TINY_CONFIG | {"max_position_embeddings": max_positions, "initializer_range": 0.5}
    if model_type != "gpt2":
        config_values["intermediate_size"] = 16
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type.removeprefix("lora-"), **config_values))
    if model_type.startswith("lora-"):
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    return model.eval()


def build_decoder_state(model):
    return CausalDecoderState(model, Ragged(PROMPTS, pad_left=True).to_padded_tensor())


@pytest.fixture(scope="module", params=["gpt2", "llama", "lora-llama"])
def language_model(request):
    return build_language_model(request.param)


@torch.no_grad()
def test_padding_does_not_change_token_losses(language_model):
    batch_losses = compute_token_losses(build_decoder_state(language_model), PADDED_REPLIES)
    for prompt, reply, actual in zip(PROMPTS, REPLIES, batch_losses, strict=True):
        unpadded_logits = language_model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        expected = torch.nn.functional.cross_entropy(unpadded_logits, torch.tensor(reply), reduction="none")
        torch.testing.assert_close(actual[: len(reply)], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_incremental_decoding_matches_full_pass(language_model):
    tokens, decoder_state = PADDED_REPLIES.clamp(min=0), build_decoder_state(language_model)
    actual = torch.cat([decoder_state.consume_tokens(column) for column in tokens.split(1, 1)], 1)
    expected = build_decoder_state(language_model).consume_tokens(tokens)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_token_losses_are_finite_beyond_max_positions():
    decoder_state = build_decoder_state(build_language_model("gpt2", max_positions=6))
    assert compute_token_losses(decoder_state, torch.ones(3, 12, dtype=torch.long)).isfinite().all()


def test_vocabulary_encodes_special_token_strings_as_plain_text():
    id_by_token = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(id_by_token, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")
    vocabulary, text = PretrainedVocabulary(tokenizer), "tea , 茶 <end> <pad>"
    (token_ids,) = vocabulary.encode_texts([text])
    assert vocabulary.suppressed_token_ids == [tokenizer.pad_token_id]
    assert not {vocabulary.end, *vocabulary.suppressed_token_ids} & set(token_ids)
    assert vocabulary.decode_tokens(token_ids) == text
    assert vocabulary.encode_texts([]) == []


def test_vocabulary_rejects_unknown_token():
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "tea": 1}, unk_token="<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", unk_token="<unk>")
    with pytest.raises(BenchError, match="unknown token"):
        PretrainedVocabulary(tokenizer).encode_texts(["tea", "coffee"])
