import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from bench.errors import BenchError
from bench.inference.replies import generate_replies
from bench.models.llm import PETDLLM, ChainOfThought, DirectLLM
from bench.models.llm.api_model import APIModel
from bench.models.llm.chat import ChatEncoder, train_tiny_tokenizer
from bench.models.llm.prompts import PaperPromptBuilder
from bench.models.petd import PETD
from bench.runs.storage.checkpoint import load_with_current_code, save_checkpoint
from bench.runs.storage.run_store import CHECKPOINT_FILE
from bench.testing import ModelFixture
from tests.models.mock_server import run_mock_server

CHAT_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}[assistant]"
TINY_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def fixture():
    return ModelFixture(DirectLLM)


@pytest.fixture(scope="module")
def petd_llm_fixture():
    return ModelFixture(PETDLLM)


@pytest.fixture(scope="module")
def tokenizer(fixture):
    return train_tiny_tokenizer(fixture.build_training_data().train.texts)


def decode_prompt(model, query, topics=()):
    return model.vocabulary.decode_tokens(
        model.encode_reply([query], [topics])["prompt"].to_padded_tensor()[0].tolist()
    )


def save_components(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return str(directory)


def build_llama(tokenizer, **overrides):
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": len(tokenizer)} | TINY_CONFIG | overrides))


def fine_tune_base_model(fixture, base_model, **overrides):
    data = replace(fixture.build_training_data(), synthetic=False)
    return fixture.train_model("reply", data, base_model=base_model, reply_max_steps=2, **overrides)


def compute_reply_losses(model, fixture):
    return model.reply_losses(fixture.build_queries("reply")[:3], [()] * 3, ["tell me more ."] * 3)


def test_prompt_contains_personas_path_target_and_speaker_turns(fixture):
    data, query = fixture.build_training_data(), fixture.build_queries()[1]
    prompt = PaperPromptBuilder(data, fixture.get_trained_model("reply").vocabulary, 256).build_direct_prompt(query)
    assert "\n".join(query.personas) in prompt
    assert f"so far: {', '.join(data.topics[topic] for topic in query.path)}\n" in prompt
    assert f"towards: {data.topics[query.target[0]]}" in prompt
    assert f"You: {query.history[-2].text}\nPartner: {query.history[-1].text}\n" in prompt


def test_prompt_omits_empty_target(fixture):
    query = replace(fixture.build_queries()[1], target=())
    assert "towards" not in decode_prompt(fixture.get_trained_model("reply"), query)


def test_prompt_left_truncates_chinese_history_and_preserves_instructions(fixture):
    data, query = replace(fixture.build_training_data(), language="zh"), fixture.build_queries()[1]
    builder = PaperPromptBuilder(data, fixture.get_trained_model("reply").vocabulary, 10)
    history = (replace(query.history[-1], text="一二三四五六七八九十"),)
    lines = builder.build_direct_prompt(replace(query, history=history)).split("\n")
    assert lines[0] == builder.templates.task
    assert lines[-3:] == ["聊天记录：", "八九十", builder.templates.reply]


def test_chat_encoder_without_template_joins_messages_with_newlines():
    tokenizer = train_tiny_tokenizer(["a b"])
    assert tokenizer.decode(ChatEncoder(tokenizer).encode_messages(["one", "two", "three"])) == "one\ntwo\nthree\n"


def test_chat_encoder_applies_template_without_special_token_injection():
    tokenizer = train_tiny_tokenizer(["a b"])
    tokenizer.chat_template = CHAT_TEMPLATE
    token_ids = ChatEncoder(tokenizer).encode_messages(["one", "two", "a <|end|>"])
    assert tokenizer.decode(token_ids) == "[user]one<|end|>[assistant]two<|end|>[user]a <|end|><|end|>[assistant]"
    assert token_ids.count(tokenizer.eos_token_id) == 3


def test_chain_of_thought_prompt_contains_persona_choice_of_base_model():
    fixture = ModelFixture(ChainOfThought)
    queries = fixture.build_queries("reply")[:4]
    tuned_model, untuned_model = (
        fixture.train_model("reply", reply_learning_rate=learning_rate, choice_tokens=6)
        for learning_rate in (0.1, 1e-9)
    )
    choice_prompts = [tuned_model.prompts.build_choice_prompt(query) for query in queries]
    choices = tuned_model.choose_personas(choice_prompts)
    assert choices == untuned_model.choose_personas(choice_prompts)
    assert choices != tuned_model.generate_texts(tuned_model.encode_chats([prompt] for prompt in choice_prompts), 6)
    expected_prompt = f"{choice_prompts[0]}\n{choices[0]}\n{tuned_model.prompts.follow_up_prompt}"
    assert decode_prompt(tuned_model, queries[0]) == expected_prompt
    assert not np.allclose(
        compute_reply_losses(tuned_model, fixture), compute_reply_losses(untuned_model, fixture), rtol=0.01
    )


def test_petd_llm_topic_scores_match_petd(petd_llm_fixture):
    queries = petd_llm_fixture.build_queries()
    actual = petd_llm_fixture.get_trained_model("reply").predict(queries).scores
    expected = ModelFixture(PETD).get_trained_model().predict(queries).scores
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_petd_llm_prompt_contains_selected_personas_and_first_topic(petd_llm_fixture):
    model, queries = petd_llm_fixture.get_trained_model("reply"), petd_llm_fixture.build_queries()
    persona_masks = model.predict(queries).personas
    assert not persona_masks[0, : len(queries[0].personas)].all()
    for query, persona_mask in zip(queries, persona_masks, strict=True):
        prompt = decode_prompt(model, query, [7, 8])
        assert [persona in prompt for persona in query.personas] == persona_mask[: len(query.personas)].tolist()
        assert prompt.endswith(f"topic: {petd_llm_fixture.corpus.topics[7]}")


@pytest.mark.parametrize("profile", ["paper", "cpu", "quick"])
def test_petd_llm_topic_settings_match_petd(profile):
    actual, expected = (model_class.build_settings(profile).model_dump() for model_class in (PETDLLM, PETD))
    differing_names = {name for name in expected if actual[name] != expected[name] and not name.startswith("reply_")}
    assert differing_names <= {"predict_batch_size", "decoder_layers"}


@pytest.mark.parametrize(("epochs", "max_steps", "expected"), [(3, 0, True), (1, 0, False), (3, 2, False)])
def test_convergence_requires_three_epochs_without_step_limit(fixture, epochs, max_steps, expected):
    data = fixture.build_training_data()
    small_split = replace(data.train, examples=data.train.examples[:2])
    data = replace(data, train=small_split, valid=small_split)
    assert fixture.train_model("reply", data, reply_epochs=epochs, reply_max_steps=max_steps).converged == expected


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpoint_stores_lora_weights_without_base_weights(fixture, tokenizer, tmp_path, model_type):
    gpt2_config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2)
    base_model = build_llama(tokenizer) if model_type == "llama" else GPT2LMHeadModel(gpt2_config)
    base_directory = save_components(tmp_path / "base", base_model, tokenizer)
    model = fine_tune_base_model(fixture, base_directory, reply_learning_rate=0.05, recompute=True)
    assert model.weights == [base_directory]
    save_checkpoint(tmp_path / CHECKPOINT_FILE, model, (), {})
    checkpoint_bytes = (tmp_path / CHECKPOINT_FILE).read_bytes()
    lora_weight = next(weight for weight in model.replier.parameters() if weight.requires_grad)
    base_weights = [weight for weight in base_model.parameters() if weight.dim() == 2]
    assert lora_weight[0].detach().numpy().tobytes() in checkpoint_bytes
    assert not any(weight[0].detach().numpy().tobytes() in checkpoint_bytes for weight in base_weights)
    actual = compute_reply_losses(load_with_current_code(tmp_path, "cpu"), fixture)
    np.testing.assert_allclose(actual, compute_reply_losses(model, fixture), rtol=1e-5)


