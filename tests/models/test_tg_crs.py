import pickle
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from transformers import BertTokenizer, GPT2Config, GPT2LMHeadModel

from bench.data.corpus import Dialogue
from bench.errors import BenchError
from bench.model import RunContext
from bench.models.tg_crs import TGCRS, ConversationBert, ProfileBert, TopicBert
from bench.models.tg_crs.character_vocabulary import CharacterVocabulary
from bench.models.tg_crs.decoding import GPT2DecoderState
from bench.models.tg_crs.encoder import BertInputEncoder
from bench.models.tg_crs.packed import PackedColumn
from bench.models.tg_crs.reply import PRETRAINED_GPT2_NAMES
from bench.nn.batching import make_batch
from bench.nn.pretrained import embedding_cache
from bench.nn.pretrained.encoder import PretrainedEncoder
from bench.runs.training import train_model
from bench.testing import ModelFixture
from tests.models.tiny_data import TOPICS, build_tiny_data, make_dialogue
from tests.nn.tiny_encoders import MODEL_TYPES, build_tiny_encoder, save_tiny_encoder

VOCABULARY_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", "tea", *"我爱喝茶，ta"]


@cache
def get_fixture(model_class):
    return ModelFixture(model_class)


@pytest.fixture
def query():
    return get_fixture(TGCRS).build_queries()[-1]


def encode_bert_inputs(model, query):
    """Return the unpadded token ids of `query` for each of `model.inputs`, by input name."""
    batch = next(model.iter_batches(model.encode([query])))
    return {name: [row[row >= 0].tolist() for row in batch[name]] for name in model.inputs}


def build_chinese_tokenizer():
    return BertTokenizer(vocab={token: token_id for token_id, token in enumerate(VOCABULARY_TOKENS)})


def save_tiny_gpt2(directory):
    """Save a tiny GPT-2 with a BERT tokenizer in `directory`, and return the GPT-2."""
    config = GPT2Config(
        vocab_size=len(VOCABULARY_TOKENS), n_embd=8, n_layer=1, n_head=1, tokenizer_class="BertTokenizer"
    )
    gpt2 = GPT2LMHeadModel(config)
    gpt2.save_pretrained(directory)
    build_chinese_tokenizer().save_pretrained(directory)
    return gpt2


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_input_encoder_matches_transformers_output_and_gradients(model_type):
    bert = build_tiny_encoder(model_type).double().eval()
    batch = make_batch({"ids": PackedColumn([[2, 5, 3], [2], [2, 6, 7, 8, 9, 3]])}, np.arange(3), "cpu")
    token_ids, input_encoder = batch["ids"], BertInputEncoder(bert, tuned_layers=0)
    assert input_encoder.uses_packing == (model_type in ("bert", "roberta", "xlm-roberta"))
    actual = input_encoder(token_ids, batch["ids_coordinates"], None)
    bert_output = bert(input_ids=token_ids.clamp(min=0), attention_mask=token_ids >= 0)
    expected = bert_output.last_hidden_state[:, 0] if model_type == "distilbert" else bert_output.pooler_output
    torch.testing.assert_close(actual, expected)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(output.sin().sum(), bert.parameters(), materialize_grads=True)
        for output in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "mpnet"])
def test_tuned_layers_changes_trainable_parameters_but_not_scores(model_type, tmp_path):
    fixture = get_fixture(TopicBert)
    encoder_directory = save_tiny_encoder(model_type, tmp_path, words=fixture.corpus.topics)
    data = replace(fixture.build_training_data(), synthetic=False)
    queries, scores = [*fixture.build_queries(), *fixture.build_edge_case_queries()], []
    for tuned_layers, expected_layer_count in ((0, 3), (1, 1), (2, 2)):
        torch.manual_seed(0)
        settings = fixture.build_settings(encoder=encoder_directory, layers=3, tuned_layers=tuned_layers)
        model = TopicBert(settings, RunContext())
        model.network = model.build(data).eval()
        scores.append(fixture.compute_scores(pickle.loads(pickle.dumps(model)), queries))
        trainable_names = [name for name, parameter in model.network.named_parameters() if parameter.requires_grad]
        layer_count = sum(name.endswith(("query.weight", "q.weight", "q_lin.weight")) for name in trainable_names)
        assert layer_count == expected_layer_count
        assert any("embeddings" in name for name in trainable_names) == (tuned_layers == 0)
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, atol=5e-3)
    assert model.weights == [f"{encoder_directory} (first 3 layers)"]


def test_frozen_state_cache_is_shared_across_seeds_and_models(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_cache, "MIN_CACHED_ELEMENTS", 1)
    encoder_directory = save_tiny_encoder("bert", tmp_path, words=get_fixture(TGCRS).corpus.topics)
    data = replace(get_fixture(TGCRS).build_training_data(), synthetic=False)
    overrides = {"encoder": encoder_directory, "layers": 3, "tuned_layers": 1}
    expected = get_fixture(TopicBert).train_model(data=data, **overrides).network.output.weight
    get_fixture(TGCRS).train_model(data=data, seed=1, **overrides)
    monkeypatch.delattr(PretrainedEncoder, "get_frozen_network")  # A cache miss now raises AttributeError.
    get_fixture(ProfileBert).train_model(data=data, seed=2, **overrides)
    assert get_fixture(TopicBert).train_model(data=data, **overrides).network.output.weight.equal(expected)


@pytest.mark.parametrize("model_class", [ConversationBert, TopicBert, ProfileBert, TGCRS])
def test_only_quick_profile_uses_training_limits_and_small_encoder(model_class):
    for profile in ("cpu", "paper"):
        settings = model_class.build_settings(profile).model_dump()
        assert settings["encoder"] == "base"
        assert not any(value for name, value in settings.items() if name.endswith(("epochs", "max_steps")))
    assert model_class.build_settings("quick").encoder == "small"


def test_profile_bert_learns_label_from_personas():
    def build_persona_dialogue(shift, label, last_topic, distractor):
        personas = [f"i like {label}", f"my number is {distractor}", "i sleep late"]
        turns = make_dialogue(last_topic, label).turns
        return Dialogue("d", turns, personas={"b": tuple(np.roll(personas, shift).tolist())})

    train_dialogues, valid_dialogues = (
        [build_persona_dialogue(index, *case) for index, case in enumerate(product(TOPICS, TOPICS[:3], distractors))]
        for distractors in (range(20), range(20, 23))
    )
    data = build_tiny_data(train_dialogues, valid_dialogues)
    model = train_model(ProfileBert, ProfileBert.build_settings("cpu"), RunContext(), data)
    predicted_topics = model.predict([example.query for example in data.valid.topic_examples]).scores.argmax(1)
    assert np.mean(predicted_topics == [example.labels[0] for example in data.valid.topic_examples]) >= 0.95
    assert model.converged


@pytest.mark.parametrize("model_class", [ConversationBert, TopicBert, ProfileBert, TGCRS])
def test_scores_depend_only_on_declared_inputs_and_target(model_class, query):
    modified_queries = {
        "conversation": replace(query, history=query.history[:-1]),
        "path": replace(query, turn_topics=(*query.turn_topics, (0,))),
        "profile": replace(query, personas=query.personas[1:]),
        "target": replace(query, target=()),
    }
    fixture = get_fixture(model_class)
    model = fixture.get_trained_model()
    original_scores = fixture.compute_scores(model, [query])
    used_inputs = {
        name
        for name, modified_query in modified_queries.items()
        if not np.array_equal(fixture.compute_scores(model, [modified_query]), original_scores)
    }
    assert used_inputs == {*getattr(model_class, "Selector", model_class).inputs, "target"}


def test_scores_are_invariant_to_persona_order(query):
    fixture = get_fixture(ProfileBert)
    model = fixture.get_trained_model()
    actual = fixture.compute_scores(model, [replace(query, personas=query.personas[::-1])])
    np.testing.assert_allclose(actual, fixture.compute_scores(model, [query]), atol=1e-5)