def test_unpickling_rejects_base_model_with_different_shape(fixture, tokenizer, tmp_path):
    base_directory = save_components(tmp_path, build_llama(tokenizer), tokenizer)
    pickled_model = pickle.dumps(fine_tune_base_model(fixture, base_directory))
    save_components(tmp_path, build_llama(tokenizer, num_hidden_layers=2))
    with pytest.raises(BenchError, match="no longer the model"):
        pickle.loads(pickled_model)


def test_bfloat16_model_trains_with_autocast_and_infers_without_it(fixture):
    model = fixture.train_model("reply", trained=False)
    model.replier = type(model.replier)(replace(model.replier.spec, dtype=torch.bfloat16))
    stage = model.build_reply_stage(fixture.build_training_data())
    with torch.autocast("cpu", torch.bfloat16):
        stage.loss(next(model.iter_batches(stage.columns))).backward()
    gradients = [weight.grad for weight in model.replier.parameters() if weight.requires_grad]
    assert {gradient.dtype for gradient in gradients} == {torch.float32}
    assert any(gradient.any() for gradient in gradients)
    assert np.isfinite(compute_reply_losses(model, fixture)).all()


@pytest.mark.parametrize(
    ("build_components", "message"),
    [
        (lambda tokenizer: [], "could not be loaded"),
        (lambda tokenizer: [tokenizer, build_llama(tokenizer).config], "could not be loaded: .*safetensors"),
        (lambda tokenizer: [GPT2Config()], "tokenizer"),
        (lambda tokenizer: [tokenizer, build_llama(tokenizer).model], "no weights for lm_head"),
        (lambda tokenizer: [tokenizer, build_llama(tokenizer, vocab_size=9)], "no embeddings"),
        (
            lambda tokenizer: [tokenizer, BertForMaskedLM(BertConfig(vocab_size=1000, **TINY_CONFIG))],
            "masked language model",
        ),
    ],
)
def test_invalid_base_model_error_names_cause(fixture, tokenizer, tmp_path, build_components, message):
    with pytest.raises(BenchError, match=message):
        fine_tune_base_model(fixture, save_components(tmp_path, *build_components(tokenizer)))