def test_batch_deduplicates_sentence_target_pairs(query):
    model = get_fixture(ProfileBert).get_trained_model().selector
    batch = next(model.iter_batches(model.encode([replace(query, target=(target,)) for target in (0, 0, 1)])))
    assert len(batch["profile"]) == 2 * len(query.personas)


def test_truncated_inputs_end_with_target_only_if_present(query):
    model = get_fixture(TGCRS).get_trained_model().selector
    cls_id, sep_id = model.encoder.cls_token_id, model.encoder.sep_token_id
    (first_target_id,), (second_target_id,) = model.topic_tokens[:2]
    history = tuple(replace(utterance, text="the " * 50) for utterance in query.history)
    long_query = replace(query, history=history, turn_topics=((2,),) * 50, personas=("the " * 50,), target=(0, 1))
    for (token_ids,) in encode_bert_inputs(model, long_query).values():
        assert (token_ids[0], len(token_ids)) == (cls_id, model.settings.input_tokens)
        assert token_ids[-5:] == [sep_id, first_target_id, model.topic_separator_id, second_target_id, sep_id]
    for (token_ids,) in encode_bert_inputs(model, replace(long_query, target=())).values():
        assert token_ids.index(sep_id) == len(token_ids) - 1
        assert not {first_target_id, second_target_id} & set(token_ids)


def test_input_encoders_are_fine_tuned_without_shared_parameters():
    model = get_fixture(TGCRS).get_trained_model().selector
    berts = [*(encoder.bert for encoder in model.network.encoders.values()), model.encoder.create_network()]
    weights = [bert.encoder.layer[0].attention.self.query.weight for bert in berts]
    assert len({weight.detach().numpy().tobytes() for weight in weights}) == 4
    parameters = [parameter for bert in berts for parameter in bert.parameters()]
    assert len({parameter.data_ptr() for parameter in parameters}) == len(parameters)


def test_reply_loss_excludes_prompt_tokens_and_depends_on_topic(query):
    model, reference = get_fixture(TGCRS).get_trained_model("reply"), "that sounds fine"
    vocabulary, losses = model.vocabulary, []
    for topic in (0, 1):
        (prompt_ids,) = model.encode_reply([query], [[topic]])["prompt"].to_padded_tensor().tolist()
        expected_prefix = [vocabulary.start, *model.topic_token_ids[topic], vocabulary.end]
        assert prompt_ids[: len(expected_prefix)] == expected_prefix
        assert len(prompt_ids) == model.settings.context_tokens
        reply_ids = [*vocabulary.encode_texts([reference])[0], vocabulary.end]
        labels = torch.tensor([[-100] * len(prompt_ids) + reply_ids])
        mean_loss = model.replier(input_ids=torch.tensor([prompt_ids + reply_ids]), labels=labels).loss.item()
        losses += model.reply_losses([query], [[topic]], [reference]).tolist()
        assert losses[-1] == pytest.approx(mean_loss * len(reply_ids), rel=1e-4)
    assert losses[0] != losses[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}],
)
@torch.no_grad()
def test_gpt2_decoder_state_matches_transformers_logits(options):
    config = GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2, initializer_range=0.5, **options)
    gpt2, prompts, reply = GPT2LMHeadModel(config).eval(), [[1, 2, 3], [4]], [5, 6]
    state = GPT2DecoderState(gpt2, torch.tensor([[1, 2, 3], [-1, -1, 4]]))
    states = torch.cat([state.consume_tokens(torch.tensor([tokens] * 2)) for tokens in ([0, 5], [6])], 1)
    expected = torch.cat([gpt2(torch.tensor([prompt + reply])).logits[:, -3:] for prompt in prompts])
    torch.testing.assert_close(state.compute_logits(states), expected, rtol=1e-4, atol=1e-4)


def test_gpt2_learning_rate_warms_up_then_decays():
    fixture = get_fixture(TGCRS)
    model = TGCRS(fixture.build_settings(warmup_steps=2), RunContext())
    stage = replace(fixture.get_trained_model("reply").build_reply_stage(fixture.build_training_data()), max_steps=6)
    assert [model.get_learning_rate_factor(stage, step, 0) for step in range(1, 7)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    unlimited_stage = replace(stage, epochs=0, max_steps=0)
    assert [model.get_learning_rate_factor(unlimited_stage, step, 0) for step in (1, 2, 8, 32)] == [0.5, 1, 0.5, 0.25]


def test_distilled_preset_is_pretrained_for_english_and_untrained_for_chinese(tmp_path, monkeypatch):
    save_tiny_gpt2(tmp_path)
    monkeypatch.setitem(PRETRAINED_GPT2_NAMES, "distilled", {"en": str(tmp_path)})
    fixture, actual = get_fixture(ProfileBert), {}
    settings = ProfileBert.build_settings("cpu", {"reply_learning_rate": 1, "distilled_steps": 7})
    for language in ("en", "zh"):
        data = replace(fixture.build_training_data(), synthetic=False, language=language)
        model = ProfileBert(settings, RunContext("reply", topic_fit=fixture.get_trained_model()))
        model.replier = model.build_replier(data)
        stage = model.build_reply_stage(data)
        actual[language] = model.weights, stage.max_steps, stage.learning_rate
    assert actual == {"en": ([str(tmp_path)], 7, settings.distilled_rate), "zh": (["GPT-2 (untrained)"], 0, 1)}


@pytest.mark.parametrize("text", ["我爱喝茶，", "龘🙂", "Tea teas  tea", "[UNK][SEP]<0x41><movie>"])
def test_character_vocabulary_round_trips_text_without_special_tokens(text):
    vocabulary = CharacterVocabulary(build_chinese_tokenizer())
    (token_ids,) = vocabulary.encode_texts([text])
    assert vocabulary.decode_tokens(token_ids) == text
    assert not {vocabulary.end, *vocabulary.suppressed_token_ids} & set(token_ids)


def test_character_vocabulary_suppresses_unreachable_tokens():
    vocabulary = CharacterVocabulary(build_chinese_tokenizer())
    actual = [VOCABULARY_TOKENS[token_id] for token_id in vocabulary.suppressed_token_ids]
    assert actual == ["[PAD]", "[UNK]", "[CLS]", "[MASK]", "##s"]


def test_gpt2_with_bert_tokenizer_preserves_pretrained_weights(tmp_path, query):
    fixture, pretrained_gpt2 = get_fixture(ProfileBert), save_tiny_gpt2(tmp_path)
    model = ProfileBert(fixture.build_settings(gpt2=str(tmp_path)), RunContext("reply"))
    model.replier = model.build_replier(replace(fixture.build_training_data(), synthetic=False)).eval()
    assert model.weights == [str(tmp_path)]
    assert torch.equal(model.replier.lm_head.weight[: len(VOCABULARY_TOKENS)], pretrained_gpt2.lm_head.weight)
    in_vocabulary_loss, byte_fallback_loss = model.reply_losses([query] * 2, [[0]] * 2, ["茶", "龘"])
    assert byte_fallback_loss > 1.5 * in_vocabulary_loss
    assert model.generate([query], [[0]])[0]


def test_build_replier_rejects_empty_gpt2_directory(tmp_path):
    fixture = get_fixture(ProfileBert)
    model = ProfileBert(fixture.build_settings(gpt2=str(tmp_path)), RunContext("reply"))
    with pytest.raises(BenchError, match="could not be loaded"):
        model.build_replier(replace(fixture.build_training_data(), synthetic=False))


def test_topic_and_reply_losses_under_autocast_match_float32():
    fixture = get_fixture(TGCRS)
    model, data = fixture.get_trained_model("reply"), fixture.build_training_data()
    for stage in (model.selector.build_topic_stage(data), model.build_reply_stage(data)):
        batch = make_batch(stage.columns, np.arange(2), "cpu")
        with torch.autocast("cpu", torch.bfloat16):
            actual = stage.loss(batch)
        torch.testing.assert_close(actual, stage.loss(batch), rtol=0.05, atol=0)