def test_missing_peft_error_names_extra(fixture, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BenchError, match=r"peft is not installed.*\[llm\]"):
        fixture.train_model("reply")


def test_untrained_model_matches_base_model(fixture):
    tuned_model = fixture.train_model("reply", reply_learning_rate=0.1)
    untrained_model = fixture.train_model("reply", trained=False)
    assert untrained_model.converged
    assert not untrained_model.curve
    untrained_losses = compute_reply_losses(untrained_model, fixture)
    assert not np.allclose(compute_reply_losses(tuned_model, fixture), untrained_losses, rtol=0.01)
    with tuned_model.replier.model.disable_adapter():
        np.testing.assert_allclose(compute_reply_losses(tuned_model, fixture), untrained_losses, rtol=1e-5)


def test_reply_run_does_not_load_or_query_ranker(fixture, monkeypatch):
    monkeypatch.setattr("bench.models.llm.local.load_base_model", lambda *_: pytest.fail("the ranker was loaded"))
    model = fixture.train_model("reply")
    (output,) = generate_replies(model, fixture.build_examples("reply")[:1], fixture.corpus.topics)
    assert output.reply
    assert not output.topics
    assert not model.usage_counts()


def test_local_ranker_uses_same_prompt_and_parser_as_api_model(fixture, monkeypatch):
    overrides = {"shots": 1, "context_characters": 50, "listed_topics": 0}
    local_model, query = fixture.train_model(**overrides, ranking_tokens=99), fixture.build_queries()[1]
    response = f"1. {fixture.corpus.topics[5]}\n2. {fixture.corpus.topics[2]}"
    vocabulary, local_prompts = local_model.selector.chat_encoder.vocabulary, []

    def decode_fixed_response(decoder_state, *_, **__):
        local_prompts.append(vocabulary.decode_tokens(decoder_state.prompts[0].tolist()))
        return vocabulary.encode_texts([response])

    monkeypatch.setattr("bench.models.llm.local.decode_greedy", decode_fixed_response)
    with run_mock_server() as server:
        server.set_responses(response)
        expected = ModelFixture(APIModel, overrides=server.settings).train_model(**overrides).predict([query]).scores
    np.testing.assert_array_equal(local_model.predict([query]).scores, expected)
    assert local_prompts == server.prompts
    assert expected[0, [5, 2]].tolist() == [1, 0.5]
    assert local_model.predicts_topics
    assert local_model.usage_counts().items() >= {"topics_named": 2, "cut_off": 0}.items()


def test_local_ranker_counts_token_usage(fixture):
    model = fixture.train_model(ranking_tokens=3)
    model.predict(fixture.build_queries()[:2])
    assert model.usage_counts().items() >= {"requests": 2, "completion_tokens": 6, "cut_off": 2}.items()


def test_local_ranker_does_not_pickle_loaded_weights(fixture):
    model = fixture.train_model(ranking_tokens=3)
    initial_size = len(pickle.dumps(model))
    model.predict(fixture.build_queries()[:2])
    assert len(pickle.dumps(model)) < 1.2 * initial_size


def test_local_ranker_rejects_prompt_exceeding_context_length(fixture):
    with pytest.raises(BenchError, match="Lower shots"):
        fixture.train_model(ranking_tokens=2040).predict(fixture.build_queries()[:1])


@pytest.mark.slow
@pytest.mark.real_data
def test_fine_tuned_smollm2_generates_and_scores_replies(fixture):
    data = fixture.build_training_data()
    data = replace(data, synthetic=False, valid=replace(data.valid, examples=data.valid.examples[:1]))
    model = fixture.train_model("reply", data, reply_max_steps=2, reply_batch_size=1, reply_tokens=6)
    query = fixture.build_queries("reply")[0]
    messages = [{"role": "user", "content": model.prompts.build_direct_prompt(query)}]
    expected = model.vocabulary.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.encode_reply([query], [()])["prompt"].to_padded_tensor()[0].tolist() == expected
    assert model.weights == [DirectLLM.build_settings("cpu").base_model]
    assert len(model.generate([query], [()])[0].split()) > 1
    fluent_loss, shuffled_loss = model.reply_losses(
        [query] * 2, [()] * 2, ["what do you think ?", "think ? you what do"]
    )
    assert fluent_loss < shuffled_loss
